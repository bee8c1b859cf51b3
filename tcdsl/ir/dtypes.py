"""The NumPy dtype of each element type, and back.

dtype_of(Type.FLOAT32)       ->  np.dtype("float32")
type_of(np.dtype(">i2"))     ->  Type.INT16
"""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np

from tcdsl.ir.types import Type

NDArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]

STORED_TYPES = {type.value: type for type in Type if not type.is_weak and not type.is_generic}


@cache
def dtype_of(type: Type) -> np.dtype[Any]:
    if type is Type.BFLOAT16:
        import ml_dtypes

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    return np.dtype({Type.INDEX: "int64", Type.REAL: "float64", Type.COMPLEX: "complex128"}.get(type, type.value))


@lru_cache(maxsize=256)
def type_of(dtype: np.dtype[Any]) -> Type | None:
    """None for a dtype that the language lacks. Byte order is ignored."""
    return STORED_TYPES.get(dtype.name)
