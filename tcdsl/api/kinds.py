"""Telling the kinds of array apart, without importing the libraries that they come from.

x = from_foreign(jax_array)       a NumPy view
to_kind_of(x + 1, jax_array)      a JAX array
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tcdsl.api import jax_types
from tcdsl.driver.routine import Routine
from tcdsl.ir.dtypes import dtype_of, type_of
from tcdsl.ir.types import Type
from tcdsl.runtime.device.array import DeviceArray
from tcdsl.support.errors import ArgumentError, DeviceError

_HOST_DEVICES = (1, 3)  # DLPack's kDLCPU and kDLCUDAHost
_GPU_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_traced(value: object) -> bool:
    """Is it one of JAX's tracers, which has a shape and a type but no values?"""
    core = sys.modules.get("jax.core")
    return core is not None and isinstance(value, core.Tracer)


def is_jax(value: object) -> bool:
    """Is it one of JAX's arrays or tracers?"""
    jax = sys.modules.get("jax")
    return jax is not None and (isinstance(value, jax.Array) or is_jax_constant(value))


def is_on_jax_accelerator(value: object) -> bool:
    """Is it one of JAX's arrays that holds its values, but not on the CPU?"""
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(value, jax.Array) or is_traced(value):
        return False
    return bool(next(iter(value.sharding.device_set)).platform != "cpu")


def is_left_to_xla(value: object) -> bool:
    """Is it one of JAX's whose memory only XLA's executables touch, so that it has no strides and no views here?"""
    return is_traced(value) or is_on_jax_accelerator(value)


def is_call_for_xla(routine: Routine, values: Sequence[Any]) -> bool:
    """Without a tracer. Beside another library's arrays, JAX's are read through DLPack."""
    if "jax" not in sys.modules or routine.accumulates:
        return False
    arrays = [x for parameter, x in zip(routine.definition.parameters, values, strict=True) if not parameter.static]
    return any(map(is_on_jax_accelerator, arrays)) and all(is_jax(x) or not is_foreign(x) for x in arrays)


def is_jax_constant(value: object) -> bool:
    """Is it a NumPy array as JAX wraps it, say on its way into a `custom_vjp`? The class has no public name."""
    return type(value).__module__ == "jax._src.literals" and hasattr(value, "__array__")


def check_dense(tensor: Any, name: str) -> None:
    if tensor.is_nested or tensor.layout != sys.modules["torch"].strided:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.").lstrip("_")
        hint = "pass its parts one by one" if tensor.is_nested else f"pass {name}.to_dense()"
        raise ArgumentError(f"{name} is a {kind} tensor, but must be a dense one", hint=hint)


def refuse_proxy(value: object, name: str) -> None:
    fx = sys.modules.get("torch.fx")
    if fx is not None and isinstance(value, fx.Proxy):
        raise ArgumentError(
            f"torch.fx.symbolic_trace cannot trace a call of tcdsl, as {name} has no shape or type there",
            hint="use torch.export.export, or make the call in a function that is marked with @torch.fx.wrap",
        ) from None


def is_foreign(value: object) -> bool:
    """Is it a DLPack or CUDA array that is neither NumPy's nor PyTorch's, nor traced?"""
    if is_jax_constant(value):
        return True
    if isinstance(value, np.ndarray) or is_torch(value) or is_traced(value):
        return False
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def _is_sharded(value: Any) -> bool:
    """Is it JAX's, on several of the CPU's devices? DLPack has no form for that, so it is gathered."""
    return is_jax(value) and len(devices := value.devices()) > 1 and next(iter(devices)).platform == "cpu"


def from_foreign(value: Any, name: str = "an argument") -> Any:
    """A view of such an array: NumPy's, or a DeviceArray if it is on a GPU."""
    if isinstance(value, DeviceArray):
        return value
    try:
        if is_jax_constant(value) or _is_sharded(value):
            return np.asarray(value)
        device = int(value.__dlpack_device__()[0]) if hasattr(value, "__dlpack__") else _GPU_DEVICES[0]
        if device in _GPU_DEVICES:
            from tcdsl.runtime.device.foreign import from_gpu

            return from_gpu(value)
        if device in _HOST_DEVICES:
            # NumPy's DLPack import has no bfloat16, but those who have the type convert to that of ml_dtypes.
            is_bfloat16 = str(getattr(value, "dtype", "")) == "bfloat16" and hasattr(value, "__array__")
            return np.asarray(value) if is_bfloat16 else np.from_dlpack(value)
    except DeviceError:
        raise
    except (AttributeError, BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        refuse_proxy(value, name)
        message = f"{name} is a {type(value).__name__} whose memory cannot be read through DLPack"
        hint = "pass an array of numbers that holds its values, not a deleted one"
        raise ArgumentError(message, note=str(error), hint=hint) from None
    message = f"{name} is in neither the CPU's nor a CUDA GPU's memory (DLPack device type {device})"
    raise DeviceError(message, hint="move it to the CPU")


def to_kind_of(array: Any, example: Any) -> Any:
    """`array` as an array of `example`'s library, or unchanged if that library offers no way to make one."""
    if isinstance(array, DeviceArray):
        from tcdsl.runtime.device.foreign import to_library

        return to_library(array, example)
    if is_left_to_xla(array):
        return array
    if is_jax(example):
        return _to_jax(array, example)
    if hasattr(example, "__array_namespace__"):
        return example.__array_namespace__().asarray(array, device=getattr(example, "device", None))
    library = sys.modules.get(type(example).__module__.partition(".")[0])
    from_dlpack = getattr(library, "from_dlpack", None)
    return from_dlpack(array) if from_dlpack else array


def _to_jax(array: Any, example: Any) -> Any:
    """It is tied to a device only if the example is, and never in a trace, whose devices may be others."""
    jax = sys.modules["jax"]
    if is_jax_constant(example) or _is_sharded(example):
        return jax.numpy.asarray(array)
    (device,) = example.devices()
    with jax.default_device(device):
        result = jax.numpy.asarray(array)
    return jax.device_put(result, example.sharding) if example.committed and not is_traced(result) else result


def foreign_views(routine: Routine, values: Sequence[Any]) -> tuple[list[Any], Any]:
    """The values with views in place of foreign arrays, and the first of those arrays, if any."""
    views, example = list(values), None
    for position, (parameter, value) in enumerate(zip(routine.definition.parameters, values, strict=True)):
        if is_foreign(value):
            views[position] = from_foreign(value, parameter.name)
            if parameter.static:
                views[position] = np.asarray(views[position])
            elif example is None:
                example = value
    if is_jax(example):
        views = _in_jax_types(routine, values, views)
    return _moved_to_jax_gpu(routine, values, views) if "jax" in sys.modules else views, example


def _moved_to_jax_gpu(routine: Routine, values: Sequence[Any], views: list[Any]) -> list[Any]:
    """NumPy's arrays follow JAX's to a GPU, as they do when XLA runs the call. The operators count on that."""
    pairs = zip(values, views, strict=True)
    place = next((x.place for value, x in pairs if isinstance(x, DeviceArray) and is_jax(value)), None)
    if place is None:
        return views
    return [
        place.upload(x) if type(x) is np.ndarray and x.ndim and type_of(x.dtype) and not parameter.static else x
        for parameter, x in zip(routine.definition.parameters, views, strict=True)
    ]


def _in_jax_types(routine: Routine, values: Sequence[Any], views: Sequence[Any]) -> list[Any]:
    """A call takes what it would take under `jax.jit`. Arrays that agree on `num` keep their type."""
    arrays = [n for n, view in enumerate(views) if type(view) in (np.ndarray, DeviceArray)]
    generic = [n for n, parameter in enumerate(routine.definition.parameters) if parameter.type is Type.NUM]
    found = {type_of(views[n].dtype) for n in generic if n in arrays}
    num = routine.num or (len(found) == 1 and found.pop()) or jax_types.num_of([values[n] for n in generic])
    parameters = routine.origin.bound(num).parameters if num.is_complex else routine.definition.parameters
    adapted = list(views)
    for n in arrays:
        wanted = parameters[n].type.given(num)
        is_other = not parameters[n].static and type_of(views[n].dtype) is not wanted
        if is_other and jax_types.adapts(values[n] if is_jax(values[n]) else views[n], wanted):
            adapted[n] = views[n].astype(dtype_of(wanted))
    return adapted


def gpu_view(value: Any) -> Any:
    """An item of `out=`, as a DeviceArray if it is on a GPU."""
    view = from_foreign(value, "out") if is_foreign(value) else None
    return view if isinstance(view, DeviceArray) else value


def results_like(results: Any, example: Any) -> Any:
    """`to_kind_of` for one array or a tuple of them."""
    if isinstance(results, tuple):
        return tuple([to_kind_of(array, example) for array in results])
    return to_kind_of(results, example)
