"""The float algebra that the language allows: fused multiply-adds, and regrouped factors of a sum.

Y(n) +=! X(n, d) * G(n) / D      ->      Y(n) = (sum over d of X(n, d)) * (G(n) / D)
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import TypeAlias

from tcdsl.ir.affine import TRUE, indices_of, is_index_arithmetic, number, simplify
from tcdsl.ir.nest import Nest
from tcdsl.ir.nodes import Binary, Call, Cast, Const, Expr, Reduction, Unary, rewrite

Factor: TypeAlias = tuple[str, Expr]  # "*" or "/", and the operand

_MAX_FACTORS = 16
_MAX_ENUMERATION = 256


def fuse_multiply_adds(expr: Expr) -> Expr:
    """Decide on fusing before anything is inlined, so that one formula always rounds the same way."""

    def rule(node: Expr) -> Expr:
        match node:
            case Binary("+" | "-" as op, addend, Binary("*", a, b, _), type) if type.is_float:
                return Call("muladd", (a if op == "+" else Unary("-", a, type), b, addend), type)
            case Binary("+" | "-" as op, Binary("*", a, b, _), addend, type) if type.is_float:
                return Call("muladd", (a, b, addend if op == "+" else Unary("-", addend, type)), type)
        return node

    return rewrite(expr, rule)


def factors(expr: Expr) -> list[Factor]:
    """`expr` as a product, left to right. A divisor stays whole."""
    found: list[Factor] = []
    pending = [expr]
    while pending and len(found) + len(pending) < _MAX_FACTORS:
        match node := pending.pop():
            case Binary("*", left, right, _):
                pending += [left, right]
            case Binary("/", left, right, type) if type.is_float:
                found.append(("/", right))
                pending.append(left)
            case Unary("-", operand, type) if type.is_float:
                found.append(("*", Const(-1.0, type)))
                pending.append(operand)
            case _:
                found.append(("*", node))
    return [("*", node) for node in pending] + found[::-1]


def product(terms: list[Factor]) -> Expr:
    first = next((term for term in terms if term[0] == "*"), None)
    rest = list(terms)
    if first:
        rest.remove(first)
    result = first[1] if first else Const(1.0, terms[0][1].type)
    for op, operand in rest:
        result = Binary(op, result, operand, result.type)
    return result


def hoist_factors(nest: Nest) -> Nest:
    """Move factors out of a float sum, and multiply together those that depend on the same few indices."""
    if nest.reduction is not Reduction.SUM or not nest.value.type.is_float or not nest.reduced:
        return nest
    may_be_empty = bool(nest.guards) or nest.condition is not TRUE
    inside: list[Factor] = []
    result = nest.result
    for op, operand in factors(nest.value):
        is_free = indices_of(operand).isdisjoint(nest.reduced)
        if is_free and (not may_be_empty or _keeps_zero(op, operand, nest)):
            result = Binary(op, result, operand, result.type)
        else:
            inside.append((op, operand))
    if result is not nest.result:
        # A negative factor would turn an empty sum into -0.
        result = Binary("+", result, Const(0.0, result.type), result.type)
    value = _regrouped(inside, frozenset(nest.extents)) if inside else Const(1.0, nest.value.type)
    return replace(nest, value=value, result=result)


def _regrouped(terms: list[Factor], everything: frozenset[str]) -> Expr:
    groups: dict[frozenset[str], list[Factor]] = {}
    for term in sorted(terms, key=lambda term: (term[0] == "/", -len(indices_of(term[1])))):
        own = indices_of(term[1])
        homes = [indices for indices in groups if own <= indices != everything]
        groups.setdefault(min(homes, key=len, default=own), []).append(term)
    merged: list[Factor] = []
    for group in groups.values():
        merged += [("*", product(group))] if group[0][0] == "*" else group
    return product(merged)


def _keeps_zero(op: str, operand: Expr, nest: Nest) -> bool:
    """Whether `0 op operand` is surely 0, as an empty sum must stay."""
    match operand:
        case Const(value, _):
            return math.isfinite(value) and (op == "*" or value != 0)
        case Cast(count, _) if is_index_arithmetic(count):
            return op == "*" or _is_never_zero(count, nest)
    return False


def _is_never_zero(count: Expr, nest: Nest) -> bool:
    if isinstance(count, Binary) and count.op == "*":
        return _is_never_zero(count.left, nest) and _is_never_zero(count.right, nest)
    indices = sorted(indices_of(count))
    if math.prod(nest.extents[index] for index in indices) > _MAX_ENUMERATION:
        return False
    points = itertools.product(*(map(number, range(nest.extents[index])) for index in indices))
    values = (simplify(count, {}, dict(zip(indices, point, strict=True))) for point in points)
    return all(isinstance(value, Const) and value.value != 0 for value in values)
