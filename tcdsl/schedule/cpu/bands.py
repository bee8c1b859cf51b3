"""How far guards let a reduced index run, for the cost models.

i in 0:1000, k in 0:1000, if 0 <= i - k < 8      ->      k takes 8 values for one i, and 11 for four
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tcdsl.arith.affine import Form, Ranges, coefficients, interval, is_linear
from tcdsl.arith.extents import limits, most, typical
from tcdsl.ir.nests.nest import FlatNest, TypicalNest

_MAX_COUNTED = 20_000


def banded_indices(nest: TypicalNest) -> set[str]:
    """The reduced indices that guards confine to a narrow, moving stretch."""
    signs = {(index, step > 0) for guard in nest.guards for index, step in coefficients(guard).items()}
    bounded = [index for index in nest.reduced if {(index, True), (index, False)} <= signs]
    return {index for index in bounded if 2 * trips(nest, nest.ranges, index, lambda _: 0) <= nest.extents[index]}


def parallel_guards(guards: Iterable[Form]) -> list[list[Form]]:
    """The guards, with those together that bound the same sum of indices."""
    bands: list[list[Form]] = []
    for guard in guards:
        band = next((band for band in bands if band[0].terms in (guard.terms, (-guard).terms)), None)
        if band is None:
            bands.append([guard])
        else:
            band.append(guard)
    return bands


def live_share(nest: TypicalNest, band: Sequence[Form]) -> float:
    """The share of the points that pass linear, parallel guards; 1 if there are too many to count."""
    steps = coefficients(band[0])
    if math.prod(nest.extents[index] for index in steps) > _MAX_COUNTED:
        return 1.0
    sums = np.zeros(1)
    for index, step in steps.items():
        sums = np.add.outer(sums, np.arange(nest.extents[index]) * float(step)).ravel()
    passes = [(sums if guard.terms == band[0].terms else -sums) + typical(guard.constant) >= 0 for guard in band]
    return float(np.all(passes, axis=0).mean())


def trips(nest: TypicalNest, ranges: Ranges, index: str, span: Callable[[str], Any]) -> Any:
    """The values of `index` for a box in the middle of the nest, which reaches `span` along the others.

    Spans, and so the result, may be numbers or arrays.
    """
    start, stop = 0, nest.extents[index]
    for guard in filter(is_linear, nest.guards):
        steps = coefficients(guard)
        if step := steps.pop(index, 0):
            slack = (
                typical(guard.constant)
                + sum(c * sum(limits(ranges[i])) + abs(c) * span(i) for i, c in steps.items()) / 2
            )
            if step > 0:
                start = np.maximum(start, -slack / step)
            else:
                stop = np.minimum(stop, slack / -step + 1)
    return np.maximum(stop - start, 1)


def most_trips(nest: FlatNest, index: str) -> int:
    """A bound on the values of `index` at any one point of the others, which may be far more than in the middle."""
    steps = [(guard, coefficients(guard).get(index, 0)) for guard in nest.guards if is_linear(guard)]
    widths = [
        most(interval(start * -fall + stop * rise, nest.ranges)[1]) // (rise * -fall) + 1
        for (start, rise), (stop, fall) in itertools.permutations(steps, 2)
        if rise > 0 > fall
    ]
    return min([most(nest.extents[index]), *widths])
