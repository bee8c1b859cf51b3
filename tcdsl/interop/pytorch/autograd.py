"""A call as a node of PyTorch's autograd, and under the transforms of `torch.func`.

apply(f, [x, w, 2])   ->  (y,), which has a grad_fn if x or w requires grad

The backward pass is another Function that goes through `apply`, so it can be differentiated in turn. The values
that the forward pass saves are further outputs of its node, which is how a second derivative reaches them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from tcdsl.api.function import Function
from tcdsl.api.gradient import grad, jvp
from tcdsl.api.split import Split, split
from tcdsl.errors import BoundsError, DivisionError
from tcdsl.interop.pytorch import batching, custom_op, eager
from tcdsl.interop.pytorch.shapes import empty_results, examples
from tcdsl.interop.pytorch.tensors import Tensor, Values, normalise, num_of, with_boxed_scalars
from tcdsl.runtime.arrays import dimension_order

_in_transform = torch._C._are_functorch_transforms_active
_is_grad_enabled = torch.is_grad_enabled


def is_transformed() -> bool:
    """Is a `torch.func` transform or forward-mode differentiation under way?"""
    return bool(_in_transform() or forward_ad._current_level >= 0)


def apply(function: Function, values: Values) -> tuple[Tensor, ...]:
    transformed = is_transformed()
    boxed = values if transformed else with_boxed_scalars(function, values)
    launch = None if transformed else eager.find(function, boxed)
    if launch is not None:
        values = boxed
    else:
        values = normalise(function, values)
        if batching.has_old_batches(values):
            return batching.over_old_batches(apply, function, values)
        if transformed:
            return _Recording(function, values, keeps_all=True).record(TcdslTransformable.apply, values)
        if not eager.is_direct(values):
            if _is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values):
                return _Recording(function, values).record(TcdslCall.apply, values)
            return custom_op.call(function, values)
        launch = eager.prepare(function, values)
    if not (launch.requires_grad and _is_grad_enabled()):
        return launch.run(values)
    recording: _Recording | None = launch.recording
    if recording is None:
        recording = _Recording(function, values)
        recording.launch = eager.prepare(recording.forward, values)
        launch.recording = recording
    return recording.record(_apply_node, values)


class _Recording:
    """How calls with these shapes, and these arguments requiring grad, are run and differentiated."""

    def __init__(self, function: Function, values: Values, keeps_all: bool = False, splits: bool = True) -> None:
        """Under a transform, other arguments than those that require grad now may need one later: `keeps_all`."""
        definition = function._origin.generic
        self.function = self.forward = function
        self.count = len(definition.outputs)
        self.launch: eager.Launch | None = None
        self.needs = tuple([getattr(x, "requires_grad", False) for x in values])
        self.parts: Split | None = None
        if function._dispatcher.fixed:  # a Kernel refuses other shapes, which its two halves would take
            empty_results(function, values)
        if splits and any(self.needs) and _is_grad_enabled() and _floating(function, values):
            self.parts = split(function, examples(values), _inputs(function, self.needs))
            self.forward = self.parts.forward
        tensors = [position for position, x in enumerate(values) if isinstance(x, torch.Tensor)]
        # With one floating result, the backward pass is always the planned one, and what it does not read can go.
        is_settled = not keeps_all and len(_floating(self.forward, values)) == 1
        read = self.parts.read if self.parts and is_settled else tensors
        self.kept = [position for position in tensors if position in read]
        self.saved = self.parts.saved if self.parts else ()
        self.statics = [None if isinstance(x, torch.Tensor) else x for x in values]
        self.dropped = [
            (position, x.shape, dimension_order(x.shape, x.stride()), x.dtype, x.device)
            for position, x in enumerate(values)
            if position in tensors and position not in read
        ]

    def record(self, node: Callable[..., tuple[Tensor, ...]], values: Values) -> tuple[Tensor, ...]:
        return node(self, *values)[: self.count]

    def run(self, values: Values) -> tuple[Tensor, ...]:
        try:
            if self.launch:
                return self.launch.run(values)
            if eager.is_direct(values):
                return eager.prepare(self.forward, values).run(values)
            return custom_op.call(self.forward, values)
        except (BoundsError, DivisionError) as error:
            fault = error
        eager.prepare(self.function, values).run(values)  # fails in the same way, but points at the user's source
        raise fault

    def save(self, ctx: Any, values: Values, results: Sequence[Tensor]) -> None:
        ctx.recording = self
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[values[n] for n in self.kept], *[results[n] for n in self.saved])

    def arguments(self, kept: Sequence[Tensor]) -> list[Any]:
        values = self.statics.copy()
        for position, tensor in zip(self.kept, kept, strict=False):
            values[position] = tensor
        for position, shape, order, dtype, device in self.dropped:
            values[position] = torch.empty_permuted(shape, order, dtype=dtype, device=device)
        return values

    def gradients(self, ctx: Any, needs: tuple[bool, ...], seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        seeded = tuple([n for n, seed in enumerate(seeds) if seed is not None])
        if not seeded:
            return [None] * len(needs)
        tensors, parts = ctx.saved_tensors, self.parts
        values = self.arguments(tensors)
        if parts and seeded == parts.seeded and needs == self.needs:
            backward = parts.backward
            values += tensors[len(self.kept) :]
        else:  # Zeros in place of the absent seeds would cost time, and turn an infinite slope into NaN.
            outputs = self.forward._origin.generic.outputs
            backward = grad(self.forward, _inputs(self.forward, needs), [outputs[n] for n in seeded])
        gradients = iter(apply(backward, values + [seeds[n] for n in seeded]))
        return [next(gradients) if needed else None for needed in needs]


def _inputs(function: Function, chosen: Sequence[bool]) -> list[str]:
    return [p.name for p, is_chosen in zip(function._origin.generic.parameters, chosen, strict=True) if is_chosen]


def _floating(function: Function, values: Values) -> list[int]:
    """The positions of the outputs that have a derivative."""
    definition = function._origin.generic
    tensors = function._origin.bound(num_of(function, values)).tensors
    return [n for n, name in enumerate(definition.outputs) if tensors[name].type.is_float]


class TcdslCall(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, recording: _Recording, *values: Any) -> tuple[Tensor, ...]:
        results = recording.run(values)
        recording.save(ctx, values, results)
        return results

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.recording.gradients(ctx, ctx.needs_input_grad[1:], seeds)


# `Function.apply` only adds microseconds of preparation for transforms, which do not come this way.
_apply_node = super(torch.autograd.Function, TcdslCall).apply


class TcdslTransformable(TcdslCall):
    """The form that transforms need, which is several times slower to call."""

    @staticmethod
    def forward(recording: _Recording, *values: Any) -> tuple[Tensor, ...]:  # type: ignore[override]
        return recording.run(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        recording, *values = inputs
        recording.save(ctx, values, output)
        ctx.save_for_forward(*[values[n] for n in recording.kept])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        forward, values = ctx.recording.forward, ctx.recording.arguments(ctx.saved_tensors)
        outputs, floating = forward._origin.generic.outputs, _floating(forward, values)
        results = {}
        if floating:
            wrt = _inputs(forward, [tangent is not None for tangent in tangents])
            derivative = jvp(forward, wrt, [outputs[n] for n in floating])
            given = [tangent for tangent in tangents if tangent is not None]
            results = dict(zip(floating, apply(derivative, values + given), strict=True))
        return tuple([results.get(n) for n in range(len(outputs))])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], recording: _Recording, *values: Any) -> tuple[Any, ...]:
        results = batching.over_items(apply, recording.forward, values, in_dims[1:], info.batch_size)
        return results, (0,) * len(results)


# Graphs that hold the operator itself, such as exported ones, are differentiated too.


def _setup_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    text, tensors, statics = inputs
    function = custom_op.described(text)
    values, _ = custom_op.merge(function, tensors, statics)
    _Recording(function, values, splits=False).save(ctx, values, output)


def _differentiate_operator(ctx: Any, seeds: list[Tensor | None]) -> tuple[Any, ...]:
    recording = ctx.recording
    gradients = recording.gradients(ctx, recording.needs, seeds)
    # PyTorch takes an empty list of static scalars for a list of tensors.
    return None, [gradients[n] for n in recording.kept], None if len(recording.kept) < len(gradients) else []


torch.library.register_autograd("tcdsl::run", _differentiate_operator, setup_context=_setup_operator)
