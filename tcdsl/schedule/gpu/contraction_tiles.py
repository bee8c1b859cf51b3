"""The accumulators of a contraction's tile, for each thread's own multiply-adds or for a warp's on tensor cores.

tile = RegisterTile(block, stages)
tile.accumulate(step, slot);  ...;  tile.put(totals, pitch)

What `accumulate` is given to write `meanwhile` goes where the arithmetic hides it best.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from tcdsl.ir.loops.builder import Offset, fixed, zero
from tcdsl.ir.loops.nodes import Buffer, MultiplyMatrices, Operation, Value
from tcdsl.ir.tensor.nodes import Cast, Expr
from tcdsl.ir.types import Type
from tcdsl.schedule.common.evaluate import Point, literal
from tcdsl.schedule.common.reductions import accumulated
from tcdsl.schedule.gpu.builder import VECTOR_BYTES
from tcdsl.schedule.gpu.contraction_block import ThreadBlock
from tcdsl.schedule.gpu.contraction_form import COLUMNS, ROWS
from tcdsl.schedule.gpu.contraction_plan import FRAGMENT, FRAGMENT_BYTES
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

    def accumulate(self, step: Offset, slot: Offset, meanwhile: Sequence[Callable[[], None]] = ()) -> None:
        code, block, plan = self.code, self.block, self.block.plan
        for write in meanwhile:
            write()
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
    """A warp's share is made of square *fragments*, spread over its lanes as MultiplyMatrices says."""

    def __init__(self, block: ThreadBlock, stages: Sequence[Stage]) -> None:
        self.block, self.code, self.stages = block, block.code, stages
        code, plan = block.code, block.plan
        warp = code.digits(code.divide(block.thread, WARP), plan.grid)
        self._places = [
            [own * share + start for start in range(0, share, FRAGMENT)]
            for own, share in zip(warp, plan.share, strict=True)
        ]
        cells = itertools.product(*[range(len(places)) for places in self._places])
        self._accumulators = {cell: code.declare("acc", zero(Type.FLOAT32, 8)) for cell in cells}

    def accumulate(self, step: Offset, slot: Offset, meanwhile: Sequence[Callable[[], None]] = ()) -> None:
        code, whole, type = self.code, self.block.plan.depth, self.stages[0].buffer.type
        each = FRAGMENT_BYTES // type.bytes
        with code.loop("slice", fixed(0), fixed(whole // each), unroll=whole // each) as number:
            a, b = ([self._read(s, slot, at, number * each) for at in self._places[s.source.side]] for s in self.stages)
            for place, write in enumerate(meanwhile):
                turn = place * (whole // each // 2) // len(meanwhile)  # early, so that copies have time to land
                code.branch(code.both(code.non_negative(number - turn), code.non_negative(-number + turn)), write)
            for (row, column), accumulator in self._accumulators.items():
                code.emit(MultiplyMatrices(accumulator, a[row], b[column], type))

    def _read(self, stage: Stage, slot: Offset, place: Offset, depth: Offset) -> Value:
        code, side, type = self.code, stage.source.side, stage.buffer.type
        half = FRAGMENT_BYTES // type.bytes // 2  # of the fragment's depth
        if type is Type.FLOAT32 and not stage.is_depth_last:  # no instruction transposes words
            row, word = code.digits(self.block.thread, [8, 4])
            depths = depth + word, depth + word + half
            if side == ROWS:
                pairs = [code.load(stage.address(slot, place + row * 2, deep), 2) for deep in depths]
                words = [code.lane(pair, lane) for pair in pairs for lane in (0, 1)]
            else:  # pairs would have to move between registers
                words = [code.load(stage.address(slot, place + row + far, deep)) for far in (0, 8) for deep in depths]
        else:
            slow, fast, line = code.digits(self.block.thread, [2, 2, 8])
            far, deep = (fast, slow) if side == ROWS else (slow, fast)
            place, depth = place + far * 8, depth + deep * half
            place, depth = (place + line, depth) if stage.is_depth_last else (place, depth + line)
            matrices = code.load_matrices(stage.address(slot, place, depth), not stage.is_depth_last)
            if type is not Type.FLOAT32:
                return matrices
            words = [code.lane(matrices, lane) for lane in range(4)]
        return code.pack([code.op("tf32", word, type=Type.UINT32) for word in words])

    def put(self, totals: Buffer, pitch: int) -> None:
        code, plan = self.code, self.block.plan
        own_row, pair = code.digits(self.block.thread, [8, 4])
        rows = [own_row * 2 + far if plan.pairs_rows else own_row + far * 8 for far in (0, 1)]
        for (high, wide), accumulator in self._accumulators.items():
            corner, values = self._places[ROWS][high] * pitch + self._places[COLUMNS][wide], code.pin(accumulator)
            for number, (column, row) in enumerate(itertools.product((pair * 2, pair * 2 + 8), rows)):
                vector = code.pack([code.lane(values, 2 * number + lane) for lane in (0, 1)])
                code.store(code.address(totals, corner + row * pitch + column), vector)
