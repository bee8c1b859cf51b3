"""A call statement to the callee's statements, in the caller's names and sizes.

def square(float(M) A) -> (B) { B(i) = A(i) * A(i) }
T = square(X)   ->   T(i) = X(i) * X(i) where i in 0:N
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from tcdsl.arith.polynomials import normal_form, polynomial
from tcdsl.arith.solved_sizes import solved_sizes
from tcdsl.check.conversions import check_argument, check_conversion, describe_type
from tcdsl.check.expressions import Resolver
from tcdsl.check.leading_rank import statement_that_numbers_them, with_leading_rank
from tcdsl.check.scalar_calls import check_argument_count
from tcdsl.check.scope import Scope, ScopeEntry
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.bodies import in_their_loops, map_body
from tcdsl.ir.tensor.builtins import BUILTINS
from tcdsl.ir.tensor.excerpts import brief
from tcdsl.ir.tensor.leading import has_leading
from tcdsl.ir.tensor.nodes import (
    Def,
    Expr,
    Index,
    Loop,
    Parameter,
    Read,
    Statement,
    Tensor,
    Var,
    reads,
    substitute,
)
from tcdsl.ir.tensor.renaming import rename_body
from tcdsl.ir.types import Type
from tcdsl.parser import syntax
from tcdsl.parser.text import MAX_LOOP_DEPTH, loops_too_deep
from tcdsl.support.errors import SourceError
from tcdsl.support.spelling import counted, did_you_mean

# Tuning records are kept under a derivative's text, so a builtin that came after the first release renames nothing.
_LATER_BUILTINS = "angle complex conj digamma imag logaddexp polygamma random real relu rint"
_AVOIDED = BUILTINS.keys() - _LATER_BUILTINS.split()


class FreshNames:
    """Names for inlined tensors and indices that mean nothing else anywhere in the caller."""

    def __init__(self, definition: syntax.Def) -> None:
        self.nodes = (*definition.parameters, *definition.outputs, *definition.body)
        self.written: set[str] = set()  # by the user, in any role
        self.generated: set[str] = set()
        self.indices: dict[str, str] = {}
        self.counts: Counter[str] = Counter()

    def fresh(self, name: str) -> str:
        if not self.written:
            self.written = {n.name for n in syntax.descendants(*self.nodes) if isinstance(n, syntax.Name)}
        stem = re.sub(r"(?<=.)_[0-9]+$", "", name)
        while name in self.written or name in self.generated or name in _AVOIDED:
            self.counts[stem] += 1
            name = f"{stem}_{self.counts[stem]}"
        self.generated.add(name)
        return name

    def index(self, name: str) -> str:
        if name not in self.indices:
            self.indices[name] = self.fresh(name)
        return self.indices[name]


def inline_call(scope: Scope, node: syntax.Call, names: FreshNames) -> list[Statement | Loop]:
    return _Call(scope, node, names).inline()


def _needs_declaring(tensor: Tensor) -> bool:
    """Whether a callee's tensor counts as declared in the caller. For a 16-bit type, that would round its values."""
    return tensor.declared or not tensor.type.may_be_half


class _Call:
    def __init__(self, scope: Scope, node: syntax.Call, names: FreshNames) -> None:
        self.scope, self.node, self.names = scope, node, names
        self.span = scope.file.span(node)
        self.resolver = Resolver(scope)
        self.values: dict[str, Expr] = {}  # the callee's sizes and scalars
        self.tensors: dict[str, str] = {}
        self.callee = scope.callees(node.apply.callee.name, Type.NUM)
        self._check_counts()
        leading_rank = self._leading_rank()
        self.callee = self._with_leading_rank(self.callee, leading_rank)
        self.callee = self._with_leading_rank(scope.callees(self.callee.name, self._num()), leading_rank)

    def inline(self) -> list[Statement | Loop]:
        scope, callee = self.scope, self.callee
        self._bind_arguments()
        for requirement in callee.requirements:
            condition = substitute(requirement.condition, self.values)
            scope.require(condition, requirement.message, requirement.hint, requirement.span)

        before: list[Statement] = []
        after: list[Statement] = []
        for target, output in zip(self.node.targets, callee.outputs, strict=True):
            self._bind_result(target, callee.tensors[output], before, after)
        for tensor in callee.tensors.values():
            if tensor.name not in self.tensors:
                self._add_temporary(tensor)

        if len(scope.loops) + max(len(loops) for _, loops in in_their_loops(callee.body)) > MAX_LOOP_DEPTH:
            raise loops_too_deep(self.span)
        renamed = rename_body(callee.body, self.values, self.tensors, self.names.index)
        inlined = map_body(renamed, lambda each: replace(each, spans={**self.resolver.spans, **each.spans}))
        return [*before, *inlined, *after]

    def _check_counts(self) -> None:
        callee, node = self.callee, self.node
        check_argument_count(self.scope, node.apply, callee)
        if len(node.targets) != len(callee.outputs):
            message = f"{callee.name} has {counted(len(callee.outputs), 'output')}, not {len(node.targets)}"
            raise self.scope.error(node, message, f"its outputs are ({', '.join(callee.outputs)})")
        seen: set[str] = set()
        for target in node.targets:
            if target.name in seen:
                raise self.scope.error(target, f"{target.name} takes two results", "rename one of them")
            seen.add(target.name)

    def _arguments(self) -> Iterable[tuple[Parameter, syntax.Node]]:
        return zip(self.callee.parameters, self.node.apply.arguments, strict=False)

    def _leading_rank(self) -> int:
        """How many dimensions the callee's `...` stands for. The caller's own `...` is one."""
        for parameter, node in self._arguments():
            if has_leading(parameter.shape):
                name = syntax.ungrouped(node)
                entry = self.scope.tensors.get(name.name) if isinstance(name, syntax.Name) else None
                return max((len(entry.shape) if entry else 0) - len(parameter.shape) + 1, 0)
        return 1

    def _with_leading_rank(self, callee: Def, rank: int) -> Def:
        if rank == 1:
            return callee
        if statement := statement_that_numbers_them(callee):
            raise SourceError(
                f"{callee.name} numbers the rows of its `...`, so a def must pass one dimension there, not {rank}",
                self.span,
                f"it does so on line {statement.span.line}" if statement.span else None,
                "copy the tensor to one with a single leading dimension",
            )
        return with_leading_rank(callee, rank)

    def _num(self) -> Type:
        """The callee's `num`: the type of its first such tensor, or else of its scalars."""
        generic = [(parameter, node) for parameter, node in self._arguments() if parameter.type is Type.NUM]
        if not any(parameter.type is Type.NUM for parameter in self.callee.parameters):
            return Type.NUM
        generic.sort(key=lambda pair: not pair[0].shape)
        for parameter, node in generic:
            type = (self._tensor(parameter, node) if parameter.shape else self._scalar(node)).type
            if type is Type.BOOL:
                message = f"{parameter.name} of {self.callee.name} is num, but this is bool"
                raise self.scope.error(node, message, "convert it to a number first")
            if not type.is_weak:
                return type
        default = self.scope.storage.default_float
        return default.complex if any(self._scalar(node).type.is_complex for _, node in generic) else default

    def _tensor(self, parameter: Parameter, node: syntax.Node) -> ScopeEntry:
        scope, rank = self.scope, len(parameter.shape)
        name = syntax.ungrouped(node)
        wanted = f"{parameter.name} of {self.callee.name} has rank {rank}"
        if not isinstance(name, syntax.Name) or name.name in scope.sizes or name.name in scope.turns:
            hint = "pass a whole tensor by name; compute it in a statement of its own first"
            raise scope.error(node, f"{wanted}, but this is not a tensor", hint)
        if not scope.describe(name.name):
            scope.refuse_local(name)
            hint = did_you_mean(name.name, scope.tensors) or "write it in an earlier statement"
            raise scope.error(name, f"there is no tensor named {name.name}", hint)
        entry = self.resolver.readable(name)
        if len(entry.shape) != rank:
            message = f"{wanted}, but {entry.name} has rank {len(entry.shape)}"
            raise scope.error(node, message, "nothing is broadcast: pass a tensor of that rank")
        return entry

    def _scalar(self, node: syntax.Node) -> Expr:
        value = self.resolver.resolve(node)
        for name, use in self.resolver.free.items():
            self.scope.refuse_local(use)
            hint = did_you_mean(name, [*self.scope.sizes, *self.scope.tensors]) or "a call has no indices"
            raise self.scope.error(use, f"there is no size or scalar named {name}", hint)
        self.scope.refuse_open(self.span, value)
        return value

    def _bind_arguments(self) -> None:
        scope, callee = self.scope, self.callee
        for parameter in callee.parameters[len(self.node.apply.arguments) :]:
            assert parameter.default is not None
            self._bind_scalar(parameter, build.number(parameter.default), self.node.apply)
        dims = []
        for parameter, node in self._arguments():
            if not parameter.shape:
                self._bind_scalar(parameter, self._scalar(node), node)
                continue
            entry = self._tensor(parameter, node)
            if entry.type is not parameter.type and not (entry.type.is_generic or parameter.type.is_generic):
                raise scope.error(
                    node,
                    f"{parameter.name} of {callee.name} is {parameter.type.value}, "
                    f"but {entry.name} is {entry.type.value}",
                    f"cast {entry.name} in a statement of its own first",
                )
            self.tensors[parameter.name] = entry.name
            dims += [(parameter, entry, node, axis) for axis in range(len(entry.shape))]
        for parameter, entry, _, axis in dims:
            if isinstance(dim := parameter.shape[axis], Var):
                self.values.setdefault(dim.name, entry.shape[axis])
        self._solve_sizes()
        for parameter, entry, node, axis in dims:
            dim, extent = parameter.shape[axis], entry.shape[axis]
            wanted = substitute(dim, self.values)
            if wanted is not extent:
                formula = brief(dim) if wanted is dim else f"{brief(dim)} = {brief(wanted)}"
                scope.require(
                    build.binary("==", extent, wanted),
                    f"dimension {axis} of {entry.name} is {brief(extent)}, "
                    f"but {parameter.name} of {callee.name} needs {formula}",
                    "the two must be equal: nothing is broadcast",
                    scope.file.span(node),
                )

    def _solve_sizes(self) -> None:
        for size in solved_sizes(self.callee.parameters):
            name, parameter, axis = size.name, size.parameter, size.axis
            entry = self.scope.tensors[self.tensors[parameter.name]]
            message = (
                f"dimension {axis} of {entry.name} is {brief(entry.shape[axis])}, but {parameter.name} of "
                f"{self.callee.name} needs {brief(parameter.shape[axis])}, for just one {name} of 0 or more"
            )
            hint = "pass a tensor with a shape that fits"
            factor = polynomial(substitute(size.factor, self.values))
            if factor.constant == 0:
                raise SourceError(message, self.span, hint=hint)
            if factor.constant is None:
                self.scope.require(build.binary("!=", factor.expr, build.ZERO), message, hint, self.span)
            self.values[name] = normal_form(substitute(size.formula, {**self.values, name: entry.shape[axis]}))
            self.scope.require(build.binary(">=", self.values[name], build.ZERO), message, hint, self.span)

    def _bind_scalar(self, parameter: Parameter, value: Expr, node: syntax.Node) -> None:
        scope, type, name = self.scope, parameter.type, f"{parameter.name} of {self.callee.name}"
        value = self.resolver.untyped(value) if parameter.static else value
        if parameter.static and (value.type is not Type.INDEX or reads(value)):
            problem = "depends on data" if reads(value) else f"is {describe_type(value.type)}"
            hint = "pass a formula of integer literals, sizes and integer scalars"
            raise scope.error(node, f"{name} is a static integer, but this {problem}", hint)
        check_argument(scope, node, value, name, type)
        exact = parameter.static or value.type is type
        self.values[parameter.name] = value if exact else build.cast(type, value)

    def _shape(self, tensor: Tensor) -> tuple[Expr, ...]:
        return tuple(normal_form(substitute(dim, self.values)) for dim in tensor.shape)

    def _add_temporary(self, tensor: Tensor) -> ScopeEntry:
        name = self.tensors[tensor.name] = self.names.fresh(tensor.name)
        shape, inlined = self._shape(tensor), _needs_declaring(tensor)
        return self.scope.add(ScopeEntry(name, tensor.type, shape, tensor.span, written=True, inlined=inlined))

    def _bind_result(
        self, target: syntax.Name, output: Tensor, before: list[Statement], after: list[Statement]
    ) -> None:
        """The callee writes straight into a new tensor of its own type, and otherwise into a copy."""
        scope, name, shape = self.scope, target.name, self._shape(output)
        entry = scope.writable(target)
        if entry is None or not entry.declared:
            scope.record(name, Read(output.name, (), output.type), None)
        if entry is None:
            entry = scope.add(ScopeEntry(name, scope.type_of(name), shape, self.span))
        elif len(entry.shape) != len(shape):
            message = f"{name} has rank {len(entry.shape)}, but this result has rank {len(shape)}"
            raise scope.error(target, message, "take the result in a new tensor")
        elif entry.declared:
            check_conversion(scope, self.node.apply, output.type, name, entry.type)
        else:
            scope.retype(entry)
        scope.agree(entry, shape, self.span)

        # The callee's declaration rounds its own result, and not what the caller writes there afterwards.
        is_unrounded = output.type.may_be_half and not entry.declared and name not in scope.outputs
        rounds_too_much = is_unrounded and output.declared and name in scope.rewritten
        direct = not (entry.written or scope.is_carried(entry)) and entry.type is output.type and not rounds_too_much
        first = next(statement for statement in self.callee.statements if statement.target == output.name)
        accumulates = first.reduction is not None and not first.reset
        if accumulates and not (entry.written or (direct and name in scope.outputs)):
            assert first.reduction is not None
            raise scope.error(
                target,
                f"{self.callee.name} accumulates onto {output.name}, but {name} has no value yet",
                f"write {name} first, or write `{first.reduction.value}=!` in {self.callee.name}",
            )
        if direct:
            self.tensors[output.name] = name
            entry.inlined = _needs_declaring(output)
        else:
            copy = self._add_temporary(output)
            before += [self._copy(entry, copy)] if accumulates else []
            after.append(self._copy(copy, entry))
        entry.written = True

    def _copy(self, source: ScopeEntry, target: ScopeEntry) -> Statement:
        names = [self.names.index(f"i{axis}") for axis in range(len(target.shape))]
        indices = tuple(Index(name, build.ZERO, size) for name, size in zip(names, target.shape, strict=True))
        subscripts = tuple(map(Var, names))
        value = Read(source.name, subscripts, source.type)
        return Statement(target.name, subscripts, None, False, indices, (), value, self.span)
