"""Special functions that the C library lacks, in float64, from those that it has.

erfinv(y)      # a first guess, then Newton's method on erf
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tcdsl.codegen.llvm.lanes import Lanes, outlined, where

_HALF_ROOT_PI = math.sqrt(math.pi) / 2


def _series(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """The constant coefficient comes first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _half_turns(x: Lanes) -> Lanes:
    """`x` less the nearest even integer: exact, and from -1 to 1."""
    turns = (x * 0.5).intrinsic("rint")
    return x - (turns + turns)


@outlined
def sinpi(x: Lanes) -> Lanes:
    rest = _half_turns(x)
    mirrored = x.like(1).intrinsic("copysign", rest) - rest
    rest = where(abs(rest) > 0.5, mirrored, rest)
    sine = (rest * math.pi).libm("sin")
    return where(rest.equals(0), x.like(0).intrinsic("copysign", x), sine)


@outlined
def cospi(x: Lanes) -> Lanes:
    return ((0.5 - abs(_half_turns(x))) * math.pi).libm("sin")


@outlined
def erfcx(x: Lanes) -> Lanes:
    square = x * x
    lost = x.intrinsic("fma", x, -square)  # which exp would magnify
    near = square.libm("exp") * (lost + 1) * x.libm("erfc")
    # Before erfc underflows, the asymptotic series takes over.
    terms = [(-1) ** k * math.prod(range(1, 2 * k, 2)) / math.sqrt(math.pi) for k in range(9)]
    far = _series(0.5 / square, terms) / x
    return where(x > 25, far, where(x < -27, math.inf, near))


def _invert_erf(y: Lanes, tail: Lanes) -> Lanes:
    """The x with erf(x) = y. `tail` is 1 - |y|; only the smaller of the two needs to be exact."""
    middle = y * (_series(y * y, [1, math.pi / 12, 7 * math.pi**2 / 480]) * _HALF_ROOT_PI)
    for _ in range(3):
        run = (middle * middle).libm("exp") * _HALF_ROOT_PI
        middle -= (middle.libm("erf") - y) * run

    # In the tails, solve log(erfc(x)) = log(tail), from Winitzki's approximation with its constant `a`.
    a, goal = 0.147, tail.libm("log")
    depth = (tail * (2 - tail)).libm("log")
    shift = _series(depth, [2 / (math.pi * a), 0.5])
    root = (shift * shift - depth / a).intrinsic("sqrt")
    x = (root - shift).intrinsic("sqrt")
    for _ in range(3):
        scaled = erfcx(x)
        x += (scaled.libm("log") - x * x - goal) * (scaled * _HALF_ROOT_PI)
    x = where(tail.equals(0), math.inf, x)
    return where(tail > 0.5, middle, x).intrinsic("copysign", y)


def _invert_erfc(q: Lanes) -> Lanes:
    return _invert_erf(1 - q, where(q > 1, 2 - q, q))


@outlined
def erfinv(y: Lanes) -> Lanes:
    return _invert_erf(y, 1 - abs(y))


@outlined
def erfcinv(q: Lanes) -> Lanes:
    return _invert_erfc(q)


@outlined
def normcdfinv(p: Lanes) -> Lanes:
    return 0 - _invert_erfc(p + p) * math.sqrt(2)  # a negation would give -0.0 at the median


def _modified_bessel(x: Lanes, order: int) -> Lanes:
    """Of a positive `x`: the power series up to 20, and beyond that the asymptotic one."""
    half = x * 0.5
    near = _series(half * half, [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(38)])
    if order == 1:
        near *= half
    terms = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, 26):
        terms.append(terms[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    far = _series(1 / x, terms) / x.intrinsic("sqrt")
    growth = half.libm("exp")  # applied twice, as exp(x) overflows before the result does
    far = far * growth * growth
    return where(x > 20, where(x.equals(math.inf), x, far), near)


@outlined
def bessel_i0(x: Lanes) -> Lanes:
    return _modified_bessel(abs(x), 0)


@outlined
def bessel_i1(x: Lanes) -> Lanes:
    return _modified_bessel(abs(x), 1).intrinsic("copysign", x)
