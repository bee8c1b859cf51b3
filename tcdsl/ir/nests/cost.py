"""Rough costs of operations, in vector multiply-adds, for the passes and schedulers that weigh them."""

from __future__ import annotations

from collections.abc import Iterator

from tcdsl.arith.affine import form_of
from tcdsl.ir.nests.values import Dot, Element, Estimate, Word
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Expr, Padded, Read, Select, Unary
from tcdsl.ir.types import Type

_BUILTINS_BY_COST = {
    1: "muladd fma abs fabs floor ceil rint trunc isnan copysign bit common_bits only_where",
    2: "min max fmin fmax isinf",
    4: "sign round fdim",
    10: "sqrt fdivide bit_count",
    12: "exp exp2 low_exp",
    24: "rsqrt expm1 log log2 log10 log1p sigmoid tanh sinh cosh erf sin cos tan atan",
    32: "logaddexp",
    48: "exp10 erfc normcdf atan2 pow random threefry",
}
_BUILTIN_COSTS = {name: cost for cost, names in _BUILTINS_BY_COST.items() for name in names.split()}
LIBRARY_CALL = 150  # the others are called lane by lane
MAX_SHUFFLED_STRIDE = 4  # up to this, whole vectors and shuffles beat a gather


def builtin_cost(name: str) -> int:
    return _BUILTIN_COSTS.get(name, LIBRARY_CALL)


def division_cost(type: Type) -> int:
    return 8 if type.is_float else 40


def own_cost(node: Expr) -> int:
    """The cost of one node, its operands and any memory access aside."""
    match node:
        case Binary("/" | "%", _, _, type):
            return division_cost(type)
        case Call(function, _, _):
            return builtin_cost(function)
        case Binary() | Unary() | Select() | Cast() | Dot():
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
        elif isinstance(node, Estimate):
            pending.append(node.value)
        elif isinstance(node, Word):  # one read, whatever its parts
            yield node
            pending += [operand for part in node.parts for operand in reversed(part.operands)]
        else:
            yield node
            pending += reversed(node.operands)


def cost(*roots: Expr) -> int:
    """The arithmetic and loads of evaluating `roots` once."""
    return sum(own_cost(node) + isinstance(node, Read | Padded | Element | Word) for node in computed_nodes(*roots))
