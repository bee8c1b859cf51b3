"""A statement with other expressions for its variables and scalars, and other names for its tensors.

map_statement(Y(i) = a * X(i), {"a": 2}, {"X": "A"}, {"i": "j"})   ->   Y(j) = 2 * A(j)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType

from tcdsl.ir.tensor.nodes import Expr, Index, Padded, Read, Statement, Var, walk
from tcdsl.ir.tensor.printer import statement_expressions


def map_statement(
    statement: Statement,
    values: Mapping[str, Expr],
    tensors: Mapping[str, str] = MappingProxyType({}),
    renamed_indices: Mapping[str, str] = MappingProxyType({}),
) -> Statement:
    indices = {index.name: renamed_indices.get(index.name, index.name) for index in statement.indices}

    def renamed(node: Expr) -> Expr:
        match node:
            case Var(name) if name in indices:
                return Var(indices[name])
            case Var(name) | Read(name, ()) if name in values:
                return values[name]
            case Read(name, subscripts, type) if name in tensors:
                return Read(tensors[name], subscripts, type)
            case Padded(name, subscripts, element, default, type) if name in tensors:
                return Padded(tensors[name], subscripts, element, default, type)
        return node

    mapped = map_expressions(statement, renamed)
    return replace(
        mapped,
        target=tensors.get(statement.target, statement.target),
        indices=tuple(Index(indices[i.name], i.start, i.stop) for i in mapped.indices),
    )


def map_expressions(statement: Statement, rule: Callable[[Expr], Expr]) -> Statement:
    """Apply `rule` bottom-up, as `rewrite` does. A new node keeps the source position of the old one."""
    done: dict[Expr, Expr] = {}
    for node in walk(*statement_expressions(statement)):
        done[node] = rule(node.with_operands([done[operand] for operand in node.operands]))
    return replace(
        statement,
        subscripts=tuple(done[subscript] for subscript in statement.subscripts),
        indices=tuple(Index(i.name, done[i.start], done[i.stop]) for i in statement.indices),
        guards=tuple(done[guard] for guard in statement.guards),
        value=done[statement.value],
        spans={done[node]: span for node, span in statement.spans.items() if node in done},
    )
