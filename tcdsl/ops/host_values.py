"""Short arguments, such as lengths and coefficients, which may be Python's numbers and which an operator may look at.

on_host(lengths)                  ->  [5, 3], or None if they are being traced or lie on a GPU
beside(x, [5, 3], "int64")        ->  an array that can go into one call with x
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tcdsl.api import kinds
from tcdsl.api.frameworks import adapters
from tcdsl.ir.dtypes import dtype_of
from tcdsl.ir.types import Type
from tcdsl.ops import dtypes
from tcdsl.ops.views import Array
from tcdsl.runtime.device.array import DeviceArray


def on_host(values: Array | list[Any]) -> list[Any] | None:
    """The items of a list or a vector, if they can be read at once."""
    if isinstance(values, list):
        return values
    is_readable = adapters.torch.is_readable(values) if kinds.is_torch(values) else isinstance(values, np.ndarray)
    return values.tolist() if is_readable else None


def beside(example: Array, values: Array | list[Any], dtype: str) -> Array:
    """On the example's device, and a tensor if that is one."""
    if kinds.is_torch(example):
        torch = sys.modules["torch"]
        if isinstance(values, torch.Tensor):
            return dtypes.cast(values if values.device == example.device else values.to(example.device), dtype)
        copied = values.tolist() if isinstance(values, np.ndarray) else values  # PyTorch takes no negative stride
        return torch.tensor(copied, dtype=getattr(torch, dtype), device=example.device)
    array = np.array(values, dtype_of(Type(dtype))) if isinstance(values, list) else dtypes.cast(values, dtype)
    return example.place.upload(array) if isinstance(example, DeviceArray) and type(array) is np.ndarray else array
