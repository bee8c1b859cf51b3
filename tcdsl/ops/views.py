"""Views of a NumPy array or a PyTorch tensor with other axes. Nothing is copied, and autograd sees through them.

x = as_array(given, "input")            NumPy's or PyTorch's, whatever was given
y = permute(add_axes(x, 2, 1), (0, 2, 3, 1))
like(y, given)                          of the given kind again

The operators write `x.reshape(*shape)`, as PyTorch takes two thirds longer over `x.reshape(shape)`.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from tcdsl.api import kinds
from tcdsl.api.frameworks import adapters
from tcdsl.runtime.device.array import DeviceArray
from tcdsl.support.errors import ArgumentError

Array: TypeAlias = Any

_ndarray = np.ndarray


def as_array(value: Any, name: str) -> Array:
    """A NumPy array, a tensor or what is left to XLA as it is; of another array, a NumPy view or a DeviceArray."""
    if kinds.is_torch(value):
        kinds.check_dense(value, name)
        return value
    if isinstance(value, _ndarray):
        # A subclass such as numpy.matrix has its own idea of axes; those with more than values, a Function refuses.
        is_plain = type(value) is _ndarray or not (isinstance(value, np.matrix) or kinds.is_jax_constant(value))
        return value if is_plain else np.asarray(value)
    if kinds.is_left_to_xla(value):
        return value
    if kinds.is_foreign(value):
        return kinds.from_foreign(value, name)
    found = "None" if value is None else f"a {type(value).__name__}"
    raise ArgumentError(f"{name} must be an array, but is {found}", hint="pass a NumPy array or a PyTorch tensor")


def like(result: Array, given: Any) -> Array:
    """Undo `as_array`."""
    if type(given) is _ndarray or kinds.is_torch(result) or not kinds.is_foreign(given):
        return result
    return kinds.to_kind_of(result, given)


def permute(x: Array, order: tuple[int, ...]) -> Array:
    return x.permute(order) if kinds.is_torch(x) else x.transpose(order)


def add_axes(x: Array, axis: int, count: int = 1) -> Array:
    """With `count` axes of size 1 before `axis`."""
    if not count:
        return x
    shape = tuple(x.shape)
    return x.reshape(*shape[:axis], *(1,) * count, *shape[axis:])


def reshape_result(x: Array, shape: tuple[int, ...]) -> Array:
    """A fresh result in a shape that its strides allow."""
    return adapters.torch.reshaped(x, shape) if kinds.is_torch(x) else x.reshape(shape)


def placeholder(example: Array, shape: tuple[int, ...]) -> Array:
    """Zeros of `example`'s kind and type that take no memory, for a parameter of which only the shape matters."""
    if kinds.is_torch(example):
        return example.new_zeros(()).expand(shape)
    if isinstance(example, DeviceArray):
        return example.place.upload(np.zeros((), example.dtype)).broadcast_to(shape)
    return np.ndarray(shape, example.dtype, np.zeros(1, example.dtype), 0, (0,) * len(shape))


def channels_last_order(rank: int) -> tuple[int, ...]:
    """The axes of (N, C, *spatial) from outermost to innermost in the channels-last format."""
    return (0, *range(2, rank), 1)


def is_channels_last(x: Array, batched: bool = True) -> bool:
    """Do the strides of (N, C, *spatial), or of (C, *spatial), put the channels innermost?

    Where sizes of 1 make both formats fit, the strides of those axes decide, as they do in PyTorch.
    """
    if kinds.is_left_to_xla(x):
        return False
    shape, strides = x.shape, x.stride() if kinds.is_torch(x) else x.strides
    channels = int(batched)
    step = abs(strides[channels])
    spatial = [abs(strides[axis]) for axis in range(channels + 1, len(shape)) if shape[axis] > 1]
    if step == 0:
        return False
    return all(step <= other for other in spatial) if spatial else bool(step < abs(strides[-1]))
