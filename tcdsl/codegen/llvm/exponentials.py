"""exp and the functions built on it, without branches or tables.

exp(x)      # x = n log(2) + r with a whole n; a polynomial gives e^r, which is scaled by 2^n
"""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

from tcdsl.codegen.llvm.lanes import (
    Lanes,
    at_least,
    at_most,
    clamp,
    exact_product,
    exact_sum,
    fma,
    odd_polynomial,
    outlined,
    pieces,
    polynomial,
    shallow_polynomial,
    where,
)
from tcdsl.ir.types import Type

LN2 = Fraction("0.69314718055994530941723212145817656807550013436")
LN10 = Fraction("2.30258509299404568401799145468436420760110148863")
_LIFT = 64  # added to an exponent, it makes that of every subnormal float32 a normal one


@dataclass(frozen=True)
class _Exponent:
    """A whole number n, held in the low bits of a float so large that it has no fraction."""

    shifted: Lanes

    @staticmethod
    def _shift(x: Lanes) -> int:
        return (3 << (x.fraction_bits - 1)) + 2 * x.bias

    @staticmethod
    def nearest(x: Lanes, factor: float = 1) -> _Exponent:
        return _Exponent(x + _Exponent._shift(x) if factor == 1 else fma(x, factor, _Exponent._shift(x)))

    def value(self) -> Lanes:
        return self.shifted - self._shift(self.shifted)

    def less_one(self) -> _Exponent:
        return _Exponent(self.shifted - 1)

    def power(self) -> Lanes:
        """2^n, which must be a normal number."""
        return ((self.shifted.as_bits() - self.shifted.bias) << self.shifted.fraction_bits).as_float()

    def scale(self, x: Lanes) -> Lanes:
        """x 2^n, rounded once, for an n up to nearly twice the largest exponent. Both ways give the same bits."""
        if x.fills_avx512:
            return x.avx512("scalef", self.value(), x)
        bits = self.shifted.as_bits()
        half = bits >> 1
        return x * (half << x.fraction_bits).as_float() * ((bits - half) << x.fraction_bits).as_float()


def ln2_pieces(x: Lanes) -> list[float]:
    """The first is so short that its product with any exponent is exact."""
    return pieces(LN2, x.pick(15, 40), 53)


def _limit(x: Lanes) -> int:
    """Well past overflow and underflow, and within the reach of `scale`."""
    return x.pick(150, 1100)


def _quick_exp(x: Lanes) -> Lanes:
    exponent = _Exponent.nearest(x, float(1 / LN2))
    n, (high, low) = exponent.value(), ln2_pieces(x)
    r = fma(n, -low, fma(n, -high, x))
    return exponent.scale(fma(polynomial("exp", r), r, 1))


def _reduce(x: Lanes, extra: Lanes | None = None) -> tuple[_Exponent, Lanes, Lanes]:
    """n, head and tail with exp(x + extra) = 2^n (1 + head + tail). The head has no rounding error."""
    exponent = _Exponent.nearest(x, float(1 / LN2))
    n, (high, low) = exponent.value(), ln2_pieces(x)
    head = fma(n, -high, x)
    rest = n * -low if extra is None else fma(n, -low, extra)
    r = head + rest
    return exponent, head, fma(r * r, polynomial("expm1", r), rest)


def exp(x: Lanes) -> Lanes:
    return _quick_exp(clamp(x, _limit(x)))


def low_exp(x: Lanes) -> Lanes:
    """The bits of exp(x) up to x = 44, and infinity above. In that range one factor does for 2^n, with its lift."""
    if not x.is_single or x.fills_avx512:
        return exp(x)
    x = at_most(at_least(x, -110), 44.5)
    shift = (3 << (x.fraction_bits - 1)) + x.bias + _LIFT
    shifted = fma(x, float(1 / LN2), shift)
    n, (high, low) = shifted - shift, ln2_pieces(x)
    r = fma(n, -low, fma(n, -high, x))
    lowered = fma(polynomial("exp", r, 2.0**-_LIFT), r, 2.0**-_LIFT)
    return lowered * (shifted.as_bits() << x.fraction_bits).as_float()


def exp_of_sum(x: Lanes, extra: Lanes) -> Lanes:
    """exp(x + extra) for a tiny `extra`, so nearly exact that a result which is a float comes out as that float."""
    exponent, head, tail = _reduce(clamp(x, _limit(x)), where(abs(x) < _limit(x), extra, 0))
    total, lost = exact_sum(x.like(1), head)
    return exponent.scale(total + (lost + tail))


def _exp2_within_limit(x: Lanes) -> Lanes:
    exponent = _Exponent.nearest(x)
    r = x - exponent.value()
    return exponent.scale(fma(polynomial("exp2", r), r, 1))


def exp2(x: Lanes) -> Lanes:
    return _exp2_within_limit(clamp(x, x.pick(200, 1500)))


def exp2_to_single(x: Lanes) -> Lanes:
    """Of a float64, as a float32."""
    x = clamp(x, 200)
    exponent = _Exponent.nearest(x)
    r, power = x - exponent.value(), exponent.power()
    return fma(polynomial("exp2_short", r), r * power, power).to(Type.FLOAT32)


def exp10(x: Lanes) -> Lanes:
    if x.is_single:
        return exp2_to_single(x.to(Type.FLOAT64) * float(LN10 / LN2))
    high, low = pieces(LN10, 53, 53)
    product, lost = exact_product(x, high)
    return exp_of_sum(product, fma(x, low, lost))


def expm1(x: Lanes) -> Lanes:
    exponent, head, tail = _reduce(at_most(at_least(x, -40), x.pick(89, 710)))
    half = exponent.less_one().power()  # 2^n itself overflows before the result does
    result = fma(half, tail, fma(half, head, half - 0.5))
    return where(abs(x) < 2.0**-60, x, result + result)


def sigmoid(x: Lanes) -> Lanes:
    small = _quick_exp(at_least(-abs(x), -_limit(x)))
    return where(x < 0, small, 1) / (small + 1)


def logaddexp(x: Lanes, y: Lanes) -> Lanes:
    """The larger, plus log(1 + e) for e = exp(-|x - y|). A recurrence waits for this, so its chains are short."""
    larger = where(x.equals(x), where(x > y, x, y), x)
    gap, least = -abs(x - y), -_limit(x)
    e = _quick_exp(where(gap > least, gap, least))  # the gap between equal infinities is NaN, and counts as wide
    rest = shallow_polynomial("log1p", e - 0.5)  # the powers of e itself would be subnormal, and slow
    return fma(e, fma(e, rest, 1), larger)


def tanh(x: Lanes) -> Lanes:
    size = abs(x)
    far = 1 - 2 / (_exp2_within_limit(at_most(size, 20) * float(2 / LN2)) + 1)
    return where(size < (1 if x.is_single else 0.75), odd_polynomial("tanh", size), far).intrinsic("copysign", x)


def _half_exp(size: Lanes) -> Lanes:
    exponent, head, tail = _reduce(at_most(size, _limit(size)))
    return exponent.less_one().scale(head + tail + 1)


def sinh(x: Lanes) -> Lanes:
    size = abs(x)
    half = _half_exp(size)
    return where(size < 1, odd_polynomial("sinh", size), half - 0.25 / half).intrinsic("copysign", x)


def cosh(x: Lanes) -> Lanes:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def erf(x: Lanes) -> Lanes:
    size = at_most(abs(x), x.pick(4, 6))
    near = fma(polynomial("erf", size * size), size, size)
    far = 1 - _exp2_within_limit(polynomial("erf_far", size - 1))
    return where(size < 1, near, far).intrinsic("copysign", x)


def _gaussian_tail(fit: str, x: Lanes, growth: float, slope: int, centre: int) -> tuple[_Exponent, Lanes]:
    """exp(-growth x^2) (1 + P) / (1 + slope x), as an exponent and what it scales."""
    exponent, head, tail = _reduce(*exact_product(x * -growth, x))
    # Near 0, the second form of (x - centre) / (x + centre) rounds less.
    ratio = where(x < centre / 2, x + x, x - centre) / (x + centre)
    p, q = polynomial(fit, where(x < centre / 2, ratio - 1, ratio)), head + tail
    return exponent, (fma(p, q, p) + q + 1) / fma(x, slope, 1)


@outlined
def erfc(x: Lanes) -> Lanes:
    exponent, rest = _gaussian_tail("erfc", at_most(abs(x), x.pick(11, 28)), 1, 2, x.pick(2, 4))
    result = exponent.scale(rest)
    return where(x.equals(0), 1, where(x < 0, 2 - result, result))


@outlined
def normcdf(x: Lanes) -> Lanes:
    exponent, rest = _gaussian_tail("normcdf", at_most(abs(x), x.pick(15, 40)), 0.5, 1, x.pick(3, 6))
    result = exponent.less_one().scale(rest)
    return where(x.equals(0), 0.5, where(x > 0, 1 - result, result))
