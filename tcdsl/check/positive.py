"""Requires the static scalars that divide or stride to be positive.

X(s*i + k/d)   ->   s > 0, d > 0
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from tcdsl.check.scope import Scope
from tcdsl.ir.tensor.nodes import Binary, Expr, Padded, Read, Unary, Var, walk
from tcdsl.support.errors import Span


def require_positive_statics(
    scope: Scope, roots: Sequence[Expr], indices: Collection[str], spans: Mapping[Expr, Span]
) -> None:
    """`roots` include the statement's left side, as a Read."""
    for scalar, node in must_be_positive(scope.statics - scope.positive, roots, indices):
        if scalar.name not in scope.positive:
            scope.require_positive(scalar, "divides" if isinstance(node, Binary) else "is a stride", spans.get(node))


def must_be_positive(
    scalars: Collection[str], roots: Sequence[Expr], indices: Collection[str]
) -> Iterator[tuple[Var, Expr]]:
    """Each use of one of `scalars` as a divisor or a stride, with its division or read."""
    if not scalars:
        return
    varying: set[Expr] = set()
    strides: dict[Expr, list[Var]] = {}  # of each node, were it a subscript
    for node in walk(*roots):
        if (isinstance(node, Var) and node.name in indices) or not varying.isdisjoint(node.operands):
            varying.add(node)
        found = [stride for operand in node.operands for stride in strides[operand]]
        match node:
            case Binary("/" | "%", _, divisor, type) if type.is_integer:
                yield from ((scalar, node) for scalar in _static_factors(scalars, divisor))
            case Binary("*", left, right):
                for factor, other in ((left, right), (right, left)):
                    found += _static_factors(scalars, factor) if other in varying else ()
            case Read() | Padded():
                yield from ((stride, node) for subscript in node.subscripts for stride in strides[subscript])
        strides[node] = list(dict.fromkeys(found)) if node.type.is_integer else []


def _static_factors(scalars: Collection[str], product: Expr) -> Iterator[Var]:
    pending, seen = [product], set()
    while pending:
        match node := pending.pop():
            case Var(name) if name in scalars:
                yield Var(name)
            case Binary("*") | Unary("-") if node not in seen:
                seen.add(node)
                pending += reversed(node.operands)
