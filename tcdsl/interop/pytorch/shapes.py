"""A call's results as empty tensors, for arguments that hold no values and whose sizes may be symbols.

def f(float(N) X) -> (Y) { Y(i) = X(i) + X(i + 1) }:   empty_results(f, [<size s0>])   ->  [<size s0 - 1>]
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tcdsl.api.function import Function
from tcdsl.arith.evaluate import COMPARE
from tcdsl.arith.sizes import evaluate
from tcdsl.driver.spec import Spec
from tcdsl.interop.pytorch.tensors import DTYPES, Tensor, Values, num_of
from tcdsl.ir.tensor.nodes import Binary, Call, Expr, Select, Unary, Var, variables
from tcdsl.ir.types import Type
from tcdsl.runtime.arrays import dense_strides, dimension_order

_OPERATORS: dict[str, Callable[..., Any]] = {
    **COMPARE,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def examples(values: Values) -> list[Any]:
    """Each tensor's shape and each static scalar, as the numbers that they have in the call being traced."""
    return [tuple(map(_example, x.shape)) if isinstance(x, torch.Tensor) else _example(x) for x in values]


def _example(size: Any) -> int:
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return int(size if hint is None else hint)


def empty_results(function: Function, values: Values) -> list[Tensor]:
    origin = function._origin
    named = {parameter.name: value for parameter, value in zip(origin.generic.parameters, values, strict=True)}
    tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
    num = num_of(function, values)
    # The example must fit the def. Other sizes that the symbols take are checked when the graph runs.
    specs = [shape if isinstance(shape, int) else Spec(shape, num.value) for shape in examples(values)]
    function._dispatcher.plan(specs, num)

    definition = origin.bound(num)
    sizes = {name: value for name, value in named.items() if name not in tensors}
    for parameter in definition.parameters:
        for axis, dim in enumerate(parameter.shape):
            if isinstance(dim, Var):
                sizes.setdefault(dim.name, tensors[parameter.name].shape[axis])
    device = next((tensor.device for tensor in tensors.values()), "cpu")
    results = []
    for output in map(definition.tensors.__getitem__, definition.outputs):
        shape = [_size(dim, sizes) for dim in output.shape]
        order = origin.orders.get(output.name)
        if isinstance(order, str):
            order = dimension_order(tensors[order].shape, tensors[order].stride())
        results.append(
            torch.empty_strided(shape, dense_strides(shape, order), dtype=DTYPES[output.type], device=device)
        )
    return results


def _size(root: Expr, sizes: Mapping[str, Any]) -> Any:
    @functools.cache  # lets share their parts
    def value(expr: Expr) -> Any:
        names = variables(expr)
        if any(isinstance(sizes[name], torch.SymInt) for name in names):
            match expr:
                case Var(name):
                    return sizes[name]
                case Binary(op) | Call(op) if op in _OPERATORS and all(x.type is Type.INDEX for x in expr.operands):
                    return functools.reduce(_OPERATORS[op], [value(operand) for operand in expr.operands])
                case Unary("-", operand):
                    return -value(operand)
                case Select(condition, then, otherwise):
                    return value(then if value(condition) else otherwise)
        # For any other formula, `int` ties the graph to the present values of its symbols.
        return evaluate(expr, {name: int(sizes[name]) for name in names})

    return value(root)
