"""Carry a float32 scatter in float64 where one element could get a long sum.

H(P(i)) += X(i)      ->      T = 0   T(P(i)) += double(X(i))   H(b) += T(b)

That moves twice the memory. So unless the target is small, the points are first counted into a few buckets, and the
scatter stays as it is if none of these gets many.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.affine import expr_of, form_of, indices_of, interval, scaled, total
from tcdsl.arith.extents import Extent, Range, as_expr, least, most, typical_count, volume
from tcdsl.arith.fold import number
from tcdsl.arith.logic import TRUE, any_of, conjunction, conjuncts, logical_not
from tcdsl.ir.concrete.program import Array, expand, row_major
from tcdsl.ir.nests.nest import Nest, assignment, whole_array
from tcdsl.ir.nests.program import NestProgram, new_temporary
from tcdsl.ir.nests.ragged import LONG_ROW, rows_of, turns_of
from tcdsl.ir.nests.shifts import taps_of
from tcdsl.ir.nests.values import Total, combined, converted
from tcdsl.ir.tensor.nodes import Binary, Cast, Const, Expr, Read, Reduction, Var, reads
from tcdsl.ir.types import Type
from tcdsl.lower.algorithms.disjoint_rows import finding_overlap, lone_row
from tcdsl.support.thresholds import Thresholds

_ROOM_TO_GROW = 16  # buckets are few, so run-time sizes get enough for this many times the typical points
_RAGGED_SLACK = 8  # on a small target's size: a loop for each row hides the misses of a second-level cache
_TAPS_FOR_A_BUCKET = 4  # with these it still has room for four times its average
_WARP_BUCKETS = 1 << 14  # at run-time sizes: enough for millions of points, and more would swamp a small image
_MIN_ROW = 8  # counting a point costs about as much as adding a row of this length


def widen_scatters(program: NestProgram, thresholds: Thresholds, may_count: bool) -> NestProgram:
    arrays = dict(program.arrays)

    def expanded(nest: Nest) -> Iterator[Nest]:
        is_float_sum = nest.reduction is Reduction.SUM and nest.target.type is Type.FLOAT32
        points, limit = volume(nest.extents[index] for index in nest.ordered), thresholds.widen_min_points
        if not is_float_sum or most(points) <= limit:
            yield nest
            return
        subscripts = nest.target.operands
        moving = frozenset().union(*(indices_of(s) for s in subscripts if not indices_of(s).isdisjoint(nest.ordered)))
        if moving and nest.ragged_left:
            moving = moving.union(nest.ordered, rows_of(nest.guards, nest.ragged_left))
        is_long = TRUE if least(points) > limit else fold.binary(">", as_expr(points), number(limit))
        if turns_of(nest.data_guards):  # one turn's ranges are too short to pay for a pass over the target
            counting_all, is_long = _counting_all(nest, arrays, limit)
            yield counting_all
        has_rows = nest.volume >= _MIN_ROW * nest.count(moving)
        small = thresholds.widen_small_target * (_RAGGED_SLACK if nest.ragged else 1)
        if may_count and (moving or not nest.ragged) and (has_rows or arrays[nest.written].typical_size > small):
            counting, is_crowded = _finding_crowds(nest, moving, arrays, thresholds)
            yield from (_only_if(is_long, step) for step in counting)
            is_long = is_crowded
        if is_long is not TRUE:
            yield _only_if(logical_not(is_long), nest)
        yield from (_only_if(conjunction([is_long, nest.switch]), step) for step in _widened(nest, arrays))

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)


def _only_if(condition: Expr, nest: Nest) -> Nest:
    return replace(nest, condition=conjunction(conjuncts(condition, nest.condition)))


def _counting_all(nest: Nest, arrays: dict[str, Array], limit: int) -> tuple[Nest, Expr]:
    """A nest, and a test that then holds if the ordered indices take more than `limit` values in all."""
    extents = {index: nest.extents[index] for index in (*nest.ordered, *sorted(rows_of(nest.guards, nest.ordered)))}
    guards = tuple(guard for guard in nest.guards if indices_of(expr_of(guard)) <= extents.keys())
    ragged = {index: length for index, length in nest.ragged.items() if index in extents}
    count = Read(new_temporary(arrays, nest.written, Type.INT64, ()).name, (), Type.INT64)
    one = Const(1, count.type)
    counting = Nest(count, extents, one, Total(count.type), Reduction.SUM, tuple(extents), guards, ragged=ragged)
    return counting, Binary(">", count, Const(limit, count.type), Type.BOOL)


def _finding_crowds(
    nest: Nest, moving: frozenset[str], arrays: dict[str, Array], thresholds: Thresholds
) -> tuple[list[Nest], Expr]:
    """Nests, and a test that then holds if some element may get too many points.

    Short ranges from data are counted in one pass along their whole array, which is enough unless they overlap.
    """
    steps, tests, row = [], [], lone_row(nest)
    if row and typical_count(nest.extents[nest.ragged_left[0]]) <= LONG_ROW * nest.typical_extents[row]:
        search, overlap = finding_overlap(nest, row, arrays)
        steps, tests, nest, moving = [search], [overlap], replace(nest, ragged={}), moving - {row}
    # One tap of an interpolation stands for all: an element gets at most as many points from each of the others.
    taps = taps_of(nest.target.operands, nest)
    count = nest.count(taps)
    if taps:
        tests_of_taps = [test for test in conjuncts(nest.condition) if not taps.isdisjoint(indices_of(test))]
        condition = conjunction(test for test in conjuncts(nest.condition) if test not in tests_of_taps)
        guards = tuple(guard for guard in nest.guards if taps.isdisjoint(indices_of(expr_of(guard))))
        nest = replace(nest, condition=condition, guards=guards)
        for tap in sorted(taps):
            nest = nest.at(tap, 0)
    each = max(1, thresholds.widen_bucket_points // max(1, count // _TAPS_FOR_A_BUCKET))
    counting, fullest = _most_points(nest, moving - taps, arrays, each)
    is_full = Binary(">", fullest, Const(thresholds.widen_min_points // count, fullest.type), Type.BOOL)
    return [*steps, *counting], any_of([*tests, is_full])


def _most_points(nest: Nest, moving: frozenset[str], arrays: dict[str, Array], each: int) -> tuple[list[Nest], Read]:
    """Nests that find a bound on the points that reach any one element, and where they leave it.

    A bucket gets `each` points on average.
    """
    type, shape = Type.INT64, arrays[nest.written].shape
    extents = {index: extent for index, extent in nest.extents.items() if index in moving}
    axes = {axis: s for axis, s in enumerate(nest.target.operands) if indices_of(s) and indices_of(s) <= moving}
    strides = row_major([shape[axis] for axis in axes])
    place = expr_of(total(scaled(form_of(s), stride) for s, stride in zip(axes.values(), strides, strict=True)))
    # A prime, so that addresses with a common stride spread out too.
    points = min(most(volume(extents.values())), _ROOM_TO_GROW * nest.count(extents))
    wanted = min(points // each, most(volume(shape[axis] for axis in axes)))  # more than one for each place is no use
    is_a_warp = not nest.ragged and _has_several_stored_subscripts(axes.values(), extents, arrays)
    if is_a_warp and not isinstance(volume(extents.values()), int):
        wanted = min(wanted, _WARP_BUCKETS)
    buckets = next(filter(_is_prime, itertools.count(wanted + 2)))
    counts = new_temporary(arrays, nest.written, type, (buckets,))
    fullest = Read(new_temporary(arrays, nest.written, type, ()).name, (), type)
    narrow = fold.cast(place, Type.UINT32)  # whose remainder is quicker
    bucket: Expr = Binary("%", Cast(narrow, Type.INDEX), number(buckets), Type.INDEX)
    guards = tuple(guard for guard in nest.guards if indices_of(expr_of(guard)) <= moving)
    condition = conjunction(test for test in conjuncts(nest.condition) if indices_of(test) <= moving)
    staging = []
    if is_a_warp and not guards:
        # Their arithmetic then runs in vectors, which halves the time of the count. -1 is outside the buckets.
        stored = new_temporary(arrays, nest.written, Type.INT32, tuple(extents.values()))
        chosen = fold.cast(Binary("%", narrow, Const(buckets, narrow.type), narrow.type), stored.type)
        element = Read(stored.name, tuple(map(Var, extents)), stored.type)
        staging = [assignment(element, extents, fold.select(condition, chosen, Const(-1, stored.type)))]
        bucket, condition = Cast(element, Type.INDEX), TRUE
    own = Read(counts.name, (bucket,), type)
    added = combined(Reduction.SUM, own, Total(type))
    cell, cells = whole_array(counts)
    ragged = {index: length for index, length in nest.ragged.items() if index in moving}
    return [
        *staging,
        assignment(cell, cells, Const(0, type)),
        Nest(own, extents, Const(1, type), added, Reduction.SUM, (), guards, condition, tuple(extents), ragged),
        Nest(fullest, cells, cell, Total(type), Reduction.MAX, tuple(cells)),
    ], fullest


def _has_several_stored_subscripts(
    subscripts: Iterable[Expr], extents: Mapping[str, Extent], arrays: Mapping[str, Array]
) -> bool:
    """Whether they read an array with an element for each point, so that one more such array is no burden."""
    points = typical_count(volume(extents.values()))
    return sum(any(arrays[read.tensor].typical_size >= points for read in reads(s)) for s in subscripts) > 1


def _is_prime(value: int) -> bool:
    return all(value % divisor for divisor in range(2, math.isqrt(value) + 1))


def _widened(nest: Nest, arrays: dict[str, Array]) -> list[Nest]:
    """The float64 array spans only the box that the subscripts can reach."""
    target, forms = arrays[nest.written], [form_of(subscript) for subscript in nest.target.operands]
    spans = [_reached(interval(form, nest.ranges), size) for form, size in zip(forms, target.shape, strict=True)]
    starts, shape = [start for start, _ in spans], tuple(stop - start for start, stop in spans)
    wide = new_temporary(arrays, target.name, Type.FLOAT64, shape)
    own = Read(wide.name, tuple(expr_of(form - start) for form, start in zip(forms, starts, strict=True)), wide.type)
    sums, cells = whole_array(wide)
    places = (expr_of(form_of(subscript) + start) for subscript, start in zip(sums.subscripts, starts, strict=True))
    cell = Read(target.name, tuple(places), target.type)
    assert nest.addend is not None
    return [
        assignment(sums, cells, Const(0.0, wide.type)),
        replace(nest, target=own, result=combined(Reduction.SUM, own, converted(nest.addend, wide.type))),
        assignment(cell, cells, combined(Reduction.SUM, converted(cell, wide.type), sums)),
    ]


def _reached(ends: Range, size: Extent) -> tuple[int, Extent]:
    if not isinstance(size, int):
        return 0, size
    return min(max(least(ends[0]), 0), size - 1), min(max(most(ends[1]) + 1, 1), size)
