"""Forward mode within one expression: its tangent, from the tangents of the tensors that it reads.

tangent(c ? A(i) * B(i) : 0)   ->   t_A(i) * B(i) + A(i) * t_B(i) if c

A tangent carries the guards outside which it is nothing, so that an untaken arm meets no infinite factor.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from tcdsl.arith.logic import all_of, any_of, negation
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.build import ZERO, literal
from tcdsl.ir.tensor.nodes import Binary, Cast, Expr, Padded, Read, Select
from tcdsl.ir.types import Type
from tcdsl.transforms.autodiff.activity import flowing
from tcdsl.transforms.autodiff.arithmetic import add, choose, multiply, negate
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.rules import Guarded, chain, formulas


@dataclass(frozen=True)
class Tangent:
    guards: tuple[Expr, ...]
    value: Expr
    or_zero: Expr  # the tidiest way to write `guards ? value : 0`

    def times(self, factor: Expr) -> Expr:
        return Guarded(self.guards, multiply(self.value, factor)).or_zero


def tangent(root: Expr, names: Mapping[str, str], draft: Draft) -> Tangent | None:
    """`names` maps each varying tensor to its tangent. None if `root` does not vary."""
    found: dict[Expr, Tangent] = {}
    for node in flowing(root, names):
        match node:
            case Read(tensor, subscripts):
                read = draft.read(names[tensor], subscripts)
                result: Tangent | None = Tangent((), read, read)
            case Padded(default=default):
                result = _of_padded(node, found.get(default), names, draft)
            case Select(condition, then, otherwise):
                result = _either(condition, found.get(then), found.get(otherwise))
            case _:
                result = _of_operation(node, [found.get(operand) for operand in node.operands])
        if result:
            found[node] = result
    return found.get(root)


def _either(condition: Expr, then: Tangent | None, otherwise: Tangent | None) -> Tangent | None:
    or_zero = choose(condition, then.or_zero if then else ZERO, otherwise.or_zero if otherwise else ZERO)
    if then and otherwise:
        guarded = then.guards or otherwise.guards
        guards = (choose(condition, all_of(then.guards), all_of(otherwise.guards)),) if guarded else ()
        return Tangent(guards, choose(condition, then.value, otherwise.value), or_zero)
    arm = then or otherwise
    return arm and Tangent((condition if then else negation(condition), *arm.guards), arm.value, or_zero)


def _of_padded(node: Padded, default: Tangent | None, names: Mapping[str, str], draft: Draft) -> Tangent | None:
    inside = draft.is_inside(node)
    if node.tensor not in names:
        return _either(inside, None, default)
    read = draft.read(names[node.tensor], node.subscripts)
    either = _either(inside, Tangent((), read, read), default)
    assert either is not None
    or_zero = build.padded(read, default.or_zero if default else ZERO)
    return Tangent(either.guards, or_zero if default else read, or_zero)


def _of_operation(node: Expr, operands: Sequence[Tangent | None]) -> Tangent | None:
    along = zip(node.operands, operands, formulas(node), strict=True)
    parts = [part for x, seed, formula in along if seed and (part := _chained(node, formula, x, seed))]
    if len(parts) <= 1:
        return parts[0] if parts else None
    or_zero = reduce(add, [part.or_zero for part in parts])
    if all(part.guards == parts[0].guards for part in parts):
        return _guarded(parts[0].guards, reduce(add, [part.value for part in parts]))
    # As in `max(a, b)`, one operand or another is always taken.
    always = not all(part.guards for part in parts) or all(seed and not seed.guards for seed in operands)
    return Tangent(() if always else (any_of(all_of(part.guards) for part in parts),), or_zero, or_zero)


def _chained(node: Expr, formula: str, operand: Expr, seed: Tangent) -> Tangent | None:
    match node:
        case Cast(_, Type.FLOAT64 | Type.COMPLEX128) if seed.value.type is not node.type:
            return _guarded(seed.guards, build.cast(node.type, seed.value))
        case _ if formula == "g":
            return seed
        case _ if formula == "-g":
            return Tangent(seed.guards, negate(seed.value), negate(seed.or_zero))
        case Binary("*", left, right):
            forms = seed.value, seed.or_zero
            value, padded = (multiply(x, right) if operand is left else multiply(left, x) for x in forms)
            # Where zero padding meets an infinite factor, the product itself is NaN already.
            if isinstance(operand, Padded) and literal(operand.default) == 0:
                return Tangent(seed.guards, value, padded)
            return _guarded(seed.guards, value)
    part = chain(node, formula, seed.value)
    return _guarded(seed.guards + part.guards, part.value) if part else None


def _guarded(guards: tuple[Expr, ...], value: Expr) -> Tangent:
    return Tangent(guards, value, Guarded(guards, value).or_zero)
