"""All that `einsum` reads of its operands: shapes, types and, for the result's layout, strides.

describe([[1, 2, 3]], 0)   ->  (1, 3), INT64
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tcdsl.api import kinds
from tcdsl.api.einsum.subscripts import Labels
from tcdsl.driver.spec import DEFAULT_TYPICAL, Dynamic
from tcdsl.ir.dtypes import STORED_TYPES, type_of
from tcdsl.ir.types import Type
from tcdsl.support.errors import ArgumentError

Operand = tuple[tuple[Any, ...], Type]  # a size is an int or a Dynamic


def describe(array: Any, position: int) -> Operand:
    """Numbers and lists have the shape and type that NumPy gives them."""
    if type(array) is np.ndarray and (element := type_of(array.dtype)):
        return array.shape, element
    array = as_array(array, f"operand {position} of einsum")
    if (element := element_type(array.dtype)) is None:
        kinds.refuse_proxy(array, f"operand {position} of einsum")
        hint = 'pass an array of bools or numbers, or have it converted with dtype= and casting="unsafe"'
        raise ArgumentError(f"operand {position} of einsum has the type {array.dtype}", hint=hint)
    return tuple(array.shape), element


def as_array(value: Any, name: str) -> Any:
    """Something with a shape and a dtype."""
    if not hasattr(value, "dtype") and kinds.is_foreign(value):
        value = kinds.from_foreign(value, name)
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return value
    try:
        return np.asarray(value)
    except ValueError:
        raise ArgumentError(f"{name} is a ragged list", hint="give its rows one length") from None


def element_type(dtype: Any) -> Type | None:
    """Of any library's dtype."""
    return type_of(dtype) if isinstance(dtype, np.dtype) else STORED_TYPES.get(str(dtype).rpartition(".")[2])


def with_typical_sizes(inputs: Sequence[Labels], operands: Sequence[Operand]) -> tuple[Operand, ...]:
    """A label's Dynamics become one number, which is not 1, since they do not broadcast."""
    typical: dict[str, int] = {}
    for labels, (shape, _) in zip(inputs, operands, strict=True):
        for label, size in zip(labels, shape, strict=True):
            if isinstance(size, Dynamic):
                typical[label] = max(typical.get(label, 2), size.typical_or(DEFAULT_TYPICAL))

    def numbers(labels: Labels, shape: Sequence[Any]) -> tuple[int, ...]:
        return tuple([typical[label] if isinstance(n, Dynamic) else n for label, n in zip(labels, shape, strict=True)])

    return tuple((numbers(labels, shape), type) for labels, (shape, type) in zip(inputs, operands, strict=True))
