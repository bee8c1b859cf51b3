"""Expressions as one short line, for messages.

brief(read)        ->  "X(i + k)"
brief(read, span)  ->  "X(i+k)", as the user wrote it
"""

from __future__ import annotations

from collections.abc import Mapping

from tcdsl.ir.tensor.leading import ELLIPSIS, LEADING, written_as_ellipsis
from tcdsl.ir.tensor.nodes import Expr, Statement, Var, substitute, walk
from tcdsl.ir.tensor.printer import print_expr
from tcdsl.support.errors import Span

_MAX_CHARACTERS = 120
_MAX_NODES = 60


def brief(expr: Expr, span: Span | None = None) -> str:
    if span is None:
        text = print_expr(_pruned(expr))
    else:
        text = " ".join(word for line in span.text.splitlines() for word in line.partition("#")[0].split())
    return text if len(text) <= _MAX_CHARACTERS else text[: _MAX_CHARACTERS - 3] + "..."


def brief_in(statement: Statement, expr: Expr, span: Span | None = None) -> str:
    """With the statement's `...` as it was written."""
    name = written_as_ellipsis(statement)
    return brief(substitute(expr, {name: LEADING}) if name else expr, span)


def at_point(point: Mapping[str, int], ellipsis: str | None) -> str:
    """Starts a note: "at i=6, k=2 ". `ellipsis` names the index that was written as `...`."""
    values = [f"{ELLIPSIS if name == ellipsis else name}={value}" for name, value in point.items()]
    return f"at {', '.join(values)} " if values else ""


def _pruned(expr: Expr) -> Expr:
    """`expr` with its big operands left out: written as a tree, a DAG can be exponentially long."""
    pruned: dict[Expr, tuple[Expr, int]] = {}
    for node in walk(expr):
        parts = [pruned[operand] for operand in node.operands]
        parts = [part if part[1] <= _MAX_NODES else (Var("..."), 1) for part in parts]
        pruned[node] = node.with_operands([part for part, _ in parts]), 1 + sum(size for _, size in parts)
    return pruned[expr][0]
