"""A register tile's totals to memory, through the nest's epilogue."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tcdsl.arith.affine import (
    Form,
    expr_of,
    form_of,
    indices_of,
    is_linear,
)
from tcdsl.arith.extents import Size, least
from tcdsl.arith.integers import power_of_two_above, round_up
from tcdsl.ir.loops.builder import ALWAYS, NEVER, Builder, Offset, known, lane_mask
from tcdsl.ir.loops.nodes import Buffer, If, Literal, Value
from tcdsl.ir.nests.cost import MAX_SHUFFLED_STRIDE
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.values import Estimate
from tcdsl.ir.types import Type
from tcdsl.schedule.common.evaluate import Evaluator, Point
from tcdsl.schedule.common.loop_bounds import extremes
from tcdsl.schedule.common.operands import operand
from tcdsl.schedule.common.reductions import combine
from tcdsl.schedule.common.vectors import fold_lanes, transpose
from tcdsl.schedule.cpu.plan import Tile
from tcdsl.schedule.cpu.tile_points import Place, TilePoints


def _store_index(nest: FlatNest, tile: Tile) -> str | None:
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


def _phase_index(nest: FlatNest, tile: Tile) -> str | None:
    """The unrolled index that fills the gaps between the lanes in the target, as `p` does in `Y[2*x + p]`."""
    target = operand(nest.target, nest.typical_extents)
    count = target.strides.get(tile.lane or "", 0)
    is_plain = not target.hidden and all(map(is_linear, target.bounds))
    if not is_plain or not 1 < count <= min(MAX_SHUFFLED_STRIDE, tile.width - 1):
        return None
    neighbours = (index for index, stride in target.strides.items() if stride == 1 and not nest.varies(index))
    return next((index for index in neighbours if tile.size(index) == nest.extents[index] == count), None)


def _range_tests(evaluator: Evaluator, bounds: Sequence[Form]) -> Iterator[Value]:
    """Of bounds that all lanes share. One unsigned comparison tests both ends of a subscript."""
    code, left = evaluator.code, list(bounds)
    while left:
        form = left.pop(0)
        other = next((each for each in left if not (form + each).terms), None)
        if other is None or least(length := (form + other).constant + 1) < 0:
            yield evaluator.holds(form, Point())
            continue
        left.remove(other)
        sides = code.scalar(evaluator.offset(form, Point())), known(length)
        yield code.op("<", *(code.cast(side, Type.UINT64) for side in sides))


class TileStore:
    def __init__(self, code: Builder, buffers: Mapping[str, Buffer], nest: FlatNest, tile: Tile) -> None:
        self.code, self.buffers, self.nest, self.tile = code, buffers, nest, tile
        self.points = TilePoints(code, nest, tile)
        self.phase = _phase_index(nest, tile)
        self.along = tile.lane if self.phase else _store_index(nest, tile)
        stride = operand(nest.target, nest.typical_extents).strides.get(self.along or "", 1)
        self.is_strided = not self.phase and abs(stride) > 1

    def is_not_finite(self, totals: Iterable[Value]) -> Value:
        """True if a total is NaN or infinite, and at worst also if their sum overflows."""
        level = list(totals)
        while len(level) > 1:
            level = [
                functools.reduce(functools.partial(self.code.op, "+"), level[n : n + 2])
                for n in range(0, len(level), 2)
            ]
        return self.code.any(self.code.op("isnan", self.code.op("-", level[0], level[0])))

    def write(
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
        code, place = self.code, Place(origin, {**self.tile.sizes, **sizes}, lane_stop=lane_stop)
        # A scattered row is inside its array or outside it as a whole.
        bounds = map(form_of, self.nest.target.bounds if self.nest.ordered else ())
        rows = tuple(
            form for form in bounds if not is_linear(form) and indices_of(expr_of(form)).isdisjoint(place.sizes)
        )
        evaluator = Evaluator(code, self.buffers, origin)
        is_inside = code.both(*_range_tests(evaluator, rows))
        code.branch(is_inside, lambda: self._write_inside(replace(place, assumed=rows), totals, doubt))

    def _write_inside(
        self, place: Place, totals: Mapping[tuple[int, ...], Value], doubt: Callable[[Value], None]
    ) -> None:
        code, origin, lane_stop = self.code, place.origin, place.lane_stop
        # Masked stores are slow, so tiles that run-time sizes do not cut have their own, as do those with strides.
        edges = [
            form
            for form in map(form_of, self.nest.target.bounds)
            if is_linear(form) and (self.is_strided or isinstance(form.constant, Size))
        ]
        margins = [extremes(Evaluator(code, self.buffers, origin), edge, place.sizes)[0] for edge in edges]
        margins += [lane_stop - origin[lane] - place.sizes[lane]] if lane_stop and (lane := self.tile.lane) else []
        whole = replace(place, assumed=(*place.assumed, *edges), lane_stop=None)
        if (is_whole := code.both(*map(code.non_negative, margins))) in (ALWAYS, NEVER):
            self._write(whole if is_whole == ALWAYS else place, totals, doubt)
        else:  # isolated, as the loads of a whole tile's epilogue are not safe in any other
            arms = (
                code.block(functools.partial(self._write, arm, totals, doubt), isolated=True) for arm in (whole, place)
            )
            code.emit(If(is_whole, *arms))

    def _write(self, place: Place, totals: Mapping[tuple[int, ...], Value], doubt: Callable[[Value], None]) -> None:
        code, lane, origin, lane_stop = self.code, self.tile.lane or "", place.origin, place.lane_stop
        results = self._results(place, totals)
        if lane_stop is None or self.along == lane:
            doubt(self._store(place, results))
            return
        # Each lane has become vectors of its own. Nothing may be read for one that is past the end.
        by_lane = sorted(results, key=lambda result: result[0].steps[lane])
        for step, own in itertools.groupby(by_lane, key=lambda result: result[0].steps[lane]):
            with code.scope(isolated=True) as body:
                doubt(self._store(place, own))
            code.emit(If(code.non_negative(lane_stop - origin[lane] - step - 1), tuple(body)))

    def _store(self, place: Place, results: Iterable[tuple[Point, Value]]) -> Value:
        nest, code = self.nest, self.code
        evaluator = Evaluator(code, self.buffers, place.origin, place.assumed)
        estimates: dict[int, list[Value]] = {}  # by number of lanes
        phases: list[tuple[Point, Value, Value]] = []
        for point, total in results:
            mask: Value = ALWAYS
            if nest.reduction is None:
                guards = [evaluator.holds(guard, point) for guard in nest.guards]
                mask = code.both(*guards, evaluator.value(nest.condition, point))
            if nest.estimate:
                checked = self._checked(nest.estimate, evaluator, point, total)
                estimates.setdefault(checked.lanes, []).append(checked)
            result = evaluator.value(nest.result, point, total)
            if not self.phase:
                evaluator.store(nest.target, point, result, mask)
                continue
            phases.append((point, result, mask))
            if len(phases) == self.tile.size(self.phase):
                evaluator.store_phases(nest.target, self.phase, phases)
                phases.clear()
        doubts = [self.is_not_finite(alike) for alike in estimates.values()]
        return functools.reduce(functools.partial(code.op, "or"), doubts) if doubts else NEVER

    def _checked(self, estimate: Estimate, evaluator: Evaluator, point: Point, total: Value) -> Value:
        """Not finite where a stored result cannot be trusted."""
        is_stored = self.code.both(point.live, *(evaluator.holds(form_of(b), point) for b in self.nest.target.bounds))
        value = evaluator.value(estimate.or_nan, point, total)
        return self.code.select(is_stored, value, Literal(0.0, value.type))

    def _results(self, place: Place, totals: Mapping[tuple[int, ...], Value]) -> Iterator[tuple[Point, Value]]:
        code, lane, width, along = self.code, self.tile.lane, self.tile.width, self.along
        if along == lane:
            points = self.points.at(place, sorted(self.points.held, key=lambda index: index == self.phase))
            yield from ((point, totals[self.points.key(point)]) for point in points)
            return
        assert lane is not None
        others = [index for index in self.points.held if index not in (lane, along)]
        length = place.sizes[along] if along else 1
        for base, first in itertools.product(self.points.at(place, others), range(0, length, width)):
            count = min(width, length - first)
            live = lane_mask([number < count for number in range(power_of_two_above(count))])
            result = Point({**base.steps, **({along: first} if along else {})}, along, power_of_two_above(count), live)
            rows = [{**base.steps, **({along: first + number} if along else {})} for number in range(count)]
            vectors = {
                step: [totals[self.points.key(Point({**row, lane: step}))] for row in rows]
                for step in self.points.steps(place, lane)
            }
            if (reduction := self.nest.reduction) and lane in self.nest.reduced:
                merge = functools.partial(combine, code, reduction)
                merged = [functools.reduce(merge, column) for column in zip(*vectors.values(), strict=True)]
                yield result, fold_lanes(code, merged, merge)
                continue
            for step, group in vectors.items():
                for number, column in enumerate(transpose(code, group, min(width, place.sizes[lane] - step))):
                    if step + number >= round_up(step, width):  # else the vector before has it too
                        yield Point({**result.steps, lane: step + number}, along, result.width, live), column
