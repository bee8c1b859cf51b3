"""Move index arithmetic that could overflow into int64, which wraps. What stays INDEX is exact, and may be rearranged.

(i * 6364136223846793005) % 5      ->      min(max(index((int64(i) * 6364136223846793005) % 5), 0), 4)
"""

from __future__ import annotations

from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.evaluate import COMPARE
from tcdsl.arith.intervals import Interval
from tcdsl.arith.knowledge import Knowledge
from tcdsl.ir.tensor.nodes import COMPARISONS, Binary, Call, Cast, Const, Expr, Index, Select, Statement, Unary, walk
from tcdsl.ir.types import Type
from tcdsl.lower.common.exactness import LARGEST_EXACT, Exactness


def with_exact_indices(statement: Statement, exactness: Exactness) -> Statement:
    known, large = exactness.known, exactness.large
    if not large:
        return statement
    statement = replace(statement, indices=tuple(_with_near_ends(index, exactness) for index in statement.indices))
    new: dict[Expr, Expr] = {}
    for node in walk(*statement.expressions):
        operands = [new[operand] for operand in node.operands]
        if isinstance(node, Unary | Binary | Call | Select) and not large.isdisjoint([node, *node.operands]):
            new[node] = _in_int64(node, operands, known)
        else:
            new[node] = node.with_operands(operands)
    return statement.map(new.__getitem__)


def _with_near_ends(index: Index, exactness: Exactness) -> Index:
    """The same range. An empty one may not end far before its start, as in `0:1 << 63`, for its length would wrap."""
    start, stop = index.start, index.stop
    if exactness.large.isdisjoint([start, stop]):
        return index
    (first, latest_start), (earliest_stop, last) = exactness.known.interval(start), exactness.known.interval(stop)
    if stop in exactness.large and earliest_stop < min(first, -LARGEST_EXACT):
        stop = Call("max", (stop, fold.number(first)), Type.INDEX)
    if start in exactness.large and latest_start > max(last, LARGEST_EXACT):
        start = Call("min", (start, fold.number(last)), Type.INDEX)
    return Index(index.name, start, stop)


def _in_int64(node: Expr, operands: list[Expr], known: Knowledge) -> Expr:
    type = Type.INT64
    wide = [fold.cast(operand, type) if operand.type is Type.INDEX else operand for operand in operands]
    match node:
        case Binary(op, left, right) if op in COMPARISONS:
            return _decided(op, known.interval(left), known.interval(right)) or node.with_operands(wide)
        case Call("min" | "max" as function, (left, right)) if is_below := _decided(
            "<=", known.interval(left), known.interval(right)
        ):
            # A huge limit usually stands for none at all, and must leave the other side as plain as it was.
            return operands[is_below.value == (function == "max")]
        case Binary(op):
            value: Expr = Binary(op, wide[0], wide[1], type)
        case Unary(op):
            value = Unary(op, wide[0], type)
        case Call(function):
            value = Call(function, tuple(wide), type)
        case _:
            value = fold.select(*wide)
    return _as_index(value, known.interval(node))


def _decided(op: str, left: Interval, right: Interval) -> Const | None:
    low, high = left[0] - right[1], left[1] - right[0]
    answers = {COMPARE[op](difference, 0) for difference in (low, high, min(max(low, 0), high))}
    return Const(answers.pop(), Type.BOOL) if len(answers) == 1 else None


def _as_index(value: Expr, span: Interval) -> Expr:
    """The clamps change nothing, but tell later passes the range."""
    if span[0] == span[1]:
        return fold.number(span[0])
    result: Expr = Cast(value, Type.INDEX)
    for function, end, limit in zip(("max", "min"), span, Type.INT64.limits, strict=True):
        if end != limit:
            result = Call(function, (result, fold.number(end)), Type.INDEX)
    return result
