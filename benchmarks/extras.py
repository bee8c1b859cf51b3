"""The defs of extras.tc, on ragged sizes, against the fastest of PyTorch eager, `torch.compile` and `jax.jit`.

Here are their sizes and the ways that a skilled user would write them in PyTorch; jax_formulas.py has those for JAX.
"""

from __future__ import annotations

import functools
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.common_formulas import Tensor, pixel_filter, stencil3d, windows
from benchmarks.harness import Settings, compete
from benchmarks.workload import RESULTS, Workload

SOURCE = Path(__file__).with_name("extras.tc")


def min_plus(A: Tensor, B: Tensor) -> Tensor:
    return (A[:, :, None] + B).amin(1)


def conv4d(X: Tensor, filters: Tensor) -> Tensor:
    """One 3-D convolution: time joins the batch, and its taps join the channels."""
    K, steps = filters.shape[2], X.shape[2] - filters.shape[2] + 1
    frames = torch.stack([X[:, :, p : p + steps].transpose(1, 2) for p in range(K)], 3)
    Y = F.conv3d(frames.flatten(2, 3).flatten(0, 1), filters.flatten(1, 2))
    return Y.unflatten(0, (len(X), steps)).transpose(1, 2)


def distillation_loss(S: Tensor, T: Tensor) -> Tensor:
    return F.kl_div(S.log_softmax(1), T.log_softmax(1), reduction="batchmean", log_target=True)


def bilateral_filter(X: Tensor, S: Tensor) -> Tensor:
    seen = windows(X, len(S))
    weights = {tap: torch.exp(S[tap] - (x - seen[len(S) // 2, len(S) // 2]).square()) for tap, x in seen.items()}
    return sum(weights[tap] * x for tap, x in seen.items()) / sum(weights.values())


def additive_scores_by_products(Q: Tensor, K: Tensor, V: Tensor) -> Tensor:
    return (Q[:, :, None] + K[:, None]).tanh_() @ V


def additive_scores_by_broadcasting(Q: Tensor, K: Tensor, V: Tensor) -> Tensor:
    return ((Q[:, :, None] + K[:, None]).tanh() * V).sum(3)


def gravity(P: Tensor, mass: Tensor) -> Tensor:
    """With the coordinates written out, the compiler makes one loop and no N x N matrix."""
    steps = [x - x[:, None] for x in P.mT.contiguous()]
    pull = mass * torch.rsqrt(sum(step * step for step in steps) + 0.1) ** 3
    return torch.stack([(pull * step).sum(1) for step in steps], 1)


_workload = functools.partial(Workload, SOURCE)
WORKLOADS = {
    workload.name: workload
    for workload in (
        _workload("min_plus", {"N": 301, "K": 283, "M": 347}, (min_plus,)),
        _workload("pixel_filter", {"N": 2, "C": 19, "HX": 101, "WX": 135, "H": 97, "W": 131, "K": 5}, (pixel_filter,)),
        _workload("conv4d", {"N": 1, "C": 12, "T": 9, "D": 13, "H": 17, "W": 21, "M": 20, "K": 3}, (conv4d,)),
        _workload("stencil3d", {"D": 101, "H": 125, "W": 139}, (stencil3d,)),
        _workload("distillation_loss", {"N": 1531, "V": 1003}, (distillation_loss,)),
        _workload("bilateral_filter", {"C": 3, "H": 211, "W": 317, "K": 5}, (bilateral_filter,)),
        _workload(
            "additive_scores",
            {"B": 7, "N": 83, "M": 101, "D": 150},
            (additive_scores_by_products, additive_scores_by_broadcasting),
        ),
        _workload("gravity", {"N": 2003, "D": 3}, (gravity,)),
    )
}
FILTERS = {"name": tuple(WORKLOADS), "result": RESULTS}


def run(settings: Settings) -> bool:
    return compete((WORKLOADS[name].case(result) for name, result in settings.combinations(FILTERS)), settings)
