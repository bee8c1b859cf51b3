"""A syntax expression to a typed IR expression, with its names resolved and its lets substituted.

0 <= i < N   ->   Binary("&&", Binary("<=", 0, i), Binary("<", i, N)), and `i` is noted as an index
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tcdsl.arith.logic import conjunction
from tcdsl.check import bits
from tcdsl.check.complexes import refuse_misuse
from tcdsl.check.constants import PI
from tcdsl.check.conversions import describe_type
from tcdsl.check.index_calls import as_indices
from tcdsl.check.scalar_calls import ScalarCall
from tcdsl.check.scope import Scope, ScopeEntry
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.builtins import ARGUMENT_NAMES, BUILTINS, MAX_POLYGAMMA_ORDER
from tcdsl.ir.tensor.leading import ELLIPSIS, LEADING, has_leading
from tcdsl.ir.tensor.nodes import BIT_OPERATORS, CONNECTIVES, Const, Expr, Padded, Read, Var, reads
from tcdsl.ir.types import Type
from tcdsl.parser import syntax
from tcdsl.parser.builder import COMPLEX_TYPES
from tcdsl.parser.syntax import Node
from tcdsl.support.errors import CompilerBug, SourceError, Span
from tcdsl.support.spelling import counted, did_you_mean

# Functions of array libraries that the language has no need of.
_WRITTEN_OTHERWISE = {
    "sum": "sum in a statement of its own: S(i) +=! X(i, j)",
    "prod": "multiply in a statement of its own: P(i) *=! X(i, j)",
    "mean": "sum in a statement of its own, and divide by the size: M(i) +=! X(i, j) / X.1",
    "logsumexp": "reduce in a statement of its own: S(i) logsumexp=! X(i, j)",
    "argmax": "reduce in a statement of its own: P(i) argmax=! X(i, j)",
    "argmin": "reduce in a statement of its own: P(i) argmin=! X(i, j)",
    "cumsum": "sum in a statement of its own: S(i) +=! X(k) where i in 0:N, k in 0:i + 1",
    "rand": "write random(seed, n), with another n for each value",
    "clip": "write min(max(x, low), high)",
    "clamp": "write min(max(x, low), high)",
}


def starts_with_ellipsis(nodes: Sequence[Node]) -> bool:
    return bool(nodes) and isinstance(nodes[0], syntax.Name) and nodes[0].name == ELLIPSIS


class Resolver:
    """Resolves the expressions of one statement, signature or call."""

    def __init__(self, scope: Scope, target: str | None = None, pi_is_free: bool = False) -> None:
        self.scope = scope
        self.target = target
        self.pi_is_free = pi_is_free  # it names an index or a new size here, and not the constant
        self.lets: dict[str, Expr] = {}
        self.later_lets: set[str] = set()
        self.free: dict[str, syntax.Name] = {}  # names that are not in scope, at their first use
        self.spans: dict[Expr, Span] = {}
        self.casts: set[Expr] = set()  # the conversions that calls of defs made
        self.whole: set[Expr] = set()  # the values that calls of defs took as integers
        self._defaulted_lets: dict[str, Node] = {}
        self._defaulted = 0  # the calls so far whose `num` got only untyped integers
        self._untyped_num = scope.storage.default_float  # and what it then is
        self._integers: dict[Node, Expr] = {}
        self.row_numbers: list[tuple[str, syntax.Name]] = []  # each tensor with `...` that has an index in its place

    def bind_lets(self, lets: Sequence[syntax.Let]) -> None:
        self.later_lets = {let.name.name for let in lets}
        for let in lets:
            name = let.name.name
            self.scope.claim(let.name, "expression")
            if name in self.lets or name == self.target:
                raise self.scope.error(let.name, f"{name} is defined twice", "rename one of them")
            defaulted = self._defaulted
            self.lets[name] = self.resolve(let.value)
            if self._defaulted > defaulted:
                self._defaulted_lets[name] = let.value

    def locate(self, value: Expr, node: Node) -> Expr:
        span = self.spans.get(value)
        if span is None or node.start < span.start:
            self.spans[value] = self.scope.file.span(node)
        return value

    def condition(self, node: Node) -> Expr:
        value = self.resolve(node)
        if value.type is not Type.BOOL:
            message = f"a condition must be bool, but this is {describe_type(value.type)}"
            raise self.scope.error(node, message, "compare it with something: x != 0")
        return self.untyped(value)

    def integer(self, node: Node, role: str) -> Expr:
        value = self._preferring_integer(node)
        if not value.type.is_integer:
            message = f"a {role} must be an integer, but this is {describe_type(value.type)}"
            raise self.scope.error(node, message, "convert it with int(...)")
        return self.untyped(value)

    def _preferring_integer(self, node: Node) -> Expr:
        """A def's `num` takes indices as floats, unless that leaves a float where an integer must stand."""
        if node in self._integers:
            return self._integers[node]
        outer, defaulted = self._untyped_num, self._defaulted
        self._untyped_num = self.scope.storage.default_float
        value = self.resolve(node)
        if value.type.is_float and self._defaulted > defaulted:
            self._untyped_num = Type.INT64
            value = self._integers[node] = self.resolve(node)
        self._untyped_num = outer
        return value

    def untyped(self, value: Expr) -> Expr:
        """`value`, with the index arithmetic of called defs as if it were written out."""
        if not self.casts:
            return value
        forms = as_indices(value, self.casts)
        self.spans.update({new: self.spans[old] for old, new in forms.items() if old in self.spans})
        return forms[value]

    def static(self, node: Node, role: str, hint: str) -> Expr:
        value = self.integer(node, role)
        for read in reads(value):
            raise self.scope.error(node, f"a {role} cannot depend on the data in {read.tensor}", hint)
        return value

    def dimensions(self, nodes: Sequence[Node], resolve: Callable[[Node], Expr]) -> tuple[Expr, ...]:
        first = (self._leading(nodes[0]),) if starts_with_ellipsis(nodes) else ()
        return (*first, *map(resolve, nodes[len(first) :]))

    def subscripts(self, entry: ScopeEntry | None, nodes: Sequence[Node]) -> tuple[Expr, ...]:
        """`entry` is None for a tensor that these subscripts give its shape."""
        if not starts_with_ellipsis(nodes):
            values = tuple([self.integer(node, "subscript") for node in nodes])
            if entry and has_leading(entry.shape) and isinstance(values[0], Var) and values[0].name in self.free:
                self.row_numbers.append((entry.name, self.free[values[0].name]))
            return values
        self._leading(node := nodes[0])
        if entry and not (has_leading(entry.shape) or self.scope.open_in(entry.shape[0])):
            message = f"{entry.name} has no `...` among its dimensions"
            raise self.scope.error(node, message, "give it an index for each dimension, or declare it with `...`")
        name = self.scope.leading_index
        self.free.setdefault(name, syntax.Name(name, start=node.start, end=node.end))
        return (self.locate(Var(name), node), *[self.integer(node, "subscript") for node in nodes[1:]])

    def _leading(self, node: Node) -> Expr:
        if ELLIPSIS not in self.scope.sizes:
            message = "`...` has no meaning here: no input has it"
            raise self.scope.error(node, message, "start an input's dimensions with it: float(..., D) X")
        return LEADING

    def resolve(self, node: Node) -> Expr:
        match node:
            case syntax.Name():
                return self._name(node)
            case syntax.Apply():
                return self._apply(node)
            case syntax.Literal():
                return self._literal(node)
            case syntax.Group(inner):
                return self.resolve(inner)
            case syntax.Chain():
                return self._chain(node)
            case syntax.Compare(operands, ops):
                values = [self.resolve(operand) for operand in operands]
                bits.warn_of_precedence(self.scope, node)
                return conjunction(self._fitting(test, node) for test in map(build.binary, ops, values, values[1:]))
            case syntax.Select(condition, then, otherwise):
                return build.select(self.condition(condition), self.resolve(then), self.resolve(otherwise))
            case syntax.Prefix("!", operand):
                return build.unary("!", self.condition(operand))
            case syntax.Prefix("~", operand):
                return bits.inverted(self._bits("~", operand))
            case syntax.Prefix(_, operand):
                return self._negate(operand)
            case syntax.Padded():
                return self._padded(node)
            case syntax.Cast(type, (operand,)):
                return self._fitting(build.cast(self.scope.bind_type(type, node), self.resolve(operand)), node)
            case syntax.Cast(_, arguments):
                message = f"a cast takes 1 value, not {len(arguments)}"
                raise self.scope.error(node, message, "if this declares a tensor, finish the statement before it")
            case syntax.Dim():
                return self._dim(node)
        raise CompilerBug(f"{node} is not an expression")

    def _fitting(self, value: Expr, node: Node) -> Expr:
        refuse_misuse(self.scope, value, node)
        return value

    def _literal(self, node: syntax.Literal) -> Expr:
        text = node.text.lower()
        if text in ("true", "false"):
            return build.const(text == "true")
        if text in ("inf", "nan"):
            return build.const(float(text))
        if text.startswith("0x") or text.isdigit():
            digits = text.removeprefix("0x").lstrip("0") or "0"
            if len(digits) > 20 or (value := int(digits, 10 if text.isdigit() else 16)) >= 2**64:
                raise self.scope.error(node, "this integer does not fit in 64 bits", "write it as a float: 1e20")
            return build.const(value)
        if math.isinf(real := float(text.rstrip("fj"))):
            raise self.scope.error(node, "this number is too large for float64", "write inf for infinity")
        return build.imaginary(real) if text.endswith("j") else build.const(real)

    def _negate(self, node: Node) -> Expr:
        value = self.resolve(node)
        if not isinstance(value, Const) or value.type is Type.BOOL:
            return build.unary("-", value)
        if value.type.is_integer and value.value > 2**63:
            raise self.scope.error(node, "this integer does not fit in 64 bits", "write it as a float: -1e19")
        return build.const(-value.value)

    def _bits(self, op: str, node: Node) -> Expr:
        value = self._preferring_integer(node)
        bits.check_operand(self.scope, op, node, value)
        return value

    def _chain(self, node: syntax.Chain) -> Expr:
        if node.ops[0] in BIT_OPERATORS:
            total = self._bits(node.ops[0], node.operands[0])
            for op, operand in zip(node.ops, node.operands[1:], strict=True):
                total = bits.combined(op, total, self._bits(op, operand))
            return total
        resolve = self.condition if node.ops[0] in CONNECTIVES else self.resolve
        total = resolve(node.operands[0])
        for op, operand in zip(node.ops, node.operands[1:], strict=True):
            total = build.binary(op, total, resolve(operand))
            if op in "/%":
                so_far = Node(start=node.start, end=operand.end)
                self.locate(self._fitting(total, so_far), so_far)
        return total

    def _name(self, node: syntax.Name) -> Expr:
        name, scope = node.name, self.scope
        if name == ELLIPSIS:
            message = "`...` can stand only first in a list of dimensions or subscripts"
            raise scope.error(node, message, "write X(..., d). As a number, the size of all that it stands for is X.0")
        if name in self.lets:
            return self._let(name)
        if name in scope.sizes:
            return scope.sizes[name]
        if name in scope.open_sizes or name in scope.turns:
            return Var(name)
        if name in self.later_lets:
            hint = "a `where` name sees only the ones before it"
            raise scope.error(node, f"{name} is used before it is defined", hint)
        if name in scope.tensors or name in scope.outputs or name == self.target:
            return self._read(node, (), node)
        if name == PI and not self.pi_is_free:
            scope.refuse_local(node)
            return build.const(math.pi)
        self.free.setdefault(name, node)
        return Var(name)

    def _let(self, name: str) -> Expr:
        """The calls in a `where` name get the `num` of the place where it is used."""
        if (node := self._defaulted_lets.get(name)) is None:
            return self.lets[name]
        self._defaulted += 1
        if self._untyped_num is not Type.INT64:
            return self.lets[name]
        if node not in self._integers:
            self._integers[node] = self.resolve(node)
        return self._integers[node]

    def readable(self, name: syntax.Name) -> ScopeEntry:
        entry = self.scope.tensors.get(name.name)
        if entry is None or not self.scope.has_value(entry):
            self.scope.refuse_local(name)
            hint = f"write {name.name} in an earlier statement"
            if name.name == self.target:
                hint += f". For a recurrence, declare {name.name} with its sizes, and loop: for t in 0:T {{ ... }}"
            raise self.scope.error(name, f"{name.name} is read before it is written", hint)
        return entry

    def _read(self, name: syntax.Name, subscripts: Sequence[Node], node: Node) -> Expr:
        entry = self.readable(name)
        self.check_subscript_count(entry, len(subscripts), node)
        return self.locate(Read(entry.name, self.subscripts(entry, subscripts), entry.type), node)

    def check_subscript_count(self, entry: ScopeEntry, count: int, node: Node) -> None:
        if count != (rank := len(entry.shape)):
            indices = [
                *[ELLIPSIS] * has_leading(entry.shape),
                *"ijklmnopqrstuvwx",
                *(f"i{n}" for n in range(16, rank)),
            ][:rank]
            example = f"{entry.name}({', '.join(indices)})" if rank else entry.name
            message = f"{entry.name} has rank {rank}, but is given {counted(count, 'subscript')}"
            if has_leading(entry.shape):
                message += ", where its `...` counts as one"
            raise self.scope.error(node, message, f"write {example}")

    def _apply(self, node: syntax.Apply) -> Expr:
        name, arguments, scope = node.callee.name, node.arguments, self.scope
        if name in scope.statics and not arguments:
            return scope.sizes[name]
        meaning = "a `where` name" if name in self.later_lets else scope.describe(name)
        is_tensor = name in scope.tensors or name in scope.outputs
        if meaning and name in BUILTINS:
            entry = scope.tensors.get(name)
            if not (entry and scope.has_value(entry) and len(entry.shape) == len(arguments)):
                raise scope.error(node.callee, f"{name} is {meaning} here, which hides the builtin", "rename it")
        if name in COMPLEX_TYPES and not meaning:
            return self.resolve(syntax.Cast(COMPLEX_TYPES[name], arguments, start=node.start, end=node.end))
        if is_tensor or (name == self.target and name not in BUILTINS):
            return self._read(node.callee, arguments, node)
        if meaning:
            message = f"{name} is {'a scalar' if name in scope.statics else meaning}, so it takes no subscripts"
            raise scope.error(node, message, f"for a product, write {name} * (...)")
        if name not in BUILTINS:
            if name not in scope.called:
                raise self._unknown(node.callee)
            return self._call(node)
        if len(arguments) != (arity := BUILTINS[name].arity):
            nested = f"nest them: {name}({name}(a, b), c)" if name in ("min", "max") and arguments[2:] else None
            hint = nested or f"write {name}({', '.join(ARGUMENT_NAMES[:arity])})"
            raise scope.error(node, f"{name} takes {counted(arity, 'argument')}, not {len(arguments)}", hint)
        return self._fitting(self._builtin(name, arguments), node)

    def _builtin(self, name: str, arguments: Sequence[Node]) -> Expr:
        values = list(map(self._preferring_integer if name == "random" else self.resolve, arguments))
        if name == "relu" and values[0].type.is_integer:  # as `max`, sizes and bounds can be worked out from it
            return build.call("max", *values, build.ZERO)
        if name == "polygamma" and build.literal(values[0]) not in range(MAX_POLYGAMMA_ORDER + 1):
            message = f"the order of polygamma must be a literal from 0 to {MAX_POLYGAMMA_ORDER}"
            raise self.scope.error(arguments[0], message, "the order comes first: polygamma(1, x)")
        for node, value in zip(arguments, values, strict=True):
            if name == "random" and not (value.type.is_integer or value.type is Type.NUM):
                message = f"random takes two integers, but this is {describe_type(value.type)}"
                raise self.scope.error(node, message, "write random(seed, n), with another n for each value")
        return build.call(name, *values)

    def _call(self, node: syntax.Apply) -> Expr:
        call = ScalarCall(self.scope, node)
        value = call.result([self.resolve(argument) for argument in node.arguments], self._untyped_num)
        for part, span in call.spans.items():
            if part.operands and not isinstance(part, Read | Padded):
                self.spans.setdefault(part, span)
        self.casts |= call.casts
        self.whole |= call.whole
        self._defaulted += call.defaults_num
        return value

    def _unknown(self, node: syntax.Name) -> SourceError:
        name, scope = node.name, self.scope
        scope.refuse_local(node)
        if name in scope.file.defs:
            return scope.error(node, f"{name} is written later here, which hides the def", "rename one of them")
        hint = (
            did_you_mean(name, scope.tensors)
            or _WRITTEN_OTHERWISE.get(name)
            or did_you_mean(name, [*BUILTINS, *scope.file.defs])
            or f"the tensors so far are {', '.join(list(scope.tensors)[:20]) or 'none'}"
        )
        return scope.error(node, f"there is no tensor or builtin named {name}", hint)

    def _padded(self, node: syntax.Padded) -> Expr:
        read = self.resolve(node.read)
        if not isinstance(read, Read) or not read.subscripts:
            message = "the left side of `??` must be a read of a tensor"
            raise self.scope.error(node.read, message, "pad each read: (A(i) ?? 0) + (B(i) ?? 0)")
        written = node.default.operand if isinstance(node.default, syntax.Prefix) else node.default
        if not isinstance(written, syntax.Literal | syntax.Name | syntax.Dim | syntax.Group):
            message = "the right side of `??` must be a literal, a name or an expression in brackets"
            raise self.scope.error(written, message, "put brackets around it")
        return self.locate(build.padded(read, self.resolve(node.default)), node)

    def _dim(self, node: syntax.Dim) -> Expr:
        name, scope = node.tensor.name, self.scope
        if name not in scope.tensors:
            scope.refuse_local(node.tensor)
            if name in scope.outputs or name == self.target:
                raise scope.error(node, f"{name} has no shape yet", f"declare {name}, or write it first")
            raise scope.error(node.tensor, f"{name} is not a tensor here", did_you_mean(name, scope.tensors))
        shape = scope.tensors[name].shape
        if len(node.axis) > 9 or int(node.axis) >= len(shape):
            message = f"{name} has rank {len(shape)}, so it has no dimension {node.axis[:20]}"
            raise scope.error(node, message, "dimensions count from 0")
        return shape[int(node.axis)]
