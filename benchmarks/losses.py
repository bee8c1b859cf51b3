"""The cases of the suite `operators` for RMS and batch norms, cross-entropy and attention with dropout."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import attention
from benchmarks.common_formulas import Tensor
from benchmarks.harness import Case
from benchmarks.layers import random_arrays
from tcdsl import ops

LAST = "channels-last"


@dataclass(frozen=True)
class Problem:
    apply: Callable[..., Tensor]  # of `tcdsl.ops` or `torch.nn.functional`, and then the inputs
    inputs: Sequence[Tensor]  # those that have gradients
    flops: int  # of the forward pass
    others: dict[str, Callable[..., Tensor]] = field(default_factory=dict)  # further peers

    def case(self, name: str, kind: str, result: str) -> Case:
        output = self.apply(F, *self.inputs)
        seed = torch.empty_like(output).normal_(generator=torch.Generator().manual_seed(1))
        forms: dict[str, Callable[..., Tensor]] = {"PyTorch": functools.partial(self.apply, F), **self.others}
        peers = {peer: attention.call(form, [*self.inputs, seed], result) for peer, form in forms.items()}
        ours = attention.call(functools.partial(self.apply, ops), [*self.inputs, seed], result)
        passes = 1 if result == "forward" else 3
        traffic = passes * sum(x.nbytes for x in self.inputs) + min(passes, 2) * output.nbytes
        return Case(f"{kind} {name} {result}", kind, ours, peers, passes * self.flops, traffic=traffic)


def tensors(*shapes: tuple[int, ...], format: str = "contiguous") -> list[Tensor]:
    """The format is that of the first."""
    return list(map(torch.from_numpy, random_arrays(shapes[0], format=format) + random_arrays(*shapes[1:])))


def labels(classes: int, *shape: int) -> Tensor:
    """One in 16 is ignored."""
    chosen = torch.randint(classes, shape, generator=torch.Generator().manual_seed(0))
    chosen.view(-1)[7::16] = -100
    return chosen


def rms_norm(*shape: int) -> Problem:
    return Problem(lambda f, X, W: f.rms_norm(X, shape[-1:], W), tensors(shape, shape[-1:]), 4 * math.prod(shape))


def batch_norm(shape: tuple[int, ...], format: str = "contiguous", training: bool = True) -> Problem:
    mean, variance = torch.zeros(shape[1]), torch.ones(shape[1])
    inputs = tensors(shape, shape[1:2], shape[1:2], format=format)
    return Problem(lambda f, X, W, B: f.batch_norm(X, mean, variance, W, B, training), inputs, 5 * math.prod(shape))


def cross_entropy(shape: tuple[int, ...], soft: bool = False, **options: Any) -> Problem:
    (X,) = tensors(shape)
    target = X.flip(0).softmax(1) if soft else labels(shape[1], shape[0], *shape[2:])
    return Problem(lambda f, X: f.cross_entropy(X, target, **options), [X], 3 * math.prod(shape))


def linear_cross_entropy(rows: int, features: int, classes: int, reduction: str = "mean") -> Problem:
    (X, W), target = tensors((rows, features), (classes, features)), labels(classes, rows)

    def apply(f: Any, X: Tensor, W: Tensor, **options: Any) -> Tensor:
        return f.linear_cross_entropy(X, W, target, reduction=reduction, **options)

    chunked = functools.partial(apply, F, options=torch.nn.LinearCrossEntropyOptions())
    return Problem(apply, [X, W * features**-0.5], 2 * rows * features * classes, {"PyTorch, chunked": chunked})


def dropout(*shape: int, causal: bool = False) -> Problem:
    """Two generators drop different weights. So the rate drops none, which takes both sides as long as any other."""
    pairs = math.prod(shape[:3]) * ((shape[2] + 1) // 2 if causal else shape[2])

    def apply(f: Any, *QKV: Tensor) -> Tensor:
        return f.scaled_dot_product_attention(*QKV, dropout_p=1e-30, is_causal=causal)

    return Problem(apply, tensors(shape, shape, shape), attention.flops(pairs, shape[3], "forward"))


_make = functools.partial
PROBLEMS: dict[str, dict[str, Callable[[], Problem]]] = {
    "rms_norm": {
        "1x4096": _make(rms_norm, 1, 4096),
        "4x197x389": _make(rms_norm, 4, 197, 389),
    },
    "batch_norm": {
        "64x100": _make(batch_norm, (64, 100)),
        "1024x512": _make(batch_norm, (1024, 512)),
        "16x64x56x56": _make(batch_norm, (16, 64, 56, 56)),
        "32x512x7x7": _make(batch_norm, (32, 512, 7, 7)),
        "8x72x37x53 channels-last": _make(batch_norm, (8, 72, 37, 53), LAST),
        "1x256x14x14 frozen": _make(batch_norm, (1, 256, 14, 14), training=False),
    },
    "cross_entropy": {
        "128x10": _make(cross_entropy, (128, 10)),
        "256x1000": _make(cross_entropy, (256, 1000)),
        "256x1000 probabilities": _make(cross_entropy, (256, 1000), soft=True, label_smoothing=0.1),
        "127x50257 unreduced": _make(cross_entropy, (127, 50257), reduction="none"),
        "4x21x97x129 weighted": _make(cross_entropy, (4, 21, 97, 129), weight=torch.linspace(0.5, 2, 21)),
    },
    "linear_cross_entropy": {
        "2039x128x8009": _make(linear_cross_entropy, 2039, 128, 8009),
        "1021x128x8009 unreduced": _make(linear_cross_entropy, 1021, 128, 8009, "none"),
        "768x384x8000": _make(linear_cross_entropy, 768, 384, 8000),
    },
    "dropout": {
        "24x197x64": _make(dropout, 2, 12, 197, 64),
        "4x1024x64 causal": _make(dropout, 1, 4, 1024, 64, causal=True),
    },
}
KINDS = tuple(PROBLEMS)


def cases(kind: str, result: str) -> Iterator[Case]:
    for name, make in PROBLEMS[kind].items():
        yield make().case(name, kind, result)
