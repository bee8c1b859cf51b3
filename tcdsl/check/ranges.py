"""Range inference: an index gets the largest range that keeps its subscripts in bounds, in terms of the size names.

Y(i) +=! X(s*i + k) * W(k)   ->   k in 0:K, then i in 0:(N - K)/s + 1

Each round solves the subscripts that have just one index left without a range.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tcdsl.arith.polynomials import Polynomial, polynomial
from tcdsl.arith.symbolic_intervals import Ends, ends
from tcdsl.check.extents import distinct_extents
from tcdsl.check.guarded_form import DERIVE_IT, backward_axes, guard_clause
from tcdsl.check.protection import Use
from tcdsl.check.scope import Scope
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.build import ZERO
from tcdsl.ir.tensor.excerpts import brief
from tcdsl.ir.tensor.nodes import Binary, Expr, Index, Padded, Var, divisions, in_nesting_order, variables
from tcdsl.ir.types import Type
from tcdsl.parser import syntax
from tcdsl.support.errors import ExtentWarning, SourceError, Span
from tcdsl.support.spelling import did_you_mean


@dataclass(frozen=True)
class Problem:
    indices: Mapping[str, syntax.Name]  # each with its first use
    given: Mapping[str, Index]  # by a `where` or a declaration
    left: Collection[str]  # the indices in the left subscripts
    first_write: bool
    uses: Sequence[Use]
    spare_uses: Sequence[Use]  # they count only where no other does
    spans: Mapping[Expr, Span]


@dataclass(frozen=True)
class _Limit:
    """The range that one subscript allows, provided that `positive` are."""

    use: Use
    start: Expr
    stop: Expr
    positive: tuple[Expr, ...] = ()


def infer_ranges(scope: Scope, problem: Problem) -> tuple[Index, ...]:
    return _Inference(scope, problem).run()


def _flips_bits_of(subscript: Expr, name: str) -> bool:
    """`X(i ^ m)` only reorders a dimension of a suitable size, so as a last resort it counts as `X(i)` does."""
    return isinstance(subscript, Binary) and subscript.op == "^" and Var(name) in subscript.operands


class _Inference:
    def __init__(self, scope: Scope, problem: Problem) -> None:
        self.scope = scope
        self.problem = problem
        self.solved: dict[str, Index] = {}
        self.needs = {
            name: [used for used in variables(index.start, index.stop) if used in problem.indices]
            for name, index in problem.given.items()
        }

    def run(self) -> tuple[Index, ...]:
        self._release_given()
        while len(self.solved) < len(self.problem.indices):
            limits = self._round(self.problem.uses) or self._round(self.problem.spare_uses)
            if not limits:
                raise self._stuck()
            self.solved.update({name: self._intersect(name, found) for name, found in limits.items()})
            self._release_given()
        return tuple(in_nesting_order(self.solved[name] for name in self.problem.indices))

    def _release_given(self) -> None:
        """A given range holds once the indices in its bounds are solved."""
        while ready := [
            name
            for name, needs in self.needs.items()
            if name not in self.solved and all(needed in self.solved for needed in needs)
        ]:
            self.solved.update({name: self.problem.given[name] for name in ready})

    def _round(self, uses: Sequence[Use]) -> dict[str, list[_Limit]]:
        plain: defaultdict[str, list[_Limit]] = defaultdict(list)
        padded: defaultdict[str, list[_Limit]] = defaultdict(list)
        for use in uses:
            match [name for name in use.indices if name not in self.solved]:
                case [name] if name not in self.problem.given:
                    if limit := self._limit(use, name):
                        (padded if isinstance(use.read, Padded) else plain)[name].append(limit)
                    elif _flips_bits_of(use.subscript, name):
                        padded[name].append(_Limit(use, ZERO, self.scope.tensors[use.read.tensor].shape[use.axis]))
        for name, limits in plain.items():
            # A reduced index with a subscript to itself is not shortened by one that holds a left index.
            if name not in self.problem.left:
                kept = [limit for limit in limits if limit.use.indices.isdisjoint(self.problem.left)]
                if any(limit.use.indices == {name} for limit in limits):
                    plain[name] = kept
                elif name in padded and len(kept) < len(limits):
                    plain[name] = kept + padded[name]
        return plain or padded

    def _limit(self, use: Use, name: str) -> _Limit | None:
        size = self.scope.tensors[use.read.tensor].shape[use.axis]
        if isinstance(use.subscript, Var):
            return _Limit(use, ZERO, size)
        positive: list[Expr] = []
        allowed = self._solve(polynomial(use.subscript), name, (polynomial(0), polynomial(size) - 1), positive)
        return _Limit(use, allowed[0].expr, (allowed[1] + 1).expr, tuple(positive)) if allowed else None

    def _solve(
        self, value: Polynomial, name: str, within: Ends, positive: list[Expr], always: bool = True
    ) -> Ends | None:
        """The ends of the largest range of `name` that keeps `value` within the ends `within`.

        Without `always`, it has to be within them only at some values of the solved indices.
        """
        holders = [atom for atom in value.atoms if name in variables(atom)]
        if len(holders) != 1:
            return None
        factor, rest = value.split(holders[0])
        solved = list(self.solved.values())
        facts = self.scope.facts_over(solved)
        spread = ends(rest, solved, facts)
        if spread is None or factor.mentions(self.problem.indices):
            return None
        least, greatest = spread if always else reversed(spread)
        low, high = within[0] - least, within[1] - greatest
        if facts.nonnegative(-factor):
            factor, low, high = -factor, -high, -low
        low, high = low.ceil_div(factor), high // factor
        # A size may be 0 where it has cancelled, as in X(W*i + j) with H*W elements.
        divisors = [node.right for node in divisions(low.expr, high.expr) if node.op == "/"]
        if factor.expr in divisors or not facts.nonnegative(factor):
            positive.append(factor.expr)
        match holders[0]:
            case Var():
                return low, high
            case Binary(">>" | "<<" as op, left, count, Type.INDEX) if not low.terms:
                if not polynomial(count).mentions(self.problem.indices):
                    if op == ">>":
                        last = polynomial(build.binary("<<", (high + 1).expr, count)) - 1
                    else:
                        last = polynomial(build.binary(">>", high.expr, count))
                    return self._solve(polynomial(left), name, (low, last), positive, always)
            case Binary("/", left, right, Type.INDEX):
                numerator, divisor = polynomial(left), polynomial(right)
                if divisor.terms and not divisor.mentions(self.problem.indices):
                    if facts.nonnegative(-divisor):
                        numerator, divisor = -numerator, -divisor
                    if not facts.nonnegative(divisor):
                        positive.append(divisor.expr)
                    return self._solve(numerator, name, (low * divisor, (high + 1) * divisor - 1), positive, always)
        return None

    def _intersect(self, name: str, limits: Sequence[_Limit]) -> Index:
        for limit in limits:
            for value in limit.positive:
                self.scope.require_positive(value, f"sets the step of {name}", self._span(limit))
        self._warn_of_extents(name, limits)
        starts = list(dict.fromkeys(limit.start for limit in limits))
        stops = list(dict.fromkeys(limit.stop for limit in limits))
        facts = self.scope.facts
        stop = facts.minimum(*map(polynomial, stops)).expr if stops[1:] else stops[0]
        if name in self.problem.left:  # a new tensor starts at 0, and no write is below 0
            if self.problem.first_write:
                late = [limit for limit in limits if limit.start is not ZERO]
                stop_text = brief(stop) if late else ""
                for limit in late:
                    self._require_origin(name, limit, stop_text)
                starts = []
            starts = list(dict.fromkeys([ZERO, *starts]))
        start = facts.maximum(*map(polynomial, starts)).expr if starts[1:] else starts[0]
        return Index(name, start, stop)

    def _span(self, limit: _Limit) -> Span | None:
        return self.problem.spans.get(limit.use.read)

    def _require_origin(self, name: str, limit: _Limit, stop: str) -> None:
        condition = build.binary("<=", limit.start, ZERO)
        if self.scope.proves(condition):
            return
        span, start = self._span(limit), brief(limit.start)
        read = brief(limit.use.read, span)
        message = f"{read} makes {name} start at {start}, but a tensor starts at 0"
        narrow = f"`where {name} in {start}:{stop}` to leave zeros below"
        if clauses := self._guarded_form(limit.use):
            hint = f"add `where {clauses}` to take every term that exists, or {narrow}. {DERIVE_IT}"
        else:
            hint = f"add {narrow}, or give a `where` range from 0 and pad with a guard or `{read} ?? 0`"
        if polynomial(limit.start).constant is not None:
            raise SourceError(message, span, hint=hint)
        self.scope.require(condition, message, hint, span)

    def _guarded_form(self, use: Use) -> str | None:
        """The clauses that run the left indices for as long as a backward window still overlaps its tensor."""
        problem, read, ranges = self.problem, use.read, {}
        axes = backward_axes(read, problem.left, problem.indices)
        if use.axis not in axes:
            return None
        for axis in axes:
            subscript, size = read.subscripts[axis], self.scope.tensors[read.tensor].shape[axis]
            for name in variables(subscript):
                if name in problem.left and name not in problem.given:
                    within = polynomial(0), polynomial(size) - 1
                    if not (allowed := self._solve(polynomial(subscript), name, within, [], always=False)):
                        return None
                    ranges[name] = f"{name} in 0:{brief((allowed[1] + 1).expr)}"
        return ", ".join([*ranges.values(), guard_clause(read, axes)])

    def _warn_of_extents(self, name: str, limits: Sequence[_Limit]) -> None:
        extents: dict[Polynomial, _Limit] = {}
        for limit in limits:
            if isinstance(limit.use.subscript, Var):
                extents.setdefault(polynomial(limit.stop), limit)
        # With N + 1 elements in Start, `Start(i + 1)` uses the last one, which `Start(i)` seems to leave out.
        for limit in limits:
            stop, size = polynomial(limit.stop), self.scope.tensors[limit.use.read.tensor].shape[limit.use.axis]
            if stop in extents and ((polynomial(size) - stop).constant or 0) > 0:
                extents.pop(polynomial(size), None)
        if len(extents) > 1 and len(found := [extents[extent] for extent in distinct_extents(extents)]) > 1:
            listed = " and ".join(f"{brief(limit.stop)} in {limit.use.read.tensor}" for limit in found[:4])
            message = f"{name} has the extent {listed}; the smaller wins"
            hint = f"give the dimensions one size name, or give {name} a range with `where`"
            self.scope.warn(message, self._span(found[1]), hint, ExtentWarning)

    def _stuck(self) -> SourceError:
        problem = self.problem
        unsolved = [name for name in problem.indices if name not in self.solved]
        free = [name for name in unsolved if name not in problem.given]
        if not free:
            return self.scope.error(
                problem.indices[unsolved[0]],
                f"the range of {unsolved[0]} depends on itself"
                if len(unsolved) == 1
                else f"the ranges of {', '.join(unsolved)} depend on a cycle of bounds",
                "give one index a range that uses no other, and move the rest into an `if`",
            )
        counted = {name for use in problem.uses for name in use.indices}
        # An index that no subscript limits is the likelier cause, and may be a misspelt name.
        name = min(free, key=lambda name: (name in counted, name in problem.left))
        spelling = did_you_mean(name, [*self.scope.sizes, *self.scope.tensors]) if len(name) > 1 else None
        note = (
            "its subscripts are not linear in it, or hold another index that has no range"
            if name in counted
            else "it is in no subscript that counts: guarded, padded and data-dependent ones do not"
        )
        hint = f"add `where {name} in a:b`"
        return SourceError(
            f"cannot infer the range of {name}",
            self.scope.file.span(problem.indices[name]),
            note,
            f"{spelling} Otherwise {hint}" if spelling else hint,
        )
