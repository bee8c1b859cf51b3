"""Vectors of padded reads at places that 32-bit data picks, by loads that need no mask.

X(c, Row(p), Left(p) + k) ?? 0, with lanes along p and k in 0:2
->      for each lane, one load of both X(c, row, left) and X(c, row, left + 1), with row and left clamped

The clamped places are worked out in 32 bits and taken out of their vector once for all channels. A lane whose subscript
the clamp has changed then gets the padding. On Zen 3 a pair of neighbours takes two thirds of the time of two loads,
and half of that of two gather instructions.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith.affine import Affine, Form, coefficients, expr_of, factored, form_of, indices_of
from tcdsl.arith.extents import Extent, is_nonnegative, maximum, typical
from tcdsl.ir.loops.builder import ALWAYS, Builder, Offset, known, offset_of, zero
from tcdsl.ir.loops.nodes import Buffer, Literal, Value
from tcdsl.ir.nests.shifts import Shifted, shifted
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Const, Expr
from tcdsl.ir.types import Type
from tcdsl.schedule.common.evaluate import Evaluator, Point, literal
from tcdsl.schedule.cpu.plan import Tile

_PLACE = Type.INT32
_BLOCK_BYTES = 16  # shuffles inside such a part of a vector are the cheap ones
_MASKED_GATHER_BYTES = 64  # AVX-512's instruction beats single loads
_MIN_PAIRED_BYTES = 4  # narrower elements take several shuffles to part
_MAX_SHIFT = 1 << 16


@dataclass(frozen=True)
class _Axis:
    """A subscript that differs from lane to lane. It is inside its array from 0 to `last`."""

    subscript: Expr
    parts: Shifted
    stride: Extent
    last: Extent
    first_shift: int | None = None  # if neighbours are loaded in pairs: the shift at which the first pair starts


@dataclass(frozen=True)
class LaneGather:
    start: Form  # of the offset, the part that all lanes share
    axes: tuple[_Axis, ...]

    @property
    def needs(self) -> list[Form]:
        """Those forms of run-time sizes that must be 0 or more."""
        lengths = [axis.last - (axis.first_shift is not None) for axis in self.axes]
        span = sum(axis.last * maximum(axis.stride, -axis.stride) for axis in self.axes)
        return [Affine(constant=need) for need in (*lengths, _PLACE.limits[1] - 1 - span) if not is_nonnegative(need)]


def lane_gathers(elements: Sequence[Element], tile: Tile) -> dict[Element, LaneGather]:
    """Those of the elements that can be read in this way at typical sizes, and gain by it."""
    found = {element: gather for element in elements if tile.lane and (gather := _gather(element, tile.lane))}
    chosen = {}
    for element, gather in found.items():
        alike = [other for each, other in found.items() if each.array == element.array]
        paired = (
            replace(gather, axes=tuple(_with_pairs(gather, alike, tile)))
            if element.type.bytes >= _MIN_PAIRED_BYTES
            else gather
        )
        is_worth_it = paired != gather or tile.width * _PLACE.bytes < _MASKED_GATHER_BYTES
        if is_worth_it and tile.width > 1 and all(typical(need.constant) >= 0 for need in paired.needs):
            chosen[element] = paired
    return chosen


def pairing_index(element: Element, lane: str) -> str | None:
    """For cost models: an index whose steps share loads, if a tile unrolls it."""
    gather = _gather(element, lane) if element.type.bytes >= _MIN_PAIRED_BYTES else None
    axes = [axis for axis in gather.axes if axis.stride == 1] if gather else []
    return next((index for axis in axes for index in coefficients(axis.parts.shift) if index != lane), None)


def _gather(element: Element, lane: str) -> LaneGather | None:
    offset, bounds, axes = form_of(element.offset), list(map(form_of, element.bounds)), []
    for atom, coefficient in offset.terms.items():
        if lane not in indices_of(atom):
            continue
        factor, subscript = factored(atom)
        own = Affine({subscript: 1})
        ends = [bound for bound in bounds if bound.terms == (-own).terms]
        if not (parts := shifted(subscript)) or own not in bounds or len(ends) != 1:
            return None
        axes.append(_Axis(subscript, parts, factor * coefficient, ends[0].constant))
        offset, bounds = offset.without(atom), [bound for bound in bounds if bound not in (own, *ends)]
    return LaneGather(offset, tuple(axes)) if axes and not bounds else None


def _with_pairs(gather: LaneGather, alike: Sequence[LaneGather], tile: Tile) -> Iterator[_Axis]:
    """The axis along memory is paired if the tile steps along it, or if another read is this one's neighbour."""
    may_pair = True
    for axis in gather.axes:
        base, shift = axis.parts
        steps = coefficients(shift)
        constants = {
            other.parts.shift.constant
            for each in alike
            for other in each.axes
            if each.start == gather.start and other.parts.base is base and other.parts.shift.terms == shift.terms
        }
        is_unrolled = all(index != tile.lane and tile.size(index) > 1 and c == 1 for index, c in steps.items())
        is_near = all(isinstance(constant, int) and abs(constant) < _MAX_SHIFT for constant in constants)
        has_neighbour = bool(steps) or not constants.isdisjoint([shift.constant - 1, shift.constant + 1])
        if may_pair and axis.stride == 1 and typical(axis.last) and is_unrolled and is_near and has_neighbour:
            may_pair = False
            yield replace(axis, first_shift=min(map(typical, constants)))
        else:
            yield axis


class GatheringEvaluator(Evaluator):
    """Reads the elements of `gathers` as this module describes, where their needs are among the `assumed` forms."""

    def __init__(
        self,
        code: Builder,
        buffers: Mapping[str, Buffer],
        origin: Mapping[str, Offset],
        assumed: tuple[Form, ...],
        padded: frozenset[str],
        gathers: Mapping[Element, LaneGather],
    ) -> None:
        super().__init__(code, buffers, origin, assumed, padded)
        self._gathers = {element: each for element, each in gathers.items() if set(each.needs) <= set(assumed)}

    def _load(self, element: Element, point: Point) -> Value:
        gather = self._gathers.get(element)
        if gather is None or point.width == 1:
            return super()._load(element, point)
        code, terms = self.code, []
        inside: Value = ALWAYS
        choices: list[Value] = [ALWAYS]  # for each element of a load, the lanes that want it
        for axis in gather.axes:
            wanted = self.value(axis.subscript.operands[0], point)
            if axis.first_shift is None:
                place = self._clamped(wanted, axis.last)
                inside = code.both(inside, code.op("==", wanted, place))
            else:
                # Tiles may start anywhere, but the steps inside one are constants.
                steps = sum(point.steps[index] for index in coefficients(axis.parts.shift))
                is_second = (steps + typical(axis.parts.shift.constant) - axis.first_shift) % 2
                shift = code.cast(self.value(expr_of(axis.parts.shift - is_second), point), _PLACE)
                place = self._clamped(code.op("+", self.value(axis.parts.base, point), shift), axis.last - 1)
                choices = [code.op("==", wanted, x) for x in (place, code.op("+", place, Literal(1, _PLACE)))]
            terms.append(place if axis.stride == 1 else code.op("*", place, _narrow(code, axis.stride)))
        places = code.spread(functools.reduce(functools.partial(code.op, "+"), terms), point.width)
        start, buffer = self.offset(gather.start, point), self.buffers[element.array]
        lanes = [code.cast(code.shuffle(places, places, [lane]), Type.INT64) for lane in range(point.width)]
        loads = [code.load(code.address(buffer, start + offset_of(lane)), len(choices)) for lane in lanes]
        result: Value = literal(element.fill) if isinstance(element.fill, Const) else zero(element.type)
        for is_chosen, vector in zip(choices, _columns(code, loads), strict=True):
            result = code.select(code.both(inside, is_chosen), vector, result)
        return result

    def _clamped(self, value: Value, last: Extent) -> Value:
        return self.code.op("min", self.code.op("max", value, Literal(0, _PLACE)), _narrow(self.code, last))


def _narrow(code: Builder, value: Extent) -> Value:
    return Literal(value, _PLACE) if isinstance(value, int) else code.cast(known(value), _PLACE)


def _columns(code: Builder, loads: Sequence[Value]) -> list[Value]:
    """From a scalar or a pair for each lane, a vector of the first elements, and one of the second."""
    if loads[0].lanes == 1:
        return [code.pack(loads)]
    width = len(loads)
    run = min(_BLOCK_BYTES // (2 * loads[0].type.bytes), width // 2)  # the pairs in a block
    halves = [[lane for lane in range(width) if lane // run % 2 == side] for side in (0, 1)]
    low, high = (_joined(code, [loads[lane] for lane in half]) for half in halves)
    order = [*halves[0], *halves[1]]
    return [code.shuffle(low, high, [2 * order.index(lane) + side for lane in range(width)]) for side in (0, 1)]


def _joined(code: Builder, vectors: Sequence[Value]) -> Value:
    if len(vectors) == 1:
        return vectors[0]
    low, high = _joined(code, vectors[: len(vectors) // 2]), _joined(code, vectors[len(vectors) // 2 :])
    return code.shuffle(low, high, range(2 * low.lanes))
