"""Write a reduction of a few terms out as a map, which can then be inlined.

D(i) +=! X(i, k) * X(i, k) where k in 0:2      ->      D(i) = X(i, 0) * X(i, 0) + X(i, 1) * X(i, 1)
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from tcdsl.arith.affine import simplify
from tcdsl.arith.extents import volume
from tcdsl.arith.fold import number, select
from tcdsl.arith.logic import TRUE
from tcdsl.ir.concrete.program import Role
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import NestProgram
from tcdsl.ir.nests.values import combined
from tcdsl.ir.tensor.nodes import Binary, Call, Expr, Reduction

_MAX_WRITTEN_OUT = 4


def write_out_short_reductions(program: NestProgram) -> NestProgram:
    def is_short(nest: Nest) -> bool:
        is_plain = not (nest.guards or nest.ordered) and nest.condition is TRUE
        terms = volume(nest.extents[index] for index in nest.reduced)
        return (
            is_plain and terms in range(2, _MAX_WRITTEN_OUT + 1) and program.arrays[nest.written].role is Role.TEMPORARY
        )

    steps = [written_out(step) if isinstance(step, Nest) and is_short(step) else step for step in program.steps]
    return replace(program, steps=tuple(steps))


def written_out(nest: Nest, is_reversed: bool = False) -> Nest:
    nest = nest.as_written()
    assert nest.reduction is not None
    total: Expr = nest.reduction.identity(nest.value.type)
    points = list(itertools.product(*(range(nest.typical_extents[index]) for index in nest.reduced)))
    for point in reversed(points) if is_reversed else points:
        values = dict(zip(nest.reduced, map(number, point), strict=True))
        match term := simplify(nest.value, nest.ranges, values):
            case Binary("*", left, right, type) if type.is_float and nest.reduction is Reduction.SUM:
                more: Expr = Call("muladd", (left, right, total), type)
            case _:
                more = combined(nest.reduction, total, term)
        total = select(simplify(nest.taken, nest.ranges, values), more, total)
    return nest.finished(total)
