"""The accumulators of a contraction's tile, in each thread's registers or in the tensor cores' fragments.

tile = RegisterTile(block, stages)
tile.accumulate(step, slot);  ...;  tile.put(totals, pitch)
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tcdsl.ir.loops.builder import Offset, fixed, zero
from tcdsl.ir.loops.nodes import Buffer, Fragment, MoveFragment, MultiplyFragments, Operation, Value
from tcdsl.ir.tensor.nodes import Cast, Expr
from tcdsl.ir.types import Type
from tcdsl.schedule.common.evaluate import Point, literal
from tcdsl.schedule.common.reductions import accumulated
from tcdsl.schedule.gpu.builder import VECTOR_BYTES
from tcdsl.schedule.gpu.contraction_block import ThreadBlock
from tcdsl.schedule.gpu.contraction_form import COLUMNS, ROWS
from tcdsl.schedule.gpu.contraction_plan import FRAGMENT
from tcdsl.schedule.gpu.staging import Stage
from tcdsl.schedule.machines import WARP

_RUN = 4  # a thread's rows, and its columns, come in runs of this length
_WARP_COLUMNS = 8  # a warp of 4 x 8 threads reads each side's runs from all banks at once


class RegisterTile:
    def __init__(self, block: ThreadBlock, stages: Sequence[Stage]) -> None:
        self.block, self.code, self.stages = block, block.code, stages
        code, form, plan = block.code, block.form, block.plan
        rows, columns = plan.grid
        near = min(columns, max(_WARP_COLUMNS, WARP // rows))
        far, row, column = code.digits(block.thread, [columns // near, rows, near])
        self._places = [
            [own * _RUN + run * count + lane for run in range(0, share, _RUN) for lane in range(_RUN)]
            for own, count, share in zip((row, far * near + column), plan.grid, plan.share, strict=True)
        ]
        start = literal(form.reduction.identity(form.nest.value.type))
        cells = list(itertools.product(range(plan.share[ROWS]), range(plan.share[COLUMNS])))
        self._accumulators = {cell: code.declare("acc", start) for cell in cells}
        self._held = {cell: {expr: self._at(cell, expr) for expr in form.held} for cell in cells}

    def _at(self, cell: tuple[int, int], expr: Expr) -> Value:
        rows, columns = (self.block.across(side, self._places[side][cell[side]]) for side in (ROWS, COLUMNS))
        return self.block.evaluator(rows | columns).value(expr, Point())

    def accumulate(self, step: Offset, slot: Offset) -> None:
        code, block, plan = self.code, self.block, self.block.plan
        count, unroll = fixed(plan.depth), plan.depth if block.form.term is None else 2
        if block.form.term is not None and block.tail:
            count = code.minimum(count, -block.down(step)[1] + plan.tiled.size)
        with code.loop("depth", fixed(0), count, unroll=unroll) as depth:
            lines = [self._read(stage, slot, depth) for stage in self.stages]
            for cell, accumulator in self._accumulators.items():
                values = [line[cell[stage.source.side]] for stage, line in zip(self.stages, lines, strict=True)]
                code.assign(accumulator, self._updated(cell, values))

    def _read(self, stage: Stage, slot: Offset, depth: Offset) -> list[Value]:
        code, width = self.code, VECTOR_BYTES // stage.buffer.type.bytes
        places = self._places[stage.source.side][::width]
        vectors = [code.load(stage.address(slot, place, depth), width) for place in places]
        return [code.lane(vector, lane) for vector in vectors for lane in range(width)]

    def _updated(self, cell: tuple[int, int], values: list[Value]) -> Value:
        code, form, accumulator = self.code, self.block.form, self._accumulators[cell]
        if form.term is None and accumulator.type.is_float:
            return Operation("muladd", (*values, accumulator), accumulator.type)
        if form.term is None:
            return Operation("+", (accumulator, code.op("*", *values)), accumulator.type)
        known = dict(self._held[cell])
        for source, value in zip(form.sources, values, strict=True):
            known[source.expr] = value
            if isinstance(source.expr, Cast) and source.expr.operand.type is Type.BOOL:
                known[source.expr.operand] = code.op("!=", value, zero(value.type))
        evaluator, old = self.block.evaluator({}, known), code.pin(accumulator)
        return accumulated(evaluator, replace(form.nest, value=form.term), Point(), old)

    def put(self, totals: Buffer, pitch: int) -> None:
        code, width = self.code, VECTOR_BYTES // totals.type.bytes
        for row, column in list(self._accumulators)[::width]:
            vector = code.pack([self._accumulators[row, column + lane] for lane in range(width)])
            code.store(code.address(totals, self._places[ROWS][row] * pitch + self._places[COLUMNS][column]), vector)


class TensorTile:
    def __init__(self, block: ThreadBlock, stages: Sequence[Stage]) -> None:
        self.block, self.code, self.stages = block, block.code, stages
        code, plan = block.code, block.plan
        warp = code.digits(code.divide(block.thread, WARP), plan.grid)
        self._places = [
            [own * share + start for start in range(0, share, FRAGMENT)]
            for own, share in zip(warp, plan.share, strict=True)
        ]
        cells = itertools.product(*[range(len(places)) for places in self._places])
        self._accumulators = {cell: code.fragment("accumulator", Type.FLOAT32) for cell in cells}

    def accumulate(self, step: Offset, slot: Offset) -> None:
        code, whole = self.code, self.block.plan.depth
        with code.loop("depth", fixed(0), fixed(whole), FRAGMENT, whole // FRAGMENT) as depth:
            a: list[Fragment] = []
            b: list[Fragment] = []
            for stage, role, fragments in zip(self.stages, "ab", (a, b), strict=True):
                for place in self._places[stage.source.side]:
                    fragments.append(code.fragment(role, stage.buffer.type, stage.is_depth_last == (role == "a")))
                    code.emit(MoveFragment(fragments[-1], stage.address(slot, place, depth), stage.pitch))
            for (row, column), accumulator in self._accumulators.items():
                code.emit(MultiplyFragments(accumulator, a[row], b[column]))

    def put(self, totals: Buffer, pitch: int) -> None:
        for (row, column), accumulator in self._accumulators.items():
            address = self.code.address(totals, self._places[ROWS][row] * pitch + self._places[COLUMNS][column])
            self.code.emit(MoveFragment(accumulator, address, pitch, is_store=True))
