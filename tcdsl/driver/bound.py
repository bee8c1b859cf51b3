"""A kernel with run-time sizes, at the sizes of one call. It runs as a PreparedCall for exact sizes does.

call = routine.bind(layouts, num)
call.symbols, call.layouts   ->  (8,), [((8,), (1,), float32)]
call.run([x, 2], [y])
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from tcdsl.driver.options import is_still_dynamic
from tcdsl.driver.prepared import EntryPoint, OutputLayout, PreparedCall
from tcdsl.runtime.arrays import READABLE, allocator
from tcdsl.runtime.device.array import Place


class BoundCall:
    """Whoever keeps one for later calls of the same layouts asks `again` before each of them."""

    __slots__ = ("_allocators", "_is_row_major", "layouts", "prepared", "symbols", "updated", "uses_left", "work")

    def __init__(
        self, prepared: PreparedCall, symbols: Sequence[int], layouts: list[OutputLayout], work: int, is_row_major: bool
    ) -> None:
        self.prepared, self.symbols, self.layouts = prepared, symbols, layouts
        self.work = work  # an estimate, in nanoseconds
        self.updated = prepared.updated
        self.uses_left: int | None = None  # until the automatic choice looks at this shape again; None in a Kernel
        self._is_row_major = is_row_major
        self._allocators: list[Callable[[], Any]] | None = None

    @property
    def allocators(self) -> Sequence[Callable[[], Any]]:
        """Made on demand, as a framework allocates its own outputs."""
        if self._allocators is None:
            allocators = []
            for shape, strides, dtype in self.layouts:
                allocators.append(allocator(shape, dtype, strides, self._is_row_major))
            self._allocators = allocators
        return self._allocators

    def again(self) -> bool:
        """Count one more call. False if that call has to go through `Routine.bind` instead."""
        if self.uses_left is None:
            return True
        if self.uses_left <= 0 or not is_still_dynamic():
            return False
        self.uses_left -= 1
        return True

    def run(self, values: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.prepared.run(values, outputs, self.symbols)

    def entry_point(self, place: Place | None) -> EntryPoint | None:
        """An empty array must be given the address 0, whatever its own is."""
        launch = self.prepared.entry_point(place)
        return launch and partial(_launch, launch, self.symbols, place)


def _launch(launch: EntryPoint, symbols: Sequence[int], place: Place | None, addresses: Sequence[int]) -> None:
    if 0 in addresses:  # such a kernel may read one element of an empty array
        readable, _owner = place.allocate(8) if place else (READABLE, None)
        addresses = [address or readable for address in addresses]
    launch([*addresses, *symbols])


Call: TypeAlias = PreparedCall | BoundCall  # either is ready to run


def allocators_on(call: Call, place: Place | None) -> Sequence[Callable[[], Any]]:
    return call.allocators if place is None else [partial(place.empty, *layout) for layout in call.layouts]
