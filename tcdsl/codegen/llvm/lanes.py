"""LLVM values with Python's operators, so that a numerical formula reads as one. Each operator writes an instruction.

x = Lanes(builder, term)
where(x < 0, 0, fma(x, x, 1)).term       # fcmp, llvm.fma, select
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

from tcdsl.codegen.llvm.builder import LlvmBuilder, Number, Operand, Term, constant
from tcdsl.codegen.llvm.casts import cast
from tcdsl.codegen.llvm.coefficients import COEFFICIENTS
from tcdsl.codegen.llvm.libm import libm
from tcdsl.codegen.llvm.operators import OPERATORS, Lowering
from tcdsl.ir.types import Type

Like: TypeAlias = "Lanes | Number"


def _operator(name: str, swapped: bool = False) -> Callable[[Lanes, Like], Lanes]:
    def apply(x: Lanes, y: Like) -> Lanes:
        first, second = (x.like(y), x) if swapped else (x, x.like(y))
        return Lanes(x.b, OPERATORS[name](x.b, first.term, second.term))

    return apply


def _instruction(opcode: str) -> Callable[[Lanes, Like], Lanes]:
    return lambda x, y: Lanes(x.b, x.b.binary(opcode, x.term, _operand(y)))


@dataclass(frozen=True, eq=False)
class Lanes:
    b: LlvmBuilder
    term: Term

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __lt__, __gt__, equals = _operator("<"), _operator(">"), _operator("==")
    __and__, __or__, __xor__ = _instruction("and"), _instruction("or"), _instruction("xor")
    __lshift__, __rshift__ = _instruction("shl"), _instruction("lshr")

    def __neg__(self) -> Lanes:
        return Lanes(self.b, self.b.unary("fneg", self.term))

    def __invert__(self) -> Lanes:
        return self ^ -1

    def __abs__(self) -> Lanes:
        return self.intrinsic("fabs")

    def intrinsic(self, name: str, *others: Like) -> Lanes:
        return Lanes(self.b, self.b.intrinsic(name, self.term, *map(_operand, others)))

    def libm(self, name: str) -> Lanes:
        return Lanes(self.b, libm(self.b, name, self.term))

    def like(self, value: Like) -> Lanes:
        if isinstance(value, Lanes):
            return value
        return Lanes(self.b, constant(value, self.term.type, self.term.lanes))

    def to(self, type: Type) -> Lanes:
        return Lanes(self.b, cast(self.b, self.term, type))

    def pick(self, single: int, double: int) -> int:
        """The number that suits this float's width."""
        return single if self.is_single else double

    @property
    def is_single(self) -> bool:
        return self.term.type.bits == 32

    @property
    def fraction_bits(self) -> int:
        return self.pick(23, 52)

    @property
    def bias(self) -> int:
        return self.pick(127, 1023)

    @property
    def fills_avx512(self) -> bool:
        return self.term.type.bits * self.term.lanes == 512 and self.b.module.cpu.vector_bytes == 64

    def avx512(self, instruction: str, *others: Lanes | Term) -> Lanes:
        """One of AVX-512's masked intrinsics, on all lanes and with the usual rounding."""
        symbol = f"llvm.x86.avx512.mask.{instruction}.{'ps' if self.is_single else 'pd'}.512"
        terms = [x.term if isinstance(x, Lanes) else x for x in (self, *others)]
        terms += [constant(-1, Type.INT16 if self.is_single else Type.INT8), constant(4, Type.INT32)]
        return Lanes(self.b, self.b.call(symbol, self.term.type, self.term.lanes, *terms))

    def as_bits(self) -> Lanes:
        return Lanes(self.b, self.b.convert("bitcast", self.term, Type.UINT32 if self.is_single else Type.UINT64))

    def as_float(self) -> Lanes:
        return Lanes(self.b, self.b.convert("bitcast", self.term, Type.FLOAT32 if self.is_single else Type.FLOAT64))


def _operand(x: Like) -> Operand:
    return x.term if isinstance(x, Lanes) else x


def inline(formula: Callable[..., Lanes]) -> Lowering:
    return lambda b, *terms: formula(*(Lanes(b, term) for term in terms)).term


def outlined(formula: Callable[..., Lanes]) -> Callable[..., Lanes]:
    """For a formula so long that a call costs little and printing it at every use costs much."""

    @functools.wraps(formula)
    def call(*xs: Lanes) -> Lanes:
        return Lanes(xs[0].b, xs[0].b.outlined(formula.__name__, inline(formula), *(x.term for x in xs)))

    return call


def where(condition: Lanes, then: Like, otherwise: Like) -> Lanes:
    return Lanes(condition.b, condition.b.select(condition.term, _operand(then), _operand(otherwise)))


def fma(x: Lanes, y: Like, z: Like) -> Lanes:
    """Fused only where the target has FMA."""
    return Lanes(x.b, OPERATORS["muladd"](x.b, x.term, x.like(y).term, x.like(z).term))


def at_most(x: Lanes, limit: float) -> Lanes:
    """NaN stays NaN."""
    return x.intrinsic("minimum", limit) if x.b.module.is_arm else where(x > limit, limit, x)


def at_least(x: Lanes, limit: float) -> Lanes:
    return x.intrinsic("maximum", limit) if x.b.module.is_arm else where(x < limit, limit, x)


def clamp(x: Lanes, limit: float) -> Lanes:
    return at_most(at_least(x, -limit), limit)


def flip_sign(x: Lanes, bits: Lanes) -> Lanes:
    """`-x` where the top bit of `bits` is set."""
    return (x.as_bits() ^ (bits & (1 << x.pick(31, 63)))).as_float()


def polynomial(name: str, x: Lanes, factor: float = 1) -> Lanes:
    coefficients = [coefficient * factor for coefficient in COEFFICIENTS[name, x.term.type.bits]]
    if len(coefficients) < 9:
        return _horner(x, coefficients)
    # Two chains halve the latency. The leading terms, which decide the rounding, stay in one.
    square = x * x
    rest = fma(_horner(square, coefficients[3::2]), x, _horner(square, coefficients[2::2]))
    return _horner(x, [*coefficients[:2], rest])


def shallow_polynomial(name: str, x: Lanes) -> Lanes:
    """By Estrin's scheme, whose latency grows with the logarithm of the degree."""
    terms = [x.like(coefficient) for coefficient in COEFFICIENTS[name, x.term.type.bits]]
    while True:
        terms = [_horner(x, terms[n : n + 2]) for n in range(0, len(terms), 2)]
        if len(terms) == 1:
            return terms[0]
        x = x * x


def _horner(x: Lanes, coefficients: Sequence[Like]) -> Lanes:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def odd_polynomial(name: str, x: Lanes) -> Lanes:
    """x + x^3 P(x^2)."""
    square = x * x
    return fma(square * polynomial(name, square), x, x)


def exact_product(x: Lanes, y: Like) -> tuple[Lanes, Lanes]:
    """The rounded product, and what the rounding lost."""
    product = x * y
    if x.b.module.cpu.has_fma:
        return product, fma(x, y, -product)
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(x.like(y))
    return product, x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low


def _halves(x: Lanes) -> tuple[Lanes, Lanes]:
    high = (x.as_bits() & -(1 << x.pick(12, 27))).as_float()
    return high, x - high


def exact_sum(large: Lanes, small: Lanes) -> tuple[Lanes, Lanes]:
    """The rounded sum, and what the rounding lost. `large` is 0, or not smaller in size than `small`."""
    total = large + small
    return total, large - total + small


def pieces(value: Fraction, *widths: int) -> list[float]:
    """Floats with these numbers of significant bits, whose sum is nearest to `value`."""
    result = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(value)[1] - width)
        result.append(float(round(value / unit) * unit))
        value -= Fraction(result[-1])
    return result
