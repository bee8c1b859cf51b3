"""The temporaries that need not be stored, as any part of one can be computed where it is read. These are *tables*.

S(i, j) +=! X(i, d) * Z(j, d)   E(i, j) = exp(S(i, j) - top(i))      ->      E needs S, and the stored X, Z and top
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass

from tcdsl.ir.concrete.program import Abort, Repeat, Steps
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import LoopedProgram
from tcdsl.lower.loops.uses import loops_in, read_in, reads_of


@dataclass(frozen=True)
class _Place:
    step: Nest | Abort
    position: int
    stretch: int  # the position of the first step since a loop began or ended
    loops: tuple[range, ...]  # the positions inside each loop around it, the outermost first


class Tables:
    """Those of the `wanted` arrays whose nests give the same values if they run later."""

    def __init__(self, program: LoopedProgram, wanted: Set[str]) -> None:
        self._places = list(_places(program.steps, 0, ()))
        self._writes: dict[str, list[_Place]] = defaultdict(list)
        for place in self._places:
            if isinstance(place.step, Nest):
                self._writes[place.step.written].append(place)
        carried = {name for loop in loops_in(program.steps) for name in loop.carried}
        names = [name for name in self._writes if name in wanted and name not in carried and self._is_settled(name)]
        while True:
            self.writers: Mapping[str, list[Nest]] = {
                name: [place.step for place in self._writes[name] if isinstance(place.step, Nest)] for name in names
            }
            self._behind: dict[str, frozenset[str]] = {}
            if not (stale := set(self._stale())):
                break
            names = [name for name in names if name not in stale]

    def __contains__(self, name: str) -> bool:
        return name in self.writers

    def needed(self, names: Iterable[str]) -> frozenset[str]:
        """These arrays, and all that the tables among them are made from."""
        return frozenset().union(*map(self._with_sources, names))

    def _with_sources(self, name: str) -> frozenset[str]:
        if name not in self._behind:
            self._behind[name] = self.needed(read_in(self.writers.get(name, ())) - {name}) | {name}
        return self._behind[name]

    def _is_settled(self, name: str) -> bool:
        """Whether one stretch finishes it before another nest reads it, and each element is made on its own."""
        writes = self._writes[name]
        if any(place.stretch != writes[0].stretch for place in writes):
            return False
        for place in self._places:
            step, own = place.step, [read for read in reads_of(place.step) if read.tensor == name]
            if isinstance(step, Nest) and step.written == name:
                if step.ragged or step.data_guards or any(read is not step.target for read in own):
                    return False
            elif own and (isinstance(step, Abort) or step.ragged or place.position < writes[-1].position):
                return False
        return True

    def _stale(self) -> Iterator[str]:
        """The tables that are made from an array which changes before one of their readers has finished."""
        for reader in self._places:
            if isinstance(reader.step, Abort) or reader.step.written in self:
                continue
            for name in self.needed(read_in([reader.step])).intersection(self.writers):
                for writer in self._writes[name]:
                    around = (loop[-1] for loop in reader.loops if writer.position not in loop)
                    end = next(around, reader.position)
                    sources = [source for source in read_in([writer.step]) if source not in self]
                    changes = (place.position for source in sources for place in self._writes.get(source, ()))
                    if any(writer.position < position <= end for position in changes):
                        yield name


def _places(steps: Steps[Nest], start: int, loops: tuple[range, ...]) -> Iterator[_Place]:
    position = start
    for _, run in itertools.groupby(steps, lambda step: isinstance(step, Repeat)):
        stretch = position
        for step in run:
            if isinstance(step, Repeat):
                inside = range(position, position + _length(step.body))
                yield from _places(step.body, position, (*loops, inside))
                position = inside.stop
            else:
                yield _Place(step, position, stretch, loops)
                position += 1


def _length(steps: Steps[Nest]) -> int:
    return sum(_length(step.body) if isinstance(step, Repeat) else 1 for step in steps)
