"""Carry a float32 scatter in float64 where one element could get a long sum.

H(P(i)) += X(i)      ->      T = 0   T(P(i)) += double(X(i))   H(b) += T(b)

That moves twice the memory. So unless the target is small, the points are first counted into a few buckets, and the
scatter stays as it is if none of these gets many.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tcdsl.ir.affine import TRUE, conjunction, expr_of, form_of, indices_of, number, total
from tcdsl.ir.concrete import Array, expand, row_major
from tcdsl.ir.nest import LONG_SUM, Nest, Program, Total, assignment, combined, converted, new_temporary
from tcdsl.ir.nodes import Binary, Const, Expr, Read, Reduction
from tcdsl.ir.types import Type
from tcdsl.passes import fold
from tcdsl.passes.dataflow import written
from tcdsl.passes.normalise import whole_array

_MIN_ROW = 8  # counting a point costs about as much as adding a row of this length
_SMALL_TARGET = 1 << 15  # single elements reach one of this size as fast in float64
_POINTS_PER_BUCKET = LONG_SUM // 16  # on average, which leaves room for uneven data


def widen_scatters(program: Program, may_count: bool) -> Program:
    arrays = dict(program.arrays)

    def expanded(nest: Nest) -> Iterator[Nest]:
        is_float_sum = nest.reduction is Reduction.SUM and nest.target.type is Type.FLOAT32
        if not is_float_sum or math.prod(nest.extents[index] for index in nest.ordered) <= LONG_SUM:
            yield nest
            return
        subscripts = nest.target.operands
        moving = frozenset().union(*(indices_of(s) for s in subscripts if not indices_of(s).isdisjoint(nest.ordered)))
        is_long: Expr = TRUE
        has_rows = nest.volume >= _MIN_ROW * math.prod(nest.extents[index] for index in moving)
        if may_count and (has_rows or arrays[written(nest)].size > _SMALL_TARGET):
            counting, most = _most_points(nest, moving, arrays)
            is_long = Binary(">", most, Const(LONG_SUM, most.type), Type.BOOL)
            yield from counting
            yield _only_if(fold.negation(is_long), nest)
        yield from (_only_if(is_long, step) for step in _widened(nest, arrays))

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)


def _only_if(condition: Expr, nest: Nest) -> Nest:
    return replace(nest, condition=conjunction([condition, nest.condition]))


def _most_points(nest: Nest, moving: frozenset[str], arrays: dict[str, Array]) -> tuple[list[Nest], Read]:
    """Nests that find a bound on the points that reach any one element, and where they leave it."""
    type, shape = Type.INT64, arrays[written(nest)].shape
    extents = {index: extent for index, extent in nest.extents.items() if index in moving}
    axes = {axis: s for axis, s in enumerate(nest.target.operands) if indices_of(s) and indices_of(s) <= moving}
    strides = row_major([shape[axis] for axis in axes])
    place = expr_of(total(form_of(s) * stride for s, stride in zip(axes.values(), strides, strict=True)))
    buckets = 2 << (math.prod(extents.values()) // _POINTS_PER_BUCKET // 2).bit_length()
    counts = new_temporary(arrays, written(nest), type, (buckets,))
    most = Read(new_temporary(arrays, written(nest), type, ()).name, (), type)
    own = Read(counts.name, (Binary("%", place, number(buckets), Type.INDEX),), type)
    cell, cells = whole_array(counts)
    return [
        assignment(cell, cells, Const(0, type)),
        Nest(
            own, extents, Const(1, type), combined(Reduction.SUM, own, Total(type)), Reduction.SUM, ordered=(*extents,)
        ),
        Nest(most, cells, cell, Total(type), Reduction.MAX, tuple(cells)),
    ], most


def _widened(nest: Nest, arrays: dict[str, Array]) -> list[Nest]:
    target = arrays[written(nest)]
    wide = new_temporary(arrays, written(nest), Type.FLOAT64, target.shape)
    own, addend = Read(wide.name, nest.target.operands, wide.type), nest.addend
    assert addend is not None
    (cell, cells), (sums, _) = whole_array(target), whole_array(wide)
    return [
        assignment(sums, cells, Const(0.0, wide.type)),
        replace(nest, target=own, result=combined(Reduction.SUM, own, converted(addend, wide.type))),
        assignment(cell, cells, combined(Reduction.SUM, converted(cell, wide.type), sums)),
    ]
