"""Replace the nests that read tables, and those that write them, by sweeps.

S(i, j) = ...   a(i) max=! S(i, j)   b(j) max=! S(i, j) - a(i)   c(i) +=! S(i, j) - b(j)   ->   two sweeps: a, b; c
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from tcdsl.arith.affine import indices_of
from tcdsl.arith.extents import Extent
from tcdsl.ir.concrete.program import Abort, Array, Order, Repeat, Role, Steps, expand, leaves
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import LoopedProgram
from tcdsl.lower.loops.uses import Step, arrays_used, read_in, reads_of
from tcdsl.lower.panels.boxes import Demand
from tcdsl.lower.panels.budget import WORKERS, Budget, Probe, Trial
from tcdsl.lower.panels.lookups import computing_lookups
from tcdsl.lower.panels.repeatable import repeatable
from tcdsl.lower.panels.sizing import Sizing
from tcdsl.lower.panels.sweeps import Member, Sweep, SweepFinder
from tcdsl.lower.panels.tables import Tables
from tcdsl.lower.panels.writer import PANEL, SweepWriter

_MAX_DIMENSIONS = 3
_STRETCHES = (1.6, 3.2, 32)  # times their room, that panels of single rows may take; the last is beyond the budget


class MustBeStoredError(Exception):
    """No sweep serves a reader of these tables."""

    def __init__(self, names: Set[str]) -> None:
        self.names = names


class Rewriter:
    """Without a `trial`, it counts on no groups."""

    def __init__(self, budget: Budget, tables: Tables, probe: Probe, trial: Trial | None) -> None:
        self.budget, self.trial = budget, trial
        self.original, self.tables, self.thresholds = budget.program, tables, budget.thresholds
        self.arrays = dict(self.original.arrays)
        self.demand = Demand(tables, self.arrays)
        self.sizing = Sizing(self.demand, budget, probe, _STRETCHES[0])
        self.copies: dict[str, str] = {}  # the table that each array has a part of
        self.is_all_grouped = True
        self.readers = Counter(name for step in leaves(self._kept(self.original.steps)) for name in self._sources(step))

    def program(self) -> LoopedProgram:
        steps = tuple(self._steps(self._kept(self.original.steps), ()))
        repeated = self.repeated()
        steps = repeatable(steps, {copy: name for copy, name in self.copies.items() if name in repeated}, self.arrays)
        used = {*arrays_used(steps), *self.original.arguments}
        return replace(self.original, arrays={name: a for name, a in self.arrays.items() if name in used}, steps=steps)

    def repeated(self) -> set[str]:
        """The tables that `program` has computed more than once."""
        return {name for name, count in Counter(self.copies.values()).items() if count > 1}

    def _kept(self, steps: Steps[Nest]) -> Steps[Nest]:
        return expand(steps, lambda nest: [] if nest.written in self.tables else [nest])

    def _sources(self, step: Nest | Abort) -> Set[str]:
        return self.tables.needed(read_in([step]))

    def _steps(self, steps: Steps[Nest], around: tuple[Repeat[Nest], ...]) -> Iterator[Step]:
        for is_loop, run in itertools.groupby(steps, lambda step: isinstance(step, Repeat)):
            if not is_loop:
                yield from self._stretch(list(leaves(run)), around)
            for loop in (step for step in run if isinstance(step, Repeat)):
                yield replace(loop, body=tuple(self._steps(loop.body, (*around, loop))))

    def _stretch(self, pending: list[Nest | Abort], around: tuple[Repeat[Nest], ...]) -> Iterator[Step]:
        is_in_a_worker, old = any(loop.order is Order.ANY for loop in around), set(self.arrays)
        while pending:
            first = pending[0]
            if isinstance(first, Abort) or not any(read.tensor in self.tables for read in reads_of(first)):
                yield pending.pop(0)
            elif direct := computing_lookups(first, self.tables, self.arrays, self.sizing.probe, self.copies):
                self.readers.update(name for nest in direct for name in self._sources(nest))
                pending[:1] = direct
            else:
                writer = self._writer(pending, around)
                sweep = writer.sweep
                self.is_all_grouped &= writer.for_groups
                yield from sweep.earlier
                yield from writer.steps(self._wanted(sweep))
                self.copies |= {name: part.array for part, name in writer.held.items() if part.array in self.tables}
                pending = [x for s in sweep.later for x in (writer.finishing(s) if isinstance(s, Member) else [s])]
        for name in self.arrays.keys() - old if is_in_a_worker else ():
            self.arrays[name] = replace(self.arrays[name], role=Role.PRIVATE)

    def _writer(self, steps: Sequence[Nest | Abort], around: Sequence[Repeat[Nest]]) -> SweepWriter:
        """Of the next sweep: in panels that groups keep in the cache, or else in ones that fit the budget."""
        turns = {loop.turn.name.removesuffix(PANEL) for loop in around}

        def writer(sweep: Sweep, blocks: Sequence[Extent], arrays: dict[str, Array], for_groups: bool) -> SweepWriter:
            return SweepWriter(sweep, blocks, self.demand, arrays, turns, self.thresholds, for_groups)

        if (best := self._best_sweep(steps, may_accumulate=True)) is None:
            raise MustBeStoredError({name for name in read_in(steps[:1]) if name in self.tables})
        if any(loop.order is Order.ANY for loop in around):
            return writer(best, self.sizing.blocks(best, WORKERS), self.arrays, False)
        for sweep in self._with_lighter(best, steps) if self.trial else ():
            for blocks in self.sizing.blocks_for_groups(sweep):
                if self.trial and self._is_grouped(writer(sweep, blocks, dict(self.arrays), True), self.trial):
                    return writer(sweep, blocks, self.arrays, True)
        return writer(best, self.sizing.blocks(best), self.arrays, False)

    def _with_lighter(self, sweep: Sweep, steps: Sequence[Nest | Abort]) -> Iterator[Sweep]:
        """Then one that leaves the sums over its rows to another, as a group would need many copies of those."""
        yield sweep
        needs = {part.array for member in sweep.members if member.accumulates for part in member.needs}
        tables = [name for name in needs if name in self.tables]
        if tables and self.sizing.is_cheap(tables) and (lighter := self._best_sweep(steps, may_accumulate=False)):
            yield lighter

    def _is_grouped(self, writer: SweepWriter, trial: Trial) -> bool:
        """Whether no panel would be stored, and all else would fit."""
        steps = tuple(writer.steps(self._wanted(writer.sweep)))
        outer = [name for name in arrays_used(steps) if name in self.arrays or name in writer.carried]
        arguments = tuple(dict.fromkeys([*self.original.arguments, *outer]))
        grouped = trial.group(LoopedProgram(self.original.name, writer.arrays, arguments, steps))
        panels = [grouped.arrays[name] for part, name in writer.held.items() if part.array in self.tables]
        return all(panel.role is Role.PRIVATE for panel in panels) and self.budget.has_room_for(grouped, {*outer})

    def _wanted(self, sweep: Sweep) -> set[str]:
        inside = Counter(name for member in sweep.members for name in self._sources(member.nest))
        for nest in (member.nest for member in sweep.members if member.is_deferred):
            inside.subtract(self._sources(nest.finished(nest.target)))
        return {name for name in sweep.finished if name in self.original.arguments or self.readers[name] > inside[name]}

    def _best_sweep(self, steps: Sequence[Nest | Abort], may_accumulate: bool) -> Sweep | None:
        first = steps[0]
        assert isinstance(first, Nest)
        accesses = [read for read in reads_of(first) if read.tensor in self.tables]
        indices = [index for index in first.extents if any(index in indices_of(read) for read in accesses)]
        choices = [chosen for n in range(_MAX_DIMENSIONS) for chosen in itertools.combinations(indices, n + 1)]
        for stretch in _STRETCHES:
            sizing = replace(self.sizing, stretch=stretch)
            finder = SweepFinder(steps, self.demand, sizing, may_accumulate)
            gains = [(sizing.gain(sweep), sweep) for sweep in map(finder.follow, choices) if sweep]
            gain, best = max(gains, key=lambda pair: pair[0], default=(-math.inf, None))
            if best and gain > -math.inf:
                return best
        return None
