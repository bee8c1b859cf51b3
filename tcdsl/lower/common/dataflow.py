"""Which steps of a NestProgram write and read which arrays, and the removal of dead and repeated nests."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from tcdsl.arith.affine import expr_of
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import NestProgram
from tcdsl.ir.tensor.concrete import Abort, Role
from tcdsl.ir.tensor.nodes import Expr, Padded, Read, Var, reads, rewrite


def rename_reads(expr: Expr, names: Mapping[str, str]) -> Expr:
    def rule(node: Expr) -> Expr:
        match node:
            case Read(tensor, subscripts, type) if tensor in names:
                return Read(names[tensor], subscripts, type)
            case Padded(tensor, subscripts, element, default, type) if tensor in names:
                return Padded(names[tensor], subscripts, element, default, type)
        return node

    return rewrite(expr, rule)


def renamed(step: Nest | Abort, names: Mapping[str, str]) -> Nest | Abort:
    return step.map(lambda expr: rename_reads(expr, names))


def readers(program: NestProgram) -> dict[str, list[tuple[int, Read | Padded]]]:
    """For each array, the position of each step that reads it, once for each distinct read."""
    found = defaultdict(list)
    for position, step in enumerate(program.steps):
        for read in reads(*step.inputs):
            found[read.tensor].append((position, read))
    return found


def changing_arrays(program: NestProgram) -> set[str]:
    """The arrays that hold different values at different times, so that reads of them cannot move."""
    writes = Counter(step.written for step in program.steps if isinstance(step, Nest))
    return {name for name, count in writes.items() if count > 1 or program.arrays[name].role is Role.UPDATED}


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
