"""CUDA C with what it takes to launch it: plain data, so that it can be pickled and cached.

Entries run in order on one stream. The workspace is aligned to 256 bytes and starts with any contents.
"""

from __future__ import annotations

from dataclasses import dataclass

from tcdsl.arith.extents import Extent, Symbol
from tcdsl.ir.loops.nodes import Space


@dataclass(frozen=True)
class Pointer:
    space: Space  # ARGUMENT or WORKSPACE
    position: Extent  # as in a Buffer


@dataclass(frozen=True)
class Entry:
    """An `extern "C" __global__` function.

    One that can fail takes one more pointer, to `abi.ERROR_WORDS` words that start at zero. The first check to fail
    writes its site plus one, the number of details, and the details. Later entries still run, and do no harm.
    The values of `symbols` come last, each as a `long long`. At sizes where its grid is 0, it is not launched.
    """

    symbol: str
    grid: tuple[Extent, int, int]
    block: tuple[int, int, int]
    shared_bytes: int  # dynamic only
    pointers: tuple[Pointer, ...]
    can_fail: bool
    is_reproducible: bool = True  # or else atomics round a sum or a product in an order that varies
    symbols: tuple[Symbol, ...] = ()


@dataclass(frozen=True)
class CudaModule:
    source: str
    entries: tuple[Entry, ...]
    workspace_bytes: Extent
