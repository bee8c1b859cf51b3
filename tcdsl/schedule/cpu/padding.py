"""Skip the terms of a sum whose factor is a padding zero.

Y(i) +=! (X(i + k - 1) ?? 0) * W(k)      ->      Y(i) +=! X(i + k - 1) * W(k) where if 0 <= i + k - 1 < N

The two differ only if W is not finite. Each element of W also meets one of X, so then some total is not finite
either, and the kernel runs the first form after all.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tcdsl.arith.affine import Affine, Form, coefficients, indices_of, interval, is_linear
from tcdsl.arith.extents import Extent, is_nonnegative, typical
from tcdsl.arith.logic import TRUE
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.values import Element, converted
from tcdsl.ir.tensor.nodes import Binary, Const, Reduction, Var
from tcdsl.schedule.common.operands import is_update, operands
from tcdsl.schedule.common.typical import typical_nest
from tcdsl.schedule.cpu.bands import live_share, parallel_guards
from tcdsl.support.thresholds import Thresholds

_MIN_SAVING = 0.015


@dataclass(frozen=True)
class Exact:
    """What a nest stands for. It runs after all if a total is not finite, or at sizes where a condition is below 0."""

    nest: FlatNest
    conditions: tuple[Extent, ...] = ()


def without_padding(nest: FlatNest, thresholds: Thresholds) -> tuple[FlatNest, Exact] | None:
    """The nest with guards in place of a factor's padding, if that saves work."""
    value = nest.value
    is_product = nest.reduction is Reduction.SUM and isinstance(value, Binary) and value.op == "*"
    if not is_product or not value.type.is_float or nest.guards or nest.condition is not TRUE or is_update(nest):
        return None
    if nest.count(nest.reduced) < thresholds.padding_min_terms:
        return None
    for factor, other in (value.operands, value.operands[::-1]):
        for source in operands(nest, value):
            fill = source.element.fill
            if source.expr is not factor or not isinstance(fill, Const) or fill.value != 0:
                continue
            bands = parallel_guards(source.bounds)
            own = [coefficients(band[0]).keys() - indices_of(other) for band in bands]
            if not all(map(is_linear, source.bounds)) or sum(map(len, own)) != len(set().union(*own)):
                continue
            margins = [m for band, free in zip(bands, own, strict=True) for m in _margins(nest, band, free)]
            shares = (live_share(typical_nest(nest), band) for band in bands)
            if all(typical(margin) >= 0 for margin in margins) and math.prod(shares) <= 1 - _MIN_SAVING:
                old = source.element
                plain = converted(Element(old.array, old.offset, old.bounds, None, old.type), factor.type)
                lean = replace(nest, value=Binary("*", plain, other, value.type), guards=tuple(source.bounds))
                return lean, Exact(nest, tuple(margin for margin in margins if not is_nonnegative(margin)))
    return None


def _margins(nest: FlatNest, band: list[Form], free: set[str]) -> Iterator[Extent]:
    """All are 0 or more if, for any values of the other indices, some values of the `free` ones pass the band."""
    for guard in band:
        moving: Form = Affine({Var(index): guard[Var(index)] for index in free})
        yield interval(moving, nest.ranges)[1] + interval(guard - moving, nest.ranges)[0]
    yield 2 - len(band)
    if len(band) == 2:
        yield from ((band[0] + band[1]).constant + 1 - abs(band[0][Var(index)]) for index in free)
