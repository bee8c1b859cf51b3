"""A statement with other expressions for its variables and scalars, and other names for its tensors and indices.

rename_statement(Y(i) = a * X(i), {"a": 2}, {"X": "A"}, {"i": "j"})   ->   Y(j) = 2 * A(j)
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from types import MappingProxyType

from tcdsl.ir.tensor.nodes import Expr, Index, Padded, Read, Statement, Var, walk


def rename_statement(
    statement: Statement,
    values: Mapping[str, Expr] = MappingProxyType({}),
    tensors: Mapping[str, str] = MappingProxyType({}),
    indices: Mapping[str, str] = MappingProxyType({}),
) -> Statement:
    own = {index.name: indices.get(index.name, index.name) for index in statement.indices}

    def renamed(node: Expr) -> Expr:
        match node:
            case Var(name) if name in own:
                return Var(own[name])
            case Var(name) | Read(name, ()) if name in values:
                return values[name]
            case Read(name, subscripts, type) if name in tensors:
                return Read(tensors[name], subscripts, type)
            case Padded(name, subscripts, element, default, type) if name in tensors:
                return Padded(tensors[name], subscripts, element, default, type)
        return node

    mapped = rewrite_statement(statement, renamed)
    return replace(
        mapped,
        target=tensors.get(statement.target, statement.target),
        indices=tuple(Index(own[i.name], i.start, i.stop) for i in mapped.indices),
    )


def rewrite_statement(statement: Statement, rule: Callable[[Expr], Expr]) -> Statement:
    """Apply `rule` bottom-up, as `rewrite` does. A new node keeps the source position of the old one."""
    done: dict[Expr, Expr] = {}
    for node in walk(*statement.expressions):
        done[node] = rule(node.with_operands([done[operand] for operand in node.operands]))
    spans = {done[node]: span for node, span in statement.spans.items() if node in done}
    return replace(statement.map(done.__getitem__), spans=spans)


def unused_name(name: str, *taken: Collection[str]) -> str:
    """`name`, or `name_` and so on."""
    while any(name in names for names in taken):
        name += "_"
    return name
