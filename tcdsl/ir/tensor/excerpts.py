"""Expressions as one short line, for messages.

brief(read)        ->  "X(i + k)"
brief(read, span)  ->  "X(i+k)", as the user wrote it
"""

from __future__ import annotations

from tcdsl.ir.tensor.nodes import Expr, Var, walk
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


def _pruned(expr: Expr) -> Expr:
    """`expr` with its big operands left out: written as a tree, a DAG can be exponentially long."""
    pruned: dict[Expr, tuple[Expr, int]] = {}
    for node in walk(expr):
        parts = [pruned[operand] for operand in node.operands]
        parts = [part if part[1] <= _MAX_NODES else (Var("..."), 1) for part in parts]
        pruned[node] = node.with_operands([part for part, _ in parts]), 1 + sum(size for _, size in parts)
    return pruned[expr][0]
