"""Rewrites a def's running reductions so that their derivatives, of any order, take linear time too.

The terms get a tensor, and so do their totals so far, in which each result looks its own up:

    Y(i) *=! sin(X(k)) where k in 0:i + 1
    ->   T(k) *=! sin(X(k))   for k in 0:N { P(k) = (P(k - 1) ?? 1) * T(k) }   Y(i) *=! P(i)

The totals of a sum stay a running sum, as its derivatives are running sums too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tcdsl.arith.affine import form_of, hidden_indices, inequality
from tcdsl.arith.factors import Factor
from tcdsl.arith.logic import all_of, any_of, split_guards
from tcdsl.arith.polynomials import Polynomial, linear, polynomial
from tcdsl.arith.symbolic_intervals import ends
from tcdsl.ir.tensor.build import ONE, ZERO, binary, call, cast, padded, select
from tcdsl.ir.tensor.nodes import Body, Def, Expr, Index, Loop, Read, Reduction, Statement, Var, reads, substitute
from tcdsl.ir.types import Type, promote
from tcdsl.transforms.autodiff.activity import varying
from tcdsl.transforms.autodiff.arithmetic import add, choose
from tcdsl.transforms.autodiff.draft import Draft
from tcdsl.transforms.autodiff.steps import is_pointwise, with_indices_used
from tcdsl.transforms.running.match import Running, has_one_term_each, match_running

_EXTREMES = (Reduction.MIN, Reduction.MAX)
_FEW_TERMS = polynomial(8)  # at which the derivative of a maximum or logsumexp is faster term by term


def separate_running_reductions(definition: Def) -> Def:
    draft = Draft(definition)
    body = _separated(definition.body, (), draft)
    added = {name: tensor for name, tensor in draft.tensors.items() if name not in definition.tensors}
    return replace(definition, tensors={**definition.tensors, **added}, body=body) if added else definition


def _separated(body: Body, loops: tuple[Index, ...], draft: Draft, own: list[str] | None = None) -> Body:
    """`own` takes the new tensors that belong to no loop inside `body`."""
    items: list[Statement | Loop] = []
    for item in body:
        if isinstance(item, Loop):
            local = list(item.locals)
            inner = _separated(item.body, (*loops, item.index), draft, local)
            items.append(replace(item, body=inner, locals=tuple(local)))
        elif writer := _Writer.of(item, loops, draft):
            with draft.within(loops):
                *totals, results = writer.statements()
            if own is not None:
                own += writer.tensors
            items += [*totals, *_separated((results,), loops, draft, own)]  # another axis may run too
        else:
            items.append(item)
    return tuple(items)


class _Writer:
    """Writes one reduction. Its tensors have an element for each point of `axes`, counted from 0."""

    def __init__(self, running: Running, shape: Sequence[Polynomial], loops: Sequence[Index], draft: Draft) -> None:
        self.running, self.results, self.draft = running, running.results, draft
        self.facts = draft.facts.over((*loops, *running.results.indices))
        self.shape = tuple(draft.facts.maximum(size, polynomial(0)).expr for size in shape)
        self.axes = tuple(Index(axis.name, ZERO, size) for axis, size in zip(running.axes, self.shape, strict=True))
        self.is_filled = all(size == _length(axis) for axis, size in zip(running.axes, shape, strict=True))
        self.cell = tuple(Var(axis.name) for axis in self.axes)
        self.place = running.axes.index(running.along)
        self.tensors: list[str] = []
        self.guards = running.term_guards

    @staticmethod
    def of(statement: Statement, loops: Sequence[Index], draft: Draft) -> _Writer | None:
        target = draft.tensors[statement.target]
        running = next(match_running(statement, target.shape, draft.facts), None) if target.type.is_float else None
        if running is None or statement.value not in varying(statement.value, statement.tensors_read):
            return None
        if running.contracted or (statement.reduction is Reduction.SUM and _is_plain(statement)):
            return None  # each of its derivatives is one product, and so a running sum
        if statement.reduction in _EXTREMES and not has_one_term_each(running.results):
            return None
        if draft.facts.over(loops).nonnegative(_FEW_TERMS - _length(running.along)):
            return None
        spans = [ends(_length(axis), loops, draft.facts) for axis in running.axes]
        shape = [span[1] for span in spans if span]
        return _Writer(running, shape, loops, draft) if len(shape) == len(spans) else None

    def statements(self) -> Iterator[Statement | Loop]:
        if not self._takes_every_term():
            yield from self._reach()
        if self.results.reduction is Reduction.SUM:
            yield from self._sum()
        elif self.results.reduction in _EXTREMES:
            yield from self._extreme()
        else:
            yield from self._recurrence()

    def _takes_every_term(self) -> bool:
        running = self.running
        sharing = running.sharing
        if len(sharing) > 1 or not set(self.guards).issuperset([*self.results.guards, *running.has_terms[1:]]):
            return False
        line = linear(running.last, sharing[0].name)
        if line is None or line[0].constant not in (1, -1) or line[1].mentions([i.name for i in running.batch]):
            return False
        return self.facts.nonnegative(_length(sharing[0]) - _length(running.along))

    def _reach(self) -> Iterator[Statement]:
        """A term that no result takes is not evaluated: it may be out of bounds, or have a slope of NaN."""
        running, place = self.running, self.place
        at = self._offsets(Var(running.along.name))
        name = self._declare("reach", Type.INT64, self.shape[:place] + self.shape[place + 1 :])
        reach = self.draft.read(name, at[:place] + at[place + 1 :])
        how = Reduction.MIN if running.is_reversed else Reduction.MAX
        guards = (all_of([*running.has_terms, *self.results.guards]),)
        yield with_indices_used(
            Statement(name, reach.subscripts, how, True, self.results.indices, guards, running.last)
        )
        self.guards = (binary(">=" if running.is_reversed else "<=", Var(running.along.name), reach), *self.guards)

    def _sum(self) -> Iterator[Statement]:
        running = self.running
        type, term = self._type(), running.term[0][1] if running.term else ONE
        if running.scale:  # the total may be far larger than the results
            type, term = type.double, _in_double(running.term)
        terms = self._terms("terms", type, Reduction.SUM, term)
        totals = self._running("totals", Reduction.SUM, terms)
        yield from (terms, totals)
        tests = []
        if running.scale and (running.term_guards or running.inner):  # no terms give 0, whatever the scale
            taken = self._terms("taken", Type.INT32, Reduction.MAX, ONE)
            any_taken = self._running("any", Reduction.MAX, taken)
            yield from (taken, any_taken)
            tests.append(binary(">", self._last(any_taken.target), ZERO))
        yield self._finished(_scaled(self._last(totals.target), running.scale), tests)

    def _recurrence(self) -> Iterator[Statement | Loop]:
        how = self.running.reduction
        terms = self._terms(
            "terms", self._type().double if self.running.inner else self._type(), how, self.results.value
        )
        totals = self._declare("totals", self._type().double, self.shape)
        operands = self._previous(totals, how.identity(Type.REAL)), self._here(terms.target)
        total = binary("*", *operands) if how is Reduction.PRODUCT else call("logaddexp", *operands)
        yield from (terms, self._loop({totals: total}), self._finished(self._last(totals)))

    def _extreme(self) -> Iterator[Statement | Loop]:
        """The result is the extreme, which has no slopes, less the mean *change* of the terms that are tied for it."""
        how, term = self.running.reduction, self.results.value
        peaks = self._terms("peaks", self._type(), how, call("detach", term))
        own_peak = self.draft.read(peaks.target, self._offsets(Var(self.running.along.name)))
        is_peak = [_is_tied(term, own_peak)] if self.running.inner else []
        counts = self._terms("counts", Type.INT32, Reduction.SUM, ONE, *is_peak)
        changes = self._terms("changes", self._type(), Reduction.SUM, _change(term), *is_peak)
        yield from (peaks, counts, changes)

        best, ties, change = (
            self._declare(role, type, self.shape)
            for role, type in (("best", self._type()), ("ties", Type.INT64), ("change", Type.FLOAT64))
        )
        before, peak = self._previous(best, how.identity(Type.REAL)), self._here(peaks.target)

        def so_far(name: str, own: Statement) -> Expr:
            parts = (before, self._previous(name, ZERO)), (peak, self._here(own.target))
            return _of_tied(parts, self._here(best))

        yield self._loop(
            {best: call(how.value, before, peak), ties: so_far(ties, counts), change: so_far(change, changes)}
        )
        extreme, count, total = map(self._last, (best, ties, change))
        if self.results.reset:
            yield self._finished(_with_slopes(extreme, total, count))
            return
        old = self.draft.read(self.results.target, self.results.subscripts)
        both = call(how.value, call("detach", old), extreme)
        changed = _of_tied([(old, _change(old)), (extreme, total)], both)
        tied = _of_tied([(old, ONE), (extreme, count)], both)
        yield replace(self._finished(_with_slopes(both, changed, tied)), reduction=None)

    def _type(self) -> Type:
        return promote(self.results.value.type, self.draft.tensors[self.results.target].type).arithmetic

    def _declare(self, role: str, type: Type, shape: Sequence[Expr]) -> str:
        self.tensors.append(self.draft.declare(f"{self.results.target}_{role}", type, shape))
        return self.tensors[-1]

    def _offsets(self, along: Expr) -> tuple[Expr, ...]:
        """The subscripts for a point of the original statement."""
        points = (along if axis is self.running.along else Var(axis.name) for axis in self.running.axes)
        pairs = zip(points, self.running.axes, strict=True)
        return tuple((polynomial(point) - polynomial(axis.start)).expr for point, axis in pairs)

    def _terms(self, role: str, type: Type, how: Reduction, value: Expr, *when: Expr) -> Statement:
        """`value`, reduced over the inner indices."""
        running = self.running
        shifts = {axis.name: (polynomial(Var(axis.name)) + polynomial(axis.start)).expr for axis in running.axes}
        indices = (*(Index(axis.name, ZERO, _length(axis).expr) for axis in running.axes), *running.inner)
        guards = (all_of([*self.guards, *when]),) if self.guards or when else ()
        name = self._declare(role, type, self.shape)
        shifted = Statement(name, (), how, True, indices, guards, value).map(lambda expr: substitute(expr, shifts))
        if not running.inner and not guards and self.is_filled:
            shifted = replace(shifted, reduction=None, reset=False)  # which has simpler derivatives
        spans = {substitute(node, shifts): span for node, span in self.results.spans.items()}
        return with_indices_used(replace(shifted, subscripts=self.cell, span=self.results.span, spans=spans))

    def _running(self, role: str, how: Reduction, terms: Statement) -> Statement:
        along = self.axes[self.place]
        name = self.draft.index_name(along.name, [axis.name for axis in self.axes])
        at = Var(along.name)
        earlier = Index(name, at, along.stop) if self.running.is_reversed else Index(name, ZERO, binary("+", at, ONE))
        value = substitute(self._here(terms.target), {along.name: Var(name)})
        totals = self._declare(role, value.type, self.shape)
        return Statement(totals, self.cell, how, True, (*self.axes, earlier), (), value)

    def _loop(self, values: dict[str, Expr]) -> Loop:
        batch = self.axes[: self.place] + self.axes[self.place + 1 :]
        body = tuple(Statement(name, self.cell, None, False, batch, (), value) for name, value in values.items())
        return Loop(self.axes[self.place], body, self.running.is_reversed, span=self.results.span)

    def _here(self, name: str) -> Read:
        return self.draft.read(name, self.cell)

    def _previous(self, name: str, default: Expr) -> Expr:
        at = self.cell[self.place]
        step = binary("+" if self.running.is_reversed else "-", at, ONE)
        return padded(self.draft.read(name, (step if index is at else index for index in self.cell)), default)

    def _last(self, name: str) -> Read:
        return self.draft.read(name, self._offsets(self.running.last))

    def _assigns_all(self) -> bool:
        results = self.results
        sizes = dict(zip(results.subscripts, self.draft.tensors[results.target].shape, strict=True))
        if not results.reset or results.guards or not is_pointwise(results):
            return False
        return all(i.start is ZERO and polynomial(i.stop) == polynomial(sizes[Var(i.name)]) for i in results.indices)

    def _finished(self, value: Expr, tests: Sequence[Expr] = ()) -> Statement:
        results = self.results
        tests = [*(test for test in self.running.has_terms if not self.facts.always_holds(test)), *tests]
        if results.keeps_rest or self._assigns_all():  # an element with no terms is assigned all the same
            value, tests = choose(all_of(tests), value, self.running.reduction.identity(Type.REAL)), []
            results = (
                replace(results, reduction=None, reset=False, keeps_rest=False) if is_pointwise(results) else results
            )
        guards = (all_of([*tests, *results.guards]),) if tests or results.guards else ()
        return with_indices_used(replace(results, guards=guards, value=value))


def _is_plain(statement: Statement) -> bool:
    """Whether it only adds up elements, with bare indices on both sides, between limits that can be solved."""
    value, own = statement.value, {index.name for index in statement.indices}
    if not isinstance(value, Read) or not all(isinstance(x, Var) for x in (*statement.subscripts, *value.subscripts)):
        return False
    limits = [*map(form_of, statement.bounds), *filter(None, map(inequality, split_guards(*statement.guards)))]
    return not reads(*statement.bounds) and all(own.isdisjoint(hidden_indices(limit)) for limit in limits)


def _length(index: Index) -> Polynomial:
    return polynomial(index.stop) - polynomial(index.start)


def _scaled(value: Expr, scale: Sequence[Factor]) -> Expr:
    for op, factor in scale:
        value = binary(op, value, factor)
    return value


def _in_double(factors: Sequence[Factor]) -> Expr:
    if factors and factors[0][0] == "*":
        return _scaled(cast(factors[0][1].type.double, factors[0][1]), factors[1:])
    return _scaled(cast(Type.FLOAT64, ONE), factors)


def _change(value: Expr) -> Expr:
    """It has the slopes of `-value`, and taking it from `value` changes nothing, even at infinities and at -0.0."""
    return binary("-", select(call("isinf", value), ZERO, call("detach", value)), value)


def _with_slopes(extreme: Expr, change: Expr, ties: Expr) -> Expr:
    return binary("-", extreme, binary("/", change, call("max", ties, ONE)))


def _of_tied(parts: Sequence[tuple[Expr, Expr]], extreme: Expr) -> Expr:
    """The sum of the second of each pair whose first is tied for `extreme`."""
    a, b = (select(_is_tied(value, extreme), amount, ZERO) for value, amount in parts)
    return add(a, b)


def _is_tied(value: Expr, extreme: Expr) -> Expr:
    return any_of([binary("==", value, extreme), call("isnan", value)])
