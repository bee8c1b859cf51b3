"""A Concrete with complex numbers to one without. Each complex array gets a last axis of 2, for its parts.

Y(i) = A(i) * X(i)      ->      Y(i, part) = A(i, part) * X(i)

An argument keeps its address, and its strides double. One statement writes both parts, so neither sees the other's new
value, and they share what is costly.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tcdsl.ir.concrete.program import Abort, Concrete, Repeat, Steps, leaves
from tcdsl.ir.tensor.nodes import Reduction, Statement, walk
from tcdsl.lower.complex.contractions import summed
from tcdsl.lower.complex.products import multiplied
from tcdsl.lower.complex.writer import Writer


def split_complex(program: Concrete) -> Concrete:
    roots = [step.inputs if isinstance(step, Abort) else step.expressions for step in leaves(program.steps)]
    types = [*(array.type for array in program.arrays.values()), *(x.type for each in roots for x in walk(*each))]
    if not any(type.is_complex for type in types):
        return program
    writer = Writer(program.arrays)
    return replace(program, steps=tuple(_steps(program.steps, writer)), arrays=writer.arrays)


def _steps(steps: Steps[Statement], writer: Writer) -> Iterator[Statement | Abort | Repeat[Statement]]:
    for step in steps:
        if isinstance(step, Repeat):
            yield replace(step, body=tuple(_steps(step.body, writer)))
        elif isinstance(step, Abort):
            yield step.map(writer.parts.real)
        elif step.reduction is Reduction.PRODUCT and step.value.type.is_complex:
            yield from multiplied(step, writer)
        elif step.reduction is Reduction.SUM:
            yield from summed(step, writer)
        else:
            yield writer.plain(step)
