"""The least and greatest value of an index expression as some indices run over their ranges.

ends(K - 1 - d*k, [k in 0:K], facts)   ->   (K - 1 - d*(K - 1), K - 1)

A range `a:b` has the ends `a` and `b - 1`, even when it is empty.
"""

from __future__ import annotations

from collections.abc import Sequence

from tcdsl.arith.facts import NO_FACTS, Facts
from tcdsl.arith.polynomials import Polynomial, polynomial
from tcdsl.ir.tensor.nodes import Binary, Call, Expr, Index, Select, Var, walk
from tcdsl.ir.types import Type

Ends = tuple[Polynomial, Polynomial]

_MAX_PROVED_CHOICES = 5  # a proof splits into cases at each min, max and `?:`


class _Unbounded(Exception):
    pass


def ends(value: Polynomial, indices: Sequence[Index], facts: Facts) -> Ends | None:
    """None if no bound is known. The last index goes first, since its range may use the others."""
    low = high = value
    try:
        for index in reversed(indices):
            sweep = _Sweep(index, facts)
            low, high = sweep.ends(low)[0], sweep.ends(high)[1]
    except _Unbounded:
        return None
    return low, high


class _Sweep:
    """Takes one index out of expressions."""

    def __init__(self, index: Index, facts: Facts) -> None:
        self.names = [index.name]
        self.facts = facts
        self.known: dict[Expr, Ends] = {Var(index.name): (polynomial(index.start), polynomial(index.stop) - 1)}

    def ends(self, value: Polynomial) -> Ends:
        low = high = polynomial(0)
        for atom in value.atoms if value.mentions(self.names) else ():
            if Polynomial.atom(atom).mentions(self.names):
                factor, value = value.split(atom)
                least, greatest = self._product(self.ends(factor), self._atom(atom))
                low, high = low + least, high + greatest
        return low + value, high + value

    def _product(self, a: Ends, b: Ends) -> Ends:
        nonnegative = self.facts.nonnegative
        if a[0] == a[1] and nonnegative(a[0]):
            return a[0] * b[0], a[0] * b[1]
        if a[0] == a[1] and nonnegative(-a[0]):
            return a[0] * b[1], a[0] * b[0]
        if nonnegative(a[0]) and nonnegative(b[0]):
            return a[0] * b[0], a[1] * b[1]
        corners = [x * y for x in a for y in b]
        return self.facts.minimum(*corners), self.facts.maximum(*corners)

    def _atom(self, atom: Expr) -> Ends:
        if atom not in self.known:
            if atom.type is not Type.INDEX:
                raise _Unbounded
            self.known[atom] = self._operation(atom)
        return self.known[atom]

    def _facts_about(self, atom: Expr) -> Facts:
        """Facts only shorten a min or max of bounds, which is not worth a proof at every level of a deep one."""
        choices = sum(isinstance(node, Call | Select) for node in walk(atom))
        return self.facts if choices <= _MAX_PROVED_CHOICES else NO_FACTS

    def _operation(self, atom: Expr) -> Ends:
        facts = self._facts_about(atom)
        match atom:
            case Binary("*", left, right):
                return self._product(self.ends(polynomial(left)), self.ends(polynomial(right)))
            case Binary(op, left, right) if not polynomial(right).mentions(self.names):
                divisor = polynomial(right)
                if divisor.terms and self.facts.nonnegative(divisor):
                    low, high = self.ends(polynomial(left))
                    if op == "/":
                        return low // divisor, high // divisor
                    wraps = not self.facts.nonnegative(low)
                    return polynomial(0), divisor - 1 if wraps else facts.minimum(divisor - 1, high)
                if divisor.terms and op == "/":  # it rises or falls, as the divisor's sign decides
                    quotients = [end // divisor for end in self.ends(polynomial(left))]
                    return facts.minimum(*quotients), facts.maximum(*quotients)
            case Call("min" | "max" as function, arguments):
                choose = facts.minimum if function == "min" else facts.maximum
                a, b = (self.ends(polynomial(argument)) for argument in arguments)
                return choose(a[0], b[0]), choose(a[1], b[1])
            case Call("abs", (argument,)):
                low, high = self.ends(polynomial(argument))
                return facts.maximum(polynomial(0), low, -high), facts.maximum(-low, high)
            case Select(_, then, otherwise):
                a, b = self.ends(polynomial(then)), self.ends(polynomial(otherwise))
                return facts.minimum(a[0], b[0]), facts.maximum(a[1], b[1])
        raise _Unbounded
