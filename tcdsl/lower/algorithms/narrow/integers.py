"""What is known of integer expressions: the range of their values, and their low 32 bits.

value_range(int32(A(i)) - 3), for a uint8 A      ->      (-3, 252)
"""

from __future__ import annotations

from tcdsl.arith import fold
from tcdsl.arith.intervals import INTEGERS, Interval, fits, of_node, of_operation
from tcdsl.ir.tensor.nodes import Binary, Cast, Const, Expr, Padded, Unary, walk
from tcdsl.ir.types import Type

INT = Type.INT32
ZERO = fold.zero(INT)


def uncast(expr: Expr) -> Expr:
    """Without the conversions that keep its low 32 bits."""
    while isinstance(expr, Cast) and expr.operand.type.is_integer and expr.type.bits >= INT.bits:
        expr = expr.operand
    return expr


def in_int32(op: str, left: Expr, right: Expr | int) -> Expr:
    return fold.binary(
        op, fold.cast(left, INT), fold.cast(fold.number(right) if isinstance(right, int) else right, INT)
    )


def value_range(root: Expr) -> Interval:
    """Holds every value of an integer expression."""
    known: dict[Expr, Interval] = {}
    for node in walk(root):
        if node.type.is_float:
            continue
        span: Interval | None = None
        match node:
            case Const(value):
                span = int(value), int(value)
            case Cast(operand):
                span = known.get(operand)
            case Padded(_, _, element, default) if not element.is_float:
                span = INTEGERS.hull(*element.limits, *known[default])
            case Unary("-", operand):
                span = -known[operand][1], -known[operand][0]
            case Binary("+" | "-" as op, left, right):
                span = of_operation(op, [known[left], known[right]], INTEGERS)
            case Binary("/" | "%", _, divisor) if known[divisor][0] <= 0 <= known[divisor][1]:
                pass  # the rules for intervals leave out a divisor of 0
            case _ if node.type is not Type.BOOL:
                span = of_node(node, known.__getitem__, INTEGERS)
        known[node] = span if span and fits(span, node.type) else node.type.limits
    return known[root]
