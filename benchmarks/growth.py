"""Time and memory at ten times each workload's batch, against the work. At 1 they grow just as the work does.

The work is the arithmetic. Memory is a call's peak: its inputs, its outputs and the kernel's scratch memory,
which is all that a kernel allocates. Both sizes run on data that has left the caches: the small call goes round
ten copies of its arguments.
"""

from __future__ import annotations

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tcdsl
from benchmarks import formulas, pooling
from benchmarks.harness import Settings, race
from benchmarks.layers import LAYERS, PASSES
from benchmarks.scaling import Call, layer_call, pooling_call, workload_call
from benchmarks.workload import RESULTS

FACTOR = 10

_LAYERS = LAYERS["dense"] | LAYERS["other"]
_BATCHES = {"window_attention": "B", "small_matmuls": "B", "lower_matmul": "M"}  # the others' is N

FILTERS = {"name": (*_LAYERS, *pooling.SIZES, *formulas.WORKLOADS), "result": (*PASSES, "gradient")}


def _layer(name: str, pass_: str, factor: int) -> Call:
    batch, *rest = _LAYERS[name].input
    return layer_call(name, dataclasses.replace(_LAYERS[name], input=(batch * factor, *rest)), pass_)


def _pooling(name: str, result: str, factor: int) -> Call:
    return pooling_call(name, result, pooling.INPUT[0] * factor)


def _workload(name: str, result: str, factor: int) -> Call:
    workload, batch = formulas.WORKLOADS[name], _BATCHES.get(name, "N")
    sizes = {**workload.sizes, batch: workload.sizes[batch] * factor}
    return workload_call(dataclasses.replace(workload, sizes=sizes), result)


def makers(settings: Settings) -> Iterator[Callable[[int], Call]]:
    """Each makes one case at a given multiple of its batch."""
    kinds = (_layer, _LAYERS, PASSES), (_pooling, pooling.SIZES, RESULTS), (_workload, formulas.WORKLOADS, RESULTS)
    for make, names, results in kinds:
        for name, result in settings.combinations({"name": tuple(names), "result": results}):
            yield functools.partial(make, name, result)


def work(call: Call) -> int:
    return sum(flops for flops, _ in call.flops())


def peak_bytes(call: Call) -> int:
    results = call()
    arrays = *call.positional, *call.named.values(), *(results if isinstance(results, tuple) else (results,))
    return sum(getattr(array, "nbytes", 0) for array in arrays) + call.kernel.workspace_bytes


def copied(call: Call) -> Call:
    def copy(value: Any) -> Any:
        return value if isinstance(value, int) else value.copy() if isinstance(value, np.ndarray) else value.clone()

    named = {name: copy(value) for name, value in call.named.items()}
    return dataclasses.replace(call, positional=tuple(map(copy, call.positional)), named=named)


def measure(small: Call, large: Call, rounds: int) -> dict[str, float]:
    """How much faster than the work each grows. Prints a row."""
    more_work, sizes = work(large) / work(small), (peak_bytes(small), peak_bytes(large))
    copies = [copied(small) for _ in range(FACTOR)]
    all_small, one_large = race([lambda: [call() for call in copies], large], rounds)
    growth = {"time": FACTOR * one_large / all_small / more_work, "memory": sizes[1] / sizes[0] / more_work}
    times = f"{all_small / FACTOR * 1e3:9.2f}{one_large * 1e3:9.2f}{growth['time']:7.2f}"
    memory = f"{sizes[0] / 2**20:9.1f}{sizes[1] / 2**20:9.1f}{growth['memory']:7.2f}"
    print(f"{small.name:30}{more_work:6.1f}{times}{memory}{large.kernel.workspace_bytes / 2**20:11.1f}", flush=True)
    return growth


def run(settings: Settings) -> bool:
    print(f"{tcdsl.get_num_threads()} threads, best of {settings.rounds} rounds; ratio = its growth / the work's")
    print(
        f"{'case':30}{'work':>6}{'ms':>9}{'at 10x':>9}{'ratio':>7}{'MB':>9}{'at 10x':>9}{'ratio':>7}{'scratch MB':>11}"
    )
    found = {}
    for make in makers(settings):
        small = make(1)
        found[small.name] = measure(small, make(FACTOR), settings.rounds)
    if not found:
        print("no case has all of these filter words")
        return False
    for kind in ("time", "memory"):
        ratios = {name: growth[kind] for name, growth in found.items()}
        mean, worst = statistics.geometric_mean(ratios.values()), max(ratios, key=ratios.__getitem__)
        print(f"{kind}: geometric mean {mean:.2f}, worst {ratios[worst]:.2f} ({worst})")
        if not any(settings.chosen.values()):
            settings.note(f"growth of {kind}, geometric mean", mean, f"({len(ratios)} kernels)")
            settings.note(f"growth of {kind}, worst", ratios[worst], f"({worst})")
    return True
