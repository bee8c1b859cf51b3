"""PyTorch's adapter: the functions of `api.frameworks.Adapter`, and some for `ops`. It registers `torch.ops.tcdsl.run`.

call(f, [x, w, 2], out=None)   ->  y

`torch.compile` reads the Python of `call`, `einsum` and those for `ops`, and stops at the functions of `dynamo`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from tcdsl.driver.routine import Routine
from tcdsl.interop.pytorch import constants, eager, shortcuts, tf32
from tcdsl.interop.pytorch.autograd import is_transformed
from tcdsl.interop.pytorch.outputs import checked_out, results_of
from tcdsl.interop.pytorch.replays import are_plain, is_observed
from tcdsl.interop.pytorch.tensors import Tensor, Values, examples_of, normalise, num_of
from tcdsl.ir.types import Type

__all__ = [
    "call",
    "constant",
    "converted",
    "copy",
    "defaults_to_tf32",
    "einsum",
    "examples_of",
    "is_readable",
    "lost_types",
    "memory_of",
    "operate",
    "placeholder",
    "reshaped",
]

_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_tracing = torch._C._is_tracing
_modes = torch._C._len_torch_dispatch_stack
_watched = shortcuts.WATCHED.get


def call(routine: Routine, values: Values, out: Any) -> Any:
    if _is_dynamo_compiling():
        from tcdsl.interop.pytorch.dynamo import call_in_graph, describe, options_in_force

        results = call_in_graph(describe(routine.handle), options_in_force(), out, *values)
        if out is not None:  # the graph returns what it has written to as new tensors
            given = out if isinstance(out, tuple) else (out,)
            results = tuple([results[n] if given[n] is None else given[n] for n in range(len(given))])
    else:
        routine = routine.as_chosen()
        results = results_of(routine, values, out)
        if (seen := _watched()) is not None:
            seen.append((routine, values, results))
    return results[0] if len(results) == 1 else results


def einsum(spec: str, arrays: Values, out: Any, keywords: Mapping[str, Any]) -> Any:
    from tcdsl.interop.pytorch.dynamo import einsum_in_graph, options_in_force

    result = einsum_in_graph(spec, keywords, options_in_force(), out, *arrays)
    return result if out is None else out


def converted(routine: Routine, values: Values) -> tuple[list[Any], Type]:
    values = normalise(routine, values)
    return values, num_of(routine, values)


def lost_types(num: Type) -> frozenset[Type]:
    return frozenset()


def copy(tensor: Tensor) -> Tensor:
    return tensor.clone()


def placeholder(tensor: Tensor) -> Tensor:
    return constants.placeholder(tensor.device, tensor.dtype, tensor.shape, tensor.stride())


def operate(
    operator: Callable[..., Tensor], outline: shortcuts.Outline | None, tensors: Values, options: Values
) -> Tensor:
    """`operator(*tensors, *options)`, for `tcdsl.ops`."""
    if _is_dynamo_compiling():
        return operator(*tensors, *options)
    return shortcuts.run(operator, outline, tensors, options)


def constant(example: Tensor, rank: int, value: int, dtype: str) -> Tensor:
    """One element on the example's device, for `tcdsl.ops`."""
    if _is_dynamo_compiling():
        return torch.full((1,) * rank, value, dtype=getattr(torch, dtype), device=example.device)
    return constants.single(example.device, getattr(torch, dtype), value, rank)


def defaults_to_tf32(product: str) -> bool:
    """Whether `tcdsl.ops` is to follow a setting of PyTorch's that lets one of `tf32.PRODUCTS` round."""
    if _is_dynamo_compiling():
        from tcdsl.interop.pytorch.dynamo import defaults_to_tf32_in_graph

        return defaults_to_tf32_in_graph(product)
    return tf32.is_default(product)


def is_readable(tensor: Tensor) -> bool:
    """Whether `tcdsl.ops` may look at its values: they are on the CPU, and nothing would take them for constants."""
    return not _is_dynamo_compiling() and not is_observed() and tensor.is_cpu and are_plain([tensor])


def memory_of(tensor: Tensor) -> Any:
    """A view of an item of `out=`, for a def with `...`. None if it is only traced or transformed."""
    is_held = not _is_dynamo_compiling() and eager.is_direct([tensor]) and not is_transformed()
    return eager.view(checked_out(tensor), "out") if is_held else None


def reshaped(result: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A fresh result in another shape, for `tcdsl.ops`.

    PyTorch is not told that it is a view: autograd would copy the whole gradient for an in-place `relu_` on one.
    """
    if torch.compiler.is_compiling():  # `torch.export` cannot prove that an axis of 1 merges with one of (N + 1) // 2
        result = result.squeeze([axis for axis, size in enumerate(result.shape) if size == 1])
    elif _is_tracing():  # which would take the sizes given to `_unsafe_view` for constants
        return result.reshape(shape)
    elif shape and type(result) is torch.Tensor and not (result.requires_grad or is_transformed() or _modes()):
        return result.view(*shape).detach()  # a quarter off a small call's time
    return torch.ops.aten._unsafe_view.default(result, shape)
