"""Users' variants of attention, against PyTorch's fused kernel with a mask that is made beforehand.

That kernel cannot cap its scores, so there the peer is the formula in PyTorch's operators.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.attention import RESULTS, call, flops
from benchmarks.common_formulas import Tensor
from benchmarks.harness import Case, Settings, compete
from benchmarks.workload import load

_HEADS, _LENGTH, _SIZE, _WINDOW = 4, 2048, 64, 256
FILTERS = {"variant": ("biased", "alibi", "capped", "windowed"), "result": RESULTS}


def fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], mask[None], scale=1.0)[0]


def capped(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return torch.softmax(30 * torch.tanh(q @ k.mT / 30) + mask, -1) @ v


def variant(name: str, length: int, device: str) -> tuple[list[Tensor], Callable[..., Tensor], int]:
    """The def's further arguments, the peer, and how many pairs of one head count."""
    back = (torch.arange(length)[:, None] - torch.arange(length))[None].to(device)
    is_seen = (back >= 0) & (back < (_WINDOW if name == "windowed" else length))
    mask, pairs = torch.where(is_seen, 0.0, -torch.inf), int(is_seen.sum())
    if name == "biased":
        bias = torch.randn(_HEADS, length, length, generator=torch.Generator().manual_seed(1)).to(device)
        return [bias], functools.partial(fused, mask=bias), length * length
    if name == "alibi":
        slopes = (2.0 ** (-8 * torch.arange(1, _HEADS + 1) / _HEADS)).to(device)
        return [slopes], functools.partial(fused, mask=mask - slopes[:, None, None] * back), pairs
    return [], functools.partial(capped if name == "capped" else fused, mask=mask), pairs


def case(name: str, result: str, device: str = "cpu", length: int = _LENGTH) -> Case:
    function, generator = load(Path(__file__).with_suffix(".tc"))[name], torch.Generator().manual_seed(0)
    tensors = [torch.randn(_HEADS, length, _SIZE, generator=generator).to(device) for _ in range(4)]
    tensors[0] *= _SIZE**-0.5
    further, peer, pairs = variant(name, length, device)
    ours, peers = (
        call(lambda *inputs: function(*inputs, *further), tensors, result),
        {"PyTorch": call(peer, tensors, result)},
    )
    return Case(f"{name} {result}", result, ours, peers, flops(_HEADS * pairs, _SIZE, result))


def run(settings: Settings) -> bool:
    return compete(itertools.starmap(case, settings.combinations(FILTERS)), settings)
