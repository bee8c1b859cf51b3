"""The launches of any nest, or group of nests, that is not written as a matrix product.

Most take one launch. A reduction with few outputs takes two: blocks leave partial totals in the workspace, and these
are merged in order. So does a large nest whose extents no tile divides: one for the bulk and one for the rest. With a
run-time extent, either may come to no blocks, and is then not launched.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from tcdsl.arith.affine import expr_of, variable
from tcdsl.arith.extents import maximum, typical, typical_volume, volume
from tcdsl.arith.integers import ceil_div, power_of_two_above
from tcdsl.ir.loops.builder import Offset, fixed
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.program import Group
from tcdsl.lower.layout.flatten import merge_indices
from tcdsl.schedule.common.typical import typical_nest
from tcdsl.schedule.gpu.builder import GpuBuilder, GpuContext, IndexValues
from tcdsl.schedule.gpu.choice import BlockChoice, Choice
from tcdsl.schedule.gpu.plan import THREADS, ThreadPlan, best_plan
from tcdsl.schedule.gpu.ragged import LongRows, with_lanes
from tcdsl.schedule.gpu.splits import Split, split_reduction
from tcdsl.schedule.gpu.tile import SPLIT, ThreadWriter
from tcdsl.schedule.gpu.transpose import write_transpose
from tcdsl.schedule.machines import WARP

_SHARE = "@share"  # not SPLIT, as a merge may be split in its turn
_GROUP_POINTS = 8  # of each thread, in a group's largest nest


def write_plain(context: GpuContext, nest: FlatNest) -> None:
    code, is_atomic = context.code, nest.may_use_atomics and not nest.is_repeatable
    whole, nest = nest, with_lanes(context, nest, is_atomic)
    serial = [index for index in nest.ordered if not is_atomic and index not in nest.ragged]
    spread = tuple(index for index in nest.left if index not in (*serial, *nest.ragged))
    chosen = Choice(context, nest, spread).answer()
    if chosen is None and write_transpose(context, nest):
        return
    plan = chosen if isinstance(chosen, ThreadPlan) else best_plan(context, nest, spread)
    if chosen is None and (parts := _peeled(context, nest, plan)):
        for part in parts:
            write_plain(context, part)
        return
    splits, order = plan.parts(context, nest), plan.left[::-1]
    context.plans.append((typical_nest(nest), replace(plan, splits=typical(splits))))
    split = split_reduction(context, nest, splits, nest.written, order, (SPLIT, _SHARE))
    long_rows = LongRows.of(context, whole, nest, plan, is_atomic)
    writer = ThreadWriter(context, split, plan, is_atomic, long_rows.excludes if long_rows else None)
    with code.launch(splits * writer.rounds, plan.threads) as (block, thread), ExitStack() as loops:
        own, round = code.digits(block, [splits, writer.rounds])
        writer.write(round, thread, {SPLIT: own, **_one_by_one(code, nest, serial, loops)})
    if long_rows:
        long_rows.write()
    if split.merge:
        extents = {index: split.merge.extents[index] for index in (_SHARE, *order)}
        with code.only_if(split.is_split):
            write_plain(context, merge_indices(replace(split.merge, extents=extents)))


def write_group(context: GpuContext, group: Group[FlatNest]) -> None:
    """A block takes one turn through all the nests."""
    code, nests = context.code, group.body
    indices, counts = list(group.extents), list(group.extents.values())
    points = max(nest.volume for nest in nests) // typical_volume(counts)
    threads = BlockChoice(context, tuple(nests), threads_for(points)).answer()
    with code.launch(volume(counts), threads) as (block, thread):
        outer = dict(zip(indices, code.digits(block, counts), strict=True))
        for number, nest in enumerate(nests):
            if number:
                code.barrier()
            write_in_worker(context, nest, outer, thread, threads)


def threads_for(points: int, results: int = 1) -> int:
    """Those of a block that runs a nest alone, and that has one for each of `results` if it can."""
    return min(THREADS, max(WARP, power_of_two_above(max(results, ceil_div(points, _GROUP_POINTS)))))


def write_in_worker(context: GpuContext, nest: FlatNest, outer: IndexValues, thread: Offset, threads: int) -> None:
    """One block of `threads` runs all of a nest at the `outer` indices, or else one thread does."""
    code, serial = context.code, [index for index in nest.ordered if index not in nest.ragged]
    spread = tuple(index for index in nest.left if index not in (*outer, *serial, *nest.ragged))
    chosen = Choice(context, nest, spread, threads).answer()
    plan = chosen if isinstance(chosen, ThreadPlan) else best_plan(context, nest, spread, threads)
    context.plans.append((typical_nest(nest), plan))
    writer = ThreadWriter(context, Split.none(nest), plan)
    rounds = writer.rounds
    unroll = rounds if isinstance(rounds, int) and 0 < rounds <= 2 and not nest.reduced else 1
    with context.briefly(), code.inline(), ExitStack() as loops:
        round = loops.enter_context(code.loop("turn", fixed(0), fixed(rounds), unroll=unroll))
        writer.write(round, thread, outer | _one_by_one(code, nest, serial, loops))


def _one_by_one(code: GpuBuilder, nest: FlatNest, indices: Sequence[str], loops: ExitStack) -> IndexValues:
    return {i: loops.enter_context(code.loop(i, fixed(0), fixed(nest.extents[i]), unroll=1)) for i in indices}


def _peeled(context: GpuContext, nest: FlatNest, plan: ThreadPlan) -> list[FlatNest]:
    """A large nest whose extents no tile divides, as one that tiles do divide and a small rest. Otherwise nothing."""
    multiple = context.thresholds.gpu_peeled_multiple
    is_large = nest.count(nest.left) >= 4 * context.busy_threads
    long = [index for index in plan.left if nest.typical_extents[index] >= 4 * multiple]
    if nest.ordered or nest.ragged or not is_large or not long or not plan.tile.keys().isdisjoint(nest.left):
        return []
    index = long[-1]  # the slowest, along which a tile keeps a warp's accesses together
    extent = maximum(nest.extents[index], 0)
    start, rest = extent // multiple * multiple, extent % multiple
    bulk = nest.reindex({**nest.extents, index: start}, {})
    if not rest or index not in best_plan(context, bulk, bulk.left).tile:
        return []
    return [bulk, nest.reindex({**nest.extents, index: rest}, {index: expr_of(variable(index) + start)})]
