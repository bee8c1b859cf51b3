"""Brings one input matrix of a contraction to shared memory: by asynchronous copies, or else through registers.

stage = Stage(block, source, copy)
stage.start_copies(step, slot, is_live)                                      if `copy.is_async`
stage.fetch(step);  ...the arithmetic of the step before...;  stage.put(step, slot)     otherwise
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from tcdsl.arith.affine import at_least_zero
from tcdsl.arith.logic import TRUE, conjunction
from tcdsl.ir.loops.builder import Offset, fixed, zero
from tcdsl.ir.loops.nodes import Address, Name, Space, StartCopy, Value
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Cast, Expr, Reduction, Select
from tcdsl.schedule.common.evaluate import Evaluator, Point
from tcdsl.schedule.gpu.builder import VECTOR_BYTES, IndexValues
from tcdsl.schedule.gpu.contraction_block import ThreadBlock, decode
from tcdsl.schedule.gpu.contraction_form import TileSource, elements_of, with_bounds
from tcdsl.schedule.gpu.contraction_plan import Copy, has_zero_fill, is_reused
from tcdsl.schedule.machines import BANK_ROW_BYTES, SECTOR_BYTES


class Stage:
    """A tile for each slot. Threads read vectors along the side; tensor cores take either layout.

    Lines that are read together must lie in different banks. For threads they are padded. For tensor cores they are
    *swizzled*: each line has its pieces in another order.
    """

    def __init__(self, block: ThreadBlock, source: TileSource, copy: Copy) -> None:
        self.block, self.code, self.source, self.copy = block, block.code, source, copy
        plan = block.plan
        type, length = plan.staged_type(source), plan.tile[source.side]
        self.is_depth_last = copy.is_along_depth and plan.tensor_type is not None
        self._size = plan.slot_size(source)
        self._pitch = self._size // (length if self.is_depth_last else plan.depth)
        self.buffer = block.context.scratch(f"{source.name}_tile", type, plan.stages * self._size, Space.SHARED)
        self._expr = self._masked()

        run, lines = (plan.depth, length) if copy.is_along_depth else (length, plan.depth)
        down = min(plan.threads // copy.across, lines)
        spare, slow, fast = self.code.digits(block.thread, [plan.threads // copy.across // down, down, copy.across])
        self._takes_part = self.code.non_negative(-spare)
        steps = itertools.product(range(0, lines, down), range(0, run // copy.width, copy.across))
        # Each is a place on the side, counted in vectors if they lie that way, and a depth.
        self._places = [
            (slow + line, (fast + vector) * copy.width) if copy.is_along_depth else (fast + vector, slow + line)
            for line, vector in steps
        ]
        self._side_width = 1 if copy.is_along_depth else copy.width
        elements = [] if copy.is_async else elements_of(self._expr)
        self._fetched = [
            {e: self.code.declare(f"{e.array}_next", zero(e.type, copy.width)) for e in elements} for _ in self._places
        ]

    def _masked(self) -> Expr:
        source, guards = self.source, [*self.source.guards, *self.block.tail]
        expr = source.staged(self.block.plan.tensor_type)
        read = expr.operand if isinstance(expr, Cast) else expr
        tests = [with_bounds(source.condition, guards)]
        if not (isinstance(read, Element) and has_zero_fill(read)) and self.block.form.term is None:
            tests += map(at_least_zero, guards)
        expr, test = with_bounds(expr, guards), conjunction(tests)
        return expr if test is TRUE else Select(test, expr, Reduction.SUM.identity(expr.type), expr.type)

    def address(self, slot: Offset, place: Offset, depth: Offset) -> Address:
        line, along = (place, depth) if self.is_depth_last else (depth, place)
        along = self._swizzled(line, along) if self.block.plan.tensor_type else along
        return self.code.address(self.buffer, slot * self._size + line * self._pitch + along)

    def _swizzled(self, line: Offset, along: Offset) -> Offset:
        """A warp reads one piece from each of several lines at a time, and together they fill a row of banks."""
        code, size = self.code, self.buffer.type.bytes
        piece = VECTOR_BYTES if self.is_depth_last or size == 2 else SECTOR_BYTES
        span = min(self._pitch * size, BANK_ROW_BYTES)

        def rest(number: Offset, divisor: int) -> Offset:
            return code.digits(number - number.constant + number.constant % divisor, [divisor])[0]

        key = code.divide(rest(line, BANK_ROW_BYTES // piece), BANK_ROW_BYTES // span) * (piece // size)
        if key == fixed(0):
            return along
        near = rest(along, span // size)
        return along - near + code.within(code.op("^", code.scalar(near), code.scalar(key)), 0, span // size - 1)

    def _origins(self, step: Offset) -> list[IndexValues]:
        block = self.block
        fixed_indices, base = block.down(step)
        return [
            fixed_indices
            | block.across(self.source.side, place, self._side_width)
            | decode(self.code, block.plan.tiled, base + depth)
            for place, depth in self._places
        ]

    def start_copies(self, step: Offset, slot: Offset, is_live: Value) -> None:
        """Unless `is_live`, nothing is read, and the step may be past the last."""
        code, expr = self.code, self._expr
        test, element = (expr.condition, expr.then) if isinstance(expr, Select) else (TRUE, expr)
        assert isinstance(element, Element)
        is_kept = is_reused(self.block.context, self.block.form, element)

        def start_all() -> None:
            for (place, depth), origin in zip(self._places, self._origins(step), strict=True):
                evaluator = self.block.evaluator(origin)
                mask = code.both(is_live, evaluator.value(test, Point()), evaluator.inside(element, Point()))
                target = self.address(slot, place * self._side_width, depth)
                code.emit(StartCopy(target, evaluator.address(element, Point()), self.copy.width, mask, is_kept))

        code.branch(self._takes_part, start_all)

    def fetch(self, step: Offset) -> None:
        """Only loads: anything computed from them here would wait for memory."""
        for origin, variables in zip(self._origins(step), self._fetched, strict=True):
            evaluator = self.block.evaluator(origin)
            for element, variable in variables.items():
                self.code.assign(variable, self._load(evaluator, element))

    def _load(self, evaluator: Evaluator, element: Element) -> Value:
        if self.copy.width == 1:
            return evaluator.value(element, Point())
        mask = evaluator.inside(element, Point())
        return self.code.load(evaluator.address(element, Point()), self.copy.width, mask)

    def _values(self, origin: IndexValues, variables: Mapping[Element, Name]) -> list[Value]:
        code, values = self.code, []
        pinned = {element: code.pin(variable) for element, variable in variables.items()}
        for lane in range(self.copy.width):
            known: dict[Expr, Value] = {element: code.lane(vector, lane) for element, vector in pinned.items()}
            values.append(self.block.evaluator(origin, known).value(self._expr, Point()))
        return values

    def put(self, step: Offset, slot: Offset) -> None:
        code, is_turned = self.code, self.copy.is_along_depth != self.is_depth_last

        def store_all() -> None:
            for (place, depth), origin, variables in zip(self._places, self._origins(step), self._fetched, strict=True):
                if is_turned:
                    for lane, value in enumerate(self._values(origin, variables)):
                        code.store(self.address(slot, place, depth + lane), value)
                    continue
                expr = self._expr
                vector = variables[expr] if isinstance(expr, Element) else code.pack(self._values(origin, variables))
                code.store(self.address(slot, place * self._side_width, depth), vector)

        code.branch(self._takes_part, store_all)
