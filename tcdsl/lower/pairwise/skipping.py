"""Find the *diagonals* of a region: guards in its row and column, beyond which no pair changes any result.

    Z(i) +=! exp((j <= i ? S(i, j) : -inf) - M(i))      ->      i - j >= 0, under the claim exp(-inf - M(i)) == 0

Beyond a diagonal each term is simplified until it is its reduction's identity. A step such as `0 * x -> 0` holds only
for finite data, and leaves a claim.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tcdsl.arith import fold
from tcdsl.arith.affine import Form, inequality, may_fail, simplify
from tcdsl.arith.logic import FALSE, TRUE, logical_not
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Binary, Call, Const, Expr, Reduction, Select, Unary, rewrite, walk
from tcdsl.lower.pairwise.claims import Claim, finite_claims, size
from tcdsl.lower.pairwise.masks import assuming, without_absolutes
from tcdsl.lower.pairwise.region import Kind, Member, Region

_MASKING = -1e4  # a constant as low as this is taken to be a mask, whose exponential is 0
_MAX_CANDIDATES = 16


@dataclass(frozen=True)
class Skipping:
    diagonals: tuple[Form, ...] = ()
    claims: tuple[Claim, ...] = ()
    doubts: Mapping[str, Expr] = field(default_factory=dict)  # for a member, a test of its Total that undoes all
    fills: Mapping[str, Expr] = field(default_factory=dict)  # what a stored table holds beyond the diagonals


def find_skipping(region: Region, arrays: Mapping[str, Array], may_claim: bool = True) -> Skipping:
    sinks = {member.nest.written: (member, _term(member.nest)) for member in region.of_kind(Kind.ACROSS, Kind.DOWN)}
    found = Skipping()
    for guard in list(dict.fromkeys(_candidates(region, [term for _, term in sinks.values()])))[:_MAX_CANDIDATES]:
        proof = _Proof(region, arrays, dict(found.doubts), dict(found.fills))
        is_idle = all(proof.is_idle(member, term, guard) for member, term in sinks.values())
        if is_idle and (may_claim or not (proof.claims or proof.doubts)):
            claims = tuple(dict.fromkeys([*found.claims, *proof.claims]))
            found = Skipping((*found.diagonals, guard), claims, proof.doubts, proof.fills)
    return found


def _term(nest: Nest) -> Expr:
    if nest.reduction is None:
        return without_absolutes(nest.result_with(nest.value))
    nest = nest.as_written()
    assert nest.reduction is not None
    return without_absolutes(fold.select(nest.taken, nest.value, nest.reduction.identity(nest.value.type)))


def _candidates(region: Region, terms: list[Expr]) -> Iterator[Form]:
    for form in filter(None, map(inequality, walk(*terms))):
        if region.is_a_diagonal(form):
            yield from (guard for guard in (form, -form - 1) if may_fail(guard, region.ranges))


@dataclass
class _Proof:
    region: Region
    arrays: Mapping[str, Array]
    doubts: dict[str, Expr]
    fills: dict[str, Expr]
    claims: list[Claim] = field(default_factory=list)

    def is_idle(self, member: Member, term: Expr, guard: Form) -> bool:
        """Whether the term adds nothing where the guard fails. What that leaves as it was needs no second look."""
        nest, unchanged = member.nest, set(walk(term))
        term = assuming(term, -guard - 1, nest.ranges)
        term = rewrite(term, lambda node: node if node in unchanged else self._simpler(nest, node))
        if not isinstance(term, Const):
            return False
        if nest.reduction is None:
            return self.fills.setdefault(nest.written, term) is term
        if term.value == nest.reduction.identity(term.type).value:
            return True
        if member.kind is Kind.ACROSS and nest.reduction is Reduction.MAX and _is_a_mask(term):
            is_lower = logical_not(fold.binary(">=", Total(term.type), term))
            self.doubts[nest.written] = fold.either(self.doubts.get(nest.written, FALSE), is_lower)
            return True
        return False

    def _simpler(self, nest: Nest, node: Expr) -> Expr:
        def given(test: Expr, value: Expr) -> Expr:
            self.claims.append(Claim.of(test, nest.extents))
            return value

        def if_finite(operand: Expr, value: Expr, may_sink: bool = False) -> Expr:
            claims = finite_claims(operand, nest.extents, self.region, self.arrays, may_sink)
            self.claims += claims or ()
            return node if claims is None else value

        zero, is_cheap = fold.zero(node.type), self.region.is_one_sided
        match node:
            case Select(test, then, otherwise):
                return fold.select(test, then, otherwise)
            case Binary("&&" | "||") | Unary("!"):
                return simplify(node, nest.ranges)
            case Call("isnan", (Const(value),)):
                return TRUE if math.isnan(value) else FALSE
            case Call("exp" | "exp2", (power,)) if is_cheap(power) and any(map(_is_a_mask, walk(power))):
                return given(fold.binary("==", node, zero), zero)
            case _ if node.operands and all(isinstance(operand, Const) for operand in node.operands):
                return fold.folded(node)
            case Binary("+" | "-", other, Const(0)) | Binary("+", Const(0), other):
                return other
            case Binary("*", Const(0), other) | Binary("*", other, Const(0)):
                return if_finite(other, zero)
            case Binary("/", Const(0), divisor) if node.type.is_float and is_cheap(divisor):
                return given(fold.binary(">", size(divisor), zero), zero)
            case Binary("+", a, b) if not is_cheap(node) and (sunk := next(filter(_is_sunk, (a, b)), None)):
                return if_finite(b if sunk is a else a, sunk, may_sink=True)
            case Binary("-", left, right) if not is_cheap(node) and _is_sunk(left):
                return if_finite(right, left)
            case Binary("*" | "/", left, Const(factor)) if _is_sunk(left) and 0 < factor < math.inf:
                return left
            case Binary("==", left, right) if is_cheap(node) and (_is_a_mask(left) or _is_a_mask(right)):
                return given(logical_not(node), FALSE)
        return node


def _is_a_mask(node: Expr) -> bool:
    return isinstance(node, Const) and node.type.is_float and node.value <= _MASKING


def _is_sunk(node: Expr) -> bool:
    return isinstance(node, Const) and node.value == -math.inf
