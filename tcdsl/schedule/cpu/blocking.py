"""Choose a nest's loop order and its cache blocking: boxes of tiles that fit the cache and are plenty for the threads.

A thread takes one *chunk* at a time: a block of the target with all of its reduction or, if the reduction is *split*,
with one share of it. The search starts from a single block and keeps halving the index that costs least. Nothing here
depends on the number of threads, so neither do the results.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from tcdsl.arith.integers import ceil_div, even_piece
from tcdsl.ir.nests.long_sums import most_in_a_row
from tcdsl.ir.nests.nest import TypicalNest
from tcdsl.ir.tensor.nodes import Expr
from tcdsl.schedule.common.operands import LINE_BYTES, Operand, find_axes, is_fresh, operand, operands, points
from tcdsl.schedule.cpu.bands import banded_indices, most_trips, trips
from tcdsl.schedule.cpu.fixed_order import fixed_blocks, keeps_the_order
from tcdsl.schedule.cpu.plan import CpuPlan, Tile
from tcdsl.schedule.cpu.ragged import uncut
from tcdsl.schedule.cpu.tile_costs import pack_cycles
from tcdsl.schedule.cpu.tiling import best_tiles
from tcdsl.schedule.machines import Cpu

MAX_SPLITS = 64
_MAX_TILES_TRIED = 4
_SCRATCH_SHARE, _FREE_SCRATCH_BYTES = 0.8, 1 << 20  # scratch memory stays within the size of the nest's arrays
_CLOSE_ENOUGH = 1.3  # times the best tile's cycles, for a tile to be tried
_EXCESS_WEIGHT = 0.05  # steers the search away from oversized blocks, gently enough for the traffic to choose the way


def best_plan(nest: TypicalNest, cpu: Cpu) -> CpuPlan:
    tiles = best_tiles(nest, cpu)
    tiles = [tile for tile in tiles if tile.cycles <= _CLOSE_ENOUGH * tiles[0].cycles]
    # Memory traffic can overturn the tiles' order, but only between those that lay data out differently.
    distinct = {(tile.lane, tile.packed): tile for tile in reversed(tiles)}
    first, *others = sorted(distinct.values(), key=lambda tile: tile.cycles)[:_MAX_TILES_TRIED]
    best = plan_for(nest, first, cpu)
    for tile in others:
        if tile.cycles < best.cycles:  # a plan only adds to its tile's cycles
            best = min(best, plan_for(nest, tile, cpu), key=lambda plan: plan.cycles)
    return best


def plan_for(nest: TypicalNest, tile: Tile, cpu: Cpu) -> CpuPlan:
    return _Search(nest, tile, cpu).run()


def is_within_limits(nest: TypicalNest, plan: CpuPlan, cpu: Cpu) -> bool:
    """Whether a plan from the tuner keeps to the rules for long sums and scratch memory."""
    return keeps_the_order(nest, plan) and _Search(nest, plan.tile, cpu).allows(plan)


def loop_order(nest: TypicalNest, tile: Tile) -> tuple[str, ...]:
    """Left indices, then reduced ones, each by falling stride in the largest arrays that are read in place."""
    target = operand(nest.target, nest.extents)
    read = operands(nest, nest.value, nest.condition)
    laid_out = [source for source in read if source.expr in tile.packed and tile.lane in source.indices]
    ranked = sorted([target, *read], key=lambda source: (source in laid_out, -source.distinct(nest.extents)))
    if tile.packed:
        ranked.insert(0, target)

    def key(index: str) -> tuple[float, ...]:
        if nest.is_repeatable and index in nest.reduced:
            return (True, nest.reduced.index(index))
        strides = (-math.inf if index in s.hidden else -abs(s.strides.get(index, 0)) for s in ranked)
        return (index in nest.reduced, index == tile.lane and index in nest.reduced, *strides)

    return (*nest.group_indices, *nest.ordered, *sorted(nest.free, key=key))


def is_worth_threads(nest: TypicalNest, tile: Tile, cpu: Cpu) -> bool:
    return _Search(nest, tile, cpu).is_parallel


def whole_plan(nest: TypicalNest, tile: Tile) -> CpuPlan:
    """The nest as one block or, in a group, as one for each iteration of the group's loop."""
    order = loop_order(nest, tile)
    blocks = {**nest.extents, **dict.fromkeys(nest.group_indices, 1)}
    blocks |= {index: min(size, nest.extents[index]) for index, size in fixed_blocks(nest).items()}
    return CpuPlan(tile, order, blocks, tuple(index for index in order if index not in nest.reduced))


class _Fetch(NamedTuple):
    """What one block of an operand costs. A packed operand could instead come from a copy that all workers share."""

    cycles: float
    resident: float  # the bytes that should stay in the cache while the block runs, if it uses them again
    elements: int = 0  # that are read in place
    cycles_from_copy: float = 0
    copy_cycles: float = 0
    copy_bytes: float = math.inf


class _Option(NamedTuple):
    """A plan without its tile and loop order, which a search never changes."""

    excess: float  # how far the blocks are over the limits, in doublings
    cycles: float
    blocks: Mapping[str, int]
    block_order: tuple[str, ...]
    splits: int
    shared: tuple[Expr, ...]


class _Search:
    def __init__(self, nest: TypicalNest, tile: Tile, cpu: Cpu) -> None:
        self.nest, self.tile, self.whole = nest, tile, whole_plan(nest, tile)
        self.costs = costs = cpu.costs
        self.uncut = uncut(nest)
        self.cache = costs.block_l2_share * min(cpu.l2_bytes, costs.max_l2_bytes)
        self.target = operand(nest.target, nest.extents)
        self.operands = sorted(operands(nest, *nest.inputs), key=lambda source: -source.distinct(nest.extents))
        self.operands = [source for n, source in enumerate(self.operands) if n < 6 or source.expr in tile.packed]
        self.bytes = {s.expr: s.distinct(nest.extents) * s.bytes for s in (self.target, *self.operands)}
        self.outputs = math.prod(nest.extents[index] for index in nest.left)
        self.total_bytes = self.outputs * nest.value.type.bytes
        self.scratch_limit = _SCRATCH_SHARE * sum(self.bytes.values()) + _FREE_SCRATCH_BYTES
        work = tile.cycles + sum(self.bytes.values()) / costs.near_bytes_per_cycle
        self.is_parallel = not nest.is_grouped and work >= costs.min_parallel_cycles
        self.min_chunks = costs.many_workers if work >= costs.large_nest_cycles else 1
        self.packed_axes = {
            s.expr: find_axes(s.element, nest.extents, tile.lane) for s in self.operands if s.expr in tile.packed
        }
        self.whole_copies = {  # the elements in a copy of all of an operand, and the cycles to fetch them
            s.expr: (self._packed_size(s, nest.extents), self._traffic(s, *s.runs(nest.extents)))
            for s in self.operands
            if s.expr in tile.packed
        }
        self.moved_by = {  # the indices whose next block needs other elements of an operand
            s.expr: s.indices.union(nest.group_indices if is_fresh(nest, s) else ()) for s in self.operands
        }
        self.fetches: dict[Hashable, _Fetch] = {}
        # A window's short indices, such as k in X(i + k), are halved last: each half would fetch the operand again.
        windows = [axis.weights for source in self.operands for axis in source.axes if axis.is_window(nest.extents)]
        self.taps = {
            i for weights in windows for i in weights if nest.extents[i] < max(nest.extents[j] for j in weights)
        }
        self.taps = {index for index in self.taps if nest.extents[index] <= 8}
        # So are reduced indices that guards confine to a band, where most blocks would be empty.
        self.banded = banded_indices(nest)
        self.taps |= self.banded
        self.widest = {index: most_trips(nest, index) for index in self.banded}
        left = self.whole.block_order
        stays = [
            tuple(sorted(left, key=lambda i: i not in (*nest.group_indices, *s.indices))) for s in self.operands[:3]
        ]
        self.block_orders = list(dict.fromkeys([left, *stays]))
        terms = self._longest(dict.fromkeys(nest.left, 1) | {index: nest.extents[index] for index in nest.reduced})
        self.max_steps = most_in_a_row(nest, math.prod(terms.values())) or math.inf

    def run(self) -> CpuPlan:
        best = current = self._costed(self.whole.blocks)
        setbacks = 0
        while setbacks < 3:
            choices = [*self._halvings(current.blocks, taps=False)]
            if not choices or self._steps(current.blocks, self.taps) > self.max_steps:
                choices += self._halvings(current.blocks, taps=True)
            if not choices:
                break
            current = min(map(self._costed, choices), key=lambda new: new.cycles * (1 + _EXCESS_WEIGHT * new.excess))
            if (current.excess, current.cycles) < (best.excess, best.cycles):
                best, setbacks = current, 0
            elif not best.excess:
                setbacks += 1 if self.is_parallel else 3
        return CpuPlan(
            self.tile, self.whole.order, best.blocks, best.block_order, best.splits, best.shared, best.cycles
        )

    def allows(self, plan: CpuPlan) -> bool:
        nest, size = self.nest, self.nest.value.type.bytes
        shared = plan.splits * self.total_bytes if plan.splits > 1 else 0
        has_partials = plan.reduction_blocks(nest) > plan.splits
        private = size * math.prod(plan.blocks[index] for index in nest.left) if has_partials else 0
        for source in self.operands:
            if source.expr in plan.shared:
                shared += self._packed_size(source, nest.extents) * source.expr.type.bytes
            elif source.expr in plan.tile.packed:
                private += self._packed_size(source, plan.blocks) * source.expr.type.bytes
        is_accurate = self._steps(plan.blocks, nest.reduced) <= self.max_steps
        return is_accurate and shared <= self.scratch_limit and private <= 2 * self.cache

    def _halvings(self, blocks: Mapping[str, int], taps: bool) -> Iterator[dict[str, int]]:
        for index, extent in self.nest.extents.items():
            size = self.tile.size(index)
            total, now = ceil_div(extent, size), ceil_div(blocks[index], size)
            if self.nest.is_repeatable and index in self.nest.reduced:
                continue
            if now > 1 and index in self.nest.free and index not in self.uncut and (index in self.taps) == taps:
                half = ceil_div(now, 2)
                even = (n for n in range(half, max(now // 3, half - 64, 1) - 1, -1) if total % n == 0)
                yield {**blocks, index: size * next(even, even_piece(total, half))}

    def _reached(self, blocks: Mapping[str, int]) -> Mapping[str, int]:
        """The blocks without the parts that guards keep the loops out of."""
        if not self.banded:
            return blocks
        nest = self.nest
        counts = {index: trips(nest, nest.ranges, index, lambda other: blocks[other] - 1) for index in self.banded}
        return {**blocks, **{index: min(blocks[index], math.ceil(count)) for index, count in counts.items()}}

    def _longest(self, blocks: Mapping[str, int]) -> Mapping[str, int]:
        """As `_reached`, but where a band is widest, since the rule for long sums holds for every element."""
        reached = self._reached(blocks)
        return {**reached, **{i: max(reached[i], min(blocks[i], most)) for i, most in self.widest.items()}}

    def _steps(self, blocks: Mapping[str, int], indices: Iterable[str]) -> int:
        """How many terms an accumulator adds in one block, over the reduced ones of `indices`."""
        tile, steps = self.tile, 1
        if self.banded:
            blocks = self._longest({**blocks, **{index: tile.size(index) for index in self.nest.left}})
        for index in indices:
            if index in self.nest.reduced and index not in self.uncut:  # whose loop carries its own totals
                steps *= ceil_div(blocks[index], tile.size(index)) if index == tile.lane else blocks[index]
        return steps

    def _traffic(self, source: Operand, count: int, run: int) -> float:
        """The cycles that fetching `count` stretches of `run` bytes of an operand takes."""
        costs = self.costs
        if self.bytes[source.expr] <= self.cache * costs.near_share or is_fresh(self.nest, source):
            return count * (run + LINE_BYTES / 2) / costs.near_bytes_per_cycle
        return count * ((run + LINE_BYTES) / costs.far_bytes_per_cycle + costs.far_run_cycles)

    def _packed_size(self, source: Operand, blocks: Mapping[str, int]) -> int:
        sizes = {**blocks, **{index: size for index, size in self.tile.sizes.items() if size > blocks[index]}}
        return math.prod([axis.distinct(sizes) for axis in self.packed_axes[source.expr]])

    def _costed(self, blocks: Mapping[str, int]) -> _Option:
        """The best plan with these blocks."""
        nest, tile, costs = self.nest, self.tile, self.costs
        counts = {index: ceil_div(extent, blocks[index]) for index, extent in nest.extents.items()}
        left_blocks, reduction_blocks = points(counts, nest.left), points(counts, nest.reduced)
        stores = self._fetch(self.target, blocks).cycles
        fixed = tile.cycles + left_blocks * (stores + reduction_blocks * costs.block_cycles)
        resident = 0.0
        if reduction_blocks > 1:
            vectors = self.outputs if tile.lane in nest.reduced else self.outputs / tile.width
            fixed += reduction_blocks * vectors * costs.partial_total_cycles
            resident = 2 * self.total_bytes / left_blocks
        reached = self._reached(blocks)
        fetches = [self._fetch(s, blocks if s.expr in tile.packed else reached) for s in self.operands]
        terms = points(self._reached({**blocks, **dict.fromkeys(nest.left, 1)}), nest.reduced)
        uses = points(blocks, nest.left) * terms
        resident = sum([fetch.resident for fetch in fetches if uses > 2 * fetch.elements], resident)
        steps = self._steps(blocks, nest.reduced)
        excess = max(0, math.log2(max(resident, 1) / self.cache)) + math.log2(max(1, steps / self.max_steps))
        options = []
        for splits in self._split_choices(left_blocks, reduction_blocks):
            # Only chunks with a single block of the reduction can leave an operand at hand for the next.
            for order in self.block_orders if splits == reduction_blocks else self.block_orders[:1]:
                times = [left_blocks * reduction_blocks] * len(fetches)
                if splits == reduction_blocks:
                    times = [min(times[0], self._times_fetched(s, order, counts, splits)) for s in self.operands]
                cycles, shared = self._shared_out(fixed, splits, fetches, times)
                cycles *= self._idling(splits * left_blocks)
                options.append(_Option(excess, cycles, blocks, order, splits, shared))
        return min(options, key=lambda option: option.cycles)

    def _fetch(self, source: Operand, blocks: Mapping[str, int]) -> _Fetch:
        """Remembered, as halving one index leaves the blocks of many operands as they were."""
        key = (source.expr, source is self.target, *map(blocks.get, source.indices))
        if key not in self.fetches:
            is_packed = source is not self.target and source.expr in self.tile.packed
            self.fetches[key] = self._packed_fetch(source, blocks) if is_packed else self._direct_fetch(source, blocks)
        return self.fetches[key]

    def _direct_fetch(self, source: Operand, blocks: Mapping[str, int]) -> _Fetch:
        count, run = source.runs(blocks)
        return _Fetch(self._traffic(source, count, run), count * max(run, LINE_BYTES), source.distinct(blocks))

    def _packed_fetch(self, source: Operand, blocks: Mapping[str, int]) -> _Fetch:
        costs, (whole, whole_traffic) = self.costs, self.whole_copies[source.expr]
        each = pack_cycles(source, self.tile.lane, self.tile.width, blocks, costs)
        size = self._packed_size(source, blocks)
        size_bytes, whole_bytes = size * source.expr.type.bytes, whole * source.expr.type.bytes
        once = costs.parallel_loop_cycles + whole * each + whole_traffic + whole_bytes / costs.far_bytes_per_cycle
        cycles = self._traffic(source, *source.runs(blocks)) + size * each + costs.pack_block_cycles
        return _Fetch(cycles, size_bytes, 0, size_bytes / costs.far_bytes_per_cycle, once, whole_bytes)

    def _shared_out(
        self, cycles: float, splits: int, fetches: Iterable[_Fetch], times_fetched: Iterable[int]
    ) -> tuple[float, tuple[Expr, ...]]:
        """The cycles with those of fetches and splits added, and the operands whose shared copies pay."""
        costs, scratch, shared = self.costs, 0.0, []
        if splits > 1:
            scratch = splits * self.total_bytes
            cycles += costs.parallel_loop_cycles + 2 * scratch / costs.far_bytes_per_cycle
        for source, fetch, times in zip(self.operands, fetches, times_fetched, strict=True):
            pays = fetch.copy_cycles + times * fetch.cycles_from_copy < times * fetch.cycles
            may_share = self.is_parallel or (self.nest.is_grouped and not is_fresh(self.nest, source))
            if pays and may_share and scratch + fetch.copy_bytes <= self.scratch_limit:
                cycles = cycles + fetch.copy_cycles + times * fetch.cycles_from_copy
                scratch += fetch.copy_bytes
                shared.append(source.expr)
            else:
                cycles += times * fetch.cycles
        return cycles, tuple(shared)

    def _idling(self, chunks: int) -> float:
        """The factor on the time, for workers that have run out of chunks."""
        if not self.is_parallel:
            return 1
        costs = self.costs
        idle_share = costs.idle_chunks / min(chunks, costs.enough_chunks)
        return 1 + idle_share + costs.few_chunks_penalty * (chunks < self.min_chunks)

    def _times_fetched(self, source: Operand, order: Iterable[str], counts: Mapping[str, int], splits: int) -> int:
        """A worker's next chunk finds the same block of the operand at hand, until an index of the operand moves on."""
        own, chunks, keys = self.moved_by[source.expr], splits, splits
        for index in order:
            if counts[index] > 1:
                chunks *= counts[index]
                keys = chunks if index in own else keys
        return keys + (self.costs.typical_workers - 1) * self.is_parallel

    def _split_choices(self, left_blocks: int, reduction_blocks: int) -> list[int]:
        if (
            not self.is_parallel
            or self.nest.ordered
            or self.nest.is_repeatable
            or left_blocks >= self.costs.many_workers
        ):
            return [1]
        # With one term in each share, merging the shares would be the same nest again, and be split again.
        terms = points(self.nest.extents, self.nest.reduced)
        most = min(reduction_blocks, terms // 2, MAX_SPLITS, int(self.scratch_limit // self.total_bytes))
        return sorted({1, *(count for count in (2, 4, 8, 16, 32, most) if 1 < count <= most)})
