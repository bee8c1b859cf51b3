"""CUDA tensors as DeviceArrays, whose calls use PyTorch's current stream and its caching allocator.

to_device_array(x).place   ->  TorchPlace(device=0)
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tcdsl.ir.dtypes import STORED_TYPES, dtype_of
from tcdsl.runtime.device.array import DeviceArray, Place


@dataclass(frozen=True)
class VisitingPlace(Place):
    """For CPU tensors that a CUDA Kernel copies to the GPU. PyTorch's settings hold, but not its stream."""

    def wants_determinism(self) -> bool:
        return bool(torch.are_deterministic_algorithms_enabled())


@dataclass(frozen=True)
class TorchPlace(VisitingPlace):
    is_asynchronous = True
    out_of_memory = torch.OutOfMemoryError

    def stream(self) -> int:
        # What PyTorch's own generated code calls; `torch.cuda.current_stream` takes microseconds.
        return int(torch._C._cuda_getCurrentRawStream(self.device))

    def allocate(self, size: int) -> tuple[int, Any]:
        tensor = torch.empty_strided((size,), (1,), dtype=torch.uint8, device=torch.device("cuda", self.device))
        return tensor.data_ptr(), tensor

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        """The owner is a tensor of this shape."""
        device = torch.device("cuda", self.device)
        return to_device_array(torch.empty_strided(shape, strides, dtype=getattr(torch, dtype.name), device=device))


def to_device_array(tensor: Any) -> DeviceArray:
    dtype = dtype_of(STORED_TYPES[str(tensor.dtype).removeprefix("torch.")])
    strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
    return DeviceArray(tensor.data_ptr(), tuple(tensor.shape), strides, dtype, TorchPlace(tensor.get_device()), tensor)
