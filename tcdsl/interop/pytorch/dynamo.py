"""What `torch.compile` puts in its graph for a call. It is imported only then, as Dynamo is slow to load.

call_in_graph(describe(f.handle), None, x, w, 2)   ->  (y,)
"""

from __future__ import annotations

from typing import Any

import torch

from tcdsl.api.einsum import einsum_function
from tcdsl.api.function import routine_of
from tcdsl.driver.spec import Spec
from tcdsl.interop.pytorch import custom_op
from tcdsl.interop.pytorch.outputs import results_of
from tcdsl.interop.pytorch.shapes import examples
from tcdsl.interop.pytorch.tensors import Tensor
from tcdsl.support.untraced import held


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def describe(handle: str) -> str:
    return custom_op.describe(held(handle))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_in_graph(description: str, out: Any, *values: Any) -> tuple[Tensor, ...]:
    return results_of(custom_op.described(description), values, out)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def einsum_in_graph(spec: str, out: Any, *arrays: Any) -> Tensor:
    """Sizes that are symbols only choose the order of the contractions, so their present values will do."""
    operands = [
        Spec(examples([x])[0], str(x.dtype).removeprefix("torch.")) if isinstance(x, torch.Tensor) else x
        for x in arrays
    ]
    return results_of(routine_of(einsum_function(spec, *operands)), arrays, out)[0]
