"""How much scratch memory a kernel may take, and which temporaries stand in the way.

S(i, j) +=! X(i, d) * Z(j, d)   a(i) max=! S(i, j)   b(j) max=! S(i, j)      ->      S, if it has many rows and columns

A *probe* is one value for each run-time size. A kernel is judged at a few probes, in which some sizes have grown a lot.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field

from tcdsl.arith.extents import Extent, Size, Symbol, Turn, maximum, widest
from tcdsl.ir.concrete.program import Array, Role
from tcdsl.ir.nests.program import GroupedProgram, LoopedProgram, nests_in
from tcdsl.lower.loops.uses import arrays_used, loops_in
from tcdsl.support.thresholds import Thresholds

WORKERS = 2  # for which the budget is stated
_COPIES = 2  # a temporary seldom has more packed copies than this, and a loop's running totals have none
_STORED_SHARE = 1 / 4  # of the limit, for the temporaries that stay whole
_GROWTHS = (16, 256, 1 << 20)  # of all sizes together; the last also of each one and each two
_MOST_PAIRED = 24  # run-time sizes; the pairs of 96 take seconds


@dataclass(frozen=True)
class Trial:
    """What later passes would make of a program: its groups, and their shared and private bytes of scratch memory."""

    group: Callable[[LoopedProgram], GroupedProgram]
    scratch: Callable[[GroupedProgram], tuple[Extent, Extent]]


@dataclass(frozen=True)
class Probe:
    growth: int = 1
    grown: Set[Symbol] = frozenset()
    _known: dict[Size, int] = field(default_factory=dict, compare=False)

    def __call__(self, extent: Extent) -> int:
        if isinstance(extent, int):
            return extent
        if extent not in self._known:
            room = widest(extent)
            self._known[extent] = max(1, room if isinstance(room, int) else room.at(self._value))
        return self._known[extent]

    def _value(self, symbol: Symbol) -> int:
        return min(symbol.most, max(1, symbol.typical) * (self.growth if symbol in self.grown else 1))

    def elements(self, array: Array) -> int:
        return functools.reduce(lambda count, side: count * self(side), array.shape, 1)

    def bytes(self, array: Array) -> int:
        return self.elements(array) * array.type.bytes


@dataclass(frozen=True)
class Budget:
    """Its unit is the size of the inputs, or that of the outputs if that is more.

    The arguments that are `saved` for a backward pass count as scratch memory.
    """

    program: LoopedProgram
    saved: Collection[str]
    thresholds: Thresholds

    @functools.cached_property
    def probes(self) -> list[Probe]:
        """The typical sizes come first."""
        if not self.thresholds.panel_any_size:
            return [Probe()]
        sides = [widest(side) for array in self.program.arrays.values() for side in array.shape]
        found = (symbol for side in sides if isinstance(side, Size) for symbol in side.symbols)
        symbols = list(dict.fromkeys(symbol for symbol in found if not isinstance(symbol, Turn)))
        counts = (2, 1) if len(symbols) <= _MOST_PAIRED else (1,)
        some = [group for count in counts if count < len(symbols) for group in itertools.combinations(symbols, count)]
        together = [Probe(growth, frozenset(symbols)) for growth in _GROWTHS if symbols]
        return [Probe(), *together[:-1], *(Probe(_GROWTHS[-1], frozenset(group)) for group in some), *together[-1:]]

    @functools.cached_property
    def _sides(self) -> tuple[list[Array], list[Array]]:
        arguments = [self.program.arrays[name] for name in self.program.arguments if name not in self.saved]
        return [a for a in arguments if a.role is Role.INPUT], [a for a in arguments if a.role is not Role.INPUT]

    @functools.cached_property
    def _carried(self) -> set[str]:
        return {name for loop in loops_in(self.program.steps) for name in loop.carried}

    def unit(self, probe: Probe) -> int:
        return max(sum(map(probe.bytes, side)) for side in self._sides)

    def room(self, probe: Probe) -> int:
        """For the panels of one loop."""
        return self.thresholds.panel_units * self.unit(probe) + self.thresholds.panel_bytes

    @functools.cached_property
    def room_at_run_time(self) -> Extent:
        """A short formula that is never more than `room`."""
        larger = max(self._sides, key=lambda side: sum(map(self.probes[0].bytes, side)))
        return _bytes(larger) * self.thresholds.panel_units + self.thresholds.panel_bytes

    def exceeding(self, trial: Trial) -> list[Probe]:
        """The probes at which the program as it is takes too much. It is scheduled only if that is in doubt."""

        def may_exceed(program: LoopedProgram | GroupedProgram, probe: Probe) -> bool:
            return _peak(program, probe) + _COPIES * _peak(program, probe, self._carried) > self._limit(probe)

        probes = [probe for probe in self.probes if may_exceed(self.program, probe) and self.oversized(probe)]
        if not probes or not self.thresholds.panel_min_units:
            return probes
        grouped = trial.group(self.program)
        probes = [probe for probe in probes if may_exceed(grouped, probe)]
        if certain := [probe for probe in probes if self.excess(grouped, probe) > 1]:
            return [*certain, *(probe for probe in probes if probe not in certain)]
        shared, private = trial.scratch(grouped) if probes else (0, 0)
        return [probe for probe in probes if probe(shared) + WORKERS * probe(private) > self._limit(probe)]

    def excess_bytes(self, shared: Extent, private: Extent) -> Extent:
        """A formula for a kernel with this scratch memory, or 0 if it is within the limit at every probe."""
        needed = shared + WORKERS * private
        if all(probe(needed) <= self._limit(probe) for probe in self.probes):
            return 0
        unit = maximum(*map(_bytes, self._sides))
        saved = _bytes(self.program.arrays[name] for name in self.saved)
        return needed + saved - unit * self.thresholds.panel_min_units - self.thresholds.panel_min_bytes

    def uncached(self, program: LoopedProgram | GroupedProgram) -> set[str]:
        """The temporaries that would typically dwarf the arguments, and leave the second-level cache."""
        dwarfing = self.thresholds.panel_min_units * self.unit(self.probes[0])
        return self._larger_than(max(dwarfing, self.thresholds.panel_uncached_bytes), program)

    def beyond_arguments(self, program: LoopedProgram | GroupedProgram) -> set[str]:
        """Those that would typically exceed the arguments by more than a panel that stays in the cache."""
        return self._larger_than(self.unit(self.probes[0]) + self.thresholds.panel_cached_bytes, program)

    def _larger_than(self, size: int, program: LoopedProgram | GroupedProgram) -> set[str]:
        tables = (array for array in program.arrays.values() if array.role is Role.TEMPORARY)
        return {array.name for array in tables if self.probes[0].bytes(array) > size}

    def has_room_for(self, sweep: GroupedProgram, without: Set[str]) -> bool:
        """Beside the temporaries that stay whole."""
        return all(_peak(sweep, probe, without) <= (1 - _STORED_SHARE) * self._limit(probe) for probe in self.probes)

    def excess(self, program: LoopedProgram | GroupedProgram, probe: Probe) -> float:
        """Its temporaries as a share of the limit."""
        return _peak(program, probe) / max(1, self._limit(probe))

    def is_broken_by(self, before: GroupedProgram, after: GroupedProgram) -> bool:
        """Whether a rewrite takes the temporaries past the limit, at some probe."""
        if not self.thresholds.panel_min_units:
            return False
        return any(self.excess(before, probe) <= 1 < self.excess(after, probe) for probe in self.probes)

    def _limit(self, probe: Probe) -> int:
        saved = sum(probe.bytes(self.program.arrays[name]) for name in self.saved)
        limit = self.thresholds.panel_min_units * self.unit(probe) + self.thresholds.panel_min_bytes
        return max(limit - saved, min(limit, self.room(probe)))

    def oversized(self, probe: Probe) -> set[str]:
        """The largest temporaries, down to those that leave room for panels. Arrays of one size go together."""
        least = min(1, self.thresholds.panel_min_units) * self.unit(probe)
        scratch = [a for a in self.program.arrays.values() if a.name not in (*self.program.arguments, *self._carried)]
        large = sorted((a for a in scratch if a.shape and probe.bytes(a) > least), key=probe.elements, reverse=True)
        found: set[str] = set()
        for _, alike in itertools.groupby(large, probe.elements):
            found.update(array.name for array in alike)
            if _peak(self.program, probe, found) <= _STORED_SHARE * self._limit(probe):
                break
        return found


def _bytes(arrays: Iterable[Array]) -> Extent:
    return sum(array.size * array.type.bytes for array in arrays)


def _peak(program: LoopedProgram | GroupedProgram, probe: Probe, without: Set[str] = frozenset()) -> int:
    """The most bytes of temporaries that are needed at once. A loop holds all of its own throughout."""
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for position, step in enumerate(program.steps):
        for name in arrays_used(nests_in(step)):
            first.setdefault(name, position)
            last[name] = position
    changes: Counter[int] = Counter()
    for name, size in _scratch_bytes(program.arrays, probe):
        if name in first and name not in without:
            changes[first[name]] += size
            changes[last[name] + 1] -= size
    return max(itertools.accumulate(changes[position] for position in sorted(changes)), default=0)


def _scratch_bytes(arrays: Mapping[str, Array], probe: Probe) -> Iterator[tuple[str, int]]:
    for name, array in arrays.items():
        if array.role in (Role.TEMPORARY, Role.PRIVATE):
            yield name, probe.bytes(array) * (WORKERS if array.role is Role.PRIVATE else 1)
