"""Find the arrays of which a *segment*, or stretch of consecutive turns, needs only a *window* of slices.

for t in 0:T { K(t + 1, i) = U(i) ... }   for t in reversed(0:T) { ... K(t, i) ... }   D(i) +=! K(t, i) where t in 0:T

K is such a *history*: one loop writes a slice in each turn, and every read is a fixed number of turns behind.
Both loops are *walks* through the turns, and so is the last statement, by its index.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from tcdsl.arith.affine import form_of, inequality
from tcdsl.arith.extents import Extent, TurnRange, as_extent, is_at_most, maximum, minimum, size_of, turns_in
from tcdsl.arith.logic import split_guards
from tcdsl.ir.concrete.program import Array, Order, Repeat
from tcdsl.ir.tensor.nodes import Const, Expr, Reduction, Statement, Var
from tcdsl.lower.checkpoints.steps import Loop, Step, read_in, reads_in, statements_of, turns_of, written_in


@dataclass(frozen=True)
class IndexWalk:
    """A statement whose `index` is `shift` more than the turn, and has points only from `start` to `stop`."""

    statement: Statement
    index: str
    shift: Extent
    start: Extent
    stop: Extent


@dataclass(frozen=True)
class History:
    array: Array
    writer: int  # the loop's position
    axis: int
    lead: Extent  # what the subscript that is written has beyond the turn
    depth: int = 0  # the most turns that a read is behind
    starts: tuple[int, ...] = ()  # the positions of the statements that give it values before the loop

    def is_passed(self, start: Statement, turns: TurnRange) -> bool:
        """Whether one of `starts` may write to a slice that is some turn's own."""
        place = as_extent(start.subscripts[self.axis])
        if place is None:
            return True
        return not is_at_most(place + 1, turns.start + self.lead) and not is_at_most(turns.stop + self.lead, place)


class Walks:
    """Those through one range of turns, among `steps`. Other steps use the arrays `shared` too."""

    def __init__(self, steps: Sequence[Step], turns: TurnRange, arrays: Mapping[str, Array], shared: Set[str]) -> None:
        self.steps, self.turns, self.arrays, self.shared = steps, turns, arrays, shared
        self.loops = {at: x for at, x in enumerate(steps) if isinstance(x, Repeat) and x.turn.range == turns}
        self._tracks = {(at, x.array.name): x for at in self.loops for x in self._written_in_slices(at)}
        self.statements = {at: walk for at in range(len(steps)) if (walk := self._index_walk(at))}
        found = [self._history(track) for track in self._tracks.values() if track.array.name not in shared]
        self.histories = {history.array.name: history for history in found if history}

    def lasting(self, at: int) -> set[str]:
        """The arrays that a loop fills, but whose final values are all that it reads of them."""
        loop, later = self.loops[at], written_in(self.steps[at + 1 :])
        found = set()
        for name in loop.carried - later - self.histories.keys():
            writers = [n for n, step in enumerate(loop.body) if name in written_in([step])]
            if track := self._tracks.get((at, name)):
                early = self._lags(track, replace(loop, body=loop.body[: writers[-1] + 1]))
                if all(lag is not None and lag >= 0 for lag in self._lags(track, loop)) and 0 not in early:
                    found.add(name)
        return found

    def _written_in_slices(self, at: int) -> Iterator[History]:
        loop = self.loops[at]
        for name in sorted(loop.carried & written_in([loop])):
            places = [statement.subscripts for statement in statements_of([loop]) if statement.target == name]
            for axis in range(len(places[0])):
                lead, *others = {_offset(subscripts[axis], loop) for subscripts in places}
                if lead is not None and not others:
                    yield History(self.arrays[name], at, axis, lead)
                    break

    def _index_walk(self, at: int) -> IndexWalk | None:
        statement = self.steps[at]
        if not isinstance(statement, Statement) or statement.keeps_rest or statement.target in statement.tensors_read:
            return None
        # A run-time check looks for the least point that fails.
        is_search = statement.reduction is Reduction.MIN and statement.value.type is self.arrays[statement.target].type
        if statement.reduction not in (None, Reduction.SUM) and not is_search:
            return None
        axes = {name: track.axis for (writer, name), track in self._tracks.items() if writer < at}
        moving = [form_of(x.subscripts[axes[x.tensor]]) for x in reads_in([statement]) if x.tensor in axes]
        for index in statement.indices:
            start, stop = as_extent(index.start), as_extent(index.stop)
            if start is None or stop is None or not any(form.terms == {Var(index.name): 1} for form in moving):
                continue
            for form in filter(None, map(inequality, split_guards(*statement.guards))):
                start = maximum(start, -form.constant) if form.terms == {Var(index.name): 1} else start
                stop = minimum(stop, form.constant + 1) if form.terms == {Var(index.name): -1} else stop
            for shift in (0, start - self.turns.start):
                if is_at_most(self.turns.start + shift, start) and is_at_most(stop, self.turns.stop + shift):
                    return IndexWalk(statement, index.name, shift, start, stop)
        return None

    def _history(self, track: History) -> History | None:
        name, before, after = track.array.name, self.steps[: track.writer], self.steps[track.writer + 1 :]
        if name in read_in(before) or name in written_in(after) or name not in read_in(after):
            return None
        lags: list[int | None] = []
        for at, step in enumerate(self.steps):
            if name in read_in([step]):
                walk = self.loops.get(at) or self.statements.get(at)
                lags += self._lags(track, walk) if walk else [None]
        starts = [at for at, step in enumerate(before) if name in written_in([step])]
        starts = starts[1:] if starts and _is_clearing(before[starts[0]]) else starts
        behind = [lag for lag in lags if lag is not None and lag >= 0]
        if behind != lags or not all(self._can_start(track, at, at == starts[0]) for at in starts):
            return None
        return replace(track, depth=max(behind), starts=tuple(starts))

    def _can_start(self, track: History, at: int, is_first: bool) -> bool:
        """Whether the step can fill any window instead."""
        step = self.steps[at]
        if not isinstance(step, Statement) or step.keeps_rest or at in self.statements:
            return False
        if step.reduction and not (is_first and step.reduction is Reduction.SUM):
            return False
        return not track.is_passed(step, self.turns) or step.tensors_read.isdisjoint(written_in(self.steps[at:]))

    def _lags(self, track: History, walk: Loop | IndexWalk) -> list[int | None]:
        """How many of the writer's turns each read is behind."""
        sign = -1 if self.loops[track.writer].order is Order.DOWN else 1
        found = reads_in([walk.statement if isinstance(walk, IndexWalk) else walk])
        offsets = [_offset(read.subscripts[track.axis], walk) for read in found if read.tensor == track.array.name]
        distances = [None if offset is None else (track.lead - offset) * sign for offset in offsets]
        return [distance if isinstance(distance, int) else None for distance in distances]


def _offset(subscript: Expr, walk: Loop | IndexWalk) -> Extent | None:
    """What it has beyond the turn, if that is the same throughout the walk."""
    form = form_of(subscript)
    if isinstance(walk, IndexWalk):
        return form.constant + walk.shift if form.terms == {Var(walk.index): 1} else None
    rest = form.constant - size_of(walk.turn)
    return None if form.terms or set(turns_in(rest)).intersection(turns_of([walk])) else rest


def _is_clearing(step: Step) -> bool:
    return isinstance(step, Statement) and not step.reduction and _is_zero(step.value)


def _is_zero(value: Expr) -> bool:
    return isinstance(value, Const) and not value.value
