"""Move the constant factors of a float sum outside it. Where that could overflow or underflow, it gives an Estimate.

Y(n) +=! X(n, d) * G(n) / D      ->      Y(n) = (sum over d of X(n, d)) * G(n) / D, unless that cannot be trusted
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.affine import indices_of, is_index_arithmetic, simplify
from tcdsl.arith.extents import at_typical, most
from tcdsl.arith.factors import Factor, factors
from tcdsl.arith.fold import number
from tcdsl.arith.logic import FALSE, TRUE, logical_not
from tcdsl.ir.nests.cost import own_cost
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.values import Estimate, Total
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Const, Expr, Select, Unary, reads, walk
from tcdsl.ir.types import Type
from tcdsl.support.thresholds import Thresholds

_MAX_TERMS = 2**50  # of a sum that can finish
_MAX_ENUMERATION = 256
_MAX_REGROUPED_WORK = 0.8  # the share of the work that may remain
_SMALLEST_NORMAL = {Type.FLOAT32: 2.0**-126, Type.FLOAT64: 2.0**-1022}
# What underflow loses stays subnormal under a scale up to this. Sums of zeros are common, and look like underflow.
_HARMLESS_SCALE = 2.0**12
# A product that is not this much smaller than each of its factors was near underflow as written, too.
_HARMLESS_SHRINKING = 2.0**-20


def product(terms: list[Factor]) -> Expr:
    first = next((term for term in terms if term[0] == "*"), None)
    rest = list(terms)
    if first:
        rest.remove(first)
    result = first[1] if first else Const(1.0, terms[0][1].type)
    for op, operand in rest:
        result = Binary(op, result, operand, result.type)
    return result


def _without_factors(expr: Expr, dropped: Collection[Factor]) -> Expr | None:
    """The product with its other factors bracketed as they were, or None if it has no others."""
    match expr:
        case _ if ("*", expr) in dropped:
            return None
        case _ if not any(term in dropped for term in factors(expr)):
            return expr
        case Binary("*", left, right, type):
            kept = [part for part in (_without_factors(left, dropped), _without_factors(right, dropped)) if part]
            return Binary("*", kept[0], kept[1], type) if len(kept) == 2 else next(iter(kept), None)
        case Binary("/", left, right, type):
            rest = _without_factors(left, dropped)
            return rest if ("/", right) in dropped else Binary("/", rest or Const(1.0, type), right, type)
        case Unary("-", operand, type):
            rest = _without_factors(operand, dropped)
            return rest if ("*", Const(-1.0, type)) in dropped else Unary("-", rest or Const(1.0, type), type)
    return expr


def scales_of(nest: Nest, thresholds: Thresholds) -> list[Factor]:
    """The factors of a float sum's term that are applied to its total instead."""
    may_be_empty = bool(nest.guards) or nest.condition is not TRUE
    # Under a large scale, a row of zeros could not be told from one that underflowed, and would be summed twice.
    shared = [term for part in shared_products(nest, thresholds) for term in factors(part) if _may_be_large([term])]
    return [
        (op, operand)
        for op, operand in factors(nest.value)
        if nest.is_outer(operand)
        and (op, operand) not in shared
        and (not may_be_empty or _keeps_zero(op, operand, nest))
    ]


def shared_products(nest: Nest, thresholds: Thresholds) -> list[Expr]:
    """The scaled operands of a float sum's term, such as `A(n, k) / S(n)`, that enough points use to be stored."""
    found, pending = [], [nest.value] if nest.is_float_sum else []
    while pending:
        if len(factors(node := pending.pop())) > 1 and not nest.is_outer(node):
            is_an_operand = any(indices_of(read) == indices_of(node) for read in reads(node))
            if is_an_operand and nest.points_of(node) * thresholds.hoist_min_sharing <= nest.volume:
                found.append(node)
            else:
                pending += node.operands[:1] if isinstance(node, Binary) and node.op == "/" else node.operands
    return found


def hoist_factors(nest: Nest, thresholds: Thresholds) -> Nest:
    """Move factors out of a float sum, and multiply together those that depend on the same few indices."""
    if not nest.is_float_sum or not nest.reduced or nest.ragged_left:
        return nest
    type, scales = nest.value.type, scales_of(nest, thresholds)
    in_order = _without_factors(nest.value, scales) or Const(1.0, type)
    regrouped = _regrouped(in_order, nest)
    value = regrouped if _work(regrouped, nest) < _MAX_REGROUPED_WORK * _work(in_order, nest) else in_order
    # The total itself has lost nothing to underflow if its terms are no products, or are the written ones.
    total, doubt = _scaled(nest, scales, is_sound=len(factors(value)) == 1 or value in walk(nest.value))
    if scales:
        total = Binary("+", total, Const(0.0, type), type)  # a negative factor would turn an empty sum into -0
    if value is not in_order or doubt is not FALSE or not all(_never_shrinks(*scale) for scale in scales):
        total = Estimate(total, doubt, nest.value)
    return replace(nest, value=_with_fused_products(_widest_first(value)), result=nest.result_with(total))


def _scaled(nest: Nest, scales: list[Factor], is_sound: bool) -> tuple[Expr, Expr]:
    """The total times the scales, and whether those still to come would magnify a step that may have underflowed."""
    type = nest.value.type
    zero, terms = Const(0.0, type), math.prod(most(nest.extents[index]) for index in nest.reduced)
    tiny = Const(_SMALLEST_NORMAL[type] * 2 ** min(terms, _MAX_TERMS).bit_length(), type)
    total: Expr = Total(type)
    doubt: Expr = FALSE
    is_nonzero = fold.binary("!=", total, zero) if is_sound else TRUE
    for place, (op, operand) in enumerate(scales):
        if not is_sound and _may_be_large(scales[place:]):
            is_large = logical_not(_is_below(_gain(scales[place:]), Const(_HARMLESS_SCALE, type)))
            doubt = fold.either(doubt, fold.both(fold.both(is_nonzero, is_large), _is_below(total, tiny)))
        is_sound = is_sound and _never_shrinks(op, operand)
        is_nonzero = fold.both(is_nonzero, fold.binary("!=", operand, zero))
        total = Binary(op, total, operand, type)
    return total, doubt


def _gain(scales: list[Factor]) -> Expr:
    """Their product, or more."""
    kept = [(op, operand) for op, operand in scales if op == "*" or not _count_in(operand)]
    one: Expr = Const(1.0, scales[0][1].type)
    return functools.reduce(lambda gain, scale: fold.binary(scale[0], gain, scale[1]), kept, one)


def _may_be_large(scales: list[Factor]) -> bool:
    return _is_below(_gain(scales), Const(_HARMLESS_SCALE, scales[0][1].type)) is not TRUE


def _widest_first(value: Expr) -> Expr:
    """One order for the two sides of a product, so that the same sum gets the same schedule however it is written."""
    match value:
        case Binary("*", left, right, type) if len(indices_of(left)) < len(indices_of(right)):
            return Binary("*", right, left, type)
    return value


def _with_fused_products(term: Expr) -> Expr:
    """A term that adds products is as many steps of the sum, which need not round them."""
    signed: list[tuple[str, Expr]] = []
    first = term
    while isinstance(first, Binary) and first.op in "+-":
        signed.append((first.op, first.right))
        first = first.left
    if not all(isinstance(part, Binary) and part.op == "*" for part in (first, *(part for _, part in signed))):
        return term
    for op, part in reversed(signed):
        left, right = part.operands
        first = Call("muladd", (left if op == "+" else Unary("-", left, term.type), right, first), term.type)
    return first


def _work(value: Expr, nest: Nest) -> int:
    """Each operation counts once for each value of its own indices."""
    computed = (node for node in walk(value) if node.type is not Type.INDEX)
    return sum(own_cost(node) * nest.points_of(node) for node in computed)


def _regrouped(value: Expr, nest: Nest) -> Expr:
    """The value as a product of two groups of factors, if it is one."""
    everything = frozenset(nest.extents)
    groups: dict[frozenset[str], list[Factor]] = {}
    for term in sorted(factors(value), key=lambda term: (term[0] == "/", -len(indices_of(term[1])))):
        own = indices_of(term[1])
        homes = [indices for indices in groups if own <= indices != everything]
        groups.setdefault(min(homes, key=len, default=own), []).append(term)
    if len(groups) != 2 or any(group[0][0] == "/" for group in groups.values()):
        return value
    written = set(walk(value))
    return product([("*", product(g) if product(g) in written else _nan_if_lost(g)) for g in groups.values()])


def _nan_if_lost(group: list[Factor]) -> Expr:
    """The product, or NaN where it underflows: unlike an overflow, that would not show in the total."""
    value = product(group)
    type = value.type
    sizes = [Call("abs", (operand,), type) for op, operand in group if op == "*"]
    least: Expr = functools.reduce(lambda a, b: Call("min", (a, b), type), sizes)
    shrunk = Binary("*", least, Const(_HARMLESS_SHRINKING, type), type)
    limit = Call("min", (shrunk, Const(_SMALLEST_NORMAL[type], type)), type)
    return Select(_is_below(value, limit), Const(math.nan, type), value, type)


def _is_below(value: Expr, limit: Expr) -> Expr:
    size = Const(abs(value.value), value.type) if isinstance(value, Const) else Call("abs", (value,), value.type)
    return fold.binary("<", size, limit)


def _never_shrinks(op: str, operand: Expr) -> bool:
    """Then a total that overflows without the factor does so with it too, and an empty one stays 0."""
    size = abs(operand.value) if isinstance(operand, Const) else 0
    return 1 <= size < math.inf if op == "*" else 0 < size <= 1


def _count_in(operand: Expr) -> Expr | None:
    """The index arithmetic that a float is a conversion of."""
    return operand.operand if isinstance(operand, Cast) and is_index_arithmetic(operand.operand) else None


def _keeps_zero(op: str, operand: Expr, nest: Nest) -> bool:
    """Whether `0 op operand` is surely 0, as an empty sum must stay."""
    if isinstance(operand, Const):
        return math.isfinite(operand.value) and (op == "*" or operand.value != 0)
    count = _count_in(operand)
    return count is not None and (op == "*" or _is_never_zero(count, nest))


def _is_never_zero(count: Expr, nest: Nest) -> bool:
    """At typical sizes. At others, 0 / 0 makes an Estimate that is not finite, so the terms are summed as written."""
    if isinstance(count, Binary) and count.op == "*":
        return _is_never_zero(count.left, nest) and _is_never_zero(count.right, nest)
    indices = sorted(indices_of(count))
    if nest.count(indices) > _MAX_ENUMERATION:
        return False
    points = itertools.product(*(map(number, range(nest.typical_extents[index])) for index in indices))
    values = (simplify(at_typical(count), {}, dict(zip(indices, point, strict=True))) for point in points)
    return all(isinstance(value, Const) and value.value != 0 for value in values)
