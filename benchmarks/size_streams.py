"""Streams of a hundred different sizes through the public API, with no option set, against PyTorch.

measured = STREAMS["linear"].measure("gradient")
measured.ours[20:], measured.theirs[20:], measured.kernels

Each size is timed once, when it is first seen, so a compile counts wherever it falls. Values are compared afterwards.
"""

from __future__ import annotations

import functools
import gc
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

import tcdsl
from benchmarks.common_formulas import Tensor
from benchmarks.harness import difference
from benchmarks.workload import RESULTS
from tcdsl import ops
from tcdsl.driver.origin import Origin

COUNT = 100
TURN = 10  # sizes that one side runs before the other does
POOL = 2**22  # elements; no argument has more
BATCH, HEADS, FEATURES = 4, 12, 768  # of sentences, in a model of BERT's size
POSITIONS = 1024  # of the array that holds the cache of keys
CHANNELS = 64
NODES = 2000

SCATTER = "def scatter(float(E, D) X, int64(E) To, int N) -> (float(N, D) Y) { Y(To(e), d) +=! X(e, d) }"


@dataclass(frozen=True)
class Measured:
    ours: list[float]  # seconds, for each size
    theirs: list[float]
    kernels: int  # of the pass that has the most
    error: float  # the largest at any size, as a share of the largest element


@dataclass(frozen=True)
class Stream:
    sizes: Sequence[Any]
    arguments: Callable[[Any], Sequence[Tensor]]
    call: Callable[..., Tensor]  # takes `tcdsl.ops` or `torch.nn.functional`, then the arguments
    results: Sequence[str] = RESULTS

    def measure(self, result: str) -> Measured:
        """In a process that has compiled nothing. A gradient's time includes its forward pass."""
        torch.manual_seed(0)
        calls = [self.call_on(self.arguments(size), result) for size in self.sizes]
        times: dict[Any, list[float]] = {ops: [], functional: []}
        for turn, first in enumerate(range(0, len(calls), TURN)):
            # Whoever is first finds the arguments out of the cache, and may have to take new pages of memory.
            for operators in list(times)[:: -1 if turn % 2 else 1]:
                for call in calls[first : first + TURN]:
                    start = time.perf_counter()
                    call(operators)
                    times[operators].append(time.perf_counter() - start)
        kernels = most_kernels()
        error = max(difference(call(ops), call(functional)) for call in calls)
        return Measured(times[ops], times[functional], kernels, error)

    def call_on(self, tensors: Sequence[Tensor], result: str) -> Callable[[Any], Any]:
        if result == "forward":
            return lambda operators: self.call(operators, *tensors)
        # The meta device gives the shape without showing PyTorch's kernels this size.
        seed = cut("seed", *self.call(functional, *(x.to("meta") for x in tensors)).shape)
        tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        inputs = [x for x in tensors if x.requires_grad]
        return lambda operators: torch.autograd.grad(self.call(operators, *tensors), inputs, seed)


def most_kernels() -> int:
    """Each pass is a def of its own, though the operators and autograd hand out no Function for it."""
    return max((value.kernel_count for value in gc.get_objects() if type(value) is Origin), default=0)


def drawn(sizes: Sequence[Any]) -> list[Any]:
    return random.Random(0).sample(sizes, COUNT)


@functools.cache
def kept(*shape: int) -> Tensor:
    """A tensor that is the same at every size, as a weight is."""
    return torch.randn(shape)


@functools.cache
def pool(name: str) -> Tensor:
    return torch.randn(POOL)


def cut(name: str, *shape: int) -> Tensor:
    """A dense random tensor. Those of one name share their memory, as a network's do from one input to the next."""
    return pool(name)[: math.prod(shape)].view(shape)


def sentences(length: int) -> Tensor:
    return cut("X", BATCH, length, FEATURES)


def heads(length: int) -> list[Tensor]:
    return [cut(name, BATCH, HEADS, length, FEATURES // HEADS) for name in "QKV"]


def query_and_cache(length: int) -> list[Tensor]:
    keys, values = kept(2, 1, HEADS, POSITIONS, FEATURES // HEADS)[..., :length, :]
    return [torch.randn(1, HEADS, 1, FEATURES // HEADS), keys, values]


def attend(operators: Any, *tensors: Tensor) -> Tensor:
    return operators.scaled_dot_product_attention(*tensors)


def scatter(operators: Any, X: Tensor, To: Tensor) -> Tensor:
    if operators is ops:
        return _scatter(X, To, NODES)
    return X.new_zeros(NODES, X.shape[1]).index_add_(0, To, X)


_scatter = tcdsl.define(SCATTER).scatter
_LENGTHS = drawn(range(8, 257))

STREAMS = {
    "linear": Stream(
        _LENGTHS,
        lambda length: [sentences(length), kept(FEATURES, FEATURES), kept(FEATURES)],
        lambda operators, x, weight, bias: operators.linear(x, weight, bias),
    ),
    "layer_norm": Stream(
        _LENGTHS,
        lambda length: [sentences(length), *kept(2, FEATURES)],
        lambda operators, x, weight, bias: operators.layer_norm(x, (FEATURES,), weight, bias),
    ),
    "attention": Stream(_LENGTHS, heads, attend),
    "key_cache": Stream(range(128, 128 + COUNT), query_and_cache, attend, ["forward"]),
    "conv2d": Stream(
        drawn([(height, width) for height in range(20, 81) for width in range(20, 81)]),
        lambda image: [cut("X", 2, CHANNELS, *image), kept(CHANNELS, CHANNELS, 3, 3)],
        lambda operators, x, weight: operators.conv2d(x, weight, padding=1),
    ),
    "scatter": Stream(
        drawn(range(2000, 40_000)),
        lambda edges: [cut("X", edges, CHANNELS), torch.randint(NODES, (edges,))],
        scatter,
    ),
}


def measure(name: str, result: str) -> Measured:
    """By name, for another process."""
    return STREAMS[name].measure(result)
