"""Derivative statements read a value that is stored anyway, rather than work it out again.

E(i) = exp(X(i))   ...   d_X(i) = d_E(i) * exp(X(i))   ->   d_X(i) = d_E(i) * E(i)
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tcdsl.arith.logic import split_guards
from tcdsl.ir.tensor.nodes import (
    Const,
    Def,
    Expr,
    Index,
    Loop,
    Padded,
    Read,
    Reduction,
    Select,
    Statement,
    reads,
    statements_in,
    walk,
)
from tcdsl.ir.types import Type
from tcdsl.transforms.autodiff.steps import is_pointwise


@dataclass(frozen=True)
class _Stored:
    """`read` has a formula's value throughout `indices`, where `guards` hold."""

    read: Read
    indices: frozenset[Index]
    guards: frozenset[Expr]


def reusing_stored(definition: Def, seeds: Collection[str]) -> Def:
    """Only statements that depend on `seeds` change, so that forward values and ties stay bit for bit."""
    seeded: set[str] = set(seeds)
    body: list[Statement | Loop] = []
    unfinished = Counter(statement.target for statement in definition.statements)  # the writes still to come
    stored: dict[Expr, _Stored] = {}
    for original in definition.body:
        unfinished.subtract(statement.target for statement in statements_in([original]))
        if isinstance(original, Loop):
            body.append(original)
            seeded.update(s.target for s in statements_in([original]) if not seeded.isdisjoint(s.tensors_read))
            continue
        statement, type = original, definition.tensors[original.target].type
        if any(read.tensor in seeded for read in reads(original.value)):
            seeded.add(original.target)
            if original.reduction in (None, Reduction.SUM):
                statement = replace(original, value=_with_reads(original, stored))
        body.append(statement)
        # A half, which `num` may be, would round the value.
        is_exact = type is original.value.type and type.part in (Type.FLOAT32, Type.FLOAT64, Type.NUM_FLOAT)
        sources = original.tensors_read
        is_lasting = original.target not in sources and not any(
            unfinished[name] for name in (original.target, *sources)
        )
        if is_exact and original.reduction is None and is_pointwise(original) and is_lasting:
            read = Read(original.target, original.subscripts, type)
            for value, guards in _formulas(original):
                stored.setdefault(value, _Stored(read, frozenset(original.indices), frozenset(split_guards(*guards))))
    return replace(definition, body=tuple(body))


def _formulas(statement: Statement) -> list[tuple[Expr, tuple[Expr, ...]]]:
    found = [(statement.value, statement.guards)]
    match statement.value:
        case Select(condition, then, Const()) if then.type is statement.value.type:
            found.append((then, (*statement.guards, condition)))
    return [(value, guards) for value, guards in found if not isinstance(value, Read | Padded | Const)]


def _with_reads(statement: Statement, stored: Mapping[Expr, _Stored]) -> Expr:
    indices, guards = set(statement.indices), set(split_guards(*statement.guards))
    done: dict[Expr, Expr] = {}
    for node in walk(statement.value):
        if (source := stored.get(node)) and source.indices <= indices and source.guards <= guards:
            done[node] = source.read
        else:  # conditions stay as they are
            done[node] = node.with_operands([done[x] for x in node.operands]) if node.type.is_float else node
    return done[statement.value]
