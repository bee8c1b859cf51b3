"""Special functions that the C library lacks, on float64 terms, from those that it has.

erfinv(builder, y)      # a first guess, then Newton's method on erf
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tcdsl.codegen.llvm.builder import Builder, Term, constant
from tcdsl.codegen.llvm.libm import libm

_HALF_ROOT_PI = math.sqrt(math.pi) / 2


def _polynomial(b: Builder, x: Term, coefficients: Sequence[float]) -> Term:
    """The constant coefficient comes first."""
    result = constant(coefficients[-1], x.type, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        result = b.binary("fadd", b.binary("fmul", result, x), coefficient)
    return result


def _half_turns(b: Builder, x: Term) -> Term:
    """`x` less the nearest even integer: exact, and from -1 to 1."""
    turns = b.intrinsic("rint", b.binary("fmul", x, 0.5))
    return b.binary("fsub", x, b.binary("fadd", turns, turns))


def sinpi(b: Builder, x: Term) -> Term:
    rest = _half_turns(b, x)
    mirrored = b.binary("fsub", b.intrinsic("copysign", 1, rest), rest)
    rest = b.select(b.compare("ogt", b.intrinsic("fabs", rest), 0.5), mirrored, rest)
    sine = libm(b, "sin", b.binary("fmul", rest, math.pi))
    return b.select(b.compare("oeq", rest, 0), b.intrinsic("copysign", 0, x), sine)


def cospi(b: Builder, x: Term) -> Term:
    rest = b.binary("fsub", 0.5, b.intrinsic("fabs", _half_turns(b, x)))
    return libm(b, "sin", b.binary("fmul", rest, math.pi))


def erfcx(b: Builder, x: Term) -> Term:
    square = b.binary("fmul", x, x)
    lost = b.intrinsic("fma", x, x, b.unary("fneg", square))  # which exp would magnify
    growth = b.binary("fmul", libm(b, "exp", square), b.binary("fadd", lost, 1))
    near = b.binary("fmul", growth, libm(b, "erfc", x))
    # Before erfc underflows, the asymptotic series takes over.
    terms = [(-1) ** k * math.prod(range(1, 2 * k, 2)) / math.sqrt(math.pi) for k in range(9)]
    far = b.binary("fdiv", _polynomial(b, b.binary("fdiv", 0.5, square), terms), x)
    return b.select(b.compare("ogt", x, 25), far, b.select(b.compare("olt", x, -27), math.inf, near))


def _invert_erf(b: Builder, y: Term, tail: Term) -> Term:
    """The x with erf(x) = y. `tail` is 1 - |y|; only the smaller of the two needs to be exact."""
    guess = _polynomial(b, b.binary("fmul", y, y), [1, math.pi / 12, 7 * math.pi**2 / 480])
    middle = b.binary("fmul", y, b.binary("fmul", guess, _HALF_ROOT_PI))
    for _ in range(3):
        run = b.binary("fmul", libm(b, "exp", b.binary("fmul", middle, middle)), _HALF_ROOT_PI)
        middle = b.binary("fsub", middle, b.binary("fmul", b.binary("fsub", libm(b, "erf", middle), y), run))

    # In the tails, solve log(erfc(x)) = log(tail), from Winitzki's approximation with its constant `a`.
    a, goal = 0.147, libm(b, "log", tail)
    depth = libm(b, "log", b.binary("fmul", tail, b.binary("fsub", 2, tail)))
    shift = _polynomial(b, depth, [2 / (math.pi * a), 0.5])
    root = b.intrinsic("sqrt", b.binary("fsub", b.binary("fmul", shift, shift), b.binary("fdiv", depth, a)))
    x = b.intrinsic("sqrt", b.binary("fsub", root, shift))
    for _ in range(3):
        scaled = b.outlined("erfcx", erfcx, x)
        excess = b.binary("fsub", b.binary("fsub", libm(b, "log", scaled), b.binary("fmul", x, x)), goal)
        x = b.binary("fadd", x, b.binary("fmul", excess, b.binary("fmul", scaled, _HALF_ROOT_PI)))
    x = b.select(b.compare("oeq", tail, 0), math.inf, x)
    return b.intrinsic("copysign", b.select(b.compare("ogt", tail, 0.5), middle, x), y)


def erfinv(b: Builder, y: Term) -> Term:
    return _invert_erf(b, y, b.binary("fsub", 1, b.intrinsic("fabs", y)))


def erfcinv(b: Builder, q: Term) -> Term:
    return _invert_erf(b, b.binary("fsub", 1, q), b.select(b.compare("ogt", q, 1), b.binary("fsub", 2, q), q))


def normcdfinv(b: Builder, p: Term) -> Term:
    return b.binary("fsub", 0, b.binary("fmul", erfcinv(b, b.binary("fadd", p, p)), math.sqrt(2)))


def _modified_bessel(b: Builder, x: Term, order: int) -> Term:
    """Of a positive `x`: the power series up to 20, and beyond that the asymptotic one."""
    half = b.binary("fmul", x, 0.5)
    terms = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(38)]
    near = _polynomial(b, b.binary("fmul", half, half), terms)
    if order == 1:
        near = b.binary("fmul", near, half)
    terms = [1 / math.sqrt(2 * math.pi)]
    for k in range(1, 26):
        terms.append(terms[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    far = b.binary("fdiv", _polynomial(b, b.binary("fdiv", 1, x), terms), b.intrinsic("sqrt", x))
    growth = libm(b, "exp", half)  # applied twice, as exp(x) overflows before the result does
    far = b.binary("fmul", b.binary("fmul", far, growth), growth)
    return b.select(b.compare("ogt", x, 20), b.select(b.compare("oeq", x, math.inf), x, far), near)


def bessel_i0(b: Builder, x: Term) -> Term:
    return _modified_bessel(b, b.intrinsic("fabs", x), 0)


def bessel_i1(b: Builder, x: Term) -> Term:
    return b.intrinsic("copysign", _modified_bessel(b, b.intrinsic("fabs", x), 1), x)
