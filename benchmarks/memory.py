"""Formulas whose table of pairs dwarfs their arguments: time against PyTorch, and the workspace at far larger sizes.

The workspace is read from the compiled kernels, which are not run at those sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

import tcdsl
from benchmarks.common_formulas import Tensor
from benchmarks.harness import Case, Settings, compete, race
from benchmarks.workload import RESULTS, load
from tcdsl.api.function import routine_of
from tcdsl.arith.sizes import shape_of
from tcdsl.tuning.flops import count_flops

SOURCE = Path(__file__).with_suffix(".tc")


def distances(X: Tensor, Z: Tensor) -> Tensor:
    """Squared, by a matrix product."""
    return torch.addmm((X * X).sum(1, keepdim=True) + (Z * Z).sum(1), X, Z.T, alpha=-2)


def attention(Q: Tensor, K: Tensor, V: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(Q[None, None], K[None, None], V[None, None], scale=1.0)[0, 0]


def cross_entropy(X: Tensor, W: Tensor, T: Tensor) -> Tensor:
    return F.cross_entropy(X @ W.T, T)


def one_way_chamfer(X: Tensor, Z: Tensor) -> Tensor:
    return distances(X, Z).amin(1).mean()


def chamfer(X: Tensor, Z: Tensor) -> Tensor:
    S = distances(X, Z)
    return S.amin(1).mean() + S.amin(0).mean()


def gaussian_sum(X: Tensor, Z: Tensor, V: Tensor) -> Tensor:
    return (distances(X, Z) / -8).exp() @ V


def contrastive(X: Tensor, Z: Tensor) -> Tensor:
    S = X @ Z.T
    return (S.logsumexp(1) + S.logsumexp(0) - 2 * S.diagonal()).mean()


def sinkhorn(X: Tensor, Z: Tensor) -> Tensor:
    C = -distances(X, Z)
    return (C - (C - C.logsumexp(1, keepdim=True)).logsumexp(0)).logsumexp(1)


@dataclass(frozen=True)
class Loss:
    peer: Callable[..., Tensor]
    timed: tuple[int, int, int]  # N, M and D
    full: tuple[int, int, int]


LOSSES = {
    "attention": Loss(attention, (4096, 4096, 64), (8192, 8192, 64)),
    "cross_entropy": Loss(cross_entropy, (3072, 8009, 128), (8192, 50257, 768)),
    "cross_entropy_by_logsumexp": Loss(cross_entropy, (3072, 8009, 128), (8192, 50257, 768)),
    "one_way_chamfer": Loss(one_way_chamfer, (4000, 4000, 3), (20_000, 20_000, 3)),
    "chamfer": Loss(chamfer, (4000, 4000, 3), (20_000, 20_000, 3)),
    "gaussian_sum": Loss(gaussian_sum, (4000, 4000, 64), (100_000, 100_000, 64)),
    "contrastive": Loss(contrastive, (4096, 4096, 128), (32_768, 32_768, 512)),
    "sinkhorn": Loss(sinkhorn, (3000, 3000, 3), (100_000, 100_000, 3)),
}
FILTERS = {"formula": tuple(LOSSES), "result": RESULTS}


def function_of(name: str, result: str) -> tcdsl.Function:
    return load(SOURCE)[name] if result == "forward" else tcdsl.grad(load(SOURCE)[name])


def arguments_of(function: tcdsl.Function, sizes: Sequence[int], device: str = "cpu") -> list[Tensor]:
    """Floats are multiples of 1/256, so that both sides find the same distances and ties in three dimensions."""
    known, generator = dict(zip("NMD", sizes, strict=True)), torch.Generator().manual_seed(0)
    return [
        (torch.randn(shape, generator=generator, device=device) * known["D"] ** -0.25 * 256).round() / 256
        if parameter.type.is_float
        else torch.randint(known["M"], shape, generator=generator, device=device)
        for parameter in routine_of(function).definition.parameters
        for shape in [shape_of(parameter, known)]
    ]


def gradient(peer: Callable[..., Tensor], *tensors: Tensor) -> Sequence[Tensor]:
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors[:-1]]
    return list(torch.autograd.grad(peer(*inputs), [x for x in inputs if x.requires_grad], tensors[-1]))


def call_of(name: str, result: str) -> functools.partial[Tensor]:
    function = function_of(name, result)
    return functools.partial(function, *arguments_of(function, LOSSES[name].timed))


def cases(settings: Settings) -> Iterator[Case]:
    for name, result in settings.combinations(FILTERS):
        loss, ours = LOSSES[name], call_of(name, result)
        peer = loss.peer if result == "forward" else functools.partial(gradient, loss.peer)
        flops = count_flops(routine_of(function_of(name, result)).definition, dict(zip("NMD", loss.timed, strict=True)))
        yield Case(f"{name} {result}", result, ours, {"PyTorch": functools.partial(peer, *ours.args)}, flops)


def note_workspace(name: str, result: str, settings: Settings) -> None:
    function, (rows, columns, depth) = function_of(name, result), LOSSES[name].full
    tensors = arguments_of(function, LOSSES[name].full, "meta")
    specs = [tcdsl.Spec(tuple(x.shape), str(x.dtype).removeprefix("torch.")) for x in tensors]
    workspace, inputs = tcdsl.compile(function, *specs).workspace_bytes / 2**20, sum(x.nbytes for x in tensors) / 2**20
    title = f"workspace of {name} {result}, {rows:,} by {columns:,} by {depth}, with {inputs:.3g} MiB of inputs"
    print(f"{title:112}{workspace:8.1f} MiB")
    settings.note(title, workspace, "MiB")


def run(settings: Settings) -> bool:
    if not compete(cases(settings), settings):
        return False
    print()
    for name, result in settings.combinations(FILTERS):
        note_workspace(name, result, settings)
    for name, result in settings.combinations({**FILTERS, "formula": ["chamfer"]}):
        both, one = race([call_of(name, result), call_of("one_way_chamfer", result)], settings.rounds)
        title = f"time of chamfer {result}, in calls of one_way_chamfer"
        print(f"{title:112}{both / one:8.2f}")
        settings.note(title, both / one)
    return True
