"""Copying and converting on a GPU, which is one more def.

copy_into(y, x)   runs   def copy(float32(N0) X) -> (float16(N0) Y) { Y(i0) = float16(X(i0)) }
"""

from __future__ import annotations

import functools

from tcdsl.api.function import Function
from tcdsl.api.program import define
from tcdsl.runtime.device.array import DeviceArray


def copy_into(target: DeviceArray, source: DeviceArray) -> None:
    """They have one shape, and any strides and types."""
    _copy(source.ndim, source.dtype.name, target.dtype.name)(source, out=target)


@functools.cache
def _copy(rank: int, source: str, target: str) -> Function:
    sizes, indices = (", ".join(f"{letter}{axis}" for axis in range(rank)) for letter in "Ni")
    body = f"Y({indices}) = {target}(X({indices}))"
    return define(f"def copy({source}({sizes}) X) -> ({target}({sizes}) Y) {{ {body} }}", "<copy>")["copy"]
