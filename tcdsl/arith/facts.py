"""Prove that a polynomial is never negative, whatever the symbolic sizes are.

Facts(sizes=["N"], indices=[i in 0:N]).nonnegative(N - 1 - i)   ->  True
Facts(sizes=["N"]).minimum(N, N / 2)                            ->  N / 2
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tcdsl.arith.overflow import may_wrap
from tcdsl.arith.polynomials import Polynomial, extremum, polynomial
from tcdsl.ir.tensor.nodes import Binary, Call, Expr, Index, Select, Var, walk
from tcdsl.ir.types import Type

_MAX_PROOF_STEPS = 400


@dataclass(frozen=True)
class Facts:
    """What is known: `sizes` are at least 0, `positive` names at least 1, `indices` inside their ranges."""

    sizes: Collection[str] = ()
    positive: Collection[str] = ()
    indices: Sequence[Index] = ()  # a range may use the indices before it

    def over(self, indices: Sequence[Index]) -> Facts:
        return Facts(self.sizes, self.positive, indices)

    def nonnegative(self, value: Expr | Polynomial) -> bool:
        """True if proved; False says nothing."""
        value = polynomial(value)
        if value.constant is not None:
            return value.constant >= 0
        return _Proof(self).holds(value)

    def proves(self, condition: Expr) -> bool:
        """Whether a comparison is sure to hold among unbounded integers."""
        match condition:
            case Binary("==", left, right):
                return polynomial(left) == polynomial(right)
            case Binary("<" | "<=" | ">" | ">=" as op, left, right):
                gap = polynomial(right) - polynomial(left)
                return self.nonnegative((gap if "<" in op else -gap) - (0 if "=" in op else 1))
        return False

    def always_holds(self, guard: Expr) -> bool:
        """Whether it is sure to hold in a kernel too, where arithmetic may wrap around."""
        return all(x.type is Type.INDEX for x in guard.operands) and not may_wrap(guard) and self.proves(guard)

    def minimum(self, *values: Polynomial) -> Polynomial:
        return self._extremum("min", values)

    def maximum(self, *values: Polynomial) -> Polynomial:
        return self._extremum("max", values)

    def _extremum(self, function: str, values: Iterable[Polynomial]) -> Polynomial:
        return extremum(function, values, None if self is NO_FACTS else self.nonnegative)


NO_FACTS = Facts()


class _Proof:
    """Shows `value >= 0` by replacing one atom after another with a bound of it, in a bounded search."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.ranges = {index.name: index for index in facts.indices}
        self.steps = 0

    def holds(self, value: Polynomial) -> bool:
        if value.constant is not None:
            return value.constant >= 0
        self.steps += 1
        if self.steps > _MAX_PROOF_STEPS:
            return False
        atoms = value.atoms
        if compound := [atom for atom in atoms if not isinstance(atom, Var)]:
            outermost = [node for node in walk(*compound) if node in compound][-1]
            return self._holds_without(value, outermost)
        by_name = {atom.name: atom for atom in atoms if isinstance(atom, Var)}
        for name in reversed(self.ranges):
            if name in by_name:
                return self._holds_without(value, by_name[name])
        return self._holds_by_signs(value)

    def _holds_by_signs(self, value: Polynomial) -> bool:
        """With each variable counted from its least value, no coefficient may be negative."""
        shifted = polynomial(0)
        for monomial, factor in value.terms.items():
            term = polynomial(factor)
            for name in (atom.name for atom in monomial if isinstance(atom, Var)):
                if name not in self.facts.positive and name not in self.facts.sizes:
                    return False
                term *= Polynomial.atom(Var(name)) + int(name in self.facts.positive)
            shifted += term
        plain = all(isinstance(atom, Var) for atom in shifted.atoms)
        return plain and all(factor >= 0 for factor in shifted.terms.values())

    def _holds_without(self, value: Polynomial, atom: Expr) -> bool:
        factor, rest = value.split(atom)
        for sign in (1, -1):
            if self.holds(factor * sign):
                for bound, scale in self._bounds(atom, lower=sign > 0):
                    # An integer above -1 is at least 0, hence the slack of `scale - 1`.
                    if self.holds(factor * bound + (rest + 1) * scale - 1):
                        return True
                break
        match atom:
            case Call("min" | "max", (a, b), Type.INDEX) | Select(_, a, b, Type.INDEX):
                return all(self.holds(factor * polynomial(case) + rest) for case in (a, b))
        return False

    def _bounds(self, atom: Expr, lower: bool) -> Iterator[tuple[Polynomial, Polynomial]]:
        """Pairs of a bound of `atom * scale` and a positive `scale`."""
        one = polynomial(1)
        match atom:
            case Var(name):
                index = self.ranges[name]
                yield polynomial(index.start) if lower else polynomial(index.stop) - 1, one
            case Call("min" | "max" as function, arguments, Type.INDEX) if lower == (function == "max"):
                yield from ((polynomial(argument), one) for argument in arguments)
            case Call("abs", _, Type.INDEX) if lower:
                yield polynomial(0), one
            case Binary("/" | "%" as op, left, right, Type.INDEX):
                numerator, divisor = polynomial(left), polynomial(right)
                if not self.holds(divisor):
                    return
                if op == "%":
                    yield polynomial(0) if lower else divisor - 1, one
                else:
                    yield numerator - divisor + 1 if lower else numerator, divisor
                if self.holds(numerator):
                    yield polynomial(0) if lower else numerator, one
