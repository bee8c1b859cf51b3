"""Reverse mode for one call: which tensors autograd saves in the forward pass, and the gradients from them.

reverse = reverse_of(f, [x, w], needs=(True, False))
reverse.save(ctx, [x, w], results)               results of reverse.forward
reverse.gradients(apply, ctx, [d_y])        ->   [d_x, None]
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tcdsl.driver.derived import Chosen
from tcdsl.driver.options import still_chosen, under
from tcdsl.driver.routine import Routine
from tcdsl.driver.split import Shapes, Split, dependent, second_order, split, split_at_outputs
from tcdsl.interop.pytorch.batching import Apply
from tcdsl.interop.pytorch.constants import placeholder
from tcdsl.interop.pytorch.tensors import Tensor, Values, inputs_of, num_of


def floating(routine: Routine, values: Values) -> list[int]:
    """The positions of the outputs whose type can have a derivative."""
    definition = routine.definition
    tensors = routine.origin.bound(num_of(routine, values)).tensors
    return [n for n, name in enumerate(definition.outputs) if tensors[name].type.is_float]


def reverse_of(routine: Routine, values: Values, needs: tuple[bool, ...], shapes: Shapes | None = None) -> Reverse:
    """`needs` marks the values that require grad. With `shapes`, the routine has yet to run, and may save more."""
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
        self._routine = self.forward = routine
        self._kept: Sequence[int] = ()
        self._saved: Sequence[int] = ()
        self._seedable: Sequence[int] = ()
        if parts:
            self.forward, self._saved = parts.forward, parts.saved
            self._seedable, self._kept = second_order(parts, inputs_of(parts.forward, needs))
        self.saves_first_result = 0 in self._saved
        self._constants = [n for n in range(len(self.forward.definition.outputs)) if n not in self._seedable]
        self._picked = [*self._kept, *[len(needs) + n for n in self._saved]]  # among the values, then the results
        others = [(n, p) for n, p in enumerate(routine.definition.parameters) if parts and n not in self._kept]
        self._statics = [n for n, p in others if p.static]
        self._unread = [n for n, p in others if not p.static]

    def suits(self, shapes: Shapes) -> bool:
        """Would a call with these shapes save the same values?"""
        return not self._parts or split(self._routine, shapes, self._wrt, self._of) is self._parts

    def save(self, ctx: Any, values: Values, results: Sequence[Tensor], marks: bool = True) -> None:
        """`marks` the results that need no grad, which would stop their tangents too."""
        arguments: list[Any] = [None] * len(values)
        ctx.reverse, ctx.options, ctx.arguments = self, still_chosen(), arguments
        for position in self._statics:
            arguments[position] = values[position]
        for position in self._unread:
            x = values[position]
            arguments[position] = x.device, x.dtype, x.shape, x.stride()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*map([*values, *results].__getitem__, self._picked))
        if self._constants and marks:
            ctx.mark_non_differentiable(*map(results.__getitem__, self._constants))

    def gradients(self, apply: Apply, ctx: Any, seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        parts, seeded = self._parts, tuple([n for n in self._seedable if seeds[n] is not None])
        if not (parts and seeded):
            return [None] * len(self.needs)
        tensors, values = ctx.saved_tensors, ctx.arguments.copy()
        for position in self._unread:
            values[position] = placeholder(*values[position])
        for position, tensor in zip(self._kept, tensors, strict=False):
            values[position] = tensor
        saved = tensors[len(self._kept) :]
        if seeded != parts.seeded:  # Zeros for the absent seeds would cost time, and turn an infinite slope into NaN.
            parts = self._parts_for(seeded)
            saved = [saved[self._saved.index(n)] for n in parts.saved]
        gradients = iter(under(ctx.options, apply, parts.backward, [*values, *saved, *[seeds[n] for n in seeded]]))
        return [next(gradients) if needed else None for needed in self.needs]

    def _parts_for(self, seeded: Sequence[int]) -> Split:
        outputs, wrt = self.forward.definition.outputs, inputs_of(self.forward, self.needs)
        parts = split_at_outputs(self.forward, wrt, [outputs[n] for n in seeded], [outputs[n] for n in self._saved])
        if not set(parts.read) <= set(self._kept):
            raise AssertionError(f"a part of the gradient of {self.forward.definition.name} reads more than the whole")
        return parts
