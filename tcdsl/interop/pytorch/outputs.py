"""A call's results, which are new tensors that autograd follows, or those given as `out=`.

results_of(f, [x, w, 2], out=None)   ->  (y,)
"""

from __future__ import annotations

from typing import Any

import torch

from tcdsl.arith.sizes import updated_outputs
from tcdsl.driver.outputs import check_fits, missing_start, unpack
from tcdsl.driver.routine import Routine
from tcdsl.interop.pytorch import autograd, custom_op, eager
from tcdsl.interop.pytorch.tensors import TYPES, Tensor, Values, check_tensor, is_lazy, normalise
from tcdsl.support.errors import ArgumentError


def results_of(routine: Routine, values: Values, out: Any) -> tuple[Tensor, ...]:
    if out is None and not routine.accumulates:
        return autograd.apply(routine, values)
    definition = routine.definition
    given = unpack(definition, out)
    present = [checked_out(tensor) for tensor in given if tensor is not None]
    values = normalise(routine, values, present)
    _refuse_gradients(routine, [*values, *present])
    if eager.is_direct([*values, *present]) and not autograd.is_transformed():
        return eager.run_into(routine, values, given)

    starts = [given[definition.outputs.index(name)] for name in updated_outputs(definition)]
    for name, start in zip(updated_outputs(definition), starts, strict=True):
        if start is None:
            raise missing_start(definition, name)
    results = custom_op.call(routine, values, starts) if starts else autograd.apply(routine, values)
    for name, tensor, result in zip(definition.outputs, given, results, strict=True):
        if tensor is not None:
            found = TYPES[tensor.dtype].value, tuple(tensor.shape)
            check_fits(definition.tensors[name], (TYPES[result.dtype].value, tuple(result.shape)), found)
    return tuple([y if tensor is None else tensor.copy_(y) for tensor, y in zip(given, results, strict=True)])


def checked_out(tensor: Any) -> Tensor:
    if not isinstance(tensor, torch.Tensor):
        message = f"out= must be a tensor in a call with tensors, but is a {type(tensor).__name__}"
        raise ArgumentError(message, hint="pass a tensor; torch.from_numpy gives one that shares an array's memory")
    check_tensor(tensor, "out")
    if is_lazy(tensor):
        raise ArgumentError("out= is a tensor whose memory does not hold its values", hint="pass out.clone()")
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ArgumentError("out= was made in inference mode, and can be changed only there", hint="pass out.clone()")
    return tensor


def _refuse_gradients(routine: Routine, values: Values) -> None:
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    has_tangent = any(torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)
    if has_tangent or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        raise ArgumentError(
            f"{routine.definition.name} cannot be differentiated with out=, but a tensor in this call requires grad",
            hint="drop out=, or call it under torch.no_grad()",
        )
