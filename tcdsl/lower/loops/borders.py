"""Read a wrapped, clamped or mirrored neighbour as a plain one, with other values only at the border.

    U(y, (x + 1) % W)      ->      U(y, x + 1) ?? U(y, 0)

Time steps on a grid are made of such reads, which would otherwise be gathered lane by lane.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.affine import (
    at_least_zero,
    expr_of,
    form_of,
    indices_of,
    is_index_arithmetic,
    is_linear,
    simplify,
    variable,
)
from tcdsl.arith.extents import Extent, as_expr
from tcdsl.ir.concrete.program import Abort, Array, Repeat
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import LoopedProgram
from tcdsl.ir.tensor.nodes import Expr, Padded, Read, rewrite
from tcdsl.lower.loops.uses import map_steps

_MAX_BORDER = 4  # each of its points is a choice in the tiles at that end


def straighten_borders(program: LoopedProgram) -> LoopedProgram:
    def straightened(step: Nest | Abort) -> Nest | Abort:
        if isinstance(step, Abort):
            return step

        def rule(node: Expr) -> Expr:
            return _straight(node, step, program.arrays) if isinstance(node, Read) and node.subscripts else node

        return replace(step, value=rewrite(step.value, rule))

    steps = (map_steps([step], straightened)[0] if isinstance(step, Repeat) else step for step in program.steps)
    return replace(program, steps=tuple(steps))


def _straight(read: Read, nest: Nest, arrays: Mapping[str, Array]) -> Expr:
    """Only the axis that lanes run along matters."""
    array = arrays[read.tensor]
    axis = array.strides.index(1) if array.strides and 1 in array.strides else len(array.shape) - 1
    subscript, size = read.subscripts[axis], array.shape[axis]
    if is_linear(form_of(subscript)) or not is_index_arithmetic(subscript) or len(indices_of(subscript)) != 1:
        return read
    [index] = indices_of(subscript)
    extent = nest.extents[index]

    def between(first: Extent, last: Extent) -> Expr:
        return simplify(subscript, {index: (first, last)})

    def at(place: Expr) -> Read:
        return Read(read.tensor, (*read.subscripts[:axis], place, *read.subscripts[axis + 1 :]), read.type)

    shift = form_of(between(_MAX_BORDER, extent - 1 - _MAX_BORDER)) - variable(index)
    if (
        shift.terms
        or not isinstance(shift.constant, int)
        or not isinstance(above := extent + shift.constant - size, int)
    ):
        return read
    below, above, plain = max(0, -shift.constant), max(0, above), expr_of(variable(index) + shift.constant)
    if not 0 < below + above <= _MAX_BORDER or between(below, extent - 1 - above) is not plain:
        return read
    default: Expr | None = None
    for point in (*range(below), *(extent - n for n in range(above, 0, -1))):
        own = at(simplify(subscript, {}, {index: as_expr(point)}))
        default = own if default is None else fold.select(at_least_zero(variable(index) - point), own, default)
    assert default is not None
    return Padded(read.tensor, at(plain).subscripts, read.type, default, read.type)
