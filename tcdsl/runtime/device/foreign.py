"""Other libraries' arrays on a GPU, as DeviceArrays and back, without a copy.

x = from_gpu(cupy_array)
to_library(x, cupy_array)   ->  a CuPy array

CuPy's calls use its current stream and its memory pool. Any other library's use the default stream, and wait.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcdsl.runtime.arrays import dense_strides
from tcdsl.runtime.cuda.driver import device_of, open_device
from tcdsl.runtime.device.array import DeviceArray, Place
from tcdsl.runtime.device.dlpack import borrow


@dataclass(frozen=True)
class CupyPlace(Place):
    is_asynchronous = True

    def stream(self) -> int:
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(self.device):
            return int(cuda.get_current_stream().ptr)

    def allocate(self, size: int) -> tuple[int, Any]:
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(self.device):
            pointer = cuda.alloc(size)
        return pointer.ptr, pointer


def from_gpu(value: Any) -> DeviceArray:
    """Raises BufferError, or whatever the producer does, for memory that a kernel cannot use."""
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(value, cupy.ndarray):
        place = CupyPlace(value.device.id)
        array = DeviceArray(value.data.ptr, value.shape, value.strides, value.dtype, place, value.data)
    elif hasattr(value, "__dlpack__"):
        array = DeviceArray(place=Place(int(value.__dlpack_device__()[1])), **borrow(value)._asdict())
        array.writeable = array.writeable or _says_writeable(value)
    else:
        array = _from_interface(value)
    if array.address and not isinstance(array.place, CupyPlace):
        open_device(array.place.device).wait_for_owner(array.address)
    size = array.itemsize
    if not array.dtype.isnative or array.address % size or any(stride % size for stride in array.strides):
        raise BufferError("its elements are byte-swapped, or not aligned to their size")
    return array


def _says_writeable(value: Any) -> bool:
    try:
        return not value.__cuda_array_interface__["data"][1]
    except (AttributeError, KeyError, RuntimeError, TypeError):  # it has none, or none for this element type
        return False


def _from_interface(value: Any) -> DeviceArray:
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise BufferError("it has a mask, which a kernel cannot see")
    (address, read_only), shape = interface["data"], tuple(map(int, interface["shape"]))
    dtype = np.dtype(interface["typestr"])
    strides = interface.get("strides") or [step * dtype.itemsize for step in dense_strides(shape)]
    place = Place(device_of(address) if address else 0)
    if interface.get("stream") not in (None, 1):
        open_device(place.device).synchronise()
    return DeviceArray(address or 0, shape, tuple(map(int, strides)), dtype, place, value, not read_only)


def to_library(array: DeviceArray, example: Any) -> Any:
    """An array of `example`'s library, or `array` itself if that library offers no way to make one."""
    if isinstance(example, DeviceArray):
        return array
    if isinstance(array.place, CupyPlace):
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(array.place.device):
            start = array.owner if 0 in array.shape else array.owner + (array.address - array.owner.ptr)
            return cupy.ndarray(array.shape, array.dtype, start, array.strides)
    if hasattr(example, "__array_namespace__"):
        library = example.__array_namespace__()
    else:
        library = sys.modules.get(type(example).__module__.partition(".")[0])
    from_dlpack = getattr(library, "from_dlpack", None)
    return from_dlpack(array) if from_dlpack else array
