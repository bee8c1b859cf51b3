"""A *scatter*, a sum with formulas as left subscripts, to a *gather*, which has bare indices there and guards.

d_X(s*i + k) +=! d_Y(i) * W(k)
->   d_X(i) +=! d_Y((i - k)/s) * W(k) where if (i - k) % s == 0 && 0 <= (i - k)/s < d_Y.0

Each left subscript is set equal to a new index over the whole dimension, and the equations are solved
together. An eliminated index's range, and an equation with nothing left to solve for, become guards.
A subscript that is constant, reads data, is not affine or may wrap around stays on the left as it is. So does
one whose gather would try many points for each that counts, or that has to do with a range from data.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith.facts import Facts
from tcdsl.arith.logic import all_of, split_guards, within
from tcdsl.arith.overflow import may_wrap
from tcdsl.arith.polynomials import Polynomial, linear, normal_form, polynomial
from tcdsl.arith.symbolic_intervals import ends
from tcdsl.check.positive import must_be_positive
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.build import ZERO
from tcdsl.ir.tensor.nodes import (
    Binary,
    Const,
    Expr,
    Index,
    Read,
    Statement,
    Var,
    divisions,
    in_nesting_order,
    reads,
    rewrite,
    substitute,
    variables,
    walk,
)
from tcdsl.ir.types import Type
from tcdsl.transforms.gather_waste import MOST_WASTE, Elimination, tangled_axes
from tcdsl.transforms.ragged import ragged_axes

_MAX_INDICES = 30  # splitting adds indices; past this many, the statement stays a scatter


def gather(
    statement: Statement,
    shape: Sequence[Expr],
    facts: Facts,
    statics: Mapping[str, Type],
    large: Collection[str],
    free_name: Callable[[str, Collection[str]], str],
) -> Statement:
    """The same sum. Given a choice, the `large` indices are solved for, and the others stay reduced.

    `free_name(base, taken)` names a new index.
    """
    solver = _Solver(statement, shape, facts, statics, large)
    order = sorted(range(len(shape)), key=lambda axis: _difficulty(statement.subscripts[axis]))
    tangled = tangled_axes(statement.subscripts, [index.name for index in statement.indices])
    tangled |= ragged_axes(statement)
    for axis in order:
        if axis not in tangled and not may_wrap(statement.subscripts[axis], statics, bool(statement.guards)):
            solver = solver.with_axis_solved(axis)
    solver.solve_guards()
    gathered = solver.result(free_name)
    unsure = statics.keys() - facts.positive
    if _strides(gathered, unsure) <= _strides(statement, unsure):
        return gathered
    # With i = q + p, a subscript i*j makes p a stride, and the gradient would refuse the p = 0 that its def accepts.
    return _Solver(statement, shape, facts, statics, large).result(free_name)


def _strides(statement: Statement, scalars: Collection[str]) -> set[Var]:
    roots = [Read(statement.target, statement.subscripts, statement.value.type), statement.value, *statement.guards]
    uses = must_be_positive(scalars, roots, [index.name for index in statement.indices])
    return {scalar for scalar, node in uses if not isinstance(node, Binary)}


def _difficulty(subscript: Expr) -> tuple[bool, int]:
    return not isinstance(subscript, Var), len(variables(subscript))


def _var(name: str) -> Polynomial:
    return Polynomial.atom(Var(name))


def map_index_expressions(roots: Sequence[Expr], change: Callable[[Expr], Expr]) -> list[Expr]:
    """Apply `change` to each largest INDEX subexpression."""
    done: dict[Expr, Expr] = {}
    for node in walk(*roots, into=lambda node: () if node.type is Type.INDEX else node.operands):
        if node.type is Type.INDEX:
            done[node] = change(node)
        else:
            done[node] = node.with_operands([done[operand] for operand in node.operands])
    return [done[root] for root in roots]


@dataclass(frozen=True)
class _Solution:
    """`name` is `numerator / divisor`, and the division is exact."""

    name: str
    numerator: Polynomial
    divisor: Polynomial
    statics: Mapping[str, Type]

    def apply(self, expr: Expr) -> Expr:
        if self.name not in variables(expr):
            return expr
        if self.divisor.constant == 1 and isinstance(self.numerator.expr, Var):
            return substitute(expr, {self.name: self.numerator.expr})  # as the user wrote it
        value = (self.numerator // self.divisor).expr
        if may_wrap(expr, self.statics):
            return substitute(expr, {self.name: value})
        factor, rest = polynomial(expr).split(Var(self.name))
        multiple = factor // self.divisor
        if multiple * self.divisor == factor:
            expr = (multiple * self.numerator + rest).expr
        return normal_form(substitute(expr, {self.name: value}))


class _Solver:
    """A statement while its variables change. New indices have names that start with `#` until the end."""

    def __init__(
        self,
        statement: Statement,
        shape: Sequence[Expr],
        facts: Facts,
        statics: Mapping[str, Type],
        large: Collection[str],
    ):
        self.statement = statement
        self.shape = shape
        self.facts = facts
        self.statics = statics
        self.large = frozenset(large)
        self.subscripts = list(statement.subscripts)
        self.left: dict[str, Index] = {}
        self.open = {index.name: index for index in statement.indices}  # not solved for
        # What is left of each index's range, outermost first: an inner bound may rely on an outer one.
        self.range_guards: dict[str, list[Expr]] = {name: [] for name in self.open}
        self.guards = split_guards(*statement.guards)
        self.changes: list[Callable[[Expr], Expr]] = []  # the value gets them all in one pass
        self.names: dict[str, str] = {}  # for a new index, the user's name that suits it
        self.waste: float = 1  # the points that the gather tries for each one that counts
        self.axis = 0  # the one being solved
        self.dividends: dict[str, Polynomial] = {}  # of the quotients that it has made into indices

    def _copy(self) -> _Solver:
        other = _Solver(self.statement, self.shape, self.facts, self.statics, self.large)
        vars(other).update({k: v.copy() for k, v in vars(self).items() if isinstance(v, list | dict)})
        other.waste = self.waste
        return other

    def with_axis_solved(self, axis: int) -> _Solver:
        subscript = self.subscripts[axis]
        indices = [name for name in variables(subscript) if name in self.open or name in self.left]
        if not indices or subscript.type is not Type.INDEX or reads(subscript):
            return self
        trial, name = self._copy(), f"#{axis}"
        trial.axis, trial.dividends = axis, {}
        trial.left[name] = Index(name, ZERO, self.shape[axis])
        trial.names[name] = self.names.get(indices[0], indices[0])
        trial.subscripts[axis] = Var(name)
        trial._change(lambda expr: Var(name) if expr is subscript and subscript.operands else expr)
        return trial if trial._solve([(_var(name), polynomial(subscript))]) else self

    def _solve(self, equations: list[tuple[Polynomial, Polynomial]]) -> bool:
        """Each equation is a side without open indices, and a side to solve."""
        applied = len(self.changes)
        while equations:
            for change in self.changes[applied:]:
                equations = [(polynomial(change(a.expr)), polynomial(change(b.expr))) for a, b in equations]
            applied = len(self.changes)
            known, unknown = equations.pop(0)
            if not unknown.mentions(self.open):
                self.range_guards[f"#={len(self.range_guards)}"] = [build.binary("==", unknown.expr, known.expr)]
            elif undone := self._without_xor(known, unknown):
                equations.insert(0, undone)
            elif division := next(self._divisions(unknown), None):
                definition = self._split(division)
                if definition is None or len(self.open) > _MAX_INDICES:
                    return False
                equations[:0] = [(known, unknown), definition]
            elif (more := self._eliminate_best(known, unknown)) is not None:
                equations[:0] = more
            else:
                return False
        return True

    def _without_xor(self, known: Polynomial, unknown: Polynomial) -> tuple[Polynomial, Polynomial] | None:
        """`j = i ^ m` is `j ^ m = i`."""
        match unknown.expr:
            case Binary("^", left, right, Type.INDEX):
                for value, mask in (left, right), (right, left):
                    if not polynomial(mask).mentions(self.open):
                        return polynomial(build.binary("^", known.expr, mask)), polynomial(value)
        return None

    def _divisions(self, value: Polynomial) -> Iterator[Binary]:
        for atom in value.atoms:
            if isinstance(atom, Binary) and atom.op in "/%" and polynomial(atom.left).mentions(self.open):
                yield atom

    def _split(self, division: Binary) -> tuple[Polynomial, Polynomial] | None:
        """Make `a / d` and `a % d` two new indices, and return the equation that ties them to `a`."""
        dividend, divisor = polynomial(division.left), polynomial(division.right)
        span = ends(dividend, self._ordered_indices(), self.facts)
        if span is None or divisor.mentions([*self.open, *self.left]) or not self.facts.nonnegative(divisor):
            return None
        quotient, remainder = (f"#{letter}{len(self.changes)}" for letter in "qr")
        self.dividends[quotient] = dividend
        nonzero = self.facts.maximum(divisor, polynomial(1))
        new = (
            Index(quotient, (span[0] // nonzero).expr, (span[1] // nonzero + 1).expr),
            Index(remainder, ZERO, division.right),
        )
        source = next(name for name in variables(division.left) if name in self.open)
        for index, base in zip(new, (self.names.get(source, source), "r"), strict=True):
            self.open[index.name], self.names[index.name] = index, base
        self.range_guards = {quotient: [], remainder: [], **self.range_guards}

        def as_index(node: Expr) -> Expr:
            match node:
                case Binary("/" | "%" as op, left, right, Type.INDEX) if polynomial(right) == divisor:
                    offset = polynomial(left) - dividend
                    if (offset // divisor) * divisor == offset and not may_wrap(node, self.statics):
                        return (_var(quotient) + offset // divisor).expr if op == "/" else Var(remainder)
            return node

        self._change(lambda expr: rewrite(expr, as_index), in_ranges=False)
        return polynomial(0), dividend - divisor * _var(quotient) - _var(remainder)

    def _eliminate_best(self, known: Polynomial, unknown: Polynomial) -> list[tuple[Polynomial, Polynomial]] | None:
        """Solve for one index. Returns the equations that follow from it, or None if none can be."""
        present = [name for name in variables(*unknown.atoms) if name in self.open]
        for name in sorted(present, key=lambda name: self._rank(name, bool(known.terms))):
            parts = linear(unknown, name)
            if parts is None or parts[0].mentions([*self.open, *self.left]) or not self._can_go(name, present):
                continue
            factor, rest = parts
            for sign in (1, -1):
                if (nonzero := self._positive_where(factor * sign)) is not None:
                    numerator, divisor = (known - rest) * sign, factor * sign
                    self.waste *= self._waste_of(name, numerator, divisor)
                    if self.waste > MOST_WASTE:
                        return None
                    self.range_guards = {f"#>{len(self.changes)}": nonzero, **self.range_guards}
                    if known.constant is None and known.expr in self.subscripts:
                        self.names[variables(known.expr)[0]] = self.names.get(name, name)
                    return self._eliminate(name, numerator, divisor)
        return None

    def _waste_of(self, name: str, numerator: Polynomial, divisor: Polynomial) -> float:
        size = self.shape[self.axis]
        return Elimination(self.open[name], numerator, divisor, size, self.left, self.open, self.dividends).waste

    def _rank(self, name: str, for_left_side: bool) -> tuple[bool, bool, float]:
        index = self.open[name]
        extent = (polynomial(index.stop) - polynomial(index.start)).constant
        made_here = name.startswith("#")
        large = name in self.large or name.startswith("#q")
        return made_here and not for_left_side, not large, -float("inf") if extent is None else -extent

    def _can_go(self, name: str, present: Collection[str]) -> bool:
        """No range may come to depend on itself, nor divide by an index that now runs further."""
        dependent = {name}
        for index in self._ordered_indices():
            bounds = (index.start, index.stop)
            if not dependent.isdisjoint(variables(*bounds)):
                dependent.add(index.name)
                divisors = [division.right for division in divisions(*bounds)]
                if index.name in present or not dependent.isdisjoint(variables(*divisors)):
                    return False
        return True

    def _positive_where(self, factor: Polynomial) -> list[Expr] | None:
        """Guards that lose no point of the domain, and under which `factor` is positive."""
        if self.facts.nonnegative(factor - 1):
            return []
        stops = {index.stop for index in self.statement.indices if index.start is ZERO}
        sizes = [atom for atom in factor.atoms if isinstance(atom, Var) and atom in stops]
        nonempty = replace(self.facts, positive={*self.facts.positive, *(size.name for size in sizes)})
        return [build.binary(">", size, ZERO) for size in sizes] if nonempty.nonnegative(factor - 1) else None

    def _eliminate(self, name: str, numerator: Polynomial, divisor: Polynomial) -> list[tuple[Polynomial, Polynomial]]:
        equations, exact = [], []
        low_digits = Polynomial({m: -f for m, f in numerator.terms.items() if Polynomial({m: f}).mentions(self.open)})
        if divisor.constant != 1 and low_digits.terms and self._is_remainder(low_digits, divisor):
            # As in a reshape, `d*i + k` with k below d: both indices follow from the one subscript.
            whole = numerator + low_digits
            equations = [(whole % divisor, low_digits)]
            numerator, divisor = whole // divisor, polynomial(1)
        elif divisor.constant != 1:
            exact = [build.binary("==", build.binary("%", numerator.expr, divisor.expr), ZERO)]
        index = self.open.pop(name)
        self.range_guards[name] = [*exact, *within(index.start, Var(name), index.stop)]
        self._change(_Solution(name, numerator, divisor, self.statics).apply)
        return equations

    def _is_remainder(self, value: Polynomial, divisor: Polynomial) -> bool:
        facts = self.facts.over(self._ordered_indices())
        plain = not any(name.startswith("#") for name in variables(*value.atoms))
        return plain and facts.nonnegative(value) and facts.nonnegative(divisor - value - 1)

    def solve_guards(self) -> None:
        """A guard such as `r == 0` leaves nothing to sum over."""
        for guard in [*itertools.chain(*self.range_guards.values()), *self.guards]:
            match guard:
                case Binary("==", Var(name), Const(_, Type.INDEX) as value) if (
                    name in self.open and name.startswith("#") and self._can_go(name, ())
                ):
                    self._eliminate(name, polynomial(value), polynomial(1))

    def _change(self, change: Callable[[Expr], Expr], in_ranges: bool = True) -> None:
        def changed(exprs: Sequence[Expr]) -> list[Expr]:
            return map_index_expressions(exprs, change)

        self.changes.append(change)
        self.subscripts = changed(self.subscripts)
        self.guards = changed(self.guards)
        self.range_guards = {name: changed(guards) for name, guards in self.range_guards.items()}
        if in_ranges:
            self.open = {name: Index(name, *changed([i.start, i.stop])) for name, i in self.open.items()}

    def _ordered_indices(self) -> list[Index]:
        """Left indices first, and each range after the indices that it uses."""
        left = sorted(self.left.values(), key=lambda index: int(index.name[1:]))
        return in_nesting_order([*left, *self.open.values()])

    def result(self, free_name: Callable[[str, Collection[str]], str]) -> Statement:
        indices = self._ordered_indices()
        taken = {index.name for index in indices}
        names: dict[str, Var] = {}
        for name in (index.name for index in indices if index.name.startswith("#")):
            names[name] = Var(free_name(self.names[name], taken))
            taken.add(names[name].name)

        def named(expr: Expr) -> Expr:
            renamed = substitute(expr, names)
            # A normal form orders its terms by name.
            return normal_form(renamed) if renamed is not expr and normal_form(expr) is expr else renamed

        def changed(expr: Expr) -> Expr:
            for change in self.changes:
                expr = change(expr)
            return named(expr)

        final = [Index(names.get(i.name, i).name, *map_index_expressions([i.start, i.stop], named)) for i in indices]
        facts = self.facts.over(final)
        ranges = [guard for guards in self.range_guards.values() for guard in guards]
        guards = split_guards(*map_index_expressions([*ranges, *self.guards], named))
        is_unsure = any(may_wrap(guard, self.statics, is_guarded=True) for guard in self.statement.guards)
        needed = [guard for guard in guards if is_unsure or not facts.always_holds(guard)]
        return replace(
            self.statement,
            subscripts=tuple(map_index_expressions(self.subscripts, named)),
            indices=tuple(final),
            guards=(all_of(needed),) if needed else (),
            value=map_index_expressions([self.statement.value], changed)[0],
        )
