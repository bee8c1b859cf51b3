"""`ops.scaled_dot_product_attention` against PyTorch's fused kernel: the forward pass, and a training step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import tcdsl
from benchmarks.harness import Case, Settings, compete

# The batch, the heads, the length and the size of a head.
SHAPES = {
    "96x128x64": (8, 12, 128, 64),
    "48x197x64": (4, 12, 197, 64),
    "16x512x32": (2, 8, 512, 32),
    "12x1024x64": (1, 12, 1024, 64),
    "4x2048x128": (1, 4, 2048, 128),
    "2x4099x80": (1, 2, 4099, 80),
    "1x8192x64": (1, 1, 8192, 64),
}
RESULTS = ("forward", "training")
FILTERS = {"shape": tuple(SHAPES), "mask": ("full", "causal"), "result": RESULTS}


def call(function: Callable[..., Any], tensors: Sequence[torch.Tensor], result: str) -> Callable[[], Any]:
    """`tensors` ends with the seed."""
    *inputs, seed = tensors
    if result == "forward":
        return functools.partial(function, *inputs)
    leaves = [x.detach().requires_grad_() for x in inputs]
    return lambda: torch.autograd.grad(function(*leaves), leaves, seed)


def flops(pairs: int, size: int, result: str) -> int:
    """A backward pass has four products to the forward pass's two, without the scores that it computes again."""
    return 4 * pairs * size * (1 if result == "forward" else 3)


def case(shape: tuple[int, ...], mask: str, result: str, device: str = "cpu", dtype: str = "float32") -> Case:
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator).to(device, getattr(torch, dtype)) for _ in range(4)]
    ours, theirs = (
        call(functools.partial(module.scaled_dot_product_attention, is_causal=mask == "causal"), tensors, result)
        for module in (tcdsl.ops, torch.nn.functional)
    )
    batch, heads, length, size = shape
    pairs, group = batch * heads * length * ((length + 1) // 2 if mask == "causal" else length), f"{mask} {result}"
    return Case(
        f"{batch * heads}x{length}x{size} {group}", group, ours, {"PyTorch": theirs}, flops(pairs, size, result)
    )


def run(settings: Settings) -> bool:
    return compete((case(SHAPES[name], *words) for name, *words in settings.combinations(FILTERS)), settings)
