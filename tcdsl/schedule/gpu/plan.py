"""Chooses how threads share a nest, by counting the cache lines that a warp's accesses touch.

    Y(n) +=! X(n, d)      ->      4 values of d in a vector, 32 threads along d, 8 rows in a block
    Y(d) +=! X(n, d)      ->      4 values of d in a vector, 32 threads along d, 8 along n, and n split between blocks

A *tile* is the points that one thread computes in unrolled code. A *team* is the threads of a block that share the
reduction of the same outputs: 32 in the first example, and 8 in the second.

Costs are counted at typical sizes. A tile's side divides its extent at every size, so `768*N` can have one and `N` not.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith.affine import coefficients, hidden_indices
from tcdsl.arith.extents import Extent, Size, maximum, minimum, most, pieces, product, typical_count
from tcdsl.arith.integers import ceil_div, power_of_two_above
from tcdsl.ir.nests.cost import cost
from tcdsl.ir.nests.long_sums import most_in_a_row
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.ragged import LANE, bounded_by_data, rows_first, rows_of
from tcdsl.schedule.common.operands import Operand, operand, operands
from tcdsl.schedule.gpu.builder import VECTOR_BYTES, GpuContext
from tcdsl.schedule.gpu.vectors import vector_of
from tcdsl.schedule.machines import GPU_LINE_BYTES, SECTOR_BYTES, WARP
from tcdsl.support.thresholds import LONG_SUM

THREADS = 256
_MAX_WINDOW, _MAX_WINDOW_SIDE = 32, 7  # short reduced indices are unrolled whole
_MAX_POINTS, _MAX_WORK = 128, 1536  # of a tile: its points, and their operations
_MAX_TOTAL_BYTES, _MAX_LOADED_BYTES = 128, 400  # of a tile's registers
_WORTHWHILE = 0.97  # the share of the time that a larger tile may take, for the search to go on
_MIN_SPARE_ROOM = 4  # a GPU that is fuller than a quarter gains too little from parts that a call has to work out
_MAX_GROWN_SPLITS = 1024  # one block merges this many in a few steps
_FAR = 1021  # stands for the stride of an index that reaches an address through data or a division


@dataclass(frozen=True)
class ThreadPlan:
    """A reduction is split between `splits` blocks, and in each of those between a `team` of threads."""

    tile: Mapping[str, int]  # sizes divide extents
    left: tuple[str, ...]  # neighbouring tiles differ in the first
    reduced: tuple[str, ...]  # from the fastest to the slowest
    threads: int
    team: int = 1  # a power of two
    is_team_inner: bool = False  # whether neighbouring threads are in one team
    splits: int = 1
    most_terms: int = 0  # of a total at any size, if it may have too few threads to keep their sums short
    is_tuned: bool = False

    def counts(self, nest: FlatNest, indices: Sequence[str]) -> list[Extent]:
        """The tiles along each index."""
        return [maximum(nest.extents[index] // self.tile.get(index, 1), 0) for index in indices]

    def typical_counts(self, nest: FlatNest, indices: Sequence[str]) -> list[int]:
        return [ceil_div(nest.typical_extents[index], self.tile.get(index, 1)) for index in indices]

    def shared(self, nest: FlatNest) -> tuple[str, ...]:
        """The reduced indices that are divided between threads, the fastest first. Each thread loops over the rest."""
        if self.team * self.splits == 1:
            return ()
        if nest.data_guards and not rows_of(nest.guards, self.reduced).isdisjoint(self.reduced):
            return self.reduced[-1:]  # a row, whose ranges bound the loops inside
        if bounded := [i for i in self.reduced if any(i in bounded_by_data(guard) for guard in nest.data_guards)]:
            return (bounded[0],)  # only a loop of its own has bounds
        taken: list[str] = []
        for index in self.reduced if self.is_team_inner else reversed(self.reduced):
            if math.prod(self.typical_counts(nest, taken)) < 8 * self.team * self.splits:
                taken.append(index)
        return tuple(index for index in self.reduced if index in taken and self.counts(nest, [index]) != [1])

    def parts(self, context: GpuContext, nest: FlatNest) -> Extent:
        """The `splits` of one call. With run-time sizes, as many as the reduction's length and idle threads allow."""
        tiles, shared = (product(self.counts(nest, indices)) for indices in (self.left, self.shared(nest)))
        room, costs = context.busy_threads // self.team, context.gpu.costs
        has_room = room >= _MIN_SPARE_ROOM * math.prod(self.typical_counts(nest, self.left))
        may_grow = self.most_terms > LONG_SUM and isinstance(shared, Size) and has_room
        may_change = self.most_terms and self.splits > 1 and any(map(nest.varies, nest.extents))
        if nest.ragged or not (may_grow or may_change):
            return self.splits
        each = 2 * costs.min_team_steps if self.splits > 1 else costs.min_split_steps
        worthwhile = product(self.counts(nest, self.reduced)) // (self.team * each)
        idle = room // minimum(maximum(tiles, 1), max(room, 1))  # a division in 32 bits
        return maximum(minimum(idle, worthwhile, pieces(shared, self.team), max(self.splits, _MAX_GROWN_SPLITS)), 1)


def best_plan(context: GpuContext, nest: FlatNest, left: Sequence[str], threads: int | None = None) -> ThreadPlan:
    """`left` are the indices to spread over threads. With `threads`, one block of that many runs the whole nest."""
    return ThreadPlanner(context, nest, left, threads).best()


class ThreadPlanner:
    def __init__(self, context: GpuContext, nest: FlatNest, left: Sequence[str], threads: int | None) -> None:
        self.context, self.nest, self.left, self.threads = context, nest, left, threads
        self.costs = context.gpu.costs
        self.inner = operands(nest, nest.value, nest.condition)
        self.outer = [operand(nest.target, nest.typical_extents), *operands(nest, nest.result)]
        self.by_size = sorted([*self.inner, *self.outer], key=lambda source: -source.distinct(nest.typical_extents))
        self.work = cost(nest.value, nest.condition) + len(nest.guards) + 1
        self.final_work = cost(nest.result)
        # Two guards that keep a form in a narrow range: its coefficients, and the width of that range.
        pairs = itertools.combinations(nest.guards, 2)
        self.bands = [(coefficients(a), (a + b).constant) for a, b in pairs if not (a + b).terms]
        self.wanted = threads or context.busy_threads
        self.reduced = rows_first(_by_stride(nest.reduced, self.by_size)[::-1], nest.data_guards)[::-1]
        self.is_solitary = bool(nest.ordered or nest.ragged_left or nest.is_repeatable)  # one thread takes a total
        hidden = frozenset().union(*map(hidden_indices, nest.guards), *(source.hidden for source in self.by_size))
        hidden = hidden.union(nest.ragged, [LANE])
        if nest.is_repeatable:  # see fixed_order.py
            self.reduced, hidden = nest.reduced[::-1], hidden.union(nest.reduced[:-1])
        self.tiled = [index for index in (*self.reduced, *([] if nest.ordered else left)) if index not in hidden]

    def best(self) -> ThreadPlan:
        if self.threads == 1:
            return self.accurate(self._for_one_thread())
        return self.accurate(min(self.options(), key=lambda option: option[0])[1])

    def accurate(self, plan: ThreadPlan) -> ThreadPlan:
        """With `most_terms` where it is needed. Parts would keep a sum as accurate, but each copies all totals."""
        if self.nest.is_repeatable:
            return plan
        deciding = self.nest.extents if plan.splits > 1 else self.reduced
        terms = self.steps({}, self.reduced, most)
        is_short_handed = terms > plan.team * plan.splits * (most_in_a_row(self.nest, terms) or terms)
        return replace(plan, most_terms=terms) if is_short_handed or any(map(self.nest.varies, deciding)) else plan

    def _for_one_thread(self) -> ThreadPlan:
        """As much as fits is unrolled, since only constant offsets keep a thread's own arrays in registers."""
        order, tile = _by_stride(self.left, [*self.outer, *self.by_size]), dict[str, int]()
        for index in self.tiled:
            if isinstance(extent := self.nest.extents[index], int) and extent and self.fits({**tile, index: extent}):
                tile[index] = extent
        return ThreadPlan(tile, order, self.reduced, threads=1)

    def options(self) -> list[tuple[float, ThreadPlan]]:
        """The best plan, after its time, for each order, kind of team and tile to start from."""
        # As the target lies in memory, as the largest operand does, and as the formula names them.
        orders = dict.fromkeys(_by_stride(self.left, x) for x in ([*self.outer, *self.by_size], self.by_size, []))
        teams = (1, 4, 8, WARP) if self.nest.ragged else (1, 8, WARP)
        least_teams = teams if self.reduced and not self.is_solitary else (1,)
        return [
            self._grown(order, least, tile) for order in orders for least in least_teams for tile in self._seeds(order)
        ]

    def _seeds(self, order: tuple[str, ...]) -> Iterator[dict[str, int]]:
        """The tiles to start from: short reduced indices unrolled whole, without and with a vector of outputs."""
        vectors = [{index: 4} for index in order[:1] if index in self.tiled and self.nest.extents[index] % 4 == 0]
        for tile in ({}, *filter(self.fits, vectors)):
            window = 1
            for index in self.reduced:
                extent = self.nest.extents[index]
                if isinstance(extent, Size) or extent > _MAX_WINDOW_SIDE or window * extent > _MAX_WINDOW:
                    continue
                if index in self.tiled and self.fits({**tile, index: extent}):
                    tile, window = {**tile, index: extent}, window * extent
            yield tile

    def _grown(self, order: tuple[str, ...], least_team: int, seed: Mapping[str, int]) -> tuple[float, ThreadPlan]:
        """Change one side of the tile at a time, for as long as that helps."""
        plan = self._plan(seed, order, least_team)
        best = self.time(plan), plan
        while True:
            plans = [self._plan(tile, order, least_team) for tile in self._changes(best[1].tile) if self.fits(tile)]
            option = min(((self.time(plan), plan) for plan in plans), key=lambda option: option[0], default=best)
            if option[0] > _WORTHWHILE * best[0]:
                return best
            best = option

    def _changes(self, tile: Mapping[str, int]) -> Iterator[dict[str, int]]:
        for index in self.tiled:
            for size in (2, 3, 4, 5, 7, 8, 9, 16):
                if index in self.reduced and not self._saves_loads(tile, index, size):
                    continue
                if size > tile.get(index, 1) and self.nest.extents[index] % size == 0:
                    yield {**tile, index: size}

    def _saves_loads(self, tile: Mapping[str, int], index: str, size: int) -> bool:
        """Whether steps of a reduced index share a vector or a window. If not, unrolling its loop does as well."""
        longer = {**tile, index: size}
        return any(
            (source.strides.get(index) == 1 and size * source.element.type.bytes <= VECTOR_BYTES)
            or (index in source.indices and source.distinct(longer) < size * source.distinct({**tile, index: 1}))
            for source in self.inner
        )

    def totals(self, tile: Mapping[str, int]) -> int:
        return math.prod(tile.get(index, 1) for index in self.left)

    def fits(self, tile: Mapping[str, int]) -> bool:
        points, totals = math.prod(tile.values()), self.totals(tile)
        loaded = sum(source.distinct(tile) * max(2, source.element.type.bytes) for source in self.inner)
        return (
            points <= _MAX_POINTS
            and (points * self.work + totals * self.final_work) * max(4, self.nest.value.type.bytes) <= 4 * _MAX_WORK
            and totals * max(4, self.nest.value.type.bytes) <= _MAX_TOTAL_BYTES
            and loaded <= _MAX_LOADED_BYTES
        )

    def steps(
        self, tile: Mapping[str, int], indices: Sequence[str], at: Callable[[Extent], int] = typical_count
    ) -> int:
        """How often loops over these reduced indices run, once guards have become their bounds. `at` picks sizes."""
        steps = 1
        for index in indices:
            length = self.nest.typical_extents[index] if at is typical_count else at(self.nest.extents[index])
            counts = [ceil_div(length, tile.get(index, 1))]
            for slopes, width in self.bands:
                if slopes.keys() & self.reduced == {index}:
                    reach = at(width) + sum(abs(slope) * (tile.get(other, 1) - 1) for other, slope in slopes.items())
                    counts.append(max(0, reach) // (abs(slopes[index]) * tile.get(index, 1)) + 1)
            steps *= min(counts)
        return steps

    def _plan(self, tile: Mapping[str, int], order: tuple[str, ...], least_team: int) -> ThreadPlan:
        nest, costs, largest = self.nest, self.costs, self.threads or THREADS
        alone = ThreadPlan(tile, order, self.reduced, largest)
        tiles, steps = math.prod(alone.typical_counts(nest, order)), self.steps(tile, self.reduced)
        sharers = max(1, min(self.wanted // tiles, steps // (1 if self.threads else costs.min_team_steps)))
        sharers = 1 if self.is_solitary else sharers
        room = largest if least_team > 1 else largest // min(WARP, power_of_two_above(tiles))
        team = min(room, power_of_two_above(steps), max(least_team, 1 << sharers.bit_length() - 1))
        is_long = steps >= team * costs.min_split_steps
        splits = min(sharers // team, steps // (team * 2 * costs.min_team_steps)) if is_long else 1
        splits = 1 if self.threads or splits <= 2 else splits
        threads = self.threads or min(largest, max(WARP, power_of_two_above(tiles) * team))
        return ThreadPlan(tile, order, self.reduced, threads, team, least_team > 1, splits)

    def time(self, plan: ThreadPlan) -> float:
        """In cycles of the first-level cache, which serves a warp one line at a time."""
        nest, sharers, totals = self.nest, plan.team * plan.splits, self.totals(plan.tile)
        shared, costs = plan.shared(nest), self.costs
        dealt = math.prod(plan.typical_counts(nest, shared)) if len(shared) > 1 else self.steps(plan.tile, shared)
        steps = ceil_div(dealt, sharers) * self.steps(
            plan.tile, [index for index in plan.reduced if index not in shared]
        )
        inside = min(WARP, plan.team if plan.is_team_inner else plan.threads // plan.team)
        left = _spread(plan, nest, plan.left, WARP // inside if plan.is_team_inner else inside)
        along = _spread(plan, nest, shared, inside if plan.is_team_inner else WARP // inside)
        step = sum(self._lines(source, plan, [*left, *along]) for source in self.inner)
        arithmetic = math.prod(plan.tile.values()) * self.work / costs.instructions_per_cycle
        step += arithmetic + costs.loop_cycles + costs.index_cycles * len(shared)
        finish = costs.result_line_cycles * sum(self._lines(source, plan, left) for source in self.outer)
        finish += totals * self.final_work / costs.instructions_per_cycle
        shuffles = costs.shuffle_cycles * totals * (plan.team.bit_length() - 1)
        each = steps * step + finish + costs.thread_entry_cycles + costs.index_cycles * len(plan.left) + shuffles
        count = math.prod(plan.typical_counts(nest, plan.left)) * sharers
        return each * max(count, self.wanted * (1 if self.threads else costs.min_occupancy))

    def _row_pitch(self, source: Operand, row: str) -> int:
        """How far apart the ranges of neighbouring rows typically start."""
        own = [index for index in self.nest.ragged if row in rows_of(self.nest.data_guards, [index])]
        return sum(_stride(source, index) * self.nest.ragged[index] for index in own)

    def _lines(self, source: Operand, plan: ThreadPlan, warp: Sequence[tuple[str, int]]) -> float:
        """The cost of a warp's accesses to one operand. `warp` says how many tiles it spans along each index."""
        size, width = source.element.type.bytes, vector_of(self.context, self.nest, source.element, plan.tile)[1]
        places = {0}
        for index, count in warp:
            pitch = (_stride(source, index) + self._row_pitch(source, index)) * plan.tile.get(index, 1) * size
            places = {place + number * pitch for place in places for number in range(count)} if pitch else places
        lines, sectors = (len({place // unit for place in places}) for unit in (GPU_LINE_BYTES, SECTOR_BYTES))
        masking = len(source.bounds) * self.costs.bound_cycles
        touched = max(1, (lines + sectors * SECTOR_BYTES / GPU_LINE_BYTES) / 2)
        return source.distinct(plan.tile) / width * (touched + masking)


def _spread(plan: ThreadPlan, nest: FlatNest, indices: Sequence[str], threads: int) -> list[tuple[str, int]]:
    spans = []
    for index, count in zip(indices, plan.typical_counts(nest, indices), strict=True):
        spans.append((index, min(count, threads)))
        threads = ceil_div(threads, count)
    return spans


def _stride(source: Operand, index: str) -> int:
    return abs(source.strides.get(index, 0)) or (_FAR if index in source.hidden else 0)


def _by_stride(indices: Sequence[str], sources: Sequence[Operand]) -> tuple[str, ...]:
    """In the order of the first operand's strides, and where that has none, of the next one's."""
    keys = {index: ([_stride(x, index) or math.inf for x in sources], -place) for place, index in enumerate(indices)}
    return tuple(sorted(indices, key=keys.__getitem__))
