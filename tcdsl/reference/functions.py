"""The builtins, with the meaning that CUDA's math library gives them.

call("round", [np.array([0.5, -2.5])], Type.FLOAT64)   ->  [1.0, -3.0]
"""

from __future__ import annotations

import ctypes
import ctypes.util
import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from statistics import NormalDist
from typing import Any

import numpy as np

from tcdsl.ir import threefry
from tcdsl.ir.dtypes import NDArray
from tcdsl.ir.types import Type
from tcdsl.reference.conversions import convert

_Function = Callable[..., Any]


def call(name: str, arguments: Sequence[NDArray], type: Type) -> NDArray:
    """The builtin `name`, where its result has `type`."""
    if name in _TESTS:
        return convert(_TESTS[name](*arguments), type)
    if name == "random":
        return convert(_random(*arguments), type)
    arguments = [convert(argument, type) for argument in arguments]
    if name in _IN_OWN_TYPE:
        return convert(_IN_OWN_TYPE[name](*arguments), type)
    return convert(_IN_DOUBLE[name](*(argument.astype(np.float64) for argument in arguments)), type)


def call_on_complex(name: str, arguments: Sequence[NDArray], type: Type) -> NDArray:
    """The same, where an argument or the result is complex."""
    if name == "complex":
        return paired(arguments[0], arguments[1], type)
    if name in _TESTS:
        return call(name, arguments, type)
    wide = [convert(argument, type.complex).astype(np.complex128) for argument in arguments]
    function = getattr(np, {"detach": "asarray", "pow": "power"}.get(name, name))
    return convert(function(*wide), type)


def paired(real: NDArray, imag: NDArray, type: Type) -> NDArray:
    numbers = convert(np.zeros(np.broadcast_shapes(real.shape, imag.shape)), type)
    numbers.real, numbers.imag = convert(real, type.part), convert(imag, type.part)
    return numbers


def _each(function: Callable[..., float]) -> _Function:
    return np.vectorize(function, otypes=[np.float64])


@cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(ctypes.util.find_library("m"))


def _from_c(name: str) -> _Function:
    def function(*arguments: NDArray) -> Any:
        prototype = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_double] * len(arguments))
        return _each(prototype((name, _c_library())))(*arguments)

    return function


def _random(seed: NDArray, n: NDArray) -> Any:
    def halves(x: NDArray) -> tuple[NDArray, NDArray]:
        bits = x.astype(np.uint64)
        return bits.astype(np.uint32), (bits >> 32).astype(np.uint32)

    word = threefry.first_word(halves(seed), halves(n), lambda x, by: x << by | x >> 32 - by)
    return np.ldexp((word >> 32 - threefry.RANDOM_BITS).astype(np.float32), -threefry.RANDOM_BITS)


def _norm(*sides: NDArray) -> NDArray:
    return reduce(np.hypot, sides)


def _sigmoid(x: NDArray) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _sine_of_half_turns(x: NDArray, quarter_turns: int) -> Any:
    """sin(pi*x + pi/2 * quarter_turns). Reducing x before it meets pi keeps the zeros exact."""
    x = np.fmod(x, 2)
    nearest = np.rint(2 * x)
    angle = np.pi * (x - nearest / 2)
    quadrant = (nearest + quarter_turns) % 4
    return np.where(quadrant % 2 == 0, np.sin(angle), np.cos(angle)) * np.where(quadrant < 2, 1, -1) + 0.0


def _sinpi(x: NDArray) -> Any:
    sine = _sine_of_half_turns(x, 0)
    return np.where(sine == 0, np.copysign(0.0, x), sine)


def _normcdfinv(p: float) -> float:
    if 0 < p < 1:
        return NormalDist().inv_cdf(p)
    return -math.inf if p == 0 else math.inf if p == 1 else math.nan


def _erfcinv(y: float) -> float:
    half = y / 2 or y  # the least positive float has no half
    return 0.0 - _normcdfinv(half) / math.sqrt(2)


def _erfinv(y: float) -> float:
    x = _erfcinv(1 - abs(y))
    if abs(y) < 0.5:  # a Newton step restores the digits that 1 - y lost
        x -= (math.erf(x) - abs(y)) * math.exp(x * x) * math.sqrt(math.pi) / 2
    return math.copysign(x, y)


def _erfcx(x: float) -> float:
    if x > 25:  # erfc is about to underflow, and the asymptotic series has converged
        terms = (math.prod((0.5 - j) / x / x for j in range(1, k + 1)) for k in range(10))
        return math.fsum(terms) / math.sqrt(math.pi) / x
    if x < -26.63:
        return math.inf
    head = float(np.float32(x))  # its square is exact
    return math.exp(head * head) * math.exp((x - head) * (x + head)) * math.erfc(x)


def _bessel_i(order: int, x: float) -> float:
    """The power series, whose terms all have one sign."""
    term = total = (x / 2) ** order
    k = 0
    while abs(term) > abs(total) * 1e-18 or (k == 0 and x != 0):
        k += 1
        term *= (x / 2 / k) * (x / 2 / (k + order))
        total += term
    return total


def _polygamma(order: float, x: float) -> float:
    """By the sum over its poles. Below 0, those on either side of `x` are the sums at its distances to the nearest."""
    n, sign = int(order), 1 if order % 2 else -1
    if x < 0:
        if math.isinf(x) or x.is_integer():
            return math.nan if n == 0 or math.isinf(x) else sign * math.inf
        left, right = x - math.floor(x), math.ceil(x) - x
        return _polygamma(n, left) + sign * _polygamma(n, right) - sign * _polygamma(n, 1 - x)
    steps = 40 + 4 * n
    z = np.float64(x + steps)
    terms = [*np.float64(1) / np.array([x, *(x + np.arange(1, steps))]) ** (n + 1), 0.5 / z ** (n + 1)]
    terms.append(1 / (n * z**n) if n else -np.log(z))
    for k, factor in enumerate((12, -720, 30240, -1209600, 47900160), 1):  # (2k)! over Bernoulli's numbers
        terms.append(math.perm(n + 2 * k - 1, 2 * k - 1) / factor / z ** (n + 2 * k))
    return float(sign * math.factorial(n) * math.fsum(terms))


_TESTS: dict[str, _Function] = {"isnan": np.isnan, "isinf": np.isinf}

_IN_OWN_TYPE: dict[str, _Function] = {
    "abs": np.abs,
    "angle": np.angle,
    "conj": lambda x: x,
    "detach": lambda x: x,
    "imag": np.zeros_like,
    "real": lambda x: x,
    "max": np.maximum,
    "min": np.minimum,
    "nextafter": np.nextafter,
    "relu": lambda x: np.maximum(x, np.zeros_like(x)),
    "sign": lambda x: x if x.dtype == np.bool_ else np.sign(x),
}

_AS_IN_NUMPY = (
    "acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor fmax fmin "
    "fmod hypot log log10 log1p log2 logaddexp rint sin sinh sqrt tan tanh trunc"
)
_AS_IN_C = "erf erfc fdim fma j0 j1 lgamma logb pow remainder round tgamma y0 y1"

_IN_DOUBLE: dict[str, _Function] = {
    **{name: getattr(np, name if name[0] != "a" else f"arc{name[1:]}") for name in _AS_IN_NUMPY.split()},
    **{name: _from_c(name) for name in _AS_IN_C.split()},
    "cospi": lambda x: _sine_of_half_turns(x, 1),
    "cyl_bessel_i0": _each(lambda x: _bessel_i(0, x)),
    "cyl_bessel_i1": _each(lambda x: _bessel_i(1, x)),
    "digamma": _each(lambda x: _polygamma(0, x)),
    "erfcinv": _each(_erfcinv),
    "erfcx": _each(_erfcx),
    "erfinv": _each(_erfinv),
    "exp10": lambda x: np.power(10.0, x),
    "fdivide": np.divide,
    "norm3d": _norm,
    "norm4d": _norm,
    "normcdf": _each(lambda x: math.erfc(-x / math.sqrt(2)) / 2),
    "normcdfinv": _each(_normcdfinv),
    "polygamma": _each(_polygamma),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rhypot": lambda *sides: 1 / _norm(*sides),
    "rnorm3d": lambda *sides: 1 / _norm(*sides),
    "rnorm4d": lambda *sides: 1 / _norm(*sides),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": _sigmoid,
    "sinpi": _sinpi,
}
