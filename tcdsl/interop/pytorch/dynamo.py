"""What `torch.compile` puts in its graph for a call. It is imported only then, as Dynamo is slow to load.

call_in_graph(describe(f.handle), options_in_force(), None, x, w, 2)   ->  (y,)
"""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from tcdsl.api.einsum import einsum_function
from tcdsl.api.einsum.layout import Strided
from tcdsl.api.function import routine_of
from tcdsl.driver.options import DEFAULTS, TRACED, chosen, using
from tcdsl.driver.routine import Routine
from tcdsl.driver.spec import Spec
from tcdsl.interop.pytorch import custom_op, tf32
from tcdsl.interop.pytorch.outputs import results_of
from tcdsl.interop.pytorch.shapes import examples
from tcdsl.interop.pytorch.tensors import Tensor, Values
from tcdsl.support.untraced import held


def _around_the_graph(name: str) -> Any:
    if name in tf32.PRODUCTS:
        return tf32.is_default(name)
    if name not in DEFAULTS:
        raise AttributeError(name)
    return chosen()[name]


# `torch.compile` asks a module for a missing attribute, and asks again before each use of the graph.
_outside = ModuleType("outside")
_outside.__getattr__ = _around_the_graph  # type: ignore[method-assign]


def options_in_force() -> tuple[Any, ...]:
    """A value for each option. The graph is made again when those around it differ."""
    inside = {name: value for block in TRACED for name, value in block.items()}
    return tuple([inside[name] if name in inside else getattr(_outside, name) for name in DEFAULTS])


def defaults_to_tf32_in_graph(product: str) -> bool:
    """The graph is made again when the answer differs."""
    return not [block for block in TRACED if "precision" in block] and bool(getattr(_outside, product))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def describe(handle: str) -> str:
    return custom_op.describe(held(handle))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_in_graph(description: str, options: tuple[Any, ...], out: Any, *values: Any) -> tuple[Tensor, ...]:
    return _results(custom_op.described(description)[0], options, values, out)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def einsum_in_graph(spec: str, keywords: Mapping[str, Any], options: tuple[Any, ...], out: Any, *arrays: Any) -> Tensor:
    """Sizes that are symbols only choose the order of the contractions, so their present values will do."""
    function = einsum_function(spec, *map(_example, arrays), out=_example(out), **keywords)
    return _results(routine_of(function), options, arrays, out)[0]


def _example(value: Any) -> Any:
    """For a tensor, its present shape and strides as plain numbers."""
    if not isinstance(value, torch.Tensor):
        return value
    spec = Spec(examples([value])[0], str(value.dtype).removeprefix("torch."))
    return Strided(spec.shape, spec.dtype, tuple(examples(value.stride())))


def _results(routine: Routine, options: tuple[Any, ...], values: Values, out: Any) -> tuple[Tensor, ...]:
    with using(dict(zip(DEFAULTS, options, strict=True))):
        return results_of(routine.as_chosen(), values, out)
