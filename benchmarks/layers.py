"""The convolution layers that are measured, and our call for each pass. PyTorch is not imported here.

layer = LAYERS["dense"]["early"]
d_W = layer.call("d_W", *layer.arrays("contiguous"))()
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tcdsl

Array = NDArray[np.float32]

PASSES = ("forward", "d_I", "d_W")
FORMATS = ("contiguous", "channels-last")


def empty(shape: tuple[int, ...], format: str) -> Array:
    if format == "contiguous":
        return np.empty(shape, np.float32)
    stored = np.empty((shape[0], *shape[2:], shape[1]), np.float32)
    return stored.transpose(0, -1, *range(1, len(shape) - 1))


def random_arrays(*shapes: tuple[int, ...], format: str = "contiguous") -> list[Array]:
    random = np.random.default_rng(0)
    arrays = [empty(shape, format) for shape in shapes]
    for array in arrays:
        array[...] = random.standard_normal(array.shape, np.float32)
    return arrays


@dataclass(frozen=True)
class Layer:
    """Shapes and options as PyTorch takes them."""

    input: tuple[int, ...]
    weight: tuple[int, ...]
    stride: int = 1
    pad: int = 0
    dilation: int = 1
    groups: int = 1
    transposed: bool = False

    @property
    def output(self) -> tuple[int, ...]:
        reaches = [self.dilation * (taps - 1) + 1 - 2 * self.pad for taps in self.weight[2:]]
        pairs = zip(self.input[2:], reaches, strict=True)
        if self.transposed:
            return self.input[0], self.weight[1], *((size - 1) * self.stride + reach for size, reach in pairs)
        return self.input[0], self.weight[0], *((size - reach) // self.stride + 1 for size, reach in pairs)

    @property
    def flops(self) -> int:
        """The customary count, the same for each pass: taps that fall on padding are included."""
        return 2 * math.prod(self.input if self.transposed else self.output) * math.prod(self.weight[1:])

    def arrays(self, format: str) -> list[Array]:
        """I, W and d_O."""
        return random_arrays(self.input, self.weight, self.output, format=format)

    def function(self, pass_: str) -> Any:
        if self.transposed or self.groups > 1:
            program = tcdsl.load(Path(__file__).with_name("conv.tc"))
            forward = program.transposed if self.transposed else program.grouped
        else:
            forward = tcdsl.library("conv")[f"conv{len(self.input) - 2}d"]
        return forward if pass_ == "forward" else tcdsl.grad(forward, wrt=(pass_.removeprefix("d_"),))

    def arguments(self, pass_: str, I: Array, W: Array, d_O: Array) -> dict[str, Any]:
        arrays = {"I": self._by_group(I, 1), "W": self._by_group(W, 0)}
        if pass_ != "forward":
            arrays["d_O"] = self._by_group(d_O, 1)
        return {**arrays, "stride": self.stride, "pad": self.pad, "dilation": self.dilation}

    def call(self, pass_: str, I: Array, W: Array, d_O: Array) -> Callable[[], Array]:
        """A whole call through the public API that, like PyTorch's, allocates a result in I's format."""
        call = functools.partial(self.function(pass_), **self.arguments(pass_, I, W, d_O))
        if pass_ == "forward" and not I.flags.c_contiguous:
            return lambda: call(out=self._by_group(empty(d_O.shape, "channels-last"), 1))
        return call

    def _by_group(self, array: Array, axis: int) -> Array:
        """A view with the channels at `axis` split into groups."""
        if self.groups == 1:
            return array
        return array.reshape(*array.shape[:axis], self.groups, -1, *array.shape[axis + 1 :])


LAYERS = {
    "dense": {
        "early": Layer((8, 64, 56, 56), (64, 64, 3, 3), pad=1),
        "middle": Layer((8, 256, 14, 14), (256, 256, 3, 3), pad=1),
        "late": Layer((8, 512, 7, 7), (512, 512, 3, 3), pad=1),
        "strided": Layer((8, 128, 56, 56), (128, 128, 3, 3), stride=2, pad=1),
        "pointwise": Layer((8, 256, 28, 28), (128, 256, 1, 1)),
        "dilated": Layer((4, 64, 48, 48), (64, 64, 3, 3), pad=2, dilation=2),
        "volume": Layer((2, 32, 16, 32, 32), (32, 32, 3, 3, 3), pad=1),
        "audio": Layer((8, 64, 4096), (64, 64, 5), pad=2),
    },
    # The dense kinds on sizes that no vector width or tile divides.
    "ragged": {
        "early": Layer((8, 72, 37, 53), (72, 72, 3, 3), pad=1),
        "middle": Layer((8, 72, 37, 53), (88, 72, 3, 3), pad=1),
        "late": Layer((8, 88, 37, 53), (88, 88, 3, 3), pad=1),
        "strided": Layer((8, 88, 37, 53), (72, 88, 3, 3), stride=2, pad=1),
        "pointwise": Layer((8, 88, 37, 53), (72, 88, 1, 1)),
        "dilated": Layer((4, 72, 37, 53), (88, 72, 3, 3), pad=2, dilation=2),
        "volume": Layer((1, 72, 7, 37, 53), (72, 72, 3, 3, 3), pad=1),
        "audio": Layer((8, 88, 37 * 53), (72, 88, 5), pad=2),
    },
    "other": {
        "stem": Layer((8, 3, 224, 224), (64, 3, 7, 7), stride=2, pad=3),
        "depthwise": Layer((8, 144, 56, 56), (144, 1, 3, 3), pad=1, groups=144),
        "grouped": Layer((8, 128, 28, 28), (128, 4, 3, 3), pad=1, groups=32),
        "single": Layer((1, 128, 28, 28), (128, 128, 3, 3), pad=1),
        "transposed": Layer((8, 128, 16, 16), (128, 64, 4, 4), stride=2, pad=1, transposed=True),
    },
}

LAYER_FILTERS = {
    "set": tuple(LAYERS),
    "layer": tuple(dict.fromkeys(name for layers in LAYERS.values() for name in layers)),
    "result": PASSES,
}
