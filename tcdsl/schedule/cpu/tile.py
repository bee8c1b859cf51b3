"""The register tile: accumulators over a few vectors and rows, and the reduction's loops.

Guards become loop bounds. Those that differ inside the tile also become masks, in a second copy of the loops
that only tiles at a border run.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.affine import (
    Form,
    coefficients,
    expr_of,
    form_of,
    indices_of,
    interval,
    is_linear,
    opaque_indices,
    slopes,
    solved_for,
)
from tcdsl.arith.extents import MAX_SIZE, Size, most
from tcdsl.arith.logic import conjunction, conjuncts
from tcdsl.ir.loops.builder import ALWAYS, NEVER, Builder, Offset, fixed, integer, offset_of
from tcdsl.ir.loops.nodes import Buffer, Literal, Name, Value
from tcdsl.ir.nests.cost import cost
from tcdsl.ir.nests.long_sums import most_in_a_row
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.values import Dot, Element
from tcdsl.ir.tensor.nodes import Binary, Expr, Reduction, Var
from tcdsl.ir.types import Type
from tcdsl.schedule.common.evaluate import Evaluator, Point, literal
from tcdsl.schedule.common.loop_bounds import extremes, loop_bounds
from tcdsl.schedule.common.operands import Operand, operands
from tcdsl.schedule.common.reductions import accumulated_where
from tcdsl.schedule.common.skipping import may_skip
from tcdsl.schedule.common.typical import typically_holds
from tcdsl.schedule.cpu.gathers import far_gathers
from tcdsl.schedule.cpu.lane_gathers import GatheringEvaluator, lane_gathers
from tcdsl.schedule.cpu.plan import Tile
from tcdsl.schedule.cpu.ragged import uncut
from tcdsl.schedule.cpu.tile_loops import Fence, Ladder, fences, in_stretches, taking_turns, tile_loop
from tcdsl.schedule.cpu.tile_points import Place, TilePoints
from tcdsl.schedule.cpu.walks import Walk
from tcdsl.support.thresholds import Thresholds

MIN_PEELED_EXTENT = 16  # a reduction's loop of this length runs its border steps apart from the rest
_MAX_BRANCHES = 16  # in one step; more would take long to compile
_MAX_PEELED_COST = 8  # of a point; beside more arithmetic, run-time masks matter less than the size of the code
_MIN_SKIPPED_TERMS = 8  # fewer unrolled ones take no longer than the test of whether they are wanted


def _along(strides: Mapping[str, int], steps: Mapping[str, int]) -> int:
    return sum([strides.get(index, 0) * step for index, step in steps.items()])


def _not_left_to_the_store(nest: FlatNest) -> Expr:
    """The outer condition, less the tests that a scatter's place is inside its target, which the store makes too."""
    bounds = list(map(form_of, nest.target.bounds if nest.ordered else ()))

    def is_a_bound(test: Expr) -> bool:
        match test:
            case Binary("<" | "<=" as op, left, right) if left.type in (Type.INT32, Type.INT64, Type.INDEX):
                low, high = (form_of(fold.cast(side, Type.INDEX)) for side in (left, right))
                return any(bound.implies(high - low - (op == "<")) for bound in bounds)
        return False

    tests = conjuncts(nest.outer_condition)
    if not bounds or not any(map(is_a_bound, tests)):
        return nest.outer_condition
    return conjunction(test for test in tests if not is_a_bound(test))


class TileWriter:
    """Writes tiles of one nest. `absorbed` guards need no mask, as packing has made their terms neutral."""

    def __init__(
        self,
        code: Builder,
        buffers: Mapping[str, Buffer],
        nest: FlatNest,
        tile: Tile,
        order: Sequence[str],
        absorbed: Sequence[Form],
        thresholds: Thresholds,
    ) -> None:
        self.code, self.buffers, self.nest, self.tile = code, buffers, nest, tile
        self.looped = [i for i in order if i in nest.reduced and i not in tile.sizes]
        self.looped += [tile.lane] if tile.lane in nest.reduced else []
        # What holds or fails for a whole reduction is applied once, to its total.
        self.masked = [guard for guard in nest.guards if guard not in absorbed and not nest.is_outer(expr_of(guard))]
        self.absorbed = absorbed
        self.condition = conjunction(term for term in conjuncts(nest.condition) if not nest.is_outer(term))
        self.outer_condition = nest.outer_condition
        self.total_condition = _not_left_to_the_store(nest)
        self.may_skip = may_skip(nest.value, nest.condition, thresholds.skip_min_cost)
        self.points = TilePoints(code, nest, tile)
        self.gathers = far_gathers(nest, tile, order, buffers)
        self.walks: Sequence[Walk] = ()
        self.padded: frozenset[str] = frozenset()  # the arrays that can be read past the last lane
        self.each_step: Callable[[], None] | None = None
        read = operands(nest, nest.value, nest.condition)
        bounds = [bound for source in read for bound in source.bounds if bound not in absorbed]
        self.borders = [form for form in dict.fromkeys([*self.masked, *bounds]) if is_linear(form)]
        self.driver = self._driver(read)
        self.lane_gathers = lane_gathers([source.element for source in read if tile.lane in source.hidden], tile)

    def _driver(self, read: Sequence[Operand]) -> Mapping[str, int]:
        """The strides of the most numerous reused operand. In its order, only the others need registers."""
        points = [
            dict(zip(self.tile.sizes, steps, strict=True))
            for steps in itertools.product(*(range(0, n, self.points.step(i)) for i, n in self.tile.sizes.items()))
        ]

        def values(source: Operand) -> int:
            hidden = source.hidden & self.tile.sizes.keys()
            return len({(_along(source.strides, steps), *[steps[index] for index in hidden]) for steps in points})

        reused = [(count, source) for source in read if (count := values(source)) < len(points)]
        return max(reused, key=lambda pair: pair[0])[1].strides if reused else {}

    def totals(
        self,
        origin: Mapping[str, Offset],
        sizes: Mapping[str, int],
        spans: Mapping[str, tuple[Offset, Offset]],
        lane_stop: Offset | None,
    ) -> dict[tuple[int, ...], Value]:
        """Reduce the tile at `origin` over `spans`, the start and stop of each reduced index."""
        nest, code = self.nest, self.code
        origin = {**origin, **{index: fixed(0) for index in nest.reduced}}
        place = Place(origin, {**self.tile.sizes, **sizes}, lane_stop=lane_stop)
        start = literal((nest.reduction or Reduction.SUM).identity(nest.value.type))
        start = replace(start, type=start.type.stored, lanes=self.tile.width)
        accumulators = {
            self.points.key(point): code.declare("acc", start) for point in self.points.at(place, self.points.held)
        }
        is_wanted = self._is_wanted(place)

        def reduce() -> None:
            if self.looped or is_wanted == ALWAYS:
                self._begin(place, spans, accumulators)
                return
            with code.inline(isolated=True):  # with no loop to hold them, the terms would be hoisted out of the branch
                self._begin(place, spans, accumulators)

        code.branch(is_wanted, reduce)
        evaluator = Evaluator(code, self.buffers, place.origin)
        outer = [guard for guard in nest.guards if nest.is_outer(expr_of(guard))]
        totals = {}
        for point in self.points.at(place, self.points.held):
            masks = [evaluator.value(self.total_condition, point), *(evaluator.holds(guard, point) for guard in outer)]
            totals[self.points.key(point)] = code.select(
                code.both(*masks), code.pin(accumulators[self.points.key(point)]), start
            )
        return totals

    def store_each(self, origin: Mapping[str, Offset], sizes: Mapping[str, int], lane_stop: Offset | None) -> None:
        """Of a map without guards, store each point as soon as it is computed, so that it needs no register."""
        self._begin(Place(origin, {**self.tile.sizes, **sizes}, lane_stop=lane_stop), {}, {})

    def _begin(
        self, place: Place, spans: Mapping[str, tuple[Offset, Offset]], accumulators: Mapping[tuple[int, ...], Name]
    ) -> None:
        """Borders that typical sizes never reach are tested once, for the whole reduction."""
        unusual = [
            form
            for form in self.borders
            if self._level(form) >= 0 and self._needs_mask(form, place) and typically_holds(form, self.nest)
        ]
        unusual += dict.fromkeys(need for gather in self.lane_gathers.values() for need in gather.needs)
        box = {**place.sizes, **{index: self.nest.extents[index] for index in self.looped}}
        evaluator = Evaluator(self.code, self.buffers, place.origin)
        self.code.branch(
            self.code.both(*(self.code.non_negative(extremes(evaluator, form, box)[0]) for form in unusual)),
            lambda: self._enter(replace(place, assumed=tuple(unusual)), -1, spans, accumulators),
            lambda: self._enter(replace(place, is_border=True), -1, spans, accumulators),
        )

    def _is_wanted(self, place: Place) -> Value:
        """Whether any point of the tile passes the outer condition."""
        if not self.looped and self.nest.count(self.nest.reduced) < _MIN_SKIPPED_TERMS:
            return ALWAYS
        evaluator = Evaluator(self.code, self.buffers, place.origin)
        masks = dict.fromkeys(
            evaluator.value(self.outer_condition, point) for point in self.points.at(place, self.points.held)
        )
        return self.code.any(functools.reduce(functools.partial(self.code.op, "or"), masks))

    def fences(self, origin: Mapping[str, Offset], index: str) -> list[Fence]:
        return fences(Evaluator(self.code, self.buffers, origin), self.nest, self.borders, index)

    @functools.cached_property
    def inside_lanes(self) -> tuple[int, int] | None:
        """Of a cheap map, the range of the lane index in which no border crosses the lanes, if that is a constant."""
        nest, lane = self.nest, self.tile.lane or ""
        crossing = [form for form in self.borders if lane in coefficients(form)]
        if nest.reduction or not crossing or cost(*nest.inputs) > _MAX_PEELED_COST:
            return None
        first, stop = 0, most(nest.extents[lane])
        for form in crossing:
            if not coefficients(form).keys() <= nest.extents.keys():
                return None
            slope, least = form[Var(lane)], interval(form.without(Var(lane)), nest.ranges)[0]
            if not isinstance(least, int):
                return None
            first, stop = (
                (max(first, -(least // slope)), stop) if slope > 0 else (first, min(stop, least // -slope + 1))
            )
        return first, stop

    def _level(self, form: Form) -> int:
        """The innermost of the reduction's loops that `form` depends on, or -1."""
        indices = indices_of(expr_of(form))
        return max((level for level, index in enumerate(self.looped) if index in indices), default=-1)

    def _extremes(self, form: Form, place: Place) -> tuple[Offset, Offset]:
        return extremes(Evaluator(self.code, self.buffers, place.origin), form, place.sizes)

    def _enter(
        self,
        place: Place,
        level: int,
        spans: Mapping[str, tuple[Offset, Offset]],
        accumulators: Mapping[tuple[int, ...], Name],
    ) -> None:
        """Write what is inside the loop at `level`: skip empty tiles, and tell interior ones from the rest."""
        code = self.code

        def descend(place: Place) -> None:
            if level + 1 == len(self.looped):
                self._accumulate(place, accumulators)
            else:
                self._loop(place, level + 1, spans, accumulators)

        def choose(place: Place, tests: Mapping[Form, Value]) -> None:
            if not tests:
                descend(place)
                return
            # Of a short run-time row, most vectors are at a border. A map is small enough for a third copy, for those.
            rows = {form: test for form, test in tests.items() if self.tile.lane not in coefficients(form)}
            is_short = not self.nest.reduction and isinstance(self.nest.extents.get(self.tile.lane or ""), Size)
            code.branch(
                code.both(*tests.values()),
                lambda: descend(replace(place, assumed=(*place.assumed, *tests))),
                lambda: choose(place, rows if is_short and len(rows) < len(tests) else {}),
            )

        def enter(place: Place) -> None:
            choose(place, {} if place.is_border else self._interior_tests(place, level))

        outside = [guard for guard in self.nest.guards if self._may_skip_at(guard, level)]
        usable = [guard for guard in outside if opaque_indices(guard).isdisjoint(place.sizes)]
        is_live = code.both(*[code.non_negative(self._extremes(guard, place)[1]) for guard in usable])
        exact = [guard for guard in usable if not self._varies(guard, place)]
        code.branch(is_live, lambda: enter(replace(place, assumed=(*place.assumed, *exact))))

    def _may_skip_at(self, guard: Form, level: int) -> bool:
        """Whether a guard that no loop has for a bound is tested here, for the whole tile."""
        if not self.nest.reduction or self._level(guard) != level:
            return False
        return level == -1 or (guard in self.nest.data_guards and not solved_for(guard, self.looped[level]))

    def _varies(self, form: Form, place: Place, besides: str | None = None) -> bool:
        return any(place.sizes.get(index, 1) > 1 for index in slopes(form) if index != besides)

    def _interior_tests(self, place: Place, level: int) -> dict[Form, Value]:
        """The run-time tests under which no mask is needed, if this is the level to make them at."""
        pending = [form for form in self.borders if not any(known.implies(form) for known in place.assumed)]
        if any(self._level(form) > level and self._needs_mask(form, place) for form in pending):
            return {}
        tests = {}
        share = 1.0
        for form in (form for form in pending if self._level(form) <= level):
            least = self._extremes(form, place)[0]
            low, high = self.code.interval(least)
            if low < 0 <= high:
                tests[form] = self.code.non_negative(least)
                if high - low < MAX_SIZE // 2:  # of a run-time extent, borders are thin at any size
                    share *= (high + 1) / (high - low + 1)
        return tests if share >= 0.25 else {}

    def _needs_mask(self, form: Form, place: Place) -> bool:
        """Whether the loop bounds leave some of `form` to be decided inside the tile."""
        is_bound = any(guard.implies(form) for guard in self.nest.guards)
        return not is_bound or self._varies(form, place, besides=self.looped[self._level(form)])

    def _loop(
        self,
        place: Place,
        level: int,
        spans: Mapping[str, tuple[Offset, Offset]],
        accumulators: Mapping[tuple[int, ...], Name],
    ) -> None:
        code, index = self.code, self.looped[level]
        start, stop = spans[index]
        for guard in self.nest.guards:
            solved = solved_for(guard, index)
            if self._level(guard) != level or not solved or not opaque_indices(guard).isdisjoint(place.sizes):
                continue
            start, stop = loop_bounds(code, start, stop, solved[0], self._extremes(solved[1], place)[1])
            if not self._varies(guard, place, besides=index):
                place = replace(place, assumed=(*place.assumed, guard))

        def write(start: Offset, stop: Offset) -> None:
            is_whole = (start, stop) == spans[index]
            totals = list(accumulators.values())
            with taking_turns(code, self.nest, totals if self._has_spares(level, totals) else []) as swap:

                def step(place: Place) -> None:
                    self._enter(place, level, spans, accumulators)
                    swap()

                self._steps(place, level, start, stop, is_whole, step)

        if index in uncut(self.nest) and (steps := most_in_a_row(self.nest, most(self.nest.extents[index]))):
            in_stretches(code, start, stop, steps * self.tile.size(index), list(accumulators.values()), write)
        else:
            write(start, stop)

    def _has_spares(self, level: int, totals: Sequence[Name]) -> bool:
        """A ragged loop is too short to unroll, and with one accumulator each of its steps would wait for the last."""
        index = self.looped[level]
        is_chain = len(totals) == 1 and index == self.looped[-1] != self.tile.lane
        return is_chain and index in self.nest.ragged and self.nest.value.type.is_float

    def _steps(
        self, place: Place, level: int, start: Offset, stop: Offset, is_whole: bool, body: Callable[[Place], None]
    ) -> None:
        code, index = self.code, self.looped[level]

        def run(at: Offset, size: int, lane_stop: Offset | None = place.lane_stop) -> None:
            sizes = {**place.sizes, index: size} if index in place.sizes else place.sizes
            body(Place({**place.origin, index: at}, sizes, place.assumed, lane_stop))

        size, extent = self.tile.size(index), self.nest.extents[index]
        if size == 1 and (inside := self._inside(place, level, start, stop)):
            first, end, forms = inside
            with code.loop(index, first, end) as at:
                body(Place({**place.origin, index: at}, place.sizes, (*place.assumed, *forms), place.lane_stop))
            # One more loop takes the borders on both sides, by jumping over what is done.
            with code.loop(index, start, stop - end + first, is_short=isinstance(extent, Size)) as at:
                jump = code.select(code.non_negative(at - first), code.scalar(end - first), integer(0))
                at = code.within(code.scalar(at + offset_of(jump)), 0, most(extent) - 1)
                body(Place({**place.origin, index: at}, place.sizes, place.assumed, place.lane_stop, is_border=True))
        elif size > 1 and self.nest.varies(index):
            Ladder(index, [size], self.tile.width, fences=self.fences(place.origin, index)).write(
                code, start, stop, run
            )
        elif size == 1 or not is_whole:
            with code.loop(index, start, stop, size) as at:
                run(at, size, stop if size > 1 else place.lane_stop)
        else:
            tile_loop(code, index, start, stop, most(extent), size, run)

    def _inside(
        self, place: Place, level: int, start: Offset, stop: Offset
    ) -> tuple[Offset, Offset, list[Form]] | None:
        """The stretch of a long loop where guards that differ inside the tile hold throughout, and those guards."""
        code, index = self.code, self.looped[level]
        forms = [form for form in self.masked if form in self.borders and self._level(form) == level]
        forms = [form for form in forms if self._varies(form, place, besides=index)]
        if isinstance(self.nest.value, Dot):  # only the last word can lack parts
            forms += [form for form in self.borders if coefficients(form).keys() == {index}]
        if not forms or self.nest.typical_extents[index] < MIN_PEELED_EXTENT:
            return None
        first, end = start, stop
        for form in forms:
            least = self._extremes(form.without(Var(index)), place)[0]
            first, end = loop_bounds(code, first, end, form[Var(index)], least)
        return first, code.maximum(first, end), forms

    def _accumulate(self, place: Place, accumulators: Mapping[tuple[int, ...], Name]) -> None:
        nest, code = self.nest, self.code
        if self.each_step:
            self.each_step()
        evaluator = self._evaluator(place)
        points = list(self.points.at(place, list(self.tile.sizes)))
        if nest.reduction is None and not accumulators:
            for point in points:
                evaluator.store(
                    nest.target, point, evaluator.value(nest.result, point, evaluator.value(nest.value, point))
                )
            return
        points.sort(key=lambda point: _along(self.driver, point.steps))
        for gather in self.gathers:
            gather.prefetch(code, self.buffers, nest, place.origin, points)
        for walk in self.walks:
            walk.prefetch(evaluator)
        # At a border across the lanes, points that fail a guard are cheaper to jump over than to mask.
        tests = [
            g for g in self.masked if nest.reduction and g in self.borders and self.tile.lane not in coefficients(g)
        ]
        by_test = itertools.groupby(points, lambda point: code.both(*[evaluator.holds(g, point) for g in tests]))
        runs = [(test, [*run]) for test, run in by_test]
        if not 0 < sum(isinstance(test, Name) for test, _ in runs) <= _MAX_BRANCHES:
            runs = [(ALWAYS, points)]
        for test, run in runs:
            inside = self._evaluator(place, *tests)
            code.branch(test, functools.partial(self._add, evaluator if test == ALWAYS else inside, run, accumulators))

    def _evaluator(self, place: Place, *assumed: Form) -> Evaluator:
        known = (*place.assumed, *assumed)
        return GatheringEvaluator(self.code, self.buffers, place.origin, known, self.padded, self.lane_gathers)

    def _add(self, evaluator: Evaluator, points: Sequence[Point], accumulators: Mapping[tuple[int, ...], Name]) -> None:
        nest, code = self.nest, self.code
        current: dict[tuple[int, ...], Value] = {}
        for point in points:
            key = self.points.key(point)
            if nest.reduction is None:
                kept, value = self._kept(evaluator, point), evaluator.value(nest.value, point)
                current[key] = code.spread(code.select(kept, value, Literal(0, value.type)), point.width)
                continue
            if any(self._surely_fails(guard, evaluator, point) for guard in self.absorbed):
                continue
            live = point.live if self.tile.lane in nest.reduced and not self._dead_lanes_add_zero else ALWAYS
            mask = code.both(live, *[evaluator.holds(guard, point) for guard in self.masked])
            if mask == NEVER:
                continue
            mask = code.both(mask, self._kept(evaluator, point), evaluator.value(self.condition, point))
            old = current.get(key) or code.pin(accumulators[key])
            current[key] = accumulated_where(mask, evaluator, nest, point, old)
        for key, value in current.items():
            code.assign(accumulators[key], value)

    @functools.cached_property
    def _dead_lanes_add_zero(self) -> bool:
        """Whether the term is a product of masked loads. It matters where a run-time mask takes up a register."""
        value, lane = self.nest.value, self.tile.lane or ""
        is_product = self.nest.reduction is Reduction.SUM and isinstance(value, Binary) and value.op == "*"
        are_masked = all(
            isinstance(x, Element) and x.fill is None and lane in slopes(form_of(x.offset)) for x in value.operands
        )
        return is_product and are_masked and self.nest.varies(lane)

    def _kept(self, evaluator: Evaluator, point: Point) -> Value:
        """The lanes whose term is not dropped later. Only a costly term is told, so that it can be skipped."""
        if not self.may_skip:
            return ALWAYS
        condition = self.outer_condition if self.nest.reduction else self.nest.condition
        return self.code.both(point.live, evaluator.value(condition, point))

    def _surely_fails(self, guard: Form, evaluator: Evaluator, point: Point) -> bool:
        across_lanes = max(0, coefficients(guard).get(point.lane or "", 0) * (point.width - 1))
        return self.code.interval(evaluator.offset(guard, point))[1] + across_lanes < 0
