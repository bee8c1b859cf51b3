"""Formulas with bit operators and `digamma`, against eager PyTorch, which unpacks 4-bit weights and then multiplies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import tcdsl
from benchmarks.common_formulas import Tensor
from benchmarks.harness import Case, Settings, compete

SOURCE = """
def int4(float(M, K) X, uint8(N, K / 2) B, float(N, K / 32) S) -> (Y) {
  Y(m, n) +=! X(m, k) * float((B(n, k / 2) >> 4 * (k % 2) & 15) - 8) * S(n, k / 32)
}

def words(float(M, K) X, int(K / 8, N) B, float(K / 128, N) S) -> (Y) {
  Y(m, n) +=! X(m, k) * ((B(k / 8, n) >> 4 * (k % 8) & 15) - 8) * S(k / 128, n)
}

def hadamard(float(B, N) X, int L) -> (Y) {
  Y(b, i) = X(b, i)
  for t in 0:L { Y(b, i) = (i >> t & 1 == 0 ? Y(b, i) : -Y(b, i)) + Y(b, i ^ 1 << t) }
}

def gamma(float(M, N) X) -> (Y) { Y(i, j) = digamma(X(i, j)) }
"""
SIDE, LEVELS = 4096, 10
ROWS = (1, 16, 128)
FILTERS = {"name": ("int4", "words", "hadamard", "digamma")}

program = functools.cache(lambda: tcdsl.define(SOURCE))


def int4(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    digits = torch.stack([packed & 15, packed >> 4], -1).view(SIDE, -1, 32)
    return x @ digits.float().sub_(8).mul_(scales[..., None]).view(SIDE, SIDE).T


def words(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)[:, None]
    digits = (packed[:, None] >> shifts).bitwise_and_(15).view(-1, 128, SIDE)
    return x @ digits.float().sub_(8).mul_(scales[:, None]).view(SIDE, SIDE)


def hadamard(x: Tensor, levels: int) -> Tensor:
    for level in range(levels):
        low, high = x.view(len(x), -1, 2, 1 << level).unbind(2)
        x = torch.stack([low + high, low - high], 2).view(len(x), -1)
    return x


def _case(name: str, ours: Callable[..., Any], peer: Callable[..., Any], flops: int, *arguments: Any) -> Case:
    traffic = sum(x.nbytes for x in arguments if isinstance(x, torch.Tensor))
    peers = {"eager": functools.partial(peer, *arguments)}
    return Case(name, name.split()[0], functools.partial(ours, *arguments), peers, flops, traffic=traffic)


def cases(settings: Settings) -> Iterator[Case]:
    for (name,) in settings.combinations(FILTERS):
        torch.manual_seed(0)
        x = torch.rand(1024, 1 << LEVELS) + 0.1
        if name == "hadamard":
            yield _case(name, program().hadamard, hadamard, LEVELS * x.numel(), x, LEVELS)
        elif name == "digamma":
            yield _case(name, program().gamma, torch.digamma, 0, 8 * x)
        else:
            packed = torch.randint(256, (SIDE, SIDE // 2), dtype=torch.uint8)
            weights = packed, torch.rand(SIDE, SIDE // 32)
            if name == "words":
                weights = packed.view(torch.int32).view(-1, SIDE), torch.rand(SIDE // 128, SIDE)
            for rows in ROWS:
                peer, flops = int4 if name == "int4" else words, 2 * rows * SIDE**2
                yield _case(
                    f"{name} {rows}x{SIDE}x{SIDE}", program()[name], peer, flops, torch.randn(rows, SIDE), *weights
                )


def run(settings: Settings) -> bool:
    return compete(cases(settings), settings)
