"""Write out a short reduction over the last few turns, so that `states.py` can keep each of them in a register.

    for t { Y(t) +=! A(k) * Y(t - 1 - k) where k in 0:2 }
    ->      for t { Y(t) = A(1) * Y(t - 2) + A(0) * Y(t - 1) }

The newest term comes last, as the others need not wait for the turn before.
"""

from __future__ import annotations

from dataclasses import replace

from tcdsl.arith.affine import coefficients, form_of
from tcdsl.arith.extents import turns_in
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import LoopedProgram
from tcdsl.lower.algorithms.short_reductions import written_out
from tcdsl.lower.loops.levels import Level, on_each_level
from tcdsl.lower.loops.states import MAX_LAG
from tcdsl.lower.loops.turns import direction
from tcdsl.lower.loops.uses import Loop, Step, reads_of, written_in


def write_out_taps(program: LoopedProgram) -> LoopedProgram:
    def change(level: Level) -> None:
        for position in level.ordered_loops():
            loop = level.loop_at(position)
            level.steps[position] = replace(loop, body=tuple(_with_taps(step, loop) for step in loop.body))

    return on_each_level(program, change)


def _with_taps(step: Step, loop: Loop) -> Step:
    if not isinstance(step, Nest) or step.ordered or step.ragged or len(step.reduced) != 1:
        return step
    [index], written = step.reduced, written_in([loop])
    for read in (read for read in reads_of(step) if read.tensor in written):
        for form in map(form_of, read.subscripts):
            is_tap = index in coefficients(form) and loop.turn in turns_in(form.constant)
            if is_tap and step.extents[index] in range(MAX_LAG + 1):
                return written_out(step, is_reversed=coefficients(form)[index] * direction(loop) < 0)
    return step
