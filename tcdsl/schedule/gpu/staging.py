"""Copies one input matrix of a contraction to shared memory, through registers, a step ahead of its use.

stage = Stage(block, source, copy)
stage.fetch(step);  ...the arithmetic of the step before...;  stage.put(step, step % 2)
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from tcdsl.arith.affine import at_least_zero
from tcdsl.arith.logic import TRUE, conjunction
from tcdsl.ir.loops.builder import Offset, zero
from tcdsl.ir.loops.nodes import Address, Name, Space, Value
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Cast, Expr, Reduction, Select
from tcdsl.schedule.common.evaluate import Evaluator, Point
from tcdsl.schedule.gpu.builder import IndexValues
from tcdsl.schedule.gpu.contraction_block import ThreadBlock, decode
from tcdsl.schedule.gpu.contraction_form import TileSource, elements_of, with_bounds
from tcdsl.schedule.gpu.contraction_plan import Copy, has_zero_fill


class Stage:
    """Two tiles, used in turn. Threads read vectors along the side; tensor cores take either layout."""

    def __init__(self, block: ThreadBlock, source: TileSource, copy: Copy) -> None:
        self.block, self.code, self.source, self.copy = block, block.code, source, copy
        plan = block.plan
        type, length = plan.staged_type(source), plan.tile[source.side]
        self.is_depth_last = copy.is_along_depth and plan.half_type is not None
        lines, run = (length, plan.depth) if self.is_depth_last else (plan.depth, length)
        self.pitch = run + plan.padding(type)
        self._size = lines * self.pitch
        self.buffer = block.context.scratch(f"{source.name}_tile", type, 2 * self._size, Space.SHARED)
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
        elements = elements_of(self._expr)
        self._fetched = [
            {e: self.code.declare(f"{e.array}_next", zero(e.type, copy.width)) for e in elements} for _ in self._places
        ]

    def _masked(self) -> Expr:
        source, guards = self.source, [*self.source.guards, *self.block.tail]
        expr = source.expr.operands[0] if self.block.plan.half_type else source.expr
        read = expr.operand if isinstance(expr, Cast) else expr
        tests = [with_bounds(source.condition, guards)]
        if not (isinstance(read, Element) and has_zero_fill(read)) and self.block.form.term is None:
            tests += map(at_least_zero, guards)
        expr, test = with_bounds(expr, guards), conjunction(tests)
        return expr if test is TRUE else Select(test, expr, Reduction.SUM.identity(expr.type), expr.type)

    def address(self, slot: Offset, place: Offset, depth: Offset) -> Address:
        inside = place * self.pitch + depth if self.is_depth_last else depth * self.pitch + place
        return self.code.address(self.buffer, slot * self._size + inside)

    def _origins(self, step: Offset) -> list[IndexValues]:
        block = self.block
        fixed_indices, base = block.down(step)
        return [
            fixed_indices
            | block.across(self.source.side, place, self._side_width)
            | decode(self.code, block.plan.tiled, base + depth)
            for place, depth in self._places
        ]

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
