"""Telling the kinds of array apart, without importing the libraries that they come from.

x = from_foreign(jax_array)       a NumPy view
to_kind_of(x + 1, jax_array)      a JAX array
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tcdsl.errors import ArgumentError, DeviceError
from tcdsl.ir.dtypes import NDArray
from tcdsl.ir.nodes import Parameter

_HOST_DEVICES = (1, 3)  # DLPack's kDLCPU and kDLCUDAHost


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def has_torch(values: Sequence[Any], out: Any) -> bool:
    """Is there a tensor among a call's values, or in its `out=`?"""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    for value in values:
        if isinstance(value, torch.Tensor):
            return True
    return out is not None and has_torch(out if isinstance(out, tuple) else (out,), None)


def check_dense(tensor: Any, name: str) -> None:
    if tensor.is_nested or tensor.layout != sys.modules["torch"].strided:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.").lstrip("_")
        hint = "pass its parts one by one" if tensor.is_nested else f"pass {name}.to_dense()"
        raise ArgumentError(f"{name} is a {kind} tensor, but must be a dense one", hint=hint)


def is_foreign(value: object) -> bool:
    """Is it a DLPack array that is neither NumPy's nor PyTorch's?"""
    return not isinstance(value, np.ndarray) and not is_torch(value) and hasattr(value, "__dlpack__")


def from_foreign(value: Any, name: str = "an argument") -> NDArray:
    """A NumPy view of a DLPack array."""
    try:
        device = int(value.__dlpack_device__()[0])
        if device in _HOST_DEVICES:
            # NumPy's DLPack import has no bfloat16, but those who have the type convert to that of ml_dtypes.
            is_bfloat16 = str(getattr(value, "dtype", "")) == "bfloat16" and hasattr(value, "__array__")
            return np.asarray(value) if is_bfloat16 else np.from_dlpack(value)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        message = f"{name} is a {type(value).__name__} whose memory cannot be read through DLPack"
        hint = "pass an array of real numbers that holds its values, not a traced or deleted one"
        raise ArgumentError(message, note=str(error), hint=hint) from None
    raise DeviceError(f"{name} is not in the CPU's memory (DLPack device type {device})", hint="move it to the CPU")


def to_kind_of(array: NDArray, example: Any) -> Any:
    """`array` as an array of `example`'s library, or unchanged if that library offers no way to make one."""
    if hasattr(example, "__array_namespace__"):
        return example.__array_namespace__().asarray(array, device=getattr(example, "device", None))
    library = sys.modules.get(type(example).__module__.partition(".")[0])
    from_dlpack = getattr(library, "from_dlpack", None)
    return from_dlpack(array) if from_dlpack else array


def foreign_views(parameters: Sequence[Parameter], values: Sequence[Any]) -> tuple[list[Any], Any]:
    """The values with NumPy views in place of DLPack arrays, and the first of those arrays, if any."""
    views, example = list(values), None
    for position, value in enumerate(values):
        if is_foreign(value):
            views[position] = from_foreign(value, parameters[position].name)
            if example is None and not parameters[position].static:
                example = value
    return views, example


def results_like(results: Any, example: Any) -> Any:
    """`to_kind_of` for one array or a tuple of them."""
    if isinstance(results, tuple):
        return tuple([to_kind_of(array, example) for array in results])
    return to_kind_of(results, example)


def autocast(policy: Literal["lower", "float32", "widest"], *arrays: Any) -> tuple[Any, ...]:
    """The arrays as PyTorch's autocast gives them to an operator with this policy; unchanged when it is off.

    Like PyTorch, it converts only floating tensors other than float64. Anything else, None too, passes through.
    """
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_autocast_enabled("cpu"):
        return arrays
    eligible = [is_torch(x) and x.is_floating_point() and x.dtype != torch.float64 for x in arrays]
    dtypes = [x.dtype for x, chosen in zip(arrays, eligible, strict=True) if chosen]
    if policy == "widest" and all(dtype == dtypes[0] for dtype in dtypes):
        return arrays
    dtype = torch.get_autocast_dtype("cpu") if policy == "lower" else torch.float32
    return tuple([x.to(dtype) if chosen else x for x, chosen in zip(arrays, eligible, strict=True)])
