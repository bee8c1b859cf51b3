"""Let the rows of a scatter over ranges from data run at once, in the calls whose ranges do not overlap.

    d_V(e) += G(i) for i in order, e in Start(i):Start(i + 1)
    ->  overlap = whether some Start(i) > Start(i + 1)
        the same with i in any order, if not overlap; the same as before, if overlap

Offsets nearly always rise. Each element then gets one term, so it needs no long sum either.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.affine import Form, coefficients, expr_of, hidden_indices, indices_of, simplify, variable
from tcdsl.arith.extents import most
from tcdsl.arith.logic import any_of, conjunction, logical_not
from tcdsl.ir.concrete.program import Array, expand
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import NestProgram, new_temporary
from tcdsl.ir.nests.ragged import bounded_by_data
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Binary, Const, Expr, Read, Reduction, Var, reads
from tcdsl.ir.types import Type
from tcdsl.support.thresholds import Thresholds

_OVERLAP = Const(1, Type.INT32)


def free_disjoint_rows(program: NestProgram, thresholds: Thresholds) -> NestProgram:
    arrays = dict(program.arrays)

    def expanded(nest: Nest) -> Iterator[Nest]:
        if (row := row_to_free(nest, thresholds)) is None:
            yield nest
            return
        search, overlap = finding_overlap(nest, row, arrays)
        yield search
        yield replace(nest, ordered=(), condition=conjunction([logical_not(overlap), nest.condition]))
        yield replace(nest, condition=conjunction([overlap, nest.condition]))

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)


def row_to_free(nest: Nest, thresholds: Thresholds) -> str | None:
    """The row of a scatter that would be none without overlaps, if that is worth finding out."""
    row = lone_row(nest)
    if row is None or nest.ordered != (row,) or nest.addend is None or reads(nest.switch):
        return None
    is_large = nest.volume >= thresholds.spread_min_points or most(nest.extents[row]) > thresholds.widen_min_points
    return row if is_large and most(nest.extents[row]) > 1 else None


def lone_row(nest: Nest) -> str | None:
    """The index that picks the ranges of a scatter's one ragged index, and has no other say in its addresses."""
    rows = [index for index in nest.ordered if index not in indices_of(nest.target)]
    if len(rows) != 1 or len(nest.ragged_left) != 1 or rows[0] in nest.ragged:
        return None
    return rows[0] if {1, -1} <= _ends(nest, rows[0]).keys() else None


def _ends(nest: Nest, row: str) -> dict[int, Form]:
    """Guards that bound the ragged index by data alone: by its slope in each, what is added to it."""
    (index,) = nest.ragged_left
    return {
        guard[Var(index)]: guard.without(Var(index))
        for guard in nest.data_guards
        if bounded_by_data(guard) == [index] == list(coefficients(guard))
        and row in hidden_indices(guard)
        and hidden_indices(guard) <= {row, *nest.free} - set(nest.reduced)
        and all(read.tensor != nest.written for read in reads(expr_of(guard)))
    }


def finding_overlap(nest: Nest, row: str, arrays: dict[str, Array]) -> tuple[Nest, Expr]:
    """A nest, and a test that then fails if each range starts no earlier than the one before, and after its end."""
    ends = _ends(nest, row)
    start, stop = expr_of(-ends[1]), expr_of(ends[-1] + 1)
    used = indices_of(start) | indices_of(stop)
    extents = {index: extent - (index == row) for index, extent in nest.extents.items() if index in used}
    ranges = {index: (0, extent - 1) for index, extent in extents.items()}
    following = simplify(start, ranges, {row: expr_of(variable(row) + 1)})
    found = any_of(fold.binary(">", end, following) for end in (start, stop) if end is not following)
    flag = Read(new_temporary(arrays, nest.written, _OVERLAP.type, ()).name, (), _OVERLAP.type)
    search = Nest(flag, extents, _OVERLAP, Total(flag.type), Reduction.MAX, tuple(extents), condition=found)
    return search, Binary("==", flag, _OVERLAP, Type.BOOL)
