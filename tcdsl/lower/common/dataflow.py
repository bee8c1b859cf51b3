"""Which steps of a NestProgram read and write which arrays, and the renaming of arrays."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import overload

from tcdsl.arith.affine import indices_of
from tcdsl.ir.concrete.program import Abort, Repeat, Role
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import NestProgram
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


@overload
def renamed(step: Nest | Abort, names: Mapping[str, str]) -> Nest | Abort: ...
@overload
def renamed(step: Repeat[Nest], names: Mapping[str, str]) -> Repeat[Nest]: ...
def renamed(step: Nest | Abort | Repeat[Nest], names: Mapping[str, str]) -> Nest | Abort | Repeat[Nest]:
    if isinstance(step, Repeat):
        carried = frozenset(names.get(name, name) for name in step.carried)
        return replace(step, body=tuple(renamed(inner, names) for inner in step.body), carried=carried)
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


def own_axis(access: Expr, index: str) -> int | None:
    """The axis whose subscript is `index` alone, if no other subscript holds it."""
    assert isinstance(access, Read | Padded)
    axes = [axis for axis, subscript in enumerate(access.subscripts) if index in indices_of(subscript)]
    return axes[0] if len(axes) == 1 and access.subscripts[axes[0]] is Var(index) else None
