"""JAX's rules for the types of a call's arguments, which are the same whether or not it traces the call.

num_of([<bfloat16 array>, jnp.asarray(0.5)])   ->  Type.BFLOAT16
adapts(jnp.asarray(0.5), Type.BFLOAT16)        ->  True

These are only called with one of JAX's arrays at hand, so JAX is loaded.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tcdsl.driver.literals import holds_complex, is_literal
from tcdsl.ir.dtypes import dtype_of, type_of
from tcdsl.ir.types import Type


def is_weak(value: Any) -> bool:
    """Is it an array that was made from Python's numbers alone?"""
    return getattr(value, "weak_type", False)


def num_of(values: Sequence[Any]) -> Type:
    """As for NumPy: arrays decide, then its scalars, and Python's numbers leave the default float."""
    arrays = [x for x in values if not is_literal(x) and isinstance(getattr(x, "dtype", None), np.dtype)]
    strong, weak = [x for x in arrays if not is_weak(x)], [x for x in arrays if is_weak(x)]
    dtypes = [x.dtype for x in strong] + [x.dtype for x in values if isinstance(x, np.generic)]
    if shaped := [x for x in weak if x.ndim]:
        dtypes.append(sys.modules["jax"].numpy.result_type(*shaped))
    if any(map(holds_complex, values)) or any(x.dtype.kind == "c" for x in weak):
        dtypes.append(np.dtype(complex))
    num = next((type for type in map(type_of, dtypes) if type not in (None, Type.BOOL)), None) or Type.FLOAT64
    return type_of(_canonical(dtype_of(num))) or num


def adapts(array: Any, wanted: Type) -> bool:
    """Would JAX take it for that type without being asked? Without `jax_enable_x64`, 32 bits stand for 64."""
    dtype = _canonical(dtype_of(wanted))
    if is_weak(array):
        return bool(sys.modules["jax"].numpy.result_type(array, dtype) == dtype)
    own = type_of(array.dtype)
    return bool(own and (array.dtype == dtype or (own.is_float and _canonical(dtype_of(own)) == dtype)))


def _canonical(dtype: np.dtype[Any]) -> np.dtype[Any]:
    found: np.dtype[Any] = sys.modules["jax"].dtypes.canonicalize_dtype(dtype)
    return found
