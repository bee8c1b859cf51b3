"""From an operator of `tcdsl.ops` straight to its kernel, for plain tensors on the CPU.

run(_linear, _linear_outline, (x, w, None), ())   ->  what _linear(x, w, None) gives

An operator checks its arguments, views them with a formula's axes, calls the formula and views the result back. The
first call of each kind does all that, and is watched. If it came to one kernel on the tensors' own memory, later calls
of that kind only work out the layouts. Whatever goes wrong with one of them is left to the operator, which words it.

For autograd such a call is one node on the operator's own tensors. The views are made in its backward pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch

from tcdsl.driver.options import is_fast
from tcdsl.driver.routine import Routine
from tcdsl.interop.pytorch import eager
from tcdsl.interop.pytorch.autograd import apply, is_transformed
from tcdsl.interop.pytorch.tensors import Tensor, Values
from tcdsl.support.errors import Error
from tcdsl.support.lru import Lru

Shape: TypeAlias = tuple[int, ...]
Outline: TypeAlias = Callable[..., tuple[Hashable, Shape | None]]  # as `ops.formulas.operate` describes it
Seen: TypeAlias = tuple[Routine, Values, tuple[Tensor, ...]]  # a call of a formula, and its results

WATCHED: ContextVar[list[Seen] | None] = ContextVar("watched", default=None)

_SCALARS = frozenset([bool, int, float, type(None)])
_SEQUENCES = frozenset([tuple, list, torch.Size])
_PLAIN = eager.PLAIN
_has_storage = torch._C._has_storage
_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing
_is_autocast_enabled = torch.is_autocast_enabled
_is_grad_enabled = torch.is_grad_enabled
# A checkpoint's two runs must save tensors of the same shapes. Where PyTorch cannot tell of one, there may be one.
_saving_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: True)


class _Shortcut:
    """A formula's call in which all is settled but the layouts and addresses of the operator's tensors."""

    def __init__(self, tensor_call: eager.TensorCall, values: Values) -> None:
        self._tensor_call = tensor_call
        self._layouts: list[Any] = [x if type(x) is int else (tuple(x.shape), x.stride()) for x in values]
        self._addresses = [x.data_ptr() for x in values if type(x) is not int]
        self._values = list(values)  # the constants, and None for each of the operator's tensors
        # Each has a tensor's position among the operator's, then among the values, then among the addresses.
        self._sources: list[tuple[int, int]] = []
        self._as_given: list[tuple[int, int, int, Shape]] = []  # with the axes of size 1 that are put before it
        self._reshaped: list[tuple[int, int, int, Shape]] = []  # with the shape that it must come in
        self._rows: tuple[int, int, Shape, Shape] | None = None  # the first tensor: a row's shape, and the strides
        self._result_row: Shape | None = None  # if the result is not in the formula's shape
        self._output_row: Shape = ()

    def follow(self, tensors: Values, values: Values, leading: Shape | None, output: Tensor, result: Tensor) -> bool:
        """Find where each tensor went, and where the result came from. False if any was copied on the way."""
        sources = {x.data_ptr(): n for n, x in enumerate(tensors) if x is not None}
        arrays = [(position, x) for position, x in enumerate(values) if type(x) is not int]
        for slot, (position, x) in enumerate(arrays):
            n = sources.pop(x.data_ptr(), None)
            if n is None:
                continue
            self._values[position] = None
            self._sources.append((n, position))
            ones = (1,) * (x.ndim - tensors[n].ndim)
            if x is tensors[n] or (leading is None and x.shape == (*ones, *tensors[n].shape)):
                self._as_given.append((n, position, slot, ones))
            elif not (x.is_contiguous() and tensors[n].is_contiguous() and x.numel() == tensors[n].numel()):
                return False
            elif n == 0 and leading is not None:
                row = tuple(x.shape[1:])
                self._rows = position, slot, row, tuple([math.prod(row[axis:]) for axis in range(x.ndim)])
            else:
                self._reshaped.append((n, position, slot, tuple(tensors[n].shape)))
        if result is not output:
            if leading is None or result.data_ptr() != output.data_ptr() or not output.is_contiguous():
                return False
            self._result_row, self._output_row = tuple(result.shape[len(leading) :]), tuple(output.shape[1:])
        return not sources

    def run(self, tensors: Values, shapes: Sequence[Any], leading: Any, needs_grad: bool) -> Tensor | None:
        layouts, addresses = self._layouts.copy(), self._addresses.copy()
        for n, position, slot, ones in self._as_given:
            x = tensors[n]
            layouts[position], addresses[slot] = (ones + shapes[n], ones + x.stride()), x.data_ptr()
        for n, _, slot, shape in self._reshaped:
            if shapes[n] != shape:
                return None
            addresses[slot] = tensors[n].data_ptr()
        if self._rows:
            position, slot, row, strides = self._rows
            layouts[position], addresses[slot] = ((math.prod(leading), *row), strides), tensors[0].data_ptr()
        result_shape = None if self._result_row is None else leading + self._result_row
        try:
            if needs_grad:
                return self._record(tensors, tuple(layouts), addresses, result_shape)
            outputs = self._tensor_call.launch(tuple(layouts), addresses, result_shape)
        except Error:
            return None
        return outputs and outputs[0]

    def _record(self, tensors: Values, layouts: Any, addresses: list[int], result_shape: Shape | None) -> Tensor | None:
        shapes = tuple([x if type(x) is int else x[0] for x in layouts])
        recordings = self._tensor_call.recordings
        recording = recordings and recordings.find(shapes)
        if not recording or (result_shape is not None and recording.reverse.saves_first_result):
            return None
        if not (outputs := recording.tensor_call.launch(layouts, addresses, result_shape)):
            return None
        values, viewed = self._values.copy(), []
        for n, position in self._sources:
            values[position] = x = tensors[n]
            if (given := x.shape) != shapes[position]:
                viewed.append((position, given, shapes[position]))
        seed_shape = None if result_shape is None else (-1, *self._output_row)
        return _apply_node((recording.reverse, outputs, viewed, seed_shape), *values)[0]


class TcdslOperator(torch.autograd.Function):  # type: ignore[misc]
    """A call that has been run. `viewed` has a value's position, its shape, and the shape that the formula took."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *values: Any) -> tuple[Tensor, ...]:
        reverse, outputs, ctx.viewed, ctx.seed_shape = call
        reverse.save(ctx, values, outputs)
        return outputs  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, seed: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        def apply_to_views(routine: Routine, given: Values) -> tuple[Tensor, ...]:
            values = list(given)
            for position, _, shape in ctx.viewed:
                values[position] = values[position].reshape(*shape)
            return apply(routine, values)

        if seed is not None and ctx.seed_shape is not None:
            seed = seed.reshape(*ctx.seed_shape)
        gradients = ctx.reverse.gradients(apply_to_views, ctx, (seed, *others))
        for position, shape, _ in ctx.viewed:
            if gradients[position] is not None:
                gradients[position] = gradients[position].reshape(shape)
        return None, *gradients


_apply_node = super(torch.autograd.Function, TcdslOperator).apply


_SHORTCUTS: Lru[_Shortcut | bool] = Lru(256)  # False for a kind of call that has none


def run(operator: Callable[..., Tensor], outline: Outline, tensors: Values, options: Values) -> Tensor:
    if _modes() or _is_tracing() or is_transformed() or _is_autocast_enabled("cpu"):
        return operator(*tensors, *options)
    kind: list[Any] = [operator, is_fast()]
    shapes: list[Shape | None] = []
    is_grad_enabled, needs_grad = _is_grad_enabled(), False
    for x in tensors:
        if x is None:
            kind.append(None)
            shapes.append(None)
        elif type(x) in _PLAIN and x.is_cpu and _has_storage(x) and not (x.is_neg() or x.is_nested):
            shapes.append(shape := tuple(x.shape))
            kind += x.dtype, len(shape), x.is_contiguous(), (needs := is_grad_enabled and x.requires_grad)
            needs_grad |= needs
        else:
            return operator(*tensors, *options)
    if needs_grad and (_saving_hooks(False) or torch.is_inference_mode_enabled()):
        return operator(*tensors, *options)
    for option in options:  # with their types, as 1 would pass for True
        if type(option) in _SCALARS:
            kind += type(option), option
        elif type(option) in _SEQUENCES and set(map(type, option)) == {int}:
            kind.append(tuple(option))
        else:
            return operator(*tensors, *options)
    try:
        essentials, leading = outline(*shapes, *options)
    except (IndexError, TypeError):  # an argument is missing, or has too few axes
        essentials = None
    if essentials is None:
        return operator(*tensors, *options)
    key = (essentials, *kind)
    shortcut = _SHORTCUTS.get(key)
    if shortcut is None:
        return _learn(key, operator, tensors, options, leading)
    result = None if isinstance(shortcut, bool) else shortcut.run(tensors, shapes, leading, needs_grad)
    return operator(*tensors, *options) if result is None else result


def _learn(key: Hashable, operator: Callable[..., Tensor], tensors: Values, options: Values, leading: Any) -> Tensor:
    addresses = [x.data_ptr() for x in tensors if x is not None]
    if 0 in addresses or len(set(addresses)) < len(addresses):  # they could not be told apart
        return operator(*tensors, *options)
    seen: list[Seen] = []
    token = WATCHED.set(seen)
    try:
        result = operator(*tensors, *options)
    finally:
        WATCHED.reset(token)
    shortcut = None
    if len(seen) == 1:
        routine, values, (output,) = seen[0]
        if tensor_call := eager.find(routine, values):
            values = tensor_call.boxed(values)
            shortcut = _Shortcut(tensor_call, values)
            if not shortcut.follow(tensors, values, leading, output, result):
                shortcut = None
    _SHORTCUTS.put(key, shortcut or False)
    return result
