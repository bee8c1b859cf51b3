"""Requires the static scalars that divide or stride to be positive.

X(s*i + k/d)   ->   s > 0, d > 0
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from tcdsl.check.scope import Scope
from tcdsl.errors import Span
from tcdsl.ir.nodes import Binary, Expr, Padded, Read, Unary, Var, walk


def require_positive_statics(
    scope: Scope, roots: Sequence[Expr], indices: Collection[str], spans: Mapping[Expr, Span]
) -> None:
    """`roots` include the statement's left side, as a Read."""
    if scope.statics <= scope.positive:
        return
    varying: set[Expr] = set()
    strides: dict[Expr, list[Var]] = {}  # of each node, were it a subscript
    for node in walk(*roots):
        if (isinstance(node, Var) and node.name in indices) or not varying.isdisjoint(node.operands):
            varying.add(node)
        found = [stride for operand in node.operands for stride in strides[operand]]
        match node:
            case Binary("/" | "%", _, divisor, type) if type.is_integer:
                for scalar in _static_factors(scope, divisor):
                    scope.require_positive(scalar, "divides", spans.get(node))
            case Binary("*", left, right):
                for factor, other in ((left, right), (right, left)):
                    found += _static_factors(scope, factor) if other in varying else ()
            case Read() | Padded():
                for stride in (stride for subscript in node.subscripts for stride in strides[subscript]):
                    scope.require_positive(stride, "is a stride", spans.get(node))
        strides[node] = list(dict.fromkeys(found)) if node.type.is_integer else []


def _static_factors(scope: Scope, product: Expr) -> Iterator[Var]:
    pending, seen = [product], set()
    while pending:
        match node := pending.pop():
            case Var(name) if name in scope.statics and name not in scope.positive:
                yield Var(name)
            case Binary("*") | Unary("-") if node not in seen:
                seen.add(node)
                pending += reversed(node.operands)
