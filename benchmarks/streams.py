"""Sizes that keep changing: streams of them against PyTorch, the kernels that serve them, and the cost of a new one.

python -m benchmarks streams stream key_cache
python -m benchmarks streams kernels dense forward image typical
python -m benchmarks streams new-size

A word that only one part has chooses that part.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch

from benchmarks import dynamic_kernels, new_sizes, size_streams
from benchmarks.formulas import WORKLOADS
from benchmarks.harness import TOLERANCES, Settings, compete
from benchmarks.layers import LAYER_FILTERS, LAYERS, PASSES, random_arrays
from benchmarks.results import Streamed, mean_and_worst
from benchmarks.scaling import on_one_thread
from benchmarks.size_streams import STREAMS
from benchmarks.workload import RESULTS

FILTERS = {
    "part": ("stream", "kernels", "new-size"),
    "name": tuple(dict.fromkeys([*STREAMS, *LAYER_FILTERS["layer"], *WORKLOADS])),
    "result": (*PASSES, "gradient"),
    "set": (*LAYERS, "formulas"),
    "dynamic": dynamic_kernels.KINDS,
    "size": tuple(dynamic_kernels.PLACES),
}
WARM_UP = 20  # sizes that a stream's ratio leaves out


def measure_afresh(name: str, result: str) -> size_streams.Measured:
    """In a new process with no disk cache, so that no stream finds another's kernels."""
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, TCDSL_CACHE_MB="0"), ProcessPoolExecutor(1, context) as process:
        return process.submit(size_streams.measure, name, result).result()


def show_streams(settings: Settings) -> bool:
    print(f"Totals of {size_streams.COUNT} sizes, each seen once; ratio = PyTorch's time / ours")
    print(f"{'':33}{f'after the first {WARM_UP}':^25}{'all, with compiles':^25}")
    print(f"{'stream':24}{'kernels':>9}" + f"{'ours ms':>9}{'peer ms':>9}{'ratio':>7}" * 2)
    streams, all_right = settings.results.streams, True
    for name, stream in STREAMS.items():
        for result in (result for result in stream.results if settings.wants(name=name, result=result)):
            title, measured = f"{name} {result}", measure_afresh(name, result)
            if measured.error > TOLERANCES["float32"]:
                print(f"{title:24}WRONG: differs from PyTorch by {measured.error:.1e} of the largest element")
                all_right = False
                continue
            totals = [(sum(measured.ours[start:]), sum(measured.theirs[start:])) for start in (WARM_UP, 0)]
            streams[title] = Streamed(measured.kernels, *totals[0], *totals[1])
            cells = [f"{ours * 1e3:9.1f}{theirs * 1e3:9.1f}{theirs / ours:7.2f}" for ours, theirs in totals]
            print(f"{title:24}{measured.kernels:9}{''.join(cells)}", flush=True)
    if streams:
        mean, worst = mean_and_worst(streams)
        print(f"geometric mean after the first {WARM_UP}: {mean:.2f}; worst {streams[worst].ratio:.2f} ({worst})\n")
    return all_right


def show_new_sizes(settings: Settings) -> bool:
    (vector,) = random_arrays((new_sizes.SIZES,))
    print("Adding two vectors of a size never seen")
    for kind, x in {"NumPy arrays": vector, "tensors": torch.from_numpy(vector)}.items():
        if not new_sizes.is_right(x):
            print(f"{kind}: WRONG")
            return False
        first, repeated = new_sizes.first_and_repeated(x, settings.rounds)
        gained, kernels = on_one_thread(functools.partial(new_sizes.growth, x))
        figures = {
            "a new size, beyond a repeated call": ((first - repeated) * 1e6, "µs"),
            f"memory gained over the last half of {new_sizes.SIZES:,} sizes": (gained / 1024, "KB"),
            f"kernels for {new_sizes.SIZES:,} sizes": (kernels, ""),
        }
        for name, (value, unit) in figures.items():
            print(f"{kind:14}{name:52}{value:8.3g} {unit}", flush=True)
            settings.note(f"{name}, on {kind}", value, unit)
    return True


def chosen_parts(settings: Settings) -> set[str]:
    """Unless parts are named, those that have all the filter words."""
    only_streams = set(STREAMS) - set(WORKLOADS)
    words = {"stream": {*STREAMS, *RESULTS}, "kernels": set().union(*FILTERS.values()) - only_streams}
    given = set().union(*settings.chosen.values())
    return settings.chosen["part"] or {part for part in FILTERS["part"] if given <= words.get(part, set())}


def run(settings: Settings) -> bool:
    parts = {
        "stream": show_streams,
        "kernels": lambda settings: compete(dynamic_kernels.cases(settings), settings, dynamic_kernels.ShortTurns()),
        "new-size": show_new_sizes,
    }
    outcomes = [show(settings) for part, show in parts.items() if part in chosen_parts(settings)]
    if not outcomes:
        print("no case has all of these filter words")
    return bool(outcomes) and all(outcomes)
