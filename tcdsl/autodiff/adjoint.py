"""Reverse mode within one expression: what each read receives from a seed, and under which guards.

adjoints(c ? A(i) * B(i) : 0, seed=g)   ->   A(i): g * B(i) if c;  B(i): g * A(i) if c

A shared node passes on one merged adjoint, so the work is linear in the size of the DAG.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import reduce

from tcdsl.autodiff.activity import varying
from tcdsl.autodiff.arithmetic import ZERO, add, choose
from tcdsl.autodiff.rules import Guarded, chain, formulas
from tcdsl.errors import SourceError, Span
from tcdsl.ir.logic import TRUE, all_of, any_of, negation, within
from tcdsl.ir.nodes import Call, Expr, Padded, Read, Select, walk

Shapes = Callable[[str], Sequence[Expr]]


def adjoints(
    root: Expr, seed: Guarded, tensors: Collection[str], shape: Shapes, span: Span | None
) -> list[tuple[Read, Guarded]]:
    """The shares of the reads of `tensors`, from left to right."""
    active = varying(root, tensors)
    incoming: dict[Expr, list[Guarded]] = defaultdict(list, {root: [seed]})
    shares: list[tuple[Read, Guarded]] = []
    for node in reversed([node for node in walk(root) if node in active]):
        if node not in incoming:
            continue
        parts = incoming.pop(node)[::-1]
        if isinstance(node, Read):
            shares += [(node, part) for part in reversed(_alternatives(parts))]
            continue
        adjoint = _merge(parts)
        if isinstance(node, Padded):
            pairs = zip(node.subscripts, shape(node.tensor), strict=True)
            inside = all_of(test for subscript, size in pairs for test in within(ZERO, subscript, size))
            if node.tensor in tensors:
                shares.append((Read(node.tensor, node.subscripts, node.element), _under(adjoint, inside)))
            incoming[node.default].append(_under(adjoint, negation(inside)))
        else:
            for operand, part in reversed(list(_pass_down(node, adjoint, active, span))):
                incoming[operand].append(part)
    return shares[::-1]


def _under(adjoint: Guarded, condition: Expr) -> Guarded:
    return Guarded((*adjoint.guards, condition), adjoint.value)


def _pass_down(
    node: Expr, adjoint: Guarded, active: Collection[Expr], span: Span | None
) -> Iterator[tuple[Expr, Guarded]]:
    if isinstance(node, Select):
        yield node.then, _under(adjoint, node.condition)
        yield node.otherwise, _under(adjoint, negation(node.condition))
        return
    rules = formulas(node)
    if rules is None:
        assert isinstance(node, Call)
        hint = f"to treat it as a constant, write detach({node.function}(...))"
        raise SourceError(f"the derivative of {node.function} is not implemented", span, hint=hint)
    for operand, formula in zip(node.operands, rules, strict=True):
        if operand in active and (part := chain(node, formula, adjoint.value)):
            yield operand, Guarded(adjoint.guards + part.guards, part.value)


def _shared_guards(parts: Sequence[Guarded]) -> int:
    columns = zip(*(part.guards for part in parts), strict=False)
    shortest = min(len(part.guards) for part in parts)
    return next((n for n, column in enumerate(columns) if len(set(column)) > 1), shortest)


def _alternatives(parts: Sequence[Guarded]) -> list[Guarded]:
    """The same sum in as few parts as can be had without an `||`."""
    if len(parts) == 1:
        return list(parts)
    shared = _shared_guards(parts)
    prefix = parts[0].guards[:shared]
    branches: dict[Expr, list[Guarded]] = defaultdict(list)
    values = []  # those that need no guard besides the prefix
    for part in parts:
        if len(part.guards) == shared:
            values.append(part.value)
        else:
            branches[part.guards[shared]].append(part)
    merged = {condition: _alternatives(branch) for condition, branch in branches.items()}
    whole = {c: arm[0].value for c, arm in merged.items() if len(arm) == 1 and len(arm[0].guards) == shared + 1}
    for condition in whole:
        if condition in merged and (opposite := negation(condition)) in whole and opposite in merged:
            values.append(choose(condition, whole[condition], whole[opposite]))
            del merged[condition], merged[opposite]
    rest = [part for branch in merged.values() for part in branch]
    return [Guarded(prefix, reduce(add, values)), *rest] if values else rest


def _merge(parts: Sequence[Guarded]) -> Guarded:
    parts = _alternatives(parts)
    if len(parts) == 1:
        return parts[0]
    shared = _shared_guards(parts)
    tails = [Guarded(part.guards[shared:], part.value) for part in parts]
    reached = any_of(all_of(tail.guards) for tail in tails)
    guards = parts[0].guards[:shared] + (() if reached is TRUE else (reached,))
    return Guarded(guards, reduce(add, [tail.or_zero for tail in tails]))
