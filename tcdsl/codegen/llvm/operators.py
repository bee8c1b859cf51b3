"""The loop IR's operators as instructions. None traps, and none is undefined for any input.

OPERATORS["/"](builder, x, y)      # fdiv, or a division that rounds down
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

from tcdsl.codegen.llvm.builder import LlvmBuilder, Term, constant
from tcdsl.ir.types import Type

Lowering: TypeAlias = Callable[..., Term]  # (builder, *operands) -> result


def is_signed(type: Type) -> bool:
    return type.is_integer and not type.is_unsigned


def _arithmetic(opcode: str) -> Lowering:
    return lambda b, x, y: b.binary(f"f{opcode}" if x.type.is_float else opcode, x, y)


def _comparison(relation: str) -> Lowering:
    def lower(b: LlvmBuilder, x: Term, y: Term) -> Term:
        if x.type.is_float:
            return b.compare("une" if relation == "ne" else f"o{relation}", x, y)
        sign = "" if relation in ("eq", "ne") else "s" if is_signed(x.type) else "u"
        return b.compare(sign + relation, x, y)

    return lower


def _multiply_add(b: LlvmBuilder, x: Term, y: Term, z: Term) -> Term:
    if not x.type.is_float:
        return b.binary("add", b.binary("mul", x, y), z)
    if b.module.cpu.has_fma:
        return b.intrinsic("fma", x, y, z)
    return b.binary("fadd", b.binary("fmul", x, y), z)


def _positive_constant(x: Term) -> int | None:
    return int(x.number) if x.number is not None and 0 < x.number <= x.type.limits[1] else None


def _divide(b: LlvmBuilder, x: Term, y: Term) -> Term:
    if x.type.is_float:
        return b.binary("fdiv", x, y)
    divisor = _positive_constant(y)
    if divisor is None:
        return _divide_with_remainder(b, x, y)[0]
    if not is_signed(x.type):
        return _divide_unsigned(b, x, divisor, x.type.bits)
    if divisor.bit_count() == 1:
        return b.binary("ashr", x, divisor.bit_length() - 1)
    # For a negative x, x // d == ~(~x // d), and ~x is not negative.
    sign = b.binary("ashr", x, x.type.bits - 1)
    return b.binary("xor", _divide_unsigned(b, b.binary("xor", x, sign), divisor, x.type.bits - 1), sign)


def _divide_unsigned(b: LlvmBuilder, x: Term, divisor: int, bits: int) -> Term:
    """For an `x` below 2^bits. LLVM multiplies by the reciprocal too, but 64-bit lanes one at a time."""
    if x.type.bits < 64 or x.lanes < 4 or b.module.cpu.vector_bytes < 32 or divisor.bit_count() == 1:
        return b.binary("udiv", x, divisor)
    shift = divisor.bit_length()
    reciprocal = (1 << (bits + shift)) // divisor + 1
    high = _high_product(b, x, reciprocal % 2**64)
    if bits == 64:  # the reciprocal has a 65th bit: this is (x + high) / 2 without overflow
        high = b.binary("add", b.binary("lshr", b.binary("sub", x, high), 1), high)
    return b.binary("lshr", high, shift - 1)


def _high_product(b: LlvmBuilder, x: Term, factor: int) -> Term:
    """The upper 64 bits of an unsigned product, from four products of 32-bit halves."""
    mask = 2**32 - 1
    low, high = b.binary("and", x, mask), b.binary("lshr", x, 32)
    carry = b.binary("lshr", b.binary("mul", low, factor & mask), 32)
    first = b.binary("add", b.binary("mul", high, factor & mask), carry)
    second = b.binary("add", b.binary("mul", low, factor >> 32), b.binary("and", first, mask))
    carries = b.binary("add", b.binary("lshr", first, 32), b.binary("lshr", second, 32))
    return b.binary("add", b.binary("mul", high, factor >> 32), carries)


def _modulo(b: LlvmBuilder, x: Term, y: Term) -> Term:
    if x.type.is_float:
        rest = b.binary("frem", x, y)
        opposite = b.binary("xor", b.compare("olt", rest, 0), b.compare("olt", y, 0))
        moved = b.select(opposite, b.binary("fadd", rest, y), rest)
        return b.select(b.compare("oeq", rest, 0), b.intrinsic("copysign", 0, y), moved)
    divisor = _positive_constant(y)
    if divisor is None:
        return _divide_with_remainder(b, x, y)[1]
    if divisor.bit_count() == 1:
        return b.binary("and", x, divisor - 1)
    return b.binary("sub", x, b.binary("mul", _divide(b, x, y), y))


def _divide_with_remainder(b: LlvmBuilder, x: Term, y: Term) -> tuple[Term, Term]:
    """Both are 0 for a zero divisor. The divisors that can trap, 0 and -1, never reach the instruction."""
    y = b.unary("freeze", y)  # a lane that a shuffle left open must not trap either
    if not is_signed(x.type):
        is_zero = b.compare("eq", y, 0)
        safe = b.select(is_zero, 1, y)
        return b.select(is_zero, 0, b.binary("udiv", x, safe)), b.binary("urem", x, safe)
    traps = b.compare("ule", b.binary("add", y, 1), 1)
    safe = b.select(traps, 1, y)
    quotient, rest = b.binary("sdiv", x, safe), b.binary("srem", x, safe)
    rounded_up = b.binary("and", b.compare("ne", rest, 0), b.compare("slt", b.binary("xor", rest, y), 0))
    quotient = b.select(rounded_up, b.binary("sub", quotient, 1), quotient)
    return b.select(traps, b.binary("mul", x, y), quotient), b.select(rounded_up, b.binary("add", rest, y), rest)


def _shift(is_left: bool) -> Lowering:
    def lower(b: LlvmBuilder, x: Term, count: Term) -> Term:
        opcode, bits = "shl" if is_left else "ashr" if is_signed(x.type) else "lshr", x.type.bits
        if count.number is not None and 0 <= count.number < bits:
            return b.binary(opcode, x, count)
        # x86's vector shifts do just this, and LLVM knows both forms.
        if opcode == "ashr":
            return b.binary(opcode, x, b.intrinsic("umin", count, bits - 1))
        return b.select(b.compare("ult", count, bits), b.binary(opcode, x, count), 0)

    return lower


def _any(b: LlvmBuilder, x: Term) -> Term:
    return x if x.lanes == 1 else b.call(f"llvm.vector.reduce.or.v{x.lanes}i1", Type.BOOL, 1, x)


OPERATORS: Mapping[str, Lowering] = {
    "+": _arithmetic("add"),
    "-": _arithmetic("sub"),
    "*": _arithmetic("mul"),
    "/": _divide,
    "%": _modulo,
    "&": _arithmetic("and"),
    "|": _arithmetic("or"),
    "^": _arithmetic("xor"),
    "<<": _shift(is_left=True),
    ">>": _shift(is_left=False),
    "neg": lambda b, x: b.unary("fneg", x) if x.type.is_float else b.binary("sub", 0, x),
    "<": _comparison("lt"),
    "<=": _comparison("le"),
    ">": _comparison("gt"),
    ">=": _comparison("ge"),
    "==": _comparison("eq"),
    "!=": _comparison("ne"),
    "and": lambda b, x, y: b.binary("and", x, y),
    "or": lambda b, x, y: b.binary("or", x, y),
    "not": lambda b, x: b.binary("xor", x, -1),
    "bit": lambda b, x: b.binary("shl", constant(1, x.type, x.lanes), b.binary("and", x, x.type.bits - 1)),
    "common_bits": lambda b, x, y: b.binary("and", x, y),
    "bit_count": lambda b, x: b.intrinsic("ctpop", x),
    "plain_min": lambda b, x, y: b.select(b.compare("olt", y, x), y, x),
    "plain_max": lambda b, x, y: b.select(b.compare("ogt", y, x), y, x),
    "select": LlvmBuilder.select,
    "muladd": _multiply_add,
    "any": _any,
}
