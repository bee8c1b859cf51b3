"""Copying and converting on a GPU, which is one more def.

copy_into(y, x)   runs   def copy(float32(N0) X) -> (float16(N0) Y) { Y(i0) = float16(X(i0)) }
"""

from __future__ import annotations

import functools

from tcdsl.driver import dispatch
from tcdsl.driver.origin import reparse
from tcdsl.driver.routine import Routine
from tcdsl.runtime.arrays import dense_strides, element_strides
from tcdsl.runtime.device.array import DeviceArray
from tcdsl.support.errors import Source


def copy_into(target: DeviceArray, source: DeviceArray) -> None:
    """They have one shape, and any strides and types."""
    # A kernel with run-time sizes reaches other strides only through a copy, which this is.
    is_exact = element_strides(target) != dense_strides(target.shape)
    dispatch.call(_copy(source.ndim, source.dtype.name, target.dtype.name, is_exact), [source], target)


@functools.cache
def _copy(rank: int, source: str, target: str, is_exact: bool) -> Routine:
    sizes, indices = (", ".join(f"{letter}{axis}" for axis in range(rank)) for letter in "Ni")
    value = f"X({indices})" if "complex" in target else f"real(X({indices}))"  # as NumPy's astype does
    body = f"Y({indices}) = {target}({value})"
    text = f"def copy({source}({sizes}) X) -> ({target}({sizes}) Y) {{ {body} }}"
    return Routine(reparse(Source("<copy>", text), None, {}, False), is_dynamic=False if is_exact else None)
