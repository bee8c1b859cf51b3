"""Index arithmetic that may wrap around in 64 bits, so that algebra over unbounded integers does not hold for it.

may_wrap((6364136223846793005*i) % 5)   ->   True
may_wrap((N*i + k) % 5)                 ->   False: sizes and indices count elements that exist
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from tcdsl.ir.tensor.nodes import Binary, Const, Expr, Select, Var, variables, walk
from tcdsl.ir.types import Type

_HUGE = 2**31  # a smaller factor needs an index past 2^32 to wrap


def may_wrap(root: Expr, statics: Mapping[str, Type] | None = None, is_guarded: bool = False) -> bool:
    """Whether the factors or offsets in `root` are huge.

    A static scalar counts as having half the bits of its type under `%`, and so does a 64-bit one as a factor if a
    guard may reject the value. Elsewhere it is a stride or an offset into a tensor, which has to fit. A left
    shift counts as huge under `%`.
    """
    if max(_magnitudes(root, {}).values(), default=0) >= _HUGE:
        return True
    weights = {name: 2 ** (type.bits // 2) for name, type in (statics or {}).items()}
    operations = [node for node in walk(root) if isinstance(node, Binary)]
    factors = variables(*(node for node in operations if node.op == "*" and is_guarded))
    if any(weights.get(name, 1) >= _HUGE for name in factors):
        return True
    magnitudes = _magnitudes(root, weights, shift_weight=_HUGE)
    return any(magnitudes.get(node, 0) >= _HUGE for node in walk(*(x.left for x in operations if x.op == "%")))


def _magnitudes(root: Expr, weights: Mapping[str, int], shift_weight: int = 1) -> dict[Expr, int]:
    """For each sum and product, its greatest value when variables are as large as their weights, or else 1."""
    found: dict[Expr, int] = {}
    for node in walk(root):
        operands = [found[operand] for operand in node.operands]
        match node:
            case _ if node.type is not Type.INDEX:
                magnitude = 1
            case Const(value):
                magnitude = abs(int(value))
            case Var(name):
                magnitude = weights.get(name, 1)
            case Binary("+" | "-"):
                magnitude = sum(operands)
            case Binary("*"):
                magnitude = math.prod(operands)
            case Binary("<<"):
                magnitude = operands[0] * shift_weight
            case Binary("%"):
                magnitude = min(operands)
            case Binary("/"):
                magnitude = operands[0]
            case _:
                magnitude = max(operands[isinstance(node, Select) :], default=1)  # a run-time size has none
        found[node] = min(magnitude, _HUGE)
    return {
        node: magnitude
        for node, magnitude in found.items()
        if isinstance(node, Binary) and node.op in ("+", "-", "*") and node.type is Type.INDEX
    }
