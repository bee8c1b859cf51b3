"""Calls inside `jax.jit`: large kernels against the same call on NumPy's arrays, and what a small call costs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import tcdsl
from benchmarks.harness import Case, Settings, compete, race
from benchmarks.layers import random_arrays
from tcdsl import ops

PROGRAM = tcdsl.define("""
def add(float(N) A, float(N) B) -> (C) { C(i) = A(i) + B(i) }
def matmul(float(M, K) A, float(K, N) B) -> (C) { C(i, j) +=! A(i, k) * B(k, j) }
def distances(float(N, K) X, float(M, K) C) -> (D) {
  S(n, m) +=! (X(n, k) - C(m, k)) * (X(n, k) - C(m, k))
  D(n, m) = sqrt(S(n, m))
}
""")
# A function, the shapes of its arguments, and the operations of its forward pass.
KERNELS: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]], int]] = {
    "matmul": (PROGRAM.matmul, [(1024, 1024)] * 2, 2 * 1024**3),
    "distances": (PROGRAM.distances, [(2048, 64), (512, 64)], 3 * 2048 * 512 * 64),
    "add": (PROGRAM.add, [(1 << 22,)] * 2, 1 << 22),
    "outer": (PROGRAM.matmul, [(4096, 64), (64, 4096)], 2 * 64 * 4096**2),
    "conv": (functools.partial(ops.conv2d, padding=1), [(8, 64, 56, 56), (64, 64, 3, 3)], 2 * 8 * 56**2 * 64**2 * 9),
    "conv-last": (
        functools.partial(ops.conv2d, padding=1, channels_last=True),
        [(8, 56, 56, 64), (3, 3, 64, 64)],
        2 * 8 * 56**2 * 64**2 * 9,
    ),
    "attention": (ops.scaled_dot_product_attention, [(2, 4, 1024, 64)] * 3, 4 * 8 * 1024**2 * 64),
    "layer_norm": (lambda x, w, b: ops.layer_norm(x, (1024,), w, b), [(4096, 1024), (1024,), (1024,)], 8 << 22),
}
FILTERS = {"part": ("large", "small"), "kernel": tuple(KERNELS), "pass": ("forward", "training")}

CHAIN = 200  # small calls in one executable, so that starting it counts for little


def cases(settings: Settings) -> Iterator[Case]:
    for name, (function, shapes, flops) in KERNELS.items():
        if settings.wants(kernel=name):
            arrays = random_arrays(*shapes)
            if settings.wants(**{"pass": "forward"}):
                ours, theirs = compiled(function, arrays), functools.partial(function, *arrays)
                traffic = sum(x.nbytes for x in (*arrays, theirs()))
                yield Case(f"{name} forward", "forward", ours, {"NumPy": theirs}, flops, traffic=traffic)
            if settings.wants(**{"pass": "training"}):
                yield training(name, function, arrays, flops)


def compiled(function: Callable[..., Any], arrays: Any) -> Callable[[], Any]:
    jitted, placed = jax.jit(function), [jnp.array(x) for x in arrays]
    return lambda: jax.block_until_ready(jitted(*placed))


def training(name: str, function: Callable[..., Any], arrays: Any, flops: int) -> Case:
    """NumPy's arrays have no autograd through an operator, so the peer is the same call on PyTorch's tensors."""
    (seed,) = random_arrays(function(*arrays).shape)
    tensors = [torch.from_numpy(x).requires_grad_() for x in arrays]

    def in_jax(seed: Any, *inputs: Any) -> Any:
        y, pullback = jax.vjp(function, *inputs)
        return y, *pullback(seed)

    def in_pytorch() -> Any:
        y = function(*tensors)
        return y, *torch.autograd.grad(y, tensors, torch.from_numpy(seed))

    ours, traffic = compiled(in_jax, [seed, *arrays]), 2 * sum(x.nbytes for x in (*arrays, seed))
    return Case(f"{name} training", "training", ours, {"PyTorch": in_pytorch}, 3 * flops, traffic=traffic)


def show_small_calls(settings: Settings) -> bool:
    arrays = random_arrays((16,), (16,))

    def chained(add: Callable[..., Any], count: int) -> Callable[[], Any]:
        return compiled(lambda a, b: functools.reduce(add, [b] * count, a), arrays)

    scanned = compiled(lambda a, b: jax.lax.fori_loop(0, CHAIN, lambda _, c: PROGRAM.add(c, b), a), arrays)
    calls = [chained(PROGRAM.add, CHAIN), scanned, chained(PROGRAM.add, 1), chained(operator.add, 1)]
    if not all(np.array_equal(call(), functools.reduce(np.add, [arrays[1]] * CHAIN, arrays[0])) for call in calls[:2]):
        print("adding vectors: WRONG")
        return False
    chain, loop, single, theirs = race(calls, settings.rounds)
    figures = {
        f"each of {CHAIN} calls in a row": chain / CHAIN,
        f"each of {CHAIN} calls in a loop": loop / CHAIN,
        "a jitted function of one call": single,
        "a jitted function of JAX's own addition": theirs,
    }
    print("\nAdding two vectors of 16 elements")
    for name, seconds in figures.items():
        print(f"{name:44}{seconds * 1e6:9.2f} µs")
        settings.note(f"adding two vectors of 16 elements, {name}", seconds * 1e6, "µs")
    return True


def run(settings: Settings) -> bool:
    all_right = not settings.wants(part="large") or compete(cases(settings), settings)
    return (not settings.wants(part="small") or show_small_calls(settings)) and all_right
