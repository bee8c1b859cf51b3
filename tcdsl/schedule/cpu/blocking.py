"""Choose a nest's plan: one of its likeliest tiles, its loop orders, and blocks that suit the caches and the threads.

A thread takes one *chunk* at a time: a block of the target with all of its reduction or, if the reduction is *split*,
with one share of it. The search weighs an even spread of plans, and then the neighbours of the best until none is
better. Nothing here depends on a clock or on the number of threads, so neither do the results.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from tcdsl.arith.integers import ceil_div, even_piece
from tcdsl.ir.nests.nest import TypicalNest
from tcdsl.schedule.common.operands import LINE_BYTES, Operand, find_axes, operand, operands
from tcdsl.schedule.cpu.fixed_order import fixed_blocks
from tcdsl.schedule.cpu.limits import MAX_SPLITS, Limits
from tcdsl.schedule.cpu.plan import CpuPlan, Tile
from tcdsl.schedule.cpu.plan_costs import Estimate, Plans, estimated
from tcdsl.schedule.cpu.plan_model import PlanModel
from tcdsl.schedule.cpu.ragged import uncut
from tcdsl.schedule.cpu.scattered_planes import plane_limits
from tcdsl.schedule.cpu.tables import Numbers, Table
from tcdsl.schedule.cpu.tiling import MIN_CUT_BYTES, likeliest_tiles
from tcdsl.schedule.machines import Cpu

# On generated nests, five times this effort finds plans that the model rates half a percent better.
_DRAWN, _WEIGHED = 384, 96  # of the first plans, those with the most plausible number of chunks are weighed
_LONG_LOOP = 8
_PARENTS = 2  # the best plans whose neighbours are tried, each with other lanes or packing
_MIN_GAIN = 1.015  # a round that gains less is the last
_PRIVATE_SHARE = 0.5  # of the limit, which leaves room in the cache for what is read in place
# A column of choices has these rows, and then for each index how often its extent is halved.
_MAX_SHARES_BYTES = 16 << 20  # beyond this they took more memory than a panel of a loss's logits
_TILE, _LEFT_ORDER, _REDUCED_ORDER, _BLOCK_ORDER, _SPLITS, _HALVINGS = range(6)


def best_plan(nest: TypicalNest, cpu: Cpu) -> CpuPlan:
    return plan_among(nest, likeliest_tiles(nest, cpu), cpu)


def plan_among(nest: TypicalNest, tiles: Sequence[Tile], cpu: Cpu, is_one_block: bool = False) -> CpuPlan:
    return _Search(nest, tiles, cpu, is_one_block).run()


def plan_for(nest: TypicalNest, tile: Tile, cpu: Cpu) -> CpuPlan:
    return plan_among(nest, [tile], cpu)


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
        strides = (_falling_stride(source, index) for source in ranked)
        return (index in nest.reduced, index == tile.lane and index in nest.reduced, *strides)

    return (*nest.group_indices, *nest.ordered, *sorted(nest.free, key=key))


def _falling_stride(source: Operand, index: str) -> float:
    return -math.inf if index in source.hidden else -abs(source.strides.get(index, 0))


def _work(limits: Limits, tile: Tile, cpu: Cpu) -> float:
    return tile.cycles + limits.array_bytes / LINE_BYTES * (cpu.costs.near_line_cycles + cpu.costs.far_line_cycles)


def is_worth_threads(nest: TypicalNest, tile: Tile, cpu: Cpu) -> bool:
    return not nest.is_grouped and _work(Limits(nest, cpu), tile, cpu) >= cpu.costs.min_parallel_cycles


def _largest_blocks(nest: TypicalNest) -> dict[str, int]:
    blocks = {**nest.extents, **plane_limits(nest), **dict.fromkeys(nest.group_indices, 1)}
    return blocks | {index: min(size, nest.extents[index]) for index, size in fixed_blocks(nest).items()}


def whole_plan(nest: TypicalNest, tile: Tile) -> CpuPlan:
    """The nest as one block or, in a group, as one for each iteration of the group's loop."""
    order = loop_order(nest, tile)
    return CpuPlan(tile, order, _largest_blocks(nest), tuple(index for index in order if index not in nest.reduced))


@functools.lru_cache(maxsize=1024)
def _halvings(extent: int, size: int) -> tuple[int, ...]:
    """Ever smaller blocks of tiles, down to one. Where it is not far, they go to a size that divides the extent."""
    blocks = [extent]
    now = total = ceil_div(extent, size)
    while now > 1:
        half = ceil_div(now, 2)
        even = (n for n in range(half, max(now // 3, half - 64, 1) - 1, -1) if total % n == 0)
        now = next(even, even_piece(total, half))
        blocks.append(size * now)
    return tuple(blocks)


@functools.cache
def _spread(rows: int) -> Table:
    """Columns of numbers from 0 to 1 that fill their cube evenly: the fractions of multiples of square roots."""
    primes = (n for n in itertools.count(2) if all(n % factor for factor in range(2, n)))
    return np.sqrt([[prime] for prime in itertools.islice(primes, rows)]) * np.arange(_DRAWN, dtype=np.float64) % 1


class _Orders:
    """Some orders of the left or the reduced indices, equally many for each choice of lanes and packing."""

    def __init__(self, orders: Sequence[list[tuple[str, ...]]], indices: Sequence[str], innermost: int) -> None:
        self.count = max(map(len, orders))
        self.of = [(own * self.count)[: self.count] for own in orders]
        self.depths = np.zeros((len(indices), len(orders), self.count))  # 0 for the indices of the other side
        for layout, own in enumerate(self.of):
            for number, order in enumerate(own):
                for depth, index in enumerate(reversed(order), innermost):
                    self.depths[indices.index(index), layout, number] = depth


class _Search:
    def __init__(self, nest: TypicalNest, tiles: Sequence[Tile], cpu: Cpu, is_one_block: bool) -> None:
        self.nest, self.tiles, self.costs = nest, tiles, cpu.costs
        self.limits = limits = Limits(nest, cpu)
        self.model = PlanModel(limits, tiles, cpu)
        self.indices = indices = self.model.indices
        self.busy = np.array([tile.cycles - tile.copy_cycles for tile in tiles])
        work = _work(limits, tiles[0], cpu)
        self.is_parallel = not (nest.is_grouped or is_one_block) and work >= cpu.costs.min_parallel_cycles
        self.min_chunks = cpu.costs.many_workers if work >= cpu.costs.large_nest_cycles else 1
        self.usual_chunks = min(work / cpu.costs.chunk_cycles, cpu.costs.enough_chunks) if self.is_parallel else 1
        may_split = self.is_parallel and not (nest.ordered or nest.is_repeatable)
        # With one term in each share, merging the shares would be the same nest again, and be split again.
        room = min(limits.shared_bytes, _MAX_SHARES_BYTES)
        most = min(nest.count(nest.reduced) // 2, MAX_SPLITS, int(room // limits.total_bytes))
        self.most_splits = max(most, 1) if may_split else 1

        largest, fixed = _largest_blocks(nest), {*uncut(nest), *fixed_blocks(nest)}
        cut = () if is_one_block else [index for index in nest.free if index not in fixed]

        def blocks_of(index: str, size: int) -> tuple[int, ...]:
            whole, *parts = _halvings(largest[index], size) if index in cut else (largest[index],)
            step = abs(limits.target.strides.get(index, 0)) * limits.target.bytes
            return (whole, *(part for part in parts if not (nest.ordered and 0 < part * step < MIN_CUT_BYTES)))

        sizes = [{size: blocks_of(index, size) for size in {tile.size(index) for tile in tiles}} for index in indices]
        lengths = [max(map(len, own.values())) for own in sizes]
        self.blocks = np.ones((len(indices), len(tiles), max(lengths, default=1)))  # by index, tile and halvings
        for table, own, of_tiles in zip(self.blocks, sizes, self.model.sizes, strict=True):
            for size, blocks in own.items():
                table[of_tiles == size] = blocks + blocks[-1:] * (table.shape[1] - len(blocks))

        layouts = {(tile.lane, tile.packed): tile for tile in tiles}
        self.layout = np.array([list(layouts).index((tile.lane, tile.packed)) for tile in tiles])
        usual = [loop_order(nest, tile) for tile in layouts.values()]
        self.left_orders = _Orders([self._left_orders(order) for order in usual], indices, len(nest.reduced))
        self.reduced_orders = _Orders(
            [self._reduced_orders(order, lane) for order, (lane, _) in zip(usual, layouts, strict=True)], indices, 0
        )
        orders = [
            self.left_orders.count,
            self.reduced_orders.count,
            self.left_orders.count if max(lengths, default=1) > 1 else 1,
        ]
        self.options = np.array([len(tiles), *orders, (self.most_splits - 1).bit_length() + 1, *lengths])

    def _left_orders(self, usual: tuple[str, ...]) -> list[tuple[str, ...]]:
        """The usual one, and those whose free indices follow the strides of one of the largest arrays."""
        start, stop = len(self.nest.extents) - len(self.nest.free), len(self.nest.left)
        arrays = () if self.nest.ragged else (self.limits.target, *self.limits.largest[:3])
        others = (sorted(usual[start:stop], key=functools.partial(_falling_stride, source)) for source in arrays)
        return list(dict.fromkeys([usual[:stop], *((*usual[:start], *left) for left in others)]))

    def _reduced_orders(self, usual: tuple[str, ...], lane: str | None) -> list[tuple[str, ...]]:
        """The usual one, and those with another long loop innermost."""
        nest, order = self.nest, usual[len(self.nest.left) :]
        # The unaligned vectors of a window are quick only while the next tap finds their lines at hand.
        slides = any(
            lane in axis.weights and axis.is_window(nest.extents)
            for source in self.limits.largest
            for axis in find_axes(source.element, nest.extents, lane)
        )
        is_fixed = nest.ragged or nest.is_repeatable or lane in nest.reduced or slides
        long = [index for index in order[:-1] if nest.extents[index] >= _LONG_LOOP and not is_fixed]
        return [order, *((*(other for other in order if other != index), index) for index in long)]

    def _plans(self, choices: Numbers) -> Plans:
        tile, model = choices[_TILE], self.model
        blocks = self.blocks[np.arange(len(self.indices))[:, None], tile, choices[_HALVINGS:]]
        counts = np.ceil(model.extents / blocks)
        rounds = np.where(model.is_reduced, counts, 1).prod(0)
        splits = np.minimum(np.minimum(1 << choices[_SPLITS], self.most_splits), rounds)
        splits = np.where(counts.prod(0) < self.costs.many_workers * rounds, splits, 1)
        left, between = (self.left_orders.depths[:, self.layout[tile], choices[n]] for n in (_LEFT_ORDER, _BLOCK_ORDER))
        depths = left + self.reduced_orders.depths[:, self.layout[tile], choices[_REDUCED_ORDER]]
        return Plans(tile, self.busy[tile], blocks, depths, between, splits)

    def _too_long(self, plans: Plans) -> Table:
        """How many times the terms that the rule for long sums allows a block has, or 1."""
        sizes = self.model.sizes[:, plans.tile]
        tables = plans.blocks, sizes, np.where(self.model.is_lane[:, plans.tile], sizes, 1)
        steps = self.limits.steps_in(*(dict(zip(self.indices, table, strict=True)) for table in tables))
        excess: Table = np.maximum(np.ones(len(plans.tile)), steps / self.limits.steps)
        return excess

    def _first_choices(self) -> Numbers:
        shares = _spread(len(self.options)).copy()
        shares[_TILE] **= 2  # the likeliest come first
        shares[_HALVINGS:] = np.maximum(1.4 * shares[_HALVINGS:] - 0.4, 0)  # many indices are best left whole
        choices = (shares * self.options[:, None]).astype(np.intp)
        plans = self._plans(choices)
        ratio = np.ceil(self.model.extents / plans.blocks).prod(0) / self.usual_chunks
        oddness = np.maximum(np.maximum(ratio / 4, 1 / ratio), 1) * self._too_long(plans) ** 2
        plausible: Numbers = choices[:, np.argsort(oddness, kind="stable")[:_WEIGHED]]
        return plausible

    @functools.cached_property
    def _moves(self) -> tuple[Numbers, Numbers]:
        """The columns of a plan's neighbours: the values that some choices take or -1, and what is added to others."""
        rows, cut = len(self.options), [row for row in range(_HALVINGS, len(self.options)) if self.options[row] > 1]
        settings = [(row, value) for row in range(rows) for value in range(self.options[row] * (self.options[row] > 1))]
        trades = [*itertools.permutations(cut, 2)]
        with_splits = cut if self.most_splits > 1 else []
        values = np.full((rows, 1 + len(settings) + len(trades) + len(with_splits)), -1)
        steps, column = np.zeros_like(values), itertools.count(1)
        for row, value in settings:
            values[row, next(column)] = value
        for pair in trades:
            steps[pair, next(column)] = 1, -1
        for row in with_splits:
            steps[[row, _SPLITS], next(column)] = 1
        return values, steps

    def _neighbours(self, choices: Numbers) -> Numbers:
        values, steps = self._moves
        return np.where(values < 0, np.clip(choices[:, None] + steps, 0, self.options[:, None] - 1), values)

    def _idling(self, chunks: Table) -> Table | float:
        """The factor on the time, for workers that have run out of chunks."""
        if not self.is_parallel:
            return 1
        costs = self.costs
        idle_share = costs.idle_chunks / np.minimum(chunks, costs.enough_chunks)
        unpaired = (chunks > 1) * (chunks % 2) / chunks  # workers come in even numbers
        return 1 + idle_share + unpaired / 2 + costs.few_chunks_penalty * (chunks < self.min_chunks)

    def _ranked(self, choices: Numbers) -> tuple[Numbers, tuple[float, CpuPlan]]:
        """The columns from the best on; and by how much the best is over the limits, with its plan."""
        plans = self._plans(choices)
        estimate = estimated(self.model, plans, self.is_parallel)
        cycles = estimate.cycles * self._idling(estimate.chunks)
        excess = self._too_long(plans) * np.maximum(
            estimate.private_bytes / self.limits.private_bytes / _PRIVATE_SHARE, 1
        )
        ranks = np.lexsort(np.stack([cycles.astype(np.float32), excess]))  # among equals, the first wins
        best = ranks[0]
        return choices[:, ranks], (float(excess[best]), self._plan(choices[:, best], plans, estimate, cycles, best))

    def _plan(self, choice: Numbers, plans: Plans, estimate: Estimate, cycles: Table, column: np.intp) -> CpuPlan:
        left, reduced = (orders.of[self.layout[choice[_TILE]]] for orders in (self.left_orders, self.reduced_orders))
        blocks = dict(zip(self.indices, map(int, plans.blocks[:, column]), strict=True))
        order = reduced[choice[_REDUCED_ORDER]]
        if not (self.nest.ragged or self.nest.is_repeatable):  # a loop of one turn is free only outside the others
            order = tuple(sorted(order, key=lambda index: blocks[index] > 1))
        return CpuPlan(
            self.tiles[choice[_TILE]],
            left[choice[_LEFT_ORDER]] + order,
            blocks,
            left[choice[_BLOCK_ORDER]],
            int(plans.splits[column]),
            tuple(source.expr for source in itertools.compress(self.model.copied, estimate.shared[:, column])),
            float(cycles[column]),
        )

    def run(self) -> CpuPlan:
        is_large = self.is_parallel or self.limits.array_bytes > self.limits.private_bytes
        is_cut = is_large and bool((self.options[_HALVINGS:] > 1).any())
        whole = self._neighbours(np.zeros_like(self.options))  # of which the first have each of the tiles
        first = np.hstack([whole[:, : len(self.tiles) + 1], self._first_choices()]) if is_cut else whole
        ranked, (excess, best) = self._ranked(first)
        while is_cut or excess > 1:
            firsts = np.sort(np.unique(self.layout[ranked[_TILE]], return_index=True)[1])[:_PARENTS]
            near = np.hstack([self._neighbours(ranked[:, n]) for n in firsts])
            # A plan only adds to its tile's cycles.
            ranked, (left, plan) = self._ranked(near[:, (self.busy[near[_TILE]] <= best.cycles) | (excess > 1)])
            is_done = not (left < excess or plan.cycles * _MIN_GAIN < best.cycles)
            excess, best = left, plan
            if is_done:
                break
        return best
