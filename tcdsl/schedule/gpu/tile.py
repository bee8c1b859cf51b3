"""The code of one thread, from a nest and its ThreadPlan.

A *team* is the threads that share one tile's reduction. Each reduces its part, the team merges the parts in a fixed
order, and its first thread stores the results. Guards become loop bounds, and also masks if they vary in the tile.

A float sum of run-time length goes in *stretches*, after each of which a thread carries its totals into float64.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tcdsl.arith.affine import Form, expr_of, indices_of, opaque_indices, solved_for
from tcdsl.arith.extents import Extent, least, maximum, most, pieces, product
from tcdsl.arith.integers import ceil_div
from tcdsl.ir.loops.builder import ALWAYS, NEVER, Offset, fixed, zero
from tcdsl.ir.loops.nodes import Atomic, Name, Space, Value
from tcdsl.ir.nests.long_sums import most_in_a_row
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.types import Type
from tcdsl.schedule.common.evaluate import Point, literal
from tcdsl.schedule.common.loop_bounds import extremes, loop_bounds, range_of
from tcdsl.schedule.common.operands import operands
from tcdsl.schedule.common.reductions import accumulated, combine, combining
from tcdsl.schedule.gpu.builder import GpuContext, IndexValues
from tcdsl.schedule.gpu.plan import ThreadPlan
from tcdsl.schedule.gpu.splits import Split
from tcdsl.schedule.gpu.vectors import TileEvaluator
from tcdsl.schedule.machines import WARP

SPLIT = "@split"
_UNROLLED_POINTS = 16  # a loop is unrolled to about this many, so that several loads are in flight


class ThreadWriter:
    """If it `is_atomic`, each point is merged into the target in one step, in place of storing the nest's result.

    With `only`, the tiles at whose origin that fails are left alone.
    """

    def __init__(
        self,
        context: GpuContext,
        split: Split,
        plan: ThreadPlan,
        is_atomic: bool = False,
        only: Callable[[IndexValues], Value] | None = None,
    ) -> None:
        nest, self.split = split.whole, split
        self.context, self.code, self.nest, self.plan = context, context.code, nest, plan
        self.merged = nest.merged if is_atomic else None
        self.only = only
        self.slots = plan.threads // plan.team  # the tiles that a block works on at once
        self.tiles = product(plan.counts(nest, plan.left))
        self.rounds = pieces(self.tiles, self.slots)
        self.held = list(self._points(plan.left))
        self.shared = plan.shared(nest)
        own = [i for i in reversed(plan.reduced) if i not in self.shared and plan.counts(nest, [i]) != [1]]
        self.loops = [*([self.shared] if self.shared else []), *((index,) for index in own)]
        self.stretches = self._stretches()
        self._carries: list[Name] = []

    def _stride(self, indices: tuple[str, ...]) -> int:
        """A fixed number of blocks take steps in turn. Otherwise each takes a range of its own."""
        parts = self.split.parts
        return self.plan.team * (parts if isinstance(parts, int) else 1) if indices is self.shared else 1

    def _own(self, start: Offset, stop: Offset, count: Extent, member: Offset, part: Offset) -> tuple[Offset, Offset]:
        """The ends of one thread's steps in the shared loop, which has no more than `count`."""
        team, parts = self.plan.team, self.split.parts
        if isinstance(parts, int):
            return start + (member + part * team), stop
        length = pieces(pieces(count, team), parts) * team
        first = start + self.code.times(part, length)
        return first + member, self.code.minimum(stop, first + length)

    def _stretches(self) -> dict[int, int]:
        """The level of the loop that is cut into stretches, if one is, with the steps in each."""
        plan, limit = self.plan, most_in_a_row(self.nest, self.plan.most_terms)
        if limit is None:
            return {}
        terms = math.prod(plan.tile.get(index, 1) for index in plan.reduced)
        for level, indices in reversed(list(enumerate(self.loops))):
            steps = ceil_div(most(product(plan.counts(self.nest, indices))), self._stride(indices))
            if terms * steps > limit:
                return {level: limit // terms}
            terms *= steps
        return {}

    def _points(self, indices: Sequence[str]) -> Iterator[Point]:
        tiled = [index for index in reversed(indices) if index in self.plan.tile]
        for steps in itertools.product(*(range(self.plan.tile[index]) for index in tiled)):
            yield Point(dict(zip(tiled, steps, strict=True)))

    def _evaluator(self, origin: IndexValues, assumed: tuple[Form, ...] = ()) -> TileEvaluator:
        return TileEvaluator(self.context, self.nest, self.plan.tile, origin, assumed)

    def _origin(self, number: Offset, indices: Sequence[str]) -> IndexValues:
        digits = self.code.digits(number, self.plan.counts(self.nest, indices)[::-1])
        return {index: digit * self.plan.tile.get(index, 1) for index, digit in zip(indices, digits[::-1], strict=True)}

    def _taken(self, evaluator: TileEvaluator, point: Point) -> Value:
        guards = [evaluator.holds(guard, point) for guard in self.nest.guards]
        return self.code.both(*guards, evaluator.value(self.nest.condition, point))

    def _is_wanted(self, origin: IndexValues) -> Value:
        """Whether any of the tile's totals passes the conditions that are the same for all its terms."""
        evaluator, outer = self._evaluator(origin), self.nest.outer_condition
        masks = dict.fromkeys(evaluator.value(outer, point) for point in self.held) if self.loops else [ALWAYS]
        return functools.reduce(functools.partial(self.code.op, "or"), masks)

    def write(self, round: Offset, thread: Offset, outer: IndexValues) -> None:
        """All threads of a block come here together, for each `round` in `0:rounds`."""
        code, nest, plan = self.code, self.nest, self.plan
        if plan.is_team_inner:
            slot, member = code.digits(thread, [self.slots, plan.team])
        else:
            member, slot = code.digits(thread, [plan.team, self.slots])
        number = round * self.slots + slot
        is_live = code.non_negative(-number + self.tiles - 1)
        origin = {**outer, **self._origin(number, plan.left), **dict.fromkeys(nest.reduced, fixed(0))}
        is_live = self._is_own(origin, is_live)
        if nest.ragged_left:
            code.branch(is_live, lambda: self._walk(nest.ragged_left, origin))
        else:
            self._write_tile(origin, is_live, slot, member)

    def _is_own(self, origin: IndexValues, is_live: Value) -> Value:
        """Whether a tile exists, and is one to work on. Only then may its data be read."""
        code, nest, only = self.code, self.nest, self.only
        switches = [x.element.array for x in operands(nest, nest.switch)]
        if switches and nest.written not in switches and self.split.merge is None:
            is_live = code.both(is_live, self._evaluator(origin).value(nest.switch, Point()))
        if only is None:
            return is_live
        is_own = code.declare("is_own", NEVER)
        code.branch(is_live, lambda: code.assign(is_own, only(origin)))
        return code.pin(is_own, "is_own")

    def _walk(self, indices: Sequence[str], origin: IndexValues) -> None:
        """A thread goes through the ranges of its row, or its lane of them, alone."""
        if not indices:
            self._write_tile(origin, ALWAYS, fixed(0), fixed(0))
            return
        index, *later = indices
        evaluator = self._evaluator({**origin, **dict.fromkeys(later, fixed(0))})
        box = {**self.plan.tile, **{other: self.nest.extents[other] for other in (*later, *self.nest.reduced)}}
        with self.code.loop(index, *range_of(evaluator, self.nest, index, box), unroll=1) as at:
            self._walk(later, {**origin, index: at})

    def _write_tile(self, origin: IndexValues, is_live: Value, slot: Offset, member: Offset) -> None:
        code, nest, plan = self.code, self.nest, self.plan
        if nest.reduction is None:
            code.branch(is_live, lambda: self._finish(origin, None))
            return
        totals = [code.declare("total", literal(nest.reduction.identity(nest.value.type))) for _ in self.held]
        self._carries = [code.declare("carry", zero(Type.FLOAT64)) for _ in totals if self.stretches]
        code.branch(
            is_live, lambda: code.branch(self._is_wanted(origin), lambda: self._reduce(0, origin, (), member, totals))
        )
        merged = self._merge_warp([code.cast(code.pin(x, "total"), totals[0].type) for x in self._carries or totals])
        is_leader = code.both(is_live, code.non_negative(-member))
        if plan.team > self._members_in_warp():
            self._merge_block(merged, slot, member, is_leader, origin)
            return
        reads = [source.element.array for source in operands(nest, nest.value, nest.condition)]
        if plan.team > 1 and least(self.split.parts) == 1 and nest.written in reads:
            code.barrier()  # an exchange does not order the team's reads of the target before its leader's store
        code.branch(is_leader, lambda: self._finish(origin, merged))

    def _reduce(
        self, level: int, origin: IndexValues, assumed: tuple[Form, ...], member: Offset, totals: list[Name]
    ) -> None:
        if level == len(self.loops):
            self._accumulate(self._evaluator(origin, assumed), totals)
            return
        plan, indices = self.plan, self.loops[level]
        count = product(plan.counts(self.nest, indices))
        start, stop = fixed(0), fixed(count)
        if len(indices) == 1:
            start, stop, known = self._bounds(level, origin, stop)
            assumed += known
        if indices is self.shared:
            start, stop = self._own(start, stop, count, member, origin.get(SPLIT, fixed(0)))
        is_innermost = level == len(self.loops) - 1
        unroll = max(1, min(4, _UNROLLED_POINTS // math.prod(plan.tile.values()))) if is_innermost else 1
        with (
            self._stretch(level, start, stop, totals) as ends,
            self.code.loop(indices[0], *ends, self._stride(indices), unroll) as at,
        ):
            inner = self._origin(at, indices) if indices[1:] else {indices[0]: at * plan.tile.get(indices[0], 1)}
            self._reduce(level + 1, {**origin, **inner}, assumed, member, totals)

    @contextmanager
    def _stretch(self, level: int, start: Offset, stop: Offset, totals: list[Name]) -> Iterator[tuple[Offset, Offset]]:
        """The ends of each stretch of a loop in turn. Most loops are left whole."""
        if level not in self.stretches:
            yield start, stop
            return
        code, length = self.code, self.stretches[level] * self._stride(self.loops[level])
        with code.loop("stretch", start, stop, length, unroll=1) as first:
            yield first, code.minimum(stop, first + length)
            for total, carry in zip(totals, self._carries, strict=True):
                code.assign(carry, code.op("+", code.pin(carry), code.cast(code.pin(total), carry.type)))
                code.assign(total, zero(total.type))

    def _bounds(self, level: int, origin: IndexValues, stop: Offset) -> tuple[Offset, Offset, tuple[Form, ...]]:
        """The steps of a loop in which some point passes the guards, and the guards that all points then pass."""
        code, tile, (index,) = self.code, self.plan.tile, self.loops[level]
        later = [other for indices in self.loops[level + 1 :] for other in indices]
        start, known = fixed(0), []
        for guard in self.nest.guards:
            solved = solved_for(guard, index)
            if not solved or indices_of(expr_of(guard)) & {*later} or opaque_indices(guard) & {*tile}:
                continue
            lowest, greatest = extremes(self._evaluator(origin), guard, tile)  # in the loop's first step
            start, stop = loop_bounds(code, start, stop, solved[0] * tile.get(index, 1), greatest)
            known += [guard] if lowest == greatest else []
        return code.minimum(start, fixed(maximum(self.nest.extents[index], 0))), stop, tuple(known)

    def _accumulate(self, evaluator: TileEvaluator, totals: list[Name]) -> None:
        code = self.code
        values: list[Value] = [code.pin(total, "total") for total in totals]
        for step in self._points(self.plan.reduced):
            for number, held in enumerate(self.held):
                point = Point({**held.steps, **step.steps})
                if (mask := self._taken(evaluator, point)) != NEVER:
                    new = accumulated(evaluator, self.nest, point, values[number])
                    values[number] = code.select(mask, new, values[number])
        for total, value in zip(totals, values, strict=True):
            code.assign(total, value)

    def _combine(self, a: Value, b: Value) -> Value:
        assert self.nest.reduction is not None
        return combine(self.code, self.nest.reduction, a, b)

    def _members_in_warp(self) -> int:
        return min(self.plan.team, WARP if self.plan.is_team_inner else max(1, WARP // self.slots))

    def _merge_warp(self, values: Sequence[Value]) -> Sequence[Value]:
        for power in range(self._members_in_warp().bit_length() - 1):
            distance = (1 if self.plan.is_team_inner else self.slots) << power
            values = [self._combine(value, self.code.exchange(value, distance)) for value in values]
        return values

    def _merge_block(
        self, values: Sequence[Value], slot: Offset, member: Offset, is_leader: Value, origin: IndexValues
    ) -> None:
        """Each warp leaves its part in shared memory, and the team's first thread merges them."""
        code, parts = self.code, self.plan.team // self._members_in_warp()
        buffer = self.context.scratch("parts", values[0].type, parts * len(values) * self.slots, Space.SHARED)
        own, rank = code.digits(member, [parts, self._members_in_warp()])

        def cell(part: Offset, number: int) -> Offset:
            return (part * len(values) + number) * self.slots + slot

        def leave() -> None:
            for number, value in enumerate(values):
                code.store(code.address(buffer, cell(own, number)), value)

        def merged(number: int) -> Value:
            found = [code.load(code.address(buffer, cell(fixed(part), number))) for part in range(parts)]
            return functools.reduce(self._combine, found)

        code.branch(code.non_negative(-rank), leave)
        code.barrier()
        code.branch(is_leader, lambda: self._finish(origin, [merged(number) for number in range(len(values))]))
        if self.nest.is_grouped and most(self.rounds) > 1:
            code.barrier()

    def _finish(self, origin: IndexValues, totals: Sequence[Value] | None) -> None:
        self.split.finish(self.code, lambda nest: self._store(nest, origin, totals))

    def _store(self, nest: FlatNest, origin: IndexValues, totals: Sequence[Value] | None) -> None:
        code, evaluator = self.code, TileEvaluator(self.context, nest, self.plan.tile, origin)
        masks = [ALWAYS if totals else self._taken(evaluator, point) for point in self.held]
        totals = totals or [evaluator.value(nest.value, point) for point in self.held]
        results = [
            (point, evaluator.value(self.merged[1] if self.merged else nest.result, point, total), mask)
            for point, total, mask in zip(self.held, totals, masks, strict=True)
        ]
        if self.merged is None:
            evaluator.store_all(nest.target, results)
            return
        way, [(point, value, _)] = self.merged[0], results
        address = evaluator.address(nest.target, point)
        matters = code.op("!=", value, literal(way.identity(value.type)))
        atomic = Atomic(address, combining(way, value.type), value)
        code.branch(code.both(evaluator.inside(nest.target, point), matters), lambda: code.emit(atomic))
