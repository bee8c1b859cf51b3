"""Constructors for the expressions of a Concrete program, which fold constants as they build.

    binary("+", binary("*", number(1), i), number(0))   ->  i
    cast(Const(0.1, FLOAT64), FLOAT32)                ->  Const(0.10000000149011612, FLOAT32)

Operands already have one type. Expressions are total there, so an unused operand may be dropped.
"""

from __future__ import annotations

from collections.abc import Sequence

from tcdsl.arith.bits import as_arithmetic
from tcdsl.arith.evaluate import Value, apply, convert
from tcdsl.arith.logic import FALSE, TRUE
from tcdsl.ir.tensor.nodes import ARITHMETIC, BIT_OPERATORS, Binary, Cast, Const, Expr, Select
from tcdsl.ir.types import Type

_SIGNIFICAND_BITS = {Type.FLOAT16: 11, Type.BFLOAT16: 8, Type.FLOAT32: 24, Type.FLOAT64: 53}


def number(value: int) -> Const:
    return Const(value, Type.INDEX)


def zero(type: Type) -> Const:
    return Const(0.0 if type.is_float else False if type is Type.BOOL else 0, type)


def holds(wide: Type, narrow: Type) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if narrow.is_float:
        return wide is narrow or (wide.is_float and wide.bits > narrow.bits)
    least, greatest = narrow.limits
    if wide.is_float:
        return greatest.bit_length() <= _SIGNIFICAND_BITS[wide]
    return wide.limits[0] <= least and greatest <= wide.limits[1]


def constant(node: Expr, operands: Sequence[Expr]) -> Value | None:
    """The value of `node` over `operands`, if they are constants and a kernel would agree."""
    if node.type.is_complex:
        return None
    values = [operand.value for operand in operands if isinstance(operand, Const)]
    value = apply(node, values) if len(values) == len(operands) else None
    return convert(value, Type.INDEX) if value is not None and node.type is Type.INDEX else value


def folded(node: Expr) -> Expr:
    value = constant(node, node.operands)
    return node if value is None else Const(value, node.type)


def cast(operand: Expr, type: Type) -> Expr:
    match operand:
        case _ if operand.type is type:
            return operand
        case Cast(inner) if _cast_can_be_skipped(inner.type, operand.type, type):
            return cast(inner, type)
        case Select(condition, Const() as then, Const() as otherwise) if type.bits >= 32:
            return select(condition, cast(then, type), cast(otherwise, type))
    return folded(Cast(operand, type))


def _cast_can_be_skipped(first: Type, middle: Type, last: Type) -> bool:
    # An integer wraps into another integer type, but saturates once it has been a float.
    return holds(middle, first) and (first.is_float == middle.is_float or last.is_float)


def both(left: Expr, right: Expr) -> Expr:
    return _connect("&&", left, right, neutral=TRUE)


def either(left: Expr, right: Expr) -> Expr:
    return _connect("||", left, right, neutral=FALSE)


def _connect(op: str, left: Expr, right: Expr, neutral: Expr) -> Expr:
    if left is right or right is neutral or (isinstance(left, Const) and left is not neutral):
        return left
    if left is neutral or isinstance(right, Const):
        return right
    return Binary(op, left, right, Type.BOOL)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if then is otherwise or condition is TRUE:
        return then
    return otherwise if condition is FALSE else Select(condition, then, otherwise, then.type)


def binary(op: str, left: Expr, right: Expr) -> Expr:
    """Arithmetic, a bit operator on integers, or a comparison."""
    if op in BIT_OPERATORS:
        node = folded(Binary(op, left, right, left.type))
        return node if isinstance(node, Const) else as_arithmetic(op, left, right) or node
    if left.type.is_integer:
        match op, left, right:
            case ("+" | "-", _, Const(0)) | ("*" | "/", _, Const(1)):
                return left
            case ("+", Const(0), _) | ("*", Const(1), _):
                return right
            case ("*" | "/" | "%", Const(0), _) | ("*" | "/" | "%", _, Const(0)) | ("%", _, Const(1)):
                return zero(left.type)
    return folded(Binary(op, left, right, left.type if op in ARITHMETIC else Type.BOOL))
