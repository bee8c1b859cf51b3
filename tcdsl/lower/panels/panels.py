"""Keep scratch memory near the size of the arguments, where groups alone do not.

S(i, j) +=! ...   a(i) max=! S(i, j)   b(j) +=! S(i, j) - a(i)   Y(i) +=! S(i, j) * b(j)
->      for each block of rows: that panel of S; a; b(j) += ...      for each block of rows: the panel again; Y

The blocks run one after another, each on all threads. So a total has one copy, whatever the number of threads.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from dataclasses import replace

from tcdsl.arith.affine import indices_of
from tcdsl.ir.concrete.program import Abort, Order, Repeat, Role, Steps, expand, leaves
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import GroupedProgram, LoopedProgram
from tcdsl.lower.loops.uses import Step, arrays_used, nests_of, read_in, reads_of
from tcdsl.lower.panels.boxes import Demand
from tcdsl.lower.panels.budget import Budget, Probe
from tcdsl.lower.panels.lookups import computing_lookups
from tcdsl.lower.panels.repeatable import repeatable
from tcdsl.lower.panels.sizing import Sizing
from tcdsl.lower.panels.sweeps import Member, Sweep, SweepFinder
from tcdsl.lower.panels.tables import Tables
from tcdsl.lower.panels.writer import SweepWriter
from tcdsl.support.thresholds import Thresholds

_MAX_DIMENSIONS = 3
_MAX_REDUNDANCY = 8  # times the cost of its tables, for a sweep that computes some of them again in each turn
_MAX_GROWTH, _FREE_NESTS = 6, 64  # of the number of nests; a long chain of tables needs the square of its length
_WORKERS = 2


def cut_into_panels(
    program: LoopedProgram,
    saved: Collection[str],
    thresholds: Thresholds,
    grouped: Callable[[LoopedProgram], GroupedProgram],
) -> LoopedProgram:
    """`grouped` forms the groups, which may be enough."""
    budget = Budget(program, saved, thresholds)
    probes = [probe for probe in budget.probes if budget.is_exceeded(program, probe) and budget.oversized(probe)]
    if probes and thresholds.panel_min_units:
        in_groups = grouped(program)
        probes = [probe for probe in probes if budget.is_exceeded(in_groups, probe)]
    wanted = {name for probe in probes for name in budget.oversized(probe)}
    while wanted and (tables := Tables(program, wanted)).writers:
        try:
            result = _Rewriter(budget, tables, probes[0]).program()
        except _MustBeStored as error:
            wanted -= error.names
            continue
        is_short = len(nests_of(result.steps)) <= _MAX_GROWTH * len(nests_of(program.steps)) + _FREE_NESTS
        return result if is_short else program
    return program


class _MustBeStored(Exception):
    def __init__(self, names: Set[str]) -> None:
        self.names = names


class _Rewriter:
    def __init__(self, budget: Budget, tables: Tables, probe: Probe) -> None:
        self.original, self.tables, self.thresholds = budget.program, tables, budget.thresholds
        self.arrays = dict(self.original.arrays)
        self.demand = Demand(tables, self.arrays)
        self.sizing = Sizing(self.demand, budget, probe)
        self.copies: dict[str, str] = {}  # the table that each array has a part of
        self.readers = Counter(name for step in leaves(self._kept(self.original.steps)) for name in self._sources(step))

    def program(self) -> LoopedProgram:
        steps = tuple(self._steps(self._kept(self.original.steps), ()))
        steps = repeatable(steps, self.copies, self.arrays)
        used = {*arrays_used(steps), *self.original.arguments}
        return replace(self.original, arrays={name: a for name, a in self.arrays.items() if name in used}, steps=steps)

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
        turns = {loop.turn.name.partition("@")[0] for loop in around}
        while pending:
            first = pending[0]
            if isinstance(first, Abort) or not any(read.tensor in self.tables for read in reads_of(first)):
                yield pending.pop(0)
            elif direct := computing_lookups(first, self.tables, self.arrays, self.sizing.probe, self.copies):
                self.readers.update(name for nest in direct for name in self._sources(nest))
                pending[:1] = direct
            else:
                sweep = self._best_sweep(pending)
                blocks = self.sizing.blocks(sweep, _WORKERS if is_in_a_worker else 1)
                writer = SweepWriter(sweep, blocks, self.demand, self.arrays, turns, self.thresholds)
                yield from sweep.earlier
                yield from writer.steps(self._wanted(sweep))
                self.copies |= {name: part.array for part, name in writer.held.items() if part.array in self.tables}
                pending = [writer.finishing(step) if isinstance(step, Member) else step for step in sweep.later]
        for name in self.arrays.keys() - old if is_in_a_worker else ():
            self.arrays[name] = replace(self.arrays[name], role=Role.PRIVATE)

    def _wanted(self, sweep: Sweep) -> set[str]:
        whole = (member.nest for member in sweep.members if not member.is_deferred)
        inside = Counter(name for nest in whole for name in self._sources(nest))
        return {name for name in sweep.finished if name in self.original.arguments or self.readers[name] > inside[name]}

    def _best_sweep(self, steps: Sequence[Nest | Abort]) -> Sweep:
        first = steps[0]
        assert isinstance(first, Nest)
        accesses = [read for read in reads_of(first) if read.tensor in self.tables]
        indices = [index for index in first.extents if any(index in indices_of(read) for read in accesses)]
        finder = SweepFinder(steps, self.demand, self.sizing.panel_cost)
        best, greatest = None, -math.inf
        for count in range(1, _MAX_DIMENSIONS + 1):
            for chosen in itertools.combinations(indices, count):
                if (sweep := finder.follow(chosen)) and (gain := self._gain(sweep)) > greatest:
                    best, greatest = sweep, gain
        if best is None:
            raise _MustBeStored({read.tensor for read in accesses})
        return best

    def _gain(self, sweep: Sweep) -> float:
        """Over each member's computing its own tables."""
        panels = self.demand.panels(sweep.needs)
        once = self.sizing.panel_cost(sweep.extents, panels)
        if once == math.inf or self.sizing.redundant_cost(sweep) > _MAX_REDUNDANCY * once:
            return -math.inf
        apart = (name for member in sweep.members for name in {part.array for part in member.needs})
        return sum(self.sizing.table_cost(name) for name in apart if name in self.tables) - self.sizing.cost(sweep)
