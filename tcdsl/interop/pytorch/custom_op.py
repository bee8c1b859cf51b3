"""The operator `torch.ops.tcdsl.run`, which stands for a call in a traced graph.

torch.ops.tcdsl.run(describe(f), [x, w], [2])   ->  [y]

The description holds the def's source, so a graph is right in any process, and so are PyTorch's caches of it.
After the arguments, the list of tensors has the starting values of the outputs that accumulate.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch

from tcdsl.api.cache import Lru
from tcdsl.api.executable import Plan
from tcdsl.api.function import Function
from tcdsl.api.gradient import derived
from tcdsl.api.origin import reparse
from tcdsl.errors import Source
from tcdsl.interop.pytorch import eager
from tcdsl.interop.pytorch.shapes import empty_results
from tcdsl.interop.pytorch.tensors import Tensor, Values, normalise
from tcdsl.ir.types import Type
from tcdsl.sizes import updated_outputs

_FUNCTIONS: Lru[Function] = Lru(1024)


def describe(function: Function) -> str:
    text = derived(function, "description", lambda: _description(function))
    if _FUNCTIONS.get(text) is None:
        _FUNCTIONS.put(text, function)
    return text


def _description(function: Function) -> str:
    origin, fixed = function._origin, function._dispatcher.fixed
    plan = fixed and (fixed.plan.num.value, fixed.plan.sizes, fixed.plan.strides)
    return json.dumps([function.name, function._target, dict(origin.orders), origin.is_gradient, plan, origin.source])


def described(text: str) -> Function:
    return _FUNCTIONS.get(text) or _FUNCTIONS.put(text, _rebuild(text))


def _rebuild(text: str) -> Function:
    name, target, orders, is_gradient, plan, source = _tuples(json.loads(text))
    orders = {output: _tuples(order) for output, order in orders.items()}
    origin = reparse(Source(f"<{name}>", source), name, orders, is_gradient)
    return Function(origin, target, plan and Plan(target, Type(plan[0]), *plan[1:]))


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def call(function: Function, values: Values, starts: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    statics = [value for value in values if not isinstance(value, torch.Tensor)]
    return tuple(operator(describe(function), [*tensors, *starts], statics))


def merge(function: Function, tensors: Sequence[Any], statics: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The values in the order of the parameters, and the tensors that are left over."""
    arrays, numbers = iter(tensors), iter(statics)
    return [next(numbers if p.static else arrays) for p in function._origin.generic.parameters], list(arrays)


def _run(text: str, tensors: list[Tensor], statics: list[int]) -> list[Tensor]:
    function = described(text)
    values, starts = merge(function, tensors, statics)
    if not starts:
        launch = eager.find(function, values) or eager.prepare(function, values := normalise(function, values))
        return list(launch.run(values))
    definition, results = function._origin.generic, empty_results(function, values)
    for name, start in zip(updated_outputs(definition), starts, strict=True):
        results[definition.outputs.index(name)].copy_(start)
    return list(eager.run_into(function, values, results))


def _predict(text: str, tensors: list[Tensor], statics: list[int]) -> list[Tensor]:
    function = described(text)
    return empty_results(function, merge(function, tensors, statics)[0])


# The layout of a gradient follows an argument's, so a compiler must keep the strides that it traced with.
torch.library.define(
    "tcdsl::run",
    "(str function, Tensor[] tensors, SymInt[] statics) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
torch.library.impl("tcdsl::run", "CompositeExplicitAutograd", _run)
torch.library.register_fake("tcdsl::run", _predict)
operator = torch.ops.tcdsl.run.default
