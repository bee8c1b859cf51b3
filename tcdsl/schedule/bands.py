"""How far guards let a reduced index run, for the cost models.

i in 0:1000, k in 0:1000, if 0 <= i - k < 8      ->      k takes 8 values for one i, and 11 for four
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tcdsl.ir.affine import Ranges, coefficients, is_linear
from tcdsl.ir.nest import Nest


def banded_indices(nest: Nest) -> set[str]:
    """The reduced indices that guards bound on both sides."""
    signs = {(index, step > 0) for guard in nest.guards for index, step in coefficients(guard).items()}
    return {index for index in nest.reduced if {(index, True), (index, False)} <= signs}


def trips(nest: Nest, ranges: Ranges, index: str, span: Callable[[str], Any]) -> Any:
    """The values of `index` for a box in the middle of the nest, which reaches `span` along the others.

    Spans, and so the result, may be numbers or arrays.
    """
    start, stop = 0, nest.extents[index]
    for guard in filter(is_linear, nest.guards):
        steps = coefficients(guard)
        if step := steps.pop(index, 0):
            slack = guard.constant + sum(c * sum(ranges[i]) + abs(c) * span(i) for i, c in steps.items()) / 2
            if step > 0:
                start = np.maximum(start, -slack / step)
            else:
                stop = np.minimum(stop, slack / -step + 1)
    return np.maximum(stop - start, 1)
