"""Reverse mode for one call: which tensors autograd saves in the forward pass, and the gradients from them.

reverse = reverse_of(f, [x, w], needs=(True, False))
reverse.save(ctx, [x, w], results)               results of reverse.forward
reverse.gradients(apply, ctx, [d_y])        ->   [d_x, None]
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from tcdsl.driver.derived import Chosen, differentiable
from tcdsl.driver.options import Options, still_chosen, under
from tcdsl.driver.routine import Routine
from tcdsl.driver.split import Shapes, Split, dependent, second_order, split, split_at_outputs
from tcdsl.interop.pytorch import eager
from tcdsl.interop.pytorch.batching import Apply
from tcdsl.interop.pytorch.constants import placeholder
from tcdsl.interop.pytorch.replays import Guard, Replay, Table, are_distinct, are_plain, is_observed, rough_key
from tcdsl.interop.pytorch.tensors import Tensor, Values, inputs_of, num_of

_is_grad_enabled = torch.is_grad_enabled


class Views(NamedTuple):
    """Where a node's tensors have other shapes than the routine's."""

    values: tuple[tuple[int, tuple[int, ...], tuple[int, ...]], ...] = ()  # a position, the node's shape and the other
    first_result: tuple[int, ...] | None = None  # the routine's shape


_NO_VIEWS = Views()
# What a backward pass needs besides tensors: for each value, a static scalar or the layout of an unread array.
Unsaved: TypeAlias = tuple[tuple[Any, ...], Views]


def floating(routine: Routine, values: Values) -> list[int]:
    """The positions of the outputs whose type can have a derivative."""
    definition = routine.definition
    tensors = routine.origin.bound(num_of(routine, values)).tensors
    return [n for n, name in enumerate(definition.outputs) if tensors[name].type.is_float]


def reverse_of(routine: Routine, values: Values, needs: tuple[bool, ...], shapes: Shapes | None = None) -> Reverse:
    """`needs` marks the values that require grad. With `shapes`, the routine has yet to run, and may save more."""
    routine = differentiable(routine, num_of(routine, values))
    wrt, outputs = inputs_of(routine, needs), routine.definition.outputs
    reached = dependent(routine, wrt) if wrt else []
    of = tuple([outputs[n] for n in reached if n in floating(routine, values)])
    parts = None
    if of:
        parts = split_at_outputs(routine, wrt, of) if shapes is None else split(routine, shapes, wrt, of)
    return routine.derived(("reverse", needs, of, parts), lambda: Reverse(routine, needs, wrt, of, parts))


class Reverse:
    """For the calls, of any shapes, that are split into these `parts`. `forward` may return more than the routine."""

    def __init__(self, routine: Routine, needs: tuple[bool, ...], wrt: Chosen, of: Chosen, parts: Split | None) -> None:
        self.needs, self._wrt, self._of, self._parts = needs, wrt, of, parts
        self.needed = [n for n, needed in enumerate(needs) if needed]
        self._routine = self.forward = routine
        self._kept: Sequence[int] = ()
        self._saved: Sequence[int] = ()
        self.seedable: Sequence[int] = ()
        if parts:
            self.forward, self._saved = parts.forward, parts.saved
            self.seedable, self._kept = second_order(parts, inputs_of(parts.forward, needs))
        self._replays: Table[Replay | bool] = Table(64)  # of backward passes; False for those that have none
        self._constants = [n for n in range(len(self.forward.definition.outputs)) if n not in self.seedable]
        self.picked = [*self._kept, *[len(needs) + n for n in self._saved]]  # among the values, then the results
        others = [(n, p) for n, p in enumerate(routine.definition.parameters) if parts and n not in self._kept]
        self._statics = [n for n, p in others if p.static]
        self._unread = [n for n, p in others if not p.static]

    def suits(self, shapes: Shapes) -> bool:
        """Would a call with these shapes save the same values?"""
        return not self._parts or split(self._routine, shapes, self._wrt, self._of) is self._parts

    def unsaved(self, values: Values, views: Views = _NO_VIEWS, layouts: Sequence[Any] = ()) -> Unsaved:
        """With `views`, the routine's `layouts` are needed too."""
        arguments: list[Any] = [None] * len(values)
        for position in self._statics:
            arguments[position] = values[position]
        for position in self._unread:
            x = values[position]
            arguments[position] = x.device, x.dtype, *(layouts[position] if layouts else (x.shape, x.stride()))
        return tuple(arguments), views

    def save(self, ctx: Any, values: Values, results: Sequence[Tensor], marks: bool = True) -> None:
        """`marks` the results that need no grad, which would stop their tangents too."""
        ctx.reverse, ctx.call = self, (still_chosen(), self.unsaved(values))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*map([*values, *results].__getitem__, self.picked))
        if self._constants and marks:
            ctx.mark_non_differentiable(*map(results.__getitem__, self._constants))

    def gradients(self, apply: Apply, ctx: Any, seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        options, unsaved = ctx.call
        saved = ctx.saved_tensors  # only once, as a checkpoint insists
        found, _ = self.needed_gradients(apply, options, unsaved, saved, seeds)
        gradients: list[Tensor | None] = [None] * len(self.needs)
        for position, gradient in zip(self.needed, found, strict=True):
            gradients[position] = gradient
        return gradients

    def needed_gradients(
        self, apply: Apply, options: Options, unsaved: Unsaved, saved: Values, seeds: Values
    ) -> tuple[Sequence[Tensor | None], tuple[Guard, Replay] | None]:
        """Those at `needed`; and if a settled replay gave them, that, which takes `saved` and the seeds present."""
        tensors = [*saved, *[seed for seed in seeds if seed is not None]]
        key = entry = None
        if not (_is_grad_enabled() or is_observed()) and (rough := rough_key(tensors)):
            entry = self._replays.get(key := (unsaved, tensors[0].is_cuda, *map(type, seeds), *rough), tensors)
        if entry and isinstance(replay := entry[1], Replay):
            found = replay.run(tensors) if replay.settled else under(options, replay.run, tensors)
            if found:
                return found, (entry[0], replay) if replay.settled else None
        if not (self._parts and (seeded := tuple([n for n in self.seedable if seeds[n] is not None]))):
            return [None] * len(self.needed), None
        routine, values = self._backward_call(unsaved[0], unsaved[1], saved, seeds, seeded)
        outputs = under(options, apply, routine, values)
        found = self._viewed_back(outputs, unsaved[1])
        is_wanted = key and entry is None and self._replays.has_come_before(key) and are_plain(tensors)
        if is_wanted and are_distinct(tensors) and (tensor_call := eager.find(routine, values)):
            self._replays.put(key, tensors, Replay.of(tensor_call, tensors, values, outputs, found) or False)
        return found, None

    def _backward_call(
        self, arguments: Values, views: Views, tensors: Values, seeds: Values, seeded: tuple[int, ...]
    ) -> tuple[Routine, list[Any]]:
        values = list(arguments)
        for position in self._unread:
            values[position] = placeholder(*values[position])
        shapes = {position: shape for position, _, shape in views.values}
        for position, tensor in zip(self._kept, tensors, strict=False):
            values[position] = tensor.reshape(shapes[position]) if position in shapes else tensor
        # Zeros for the absent seeds would cost time, and turn an infinite slope into NaN.
        parts = self._parts if self._parts and seeded == self._parts.seeded else self._parts_for(seeded)
        saved = dict(zip(self._saved, tensors[len(self._kept) :], strict=True))
        for n, x in [*[(n, saved[n]) for n in parts.saved], *[(n, seeds[n]) for n in seeded]]:
            values.append(x if n or views.first_result is None else x.reshape(*views.first_result))
        return parts.backward, values

    def _viewed_back(self, gradients: tuple[Tensor, ...], views: Views) -> tuple[Tensor, ...]:
        if not views.values:
            return gradients
        shapes = {position: shape for position, shape, _ in views.values}
        pairs = zip(self.needed, gradients, strict=True)
        return tuple([x.reshape(shapes[n]) if n in shapes else x for n, x in pairs])

    def _parts_for(self, seeded: Sequence[int]) -> Split:
        outputs, wrt = self.forward.definition.outputs, inputs_of(self.forward, self.needs)
        parts = split_at_outputs(self.forward, wrt, [outputs[n] for n in seeded], [outputs[n] for n in self._saved])
        if not set(parts.read) <= set(self._kept):
            raise AssertionError(f"a part of the gradient of {self.forward.definition.name} reads more than the whole")
        return parts
