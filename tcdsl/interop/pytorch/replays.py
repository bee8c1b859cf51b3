"""A kernel's call on views of some tensors, to be repeated on others of the very same types, shapes and strides.

replay = Replay.of(tensor_call, [x, w], values=[x.view(6, 4), w, 2], outputs=[y], results=[y.view(2, 3, 5)])
replay.run([x2, w2])   ->  (y2,), of shape (2, 3, 5)

Checks, views and look-ups cost more than a small kernel, above all when a large one has just emptied the caches.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import torch
from torch.autograd import forward_ad

from tcdsl.driver.signature import Layouts
from tcdsl.interop.pytorch.eager import PLAIN, Layout, Settled, TensorCall, empty_on_cpu
from tcdsl.interop.pytorch.tensors import Tensor, Values
from tcdsl.support.lru import Lru

T = TypeVar("T")
Guard: TypeAlias = Callable[..., bool]  # whether tensors are like those of an entry

_MAX_ALIKE = 8  # entries with one key
_Guards = torch._C._dynamo.guards.TensorGuards
_PLAIN = frozenset(PLAIN)
_numel = torch.Tensor.numel
_strides = torch.Tensor.stride
_has_storage = torch._C._has_storage
_in_transform = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing
_modes = torch._C._len_torch_dispatch_stack


def is_observed() -> bool:
    """Whether a mode, a tracer or a transform has to see each step of a call."""
    return bool(_modes() or _is_tracing() or _in_transform() or forward_ad._current_level >= 0)


def are_plain(tensors: Values) -> bool:
    """Whether they hold their own values."""
    for x in tensors:  # a generator would cost more
        if not (type(x) in PLAIN and (x.is_cpu or x.is_cuda) and _has_storage(x)):
            return False
        if x.is_neg() or x.is_conj() or x.is_nested:
            return False
    return True


def rough_key(tensors: Values) -> list[Any] | None:
    """None for tensors that no guard may see: one without strides, as a nested one is, would abort the process."""
    key: list[Any] = []
    try:
        for x in tensors:  # which costs less than three maps
            if type(x) not in _PLAIN:
                return None
            key += _numel(x), _strides(x)
    except RuntimeError:
        return None
    return key


class Table(Generic[T]):
    """Finds an entry by a key that includes `rough_key`, and then by all that a call can see of its tensors.

    PyTorch's own guards compare all that in one call.
    """

    def __init__(self, capacity: int) -> None:
        self._entries: Lru[list[tuple[Guard, T]]] = Lru(capacity)
        self._seen: set[int] = set()  # the hashes of keys; in a stream of sizes, most never come again

    def get(self, key: Hashable, tensors: Values) -> tuple[Guard, T] | None:
        for entry in self._entries.get(key) or ():
            if entry[0](*tensors):
                return entry
        return None

    def has_come_before(self, key: Hashable) -> bool:
        if (mark := hash(key)) in self._seen:
            return True
        if len(self._seen) >= self._entries.capacity:
            self._seen.clear()
        self._seen.add(mark)
        return False

    def put(self, key: Hashable, tensors: Values, found: T) -> None:
        """The tensors are plain, and are not kept. No guard lets one tensor stand in two places."""
        if len(set(map(id, tensors))) == len(tensors):
            fits = _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
            entries = self._entries.put(key, [])
            entries[:] = (fits, found), *entries[: _MAX_ALIKE - 1]


def _layouts(values: Values) -> list[Any]:
    return [x if type(x) is int else (tuple(x.shape), x.stride()) for x in values]


def are_distinct(tensors: Values) -> bool:
    """Whether their addresses tell them apart. Only then can a replay be learnt from them."""
    addresses = [x.data_ptr() for x in tensors if x is not None]
    return 0 not in addresses and len(set(addresses)) == len(addresses)


def _sources(tensors: Values, values: Values) -> list[tuple[int, int, int]] | None:
    """None if a tensor was copied on the way."""
    owners = {x.data_ptr(): n for n, x in enumerate(tensors) if x is not None}
    arrays = [(position, x.data_ptr()) for position, x in enumerate(values) if type(x) is not int]
    found = [(owners[address], position, slot) for slot, (position, address) in enumerate(arrays) if address in owners]
    return found if len({n for n, _, _ in found}) == len(owners) else None


def is_reshaped(x: Tensor, view: Tensor) -> bool:
    """Whether `view` is what `x.view(view.shape)` gives, and hands a gradient back as that would."""
    if view is x:
        return True
    runs = _runs(x)
    steps = {stride for _, stride in runs if stride}
    may_be_permuted = x.requires_grad and len(steps) < len(runs)  # as the axes of an expanded tensor can be, unseen
    return view.data_ptr() == x.data_ptr() and _runs(view) == runs and not may_be_permuted


def _runs(x: Tensor) -> list[tuple[int, int]]:
    """The size and stride of each axis, with neighbours merged where they run on in memory."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(x.shape, x.stride(), strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size != 1:
            runs.append((size, stride))
    return runs


@dataclass(slots=True)
class Replay:
    tensor_call: TensorCall
    layouts: Layouts
    addresses: list[int]  # those of the constants are right
    sources: Sequence[tuple[int, int, int]]  # a tensor's position, that of its value, and that of its address
    values: Values  # the constants, and None for each of the tensors
    shown: Sequence[Layout]  # what the first few outputs are returned as
    has_run: bool = False
    settled: Settled | None = None

    @staticmethod
    def of(tensor_call: TensorCall, tensors: Values, values: Values, outputs: Values, results: Values) -> Replay | None:
        """From a call on `values`, whose `outputs` were returned as `results`. None if anything was copied."""
        if (sources := _sources(tensors, values)) is None or not all(map(is_reshaped, outputs, results)):
            return None
        addresses = [x.data_ptr() for x in values if type(x) is not int]
        taken = {position for _, position, _ in sources}
        constants = [None if position in taken else x for position, x in enumerate(values)]
        # On a GPU, a constant belongs to the stream, or the CUDA graph, that made it. A placeholder is never read.
        if any(getattr(x, "is_cuda", False) and tensor_call.reads(position) for position, x in enumerate(constants)):
            return None
        return Replay(tensor_call, tuple(_layouts(values)), addresses, sources, constants, _layouts(results))

    def filled(self, tensors: Values) -> list[Any]:
        """The values, with these tensors as they are in place of their views."""
        values = list(self.values)
        for n, position, _ in self.sources:
            values[position] = tensors[n]
        return values

    def run(self, tensors: Values) -> tuple[Tensor, ...] | None:
        """None if the tensors' addresses will not do."""
        addresses = self.addresses.copy()
        for n, _, slot in self.sources:
            addresses[slot] = tensors[n].data_ptr()
        if self.settled and 0 not in addresses:
            entry_point, specs = self.settled
            outputs: tuple[Tensor, ...] = ()
            try:
                for shape, strides, dtype in specs:
                    outputs += (output := empty_on_cpu(shape, strides, dtype),)
                    addresses.append(output.data_ptr())
            except RuntimeError:  # out of memory, which `launch` words
                return None
            entry_point(addresses)
            return outputs
        if self.has_run:
            self.settled = self.tensor_call.settled(self.layouts, self.shown)
        self.has_run = True
        return self.tensor_call.launch(self.layouts, addresses, self.shown)
