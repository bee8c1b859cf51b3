"""Copy an array whose elements are gathered many times, so that each place's channels lie side by side.

Y(c, p) = X(c, Left(p)) + X(c, Left(p) + 1)
->      T(c, u) = X(c, u), with c innermost      Y(c, p) = T(c, Left(p)) + ...

A *channel* is a subscript that is a bare index, on which no place depends. Lanes along it then load whole vectors.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from tcdsl.arith.affine import indices_of
from tcdsl.arith.extents import typical, typical_count
from tcdsl.ir.concrete.program import Array, expand, row_major
from tcdsl.ir.nests.nest import Nest, assignment, whole_array
from tcdsl.ir.nests.program import NestProgram, new_temporary
from tcdsl.ir.nests.ragged import reads_data
from tcdsl.ir.tensor.nodes import Expr, Padded, Read, Var, reads, rewrite
from tcdsl.lower.common.dataflow import changing_arrays, rename_reads
from tcdsl.support.thresholds import Thresholds


def copy_gathered_arrays(program: NestProgram, thresholds: Thresholds) -> NestProgram:
    arrays, changing = dict(program.arrays), changing_arrays(program)

    def channel(read: Expr, nest: Nest) -> tuple[str, int] | None:
        if not isinstance(read, Read | Padded) or read.tensor in changing or nest.ragged or nest.tile:
            return None
        axis = _channel_axis(read, arrays[read.tensor], thresholds)
        return None if axis is None else (read.tensor, axis)

    gathered = Counter[tuple[str, int]]()
    for nest in (step for step in program.steps if isinstance(step, Nest)):
        for read in reads(nest.value):
            if key := channel(read, nest):
                gathered[key] += nest.points_of(read)
    wanted = {
        (name, axis)
        for (name, axis), points in gathered.items()
        if points >= max(thresholds.gathered_min_points, thresholds.gathered_min_uses * arrays[name].typical_size)
    }
    copies: dict[tuple[str, int], str] = {}

    def expanded(nest: Nest) -> Iterator[Nest]:
        for key in (channel(read, nest) for read in reads(nest.value)):
            if key and key in wanted and key not in copies:
                source = arrays[key[0]]
                copy = new_temporary(arrays, source.name, source.type, source.shape)
                arrays[copy.name], copies[key] = with_innermost(copy, key[1]), copy.name
                yield assignment(*whole_array(copy), whole_array(source)[0])

        def from_the_copy(node: Expr) -> Expr:
            key = channel(node, nest)
            return rename_reads(node, {key[0]: copies[key]}) if key and key in copies else node

        yield nest.map(lambda expr: rewrite(expr, from_the_copy)) if copies else nest

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays) if wanted else program


def _channel_axis(read: Read | Padded, array: Array, thresholds: Thresholds) -> int | None:
    """The longest, if data picks the place along the array's innermost axis."""
    sides = [typical_count(side) for side in array.shape]
    strides = [abs(typical(stride)) for stride in array.strides or row_major(array.shape)]
    axes = [axis for axis, side in enumerate(sides) if side > 1]
    if not axes or not reads_data(read.subscripts[min(axes, key=strides.__getitem__)]):
        return None
    hidden = frozenset().union(*(indices_of(s) for s in read.subscripts if not isinstance(s, Var)))
    bare = [axis for axis in axes if isinstance(index := read.subscripts[axis], Var) and index.name not in hidden]
    long = [axis for axis in bare if sides[axis] >= thresholds.gathered_min_channels and strides[axis]]
    return max(long, key=sides.__getitem__, default=None)


def with_innermost(array: Array, innermost: int) -> Array:
    order = sorted(range(len(array.shape)), key=lambda axis: axis == innermost)
    strides = row_major([array.shape[axis] for axis in order])
    return replace(array, strides=tuple(strides[order.index(axis)] for axis in range(len(order))))
