"""Kernels for run-time sizes against those for exact sizes, on the convolutions and the custom formulas.

cases(settings)   ->  "dense early forward batch typical", "dense early forward batch changed", ...

One Kernel, with its batch or with its image or sequence sizes dynamic, runs at the typical sizes and then at others.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tcdsl
from benchmarks.formulas import WORKLOADS
from benchmarks.harness import TURN, Case, Machine, Settings
from benchmarks.layers import LAYERS, PASSES, Layer
from benchmarks.workload import RESULTS, Workload
from tcdsl.api.function import routine_of
from tcdsl.tuning import measure
from tcdsl.tuning.flops import count_flops

SETS = ("dense", "other", "formulas")  # the ragged layers run only when they are named
KINDS = ("batch", "image")  # an image stands for a sequence too
PLACES = {"typical": "at the typical size", "changed": "at another size"}

# For each kind, the sizes that change. The filters of `locally_connected` tie it to one size of image.
CHANGING = {
    "conv_bias_relu": {"batch": ["N"], "image": ["H", "W"]},
    "cost_volume": {"batch": ["N"], "image": ["H", "W"]},
    "locally_connected": {"batch": ["N"]},
    "window_attention": {"batch": ["B"], "image": ["T"]},
    "lower_matmul": {"batch": ["M"], "image": ["N"]},
    "l1_distances": {"batch": ["N"], "image": ["N", "M"]},
    "dilation": {"batch": ["N"], "image": ["H", "W"]},
    "small_matmuls": {"batch": ["B"], "image": ["N", "M"]},
    "layer_norm": {"batch": ["N"]},
    "gaussian_sum": {"batch": ["N"], "image": ["N", "M"]},
}
FACTORS = (1.3, 0.77, 1.1)  # from the typical sizes to the others, which are then seldom round

Arguments = dict[str, Any]


class ShortTurns(Machine):
    """There are over 200 cases, and both sides of each run on the same threads, which are awake already."""

    def time(self, call: Callable[[], object]) -> float:
        return measure.best_time(call, TURN / 3, calls=1)


@dataclasses.dataclass(frozen=True)
class Problem:
    function: tcdsl.Function
    arguments: Arguments
    flops: int
    target: str = "cpu"

    @functools.cached_property
    def exact(self) -> Callable[[], Any]:
        return bound(tcdsl.compile(self.function, target=self.target, **self.arguments), self.arguments)


def bound(kernel: tcdsl.Kernel, arguments: Arguments) -> Callable[[], Any]:
    """A Kernel takes no static scalars but the dynamic ones."""
    return functools.partial(kernel, *(arguments[name] for name in inspect.signature(kernel).parameters))


def changed(sizes: Sequence[int]) -> list[int]:
    return [math.ceil(size * factor) for size, factor in zip(sizes, FACTORS, strict=False)]


def layer_problem(layer: Layer, pass_: str, kind: str | None = None) -> Problem:
    """With a `kind`, at the other sizes."""
    batch, channels, *image = layer.input
    (batch,), image = changed([batch]) if kind == "batch" else [batch], changed(image) if kind == "image" else image
    layer = dataclasses.replace(layer, input=(batch, channels, *image))
    return Problem(layer.function(pass_), layer.arguments(pass_, *layer.arrays("contiguous")), layer.flops)


def workload_problem(workload: Workload, result: str, kind: str | None = None) -> Problem:
    names = CHANGING[workload.name][kind] if kind else []
    sizes = {**workload.sizes, **dict(zip(names, changed([workload.sizes[name] for name in names]), strict=True))}
    tensors, statics, seed = dataclasses.replace(workload, sizes=sizes).arguments("cpu")
    function, values = workload.function(result), [*(x.numpy() for x in tensors), *statics, seed.numpy()]
    arguments = dict(zip(inspect.signature(function).parameters, values, strict=False))
    return Problem(function, arguments, count_flops(routine_of(function).definition, sizes))


def dynamic_kernel(typical: Problem, other: Problem) -> tcdsl.Kernel:
    """Whatever differs between the two is dynamic."""

    @functools.cache
    def size(usual: int, another: int) -> int | tcdsl.Dynamic:
        return usual if usual == another else tcdsl.Dynamic(usual)

    def example(x: Any, y: Any) -> Any:
        return size(x, y) if isinstance(x, int) else tcdsl.Spec(map(size, x.shape, y.shape), x.dtype)

    examples = {name: example(x, other.arguments[name]) for name, x in typical.arguments.items()}
    return tcdsl.compile(typical.function, target=typical.target, **examples)


def contests(title: str, problem: Callable[..., Problem], kinds: Sequence[str], settings: Settings) -> Iterator[Case]:
    typical = problem()
    for (kind,) in settings.combinations({"dynamic": kinds}):
        problems: Mapping[str, Problem] = {"typical": typical, "changed": problem(kind)}
        kernel = dynamic_kernel(*problems.values())
        for (place,) in settings.combinations({"size": tuple(PLACES)}):
            chosen = problems[place]
            ours, peers = bound(kernel, chosen.arguments), {"exact": chosen.exact}
            yield Case(f"{title} {kind} {place}", PLACES[place], ours, peers, chosen.flops, pause=0)


def cases(settings: Settings) -> Iterator[Case]:
    sets = settings.chosen["set"] or SETS
    for set_ in filter(sets.__contains__, LAYERS):
        for name, pass_ in settings.combinations({"name": tuple(LAYERS[set_]), "result": PASSES}):
            problem = functools.partial(layer_problem, LAYERS[set_][name], pass_)
            yield from contests(f"{set_} {name} {pass_}", problem, KINDS, settings)
    for name, result in itertools.product(WORKLOADS, RESULTS):
        if "formulas" in sets and settings.wants(name=name, result=result):
            problem = functools.partial(workload_problem, WORKLOADS[name], result)
            yield from contests(f"{name} {result}", problem, tuple(CHANGING[name]), settings)
