"""Cut an *endless* loop, whose many turns no array limits, into runs. A GPU's launch cannot be interrupted.

for t in 0:steps { S = f(S) }      ->      for run { for t in 4096*run:min(4096*run + 4096, steps) { S = f(S) } }

The host has the outer loop, so Ctrl-C, a failed check or a display's watchdog waits for one run only.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from tcdsl.arith.affine import form_of
from tcdsl.arith.extents import (
    Extent,
    Turn,
    is_at_most,
    minimum,
    most,
    new_turn,
    over_turns,
    pieces,
    size_of,
    widest,
    with_turn,
)
from tcdsl.ir.concrete.program import Repeat, Steps, leaves, typical_runs
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import LoopedProgram, fresh_name
from tcdsl.ir.tensor.nodes import Read
from tcdsl.lower.loops.channels import Channel, channels_of
from tcdsl.lower.loops.levels import Level, on_each_level
from tcdsl.lower.loops.turns import in_turn
from tcdsl.lower.loops.uses import Loop, Step, accesses_of, loops_in, written_in
from tcdsl.support.thresholds import Thresholds


def is_endless(loop: Loop, thresholds: Thresholds) -> bool:
    most_turns = max(1, thresholds.gpu_launch_turns // _free_turns(loop.body))
    return not is_at_most(loop.count, most_turns) and not _walks_an_array(loop)


def _free_turns(steps: Steps[Nest]) -> int:
    """The most turns that these can take, counting a loop along an array as one."""
    loops = (step for step in steps if isinstance(step, Repeat))
    return max([1, *((1 if _walks_an_array(loop) else most(loop.count)) * _free_turns(loop.body) for loop in loops)])


def _walks_an_array(loop: Loop) -> bool:
    reads = (access for step in leaves(loop.body) for access in accesses_of(step) if isinstance(access, Read))
    spans = (over_turns(form_of(subscript).constant, [loop.turn]) for read in reads for subscript in read.subscripts)
    return any(is_at_most(loop.count - 1, high - low) for low, high in spans)


def cut_endless_loops(
    program: LoopedProgram, fits_a_launch: Callable[[Loop, list[Channel]], bool], thresholds: Thresholds
) -> LoopedProgram:
    """Only where a run then fits in a launch."""
    name = fresh_name("run", {loop.turn.name for loop in loops_in(program.steps)})

    def change(level: Level) -> None:
        for position in level.ordered_loops():
            if not is_endless(loop := level.loop_at(position), thresholds):
                continue
            typical_turns = (times // loop.typical_count for _, times in typical_runs(loop))
            length = max(1, thresholds.gpu_launch_turns // max([_free_turns(loop.body), *typical_turns]))
            run = new_turn(name, 0, pieces(loop.count, length))
            first = loop.turn.range.start + size_of(run) * length
            inner = _over(loop, first, minimum(first + length, loop.turn.range.stop))
            if fits_a_launch(inner, channels_of(inner, level.arrays, level.used_besides([position]) | loop.carried)):
                level.steps[position] = replace(loop, turn=run, body=(inner,))
                for array in [level.arrays[written] for written in written_in([loop])]:
                    level.arrays[array.name] = replace(array, shape=tuple(map(widest, array.shape)))

    return on_each_level(program, change)


def _over(loop: Loop, start: Extent, stop: Extent) -> Loop:
    """The loop with another range, and so with a new variable."""
    turn = new_turn(loop.turn.name, start, stop)
    return replace(loop, turn=turn, body=tuple(_with_turn(loop.body, loop.turn, turn)))


def _with_turn(steps: Steps[Nest], old: Turn, new: Turn) -> Iterator[Step]:
    for step in steps:
        if isinstance(step, Repeat):
            start, stop = (with_turn(end, old, size_of(new)) for end in (step.turn.range.start, step.turn.range.stop))
            inner = _over(step, start, stop)
            yield replace(inner, body=tuple(_with_turn(inner.body, old, new)))
        else:
            yield in_turn(step, old, size_of(new))
