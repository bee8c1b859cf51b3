"""Python's numbers as tensors of one element. Making one costs as much as launching a kernel, so they are kept.

def f(num(N) X, num a, int causal):   with_boxed_scalars(f, [x_float32, 2, 1])   ->  [x_float32, tensor(2.), tensor(1)]
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from tcdsl.driver.routine import Routine
from tcdsl.interop.pytorch.tensors import DTYPES, Tensor, Values
from tcdsl.ir.types import Type

_CPU = torch.device("cpu")
# For a kind of number and a type, the values that need no check. 1e15 is exact in float64, and fits in float32.
_ORDINARY: dict[tuple[type, Any], tuple[float, float]] = {
    **{(kind, dtype): (-1e15, 1e15) for kind in (int, float) for dtype in (torch.float32, torch.float64)},
    **{(int, DTYPES[type]): type.limits for type in (Type.INT32, Type.INT64)},
}
_modes = torch._C._len_torch_dispatch_stack
_in_transform = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing


def single(value: float, dtype: Any, device: Any, rank: int = 0) -> Tensor:
    """Nothing may write to it. What a tracer makes is not kept, nor what a GPU fills on one of its streams."""
    # As a key, -0.0 would pass for 0.0.
    if device != _CPU or _modes() or _in_transform() or _is_tracing() or (not value and type(value) is float):
        return torch.full((1,) * rank, value, dtype=dtype, device=device)
    return _kept(value, dtype, rank)


@functools.lru_cache(maxsize=256)
def _kept(value: float, dtype: Any, rank: int) -> Tensor:
    with torch.inference_mode(False):  # or autograd could not save it
        return torch.full((1,) * rank, value, dtype=dtype, device=_CPU)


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
            if least <= value <= greatest:
                boxed[position] = single(value, dtype, device)
    return boxed


def _scalars(routine: Routine) -> list[tuple[int, Any, int]]:
    """For each: its position, its declared type if it has one, and the position of an array that decides `num`."""
    numbered = list(enumerate(routine.definition.parameters))
    leader = next((n for n, p in numbered if p.type is Type.NUM and p.shape), None)
    return [(n, DTYPES.get(p.type), n if leader is None else leader) for n, p in numbered if not (p.static or p.shape)]
