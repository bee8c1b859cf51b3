"""The derivatives of log Γ, which neither C nor CUDA has, as float64 arithmetic that every target vectorises.

polygamma(0, x)   ->   log(z) - 1/(2*z) - 1/(12*z*z) + ... - 1/x - 1/(x + 1) - ...,  with z = x + 10

A recurrence moves the argument up to where the asymptotic series converges, and one below 0 is first reflected.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tcdsl.arith import fold
from tcdsl.ir.tensor.nodes import Call, Const, Expr
from tcdsl.ir.types import Type

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)  # B2, B4, ...
# For each result type, the steps of the recurrence at order 0 and the terms of the series: the rest is under 0.1 ULP.
_LENGTHS = {Type.FLOAT32: (5, 5), Type.FLOAT64: (10, 9)}


def polygamma(order: int, argument: Expr) -> Expr:
    """Order 0 is digamma. The result has the argument's type."""
    x = fold.cast(argument, Type.FLOAT64)
    is_negative = _op("<", x, 0)
    positive = _of_positive(order, fold.select(is_negative, _op("-", 1, x), x), *_LENGTHS[argument.type])
    reflected = _op("-", _op("*", positive, (-1) ** order), _poles(order, x))
    return fold.cast(fold.select(is_negative, reflected, positive), argument.type)


def _of_positive(order: int, x: Expr, steps: int, terms: int) -> Expr:
    """(-1)^(n + 1) n! times the sum of (x + k)^-(n + 1) over k = 0, 1, ..., by Euler and Maclaurin."""
    steps += order
    far = _op("+", x, steps)
    inverse = _op("/", 1, far)
    weights = [
        number * math.factorial(2 * k + order - 1) / (math.factorial(2 * k) * math.factorial(order))
        for k, number in enumerate(_BERNOULLI[:terms], 1)
    ]
    total = _op("*", inverse, _op("+", 0.5, _op("*", inverse, _polynomial(_op("*", inverse, inverse), weights))))
    if order:
        total = _op("*", _op("+", total, 1 / order), _power(inverse, order))
    for k in reversed(range(steps)):
        total = _op("+", total, _power(_op("/", 1, _op("+", x, k) if k else x), order + 1))
    if order == 0:
        return _op("-", _call("log", far), total)
    return _op("*", total, (-1) ** (order + 1) * math.factorial(order))


def _poles(order: int, x: Expr) -> Expr:
    """That derivative of π cot(πx), which is a polynomial in the cotangent."""
    rest = _op("-", x, _call("rint", x))
    size = _call("abs", rest)
    is_near_pole = _op(
        "<", size, 0.25
    )  # elsewhere the angle is taken from the cotangent's zero, which keeps that exact
    tangent = _call("tan", _op("*", fold.select(is_near_pole, size, _op("-", 0.5, size)), math.pi))
    at_pole = Const(math.inf if order else math.nan, Type.FLOAT64)  # as in PyTorch and SciPy
    steep = fold.select(_op("==", rest, 0), at_pole, _op("/", 1, tangent))
    cotangent = _call("copysign", fold.select(is_near_pole, steep, tangent), rest)
    factors = [0, 1]
    for _ in range(order):
        slope = [power * factor for power, factor in enumerate(factors)][1:]
        factors = [-a - b for a, b in zip([*slope, 0, 0], [0, 0, *slope], strict=True)]
    scaled = [factor * math.pi ** (order + 1) for factor in factors[1 - order % 2 :: 2]]
    even = _polynomial(_op("*", cotangent, cotangent), scaled)
    return even if order % 2 else _op("*", even, cotangent)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant coefficient comes first."""
    *lower, last = map(_value, coefficients)
    return functools.reduce(lambda total, term: _op("+", _op("*", total, x), term), reversed(lower), last)


def _power(x: Expr, exponent: int) -> Expr:
    if exponent == 1:
        return x
    square = _power(_op("*", x, x), exponent // 2)
    return _op("*", square, x) if exponent % 2 else square


def _value(x: Expr | float) -> Expr:
    return x if isinstance(x, Expr) else Const(float(x), Type.FLOAT64)


def _op(op: str, left: Expr | float, right: Expr | float) -> Expr:
    return fold.binary(op, _value(left), _value(right))


def _call(function: str, *arguments: Expr) -> Expr:
    return Call(function, arguments, Type.FLOAT64)
