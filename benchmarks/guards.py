"""The gradients of tests/cases/border_guards.tc, as handwritten there and as derived, against PyTorch.

Every call gives both the input's and the filter's gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path

import tcdsl
from benchmarks.conv import torch_call
from benchmarks.harness import Case, Settings, compete
from benchmarks.layers import Layer

SOURCE = Path(__file__).parents[1] / "tests" / "cases" / "border_guards.tc"

# The file's convolution has no padding.
LAYERS = {
    "early": Layer((8, 64, 56, 56), (64, 64, 3, 3)),
    "middle": Layer((8, 256, 14, 14), (256, 256, 3, 3)),
    "wide": Layer((8, 32, 32, 32), (64, 32, 5, 5)),
    "ragged": Layer((8, 72, 37, 53), (88, 72, 3, 3)),
}
FILTERS = {"layer": tuple(LAYERS), "gradient": ("handwritten", "derived")}


def cases(settings: Settings) -> Iterator[Case]:
    program = tcdsl.load(SOURCE)
    for origin, backward in [("handwritten", program.conv_backward), ("derived", tcdsl.grad(program.conv))]:
        for name, layer in LAYERS.items():
            if settings.wants(layer=name, gradient=origin):
                arrays = layer.arrays("contiguous")
                ours, theirs = functools.partial(backward, *arrays), torch_call(layer, "both", *arrays)
                yield Case(f"{origin} {name}", origin, ours, {"PyTorch": theirs}, 2 * layer.flops)


def run(settings: Settings) -> bool:
    return compete(cases(settings), settings)
