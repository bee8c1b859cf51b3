"""A def with its sizes and the ways that a skilled user would write it; out come cases, forward and gradient.

workload = Workload(SOURCE, "lower_matmul", {"N": 1024, "M": 1024}, (lambda L, X: L.tril() @ X,))
case = workload.case("gradient")   ours, against PyTorch eager, torch.compile and jax.jit
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import tcdsl
from benchmarks.common_formulas import Formula, Tensor
from benchmarks.harness import Case
from tcdsl.api.function import routine_of
from tcdsl.arith.sizes import shape_of
from tcdsl.tuning.flops import count_flops

RESULTS = ("forward", "gradient")

load = functools.cache(tcdsl.load)


def gradient_of(formula: Formula, statics: list[int], is_compiled: bool = False) -> Formula:
    """A function of the tensors and the seed. A compiler takes `torch.func` whole; eagerly, autograd costs less."""

    def traceable(*tensors: Tensor) -> Tensor:
        return torch.func.vjp(lambda *inputs: formula(*inputs, *statics), *tensors[:-1])[1](tensors[-1])

    def eager(*tensors: Tensor) -> Tensor:
        inputs = [x.detach().requires_grad_() for x in tensors[:-1]]
        return torch.autograd.grad(formula(*inputs, *statics), inputs, tensors[-1])

    return traceable if is_compiled else eager


def title(peer: str, formula: Formula) -> str:
    """`cost_volume_by_bands` under the peer "eager" is "eager by bands"."""
    return " by ".join([peer, *formula.__name__.split("_by_")[1:]]).replace("_", " ")


@dataclass(frozen=True)
class Workload:
    source: Path
    name: str
    sizes: Mapping[str, int]  # and static scalars
    formulas: tuple[Formula, ...]  # each runs eagerly, and compiled too
    has_kinks: bool = False  # rounding could put a value on either side of one, and so change the gradient

    def function(self, result: str) -> tcdsl.Function:
        forward = load(self.source)[self.name]
        return forward if result == "forward" else tcdsl.grad(forward)

    def arguments(self, device: str) -> tuple[list[Tensor], list[int], Tensor]:
        """The tensors, the static scalars that follow them, and a seed."""
        definition = routine_of(self.function("forward")).definition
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
        function, eager, traced = self.function(result), list(self.formulas), list(self.formulas)
        ours = theirs = [*tensors, *statics]
        traffic = sum(x.nbytes for x in tensors)
        if result == "gradient":
            eager = [gradient_of(formula, statics) for formula in self.formulas]
            traced = [gradient_of(formula, statics, is_compiled=True) for formula in self.formulas]
            ours, theirs, traffic = [*ours, seed], [*tensors, seed], 2 * traffic
        peers = {title("eager", plain): formula for plain, formula in zip(self.formulas, eager, strict=True)}
        if compiles:
            torch.compiler.reset()  # all gradients are one piece of code, of which it keeps only a few versions
            for plain, formula in zip(self.formulas, traced, strict=True):
                peers[title("torch.compile", plain)] = torch.compile(formula, fullgraph=True, dynamic=False)
        calls = {name: functools.partial(peer, *theirs) for name, peer in peers.items()}
        return Case(
            f"{self.name} {result}",
            f"{self.source.stem} {result}",
            functools.partial(function, *ours),
            {**calls, **(self.jax_peers(result) if compiles and device == "cpu" else {})},
            count_flops(routine_of(function).definition, self.sizes),
            traffic=traffic + seed.nbytes,
        )

    def jax_peers(self, result: str) -> dict[str, Callable[[], Any]]:
        from benchmarks import jax_formulas  # a GPU machine need not have JAX

        tensors, statics, seed = self.arguments("cpu")
        arrays, seeds = [x.numpy() for x in tensors], [seed.numpy()] if result == "gradient" else []
        return {
            title("jax.jit", formula): jax_formulas.jitted(formula, arrays, statics, seeds)
            for formula in jax_formulas.FORMULAS[self.name]
        }
