"""A nest that reads few elements of a table computes just those.

Z(n, v) +=! X(n, d) * W(v, d)   L +=! Z(n, T(n))      ->      G(n) +=! X(n, d) * W(T(n), d)   L +=! G(n)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from tcdsl.arith.affine import indices_of
from tcdsl.ir.concrete.program import Array, Order, Repeat, Role, Steps
from tcdsl.ir.nests.nest import Nest, assignment
from tcdsl.ir.nests.program import LoopedProgram, fresh_name, new_temporary
from tcdsl.ir.tensor.nodes import Expr, Read, Var, rewrite
from tcdsl.lower.loops.uses import Step, read_in, reads_of
from tcdsl.lower.normalise.normalise import covers
from tcdsl.lower.panels.budget import Probe
from tcdsl.lower.panels.tables import Tables
from tcdsl.lower.panels.writer import padded

_MIN_SPARSITY = 16  # elements of the table for each that is read; a gathered operand costs about that many times more


def with_plain_aborts(program: LoopedProgram) -> LoopedProgram:
    """Each element of a temporary that an Abort reads is fetched by a nest before it."""
    arrays = dict(program.arrays)

    def plain(steps: Steps[Nest], role: Role) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, Repeat):
                yield replace(step, body=tuple(plain(step.body, Role.PRIVATE if step.order is Order.ANY else role)))
            elif isinstance(step, Nest):
                yield step
            else:
                while read := next(
                    (r for r in reads_of(step) if len(r.subscripts) > 1 and r.tensor not in program.arguments), None
                ):
                    array = new_temporary(arrays, read.tensor, read.type, ())
                    arrays[array.name] = replace(array, role=role)
                    yield assignment(element := Read(array.name, (), read.type), {}, read)
                    step = step.map(_reading(read, element))
                yield step

    steps = tuple(plain(program.steps, Role.TEMPORARY))
    return replace(program, arrays=arrays, steps=steps)


def computing_lookups(
    nest: Nest, tables: Tables, arrays: dict[str, Array], probe: Probe, copies: dict[str, str]
) -> list[Nest]:
    """The nests that replace this one, or none. `copies` is told which table the new array has elements of."""
    for read in reads_of(nest):
        extents = {index: extent for index, extent in nest.extents.items() if index in indices_of(read)}
        table = arrays[read.tensor]
        if table.name not in tables or _MIN_SPARSITY * math.prod(map(probe, extents.values())) > probe.elements(table):
            continue
        if (writer := _only_writer(table, tables)) is None:
            continue
        array = new_temporary(arrays, table.name, table.type, tuple(extents.values()))
        copies[array.name] = table.name
        element = Read(array.name, tuple(map(Var, extents)), array.type)
        names: dict[str, str] = {}
        for index in writer.reduced:
            names[index] = fresh_name(index, {*extents, *names.values()})
        values: dict[str, Expr] = {index: Var(name) for index, name in names.items()}
        places = zip(writer.target.subscripts, read.subscripts, strict=True)
        values |= {own.name: subscript for own, subscript in places if isinstance(own, Var)}
        unguarded = replace(writer, guards=(), condition=writer.taken)  # a subscript may now depend on data
        moved = unguarded.reindex(extents | {names[index]: writer.extents[index] for index in names}, values)
        computed = replace(moved, target=element, reduced=tuple(names.values()))
        return [computed, nest.map(_reading(read, element if isinstance(read, Read) else padded(element, read, table)))]
    return []


def _only_writer(table: Array, tables: Tables) -> Nest | None:
    nest, *others = tables.writers[table.name]
    is_plain = all(isinstance(subscript, Var) or not indices_of(subscript) for subscript in nest.target.subscripts)
    is_whole = nest.always_stores and covers(nest, table.shape) and table.name not in read_in([nest])
    return nest if is_plain and is_whole and not others else None


def _reading(old: Expr, new: Expr) -> Callable[[Expr], Expr]:
    return lambda expr: rewrite(expr, lambda node: new if node is old else node)
