"""A table that is computed more than once must have the same bits each time, or no term would equal its maximum.

S'2(i, j) +=! X(i, d) * Z(j, d)   ...   S'3(i, j) +=! X(i, d) * Z(j, d)      ->      both add in one fixed order
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tcdsl.ir.concrete.program import Array, Steps, expand
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.tensor.nodes import Binary, Const, Reduction, reads, walk
from tcdsl.ir.types import Type
from tcdsl.lower.algorithms.estimates import mended_by_element
from tcdsl.lower.loops.uses import nests_of, read_in


def repeatable(steps: Steps[Nest], copies: Mapping[str, str], arrays: dict[str, Array]) -> Steps[Nest]:
    """`copies` has the table that each array holds a part of, for those that are computed more than once."""
    compared = {copies.get(name) for name in _compared(nests_of(steps))}

    def fixed(nest: Nest) -> Iterator[Nest]:
        rounds = nest.reduction in (Reduction.SUM, Reduction.PRODUCT) and nest.value.type.is_float
        if not (rounds and nest.written in copies):
            yield nest
            return
        nest = replace(nest, is_repeatable=True, is_compared=copies[nest.written] in compared)
        if nest.estimate and nest.is_compared:  # one infinity would change all of its panel
            old = set(arrays)
            yield from mended_by_element(nest, arrays)
            for name in arrays.keys() - old:
                arrays[name] = replace(arrays[name], role=arrays[nest.written].role)
        else:
            yield nest

    return expand(steps, fixed)


def _compared(nests: list[Nest]) -> set[str]:
    """The arrays whose values reach a comparison, unless that is with an infinity."""
    found: set[str] = set()
    for nest in reversed(nests):
        for node in walk(*nest.inputs):
            is_test = isinstance(node, Binary) and node.type is Type.BOOL and node.left.type.is_float
            if is_test and not any(
                isinstance(operand, Const) and math.isinf(operand.value) for operand in node.operands
            ):
                found.update(read.tensor for read in reads(node))
        if nest.written in found:
            found |= read_in([nest])
    return found
