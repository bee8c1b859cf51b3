"""A nest as cost models see it: with the typical value for each run-time size. Its plan then serves the nest itself.

Y.at(M*i + j) for i in 0:N, j in 0:M      ->      Y.at(768*i + j) for i in 0:128, j in 0:768
"""

from __future__ import annotations

from dataclasses import fields

from tcdsl.arith.affine import expr_of, form_of
from tcdsl.arith.extents import Size, at_typical, has_sizes, most
from tcdsl.ir.nests.nest import FlatNest, TypicalNest
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Expr, rewrite
from tcdsl.schedule.common.operands import at_typical_strides


def typical_nest(nest: FlatNest) -> TypicalNest:
    values = {field.name: getattr(nest, field.name) for field in fields(FlatNest)}
    values["extents"] = nest.typical_extents
    limits = {index: most(extent) for index, extent in nest.extents.items() if isinstance(extent, Size)}
    if has_sizes(nest.target, *nest.inputs, *map(expr_of, nest.guards)):
        values |= {name: typical_expr(values[name]) for name in ("target", "value", "result", "condition")}
        values["guards"] = tuple(form_of(typical_expr(expr_of(guard))) for guard in nest.guards if guard.terms)
    return TypicalNest(**values, most=limits)


def typical_expr(root: Expr) -> Expr:
    def with_strides(node: Expr) -> Expr:
        if not isinstance(node, Element):
            return node
        return node.with_operands([expr_of(at_typical_strides(form_of(node.offset))), *node.operands[1:]])

    return at_typical(rewrite(root, with_strides)) if has_sizes(root) else root
