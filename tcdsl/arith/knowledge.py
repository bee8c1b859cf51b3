"""Cheap, sound bounds on lowered integer expressions, from index ranges and the guards in force.

    known = Knowledge.of_ranges([y in 0:8, k in 0:3])
    known.interval(y - k)                        ->  (-2, 7)
    known.assuming(y >= k).interval(y - k)       ->  (0, 7)

An expression is a linear form over *atoms*: indices, reads, quotients and arithmetic that may wrap.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from tcdsl.arith.affine import Interval
from tcdsl.arith.integers import ceil_div
from tcdsl.ir.tensor.nodes import COMPARISONS, OPPOSITE, Binary, Call, Cast, Const, Expr, Index, Select, Unary, Var
from tcdsl.ir.types import Type

_MAX_RELATIONS = 64


@dataclass(frozen=True)
class _Linear:
    terms: Mapping[Expr, int]
    constant: int = 0

    def scaled(self, factor: int) -> _Linear:
        terms = {atom: factor * coefficient for atom, coefficient in self.terms.items() if factor}
        return _Linear(terms, factor * self.constant)

    def plus(self, other: _Linear, factor: int = 1) -> _Linear:
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * coefficient
            if not terms[atom]:
                del terms[atom]
        return _Linear(terms, self.constant + factor * other.constant)


@dataclass(frozen=True)
class Knowledge:
    """What holds at some place in a statement. Where no point gets there, any answer may come back."""

    _forms: dict[Expr, _Linear] = field(default_factory=dict)  # shared by a whole statement
    _unguarded: Knowledge | None = None
    _limits: Mapping[Expr, Interval] = field(default_factory=dict)  # of single atoms
    _relations: tuple[_Linear, ...] = ()  # each is 0 or more
    _nonzero: tuple[_Linear, ...] = ()
    _intervals: dict[Expr, Interval] = field(default_factory=dict, init=False)
    _atoms: dict[Expr, Interval] = field(default_factory=dict, init=False)

    @staticmethod
    def of_ranges(indices: Iterable[Index]) -> Knowledge:
        known = Knowledge()
        for index in indices:
            variable = Var(index.name)
            limits = known.interval(index.start)[0], known.interval(index.stop)[1] - 1
            known = replace(known, _limits={**known._limits, variable: limits})
            if not isinstance(index.start, Const):
                known = known._comparing(">=", variable, index.start)
            if not isinstance(index.stop, Const):
                known = known._comparing("<", variable, index.stop)
        return known

    def assuming(self, condition: Expr, holds: bool = True) -> Knowledge:
        """Learn from one comparison, negated or not; other conditions teach nothing."""
        match condition:
            case Unary("!", operand):
                return self.assuming(operand, not holds)
            case Binary(op, left, right) if op in COMPARISONS and left.type.is_integer:
                guarded = replace(self, _unguarded=self._unguarded or self)
                return guarded._comparing(op if holds else OPPOSITE[op], left, right)
        return self

    def interval(self, expr: Expr) -> Interval:
        if expr not in self._intervals:
            self._intervals[expr] = self._range(self._form(expr))
        return self._intervals[expr]

    def is_nonzero(self, expr: Expr) -> bool:
        least, greatest = self.interval(expr)
        return least > 0 or greatest < 0 or self._form(expr) in self._nonzero

    def is_less(self, left: Expr, right: Expr) -> bool:
        return self._least(self._form(right).plus(self._form(left), -1)) > 0

    def may_wrap(self, expr: Expr) -> bool:
        """Whether the exact result of this node's operation might not fit its type."""
        if self._linear(expr) is not None:
            return expr in self._form(expr).terms
        return not _fits(self._unwrapped(expr), expr.type)

    def _comparing(self, op: str, left: Expr, right: Expr) -> Knowledge:
        difference = self._form(left).plus(self._form(right), -1)
        opposite = difference.scaled(-1)
        if op == "!=":
            return replace(self, _nonzero=(*self._nonzero[-_MAX_RELATIONS:], difference, opposite))
        if op == "==":
            return self._at_least(difference, 0)._at_least(opposite, 0)
        return self._at_least(difference if ">" in op else opposite, 0 if "=" in op else 1)

    def _at_least(self, form: _Linear, bound: int) -> Knowledge:
        form = _Linear(form.terms, form.constant - bound)
        if len(form.terms) != 1:
            return replace(self, _relations=(*self._relations[-_MAX_RELATIONS:], form))
        [(atom, coefficient)] = form.terms.items()
        least, greatest = self._limits.get(atom, atom.type.limits)
        if coefficient > 0:
            least = max(least, -(form.constant // coefficient))
        else:
            greatest = min(greatest, form.constant // -coefficient)
        return replace(self, _limits={**self._limits, atom: (least, greatest)})

    def _form(self, expr: Expr) -> _Linear:
        if expr not in self._forms:
            # Forms are shared between places, so only the ranges may rule out wrapping.
            unguarded = self._unguarded or self
            form = unguarded._linear(expr)
            if form is None or not _fits(unguarded._box(form), expr.type):
                form = _Linear({expr: 1})
            self._forms[expr] = form
        return self._forms[expr]

    def _linear(self, expr: Expr) -> _Linear | None:
        """The exact result of a linear operation, before any wrapping."""
        match expr:
            case Const(value):
                return _Linear({}, int(value))
            case Cast(operand) if not operand.type.is_float and expr.type is not Type.BOOL:
                return self._form(operand)
            case Unary("-", operand):
                return self._form(operand).scaled(-1)
            case Binary("+" | "-" as op, left, right):
                return self._form(left).plus(self._form(right), 1 if op == "+" else -1)
            case Binary("*", Const(factor), operand) | Binary("*", operand, Const(factor)):
                return self._form(operand).scaled(int(factor))
        return None

    def _range(self, form: _Linear) -> Interval:
        if not self._relations:
            return self._box(form)
        return self._least(form), -self._least(form.scaled(-1))

    def _least(self, form: _Linear) -> int:
        """The best lower bound from cancelling an atom against one relation, or none."""
        least = self._box(form)[0]
        for relation in self._relations:
            for atom, theirs in relation.terms.items():
                ours = form.terms.get(atom, 0)
                if ours * theirs > 0:
                    rest = form.scaled(abs(theirs)).plus(relation, -abs(ours))
                    least = max(least, ceil_div(self._box(rest)[0], abs(theirs)))
        return least

    def _box(self, form: _Linear) -> Interval:
        least = greatest = form.constant
        for atom, coefficient in form.terms.items():
            low, high = self._atom(atom)
            least += coefficient * (low if coefficient > 0 else high)
            greatest += coefficient * (high if coefficient > 0 else low)
        return least, greatest

    def _atom(self, atom: Expr) -> Interval:
        if atom not in self._atoms:
            stated = self._limits.get(atom, atom.type.limits)
            self._atoms[atom] = stated  # a relation may lead from an atom's operands back to it
            least, greatest = self._unwrapped(atom)
            if _fits((least, greatest), atom.type):
                self._atoms[atom] = max(least, stated[0]), min(greatest, stated[1])
        return self._atoms[atom]

    def _unwrapped(self, atom: Expr) -> Interval:
        if (form := self._linear(atom)) is not None:
            return self._range(form)
        match atom:
            case Binary("*", left, right):
                return _hull(a * b for a in self.interval(left) for b in self.interval(right))
            case Binary("/", left, right) if min(divisors := self.interval(right)) > 0 or max(divisors) < 0:
                return _hull(a // b for a in self.interval(left) for b in divisors)
            case Binary("%", left, right) if (divisors := self.interval(right))[0] > 0:
                least, greatest = self.interval(left)
                return 0, divisors[1] - 1 if least < 0 else min(greatest, divisors[1] - 1)
            case Binary("%", _, right) if (divisors := self.interval(right))[1] < 0:
                return divisors[0] + 1, 0
            case Select(_, then, otherwise):
                return _hull((*self.interval(then), *self.interval(otherwise)))
            case Call("min" | "max" as function, arguments):
                pick = min if function == "min" else max
                lows, highs = zip(*map(self.interval, arguments), strict=True)
                return pick(lows), pick(highs)
            case Call("abs", (argument,)):
                least, greatest = self.interval(argument)
                return max(least, -greatest, 0), max(-least, greatest)
            case Call("sign"):
                return -1, 1
        return atom.type.limits


def _hull(values: Iterable[int]) -> Interval:
    ordered = sorted(values)
    return ordered[0], ordered[-1]


def _fits(interval: Interval, type: Type) -> bool:
    return type.limits[0] <= interval[0] and interval[1] <= type.limits[1]
