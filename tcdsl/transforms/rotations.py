"""A scatter to a rotation of a whole axis, as the gather from the opposite rotation.

d_U((x + 1) % W) += d_Y(x) where x in 0:W      ->      d_U(x) += d_Y((x - 1) % W) where x in 0:W

`gather.py` would sum over the quotient by W, with a guard. A map can merge with a stencil's other terms.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tcdsl.arith.overflow import may_wrap
from tcdsl.arith.polynomials import Polynomial, linear, polynomial
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.build import ZERO
from tcdsl.ir.tensor.nodes import Binary, Expr, Index, Statement, Var, reads, rewrite, substitute, variables
from tcdsl.ir.types import Type


def unrotated(statement: Statement, shape: Sequence[Expr], statics: Mapping[str, Type]) -> Statement:
    """The same sum."""
    for axis, size in enumerate(shape):
        subscript = statement.subscripts[axis]
        is_exact = not reads(subscript) and not may_wrap(subscript, statics)
        if isinstance(subscript, Binary) and subscript.op == "%" and subscript.right is size and is_exact:
            others = variables(*statement.bounds, *statement.subscripts[:axis], *statement.subscripts[axis + 1 :])
            for index in statement.indices:
                whole = index == Index(index.name, ZERO, size) and index.name not in others
                if whole and (inverse := _inverse(subscript.left, index.name)) is not None:
                    change = functools.partial(
                        _turned, index=Var(index.name), inverse=inverse, size=size, statics=statics
                    )
                    statement = statement.map(change)
                    statement = replace(statement, subscripts=_with(statement.subscripts, axis, Var(index.name)))
                    break
    return statement


def _inverse(place: Expr, index: str) -> Expr | None:
    """For `x + c` it is `x - c`, and for `c - x` the same again."""
    parts = linear(polynomial(place), index)
    if parts is None or parts[0].constant not in (1, -1):
        return None
    return ((Polynomial.atom(Var(index)) - parts[1]) * parts[0]).expr


def _turned(root: Expr, index: Var, inverse: Expr, size: Expr, statics: Mapping[str, Type]) -> Expr:
    """With the index's new value, and one remainder where that would give two."""
    value = build.binary("%", inverse, size)

    def merged(node: Expr) -> Expr:
        match node:
            case Binary("%", left, right, Type.INDEX) if right is size and not may_wrap(node, statics):
                factor, rest = polynomial(left).split(value)
                if factor.constant in (1, -1):
                    whole = (factor * polynomial(inverse) + rest).expr
                    return index if whole is index else build.binary("%", whole, size)
        return node

    return rewrite(substitute(root, {index.name: value}), merged)


def _with(subscripts: tuple[Expr, ...], axis: int, new: Expr) -> tuple[Expr, ...]:
    return (*subscripts[:axis], new, *subscripts[axis + 1 :])
