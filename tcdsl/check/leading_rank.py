"""A def with `...` as one with a given number of leading dimensions, for a caller that knows how many it passes.

with_leading_rank(f, 2)   for f(float(..., D) X) -> (Y) { Y(...) +=! X(..., d) }
    ->  f(float(L0, L1, D) X) -> (Y) { Y(lead0, lead1) +=! X(lead0, lead1, d) }
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

from tcdsl.arith.sizes import all_tensors
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.bodies import loops_in, map_body
from tcdsl.ir.tensor.leading import ELLIPSIS, has_leading, leading_subscripts, over_leading, with_leading
from tcdsl.ir.tensor.nodes import Def, Expr, Index, Padded, Read, Statement, Var, substitute, variables
from tcdsl.ir.tensor.renaming import rename_body, rename_statement, rewrite_statement, unused_name


def statement_that_numbers_them(definition: Def) -> Statement | None:
    """One that needs the leading dimensions as one, as `X(r + 1, d)` or an `argmax` over them does."""
    tensors = with_leading(all_tensors(definition))
    for statement in definition.statements:
        whole = _over_all(statement)
        firsts = leading_subscripts(statement, tensors)
        is_search = statement.reduction is not None and statement.reduction.gives_index
        left = variables(*statement.subscripts)
        if not all(isinstance(first, Var) and first.name in whole for first in firsts) or (
            is_search and not set(whole).issubset(left)
        ):
            return statement
    return None


def with_leading_rank(definition: Def, rank: int) -> Def:
    """For a def with no `statement_that_numbers_them`."""
    tensors = with_leading(all_tensors(definition))
    sizes: tuple[Expr, ...] = tuple(Var(f"{ELLIPSIS}{axis}") for axis in range(rank))
    count = {ELLIPSIS: functools.reduce(_times, sizes) if sizes else build.ONE}
    turns = {loop.index.name for loop in loops_in(definition.body)}
    taken = {*turns, *variables(*(size for tensor in all_tensors(definition) for size in tensor.shape))}
    taken.update(parameter.name for parameter in definition.parameters)

    def resized(shape: Sequence[Expr]) -> tuple[Expr, ...]:
        first, rest = (sizes, shape[1:]) if has_leading(shape) else ((), shape)
        return (*first, *(substitute(size, count) for size in rest))

    body = map_body(definition.body, lambda statement: _split(statement, tensors, sizes, taken))
    return replace(
        definition,
        parameters=tuple(replace(parameter, shape=resized(parameter.shape)) for parameter in definition.parameters),
        tensors={name: replace(tensor, shape=resized(tensor.shape)) for name, tensor in definition.tensors.items()},
        body=rename_body(body, count, {}),
        requirements=tuple(replace(r, condition=substitute(r.condition, count)) for r in definition.requirements),
    )


def _over_all(statement: Statement) -> list[str]:
    return [index.name for index in statement.indices if index == over_leading(index.name)]


def _times(left: Expr, right: Expr) -> Expr:
    return build.binary("*", left, right)


def _split(statement: Statement, tensors: Collection[str], sizes: Sequence[Expr], taken: Collection[str]) -> Statement:
    """An index over the leading dimensions becomes one for each. As a number, it counts them in row-major order."""
    own = [index.name for index in statement.indices]
    parts: dict[Expr, tuple[Var, ...]] = {}
    for name in _over_all(statement):
        parts[Var(name)] = tuple(Var(unused_name(f"{name}_{axis}", own, taken)) for axis in range(len(sizes)))
        own += [part.name for part in parts[Var(name)]]

    def spread(subscripts: Sequence[Expr], tensor: str) -> tuple[Expr, ...]:
        return (*parts[subscripts[0]], *subscripts[1:]) if tensor in tensors else tuple(subscripts)

    def accessed(node: Expr) -> Expr:
        match node:
            case Padded(tensor, (_,), element, _, type) if tensor in tensors and not sizes:
                return build.cast(type, Read(tensor, (), element))
            case Read(tensor) | Padded(tensor):
                return node.with_operands(spread(node.operands, tensor))
        return node

    def number(each: Sequence[Expr]) -> Expr:
        total = each[0] if each else build.ZERO
        for part, size in zip(each[1:], sizes[1:], strict=True):
            total = build.binary("+", _times(total, size), part)
        return total

    indices: list[Index] = []
    statement = rewrite_statement(statement, accessed)
    for index in statement.indices:
        if (each := parts.get(Var(index.name))) is None:
            indices.append(index)
        else:
            indices += [Index(part.name, build.ZERO, size) for part, size in zip(each, sizes, strict=True)]
    statement = replace(statement, subscripts=spread(statement.subscripts, statement.target), indices=tuple(indices))
    return rename_statement(statement, {name: number(parts[Var(name)]) for name in variables(*parts)})
