"""Tiny tensors that stand for a number, or for an array that is never read. They are kept, as making one is slow.

def f(num(N) X, num a, int causal):   with_boxed_scalars(f, [x_float32, 2, 1])   ->  [x_float32, tensor(2.), tensor(1)]
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tcdsl.driver.routine import Routine
from tcdsl.interop.pytorch.tensors import DTYPES, Tensor, Values
from tcdsl.ir.types import Type
from tcdsl.runtime.arrays import placeholder_strides

_CPU = torch.device("cpu")
# For a kind of number and a type, the values that need no check. 1e15 is exact in float64, and fits in float32.
_ORDINARY: dict[tuple[type, Any], tuple[float, float]] = {
    **{(kind, dtype): (-1e15, 1e15) for kind in (int, float) for dtype in (torch.float32, torch.float64)},
    **{(int, DTYPES[type]): type.limits for type in (Type.INT32, Type.INT64)},
}
_modes = torch._C._len_torch_dispatch_stack
_in_transform = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing


def _kept(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`make(device, ...)`, with its results shared between calls. Nothing may write to them."""

    @functools.lru_cache(maxsize=256)
    def cached(*description: Any) -> Tensor:
        if not torch.is_inference_mode_enabled():
            return make(*description)
        with torch.inference_mode(False):  # or autograd could not save it
            return make(*description)

    def find(device: Any, *description: Any) -> Tensor:
        # What a tracer or a transform makes belongs to it, and memory on a GPU to one of its streams.
        is_private = device != _CPU or _modes() or _in_transform() or _is_tracing()
        return (make if is_private else cached)(device, *description)

    return find


@_kept
def single(device: Any, dtype: Any, value: float, rank: int) -> Tensor:
    return torch.full((1,) * rank, value, dtype=dtype, device=device)


@_kept
def placeholder(device: Any, dtype: Any, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """With this shape and the dimension order of these strides, but next to no memory."""
    return torch.empty_strided(shape, placeholder_strides(shape, strides), dtype=dtype, device=device)


def with_boxed_scalars(routine: Routine, values: Values) -> Values:
    """A short cut to what `normalise` makes of ordinary numbers for scalars that are not static. It raises nothing."""
    scalars = routine.derived("scalars", lambda: _scalars(routine))
    if not scalars:
        return values
    boxed, device = list(values), _CPU
    for x in values:
        if isinstance(x, torch.Tensor):
            device = x.device if x.is_cuda else _CPU
            break
    for position, declared, leader in scalars:
        value, dtype = values[position], declared or getattr(values[leader], "dtype", None)
        if (type(value), dtype) in _ORDINARY:
            least, greatest = _ORDINARY[type(value), dtype]
            if least <= value <= greatest and (value or math.copysign(1, value) > 0):  # as a key, -0.0 is 0.0
                boxed[position] = single(device, dtype, value, 0)
    return boxed


def _scalars(routine: Routine) -> list[tuple[int, Any, int]]:
    """For each: its position, its declared type if it has one, and the position of an array that decides `num`."""
    numbered = list(enumerate(routine.definition.parameters))
    leader = next((n for n, p in numbered if p.type is Type.NUM and p.shape), None)
    return [(n, DTYPES.get(p.type), n if leader is None else leader) for n, p in numbered if not (p.static or p.shape)]
