"""Prepare each Estimate (a sum whose factors were moved) to be summed again as written, where it is in doubt.

A CPU runs the whole nest again, so it must not be an update in place:
    Y(0, j) += A(k) * B(k, j) / 3      ->      T(j) = estimate   Y(0, j) += T(j)
A GPU has a second nest, which sums only where it has to:
    Y(i, j) +=! A(i, k) * B(k, j) / 3      ->      T(i, j) = estimate or NaN   Y(i, j) = T(i, j), or else the sum
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.logic import conjunction, logical_not
from tcdsl.ir.concrete.program import Array, expand
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import NestProgram, new_temporary
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Call, Const, Read, Select, Var, reads

# A GPU waits for memory in a nest that uses its elements less often, and has time for the factors as written.
_MIN_GPU_REUSE = 8


def set_apart(nest: Nest, arrays: dict[str, Array]) -> tuple[Nest, Read]:
    """A nest that leaves this one's Estimate, or else its Total, in a new array, and what to read in its place."""
    shape = tuple(nest.left_extents.values())
    array = new_temporary(arrays, nest.written, nest.value.type, shape)
    target = Read(array.name, tuple(map(Var, nest.left)), array.type)
    return replace(nest, target=target, result=nest.estimate or Total(nest.value.type)), target


def estimates_for_cpu(program: NestProgram) -> NestProgram:
    arrays = dict(program.arrays)

    def expanded(nest: Nest) -> Iterator[Nest]:
        if nest.estimate is None or all(read.tensor != nest.written for read in reads(*nest.inputs)):
            yield nest
        elif nest.ordered:
            yield nest.as_written()
        else:
            summed, total = set_apart(nest, arrays)
            yield from (summed, nest.finished(total))

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)


def estimates_for_gpu(program: NestProgram) -> NestProgram:
    arrays = dict(program.arrays)

    def expanded(nest: Nest) -> Iterable[Nest]:
        largest = max(arrays[access.tensor].typical_size for access in reads(nest.target, nest.value))
        return [nest.as_written()] if nest.volume < _MIN_GPU_REUSE * largest else mended_by_element(nest, arrays)

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)


def mended_by_element(nest: Nest, arrays: dict[str, Array]) -> Iterator[Nest]:
    """Nests with no Estimate, in which only the doubtful elements are summed again."""
    if (estimate := nest.estimate) is None or nest.ordered:
        yield nest.as_written()
        return
    summed, total = set_apart(nest, arrays)
    yield replace(summed, result=estimate.or_nan)
    is_wanted = logical_not(fold.binary("<", Call("abs", (total,), total.type), Const(math.inf, total.type)))
    result = nest.result_with(Select(is_wanted, Total(total.type), total, total.type))
    yield replace(nest, value=estimate.term, condition=conjunction([is_wanted, nest.condition]), result=result)
