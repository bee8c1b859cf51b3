"""The cases of the suite `operators` for grid_sample, ctc_loss, selective_scan and lfilter."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy.signal
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import attention
from benchmarks.harness import Case
from benchmarks.losses import LAST, Problem, tensors
from tcdsl import ops

Array = Any
_TAPS = {"nearest": 1, "bilinear": 4, "bicubic": 16}


def grid_sample(
    shape: tuple[int, ...], points: tuple[int, int], mode: str = "bilinear", padding: str = "zeros", **layout: str
) -> Problem:
    """A turned image, with a pixel or so of noise in each point."""
    X, noise = tensors(shape, (shape[0], *points, 2), **layout)
    turn = torch.tensor([[1, 0.2, 0], [-0.2, 1, 0]]).expand(shape[0], 2, 3)
    grid = F.affine_grid(turn, [*shape[:2], *points], False) + noise * 2 / shape[3]
    flops = 2 * _TAPS[mode] * math.prod((*shape[:2], *points))
    return Problem(lambda f, X, grid: f.grid_sample(X, grid, mode, padding, False), [X, grid], flops)


def ctc_loss(frames: int, batch: int, classes: int, labels: int, form: str = "full") -> Problem:
    """A log_softmax comes first, as PyTorch's gradient needs one. Ragged lengths go down to a tenth of the longest.

    The logits favour one alignment, as a trained model's do. On noise, PyTorch's gradient keeps only three digits.
    """
    shares = torch.ones(batch) if form == "full" else torch.linspace(1, 0.1, batch)
    heard, lengths = (shares * frames).ceil().long(), (shares * labels).ceil().long()
    targets = torch.randint(1, classes, (batch, labels), generator=torch.Generator().manual_seed(0))
    path = torch.zeros(frames, batch, dtype=torch.long)
    for sample, length in enumerate(lengths.tolist()):
        path[torch.arange(length) * heard[sample] // length, sample] = targets[sample, :length]
    logits = tensors((frames, batch, classes))[0] + (math.log(classes) + 3) * F.one_hot(path, classes)
    targets = targets[torch.arange(labels) < lengths[:, None]] if form == "joined" else targets
    flops = 8 * int((heard * lengths).sum())
    return Problem(lambda f, X: f.ctc_loss(X.log_softmax(2), targets, heard, lengths), [logits], flops)


def plain_scan(x: Tensor, step: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    h, rows = x.new_zeros(len(x), *a.shape), []
    for driven, dt, b_t, c_t in zip(*(each.unbind(1) for each in (step * x, step, b, c)), strict=True):
        h = torch.addcmul((dt[..., None] * a).exp() * h, driven[..., None], b_t[:, None])
        rows.append(h @ c_t[..., None])
    return torch.stack(rows, 1)[..., 0]


def selective_scan(B: int, T: int, D: int, N: int) -> Problem:
    x, step, a, b, c = tensors((B, T, D), (B, T, D), (D, N), (B, T, N), (B, T, N))
    inputs = [x, step.sigmoid() / 10, -a.exp(), b, c]
    return Problem(lambda f, *given: (plain_scan if f is F else ops.selective_scan)(*given), inputs, 8 * B * T * D * N)


def lagged_products(g: Array, x: Array, lags: int) -> Array:
    """For each lag, the sum of g[t] * x[t - lag]."""
    rows = zip(np.atleast_2d(g), np.atleast_2d(x), strict=True)
    if lags > 16:
        return sum(np.correlate(np.pad(g_row, (0, lags - 1)), x_row) for g_row, x_row in rows)
    flat_g, flat_x = (np.pad(np.atleast_2d(each), ((0, 0), (0, lags))).ravel() for each in (g, x))
    return np.array([flat_g[lag:] @ flat_x[: len(flat_x) - lag] for lag in range(lags)])


def scipy_training(b: Array, a: Array, x: Array, seed: Array) -> tuple[Array, ...]:
    """The gradients by hand: the adjoint of a filter is the same filter, run backwards."""
    y, one = scipy.signal.lfilter(b, a, x), np.ones(1, x.dtype)
    back = scipy.signal.lfilter(one, a, seed[..., ::-1])
    g = back[..., ::-1].copy()
    d_x = scipy.signal.lfilter(b, one, back)[..., ::-1]
    return lagged_products(g, x, len(b)), -lagged_products(g, y, len(a)), d_x


class Filter:
    """A Butterworth filter of some order, or a window's taps. Forward, ours takes NumPy's arrays as SciPy's does."""

    def __init__(self, shape: tuple[int, ...], dtype: str, order: int = 0, taps: int = 0, cutoff: float = 0.4) -> None:
        b, a = scipy.signal.butter(order, cutoff) if order else (scipy.signal.firwin(taps, cutoff), np.ones(1))
        x, self.seed = np.random.default_rng(0).standard_normal((2, *shape)).astype(dtype)
        self.arrays: Sequence[Array] = (b.astype(dtype), a.astype(dtype), x)

    def case(self, name: str, kind: str, result: str) -> Case:
        b, a, x = self.arrays
        ours: Callable[[], Any] = functools.partial(ops.lfilter, b, a, x)
        peer, passes = functools.partial(scipy.signal.lfilter, b, a, x), 1
        if result != "forward":
            ours = attention.call(ops.lfilter, list(map(torch.from_numpy, (b, a, x, self.seed))), result)
            peer, passes = functools.partial(scipy_training, b, a, x, self.seed), 3
        flops, traffic = passes * 2 * (len(b) + len(a) - 1) * x.size, min(passes, 2) * 2 * x.nbytes
        return Case(f"{kind} {name} {result}", kind, ours, {"SciPy": peer}, flops, x.dtype.name, traffic=traffic)


_make = functools.partial
PROBLEMS: dict[str, dict[str, Callable[[], Problem | Filter]]] = {
    "grid_sample": {
        "4x3x256x256": _make(grid_sample, (4, 3, 256, 256), (256, 256)),
        "64x1x28x28": _make(grid_sample, (64, 1, 28, 28), (28, 28)),
        "4x64x47x61 border": _make(grid_sample, (4, 64, 47, 61), (47, 61), padding="border"),
        "4x32x56x56 channels-last": _make(grid_sample, (4, 32, 56, 56), (56, 56), format=LAST),
        "8x32x100x134 at 300x4": _make(grid_sample, (8, 32, 100, 134), (300, 4)),
        "4x3x200x300 nearest": _make(grid_sample, (4, 3, 200, 300), (200, 300), "nearest"),
        "2x3x160x160 bicubic reflection": _make(grid_sample, (2, 3, 160, 160), (160, 160), "bicubic", "reflection"),
    },
    "ctc_loss": {
        "200x32x29, 40 labels": _make(ctc_loss, 200, 32, 29, 40),
        "400x16x32, 100 labels, ragged": _make(ctc_loss, 400, 16, 32, 100, "ragged"),
        "150x16x1000, 30 labels, ragged": _make(ctc_loss, 150, 16, 1000, 30, "ragged"),
        "26x64x37, 11 labels, joined": _make(ctc_loss, 26, 64, 37, 11, "joined"),
    },
    "selective_scan": {
        "1x77x100x4": _make(selective_scan, 1, 77, 100, 4),
        "2x512x384x16": _make(selective_scan, 2, 512, 384, 16),
    },
    "lfilter": {
        "480000, order 1": _make(Filter, (480_000,), "float32", order=1),
        "200000, order 4, narrow, float64": _make(Filter, (200_000,), "float64", order=4, cutoff=0.06),
        "16000, order 8, float64": _make(Filter, (16_000,), "float64", order=8),
        "2x44100, order 2": _make(Filter, (2, 44_100), "float32", order=2),
        "61x5003, order 6, float64": _make(Filter, (61, 5003), "float64", order=6),
        "100000, 101 taps, float64": _make(Filter, (100_000,), "float64", taps=101),
        "8x16000, 513 taps": _make(Filter, (8, 16_000), "float32", taps=513),
    },
}
KINDS = tuple(PROBLEMS)


def cases(kind: str, result: str) -> Iterator[Case]:
    for name, make in PROBLEMS[kind].items():
        yield make().case(name, kind, result)
