"""Constructors that give each node its type. They neither validate, convert operands nor simplify.

binary("+", Read("A", (), Type.UINT8), const(1)).type   ->  INT32
call("sqrt", Var("N")).type                             ->  REAL
"""

from __future__ import annotations

from functools import reduce

from tcdsl.ir.tensor.builtins import BUILTINS, Typing
from tcdsl.ir.tensor.nodes import (
    ARITHMETIC,
    BIT_OPERATORS,
    BITWISE,
    SHIFTS,
    Binary,
    Call,
    Cast,
    Const,
    Expr,
    Padded,
    Read,
    Select,
    Unary,
)
from tcdsl.ir.types import Type, integer_type, promote

ZERO, ONE = Const(0, Type.INDEX), Const(1, Type.INDEX)


def imaginary(value: float) -> Expr:
    """The literal `2j`. No constant is complex."""
    return Call("complex", (const(0.0), const(value)), Type.COMPLEX)


def number(value: bool | int | float | complex) -> Expr:
    """A parameter's default."""
    if isinstance(value, complex):
        return call("complex", const(value.real), const(value.imag))
    return const(value)


def const(value: bool | int | float) -> Const:
    """A literal. Only uint64 holds the integers past 2^63."""
    if isinstance(value, bool):
        return Const(value, Type.BOOL)
    if isinstance(value, int):
        return Const(value, Type.INDEX if value < 2**63 else Type.UINT64)
    return Const(value, Type.REAL)


def unary(op: str, operand: Expr) -> Expr:
    return Unary(op, operand, Type.BOOL if op == "!" else _widened(operand.type))


def binary(op: str, left: Expr, right: Expr) -> Expr:
    if op not in (*ARITHMETIC, *BIT_OPERATORS) or (op in BITWISE and left.type is right.type is Type.BOOL):
        return Binary(op, left, right, Type.BOOL)
    if op in SHIFTS and not left.type.is_weak:  # a signed count must not make an unsigned value signed
        return Binary(op, left, right, _widened(left.type))
    type = promote(left.type, right.type)
    if op in BITWISE and (type is Type.UINT64 or (type is Type.UINT32 and op == "&")):
        return Binary(op, left, right, type)  # it holds the result, even with a negative mask such as ~7
    if type is Type.INDEX and left.type is not right.type:
        type = Type.BOOL  # a bool operand widens to int32 before the index takes its type
    return Binary(op, left, right, _holding_literals(_widened(type), left, right))


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return Select(condition, then, otherwise, common_type(then, otherwise))


def call(function: str, *arguments: Expr) -> Expr:
    type = common_type(*arguments)
    match BUILTINS[function].typing:
        case Typing.TEST:
            type = Type.BOOL
        case Typing.RANDOM:
            type = Type.FLOAT32
        case Typing.FLOAT | Typing.PHASE if not type.is_float:
            type = Type.REAL
        case Typing.PART | Typing.PHASE:
            type = type.part
        case Typing.PAIR:
            type = type.complex
    return Call(function, arguments, type)


def padded(read: Read, default: Expr) -> Expr:
    return Padded(read.tensor, read.subscripts, read.type, default, common_type(read, default))


def cast(type: Type, operand: Expr) -> Expr:
    return Cast(operand, type)


def common_type(*values: Expr) -> Type:
    """The type in which values meet without arithmetic, as the arms of `?:` do."""
    return _holding_literals(reduce(promote, [value.type for value in values]), *values)


def literal(value: Expr) -> int | float | None:
    """The value of an untyped number, negated or not."""
    match value:
        case Const(number, type) if type.is_weak:
            return number
        case Unary("-", Const(number, type)) if type.is_weak:
            return -number
    return None


def _widened(type: Type) -> Type:
    return type if type.is_float else type.arithmetic


def _holding_literals(type: Type, *values: Expr) -> Type:
    """`type`, widened until it holds the integer literals among `values`."""
    if type.is_weak or not type.is_integer:
        return type
    for number in map(literal, values):
        least, greatest = type.limits
        if number is not None and not least <= number <= greatest:
            wider = (integer_type(bits, type.is_unsigned and number >= 0) for bits in (16, 32, 64))
            fitting = (t for t in wider if t.limits[0] <= number and max(number, greatest) <= t.limits[1])
            type = next(fitting, Type.INT64)
    return type
