"""Writes the real statements that stand for a complex one.

writer.both_parts(Y(i) += ..., Pair(a, b))   ->   Y(i, part) += part == 0 ? a : b where part in 0:2
"""

from __future__ import annotations

from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.ir.concrete.program import Array, Concrete
from tcdsl.ir.nests.program import fresh_name
from tcdsl.ir.tensor.nodes import Expr, Index, Statement, Var
from tcdsl.lower.complex.expressions import REAL, Parts
from tcdsl.lower.complex.functions import Pair


def part_index(statement: Statement) -> Index:
    """A further index, over the real and the imaginary part."""
    return Index(fresh_name("part", [index.name for index in statement.indices]), REAL, fold.number(2))


def part_of(pair: Pair, part: Expr) -> Expr:
    return fold.select(fold.binary("==", part, REAL), pair.re.expr, pair.im.expr)


class Writer:
    def __init__(self, program: Concrete, arrays: dict[str, Array]) -> None:
        self.program = program  # with its complex numbers
        self.arrays = arrays  # without them
        self.parts = Parts(program.arrays)

    def domain(self, statement: Statement) -> Statement:
        """With real subscripts, ranges and guards, and no value yet."""
        return replace(statement, value=REAL).map(self.parts.real)

    def both_parts(self, statement: Statement, value: Pair) -> Statement:
        domain, index = self.domain(statement), part_index(statement)
        subscripts = (*domain.subscripts, Var(index.name))
        return replace(
            domain, subscripts=subscripts, indices=(*domain.indices, index), value=part_of(value, Var(index.name))
        )
