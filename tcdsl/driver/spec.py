"""Stand-ins for an array and for a size, for compiling without data.

tcdsl.compile(f, Spec((8, 64), "float32"))
tcdsl.compile(f, Spec((Dynamic(8), 64), "float32"))   takes any number of rows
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

DEFAULT_TYPICAL = 256  # long enough for whole tiles and for threads


@dataclass(frozen=True, init=False, repr=False)
class Dynamic:
    """Any size: a dimension of a Spec, or a static scalar that is a count or an offset.

    The kernel learns it at each call, and its schedule is chosen for about `typical`.
    """

    typical: int | None

    def __init__(self, typical: int | None = None) -> None:
        hint = "give the size that the kernel should be fastest at, such as 128"
        if typical is not None:
            if not _is_integer(typical):
                raise ArgumentError(f"a typical size must be an integer, not {typical!r}", hint=hint)
            if (typical := operator.index(typical)) < 0:
                raise ShapeError(f"a typical size must be 0 or more, not {typical}", hint=hint)
        object.__setattr__(self, "typical", typical)

    def typical_or(self, default: int) -> int:
        return default if self.typical is None else self.typical

    def __repr__(self) -> str:
        return f"Dynamic({'' if self.typical is None else self.typical})"


@dataclass(frozen=True, init=False)
class Spec:
    """The shape and type of a row-major array. `dtype` is a NumPy dtype or its name."""

    shape: tuple[Any, ...]  # ints, and Dynamics
    dtype: np.dtype[Any]

    def __init__(self, shape: int | Dynamic | Iterable[int | Dynamic], dtype: Any) -> None:
        object.__setattr__(self, "shape", _shape(shape))
        object.__setattr__(self, "dtype", _dtype(dtype))


def _is_integer(value: Any) -> bool:
    try:
        operator.index(value)
    except TypeError:
        return False
    return not isinstance(value, bool)


def _shape(shape: int | Dynamic | Iterable[int | Dynamic]) -> tuple[int | Dynamic, ...]:
    try:
        given = shape if isinstance(shape, Iterable) else (shape,)
        sizes = tuple([size if isinstance(size, Dynamic) else operator.index(size) for size in given])
    except TypeError:
        hint = "give a tuple of integers, with tcdsl.Dynamic() for a size that may change"
        raise ArgumentError(f"{shape!r} is not a shape", hint=hint) from None
    if any(isinstance(size, int) and size < 0 for size in sizes):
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


def is_declared_dynamic(argument: object) -> bool:
    sizes = argument.shape if isinstance(argument, Spec) else (argument,)
    return any(isinstance(size, Dynamic) for size in sizes)
