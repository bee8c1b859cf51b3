"""Find the steps that can share one pass over some tables: a *sweep*, which takes a block of rows at a time.

a(i) max=! S(i, j)   b(j) +=! S(i, j) - a(i)   Y(i) +=! S(i, j) * b(j)      ->      along i: a and b; Y has to wait

A member whose left indices are cut finishes its own rows, which later members may read. One whose reduced index is cut
adds to a total that is ready only after the sweep.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from tcdsl.arith.extents import Extent
from tcdsl.ir.concrete.program import Abort, Role
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Read, Var
from tcdsl.lower.loops.uses import read_in, reads_of
from tcdsl.lower.normalise.normalise import covers
from tcdsl.lower.panels.boxes import Demand, Part, Span, Spans, holds
from tcdsl.lower.panels.rescaled import is_shifted_by


@dataclass(frozen=True)
class Member:
    """If it `is_deferred`, the sweep finds only its total. The rest of its result is worked out afterwards."""

    nest: Nest
    indices: tuple[str, ...]  # one for each dimension of the sweep
    is_deferred: bool
    needs: dict[Part, None]
    maximum: Member | None = None  # that it is shifted by: see `rescaled.py`
    may_write: bool = False  # to its target during the sweep, as no step before it still needs what is there

    @property
    def spans(self) -> Spans:
        return {index: Span(dimension) for dimension, index in enumerate(self.indices)}

    @property
    def accumulates(self) -> bool:
        return any(index in self.nest.reduced for index in self.indices)


@dataclass
class Sweep:
    """It takes the place of a stretch of steps: `earlier`, then its members in a loop, then `later`."""

    extents: tuple[Extent, ...]
    members: list[Member] = field(default_factory=list)
    earlier: list[Nest | Abort] = field(default_factory=list)
    later: list[Nest | Abort | Member] = field(default_factory=list)  # a member stands for the rest of its result
    needs: dict[Part, None] = field(default_factory=dict)
    finished: dict[str, Part] = field(default_factory=dict)  # what each turn has of a member's result


def total_only(nest: Nest) -> Nest:
    """Without what the result and the target read. The target's name is not that of any array."""
    target = Read("", tuple(map(Var, nest.left)), nest.value.type)
    return replace(nest, target=target, result=nest.estimate or Total(nest.value.type))


class Costs(Protocol):
    def panel_cost(self, extents: Sequence[Extent], panels: list[Part]) -> float:
        """Of the panels of a sweep along these extents; infinite if they cannot fit."""

    def is_cheap(self, tables: Sequence[str]) -> bool:
        """Whether another sweep in groups would take less time than storing their panels."""


class SweepFinder:
    def __init__(self, steps: Sequence[Nest | Abort], demand: Demand, costs: Costs, may_accumulate: bool) -> None:
        self.steps, self.demand, self.costs, self.may_accumulate = steps, demand, costs, may_accumulate
        self.sources = [demand.tables.needed(read_in([step])) for step in steps]

    def follow(self, indices: tuple[str, ...]) -> Sweep | None:
        """All the steps that can share these indices of the first."""
        first = self.steps[0]
        assert isinstance(first, Nest)
        sweep = Sweep(tuple(first.extents[index] for index in indices))
        inside, late = _Uses(), _Uses()
        is_past_a_check = False
        for position, (step, sources) in enumerate(zip(self.steps, self.sources, strict=True)):
            reads_a_table = any(name in self.demand.tables for name in sources)
            is_held = is_past_a_check and not self._may_precede_a_check(step)
            if not (reads_a_table or is_held or inside.conflict(step, sources) or late.conflict(step, sources)):
                sweep.earlier.append(step)
                continue
            member = None
            if isinstance(step, Nest) and not is_held:
                choices = _alike(step, sweep.extents) if position else [indices]
                member = self._best(sweep, self._members(sweep, step, choices, inside, late))
            if member:
                self._admit(sweep, member)
                inside.read.update(part.array for part in member.needs)
            elif not position:
                return None
            if member and not member.is_deferred:
                inside.add(step, ())
            else:
                sweep.later.append(member or step)
                late.add(step, sources)
                is_past_a_check |= isinstance(step, Abort)
        return sweep

    def _may_precede_a_check(self, step: Nest | Abort) -> bool:
        """Only a range from data relies on its check, and only an output would show that the nest has run."""
        if isinstance(step, Abort) or step.data_guards:
            return False
        return self.demand.arrays[step.written].role in (Role.TEMPORARY, Role.PRIVATE)

    def _members(
        self, sweep: Sweep, nest: Nest, choices: Iterable[tuple[str, ...]], inside: _Uses, late: _Uses
    ) -> Iterator[Member]:
        """Each way in which the nest can join."""

        def is_at_hand(part: Part) -> bool:
            if part.array in sweep.finished and part.array not in late.written:
                return holds(sweep.finished[part.array], part)
            return part.array not in inside.written and part.array not in late.written

        may_write = not any(uses.conflict(nest, ()) for uses in (inside, late))
        own = [read for read in reads_of(nest) if read.tensor == nest.written]
        for indices in choices if not (nest.ragged or nest.data_guards) else ():
            member = Member(nest, indices, False, {})
            if member.accumulates and not self.may_accumulate:
                continue
            is_in_order = nest.addend is not None or not (member.accumulates or {*indices} & {*nest.ordered[1:]})
            may_add = nest.ordered or not member.accumulates
            if may_write and is_in_order and may_add and all(read is nest.target for read in own):
                needs = self.demand.of_nest(nest, member.spans)
                if all(map(is_at_hand, needs)):
                    yield replace(member, needs=needs)
                    continue
            if nest.reduced and not nest.ordered:
                needs = self.demand.of_nest(total_only(nest), member.spans)
                if all(map(is_at_hand, needs)):
                    yield replace(member, is_deferred=True, needs=needs, may_write=may_write and not own)
                elif (maximum := self._maximum_for(member, sweep)) and all(map(is_at_hand, maximum.needs)):
                    yield replace(member, is_deferred=True, needs=maximum.needs, maximum=maximum)

    def _maximum_for(self, member: Member, sweep: Sweep) -> Member | None:
        for other in sweep.members:
            if other.is_deferred and other.accumulates and other.indices == member.indices:
                tables = [part.array for part in other.needs if part.array in self.demand.tables]
                if is_shifted_by(member.nest, other.nest) and tables and not self.costs.is_cheap(tables):
                    return other
        return None

    def _best(self, sweep: Sweep, members: Iterable[Member]) -> Member | None:
        """The cheapest, of those that gain from the sweep."""

        def cost(*needs: dict[Part, None]) -> float:
            return self.costs.panel_cost(sweep.extents, self.demand.panels(itertools.chain(*needs)))

        def gains(member: Member) -> bool:
            if not any(part.array in self.demand.tables for part in member.needs):
                return not member.is_deferred
            return not sweep.members or cost(sweep.needs, member.needs) < cost(sweep.needs) + cost(member.needs)

        return min(filter(gains, members), key=lambda member: cost(sweep.needs, member.needs), default=None)

    def _admit(self, sweep: Sweep, member: Member) -> None:
        nest = member.nest
        sweep.members.append(member)
        sweep.needs |= member.needs
        shape = self.demand.arrays[nest.written].shape
        is_whole = nest.always_stores and covers(nest, shape) and nest.written not in read_in([nest])
        is_plain = all(Var(index) in nest.target.subscripts for index in member.indices)
        if is_whole and is_plain and not member.is_deferred:
            sweep.finished[nest.written] = self.demand.part(nest.target, nest, member.spans)


@dataclass
class _Uses:
    """The arrays that some steps read and write."""

    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)

    def add(self, step: Nest | Abort, sources: Iterable[str]) -> None:
        self.read.update(sources)
        self.written.update([step.written] if isinstance(step, Nest) else [])

    def conflict(self, step: Nest | Abort, sources: Iterable[str]) -> bool:
        overwrites = isinstance(step, Nest) and (step.written in self.read or step.written in self.written)
        return overwrites or not self.written.isdisjoint(sources)


def _alike(nest: Nest, extents: Sequence[Extent]) -> Iterator[tuple[str, ...]]:
    """Each choice of different indices with these extents."""
    sides = ([index for index, own in nest.extents.items() if own == extent] for extent in extents)
    return (indices for indices in itertools.product(*sides) if len(set(indices)) == len(indices))
