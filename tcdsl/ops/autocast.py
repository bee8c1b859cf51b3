"""PyTorch's autocast, for operators that stand in for its own.

with torch.autocast("cpu"):   autocast("lower", x, w, None)   ->  x and w as bfloat16, and None
"""

from __future__ import annotations

import sys
from typing import Any, Literal

from tcdsl.api.kinds import is_torch


def is_autocast(x: Any) -> bool:
    """Whether autocast is on for this array's device."""
    return is_torch(x) and bool(sys.modules["torch"].is_autocast_enabled("cuda" if x.is_cuda else "cpu"))


def autocast(policy: Literal["lower", "float32", "widest"], *arrays: Any, only: str | None = None) -> tuple[Any, ...]:
    """The arrays as PyTorch's autocast gives them to an operator with this policy; unchanged when it is off.

    Like PyTorch, it converts only floating tensors other than float64. Anything else, None too, passes through.
    `only` is "cpu" or "cuda" for an operator that PyTorch lists for just that type of device.
    """
    torch = sys.modules.get("torch")
    if torch is None or not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
        return arrays
    device = "cuda" if any(is_torch(x) and x.is_cuda for x in arrays) else "cpu"
    if only not in (None, device) or not torch.is_autocast_enabled(device):
        return arrays
    eligible = [is_torch(x) and x.is_floating_point() and x.dtype != torch.float64 for x in arrays]
    dtypes = [x.dtype for x, chosen in zip(arrays, eligible, strict=True) if chosen]
    if policy == "widest" and all(dtype == dtypes[0] for dtype in dtypes):
        return arrays
    dtype = torch.get_autocast_dtype(device) if policy == "lower" else torch.float32
    return tuple([x.to(dtype) if chosen else x for x, chosen in zip(arrays, eligible, strict=True)])
