"""How our own kernels scale: all threads against one, the chunks on offer to more, and a triangle against a square.

A kernel's main stage is the one that holds its statement with the most arithmetic. Chunks do not depend on threads.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import tcdsl
from benchmarks import extras, formulas, pooling
from benchmarks.harness import Case, Settings, compete, race
from benchmarks.layers import LAYERS, PASSES, Layer, random_arrays
from benchmarks.workload import RESULTS, Workload
from tcdsl.api.kernel import prepare_call
from tcdsl.tuning.flops import count_flops

MANY_THREADS = 64

_LAYERS = LAYERS["dense"] | LAYERS["other"]
_WORKLOADS = formulas.WORKLOADS | extras.WORKLOADS

FILTERS = {
    "part": ("threads", "chunks", "triangle"),
    "name": (*_LAYERS, *pooling.SIZES, *_WORKLOADS),
    "result": (*PASSES, "gradient"),
}


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    group: str
    function: tcdsl.Function
    positional: tuple[Any, ...] = ()
    named: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __call__(self) -> Any:
        return self.function(*self.positional, **self.named)

    @functools.cached_property
    def kernel(self) -> tcdsl.Kernel:
        return tcdsl.compile(self.function, *self.positional, **self.named)

    def flops(self) -> list[tuple[int, str]]:
        """For each statement, its arithmetic and the tensor that it writes."""
        call = prepare_call(self.function, tuple(self.positional), self.named)
        definition, sizes = call.definition, call.sizes
        return [
            (count_flops(dataclasses.replace(definition, body=(statement,)), sizes), statement.target)
            for statement in definition.statements
        ]


def layer_call(name: str, layer: Layer, pass_: str) -> Call:
    arguments = layer.arguments(pass_, *layer.arrays("contiguous"))
    return Call(f"{name} {pass_}", "convolutions", layer.function(pass_), named=arguments)


def pooling_call(name: str, result: str, batch: int = pooling.INPUT[0]) -> Call:
    planes, size = (batch, pooling.INPUT[1], 1), pooling.SIZES[name]
    pool = tcdsl.library("adaptive_pool").adaptive_avg_pool
    X, d_Y = random_arrays((*planes, *pooling.INPUT[2:]), (*planes, *size))
    function, seeds = (pool, ()) if result == "forward" else (tcdsl.grad(pool), (d_Y,))
    return Call(f"{name} {result}", "pooling", function, (X, 1, *size, *seeds))


def workload_call(workload: Workload, result: str) -> Call:
    tensors, statics, seed = workload.arguments("cpu")
    values = (*tensors, *statics) if result == "forward" else (*tensors, *statics, seed)
    return Call(f"{workload.name} {result}", "formulas", workload.function(result), values)


def calls(settings: Settings) -> Iterator[Call]:
    for name, pass_ in settings.combinations({"name": tuple(_LAYERS), "result": PASSES}):
        yield layer_call(name, _LAYERS[name], pass_)
    for name, result in settings.combinations({"name": tuple(pooling.SIZES), "result": RESULTS}):
        yield pooling_call(name, result)
    for name, result in settings.combinations({"name": tuple(_WORKLOADS), "result": RESULTS}):
        yield workload_call(_WORKLOADS[name], result)


def on_one_thread(call: Callable[[], Any]) -> Any:
    threads = tcdsl.get_num_threads()
    tcdsl.set_num_threads(1)
    try:
        return call()
    finally:
        tcdsl.set_num_threads(threads)


def against_one_thread(call: Call) -> Case:
    peers = {"one thread": functools.partial(on_one_thread, call)}
    return Case(call.name, call.group, call, peers, sum(flops for flops, _ in call.flops()))


def stages(kernel: tcdsl.Kernel) -> list[tuple[str, int]]:
    """The title of each stage, which names the tensors that it writes, and its chunks."""
    parts = re.split(r'(?m)^  section "(.*)":$', kernel.emit("loops"))
    return [
        (title, max(map(int, re.findall(r"parallel \S+ in 0:(\d+):", body)), default=1))
        for title, body in zip(parts[1::2], parts[2::2], strict=True)
    ]


def main_chunks(call: Call, found: list[tuple[str, int]]) -> int:
    """A statement that was fused away has no stage of its own, so the next heaviest decides."""
    for _, tensor in sorted(call.flops(), reverse=True):
        if counts := [chunks for title, chunks in found if re.search(rf"(^|, ){re.escape(tensor)}\b", title)]:
            return max(counts)
    return min(chunks for _, chunks in found)


def show_chunks(settings: Settings) -> None:
    print(f"{'kernel':32}{'main stage':>11}  chunks of each stage")
    counts = {}
    for call in calls(settings):
        found = stages(call.kernel)
        counts[call.name] = main_chunks(call, found)
        print(f"{call.name:32}{counts[call.name]:11}  {'; '.join(f'{title}: {n}' for title, n in found)}", flush=True)
    few = [f"{name} ({count})" for name, count in counts.items() if count < MANY_THREADS]
    print(f"under {MANY_THREADS}: {', '.join(few) or 'none'}\n")
    if not settings.chosen["name"] and not settings.chosen["result"]:
        ample = f"kernels whose main stage has chunks for {MANY_THREADS} threads"
        settings.note(ample, len(counts) - len(few), f"of {len(counts)}")
        settings.note(
            "the fewest chunks of a main stage", min(counts.values()), f"({min(counts, key=counts.__getitem__)})"
        )


def show_triangle(settings: Settings) -> None:
    workload = formulas.WORKLOADS["lower_matmul"]
    full = tcdsl.define("def full(float(N, N) L, float(N, M) X) -> (Y) { Y(i, j) +=! L(i, k) * X(k, j) }").full
    contenders = [functools.partial(f, *workload.arguments("cpu")[0]) for f in (workload.function("forward"), full)]
    triangle, square = race(contenders, settings.rounds)
    print(f"lower_matmul takes {triangle * 1e3:.2f} ms, {triangle / square:.0%} of a full product's time\n")
    settings.note("`lower_matmul`'s time as a share of our full product's", 100 * triangle / square, "%")


def run(settings: Settings) -> bool:
    if settings.wants(part="chunks"):
        show_chunks(settings)
    if settings.wants(part="triangle", name="lower_matmul", result="forward"):
        show_triangle(settings)
    return not settings.wants(part="threads") or compete(map(against_one_thread, calls(settings)), settings)
