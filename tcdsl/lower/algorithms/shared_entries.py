"""Work out once the inner sums that a row's total and a scatter to its entries share, as in a softmax's gradient.

    A(i) = sum over e, d of F(i, e, d)      B(e) += sum over d of F(i, e, d)       for e in Start(i):Start(i + 1)
    ->  T(e) = sum over d of F(i, e, d)     A(i) = sum over e of T(e)              B(e) += T(e)

T has room for one row of each entry. So where ranges overlap, both run as they were.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tcdsl.arith.affine import expr_of
from tcdsl.arith.logic import TRUE, logical_not
from tcdsl.ir.concrete.program import Abort, Array
from tcdsl.ir.nests.nest import Nest, assignment
from tcdsl.ir.nests.program import NestProgram, new_temporary
from tcdsl.ir.nests.values import Total, combined
from tcdsl.ir.tensor.nodes import Const, Read, Reduction, Var, reads
from tcdsl.lower.algorithms.disjoint_rows import finding_overlap, row_to_free
from tcdsl.support.thresholds import Thresholds


def share_entries(program: NestProgram, thresholds: Thresholds) -> NestProgram:
    arrays = dict(program.arrays)
    steps: list[Nest | Abort] = []
    for step in program.steps:
        row = row_to_free(step, thresholds) if isinstance(step, Nest) and _is_plain_sum(step) else None
        if isinstance(step, Nest) and row and (twin := _twin(step, steps)):
            position, total = twin
            steps[position : position + 1], scatters = _shared(total, step, row, arrays)
            steps += scatters
        else:
            steps.append(step)
    return replace(program, steps=tuple(steps), arrays=arrays)


def _is_plain_sum(nest: Nest) -> bool:
    return nest.is_float_sum and bool(nest.reduced) and nest.condition is TRUE and nest.estimate is None


def _twin(scatter: Nest, earlier: Sequence[Nest | Abort]) -> tuple[int, Nest] | None:
    """The nest that also sums the scatter's terms over its ragged index, and its place."""
    sources = {read.tensor for read in reads(*replace(scatter, result=TRUE).inputs)}
    points = scatter.value, scatter.extents, set(scatter.guards), {*scatter.reduced, *scatter.ragged_left}
    for position, nest in reversed(list(enumerate(earlier))):
        if isinstance(nest, Abort):
            continue
        if nest.written in sources:
            return None
        is_same = (nest.value, nest.extents, set(nest.guards), set(nest.reduced)) == points
        if is_same and _is_plain_sum(nest) and not (nest.ordered or nest.ragged_left) and len(nest.ragged) == 1:
            return position, nest
    return None


def _shared(total: Nest, scatter: Nest, row: str, arrays: dict[str, Array]) -> tuple[list[Nest], list[Nest]]:
    """What stands for the total, and what for the scatter."""
    type, term = scatter.value.type, Total(scatter.value.type)

    def temporary(like: Nest, indices: Sequence[str]) -> Read:
        array = new_temporary(arrays, like.written, type, tuple(scatter.extents[index] for index in indices))
        return Read(array.name, tuple(map(Var, indices)), type)

    search, overlap = finding_overlap(scatter, row, arrays)
    places = {index: extent for index, extent in scatter.left_extents.items() if index != row}
    entry, whole = temporary(scatter, list(places)), temporary(total, total.left)
    apart = replace(scatter, ordered=(), condition=logical_not(overlap))
    guards = tuple(guard for guard in scatter.guards if scatter.is_outer(expr_of(guard)))
    of_entries = replace(apart, extents=scatter.left_extents, value=entry, reduced=(), guards=guards)
    totals = [
        search,
        assignment(entry, places, Const(0.0, type)),
        replace(apart, target=entry, result=combined(Reduction.SUM, entry, term)),
        replace(of_entries, target=whole, result=term, reduced=scatter.ragged_left),
        replace(total, target=whole, result=combined(Reduction.SUM, whole, term), condition=overlap),
        total.finished(whole),
    ]
    return totals, [of_entries, replace(scatter, condition=overlap)]
