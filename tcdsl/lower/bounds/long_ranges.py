"""Spare a check the walk through a range that is read from data, which may be as long as 2^64.

    V(e) where e in Start(i):Start(i + 1)      ->      for each i, look only at the first e that could be outside V

Where that cannot be worked out, a check of a long range's two ends comes first, as it nearly always fails there.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.affine import indices_of
from tcdsl.arith.extents import Extent, as_expr
from tcdsl.ir.nests.ragged import always_evaluated
from tcdsl.ir.tensor.nodes import Call, Const, Expr, Index, Read, Var, substitute, variables
from tcdsl.ir.types import Type
from tcdsl.lower.bounds.checks import Check, IndexBox
from tcdsl.lower.bounds.data_ranges import is_read_from_data, length, slope_along, wide, wrapping_sum
from tcdsl.lower.bounds.faults import OutOfBounds
from tcdsl.lower.bounds.paths import outside
from tcdsl.lower.common.conversions import compare_integers

_POINTS_AT_EACH_END = 64  # a guard that passes none of these in a row is too choosy to be helped


def without_long_walks(check: Check) -> Iterator[Check]:
    """Checks of which one fails exactly where this one does."""
    for index in reversed(check.scope.indices):
        bounds = [bound for other in check.scope.indices for bound in (other.start, other.stop)]
        if is_read_from_data(index) and index.name not in variables(check.path, *bounds):
            check = _at_the_first_suspect(check, index)
    read = [node for node in always_evaluated(check.path, check.value) if isinstance(node, Read)]
    for index in check.scope.indices:
        if is_read_from_data(index) and not any(index.name in indices_of(node) for node in read):
            yield _at_the_ends(check, index)
    yield check


def _at_the_first_suspect(check: Check, index: Index) -> Check:
    slope = slope_along(check.value, index.name)
    is_subscript = isinstance(check.fault, OutOfBounds)
    if slope is None or (slope and not is_subscript):
        return check
    start, stop = (_as_read(end) for end in (index.start, index.stop))
    check = replace(check, path=fold.both(check.path, compare_integers("<", start, stop)))
    if not slope:
        return _substituted(check, index, index.start, ())
    assert isinstance(check.fault, OutOfBounds)
    size, first = check.fault.size, substitute(check.value, {index.name: index.start})
    last_step = fold.binary("-", length(index.start, index.stop), _int64(1))
    steps = Call("min", (_steps_inside(first, slope, size), last_step), Type.INT64)
    found = _substituted(check, index, wrapping_sum(index.start, steps), ())
    if check.value is not Var(index.name):
        return found
    sticks_out = fold.either(compare_integers("<", start, fold.number(0)), compare_integers(">", stop, as_expr(size)))
    return replace(found, failure=sticks_out)


def _as_read(bound: Expr) -> Expr:
    """In the data's own type, of which a vector holds more."""
    return bound.operands[0] if bound.operands and fold.cast(bound.operands[0], Type.INDEX) is bound else bound


def _steps_inside(first: Expr, slope: int, size: Extent) -> Expr:
    """How many values of `first + slope*k` lie in `0:size` before one does not."""
    room = fold.binary("-", wide(as_expr(size - 1)), wide(first)) if slope > 0 else wide(first)
    steps = fold.binary("+", fold.binary("/", room, _int64(abs(slope))), _int64(1))
    return fold.select(outside(first, size), _int64(0), steps)


def _at_the_ends(check: Check, index: Index) -> Check:
    count = 2 * _POINTS_AT_EACH_END
    step = Var(f"@{index.name}")
    is_early = fold.binary("<", step, fold.number(_POINTS_AT_EACH_END))
    base = fold.select(is_early, wide(index.start), fold.binary("-", wide(index.stop), _int64(count)))
    is_long = fold.binary(">", length(index.start, index.stop), _int64(count))
    probe = Index(step.name, fold.number(0), fold.select(is_long, fold.number(count), fold.number(0)))
    return _substituted(check, index, wrapping_sum(base, step), (probe,))


def _substituted(check: Check, index: Index, value: Expr, new: tuple[Index, ...]) -> Check:
    """The check with a value for one index, and the `new` indices of that value in its place."""

    def changed(expr: Expr) -> Expr:
        return substitute(expr, {index.name: value})

    indices, box = [], []
    for old, ends in zip(check.scope.indices, check.scope.box, strict=True):
        for kept in new if old is index else [Index(old.name, changed(old.start), changed(old.stop))]:
            indices.append(kept)
            box.append(ends)
    return replace(
        check,
        scope=IndexBox(tuple(indices), tuple(box)),
        path=changed(check.path),
        failure=changed(check.failure),
        value=changed(check.value),
        solved={index.name: value, **{name: changed(expr) for name, expr in check.solved.items()}},
    )


def _int64(value: int) -> Const:
    return Const(value, Type.INT64)
