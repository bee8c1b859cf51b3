"""The least and greatest value of an index expression as some indices run over their ranges.

ends(K - 1 - d*k, [k in 0:K], facts)   ->   (K - 1 - d*(K - 1), K - 1)

A range `a:b` has the ends `a` and `b - 1`, even when it is empty.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tcdsl.arith.facts import NO_FACTS, Facts
from tcdsl.arith.intervals import Order, of_node, of_operation
from tcdsl.arith.polynomials import Polynomial, polynomial
from tcdsl.ir.tensor.nodes import BIT_OPERATORS, Binary, Call, Expr, Index, Select, Var, reads, walk
from tcdsl.ir.types import Type

Ends = tuple[Polynomial, Polynomial]

_MAX_PROVED_CHOICES = 5  # a proof splits into cases at each min, max and `?:`


class _Unbounded(Exception):
    pass


def ends(value: Polynomial, indices: Sequence[Index], facts: Facts, may_be_loose: bool = False) -> Ends | None:
    """None if no bound is known. The last index goes first, since its range may use the others.

    With `may_be_loose`, a quotient or remainder by a divisor that moves has ends too, which may be far apart. So have
    some bit operators.
    """
    low = high = value
    try:
        for index in reversed(indices):
            sweep = _Sweep(index, facts, may_be_loose)
            low, high = sweep.ends(low)[0], sweep.ends(high)[1]
    except _Unbounded:
        return None
    return None if reads(low.expr, high.expr) else (low, high)


class _Sweep:
    """Takes one index out of expressions."""

    def __init__(self, index: Index, facts: Facts, may_be_loose: bool) -> None:
        self.names, self.may_be_loose = [index.name], may_be_loose
        self.order = Order(polynomial(0), facts.nonnegative, facts.minimum, facts.maximum)
        self.known: dict[Expr, Ends] = {Var(index.name): (polynomial(index.start), polynomial(index.stop) - 1)}

    def ends(self, value: Polynomial) -> Ends:
        low = high = polynomial(0)
        for atom in value.atoms if value.mentions(self.names) else ():
            if Polynomial.atom(atom).mentions(self.names):
                factor, value = value.split(atom)
                least, greatest = of_operation("*", [self.ends(factor), self._atom(atom)], self.order)
                low, high = low + least, high + greatest
        return low + value, high + value

    def _atom(self, atom: Expr) -> Ends:
        if atom not in self.known:
            if atom.type is not Type.INDEX:
                raise _Unbounded
            self.known[atom] = self._operation(atom)
        return self.known[atom]

    def _order_for(self, atom: Expr) -> Order[Polynomial]:
        """Facts only shorten a min or max of bounds, which is not worth a proof at every level of a deep one."""
        if sum(isinstance(node, Call | Select) for node in walk(atom)) <= _MAX_PROVED_CHOICES:
            return self.order
        return replace(self.order, minimum=NO_FACTS.minimum, maximum=NO_FACTS.maximum)

    def _operation(self, atom: Expr) -> Ends:
        match atom:
            case Binary("*", left, right):
                return of_operation("*", [self.ends(polynomial(left)), self.ends(polynomial(right))], self.order)
            case Binary("/" | "%" as op, left, right) if not self._is_plain_divisor(op, polynomial(right)):
                if not self.may_be_loose:
                    raise _Unbounded
                low, high = self.ends(polynomial(left if op == "/" else right))
                magnitude = self.order.maximum(-low, high)
                return -magnitude, magnitude
            case Binary(op) if op in BIT_OPERATORS and not self.may_be_loose:
                raise _Unbounded
            case Call("sign"):
                raise _Unbounded
        if found := of_node(atom, lambda operand: self.ends(polynomial(operand)), self._order_for(atom)):
            return found
        raise _Unbounded

    def _is_plain_divisor(self, op: str, divisor: Polynomial) -> bool:
        """Whether range inference takes a bound from dividing by it."""
        is_fixed = bool(divisor.terms) and not divisor.mentions(self.names)
        return is_fixed and (op == "/" or self.order.nonnegative(divisor))
