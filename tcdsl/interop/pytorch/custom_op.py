"""The operator `torch.ops.tcdsl.run`, which stands for a call in a traced graph.

torch.ops.tcdsl.run(describe(f), [x, w], [2])   ->  [y]

The description holds the def's source and the call's options, so a graph is right in any process, and so are PyTorch's
caches of it. After the arguments, the list of tensors has the starting values of the outputs that accumulate. If no
static scalars are listed apart, they are 0-d tensors among the arguments.

A kernel with run-time checks waits for the GPU, so the operator is tagged as one that no CUDA graph can hold. Its
twin `run_capturable` lacks the tag, and stands for calls on a GPU that have no checks.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import torch

from tcdsl.arith.sizes import updated_outputs
from tcdsl.driver.checks import may_check
from tcdsl.driver.derived import differentiable
from tcdsl.driver.options import Options, checked, is_dynamic, under
from tcdsl.driver.origin import reparse
from tcdsl.driver.routine import Routine
from tcdsl.driver.signature import CallSignature, signature_from_plain
from tcdsl.interop.pytorch import eager
from tcdsl.interop.pytorch.shapes import empty_results, example_signature, examples
from tcdsl.interop.pytorch.tensors import Tensor, Values, normalise, num_of
from tcdsl.ir.types import Type
from tcdsl.support.errors import Source
from tcdsl.support.lru import Lru
from tcdsl.support.precision import Precision

_DESCRIBED: Lru[tuple[Routine, Options]] = Lru(1024)
_CHECKS: Lru[bool] = Lru(1024)


def describe(routine: Routine, options: Options | None = None) -> str:
    options = options or {}
    text = routine.derived(("description", *options.items()), lambda: _description(routine, options))
    if _DESCRIBED.get(text) is None:
        _DESCRIBED.put(text, (routine, options))
    return text


def _description(routine: Routine, options: Options) -> str:
    origin, signature = routine.origin, routine.fixed and _signature_fields(routine.fixed.signature)
    fields = [origin.generic.name, routine.target, dict(origin.orders), origin.is_gradient, signature, origin.source]
    if origin.precision is not Precision.STRICT:
        options = {**options, "precision": origin.precision.value}
    fields += [options] if options else []
    # Text cannot hold a recipe, so a routine that has one gets a description that is no other's.
    return json.dumps([*fields, routine.handle] if origin.recipe else fields)


def _signature_fields(signature: CallSignature) -> Any:
    if signature.symbols:
        return {"symbolic": signature.to_plain()}
    return signature.num.value, signature.sizes, signature.strides


def _signature(target: str, fields: Any) -> CallSignature:
    if isinstance(fields, dict):
        return signature_from_plain(fields["symbolic"])
    return CallSignature(target, Type(fields[0]), *fields[1:])


def described(text: str) -> tuple[Routine, Options]:
    return _DESCRIBED.get(text) or _DESCRIBED.put(text, _rebuild(text))


def _rebuild(text: str) -> tuple[Routine, Options]:
    name, target, orders, is_gradient, signature, source, *held = _tuples(json.loads(text))
    options = dict(checked(held[0] if held else {}))
    orders = {output: _tuples(order) for output, order in orders.items()}
    origin = reparse(Source(f"<{name}>", source), name, orders, is_gradient).at(
        Precision(options.pop("precision", "strict"))
    )
    return Routine(origin, target, signature and _signature(target, signature)), options


def _options_to_hold() -> Options:
    """Those besides the routine's own precision. A saved program leaves any at its default to whoever runs it."""
    if not is_dynamic():
        return {"dynamic": False}
    return {} if torch.compiler.is_exporting() or torch.jit.is_tracing() else {"dynamic": "auto"}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def call(routine: Routine, values: Values, starts: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
    routine = _as_written(routine, values)
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    statics = [value for value in values if not isinstance(value, torch.Tensor)]
    chosen_operator, options = operator, _options_to_hold()
    if any(x.is_cuda for x in tensors):
        sizes = [size for x in values for size in (x.shape if isinstance(x, torch.Tensor) else [x])]
        is_fixed = not (routine.declared or any(isinstance(size, torch.SymInt) for size in sizes))
        if not _may_check(routine, values, is_fixed):
            chosen_operator = capturable
            if is_fixed and _may_check(routine, values, is_fixed=False):  # only the kernel for these sizes has none
                options = {**options, "dynamic": False}
    return tuple(chosen_operator(describe(routine, options), [*tensors, *starts], statics))


def _as_written(routine: Routine, values: Values) -> Routine:
    """One whose source is right for these values, which that of a derivative is not if `num` is complex."""
    return differentiable(routine, num_of(routine, values)) if routine.origin.former else routine


def _may_check(routine: Routine, values: Values, is_fixed: bool) -> bool:
    key = routine, num_of(routine, values), tuple(examples(values)), is_fixed
    if (answer := _CHECKS.get(key)) is None:
        answer = _CHECKS.put(key, may_check(routine, example_signature(routine, values), is_fixed))
    return answer


def trace(routine: Routine, values: Values) -> tuple[Tensor, ...]:
    """For `torch.jit.trace`, whose sizes are 0-d tensors. To follow them, static scalars go as tensors too."""
    tensors = normalise(routine, values)
    routine = _as_written(routine, tensors)
    for position, (given, value) in enumerate(zip(values, tensors, strict=True)):
        if isinstance(value, int):
            tensors[position] = given if isinstance(given, torch.Tensor) else torch.full((), value, dtype=torch.int64)
    return tuple(operator(describe(routine, _options_to_hold()), tensors, []))


def merge(routine: Routine, tensors: Sequence[Any], statics: Sequence[Any] | None) -> tuple[list[Any], list[Any]]:
    """The values in the order of the parameters, and the tensors that are left over."""
    arrays = iter(tensors)
    numbers = iter(statics) if statics else map(int, arrays)
    return [next(numbers if p.static else arrays) for p in routine.definition.parameters], list(arrays)


def _run(text: str, tensors: list[Tensor], statics: list[int] | None) -> list[Tensor]:
    routine, options = described(text)
    values, starts = merge(routine, list(map(eager.plain, tensors)), statics)
    return under(options, _run_values, routine, values, starts)


def _run_values(routine: Routine, values: Values, starts: Sequence[Tensor]) -> list[Tensor]:
    if not starts:
        tensor_call = eager.find(routine, values) or eager.prepare(routine, values := normalise(routine, values))
        return list(tensor_call.run(values))
    definition, results = routine.definition, empty_results(routine, values)
    for name, start in zip(updated_outputs(definition), starts, strict=True):
        results[definition.outputs.index(name)].copy_(start)
    return list(eager.run_into(routine, values, results))


def _predict(text: str, tensors: list[Tensor], statics: list[int] | None) -> list[Tensor]:
    routine, _ = described(text)
    return empty_results(routine, merge(routine, tensors, statics)[0])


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
