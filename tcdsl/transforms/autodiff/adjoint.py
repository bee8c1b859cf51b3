"""Reverse mode within one expression: what each read receives from a seed, and under which guards.

adjoints(c ? A(i) * B(i) : 0, seed=g)   ->   A(i): g * B(i) if c;  B(i): g * A(i) if c

A shared node passes on one merged adjoint, so the work is linear in the size of the DAG.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import reduce

from tcdsl.arith.logic import TRUE, all_of, any_of, negation
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.nodes import Expr, Padded, Read, Select, walk
from tcdsl.transforms.autodiff.activity import varying
from tcdsl.transforms.autodiff.arithmetic import add, choose, real
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.rules import Guarded, chain, formulas

_MOST_ALTERNATIVES = 4  # past this, each arm of a long `?:` chain would repeat the conditions before it


def adjoints(root: Expr, seed: Guarded, tensors: Collection[str], draft: Draft) -> list[tuple[Read, Guarded]]:
    """The shares of the reads of `tensors`, from left to right."""
    active = varying(root, tensors)
    incoming: dict[Expr, list[Guarded]] = defaultdict(list, {root: [seed]})
    shares: list[tuple[Read, Guarded]] = []
    for node in reversed([node for node in walk(root) if node in active]):
        if node not in incoming:
            continue
        parts = incoming.pop(node)[::-1]
        if not node.type.is_complex:
            parts = list(map(_real, parts))
        if isinstance(node, Read):
            shares += [(node, part) for part in reversed(_alternatives(parts))]
            continue
        adjoint = _joined(_alternatives(parts))
        if isinstance(node, Padded):
            inside = draft.is_inside(node)
            if node.tensor in tensors:
                share = _under(adjoint if node.element.is_complex else _real(adjoint), inside)
                shares.append((Read(node.tensor, node.subscripts, node.element), share))
            incoming[node.default].append(_under(adjoint, negation(inside)))
        else:
            for operand, part in reversed(list(_pass_down(node, adjoint, active))):
                incoming[operand].append(part)
    return shares[::-1]


def _real(adjoint: Guarded) -> Guarded:
    """What a real value receives from a complex operation."""
    return Guarded(adjoint.guards, real(adjoint.value))


def _under(adjoint: Guarded, condition: Expr) -> Guarded:
    return Guarded((*adjoint.guards, condition), adjoint.value)


def _pass_down(node: Expr, adjoint: Guarded, active: Collection[Expr]) -> Iterator[tuple[Expr, Guarded]]:
    if isinstance(node, Select):
        yield node.then, _under(adjoint, node.condition)
        yield node.otherwise, _under(adjoint, negation(node.condition))
        return
    for operand, formula in zip(node.operands, formulas(node, is_reverse=True), strict=True):
        if operand in active and (part := chain(node, formula, adjoint.value, is_reverse=True)):
            yield operand, Guarded(adjoint.guards + part.guards, part.value)


def _shared_guards(parts: Sequence[Guarded], known: int) -> int:
    """How many leading guards all parts have in common, given that `known` of them are."""
    first, count = parts[0].guards, known
    while all(len(part.guards) > count and part.guards[count] is first[count] for part in parts):
        count += 1
    return count


def _alternatives(parts: Sequence[Guarded], known: int = 0) -> list[Guarded]:
    """The same sum in a few parts. Guards that are plain conjunctions stay so, to become loop bounds."""
    if len(parts) == 1:
        return list(parts)
    shared = _shared_guards(parts, known)
    prefix = parts[0].guards[:shared]
    branches: dict[Expr, list[Guarded]] = defaultdict(list)
    values = []  # those that need no guard besides the prefix
    for part in parts:
        if len(part.guards) == shared:
            values.append(part.value)
        else:
            branches[part.guards[shared]].append(part)
    arms = {condition: _alternatives(branch, shared + 1) for condition, branch in branches.items()}
    rest: list[Guarded] = []
    while arms:
        condition = next(iter(arms))
        then, otherwise = arms.pop(condition), arms.pop(negation(condition), [])
        both = then + otherwise
        if otherwise and len(both) == 2 and all(len(part.guards) == shared + 1 for part in both):
            values.append(choose(condition, then[0].value, otherwise[0].value))
        elif otherwise and len(both) > _MOST_ALTERNATIVES:
            a, b = _joined(then, shared + 1), _joined(otherwise, shared + 1)
            reached = build.select(condition, all_of(a.guards[shared + 1 :]), all_of(b.guards[shared + 1 :]))
            rest.append(Guarded((*prefix, reached), choose(condition, a.value, b.value)))
        else:
            rest += both
    return [Guarded(prefix, reduce(add, values)), *rest] if values else rest


def _joined(parts: Sequence[Guarded], known: int = 0) -> Guarded:
    """The same sum in one part."""
    if len(parts) == 1:
        return parts[0]
    shared = _shared_guards(parts, known)
    tails = [Guarded(part.guards[shared:], part.value) for part in parts]
    reached = any_of(all_of(tail.guards) for tail in tails)
    guards = parts[0].guards[:shared] + (() if reached is TRUE else (reached,))
    return Guarded(guards, reduce(add, [tail.or_zero for tail in tails]))
