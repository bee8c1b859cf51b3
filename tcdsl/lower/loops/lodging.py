"""Keep a history in an output that the loop which reads it fills right behind. That spares a stream of memory.

for t { H(t) = ... }   for t in reversed { ... H(t - 1) ...   d_X(t) = ... }      ->      the same with d_X for H
"""

from __future__ import annotations

from tcdsl.arith.extents import as_expr, is_at_most
from tcdsl.ir.concrete.program import Abort, Array, Role, leaves
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import LoopedProgram
from tcdsl.lower.loops import boxes
from tcdsl.lower.loops.boxes import Box, uses_of
from tcdsl.lower.loops.levels import Level, on_each_level
from tcdsl.lower.loops.turns import holds_turn, track_of
from tcdsl.lower.loops.uses import arrays_used, carrying, map_accesses, map_steps, read_in, written_in
from tcdsl.support.thresholds import Thresholds


def lodge_histories(program: LoopedProgram, thresholds: Thresholds) -> LoopedProgram:
    def change(level: Level) -> None:
        for position in level.ordered_loops():
            loop = level.loop_at(position)
            unused = level.shared.union(arrays_used(level.steps[position + 1 :]), written_in([loop]))
            for name in sorted(read_in([loop]) - unused):
                array = level.arrays[name]
                if array.typical_size * array.type.bytes >= thresholds.loop_lodge_bytes:
                    _lodge(level, position, array)

    return on_each_level(program, change)


def _lodge(level: Level, position: int, history: Array) -> None:
    first = next(at for at, step in enumerate(level.steps) if history.name in arrays_used([step]))
    steps = level.steps[first : position + 1]
    if any(isinstance(step, Abort) for step in leaves(steps)):
        return
    rooms = (
        (nest.written, box)
        for at, nest in enumerate(level.loop_at(position).body)
        if isinstance(nest, Nest) and len(list(uses_of(nest.written, steps))) == 1
        if (box := _room(level, position, at, history))
    )
    if room := next(rooms, None):
        host, back = room[0], tuple((-low, high) for low, high in room[1])
        moved = map_steps(steps, lambda step: map_accesses(step, history.name, lambda a: boxes.moved(a, host, back)))
        level.steps[first : position + 1] = carrying(moved, host)


def _room(level: Level, position: int, at: int, history: Array) -> Box | None:
    """The part of an output that a nest fills, if it has the history's shape and no slice is filled too soon."""
    loop = level.loop_at(position)
    nest = loop.body[at]
    assert isinstance(nest, Nest)
    host, stored, track = level.arrays[nest.written], boxes.stored_box(nest), track_of(loop, [nest.target])
    is_alike = host.role is Role.OUTPUT and host.type is history.type and len(host.shape) == len(history.shape)
    if not (is_alike and stored and track and host.strides and host.strides[-1] == 1 and track.axis < len(stored) - 1):
        return None
    box = boxes.with_side(stored, track.axis, (0, host.shape[track.axis] - 1))
    is_steady = not holds_turn(loop.turn, *(as_expr(end) for side in box for end in side))
    is_inside = all(
        is_at_most(0, low) and is_at_most(high + 1, size) for (low, high), size in zip(box, host.shape, strict=True)
    )
    if (
        not (is_steady and is_inside)
        or boxes.lengths(box) != history.shape
        or track.passed(loop) != (0, host.shape[track.axis])
    ):
        return None
    for number, step in enumerate(loop.body):
        lags = [track.lag(use.access) for use in uses_of(history.name, [step])]
        if not all(lag is not None and (lag < 0 or (lag == 0 and number < at)) for lag in lags):
            return None
    # What lay outside the history must not reach a neighbouring block.
    narrowed = [axis for axis, size in enumerate(host.shape) if size != history.shape[axis]]
    sides = ((use.box[axis], history.shape[axis]) for use in uses_of(history.name, level.steps) for axis in narrowed)
    return box if all(is_at_most(0, low) and is_at_most(high + 1, size) for (low, high), size in sides) else None
