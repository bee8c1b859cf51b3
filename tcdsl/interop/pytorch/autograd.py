"""A call as a node of PyTorch's autograd, and under the transforms of `torch.func`.

apply(f, [x, w, 2])   ->  (y,), which has a grad_fn if x or w requires grad

The backward pass is another Routine that goes through `apply`, so it can be differentiated in turn. The values
that the forward pass saves are further outputs of its node, which is how a second derivative reaches them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from tcdsl.driver.derived import gradient, tangent
from tcdsl.driver.options import under
from tcdsl.driver.routine import Routine
from tcdsl.interop.pytorch import batching, custom_op, eager
from tcdsl.interop.pytorch.reverse import floating, reverse_of
from tcdsl.interop.pytorch.shapes import empty_results, examples
from tcdsl.interop.pytorch.tensors import Tensor, Values, inputs_of, normalise
from tcdsl.support.errors import BoundsError, DivisionError, Error, ShapeError
from tcdsl.support.lru import Lru

_in_transform = torch._C._are_functorch_transforms_active
_is_grad_enabled = torch.is_grad_enabled
_is_tracing = torch._C._is_tracing


def is_transformed() -> bool:
    """Is a `torch.func` transform or forward-mode differentiation under way?"""
    return bool(_in_transform() or forward_ad._current_level >= 0)


def apply(routine: Routine, values: Values) -> tuple[Tensor, ...]:
    transformed = is_transformed()
    tensor_call = None if transformed else eager.find(routine, values)
    if tensor_call is None:
        if _is_tracing():
            return custom_op.trace(routine, values)
        given, values = values, normalise(routine, values)
        if batching.has_old_batches(values):
            return batching.over_old_batches(apply, routine, values)
        if transformed:
            return _Recording(routine, values).record(TcdslTransformable.apply, values)
        if not eager.is_direct(values):
            if _is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in values):
                return _Recording(routine, values).record(TcdslCall.apply, values)
            return custom_op.call(routine, values)
        tensor_call = eager.prepare(routine, values, given)
    elif tensor_call.numbers:
        values = tensor_call.boxed(values)
    if not (tensor_call.requires_grad and _is_grad_enabled()):
        return tensor_call.run(values)
    recordings: _Recordings | None = tensor_call.recordings
    if recordings is None:
        recordings = tensor_call.recordings = _Recordings(routine)
    return recordings.of(tensor_call, values).record(_apply_node, values)


class _Recordings:
    """Those of one TensorCall. Most shapes share one, as the shapes decide only what is too large to save."""

    def __init__(self, routine: Routine) -> None:
        self._routine = routine
        self._by_shapes: Lru[_Recording] = Lru(256)
        self._last: _Recording | None = None

    def of(self, tensor_call: eager.TensorCall, values: Values) -> _Recording:
        shapes = tuple([x if type(x) is int else x.shape for x in values])
        if recording := self._by_shapes.get(shapes):
            return recording
        if self._routine.fixed:  # a Kernel refuses other shapes, which its two halves would take
            tensor_call.check_shapes(values)
        if recording := self.find(shapes):
            return recording
        recording = _Recording(self._routine, values)
        recording.tensor_call = eager.prepare(recording.forward, values)
        self._last = recording
        return self._by_shapes.put(shapes, recording)

    def find(self, shapes: tuple[Any, ...]) -> _Recording | None:
        """What `of` would give, unless it would have to make one. The shapes are not checked."""
        if recording := self._by_shapes.get(shapes):
            return recording
        recording = self._last
        return self._by_shapes.put(shapes, recording) if recording and recording.reverse.suits(shapes) else None


class _Recording:
    """How calls that save the same values, with these arguments requiring grad, are run and differentiated."""

    def __init__(self, routine: Routine, values: Values) -> None:
        self.routine = routine
        self.count = len(routine.definition.outputs)
        self.tensor_call: eager.TensorCall | None = None
        self.is_grad_enabled = _is_grad_enabled()
        if routine.fixed:  # a Kernel refuses other shapes, which its two halves would take
            empty_results(routine, values)
        needs = tuple([self.is_grad_enabled and getattr(x, "requires_grad", False) for x in values])
        self.reverse = reverse_of(routine, values, needs, examples(values) if any(needs) else None)
        self.forward = self.reverse.forward

    def record(self, node: Callable[..., tuple[Tensor, ...]], values: Values) -> tuple[Tensor, ...]:
        try:
            return node(self, *values)[: self.count]
        except ShapeError as error:
            fault = error
        empty_results(self.routine, values)  # fails in the same way, but points at the user's source
        raise fault

    def run(self, values: Values) -> tuple[Tensor, ...]:
        try:
            if self.tensor_call:
                return self.tensor_call.run(values)
            if eager.is_direct(values):
                return eager.prepare(self.forward, values).run(values)
            return custom_op.call(self.forward, values)
        except (BoundsError, DivisionError) as error:
            fault = error
        plain = [x if type(x) is int else eager.plain(x) for x in values]
        eager.prepare(self.routine, plain).run(plain)  # likewise
        raise fault


class TcdslCall(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, recording: _Recording, *values: Any) -> tuple[Tensor, ...]:
        results = recording.run(values)
        recording.reverse.save(ctx, values, results)
        return results

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.reverse.gradients(apply, ctx, seeds)


# `Function.apply` only adds microseconds of preparation for transforms, which do not come this way.
_apply_node = super(torch.autograd.Function, TcdslCall).apply


class TcdslTransformable(TcdslCall):
    """The form that transforms need, which is several times slower to call."""

    @staticmethod
    def forward(recording: _Recording, *values: Any) -> tuple[Tensor, ...]:  # type: ignore[override]
        return recording.run(values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        """Nested transforms each get a node, and each has its own arguments that require grad."""
        recording, *values = inputs
        needs = tuple([recording.is_grad_enabled and need for need in ctx.needs_input_grad[1:]])
        reverse = recording.reverse
        if needs != reverse.needs:
            reverse = reverse_of(recording.forward, values, needs)
        tensors = [x for x in values if isinstance(x, torch.Tensor)]
        reverse.save(ctx, values, output, marks=any(ctx.needs_input_grad) and not _has_tangents(tensors))
        ctx.save_for_forward(*tensors)  # which are let go as soon as `jvp` has run
        ctx.statics = [x for x in values if not isinstance(x, torch.Tensor)]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        forward = ctx.reverse.forward
        values = custom_op.merge(forward, ctx.saved_tensors, ctx.statics)[0]
        outputs, positions = forward.definition.outputs, floating(forward, values)
        results = {}
        if positions:
            wrt = inputs_of(forward, [t is not None for t in tangents])
            derivative = tangent(forward, wrt, tuple([outputs[n] for n in positions]))
            given = [t for t in tangents if t is not None]
            results = dict(zip(positions, apply(derivative, values + given), strict=True))
        return tuple([results.get(n) for n in range(len(outputs))])

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], recording: _Recording, *values: Any) -> tuple[Any, ...]:
        results = batching.over_items(apply, recording.forward, values, in_dims[1:], info.batch_size)
        return results, (0,) * len(results)


def _has_tangents(tensors: Sequence[Tensor]) -> bool:
    if forward_ad._current_level < 0:
        return False
    with forward_ad._set_fwd_grad_enabled(True):  # a node's forward pass runs with them hidden
        return any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


# Graphs that hold the operator itself, such as exported ones, are differentiated too.


def _setup_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    text, tensors, statics = inputs
    routine, options = custom_op.described(text)
    values, _ = custom_op.merge(routine, tensors, statics)
    needs = tuple([getattr(x, "requires_grad", False) for x in values])
    # PyTorch takes an empty list of static scalars for a list of tensors.
    ctx.statics_gradient = [] if statics == [] else None
    ctx.in_list = [n for n, x in enumerate(values) if len(tensors) == len(values) or isinstance(x, torch.Tensor)]
    ctx.refusal = None
    try:
        if routine.accumulates:
            gradient(routine)  # which says why there is none
        under(options, reverse_of(routine, values, needs).save, ctx, values, output)
    except Error as error:  # a graph that was made under no_grad may hold a def that has no gradient
        ctx.refusal = error.with_traceback(None)


def _differentiate_operator(ctx: Any, seeds: list[Tensor | None]) -> tuple[Any, ...]:
    if ctx.refusal:
        raise ctx.refusal
    gradients = ctx.reverse.gradients(apply, ctx, seeds)
    return None, [gradients[n] for n in ctx.in_list], ctx.statics_gradient


for _operator in (custom_op.operator, custom_op.capturable):
    torch.library.register_autograd(_operator, _differentiate_operator, setup_context=_setup_operator)
