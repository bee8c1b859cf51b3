"""A sum of exponentials that shares a sweep with its maximum, which is then not yet final.

m(j) max=! S(i, j)   s(j) +=! exp(S(i, j) - m(j))      ->      in each turn: m grows; s is scaled to it, and gains terms
"""

from __future__ import annotations

import math
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.extents import least
from tcdsl.arith.logic import TRUE
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Call, Const, Expr, Reduction


def is_shifted_by(nest: Nest, maximum: Nest) -> bool:
    """Whether `nest` sums `exp(term - m)` over the very terms of which `maximum` makes `m`."""
    type = maximum.value.type
    if (nest.reduction, maximum.reduction) != (Reduction.SUM, Reduction.MAX) or not type.is_float or nest.estimate:
        return False
    if (nest.extents, nest.reduced, nest.taken) != (maximum.extents, maximum.reduced, maximum.taken):
        return False
    # Otherwise a total without terms would be scaled by an infinity.
    has_terms = nest.taken is TRUE and all(least(nest.extents[index]) > 0 for index in nest.reduced)
    is_plain = maximum.result is shift_for(Total(type)) or (maximum.result is Total(type) and has_terms)
    return is_plain and nest.value is _exponential(maximum.value, maximum.target)


def shifted(nest: Nest, maximum: Nest, so_far: Expr) -> Nest:
    """With the maximum so far in place of the final one."""
    return replace(nest, value=_exponential(maximum.value, shift_for(so_far)))


def shift_for(maximum: Expr) -> Expr:
    return fold.select(Call("isinf", (maximum,), TRUE.type), fold.zero(maximum.type), maximum)


def scale_between(old: Expr, new: Expr) -> Expr:
    """For a total that was shifted by one maximum, and is to be by a later one. Before any term it is 0."""
    is_first = fold.binary("==", old, Const(-math.inf, old.type))
    return fold.select(is_first, Const(1.0, old.type), _exponential(shift_for(old), shift_for(new)))


def final_scale(so_far: Expr, maximum: Nest) -> Expr:
    """1, or what makes a NaN of the total where an infinite maximum would have."""
    return _exponential(shift_for(so_far), maximum.target)


def _exponential(term: Expr, shift: Expr) -> Expr:
    return Call("exp", (fold.binary("-", term, shift),), term.type)
