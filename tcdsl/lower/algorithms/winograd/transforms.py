"""The linear maps of Winograd's F(m, 3), which gets m outputs of a filter of 3 taps from m + 2 products.

    outputs = from_points(to_points(taps) * image_to_points(image))
    F(2, 3)   taps g0, g1, g2   ->   g0, (g0 + g2) + g1, (g0 + g2) - g1, g2

A filter's gradient has the same three maps, with the roles of taps and outputs exchanged. The *points* at which
polynomials are evaluated are 0, pairs `p` and `-p`, and infinity. A pair shares its even and its odd part.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from tcdsl.ir.tensor.nodes import Binary, Call, Const, Expr

TAPS = 3

_Weight = Fraction | int


class _Scaled(NamedTuple):
    weight: _Weight
    value: Expr


@dataclass(frozen=True)
class Algorithm:
    pairs: tuple[Fraction, ...]

    @property
    def points(self) -> int:
        return 2 * len(self.pairs) + 2

    @property
    def outputs(self) -> int:
        return self.points - TAPS + 1

    def image_to_points(self, image: Sequence[Expr]) -> list[Expr]:
        """Each point's row is the polynomial whose roots are the other points."""
        rows = [_with_roots(other for other in self._finite if other != point) for point in (0, *self.pairs)]
        at_zero, *halves = ([*map(_Scaled, row, image)] for row in rows)
        at_infinity = [*map(_Scaled, _with_roots(self._finite), image)]
        pairs = (value for terms in halves for value in _both_signs(terms))
        return [_sum(at_zero), *pairs, _sum(at_infinity)]

    def to_points(self, values: Sequence[Expr], are_taps: bool) -> list[Expr]:
        """The polynomial with these coefficients at each point."""
        at_zero, *scales = self._scales(are_taps)
        halves = (
            [_Scaled(scale * point**power, value) for power, value in enumerate(values)]
            for point, scale in zip(self.pairs, scales, strict=True)
        )
        return [_sum([_Scaled(at_zero, values[0])]), *(x for terms in halves for x in _both_signs(terms)), values[-1]]

    def from_points(self, values: Sequence[Expr], to_taps: bool) -> list[Expr]:
        """The transpose of `to_points`."""
        at_zero, *scales = self._scales(to_taps)
        count, pairs = TAPS if to_taps else self.outputs, [*zip(values[1:-1:2], values[2:-1:2], strict=True)]
        results = []
        for power in range(count):
            terms = [
                _Scaled(scale * point**power, Binary("-" if power % 2 else "+", plus, minus, plus.type))
                for point, scale, (plus, minus) in zip(self.pairs, scales, pairs, strict=True)
            ]
            ends = [_Scaled(at_zero * (power == 0), values[0]), _Scaled(int(power == count - 1), values[-1])]
            results.append(_sum([*ends, *terms]))
        return results

    @property
    def _finite(self) -> list[Fraction]:
        return [Fraction(0), *(sign * point for point in self.pairs for sign in (1, -1))]

    def _scales(self, for_taps: bool) -> list[_Weight]:
        """Interpolation's divisors go with the outputs, as the taps' map sets the pace where there are few tiles."""
        points = [Fraction(0), *self.pairs]
        divisors = (math.prod((p - q for q in self._finite if q != p), start=Fraction(1)) for p in points)
        return [1 if for_taps else 1 / divisor for divisor in divisors]


F2 = Algorithm((Fraction(1),))
F4 = Algorithm((Fraction(3, 4), Fraction(3, 2)))  # in two dimensions, a fifth of the error of the usual 1 and 2


def _with_roots(roots: Iterable[Fraction]) -> list[Fraction]:
    """The coefficients of a polynomial, the constant first."""
    product = [Fraction(1)]
    for root in roots:
        product = [
            lower - root * same for lower, same in zip([Fraction(0), *product], [*product, Fraction(0)], strict=True)
        ]
    return product


def _both_signs(terms: Sequence[_Scaled]) -> list[Expr]:
    """Their sum, and their sum with every second one negated."""
    even, odd = _factored(terms[::2]), _factored(terms[1::2])
    return [_sum([even, odd]), _sum([even, _Scaled(-odd.weight, odd.value)])]


def _factored(terms: Sequence[_Scaled]) -> _Scaled:
    """Their sum, with one weight left outside if that saves a multiplication."""
    terms = [term for term in terms if term.weight]
    common = 1 if any(term.weight == 1 for term in terms) else terms[-1].weight
    return _Scaled(common, _sum([_Scaled(Fraction(term.weight) / common, term.value) for term in terms]))


def _sum(terms: Sequence[_Scaled]) -> Expr:
    (weight, first), *rest = sorted((term for term in terms if term.weight), key=lambda term: term.weight != 1)
    start = first if weight == 1 else Binary("*", Const(float(weight), first.type), first, first.type)
    return functools.reduce(_added, rest, start)


def _added(total: Expr, term: _Scaled) -> Expr:
    if abs(term.weight) == 1:
        return Binary("+" if term.weight > 0 else "-", total, term.value, total.type)
    return Call("muladd", (Const(float(term.weight), total.type), term.value, total), total.type)
