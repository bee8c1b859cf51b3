"""Tiny tensors that stand for a number, or for an array that is never read. Making one is slow, so calls share them.

single(CPU, torch.float32, 2, 1)                    ->  tensor([2.])
placeholder(CPU, torch.float32, (8, 3), (3, 1))     ->  a tensor of that shape, with the memory of one element
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tcdsl.interop.pytorch.tensors import CPU, Tensor
from tcdsl.runtime.arrays import placeholder_strides

_modes = torch._C._len_torch_dispatch_stack
_in_transform = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing


class _Shared:
    """A function of a device and more, whose results are kept where they can be. Nothing may write to them."""

    def __init__(self, make: Callable[..., Tensor]) -> None:
        self.make = make
        self.kept = functools.lru_cache(maxsize=256)(self._make_to_keep)

    def _make_to_keep(self, *description: Any) -> Tensor:
        if not torch.is_inference_mode_enabled():
            return self.make(*description)
        with torch.inference_mode(False):  # or autograd could not save it
            return self.make(*description)

    def __call__(self, device: Any, *description: Any) -> Tensor:
        # What a tracer or a transform makes belongs to it, and memory on a GPU to one of its streams.
        is_private = device != CPU or _modes() or _in_transform() or _is_tracing()
        return (self.make if is_private else self.kept)(device, *description)


@_Shared
def single(device: Any, dtype: Any, value: float, rank: int) -> Tensor:
    return torch.full((1,) * rank, value, dtype=dtype, device=device)


@_Shared
def placeholder(device: Any, dtype: Any, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """With this shape and the dimension order of these strides, but next to no memory."""
    return torch.empty_strided(shape, placeholder_strides(shape, strides), dtype=dtype, device=device)
