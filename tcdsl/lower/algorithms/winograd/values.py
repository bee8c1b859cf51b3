"""Expressions over a block of indices, from which the nests of Winograd's algorithm are put together.

at(X(i + 1, c), {"i": 4*i + 2})   ->   X(4*i + 3, c)
cases("a", [P, Q, R])             ->   a <= 0 ? P : a <= 1 ? Q : R
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith.affine import Affine, Form, bounds_of, expr_of, form_of, indices_of, inequality, scaled, slopes, total
from tcdsl.arith.extents import Extent, as_expr
from tcdsl.arith.fold import number, select, zero
from tcdsl.arith.logic import conjunction
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Const, Expr, Padded, Read, Select, Var, reads, rewrite
from tcdsl.ir.types import Type


@dataclass(frozen=True)
class Values:
    """An expression at each point of a block. The last index has the lanes."""

    expr: Expr
    extents: Mapping[str, Extent]

    @property
    def lane(self) -> str:
        return [*self.extents][-1]


def at(expr: Expr, values: Mapping[str, Form | Extent]) -> Expr:
    given = {index: expr_of(v) if isinstance(v, Affine) else as_expr(v) for index, v in values.items()}

    def rule(node: Expr) -> Expr:
        if isinstance(node, Var):
            return given.get(node.name, node)
        return expr_of(form_of(node)) if node.type is Type.INDEX else node

    return rewrite(expr, rule)


def element_at(element: Read, values: Mapping[str, Form | Extent]) -> Read:
    return Read(element.tensor, tuple(at(subscript, values) for subscript in element.subscripts), element.type)


def cases(index: str, values: Sequence[Expr]) -> Expr:
    result = values[-1]
    for case, value in reversed([*enumerate(values[:-1])]):
        result = Select(Binary("<=", Var(index), number(case), Type.BOOL), value, result, value.type)
    return result


def is_below(value: Expr, limit: float) -> Expr:
    """In magnitude; a NaN is not."""
    return Binary("<", Call("abs", (value,), value.type), Const(limit, value.type), Type.BOOL)


def added(nest: Nest) -> Nest:
    """The nest that adds to its target what this one stores there."""
    return replace(nest, result=Binary("+", nest.target, nest.result, nest.target.type))


def plain_read(value: Expr) -> Read | Padded | None:
    """The read that a value is, converted or not, if it has no padding but zeros."""
    match value.operand if isinstance(value, Cast) else value:
        case Read() | Padded(default=Const(0)) as read:
            return read
    return None


def or_zero(value: Expr, tests: Sequence[Expr], arrays: Mapping[str, Array]) -> Expr:
    """The value where all tests hold. A plain read gets `?? 0`, which makes those of its own bounds needless."""
    if read := plain_read(value):
        array = arrays[read.tensor]
        bounds = bounds_of(map(form_of, read.subscripts), array.shape)
        tests = [test for test in tests if not ((form := inequality(test)) and any(b.implies(form) for b in bounds))]
        value = Padded(array.name, read.subscripts, array.type, zero(value.type), value.type)
    return select(conjunction(tests), value, zero(value.type))


def strides_in(expr: Expr, arrays: Mapping[str, Array]) -> dict[str, int]:
    """How far each index typically moves in the read that has most of them. A temporary's are not known yet.

    Only a stride that is 1 at all sizes is given as 1.
    """
    read = max(reads(expr), key=lambda read: len(indices_of(read)), default=None)
    if read is None or (strides := arrays[read.tensor].strides) is None:
        return {}
    steps = slopes(total(map(scaled, map(form_of, read.subscripts), strides)))
    return {index: abs(step) if isinstance(step, int) else max(2, abs(step.typical)) for index, step in steps.items()}
