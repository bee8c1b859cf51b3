"""From the shapes of a call's inputs to the value of every size name, or a ShapeError.

def f(float(N) X, float(K) W, int s) -> (Y) { Y(i) +=! X(s*i + k) * W(k) }
bind_sizes(f, {"X": (8,), "W": (3,)}, {"s": 2})  ->  {"N": 8, "K": 3, "s": 2}
shape_of(f.tensors["Y"], sizes)                  ->  (3,)
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tcdsl.arith.evaluate import COMPARE, INTEGER_OPERATORS, Value, apply
from tcdsl.ir.tensor.bodies import loops_in
from tcdsl.ir.tensor.excerpts import brief
from tcdsl.ir.tensor.nodes import (
    Binary,
    Call,
    Const,
    Def,
    Expr,
    Parameter,
    Select,
    Tensor,
    Unary,
    Var,
    divisions,
    variables,
)
from tcdsl.ir.types import Type
from tcdsl.support.errors import LimitError, ShapeError, Span
from tcdsl.support.spelling import counted

if TYPE_CHECKING:
    from tcdsl.arith.solved_sizes import SolvedSize

MAX_BYTES = 2**62


class Symbols(NamedTuple):
    """A framework's stand-ins for sizes that may change between runs of a graph. They take Python's operators."""

    type: type[Any]
    min: Callable[[Any, Any], Any]
    max: Callable[[Any, Any], Any]


def size_names(definition: Def) -> tuple[str, ...]:
    """The size names that the inputs bind, in order of appearance. Static scalars are not among them."""
    statics = {parameter.name for parameter in definition.parameters if parameter.static}
    dims = [dim for parameter in definition.parameters for dim in parameter.shape]
    return tuple(name for name in variables(*dims) if name not in statics)


def sizes_to_solve(definition: Def) -> list[SolvedSize]:
    """The size names that never stand alone as a dimension of an input."""
    alone = {dim for parameter in definition.parameters for dim in parameter.shape}
    if alone.issuperset(map(Var, size_names(definition))):
        return []
    from tcdsl.arith.solved_sizes import solved_sizes  # a slow import, which most defs do without

    return solved_sizes(definition.parameters)


def updated_outputs(definition: Def) -> tuple[str, ...]:
    """The outputs whose first statement accumulates onto the caller's `out=` array."""
    first = {statement.target: statement for statement in reversed(definition.statements)}
    return tuple(name for name in definition.outputs if first[name].reduction is not None and not first[name].reset)


def shape_of(tensor: Tensor | Parameter, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(int(evaluate(dim, sizes, tensor.span)) for dim in tensor.shape)


def bind_sizes(definition: Def, shapes: Mapping[str, tuple[int, ...]], statics: Mapping[str, int]) -> dict[str, int]:
    """Every size name and static scalar of a call. A scalar that `shapes` leaves out has rank 0."""
    sizes = {p.name: _static_value(p, statics) for p in definition.parameters if p.static}
    origins = {name: f"{name} is given as {value}" for name, value in sizes.items()}
    dims = []
    for parameter in definition.parameters:
        shape = tuple(map(int, shapes.get(parameter.name, ())))
        _check_rank(parameter, shape)
        for axis, (dim, extent) in enumerate(zip(parameter.shape, shape, strict=True)):
            dims.append((parameter, shape, axis))
            if isinstance(dim, Var) and dim.name not in sizes:
                sizes[dim.name] = extent
                origins[dim.name] = f"{dim.name} is {extent} in dimension {axis} of {parameter.name}"

    # Plain names first: a formula cannot be judged by sizes that are themselves in dispute.
    for parameter, shape, axis in dims:
        dim = parameter.shape[axis]
        if isinstance(dim, Var) and sizes[dim.name] != shape[axis]:
            raise ShapeError(
                f"{origins[dim.name]}, but {shape[axis]} in dimension {axis} of {parameter.name}",
                parameter.span,
                _list_shapes(definition, shapes, dim.name),
                f"every use of {dim.name} must agree: nothing is broadcast",
            )
    for size in sizes_to_solve(definition):
        sizes[size.name] = _solve(size, tuple(map(int, shapes[size.parameter.name])), sizes)
        origins[size.name] = f"{size.name} is {sizes[size.name]}, by dimension {size.axis} of {size.parameter.name}"
    _check_conditions(definition, sizes)
    for parameter, shape, axis in dims:
        dim = parameter.shape[axis]
        expected = evaluate(dim, sizes, parameter.span)
        if expected != shape[axis]:
            raise ShapeError(
                f"dimension {axis} of {parameter.name} is {shape[axis]}, but must be {_formula(dim, expected)}",
                parameter.span,
                "\n".join([_describe(parameter, shape), *(origins[name] for name in variables(dim))]),
                f"pass {parameter.name} with the shape {shape_of(parameter, sizes)}" if expected >= 0 else None,
            )
    _check_tensors(definition, sizes)
    return sizes


def _solve(size: SolvedSize, shape: tuple[int, ...], sizes: Mapping[str, int]) -> int:
    name, parameter, axis = size.name, size.parameter, size.axis
    factor, rest = (int(evaluate(part, sizes, parameter.span)) for part in (size.factor, size.rest))
    value, remainder = divmod(shape[axis] - rest, factor or 1)
    if factor and not remainder and value >= 0:
        return value
    dim = parameter.shape[axis]
    if factor or shape[axis] != rest:
        problem = f"no {name} of 0 or more makes {brief(dim)} equal to that"
        hint = f"pass {parameter.name} with a shape that fits"
    else:
        problem, hint = f"{brief(dim)} is that for every {name}", f"pass {name} as an integer scalar: int {name}"
    note = "\n".join(filter(None, [_describe(parameter, shape), _where(sizes, dim)]))
    raise ShapeError(
        f"dimension {axis} of {parameter.name} is {shape[axis]}, and {problem}", parameter.span, note, hint
    )


def check_sizes(definition: Def, sizes: Mapping[str, int]) -> None:
    """Raise a ShapeError or LimitError unless the def makes sense at these sizes and static scalars."""
    _check_conditions(definition, sizes)
    _check_tensors(definition, sizes)


def evaluate(expr: Expr, sizes: Mapping[str, int], span: Span | None = None, symbols: Symbols | None = None) -> Value:
    """The value of a formula over sizes and static scalars. Where some are `symbols`, it may be one too."""
    values: dict[Expr, Value] = {}
    stack = [expr]
    while stack:
        node = stack[-1]
        needed = _evaluated_operands(node, values)
        if missing := [operand for operand in needed if operand not in values]:
            stack.extend(missing)
        else:
            operands = [values[operand] for operand in needed]
            value = _symbol(node, operands, sizes, symbols) if symbols else None
            values[stack.pop()] = _value(node, operands, sizes, span) if value is None else value
    return values[expr]


def _evaluated_operands(node: Expr, values: Mapping[Expr, Value]) -> tuple[Expr, ...]:
    """The operands that a lazy node needs, as far as `values` can tell."""
    match node:
        case Select(condition, then, otherwise):
            return (condition,) if condition not in values else (then if values[condition] else otherwise,)
        case Binary("&&" | "||" as op, left) if left not in values or values[left] == (op == "||"):
            return (left,)
    return node.operands


def _symbol(node: Expr, operands: list[Any], sizes: Mapping[str, int], symbols: Symbols) -> Any:
    """The value of a node that a symbol flows into, or None for any other."""
    if isinstance(node, Var) and isinstance(sizes[node.name], symbols.type):
        return sizes[node.name]
    if not any(isinstance(operand, symbols.type) for operand in operands):
        return None
    operators = {**INTEGER_OPERATORS, "min": symbols.min, "max": symbols.max}
    # `bool` and `int` give a symbol's present value, and tie the graph to it.
    match node:
        case Select():
            return operands[0]
        case Unary("-"):
            return -operands[0]
        case Binary(op) if op in COMPARE:
            return bool(COMPARE[op](*operands))
        case Binary(op) | Call(op) if op in operators and all(x.type is Type.INDEX for x in node.operands):
            return functools.reduce(operators[op], operands)
    return _value(node, [int(x) if isinstance(x, symbols.type) else x for x in operands], {}, None)


def _value(node: Expr, operands: list[Value], sizes: Mapping[str, int], span: Span | None) -> Value:
    value: Value | None
    match node:
        case Const():
            value = node.value
        case Var(name) if name not in sizes:
            raise ShapeError(f"{name} has no value", span, hint=f"give a value for {name}")
        case Var(name):
            value = sizes[name]
        case Select():
            value = operands[0]
        case Binary("/" | "%", _, divisor) if operands[1] == 0:
            hint = f"{brief(divisor)} must not be 0"
            raise ShapeError(f"the size {brief(node)} divides by zero", span, _where(sizes, node), hint)
        case _:
            value = apply(node, operands)
    if value is None:
        hint = "write the size with integer arithmetic"
        raise ShapeError(f"{brief(node)} cannot be computed as a size", span, _where(sizes, node), hint)
    least, greatest = Type.INDEX.limits
    if node.type is Type.INDEX and not least <= value <= greatest:
        message = f"{_formula(node, value)} does not fit in 64 bits"
        raise LimitError(message, span, _where(sizes, node), "use smaller sizes")
    return value


def _static_value(parameter: Parameter, statics: Mapping[str, int]) -> int:
    value = statics.get(parameter.name, parameter.default)
    if value is None:
        raise ShapeError(f"{parameter.name} has no value", parameter.span, hint=f"pass {parameter.name}")
    return int(value.real)


def _check_rank(parameter: Parameter, shape: tuple[int, ...]) -> None:
    rank = len(parameter.shape)
    if len(shape) != rank:
        raise ShapeError(
            f"{parameter.name} must have rank {rank}, but has rank {len(shape)}",
            parameter.span,
            _describe(parameter, shape),
            f"pass an array with {counted(rank, 'dimension')}" if rank else "pass a single number",
        )


def _check_conditions(definition: Def, sizes: Mapping[str, int]) -> None:
    spans = {parameter.name: parameter.span for parameter in definition.parameters}
    for name in (*size_names(definition), *(p.name for p in definition.parameters if p.static)):
        evaluate(Var(name), sizes, spans.get(name))
    for name in size_names(definition):
        if sizes[name] < 0:
            raise ShapeError(f"the size {name} is {sizes[name]}", hint="a size must be 0 or more")
    _check_divisors(definition, sizes)
    for requirement in definition.requirements:
        if not evaluate(requirement.condition, sizes, requirement.span):
            note = _where(sizes, requirement.condition)
            raise ShapeError(requirement.message, requirement.span, note, requirement.hint)
    for loop in loops_in(definition.body):
        for bound in (loop.index.start, loop.index.stop):
            if all(name in sizes for name in variables(bound)):
                evaluate(bound, sizes, loop.span)


def _check_divisors(definition: Def, sizes: Mapping[str, int]) -> None:
    suspects = {p.name: p for p in definition.parameters if p.static and sizes[p.name] <= 0}
    for name, division in static_divisors(definition).items() if suspects else ():
        if scalar := suspects.get(name):
            raise ShapeError(
                f"{name} must be positive, but is {sizes[name]}",
                scalar.span,
                f"{brief(division)} divides by it",
                f"pass 1 or more for {name}",
            )


def static_divisors(definition: Def) -> dict[str, Binary]:
    """The static scalars that integers are divided by, each with its first division."""
    statics: dict[Expr, str] = {Var(p.name): p.name for p in definition.parameters if p.static}
    found: dict[str, Binary] = {}
    for node in divisions(*_expressions(definition)) if statics else ():
        if node.type.is_integer and node.right in statics:
            found.setdefault(statics[node.right], node)
    return found


def _expressions(definition: Def) -> Iterator[Expr]:
    for tensor in all_tensors(definition):
        yield from tensor.shape
    for loop in loops_in(definition.body):
        yield from (loop.index.start, loop.index.stop)
    for statement in definition.statements:
        for index in statement.indices:
            yield from (index.start, index.stop)
        yield from (*statement.guards, *statement.subscripts, statement.value)


def all_tensors(definition: Def) -> list[Parameter | Tensor]:
    return [*definition.parameters, *definition.tensors.values()]


def _check_tensors(definition: Def, sizes: Mapping[str, int]) -> None:
    for tensor in all_tensors(definition):
        shape = shape_of(tensor, sizes)
        for axis, (dim, extent) in enumerate(zip(tensor.shape, shape, strict=True)):
            if extent < 0:
                raise ShapeError(
                    f"dimension {axis} of {tensor.name} would be {_formula(dim, extent)}",
                    tensor.span,
                    _where(sizes, dim),
                    "a size must be 0 or more: pass inputs for which this one is",
                )
        # An empty tensor counts too: its strides must fit in 64 bits.
        if math.prod(extent or 1 for extent in shape) * tensor.type.bytes > MAX_BYTES:
            raise LimitError(
                f"{tensor.name} would have the shape {shape}, which is more than 2^62 bytes",
                tensor.span,
                _where(sizes, *tensor.shape),
                "use smaller sizes",
            )


def _formula(expr: Expr, value: Value) -> str:
    return str(value) if isinstance(expr, Const) else f"{brief(expr)} = {value}"


def _where(sizes: Mapping[str, int], *exprs: Expr) -> str | None:
    values = ", ".join(f"{name}={sizes[name]}" for name in variables(*exprs) if name in sizes)
    return f"with {values}" if values else None


def _describe(parameter: Parameter, shape: tuple[int, ...]) -> str:
    return f"{parameter.name}({', '.join(map(brief, parameter.shape))}) has the shape {tuple(shape)}"


def _list_shapes(definition: Def, shapes: Mapping[str, tuple[int, ...]], size: str) -> str:
    return "\n".join(_describe(p, shapes[p.name]) for p in definition.parameters if Var(size) in p.shape)
