"""Cheap, sound bounds on a kernel's integer expressions, from index ranges and the guards in force.

    known = Knowledge.of_ranges([y in 0:8, k in 0:3])
    known.interval(y - k)                        ->  (-2, 7)
    known.assuming(y >= k).interval(y - k)       ->  (0, 7)

An expression is a linear form over *atoms*: indices, reads, quotients and arithmetic that may wrap.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from tcdsl.arith.affine import Affine, Form
from tcdsl.arith.extents import Size
from tcdsl.arith.integers import ceil_div
from tcdsl.arith.intervals import INTEGERS, Interval, fits, narrowed, of_node
from tcdsl.ir.tensor.nodes import COMPARISONS, OPPOSITE, Binary, Cast, Const, Expr, Index, Unary, Var
from tcdsl.ir.types import Type

_MAX_RELATIONS = 64


@dataclass(frozen=True)
class Knowledge:
    """What holds at some place in a statement. Where no point gets there, any answer may come back."""

    _forms: dict[Expr, Form] = field(default_factory=dict)  # shared by a whole statement
    _unguarded: Knowledge | None = None
    _limits: Mapping[Expr, Interval] = field(default_factory=dict)  # of single atoms
    _relations: tuple[Form, ...] = ()  # each is 0 or more
    _nonzero: tuple[Form, ...] = ()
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
        return self._least(self._form(right) - self._form(left)) > 0

    def may_wrap(self, expr: Expr) -> bool:
        """Whether the exact result of this node's operation might not fit its type."""
        if self._linear(expr) is not None:
            return expr in self._form(expr).terms
        return not fits(self._unwrapped(expr), expr.type)

    def _comparing(self, op: str, left: Expr, right: Expr) -> Knowledge:
        difference = self._form(left) - self._form(right)
        opposite = -difference
        if op == "!=":
            return replace(self, _nonzero=(*self._nonzero[-_MAX_RELATIONS:], difference, opposite))
        if op == "==":
            return self._at_least(difference, 0)._at_least(opposite, 0)
        return self._at_least(difference if ">" in op else opposite, 0 if "=" in op else 1)

    def _at_least(self, form: Form, bound: int) -> Knowledge:
        form = form - bound
        if len(form.terms) != 1 or isinstance(form.constant, Size):
            return replace(self, _relations=(*self._relations[-_MAX_RELATIONS:], form))
        [(atom, coefficient)] = form.terms.items()
        limits = narrowed(self._limits.get(atom, atom.type.limits), coefficient, form.constant)
        return replace(self, _limits={**self._limits, atom: limits})

    def _form(self, expr: Expr) -> Form:
        if expr not in self._forms:
            # Forms are shared between places, so only the ranges may rule out wrapping.
            unguarded = self._unguarded or self
            form = unguarded._linear(expr)
            if form is None or not fits(unguarded._box(form), expr.type):
                form = Affine({expr: 1})
            self._forms[expr] = form
        return self._forms[expr]

    def _linear(self, expr: Expr) -> Form | None:
        """The exact result of a linear operation, before any wrapping."""
        match expr:
            case Const(value):
                return Affine(constant=int(value))
            case Size():
                return Affine(constant=expr)
            case Cast(operand) if not operand.type.is_float and expr.type is not Type.BOOL:
                return self._form(operand)
            case Unary("-", operand):
                return -self._form(operand)
            case Binary("+" | "-" as op, left, right):
                return self._form(left) + self._form(right) * (1 if op == "+" else -1)
            case Binary("*", Const(factor), operand) | Binary("*", operand, Const(factor)):
                return self._form(operand) * int(factor)
        return None

    def _range(self, form: Form) -> Interval:
        if not self._relations:
            return self._box(form)
        return self._least(form), -self._least(-form)

    def _least(self, form: Form) -> int:
        """The best lower bound from cancelling an atom against one relation, or none."""
        least = self._box(form)[0]
        for relation in self._relations:
            for atom, theirs in relation.terms.items():
                ours = form[atom]
                if ours * theirs > 0:
                    rest = form * abs(theirs) - relation * abs(ours)
                    least = max(least, ceil_div(self._box(rest)[0], abs(theirs)))
        return least

    def _box(self, form: Form) -> Interval:
        return form.limits(self._atom)

    def _atom(self, atom: Expr) -> Interval:
        if atom not in self._atoms:
            stated = self._limits.get(atom, atom.type.limits)
            self._atoms[atom] = stated  # a relation may lead from an atom's operands back to it
            least, greatest = self._unwrapped(atom)
            if fits((least, greatest), atom.type):
                self._atoms[atom] = max(least, stated[0]), min(greatest, stated[1])
        return self._atoms[atom]

    def _unwrapped(self, atom: Expr) -> Interval:
        if (form := self._linear(atom)) is not None:
            return self._range(form)
        match atom:
            case Binary("/" | "%", _, divisor) if min(span := self.interval(divisor)) <= 0 <= max(span):
                return atom.type.limits  # a division by zero may give any value
        return of_node(atom, self.interval, INTEGERS) or atom.type.limits
