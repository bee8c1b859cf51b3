"""On a GPU, reduce each range from data first, as threads can share a range only if its row is a left index.

Y +=! V(e) for i in 0:N, e in Start(i):Start(i + 1)      ->      T(i) +=! V(e)   Y +=! T(i)
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tcdsl.arith.logic import TRUE
from tcdsl.ir.concrete.program import expand
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import NestProgram, new_temporary
from tcdsl.ir.nests.ragged import rows_of, turns_of
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Read, Var, reads
from tcdsl.support.thresholds import Thresholds


def total_rows_first(program: NestProgram, thresholds: Thresholds) -> NestProgram:
    arrays = dict(program.arrays)

    def expanded(nest: Nest) -> Iterator[Nest]:
        rows = rows_of(nest.guards, nest.ragged).difference(nest.ragged).intersection(nest.reduced)
        kept = {index: extent for index, extent in nest.extents.items() if index in (*nest.left, *rows)}
        is_plain = not (nest.ordered or nest.ragged_left or nest.is_repeatable or turns_of(nest.data_guards))
        is_large = nest.volume >= thresholds.gpu_rows_first_points and not reads(nest.outer_condition)
        largest = max(arrays[read.tensor].typical_size for read in reads(nest.target, *nest.inputs))
        if not (rows and is_plain and is_large and nest.count(kept) <= largest):
            yield nest
            return
        type = nest.value.type
        array = new_temporary(arrays, nest.written, type, tuple(kept.values()))
        total = Read(array.name, tuple(map(Var, kept)), type)
        yield replace(nest, target=total, result=Total(type), reduced=tuple(i for i in nest.reduced if i not in rows))
        reduced = tuple(index for index in nest.reduced if index in rows)
        yield replace(nest, extents=kept, value=total, reduced=reduced, guards=(), condition=TRUE, ragged={})

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)
