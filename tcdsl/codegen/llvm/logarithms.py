"""Logarithms and pow, without branches or tables.

log(x)      # x = 2^n (1 + f) with 1 + f within a factor sqrt(2) of 1; the result is n log(2) + log(1 + f)
"""

from __future__ import annotations

import math
from fractions import Fraction

from tcdsl.codegen.llvm.builder import constant
from tcdsl.codegen.llvm.exponentials import LN2, LN10, exp2_to_single, exp_of_sum, ln2_pieces
from tcdsl.codegen.llvm.lanes import (
    Lanes,
    clamp,
    exact_product,
    exact_sum,
    flip_sign,
    fma,
    odd_polynomial,
    outlined,
    pieces,
    polynomial,
    where,
)
from tcdsl.ir.types import Type


def _split(x: Lanes) -> tuple[Lanes, Lanes]:
    """n and f, of a positive, finite x."""
    width, bias = x.fraction_bits, x.bias
    root_fraction = int((math.sqrt(2) - 1) * 2**width)
    if x.fills_avx512:
        n, mantissa = x.avx512("getexp", x), x.avx512("getmant", constant(0, Type.INT32), x)
        small = mantissa < 1 + root_fraction / 2**width
        return where(small, n, n + 1), where(small, mantissa, mantissa * 0.5) - 1
    subnormal = x < 2.0 ** (1 - bias)
    root_half = ((bias - 1) << width) + root_fraction
    bits = where(subnormal, x * 2.0**width, x).as_bits() + ((bias << width) - root_half)
    # The exponent becomes the low bits of 2^width: few processors convert 64-bit integers in vectors.
    shifted = ((bits >> width) | ((bias + width) << width)).as_float()
    n = shifted - where(subnormal, x.like(2**width + bias + width), 2**width + bias)
    return n, ((bits & (2**width - 1)) + root_half).as_float() - 1


def _excess(f: Lanes) -> Lanes:
    """log(1 + f) - f."""
    if f.is_single:
        return f * f * polynomial("log", f)
    s, half_square = f / (f + 2), f * f * 0.5  # log(1 + f) = 2 atanh(s)
    square = s * s
    return fma(s, fma(square + square, polynomial("atanh", square), half_square), -half_square)


def _with_edges(x: Lanes, result: Lanes) -> Lanes:
    if x.fills_avx512:
        # From the right, a digit for each kind of x: two NaNs, zero, one, -inf, inf, negative, positive.
        # 0 keeps the result, 2 and 3 give NaN, 4 gives -inf and 5 gives inf.
        table = constant(0x03530422, Type.INT32 if x.is_single else Type.INT64, x.term.lanes)
        return result.avx512("fixupimm", x, table, constant(0, Type.INT32))
    edge = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, edge)


def _natural(x: Lanes, extra: Lanes | None = None) -> Lanes:
    (n, f), (high, low) = _split(x), ln2_pieces(x)
    tail = fma(n, low, _excess(f))
    return _with_edges(x, fma(n, high, f + (tail if extra is None else tail + extra)))


def log(x: Lanes) -> Lanes:
    return _natural(x)


def log1p(x: Lanes) -> Lanes:
    total = x + 1
    return where(x.equals(0), x, _natural(total, (x - (total - 1)) / total))


def _to_base(x: Lanes, log_of_base: Fraction) -> Lanes:
    n, f = _split(x)
    high, low = pieces(1 / log_of_base, x.fraction_bits + 1, 53)
    tail = fma(f, low, _excess(f) * high)
    if log_of_base == LN2:
        return _with_edges(x, fma(f, high, tail) + n)
    step_high, step_low = pieces(LN2 / log_of_base, x.pick(15, 40), 53)
    return _with_edges(x, fma(n, step_high, fma(f, high, fma(n, step_low, tail))))


def log2(x: Lanes) -> Lanes:
    return _to_base(x, LN2)


def log10(x: Lanes) -> Lanes:
    return _to_base(x, LN10)


def _long_log(x: Lanes) -> tuple[Lanes, Lanes]:
    """The logarithm of a float64 as a sum of two, good to about 64 bits."""
    n, f = _split(x)
    divisor, divisor_low = exact_sum(x.like(2), f)
    inverse = 1 / divisor
    s = f * inverse
    back, back_low = exact_product(s, divisor)
    s_low = fma(-s, divisor_low, f - back - back_low) * inverse

    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    third_high, third_low = pieces(Fraction(1, 3), 53, 53)
    factor, factor_low = exact_sum(x.like(third_high), fma(square, polynomial("atanh_long", square), third_low))
    term, term_low = exact_product(cube, factor)
    term_low = fma(fma(square_low, s, cube_low), factor, fma(cube, factor_low, term_low))
    atanh, atanh_low = exact_sum(s, term)
    slope = fma(square, square, square) + 1  # of atanh
    atanh_low = atanh_low + fma(s_low, slope, term_low)

    high, low = ln2_pieces(x)
    total, total_low = exact_sum(n * high, atanh + atanh)
    return exact_sum(total, fma(n, low, fma(atanh_low, 2, total_low)))


def _positive_power(x: Lanes, y: Lanes) -> Lanes:
    y = clamp(y, 2.0**70)  # so that 1 to an infinite power is 1
    if x.is_single:
        n, f = (part.to(Type.FLOAT64) for part in _split(x))
        logarithm = fma(odd_polynomial("atanh_short", f / (f + 2)), float(2 / LN2), n)
        return exp2_to_single(logarithm * y.to(Type.FLOAT64))
    high, low = _long_log(x)
    product, lost = exact_product(high, y)
    return exp_of_sum(product, fma(low, y, lost))


def _is_whole(size: Lanes) -> Lanes:
    large = 2.0**size.fraction_bits
    return (size > large) | (size + large - large).equals(size)


@outlined
def power(x: Lanes, y: Lanes) -> Lanes:
    size = abs(x)
    edge = where(y < 0, 1 / size, where(y > 0, size, y))
    result = where((size > 0) & (size < math.inf), _positive_power(size, y), edge)
    whole = _is_whole(abs(y))
    result = where(whole & ~_is_whole(abs(y) * 0.5), flip_sign(result, x.as_bits()), result)
    result = where(~whole & (x < 0) & (x > -math.inf), math.nan, result)
    return where(y.equals(0) | x.equals(1), 1, result)
