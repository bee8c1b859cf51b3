"""The loop IR's operators as instructions. None traps, and none is undefined for any input.

OPERATORS["/"](builder, x, y)      # fdiv, or a division that rounds down
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

from tcdsl.codegen.llvm.builder import Builder, Term
from tcdsl.ir.types import Type

Lowering: TypeAlias = Callable[..., Term]  # (builder, *operands) -> result


def is_signed(type: Type) -> bool:
    return type.is_integer and not type.is_unsigned


def _arithmetic(opcode: str) -> Lowering:
    return lambda b, x, y: b.binary(f"f{opcode}" if x.type.is_float else opcode, x, y)


def _comparison(relation: str) -> Lowering:
    def lower(b: Builder, x: Term, y: Term) -> Term:
        if x.type.is_float:
            return b.compare("une" if relation == "ne" else f"o{relation}", x, y)
        sign = "" if relation in ("eq", "ne") else "s" if is_signed(x.type) else "u"
        return b.compare(sign + relation, x, y)

    return lower


def _multiply_add(b: Builder, x: Term, y: Term, z: Term) -> Term:
    if not x.type.is_float:
        return b.binary("add", b.binary("mul", x, y), z)
    if b.module.cpu.has_fma:
        return b.intrinsic("fma", x, y, z)
    return b.binary("fadd", b.binary("fmul", x, y), z)


def _positive_constant(x: Term) -> int | None:
    return int(x.number) if x.number is not None and 0 < x.number <= x.type.limits[1] else None


def _divide(b: Builder, x: Term, y: Term) -> Term:
    if x.type.is_float:
        return b.binary("fdiv", x, y)
    divisor = _positive_constant(y)
    if divisor is None:
        return _divide_with_remainder(b, x, y)[0]
    if not is_signed(x.type):
        return b.binary("udiv", x, y)
    if divisor.bit_count() == 1:
        return b.binary("ashr", x, divisor.bit_length() - 1)
    # For a negative x, x // d == ~(~x // d), and ~x is not negative.
    sign = b.binary("ashr", x, x.type.bits - 1)
    return b.binary("xor", b.binary("udiv", b.binary("xor", x, sign), y), sign)


def _modulo(b: Builder, x: Term, y: Term) -> Term:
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


def _divide_with_remainder(b: Builder, x: Term, y: Term) -> tuple[Term, Term]:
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


def _any(b: Builder, x: Term) -> Term:
    return x if x.lanes == 1 else b.call(f"llvm.vector.reduce.or.v{x.lanes}i1", Type.BOOL, 1, x)


OPERATORS: Mapping[str, Lowering] = {
    "+": _arithmetic("add"),
    "-": _arithmetic("sub"),
    "*": _arithmetic("mul"),
    "/": _divide,
    "%": _modulo,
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
    "select": Builder.select,
    "muladd": _multiply_add,
    "any": _any,
}
