"""What a nest's guards mean for its terms, in the forms that a block of pairs computes fastest.

sum if i >= j of P(i, j) * V(j, f)      ->      sum of (i >= j ? P(i, j) : 0) * V(j, f), which must come out finite
"""

from __future__ import annotations

import functools
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.affine import Form, Ranges, at_least_zero, expr_of, form_of, indices_of, inequality, may_fail, simplify
from tcdsl.arith.logic import FALSE, TRUE, conjunction, conjuncts
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Const, Expr, Read, Reduction, rewrite
from tcdsl.ir.types import Type
from tcdsl.lower.pairwise.region import Region


def without_absolutes(expr: Expr) -> Expr:
    """With `abs(i - j) <= w` as two linear tests."""

    def rule(node: Expr) -> Expr:
        form = inequality(node)
        for atom, sign in form.terms.items() if form else ():
            if form and isinstance(atom, Call) and atom.function == "abs":
                sides = (form.without(atom) + form_of(atom.arguments[0]) * factor for factor in (sign, -sign))
                return (fold.either if sign > 0 else fold.both)(*map(at_least_zero, sides))
        return node

    return rewrite(expr, rule)


def assuming(expr: Expr, fact: Form, ranges: Ranges) -> Expr:
    """The value where `fact >= 0`."""

    def rule(node: Expr) -> Expr:
        if (form := inequality(node)) is None:
            return node
        return TRUE if not may_fail(form - fact, ranges) else node if may_fail(-form - 1 - fact, ranges) else FALSE

    return simplify(rewrite(expr, rule), ranges)


def under_its_guards(nest: Nest, region: Region) -> Nest:
    """Without the tests in its term that its guards repeat."""
    value = functools.reduce(lambda value, guard: assuming(value, guard, nest.ranges), nest.guards, nest.value)
    return replace(nest, value=with_wide_flags(value, region), condition=with_wide_flags(nest.condition, region))


def with_wide_flags(expr: Expr, region: Region) -> Expr:
    """With each bool of a pair read as an int, which can be stored for a block."""

    def rule(node: Expr) -> Expr:
        is_a_flag = isinstance(node, Read) and node.type is Type.BOOL and region.is_pairwise(node)
        return fold.binary("!=", Cast(node, Type.INT32), fold.zero(Type.INT32)) if is_a_flag else node

    return rewrite(expr, rule)


def masked(nest: Nest, region: Region, may_multiply_by_zero: bool) -> tuple[Nest, bool]:
    """The reduction with its tests of pairs inside its term, and whether a zero may now meet an infinity."""
    guards = [guard for guard in nest.guards if indices_of(expr_of(guard)) <= region.extents.keys()]
    tests = [test for test in conjuncts(nest.condition) if indices_of(test) <= region.extents.keys()]
    if nest.reduction is None or not (guards or tests):
        return nest, False
    test, identity = conjunction([*map(at_least_zero, guards), *tests]), nest.reduction.identity(nest.value.type)
    plain = replace(
        nest,
        guards=tuple(guard for guard in nest.guards if guard not in guards),
        condition=conjunction(part for part in conjuncts(nest.condition) if part not in tests),
    )
    if indices_of(nest.value) <= region.extents.keys():
        return replace(plain, value=fold.select(test, nest.value, identity)), False
    value = nest.value
    if may_multiply_by_zero and nest.reduction is Reduction.SUM and isinstance(value, Binary) and value.op == "*":
        for side, other in (value.operands, value.operands[::-1]):
            if region.is_pairwise(side):
                is_zero = not tests and all(is_zero_constant(assuming(side, -g - 1, nest.ranges)) for g in guards)
                zeroed = side if is_zero else fold.select(test, side, identity)
                return replace(plain, value=Binary("*", zeroed, other, value.type)), value.type.is_float
    return nest, False


def is_zero_constant(expr: Expr) -> bool:
    if isinstance(expr, Binary) and expr.op == "+":
        return all(map(is_zero_constant, expr.operands))
    return isinstance(expr, Const) and expr.value == 0
