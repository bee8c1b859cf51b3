"""A nest as cost models see it: with the typical value for each run-time size. Its plan then serves the nest itself.

Y.at(M*i + j) for i in 0:N, j in 0:M      ->      Y.at(768*i + j) for i in 0:128, j in 0:768
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import fields

from tcdsl.arith.affine import Form, expr_of, form_of, indices_of, may_fail
from tcdsl.arith.extents import at_typical, has_sizes, most
from tcdsl.ir.nests.nest import FlatNest, TypicalNest
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Expr, rewrite
from tcdsl.schedule.common.operands import at_typical_strides


def typical_nest(nest: FlatNest) -> TypicalNest:
    values = {field.name: getattr(nest, field.name) for field in fields(FlatNest)}
    if has_sizes(nest.target, *nest.inputs, *map(expr_of, nest.guards)):
        values |= {name: typical_expr(values[name], nest) for name in ("target", "value", "result", "condition")}
        values["guards"] = tuple(_undecided(nest.guards, nest))
    values["extents"] = nest.typical_extents
    limits = {index: most(extent) for index, extent in nest.extents.items() if nest.varies(index)}
    return TypicalNest(**values, most=limits)


def typical_expr(root: Expr, nest: FlatNest) -> Expr:
    def rule(node: Expr) -> Expr:
        if not isinstance(node, Element):
            return node
        offset, bounds = at_typical_strides(form_of(node.offset)), _undecided(map(form_of, node.bounds), nest)
        return Element(node.array, expr_of(offset), tuple(map(expr_of, bounds)), node.fill, node.type)

    return at_typical(rewrite(root, rule)) if has_sizes(root) else root


def _undecided(tests: Iterable[Form], nest: FlatNest) -> Iterator[Form]:
    return (form_of(at_typical(expr_of(test))) for test in tests if test.terms and not typically_holds(test, nest))


def typically_holds(test: Form, nest: FlatNest) -> bool:
    """Whether it is 0 or more throughout at the typical sizes, though not at all. That costs a tile only one branch."""
    ranges = {index: (0, extent - 1) for index, extent in nest.typical_extents.items()}
    expr = expr_of(test)
    return (
        indices_of(expr) <= ranges.keys()
        and may_fail(test, nest.ranges)
        and not may_fail(form_of(at_typical(expr)), ranges)
    )
