"""Adaptive average pooling through `tcdsl.ops` against PyTorch: forward and gradient, in both memory formats."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.harness import Case, Settings, compete
from benchmarks.layers import FORMATS, random_arrays
from tcdsl import ops

INPUT = (8, 256, 56, 56)
SIZES = {"7x7": (7, 7), "10x10": (10, 10), "1x1": (1, 1)}
FILTERS = {"format": FORMATS, "size": tuple(SIZES), "result": ("forward", "gradient")}


def call(operators: Any, result: str, X: torch.Tensor, d_Y: torch.Tensor) -> Callable[[], Any]:
    """`operators` is `tcdsl.ops` or `torch.nn.functional`. The gradient needs no forward work, so none is timed."""
    pool = functools.partial(operators.adaptive_avg_pool2d, output_size=tuple(d_Y.shape[2:]))
    if result == "forward":
        return functools.partial(pool, X)
    X = X.detach().requires_grad_()
    return functools.partial(torch.autograd.grad, pool(X), X, d_Y, retain_graph=True)


def case(format: str, size: str, result: str, device: str = "cpu") -> Case:
    arrays = random_arrays(INPUT, (*INPUT[:2], *SIZES[size]), format=format)
    X, d_Y = (torch.from_numpy(array).to(device) for array in arrays)
    ours, peers = call(ops, result, X, d_Y), {"PyTorch": call(torch.nn.functional, result, X, d_Y)}
    name, traffic = f"{size} {result} {format}", X.nbytes + d_Y.nbytes
    return Case(name, f"pooling {format}", ours, peers, math.prod(INPUT), traffic=traffic)


def run(settings: Settings) -> bool:
    return compete((case(*words) for words in settings.combinations(FILTERS)), settings)
