"""Write out a short reduction over the last few turns, so that `states.py` can keep each of them in a register.

    for t { Y(t) +=! A(k) * Y(t - 1 - k) where k in 0:2 }
    ->      for t { Y(t) = A(1) * Y(t - 2) + A(0) * Y(t - 1) }

The newest term comes last, as the others need not wait for the turn before. A map that writes a few turns' slices,
as the gradient of such a sum does, becomes one for each.
"""

from __future__ import annotations

from dataclasses import replace

from tcdsl.arith.affine import coefficients, form_of
from tcdsl.arith.extents import Extent, size_of, turns_in
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import LoopedProgram
from tcdsl.lower.algorithms.short_reductions import written_out
from tcdsl.lower.loops.levels import Level, on_each_level
from tcdsl.lower.loops.turns import direction
from tcdsl.lower.loops.uses import Loop, Step, accesses_of, written_in
from tcdsl.support.thresholds import MAX_LOOK_BACK


def write_out_taps(program: LoopedProgram) -> LoopedProgram:
    def change(level: Level) -> None:
        for position in level.ordered_loops():
            loop = level.loop_at(position)
            level.steps[position] = replace(
                loop, body=tuple(part for step in loop.body for part in _with_taps(step, loop))
            )

    return on_each_level(program, change)


def _with_taps(step: Step, loop: Loop) -> list[Step]:
    if not isinstance(step, Nest) or step.ordered or step.ragged:
        return [step]
    written = written_in([loop])
    for access in (access for access in accesses_of(step) if access.tensor in written):
        for form in (form for form in map(form_of, access.subscripts) if loop.turn in turns_in(form.constant)):
            for index, slope in coefficients(form).items():
                count = step.extents[index]
                if not isinstance(count, int) or count > MAX_LOOK_BACK or len(form.terms) > 1:
                    continue
                if step.reduced == (index,):
                    return [written_out(step, is_reversed=slope * direction(loop) < 0)]
                if access is step.target and step.reduction is None and _overlaps(form.constant, loop):
                    return [step.at(index, tap) for tap in range(count)]
    return [step]


def _overlaps(subscript: Extent, loop: Loop) -> bool:
    """Whether it moves by one element in each turn, so that the turns' taps overlap."""
    return any(loop.turn not in turns_in(subscript - size_of(loop.turn) * sign) for sign in (1, -1))
