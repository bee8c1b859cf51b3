"""PyTorch's `allow_tf32` settings, for operators that stand in for its convolutions and matrix products.

function(x, w, options=tf32_options("conv", x))   is at fast precision if x is a float32 CUDA tensor, by default
"""

from __future__ import annotations

import sys
from typing import Any, Literal

from tcdsl.api.frameworks import adapters
from tcdsl.api.kinds import is_torch


def tf32_options(product: Literal["conv", "matmul"], factor: Any) -> dict[str, str] | None:
    """The `options=` of a formula that multiplies this array, after autocast. A precision that the user chose stays."""
    is_eligible = is_torch(factor) and factor.is_cuda and factor.dtype == sys.modules["torch"].float32
    return {"precision": "fast"} if is_eligible and adapters.torch.defaults_to_tf32(product) else None


def attention_options(query: Any) -> dict[str, str] | None:
    """Likewise, and PyTorch's attention on half CUDA tensors rounds its weights too."""
    is_half = is_torch(query) and query.is_cuda and query.dtype.itemsize == 2
    is_fast = is_half and adapters.torch.defaults_to_tf32("half_attention")
    return {"precision": "fast"} if is_fast else tf32_options("matmul", query)
