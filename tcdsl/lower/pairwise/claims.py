"""A *claim* is a test of data that a faster form relies on. The kernel checks it, and runs the plain form if it fails.

magnitude_below(Q(i, e) * K(j, e))      ->      the claims abs(Q(i, e)) <= 2^60 and abs(K(j, e)) <= 2^60
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tcdsl.arith import fold
from tcdsl.arith.affine import indices_of
from tcdsl.arith.extents import Extent, most
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.nests.nest import whole_array
from tcdsl.ir.nests.program import fresh_name
from tcdsl.ir.tensor.nodes import (
    Binary,
    Call,
    Cast,
    Const,
    Expr,
    Padded,
    Read,
    Reduction,
    Select,
    Unary,
    Var,
    substitute,
)
from tcdsl.ir.types import Type
from tcdsl.lower.pairwise.region import Region

_LIMITS = (60, 40, 30, 24, 16)  # exponents of 2 to hold the operands to; the first that rules out overflow is taken
_OVERFLOW = 126
_AT_MOST_ONE = frozenset({"tanh", "sigmoid", "sin", "cos", "erf", "sign"})
_AT_MOST_AN_ARGUMENT = frozenset({"abs", "fabs", "min", "max", "fmin", "fmax"})


@dataclass(frozen=True)
class Claim:
    test: Expr
    extents: tuple[tuple[str, Extent], ...]  # it holds at all their points

    @staticmethod
    def of(test: Expr, extents: Mapping[str, Extent]) -> Claim:
        return Claim(test, tuple(item for item in extents.items() if item[0] in indices_of(test)))


def size(value: Expr) -> Expr:
    return Call("abs", (value,), value.type)


def is_finite(value: Expr) -> Expr:
    return fold.binary("<", size(value), Const(math.inf, value.type))


def finite_claims(
    value: Expr, extents: Mapping[str, Extent], region: Region, arrays: Mapping[str, Array], may_sink: bool = False
) -> list[Claim] | None:
    """Claims that are cheap to check, under which the value is finite, or with `may_sink` possibly -inf."""
    if isinstance(value, Const):
        return [] if math.isfinite(value.value) or (may_sink and value.value < 0) else None
    if not value.type.is_float:
        return []
    if region.is_one_sided(value):
        return [
            Claim.of(fold.binary("<", value, Const(math.inf, value.type)) if may_sink else is_finite(value), extents)
        ]
    for limit in _LIMITS:
        magnitudes = _Magnitudes(region, arrays, limit)
        if magnitudes.of(value, extents, may_sink) < math.inf:
            return magnitudes.claims
    return None


class _Magnitudes:
    """Exponents of 2 that values stay below, if all that depends on just a row or a column stays below 2^`limit`."""

    def __init__(self, region: Region, arrays: Mapping[str, Array], limit: int) -> None:
        self.region, self.arrays, self.limit = region, arrays, limit
        self.claims: list[Claim] = []
        self._known: dict[object, float] = {}

    def of(self, value: Expr, extents: Mapping[str, Extent], may_sink: bool = False) -> float:
        if (key := (value, tuple(extents.items()), may_sink)) not in self._known:
            found = self._of(value, extents, may_sink)
            self._known[key] = found if found <= _OVERFLOW else math.inf
        return self._known[key]

    def _of(self, value: Expr, extents: Mapping[str, Extent], may_sink: bool) -> float:
        if isinstance(value, Const):
            if may_sink and value.value < 0:
                return 0
            return math.log2(max(1, abs(value.value))) if math.isfinite(value.value) else math.inf
        if not value.type.is_float:
            return 52 if value.type is Type.INDEX else value.type.bits  # index arithmetic is exact below that
        if value.type is Type.FLOAT16 and not isinstance(value, Read):
            return math.inf
        if self.region.is_one_sided(value):
            return self._claimed(value, extents, may_sink)
        match value:
            case Read(name) if member := self.region.writers.get(name):
                nest = member.nest.as_written()
                terms = math.prod(most(nest.extents[index]) for index in nest.reduced)
                is_bounded = nest.reduction is Reduction.SUM
                return self.of(nest.value, nest.extents) + math.log2(max(1, terms)) + 1 if is_bounded else math.inf
            case Read(name) | Padded(name):
                cell, whole = self._whole(name)
                inside = self._claimed(cell, whole, may_sink) if cell.type.is_float else cell.type.bits
                return max(inside, self.of(value.default, extents, may_sink)) if isinstance(value, Padded) else inside
            case Binary("+" | "-" as op, left, right):
                return max(self.of(left, extents, may_sink), self.of(right, extents, may_sink and op == "+")) + 1
            case Binary("*", left, right):
                return self.of(left, extents) + self.of(right, extents)
            case Binary("/", left, Const(divisor)) if abs(divisor) > 0:
                return self.of(left, extents) + max(0, -math.log2(abs(divisor)))
            case Binary("/", left, right) if self.region.is_one_sided(right):
                self.claims.append(
                    Claim.of(fold.binary(">=", size(right), Const(2.0**-self.limit, value.type)), extents)
                )
                return self.of(left, extents) + self.limit
            case Cast(operand):
                return self.of(operand, extents, may_sink)
            case Unary("-", operand):
                return self.of(operand, extents)
            case Select(_, then, otherwise):
                return max(self.of(then, extents, may_sink), self.of(otherwise, extents, may_sink))
            case Call(function, (operand,)) if function in _AT_MOST_ONE:
                return 0 if self.of(operand, extents) < math.inf else math.inf
            case Call("exp" | "exp2", (power,)):  # its true value is finite, whether or not a float can hold it
                return 0 if self.of(power, extents, may_sink=True) < math.inf else math.inf
            case Call(function, operands) if function in _AT_MOST_AN_ARGUMENT:
                return max(self.of(operand, extents) for operand in operands)
        return math.inf

    def _whole(self, name: str) -> tuple[Expr, dict[str, Extent]]:
        """All of an array, by indices that no check takes for the region's."""
        cell, extents = whole_array(self.arrays[name])
        names = {index: fresh_name(index, self.region.extents) for index in extents}
        return substitute(cell, {i: Var(new) for i, new in names.items()}), {names[i]: n for i, n in extents.items()}

    def _claimed(self, value: Expr, extents: Mapping[str, Extent], may_sink: bool) -> int:
        value = fold.cast(value, value.type.arithmetic)
        test = fold.binary("<=", value if may_sink else size(value), Const(2.0**self.limit, value.type))
        self.claims.append(Claim.of(test, extents))
        return self.limit
