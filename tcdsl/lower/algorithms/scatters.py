"""Make large scatters vectorisable and parallel, though points that may reach one element run in order.

Y(P(i), c) += X(i, c), with c far apart in Y      ->      the same into an array with c innermost, then a copy
H(P(i)) += 1                                      ->      T(s, P(1000*s + i)) += 1   H(b) += sum over s of T(s, b)
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tcdsl.arith.affine import expr_of, form_of, hidden_indices, indices_of, scaled, variable
from tcdsl.arith.extents import Extent, maximum, minimum, pieces, typical_count, volume
from tcdsl.ir.concrete.program import Abort, Array, Role, expand, row_major
from tcdsl.ir.nests.nest import Nest, assignment, whole_array
from tcdsl.ir.nests.program import NestProgram, fresh_name
from tcdsl.ir.nests.shares import clearing, merging
from tcdsl.ir.nests.shifts import taps_of
from tcdsl.ir.nests.values import Total, combined
from tcdsl.ir.tensor.nodes import Read, Var, rewrite
from tcdsl.lower.common.dataflow import renamed
from tcdsl.support.thresholds import Thresholds

_MAX_SHARES = 64
_CHUNK_POINTS = 64  # of the free indices: less than this is no chunk of its own
_RAGGED_WEIGHT = 3  # the points that take as long as one of a range from data, whose end is never predicted
_FEW_SHARES, _GUESSED_CELLS = 4, 1 << 22  # the most to spend on such ranges, as their lengths are a guess


def spread_scatters(program: NestProgram, thresholds: Thresholds) -> NestProgram:
    arrays = dict(program.arrays)
    steps = list(program.steps)
    for position in range(len(steps)):
        nest = steps[position]  # as renamed so far, so that an output is turned only once
        if isinstance(nest, Abort) or not _is_large_scatter(nest, thresholds):
            continue
        if strides := _lanes_innermost(nest, arrays, thresholds):
            target = arrays[nest.written]
            if target.role is Role.OUTPUT:
                turned = replace(target, name=fresh_name(target.name, arrays), role=Role.TEMPORARY)
                steps = [renamed(step, {target.name: turned.name}) for step in steps]
                steps.append(assignment(*whole_array(target), whole_array(turned)[0]))
                target = turned
            arrays[target.name] = replace(target, strides=strides)
    return replace(program, steps=expand(steps, lambda nest: _in_shares(nest, arrays, thresholds)), arrays=arrays)


def _is_large_scatter(nest: Nest, thresholds: Thresholds) -> bool:
    return bool(nest.ordered) and nest.reduction is not None and nest.volume >= thresholds.spread_min_points


def _lanes_innermost(nest: Nest, arrays: dict[str, Array], thresholds: Thresholds) -> tuple[Extent, ...] | None:
    """Better strides for the target, if no free index runs along its memory."""
    target = arrays[nest.written]
    free = [a for a, s in enumerate(nest.target.operands) if isinstance(s, Var) and s.name in nest.free]
    # An index that also picks the data of another subscript gives each lane a place of its own, in any layout.
    hidden = frozenset().union(*(hidden_indices(form_of(s)) for s in nest.target.operands))
    free = [axis for axis in free if indices_of(nest.target.operands[axis]).isdisjoint(hidden)]
    long = [axis for axis in free if typical_count(target.shape[axis]) >= thresholds.spread_min_lanes]
    now = target.strides or row_major(target.shape)
    if (
        not long
        or target.role is Role.UPDATED
        or nest.volume < target.typical_size
        or any(now[axis] == 1 for axis in long)
    ):
        return None
    order = sorted(range(len(target.shape)), key=lambda axis: (axis == long[-1], axis not in free))
    strides = row_major([target.shape[axis] for axis in order])
    return tuple(strides[order.index(axis)] for axis in range(len(order)))


def _in_shares(nest: Nest, arrays: dict[str, Array], thresholds: Thresholds) -> Iterator[Nest]:
    target = arrays[nest.written]
    first = nest.ordered[0] if _is_large_scatter(nest, thresholds) else None
    enough = _MAX_SHARES // max(1, nest.count(nest.free) // _CHUNK_POINTS)
    if nest.ragged:
        enough = min(enough, max(_FEW_SHARES, _GUESSED_CELLS // max(1, target.typical_size)))
    weight = _RAGGED_WEIGHT if nest.ragged and not nest.free else 1
    # The taps of an interpolation are added together, far more quickly than so many points.
    cell_points = thresholds.spread_cell_points * nest.count(taps_of(nest.target.operands, nest))
    typical = min(enough, weight * nest.volume // (cell_points * max(1, target.typical_size)))
    if (
        first is None
        or first in nest.ragged
        or nest.reduction is None
        or nest.reduced
        or min(typical, nest.typical_extents[first]) < 2
    ):
        yield nest
        return
    points = weight * volume(nest.ragged.get(index, extent) for index, extent in nest.extents.items())
    paying = points // maximum(cell_points * target.size, 1)
    count = maximum(minimum(enough, paying), 1)
    length, share = pieces(nest.extents[first], count), fresh_name("@share", nest.extents)
    count = pieces(nest.extents[first], length) if isinstance(length, int) else count
    strides = (target.size, *target.strides) if target.role is Role.TEMPORARY and target.strides else None
    shares = Array(fresh_name(target.name, arrays), target.type, (count, *target.shape), Role.TEMPORARY, strides)
    arrays[shares.name] = shares
    yield replace(clearing(shares, nest), condition=nest.switch)

    def into_share(element: Read) -> Read:
        return Read(shares.name, (Var(share), *element.operands), shares.type)

    guarded = replace(nest, guards=(*nest.guards, -variable(first) + nest.extents[first] - 1))
    extents = {share: count, **nest.extents, first: length}
    cut = guarded.reindex(extents, {first: expr_of(scaled(variable(share), length) + variable(first))})
    own = into_share(cut.target)  # other reads of the target are of parts that the nest leaves alone
    yield replace(cut, target=own, result=rewrite(cut.result, lambda node: own if node is cut.target else node))
    cell, cells = whole_array(target)
    update = replace(nest, target=cell, result=combined(nest.reduction, cell, Total(target.type)))
    yield replace(merging(update, into_share(cell), {share: count}, cells), condition=nest.switch)
