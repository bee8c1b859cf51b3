"""A sum's complex term as addends, and each of those as factors.

addends(A(i, k) * B(k) - C(k))            ->   A(i, k) * B(k), -C(k)
product_of(-conj(A(i, k) * B(k)) * x)     ->   Product([conj(A(i, k)), conj(B(k))], scales -1 and x)
"""

from __future__ import annotations

from typing import NamedTuple

from tcdsl.arith.factors import Factor, factors
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Const, Expr, Padded, Read, Unary

_MOST_ADDENDS = 8


class Product(NamedTuple):
    numbers: list[Expr]  # complex
    scales: list[Factor]  # real


def addends(term: Expr) -> list[Expr]:
    """Those of `real(a + b)` are `real(a)` and `real(b)`."""
    found: list[Expr] = []
    pending = [term]
    while pending:
        if len(found) + len(pending) > _MOST_ADDENDS:
            return [term]
        match node := pending.pop():
            case Binary("+" | "-" as op, left, right, type):
                pending += [right if op == "+" else Unary("-", right, type), left]
            case Call("real" | "imag", (Binary("+" | "-" as op, left, right, type),)):
                pending += [node.with_operands([x]) for x in (right if op == "+" else Unary("-", right, type), left)]
            case _:
                found.append(node)
    return found


def product_of(term: Expr, is_conjugate: bool = False) -> Product:
    """Of `term`, or of its conjugate. A complex divisor gives its reciprocal."""
    product = Product([], [])
    for op, operand in factors(term):
        match operand:
            case _ if real := _as_real(operand):
                product.scales.append((op, real))
            case Call("conj", (inner,)) if op == "*" and not is_conjugate and len(factors(inner)) > 1:
                numbers, scales = product_of(inner, is_conjugate=True)
                product.numbers.extend(numbers)
                product.scales.extend(scales)
            case _:
                number, type = _conjugate(operand) if is_conjugate else operand, operand.type
                product.numbers.append(number if op == "*" else Binary("/", Const(1.0, type), number, type))
    return product


def _as_real(number: Expr) -> Expr | None:
    match number:
        case Const(value, type):
            return Const(value, type.part)
        case Cast(operand, type) if operand.type is type.part:
            return operand
    return None


def _conjugate(number: Expr) -> Expr:
    match number:
        case Call("conj", (operand,)):
            return operand
    return Call("conj", (number,), number.type)


def as_read(number: Expr) -> tuple[Expr, bool] | None:
    """The element that a factor is or conjugates, and whether it conjugates it."""
    is_conjugate = isinstance(number, Call) and number.function == "conj"
    read = number.operands[0] if is_conjugate else number
    return (read, is_conjugate) if isinstance(read, Read | Padded) else None
