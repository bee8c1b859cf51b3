"""Keep the last few slices of a history in small arrays of their own, the *states*.

    for t { Y(t, c) = f(Y(t - 1, c) ?? 0) }
    ->      S1(c) = 0   for t { S0(c) = f(S1(c))   Y(t, c) = S0(c)   S1(c) = S0(c) }

Small states stay in registers. If nothing else reads the history, `stores.py` drops it, and the states are a ring.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tcdsl.arith import fold
from tcdsl.arith.affine import Form, at_least_zero, form_of, may_fail
from tcdsl.arith.extents import Extent, as_expr, is_at_most, turns_in
from tcdsl.arith.logic import conjunction
from tcdsl.ir.concrete.program import Abort, Array
from tcdsl.ir.nests.nest import Nest, assignment
from tcdsl.ir.nests.program import new_temporary
from tcdsl.ir.tensor.nodes import Const, Expr, Padded, Read
from tcdsl.ir.types import Type
from tcdsl.lower.loops import boxes
from tcdsl.lower.loops.boxes import Box, Use, uses_of
from tcdsl.lower.loops.levels import Level
from tcdsl.lower.loops.turns import Track, first_and_past, track_of
from tcdsl.lower.loops.uses import Loop, Step, carrying, loops_in, map_accesses, map_steps, written_in
from tcdsl.support.thresholds import Thresholds

MAX_LAG = 16  # each state is a nest of its own


@dataclass(frozen=True)
class _History:
    array: Array
    track: Track
    box: Box  # of a slice, as far as turns write it
    settles: int  # the greatest lag that is written. A slice goes to the array at the end of that turn

    def slice_at(self, lag: int) -> Box:
        place = self.track.lead - lag * self.track.step
        return boxes.with_side(self.box, self.track.axis, (place, place))

    def lag(self, access: Read | Padded, step: Nest | Abort) -> int | None:
        """That of the state which holds all that the access reaches."""
        lag = self.track.lag(access)
        if lag is None or not 0 <= lag <= MAX_LAG:
            return None
        return lag if boxes.contains(self.slice_at(lag), boxes.box_of(access, step), self.array.shape) else None

    def doubts(self, subscript: Expr) -> list[Form]:
        """The bounds that a subscript on the track may break."""
        form, size = form_of(subscript), self.array.shape[self.track.axis]
        return [bound for bound in (form, -form + size - 1) if may_fail(bound, {})]

    def at(self, loop: Loop, turn: Extent) -> _History:
        return replace(self, track=self.track.at(loop.turn, turn))


def keep_states(level: Level, position: int, thresholds: Thresholds) -> None:
    for name in sorted(level.loop_at(position).carried):
        history = _history(level.loop_at(position), level.arrays[name]) if name in level.arrays else None
        if history and (_fits_registers(level, position, history, thresholds) or _is_a_ring(level, position, history)):
            position = _rewrite(level, position, history)


def _history(loop: Loop, array: Array) -> _History | None:
    uses = list(uses_of(array.name, loop.body))
    writes = [use for use in uses if use.is_write]
    if not (track := track_of(loop, (use.access for use in writes))):
        return None
    box = boxes.with_side(boxes.hull((use.box for use in writes), array.shape), track.axis, (0, 0))
    is_steady = all(loop.turn not in turns_in(end) for side in box for end in side)
    if not is_steady or any(is_at_most(length, 0) for length in boxes.lengths(box)):
        return None
    history = _History(array, track, box, max(track.lag(use.access) or 0 for use in writes))
    others = [use for use in uses if history.lag(use.access, use.step) is None]
    unsettled = [history.slice_at(lag) for lag in range(min(history.settles, MAX_LAG) + 1)]
    are_safe = all(not use.is_write and boxes.are_apart(use.box, box) for use in others for box in unsettled)
    return history if are_safe else None


def _fits_registers(level: Level, position: int, history: _History, thresholds: Thresholds) -> bool:
    body = level.loop_at(position).body
    is_read = any(
        not use.is_write and history.lag(use.access, use.step) is not None for use in uses_of(history.array.name, body)
    )
    is_small = boxes.typical_size(history.box) * history.array.type.bytes <= thresholds.loop_state_bytes
    return is_read and is_small and not any(loops_in(body))


def _is_a_ring(level: Level, position: int, history: _History) -> bool:
    """Whether the states would serve every read of what the loop writes."""
    loop, name = level.loop_at(position), history.array.name
    stored = [
        box for step in loop.body if isinstance(step, Nest) and step.written == name and (box := boxes.stored_box(step))
    ]
    is_stored = any(boxes.contains(box, history.slice_at(0), history.array.shape) for box in stored)
    if name in level.shared or history.settles or not is_stored:
        return False
    start, stop = history.track.passed(loop)
    written, last = boxes.with_side(history.box, history.track.axis, (start, stop - 1)), _at_the_end(history, loop)
    inside = all(history.lag(use.access, use.step) is not None for use in uses_of(name, loop.body))
    later = [use for use in uses_of(name, level.steps[position + 1 :]) if not use.is_write]
    return inside and all(last.lag(use.access, use.step) or boxes.are_apart(use.box, written) for use in later)


def _at_the_end(history: _History, loop: Loop) -> _History:
    return history.at(loop, first_and_past(loop)[1])


def _rewrite(level: Level, position: int, history: _History) -> int:
    """Gives the loop's new position."""
    loop, array = level.loop_at(position), history.array
    last, end = _at_the_end(history, loop), position + 1
    while end < len(level.steps) and array.name not in written_in([level.steps[end]]):
        end += 1
    later = level.steps[position + 1 : end]
    lagging = [
        (use, lag)
        for seen_from, steps in ((history, loop.body), (last, later))
        for use in uses_of(array.name, steps)
        if (lag := seen_from.lag(use.access, use.step))
    ]
    depth, padding = max((lag for _, lag in lagging), default=0), _padding(history, [use for use, _ in lagging])
    states = [new_temporary(level.arrays, array.name, array.type, boxes.lengths(history.box)) for _ in range(depth + 1)]
    cells = [boxes.part_of(state, boxes.whole_box(state.shape))[0] for state in states]
    present, extents = boxes.part_of(array, history.slice_at(0))

    def stored(seen_from: _History, lag: int) -> Nest:
        return assignment(boxes.part_of(array, seen_from.slice_at(lag))[0], extents, cells[lag])

    def redirected(steps: list[Step], seen_from: _History, least_lag: int) -> list[Step]:
        def in_state(access: Read | Padded, step: Nest | Abort) -> Expr:
            if (lag := seen_from.lag(access, step)) is None or lag < least_lag:
                return access
            held = boxes.moved(access, states[lag].name, seen_from.slice_at(lag))
            if isinstance(access, Read) or padding:
                return held
            inside = conjunction(map(at_least_zero, history.doubts(access.subscripts[history.track.axis])))
            return fold.select(inside, held, access.default)

        return list(
            map_steps(steps, lambda step: map_accesses(step, array.name, lambda access: in_state(access, step)))
        )

    is_filled = array.name in level.shared or array.name in written_in(level.steps[:position])
    first = history.at(loop, first_and_past(loop)[0])
    starts = [
        assignment(cells[lag], extents, _old_slice(first, lag, padding, is_filled)) for lag in range(1, depth + 1)
    ]
    own = tuple(redirected(list(loop.body), history, 0))
    for state in states:
        own = carrying(own, state.name)
    body = [
        assignment(cells[0], extents, present),
        *own,
        stored(history, history.settles),
        *(assignment(cells[lag], extents, cells[lag - 1]) for lag in range(depth, 0, -1)),
    ]
    kept = replace(loop, body=tuple(body), carried=loop.carried | {state.name for state in states[1:]})
    ends = [stored(last, lag) for lag in range(1, history.settles + 1)]
    level.steps[position:end] = [*starts, kept, *ends, *redirected(later, last, 1)]
    return position + depth


def _padding(history: _History, lagging: list[Use]) -> Const | None:
    """A value that states can hold for what lies before the array, so that no turn has to test for that."""
    defaults = {use.access.default for use in lagging if isinstance(use.access, Padded)}
    ends = (history.slice_at(lag)[history.track.axis][0] for lag in (0, history.settles))
    if len(defaults) != 1 or any(history.doubts(as_expr(end)) for end in ends):
        return None
    default = defaults.pop()
    return default if isinstance(default, Const) and default.type is history.array.type else None


def _old_slice(first: _History, lag: int, padding: Const | None, is_filled: bool) -> Expr:
    array, box = first.array, first.slice_at(lag)
    read = boxes.part_of(array, box)[0]
    if not is_filled or boxes.are_apart(box, boxes.whole_box(array.shape)):
        return padding or fold.zero(array.type if array.type is Type.BOOL else array.type.arithmetic)
    return Padded(array.name, read.subscripts, array.type, padding, array.type) if padding else read
