"""Which values *vary* with some tensors: their derivative by those may be other than 0.

varying(floor(X(i)) * A(i) + detach(X(i)), {"X"})   ->   {X(i)}
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tcdsl.ir.tensor.builtins import BUILTINS
from tcdsl.ir.tensor.nodes import Call, Expr, Padded, Read, Reduction, Select, Statement, walk
from tcdsl.transforms.autodiff.complex_rules import complex_rule
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.steps import Step


def varying(root: Expr, tensors: Collection[str]) -> set[Expr]:
    found: set[Expr] = set()
    for node in walk(root):
        if not node.type.is_float:
            continue
        if (isinstance(node, Read | Padded) and node.tensor in tensors) or not found.isdisjoint(_inputs(node)):
            found.add(node)
    return found


def varying_tensors(steps: Sequence[Step], inputs: Sequence[str], draft: Draft) -> set[str]:
    found = set(inputs)
    for step in steps:
        target, value = step.statement.target, step.statement.value
        if has_slope(step.statement, draft) and (step.onto in found or value in varying(value, found)):
            found.add(target)
    return found


def has_slope(statement: Statement, draft: Draft) -> bool:
    """A position has none, even if it is stored as a float."""
    is_position = statement.reduction in (Reduction.ARGMAX, Reduction.ARGMIN)
    return draft.tensors[statement.target].type.is_float and not is_position


def flowing(root: Expr, tensors: Collection[str]) -> list[Expr]:
    """The varying nodes whose slope reaches `root`, operands first."""
    active = varying(root, tensors)
    reached = active.intersection(walk(root, into=lambda node: _inputs(node) if node in active else ()))
    return [node for node in walk(root) if node in reached]


def _inputs(node: Expr) -> Sequence[Expr]:
    """The operands along which `node` has a slope."""
    match node:
        case Read():
            return ()
        case Padded(default=default):
            return (default,)
        case Select(_, then, otherwise):
            return then, otherwise
        case Call() if complex_rule(node):
            return node.operands
        case Call(function, arguments):
            return [x for x, formula in zip(arguments, BUILTINS[function].derivatives, strict=True) if formula != "0"]
    return node.operands
