"""The numbers that an exported function works out from its run-time sizes before it does anything else.

def f(float(N) X) -> (Y) { Y(i) = X(i + 2) }, with N a run-time size:
SizeTable(interface, needs=[]).formulas   ->  [4*N, 4*max(N - 2, 0), N - 2, N, 2^40 - N, ...]

Sizes *fit* if every formula is 0 or more, and no step of one is beyond ±(2^63 - 1). Each target prints that test.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

from tcdsl.arith.extents import Extent, Size, Symbol
from tcdsl.export.interface import Interface

UNFIT = -(2**63)  # stands for a number that int64 cannot hold, or cannot negate

T = TypeVar("T")


class SizeTable:
    def __init__(self, interface: Interface, needs: Iterable[Extent]) -> None:
        """It starts with the bytes of each argument. `needs` are the target's own counts and conditions."""
        others = [*(size for array in interface.outputs for size in array.shape), *needs, *interface.conditions]
        first = interface.byte_counts
        self.formulas = first + [x for x in dict.fromkeys(others) if isinstance(x, Size) and x not in first]

    def place(self, size: Size) -> int:
        return self.formulas.index(size)

    def fold(
        self, constant: Callable[[int], T], symbol: Callable[[Symbol], T], op: Callable[[str, T, T], T]
    ) -> list[T]:
        """`Size.fold` of each formula. A step that several share is taken once."""
        once: Callable[[str, T, T], T] = functools.cache(op)

        def number(value: int) -> T:
            return constant(value if abs(value) < -UNFIT else UNFIT)

        return [number(x) if isinstance(x, int) else x.fold(number, symbol, once) for x in self.formulas]
