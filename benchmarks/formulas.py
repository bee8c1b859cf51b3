"""The defs of workloads.tc against the fastest of PyTorch eager, `torch.compile` and `jax.jit`.

Here are their sizes and the ways that a skilled user would write them in PyTorch; jax_formulas.py has those for JAX.
"""

from __future__ import annotations

import functools
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.common_formulas import Tensor, small_matmuls
from benchmarks.harness import Settings, compete
from benchmarks.workload import RESULTS, Workload

SOURCE = Path(__file__).with_name("workloads.tc")


def conv_bias_relu(X: Tensor, K: Tensor, B: Tensor) -> Tensor:
    return F.conv2d(X, K, B, padding=1).relu_()


def cost_volume_by_slices(A: Tensor, B: Tensor, R: int) -> Tensor:
    (N, _, H, W), reach = A.shape, 2 * R + 1
    padded = F.pad(B, (R, R, R, R))
    planes = [(A * padded[:, :, i : i + H, j : j + W]).sum(1) for i in range(reach) for j in range(reach)]
    return torch.stack(planes, 1).view(N, reach, reach, H, W)


def cost_volume_by_bands(A: Tensor, B: Tensor, R: int) -> Tensor:
    """Whole rows against whole rows, of which a band is kept: more arithmetic, but all of it in matrix products."""
    H, W = A.shape[2:]
    rows, padded = A.permute(0, 2, 3, 1).contiguous(), F.pad(B, (R, R, R, R)).transpose(1, 2)
    band = torch.arange(W, device=A.device)[:, None] + torch.arange(2 * R + 1, device=A.device)
    bands = [(rows @ padded[:, i : i + H]).gather(3, band.expand(len(A), H, -1, -1)) for i in range(2 * R + 1)]
    return torch.stack(bands, 1).permute(0, 1, 4, 2, 3).contiguous()


def locally_connected(X: Tensor, filters: Tensor) -> Tensor:
    OH, OW, M, _, K, _ = filters.shape
    patches = F.unfold(X, K).permute(2, 0, 1)
    return (patches @ filters.reshape(OH * OW, M, -1).mT).permute(1, 2, 0).reshape(len(X), M, OH, OW)


def window_attention(Q: Tensor, K: Tensor, V: Tensor, R: int) -> Tensor:
    """Each block of R queries sees its own block of keys and the one before. R divides the length."""
    B, T, D = Q.shape

    def with_previous(x: Tensor) -> Tensor:
        blocks = F.pad(x, (0, 0, R, 0)).view(B, -1, R, D)
        return torch.cat([blocks[:, :-1], blocks[:, 1:]], 2)

    query = torch.arange(T, device=Q.device).view(1, -1, R, 1)
    key = query[:, :, :1] - R + torch.arange(2 * R, device=Q.device)
    seen = (key >= 0) & (key <= query) & (key > query - R)
    blocks = F.scaled_dot_product_attention(Q.view(B, -1, R, D), with_previous(K), with_previous(V), seen)
    return blocks.reshape(B, T, D)


def lower_matmul(L: Tensor, X: Tensor) -> Tensor:
    return L.tril() @ X


def l1_distances_by_cdist(A: Tensor, B: Tensor) -> Tensor:
    return torch.cdist(A, B, p=1)


def l1_distances_by_broadcasting(A: Tensor, B: Tensor) -> Tensor:
    return (A[:, None] - B).abs().sum(2)


def dilation(X: Tensor, S: Tensor) -> Tensor:
    K = S.shape[1]
    H, W = (size - K + 1 for size in X.shape[2:])
    shifted = (X[:, :, i : i + H, j : j + W] + S[:, i, j, None, None] for i in range(K) for j in range(K))
    return functools.reduce(torch.maximum, shifted)


def layer_norm(X: Tensor, G: Tensor, B: Tensor) -> Tensor:
    return F.layer_norm(X, G.shape, G, B, 1e-5)


def gaussian_sum_by_products(X: Tensor, Z: Tensor, V: Tensor) -> Tensor:
    """-|x - z|^2 is 2 x.z - |x|^2 - |z|^2, which is one matrix product with two more columns."""
    left = torch.cat([2 * X, -X.square().sum(1, keepdim=True), torch.ones_like(X[:, :1])], 1)
    right = torch.cat([Z, torch.ones_like(Z[:, :1]), -Z.square().sum(1, keepdim=True)], 1)
    return (left @ right.mT).exp_() @ V


def gaussian_sum_by_broadcasting(X: Tensor, Z: Tensor, V: Tensor) -> Tensor:
    """With the coordinates written out, the compiler makes one loop and no N x M matrix."""
    distances = sum((X[:, d, None] - Z[:, d]).square() for d in range(X.shape[1]))
    return (torch.exp(-distances) * V).sum(1)


_workload = functools.partial(Workload, SOURCE)
WORKLOADS = {
    workload.name: workload
    for workload in (
        _workload("conv_bias_relu", {"N": 8, "C": 64, "H": 56, "W": 56, "M": 64}, (conv_bias_relu,), has_kinks=True),
        _workload(
            "cost_volume", {"N": 4, "C": 64, "H": 48, "W": 64, "R": 4}, (cost_volume_by_bands, cost_volume_by_slices)
        ),
        _workload(
            "locally_connected",
            {"N": 16, "C": 16, "H": 18, "W": 18, "OH": 16, "OW": 16, "M": 32, "K": 3},
            (locally_connected,),
        ),
        _workload("window_attention", {"B": 8, "T": 1024, "D": 64, "R": 64}, (window_attention,)),
        _workload("lower_matmul", {"N": 1024, "M": 1024}, (lower_matmul,)),
        _workload(
            "l1_distances", {"N": 512, "M": 512, "D": 128}, (l1_distances_by_cdist, l1_distances_by_broadcasting)
        ),
        _workload("dilation", {"N": 4, "C": 32, "H": 64, "W": 64, "K": 5}, (dilation,)),
        _workload("small_matmuls", {"B": 500, "N": 26, "M": 26, "K": 72}, (small_matmuls,)),
        _workload("layer_norm", {"N": 4096, "D": 768}, (layer_norm,)),
        _workload(
            "gaussian_sum", {"N": 4096, "M": 4096, "D": 3}, (gaussian_sum_by_products, gaussian_sum_by_broadcasting)
        ),
    )
}
FILTERS = {"name": tuple(WORKLOADS), "result": RESULTS}


def run(settings: Settings) -> bool:
    return compete((WORKLOADS[name].case(result) for name, result in settings.combinations(FILTERS)), settings)
