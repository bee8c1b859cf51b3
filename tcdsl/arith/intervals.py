"""Interval arithmetic: bounds on an operation's result, from bounds on its operands.

of_operation("*", [(-2, 3), (4, 5)], INTEGERS)   ->  (-10, 15)
of_operation("%", [(0, 9), (4, 4)], INTEGERS)    ->  (0, 3)

Ends are integers, or formulas in sizes under an `Order` that can compare those. Nothing wraps around here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from tcdsl.arith import bits
from tcdsl.ir.tensor.nodes import BIT_OPERATORS, Binary, Call, Expr, Select
from tcdsl.ir.types import Type
from tcdsl.support.errors import CompilerBug

End = TypeVar("End", bound=Any)  # has `+ - * //`, with an int too
Interval: TypeAlias = tuple[int, int]  # both ends included


@dataclass(frozen=True)
class Order(Generic[End]):
    zero: End
    nonnegative: Callable[[End], bool]  # False may also mean that it is not known
    minimum: Callable[..., End]
    maximum: Callable[..., End]
    numbers: Callable[[End], Interval] | None = None  # around an end; the bit operators have no rules without it

    def hull(self, *values: End) -> tuple[End, End]:
        return self.minimum(*values), self.maximum(*values)


INTEGERS = Order(
    0, lambda value: value >= 0, lambda *values: min(values), lambda *values: max(values), lambda x: (x, x)
)


def of_node(node: Expr, of_operand: Callable[[Expr], tuple[End, End]], order: Order[End]) -> tuple[End, End] | None:
    """None if there is no rule for the node."""
    match node:
        case Select(_, then, otherwise):
            return of_operation("select", [of_operand(then), of_operand(otherwise)], order)
        case Binary("*", left, right) if left is right:
            low, high = _product(of_operand(left), of_operand(left), order)
            return order.maximum(order.zero, low), high
        case Binary("*" | "/" | "%" as op) | Call("min" | "max" | "abs" | "sign" as op):
            return of_operation(op, [of_operand(operand) for operand in node.operands], order)
        case Binary(op, left, right) if op in BIT_OPERATORS:
            return _of_bits(op, of_operand(left), of_operand(right), order)
    return None


def _of_bits(op: str, a: tuple[End, End], b: tuple[End, End], order: Order[End]) -> tuple[End, End] | None:
    """Formulas in sizes stay where a result is at most an operand. Elsewhere numbers around them are used."""
    tops = [high for low, high in {"&": (a, b), ">>": (a,)}.get(op, ()) if order.nonnegative(low)]
    if order.numbers is None:
        return (order.zero, order.minimum(*tops)) if tops else None
    spans = [(order.numbers(low)[0], order.numbers(high)[1]) for low, high in (a, b)]
    low, high = bits.bounds(op, *spans)
    return order.zero + low, order.minimum(order.zero + high, *tops)


def of_operation(op: str, operands: Sequence[tuple[End, End]], order: Order[End]) -> tuple[End, End]:
    """A divisor is taken not to be 0. The operands of "select" are its arms."""
    a, b = operands[0], operands[-1]
    match op:
        case "+":
            return a[0] + b[0], a[1] + b[1]
        case "-":
            return a[0] - b[1], a[1] - b[0]
        case "*":
            return _product(a, b, order)
        case "/":
            return _quotient(a, b, order)
        case "%" if order.nonnegative(b[0]) and b[1] != order.zero:
            return order.zero, order.minimum(b[1] - 1, a[1]) if order.nonnegative(a[0]) else b[1] - 1
        case "%":
            return order.minimum(order.zero, b[0] + 1), order.maximum(order.zero, b[1] - 1)
        case "min" | "max":
            choose = order.minimum if op == "min" else order.maximum
            return choose(*(low for low, _ in operands)), choose(*(high for _, high in operands))
        case "abs":
            return order.maximum(order.zero, a[0], -a[1]), order.maximum(-a[0], a[1])
        case "sign":
            return order.zero - 1, order.zero + 1
        case "select":
            return order.minimum(a[0], b[0]), order.maximum(a[1], b[1])
    raise CompilerBug(f"there is no interval rule for {op}")


def _product(a: tuple[End, End], b: tuple[End, End], order: Order[End]) -> tuple[End, End]:
    """Known signs spare symbolic ends a min and a max."""
    if a[0] == a[1] and order.nonnegative(a[0]):
        return a[0] * b[0], a[0] * b[1]
    if a[0] == a[1] and order.nonnegative(-a[0]):
        return a[0] * b[1], a[0] * b[0]
    if order.nonnegative(a[0]) and order.nonnegative(b[0]):
        return a[0] * b[0], a[1] * b[1]
    return order.hull(*(x * y for x in a for y in b))


def _quotient(a: tuple[End, End], b: tuple[End, End], order: Order[End]) -> tuple[End, End]:
    if b[0] == b[1] != order.zero:
        low, high = a[0] // b[0], a[1] // b[0]
        return (low, high) if order.nonnegative(b[0]) else order.hull(low, high)
    if any(all(order.nonnegative(y * sign - 1) for y in b) for sign in (1, -1)):  # an empty one may run backwards
        return order.hull(*(x // y for x in a for y in b))
    return order.hull(*a, -a[0], -a[1])


def narrowed(span: Interval, slope: int, rest: int) -> Interval:
    """The part of `x in span` where `slope*x + rest >= 0`."""
    reach = rest // abs(slope)
    return (max(span[0], -reach), span[1]) if slope > 0 else (span[0], min(span[1], reach))


def fits(span: Interval, type: Type) -> bool:
    return type.limits[0] <= span[0] and span[1] <= type.limits[1]
