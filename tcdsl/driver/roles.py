"""Which of a def's sizes and static scalars can be run-time ones, from how its statements use them.

def f(float(N) X, float(K) W, int s, int p) -> (Y) { Y(i) +=! X(s*i + k + p) * W(k) }
constant_names(f)   ->  {"s": "s*i multiplies an index by it"}
"""

from __future__ import annotations

from collections.abc import Iterator

from tcdsl.arith.size_formulas import unsupported_sizes
from tcdsl.arith.sizes import all_tensors
from tcdsl.ir.tensor.excerpts import brief
from tcdsl.ir.tensor.nodes import Binary, Def, Expr, Var, walk
from tcdsl.ir.types import Type


def constant_names(definition: Def) -> dict[str, str]:
    """The names that code is always compiled for, each with the reason."""
    statics = {p.name for p in definition.parameters if p.static}
    found = {
        name: f"{brief(formula)} is more than plain integer arithmetic"
        for name, formula in unsupported_sizes(definition).items()
    }
    for node, indices in _nodes(definition):
        match node:
            case Binary("/" | "%", _, divisor, type) if type.is_integer:
                for name in _terms(divisor) & statics:
                    found.setdefault(name, f"{brief(node)} divides by it")
            case Binary("*", left, right, Type.INDEX):
                for factor, other in ((left, right), (right, left)):
                    for name in _terms(factor) & statics if _terms(other) & indices else ():
                        found.setdefault(name, f"{brief(node)} multiplies an index by it")
    return found


def _nodes(definition: Def) -> Iterator[tuple[Expr, set[str]]]:
    """Each with the indices of its statement."""
    for statement in definition.statements:
        indices = {index.name for index in statement.indices}
        yield from ((node, indices) for node in walk(*statement.expressions))
    formulas = [dim for tensor in all_tensors(definition) for dim in tensor.shape]
    formulas += [requirement.condition for requirement in definition.requirements]
    yield from ((node, set()) for node in walk(*formulas))


def _terms(expr: Expr) -> set[str]:
    """The variables of its index arithmetic, which leaves out those in the subscripts of a read."""
    nodes = walk(expr, into=lambda node: node.operands if node.type is Type.INDEX else ())
    return {node.name for node in nodes if isinstance(node, Var)}
