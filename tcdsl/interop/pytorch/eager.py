"""A kernel run straight on tensors' memory, with no regard to autograd.

prepare(f, [x, w, 2]).run([x, w, 2])   ->  (y,)

This is the one place that takes a tensor's address and allocates results. Calls are cached by their tensors' types and
devices. Only values that have been checked and converted get an entry, so after a hit only the shapes need a check,
and the routine makes that when it chooses the code.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tcdsl.driver import dispatch
from tcdsl.driver.bound import Call
from tcdsl.driver.routine import Routine
from tcdsl.interop.pytorch.cuda import VisitingPlace
from tcdsl.interop.pytorch.tensors import DTYPES, Tensor, Values, from_numpy, num_of, to_array
from tcdsl.runtime.arrays import no_memory
from tcdsl.runtime.device.array import HOST_PLACE, DeviceArray
from tcdsl.support.errors import ArgumentError, Error
from tcdsl.support.lru import Lru

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_CPU = torch.device("cpu")
_VISITING = VisitingPlace(0)
_empty_strided = torch.empty_strided
_has_storage = torch._C._has_storage
_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing


class OutOfMemoryError(MemoryError, RuntimeError):
    """Handlers written for PyTorch's own operators expect a RuntimeError."""


class TensorCall:
    """A Routine on tensors of one set of types and devices, and of any shapes."""

    def __init__(self, routine: Routine, values: Values) -> None:
        self._routine, self._num = routine, num_of(routine, values)
        self._place = place = dispatch.place_of(routine, views(routine, values))
        self._device = torch.device("cuda", place.device) if place else _CPU
        self._token = object()  # for keys, which must not keep the routine alive
        self._needs_views = routine.accumulates or (routine.is_cuda and not place)
        definition = routine.origin.bound(self._num)
        parameters = list(enumerate(definition.parameters))
        # Each tensor's position, and the alignment that it needs.
        self._inputs = [(n, values[n].itemsize if place else 1) for n, p in parameters if not p.static]
        self._dtypes = [DTYPES[definition.tensors[name].type] for name in definition.outputs]
        self.requires_grad = any(values[n].requires_grad for n, _ in self._inputs)
        self.recording: Any = None  # what autograd has worked out for such a call

    def code_for(self, values: Values) -> Call | None:
        """It checks the shapes, and counts as a use of them. There is none if a tensor has to be copied first."""
        layouts = []  # in loops, which cost less than comprehensions do
        for x in values:
            layouts.append(x if type(x) is int else (x.shape, x.stride()))
        key = self._token, tuple(layouts)
        call = dispatch.recall(key)
        if call is None and (call := self._routine.bind(key[1], self._num, bool(self._place))):
            dispatch.remember(key, call)
        return call

    def run(self, values: Values) -> tuple[Tensor, ...]:
        addresses = []
        for position, alignment in self._inputs:
            addresses.append(address := values[position].data_ptr())
            if not address or address % alignment:  # an empty tensor, one without memory, or an unaligned one
                return self._run_on_views(values)
        call = None if self._needs_views else self.code_for(values)
        if call is None or (entry_point := call.entry_point(self._place)) is None:
            return self._run_on_views(values)
        outputs: list[Tensor] = []
        for shape, strides, _ in call.layouts:
            dtype = self._dtypes[len(outputs)]
            try:
                outputs.append(output := _empty_strided(shape, strides, dtype=dtype, device=self._device))
            except RuntimeError:
                if self._device is not _CPU:  # torch.OutOfMemoryError, which users know
                    raise
                raise OutOfMemoryError(no_memory(shape, dtype)) from None
            addresses.append(output.data_ptr())
        entry_point(addresses)
        return tuple(outputs)

    def _run_on_views(self, values: Values) -> tuple[Tensor, ...]:
        results = _call_on_views(self._routine, values, None)
        return tuple(map(_to_tensor, results if type(results) is tuple else (results,)))


_CALLS: Lru[TensorCall] = Lru(1024)


def is_direct(values: Values) -> bool:
    """Do the tensors hold their values, with nothing watching that must see the call as an operator?"""
    plain = all(
        type(x) in _PLAIN and (x.is_cpu or x.is_cuda) if isinstance(x, torch.Tensor) else type(x) is int for x in values
    )
    return plain and not _modes() and not _is_tracing()


def plain(tensor: Tensor) -> Tensor:
    """A subclass that has let a call through to its memory is an ordinary tensor from there on."""
    return tensor if type(tensor) in _PLAIN else tensor.as_subclass(torch.Tensor)


def find(routine: Routine, values: Values) -> TensorCall | None:
    """The cached call for values like these, if they are direct and need no converting."""
    if _modes() or _is_tracing():
        return None
    found = _CALLS.get(_key(routine, values))
    if found:
        for position, least, greatest in routine.static_limits:
            if not least <= values[position] <= greatest:
                return None
    return found


def prepare(routine: Routine, values: Values) -> TensorCall:
    """For values that are normalised and plain."""
    key = _key(routine, values)
    return _CALLS.get(key) or _CALLS.put(key, TensorCall(routine, values))


def _key(routine: Routine, values: Values) -> tuple[Any, ...]:
    key: list[Any] = [routine.handle]
    for x in values:
        if type(x) in _PLAIN:
            device = -1 if x.is_cpu else x.get_device() if x.is_cuda else None
            key += x.dtype, x.requires_grad, device, _has_storage(x) and not (x.is_neg() or x.is_nested)
        else:
            key.append(type(x) is int)
    return tuple(key)


def views(routine: Routine, values: Values) -> list[Any]:
    parameters = routine.definition.parameters
    return [x if type(x) is int else view(x, p.name) for p, x in zip(parameters, values, strict=True)]


def view(tensor: Tensor, name: str) -> Any:
    if tensor._is_zerotensor():
        tensor = tensor.clone()
    if not _has_storage(tensor) or (tensor.numel() and not tensor.data_ptr()):
        raise ArgumentError(f"{name} is a tensor without memory of its own", hint="pass one that holds its values")
    return to_array(tensor)


def _call_on_views(routine: Routine, values: Values, out: Any) -> Any:
    token = HOST_PLACE.set(_VISITING)
    try:
        return dispatch.call(routine, views(routine, values), out)
    finally:
        HOST_PLACE.reset(token)


def _to_tensor(result: Any) -> Tensor:
    """One that owns its memory, like the result of any operator."""
    return result.owner if isinstance(result, DeviceArray) else from_numpy(result).clone()


def run_into(routine: Routine, values: Values, given: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """`given` has a tensor to fill, or None, for each output."""
    arrays = tuple([None if tensor is None else view(tensor, "out") for tensor in given])
    written = [tensor for tensor in given if tensor is not None]
    try:
        results = _call_on_views(routine, values, arrays)
    except Error:
        written.clear()  # unlike an interrupt, it leaves them untouched
        raise
    finally:
        torch.autograd.graph.increment_version(written)
    pairs = zip(given, results if len(given) > 1 else (results,), strict=True)
    return tuple([_to_tensor(result) if tensor is None else tensor for tensor, result in pairs])
