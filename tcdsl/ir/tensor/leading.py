"""`...` in the IR: all leading dimensions are one dimension, and `...` as a subscript is an ordinary index over it.

float(..., D) X   ->  a shape of (LEADING, D)
X(..., d)         ->  X(lead, d) where lead in 0:LEADING
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from tcdsl.ir.tensor.nodes import Const, Expr, Index, Padded, Parameter, Read, Statement, Tensor, Var, reads, walk
from tcdsl.ir.types import Type

ELLIPSIS = "..."
LEADING = Var(ELLIPSIS)  # the product of their sizes, under a name that no user's size can have


def has_leading(shape: Sequence[Expr]) -> bool:
    return bool(shape) and shape[0] is LEADING


def with_leading(tensors: Iterable[Parameter | Tensor]) -> set[str]:
    return {tensor.name for tensor in tensors if has_leading(tensor.shape)}


def over_leading(name: str) -> Index:
    return Index(name, Const(0, Type.INDEX), LEADING)


def written_as_ellipsis(statement: Statement) -> str | None:
    """The index that its author wrote as `...`, for messages."""
    spans = ((index.name, statement.spans.get(Var(index.name))) for index in statement.indices)
    return next((name for name, span in spans if span and span.text == ELLIPSIS), None)


def leading_subscripts(statement: Statement, tensors: Collection[str]) -> list[Expr]:
    """The first subscripts of the statement's accesses to these tensors, the left side's too."""
    accesses = [read for read in reads(*statement.expressions) if read.tensor in tensors]
    return [*statement.subscripts[: statement.target in tensors], *(read.subscripts[0] for read in accesses)]


def ellipsis_index(statement: Statement, tensors: Collection[str]) -> Index | None:
    """An index that `...` can stand for: it covers the leading dimensions of these tensors, and has no other use."""
    candidates = [index for index in statement.indices if index == over_leading(index.name)]
    if not candidates:
        return None

    def rest(subscripts: Sequence[Expr], tensor: str) -> Sequence[Expr]:
        return subscripts[1:] if tensor in tensors and isinstance(subscripts[0], Var) else subscripts

    def other_operands(node: Expr) -> Sequence[Expr]:
        return rest(node.operands, node.tensor) if isinstance(node, Read | Padded) else node.operands

    roots = [*rest(statement.subscripts, statement.target), statement.value, *statement.bounds, *statement.guards]
    used_otherwise = set(walk(*roots, into=other_operands))
    firsts = leading_subscripts(statement, tensors)
    return next((i for i in candidates if Var(i.name) in firsts and Var(i.name) not in used_otherwise), None)
