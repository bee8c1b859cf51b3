"""Remove nests whose results are never read, and those that repeat an earlier nest.

A(i) = exp(X(i))   B(j) = exp(X(j))   Y(i) = A(i) * B(i)      ->      A(i) = exp(X(i))   Y(i) = A(i) * A(i)
"""

from __future__ import annotations

from dataclasses import replace

from tcdsl.arith.affine import expr_of
from tcdsl.ir.concrete.program import Abort, Role
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import NestProgram
from tcdsl.ir.tensor.nodes import Var, reads
from tcdsl.lower.common.dataflow import changing_arrays, renamed


def remove_dead(program: NestProgram) -> NestProgram:
    live = set(program.arguments)
    steps = []
    for step in reversed(program.steps):
        if isinstance(step, Abort) or step.written in live:
            live.update(read.tensor for read in reads(*step.inputs))
            steps.append(step)
    arrays = {name: array for name, array in program.arrays.items() if name in live}
    return replace(program, arrays=arrays, steps=tuple(reversed(steps)))


def remove_repeats(program: NestProgram) -> NestProgram:
    """A temporary that is computed just as an earlier array was becomes that array."""
    changing = changing_arrays(program)
    first: dict[object, str] = {}
    names: dict[str, str] = {}
    steps = []
    for step in program.steps:
        step = renamed(step, names) if names else step
        if isinstance(step, Nest) and changing.isdisjoint(read.tensor for read in reads(step.target, *step.inputs)):
            array = program.arrays[step.written]
            twin = first.setdefault((array.type, array.shape, _fingerprint(step)), array.name)
            if twin != array.name and array.role is Role.TEMPORARY:
                names[array.name] = twin
                continue
        steps.append(step)
    return replace(program, steps=tuple(steps))


def _fingerprint(nest: Nest) -> object:
    """What a nest computes, whatever its indices and target are called."""
    numbered = {index: f"#{position}" for position, index in enumerate(nest.extents)}
    plain = nest.reindex(
        {numbered[index]: extent for index, extent in nest.extents.items()},
        {index: Var(name) for index, name in numbered.items()},
    )
    return (*plain.inputs, nest.reduction, tuple(nest.extents.values()), frozenset(map(expr_of, plain.guards)))
