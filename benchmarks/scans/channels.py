"""A recurrence along time on independent channels, from its rule and its layout.

on_channels(SOURCE, "smooth", {"C": 64, "T": 48000}, order=1)      the sizes are in the order of the axes
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from pathlib import Path

from benchmarks.scans import in_jax, in_libraries, in_numba, inputs
from benchmarks.scans.recurrence import Recurrence


def on_channels(source: Path, name: str, sizes: Mapping[str, int], order: int, has_tanh: bool = False) -> Recurrence:
    """y(t) = x(t) + a y(t - 1) + b y(t - 2), with `order` coefficients. Without any, it is a running sum."""
    axes = "".join(sizes)
    kernels = [] if has_tanh else [in_libraries.lfilter(axes) if order else in_libraries.cumsum(axes)]
    peers = [*kernels, in_jax.channels(order, axes, has_tanh), in_numba.channels(order, axes, has_tanh)]
    flops = math.prod(sizes.values()) * (max(2 * order, 1) + has_tanh)
    return Recurrence(source, name, sizes, functools.partial(inputs.channels, order, axes), peers, flops)
