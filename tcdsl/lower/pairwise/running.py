"""Let a sum use a row's maximum, or its sum of exponentials, before the last column has been seen.

    M(i) max=! S(i, j)      O(i, f) +=! exp(S(i, j) - M(i)) * V(j, f)
    ->  for each block of columns:   now = M so far      O = O * exp(before - now) + sum of exp(S - now) * V

A *statistic* is such a value of a row. It may *shift* an exponential, or *scale* a term. Either way it changes all
terms of the row alike, so that one *ratio* brings the total so far up to date.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tcdsl.arith import fold
from tcdsl.arith.affine import indices_of
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.values import Total
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Const, Expr, Read, Reduction, Select, Unary, reads, rewrite, walk
from tcdsl.ir.types import Type
from tcdsl.lower.common.parts import replace_outermost
from tcdsl.lower.pairwise.region import Kind, MisfitError, Region

_EXTREMES = (Reduction.MAX, Reduction.MIN)
_GREATEST = {Type.FLOAT32: float.fromhex("0x1.fffffep127"), Type.FLOAT64: float.fromhex("0x1.fffffffffffffp1023")}


@dataclass(frozen=True, eq=False)
class Earlier(Expr):
    """In a ratio: a statistic as it was for the previous block."""

    statistic: Expr

    @property
    def type(self) -> Type:  # type: ignore[override]
        return self.statistic.type


@dataclass(frozen=True)
class Running:
    is_scale: Mapping[Expr, bool]  # for each statistic
    ratios: Mapping[str, Expr]  # of the members that use one


def find_running(region: Region) -> Running | None:
    """None unless this lets one trip along the columns do all."""
    finder = _Finder(region)
    try:
        ratios = {m.nest.written: finder.ratio_of(m.nest, m.kind) for m in region.members if m.kind is not Kind.ROW}
    except MisfitError:
        return None
    return Running(finder.is_scale, {name: r for name, r in ratios.items() if r}) if finder.is_scale else None


def has_unit_weights(nest: Nest, region: Region) -> bool:
    """Whether a factor is `exp(x - top)`, where `top` is the maximum of that very `x`. Some may be dropped."""

    def is_a_weight(factor: Expr) -> bool:
        match factor:
            case Binary("*", weight, Cast(flag)) if flag.type is Type.BOOL:
                return is_a_weight(weight)
            case Call("exp", (Binary("-", x, Select(Binary("==", top, Const(bound)), _, same)),)) if top is same:
                return bound == -math.inf and is_the_maximum(top, x)
            case Call("exp", (Binary("-", x, top),)):
                return is_the_maximum(top, x)
        return False

    def is_the_maximum(top: Expr, x: Expr) -> bool:
        source = region.writers[top.tensor].nest if isinstance(top, Read) and top.tensor in region.writers else None
        is_bare = source is not None and source.reduction is Reduction.MAX and isinstance(source.result, Total)
        return source is not None and is_bare and source.value is x and source.taken is nest.taken

    return isinstance(nest.value, Binary) and nest.value.op == "*" and any(map(is_a_weight, nest.value.operands))


def so_far(statistic: Expr, region: Region, totals: Mapping[str, Expr], is_scale: bool) -> Expr:
    """Its value from the members' totals so far. Where these have no term yet, it is still safe to use."""

    def rule(node: Expr) -> Expr:
        if not (isinstance(node, Read) and (member := region.writers.get(node.tensor))):
            return node
        nest = member.nest
        total = totals[node.tensor] if nest.reduction else nest.value
        if nest.reduction in _EXTREMES:
            total = _clamped(total)
        return rewrite(finished_with(nest, total), rule)

    value = rewrite(statistic, rule)
    if is_scale:
        is_empty = fold.either(fold.binary("==", value, fold.zero(value.type)), Call("isinf", (value,), Type.BOOL))
        return fold.select(is_empty, Const(1.0, value.type), value)
    return _clamped(value)


def finished_with(nest: Nest, total: Expr) -> Expr:
    """The nest's result, if its Estimate holds."""
    return nest.result_with(with_total(nest.estimate.value, total) if nest.estimate else total)


def with_total(expr: Expr, total: Expr) -> Expr:
    return rewrite(expr, lambda node: total if isinstance(node, Total) else node)


def _clamped(value: Expr) -> Expr:
    greatest = _GREATEST[value.type]
    above = Call("max", (value, Const(-greatest, value.type)), value.type)
    return Call("min", (above, Const(greatest, value.type)), value.type)


class _Finder:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.results = {member.nest.written: member.nest for member in region.of_kind(Kind.ACROSS, Kind.ROW)}
        self.is_scale: dict[Expr, bool] = {}
        self._written = set(walk(*(member.nest.as_written().value for member in region.members)))
        self._ratios: dict[Expr, Expr | None] = {}

    def _moves(self, *roots: Expr) -> bool:
        return any(read.tensor in self.results for read in reads(*roots))

    def ratio_of(self, nest: Nest, kind: Kind) -> Expr | None:
        if self._moves(nest.taken) or (kind is Kind.PAIR and self._moves(*nest.inputs)):
            raise MisfitError
        if self._moves(nest.value) and not (kind is Kind.ACROSS and nest.is_float_sum):
            raise MisfitError
        return self._ratio(nest.value)

    def _ratio(self, value: Expr) -> Expr | None:
        """What the value is multiplied by when the statistics move on; None for 1."""
        if value not in self._ratios:
            self._ratios[value] = self._new_ratio(value) if self._moves(value) else None
        return self._ratios[value]

    def _new_ratio(self, value: Expr) -> Expr | None:
        match value:
            case Call("exp" | "exp2" as function, (power,)) if self.region.column in indices_of(power):
                return Call(function, (self._shift(power, power),), value.type)
            case Read(name) if _is_an_inverse(self.results[name]):
                self._admit_scale(value)
                return Binary("/", value, Earlier(value), value.type)
            case Binary("*", left, right):
                return _product(self._ratio(left), self._ratio(right))
            case Binary("/", left, right) if not self._moves(right):
                return self._ratio(left)
            case Binary("/", left, right):
                self._admit_scale(right)
                return _product(self._ratio(left), Binary("/", Earlier(right), right, value.type))
            case Unary("-", operand):
                return self._ratio(operand)
            case Cast(operand) if fold.holds(value.type, operand.type) and (ratio := self._ratio(operand)):
                return Cast(ratio, value.type)
            case Select(_, Const(doubt), otherwise) if math.isnan(doubt) and value not in self._written:
                return self._ratio(otherwise)  # an Estimate's test for underflow, whose NaN only sets off the rerun
            case Select(test, Const(0), other) | Select(test, other, Const(0)) if not self._moves(test):
                return self._ratio(other)
            case Binary("+" | "-", left, right) if self._ratio(left) is self._ratio(right):
                return self._ratio(left)
        raise MisfitError

    def _shift(self, part: Expr, power: Expr) -> Expr:
        """How much a part of an exponential's argument changes."""
        if self._is_of_a_row(part):
            self._admit_shift(part, power)
            return Binary("-", part, Earlier(part), part.type)
        match part:
            case Binary("+" | "-", left, right) if not self._moves(right):
                return self._shift(left, power)
            case Binary("+", left, right) if not self._moves(left):
                return self._shift(right, power)
            case Binary("-", left, right) if not self._moves(left):
                return Unary("-", self._shift(right, power), part.type)
            case Binary("-" | "+" as op, left, right):
                return Binary(op, self._shift(left, power), self._shift(right, power), part.type)
            case Binary("*" | "/" as op, left, right) if self._is_of_a_row(right) and not self._moves(right):
                return Binary(op, self._shift(left, power), right, part.type)
            case Binary("*", left, right) if self._is_of_a_row(left) and not self._moves(left):
                return Binary("*", left, self._shift(right, power), part.type)
        raise MisfitError

    def _is_of_a_row(self, value: Expr) -> bool:
        return indices_of(value) <= self.region.extents.keys() - {self.region.column}

    def _sources(self, statistic: Expr) -> list[Nest]:
        """The reductions that it follows from."""
        if not self._is_of_a_row(statistic) or statistic.type not in _GREATEST:
            raise MisfitError
        found = []
        for nest in [self.results[read.tensor] for read in reads(statistic) if read.tensor in self.results]:
            is_of_a_row = nest.value.type in _GREATEST and self._is_of_a_row(nest.target)
            if not is_of_a_row or not (
                self.region.column in nest.reduced or (not nest.reduction and nest.always_stores)
            ):
                raise MisfitError
            finishing = finished_with(nest, fold.zero(nest.value.type) if nest.reduction else nest.value)
            found += [nest] if nest.reduction else []
            found += [other for read in reads(finishing) if self._moves(read) for other in self._sources(read)]
        return found

    def _admit_shift(self, statistic: Expr, power: Expr) -> None:
        """It must come from the extreme of the very terms that it shifts, or a ratio could vanish while they matter."""
        for nest in self._sources(statistic):
            rest = replace_outermost(_unmasked(power), {_unmasked(nest.value): fold.zero(nest.value.type)})
            if nest.reduction in _EXTREMES and self.region.column not in indices_of(rest):
                return self._admit(statistic, is_scale=False)
        raise MisfitError

    def _admit_scale(self, statistic: Expr) -> None:
        """Only a sum of exponentials is sure to grow."""
        for nest in self._sources(statistic):
            calls = [node.function for node in walk(nest.value) if isinstance(node, Call)]
            if nest.reduction is not Reduction.SUM or not {"exp", "exp2"}.intersection(calls):
                raise MisfitError
        self._admit(statistic, is_scale=True)

    def _admit(self, statistic: Expr, is_scale: bool) -> None:
        if self.is_scale.setdefault(statistic, is_scale) != is_scale:
            raise MisfitError


def _is_an_inverse(nest: Nest) -> bool:
    result = nest.result if nest.reduction else nest.result_with(nest.value)
    return isinstance(result, Binary) and result.op == "/" and isinstance(result.left, Const)


def _product(left: Expr | None, right: Expr | None) -> Expr | None:
    return Binary("*", left, right, left.type) if left and right else left or right


def _unmasked(value: Expr) -> Expr:
    def rule(node: Expr) -> Expr:
        match node:
            case Select(_, Const(mask), other) | Select(_, other, Const(mask)) if math.isinf(mask):
                return other
        return node

    return rewrite(value, rule)
