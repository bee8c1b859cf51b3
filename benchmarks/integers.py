"""Products of 8-bit integers, against the faster of `torch._int_mm` and PyTorch's float32.

A second table has the same defs in our own float32. Each result has to equal PyTorch's in float64, which is exact.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import tcdsl
from benchmarks.harness import Case, Settings, compete, race

TYPES = {"int8": ("int8", "int8"), "uint8": ("uint8", "int8")}  # of the data and of the weights


@dataclass(frozen=True)
class Product:
    source: str  # with `{a}` and `{b}` for the types
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    terms: int  # of each total
    in_torch: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    int_mm: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None

    def call(self, A: Any, B: Any) -> Callable[[], Any]:
        return functools.partial(tcdsl.define(self.source.format(a=A.dtype, b=B.dtype)).f, A, B)

    def arrays(self, types: str) -> list[Any]:
        numbers = np.random.default_rng(0)
        return [
            numbers.integers(np.iinfo(type).min, np.iinfo(type).max + 1, shape).astype(type)
            for type, shape in zip(TYPES[types], self.shapes, strict=True)
        ]


def matmul(rows: int, terms: int, columns: int) -> Product:
    source = "def f({a}(M, K) A, {b}(K, N) B) -> (Y) {{ Y(i, j) +=! A(i, k) * B(k, j) }}"
    return Product(source, ((rows, terms), (terms, columns)), terms, torch.mm, torch._int_mm)


def linear(rows: int, terms: int, columns: int) -> Product:
    source = "def f({a}(M, K) A, {b}(N, K) B) -> (Y) {{ Y(i, j) +=! A(i, k) * B(j, k) }}"
    shapes = (rows, terms), (columns, terms)
    return Product(source, shapes, terms, torch.nn.functional.linear, lambda A, B: torch._int_mm(A, B.T))


def batched(batch: int, rows: int, terms: int) -> Product:
    source = "def f({a}(G, M, K) A, {b}(G, N, K) B) -> (Y) {{ Y(g, i, j) +=! A(g, i, k) * B(g, j, k) }}"
    return Product(source, ((batch, rows, terms),) * 2, terms, lambda A, B: torch.bmm(A, B.mT))


def conv(batch: int, before: int, after: int, side: int, taps: int, stride: int = 1) -> Product:
    pad, length = taps // 2, (side - 1) // stride + 1
    source = f"""def f({{a}}(N, C, H, W) A, {{b}}(M, C, R, S) B) -> (Y) {{{{
      Y(n, m, h, w) +=! (A(n, c, {stride}*h + r - {pad}, {stride}*w + s - {pad}) ?? 0) * B(m, c, r, s)
        where h in 0:{length}, w in 0:{length}
    }}}}"""
    shapes = (batch, before, side, side), (after, before, taps, taps)
    in_torch = functools.partial(torch.nn.functional.conv2d, stride=stride, padding=pad)
    return Product(source, shapes, before * taps * taps, in_torch)


PRODUCTS = {
    "matmul": {
        "512x1024x1000": matmul(512, 1024, 1000),
        "197x333x211": matmul(197, 333, 211),
        "16x1024x1000": matmul(16, 1024, 1000),
        "1x1024x1000": matmul(1, 1024, 1000),
    },
    "linear": {
        "512x1024x1000": linear(512, 1024, 1000),
        "8x768x3072": linear(8, 768, 3072),
        "1x2047x2048": linear(1, 2047, 2048),
    },
    "batched": {"48x128x64": batched(48, 128, 64)},
    "conv": {
        "3x3@56": conv(4, 64, 64, 56, 3),
        "3x3@7": conv(4, 512, 512, 7, 3),
        "3x3/2@56": conv(4, 64, 128, 56, 3, stride=2),
        "7x7/2@224": conv(4, 3, 64, 224, 7, stride=2),
        "1x1@28": conv(4, 512, 128, 28, 1),
    },
}
FILTERS = {"kind": tuple(PRODUCTS), "types": tuple(TYPES)}


def case(name: str, group: str, product: Product, A: Any, B: Any) -> Case:
    ours, tensors = product.call(A, B), [torch.from_numpy(array) for array in (A, B)]
    right = product.in_torch(*(tensor.double() for tensor in tensors))
    if not np.array_equal(ours(), right.numpy()):
        raise SystemExit(f"{name} is not exact")
    peers = {"PyTorch float32": functools.partial(product.in_torch, *(tensor.float() for tensor in tensors))}
    if product.int_mm and A.dtype == np.int8:
        peers["torch._int_mm"] = functools.partial(product.int_mm, *tensors)
    flops, traffic = 2 * math.prod(right.shape) * product.terms, A.nbytes + B.nbytes + 4 * right.numel()
    return Case(name, group, ours, peers, flops, traffic=traffic)


def cases(settings: Settings, gains: dict[str, float]) -> Iterator[Case]:
    """Once a case has been timed, `gains` gets the time of our float32 over its own."""
    for kind, types in settings.combinations(FILTERS):
        for size, product in PRODUCTS[kind].items():
            arrays = product.arrays(types)
            yield (own := case(f"{kind} {size} {types}", kind, product, *arrays))
            in_floats = product.call(*(array.astype(np.float32) for array in arrays))
            in_floats()
            integers, floats = race([own.ours, in_floats], settings.rounds)
            gains[own.name] = floats / integers


def run(settings: Settings) -> bool:
    gains: dict[str, float] = {}
    if not compete(cases(settings, gains), settings):
        return False
    print(f"\n{'case':44}{'over our float32':>18}")
    for name, gain in gains.items():
        print(f"{name:44}{gain:18.2f}")
    mean, worst = statistics.geometric_mean(gains.values()), min(gains, key=gains.__getitem__)
    print(f"{'geometric mean':44}{mean:18.2f}")
    settings.note("speed in 8-bit integers over that in our float32, geometric mean", mean)
    settings.note(f"the same, worst ({worst})", gains[worst])
    return True
