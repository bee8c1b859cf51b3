"""An array in a GPU's memory, with NumPy's ways of taking views, and its Place: the GPU, stream and allocator.

x = Place(0).empty((2, 3), (3, 1), np.dtype("float32"))
x.transpose((1, 0))[:2].strides   ->  (4, 12)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from tcdsl.ir.dtypes import NDArray
from tcdsl.runtime import arrays
from tcdsl.runtime.cuda.driver import DeviceMemory, open_device
from tcdsl.support.errors import DeviceError

DLPACK_CUDA = 2


@dataclass(frozen=True)
class Place:
    """A GPU, and whose stream and allocator a call there uses: here the default stream and the driver's."""

    device: int

    # May a call return, and drop its memory, before the GPU is done? Only an allocator that knows the stream allows it.
    is_asynchronous: ClassVar[bool] = False
    out_of_memory: ClassVar[type[Exception]] = MemoryError  # what `allocate` raises

    def stream(self) -> int:
        return 0

    def wants_determinism(self) -> bool:
        """Whether the caller's library asks for the same bits on every run."""
        return False

    def allocate(self, size: int) -> tuple[int, Any]:
        """An address that is aligned to 256 bytes, and the object that keeps it valid."""
        memory = DeviceMemory(open_device(self.device), size)
        return memory.address, memory

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        """`strides` are dense, and count elements."""
        address, owner = self.allocate(math.prod(shape) * dtype.itemsize)
        return DeviceArray(address, shape, tuple([s * dtype.itemsize for s in strides]), dtype, self, owner)

    def upload(self, array: NDArray) -> DeviceArray:
        """A copy with the same strides."""
        data, offset = arrays.extent(array)
        is_scalar = data.size <= max(8, array.itemsize)
        address, owner = self.allocate(max(8, data.size))
        with open_device(self.device).queue(self.stream()) as queue:
            if is_scalar:
                queue.store(address, data.tobytes())
            else:
                queue.upload(address, data)
        return DeviceArray(address + offset, array.shape, array.strides, array.dtype, self, owner)


# Where a CUDA Kernel takes arrays of the host, if not to `Place(0)`. A library sets it around a call on its own.
HOST_PLACE: ContextVar[Place | None] = ContextVar("HOST_PLACE", default=None)


class _Layout(np.ndarray[Any, Any]):
    """NumPy's view of a GPU's memory, for arithmetic on addresses. Reading an element would crash the process."""

    def __repr__(self) -> str:
        return f"<the layout of a GPU array of shape {self.shape}>"

    __str__ = __repr__


@dataclass(eq=False, slots=True)
class DeviceArray:
    """Other libraries take it through DLPack or `__cuda_array_interface__`; `numpy.asarray` copies it to the host."""

    address: int = field(repr=False)
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype[Any]
    place: Place
    owner: Any = field(repr=False)
    writeable: bool = True

    # From an array of the same shape, in any strides and type. It takes the compiler, so `tcdsl/__init__.py` sets it.
    copy_from: ClassVar[Callable[[DeviceArray, DeviceArray], None]]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def layout(self) -> NDArray:
        # NumPy would allocate for a null address, which only an empty array has.
        data = self.address or 256, not self.writeable
        typestr = self.dtype.str if self.dtype.kind == "c" else f"<u{self.itemsize}"
        interface = {"data": data, "shape": self.shape, "strides": self.strides, "typestr": typestr}
        holder = SimpleNamespace(__array_interface__={**interface, "version": 3}, owner=self.owner)
        return np.asarray(holder).view(self.dtype, _Layout)

    def _view(self, layout: NDArray) -> DeviceArray:
        return replace(self, address=arrays.address(layout), shape=layout.shape, strides=layout.strides)

    def transpose(self, order: tuple[int, ...]) -> DeviceArray:
        return self._view(self.layout().transpose(order))

    def squeeze(self, axes: tuple[int, ...]) -> DeviceArray:
        return self._view(self.layout().squeeze(axes))

    def broadcast_to(self, shape: tuple[int, ...]) -> DeviceArray:
        return self._view(np.broadcast_to(self.layout(), shape, subok=True))

    def reshape(self, shape: int | tuple[int, ...], *others: int) -> DeviceArray:
        shape = (shape, *others) if isinstance(shape, int) else shape
        try:
            return self._view(self.layout().reshape(shape, copy=False))
        except ValueError:
            dense = self.place.empty(self.shape, arrays.dense_strides(self.shape), self.dtype)
        dense[...] = self
        return dense._view(dense.layout().reshape(shape, copy=False))

    def __getitem__(self, index: Any) -> DeviceArray:
        items = index if isinstance(index, tuple) else (index,)
        if not all(item is ... or isinstance(item, slice) for item in items):
            raise TypeError("an array on a GPU takes only slices; numpy.asarray copies it to the host")
        return self._view(self.layout()[items if ... in items else (*items, ...)])

    def __setitem__(self, index: Any, source: DeviceArray) -> None:
        self[index].copy_from(source)

    def astype(self, dtype: np.dtype[Any], copy: bool = True) -> DeviceArray:
        """In the same dimension order."""
        if dtype == self.dtype and not copy:
            return self
        order = arrays.dimension_order(self.shape, self.strides)
        result = self.place.empty(self.shape, arrays.dense_strides(self.shape, order), dtype)
        result[...] = self
        return result

    def download_into(self, array: NDArray) -> None:
        """`array` has the same shape and strides, and no gaps."""
        data, offset = arrays.extent(array)
        if data.size:
            with open_device(self.place.device).queue(self.place.stream()) as queue:
                queue.download(data, self.address - offset)

    def on_host(self) -> NDArray:
        """A copy with the same strides, whatever they are."""
        copy = arrays.strided_zeros(self.shape, arrays.element_strides(self), self.dtype)
        self.download_into(copy)
        return copy

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise ValueError("an array on a GPU has to be copied to the host")
        dense = self if self.layout().flags.forc else self.astype(self.dtype)
        result = arrays.allocator(self.shape, self.dtype, arrays.element_strides(dense))()
        dense.download_into(result)
        return result if dtype is None else result.astype(dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """It names no stream, since a call that returns this class has waited for the GPU."""
        data = self.address if math.prod(self.shape) else 0, not self.writeable
        return {"data": data, "shape": self.shape, "strides": self.strides, "typestr": self.dtype.str, "version": 3}

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.place.device

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        from tcdsl.runtime.device.dlpack import to_capsule

        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the array is on GPU {self.place.device}, and cannot be exported to another device")
        exported = self.astype(self.dtype) if copy else self
        open_device(self.place.device).synchronise()  # so any stream may read it
        return to_capsule(replace(exported, writeable=True).layout(), self.__dlpack_device__())


def layout_of(array: NDArray | DeviceArray) -> NDArray:
    """Something whose flags and overlaps NumPy can work out. Its elements must not be touched."""
    return array.layout() if isinstance(array, DeviceArray) else array


def common_place(named: Iterable[tuple[str, Any]]) -> Place | None:
    """Where a call on these values runs, or None for the CPU. Numbers, lists and 0-d NumPy arrays go anywhere."""
    places: dict[int | None, tuple[str, Place | None]] = {}
    for name, value in named:
        if isinstance(value, DeviceArray):
            places.setdefault(value.place.device, (name, value.place))
        elif isinstance(value, np.ndarray) and (value.ndim or name == "out="):
            places.setdefault(None, (name, None))
    if len(places) > 1:
        raise on_different_devices({"cpu" if n is None else f"cuda:{n}": name for n, (name, _) in places.items()})
    return next((place for _, place in places.values()), None)


def on_different_devices(names: dict[Any, str]) -> DeviceError:
    """`names` has an argument's name for each device."""
    places = " and ".join(f"{name} is on {device}" for device, name in names.items())
    return DeviceError(f"the arguments are on different devices: {places}", hint="move them to one")
