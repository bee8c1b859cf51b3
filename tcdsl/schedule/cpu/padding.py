"""Skip the terms of a sum whose factor is a padding zero.

Y(i) +=! (X(i + k - 1) ?? 0) * W(k)      ->      Y(i) +=! X(i + k - 1) * W(k) where if 0 <= i + k - 1 < N

The two differ only if W is not finite. Each element of W also meets one of X, so then some total is not finite
either, and the kernel runs the first form after all.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tcdsl.arith.affine import Affine, Form, coefficients, indices_of, interval, is_linear
from tcdsl.arith.logic import TRUE
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.values import Element, converted
from tcdsl.ir.tensor.nodes import Binary, Const, Reduction, Var
from tcdsl.schedule.common.operands import is_update, operands
from tcdsl.schedule.cpu.bands import live_share, parallel_guards
from tcdsl.support.thresholds import Thresholds

_MIN_SAVING = 0.015


def without_padding(nest: FlatNest, thresholds: Thresholds) -> FlatNest | None:
    """The nest with guards in place of a factor's padding, if that saves work."""
    value = nest.value
    is_product = nest.reduction is Reduction.SUM and isinstance(value, Binary) and value.op == "*"
    if not is_product or not value.type.is_float or nest.guards or nest.condition is not TRUE or is_update(nest):
        return None
    if math.prod(nest.extents[index] for index in nest.reduced) < thresholds.padding_min_terms:
        return None
    for factor, other in (value.operands, value.operands[::-1]):
        for source in operands(nest, value):
            fill = source.element.fill
            if source.expr is not factor or not isinstance(fill, Const) or fill.value != 0:
                continue
            bands = parallel_guards(source.bounds)
            own = [coefficients(band[0]).keys() - indices_of(other) for band in bands]
            if (
                all(map(is_linear, source.bounds))
                and sum(map(len, own)) == len(set().union(*own))
                and all(_is_met(nest, band, free) for band, free in zip(bands, own, strict=True))
                and math.prod(live_share(nest, band) for band in bands) <= 1 - _MIN_SAVING
            ):
                old = source.element
                plain = converted(Element(old.array, old.offset, old.bounds, None, old.type), factor.type)
                return replace(nest, value=Binary("*", plain, other, value.type), guards=tuple(source.bounds))
    return None


def _is_met(nest: FlatNest, band: list[Form], free: set[str]) -> bool:
    """Whether, for any values of the other indices, some values of the `free` ones pass the band's guards."""
    for guard in band:
        moving: Form = Affine({Var(index): guard[Var(index)] for index in free})
        if interval(moving, nest.ranges)[1] + interval(guard - moving, nest.ranges)[0] < 0:
            return False
    if len(band) == 1:
        return True
    width = (band[0] + band[1]).constant + 1
    return len(band) == 2 and all(abs(band[0][Var(index)]) <= width for index in free)
