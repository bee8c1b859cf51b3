"""A kernel run straight on tensors' memory, with no regard to autograd.

prepare(f, [x, w, 2]).run([x, w, 2])   ->  (y,)

This is the one place that takes a tensor's address and allocates results. Calls are cached by their tensors' types and
devices. Only values that have been checked and converted get an entry, so after a hit only the shapes need a check,
and the routine makes that when it chooses the code.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import mod
from typing import Any, TypeAlias

import torch

from tcdsl.driver import dispatch
from tcdsl.driver.bound import Call
from tcdsl.driver.prepared import EntryPoint
from tcdsl.driver.routine import PREPARED, Routine
from tcdsl.driver.signature import Layouts
from tcdsl.interop.pytorch.constants import single
from tcdsl.interop.pytorch.cuda import VisitingPlace
from tcdsl.interop.pytorch.tensors import CPU, DTYPES, Tensor, Values, from_numpy, num_of, to_array
from tcdsl.ir.types import Type
from tcdsl.runtime.arrays import no_memory
from tcdsl.runtime.device.array import HOST_PLACE, DeviceArray
from tcdsl.support.errors import ArgumentError, Error

Layout: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides
Settled: TypeAlias = tuple[EntryPoint, list[tuple[Any, ...]]]  # with the shape, strides and type of each output

PLAIN = (torch.Tensor, torch.nn.Parameter)
# The numbers that a type takes with no check. 1e15 fits in float32, and is exact in float64.
_ORDINARY: dict[Any, tuple[float, float]] = {
    **dict.fromkeys([torch.float32, torch.float64], (-1e15, 1e15)),
    **{DTYPES[type]: type.limits for type in (Type.INT32, Type.INT64)},
    torch.bool: (0, 1),
}
_recall = dispatch.recall
_VISITING = VisitingPlace(0)
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # as in `torch.compile`'s code, in a third of the time
_has_storage = torch._C._has_storage
_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing


class OutOfMemoryError(MemoryError, RuntimeError):
    """Handlers written for PyTorch's own operators expect a RuntimeError."""


class TensorCall:
    """A Routine on tensors of one set of types and devices, and of any shapes."""

    def __init__(self, routine: Routine, values: Values, numbers: Sequence[int] = ()) -> None:
        """`values` are normalised. At the positions in `numbers`, calls bring Python's numbers instead of tensors."""
        self._routine, self._num = routine, num_of(routine, values)
        self._place = place = dispatch.place_of(routine, views(routine, values))
        self._device = torch.device("cuda", place.device) if place else CPU
        self._allocate = partial(_empty, self._device) if place else empty_on_cpu
        self._token = object()  # for the keys of `dispatch`, which must not keep the routine alive
        self._needs_views = routine.accumulates or (routine.is_cuda and not place)
        definition = routine.origin.bound(self._num)
        parameters = list(enumerate(definition.parameters))
        self.numbers = [(n, values[n].dtype) for n in numbers]
        self.limits = [*routine.static_limits, *[(n, *_ORDINARY[dtype]) for n, dtype in self.numbers]]
        self._alignments = [values[n].itemsize for n, p in parameters if not p.static] if place else None
        self._dtypes = [DTYPES[definition.tensors[name].type] for name in definition.outputs]
        self.requires_grad = any(values[n].requires_grad for n, p in parameters if not p.static)
        self.recordings: Any = None  # what autograd has worked out for such calls

    def boxed(self, values: Values) -> Values:
        """With tensors for the numbers, as `normalise` gives them."""
        boxed, device = list(values), self._device
        for position, dtype in self.numbers:
            value = values[position]
            is_key = value or type(value) is not float  # -0.0 would pass for 0.0
            boxed[position] = (single.kept if is_key and device is CPU else single.make)(device, dtype, value, 0)
        return boxed

    def reads(self, position: int) -> bool:
        """Whether the def needs more of this argument than its shape."""
        definition = self._routine.definition
        return any(definition.parameters[position].name in each.tensors_read for each in definition.statements)

    def check_shapes(self, values: Values) -> None:
        self._code_for(tuple([x if type(x) is int else (x.shape, x.stride()) for x in values]))

    def _code_for(self, layouts: Layouts) -> Call | None:
        """There is none if a tensor has to be copied first."""
        call = self._routine.bind(layouts, self._num, bool(self._place))
        if call:
            dispatch.remember((self._token, layouts), call)
        return call

    def run(self, values: Values) -> tuple[Tensor, ...]:
        layouts: Any = []
        addresses = []
        for x in values:  # in one loop, which costs less than comprehensions do
            if type(x) is int:
                layouts.append(x)
            else:
                layouts.append((x.shape, x.stride()))
                addresses.append(x.data_ptr())
        return self.launch(tuple(layouts), addresses) or self._run_on_views(values)

    def launch(self, layouts: Layouts, addresses: list[int], shown: Sequence[Layout] = ()) -> tuple[Tensor, ...] | None:
        """None if the tensors' addresses will not do. The first outputs can be `shown` as views of themselves."""
        # An empty tensor has no address, nor has one without memory.
        if self._needs_views or 0 in addresses or (self._alignments and any(map(mod, addresses, self._alignments))):
            return None
        call = _recall((self._token, layouts)) or self._code_for(layouts)
        if call is None or (entry_point := call.entry_point(self._place)) is None:
            return None
        outputs: tuple[Tensor, ...] = ()
        for number, dtype in enumerate(self._dtypes):
            shape, strides = shown[number] if number < len(shown) else call.layouts[number][:2]
            try:
                output = self._allocate(shape, strides, dtype)
            except RuntimeError:
                if self._place:  # torch.OutOfMemoryError, which users know
                    raise
                raise OutOfMemoryError(no_memory(shape, dtype)) from None
            addresses.append(output.data_ptr())
            outputs += (output,)
        entry_point(addresses)
        return outputs

    def settled(self, layouts: Layouts, shown: Sequence[Layout]) -> Settled | None:
        """What `launch` will do from now on, once these layouts have a kernel of their own on the CPU."""
        call = None if self._place or self._needs_views else PREPARED.get((self._token, layouts))
        if call is None or (entry_point := call.entry_point(None)) is None:
            return None
        outputs = [*shown, *[layout[:2] for layout in call.layouts[len(shown) :]]]
        return entry_point, [(*layout, dtype) for layout, dtype in zip(outputs, self._dtypes, strict=True)]

    def _run_on_views(self, values: Values) -> tuple[Tensor, ...]:
        results = _call_on_views(self._routine, values, None)
        return tuple(map(_to_tensor, results if type(results) is tuple else (results,)))


def _empty(device: Any, shape: Sequence[int], strides: Sequence[int], dtype: Any) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def is_direct(values: Values) -> bool:
    """Do the tensors hold their values, with nothing watching that must see the call as an operator?"""
    plain = all(
        type(x) in PLAIN and (x.is_cpu or x.is_cuda) if isinstance(x, torch.Tensor) else type(x) is int for x in values
    )
    return plain and not _modes() and not _is_tracing()


def plain(tensor: Tensor) -> Tensor:
    """A subclass that has let a call through to its memory is an ordinary tensor from there on."""
    return tensor if type(tensor) in PLAIN else tensor.as_subclass(torch.Tensor)


def find(routine: Routine, values: Values) -> TensorCall | None:
    """The cached call for values like these, if they are direct, and need no converting but by its `boxed`."""
    if _modes() or _is_tracing():
        return None
    calls: dict[tuple[Any, ...], TensorCall] = routine.derived("tensor calls", dict)
    found = calls.get(_key(values))
    if found:
        for position, least, greatest in found.limits:
            if not least <= values[position] <= greatest:
                return None
    return found


def prepare(routine: Routine, values: Values, given: Values = ()) -> TensorCall:
    """For values that are normalised and plain. `find` learns those `given` too, if they differ only by numbers."""
    calls: dict[tuple[Any, ...], TensorCall] = routine.derived("tensor calls", dict)
    changed = [n for n, x in enumerate(given) if x is not values[n] and not type(x) is type(values[n]) is int]
    are_numbers = all(type(given[n]) in (bool, int, float) and values[n].dtype in _ORDINARY for n in changed)
    if changed and are_numbers and (key := _key(given)) not in calls:
        calls[key] = TensorCall(routine, values, changed)
    return calls.get(key := _key(values)) or calls.setdefault(key, TensorCall(routine, values))


def _key(values: Values) -> tuple[Any, ...]:
    key: list[Any] = []
    for x in values:
        if type(x) in PLAIN:
            device = -1 if x.is_cpu else x.get_device() if x.is_cuda else None
            key += x.dtype, x.requires_grad, device, _has_storage(x) and not (x.is_neg() or x.is_conj() or x.is_nested)
        else:
            key.append(type(x))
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
