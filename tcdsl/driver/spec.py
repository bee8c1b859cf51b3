"""A stand-in for an array, for compiling without data.

tcdsl.compile(f, Spec((8, 64), "float32"))
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcdsl.ir.dtypes import STORED_TYPES, dtype_of, type_of
from tcdsl.ir.types import Type
from tcdsl.support.errors import ArgumentError, ShapeError


@dataclass(frozen=True, init=False)
class Spec:
    """The shape and type of a row-major array. `dtype` is a NumPy dtype or its name."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: int | Iterable[int], dtype: Any) -> None:
        object.__setattr__(self, "shape", _shape(shape))
        object.__setattr__(self, "dtype", _dtype(dtype))


def _shape(shape: int | Iterable[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise ArgumentError(f"{shape!r} is not a shape", hint="give a tuple of integers") from None
    if any(size < 0 for size in sizes):
        raise ShapeError(f"the shape {sizes} has a negative size", hint="a size must be 0 or more")
    return sizes


def _dtype(dtype: Any) -> np.dtype[Any]:
    type: Type | None = STORED_TYPES.get(dtype) if isinstance(dtype, str) else None
    if type is None and dtype is not None:
        try:
            type = type_of(np.dtype(dtype))
        except (TypeError, ValueError, SyntaxError):
            type = None
    if type is None:
        raise ArgumentError(f"{dtype!r} is not an element type", hint=f"use one of {', '.join(STORED_TYPES)}")
    return dtype_of(type)
