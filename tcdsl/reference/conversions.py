"""How the interpreter holds the values of each type, and converts between them.

cast(np.array([-1.5, 300.0, np.nan]), Type.UINT8)   ->  [0, 255, 0]
"""

from __future__ import annotations

import numpy as np

from tcdsl.ir.dtypes import NDArray, dtype_of
from tcdsl.ir.types import Type


def convert(values: NDArray, type: Type) -> NDArray:
    """The implicit conversion of an operand. Half types are held in float32, unrounded."""
    return cast(values, type.arithmetic if type.is_float else type)


def cast(values: NDArray, type: Type) -> NDArray:
    """What a tensor of `type` stores for `values`: floats round, integers wrap."""
    if values.dtype.kind == "f" and type.is_integer:
        return _saturate(values.astype(np.float64), type)
    return values.astype(dtype_of(type), copy=False)


def _saturate(values: NDArray, type: Type) -> NDArray:
    least, greatest = type.limits
    # Unlike `greatest`, `greatest + 1` is a power of two and so exact as a float.
    below, above = values < float(least), values >= float(greatest + 1)
    result = np.where(below | above | np.isnan(values), 0, values).astype(dtype_of(type))
    result[below] = least
    result[above] = greatest
    return result
