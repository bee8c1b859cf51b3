"""Conditions, taken apart and put together without changing the order in which their parts are evaluated.

negation(i < N)                           ->   i >= N
split_guards(!(i < 0 || i >= N))          ->   [i >= 0, i < N]
all_of([p, 0 <= i, i < N])                ->   p && (0 <= i && i < N), which prints as a chain
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from tcdsl.ir.tensor.nodes import OPPOSITE, Binary, Const, Expr, Unary
from tcdsl.ir.tensor.printer import continues
from tcdsl.ir.types import Type

TRUE, FALSE = Const(True, Type.BOOL), Const(False, Type.BOOL)


def logical_not(condition: Expr) -> Expr:
    """`!condition`, with a constant or a double `!` folded."""
    match condition:
        case Const(value):
            return Const(not value, Type.BOOL)
        case Unary("!", operand):
            return operand
    return Unary("!", condition, Type.BOOL)


def negation(condition: Expr) -> Expr:
    """`!condition`, as the opposite comparison where there is one. With NaN, `!(a < b)` is not `a >= b`."""
    match condition:
        case Binary(op, left, right) if op in ("==", "!=") or (
            op in OPPOSITE and not left.type.is_float and not right.type.is_float
        ):
            return Binary(OPPOSITE[op], left, right, Type.BOOL)
    return logical_not(condition)


@functools.lru_cache(maxsize=1024)  # lets share their conditions
def guard_negation(condition: Expr) -> Expr:
    """`negation`, taken only as far as tests of indices, which can become loop bounds."""
    match condition:
        case Binary("||", left, right):
            return Binary("&&", guard_negation(left), guard_negation(right), Type.BOOL)
        case Binary(_, left) if left.type is Type.INDEX:
            return negation(condition)
    return logical_not(condition)


def conjuncts(*conditions: Expr, negate: Callable[[Expr], Expr] | None = None) -> list[Expr]:
    """The distinct parts that must all hold, from left to right. With `negate`, `!(a || b)` has two."""
    found: list[Expr] = []
    pending = list(reversed(conditions))
    seen: set[Expr] = {TRUE}
    while pending:
        match condition := pending.pop():
            case _ if condition in seen:
                pass
            case Binary("&&", left, right):
                pending += [right, left]
            case Unary("!", Binary("||", left, right)) if negate:
                pending += [negate(right), negate(left)]
            case _:
                found.append(condition)
        seen.add(condition)
    return found


def split_guards(*guards: Expr) -> list[Expr]:
    return conjuncts(*guards, negate=negation)


def conjunction(conditions: Iterable[Expr]) -> Expr:
    parts = [condition for condition in conditions if condition is not TRUE]
    return functools.reduce(lambda a, b: Binary("&&", a, b, Type.BOOL), parts) if parts else TRUE


def all_of(conditions: Iterable[Expr]) -> Expr:
    """A conjunction for people to read."""
    parts: list[Expr] = []
    for condition in split_guards(*conditions):
        if parts and continues(parts[-1], condition):
            parts[-1] = conjunction([parts[-1], condition])
        else:
            parts.append(condition)
    return conjunction(parts)


def any_of(conditions: Iterable[Expr]) -> Expr:
    parts = list(dict.fromkeys(conditions))
    if TRUE in parts:
        return TRUE
    return functools.reduce(lambda a, b: Binary("||", a, b, Type.BOOL), parts) if parts else FALSE


def within(start: Expr, value: Expr, stop: Expr) -> tuple[Expr, Expr]:
    return Binary("<=", start, value, Type.BOOL), Binary("<", value, stop, Type.BOOL)
