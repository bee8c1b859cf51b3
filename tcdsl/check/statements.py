"""One assignment to a Statement. Its target enters the scope with a type and a shape.

Y(i) +=! X(i + k) * W(k)   ->   i in 0:N - K + 1, k in 0:K, and Y is float32 with the shape (N - K + 1,)
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from tcdsl.arith.polynomials import polynomial
from tcdsl.check.cautions import warn_of_recurrence
from tcdsl.check.complexes import refuse_ordering
from tcdsl.check.constants import has_index_pi
from tcdsl.check.conversions import check_conversion
from tcdsl.check.expressions import Resolver
from tcdsl.check.positive import require_positive_statics
from tcdsl.check.protection import Use, counted_uses
from tcdsl.check.ranges import Problem, infer_ranges
from tcdsl.check.scope import Scope, ScopeEntry
from tcdsl.check.slips import warn_of_repeated_term, warn_of_rounded_quotients
from tcdsl.check.writers import prove_one_writer
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.bodies import assigned_part
from tcdsl.ir.tensor.leading import ELLIPSIS, over_leading
from tcdsl.ir.tensor.nodes import Expr, Index, Read, Reduction, Statement, Var, in_nesting_order, reads, variables
from tcdsl.ir.tensor.renaming import rename_statement
from tcdsl.ir.types import Type
from tcdsl.parser import syntax
from tcdsl.parser.text import MAX_INDICES, too_many_indices
from tcdsl.support.spelling import did_you_mean


def check_assignment(scope: Scope, node: syntax.Assignment) -> Statement:
    return _Assignment(scope, node).check()


class _Assignment:
    def __init__(self, scope: Scope, node: syntax.Assignment) -> None:
        self.scope, self.node, self.name = scope, node, node.target.name
        self.span = scope.file.span(node)
        self.entry = scope.writable(node.target)
        self.first_write = self.entry is None or not self.entry.written
        self.is_carried = self.entry is not None and scope.is_carried(self.entry)
        self.reduction = None if node.op == "=" else Reduction(node.op.rstrip("=!"))
        self.left_nodes = node.subscripts or ()
        scope.check_rank(node.target, len(self.left_nodes))

        self.resolver = resolver = Resolver(scope, self.name, has_index_pi(node, scope.tensors))
        if self.entry:
            resolver.check_subscript_count(self.entry, len(self.left_nodes), node.target)
        resolver.bind_lets([clause for clause in node.clauses if isinstance(clause, syntax.Let)])
        self.subscripts = tuple(map(resolver.locate, resolver.subscripts(self.entry, self.left_nodes), self.left_nodes))
        self.value = resolver.resolve(node.value)
        self.guards: list[Expr] = []
        self.exists: list[Expr] = []
        self.given: dict[str, Index] = {}
        self.range_nodes: dict[str, syntax.Range] = {}
        for clause in node.clauses:
            match clause:
                case syntax.Guard(condition):
                    self.guards.append(resolver.condition(condition))
                case syntax.Exists(value):
                    self.exists.append(resolver.resolve(value))
                case syntax.Range():
                    self._add_range(clause)
        self._range_leading()
        self.bounds = [bound for index in self.given.values() for bound in (index.start, index.stop)]
        self.left = [name for name in variables(*self.subscripts) if name in resolver.free]

    def check(self) -> Statement:
        scope, node = self.scope, self.node
        indices = self._indices()
        self._check_operator(indices)
        if self.entry is None:
            self._check_bare_left()
        elif self.first_write:
            self._give_declared_ranges(self.entry)

        written = Read(self.name, self.subscripts, self.entry.type if self.entry else self.value.type)
        spans = {written: scope.file.span(node.target), **self.resolver.spans}
        roots = [written, self.value, *self.guards, *self.exists, *self.bounds]
        require_positive_statics(scope, roots, indices, spans)
        guarded = [*(self.subscripts if self.first_write else [written]), self.value]
        uses = self._uses(guarded, indices)
        # `k <= t` caps k as a size would. If nothing else gives k a range, it is read as `k <= i` is.
        with_turns = self._uses(guarded, [*indices, *scope.turns]) if scope.loops else []
        spare = [use for use in with_turns if isinstance(use.subscript, Var) and use.subscript.name in indices]
        ranges = infer_ranges(scope, Problem(indices, self.given, self.left, self.first_write, uses, spare, spans))

        statement = Statement(
            self.name,
            self.subscripts,
            self.reduction,
            node.op.endswith("!"),
            ranges,
            tuple(self.guards),
            self.value,
            self.span,
            self.resolver.spans,
            keeps_rest=node.op.endswith("!") and self.is_carried,
        )
        roots += statement.bounds
        opened = scope.open_in(*roots)
        refuse_ordering(scope, node, self.reduction, self.value, self.entry)
        self._store({index.name: index.stop for index in ranges})
        if opened:
            scope.refuse_open(self.span, *roots)
            statement = rename_statement(statement, {name: scope.sizes[name] for name in opened})
        self._check_writers(statement)
        warn_of_recurrence(scope, statement)
        warn_of_repeated_term(scope, statement, node.value)
        warn_of_rounded_quotients(self.resolver, statement)
        return statement

    def _uses(self, guarded: Sequence[Expr], indices: Collection[str]) -> list[Use]:
        """A subscript with an index whose range is read from data says nothing about the others."""
        ragged: set[str] = set()
        for index in in_nesting_order(self.given.values()):
            if reads(index.start, index.stop) or not ragged.isdisjoint(variables(index.start, index.stop)):
                ragged.add(index.name)
        uses = counted_uses(self.guards, guarded, [*self.exists, *self.bounds], indices)
        return [use for use in uses if use.indices.isdisjoint(ragged)]

    def _check_writers(self, statement: Statement) -> None:
        name, op = self.name, self.node.op
        if self.reduction is None:
            hint = "use a reduction such as `+=!` or `max=!`, or compute each element from its own indices"
            prove_one_writer(self.scope, statement, hint)
        elif statement.keeps_rest or self.reduction.gives_index:
            indices, guards = assigned_part(statement)
            for index in indices:
                for other in variables(index.start, index.stop):
                    if other in self.resolver.free and other not in self.left:
                        message = f"`{op}` assigns {name} at each {index.name}, so that range cannot depend on {other}"
                        hint = f"give {index.name} a range that covers every {other}, and narrow it with `if`"
                        raise self.scope.error(self.range_nodes[index.name], message, hint)
            if self.reduction.gives_index:
                hint = f"put a bare index on the left, and choose its terms with `if`: {name}(s) {op} ... where if ..."
            else:
                hint = (
                    f"in a loop, `{op}` assigns each element that it names: "
                    f"clear the slice of {name} with `=`, and then use `{op[:-1]}`"
                )
            prove_one_writer(self.scope, replace(statement, indices=indices, guards=guards), hint)

    def _add_range(self, clause: syntax.Range) -> None:
        name = clause.index.name
        self.scope.claim(clause.index, "index")
        if name in self.resolver.lets or name == self.name:
            raise self.scope.error(clause.index, f"{name} is defined twice", "rename one of them")
        if name in self.given:
            hint = "keep one, and turn the other into an `if`"
            raise self.scope.error(clause.index, f"{name} has two ranges", hint)
        start, stop = (self.resolver.integer(bound, "bound") for bound in (clause.low, clause.high))
        self.given[name] = Index(name, start, stop)
        self.range_nodes[name] = clause

    def _range_leading(self) -> None:
        """An index in the place of `...` is more likely a slip than meant to number the rows, unless it has a range."""
        for tensor, index in self.resolver.row_numbers:
            if index.name not in self.given:
                message = f"{tensor} starts with `...`, but has the index {index.name} in that place"
                hint = f"write `...`, or number its rows by adding `where {index.name} in 0:{tensor}.0`"
                raise self.scope.error(index, message, hint)
        if (name := self.scope.leading_index) in self.resolver.free:
            self.given[name] = over_leading(name)

    def _indices(self) -> dict[str, syntax.Name]:
        free = self.resolver.free
        used = variables(*self.subscripts, self.value, *self.guards, *self.bounds)
        indices = {name: free[name] for name in used if name in free}
        if len(indices) > MAX_INDICES:
            raise too_many_indices(len(indices), self.span)
        if self.scope.loops or self.scope.ended:
            subscripts = [
                subscript for read in reads(self.value, *self.guards, *self.bounds) for subscript in read.subscripts
            ]
            for name in indices:
                if name not in (*self.given, *self.left, *variables(*subscripts)):
                    self.scope.refuse_local(indices[name])
        for name, clause in self.range_nodes.items():
            if name not in indices:
                spelling = did_you_mean(name, [index for index in indices if index not in self.given])
                message = f"{name} has a range, but is used nowhere else"
                raise self.scope.error(clause, message, spelling or "use it, or remove its range")
        for name in variables(*self.exists):
            if name in free and name not in indices:
                message = f"{name} is used only in `exists`, which is not evaluated"
                raise self.scope.error(free[name], message, "use it elsewhere, or put a constant in its place")
        return indices

    def _check_operator(self, indices: dict[str, syntax.Name]) -> None:
        scope, op = self.scope, self.node.op
        if self.reduction is None:
            for name, use in indices.items():
                if name not in self.left:
                    hint = "reduce over it with `+=!`, `*=!`, `min=!` or `max=!`, or add it to the left side"
                    spelling = did_you_mean(name, [*scope.sizes, *scope.tensors]) if len(name) > 1 else None
                    if name == scope.leading_index:
                        name, spelling = ELLIPSIS, None
                    message = f"the index {name} is not on the left, so it needs a reduction"
                    raise scope.error(use, message, spelling or hint)
        elif self.reduction.gives_index:
            self._check_one_reduced([name for name in indices if name not in self.left])
        elif self.first_write and not op.endswith("!") and scope.loops:
            message = f"{self.name} has no value yet for `{op}` to accumulate onto"
            hint = f"to accumulate over the turns, write {self.name} before the loop; `{op}!` starts afresh in each"
            raise scope.error(self.node.target, message, hint)
        elif self.first_write and not op.endswith("!") and self.name not in scope.outputs:
            message = f"{self.name} has no value yet for `{op}` to accumulate onto"
            spelling = did_you_mean(self.name, [*scope.tensors, *scope.outputs])
            hint = f"write `{op}!` to start afresh"
            raise scope.error(self.node.target, message, f"{spelling} Otherwise {hint}" if spelling else hint)

    def _check_one_reduced(self, reduced: Sequence[str]) -> None:
        scope, op = self.scope, self.node.op
        if not op.endswith("!"):
            raise scope.error(self.node, f"`{op}` cannot accumulate onto an index", f"write `{op}!`")
        if len(reduced) != 1:
            found = f"this statement has {len(reduced)}: {', '.join(reduced)}" if reduced else "all are on the left"
            hint = "merge them into one, as in X(k / M, k % M)" if reduced else f"write it like P(i) {op} X(i, k)"
            raise scope.error(self.node, f"`{op}` needs exactly one reduced index, but {found}", hint)

    def _index_name(self, subscript: Expr) -> str | None:
        return subscript.name if isinstance(subscript, Var) and subscript.name in self.left else None

    def _check_bare_left(self) -> None:
        for subscript, node in zip(self.subscripts, self.left_nodes, strict=True):
            self._check_shaping(subscript, node)

    def _check_shaping(self, subscript: Expr, node: syntax.Node) -> None:
        """`subscript` is to give a dimension its size."""
        name = self._index_name(subscript)
        hint = f"declare {self.name} with its sizes, as in float(N, M) {self.name}"
        if name is None:
            if not self.scope.turns.keys().isdisjoint(variables(subscript)):
                hint = f"{hint}, before the loop"
            elif isinstance(subscript, Var):
                hint = f"{subscript.name} is {self.scope.describe(subscript.name)}: rename the index, or {hint}"
            raise self.scope.error(node, f"only a bare index can give {self.name} its shape", hint)
        if name in self.given:
            index = self.given[name]
            for read in reads(index.start, index.stop):
                message = f"{name} gives {self.name} its shape, so its range cannot depend on the data in {read.tensor}"
                raise self.scope.error(self.range_nodes[name], message, hint)
            for other in variables(index.start, index.stop):
                if other in self.resolver.free:
                    message = f"{name} gives {self.name} its shape, so its range cannot depend on {other}"
                    raise self.scope.error(self.range_nodes[name], message, f"use an `if`, or {hint}")

    def _give_declared_ranges(self, entry: ScopeEntry) -> None:
        dims: dict[str, list[Expr]] = {}
        for subscript, node, dim in zip(self.subscripts, self.left_nodes, entry.shape, strict=True):
            name = self._index_name(subscript)
            if self.scope.open_in(dim):
                if name is None:
                    self.scope.refuse_open(self.scope.file.span(node), dim)
                self._check_shaping(subscript, node)
            elif name and name not in self.given:
                dims.setdefault(name, []).append(dim)
        for name, sizes in dims.items():
            stop = self.scope.facts.minimum(*map(polynomial, sizes)).expr if sizes[1:] else sizes[0]
            self.given[name] = Index(name, build.ZERO, stop)

    def _store(self, stops: dict[str, Expr]) -> None:
        scope, entry = self.scope, self.entry
        if entry is None or not entry.declared:
            scope.record(self.name, self.value, self.reduction)
        if entry is None:
            shape = self._extents(stops, self.subscripts)
            span = scope.file.span(self.node.target)
            entry = scope.add(ScopeEntry(self.name, scope.type_of(self.name), shape, span))
        elif entry.declared:
            self._check_declared_type(entry.type)
            if scope.open_in(*entry.shape):
                pairs = zip(self.subscripts, entry.shape, strict=True)
                extents = self._extents(stops, [left if scope.open_in(dim) else dim for left, dim in pairs])
                scope.agree(entry, extents, self.span)
        else:
            scope.retype(entry)
        entry.written = True

    def _check_declared_type(self, type: Type) -> None:
        scope, gives_index = self.scope, self.reduction is not None and self.reduction.gives_index
        if gives_index and (type is Type.BOOL or type.is_unsigned):
            message = f"{self.name} is declared {type.value}, but `{self.node.op}` gives an index, or -1"
            raise scope.error(self.node.target, message, "declare it int or int64")
        if self.reduction is Reduction.LOGSUMEXP and not type.is_float:
            message = f"{self.name} is declared {type.value}, but `{self.node.op}` gives a float"
            raise scope.error(self.node.target, message, "declare it float or double")
        if not gives_index:
            check_conversion(scope, self.node.value, self.value.type, self.name, type)

    def _extents(self, stops: dict[str, Expr], items: Sequence[Expr]) -> tuple[Expr, ...]:
        """`items`, with each index replaced by the end of its range."""
        return tuple(stops.get(item.name, item) if isinstance(item, Var) else item for item in items)
