"""Put a nest in a region's indices, given what it uses as the subscripts of the table.

    Y(2*g + r, i) +=! S(2*g + r, i, i - d) for d in 0:4      ->      Y(h, i) +=! S(h, i, j) where 0 <= i - j < 4

The *places* of its indices are then g = h / 2, r = h % 2 and d = i - j.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tcdsl.arith.affine import Form, coefficients, expr_of, form_of, indices_of, is_linear, may_fail, variable
from tcdsl.arith.extents import Extent, product
from tcdsl.arith.fold import binary, number
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import fresh_name
from tcdsl.ir.tensor.nodes import Expr, Reduction, Var, substitute
from tcdsl.lower.common.parts import replace_outermost


@dataclass(frozen=True)
class Alignment:
    nest: Nest
    places: Mapping[str, Expr]


def align(
    nest: Nest, subscripts: Mapping[str, Expr], extents: Mapping[str, Extent], sides: Collection[str]
) -> Alignment | None:
    """`subscripts` and `extents` are by the region's indices. Only those of its two `sides` may be shifted or skewed.

    A sum along a diagonal, such as the gradient of `Bias(i - j)`, becomes a scatter: both sides are then `ordered`.
    """
    places: dict[str, Expr] = {}
    skewed = []
    for axis, subscript in subscripts.items():
        digits = _digits(nest, subscript, axis, extents[axis])
        if digits and digits.keys().isdisjoint(places) and (axis not in sides or len(digits) == 1):
            places |= digits
        elif axis in sides and is_linear(form_of(subscript)):
            skewed.append(axis)
        else:
            return None
    solved: dict[str, str] = {}  # the axis that takes each such index's part
    for axis in skewed:
        form = form_of(subscripts[axis])
        unknown = [index for index in coefficients(form) if index not in places]
        if len(unknown) != 1 or abs(sign := form[Var(index := unknown[0])]) != 1:
            return None
        rest = form_of(substitute(expr_of(form.without(Var(index))), places))
        places[index] = expr_of((variable(axis) - rest) * sign)
        solved[index] = axis
    is_scatter = any(index in nest.left for index in solved)
    if is_scatter and not (nest.reduction is Reduction.SUM and all(indices_of(places[i]) == {*sides} for i in solved)):
        return None

    own: dict[str, Extent] = {}
    for index in [index for index in nest.extents if index not in places]:
        name = fresh_name(index, {*extents, *nest.extents, *own}) if index in extents else index
        places[index], own[name] = Var(name), nest.extents[index]
    replacements = {Var(index): place for index, place in places.items()} | {s: Var(a) for a, s in subscripts.items()}
    moved = nest.map(lambda expr: replace_outermost(expr, replacements))
    new = {index: extent for index, extent in extents.items() if index in subscripts} | own
    ordered = tuple(index for index in reversed(new) if is_scatter and index in sides)
    reduced = frozenset(ordered).union(*({solved[i]} if i in solved else indices_of(places[i]) for i in nest.reduced))
    limits = [end for i in solved for end in (form_of(places[i]), -form_of(places[i]) + nest.extents[i] - 1)]
    moved = replace(moved, reduced=tuple(i for i in new if i in reduced), guards=(*moved.guards, *limits))
    moved = moved.reindex(new, {})
    return Alignment(replace(moved, guards=_needed(moved), ordered=ordered), places)


def _needed(nest: Nest) -> tuple[Form, ...]:
    kept = list(dict.fromkeys(nest.guards))
    for guard in list(kept):
        if any(other is not guard and not may_fail(guard - other, nest.ranges) for other in kept):
            kept.remove(guard)
    return tuple(kept)


def _digits(nest: Nest, subscript: Expr, axis: str, extent: Extent) -> dict[str, Expr] | None:
    """The indices of a subscript that goes through its axis once, as `2*g + r` does."""
    form = form_of(subscript)
    steps = dict(sorted(coefficients(form).items(), key=lambda item: item[1]))
    if form.constant or not is_linear(form) or product(nest.extents[index] for index in steps) != extent:
        return None
    digits: dict[str, Expr] = {}
    for index, step in steps.items():
        if step != product(nest.extents[lower] for lower in digits):
            return None
        digits[index] = binary("/", Var(axis), number(step))
        if len(digits) < len(steps):
            if not isinstance(length := nest.extents[index], int):
                return None
            digits[index] = binary("%", digits[index], number(length))
    return digits
