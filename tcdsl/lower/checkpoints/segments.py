"""Write the stages of replays.py as loops over segments, in which each history is a window.

for t in 0:T { K(t) = U   U = f(U) }   for t in reversed(0:T) { D = g(D, K(t)) }
->      C(0) = U
        for segment { for t in 0:L { U = f(U) }   C(segment + 1) = U }
        for segment, reversed {
          V = C(segment)   for t in 0:L { W(t) = V   V = f(V) }
          for t in reversed(0:L) { D = g(D, W(t)) }
        }

Checkpoint n is for the boundary before segment n. The slices that a segment reads of the one before are saved too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace

from tcdsl.arith import fold
from tcdsl.arith.affine import Form, at_least_zero, expr_of, form_of, may_fail
from tcdsl.arith.extents import Extent, as_expr, maximum, minimum, new_turn, pieces, size_of
from tcdsl.arith.logic import conjunction
from tcdsl.ir.concrete.program import Array, Order, Repeat
from tcdsl.ir.nests.program import new_temporary
from tcdsl.ir.tensor.nodes import Expr, Index, Padded, Read, Statement
from tcdsl.lower.checkpoints.histories import History, IndexWalk
from tcdsl.lower.checkpoints.replays import Stages
from tcdsl.lower.checkpoints.steps import (
    Loop,
    Step,
    box,
    cell,
    copying,
    element,
    in_turn,
    needed_part,
    read_in,
    redirected,
    written_in,
    zeros,
)


@dataclass
class _Segment:
    """The body of a loop over segments, as it is written."""

    number: Extent
    first: Extent  # the least of its turns
    length: Extent
    steps: list[Step] = field(default_factory=list)
    windows: dict[str, Array] = field(default_factory=dict)
    replayed: set[int] = field(default_factory=set)


class Segments:
    """`name` is for the new loops' variable. The arrays `given` have values before the first step."""

    def __init__(self, stages: Stages, length: Extent, arrays: dict[str, Array], name: str, given: Set[str]) -> None:
        self._stages, self._walks, self._length, self._arrays = stages, stages.walks, length, arrays
        self._turns, self._name, self._given = self._walks.turns, name, given
        self._count = self._turns.stop - self._turns.start
        self._number = maximum(pieces(self._count, length), 0)
        self._checkpoints: dict[tuple[int, str], Array] = {}

    def steps(self) -> tuple[Step, ...]:
        walks = self._walks
        placed: dict[int, list[Step]] = defaultdict(list)
        for history in walks.histories.values():
            if history.depth:
                for at, start in self._first_slices(history):
                    placed[at].append(start)
        for first, members in self._stages.members.items():
            placed[first] += self._stage(first, members)
        moved = {at for members in self._stages.members.values() for at in members}
        for at, step in enumerate(walks.steps):
            if at not in moved and walks.histories.keys().isdisjoint(written_in([step])):
                placed[at].append(step)
        return tuple(step for at in sorted(placed) for step in placed[at])

    # Stages

    def _stage(self, first: int, members: Sequence[int]) -> Iterator[Step]:
        walks, replay = self._walks, self._stages.replays.get(first)
        loop, statements = walks.loops.get(first), [walks.statements[at] for at in members if at in walks.statements]
        saved = [x for x in self._stages.own(first) if x.depth]
        states = [self._arrays[name] for name in (replay.states if replay else ())]
        body: tuple[Step, ...] = ()
        is_saving_only = False
        if loop:
            used = read_in(walks.steps[first + 1 :]) | written_in(walks.steps[first + 1 :]) | walks.shared
            needed = (loop.carried & used) - walks.histories.keys() | (replay.lasting if replay else set())
            is_saving_only = bool(replay) and not needed and not statements
            needed |= read_in(x.statement for x in statements) | {x.name for x in (*states, *(h.array for h in saved))}
            body = needed_part(loop.body, set(needed))
        is_down = bool(loop and loop.order is Order.DOWN)
        entry, shift = (self._number, 0) if is_down else (0, 1)
        for state in states:
            self._checkpoints[first, state.name] = self._like(state, (self._number + 1, *state.shape))
            yield from (zeros(self._checkpoints[first, state.name]), self._saving(first, state, entry))
        written = written_in(walks.steps[:first]) | self._given
        for statement in (walk.statement for walk in statements):
            if statement.reset or statement.target not in written:
                empty = zeros(self._arrays[statement.target])
                yield (
                    replace(empty, value=statement.reduction.identity(empty.value.type))
                    if statement.reduction
                    else empty
                )
            written.add(statement.target)

        # The last segment makes no checkpoint that is used.
        skipped = int(is_saving_only)
        turn = new_turn(self._name, skipped if is_down else 0, self._number - (0 if is_down else skipped))
        segment = self._segment(size_of(turn))
        if loop:
            self._run(first, replace(loop, body=body), segment)
        for walk in statements:
            self._replay_for([walk.statement], first, segment)
            segment.steps += self._in_windows([self._part(walk, segment)], segment)
        segment.steps += [self._saving(first, state, segment.number + shift) for state in states]
        for history in saved:
            slices, checkpoint, indices = self._behind(history, segment, segment.number + shift, is_leaving=True)
            segment.steps.append(copying(checkpoint, slices, indices))
        carried = {*(loop.carried if loop else ()), *(walk.statement.target for walk in statements)}
        carried |= {array.name for array in self._checkpoints.values()}
        if segment.steps:
            order = Order.DOWN if is_down else Order.UP
            yield Repeat(turn, order, tuple(segment.steps), frozenset(carried & written_in(segment.steps)))

    def _segment(self, number: Extent) -> _Segment:
        passed = number * self._length
        is_even = self._length == 1 or self._number * self._length == self._count
        length = self._length if is_even else minimum(self._length, self._count - passed)
        return _Segment(number, self._turns.start + passed, length)

    def _run(self, at: int, loop: Loop, segment: _Segment) -> None:
        self._replay_for([loop], at, segment)
        for history in self._stages.own(at):
            if history.array.name in written_in([loop]):
                self._open(history, segment)
        turn = new_turn(loop.turn.name, 0, segment.length)
        if segment.length == 1:  # the loops inside are then side by side, and may get segments of their own
            segment.steps += self._in_windows(in_turn(loop.body, loop.turn, segment.first), segment)
        elif loop.body:
            body = in_turn(loop.body, loop.turn, segment.first + size_of(turn))
            segment.steps += self._in_windows(
                [Repeat(turn, loop.order, body, loop.carried & written_in(body))], segment
            )

    def _replay_for(self, readers: Sequence[Step], at: int, segment: _Segment) -> None:
        for writer in sorted({history.writer for history in self._stages.taken(readers, at)}):
            if writer in segment.replayed:
                continue
            segment.replayed.add(writer)
            loop, replay = self._walks.loops[writer], self._stages.replays[writer]
            own = sorted((written_in(replay.body) | set(replay.states)) - self._walks.histories.keys())
            copies = {name: self._like(self._arrays[name], self._arrays[name].shape) for name in own}
            for name in replay.states:
                indices, boundary = box(copies[name].shape), segment.number + (loop.order is Order.DOWN)
                source = element(self._checkpoints[writer, name], (as_expr(boundary), *cell(indices)))
                segment.steps.append(copying(element(copies[name], cell(indices)), source, indices))
            [again] = redirected([replace(loop, body=replay.body)], {name: x.name for name, x in copies.items()})
            assert isinstance(again, Repeat)
            self._run(writer, again, segment)

    def _part(self, walk: IndexWalk, segment: _Segment) -> Statement:
        start, stop = segment.first + walk.shift, segment.first + walk.shift + segment.length
        start = start if walk.start == self._turns.start + walk.shift else maximum(start, walk.start)
        stop = stop if walk.stop == self._turns.stop + walk.shift else minimum(stop, walk.stop)
        part = Index(walk.index, as_expr(start), as_expr(stop))
        indices = tuple(part if index.name == walk.index else index for index in walk.statement.indices)
        return replace(walk.statement, indices=indices, reset=False)

    def _saving(self, at: int, state: Array, boundary: Extent) -> Statement:
        indices = box(state.shape)
        checkpoint = element(self._checkpoints[at, state.name], (as_expr(boundary), *cell(indices)))
        return copying(checkpoint, element(state, cell(indices)), indices)

    def _like(self, array: Array, shape: Sequence[Extent]) -> Array:
        return new_temporary(self._arrays, array.name, array.type, tuple(shape))

    # Windows

    def _is_down(self, history: History) -> bool:
        return self._walks.loops[history.writer].order is Order.DOWN

    def _base(self, history: History, segment: _Segment) -> Extent:
        """The subscript of the window's first slice."""
        return segment.first + history.lead - (0 if self._is_down(history) else history.depth)

    def _starts(self, history: History) -> Iterator[tuple[int, Statement]]:
        return ((at, step) for at in history.starts if isinstance(step := self._walks.steps[at], Statement))

    def _first_slices(self, history: History) -> Iterator[tuple[int, Statement]]:
        """Statements that fill in the slices before the loop's first turn, and the positions for them."""
        checkpoints = self._like(history.array, (self._number + 1, *_with_length(history, history.depth)))
        self._checkpoints[history.writer, history.array.name] = checkpoints
        yield min((*history.starts, history.writer)), zeros(checkpoints)
        is_down = self._is_down(history)
        base = history.lead + (self._turns.stop if is_down else self._turns.start - history.depth)
        for at, start in self._starts(history):
            part = _within(start, history.axis, base, history.depth)
            boundary = as_expr(self._number if is_down else 0)
            yield at, replace(part, target=checkpoints.name, subscripts=(boundary, *part.subscripts))

    def _open(self, history: History, segment: _Segment) -> None:
        size = minimum(self._length, self._count) + history.depth
        window = segment.windows[history.array.name] = self._like(history.array, _with_length(history, size))
        segment.steps.append(zeros(window))
        for _, start in self._starts(history):
            if history.is_passed(start, self._turns):
                part = _within(start, history.axis, self._base(history, segment), size)
                segment.steps.append(replace(part, target=window.name))
        if history.depth:
            segment.steps.append(copying(*self._behind(history, segment, segment.number + self._is_down(history))))

    def _behind(
        self, history: History, segment: _Segment, boundary: Extent, is_leaving: bool = False
    ) -> tuple[Read, Read, tuple[Index, ...]]:
        """The slices behind the segment's first turn, or behind its end: in the window and in a checkpoint."""
        indices = box(_with_length(history, history.depth))
        place = form_of(cell(indices)[history.axis]) + (segment.length if is_leaving != self._is_down(history) else 0)
        slices = element(segment.windows[history.array.name], _with_place(cell(indices), history.axis, place))
        checkpoints = self._checkpoints[history.writer, history.array.name]
        return slices, element(checkpoints, (as_expr(boundary), *cell(indices))), indices

    def _in_windows(self, steps: Sequence[Step], segment: _Segment) -> tuple[Step, ...]:
        def move(access: Read | Padded) -> Expr:
            history, window = self._walks.histories[access.tensor], segment.windows[access.tensor]
            place = form_of(access.subscripts[history.axis])
            subscripts = _with_place(access.subscripts, history.axis, place - self._base(history, segment))
            moved = type(access)(window.name, subscripts, *access.fields[2:])
            if isinstance(access, Read):
                return moved
            inside = conjunction(_range_tests(place, history.array.shape[history.axis]))
            return fold.select(inside, moved, access.default)

        return redirected(steps, {name: window.name for name, window in segment.windows.items()}, move)


def _with_length(history: History, length: Extent) -> tuple[Extent, ...]:
    return (*history.array.shape[: history.axis], length, *history.array.shape[history.axis + 1 :])


def _with_place(subscripts: Sequence[Expr], axis: int, place: Form) -> tuple[Expr, ...]:
    return (*subscripts[:axis], expr_of(place), *subscripts[axis + 1 :])


def _range_tests(place: Form, size: Extent) -> list[Expr]:
    return [at_least_zero(bound) for bound in (place, -place + size - 1) if bound.terms or may_fail(bound, {})]


def _within(statement: Statement, axis: int, base: Extent, size: Extent) -> Statement:
    """The part that writes the `size` slices from `base`, which it then counts from 0."""
    place = form_of(statement.subscripts[axis]) - base
    guards = (*statement.guards, *_range_tests(place, size))
    return replace(statement, subscripts=_with_place(statement.subscripts, axis, place), guards=guards, reset=False)
