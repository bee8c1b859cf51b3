"""Give a loop of small turns to one worker, and settle which arrays are a worker's own and how they lie in memory.

for t { S = f(S, X(t)) }      ->      for one block { Own = S   for t { Own = f(Own, X(t)) }   S = Own }
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tcdsl.arith.extents import new_turn, typical_count, typical_volume, widest
from tcdsl.ir.concrete.program import Array, Order, Repeat, Role, row_major
from tcdsl.ir.nests.nest import Nest, assignment
from tcdsl.ir.nests.program import LoopedProgram, fresh_name, new_temporary
from tcdsl.ir.tensor.nodes import Expr, Var, reads
from tcdsl.lower.loops import boxes
from tcdsl.lower.loops.levels import Level, on_each_level
from tcdsl.lower.loops.turns import holds_turn
from tcdsl.lower.loops.uses import (
    Loop,
    Step,
    carrying,
    loops_in,
    map_accesses,
    map_steps,
    nests_of,
    work_of,
    written_in,
)
from tcdsl.support.thresholds import Thresholds


def has_small_turns(loop: Loop, work: int) -> bool:
    return all(work_of([nest]) < work for nest in nests_of([loop]))


def run_small_turns_alone(program: LoopedProgram, is_small: Callable[[Loop], bool]) -> LoopedProgram:
    name = fresh_name("alone", {loop.turn.name for loop in loops_in(program.steps)})

    def change(level: Level) -> None:
        for at, loop in enumerate(level.steps):
            if not isinstance(loop, Repeat) or loop.order is Order.ANY or level.is_in_a_worker:
                continue
            if is_small(loop) and all(inner.order is not Order.ANY for inner in loops_in(loop.body)):
                shared = level.used_besides([at]) & written_in([loop])
                level.steps[at] = Repeat[Nest](new_turn(name, 0, 1), Order.ANY, (loop,), shared)

    return on_each_level(program, change)


def keep_states_near(program: LoopedProgram, thresholds: Thresholds) -> LoopedProgram:
    """A worker's loop gets a copy of each small state that others use too, so that this can stay in registers."""

    def change(level: Level) -> None:
        for position in level.ordered_loops() if level.is_in_a_worker else ():
            for name in sorted(level.loop_at(position).carried & level.shared & written_in([level.steps[position]])):
                steps = _with_own_copy(level.loop_at(position), level.arrays[name], level, thresholds)
                level.steps[position : position + 1] = steps
                position += len(steps) > 1

    return on_each_level(program, change)


def _with_own_copy(loop: Loop, array: Array, level: Level, thresholds: Thresholds) -> list[Step]:
    uses = list(boxes.uses_of(array.name, loop.body))
    box = boxes.hull((use.box for use in uses if use.is_write), array.shape)
    is_small = boxes.typical_size(box) * array.type.bytes <= thresholds.loop_state_bytes
    is_still = not any(holds_turn(loop.turn, *use.access.subscripts) for use in uses)
    is_inside = all(boxes.contains(box, use.box, array.shape) for use in uses)
    is_fixed = all(isinstance(length, int) and length > 0 for length in boxes.lengths(box))
    if (
        not (is_small and is_still and is_inside and is_fixed and any(not use.is_write for use in uses))
        or array.name in level.own
    ):
        return [loop]
    own = new_temporary(level.arrays, array.name, array.type, boxes.lengths(box))
    (theirs, extents), (ours, _) = boxes.part_of(array, box), boxes.part_of(own, boxes.whole_box(own.shape))
    [kept] = map_steps([loop], lambda step: map_accesses(step, array.name, lambda a: boxes.moved(a, own.name, box)))
    return [assignment(ours, extents, theirs), *carrying([kept], own.name), assignment(theirs, extents, ours)]


def make_private(program: LoopedProgram, lanes: int) -> LoopedProgram:
    """It also lays out all the temporaries that workers write, as their loops have less choice than other nests."""

    def change(level: Level) -> None:
        for name in sorted(written_in(level.steps)) if level.is_in_a_worker else ():
            array = level.arrays[name]
            if array.role is Role.TEMPORARY and name in level.own:
                array = replace(array, role=Role.PRIVATE)
            if array.strides is None:
                order = _order(array, level.steps, lanes)
                strides = row_major([widest(array.shape[axis]) for axis in order])
                array = replace(array, strides=tuple(strides[order.index(axis)] for axis in range(len(order))))
            level.arrays[name] = array

    return on_each_level(program, change)


def _subscripts(array: Array, steps: Sequence[Step]) -> list[tuple[int, Expr]]:
    return [pair for use in boxes.uses_of(array.name, steps) for pair in enumerate(use.access.subscripts)]


def _order(array: Array, steps: Sequence[Step], lanes: int) -> list[int]:
    """The axes that loops move along come first. Of the others, the last must be long enough for lanes.

    A slice too small for lanes gains nothing, and keeps the order that its array's other readers expect.
    """
    ordered = [loop for loop in loops_in(steps) if loop.order is not Order.ANY]
    # A turn that sweeps an axis and also picks one place on it by data, as to strike out a winner, mostly sweeps.
    swept = {axis for axis, subscript in _subscripts(array, ordered) if isinstance(subscript, Var)}
    moving = {
        axis
        for axis, subscript in _subscripts(array, steps)
        if any(holds_turn(loop.turn, subscript) for loop in ordered) and not (axis in swept and reads(subscript))
    }
    order = sorted(range(len(array.shape)), key=lambda axis: axis not in moving)
    if long := [axis for axis in order if axis not in moving and typical_count(array.shape[axis]) >= lanes]:
        order.remove(long[-1])
        order.append(long[-1])
    return (
        order if typical_volume(array.shape[axis] for axis in order if axis not in moving) >= lanes else sorted(order)
    )
