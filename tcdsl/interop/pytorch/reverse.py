"""Reverse mode for one call: which tensors autograd saves in the forward pass, and the gradients from them.

reverse = Reverse(f, [x, w], needs=(True, False))
reverse.save(ctx, [x, w], results)               results of reverse.forward
reverse.gradients(apply, ctx, [d_y])        ->   [d_x, None]
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tcdsl.driver.routine import Routine
from tcdsl.driver.split import Shapes, Split, dependent, second_order, split, split_at_outputs
from tcdsl.interop.pytorch.batching import Apply
from tcdsl.interop.pytorch.tensors import Tensor, Values, inputs_of, num_of
from tcdsl.runtime.arrays import placeholder_strides


def floating(routine: Routine, values: Values) -> list[int]:
    """The positions of the outputs whose type can have a derivative."""
    definition = routine.definition
    tensors = routine.origin.bound(num_of(routine, values)).tensors
    return [n for n, name in enumerate(definition.outputs) if tensors[name].type.is_float]


class Reverse:
    """For calls with these shapes and strides, in which the arguments that `needs` marks require grad."""

    def __init__(self, routine: Routine, values: Values, needs: tuple[bool, ...], shapes: Shapes | None = None) -> None:
        """With `shapes`, the routine has yet to run, and `forward` may return more than it does."""
        self.needs = needs
        self.forward = routine
        self._parts: Split | None = None
        self._kept: Sequence[int] = ()
        self._saved: Sequence[int] = ()
        self._seedable: Sequence[int] = ()
        wrt, outputs = inputs_of(routine, needs), routine.definition.outputs
        reached = dependent(routine, wrt) if wrt else []
        of = tuple([outputs[n] for n in reached if n in floating(routine, values)])
        if of:
            parts = split_at_outputs(routine, wrt, of) if shapes is None else split(routine, shapes, wrt, of)
            self._parts, self.forward, self._saved = parts, parts.forward, parts.saved
            self._seedable, self._kept = second_order(parts, inputs_of(parts.forward, needs))
        self._constants = [n for n in range(len(self.forward.definition.outputs)) if n not in self._seedable]
        self._picked = [*self._kept, *[len(values) + n for n in self._saved]]  # among the values, then the results
        self._arguments = [None if isinstance(x, torch.Tensor) else x for x in values]
        self._unread = [
            (position, x.shape, placeholder_strides(x.shape, x.stride()), x.dtype, x.device)
            for position, x in enumerate(values)
            if self._parts and isinstance(x, torch.Tensor) and position not in self._kept
        ]

    def keep_placeholders(self) -> None:
        """For one that serves many calls."""
        self._arguments, self._unread = self._with_placeholders(), []

    def _with_placeholders(self) -> list[Any]:
        values = self._arguments.copy()
        for position, shape, strides, dtype, device in self._unread:
            values[position] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return values

    def save(self, ctx: Any, values: Values, results: Sequence[Tensor], marks: bool = True) -> None:
        """`marks` the results that need no grad, which would stop their tangents too."""
        ctx.reverse = self
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*map([*values, *results].__getitem__, self._picked))
        if self._constants and marks:
            ctx.mark_non_differentiable(*map(results.__getitem__, self._constants))

    def gradients(self, apply: Apply, ctx: Any, seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        parts, seeded = self._parts, tuple([n for n in self._seedable if seeds[n] is not None])
        if not (parts and seeded):
            return [None] * len(self.needs)
        tensors, values = ctx.saved_tensors, self._with_placeholders()
        for position, tensor in zip(self._kept, tensors, strict=False):
            values[position] = tensor
        saved = tensors[len(self._kept) :]
        if seeded != parts.seeded:  # Zeros for the absent seeds would cost time, and turn an infinite slope into NaN.
            parts = self._parts_for(seeded)
            saved = [saved[self._saved.index(n)] for n in parts.saved]
        gradients = iter(apply(parts.backward, [*values, *saved, *[seeds[n] for n in seeded]]))
        return [next(gradients) if needed else None for needed in self.needs]

    def _parts_for(self, seeded: Sequence[int]) -> Split:
        outputs, wrt = self.forward.definition.outputs, inputs_of(self.forward, self.needs)
        parts = split_at_outputs(self.forward, wrt, [outputs[n] for n in seeded], [outputs[n] for n in self._saved])
        if not set(parts.read) <= set(self._kept):
            raise AssertionError(f"a part of the gradient of {self.forward.definition.name} reads more than the whole")
        return parts
