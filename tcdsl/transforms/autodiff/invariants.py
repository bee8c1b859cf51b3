"""The parts of a reduction's term that are free of an index. Their gradient is summed once, and then shared out.

Y(t, d) +=! E(t, r) / total(t) * V(r, d)   ->   the part E(t, r) / total(t), over t and r

Without this, E and total would each take a whole sum over d.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import reduce

from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.build import ZERO
from tcdsl.ir.tensor.nodes import Binary, Expr, Index, Read, Reduction, Statement, Unary, Var, reads, variables
from tcdsl.transforms.autodiff.activity import varying
from tcdsl.transforms.autodiff.arithmetic import add, negate
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.steps import storing

_MOST_ADDENDS = 16  # with `where` names, a short text can add up exponentially many


def invariant_factors(statement: Statement, tensors: Collection[str], draft: Draft) -> list[Statement]:
    """A map for each such factor that reads several of `tensors`. Its target is declared, but never written."""
    names = {index.name for index in statement.indices}
    moving = names.union(turn.name for turn in draft.turns)
    is_box = all(
        x.start is ZERO and moving.isdisjoint(variables(x.stop)) and not reads(x.stop) for x in statement.indices
    )
    if statement.reduction is not Reduction.SUM or not is_box:
        return []
    active, guarding = varying(statement.value, tensors), names.intersection(variables(*statement.guards))
    found, seen, pending = [], set(), [statement.value]
    while pending:
        node = pending.pop()
        if node in seen or node not in active:
            continue
        seen.add(node)
        own, inputs = names.intersection(variables(node)), reads(node)
        # A read with all of the factor's indices shows that its gradient is no larger than a tensor already is.
        is_small = any(isinstance(x, Read) and {Var(name) for name in own} <= set(x.subscripts) for x in inputs)
        if guarding <= own < names and is_small and len(active.intersection(inputs)) > 1:
            found.append(_as_map(node, [index for index in statement.indices if index.name in own], statement, draft))
        elif isinstance(node, Unary) or (isinstance(node, Binary) and node.op in "*/"):
            pending += node.operands
    return found


def invariant_terms(statement: Statement) -> tuple[Statement | None, Expr]:
    """A map of what all terms of a logsumexp add, whose slope is 1 and takes no exponentials; and the rest."""
    left = [index for index in statement.indices if Var(index.name) in statement.subscripts]
    reduced = {index.name for index in statement.indices if index not in left}
    addends: list[Expr] = []
    pending = [statement.value]
    while pending and len(addends) < _MOST_ADDENDS:
        match node := pending.pop():
            case Binary("+" | "-" as op, first, second) if first.type is second.type is node.type:
                pending += [second if op == "+" else negate(second), first]
            case _:
                addends.append(node)
    shared = [addend for addend in addends if reduced.isdisjoint(variables(addend))]
    rest = [addend for addend in (*addends, *pending) if addend not in shared]
    part = replace(statement, indices=tuple(left), reduction=None, reset=False, keeps_rest=False)
    if not shared or not rest or statement.guards or reduced.intersection(variables(*part.subscripts, *part.bounds)):
        return None, statement.value
    return replace(part, value=reduce(add, shared)), reduce(add, rest)


def _as_map(factor: Expr, indices: list[Index], statement: Statement, draft: Draft) -> Statement:
    tensor = draft.declare(f"{statement.target}_factor", factor.type.arithmetic, [index.stop for index in indices])
    # An empty sum never evaluates the factor, so its gradient of 0 must not meet an infinite slope.
    nonempty = [build.binary("<", ZERO, index.stop) for index in statement.indices if index not in indices]
    guards = (*(test for test in nonempty if not draft.facts.always_holds(test)), *statement.guards)
    element = draft.read(tensor, [Var(index.name) for index in indices])
    return storing(element, replace(statement, indices=tuple(indices), guards=guards), factor)
