"""An array of zeros with one element picked in each row becomes a map, so that it can be inlined and is never stored.

G(n, c) = 0   G(n, T(n)) = D(n)   Y(n, c) = G(n, c) + E(n, c)      ->      G(n, c) = c == T(n) ? D(n) : 0   ...

The gradient of `X(n, T(n))` has this form, where `X` is read elsewhere too.
"""

from __future__ import annotations

from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.affine import indices_of
from tcdsl.arith.extents import as_expr, most
from tcdsl.ir.concrete.program import Abort, Array, Role
from tcdsl.ir.nests.nest import Nest, assignment
from tcdsl.ir.nests.program import NestProgram, fresh_name, new_temporary
from tcdsl.ir.tensor.nodes import Const, Read, Var, reads
from tcdsl.ir.types import Type
from tcdsl.lower.common.dataflow import readers
from tcdsl.lower.common.maps import bare_axes, is_plain_map
from tcdsl.lower.normalise.normalise import covers


def picks_to_maps(program: NestProgram) -> NestProgram:
    """Only where one map reads the array. A sum would read it many times over."""
    arrays, uses = dict(program.arrays), readers(program)
    steps: list[Nest | Abort] = []
    for step in program.steps:
        fill = steps[-1] if steps else None
        if isinstance(step, Nest) and isinstance(fill, Nest) and _is_fill(fill, arrays[step.written]):
            consumers = [program.steps[at] for at, _ in uses[step.written]]
            is_for_a_map = [isinstance(c, Nest) and c is not step and is_plain_map(c) for c in consumers] == [True]
            if is_for_a_map and (maps := _as_maps(fill, step, arrays)):
                steps[-1:] = maps
                continue
        steps.append(step)
    return replace(program, steps=tuple(steps), arrays=arrays)


def _is_fill(nest: Nest, array: Array) -> bool:
    is_constant = is_plain_map(nest) and not reads(nest.value) and not indices_of(nest.value)
    return nest.written == array.name and array.role is Role.TEMPORARY and is_constant and covers(nest, array.shape)


def _as_maps(fill: Nest, pick: Nest, arrays: dict[str, Array]) -> list[Nest]:
    """Each row's place, its value, and then the array. None of them unless data picks one place in every row."""
    array, subscripts = arrays[pick.written], pick.target.subscripts
    picked = [axis for axis, subscript in enumerate(subscripts) if reads(subscript)]
    if len(picked) != 1 or not is_plain_map(pick) or pick.ordered or pick.ragged:
        return []
    [axis] = picked
    size = array.shape[axis]
    row, rows = subscripts[:axis] + subscripts[axis + 1 :], array.shape[:axis] + array.shape[axis + 1 :]
    axes = bare_axes(row, rows, pick.extents)
    if axes is None or axes.keys() != pick.extents.keys():
        return []
    narrow = Type.INT32 if most(size) <= Type.INT32.limits[1] else Type.INT64
    place, value = (Read(new_temporary(arrays, array.name, t, rows).name, row, t) for t in (narrow, array.type))
    is_inside = fold.binary(
        "&&",
        fold.binary("<=", Const(0, Type.INDEX), subscripts[axis]),
        fold.binary("<", subscripts[axis], as_expr(size)),
    )
    column = Var(fresh_name("place", pick.extents))
    element = Read(array.name, (*row[:axis], column, *row[axis:]), array.type)
    sizes = {**pick.extents, column.name: size}
    extents = {s.name: sizes[s.name] for s in element.subscripts if isinstance(s, Var)}
    is_picked = fold.binary("==", fold.cast(column, narrow), place)
    return [
        assignment(place, pick.extents, fold.select(is_inside, fold.cast(subscripts[axis], narrow), Const(-1, narrow))),
        replace(pick, target=value),
        assignment(element, extents, fold.select(is_picked, value, fill.value)).without_unit_indices(),
    ]
