"""Writes the real statements that stand for a complex one.

Y(i) = A(i) * B(i)      ->      Y(i, part) = part == 0 ? A(i, 0) * B(i, 0) - ... : A(i, 0) * B(i, 1) + ...
Y(i) = A(i) + B(i)      ->      Y(i, part) = A(i, part) + B(i, part)
"""

from __future__ import annotations

from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.extents import Extent
from tcdsl.ir.concrete.program import Array, Concrete
from tcdsl.ir.nests.program import fresh_name, new_temporary
from tcdsl.ir.tensor.nodes import Const, Expr, Index, Padded, Read, Statement, Unary, Var
from tcdsl.ir.types import Type
from tcdsl.lower.complex.expressions import IMAGINARY, REAL, Parts
from tcdsl.lower.complex.functions import Pair


def part_indices(statement: Statement, count: int) -> list[Index]:
    """Further indices, each over the real and the imaginary part."""
    names = [index.name for index in statement.indices]
    for _ in range(count):
        names.append(fresh_name("part", names))
    return [Index(name, REAL, fold.number(2)) for name in names[-count:]]


def part_of(pair: Pair, part: Expr) -> Expr:
    """Where the parts have one formula, that is written once. Lanes can then run across them."""
    is_real = fold.binary("==", part, REAL)
    merged: dict[tuple[Expr, Expr], Expr | None] = {}

    def merge(re: Expr, im: Expr) -> Expr | None:
        if (re, im) not in merged:
            merged[re, im] = re if re is im else part if (re, im) == (REAL, IMAGINARY) else alike(re, im)
        return merged[re, im]

    def alike(re: Expr, im: Expr) -> Expr | None:
        if (
            isinstance(im, Unary)
            and im.op == "-"
            and isinstance(im.operand, Read | Padded)
            and (read := merge(re, im.operand))
        ):
            return fold.binary("*", read, fold.select(is_real, Const(1.0, re.type), Const(-1.0, re.type)))
        if not re.operands or len(re.operands) != len(im.operands) or re.with_operands(im.operands) is not im:
            return None
        operands = [found for a, b in zip(re.operands, im.operands, strict=True) if (found := merge(a, b))]
        return re.with_operands(operands) if len(operands) == len(re.operands) else None

    re, im = pair.re.expr, pair.im.expr
    return (merge(re, im) if isinstance(part, Var) else None) or fold.select(is_real, re, im)


class Writer:
    def __init__(self, program: Concrete, arrays: dict[str, Array]) -> None:
        self.program = program  # with its complex numbers
        self.arrays = arrays  # without them
        self.parts = Parts(program.arrays)

    def new_array(self, like: str, type: Type, shape: tuple[Extent, ...]) -> Array:
        array = new_temporary(self.arrays, like, type, shape)
        self.keep_order(array.name)
        return array

    def keep_order(self, name: str) -> None:
        self.arrays[name] = replace(self.arrays[name], keeps_order=True)

    def domain(self, statement: Statement) -> Statement:
        """With real subscripts, ranges and guards, and no value yet."""
        return replace(statement, value=REAL).map(self.parts.real)

    def plain(self, statement: Statement) -> Statement:
        """For any statement but a product."""
        if statement.value.type.is_complex:
            return self.both_parts(statement, self.parts.pair(statement.value))
        return statement.map(self.parts.real)

    def both_parts(self, statement: Statement, value: Pair) -> Statement:
        domain, (index,) = self.domain(statement), part_indices(statement, 1)
        part = Var(index.name)
        return replace(
            domain, subscripts=(*domain.subscripts, part), indices=(*domain.indices, index), value=part_of(value, part)
        )
