"""How threads share ranges from data, whose typical length is known but whose true lengths may be anything.

    Y(e) += G(i) for e in Start(i):Start(i + 1)      ->      e = 8*e' + lane, with a thread for each i and lane

A reduction over such ranges has teams instead. Either way, a row has as many threads as suit the typical length. One
that is far longer is left to a second launch, in which a whole block takes it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from tcdsl.arith.affine import expr_of, variable
from tcdsl.arith.extents import most, pieces, volume
from tcdsl.arith.integers import ceil_div, power_of_two_above
from tcdsl.ir.loops.builder import NEVER, Offset, fixed, zero
from tcdsl.ir.loops.nodes import Literal, Space, Value
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.ragged import LANE, rows_first, rows_of
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import walk
from tcdsl.ir.types import Type
from tcdsl.schedule.common.evaluate import Evaluator
from tcdsl.schedule.common.loop_bounds import range_of
from tcdsl.schedule.common.typical import typical_nest
from tcdsl.schedule.gpu.builder import GpuContext, IndexValues
from tcdsl.schedule.gpu.plan import ThreadPlan, best_plan
from tcdsl.schedule.gpu.splits import Split
from tcdsl.schedule.gpu.tile import ThreadWriter
from tcdsl.schedule.machines import WARP

_BLOCK = 512  # threads for a long row; with more, each would have too few registers
_LEAST_GAIN = 4  # in threads for a row
_BLOCKS_FOR_EACH = 4  # multiprocessor, among which the long rows are dealt


def with_lanes(context: GpuContext, nest: FlatNest, is_atomic: bool) -> FlatNest:
    """If a ragged index is a left one: with enough lanes along it for coalesced accesses and a busy card."""
    if not nest.ragged_left or ((index := nest.ragged_left[-1]) in nest.ordered and not is_atomic):
        return nest
    spread = [i for i in nest.left if i not in nest.ragged and (is_atomic or i not in nest.ordered)]
    across = nest.count(set(spread) - rows_of(nest.guards, nest.ragged_left))
    length, idle = nest.ragged[index], context.busy_threads // max(1, nest.count(spread))
    wanted = max(WARP // max(1, across), min(idle, length // context.gpu.costs.min_team_steps))
    return _in_lanes(nest, index, min(wanted, length))


def _in_lanes(nest: FlatNest, index: str, wanted: int) -> FlatNest:
    """The guards still bound the index's loop exactly, which keeps its reads inside their arrays."""
    extent = nest.extents[index]
    lanes = 1 << max(1, min(wanted, most(extent) // 2)).bit_length() - 1
    if lanes == 1:
        return nest
    guarded = replace(nest, guards=(*nest.guards, -variable(index) + extent - 1))
    extents = {**nest.extents, index: pieces(extent, lanes), LANE: lanes}
    cut = guarded.reindex(extents, {index: expr_of(variable(index) * lanes + variable(LANE))})
    ordered = (*cut.ordered, LANE) if index in cut.ordered else cut.ordered
    return replace(cut, ordered=ordered, ragged={**cut.ragged, index: ceil_div(cut.ragged[index], lanes)})


class RowLimit(NamedTuple):
    """For `explain`."""

    along: str
    length: int
    threads: int


@dataclass(frozen=True)
class LongRows:
    """The `rows` of a nest in which the range of `index` is longer than `limit`."""

    context: GpuContext
    nest: FlatNest
    is_atomic: bool
    index: str
    rows: tuple[str, ...]
    limit: int

    @staticmethod
    def of(context: GpuContext, nest: FlatNest, laned: FlatNest, plan: ThreadPlan, is_atomic: bool) -> LongRows | None:
        """None if a block would do little more for a row than `plan` does, which is for the nest with its lanes."""
        index = next((i for i in rows_first(list(nest.extents), nest.data_guards) if i in nest.ragged), None)
        if index is None or nest.is_repeatable or plan.splits > 1 or (nest.ordered and not is_atomic):
            return None
        if index in nest.reduced and (nest.ordered or nest.ragged_left):
            return None  # one thread has to take all of a total
        rows = tuple(i for i in nest.extents if i in rows_of(nest.guards, [index]))
        ends = walk(*map(expr_of, nest.data_guards))
        if any(isinstance(end, Element) and end.array == nest.written for end in ends) or not {*rows} <= {*plan.left}:
            return None
        sharers = plan.team * laned.extents.get(LANE, 1)
        threads = plan.team * volume(plan.typical_counts(laned, [i for i in plan.left if i not in rows]))
        assert isinstance(sharers, int) and isinstance(threads, int)
        limit = max(context.thresholds.gpu_row_steps * sharers, context.thresholds.gpu_row_excess * nest.ragged[index])
        pays = bool(rows) and threads * _LEAST_GAIN <= _BLOCK and most(nest.extents[index]) > limit
        return LongRows(context, nest, is_atomic, index, rows, limit) if pays else None

    def excludes(self, origin: IndexValues) -> Value:
        """Whether the row at `origin` is a short one."""
        return self.context.code.non_negative(-self._length(origin) + self.limit)

    def _length(self, origin: IndexValues) -> Offset:
        context, nest = self.context, self.nest
        own = {index: origin[index] if index in self.rows else fixed(0) for index in nest.extents}
        box = {index: extent for index, extent in nest.extents.items() if index not in (*self.rows, self.index)}
        start, stop = range_of(Evaluator(context.code, context.memory.buffers, own), nest, self.index, box)
        return stop - start

    def write(self) -> None:
        """Each thread looks at one row, and the block then takes those that are long. Neighbours go to other blocks."""
        context, code, counts = self.context, self.context.code, [self.nest.extents[row] for row in self.rows]
        enough = _BLOCKS_FOR_EACH * context.busy_threads * context.gpu.multiprocessors // context.gpu.threads
        each = min(_BLOCK, power_of_two_above(ceil_div(self.nest.count(self.rows), max(1, enough))))
        count = volume(counts)
        context.plans.append((typical_nest(self.nest), RowLimit(self.index, self.limit, _BLOCK)))
        blocks, warps = pieces(count, each), ceil_div(each, WARP)
        with context.briefly(), code.launch(blocks, _BLOCK) as (block, thread):

            def row(number: Offset) -> IndexValues:
                return dict(zip(self.rows, code.digits(code.times(number, blocks) + block, counts), strict=True))

            is_long = code.declare("is_long", NEVER)
            is_mine = code.non_negative(-thread + each - 1)
            is_a_row = code.both(is_mine, code.non_negative(-code.times(thread, blocks) - block + count - 1))
            code.branch(is_a_row, lambda: code.assign(is_long, code.op("not", self.excludes(row(thread)))))
            _for_each_true(context, code.pin(is_long), thread, warps, lambda number: self._write(row(number), thread))

    def _write(self, row: IndexValues, thread: Offset) -> None:
        context, code, nest, index = self.context, self.context.code, self.nest, self.index
        nest = replace(nest, ragged={**nest.ragged, index: max(self.limit, _LEAST_GAIN * _BLOCK)})
        spread = [i for i in nest.left if i not in (*self.rows, *nest.ragged)]
        if index in nest.left:
            nest = _in_lanes(nest, index, _BLOCK // max(1, nest.count(spread)))
            spread += [LANE] * (LANE in nest.extents)
        nest = replace(nest, group_writes=frozenset([nest.written]))
        plan = best_plan(context, nest, spread, _BLOCK)
        writer = ThreadWriter(context, Split.none(nest), plan, self.is_atomic)
        with code.inline(), code.loop("turn", fixed(0), fixed(writer.rounds), unroll=1) as round:
            writer.write(round, thread, row)
        code.barrier()


def _for_each_true(
    context: GpuContext, test: Value, thread: Offset, warps: int, write: Callable[[Offset], None]
) -> None:
    """All threads run `write` with the number of each one, in the first `warps`, whose `test` holds."""
    code, type = context.code, Type.UINT32
    warp, lane = code.digits(thread, [_BLOCK // WARP, WARP])

    def bit(place: Offset) -> Value:
        return code.op("<<", Literal(1, type), code.cast(code.scalar(place), type))

    word = code.select(test, bit(lane), zero(type))
    for power in range(WARP.bit_length() - 1):
        word = code.op("|", word, code.exchange(word, 1 << power))
    words = context.scratch("long_rows", type, _BLOCK // WARP, Space.SHARED)
    code.store(code.address(words, warp), word, code.non_negative(-lane))
    code.barrier()
    with code.loop("warp", fixed(0), fixed(warps), unroll=1) as warp:
        word = code.load(code.address(words, warp))

        def search() -> None:
            with code.loop("lane", fixed(0), fixed(WARP), unroll=1) as lane, code.inline(isolated=True):
                is_set = code.op("!=", code.op("&", word, bit(lane)), zero(type))
                code.branch(is_set, lambda: write(warp * WARP + lane))

        code.branch(code.op("!=", word, zero(type)), search)
