"""The strides that each temporary gets, which follow those of its writer's largest operand.

T(n, c) = X(n, c), where n is innermost in X      ->      n is innermost in T
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tcdsl.arith.affine import (
    Form,
    form_of,
    indices_of,
    scaled,
    slopes,
    total,
)
from tcdsl.arith.extents import Extent, typical, typical_count, widest
from tcdsl.ir.concrete.program import Array, row_major
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import GroupedProgram, nests_in
from tcdsl.ir.tensor.nodes import Const, Padded, Read, reads

_VECTOR = 16  # an axis shorter than this makes poor lanes


def laid_out(program: GroupedProgram) -> dict[str, Array]:
    """The program's arrays, all with strides."""
    arrays = {name: replace(a, shape=tuple(map(widest, a.shape))) for name, a in program.arrays.items()}
    nests = [nest for step in program.steps for nest in nests_in(step)]
    # A fill suits any layout, so another writer gets to choose.
    for nest in sorted(nests, key=lambda nest: isinstance(nest.value, Const)):
        if (target := arrays[nest.written]).strides is None:
            arrays[target.name] = replace(target, strides=_layout(target, nest, arrays))
    return arrays


def offset_of_read(read: Read | Padded, array: Array) -> Form:
    assert array.strides is not None
    return total(scaled(form_of(s), stride) for s, stride in zip(read.subscripts, array.strides, strict=True))


def _layout(array: Array, writer: Nest, arrays: Mapping[str, Array]) -> tuple[Extent, ...]:
    """Row-major, except that the axes which the largest operand shares keep that operand's order.

    A short axis stays innermost only if it is so in that operand too.
    """
    order = list(range(len(array.shape)))
    sources = [read for read in reads(writer.value, writer.condition) if arrays[read.tensor].strides is not None]
    if sources and not array.keeps_order:
        largest = max(sources, key=lambda read: arrays[read.tensor].typical_size)
        steps = {i: typical(step) for i, step in slopes(offset_of_read(largest, arrays[largest.tensor])).items()}
        pitch = [max((abs(steps.get(i, 0)) for i in indices_of(s)), default=0) for s in writer.target.operands]
        shared = [axis for axis in order if pitch[axis]]
        by_pitch = sorted(shared, key=lambda axis: -pitch[axis])
        if by_pitch != shared or len(shared) == len(order):
            order = [by_pitch.pop(0) if pitch[axis] else axis for axis in order]
        if long := [axis for axis in order if typical_count(array.shape[axis]) >= _VECTOR]:
            inner = order[order.index(long[-1]) :]
            taken = {0, *(pitch[axis] for axis in long)}
            order[-len(inner) :] = sorted(inner, key=lambda axis: axis in long or pitch[axis] not in taken)
    strides = row_major([array.shape[axis] for axis in order])
    return tuple(strides[order.index(axis)] for axis in range(len(order)))
