"""Float arithmetic for derivative formulas, written as a person would: no `* 1`, and signs pulled out.

add(a, multiply(negate(b), c))   ->   a - b * c
add(a, a)                        ->   2 * a
"""

from __future__ import annotations

from tcdsl.arith.evaluate import COMPARE
from tcdsl.arith.logic import FALSE, TRUE, negation
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.build import literal
from tcdsl.ir.tensor.nodes import Binary, Call, Const, Expr, Unary

_EXACT = 2**31  # literals up to here fold without overflow


def _small_literals(a: Expr, b: Expr) -> tuple[int | float, int | float] | None:
    x, y = literal(a), literal(b)
    return (x, y) if x is not None and y is not None and abs(x) < _EXACT and abs(y) < _EXACT else None


def _unsigned(value: Expr) -> tuple[bool, Expr]:
    """Whether a float is negated, and what is left without the sign."""
    match value:
        case Unary("-", operand) if operand.type.is_float or literal(operand) is not None:
            return True, operand
        case Const(number, type) if type.is_weak and -_EXACT < number < 0:
            return True, build.const(-number)
    return False, value


def negate(value: Expr) -> Expr:
    negative, magnitude = _unsigned(value)
    return magnitude if negative else build.unary("-", value)


def add(a: Expr, b: Expr) -> Expr:
    if numbers := _small_literals(a, b):
        return build.const(sum(numbers))
    if a is b:
        return multiply(build.const(2), a)
    negative, magnitude = _unsigned(b)
    return build.binary("-" if negative else "+", a, magnitude)


def subtract(a: Expr, b: Expr) -> Expr:
    if numbers := _small_literals(a, b):
        return build.const(numbers[0] - numbers[1])
    return build.binary("-", a, b)


def _signed(op: str, a: Expr, b: Expr) -> Expr:
    (a_negative, a), (b_negative, b) = _unsigned(a), _unsigned(b)
    if literal(b) == 1 and a.type.is_float:
        result = a
    elif op == "*" and literal(a) == 1 and b.type.is_float:
        result = b
    else:
        result = build.binary(op, a, b)
    return negate(result) if a_negative != b_negative else result


def multiply(a: Expr, b: Expr) -> Expr:
    return _signed("*", a, b)


def divide(a: Expr, b: Expr) -> Expr:
    return _signed("/", a, b)


def compare(op: str, a: Expr, b: Expr) -> Expr:
    x, y = literal(a), literal(b)
    return build.binary(op, a, b) if x is None or y is None else build.const(COMPARE[op](x, y))


def either(a: Expr, b: Expr) -> Expr:
    if TRUE in (a, b):
        return TRUE
    return b if a is FALSE else a if b is FALSE else build.binary("||", a, b)


def choose(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    match condition:
        case Const(value):
            return then if value else otherwise
        case _ if then is otherwise:
            return then
        case Unary("!", Binary()):
            return build.select(negation(condition), otherwise, then)
    return build.select(condition, then, otherwise)


def conj(value: Expr) -> Expr:
    match value:
        case Call("conj", (operand,)):
            return operand
        case Unary("-", operand) if value.type.is_complex:
            return negate(conj(operand))
        case Call("complex", (Const(0), Const())):
            return negate(value)
    return build.call("conj", value) if value.type.is_complex else value


def real(value: Expr) -> Expr:
    return build.call("real", value) if value.type.is_complex else value


def call(function: str, *arguments: Expr) -> Expr:
    if function in ("conj", "real"):
        return (conj if function == "conj" else real)(*arguments)
    if function == "pow" and literal(arguments[1]) == 1 and arguments[0].type.is_float:
        return arguments[0]
    return build.call(function, *arguments)
