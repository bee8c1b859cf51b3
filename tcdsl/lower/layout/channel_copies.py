"""Copy the operands of a large product on tensor cores so that their channels lie side by side, and move as vectors.

O(m, x) +=! I(c, x + k) * W(m, c, k)   ->   I2 = I and W2 = W, with c innermost;  O(m, x) +=! I2(c, x + k) * W2(m, c, k)

A *channel* is an index that stands alone in its subscripts and is in no guard. A window is never aligned, so without
the copy each element takes a load and an address of its own, which is more work than tensor cores leave time for.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from tcdsl.arith.affine import expr_of, indices_of, slopes
from tcdsl.arith.extents import Extent, common_factor, typical
from tcdsl.arith.logic import TRUE
from tcdsl.ir.concrete.program import Abort, Array, Repeat
from tcdsl.ir.nests.nest import Nest, assignment, whole_array
from tcdsl.ir.nests.program import Group, GroupedProgram, nests_in, new_temporary
from tcdsl.ir.nests.ragged import reads_data
from tcdsl.ir.tensor.nodes import Binary, Cast, Expr, Padded, Read, Var, rewrite
from tcdsl.ir.types import Type
from tcdsl.lower.common.dataflow import own_axis, rename_reads
from tcdsl.lower.common.layouts import laid_out, offset_of_read
from tcdsl.lower.fuse.gathered_copies import with_innermost
from tcdsl.support.thresholds import Thresholds

_VECTOR_BYTES, _SECTOR_BYTES = 16, 32
_MIN_USES = 16  # of each loaded element, below which memory limits the product, and tensor cores may not be used
_TILE = 128  # an operand is loaded again for each so many places of the other


@dataclass(frozen=True)
class _Operand:
    read: Read | Padded
    array: Array
    strides: tuple[Extent, ...]

    def axes(self) -> list[int]:
        """The innermost first."""
        long = (axis for axis, side in enumerate(self.array.shape) if side != 1)
        return sorted(long, key=lambda axis: abs(typical(self.strides[axis])))

    def index(self, axis: int) -> str | None:
        subscript = self.read.subscripts[axis]
        return subscript.name if isinstance(subscript, Var) and own_axis(self.read, subscript.name) == axis else None


def copy_with_channels_last(program: GroupedProgram, types: Collection[Type], thresholds: Thresholds) -> GroupedProgram:
    """`types` are those that tensor cores may multiply."""
    products = {
        id(step): found for step in program.steps if isinstance(step, Nest) and (found := _factors(step, types))
    }
    if not products:
        return program
    arrays, layouts = dict(program.arrays), laid_out(program)
    steps: list[Nest | Group[Nest] | Abort | Repeat[Nest | Group[Nest]]] = []
    copies: dict[tuple[str, int], str] = {}
    for step in program.steps:
        if isinstance(step, Nest) and id(step) in products:
            operands = [_Operand(x, arrays[x.tensor], layouts[x.tensor].strides or ()) for x in products[id(step)]]
            wanted = dict(_channels(step, operands))
            new = [operand for operand, axis in wanted.items() if (operand.array.name, axis) not in copies]
            if _saved_bytes(step, wanted, layouts, thresholds) >= sum(_copy_bytes(each, thresholds) for each in new):
                for operand, axis in wanted.items():
                    if (key := (operand.array.name, axis)) not in copies:
                        copy = new_temporary(arrays, operand.array.name, operand.array.type, operand.array.shape)
                        arrays[copy.name], copies[key] = with_innermost(copy, axis), copy.name
                        steps.append(assignment(*whole_array(copy), whole_array(operand.array)[0]))
                    step = replace(step, value=_reading(step.value, operand.read, copies[key]))
        steps.append(step)
        written = {nest.written for nest in nests_in(step)}
        copies = {key: name for key, name in copies.items() if key[0] not in written}
    return replace(program, steps=tuple(steps), arrays=arrays)


def _reading(value: Expr, read: Read | Padded, copy: str) -> Expr:
    return rewrite(value, lambda node: rename_reads(node, {read.tensor: copy}) if node is read else node)


def _factors(nest: Nest, types: Collection[Type]) -> list[Read | Padded]:
    """The two reads that it multiplies and sums, or none."""
    value = nest.value
    if not nest.is_float_sum or nest.ordered or nest.ragged or nest.is_repeatable or nest.condition is not TRUE:
        return []
    if value.type is not Type.FLOAT32 or not isinstance(value, Binary) or value.op != "*":
        return []
    factors = (factor.operand if isinstance(factor, Cast) else factor for factor in value.operands)
    found = [x for x in factors if isinstance(x, Read | Padded) and not any(map(reads_data, x.subscripts))]
    held = {x.element if isinstance(x, Padded) else x.type for x in found}
    is_update = any(x.tensor == nest.written for x in found)
    return found if len(found) == 2 and len(held) == 1 and held <= set(types) and not is_update else []


def _channels(nest: Nest, operands: list[_Operand]) -> Iterator[tuple[_Operand, int]]:
    """The operands that a copy would give far wider vectors, each with the axis to put innermost."""
    guarded = frozenset().union(*(indices_of(expr_of(guard)) for guard in nest.guards))
    windows = (s for operand in operands for s in operand.read.subscripts if not isinstance(s, Var))
    hidden = guarded.union(*map(indices_of, windows))
    uses = [indices_of(operand.read) for operand in operands]
    batch = (uses[0] & uses[1]).difference(nest.reduced)

    def channel(operand: _Operand) -> int | None:
        size = operand.array.type.bytes
        for axis in operand.axes() if 0 not in (operand.strides[axis] for axis in operand.axes()) else ():
            if (index := operand.index(axis)) and index not in hidden | batch:
                width = math.gcd(common_factor(nest.extents[index]) * size, _VECTOR_BYTES)
                if 2 * width >= _VECTOR_BYTES and nest.typical_extents[index] * size >= _SECTOR_BYTES:
                    return axis
        return None

    narrow = [4 * _vector_bytes(nest, operand, guarded | batch) <= _VECTOR_BYTES for operand in operands]
    axes = [channel(operand) if is_narrow else None for operand, is_narrow in zip(operands, narrow, strict=True)]
    for own, other in (0, 1), (1, 0):
        # A tile runs along the same reduced indices in both.
        if (
            (axis := axes[own]) is not None
            and (index := operands[own].index(axis)) in nest.reduced
            and not narrow[other]
        ):
            along = operands[other].index(operands[other].axes()[0])
            axes[other] = channel(operands[other]) if along in nest.reduced and along != index else None
    yield from (
        (operand, axis)
        for operand, axis in zip(operands, axes, strict=True)
        if axis is not None and (operand.strides[axis] != 1)
    )


def _vector_bytes(nest: Nest, operand: _Operand, barred: Collection[str]) -> int:
    """Of the widest aligned vectors that a tile can load as the array lies."""
    axes, run = operand.axes(), 1
    kinds: set[bool] = set()
    while axes and operand.strides[axes[0]] == run and (index := operand.index(axes[0])) and index not in barred:
        if len(kinds := kinds | {index in nest.reduced}) > 1 or not isinstance(extent := nest.extents[index], int):
            break
        run *= extent
        del axes[0]
    elements = math.gcd(run, *(common_factor(operand.strides[axis]) for axis in axes))
    return math.gcd(elements * operand.array.type.bytes, _VECTOR_BYTES)


def _copy_bytes(operand: _Operand, thresholds: Thresholds) -> float:
    return thresholds.gpu_launch_bytes + 2 * operand.array.typical_size * operand.array.type.bytes


def _saved_bytes(
    nest: Nest, wanted: Mapping[_Operand, int], layouts: Mapping[str, Array], thresholds: Thresholds
) -> float:
    """Less what is lost if the results' neighbours in a tile then lie far apart."""
    target, saved = layouts[nest.written], 0.0
    stored = {i: abs(typical(step)) for i, step in slopes(offset_of_read(nest.target, target)).items()}
    for operand, axis in wanted.items():
        others = [index for index in nest.left if index not in indices_of(operand.read)]
        each = thresholds.gpu_narrow_load_bytes * 2 / operand.array.type.bytes  # TF32's slower products hide more
        saved += each * nest.volume / min(_TILE, nest.count(others))
        if nest.count(others) < _MIN_USES:
            return -1
        if (index := operand.index(axis)) in nest.left:
            nearest = min(stored.get(i, _SECTOR_BYTES) for i in (index, *others))
            saved -= nest.count(nest.left) * (min(nearest * target.type.bytes, _SECTOR_BYTES) - target.type.bytes)
    return saved
