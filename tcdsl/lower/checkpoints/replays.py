"""Decide which loops run again, and what each must save for that.

A *stage* is a walk (see histories.py), with the statements after it that can take each segment while it is at hand.
A stage that reads the history of another *replays* that one's segment first, from a *checkpoint*: its state there.

    for t { K(t) = U   U = f(U) }     for t reversed { G(t) = D   D = g(D, K(t)) }     W +=! G(t) * K(t)
    ->      the first loop saves U; the second replays it, and takes the statement along
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tcdsl.ir.tensor.nodes import Reduction, Statement
from tcdsl.lower.checkpoints.histories import History, Walks
from tcdsl.lower.checkpoints.steps import Step, needed_part, read_in, written_in


@dataclass(frozen=True)
class Replay:
    body: tuple[Step, ...]  # the part of the loop's that its histories need
    states: tuple[str, ...]  # the other arrays that it starts from, and that have changed by then
    lasting: frozenset[str]  # those that it reads as the first run has left them


class Stages:
    def __init__(self, walks: Walks) -> None:
        self.walks = walks
        self.members: dict[int, list[int]] = {}  # the positions of each stage's steps, by the first
        for at, step in enumerate(walks.steps):
            if not walks.histories.keys().isdisjoint(
                read_in([step]) | (written_in([step]) if at in walks.loops else set())
            ):
                last = max(self.members, default=None)
                self.members.setdefault(last if last is not None and self._can_join(at, last) else at, []).append(at)
        wanted = {x for first, own in self.members.items() for x in self.taken(self.steps_at(own), first)}
        self.replays = {at: self._replay(at, wanted) for at in sorted({history.writer for history in wanted})}

    def steps_at(self, positions: Sequence[int]) -> list[Step]:
        return [self.walks.steps[at] for at in positions]

    def own(self, at: int) -> list[History]:
        return [history for history in self.walks.histories.values() if history.writer == at]

    def taken(self, steps: Sequence[Step], at: int) -> Iterator[History]:
        """The histories that steps of the stage at `at` read, and other stages write."""
        names = read_in(steps)
        return (x for name, x in self.walks.histories.items() if name in names and x.writer != at)

    def _can_join(self, at: int, first: int) -> bool:
        statement, passed = self.walks.steps[at], range(first, at)
        if not isinstance(statement, Statement):
            return False
        if not written_in(self.steps_at(passed)).isdisjoint(statement.tensors_read - self.walks.histories.keys()):
            return False
        # Sums onto one array may take turns.
        adds = statement.reduction is Reduction.SUM and not statement.reset
        walks = [(n, self.walks.statements.get(n)) for n in self.members[first]]
        sums = {n for n, walk in walks if walk and walk.statement.reduction is Reduction.SUM}
        others = self.steps_at([n for n in passed if not (adds and n in sums)])
        return statement.target not in read_in(self.steps_at(passed)) | written_in(others)

    def _replay(self, at: int, wanted: set[History]) -> Replay:
        loop, lasting = self.walks.loops[at], self.walks.lasting(at)
        needed = {history.array.name for history in self.own(at) if history in wanted}
        body = needed_part(loop.body, needed, lasting)
        changing = loop.carried | (written_in(self.walks.steps[at + 1 :]) - written_in([loop]))
        states = (needed & changing) - lasting - self.walks.histories.keys()
        return Replay(body, tuple(sorted(states)), frozenset(needed & lasting))
