"""Random arguments for the recurrences, from a generator and the sizes. Every system that they make is stable.

X, A = channels(1, "CT", random, C=64, T=48000)
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.random import Generator

from benchmarks.layers import Array


def normal(random: Generator, *shape: int) -> Array:
    return random.standard_normal(shape, np.float32)


def uniform(random: Generator, low: float, high: float, *shape: int) -> Array:
    return np.asarray(random.uniform(low, high, shape), np.float32)


def channels(order: int, axes: str, random: Generator, **sizes: int) -> list[Any]:
    """A signal, and `order` coefficients for each channel."""
    each = [sizes["C"]] if "C" in axes else []
    coefficients = [uniform(random, 0.5, 0.95, *each), uniform(random, -0.9, -0.5, *each)]
    return [normal(random, *(sizes[axis] for axis in axes)), *coefficients[:order]]


def selective_scan(random: Generator, B: int, T: int, D: int, N: int) -> list[Any]:
    step, decay = uniform(random, 0.001, 0.1, B, T, D), uniform(random, -16, -1, D, N)
    return [normal(random, B, T, D), step, decay, normal(random, B, T, N), normal(random, B, T, N)]


def gru(random: Generator, T: int, B: int, D: int) -> list[Any]:
    return [normal(random, T, B, 3, D), normal(random, 3, D, D) / D**0.5]


def rnn(random: Generator, T: int, D: int) -> list[Any]:
    return [normal(random, T, D), normal(random, D, D) / D**0.5]


def soft_dtw(random: Generator, B: int, N: int, M: int) -> list[Any]:
    """Costs that about cancel the number of paths. With large totals, float32 rounds gradients past the tolerance."""
    return [uniform(random, 0.2, 2.2, B, N, M)]


def chain(random: Generator, B: int, T: int, S: int) -> list[Any]:
    """The likelihood stays near 1, for the same reason."""
    move = normal(random, S, S)
    return [normal(random, B, T, S) - 0.5, move - np.log(np.exp(move).sum(1, keepdims=True))]


def ctc_loss(random: Generator, T: int, B: int, V: int, L: int) -> list[Any]:
    """The logits favour one alignment, as a trained model's do."""
    labels, logits = random.integers(1, V, (B, L), np.int32), normal(random, T, B, V)
    aligned = np.zeros((T, B, 1), np.int32)
    aligned[np.arange(L) * T // L, :, 0] = labels.T
    return [logits + np.float32(6) * (aligned == np.arange(V)), labels]


def diffuse(random: Generator, H: int, W: int, steps: int) -> list[Any]:
    return [normal(random, H, W), uniform(random, 0.01, 0.2, H, W), steps]


def words(random: Generator, N: int, M: int) -> list[Any]:
    return [random.integers(4, size=length, dtype=np.int32) for length in (N, M)]


def sparse(random: Generator, N: int, E: int, D: int | None = None) -> list[Any]:
    """A CSR matrix whose rows have log-normal lengths, and a dense matrix or, without D, a vector."""
    weights = random.lognormal(sigma=1.5, size=N)
    lengths = random.multinomial(E, weights / weights.sum())
    start = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    column = np.concatenate([np.sort(random.choice(N, n, replace=n > N)) for n in lengths]).astype(np.int32)
    return [start, column, normal(random, E), normal(random, N, D) if D else normal(random, N)]
