"""The element types of NumPy arrays and PyTorch tensors, under one set of names.

name(x)                                    ->  "bfloat16"
require(x, "softmax's input", FLOATS)      an ArgumentError for any other type
cast(x, "float32")
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from tcdsl.api import kinds
from tcdsl.api.frameworks import adapters
from tcdsl.ir.dtypes import dtype_of
from tcdsl.ir.types import Type
from tcdsl.ops.views import Array
from tcdsl.runtime.device.array import DeviceArray
from tcdsl.support.errors import ArgumentError
from tcdsl.support.spelling import listed

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
NUMBERS = (*FLOATS, *INTEGERS)


def name(x: Array) -> str:
    return str(x.dtype).removeprefix("torch.") if kinds.is_torch(x) else _numpy_name(x.dtype)


@functools.lru_cache(maxsize=64)
def _numpy_name(dtype: Any) -> str:
    """NumPy takes microseconds over it."""
    return str(dtype.name)


def require(x: Array, what: str, allowed: tuple[str, ...]) -> str:
    """The name of the type, which must be one of `allowed`."""
    found = name(x)
    if found not in allowed:
        raise ArgumentError(f"{what} must be {listed(allowed, 'or')}, but is {found}", hint="convert it")
    return found


def named(dtype: Any, what: str, allowed: tuple[str, ...]) -> str:
    """The name of a type of PyTorch's or NumPy's, which must be one of `allowed`."""
    found = str(dtype).removeprefix("torch.")
    if found not in allowed:
        try:
            found = np.dtype(dtype).name
        except TypeError:
            found = repr(dtype)
    if found not in allowed:
        raise ArgumentError(f"{what} must be {listed(allowed, 'or')}, but is {found}")
    return found


def promoted(first: str, second: str) -> str:
    """The narrowest float type that holds both."""
    if first == second:
        return first
    return "float64" if "float64" in (first, second) else "float32"


def cast(x: Array, dtype: str) -> Array:
    if kinds.is_torch(x):
        wanted = getattr(sys.modules["torch"], dtype)
        return x if x.dtype == wanted else x.to(wanted)
    if kinds.is_left_to_xla(x):
        return adapters.jax.cast(x, Type(dtype))
    return x.astype(dtype_of(Type(dtype)), copy=False)


def filled(example: Array, shape: tuple[int, ...], value: int, dtype: str) -> Array:
    """A constant array of the example's kind, on its device. It stands in for an argument that was left out."""
    if kinds.is_torch(example):
        torch = sys.modules["torch"]
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=example.device)
    if isinstance(example, DeviceArray):
        return example.place.upload(np.full((), value, dtype_of(Type(dtype)))).broadcast_to(shape)
    return np.full(shape, value, dtype_of(Type(dtype)))


def single(example: Array, rank: int, value: int, dtype: str) -> Array:
    """As `filled`, with one element. It may be shared with other calls."""
    if kinds.is_torch(example):
        return adapters.torch.constant(example, rank, value, dtype)
    return filled(example, (1,) * rank, value, dtype)
