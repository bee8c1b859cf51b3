"""The integer points of one statement, and the changes of variables that keep them the same points.

i in 0:8, if i % 2 == 0      --substitute i = 2*q + r, solve-->      q in 0:4
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tcdsl.arith.affine import (
    Affine,
    Form,
    coefficients,
    expr_of,
    form_of,
    hidden_indices,
    inequality,
    interval,
    is_index_arithmetic,
    is_linear,
    simplify,
    variable,
)
from tcdsl.arith.extents import Extent, Range, has_a_square, is_at_most, is_nonnegative, most, typical, typical_count
from tcdsl.arith.logic import FALSE, TRUE, guard_negation
from tcdsl.ir.nests.program import fresh_name
from tcdsl.ir.tensor.nodes import Binary, Expr, Unary, Var
from tcdsl.ir.types import Type
from tcdsl.lower.normalise.data_guards import data_guard, makes_a_circle, passed_on, ragged_lengths
from tcdsl.lower.normalise.guards import implied, linearised, on_integers

_TIGHTENING_ROUNDS = 8
_MAX_CASES = 32  # of one guard: each min or max in a sum doubles them


class EmptyDomain(Exception):
    """No point satisfies the constraints."""


@dataclass
class Domain:
    """The points in `ranges` where `guards` are `>= 0`, `equalities` are 0 and `conditions` hold.

    `subscripts` and `value` are carried along through each change of variables.
    """

    ranges: dict[str, Range]
    subscripts: list[Form]
    value: Expr
    guards: list[Form] = field(default_factory=list)
    equalities: list[Form] = field(default_factory=list)
    conditions: list[Expr] = field(default_factory=list)

    def copy(self) -> Domain:
        lists = list(self.guards), list(self.equalities), list(self.conditions)
        return Domain(dict(self.ranges), list(self.subscripts), self.value, *lists)

    def extent(self, index: str) -> Extent:
        return self.ranges[index][1] - self.ranges[index][0] + 1

    def typical_extent(self, index: str) -> int:
        return typical_count(self.extent(index))

    @property
    def volume(self) -> int:
        return math.prod(map(self.typical_extent, self.ranges))

    @property
    def ragged(self) -> dict[str, int]:
        return ragged_lengths(self.guards, self.ranges, self.subscripts, [self.value, *self.conditions])

    def add_index(self, like: str, low: Extent, high: Extent) -> str:
        if is_at_most(high + 1, low):
            raise EmptyDomain
        name = fresh_name(like, self.ranges)
        self.ranges[name] = (low, high)
        return name

    def require(self, condition: Expr) -> None:
        pending, seen = [condition], set()
        while pending:
            match condition := pending.pop():
                case _ if condition in seen:
                    pass
                case Binary("&&", left, right, _):
                    pending += [right, left]
                case Unary("!", operand, _) if guard_negation(operand) is not condition:
                    pending.append(guard_negation(operand))
                case Binary("==", left, right, _) if left.type is Type.INDEX and is_index_arithmetic(condition):
                    self.equalities.append(form_of(left) - form_of(right))
                case _ if (guard := inequality(condition)) is not None:
                    self.require_guard(guard)
                case _ if (guard := data_guard(condition, self.ranges)) is not None and self._may_bound(guard):
                    self.require_guard(guard)
                case _ if condition is FALSE:
                    raise EmptyDomain
                case _ if condition is not TRUE and condition not in self.conditions:
                    whole, is_same = on_integers(condition, self.ranges) or (TRUE, False)
                    pending.append(simplify(whole, self.ranges))
                    if not is_same:
                        self.conditions.append(condition)
            seen.add(condition)

    def _may_bound(self, guard: Form) -> bool:
        return not makes_a_circle(guard, self.guards)

    def pass_on_data_guards(self) -> None:
        for _ in range(len(self.ranges) - 1):  # the links of the longest chain
            for guard in list(passed_on(self.guards)):
                self.require_guard(guard)

    def require_guard(self, form: Form) -> None:
        for guard in (guard for each in (*implied(form, self.ranges), form) for guard in self._cases(each)):
            low, high = interval(guard, self.ranges)
            if is_at_most(high, -1):
                raise EmptyDomain
            if not is_nonnegative(low) and not any(known.implies(guard) for known in self.guards):
                self.guards = [known for known in self.guards if not guard.implies(known)] + [guard]

    def _cases(self, form: Form) -> list[Form]:
        cases = list(itertools.islice(linearised(form, self.ranges), _MAX_CASES + 1))
        return cases if len(cases) <= _MAX_CASES else [form.primitive()]

    def substitute(self, values: Mapping[str, Form]) -> None:
        """Remove indices by giving their values in terms of the others; their ranges become guards."""
        removed = {index: self.ranges.pop(index) for index in values}
        self._change(values)
        for index, (low, high) in removed.items():
            self.require_guard(values[index] - low)
            self.require_guard(-values[index] + high)

    def _change(self, values: Mapping[str, Form]) -> None:
        exprs = {index: expr_of(value) for index, value in values.items()}

        def changed(form: Form) -> Form:
            return form_of(simplify(expr_of(form), self.ranges, exprs))

        guards, conditions, self.guards, self.conditions = self.guards, self.conditions, [], []
        self.subscripts = [changed(subscript) for subscript in self.subscripts]
        self.equalities = [changed(equality) for equality in self.equalities]
        self.value = simplify(self.value, self.ranges, exprs)
        for guard in guards:
            self.require_guard(changed(guard))
        for condition in conditions:
            self.require(simplify(condition, self.ranges, exprs))

    def unit_indices(self, form: Form) -> list[str]:
        """The indices that `form == 0` can be solved for, the longest first."""
        hidden = hidden_indices(form)
        units = [index for index, c in coefficients(form).items() if abs(c) == 1 and index not in hidden]
        return sorted(units, key=self.typical_extent, reverse=True)

    def solve_for(self, index: str, equality: Form) -> None:
        self.substitute({index: equality.without(Var(index)) * -equality[Var(index)]})

    def solve_equalities(self) -> None:
        while self.equalities:
            equality = self.equalities.pop(0)
            step, constant = math.gcd(*equality.terms.values()), equality.constant
            if rest := constant % step if step else constant:
                if isinstance(rest, int):
                    raise EmptyDomain
                self.require_guard(Affine(constant=rest))
                self.require_guard(Affine(constant=-rest))
                equality -= 0 if step else rest
            equality = equality.primitive()
            units = self.unit_indices(equality)
            inner = [index for index in units if not any(form[Var(index)] for form in self.subscripts)]
            # Solving for a left index would turn a gather into a scatter through whatever is not linear.
            if solvable := inner or (units if is_linear(equality) else []):
                self.solve_for(solvable[0], equality)
            else:
                self.require_guard(equality)
                self.require_guard(-equality)

    def tighten(self, keep: frozenset[str] = frozenset()) -> None:
        """Shrink the ranges, except those of `keep`, to what the guards allow."""
        for _ in range(_TIGHTENING_ROUNDS):
            before = dict(self.ranges)
            for guard in list(self.guards):
                for index, coefficient in coefficients(guard).items():
                    if index not in keep:
                        greatest = interval(guard.without(Var(index)), self.ranges)[1]
                        # Under `N*i < j && j < i`, each round would raise the power of N, until it overflowed.
                        if not has_a_square(greatest - guard.constant):
                            self._narrow(index, 1 if coefficient < 0 else -1, greatest // abs(coefficient))
            if before == self.ranges:
                break
        self.substitute({index: Affine(constant=low) for index, (low, high) in self.ranges.items() if low == high})
        self.solve_equalities()

    def _narrow(self, index: str, sign: int, reach: Extent) -> None:
        """Take in that `sign * index <= reach`.

        Of two ends that only a call can compare, the range gets the typically nearer one, and the other is a guard.
        An extent that is a number stays one, so that a filter's taps can still be unrolled.
        """
        low, high = self.ranges[index]
        old = high if sign > 0 else -low
        if isinstance(high - low, int):
            reach = old + most(reach - old)
        if reach == old or not (is_at_most(reach, old) or typical(reach) < typical(old)):
            return
        low, high = self.ranges[index] = (low, reach) if sign > 0 else (-reach, high)
        if is_at_most(high + 1, low):
            raise EmptyDomain
        if not is_at_most(reach, old):
            self.require_guard(variable(index) * -sign + old)

    def bands(self) -> Iterator[tuple[Form, Extent]]:
        """Each `(form, width)` for which the guards say `0 <= form < width`."""
        for position, lower in enumerate(self.guards):
            for upper in self.guards[position + 1 :]:
                if not (gap := lower + upper).terms:
                    yield lower, gap.constant + 1

    def start_at_zero(self) -> None:
        """Shift each range to start at 0, and give the indices back the user's names where these are free."""
        ranges: dict[str, Range] = {}
        values = {}
        for index, (low, high) in self.ranges.items():
            name = fresh_name(index.split("'")[0], ranges)
            ranges[name], values[index] = (0, high - low), variable(name) + low
        self.ranges = ranges
        self._change(values)
