"""Rough costs of operations, in vector multiply-adds, for the passes and schedulers that weigh them."""

from __future__ import annotations

from collections.abc import Iterator

from tcdsl.ir.affine import form_of
from tcdsl.ir.nest import Element
from tcdsl.ir.nodes import Binary, Call, Cast, Expr, Padded, Read, Select, Unary
from tcdsl.ir.types import Type

_CHEAP_BUILTINS = {
    "muladd": 1,
    "fma": 1,
    "abs": 1,
    "fabs": 1,
    "floor": 1,
    "ceil": 1,
    "trunc": 1,
    "min": 2,
    "max": 2,
}
_CHEAP_BUILTINS |= {"fmin": 2, "fmax": 2, "isnan": 1, "isinf": 2, "sign": 3, "copysign": 1, "sqrt": 10}
_OTHER_BUILTIN = 20


def own_cost(node: Expr) -> int:
    """The cost of one node, its operands and any memory access aside."""
    match node:
        case Binary("/" | "%", _, _, type):
            return 8 if type.is_float else 40
        case Call(function, _, _):
            return _CHEAP_BUILTINS.get(function, _OTHER_BUILTIN)
        case Binary() | Unary() | Select() | Cast():
            return 1
    return 0


def computed_nodes(*roots: Expr) -> Iterator[Expr]:
    """Each node that takes an instruction of its own: linear index arithmetic goes into addresses."""
    seen: set[Expr] = set()
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.type is Type.INDEX and form_of(node).terms.keys() != {node}:
            pending += form_of(node).terms
        else:
            yield node
            pending += reversed(node.operands)


def cost(*roots: Expr) -> int:
    """The arithmetic and loads of evaluating `roots` once."""
    return sum(own_cost(node) + isinstance(node, Read | Padded | Element) for node in computed_nodes(*roots))
