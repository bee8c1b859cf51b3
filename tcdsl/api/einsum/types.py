"""`dtype=`, `casting=` and the type of `out=`: the type that `einsum` computes in, and conversions as NumPy's.

choose_types([INT8, INT8], dtype=None, out=INT64, casting="safe", ...)   ->  computed and stored as int64
converted("X(i)", FLOAT64, INT8)                                         ->  "int8(int64(X(i)))", which wraps
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcdsl.api.einsum.operands import element_type
from tcdsl.ir.dtypes import STORED_TYPES, dtype_of, type_of
from tcdsl.ir.types import Type, promote
from tcdsl.support.errors import ArgumentError, ShapeError

_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")


@dataclass(frozen=True)
class Types:
    computed: Type
    stored: Type


def requested_type(dtype: Any) -> Type | None:
    """For `dtype=`: whatever `numpy.dtype` takes, or another library's dtype."""
    if dtype is None:
        return None
    try:
        type = type_of(np.dtype(dtype))
    except (TypeError, ValueError, SyntaxError):
        type = element_type(dtype)
    if type is None:
        raise ArgumentError(
            f"einsum cannot compute in the type {dtype!r}", hint=f"use one of {', '.join(STORED_TYPES)}"
        )
    return type


def check_casting(casting: Any) -> None:
    if not isinstance(casting, str) or casting not in _CASTINGS:
        raise ShapeError(f"casting={casting!r} is not a rule", hint=f"use one of {', '.join(_CASTINGS)}")


def without_foreign_types(arrays: Sequence[Any], dtype: Type, casting: Any) -> tuple[Any, ...]:
    """NumPy converts the arrays whose types the language lacks, such as those of Python objects."""

    def converts(array: Any) -> bool:
        is_foreign = isinstance(array, np.ndarray) and type_of(array.dtype) is None
        return is_foreign and bool(np.can_cast(array.dtype, dtype_of(dtype), casting))

    return tuple([array.astype(dtype_of(dtype)) if converts(array) else array for array in arrays])


def choose_types(
    operands: Sequence[Type], dtype: Type | None, out: Type | None, casting: str, assigns_out: bool
) -> Types:
    """With `assigns_out`, `out=` takes the result as an assignment would, whatever the casting."""
    computed = dtype or _result_type([*operands, *([out] if out else [])])
    for position, type in enumerate(operands):
        if (dtype or casting != "safe") and not _can_cast(type, computed, casting):
            raise _refused(f"operand {position}", type, computed, casting)
    if out and not _can_cast(computed, out, casting) and not (assigns_out and not _drops_imaginary(computed, out)):
        raise _refused("the result, for out=,", computed, out, casting)
    if any(_drops_imaginary(type, computed) for type in operands) or (out and _drops_imaginary(computed, out)):
        warnings.warn("einsum discards the imaginary parts of complex values", np.exceptions.ComplexWarning, 2)
    return Types(computed, out or computed)


def _refused(what: str, source: Type, target: Type, casting: str) -> ArgumentError:
    enough = next(rule for rule in _CASTINGS if _can_cast(source, target, rule))
    message = f"einsum cannot convert {what} from {source.value} to {target.value} with casting={casting!r}"
    return ArgumentError(message, hint=f"use a type that holds it, or pass casting={enough!r}")


def _result_type(types: Sequence[Type]) -> Type:
    try:
        result = type_of(np.result_type(*map(dtype_of, types)))
    except TypeError:  # NumPy has no rule for bfloat16 with most other types
        result = None
    return result or functools.reduce(promote, types)


def _can_cast(source: Type, target: Type, casting: Any) -> bool:
    if casting == "same_kind" and target is Type.BFLOAT16:  # whose kind NumPy does not know
        target = Type.FLOAT16
    return bool(np.can_cast(dtype_of(source), dtype_of(target), casting))


def is_safe(source: Type, target: Type) -> bool:
    return _result_type([source, target]) is target


def _drops_imaginary(source: Type, target: Type) -> bool:
    return source.is_complex and not target.is_complex and target is not Type.BOOL


def converted(text: str, source: Type, target: Type) -> str:
    """As `astype` does it. The language's own cast would clamp a float that a narrow integer cannot hold."""
    if source is target:
        return text
    if target is Type.BOOL:
        return f"({text} != 0)"
    text = f"real({text})" if _drops_imaginary(source, target) else text
    if source.is_float and target is Type.UINT64:
        return f"({text} < 0 ? uint64(int64({text})) : uint64({text}))"
    if source.is_float and target.is_integer and target is not Type.INT64:
        text = f"int64({text})"
    return f"{target.value}({text})"
