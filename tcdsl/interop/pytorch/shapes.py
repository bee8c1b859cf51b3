"""A call's results as empty tensors, for arguments that hold no values and whose sizes may be symbols.

def f(float(N) X) -> (Y) { Y(i) = X(i) + X(i + 1) }:   empty_results(f, [<size s0>])   ->  [<size s0 - 1>]
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tcdsl.arith.sizes import Symbols, evaluate
from tcdsl.driver.routine import Routine
from tcdsl.driver.signature import CallSignature, size_places, size_solver
from tcdsl.driver.spec import Spec
from tcdsl.interop.pytorch.tensors import DTYPES, Tensor, Values, num_of

_SYMBOLS = Symbols(torch.SymInt, torch.sym_min, torch.sym_max)


def examples(values: Values) -> list[Any]:
    """Each tensor's shape and each static scalar, as the numbers that they have in the call being traced."""
    return [tuple(map(_example, x.shape)) if isinstance(x, torch.Tensor) else _example(x) for x in values]


def _example(size: Any) -> int:
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return int(size if hint is None else hint)


def example_signature(routine: Routine, values: Values) -> CallSignature:
    """The examples must fit the def. Other sizes that the symbols take are checked when the graph runs."""
    num = num_of(routine, values)
    return routine.signature([x if isinstance(x, int) else Spec(x, num.value) for x in examples(values)], num)


def empty_results(routine: Routine, values: Values) -> list[Tensor]:
    definition = routine.origin.bound(example_signature(routine, values).num)
    named = {parameter.name: value for parameter, value in zip(definition.parameters, values, strict=True)}
    tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
    given: Sequence[Any] = values
    places = size_places(definition).values()
    sizes = size_solver(definition, _SYMBOLS)(given[n] if axis is None else given[n].shape[axis] for n, axis in places)
    device = next((tensor.device for tensor in tensors.values()), "cpu")
    results = []
    for output in map(definition.tensors.__getitem__, definition.outputs):
        shape: list[Any] = [evaluate(dim, sizes, symbols=_SYMBOLS) for dim in output.shape]
        strides = routine.origin.output_strides(output.name, shape, lambda x: (tensors[x].shape, tensors[x].stride()))
        results.append(torch.empty_strided(shape, strides, dtype=DTYPES[output.type], device=device))
    return results
