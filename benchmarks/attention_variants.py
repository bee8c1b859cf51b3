"""Users' variants of attention, against PyTorch's fused kernel with a mask that is made beforehand.

That kernel cannot cap its scores, so there the peer is the formula in PyTorch's operators.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import tcdsl
from benchmarks.attention import RESULTS, call, flops
from benchmarks.common_formulas import Tensor
from benchmarks.harness import Case, Settings, compete

_HEADS, _LENGTH, _SIZE, _WINDOW = 4, 2048, 64, 256
FILTERS = {"variant": ("biased", "alibi", "capped", "windowed"), "result": RESULTS}


def fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], mask[None], scale=1.0)[0]


def capped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return torch.softmax(30 * torch.tanh(q @ k.mT / 30) + mask, -1) @ v


def variant(name: str, generator: torch.Generator) -> tuple[list[Tensor], Callable[..., Tensor], int]:
    """The def's further arguments, the peer, and how many pairs of one head count."""
    back = (torch.arange(_LENGTH)[:, None] - torch.arange(_LENGTH))[None]
    is_seen = (back >= 0) & (back < (_WINDOW if name == "windowed" else _LENGTH))
    mask, pairs = torch.where(is_seen, 0.0, -torch.inf), int(is_seen.sum())
    if name == "biased":
        bias = torch.randn(_HEADS, _LENGTH, _LENGTH, generator=generator)
        return [bias], functools.partial(fused, mask=bias), _LENGTH * _LENGTH
    if name == "alibi":
        slopes = 2.0 ** (-8 * torch.arange(1, _HEADS + 1) / _HEADS)
        return [slopes], functools.partial(fused, mask=mask - slopes[:, None, None] * back), pairs
    return [], functools.partial(capped if name == "capped" else fused, mask=mask), pairs


def cases(settings: Settings) -> Iterator[Case]:
    program, generator = tcdsl.load(Path(__file__).with_suffix(".tc")), torch.Generator().manual_seed(0)
    for name, result in itertools.product(FILTERS["variant"], RESULTS):
        if settings.wants(variant=name, result=result):
            tensors = [torch.randn(_HEADS, _LENGTH, _SIZE, generator=generator) for _ in range(4)]
            tensors[0] *= _SIZE**-0.5
            further, peer, pairs = variant(name, generator)

            def ours(*inputs: Tensor, name: str = name, further: list[Tensor] = further) -> object:
                return program[name](*inputs, *further)

            peers = {"PyTorch": call(peer, tensors, result)}
            yield Case(
                f"{name} {result}", result, call(ours, tensors, result), peers, flops(_HEADS * pairs, _SIZE, result)
            )


def run(settings: Settings) -> bool:
    return compete(cases(settings), settings)
