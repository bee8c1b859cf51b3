"""The defs of workloads.tc, each with its sizes and the ways that a skilled user would write it in PyTorch.

workload = WORKLOADS["dilation"]
case = workload.case("gradient", "cuda")   ours, against PyTorch eager and torch.compile
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F

import tcdsl
from benchmarks.harness import Case
from tcdsl.measure import count_flops
from tcdsl.sizes import shape_of

Tensor: TypeAlias = Any
Formula: TypeAlias = Callable[..., Tensor]

RESULTS = ("forward", "gradient")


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


def small_matmuls(X: Tensor, Z: Tensor) -> Tensor:
    return X @ Z.mT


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


@functools.cache
def program() -> tcdsl.Program:
    return tcdsl.load(Path(__file__).with_name("workloads.tc"))


def gradient_of(formula: Formula, statics: list[int], is_compiled: bool = False) -> Formula:
    """A function of the tensors and the seed. A compiler takes `torch.func` whole; eagerly, autograd costs less."""

    def traceable(*tensors: Tensor) -> Tensor:
        return torch.func.vjp(lambda *inputs: formula(*inputs, *statics), *tensors[:-1])[1](tensors[-1])

    def eager(*tensors: Tensor) -> Tensor:
        inputs = [x.detach().requires_grad_() for x in tensors[:-1]]
        return torch.autograd.grad(formula(*inputs, *statics), inputs, tensors[-1])

    return traceable if is_compiled else eager


@dataclass(frozen=True)
class Workload:
    name: str
    sizes: Mapping[str, int]  # and static scalars
    formulas: tuple[Formula, ...]  # each runs eagerly; the last, which suits a compiler best, is compiled too
    has_kinks: bool = False  # rounding could put a value on either side of one, and so change the gradient

    def arguments(self, device: str) -> tuple[list[Tensor], list[int], Tensor]:
        """The tensors, the static scalars that follow them, and a seed."""
        definition = program()[self.name]._origin.generic
        generator = torch.Generator().manual_seed(0)
        arrays: list[Any] = [parameter for parameter in definition.parameters if not parameter.static]
        *tensors, seed = (
            torch.randn(shape_of(tensor, self.sizes), generator=generator).to(device)
            for tensor in (*arrays, definition.tensors["Y"])
        )
        if self.has_kinks:  # odd sixteenths have exact products and sums, and the last tensor keeps those off zero
            tensors = [(x * 8).floor() / 8 + 1 / 16 for x in tensors]
            tensors[-1] += 1 / 512
        return tensors, [self.sizes[p.name] for p in definition.parameters if p.static], seed

    def case(self, result: str, device: str = "cpu", compiles: bool = True) -> Case:
        """`result` is one of RESULTS. A gradient's time includes the forward work that it needs."""
        tensors, statics, seed = self.arguments(device)
        function, formulas, to_compile = program()[self.name], list(self.formulas), self.formulas[-1]
        ours = theirs = [*tensors, *statics]
        traffic = sum(x.nbytes for x in tensors)
        if result == "gradient":
            function, formulas = tcdsl.grad(function), [gradient_of(formula, statics) for formula in formulas]
            to_compile = gradient_of(to_compile, statics, is_compiled=True)
            ours, theirs, traffic = [*ours, seed], [*tensors, seed], 2 * traffic
        titles = [" by ".join(["eager", *formula.__name__.split("_by_")[1:]]) for formula in self.formulas]
        peers = dict(zip(titles, formulas, strict=True))
        if compiles:
            torch.compiler.reset()  # all gradients are one piece of code, of which it keeps only a few versions
            peers["torch.compile"] = torch.compile(to_compile, fullgraph=True, dynamic=False)
        return Case(
            f"{self.name} {result}",
            f"formulas {result}",
            functools.partial(function, *ours),
            {title: functools.partial(peer, *theirs) for title, peer in peers.items()},
            count_flops(function._origin.generic, self.sizes),
            traffic=traffic + seed.nbytes,
        )


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("conv_bias_relu", {"N": 8, "C": 64, "H": 56, "W": 56, "M": 64}, (conv_bias_relu,), has_kinks=True),
        Workload(
            "cost_volume", {"N": 4, "C": 64, "H": 48, "W": 64, "R": 4}, (cost_volume_by_bands, cost_volume_by_slices)
        ),
        Workload(
            "locally_connected",
            {"N": 16, "C": 16, "H": 18, "W": 18, "OH": 16, "OW": 16, "M": 32, "K": 3},
            (locally_connected,),
        ),
        Workload("window_attention", {"B": 8, "T": 1024, "D": 64, "R": 64}, (window_attention,)),
        Workload("lower_matmul", {"N": 1024, "M": 1024}, (lower_matmul,)),
        Workload("l1_distances", {"N": 512, "M": 512, "D": 128}, (l1_distances_by_cdist, l1_distances_by_broadcasting)),
        Workload("dilation", {"N": 4, "C": 32, "H": 64, "W": 64, "K": 5}, (dilation,)),
        Workload("small_matmuls", {"B": 500, "N": 26, "M": 26, "K": 72}, (small_matmuls,)),
        Workload("layer_norm", {"N": 4096, "D": 768}, (layer_norm,)),
        Workload(
            "gaussian_sum", {"N": 4096, "M": 4096, "D": 3}, (gaussian_sum_by_products, gaussian_sum_by_broadcasting)
        ),
    )
}
