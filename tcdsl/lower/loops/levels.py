"""Run a pass on each *level* of a program: its outermost steps, and then the body of each loop, from the outside in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from tcdsl.ir.concrete.program import Array, Order, Repeat, Steps
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import LoopedProgram
from tcdsl.lower.loops.uses import Loop, Step, arrays_used, loops_in


@dataclass
class Level:
    """A pass changes `steps` and `arrays` in place."""

    steps: list[Step]
    arrays: dict[str, Array]  # of the whole program
    shared: frozenset[str]  # arguments, and the arrays that other levels or other turns use too
    common: frozenset[str] | None = None  # inside a worker, the arrays that are not its own

    @property
    def is_in_a_worker(self) -> bool:
        return self.common is not None

    @property
    def own(self) -> set[str]:
        """The arrays that its worker has to itself."""
        return set() if self.common is None else set(arrays_used(self.steps)) - self.common

    def loop_at(self, position: int) -> Loop:
        loop = self.steps[position]
        assert isinstance(loop, Repeat)
        return loop

    def ordered_loops(self) -> Iterator[int]:
        """The position of each loop that is not in any order. The caller may add and remove other steps."""
        number = 0
        while number < len(found := [at for at, step in enumerate(self.steps) if isinstance(step, Repeat)]):
            if self.loop_at(found[number]).order is not Order.ANY:
                yield found[number]
            number += 1

    def used_besides(self, positions: Iterable[int]) -> frozenset[str]:
        inside = set(positions)
        return self.shared.union(arrays_used(step for at, step in enumerate(self.steps) if at not in inside))


def on_each_level(program: LoopedProgram, change: Callable[[Level], None]) -> LoopedProgram:
    """A program without loops stays as it is."""
    if not any(loops_in(program.steps)):
        return program
    arrays = dict(program.arrays)

    def changed(level: Level) -> Steps[Nest]:
        change(level)
        for at, loop in enumerate(level.steps):
            if isinstance(loop, Repeat):
                shared = level.used_besides([at]) | loop.carried
                common = shared if loop.order is Order.ANY and not level.is_in_a_worker else level.common
                level.steps[at] = replace(loop, body=changed(Level(list(loop.body), arrays, shared, common)))
        return tuple(level.steps)

    steps = changed(Level(list(program.steps), arrays, frozenset(program.arguments)))
    used = {*program.arguments, *arrays_used(steps)}
    return replace(program, steps=steps, arrays={name: array for name, array in arrays.items() if name in used})
