"""Dense layers of three taps at fast precision, against PyTorch in the better of its memory formats.

A second table has the same calls at strict precision, and the errors of both against PyTorch in float64.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator

import numpy as np

import tcdsl
from benchmarks.conv import torch_call
from benchmarks.harness import Case, Settings, compete, difference, race
from benchmarks.layers import FORMATS, PASSES, Layer


def dense(batch: int, before: int, after: int, *sides: int) -> Layer:
    return Layer((batch, before, *sides), (after, before, *[3] * len(sides)), pad=1)


LAYERS = {
    "2d": {
        "4x32@112": dense(4, 32, 32, 112, 112),
        "8x64@56": dense(8, 64, 64, 56, 56),
        "1x128@28": dense(1, 128, 128, 28, 28),
        "8x256@14": dense(8, 256, 256, 14, 14),
        "32x512@7": dense(32, 512, 512, 7, 7),
        "1x512@7": dense(1, 512, 512, 7, 7),
        "3x72@37x53": dense(3, 72, 88, 37, 53),
    },
    "1d": {"8x128@1024": dense(8, 128, 128, 1024)},
    "3d": {"2x32@8x32x32": dense(2, 32, 32, 8, 32, 32)},  # PyTorch has a far slower kernel for one volume
}
FILTERS = {
    "rank": tuple(LAYERS),
    "layer": tuple(itertools.chain(*LAYERS.values())),
    "result": PASSES,
    "format": FORMATS,
}


def cases(settings: Settings, beside: dict[str, tuple[float, float, float]]) -> Iterator[Case]:
    """Once a case has been timed, `beside` gets its seconds at strict precision, and its errors at fast and strict."""
    for rank, layers in LAYERS.items():
        for (name, layer), pass_ in itertools.product(layers.items(), PASSES):
            if not settings.wants(rank=rank, layer=name, result=pass_):
                continue
            arrays = {format: layer.arrays(format) for format in FORMATS}  # with the same values
            peers = {f"PyTorch {format}": torch_call(layer, pass_, *arrays[format]) for format in FORMATS}
            right = torch_call(layer, pass_, *(array.astype(np.float64) for array in arrays[FORMATS[0]]))()
            for (format,) in settings.combinations({"format": FORMATS}):
                title, ours = f"{name} {pass_} {format}", layer.call(pass_, *arrays[format])
                yield Case(title, f"{rank} {format}", ours, peers, layer.flops, precision="fast")
                with tcdsl.options(precision="fast"):
                    fast_error = difference(ours(), right)
                with tcdsl.options(precision="strict"):
                    strict_error = difference(ours(), right)
                    beside[title] = race([ours], min(settings.rounds, 3))[0], fast_error, strict_error


def run(settings: Settings) -> bool:
    beside: dict[str, tuple[float, float, float]] = {}
    if not compete(cases(settings, beside), settings):
        return False
    gains = {name: seconds / settings.results.timings[name].ours for name, (seconds, _, _) in beside.items()}
    print(f"\n{'case':44}{'strict ms':>10}{'gain':>7}{'fast error':>12}{'strict error':>14}")
    for name, (seconds, fast_error, strict_error) in beside.items():
        print(f"{name:44}{seconds * 1e3:10.3f}{gains[name]:7.2f}{fast_error:12.1e}{strict_error:14.1e}")
    settings.note(
        "speed at fast precision over that at strict, geometric mean", statistics.geometric_mean(gains.values())
    )
    settings.note("the same, worst", min(gains.values()))
    for place, precision in enumerate(("fast", "strict"), 1):
        worst = max(figures[place] for figures in beside.values())
        settings.note(f"largest error at {precision} precision, in millionths of the largest output", worst * 1e6)
    return True
