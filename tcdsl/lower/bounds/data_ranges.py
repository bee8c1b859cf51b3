"""Give each range that is read from data a box that depends on no data, so that later passes can treat it as a guard.

    V(e) where e in Start(i):Start(i + 1)      ->      e in max(Start(i), 0):min(Start(i + 1), E)
    V(Start(i) + k) where k in 0:Length(i)     ->      V(k) where k in max(Start(i), 0):min(Start(i) + Length(i), E)

That loses no point, as a check has shown by then that V is read inside its bounds. A range of 64-bit numbers that
nothing confines is counted from its start instead.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from tcdsl.arith import fold
from tcdsl.arith.affine import DATA_LIMIT, Form, Ranges, clamped, form_of, indices_of, inequality, interval, is_linear
from tcdsl.arith.extents import Extent, as_expr, least, limits, maximum, minimum, most
from tcdsl.arith.logic import conjuncts, guard_negation
from tcdsl.ir.nests.ragged import always_evaluated
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Const, Expr, Index, Read, Statement, Unary, Var, reads
from tcdsl.ir.types import Type
from tcdsl.lower.common.exactness import box_around
from tcdsl.lower.common.parts import replace_outermost

Shapes: TypeAlias = Mapping[str, Sequence[Extent]]
_Change: TypeAlias = tuple[Expr, Expr, dict[Expr, Expr]]  # an index's new start and stop, and what replaces its uses

_MAX_SLOPE = 1 << 20  # a step that cannot wrap from inside a tensor back into it


def is_read_from_data(index: Index) -> bool:
    return bool(reads(index.start, index.stop))


def confined(statement: Statement, shapes: Shapes, others: Sequence[Expr] = ()) -> tuple[Statement, list[Expr]]:
    """For a lowered statement whose checks have passed. An index may change its meaning, in `others` too."""
    others = list(others)
    for position in range(len(statement.indices)):
        if is_read_from_data(index := statement.indices[position]):
            start, stop, values = _new_range(statement, position, shapes)
            change = functools.partial(replace_outermost, replacements=values)
            statement, others = statement.map(change), list(map(change, others))
            indices = (
                *statement.indices[:position],
                Index(index.name, start, stop),
                *statement.indices[position + 1 :],
            )
            statement = replace(statement, indices=indices)
    return statement, others


def _new_range(statement: Statement, position: int, shapes: Shapes) -> _Change:
    index, ranges = statement.indices[position], box_around(statement.indices)
    variable, subscripts = Var(index.name), list(_subscripts_in_bounds(statement, shapes))
    lows, highs = _known_ends(index.name, _guards(statement, subscripts), ranges)
    if not (lows and highs):
        earlier = {other.name for other in statement.indices[: position + 1]}
        for subscript, size in subscripts:
            if slope_along(subscript, index.name) == 1 and indices_of(subscript) <= earlier:
                return _along_subscript(index, subscript, size)
    start_is_near, stop_is_near = (_is_near(interval(form_of(end), ranges)) for end in (index.start, index.stop))
    if start_is_near or stop_is_near or (lows and highs):
        start = index.start if start_is_near else clamped(index.start)
        stop = index.stop if stop_is_near else clamped(index.stop)
        start = _extreme("max", start, as_expr(maximum(*lows))) if lows else start
        stop = _extreme("min", stop, as_expr(minimum(*highs) + 1)) if highs else stop
        return start, stop, {}
    start, stop = wide(index.start), wide(index.stop)
    start = _extreme("max", start, wide(as_expr(maximum(*lows)))) if lows else start
    stop = _extreme("min", stop, wide(as_expr(minimum(*highs) + 1))) if highs else stop
    count = clamped(length(start, stop))
    return fold.number(0), count, {variable: wrapping_sum(start, variable)}


def _along_subscript(index: Index, subscript: Expr, size: Extent) -> _Change:
    """Make the index run over the values of a subscript that is data plus that index."""
    variable = Var(index.name)
    first = wide(clamped(replace_outermost(subscript, {variable: index.start})))
    start = _extreme("max", clamped(first), fold.number(0))
    stop = _extreme("min", clamped(wrapping_sum(first, length(index.start, index.stop))), as_expr(size))
    old = wrapping_sum(index.start, fold.binary("-", wide(variable), first))
    return start, stop, {subscript: variable, variable: old}


def _subscripts_in_bounds(statement: Statement, shapes: Shapes) -> Iterator[tuple[Expr, Extent]]:
    """Those of the accesses that happen at every point that passes the guards, each with its axis's size."""
    yield from zip(statement.subscripts, shapes.get(statement.target, ()), strict=True)
    roots = [*statement.bounds, *conjuncts(*statement.guards), *statement.subscripts, statement.value]
    for node in always_evaluated(*roots):
        if isinstance(node, Read):
            yield from zip(node.subscripts, shapes.get(node.tensor, ()), strict=True)


def _guards(statement: Statement, subscripts: Sequence[tuple[Expr, Extent]]) -> list[Form]:
    """Linear forms that are 0 or more at every point that counts."""
    written = [inequality(test) for test in conjuncts(*statement.guards, negate=guard_negation)]
    implied = [form for s, size in subscripts for form in (form_of(s), -form_of(s) + size - 1)]
    return [form for form in (*written, *implied) if form is not None and is_linear(form)]


def _known_ends(index: str, guards: Sequence[Form], ranges: Ranges) -> tuple[list[Extent], list[Extent]]:
    """Values that the index is no less than, and no more than."""
    lows, highs = [], []
    for guard in guards:
        if slope := guard[Var(index)]:
            reach = interval(guard.without(Var(index)), ranges)[1] // abs(slope)
            if max(-least(reach), most(reach)) < DATA_LIMIT:
                lows += [-reach] * (slope > 0)
                highs += [reach] * (slope < 0)
    return lows, highs


def _is_near(ends: tuple[Extent, Extent]) -> bool:
    return max(map(abs, limits(ends))) <= DATA_LIMIT


def _extreme(function: str, a: Expr, b: Expr) -> Expr:
    return fold.folded(Call(function, (a, b), a.type))


def wide(value: Expr) -> Expr:
    """As an int64, whose arithmetic wraps and is never rearranged."""
    return fold.cast(value, Type.INT64)


def wrapping_sum(a: Expr, b: Expr) -> Expr:
    return fold.cast(fold.binary("+", wide(a), wide(b)), Type.INDEX)


def length(start: Expr, stop: Expr) -> Expr:
    """Of a range, as an int64. One that is too long to get through counts as DATA_LIMIT."""
    start, stop = wide(start), wide(stop)
    exact = fold.cast(fold.binary("-", _extreme("max", start, stop), start), Type.UINT64)
    return wide(_extreme("min", exact, Const(DATA_LIMIT, Type.UINT64)))


def slope_along(subscript: Expr, index: str) -> int | None:
    """What a step of the index adds to a subscript, unless that wraps to below 0; None if it is not linear."""
    if index not in indices_of(subscript):
        return 0
    if not subscript.type.is_integer or subscript.type.bits < 32 or subscript.type is Type.UINT32:
        return None
    match subscript:
        case Var():
            return 1
        case Cast(operand):
            factors = [(operand, 1)]
        case Unary("-", operand):
            factors = [(operand, -1)]
        case Binary("+" | "-" as op, left, right):
            factors = [(left, 1), (right, 1 if op == "+" else -1)]
        case Binary("*", Const(factor), operand) | Binary("*", operand, Const(factor)):
            factors = [(operand, int(factor))]
        case _:
            return None
    total = 0
    for operand, factor in factors:
        if (slope := slope_along(operand, index)) is None:
            return None
        total += slope * factor
    return total if abs(total) <= _MAX_SLOPE else None
