"""From an operator of `tcdsl.ops` straight to its kernel, for plain tensors.

run(_linear, _linear_outline, (x, w, None), ())   ->  what _linear(x, w, None) gives

An operator checks its arguments, views them with a formula's axes, calls the formula and views the result back. The
first call of each kind does all that, and is watched. If it came to one kernel on the tensors' own memory, later calls
with the same layouts are replays, and those with the same outline only work out their layouts. Whatever goes wrong
with one of them is left to the operator, which words it.

For autograd such a call is one node on the operator's own tensors. The views are made in its backward pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from operator import is_
from typing import Any, TypeAlias

import torch

from tcdsl.driver.options import Options, is_fast, still_chosen
from tcdsl.driver.routine import Routine
from tcdsl.interop.pytorch import eager, tf32
from tcdsl.interop.pytorch.autograd import apply
from tcdsl.interop.pytorch.replays import (
    Guard,
    Replay,
    Table,
    are_distinct,
    are_plain,
    is_observed,
    is_reshaped,
    rough_key,
)
from tcdsl.interop.pytorch.reverse import Reverse, Unsaved, Views
from tcdsl.interop.pytorch.tensors import Tensor, Values
from tcdsl.support.errors import Error
from tcdsl.support.lru import Lru

Shape: TypeAlias = tuple[int, ...]
Outline: TypeAlias = Callable[..., tuple[Hashable, Shape | None]]  # as `ops.formulas.operate` describes it
Seen: TypeAlias = tuple[Routine, Values, tuple[Tensor, ...]]  # a call of a formula, and its results

WATCHED: ContextVar[list[Seen] | None] = ContextVar("watched", default=None)

_SCALARS = frozenset([bool, int, float, str, type(None)])
_SEQUENCES = frozenset([tuple, list, torch.Size])
_INTEGERS = frozenset([int])
_NONE = frozenset([type(None)])
_is_autocast_enabled = torch.is_autocast_enabled
_is_grad_enabled = torch.is_grad_enabled
_is_inference_mode_enabled = torch.is_inference_mode_enabled
# A checkpoint's two runs must save tensors of the same shapes. Where PyTorch cannot tell of one, there may be one.
_saving_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: True)


@dataclass(slots=True)
class _Recorded:
    """A replay of a forward pass that saves values, and what its node needs."""

    replay: Replay
    reverse: Reverse
    unsaved: Unsaved
    shown: Sequence[Any]
    usual: tuple[Guard, Replay] | None = None  # the last backward pass that had only the first seed

    @staticmethod
    def of(replay: Replay, tensors: Values, output_shape: Shape | None) -> _Recorded | None:
        """`output_shape` is the formula's, if the result has another."""
        shapes: tuple[Any, ...] = tuple([x[0] if isinstance(x, tuple) else x for x in replay.layouts])
        recordings = replay.tensor_call.recordings
        if not (recording := recordings and recordings.find(shapes)):
            return None
        given = [(position, tensors[n].shape, shapes[position]) for n, position, _ in replay.sources]
        views = Views(tuple([view for view in given if view[1] != view[2]]), output_shape)
        forward = Replay(
            recording.tensor_call, replay.layouts, replay.addresses, replay.sources, replay.values, replay.shown
        )
        unsaved = recording.reverse.unsaved(replay.filled(tensors), views, replay.layouts)
        return _Recorded(forward, recording.reverse, unsaved, replay.shown)

    def run(self, tensors: Values) -> tuple[Tensor, ...] | None:
        replay, reverse = self.replay, self.reverse
        if _saving_hooks(False) or _is_inference_mode_enabled() or not (outputs := replay.run(tensors)):
            return None
        if reverse.seedable:  # autograd gives those outputs their node in place
            pick = (*replay.filled(tensors), *outputs).__getitem__
            call = self, map(pick, reverse.picked), tuple(map(outputs.__getitem__, reverse.seedable))
            _apply_node(call, *map(pick, reverse.needed))
        return outputs

    def gradients(self, options: Options, saved: Values, given: Values) -> Sequence[Tensor | None]:
        """`given` has a seed, or None, for each of the node's outputs."""
        is_usual = given[0] is not None and _NONE.issuperset(map(type, given[1:]))
        if self.usual and is_usual and not (_is_grad_enabled() or is_observed()) and rough_key(given[:1]):
            (fits, replay), tensors = self.usual, (*saved, given[0])
            if fits(*tensors) and (found := replay.run(tensors)):
                return found
        seeds: list[Tensor | None] = [None] * (self.reverse.seedable[-1] + 1)
        for position, seed in zip(self.reverse.seedable, given, strict=True):
            seeds[position] = seed
        gradients, settled = self.reverse.needed_gradients(apply, options, self.unsaved, saved, seeds)
        if is_usual and settled:
            self.usual = settled
        return gradients


class TcdslOperator(torch.autograd.Function):  # type: ignore[misc]
    """A call that has been run. Each input and output costs time, so it has only those that can have gradients."""

    @staticmethod
    def forward(
        ctx: Any, call: tuple[_Recorded, Iterable[Tensor], tuple[Tensor, ...]], *_: Tensor
    ) -> tuple[Tensor, ...]:
        recorded, saved, outputs = call
        ctx.call = recorded, still_chosen()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        recorded, options = ctx.call
        return None, *recorded.gradients(options, ctx.saved_tensors, seeds)


_apply_node = super(torch.autograd.Function, TcdslOperator).apply


class _Shortcut:
    """A formula's call in which all is settled but the layouts and addresses of the operator's tensors."""

    def __init__(self, first: Replay) -> None:
        self._first = first
        # Each has a tensor's position among the operator's, and then among the values.
        self._as_given: list[tuple[int, int, Shape]] = []  # with the axes of size 1 that are put before it
        self._reshaped: list[tuple[int, Shape]] = []  # only the former, and the shape that it must come in
        self._rows: tuple[int, Shape, Shape] | None = None  # the first tensor: a row's shape, and the strides
        self._result_rows: tuple[Shape, Shape] | None = None  # the result's and the formula's, if they differ

    def follow(self, tensors: Values, values: Values, leading: Shape | None, output: Tensor, result: Tensor) -> bool:
        """Find how each tensor was viewed, and the result. False if that may not hold at other sizes."""
        for n, position, _ in self._first.sources:
            x = values[position]
            ones = (1,) * (x.ndim - tensors[n].ndim)
            if x is tensors[n] or (leading is None and x.shape == (*ones, *tensors[n].shape)):
                self._as_given.append((n, position, ones))
            elif not (x.is_contiguous() and tensors[n].is_contiguous()):
                return False
            elif n == 0 and leading is not None:
                self._rows = position, tuple(x.shape[1:]), _row_major(x.shape)
            else:
                self._reshaped.append((n, tuple(tensors[n].shape)))
        if result is not output:
            if leading is None or not output.is_contiguous():
                return False
            self._result_rows = tuple(result.shape[len(leading) :]), tuple(output.shape[1:])
        return True

    def replay(self, tensors: Values, shapes: Sequence[Any], leading: Any) -> tuple[Replay, Shape | None] | None:
        """That for these shapes, and the shape of the formula's output if the result has another."""
        first = self._first
        layouts = list(first.layouts)
        for n, position, ones in self._as_given:
            layouts[position] = ones + shapes[n], ones + tensors[n].stride()
        for n, shape in self._reshaped:
            if shapes[n] != shape:
                return None
        if self._rows:
            position, row, strides = self._rows
            layouts[position] = (math.prod(leading), *row), strides
        shown, output_shape = [], None
        if self._result_rows:
            shape, output_shape = leading + self._result_rows[0], (math.prod(leading), *self._result_rows[1])
            shown.append((shape, _row_major(shape)))
        replay = Replay(first.tensor_call, tuple(layouts), first.addresses, first.sources, first.values, shown)
        return replay, output_shape


def _row_major(shape: Sequence[int]) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * (shape[axis] or 1)
    return tuple(strides)


# False for calls that have none.
_REPLAYS: Table[Replay | _Recorded | bool] = Table(256)
_SHORTCUTS: Lru[_Shortcut | bool] = Lru(256)


def run(operator: Callable[..., Tensor], outline: Outline | None, tensors: Values, options: Values) -> Tensor:
    present = [x for x in tensors if x is not None]
    if is_observed() or _is_autocast_enabled("cpu") or (rough := rough_key(present)) is None:
        return operator(*tensors, *options)
    kind: list[Any] = [operator, is_fast(), _is_grad_enabled()]
    if present[0].is_cuda:
        if _is_autocast_enabled("cuda"):
            return operator(*tensors, *options)
        kind += map(tf32.is_default, tf32.PRODUCTS)
    for option in options:  # with their types, as 1 would pass for True
        if type(option) in _SCALARS:
            kind += type(option), option
        elif type(option) in _SEQUENCES and _INTEGERS.issuperset(map(type, option)):
            kind.append(tuple(option))
        else:
            return operator(*tensors, *options)
    key = (*kind, *map(type, tensors), *rough)
    found: Replay | _Recorded | bool | None
    if entry := _REPLAYS.get(key, present):
        found = entry[1]
    else:
        if not are_plain(present):
            return operator(*tensors, *options)
        call = _Call(operator, tensors, options, key)
        if (found := call.by_outline(outline, kind) if outline else None) is None:
            return call.learn()
    try:
        if not isinstance(found, bool) and (outputs := found.run(tensors)):
            count = len(found.shown)
            return outputs[:count] if count > 1 else outputs[0]
    except Error:
        pass
    return operator(*tensors, *options)


class _Call:
    """One whose layouts are new."""

    def __init__(self, operator: Callable[..., Tensor], tensors: Values, options: Values, key: Hashable) -> None:
        self.operator, self.tensors, self.options, self.key = operator, tensors, options, key
        self.outline_key: Hashable = None
        self.leading: Shape | None = None

    def by_outline(self, outline: Outline, kind: list[Any]) -> Replay | _Recorded | None:
        shapes: list[Shape | None] = []
        for x in self.tensors:
            if x is None:
                shapes.append(None)
                kind.append(None)
            else:
                shapes.append(shape := tuple(x.shape))
                kind += x.dtype, x.get_device(), len(shape), x.is_contiguous(), x.requires_grad
        try:
            essentials, self.leading = outline(*shapes, *self.options)
        except (IndexError, TypeError):  # an argument is missing, or has too few axes
            return None
        if essentials is None:
            return None
        self.outline_key = (essentials, *kind)
        shortcut = _SHORTCUTS.get(self.outline_key)
        found = shortcut.replay(self.tensors, shapes, self.leading) if isinstance(shortcut, _Shortcut) else None
        chosen = found and self._with_node(*found)
        if chosen and _REPLAYS.has_come_before(self.key):
            self._keep(chosen)
        return chosen

    def _keep(self, found: Replay | _Recorded | bool) -> None:
        _REPLAYS.put(self.key, [x for x in self.tensors if x is not None], found)

    def _with_node(self, replay: Replay, output_shape: Shape | None) -> Replay | _Recorded | None:
        needs_grad = replay.tensor_call.requires_grad and _is_grad_enabled()
        return _Recorded.of(replay, self.tensors, output_shape) if needs_grad else replay

    def learn(self) -> Tensor:
        tensors = self.tensors
        if not are_distinct(tensors):
            return self.operator(*tensors, *self.options)
        seen: list[Seen] = []
        token = WATCHED.set(seen)
        try:
            result = self.operator(*tensors, *self.options)
        finally:
            WATCHED.reset(token)
        if len(seen) != 1 or not self._follow(*seen[0], result if type(result) is tuple else (result,)):
            self._keep(False)
        return result

    def _follow(self, routine: Routine, values: Values, outputs: tuple[Tensor, ...], results: Values) -> bool:
        """Only the first result may be a view of its output."""
        if len(outputs) != len(results) or not all(map(is_, outputs[1:], results[1:])):
            return False
        if not (tensor_call := eager.find(routine, values)):
            return False
        values, tensors, result = tensor_call.boxed(values), self.tensors, results[0]
        replay = Replay.of(tensor_call, tensors, values, outputs, results)
        # A gradient is viewed back by its shape alone.
        if not replay or not all(is_reshaped(tensors[n], values[position]) for n, position, _ in replay.sources):
            return False
        if self.outline_key is not None and len(results) == 1:
            shortcut = _Shortcut(replay)
            is_followed = shortcut.follow(tensors, values, self.leading, outputs[0], result)
            _SHORTCUTS.put(self.outline_key, is_followed and shortcut)
        if found := self._with_node(replay, None if result is outputs[0] else tuple(outputs[0].shape)):
            self._keep(found)
        return True
