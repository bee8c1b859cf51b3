"""Choose a nest's loop order and its cache blocking: boxes of tiles that fit the cache and are plenty for the threads.

A thread takes one *chunk* at a time: a block of the target with all of its reduction or, if the reduction is *split*,
with one share of it. The search starts from a single block and keeps halving the index that costs least. Nothing here
depends on the number of threads, so neither do the results.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from tcdsl.arith.integers import ceil_div, even_piece
from tcdsl.ir.nests.long_sums import most_in_a_row
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.schedule.common.operands import LINE_BYTES, Operand, find_axes, is_fresh, operand, operands
from tcdsl.schedule.cpu.bands import banded_indices, most_trips, trips
from tcdsl.schedule.cpu.plan import CpuPlan, Tile
from tcdsl.schedule.cpu.tile_costs import pack_cycles
from tcdsl.schedule.cpu.tiling import best_tiles
from tcdsl.schedule.machines import Cpu

MAX_SPLITS = 64
_MAX_TILES_TRIED = 4
_SCRATCH_SHARE, _FREE_SCRATCH_BYTES = 0.8, 1 << 20  # scratch memory stays within the size of the nest's arrays
_CLOSE_ENOUGH = 1.3  # times the best tile's cycles, for a tile to be tried
_EXCESS_WEIGHT = 0.05  # steers the search away from oversized blocks, gently enough for the traffic to choose the way


def best_plan(nest: FlatNest, cpu: Cpu) -> CpuPlan:
    tiles = best_tiles(nest, cpu)
    tiles = [tile for tile in tiles if tile.cycles <= _CLOSE_ENOUGH * tiles[0].cycles]
    # Memory traffic can overturn the tiles' order, but only between those that lay data out differently.
    distinct = {(tile.lane, tile.packed): tile for tile in reversed(tiles)}
    close = sorted(distinct.values(), key=lambda tile: tile.cycles)[:_MAX_TILES_TRIED]
    return min((plan_for(nest, tile, cpu) for tile in close), key=lambda plan: plan.cycles)


def plan_for(nest: FlatNest, tile: Tile, cpu: Cpu) -> CpuPlan:
    return _Search(nest, tile, cpu).run()


def is_within_limits(nest: FlatNest, plan: CpuPlan, cpu: Cpu) -> bool:
    """Whether a plan from the tuner keeps to the rules for long sums and scratch memory."""
    return _Search(nest, plan.tile, cpu).allows(plan)


def loop_order(nest: FlatNest, tile: Tile) -> tuple[str, ...]:
    """Left indices, then reduced ones, each by falling stride in the largest arrays that are read in place."""
    target = operand(nest.target, nest.extents)
    read = operands(nest, nest.value, nest.condition)
    laid_out = [source for source in read if source.expr in tile.packed and tile.lane in source.indices]
    ranked = sorted([target, *read], key=lambda source: (source in laid_out, -source.distinct(nest.extents)))
    if tile.packed:
        ranked.insert(0, target)

    def key(index: str) -> tuple[float, ...]:
        strides = (-math.inf if index in s.hidden else -abs(s.strides.get(index, 0)) for s in ranked)
        return (index in nest.reduced, index == tile.lane and index in nest.reduced, *strides)

    return (*nest.group_indices, *nest.ordered, *sorted(nest.free, key=key))


def is_worth_threads(nest: FlatNest, tile: Tile, cpu: Cpu) -> bool:
    return _Search(nest, tile, cpu).is_parallel


def whole_plan(nest: FlatNest, tile: Tile) -> CpuPlan:
    """The nest as one block or, in a group, as one for each iteration of the group's loop."""
    order = loop_order(nest, tile)
    blocks = {**nest.extents, **dict.fromkeys(nest.group_indices, 1)}
    return CpuPlan(tile, order, blocks, tuple(index for index in order if index not in nest.reduced))


@dataclass(frozen=True)
class _Fetch:
    """What one block of an operand costs. A packed operand could instead come from a copy that all workers share."""

    source: Operand
    cycles: float
    resident: float  # the bytes that should stay in the cache while the block runs
    cycles_from_copy: float = 0
    copy_cycles: float = 0
    copy_bytes: float = math.inf


class _Search:
    def __init__(self, nest: FlatNest, tile: Tile, cpu: Cpu) -> None:
        self.nest, self.tile, self.whole = nest, tile, whole_plan(nest, tile)
        self.costs = costs = cpu.costs
        self.cache = costs.block_l2_share * min(cpu.l2_bytes, costs.max_l2_bytes)
        self.target = operand(nest.target, nest.extents)
        self.operands = sorted(operands(nest, *nest.inputs), key=lambda source: -source.distinct(nest.extents))
        self.operands = [source for n, source in enumerate(self.operands) if n < 6 or source.expr in tile.packed]
        self.bytes = {s.expr: s.distinct(nest.extents) * s.element.type.bytes for s in (self.target, *self.operands)}
        self.outputs = math.prod(nest.extents[index] for index in nest.left)
        self.total_bytes = self.outputs * nest.value.type.bytes
        self.scratch_limit = _SCRATCH_SHARE * sum(self.bytes.values()) + _FREE_SCRATCH_BYTES
        work = tile.cycles + sum(self.bytes.values()) / costs.near_bytes_per_cycle
        self.is_parallel = not nest.is_grouped and work >= costs.min_parallel_cycles
        self.min_chunks = costs.many_workers if work >= costs.large_nest_cycles else 1
        self.packed_axes = {
            s.expr: find_axes(s.element, nest.extents, tile.lane) for s in self.operands if s.expr in tile.packed
        }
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
            blocks = current[1].blocks
            choices = [*self._halvings(blocks, taps=False)]
            if not choices or self._steps(blocks, self.taps) > self.max_steps:
                choices += self._halvings(blocks, taps=True)
            if not (options := [*map(self._costed, choices)]):
                break
            current = min(options, key=lambda option: option[1].cycles * (1 + _EXCESS_WEIGHT * option[0]))
            if (current[0], current[1].cycles) < (best[0], best[1].cycles):
                best, setbacks = current, 0
            elif not best[0]:
                setbacks += 1 if self.is_parallel else 3
        return best[1]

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
            if now > 1 and index in self.nest.free and (index in self.taps) == taps:
                half = ceil_div(now, 2)
                even = (n for n in range(half, max(now // 3, half - 64, 1) - 1, -1) if total % n == 0)
                yield {**blocks, index: size * next(even, even_piece(total, half))}

    def _reached(self, blocks: Mapping[str, int]) -> dict[str, int]:
        """The blocks without the parts that guards keep the loops out of."""
        nest, reached = self.nest, dict(blocks)
        for index in self.banded:
            count = trips(nest, nest.ranges, index, lambda other: blocks[other] - 1)
            reached[index] = min(blocks[index], math.ceil(count))
        return reached

    def _longest(self, blocks: Mapping[str, int]) -> dict[str, int]:
        """As `_reached`, but where a band is widest, since the rule for long sums holds for every element."""
        reached = self._reached(blocks)
        return reached | {index: max(reached[index], min(blocks[index], most)) for index, most in self.widest.items()}

    def _steps(self, blocks: Mapping[str, int], indices: Iterable[str]) -> int:
        """How many terms an accumulator adds in one block, over the reduced ones of `indices`."""
        lanes = {self.tile.lane: self.tile.size(self.tile.lane or "")}
        blocks = self._longest({**blocks, **{index: self.tile.size(index) for index in self.nest.left}})
        return math.prod(
            ceil_div(blocks[index], lanes.get(index, 1)) for index in indices if index in self.nest.reduced
        )

    def _traffic(self, source: Operand, blocks: Mapping[str, int]) -> float:
        """The cycles that fetching one block of an operand takes."""
        (count, run), costs = source.runs(blocks), self.costs
        if self.bytes[source.expr] <= self.cache * costs.near_share or is_fresh(self.nest, source):
            return count * (run + LINE_BYTES / 2) / costs.near_bytes_per_cycle
        return count * ((run + LINE_BYTES) / costs.far_bytes_per_cycle + costs.far_run_cycles)

    def _packed_size(self, source: Operand, blocks: Mapping[str, int]) -> int:
        axes = self.packed_axes[source.expr]
        sizes = {index: max(size, self.tile.size(index)) for index, size in blocks.items()}
        return math.prod(min(axis.length(sizes), math.prod(sizes[index] for index in axis.weights)) for axis in axes)

    def _costed(self, blocks: Mapping[str, int]) -> tuple[float, CpuPlan]:
        """How far the blocks are over the limits (in doublings), and the best plan with them."""
        nest, tile, costs = self.nest, self.tile, self.costs
        plan = replace(self.whole, blocks=blocks)
        counts = {index: plan.count(nest, index) for index in nest.extents}
        left_blocks, reduction_blocks = math.prod(counts[i] for i in nest.left), plan.reduction_blocks(nest)
        fetches = self._fetches(blocks)
        fixed = tile.cycles + left_blocks * (self._traffic(self.target, blocks) + reduction_blocks * costs.block_cycles)
        resident = 0.0
        if reduction_blocks > 1:
            vectors = self.outputs if tile.lane in nest.reduced else self.outputs / tile.width
            fixed += reduction_blocks * vectors * costs.partial_total_cycles
            resident = 2 * self.total_bytes / left_blocks
        resident = sum((fetch.resident for fetch in fetches), resident)
        options = [
            self._shared_out(replace(plan, block_order=order, splits=splits, cycles=float(fixed)), counts, fetches)
            for splits in self._split_choices(left_blocks, reduction_blocks)
            for order in (self.block_orders if splits == reduction_blocks else self.block_orders[:1])
        ]
        steps = self._steps(blocks, nest.reduced)
        excess = max(0, math.log2(max(resident, 1) / self.cache)) + math.log2(max(1, steps / self.max_steps))
        return excess, min(options, key=lambda option: option.cycles)

    def _fetches(self, blocks: Mapping[str, int]) -> list[_Fetch]:
        reached = self._reached(blocks)
        each_total = self._reached({**blocks, **dict.fromkeys(self.nest.left, 1)})
        points = math.prod(blocks[index] for index in self.nest.left) * math.prod(each_total.values())
        return [
            self._packed_fetch(source, blocks)
            if source.expr in self.tile.packed
            else self._direct_fetch(source, reached, points)
            for source in self.operands
        ]

    def _direct_fetch(self, source: Operand, reached: Mapping[str, int], points: int) -> _Fetch:
        count, run = source.runs(reached)
        is_reused = points > 2 * source.distinct(reached)
        return _Fetch(source, self._traffic(source, reached), count * max(run, LINE_BYTES) if is_reused else 0)

    def _packed_fetch(self, source: Operand, blocks: Mapping[str, int]) -> _Fetch:
        extents, costs = self.nest.extents, self.costs
        each = pack_cycles(source, self.tile.lane, self.tile.width, blocks, costs)
        size, whole = self._packed_size(source, blocks), self._packed_size(source, extents)
        size_bytes, whole_bytes = size * source.expr.type.bytes, whole * source.expr.type.bytes
        once = costs.parallel_loop_cycles + whole * each + self._traffic(source, extents)
        once += whole_bytes / costs.far_bytes_per_cycle
        cycles = self._traffic(source, blocks) + size * each + costs.pack_block_cycles
        return _Fetch(source, cycles, size_bytes, size_bytes / costs.far_bytes_per_cycle, once, whole_bytes)

    def _shared_out(self, plan: CpuPlan, counts: Mapping[str, int], fetches: Iterable[_Fetch]) -> CpuPlan:
        """The plan with the shared copies that pay, and the cycles of its fetches, splits and idle workers added."""
        costs, cycles, scratch, shared = self.costs, plan.cycles, 0.0, []
        if plan.splits > 1:
            scratch = plan.splits * self.total_bytes
            cycles += costs.parallel_loop_cycles + 2 * scratch / costs.far_bytes_per_cycle
        for fetch in fetches:
            times = self._times_fetched(fetch.source, plan, counts)
            pays = fetch.copy_cycles + times * fetch.cycles_from_copy < times * fetch.cycles
            may_share = self.is_parallel or (self.nest.is_grouped and not is_fresh(self.nest, fetch.source))
            if pays and may_share and scratch + fetch.copy_bytes <= self.scratch_limit:
                cycles = cycles + fetch.copy_cycles + times * fetch.cycles_from_copy
                scratch += fetch.copy_bytes
                shared.append(fetch.source.expr)
            else:
                cycles += times * fetch.cycles
        if self.is_parallel:
            chunks = plan.splits * math.prod(counts[index] for index in plan.block_order)
            idle_share = costs.idle_chunks / min(chunks, costs.enough_chunks)
            cycles *= 1 + idle_share + costs.few_chunks_penalty * (chunks < self.min_chunks)
        return replace(plan, shared=tuple(shared), cycles=cycles)

    def _times_fetched(self, source: Operand, plan: CpuPlan, counts: Mapping[str, int]) -> int:
        nest, order, every_block = self.nest, plan.block_order, math.prod(counts.values())
        if plan.splits != math.prod(counts[index] for index in nest.reduced):
            return every_block
        # A worker's next chunk finds the same block of the operand at hand, until an index of the operand moves on.
        own = (*source.indices, *(nest.group_indices if is_fresh(nest, source) else ()))
        moving = [n for n, index in enumerate(order) if index in own and counts[index] > 1]
        keys = plan.splits * math.prod(counts[index] for index in order[: max(moving, default=-1) + 1])
        return min(every_block, keys + (self.costs.typical_workers - 1) * self.is_parallel)

    def _split_choices(self, left_blocks: int, reduction_blocks: int) -> list[int]:
        if not self.is_parallel or self.nest.ordered or left_blocks >= self.costs.many_workers:
            return [1]
        # With one term in each share, merging the shares would be the same nest again, and be split again.
        terms = math.prod(self.nest.extents[index] for index in self.nest.reduced)
        most = min(reduction_blocks, terms // 2, MAX_SPLITS, int(self.scratch_limit // self.total_bytes))
        return sorted({1, *(count for count in (2, 4, 8, 16, 32, most) if 1 < count <= most)})
