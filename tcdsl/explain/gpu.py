"""One part of a GPU kernel in words: its launches, how threads share each nest, and what makes it slow.

Y: sum over k
  a matrix product of (i) by (j); tiles of 128 x 64, 16 deep, staged in shared memory; 8 x 8 for each thread
  128 blocks of 128 threads
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tcdsl.arith.extents import typical
from tcdsl.explain.gpu_pairs import describe_pairs
from tcdsl.explain.idle import idle_points
from tcdsl.explain.words import KernelPart, Names, address_source, ordered_scatter
from tcdsl.ir.concrete.program import Repeat, typical_runs
from tcdsl.ir.loops.nodes import Address, Atomic, Launch, Load, Space, StartCopy, Store
from tcdsl.ir.nests.long_sums import most_in_a_row
from tcdsl.ir.nests.nest import FlatNest, Nest
from tcdsl.ir.nests.program import Group
from tcdsl.ir.nests.ragged import LANE
from tcdsl.schedule.common.operands import operands
from tcdsl.schedule.common.steps import shared_out
from tcdsl.schedule.gpu import contraction_plan, plan
from tcdsl.schedule.gpu.contraction_form import Contraction
from tcdsl.schedule.gpu.ragged import RowLimit
from tcdsl.schedule.machines import WARP
from tcdsl.support.spelling import counted, listed

_MANY_POINTS = 1 << 16  # for one block alone
_PLACES = {Space.STACK: "the thread's own memory", Space.SHARED: "shared memory"}


def describe(part: KernelPart) -> Iterator[str]:
    grids = [(blocks, launch.threads) for launch in part.find(Launch) if (blocks := typical(launch.blocks))]
    shapes = ", then ".join(f"{counted(blocks, 'block')} of {counted(threads, 'thread')}" for blocks, threads in grids)
    shapes = shapes or "no blocks at the typical sizes"
    if isinstance(part.step, Repeat) and any(nest.block for nest in part.nests):
        yield from describe_pairs(part, part.step, shapes)
        return
    if isinstance(part.step, Repeat):
        yield from _loop(part, part.step, shapes)
        return
    if isinstance(part.step, Group):
        yield part.group_heading(part.step, f"in one launch of {shapes}", "shared memory")
    # Further plans of a single nest are for its ragged edge, or for merging its shares.
    for nest, (flat, chosen) in zip(part.nests, part.section.plans, strict=False):
        names = Names(nest, flat)
        notes = [] if flat.is_grouped else [f"{shapes}{_vectors(part)}"]
        yield from names.entry(
            _choices(flat, chosen, names), [*notes, *_slow_paths(part, flat, names), *idle_points(nest)]
        )
        for _, limit in part.section.plans:
            if isinstance(limit, RowLimit):
                yield f"  a row with over {limit.length} of {limit.along} is left to a block of {limit.threads} threads"
        if not flat.is_grouped and nest.volume >= _MANY_POINTS and {blocks for blocks, _ in grids} == {1}:
            yield "  slow: one block, as too few points are independent"


def _loop(part: KernelPart, loop: Repeat[Nest | Group[Nest]], shapes: str) -> Iterator[str]:
    plans = [chosen for _, chosen in part.section.plans if isinstance(chosen, plan.ThreadPlan)]
    worker = "thread" if all(chosen.threads == 1 for chosen in plans) else "block"
    is_alone = all(each.count == 1 for each in shared_out(loop))
    spaces = {store.address.buffer.name: store.address.buffer.space for store in part.find(Store)}
    kept = [
        f"{listed(own)} {'stay' if own[1:] else 'stays'} in {place}"
        for space, place in _PLACES.items()
        if (own := [name for name in part.private if spaces.get(name) is space])
    ]
    how = f"one {worker} runs" if is_alone else f"each {worker} takes its own channels through"
    yield "; ".join([f"{how} all turns, in one launch of {shapes}", *kept])
    entries = []
    for nest, (flat, chosen) in zip(part.nests, part.section.plans, strict=True):
        names = Names(nest, flat)
        entries.append(
            names.entry(_choices(flat, chosen, names), [*_slow_paths(part, flat, names), *idle_points(nest)])
        )
    yield from part.outline(iter(entries))
    if is_alone and worker == "thread" and sum(n for _, n in typical_runs(loop)) >= _MANY_POINTS:
        yield "  slow: one thread, as each turn waits for the one before"


def _choices(nest: FlatNest, chosen: object, names: Names) -> Iterator[str]:
    match chosen:
        case (Contraction() as form, contraction_plan.ContractionPlan() as tiles):
            rows, columns = (f"({names(*side.indices)})" for side in form.sides)
            yield f"a matrix product of {rows} by {columns}"
            yield f"tiles of {tiles.tile[0]} x {tiles.tile[1]}, {tiles.depth} deep, staged in shared memory"
            if copied := [s.name for s, copy in zip(form.sources, tiles.copies, strict=True) if copy.is_async]:
                yield f"asynchronous copies of {listed(list(dict.fromkeys(copied)))}, in {tiles.stages} stages"
            type = tiles.tensor_type and tiles.tensor_type.value.replace("float32", "TF32")
            owner = f"warp, on tensor cores in {type}" if tiles.tensor_type else "thread"
            yield f"{tiles.share[0]} x {tiles.share[1]} for each {owner}"
            yield from _shares(tiles.splits)
            yield from ["tuned"] * tiles.is_tuned
        case plan.ThreadPlan():
            tile = {index: size for index, size in chosen.tile.items() if size > 1}
            yield f"tile {names.sizes(tile)} for each thread" if tile else "one point at a time for each thread"
            if LANE in chosen.left:
                yield f"{nest.extents[LANE]} threads share each range"
            if chosen.team > 1:
                yield f"teams of {chosen.team} threads share a reduction"
            yield from _shares(chosen.splits)
            if terms := most_in_a_row(nest, chosen.most_terms):
                yield f"a thread's sum is carried into float64 every {terms} terms"
            yield from ["tuned"] * chosen.is_tuned
        case _:
            assert isinstance(chosen, Mapping)
            read, write = names(chosen["@read"]), names(chosen["@write"])
            yield f"read along {read} and written along {write}, turned in shared memory in squares of {WARP} x {WARP}"


def _shares(splits: int) -> Iterator[str]:
    if splits > 1:
        yield f"the reduction is cut into {splits} shares, which another launch merges"


def _vectors(part: KernelPart) -> str:
    moves: list[tuple[Address, int]] = [(load.address, load.lanes) for load in part.find(Load)]
    moves += [(store.address, store.value.lanes) for store in part.find(Store)]
    moves += [(copy.source, copy.lanes) for copy in part.find(StartCopy)]
    wide = sorted({at.buffer.name for at, lanes in moves if lanes > 1 and at.buffer.space is Space.ARGUMENT})
    return f"; vector accesses to {listed(wide)}" if wide else ""


def _slow_paths(part: KernelPart, nest: FlatNest, names: Names) -> Iterator[str]:
    if nest.ordered and any(part.find(Atomic)):
        yield "slow: points can reach the same element, so it is updated by atomics, in no fixed order"
    elif nest.ordered:
        yield ordered_scatter(nest, names)
    for source in operands(nest, *nest.inputs):
        if source.hidden:
            yield f"slow: {source.element.array} is gathered, as its addresses {address_source(source.element)}"
