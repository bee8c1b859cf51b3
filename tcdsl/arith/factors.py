"""An expression as a list of what is multiplied and divided.

factors(-a * b / (c * d))   ->   [("*", a), ("*", -1.0), ("*", b), ("/", c * d)]
"""

from __future__ import annotations

from typing import TypeAlias

from tcdsl.ir.tensor.nodes import Binary, Const, Expr, Unary

Factor: TypeAlias = tuple[str, Expr]  # "*" or "/", and the operand

_MAX_FACTORS = 16


def factors(expr: Expr) -> list[Factor]:
    """`expr` as a product, left to right. A divisor stays whole, and so does a product of very many."""
    found: list[Factor] = []
    pending = [expr]
    while pending:
        if len(found) + len(pending) > _MAX_FACTORS:
            return [("*", expr)]
        match node := pending.pop():
            case Binary("*", left, right, type) if type.is_float == expr.type.is_float:  # integers wrap
                pending += [left, right]
            case Binary("/", left, right, type) if type.is_float:
                found.append(("/", right))
                pending.append(left)
            case Unary("-", operand, type) if type.is_float:
                found.append(("*", Const(-1.0, type)))
                pending.append(operand)
            case _:
                found.append(("*", node))
    return found[::-1]
