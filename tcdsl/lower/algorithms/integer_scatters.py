"""Give a GPU's scatters the same bits on every run, by adding in integers, where the order makes no difference.

    Y(P(i)) += X(i)      ->      Scale(P(i)) max= the exponent of X(i)
                                 Sums(P(i), d) += digit d of X(i) / 2^Scale(P(i))
                                 Y(b) += 2^Scale(b) * the number whose digits are Sums(b, d)

A digit leaves room for all terms in 64 bits, and there are enough digits to lose less than one rounding of an element's
largest term. An infinity or a NaN has a scale above those of numbers. If the points are few and the target is large,
each row's sums go in the place of the first point that reaches it.

A product, or a sum of few points, is marked to run in order instead.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith import fold
from tcdsl.arith.affine import expr_of, indices_of, scaled, total, variable
from tcdsl.arith.extents import Extent, as_expr, most, typical_volume, volume
from tcdsl.arith.fold import number
from tcdsl.arith.integers import ceil_div
from tcdsl.arith.logic import conjunction, conjuncts
from tcdsl.ir.concrete.program import Abort, Array, Order, Repeat, Steps, expand, row_major
from tcdsl.ir.nests.nest import Nest, assignment, whole_array
from tcdsl.ir.nests.program import Group, GroupedProgram, LoopedProgram, NestProgram, fresh_name, new_temporary
from tcdsl.ir.nests.ragged import turns_of
from tcdsl.ir.nests.values import Total, combined, converted
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Const, Expr, Padded, Read, Reduction, Select, Var
from tcdsl.ir.types import Type
from tcdsl.lower.algorithms.winners.places import go_to_places
from tcdsl.support.thresholds import Thresholds

_REAL, _SCALE, _DIGIT = Type.FLOAT64, Type.INT32, Type.INT64
_UNREACHED, _MINUS_INFINITY, _INFINITY, _NAN = (Const(code, _SCALE) for code in (-(2**31), 2000, 2001, 2002))
_COUNT_BITS = 40  # a GPU would take many minutes to add more terms to one element
_ACCURATE_COUNT_BITS = 32  # with more terms, the bound on the error grows with their number


def add_in_integers(program: LoopedProgram, thresholds: Thresholds) -> LoopedProgram:
    """Outside loops. Of a scatter inside one, it is not yet known whether a single worker will run it."""
    arrays = dict(program.arrays)
    steps = [new for x in program.steps for new in (_fixed(x, arrays, thresholds) if isinstance(x, Nest) else [x])]
    return replace(program, steps=tuple(steps), arrays=arrays)


def add_launches_in_integers(program: GroupedProgram, thresholds: Thresholds) -> GroupedProgram:
    """Each scatter that has a launch of its own. Those of a group or a worker run in order as they are."""
    arrays = dict(program.arrays)

    def changed(steps: Steps[Nest | Group[Nest]]) -> Iterator[Nest | Group[Nest] | Abort | Repeat[Nest | Group[Nest]]]:
        for step in steps:
            if isinstance(step, Repeat) and step.order is not Order.ANY:
                yield replace(step, body=tuple(changed(step.body)))
            else:
                yield from _fixed(step, arrays, thresholds) if isinstance(step, Nest) else [step]

    return replace(program, steps=tuple(changed(program.steps)), arrays=arrays)


def go_to_places_in_integers(program: NestProgram, thresholds: Thresholds) -> NestProgram:
    """`go_to_places` for a GPU. A scatter that it makes of a plain sum gives the same bits on every run too."""
    scattered = {step.written for step in program.steps if isinstance(step, Nest) and step.ordered}
    placed = go_to_places(program, replace(thresholds, winners_place_terms=thresholds.gpu_place_terms))
    arrays = dict(placed.arrays)
    steps = expand(placed.steps, lambda nest: [nest] if nest.written in scattered else _fixed(nest, arrays, thresholds))
    return replace(placed, steps=steps, arrays=arrays)


def _fixed(nest: Nest, arrays: dict[str, Array], thresholds: Thresholds) -> list[Nest]:
    is_rounded = nest.target.type.is_float and nest.reduction in (Reduction.SUM, Reduction.PRODUCT)
    if not (is_rounded and nest.may_use_atomics) or nest.is_repeatable:
        return [nest]
    chain = {*nest.ordered, *nest.ragged_left}
    # One turn's ranges are most often short, and then do not pay for passes over the target.
    points = nest.count(chain) if turns_of(nest.data_guards) else most(volume(nest.extents[i] for i in chain))
    if nest.reduction is Reduction.PRODUCT or points <= thresholds.gpu_in_order_points:
        return [replace(nest, is_repeatable=True)]
    return _in_integers(nest, arrays, thresholds)


def _in_integers(nest: Nest, arrays: dict[str, Array], thresholds: Thresholds) -> list[Nest]:
    assert nest.addend is not None
    target, term = arrays[nest.written], converted(nest.addend, _REAL)
    axes = {axis: subscript for axis, subscript in enumerate(nest.target.subscripts) if indices_of(subscript)}
    cell, cells = whole_array(replace(target, shape=tuple(n if a in axes else 1 for a, n in enumerate(target.shape))))
    subscripts = (cell.subscripts[a] if a in axes else s for a, s in enumerate(nest.target.subscripts))
    element = Read(target.name, tuple(subscripts), target.type)
    slots = _slots(nest, axes, arrays, thresholds)
    digits = _Digits.of(nest)
    scales = new_temporary(arrays, target.name, _SCALE, slots.shape)
    sums = new_temporary(arrays, target.name, _DIGIT, (*slots.shape, digits.count))
    arrays[sums.name] = replace(sums, keeps_order=True)  # so a term's digits are in one sector

    place, digit = slots.place(nest.target), fresh_name("@digit", nest.extents)
    scale, own = Read(scales.name, place, _SCALE), Read(sums.name, (*place, Var(digit)), _DIGIT)
    scaling = replace(nest, target=scale, result=combined(Reduction.MAX, scale, _scale_of(term)))
    part = Select(
        _test("<", scale, _MINUS_INFINITY),
        digits.digit(term, scale, Var(digit)),
        converted(_test("==", term, _real(-math.inf)), _DIGIT),
        _DIGIT,
    )
    extents = {**nest.extents, digit: digits.count}
    adding = replace(nest, target=own, extents=extents, result=combined(Reduction.SUM, own, part))

    place = slots.place(element)
    found = Padded(scales.name, place, _SCALE, _UNREACHED, _SCALE)
    parts = [Read(sums.name, (*place, number(n)), _DIGIT) for n in range(digits.count)]
    new = _real_op("+", converted(element, _REAL), _sum_of(found, digits.number(parts, found), parts[0]))
    storing = replace(assignment(element, cells, new), condition=_test("!=", found, _UNREACHED))
    clearing = [assignment(*whole_array(scales), _UNREACHED), assignment(*whole_array(sums), Const(0, _DIGIT))]
    steps = [*slots.steps, *clearing, scaling, adding.without_unit_indices(), storing]
    return [replace(step, condition=conjunction(conjuncts(nest.switch, step.condition))) for step in steps]


@dataclass(frozen=True)
class _Slots:
    """Where the sums of the target's elements are. With `firsts`, the `picked` axes make way for one of points."""

    shape: tuple[Extent, ...]
    axes: Sequence[int]
    picked: Sequence[int] = ()
    firsts: Array | None = None
    steps: Sequence[Nest] = ()

    def place(self, element: Read) -> tuple[Expr, ...]:
        """Outside the slots, for an element that is outside the target or in a row that no point reaches."""
        plain = tuple(element.subscripts[axis] for axis in self.axes)
        if self.firsts is None:
            return plain
        row, type = tuple(element.subscripts[axis] for axis in self.picked), self.firsts.type
        return Cast(Padded(self.firsts.name, row, type, Const(-1, type), type), Type.INDEX), *plain


def _slots(nest: Nest, axes: Mapping[int, Expr], arrays: dict[str, Array], thresholds: Thresholds) -> _Slots:
    shape, moving = arrays[nest.written].shape, set(nest.ordered)
    for _ in axes:
        moving = moving.union(*(indices_of(s) for s in axes.values() if not indices_of(s).isdisjoint(moving)))
    picked = [axis for axis, subscript in axes.items() if indices_of(subscript) <= moving]
    rows = tuple(shape[axis] for axis in picked)
    others = [axis for axis in axes if axis not in picked]
    if nest.ragged or nest.count(moving) * thresholds.sparse_min_cells > typical_volume(rows):
        return _Slots(tuple(shape[axis] for axis in axes), list(axes))
    extents = {index: extent for index, extent in nest.extents.items() if index in moving}
    point = total(map(scaled, map(variable, extents), row_major(list(extents.values()))))
    points = volume(extents.values())
    firsts = new_temporary(arrays, nest.written, Type.INT32 if most(points) < 2**31 else Type.INT64, rows)
    first = Read(firsts.name, tuple(axes[axis] for axis in picked), firsts.type)
    guards = tuple(guard for guard in nest.guards if indices_of(expr_of(guard)) <= moving)
    condition = conjunction(test for test in conjuncts(nest.condition) if indices_of(test) <= moving)
    least = combined(Reduction.MIN, first, Total(first.type))
    ordered = tuple(index for index in nest.ordered if index in extents)
    steps = [
        assignment(*whole_array(firsts), fold.cast(as_expr(points), first.type)),
        Nest(first, extents, Cast(expr_of(point), first.type), least, Reduction.MIN, (), guards, condition, ordered),
    ]
    return _Slots((points, *(shape[axis] for axis in others)), others, picked, firsts, steps)


@dataclass(frozen=True)
class _Digits:
    """A number of at most 2 in size, as `count` signed digits of `bits` each."""

    bits: int
    count: int

    @staticmethod
    def of(nest: Nest) -> _Digits:
        terms = most(volume(nest.extents[index] for index in {*nest.ordered, *nest.ragged_left}))
        room = min(terms.bit_length(), _COUNT_BITS)
        precision = 24 if nest.target.type is Type.FLOAT32 else 53
        return _Digits(62 - room, ceil_div(precision + min(room, _ACCURATE_COUNT_BITS), 62 - room))

    def _weight(self, place: int) -> float:
        return 2.0 ** (self.bits * (place + 1) - 1)

    def digit(self, term: Expr, scale: Expr, place: Expr) -> Expr:
        """Each is what rounding at its place adds to rounding at the place before. No step but those two is inexact."""
        # A term that is a sum may round differently here than where its scale was found.
        share = _call("max", _call("min", _real_op("/", term, _power(scale)), _real(2)), _real(-2))
        weight: Expr = _real(self._weight(0))
        for later in range(1, self.count):
            weight = Select(_test("==", place, number(later)), _real(self._weight(later)), weight, _REAL)
        fine, base = _real_op("*", share, weight), _real(2.0**self.bits)
        coarse = _real_op("*", _call("rint", _real_op("*", fine, _real(2.0**-self.bits))), base)
        earlier = Select(_test("==", place, number(0)), _real(0), coarse, _REAL)
        return Cast(_real_op("-", _call("rint", fine), earlier), _DIGIT)

    def number(self, sums: Sequence[Expr], scale: Expr) -> Expr:
        parts = [_real_op("*", Cast(x, _REAL), _real(1 / self._weight(place))) for place, x in enumerate(sums)]
        return _real_op("*", functools.reduce(functools.partial(_real_op, "+"), parts), _power(scale))


def _scale_of(term: Expr) -> Expr:
    scale: Expr = Cast(_call("logb", term), _SCALE)  # for 0, that is _UNREACHED
    for value, code in (-math.inf, _MINUS_INFINITY), (math.inf, _INFINITY):
        scale = Select(_test("==", term, _real(value)), code, scale, _SCALE)
    return Select(Call("isnan", (term,), Type.BOOL), _NAN, scale, _SCALE)


def _sum_of(scale: Expr, finite: Expr, minus_infinities: Expr) -> Expr:
    has_both = _test("!=", minus_infinities, Const(0, _DIGIT))
    cases: dict[Expr, Expr] = {
        _MINUS_INFINITY: _real(-math.inf),
        _INFINITY: Select(has_both, _real(math.nan), _real(math.inf), _REAL),
        _NAN: _real(math.nan),
    }
    for code, value in cases.items():
        finite = Select(_test("==", scale, code), value, finite, _REAL)
    return finite


def _power(scale: Expr) -> Expr:
    return _call("exp2", Cast(scale, _REAL))


def _real(value: float) -> Const:
    return Const(float(value), _REAL)


def _real_op(op: str, left: Expr, right: Expr) -> Expr:
    return Binary(op, left, right, _REAL)


def _call(function: str, *arguments: Expr) -> Expr:
    return Call(function, arguments, _REAL)


def _test(op: str, left: Expr, right: Expr) -> Expr:
    return Binary(op, left, right, Type.BOOL)
