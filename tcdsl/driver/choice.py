"""The automatic choice between a kernel for a call's exact sizes and one with run-time sizes.

chooser.bind(the layouts of 8 rows, ...)    ->  a PreparedCall for 8 rows, as it is the first call
chooser.bind(the layouts of 9 rows, ...)    ->  a BoundCall, of a kernel for any number of rows

`family` makes the kernels with run-time sizes. Here each shape is counted, until it has earned a kernel of its own.
Only counts and estimates decide, and never a clock, so the same calls get the same kernels in every run.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tcdsl.arith.sizes import sizes_to_solve
from tcdsl.driver.bound import BoundCall, Call
from tcdsl.driver.origin import Origin
from tcdsl.driver.prepared import Prepare
from tcdsl.driver.signature import CallSignature, Layouts, size_places, size_solver
from tcdsl.driver.tuned import TunedSizes, has_record, tuned_sizes
from tcdsl.runtime.forks import compiler_entry
from tcdsl.runtime.formulas import FunctionText, listed
from tcdsl.support.errors import Error
from tcdsl.support.lru import Lru

if TYPE_CHECKING:
    from tcdsl.driver.family import Families, Family

_SEEN_SHAPES, _COUNTED_SHAPES = 2048, 256
_EXACT_SHAPES = 1024

# A shape earns its own kernel with the work of this many compiles, in no fewer calls than this.
_EXACT_PRICE = 3
_EXACT_CALLS = 8
# The price doubles after so many: a network has few layers, while sentences have very many lengths, and gain little.
_EXACT_PER_DOUBLING = 12
_BINDING_TIME = 1_000  # nanoseconds that run-time sizes add to a repeated call, which count as its work


@dataclass(slots=True)
class _Shape:
    """The calls of one set of layouts. Most are counted late, from what `call.again` has taken off a lease."""

    call: BoundCall
    calls: int = 0
    lease: int = 0

    def end_lease(self) -> int:
        """Gives the calls that were made under it."""
        used = self.lease - (self.call.uses_left or 0)
        self.lease = self.call.uses_left = 0
        return used


class Chooser:
    """For one def, target and type of `num`. Threads that race here may count a call wrongly, and do no other harm."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._sizes = _sizes_reader(origin)
        self._first: CallSignature | None = None
        self._families: Families | None = None
        self.has_families = False
        self._exact: Lru[bool] = Lru(2 * _EXACT_SHAPES)  # their signatures, and for a quick look their sizes
        self._tuned = TunedSizes()
        self._seen: set[int] = set()  # the hashes of layouts that have come once; most never come again
        self._shapes: dict[Layouts, _Shape] = {}
        self._queue: deque[Layouts] = deque()
        self._earned = 0
        _CHOOSERS[id(self)] = self

    def note_exact(self, signature: CallSignature) -> None:
        """A shape that has a kernel of its own keeps it, whatever that was compiled for."""
        if not self._exact.get(signature):
            self._exact.put(signature, True)
            self._exact.put(sizes := tuple([size for _, size in signature.sizes]), True)
            for layouts, shape in list(self._shapes.items()):
                if self._sizes(layouts) == sizes:
                    shape.calls += shape.end_lease()

    def bind(self, layouts: Layouts, exact: Callable[[], CallSignature], prepare: Prepare) -> Call:
        """`exact` gives the call's own signature, or raises what is wrong with it. That is slow, so few calls ask."""
        shape = self._shapes.get(layouts) if self._shapes else None
        if shape and shape.call.again():
            return shape.call
        sizes = self._sizes(layouts)
        if sizes is None or self._families is None:
            return self._bind_new(layouts, exact(), prepare)
        if (self._exact.get(sizes) or self._tuned.may_have(sizes)) and self._has_kernel(signature := exact()):
            return prepare(signature)
        for family in self._families.of(sizes):
            if call := family.fit(layouts, sizes):
                return self._count(layouts, shape, sizes, family, call, prepare) or prepare(exact())
        return self._bind_new(layouts, exact(), prepare)

    @compiler_entry
    def _has_kernel(self, signature: CallSignature) -> bool:
        return self._exact.get(signature) or has_record(self._origin, signature)

    @compiler_entry
    def _bind_new(self, layouts: Layouts, signature: CallSignature, prepare: Prepare) -> Call:
        """For a call that no kernel with run-time sizes fits."""
        if self._first is None or self._has_kernel(signature):
            call = prepare(signature)
            self._first = self._first or signature
            return call
        if self._families is None:
            from tcdsl.driver.family import Families  # a slow import, which a def with one shape does without

            self._families = Families(self._origin, self._first)
            self.has_families = True
        self._tuned = tuned_sizes()
        sizes = self._sizes(layouts) or ()
        family = self._families.admit(signature, layouts, sizes, prepare)
        if family and (bound := family.fit(layouts, sizes)):
            return self._count(layouts, self._shapes.get(layouts), sizes, family, bound, prepare) or prepare(signature)
        return prepare(signature)

    def _count(
        self,
        layouts: Layouts,
        shape: _Shape | None,
        sizes: tuple[int, ...],
        family: Family,
        call: BoundCall,
        prepare: Prepare,
    ) -> BoundCall | None:
        """The call to make, under a new lease. None once the shape has earned a kernel."""
        calls = 1
        if shape := shape or self._shape_if_seen(layouts, call):
            calls += shape.end_lease()
            shape.calls += calls
            price = _EXACT_PRICE * family.compile_time << self._earned // _EXACT_PER_DOUBLING
            if shape.calls >= _EXACT_CALLS and shape.calls * (call.work + _BINDING_TIME) >= price:
                self._earned += 1
                return None
        if family.count(sizes, calls, call.work, prepare):
            better = family.fit(layouts, sizes)
            if better is None or better.prepared is call.prepared:  # the class is this one shape
                return None
            call = better
            self._end_leases()
        call.uses_left = 0
        if shape:
            # Each lease is a quarter of the calls so far, so a shape is seldom looked at, and is never far overdue.
            shape.call = call
            shape.lease = call.uses_left = (shape.calls + 2) // 4
        return call

    def _shape_if_seen(self, layouts: Layouts, call: BoundCall) -> _Shape | None:
        if (mark := hash(layouts)) not in self._seen:
            if len(self._seen) >= _SEEN_SHAPES:
                self._seen.clear()
            self._seen.add(mark)
            return None
        # The shape that came first makes room, unless it has been used since it last had its turn.
        while len(self._queue) >= _COUNTED_SHAPES:
            oldest = self._queue.popleft()
            if (old := self._shapes.pop(oldest, None)) and (used := old.end_lease()):
                old.calls += used
                self._shapes[oldest] = old
                self._queue.append(oldest)
        self._shapes[layouts] = shape = _Shape(call, calls=1)
        self._queue.append(layouts)
        return shape

    def look_for_records(self) -> None:
        self._tuned = tuned_sizes()
        self._end_leases()

    def _end_leases(self) -> None:
        for shape in list(self._shapes.values()):
            shape.calls += shape.end_lease()


def _sizes_reader(origin: Origin) -> Callable[[Layouts], tuple[int, ...] | None]:
    """A function that gives a call's sizes, or None if a rank is too low or a size cannot be solved."""
    places = size_places(origin.generic).values()
    sizes = listed(f"x[{n}]" if axis is None else f"x[{n}][0][{axis}]" for n, axis in places)
    text = FunctionText(["x"])
    text.add(f"try: return {f'tuple(solve({sizes}).values())' if sizes_to_solve(origin.generic) else sizes}")
    text.add("except (IndexError, Error): return None")
    return text.function(solve=size_solver(origin.generic), Error=Error)


_CHOOSERS: weakref.WeakValueDictionary[int, Chooser] = weakref.WeakValueDictionary()


def look_for_records() -> None:
    """After tuning: any Function of this process may have a shape that the new record is for."""
    for reference in _CHOOSERS.valuerefs():
        if chooser := reference():
            chooser.look_for_records()
