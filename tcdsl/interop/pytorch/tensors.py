"""Tensors to and from NumPy, and a call's arguments normalised: ints for static scalars, and tensors for the rest.

def f(num(N) X, num a, int s):   normalise(f, [x_float32, 2, 3])   ->  [x_float32, tensor(2.), 3]
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch

from tcdsl.api import kinds
from tcdsl.driver.arguments import convert_to_run
from tcdsl.driver.routine import Routine
from tcdsl.driver.spec import Spec
from tcdsl.interop.pytorch.cuda import to_device_array
from tcdsl.ir.dtypes import STORED_TYPES, NDArray, dtype_of, type_of
from tcdsl.ir.tensor.nodes import Parameter
from tcdsl.ir.types import Type
from tcdsl.runtime.device.array import DeviceArray, on_different_devices
from tcdsl.support.errors import ArgumentError, DeviceError

Tensor: TypeAlias = Any
Values: TypeAlias = Sequence[Any]  # once normalised: an int for each static scalar, else a tensor of the right type

DTYPES: dict[Type, Any] = {type: getattr(torch, name) for name, type in STORED_TYPES.items()}
TYPES = {dtype: type for type, dtype in DTYPES.items()}

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
CPU = torch.device("cpu")
_is_tracing = torch._C._is_tracing


def to_array(tensor: Tensor) -> NDArray | DeviceArray:
    return to_device_array(tensor) if tensor.is_cuda else to_numpy(tensor)


def to_numpy(tensor: Tensor) -> NDArray:
    """A view of a CPU tensor."""
    if tensor.dtype is torch.bfloat16:
        tensor = tensor.detach().view(torch.int16)
        return to_numpy(tensor).view(dtype_of(Type.BFLOAT16))
    # Unlike `Tensor.numpy`, DLPack leaves the storage resizable.
    array = np.from_dlpack(tensor.detach())
    if array.flags.writeable:
        return array
    # With NumPy before 2.2.5 or PyTorch before 2.9, every view is read-only, and so would be refused as out=.
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def from_numpy(array: NDArray) -> Tensor:
    if type_of(array.dtype) is Type.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def check_tensor(tensor: Tensor, name: str) -> None:
    kinds.check_dense(tensor, name)
    if tensor.dtype not in TYPES:
        hint = "pass a tensor of bools, integers, floats, complex64 or complex128"
        raise ArgumentError(f"{name} is {tensor.dtype}, which is not one of tcdsl's types", hint=hint)
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
        raise DeviceError(f"{name} is on {tensor.device}, where tcdsl cannot run", hint=f"pass {name}.cpu()")


def normalise(routine: Routine, values: Values, out: Sequence[Tensor] = ()) -> list[Any]:
    """Checks everything but the shapes. A tensor is replaced only by an operation that autograd follows."""
    parameters = routine.definition.parameters
    values = [_unwrap(parameter, value) for parameter, value in zip(parameters, values, strict=True)]
    device = _device(parameters, values, out)
    if torch.is_autocast_enabled("cuda" if device.type == "cuda" else "cpu"):
        values = _autocast(parameters, values, routine.num)
    arguments, _ = convert_to_run(
        parameters, list(map(_stand_in, values)), routine.num, "to(torch.{})", routine.origin.bound
    )
    for position, (parameter, value, argument) in enumerate(zip(parameters, values, arguments, strict=True)):
        if isinstance(value, _SYMBOLS):
            if not parameter.static:
                values[position] = torch.scalar_tensor(value, dtype=_dtype(argument), device=device)
        elif isinstance(argument, int):
            values[position] = argument
        elif not isinstance(value, torch.Tensor) and not argument.ndim and (device.type == "cuda" or _is_tracing()):
            # A copy from the host would wait for the stream, and `torch.jit.trace` would warn of it.
            values[position] = torch.full((), argument.item(), dtype=_dtype(argument), device=device)
        elif not isinstance(value, torch.Tensor):
            # A copy, since autograd would not notice a later change to the caller's array.
            values[position] = from_numpy(argument.copy(order="K")).to(device)
    return values


def _dtype(array: NDArray) -> Any:
    return getattr(torch, array.dtype.name)


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory does not hold its values."""
    return bool(tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())


def num_of(routine: Routine, values: Values) -> Type:
    """The type of `num` for normalised values."""
    pairs = zip(routine.definition.parameters, values, strict=True)
    return next((TYPES[x.dtype] for parameter, x in pairs if parameter.type is Type.NUM), Type.FLOAT64)


def inputs_of(routine: Routine, chosen: Sequence[bool]) -> tuple[str, ...]:
    return tuple([p.name for p, is_chosen in zip(routine.definition.parameters, chosen, strict=True) if is_chosen])


def examples_of(routine: Routine, values: Values) -> list[Any]:
    """The values as `tcdsl.compile` takes them: a view of each tensor, or a Spec for one on the meta device."""
    examples = [
        _unwrap(parameter, value) for parameter, value in zip(routine.definition.parameters, values, strict=True)
    ]
    for position, x in enumerate(examples):
        if isinstance(x, torch.Tensor):
            examples[position] = Spec(x.shape, TYPES[x.dtype].value) if x.is_meta else to_array(x)
    return examples


def _unwrap(parameter: Parameter, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        view = kinds.from_foreign(value, parameter.name) if kinds.is_foreign(value) else value
        if not isinstance(view, DeviceArray):
            return view
        if min(view.strides, default=0) < 0:  # which a tensor cannot have
            value = view.astype(view.dtype)
        value = torch.from_dlpack(value if hasattr(value, "__dlpack__") else view)
    value = torch._C._functorch.unwrap_if_dead(value)  # left by a transform that has ended, as torch.func.vjp's has
    check_tensor(value, parameter.name)
    if parameter.static:
        return value.tolist()
    return value.clone() if is_lazy(value) else value


def _device(parameters: Sequence[Parameter], values: Values, out: Sequence[Tensor]) -> Any:
    named = [(p.name, x) for p, x in zip(parameters, values, strict=True)] + [("out=", tensor) for tensor in out]
    devices = {x.device: name for name, x in named if isinstance(x, torch.Tensor)}
    on_host = [name for name, x in named if isinstance(x, np.ndarray) and x.ndim]
    if on_host and any(device.type == "cuda" for device in devices):
        devices[CPU] = on_host[0]
    if len(devices) > 1:
        raise on_different_devices(devices)
    return next(iter(devices), CPU)


def _autocast(parameters: Sequence[Parameter], values: list[Any], num: Type | None) -> list[Any]:
    floating = [
        (position, parameter.type)
        for position, (parameter, value) in enumerate(zip(parameters, values, strict=True))
        if isinstance(value, torch.Tensor) and value.is_floating_point() and parameter.type.is_float
    ]
    generic = {values[position].dtype for position, type in floating if type is Type.NUM}
    widest = next(iter(generic)) if len(generic) == 1 else torch.float64 if torch.float64 in generic else torch.float32
    for position, type in floating:
        values[position] = values[position].to(DTYPES[type.given(num or TYPES[widest])])
    return values


def _stand_in(value: Any) -> Any:
    """Something that the checks on NumPy's arguments judge as they should judge `value`."""
    if isinstance(value, torch.Tensor):
        return _empty(TYPES[value.dtype])
    if isinstance(value, _SYMBOLS):
        return value.node.pytype()
    return value


@cache
def _empty(type: Type) -> NDArray:
    return np.empty(0, dtype_of(type))
