"""Index arithmetic that went through a def's integer parameters, back in the form that ranges and proofs can follow.

def wrap(int i, int n) -> (j) { j = (i + 1) % n }
X(wrap(k, N))   ->   X((k + 1) % N), and not X((int(k) + 1) % int(N))

The second form wraps around at 32 bits and the first does not. So one that grows fast, like a hash, stays.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tcdsl.check import bits
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.nodes import COMPARISONS, Binary, Call, Cast, Const, Expr, Padded, Read, Select, Unary, Var, walk
from tcdsl.ir.types import Type

_USUAL_SIZE = 2**15  # the greatest at which `i*W + j` fits in an int


def as_indices(root: Expr, casts: Collection[Expr]) -> dict[Expr, Expr]:
    """The new form of each node of a subscript, a bound or a condition. `casts` are the conversions that calls made."""
    done: dict[Expr, Expr] = {}
    exact: dict[Expr, Expr] = {}  # an untyped form, for the integers that have one
    reach: dict[Expr, int] = {}  # how far those are from 0, at usual sizes
    for node in walk(root, into=lambda node: () if isinstance(node, Read | Padded) else node.operands):
        if isinstance(node, Read | Padded):
            done[node] = node
            continue
        operands = [exact.get(operand, done[operand]) for operand in node.operands]
        compares = isinstance(node, Binary) and node.op in COMPARISONS and all(x.type.is_integer for x in operands)
        done[node] = node.with_operands(operands if compares else [done[operand] for operand in node.operands])
        integers = node.operands[1:] if isinstance(node, Select) else node.operands
        if node.type in (Type.INDEX, Type.INT32, Type.INT64) and all(operand in exact for operand in integers):
            found = _untyped(node, operands, [reach[operand] for operand in integers], casts)
            if found and (node.type is Type.INDEX or found[1] <= node.type.limits[1]):
                exact[node], reach[node] = found[0], min(found[1], 2**64)
    return done | exact


def _untyped(
    node: Expr, operands: Sequence[Expr], reaches: Sequence[int], casts: Collection[Expr]
) -> tuple[Expr, int] | None:
    match node:
        case Const(value, Type.INDEX):
            return node, abs(int(value))
        case Var():
            return node, _USUAL_SIZE
        case Cast() if node in casts:
            return operands[0], reaches[0]
        case Unary("-"):
            return build.unary("-", operands[0]), reaches[0]
        case Binary("+" | "-" | "*" | "/" | "%" as op):
            a, b = reaches
            return build.binary(op, *operands), {"*": a * b, "/": a, "%": b}.get(op, a + b)
        case Binary("&" | "|" | "^" | ">>" as op):
            return bits.combined(op, *operands), 1 << max(reaches).bit_length()
        case Binary("<<", _, Const(count)) if 0 <= count < Type.INT32.bits:
            return bits.combined("<<", *operands), reaches[0] << int(count)
        case Call("min" | "max" | "abs" as function):
            return build.call(function, *operands), max(reaches)
        case Select():
            return build.select(*operands), max(reaches)
    return None
