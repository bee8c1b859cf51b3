"""A call inside an expression to the callee's result, as one expression of the arguments.

def mix(num a, num b) -> (y) { step = b - a  y = a + step / 4 }
mix(X(i), X(i + 1))   ->   X(i) + (X(i + 1) - X(i)) / 4
"""

from __future__ import annotations

from collections.abc import Sequence

from tcdsl.arith.logic import conjunction
from tcdsl.check.conversions import check_argument
from tcdsl.check.scope import Scope
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.nodes import Cast, Def, Expr, Loop, Read, Reduction, Statement, Tensor, variables, walk
from tcdsl.ir.tensor.renaming import rename_statement
from tcdsl.ir.types import Type
from tcdsl.parser import syntax
from tcdsl.support.errors import SourceError, Span
from tcdsl.support.spelling import counted

_TRUE = build.const(True)


def check_argument_count(scope: Scope, node: syntax.Apply, callee: Def) -> None:
    given, parameters = len(node.arguments), callee.parameters
    if given > len(parameters) or any(parameter.default is None for parameter in parameters[given:]):
        hint = f"its inputs are ({', '.join(parameter.name for parameter in parameters)})"
        raise scope.error(node, f"{callee.name} takes {counted(len(parameters), 'argument')}, not {given}", hint)


class ScalarCall:
    """One call. After `result`, the other attributes say what went into it."""

    def __init__(self, scope: Scope, node: syntax.Apply) -> None:
        self.scope, self.node = scope, node
        self.callee = scope.callees(node.callee.name, Type.NUM)
        self.spans: dict[Expr, Span] = {}  # of the callee's divisions
        self.casts: set[Expr] = set()  # the conversions of its arguments and stores, and the callee's own to integers
        self.whole: set[Expr] = set()  # the arguments of parameters that are declared as integers
        self.defaults_num = False  # whether `num` got only untyped integers
        if obstacle := _obstacle(self.callee):
            name = self.callee.name
            raise SourceError(
                f"{name} cannot be called inside an expression, as {obstacle}",
                scope.file.span(node.callee),
                "only a def of scalars, with one output and no index or loop, can be",
                f"call it in a statement of its own: {', '.join(self.callee.outputs)} = {name}(...)",
            )
        check_argument_count(scope, node, self.callee)

    def result(self, given: Sequence[Expr], untyped_num: Type) -> Expr:
        """`untyped_num` is the callee's `num` if its arguments are only indices, sizes and integer literals."""
        defaults = [build.number(p.default) for p in self.callee.parameters[len(given) :] if p.default is not None]
        arguments = [*given, *defaults]
        callee = self._bound(arguments, untyped_num)
        nodes = [*self.node.arguments, *[self.node] * len(defaults)]
        values: dict[str, Expr] = {}
        for parameter, written, value, node in zip(
            callee.parameters, self.callee.parameters, arguments, nodes, strict=True
        ):
            check_argument(self.scope, node, value, f"{parameter.name} of {callee.name}", parameter.type)
            values[parameter.name] = self._stored(value, parameter.type, rounds=written.type is not Type.NUM)
            if written.type.is_integer:
                self.whole.add(value)
        for statement in callee.statements:
            statement = rename_statement(statement, values)
            self.spans.update(statement.spans)
            values[statement.target] = self._written(statement, callee.tensors[statement.target], values)
        result = values[callee.outputs[0]]
        own = set(walk(result)).difference(walk(*given))
        self.casts.update(node for node in own if isinstance(node, Cast) and node.type.is_integer)
        return _with_unused(result, given, {*self.scope.sizes, *self.scope.turns})

    def _bound(self, arguments: Sequence[Expr], untyped_num: Type) -> Def:
        """The callee, with `num` as the type in which its `num` arguments meet."""
        name, pairs = self.callee.name, zip(self.callee.parameters, arguments, strict=True)
        generic = [value for parameter, value in pairs if parameter.type is Type.NUM]
        if not generic:
            return self.callee
        num = build.common_type(*generic)
        if num is Type.BOOL:
            raise self.scope.error(self.node, f"{name} takes num, but is given bool", "convert it to a number first")
        self.defaults_num = num is Type.INDEX
        if num is Type.COMPLEX:
            num = self.scope.storage.default_float.complex
        elif num.is_weak:
            num = untyped_num if self.defaults_num else self.scope.storage.default_float
        try:
            return self.scope.callees(name, num)
        except SourceError as error:
            message, hint = f"{name} does not work with {num.value} for num", "cast the arguments to another type"
            raise SourceError(message, self.scope.file.span(self.node), str(error), hint) from None

    def _written(self, statement: Statement, tensor: Tensor, values: dict[str, Expr]) -> Expr:
        """What a scalar holds after a statement."""
        value, type = statement.value, tensor.type
        before = values.get(tensor.name, build.ZERO)
        if statement.reduction:
            value = _combined(statement.reduction, before, self._stored(value, type) if type.is_integer else value)
        if type.may_be_half and not tensor.declared and value.type is not type:
            value = build.select(_TRUE, value, build.cast(type, build.ZERO))  # a cast would round it
        value = self._stored(value, type, rounds=tensor.declared)
        if statement.guards:
            return build.select(conjunction(statement.guards), value, self._stored(before, type))
        return value

    def _stored(self, value: Expr, type: Type, rounds: bool = False) -> Expr:
        """An expression of a 16-bit float type has float32's precision until something `rounds` it."""
        is_rounded = isinstance(value, Cast) or (isinstance(value, Read) and self.scope.tensors[value.tensor].declared)
        if value.type is type and (is_rounded or not (rounds and type.may_be_half)):
            return value
        self.casts.add(cast := build.cast(type, value))
        return cast


def _obstacle(callee: Def) -> str | None:
    for parameter in callee.parameters:
        if parameter.shape:
            return f"its input {parameter.name} is a tensor"
    if len(callee.outputs) > 1:
        return f"it has {len(callee.outputs)} outputs"
    for tensor in callee.tensors.values():
        if tensor.shape:
            return f"it writes the tensor {tensor.name}"
    written = set()
    for item in callee.body:
        if isinstance(item, Loop):
            return f"it has a loop over {item.index.name}"
        if item.indices:
            return f"it reduces over {item.indices[0].name}"
        if item.reduction and item.reset:
            return f"it reduces with `{item.reduction.value}=!`"
        if item.reduction and item.target not in written:
            return f"it accumulates onto its output {item.target}"
        written.add(item.target)
    return None


def _combined(reduction: Reduction, total: Expr, term: Expr) -> Expr:
    if reduction in (Reduction.SUM, Reduction.PRODUCT):
        return build.binary(reduction.value, total, term)
    return build.call("logaddexp" if reduction is Reduction.LOGSUMEXP else reduction.value, total, term)


def _with_unused(result: Expr, arguments: Sequence[Expr], sizes: set[str]) -> Expr:
    """An argument that the callee ignores is never evaluated, but its indices still run, and its reads limit them."""
    used = set(walk(result))
    for argument in arguments:
        if argument not in used and not sizes.issuperset(variables(argument)):
            result = build.select(_TRUE, result, build.cast(result.type, build.binary("==", argument, argument)))
    return result
