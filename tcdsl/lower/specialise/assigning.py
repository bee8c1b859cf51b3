"""Split a reduction that assigns only a part of its tensor into an ordinary one and an `=`.

H(t, j) +=! W(j, k) * H(t - 1, k)      ->      T(j) +=! W(j, k) * H(t - 1, k)   H(t, j) = T(j)
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.affine import expr_of, variable
from tcdsl.arith.extents import is_at_most
from tcdsl.ir.concrete.program import Concrete, expand
from tcdsl.ir.nests.program import new_temporary
from tcdsl.ir.tensor.bodies import assigned_part
from tcdsl.ir.tensor.nodes import Read, Statement
from tcdsl.ir.types import Type
from tcdsl.lower.common.exactness import box_around


def split_assignments(program: Concrete) -> Concrete:
    arrays = dict(program.arrays)

    def expanded(statement: Statement) -> Iterator[Statement]:
        if not statement.keeps_rest:
            yield statement
            return
        indices, guards = assigned_part(statement)
        box = box_around(indices)
        if any(is_at_most(last + 1, first) for first, last in box.values()):
            return
        type = arrays[statement.target].type
        totals = new_temporary(arrays, statement.target, type, tuple(last - first + 1 for first, last in box.values()))
        total = Read(totals.name, tuple(expr_of(variable(name) - first) for name, (first, _) in box.items()), type)
        yield replace(statement, target=totals.name, subscripts=total.subscripts, keeps_rest=False)
        value = total if type is Type.BOOL else fold.cast(total, type.arithmetic)
        yield Statement(statement.target, statement.subscripts, None, False, tuple(indices), tuple(guards), value)

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)
