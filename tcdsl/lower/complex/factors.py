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


def product_of(term: Expr) -> Product:
    """A quotient of complex numbers is one factor."""
    terms, product = factors(term), Product([], [])
    if any(op == "/" and _as_real(operand) is None for op, operand in terms):
        return Product([term], [])
    for op, operand in terms:
        match operand:
            case _ if real := _as_real(operand):
                product.scales.append((op, real))
            case Call("conj", (Binary("*", left, right, type),)) if len(factors(operand.operands[0])) > 1:
                inner = product_of(Binary("*", conjugate(left), conjugate(right), type))
                product.numbers.extend(inner.numbers)
                product.scales.extend(inner.scales)
            case _:
                product.numbers.append(operand)
    return product


def _as_real(number: Expr) -> Expr | None:
    match number:
        case Const(value, type):
            return Const(value, type.part)
        case Cast(operand, type) if operand.type is type.part:
            return operand
    return None


def conjugate(number: Expr) -> Expr:
    match number:
        case Call("conj", (operand,)):
            return operand
    return number if _as_real(number) else Call("conj", (number,), number.type)


def as_read(number: Expr) -> tuple[Expr, bool] | None:
    """The element that a factor is or conjugates, and whether it conjugates it."""
    is_conjugate = isinstance(number, Call) and number.function == "conj"
    read = number.operands[0] if is_conjugate else number
    return (read, is_conjugate) if isinstance(read, Read | Padded) else None
