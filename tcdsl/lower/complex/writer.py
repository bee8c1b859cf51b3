"""Writes the real statements that stand for a complex one.

Y(i) = A(i) * B(i)      ->      Y(i, part) = part == 0 ? A(i, 0) * B(i, 0) - ... : A(i, 0) * B(i, 1) + ...
Y(i) = A(i) + B(i)      ->      Y(i, part) = A(i, part) + B(i, part)
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.affine import Ranges, expr_of, variable
from tcdsl.arith.extents import as_expr
from tcdsl.ir.concrete.program import Array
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


def _of_parts(array: Array) -> Array:
    if not array.type.is_complex:
        return array
    strides = None if array.strides is None else (*(stride * 2 for stride in array.strides), 1)
    return replace(array, type=array.type.part, shape=(*array.shape, 2), strides=strides)


class Writer:
    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.declared = dict(arrays)  # with their complex types
        self.arrays = {name: _of_parts(array) for name, array in arrays.items()}
        self.parts = Parts(self.declared)

    def new_array(self, like: str, type: Type, box: Ranges) -> tuple[Read, tuple[Index, ...]]:
        """The element of a new array that has an axis for each index of `box`, and those indices."""
        array = new_temporary(self.declared, like, type, tuple(last - first + 1 for first, last in box.values()))
        self.arrays[array.name] = _of_parts(array)
        cell = Read(array.name, tuple(expr_of(variable(name) - first) for name, (first, _) in box.items()), type)
        return cell, tuple(Index(name, as_expr(first), as_expr(last + 1)) for name, (first, last) in box.items())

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
