"""The contributions to one gradient, each turned into a gather (see gather.py) and merged where their ranges agree.

d_X(i) += a(i)   d_X(i + 1) += b(i)   ->   d_X(i) = a(i) + (1 <= i ? b(i - 1) : 0)
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tcdsl.arith.logic import all_of, split_guards
from tcdsl.arith.polynomials import polynomial
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.build import ZERO
from tcdsl.ir.tensor.nodes import (
    Const,
    Expr,
    Padded,
    Read,
    Reduction,
    Statement,
    Var,
    divisions,
    reads,
    variables,
    walk,
)
from tcdsl.ir.tensor.renaming import rename_statement
from tcdsl.transforms.autodiff.arithmetic import add, multiply
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.rules import Guarded
from tcdsl.transforms.autodiff.steps import is_pointwise, with_indices_used
from tcdsl.transforms.gather import gather
from tcdsl.transforms.ragged import is_ragged


@dataclass(frozen=True)
class Contribution:
    """A sum that scatters, and the indices that were on the left of the statement that it comes from."""

    scatter: Statement
    large: Collection[str]


def accumulate(contributions: Sequence[Contribution], shape: Sequence[Expr], draft: Draft) -> list[Statement]:
    """Statements that write the whole sum. Their target is left for the caller to name."""
    groups: dict[object, list[Statement]] = {}
    for contribution in contributions:
        gathered = gather(contribution.scatter, shape, draft.facts, draft.statics, contribution.large, draft.index_name)
        keeps_guards = len(contributions) > 1 and is_ragged(gathered)  # a sum of `?:` would bound no loop
        statement = without_idle_indices(gathered if keeps_guards else _data_guards_in_value(gathered, shape), draft)
        groups.setdefault(_domain(statement), []).append(statement)
    sums = sorted(map(_one_statement, groups.values()), key=is_pointwise)
    if sums:
        pointwise = is_pointwise(sums[0])
        sums[0] = replace(sums[0], reduction=None if pointwise else Reduction.SUM, reset=not pointwise)
    return sums


def _data_guards_in_value(statement: Statement, shape: Sequence[Expr]) -> Statement:
    """Only guards on indices can become loop bounds. The rest read better as `?:`."""
    stops = {Var(index.name): index.stop for index in statement.indices if index.start is ZERO}
    pairs = zip(statement.subscripts, shape, strict=True)
    if not all(isinstance(left, Var) and stops.get(left) is size for left, size in pairs):
        return statement  # any guard may be what keeps the left side in bounds
    data: set[Expr] = set()
    for node in walk(*statement.guards):
        if isinstance(node, Read | Padded) or not data.isdisjoint(node.operands):
            data.add(node)
    on_indices: list[Expr] = []
    on_data: list[Expr] = []
    for guard in split_guards(*statement.guards):
        uses_data = not data.isdisjoint([guard, *guard.operands])
        (on_data if uses_data or (on_data and _may_fail(guard)) else on_indices).append(guard)
    guards = (all_of(on_indices),) if on_indices else ()
    return replace(statement, guards=guards, value=Guarded(tuple(on_data), statement.value).or_zero)


def _may_fail(guard: Expr) -> bool:
    return not all(isinstance(division.right, Const) and division.right.value for division in divisions(guard))


def without_idle_indices(statement: Statement, draft: Draft) -> Statement:
    """A sum over an index that nothing uses is a multiplication, unless its length is data, which may wrap."""
    for index in reversed(statement.indices):
        if index.name not in variables(*statement.expressions) and not reads(index.start, index.stop):
            others = tuple(other for other in statement.indices if other is not index)
            extent = (polynomial(index.stop) - polynomial(index.start)).expr
            nonempty = build.binary("<", index.start, index.stop)
            guards = statement.guards
            if not draft.facts.over(others).always_holds(nonempty):
                guards = (all_of([*guards, nonempty]),)
            statement = replace(statement, indices=others, guards=guards, value=multiply(statement.value, extent))
    return with_indices_used(statement)


def _renamed(statement: Statement, names: Sequence[str]) -> Statement:
    renaming = {index.name: name for index, name in zip(statement.indices, names, strict=True)}
    return rename_statement(statement, indices=renaming)


def _domain(statement: Statement) -> object:
    """Equal for statements that can be one. With nothing to reduce, guards are as good in the value."""
    names = [f"#{position}" for position in range(len(statement.indices))]
    plain = _renamed(replace(statement, value=Var("")), names)
    return plain.subscripts, plain.indices, () if is_pointwise(plain) else plain.guards


def _one_statement(group: Sequence[Statement]) -> Statement:
    names = [index.name for index in group[0].indices]
    by_guards: dict[tuple[Expr, ...], list[Expr]] = {}
    for statement in (_renamed(statement, names) for statement in group):
        by_guards.setdefault(statement.guards, []).append(statement.value)
    parts = [Guarded(guards, reduce(add, values)) for guards, values in by_guards.items()]
    if len(parts) == 1:
        return replace(group[0], value=parts[0].value)
    return replace(group[0], guards=(), value=reduce(add, [part.or_zero for part in parts]))
