"""Inputs and declarations: they put sizes and tensors in scope.

float(N, 2*N) X, int s = 1   ->   Parameter("X", FLOAT32, (N, 2*N)), Parameter("s", INT32, (), 1)
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tcdsl.arith.solved_sizes import solved_sizes
from tcdsl.check.complexes import complex_literal
from tcdsl.check.expressions import Resolver
from tcdsl.check.positive import require_positive_statics
from tcdsl.check.scope import Scope, ScopeEntry
from tcdsl.ir.tensor.leading import ELLIPSIS
from tcdsl.ir.tensor.nodes import Const, Expr, Parameter, Var
from tcdsl.ir.types import Type
from tcdsl.parser import syntax
from tcdsl.support.spelling import did_you_mean


def check_names(scope: Scope, definition: syntax.Def) -> None:
    seen: set[str] = set()
    for item in (*definition.parameters, *definition.outputs):
        name = item if isinstance(item, syntax.Name) else item.name
        if name.name in seen:
            hint = "inputs and outputs all need names of their own"
            raise scope.error(name, f"{name.name} appears twice in the signature", hint)
        seen.add(name.name)
    if not definition.outputs:
        raise scope.error(definition.name, f"{definition.name.name} has no outputs", "name one: -> (Y)")


def declare_inputs(scope: Scope, inputs: Sequence[syntax.Declaration]) -> tuple[Parameter, ...]:
    scope.sizes.update({name: Var(name) for name in scope.statics})
    tensors = {item.name.name for item in inputs} - scope.statics | set(scope.outputs)
    for name in (name for item in inputs for name in _lone_names(item)):
        if name.name in tensors:
            hint = "a dimension is a size name, a constant, an integer scalar or a formula of those"
            raise scope.error(name, f"{name.name} cannot be a size: an input or output has that name", hint)
        if name.name not in scope.statics:
            scope.sizes[name.name] = Var(name.name)
            scope.input_sizes.add(name.name)
    _declare_solved_sizes(scope, inputs, tensors)

    parameters = []
    for item in inputs:
        name, span = item.name, scope.file.span(item)
        type, shape = scope.bind_type(item.type, item), _shape(scope, item)
        static = name.name in scope.statics
        parameters.append(Parameter(name.name, type, shape, _default(scope, item), static, span))
        if not static:
            scope.tensors[name.name] = ScopeEntry(name.name, type, shape, span, is_input=True, declared=True)
    return tuple(parameters)


def _declare_solved_sizes(scope: Scope, inputs: Sequence[syntax.Declaration], tensors: Collection[str]) -> None:
    """A name that cannot be solved stays unknown, and `_shape` refuses it."""
    names = {node.name for item in inputs for node in syntax.descendants(*item.dims) if isinstance(node, syntax.Name)}
    if names.issubset([*scope.sizes, *tensors]):
        return
    trial, parameters = replace(scope, tensors={}), []
    for item in inputs:
        resolver = Resolver(trial, pi_is_free=True)
        shape = resolver.dimensions(item.dims, resolver.resolve)
        parameters.append(Parameter(item.name.name, item.type, shape, static=item.name.name in scope.statics))
        if not parameters[-1].static:
            trial.tensors[item.name.name] = ScopeEntry(item.name.name, item.type, shape, None, is_input=True)
    for size in solved_sizes(parameters):
        if size.name not in tensors:
            scope.sizes[size.name] = Var(size.name)
            scope.input_sizes.add(size.name)


def declare(scope: Scope, item: syntax.Declaration) -> None:
    """An output or a temporary. A size name that is new stays open until the tensor is written."""
    name = item.name.name
    if name in scope.tensors or name not in scope.outputs:
        scope.claim(item.name, "tensor")
    new = {dim.name for dim in _lone_names(item) if not scope.describe(dim.name) and dim.name != ELLIPSIS}
    if name in new:
        raise scope.error(item.name, f"{name} is already a size", "give this tensor another name")
    scope.open_sizes |= new
    type = scope.bind_type(item.type, item)
    scope.add(ScopeEntry(name, type, _shape(scope, item), scope.file.span(item), declared=True))


def _lone_names(item: syntax.Declaration) -> list[syntax.Name]:
    return [dim for dim in map(syntax.ungrouped, item.dims) if isinstance(dim, syntax.Name)]


def _shape(scope: Scope, item: syntax.Declaration) -> tuple[Expr, ...]:
    scope.check_rank(item.name, len(item.dims))
    resolver = Resolver(scope)
    shape = resolver.dimensions(
        item.dims, lambda dim: resolver.static(dim, "size", "pass the size as an integer scalar")
    )
    for name, node in resolver.free.items():
        hint = did_you_mean(name, scope.sizes) or f"let {name} stand alone as a dimension, or pass it: int {name}"
        raise scope.error(node, f"nothing gives the size {name} a value", hint)
    require_positive_statics(scope, shape, (), resolver.spans)
    return shape


def _default(scope: Scope, item: syntax.Declaration) -> bool | int | float | complex | None:
    node, name = item.default, item.name.name
    if node is None:
        return None
    if item.dims:
        raise scope.error(node, f"{name} is a tensor, and only a scalar can have a default", "remove it")
    constant = Resolver(scope).resolve(node)
    if (number := complex_literal(constant)) is not None:
        if not (item.type.is_complex or item.type is Type.NUM):
            raise scope.error(
                node, f"the default of {name} does not fit its type, {item.type.value}", "write a real number"
            )
        return number
    if not isinstance(constant, Const):
        raise scope.error(node, f"the default of {name} must be a literal", "write a number, true or false")
    value = constant.value
    if item.type is Type.NUM:
        return value
    if item.type.is_float:
        return float(value)
    least, greatest = item.type.limits
    if isinstance(value, float) or not least <= value <= greatest:
        hint = "write true or false" if item.type is Type.BOOL else f"write an integer in {least}..{greatest}"
        raise scope.error(node, f"the default of {name} does not fit its type, {item.type.value}", hint)
    return bool(value) if item.type is Type.BOOL else int(value)
