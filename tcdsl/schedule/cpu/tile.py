"""The register tile: accumulators over a few vectors and rows, the reduction's loops, and the store.

Guards become loop bounds. Those that differ inside the tile also become masks, in a second copy of the loops
that only tiles at a border run.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith.affine import (
    Form,
    coefficients,
    expr_of,
    form_of,
    hidden_indices,
    indices_of,
    is_linear,
    opaque_indices,
    slopes,
)
from tcdsl.arith.extents import MAX_SIZE, Size, most
from tcdsl.arith.integers import ceil_div, power_of_two_above
from tcdsl.arith.logic import conjunction, conjuncts
from tcdsl.ir.loops.builder import ALWAYS, NEVER, Builder, Offset, fixed, integer, lane_mask, offset_of
from tcdsl.ir.loops.nodes import Buffer, If, Literal, Name, Value
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.values import Element, Estimate
from tcdsl.ir.tensor.nodes import Binary, Reduction, Var
from tcdsl.schedule.common.evaluate import Evaluator, Point, lanes_non_negative, literal
from tcdsl.schedule.common.loop_bounds import extremes, loop_bounds
from tcdsl.schedule.common.operands import operand, operands
from tcdsl.schedule.common.reductions import accumulated, combine
from tcdsl.schedule.common.skipping import may_skip
from tcdsl.schedule.common.typical import typically_holds
from tcdsl.schedule.common.vectors import MAX_SHUFFLED_STRIDE, fold_lanes, transpose
from tcdsl.schedule.cpu.plan import Tile
from tcdsl.schedule.cpu.tile_loops import Fence, Ladder, fences, tile_loop
from tcdsl.support.thresholds import Thresholds

MIN_PEELED_EXTENT = 16  # a reduction's loop of this length runs its border steps apart from the rest


def store_index(nest: FlatNest, tile: Tile) -> str | None:
    """The tile's index along which results are stored as vectors."""
    if tile.lane is None:
        return None
    target = operand(nest.target, nest.typical_extents)
    near = {
        index: abs(stride)
        for index, stride in target.strides.items()
        if tile.size(index) > 1 and abs(stride) <= MAX_SHUFFLED_STRIDE and index not in target.hidden
    }
    own = tile.lane if tile.lane in nest.left else None
    return min(near, key=lambda index: (near[index], index != own), default=own)


@dataclass(frozen=True)
class _Place:
    """Where in the reduction's loops the code is, and what is known there."""

    origin: Mapping[str, Offset]
    sizes: Mapping[str, int]
    assumed: tuple[Form, ...] = ()
    lane_stop: Offset | None = None  # where the lanes end, if only known at run time
    is_border: bool = False  # some mask is surely needed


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
        self.may_skip = may_skip(nest.value, nest.condition, thresholds.skip_min_cost)
        self.store_index = store_index(nest, tile)
        self.each_step: Callable[[], None] | None = None
        read = operands(nest, nest.value, nest.condition)
        bounds = [bound for source in read for bound in source.bounds if bound not in absorbed]
        self.borders = [form for form in dict.fromkeys([*self.masked, *bounds]) if is_linear(form)]
        # Visiting points in the order of the most numerous reused operand keeps only the others in registers.
        reused = [source for source in read if any(tile.size(i) > 1 and i not in source.indices for i in tile.sizes)]
        counts = {index: ceil_div(size, self._step(index)) for index, size in tile.sizes.items()}
        self.driver = max(reused, key=lambda source: source.distinct(counts)).strides if reused else {}

    def _step(self, index: str) -> int:
        return self.tile.width if index == self.tile.lane else 1

    def _points(self, place: _Place, indices: Sequence[str]) -> Iterator[Point]:
        lane, width = self.tile.lane, self.tile.width
        for steps in itertools.product(*(range(0, place.sizes[index], self._step(index)) for index in indices)):
            at = dict(zip(indices, steps, strict=True))
            live: Value = ALWAYS
            if lane in at and place.lane_stop is not None:
                live = lanes_non_negative(self.code, place.lane_stop - place.origin[lane] - at[lane] - 1, -1, width)
            elif lane in at and at[lane] + width > place.sizes[lane]:
                live = lane_mask([at[lane] + number < place.sizes[lane] for number in range(width)])
            yield Point(at, lane, width, live)

    @functools.cached_property
    def _held(self) -> list[str]:
        """The indices that tell accumulators apart."""
        return [i for i in self.tile.sizes if i not in self.nest.reduced or i == self.tile.lane]

    def _key(self, point: Point) -> tuple[int, ...]:
        return tuple([point.steps[index] for index in self._held])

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
        place = _Place(origin, {**self.tile.sizes, **sizes}, lane_stop=lane_stop)
        start = literal((nest.reduction or Reduction.SUM).identity(nest.value.type))
        start = replace(start, type=start.type.stored, lanes=self.tile.width)
        accumulators = {self._key(point): code.declare("acc", start) for point in self._points(place, self._held)}
        code.branch(self._is_wanted(place), lambda: self._begin(place, spans, accumulators))
        evaluator = Evaluator(code, self.buffers, place.origin)
        outer = [guard for guard in nest.guards if nest.is_outer(expr_of(guard))]
        totals = {}
        for point in self._points(place, self._held):
            masks = [evaluator.value(self.outer_condition, point), *(evaluator.holds(guard, point) for guard in outer)]
            totals[self._key(point)] = code.select(code.both(*masks), code.pin(accumulators[self._key(point)]), start)
        return totals

    def _begin(
        self, place: _Place, spans: Mapping[str, tuple[Offset, Offset]], accumulators: Mapping[tuple[int, ...], Name]
    ) -> None:
        """Borders that typical sizes never reach are tested once, for the whole reduction."""
        unusual = [
            form
            for form in self.borders
            if self._level(form) >= 0 and self._needs_mask(form, place) and typically_holds(form, self.nest)
        ]
        box = {**place.sizes, **{index: self.nest.extents[index] for index in self.looped}}
        evaluator = Evaluator(self.code, self.buffers, place.origin)
        self.code.branch(
            self.code.both(*(self.code.non_negative(extremes(evaluator, form, box)[0]) for form in unusual)),
            lambda: self._enter(replace(place, assumed=tuple(unusual)), -1, spans, accumulators),
            lambda: self._enter(replace(place, is_border=True), -1, spans, accumulators),
        )

    def _is_wanted(self, place: _Place) -> Value:
        """Whether any point of the tile passes the outer condition."""
        if not self.looped:
            return ALWAYS
        evaluator = Evaluator(self.code, self.buffers, place.origin)
        masks = dict.fromkeys(evaluator.value(self.outer_condition, point) for point in self._points(place, self._held))
        return self.code.any(functools.reduce(functools.partial(self.code.op, "or"), masks))

    def fences(self, origin: Mapping[str, Offset], index: str) -> list[Fence]:
        return fences(Evaluator(self.code, self.buffers, origin), self.nest, self.borders, index)

    def _level(self, form: Form) -> int:
        """The innermost of the reduction's loops that `form` depends on, or -1."""
        indices = indices_of(expr_of(form))
        return max((level for level, index in enumerate(self.looped) if index in indices), default=-1)

    def _extremes(self, form: Form, place: _Place) -> tuple[Offset, Offset]:
        return extremes(Evaluator(self.code, self.buffers, place.origin), form, place.sizes)

    def _enter(
        self,
        place: _Place,
        level: int,
        spans: Mapping[str, tuple[Offset, Offset]],
        accumulators: Mapping[tuple[int, ...], Name],
    ) -> None:
        """Write what is inside the loop at `level`: skip empty tiles, and tell interior ones from the rest."""
        code = self.code

        def descend(place: _Place) -> None:
            if level + 1 == len(self.looped):
                self._accumulate(place, accumulators)
            else:
                self._loop(place, level + 1, spans, lambda p: self._enter(p, level + 1, spans, accumulators))

        def choose(place: _Place, tests: Mapping[Form, Value]) -> None:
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

        def enter(place: _Place) -> None:
            choose(place, {} if place.is_border else self._interior_tests(place, level))

        outside = [guard for guard in self.nest.guards if self.nest.reduction and self._level(guard) == level == -1]
        usable = [guard for guard in outside if opaque_indices(guard).isdisjoint(place.sizes)]
        is_live = code.both(*[code.non_negative(self._extremes(guard, place)[1]) for guard in usable])
        exact = [guard for guard in usable if not self._varies(guard, place)]
        code.branch(is_live, lambda: enter(replace(place, assumed=(*place.assumed, *exact))))

    def _varies(self, form: Form, place: _Place, besides: str | None = None) -> bool:
        return any(place.sizes.get(index, 1) > 1 for index in slopes(form) if index != besides)

    def _interior_tests(self, place: _Place, level: int) -> dict[Form, Value]:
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
                share *= (
                    1 if high - low >= MAX_SIZE // 2 else (high + 1) / (high - low + 1)
                )  # borders are thin at any size
        return tests if share >= 0.25 else {}

    def _needs_mask(self, form: Form, place: _Place) -> bool:
        """Whether the loop bounds leave some of `form` to be decided inside the tile."""
        is_bound = any(guard.implies(form) for guard in self.nest.guards)
        return not is_bound or self._varies(form, place, besides=self.looped[self._level(form)])

    def _loop(
        self,
        place: _Place,
        level: int,
        spans: Mapping[str, tuple[Offset, Offset]],
        body: Callable[[_Place], None],
    ) -> None:
        code, index = self.code, self.looped[level]
        start, stop = whole = spans[index]
        for guard in self.nest.guards:
            is_hidden = index in hidden_indices(guard) or not opaque_indices(guard).isdisjoint(place.sizes)
            if self._level(guard) != level or is_hidden:
                continue
            greatest = self._extremes(guard.without(Var(index)), place)[1]
            start, stop = loop_bounds(code, start, stop, guard[Var(index)], greatest)
            if not self._varies(guard, place, besides=index):
                place = replace(place, assumed=(*place.assumed, guard))

        def run(at: Offset, size: int, lane_stop: Offset | None = place.lane_stop) -> None:
            sizes = {**place.sizes, index: size} if index in place.sizes else place.sizes
            body(_Place({**place.origin, index: at}, sizes, place.assumed, lane_stop))

        size, extent = self.tile.size(index), self.nest.extents[index]
        if size == 1 and (inside := self._inside(place, level, start, stop)):
            first, end, forms = inside
            with code.loop(index, first, end) as at:
                body(_Place({**place.origin, index: at}, place.sizes, (*place.assumed, *forms), place.lane_stop))
            # One more loop takes the borders on both sides, by jumping over what is done.
            with code.loop(index, start, stop - end + first, is_short=isinstance(extent, Size)) as at:
                jump = code.select(code.non_negative(at - first), code.scalar(end - first), integer(0))
                at = code.within(code.scalar(at + offset_of(jump)), 0, most(extent) - 1)
                body(_Place({**place.origin, index: at}, place.sizes, place.assumed, place.lane_stop, is_border=True))
        elif size > 1 and isinstance(extent, Size):
            Ladder(index, [size], self.tile.width, fences=self.fences(place.origin, index)).write(
                code, start, stop, run
            )
        elif size == 1 or (start, stop) != whole:
            with code.loop(index, start, stop, size) as at:
                run(at, size, stop if size > 1 else place.lane_stop)
        else:
            tile_loop(code, index, start, stop, most(extent), size, run)

    def _inside(
        self, place: _Place, level: int, start: Offset, stop: Offset
    ) -> tuple[Offset, Offset, list[Form]] | None:
        """The stretch of a long loop where guards that differ inside the tile hold throughout, and those guards."""
        code, index = self.code, self.looped[level]
        forms = [form for form in self.masked if form in self.borders and self._level(form) == level]
        forms = [form for form in forms if self._varies(form, place, besides=index)]
        if not forms or self.nest.typical_extents[index] < MIN_PEELED_EXTENT:
            return None
        first, end = start, stop
        for form in forms:
            least = self._extremes(form.without(Var(index)), place)[0]
            first, end = loop_bounds(code, first, end, form[Var(index)], least)
        return first, code.maximum(first, end), forms

    def _accumulate(self, place: _Place, accumulators: Mapping[tuple[int, ...], Name]) -> None:
        nest, code = self.nest, self.code
        if self.each_step:
            self.each_step()
        evaluator = Evaluator(code, self.buffers, place.origin, place.assumed)
        points = list(self._points(place, list(self.tile.sizes)))
        points.sort(key=lambda point: sum(self.driver.get(index, 0) * step for index, step in point.steps.items()))
        current: dict[tuple[int, ...], Value] = {}
        for point in points:
            key = self._key(point)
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
            current[key] = code.select(mask, accumulated(evaluator, nest, point, old), old)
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
        return is_product and are_masked and isinstance(self.nest.extents[lane], Size)

    def _kept(self, evaluator: Evaluator, point: Point) -> Value:
        """The lanes whose term is not dropped later. Only a costly term is told, so that it can be skipped."""
        if not self.may_skip:
            return ALWAYS
        condition = self.outer_condition if self.nest.reduction else self.nest.condition
        return self.code.both(point.live, evaluator.value(condition, point))

    def _surely_fails(self, guard: Form, evaluator: Evaluator, point: Point) -> bool:
        across_lanes = max(0, coefficients(guard).get(point.lane or "", 0) * (point.width - 1))
        return self.code.interval(evaluator.offset(guard, point))[1] + across_lanes < 0

    def is_not_finite(self, totals: Iterable[Value]) -> Value:
        """True if a total is NaN or infinite, and at worst also if their sum overflows."""
        level = list(totals)
        while len(level) > 1:
            level = [
                functools.reduce(functools.partial(self.code.op, "+"), level[n : n + 2])
                for n in range(0, len(level), 2)
            ]
        return self.code.any(self.code.op("isnan", self.code.op("-", level[0], level[0])))

    def finish(
        self,
        origin: Mapping[str, Offset],
        sizes: Mapping[str, int],
        totals: Mapping[tuple[int, ...], Value],
        lane_stop: Offset | None,
        doubt: Callable[[Value], None],
    ) -> None:
        """Store each result, turning the tile first if the target runs along another index than the lanes.

        `doubt` is told whether any of them rests on an Estimate that cannot be trusted.
        """
        code, place = self.code, _Place(origin, {**self.tile.sizes, **sizes}, lane_stop=lane_stop)
        # Masked stores are slow, so tiles that run-time sizes do not cut have their own.
        edges = [
            form
            for form in map(form_of, self.nest.target.bounds)
            if is_linear(form) and isinstance(form.constant, Size)
        ]
        margins = [self._extremes(edge, place)[0] for edge in edges]
        margins += [lane_stop - origin[lane] - place.sizes[lane]] if lane_stop and (lane := self.tile.lane) else []
        whole = replace(place, assumed=tuple(edges), lane_stop=None)
        if (is_whole := code.both(*map(code.non_negative, margins))) in (ALWAYS, NEVER):
            self._finish(whole if is_whole == ALWAYS else place, totals, doubt)
        else:  # isolated, as the loads of a whole tile's epilogue are not safe in any other
            arms = (
                code.block(functools.partial(self._finish, arm, totals, doubt), isolated=True) for arm in (whole, place)
            )
            code.emit(If(is_whole, *arms))

    def _finish(self, place: _Place, totals: Mapping[tuple[int, ...], Value], doubt: Callable[[Value], None]) -> None:
        code, lane, origin, lane_stop = self.code, self.tile.lane or "", place.origin, place.lane_stop
        results = self._results(place, totals)
        if lane_stop is None or self.store_index == lane:
            doubt(self._store(place, results))
            return
        # Each lane has become vectors of its own. Nothing may be read for one that is past the end.
        by_lane = sorted(results, key=lambda result: result[0].steps[lane])
        for step, own in itertools.groupby(by_lane, key=lambda result: result[0].steps[lane]):
            with code.scope(isolated=True) as body:
                doubt(self._store(place, own))
            code.emit(If(code.non_negative(lane_stop - origin[lane] - step - 1), tuple(body)))

    def _store(self, place: _Place, results: Iterable[tuple[Point, Value]]) -> Value:
        nest, code = self.nest, self.code
        evaluator = Evaluator(code, self.buffers, place.origin, place.assumed)
        estimates: dict[int, list[Value]] = {}  # by number of lanes
        for point, total in results:
            mask: Value = ALWAYS
            if nest.reduction is None:
                guards = [evaluator.holds(guard, point) for guard in nest.guards]
                mask = code.both(*guards, evaluator.value(nest.condition, point))
            if nest.estimate:
                checked = self._checked(nest.estimate, evaluator, point, total)
                estimates.setdefault(checked.lanes, []).append(checked)
            evaluator.store(nest.target, point, evaluator.value(nest.result, point, total), mask)
        doubts = [self.is_not_finite(alike) for alike in estimates.values()]
        return functools.reduce(functools.partial(code.op, "or"), doubts) if doubts else NEVER

    def _checked(self, estimate: Estimate, evaluator: Evaluator, point: Point, total: Value) -> Value:
        """Not finite where a stored result cannot be trusted."""
        is_stored = self.code.both(point.live, *(evaluator.holds(form_of(b), point) for b in self.nest.target.bounds))
        value = evaluator.value(estimate.or_nan, point, total)
        return self.code.select(is_stored, value, Literal(0.0, value.type))

    def _results(self, place: _Place, totals: Mapping[tuple[int, ...], Value]) -> Iterator[tuple[Point, Value]]:
        code, lane, width, along = self.code, self.tile.lane, self.tile.width, self.store_index
        if along == lane:
            yield from ((point, totals[self._key(point)]) for point in self._points(place, self._held))
            return
        assert lane is not None
        others = [index for index in self._held if index not in (lane, along)]
        length = place.sizes[along] if along else 1
        for base, first in itertools.product(self._points(place, others), range(0, length, width)):
            count = min(width, length - first)
            live = lane_mask([number < count for number in range(power_of_two_above(count))])
            result = Point({**base.steps, **({along: first} if along else {})}, along, power_of_two_above(count), live)
            rows = [{**base.steps, **({along: first + number} if along else {})} for number in range(count)]
            vectors = {
                step: [totals[self._key(Point({**row, lane: step}))] for row in rows]
                for step in range(0, place.sizes[lane], width)
            }
            if (reduction := self.nest.reduction) and lane in self.nest.reduced:
                merge = functools.partial(combine, code, reduction)
                merged = [functools.reduce(merge, column) for column in zip(*vectors.values(), strict=True)]
                yield result, fold_lanes(code, merged, merge)
                continue
            for step, group in vectors.items():
                for number, column in enumerate(transpose(code, group, min(width, place.sizes[lane] - step))):
                    yield Point({**result.steps, lane: step + number}, along, result.width, live), column
