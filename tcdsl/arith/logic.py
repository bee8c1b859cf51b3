"""Lazy conditions, taken apart and put together without changing their order of evaluation.

conjuncts(!(i < 0 || i >= N))   ->   [i >= 0, i < N]
all_of([p, 0 <= i, i < N])      ->   p && (0 <= i && i < N), which prints as a chain
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce

from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.nodes import OPPOSITE, Binary, Const, Expr, Unary
from tcdsl.ir.tensor.printer import continues

TRUE, FALSE = build.const(True), build.const(False)


def negation(condition: Expr) -> Expr:
    match condition:
        case Const(value):
            return build.const(not value)
        case Unary("!", operand):
            return operand
        # With NaN, `!(a < b)` is not `a >= b`.
        case Binary(op, left, right) if op in ("==", "!=") or (
            op in OPPOSITE and not left.type.is_float and not right.type.is_float
        ):
            return build.binary(OPPOSITE[op], left, right)
    return build.unary("!", condition)


def conjuncts(*conditions: Expr, negate: Callable[[Expr], Expr] = negation) -> list[Expr]:
    """The distinct parts that must all hold, from left to right."""
    found: list[Expr] = []
    pending = list(reversed(conditions))
    seen: set[Expr] = {TRUE}
    while pending:
        condition = pending.pop()
        match condition:
            case _ if condition in seen:
                pass
            case Binary("&&", left, right):
                pending += [right, left]
            case Unary("!", Binary("||", left, right)):
                pending += [negate(right), negate(left)]
            case _:
                found.append(condition)
        seen.add(condition)
    return found


def all_of(conditions: Iterable[Expr]) -> Expr:
    parts: list[Expr] = []
    for condition in conjuncts(*conditions):
        if parts and continues(parts[-1], condition):
            parts[-1] = build.binary("&&", parts[-1], condition)
        else:
            parts.append(condition)
    return reduce(lambda a, b: build.binary("&&", a, b), parts) if parts else TRUE


def any_of(conditions: Iterable[Expr]) -> Expr:
    parts = list(dict.fromkeys(conditions))
    if TRUE in parts:
        return TRUE
    return reduce(lambda a, b: build.binary("||", a, b), parts) if parts else FALSE


def within(start: Expr, value: Expr, stop: Expr) -> tuple[Expr, Expr]:
    return build.binary("<=", start, value), build.binary("<", value, stop)
