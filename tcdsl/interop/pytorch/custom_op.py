"""The operator `torch.ops.tcdsl.run`, which stands for a call in a traced graph.

torch.ops.tcdsl.run(describe(f), [x, w], [2])   ->  [y]

The description holds the def's source, so a graph is right in any process, and so are PyTorch's caches of it.
After the arguments, the list of tensors has the starting values of the outputs that accumulate. If no
static scalars are listed apart, they are 0-d tensors among the arguments.

A kernel with run-time checks waits for the GPU, so the operator is tagged as one that no CUDA graph can hold. Its
twin `run_capturable` lacks the tag, and stands for calls on a GPU that have no checks.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch

from tcdsl.api.function import Function
from tcdsl.api.gradient import derived
from tcdsl.arith.sizes import updated_outputs
from tcdsl.driver.executable import Plan
from tcdsl.driver.origin import reparse
from tcdsl.interop.pytorch import eager
from tcdsl.interop.pytorch.checks import may_check
from tcdsl.interop.pytorch.shapes import empty_results
from tcdsl.interop.pytorch.tensors import Tensor, Values, normalise
from tcdsl.ir.types import Type
from tcdsl.support.errors import Source
from tcdsl.support.lru import Lru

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
    is_capturable = any(x.is_cuda for x in tensors) and not may_check(function, values)
    return tuple((capturable if is_capturable else operator)(describe(function), [*tensors, *starts], statics))


def trace(function: Function, values: Values) -> tuple[Tensor, ...]:
    """For `torch.jit.trace`, whose sizes are 0-d tensors. To follow them, static scalars go as tensors too."""
    tensors = normalise(function, values)
    for position, (given, value) in enumerate(zip(values, tensors, strict=True)):
        if isinstance(value, int):
            tensors[position] = given if isinstance(given, torch.Tensor) else torch.full((), value, dtype=torch.int64)
    return tuple(operator(describe(function), tensors, []))


def merge(function: Function, tensors: Sequence[Any], statics: Sequence[Any] | None) -> tuple[list[Any], list[Any]]:
    """The values in the order of the parameters, and the tensors that are left over."""
    arrays = iter(tensors)
    numbers = iter(statics) if statics else map(int, arrays)
    return [next(numbers if p.static else arrays) for p in function._origin.generic.parameters], list(arrays)


def _run(text: str, tensors: list[Tensor], statics: list[int] | None) -> list[Tensor]:
    function = described(text)
    values, starts = merge(function, tensors, statics)
    if not starts:
        launch = eager.find(function, values) or eager.prepare(function, values := normalise(function, values))
        return list(launch.run(values))
    definition, results = function._origin.generic, empty_results(function, values)
    for name, start in zip(updated_outputs(definition), starts, strict=True):
        results[definition.outputs.index(name)].copy_(start)
    return list(eager.run_into(function, values, results))


def _predict(text: str, tensors: list[Tensor], statics: list[int] | None) -> list[Tensor]:
    function = described(text)
    return empty_results(function, merge(function, tensors, statics)[0])


def _define(name: str, *tags: Any) -> None:
    # The layout of a gradient follows an argument's, so a compiler must keep the strides that it traced with.
    tags += torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag
    # An AOTInductor package passes None for an empty list.
    torch.library.define(name, "(str function, Tensor[] tensors, SymInt[]? statics) -> Tensor[]", tags=tags)
    torch.library.impl(name, "CompositeExplicitAutograd", _run)
    torch.library.register_fake(name, _predict)


_define("tcdsl::run", torch.Tag.cudagraph_unsafe)
_define("tcdsl::run_capturable")
operator, capturable = torch.ops.tcdsl.run.default, torch.ops.tcdsl.run_capturable.default
