"""`order=`: how the result of `einsum` lies in memory.

"ij->ji" with order="K", for a row-major operand   ->   (1, 0): the result's last dimension is outermost
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcdsl.api import kinds
from tcdsl.api.einsum.subscripts import Labels
from tcdsl.runtime.arrays import dense_strides
from tcdsl.runtime.device.array import DeviceArray
from tcdsl.support.errors import ShapeError

Strides = tuple[int, ...] | None  # in elements; None for row-major


@dataclass(frozen=True)
class Strided:
    """Stands for an operand that has no memory yet."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: Strides


def parse_order(order: Any) -> str:
    if not isinstance(order, str) or order.upper() not in ("C", "F", "A", "K"):
        raise ShapeError(f"order={order!r} is not a layout", hint="use one of C, F, A, K")
    return order.upper()


def are_column_major(arrays: Sequence[Any]) -> bool:
    """Whether all are column-major NumPy arrays, and one is not row-major too."""
    are_all = all(isinstance(array, np.ndarray) and array.flags.f_contiguous for array in arrays)
    return are_all and not all(array.flags.c_contiguous for array in arrays)


def strides_of(array: Any) -> Strides:
    if isinstance(array, Strided):
        return array.strides
    if isinstance(array, np.ndarray | DeviceArray):
        return tuple([stride // array.itemsize for stride in array.strides])
    return tuple(map(int, array.stride())) if kinds.is_torch(array) else None


def result_order(
    order: str, inputs: Sequence[Labels], output: Labels, shapes: Sequence[tuple[int, ...]], strides: Sequence[Strides]
) -> tuple[int, ...]:
    """The result's dimensions, from outermost to innermost. Only A and K have `strides`."""
    axes = tuple(range(len(output)))
    layouts = [(shape, steps or dense_strides(shape)) for shape, steps in zip(shapes, strides, strict=False)]
    if order == "K":
        steps = [_steps(labels, *layout) for labels, layout in zip(inputs, layouts, strict=True)]
        summed = sorted({label for labels in inputs for label in labels}.difference(output))
        return tuple(output.index(label) for label in _as_kept([*output, *summed], steps) if label in output)
    is_fortran = order == "F" or (order == "A" and all(_is_column_major(*layout) for layout in layouts))
    return axes[::-1] if is_fortran else axes


def _is_column_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    dense = dense_strides(shape[::-1])[::-1]
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, strides, dense, strict=True))


def _steps(labels: Labels, shape: Sequence[int], strides: Sequence[int]) -> Counter[str]:
    """How far each label moves in an operand. That is 0 if it is absent or broadcast."""
    steps: Counter[str] = Counter()
    for label, size, stride in zip(labels, shape, strides, strict=True):
        steps[label] += stride if size != 1 else 0
    return steps


def _as_kept(labels: Sequence[str], operands: Sequence[Counter[str]]) -> list[str]:
    """As NumPy's iterator sorts them: a label moves inside another if all the operands that have both agree."""
    inner_first: list[str] = []
    for label in reversed(labels):
        place = len(inner_first)
        for position, other in reversed(list(enumerate(inner_first))):
            votes = [abs(steps[label]) < abs(steps[other]) for steps in operands if steps[label] and steps[other]]
            if not all(votes):
                break
            place = position if votes else place
        inner_first.insert(place, label)
    return inner_first[::-1]
