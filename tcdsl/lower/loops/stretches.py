"""Run a pass that knows no loops on each *stretch* of a program: each run of steps between loops' starts and ends.

    A = ...   for t { B = ...  C = ... }   D = ...      ->      three programs: A;  B, C;  D

To its pass, the arrays that a stretch shares with others, or with its own next turn, are arguments.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from typing import Concatenate, ParamSpec, TypeVar

from tcdsl.ir.concrete.program import Abort, Array, Order, Repeat, Role, Steps, leaves
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import Group, GroupedProgram, LoopedProgram, NestProgram
from tcdsl.ir.tensor.nodes import Read, reads
from tcdsl.lower.loops.uses import arrays_used, loops_in, written_in

Arguments = ParamSpec("Arguments")
Step = TypeVar("Step")
_Change = Callable[[NestProgram], tuple[dict[str, Array], tuple[Step | Abort, ...]]]


def stretchwise(
    step: Callable[Concatenate[NestProgram, Arguments], NestProgram], in_workers: bool = True
) -> Callable[Concatenate[LoopedProgram, Arguments], LoopedProgram]:
    """`in_workers` says whether it also applies to what one worker runs alone."""

    @functools.wraps(step)
    def on_each(program: LoopedProgram, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> LoopedProgram:
        def change(stretch: NestProgram) -> tuple[dict[str, Array], tuple[Nest | Abort, ...]]:
            result = step(stretch, *args, **kwargs)
            return dict(result.arrays), result.steps

        arrays, steps = _changed(program, change, in_workers)
        return replace(program, arrays=arrays, steps=steps)

    return on_each


def grouping_stretchwise(
    step: Callable[Concatenate[NestProgram, Arguments], GroupedProgram],
) -> Callable[Concatenate[LoopedProgram, Arguments], GroupedProgram]:
    """A group is a parallel loop, so none is formed in what one worker runs alone."""

    @functools.wraps(step)
    def on_each(program: LoopedProgram, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> GroupedProgram:
        def change(stretch: NestProgram) -> tuple[dict[str, Array], tuple[Nest | Group[Nest] | Abort, ...]]:
            result = step(stretch, *args, **kwargs)
            return dict(result.arrays), tuple(leaves(result.steps))

        arrays, steps = _changed(program, change, in_workers=False)
        return GroupedProgram(program.name, arrays, program.arguments, steps)

    return on_each


def _changed(
    program: LoopedProgram, change: _Change[Step], in_workers: bool
) -> tuple[dict[str, Array], Steps[Nest | Step]]:
    if not any(loops_in(program.steps)):
        return change(NestProgram(program.name, program.arrays, program.arguments, tuple(leaves(program.steps))))
    carried = {name for loop in loops_in(program.steps) for name in loop.carried}
    arrays = dict(program.arrays)
    stretches = [part for stretch in _stretches(program.steps) for part in _cut_at_updates(stretch, carried)]
    users = Counter(name for stretch in stretches for name in arrays_used(stretch))
    users.update(read.tensor for loop in loops_in(program.steps) if loop.rerun_if for read in reads(loop.rerun_if))
    writers = Counter(name for stretch in stretches for name in written_in(stretch))

    def changed_stretch(stretch: tuple[Nest | Abort, ...]) -> tuple[Step | Abort, ...]:
        used, written = arrays_used(stretch), written_in(stretch)
        shared = [name for name in used if users[name] > 1 or name in carried or name in program.arguments]
        seen = dict(arrays)
        for name in shared:
            is_old = writers[name] > 1 or name in carried or arrays[name].role is Role.UPDATED
            role = Role.INPUT if name not in written else Role.UPDATED if is_old else Role.OUTPUT
            seen[name] = replace(arrays[name], role=role)
        result, steps = change(NestProgram(program.name, seen, tuple(shared), stretch))
        for name in [name for name in used if name not in result and name not in shared]:
            del arrays[name]
        arrays.update({name: array for name, array in result.items() if name not in shared})
        return steps

    def changed_steps(steps: Steps[Nest]) -> Iterator[Nest | Step | Abort | Repeat[Nest | Step]]:
        for is_loop, run in itertools.groupby(steps, lambda step: isinstance(step, Repeat)):
            if not is_loop:
                for stretch in _cut_at_updates(tuple(leaves(run)), carried):
                    yield from changed_stretch(stretch)
            for loop in (step for step in run if isinstance(step, Repeat)):
                is_kept = loop.order is Order.ANY and not in_workers
                body = loop.body if is_kept else tuple(changed_steps(loop.body))
                yield Repeat(loop.turn, loop.order, body, loop.carried, loop.rerun_if)

    return arrays, tuple(changed_steps(program.steps))


def _cut_at_updates(stretch: tuple[Nest | Abort, ...], carried: Set[str]) -> list[tuple[Nest | Abort, ...]]:
    """The copies that end a turn are a stretch of their own, so that the states do not change in the rest."""
    end = len(stretch)
    while end and isinstance(last := stretch[end - 1], Nest) and last.written in carried and _is_a_copy(last):
        end -= 1
    return [part for part in (stretch[:end], stretch[end:]) if part]


def _is_a_copy(nest: Nest) -> bool:
    source = nest.result_with(nest.value)
    return nest.reduction is None and isinstance(source, Read) and source.subscripts == nest.target.subscripts


def _stretches(steps: Steps[Nest]) -> Iterator[tuple[Nest | Abort, ...]]:
    for is_loop, run in itertools.groupby(steps, lambda step: isinstance(step, Repeat)):
        if not is_loop:
            yield tuple(leaves(run))
        for loop in (step for step in run if isinstance(step, Repeat)):
            yield from _stretches(loop.body)
