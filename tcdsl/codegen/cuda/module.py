"""CUDA C with what it takes to launch it: plain data, so that it can be pickled and cached.

Entries run in order on one stream, those in a loop once in each turn.
The workspace is aligned to 256 bytes and starts with any contents.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tcdsl.arith.extents import Extent, Symbol, Turn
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
    The values of `symbols` come last, each as a `long long`: run-time sizes, then the variables of loops around it.
    Where its grid comes to 0, it is not launched.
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
class EntryLoop:
    """A loop that the host runs. The grids inside may depend on `turn`, but no pointer does."""

    turn: Turn
    is_reversed: bool
    steps: tuple[Entry | EntryLoop, ...]


@dataclass(frozen=True)
class CudaModule:
    source: str
    steps: tuple[Entry | EntryLoop, ...]
    workspace_bytes: Extent

    @property
    def entries(self) -> tuple[Entry, ...]:
        return tuple(_entries_in(self.steps))


def _entries_in(steps: Iterable[Entry | EntryLoop]) -> Iterator[Entry]:
    for step in steps:
        yield from _entries_in(step.steps) if isinstance(step, EntryLoop) else (step,)
