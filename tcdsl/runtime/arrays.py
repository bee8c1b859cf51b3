"""NumPy arrays as kernels see them: an address, and strides that count elements.

element_strides(np.zeros((2, 3)).T)            ->  (1, 3)
dense_strides((2, 3, 4), order=(0, 2, 1))      ->  (12, 1, 3)
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from tcdsl.ir.dtypes import NDArray

ALIGNMENT = 64
_ALIGN_FROM_BYTES = 16 << 10  # below this, aligning costs more than split vector stores do

# NumPy's ABI puts the pointer first after the object header; `array.ctypes.data` is twenty times slower.
_after_header = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))

# The address of an empty array, for a kernel with run-time sizes, which may read one element of it.
_readable = ctypes.c_uint64()
READABLE = ctypes.addressof(_readable)


class Strided(Protocol):
    """An array in any memory. Its strides count bytes."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def itemsize(self) -> int: ...


def no_memory(shape: tuple[int, ...], dtype: Any) -> str:
    return f"no memory for a {dtype} array of shape {shape} ({math.prod(shape) * dtype.itemsize:,} bytes)"


def address(array: NDArray) -> int:
    word: int = _after_header[id(array) >> 3]
    return word


def is_addressable(array: NDArray) -> bool:
    """Can a kernel use this memory as it is? Any address will do, but strides must count whole elements."""
    if array.flags.aligned and array.dtype.kind != "c":  # a complex number is aligned as its parts are
        return array.dtype.isnative
    axes = zip(array.strides, array.shape, strict=True)
    return array.dtype.isnative and not any(stride % array.itemsize for stride, size in axes if size > 1)


def addressable(array: NDArray) -> NDArray:
    """The array, or a copy in the same dimension order if a kernel cannot use it."""
    return array if is_addressable(array) else array.astype(array.dtype.newbyteorder("="), order="K")


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Gapless strides for dimensions that lie in `order`, outermost first (default: row-major)."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides) if order is None else canonical_strides(shape, strides)


def extent(array: NDArray) -> tuple[NDArray, int]:
    """The bytes from the lowest element to the highest, gaps included, and the offset of the first element in them."""
    if not array.size:
        return np.empty(0, np.uint8), 0
    low, high = np.lib.array_utils.byte_bounds(array)
    lowest = array[(*[slice(None, None, -1 if stride < 0 else 1) for stride in array.strides], None)]
    data = np.lib.stride_tricks.as_strided(lowest.view(np.uint8), (high - low,), (1,))
    return data, address(array) - low


def compact(array: NDArray) -> NDArray:
    """The array, or a copy in the same dimension order if its extent is mostly gaps."""
    return array.copy(order="K") if extent(array)[0].size > 2 * array.nbytes + 4096 else array


def element_strides(array: Strided) -> tuple[int, ...]:
    return canonical_strides(array.shape, [stride // array.itemsize for stride in array.strides])


def canonical_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Strides that are never stepped along become the row-major ones, so that such arrays share a kernel."""
    plain = dense_strides(shape)
    if 0 in shape:
        return plain
    return tuple([plain[axis] if size == 1 else strides[axis] for axis, size in enumerate(shape)])


def dimension_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The dimensions from outermost to innermost. Size-1 and broadcast ones keep their places."""
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis] != 0]
    by_stride = iter(sorted(moving, key=lambda axis: -abs(strides[axis])))
    return tuple(next(by_stride) if axis in moving else axis for axis in range(len(shape)))


def placeholder_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Strides with the same dimension order that span little memory, for an array whose elements are never read."""
    order = dimension_order(shape, strides)
    if list(order) == sorted(order):
        return (0,) * len(order)
    return tuple([len(order) - order.index(axis) for axis in range(len(order))])


def allocator(
    shape: tuple[int, ...], dtype: np.dtype[Any], strides: Sequence[int], is_row_major: bool = False
) -> Callable[[], NDArray]:
    """A function that makes an uninitialised array with these dense strides. `is_row_major` saves finding out."""
    size = math.prod(shape) * dtype.itemsize
    if size < _ALIGN_FROM_BYTES and (is_row_major or tuple(strides) == dense_strides(shape)):
        return partial(np.empty, shape, dtype)
    byte_strides = tuple(stride * dtype.itemsize for stride in strides)

    def allocate() -> NDArray:
        try:
            memory = np.empty(size + ALIGNMENT, np.uint8)
        except MemoryError:
            raise MemoryError(no_memory(shape, dtype)) from None
        return np.ndarray(shape, dtype, memory, -address(memory) % ALIGNMENT, byte_strides)

    return allocate


def element_range(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The offset of the lowest element, and the count from that to the highest. An empty array has one to read."""
    reaches = [] if 0 in shape else [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(reach for reach in reaches if reach < 0), 1 + sum(map(abs, reaches))


def strided_zeros(shape: tuple[int, ...], strides: Sequence[int], dtype: np.dtype[Any], skew: int = 0) -> NDArray:
    """With any strides: negative ones, gaps or overlaps. It starts `skew` bytes past an aligned address."""
    lowest, count = element_range(shape, strides)
    memory, first = np.zeros(count * dtype.itemsize + ALIGNMENT, np.uint8), -lowest * dtype.itemsize
    first += (skew - address(memory) - first) % ALIGNMENT
    return np.ndarray(shape, dtype, memory, first, tuple(stride * dtype.itemsize for stride in strides))


def copy_from(start: int, shape: tuple[int, ...], strides: Sequence[int], dtype: np.dtype[Any]) -> NDArray:
    """A copy of the array at this address, with its strides and its alignment. No gap is read."""
    copy = strided_zeros(shape, strides, dtype, skew=start)
    if copy.size:
        lowest, count = element_range(shape, strides)
        memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(start + lowest * dtype.itemsize)
        once = (*[slice(None if stride else 1) for stride in strides], ...)  # a broadcast axis may be very long
        copy[once] = np.ndarray(shape, dtype, memoryview(memory), -lowest * dtype.itemsize, copy.strides)[once]
    return copy


def overlaps_itself(array: NDArray) -> bool:
    """Do two elements share memory?"""
    if array.flags.c_contiguous or array.flags.f_contiguous:
        return False
    dims = sorted((abs(s), size) for s, size in zip(array.strides, array.shape, strict=True) if size > 1)
    span, nested = array.itemsize, True
    for stride, size in dims:
        nested &= stride >= span
        span += stride * (size - 1)
    if nested or array.nbytes > span:
        return not nested
    offsets = np.zeros(1, np.int64)
    for stride, size in dims:
        offsets = np.add.outer(offsets, stride * np.arange(size)).ravel()
    return bool((np.diff(np.sort(offsets)) < array.itemsize).any())
