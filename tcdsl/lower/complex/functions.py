"""Complex arithmetic and builtins as formulas in the parts. Branch cuts and the signs of zeros are NumPy's.

multiply(Pair(a, b), Pair(c, d))   ->   Pair(a * c - b * d, a * d + b * c)

No step overflows or underflows unless the result does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tcdsl.ir.tensor.nodes import Binary, Cast, Const, Expr, Unary
from tcdsl.ir.types import Type
from tcdsl.lower.complex.terms import Operand, Term, call, where

_WHOLE_POWERS = range(-99, 100)  # that NumPy multiplies out
_SQUARINGS = _WHOLE_POWERS.stop.bit_length()


@dataclass(frozen=True)
class _Range:
    """What a float type can hold."""

    exponent: float  # the exponential of a number up to this is finite
    large: float  # a power of 4; the square of a number between this and its inverse is normal, with room for a sum
    scale: float  # a power of 4 that brings any other number between those two
    saturated: float  # from here the real part of tanh is 1


_RANGES = {
    Type.FLOAT32: _Range(88.0, 2.0**48, 2.0**102, 11.0),
    Type.FLOAT64: _Range(709.0, 2.0**480, 2.0**600, 22.0),
}


@dataclass(frozen=True)
class Pair:
    re: Term
    im: Term
    is_real: bool = False  # converted from a real number, so that `im` takes no part in a product

    @staticmethod
    def of_real(value: Term) -> Pair:
        return Pair(value, value.like(0), is_real=True)

    def map(self, change: Callable[[Term], Term]) -> Pair:
        return Pair(change(self.re), change(self.im))

    def to(self, type: Type) -> Pair:
        return Pair(self.re.to(type), self.im.to(type), self.is_real)


def choose(condition: Term, then: Pair, otherwise: Pair) -> Pair:
    return Pair(where(condition, then.re, otherwise.re), where(condition, then.im, otherwise.im))


def add(z: Pair, w: Pair) -> Pair:
    return Pair(z.re + w.re, z.im + w.im)


def subtract(z: Pair, w: Pair) -> Pair:
    return Pair(z.re - w.re, z.im - w.im)


def multiply(z: Pair, w: Pair) -> Pair:
    if z.is_real or w.is_real:
        return w.map(lambda part: z.re * part) if z.is_real else z.map(lambda part: part * w.re)
    if z.re == w.re and z.im == -w.im:  # a fused multiply-add would leave a rounding error for the imaginary part
        return Pair(z.re * z.re + z.im * z.im, z.re.like(0))
    return Pair(z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re)


def divide(z: Pair, w: Pair) -> Pair:
    """Smith's algorithm, on halves where a sum could overflow."""
    if w.is_real:
        return z.map(lambda part: part / w.re)
    is_upright = abs(w.re) < abs(w.im)
    major, minor = where(is_upright, w.im, w.re), where(is_upright, w.re, w.im)
    half = where(abs(major) > 0.5, major.like(0.5), 1)
    first, second = where(is_upright, z.im, z.re) * half, where(is_upright, z.re, z.im) * half
    ratio = where(major.equals(0), abs(minor), minor / major)
    divisor = major * half + minor * half * ratio + 0  # never -0
    turned = where(is_upright, first * ratio - second, second - first * ratio)
    return Pair((first + second * ratio) / divisor, turned / divisor)


def equal(z: Pair, w: Pair) -> Term:
    return z.re.equals(w.re) & z.im.equals(w.im)


def conj(z: Pair) -> Pair:
    return Pair(z.re, -z.im)


def _is_infinite(z: Pair) -> Term:
    return call("isinf", z.re) | call("isinf", z.im)


def _by_size(z: Pair, if_large: Operand, if_small: Operand, otherwise: float) -> Term:
    """A choice by whether the squares of the parts would overflow or underflow."""
    size, large = abs(z.re) + abs(z.im), _RANGES[z.re.type].large
    return where(size > large, if_large, where(size < 1 / large, if_small, size.like(otherwise)))


def _in_range(z: Pair) -> Pair:
    scale = _RANGES[z.re.type].scale
    factor = _by_size(z, 1 / scale, scale, 1)
    return z.map(lambda part: part * factor)


def _square(z: Pair) -> Term:
    return z.re * z.re + z.im * z.im


def magnitude(z: Pair) -> Term:
    scale = _RANGES[z.re.type].scale
    return where(_is_infinite(z), math.inf, call("sqrt", _square(_in_range(z))) * _by_size(z, scale, 1 / scale, 1))


def angle(z: Pair) -> Term:
    return call("atan2", z.im, z.re)


def _is_zero_if_finite(value: Expr, beside: Expr) -> bool:
    """Whether it is the real part of a product such as `2j * x`, whose imaginary part is `beside`."""
    match value, beside:
        case Const(0), _:
            return True
        case (Unary("-", inner), Unary("-", other)) | (Cast(inner), Cast(other)):
            return _is_zero_if_finite(inner, other)
        case Binary("*" | "/" as op, left, right), Binary(same, other_left, other_right) if op == same:
            if right is other_right and _is_zero_if_finite(left, other_left):
                return op == "*" or isinstance(right, Const | Cast)
            return op == "*" and left is other_left and _is_zero_if_finite(right, other_right)
    return False


def scaled(factor: Term, *sizes: Term) -> Term:
    """`factor` times each size in turn, which stays in range. A zero factor wins over an infinite size."""
    return where(factor.equals(0), factor, math.prod(sizes, start=factor))


def _growth(x: Term) -> tuple[Term, Term]:
    """Two factors of exp(x). The second is 1 unless that overflows."""
    is_large = x > _RANGES[x.type].exponent
    first = call("exp", where(is_large, x * 0.5, x))
    return first, where(is_large, first, 1)


def _has_no_direction(exponent: Term, cosine: Term) -> Term:
    """Whether an infinite exponent decides the size of a result, though its angle is not a number."""
    return call("isinf", exponent) & call("isnan", cosine)


def exp(z: Pair) -> Pair:
    turn = Pair(call("cos", z.im), call("sin", z.im))
    if _is_zero_if_finite(z.re.expr, z.im.expr):
        return turn
    size, more = _growth(z.re)
    result = turn.map(lambda part: scaled(part, size, more))
    return choose(_has_no_direction(z.re, turn.re), Pair(size, size * 0), result)


def log(z: Pair) -> Pair:
    square, shift = _square(_in_range(z)), math.log(_RANGES[z.re.type].scale)
    # Near the unit circle the logarithm is small, and the rounding of `square` would be all of it.
    major, minor = call("max", abs(z.re), abs(z.im)), call("min", abs(z.re), abs(z.im))
    is_near = (major > 0.5) & (major < 2)
    excess = where(is_near, _excess(major, minor), 0)
    rounded = where(is_near, excess + 1, square)
    lost = where(is_near, (excess - (rounded - 1)) / rounded, 0)
    size = (call("log", rounded) + lost) * 0.5 + _by_size(z, shift, -shift, 0)
    return Pair(where(_is_infinite(z), math.inf, size), angle(z))


def _excess(major: Term, minor: Term) -> Term:
    """major^2 + minor^2 - 1, without the rounding errors of the squares."""
    a, b = call("fma", major, major, 0), call("fma", minor, minor, 0)
    return (a - 1) + b + (call("fma", major, major, -a) + call("fma", minor, minor, -b))


def sqrt(z: Pair) -> Pair:
    near, root = _in_range(z), math.sqrt(_RANGES[z.re.type].scale)
    half_sum = (abs(near.re) + call("sqrt", _square(near))) * 0.5
    major = where(_is_infinite(z), math.inf, call("sqrt", half_sum) * _by_size(z, root, 1 / root, 1))
    minor = where(call("isinf", z.im), math.inf, where(major.equals(0), 0, abs(z.im) / (major + major)))
    is_left = z.re < 0
    return Pair(where(is_left, minor, major), call("copysign", where(is_left, major, minor), z.im))


def _hyperbolic(x: Term) -> tuple[Term, Term, Term]:
    """cosh(x) and sinh(x), and a further factor of both that is 1 unless they overflow."""
    size = abs(x)
    is_large = size > _RANGES[x.type].exponent
    less = call("expm1", where(is_large, size * 0.5, size))
    whole = less + 1
    cosh, sinh = (whole + whole.like(1) / whole) * 0.5, where(is_large, whole, less + less / whole) * 0.5
    return cosh, call("copysign", sinh, x), where(is_large, whole, 1)


def sin(z: Pair) -> Pair:
    cosh, sinh, more = _hyperbolic(z.im)
    cosine = call("cos", z.re)
    imag = where(_has_no_direction(z.im, cosine), z.im, _beside_zero(sinh, more, cosine))
    return Pair(scaled(call("sin", z.re), cosh, more), imag)


def cos(z: Pair) -> Pair:
    cosh, sinh, more = _hyperbolic(z.im)
    sine = call("sin", z.re)
    lost = where(sine.equals(0), sine * call("copysign", 1, sinh), _beside_zero(sinh, more, sine))
    return Pair(where(_has_no_direction(z.im, sine), cosh, cosh * call("cos", z.re) * more), -lost)


def _beside_zero(sinh: Term, more: Term, factor: Term) -> Term:
    """On the real axis, the result is real even if `factor` is not a number."""
    return where(sinh.equals(0) & call("isnan", factor), sinh, sinh * factor * more)


def tanh(z: Pair) -> Pair:
    """(sinh x cosh x + i sin y cos y) / (sinh^2 x + cos^2 y), in which nothing cancels."""
    cosh, sinh, more = _hyperbolic(z.re)
    sine, cosine = call("sin", z.im), call("cos", z.im)
    is_saturated = abs(z.re) > _RANGES[z.re.type].saturated
    divisor = sinh * sinh + cosine * cosine
    real = where(is_saturated, call("copysign", 1, z.re), sinh * cosh / divisor)
    imag = where(is_saturated, sine * cosine / cosh / (cosh * more * more), sine * cosine / divisor)
    imag = where(z.im.equals(0), z.im, where(_has_no_direction(z.re, cosine), 0, imag))
    return Pair(where(z.re.equals(0), z.re, real), imag)


def power(z: Pair, w: Pair) -> Pair:
    if isinstance(count := w.re.expr, Const) and isinstance(w.im.expr, Const) and w.im.expr.value == 0:
        if count.value in _WHOLE_POWERS:
            return _whole_power(z, int(count.value))
        if count.value == 0.5:
            return sqrt(z)
    # In float32, the product would multiply the rounding error of the logarithm.
    type, z, w = z.re.type, z.to(Type.FLOAT64), w.to(Type.FLOAT64)
    general = exp(multiply(w, log(z)))
    if type is Type.FLOAT64 and not isinstance(w.re.expr, Const):
        is_whole = w.im.equals(0) & w.re.equals(call("trunc", w.re)) & (abs(w.re) < _WHOLE_POWERS.stop)
        general = choose(is_whole, _by_squaring(z, w.re), general)
    zero = Pair.of_real(z.re.like(0))
    at_zero = where(w.re > 0, zero.re, math.nan)
    result = choose(equal(z, zero), Pair(at_zero, at_zero), general)
    return choose(equal(w, zero), Pair.of_real(z.re.like(1)), result).to(type)


def _whole_power(z: Pair, count: int) -> Pair:
    one = Pair.of_real(z.re.like(1))
    if count < 0:
        return _whole_power(divide(one, z), -count)
    if count < 2:
        return z if count else one
    root = _whole_power(z, count // 2)
    return multiply(multiply(root, root), z) if count % 2 else multiply(root, root)


def _by_squaring(z: Pair, count: Term) -> Pair:
    """For a whole `count` that only the kernel knows."""
    result = Pair.of_real(z.re.like(1))
    z, rest = choose(count < 0, divide(result, z), z), abs(count)
    for _ in range(_SQUARINGS):
        half = call("floor", rest * 0.5)
        result = choose(rest > half + half, multiply(result, z), result)
        z, rest = multiply(z, z), half
    return result


OPERATIONS: Mapping[str, Callable[..., Pair | Term]] = {
    "+": add,
    "-": subtract,
    "*": multiply,
    "/": divide,
    "==": equal,
    "!=": lambda z, w: ~equal(z, w),
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "isnan": lambda z: call("isnan", z.re) | call("isnan", z.im),
    "isinf": _is_infinite,
    "abs": magnitude,
    "pow": power,
    **{function.__name__: function for function in (conj, angle, exp, log, sqrt, sin, cos, tanh)},
}
