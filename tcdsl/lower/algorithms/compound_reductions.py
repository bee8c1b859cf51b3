"""`logsumexp`, `argmax` and `argmin` as two ordinary reductions each. The first finds the extreme term.

Y(i) logsumexp=! X(i, k)   ->   M(i) max=! X(i, k)   S(i) +=! exp(X(i, k) - M(i))      Y(i) = log(S(i)) + M(i)
P(i) argmax=! X(i, k)      ->   M(i) max=! X(i, k)   P(i) min=! k where if X(i, k) == M(i)
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.affine import Affine, Form, Ranges, at_least_zero, bounds_of, expr_of, form_of, indices_of, interval
from tcdsl.arith.extents import Extent, Range, limits, typical
from tcdsl.arith.intervals import fits
from tcdsl.ir.concrete.program import Array, Concrete, expand
from tcdsl.ir.nests.program import new_temporary
from tcdsl.ir.tensor.nodes import Call, Const, Expr, Read, Reduction, Statement, Var
from tcdsl.ir.types import Type
from tcdsl.lower.common.whole_box import whole_box

_EXTREMES = {Reduction.ARGMAX: Reduction.MAX, Reduction.ARGMIN: Reduction.MIN}


def expand_compound_reductions(program: Concrete) -> Concrete:
    arrays = dict(program.arrays)

    def expanded(statement: Statement) -> Iterator[Statement]:
        if statement.reduction is Reduction.LOGSUMEXP:
            yield from (_logsumexp if statement.reset else _logsumexp_onto)(statement, arrays)
        elif statement.reduction in _EXTREMES:
            yield from _position(statement, _EXTREMES[statement.reduction], arrays)
        else:
            yield statement

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)


def _logsumexp(statement: Statement, arrays: dict[str, Array]) -> Iterator[Statement]:
    target, type = arrays[statement.target], statement.value.type
    peak, shift, total = (new_temporary(arrays, target.name, type, target.shape) for _ in range(3))
    indices, cell = whole_box(target.shape)
    yield replace(statement, target=peak.name, reduction=Reduction.MAX)

    # An infinite peak is the result, which a shift of 0 gives where inf - inf would not.
    greatest = _read(peak, cell)
    finite = fold.select(Call("isinf", (greatest,), Type.BOOL), fold.zero(type), greatest)
    yield Statement(shift.name, cell, None, False, indices, (), finite)
    term = Call("exp", (fold.binary("-", statement.value, _read(shift, statement.subscripts)),), type)
    yield replace(statement, target=total.name, reduction=Reduction.SUM, value=term)
    result = fold.binary("+", Call("log", (_read(total, cell),), type), _read(shift, cell))
    yield Statement(target.name, cell, None, False, indices, (), result)


def _logsumexp_onto(statement: Statement, arrays: dict[str, Array]) -> Iterator[Statement]:
    """The new terms are reduced in a box around the elements that they reach, which in a loop may be one slice."""
    target, type, ranges = arrays[statement.target], statement.value.type, _ranges(statement)
    sides = [_side(subscript, size, ranges) for subscript, size in zip(statement.subscripts, target.shape, strict=True)]
    new = new_temporary(arrays, target.name, type, tuple(length for _, length in sides))
    within = [expr_of(form_of(s) - start) for s, (start, _) in zip(statement.subscripts, sides, strict=True)]
    yield from _logsumexp(replace(statement, target=new.name, subscripts=tuple(within), reset=True), arrays)

    indices, cell = whole_box(new.shape)
    places = [form_of(index) + start for index, (start, _) in zip(cell, sides, strict=True)]
    inside = bounds_of(places, target.shape)
    old = _read(target, [expr_of(place) for place in places])
    value = Call("logaddexp", (fold.cast(old, type), _read(new, cell)), type)
    yield Statement(target.name, old.subscripts, None, False, indices, tuple(map(at_least_zero, inside)), value)


def _side(subscript: Expr, size: Extent, ranges: Ranges) -> tuple[Form, Extent]:
    """The start and length of a stretch of an axis that holds all values of `subscript`."""
    if not indices_of(subscript):
        return form_of(subscript), 1
    low, high = interval(form_of(subscript), ranges)
    return (Affine(constant=low), high - low + 1) if typical(high - low + 1) < typical(size) else (Affine(), size)


def _position(statement: Statement, extreme: Reduction, arrays: dict[str, Array]) -> Iterator[Statement]:
    target, value = arrays[statement.target], statement.value
    left = frozenset().union(*map(indices_of, statement.subscripts))
    # Left indices come first, and one that takes a single value may have been folded out of its subscript.
    *_, reduced = (index.name for index in statement.indices if index.name not in left)
    low, high = limits(_ranges(statement)[reduced])
    type = Type.INT32 if fits((low, high + 1), Type.INT32) else Type.INT64  # the greatest value stands for none
    peak, first = (new_temporary(arrays, target.name, each, target.shape) for each in (value.type, type))
    yield replace(statement, target=peak.name, reduction=extreme)

    is_peak = fold.binary("==", value, _read(peak, statement.subscripts))
    if value.type.is_float:
        is_peak = fold.either(is_peak, Call("isnan", (value,), Type.BOOL))
    none = Reduction.MIN.identity(type)
    place = fold.select(is_peak, fold.cast(Var(reduced), type), none)
    yield replace(statement, target=first.name, reduction=Reduction.MIN, value=place)
    indices, cell = whole_box(target.shape)
    found = _read(first, cell)
    result = fold.select(fold.binary("==", found, none), Const(-1, type), found)
    yield Statement(target.name, cell, None, False, indices, (), fold.cast(result, target.type.arithmetic))


def _ranges(statement: Statement) -> Ranges:
    ranges: dict[str, Range] = {}
    for index in statement.indices:
        ranges[index.name] = interval(form_of(index.start), ranges)[0], interval(form_of(index.stop), ranges)[1] - 1
    return ranges


def _read(array: Array, subscripts: Sequence[Expr]) -> Read:
    return Read(array.name, tuple(subscripts), array.type)
