"""What `torch.compile` puts in its graph for a call. Only it imports this module, as its front end is slow to load.

call_in_graph(describe(f), None, x, w, 2)   ->  (y,)
"""

from __future__ import annotations

from typing import Any

import torch

from tcdsl.api.function import Function
from tcdsl.interop.pytorch import autograd, custom_op, entry
from tcdsl.interop.pytorch.tensors import Tensor


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def describe(function: Function) -> str:
    return custom_op.describe(function)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_in_graph(description: str, out: Any, *values: Any) -> tuple[Tensor, ...]:
    function = custom_op.described(description)
    if out is None and not function._accumulates:
        return autograd.apply(function, values)
    return entry.call_into(function, values, out)
