"""Give float32 storage to the undeclared temporaries of 16-bit types, now that those types have set the outputs'.

f(half(N) X) -> (Y)         { S +=! X(i) * X(i)           Y(i) = X(i) / S }
f(half(N) X) -> (half(N) Y) { float S  S +=! X(i) * X(i)  Y(i) = X(i) / S }

Kernels and derivatives start from the second def. Arithmetic on a 16-bit type runs in float32 anyway, so no
expression changes its value with its type.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tcdsl.ir.tensor.bodies import map_body
from tcdsl.ir.tensor.nodes import (
    Call,
    Cast,
    Const,
    Def,
    Expr,
    Padded,
    Read,
    Reduction,
    Select,
    Statement,
    Unary,
    statements_in,
)
from tcdsl.ir.tensor.renaming import rewrite_statement
from tcdsl.ir.types import Type


def widen_half_temporaries(definition: Def) -> Def:
    """A `num` temporary becomes `num_float`, which is right only if `num` turns out to be a float."""
    tensors = definition.tensors
    unrounded = set(filter(definition.holds_unrounded, tensors))
    if not unrounded:
        return definition
    wide: set[str] = set()
    for item in definition.body:
        # In a loop, a statement also picks from what later ones wrote in the turn before.
        statements = [statement for statement in statements_in([item]) if statement.target in unrounded]
        while added := {s.target for s in statements if s.target not in wide and not _only_picks(s, definition, wide)}:
            wide |= added

    def widened(node: Expr) -> Expr:
        if isinstance(node, Padded) and node.tensor in wide:
            return Padded(node.tensor, node.subscripts, node.element.arithmetic, node.default, node.type.arithmetic)
        if not node.type.may_be_half or isinstance(node, Cast):
            return node
        is_wide_read = isinstance(node, Read) and node.tensor in wide
        if is_wide_read or any(operand.type is node.type.arithmetic for operand in node.operands):
            return _with_type(node, node.type.arithmetic)
        return node

    stored = {
        name: replace(tensor, type=tensor.type.arithmetic if name in wide else tensor.type, declared=True)
        for name, tensor in tensors.items()
    }
    return replace(definition, tensors=stored, body=map_body(definition.body, lambda s: rewrite_statement(s, widened)))


def _with_type(node: Expr, type: Type) -> Expr:
    fields = (*node.fields[:-1], type)  # a node's type is its last field
    return node.__class__(*fields)


def _only_picks(statement: Statement, definition: Def, wide: set[str]) -> bool:
    """Whether the target's own type holds every result exactly, so that it need not take twice the memory."""
    if statement.reduction not in (None, Reduction.MIN, Reduction.MAX):
        return False
    type, pending, seen = definition.tensors[statement.target].type, [statement.value], set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        match node:
            case Const(value) if value == 0 or not math.isfinite(value):
                pass
            case Read(tensor) if node.type is type and tensor not in wide:
                pass
            case Cast() if node.type is type:
                pass
            case Padded(tensor, _, element, default) if element is type and tensor not in wide:
                pending.append(default)
            case Select(_, then, otherwise):
                pending += (then, otherwise)
            case Unary("-") | Call("detach" | "abs" | "min" | "max" | "relu"):
                pending += node.operands
            case _:
                return False
    return True
