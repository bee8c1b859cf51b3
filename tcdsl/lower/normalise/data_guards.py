"""Tests that compare an index with data, as guards; and which of the indices that they bound are ragged.

Start(i) <= e      ->      e - Start(i) >= 0, where e is ragged if no array has both an axis for i and one for e
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from tcdsl.arith import fold
from tcdsl.arith.affine import (
    DATA_LIMIT,
    Form,
    Ranges,
    clamped,
    coefficients,
    expr_of,
    form_of,
    hidden_indices,
    indices_of,
    interval,
    is_index_arithmetic,
    is_linear,
)
from tcdsl.arith.extents import limits, typical_count
from tcdsl.ir.nests.ragged import bounded_by_data, is_from_data, rows_first, rows_of, turns_of
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Const, Expr, Read, Var, reads, walk
from tcdsl.ir.types import Type

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_UNCONFINED = 1 << 30  # an extent from here on is that of a type, not of an array
_USUAL_LENGTH = 16  # of a range, where the arrays' sizes do not tell
_SHORTEST = 4


def data_guard(condition: Expr, ranges: Ranges) -> Form | None:
    """The guard that says the same as an ordering of a linear sum of indices and data that these do not choose."""
    if not isinstance(condition, Binary) or condition.op not in _MIRRORED or not reads(condition):
        return None
    op, moving, data = condition.op, condition.left, condition.right
    if reads(moving):
        op, moving, data = _MIRRORED[op], data, moving
    if isinstance(moving, Cast) and moving.type is Type.UINT64 and moving.operand.type is Type.INDEX:
        moving, data = moving.operand, Call("min", (data, Const(DATA_LIMIT, data.type)), data.type)
        if limits(interval(form_of(moving), ranges))[0] < 0:
            return None
    if moving.type is not Type.INDEX or not is_index_arithmetic(moving) or not is_linear(form_of(moving)):
        return None
    if not indices_of(moving) - indices_of(data) or not _is_near(form_of(moving), ranges):
        return None
    data = fold.cast(data, Type.INDEX)
    difference = form_of(moving) - form_of(data if _is_near(form_of(data), ranges) else clamped(data))
    return (difference if op[0] == ">" else -difference) - (0 if "=" in op else 1)


def makes_a_circle(guard: Form, known: Sequence[Form]) -> bool:
    """Whether it bounds an index that chooses its own data, as `Column(e) < i` does if `i` is the row of `e`."""
    rows = hidden_indices(guard)
    while more := rows_of(known, rows) - rows:
        rows |= more
    return not rows.isdisjoint(bounded_by_data(guard))


def ranges_first(tests: Sequence[Expr], ranges: Ranges) -> list[Expr]:
    """A bound from data with none on the index's other side goes last. Of a circle, it is then the one left out."""
    guards = {test: guard for test in tests if (guard := data_guard(test, ranges)) is not None}
    sides = {(index, guard[Var(index)] > 0) for guard in guards.values() for index in bounded_by_data(guard)}

    def is_alone(test: Expr) -> bool:
        bounded = bounded_by_data(guards[test]) if test in guards else []
        return any((index, guards[test][Var(index)] < 0) not in sides for index in bounded)

    return sorted(tests, key=is_alone)


def passed_on(guards: Sequence[Form]) -> Iterator[Form]:
    """What an index gets from one that data bound: `g < e` and `e < Start(i + 1)` give `g < Start(i + 1) - 1`."""
    for link, guard in itertools.product(filter(is_linear, guards), guards):
        for index in bounded_by_data(guard):
            if link[Var(index)] == -guard[Var(index)]:
                found = link + guard
                if len(coefficients(found)) == len(bounded_by_data(found)) == 1 and not makes_a_circle(found, guards):
                    yield found


def _is_near(form: Form, ranges: Ranges) -> bool:
    return max(map(abs, limits(interval(form, ranges)))) < DATA_LIMIT


def ragged_lengths(
    guards: Sequence[Form], ranges: Ranges, subscripts: Sequence[Form], roots: Sequence[Expr]
) -> dict[str, int]:
    """The typical length of each ragged index's ranges. `subscripts` are the target's, and `roots` hold the reads."""
    extents = {index: typical_count(high - low + 1) for index, (low, high) in ranges.items()}
    bounded = {max(names, key=extents.__getitem__) for guard in guards if (names := bounded_by_data(guard))}
    if not bounded:
        return {}
    read = [list(map(form_of, node.subscripts)) for node in walk(*roots) if isinstance(node, Read)]
    axes = [{index for form in forms for index in coefficients(form)} for forms in (subscripts, *read)]
    through_data = [indices_of(expr_of(form)) for forms in (subscripts, *read) for form in forms if is_from_data(form)]
    lengths: dict[str, int] = {}
    for index in (index for index in rows_first(list(ranges), guards) if index in bounded):
        own = [guard for guard in guards if index in bounded_by_data(guard)]
        rows, turns = rows_of(own, [index]), _turns(own)
        is_confined = extents[index] < _UNCONFINED
        if not is_confined:
            lengths[index] = _USUAL_LENGTH
        elif turns > 1 or not any({index, *rows} <= held for held in axes):
            is_two_sided = len({guard[Var(index)] > 0 for guard in own}) == 2
            count = turns * _count(rows, guards, {**extents, **lengths}) if is_two_sided else 2
            lengths[index] = max(extents[index] // count, min(extents[index], _SHORTEST))
            if not is_two_sided and any({index, *rows} <= used for used in through_data):  # as in V(Start(i) + k)
                lengths[index] = min(lengths[index], _USUAL_LENGTH)
    return lengths


def _count(rows: frozenset[str], guards: Sequence[Form], extents: Mapping[str, int]) -> int:
    """Rows may be ragged in their turn."""
    return math.prod(extents[index] for index in rows | rows_of(guards, rows))


def _turns(guards: Sequence[Form]) -> int:
    """How many turns of the enclosing loops typically choose other data."""
    return math.prod(max(1, typical_count(turn.range.stop - turn.range.start)) for turn in turns_of(guards))
