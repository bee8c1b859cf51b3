"""Subscripts that step away from a place that data picks, as those of an interpolation do.

shifted(index(Left(p) + int(k) - 1))   ->   Shifted(base=Left(p), shift=k - 1)
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tcdsl.arith.affine import Affine, Form, coefficients, expr_of, form_of, indices_of, is_linear
from tcdsl.ir.nests.nest import FlatNest, Nest
from tcdsl.ir.tensor.nodes import Binary, Cast, Const, Expr
from tcdsl.ir.types import Type

MAX_TAPS = 4  # of an index that steps through neighbours: a cubic has this many


class Shifted(NamedTuple):
    """`base + shift`, which wraps as an int32 does."""

    base: Expr
    shift: Form


def shifted(subscript: Expr) -> Shifted | None:
    """None unless the subscript is an int32."""
    is_narrow = isinstance(subscript, Cast) and subscript.operand.type is Type.INT32
    return _split(subscript.operands[0]) if is_narrow else None


def taps_of(subscripts: Iterable[Expr], nest: Nest | FlatNest) -> frozenset[str]:
    """The short indices that only shift these subscripts, and have nothing to do with a range from data."""
    parts = {subscript: shifted(subscript) for subscript in subscripts}
    stepping = frozenset().union(*(coefficients(own.shift) for own in parts.values() if own))
    others = frozenset().union(*(indices_of(own.base if own else subscript) for subscript, own in parts.items()))
    others = others.union(nest.ragged, *(indices_of(expr_of(guard)) for guard in nest.data_guards))
    return frozenset(index for index in stepping - others if nest.extents.get(index) in range(1, MAX_TAPS + 1))


def _split(value: Expr) -> Shifted:
    match value:
        case Binary("+" | "-" as op, left, right) if (step := _step(right)) is not None:
            base, shift = _split(left)
            return Shifted(base, shift + step if op == "+" else shift - step)
        case Binary("+", left, right) if (step := _step(left)) is not None:
            base, shift = _split(right)
            return Shifted(base, shift + step)
    return Shifted(value, Affine())


def _step(value: Expr) -> Form | None:
    if isinstance(value, Const):
        return form_of(value)
    if isinstance(value, Cast) and value.operand.type is Type.INDEX and is_linear(form := form_of(value.operand)):
        return form
    return None
