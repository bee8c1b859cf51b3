"""A power with a constant exponent as multiplications or a square root, where those stay within 2 ULP.

pow(x, 3)   ->   x * x * x
"""

from __future__ import annotations

import math

from tcdsl.arith import fold
from tcdsl.ir.tensor.nodes import Binary, Call, Const, Expr
from tcdsl.ir.types import Type

_IN_OWN_TYPE = range(-2, 5)
_IN_FLOAT64 = range(-64, 65)  # for a float32, which is then rounded once


def power(base: Expr, exponent: Expr) -> Expr:
    """The choice is made here, once: an exponent that a later pass finds constant must not round differently."""
    type = base.type
    count = exponent.value if isinstance(exponent, Const) else math.nan
    if count in (0.5, -0.5):
        is_least = fold.binary("==", base, Const(-math.inf, type))
        root = fold.select(is_least, Const(math.inf, type), Call("abs", (Call("sqrt", (base,), type),), type))
        return _whole_power(root, int(2 * count))
    if count in _IN_OWN_TYPE:
        return _whole_power(base, int(count))
    if type is Type.FLOAT32 and count in _IN_FLOAT64:
        return fold.cast(_whole_power(fold.cast(base, Type.FLOAT64), int(count)), type)
    return Call("pow", (base, exponent), type)


def _whole_power(base: Expr, count: int) -> Expr:
    one = Const(1.0, base.type)
    if count < 0:
        return _whole_power(fold.binary("/", one, base), -count)
    if count < 2:
        return base if count else one
    root = _whole_power(base, count // 2)
    square = Binary("*", root, root, base.type)
    return Binary("*", square, base, base.type) if count % 2 else square
