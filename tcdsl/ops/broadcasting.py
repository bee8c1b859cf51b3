"""NumPy's broadcasting for formulas, which take arguments of a fixed rank and repeat only axes of size 1.

common_shape((2, 1), (3,))           ->  (2, 3)
merge_leading(mask, (2, 3), 2)       a (2, 1, L, S) mask as (6, L, S); a (L, S) one as (1, L, S)
"""

from __future__ import annotations

import math

import numpy as np

from tcdsl.api import kinds
from tcdsl.ops.views import Array, add_axes
from tcdsl.runtime.device.array import DeviceArray


def common_shape(*shapes: tuple[int, ...]) -> tuple[int, ...] | None:
    """What the shapes broadcast to, or None if they do not."""
    common = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if common[axis] == 1:
                common[axis] = shape[axis]
            elif shape[axis] != 1 and shape[axis] != common[axis]:
                return None
    return tuple(common)


def fits(x: Array, shape: tuple[int, ...]) -> bool:
    return common_shape(tuple(x.shape), shape) == shape


def expand(x: Array, shape: tuple[int, ...]) -> Array:
    if tuple(x.shape) == shape:
        return x
    if isinstance(x, DeviceArray):
        return x.broadcast_to(shape)
    if kinds.is_left_to_xla(x):
        return x.__array_namespace__().broadcast_to(x, shape)
    return x.expand(shape) if kinds.is_torch(x) else np.broadcast_to(x, shape)


def merge_leading(x: Array, leading: tuple[int, ...], kept: int) -> Array:
    """With one axis before its last `kept`: of size 1 if it does not vary there, else broadcast to all of `leading`."""
    if x.ndim <= kept or len(leading) <= 1:  # there is nothing to merge
        return add_axes(x, 0, 1 + kept - x.ndim)
    x = add_axes(x, 0, len(leading) + kept - x.ndim)
    rest = tuple(x.shape[len(leading) :])
    if math.prod(x.shape[: len(leading)]) == 1:
        return x.reshape((1, *rest))
    return expand(x, (*leading, *rest)).reshape((math.prod(leading), *rest))
