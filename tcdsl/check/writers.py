"""The proof that no two points of an `=` statement reach one element.

Y(2*i + k) = ... with k in 0:2   ->   proved
Y(2*i + k) = ... with k in 0:K   ->   a requirement that the call checks
Y(i, j + P(i)) = ...             ->   proved, if j's range is too short for the sum to wrap around
Y(P(i)) = ...                    ->   an error

An element fixes the value of each left subscript. From those the proof recovers one index after another.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from tcdsl.arith.bits import low_zeros
from tcdsl.arith.polynomials import Polynomial, polynomial
from tcdsl.arith.symbolic_intervals import ends
from tcdsl.check.scope import Scope
from tcdsl.ir.tensor import build
from tcdsl.ir.tensor.nodes import Binary, Expr, Index, Statement, Unary, Var, reads, variables, walk
from tcdsl.ir.types import Type
from tcdsl.support.errors import SourceError

_Terms = dict[Expr, Polynomial]  # the unknown atoms of a value, and their static factors
_MAX_ORDERED_TERMS = 3  # with symbolic factors, each order of this many terms is tried


def prove_one_writer(scope: Scope, statement: Statement, hint: str) -> None:
    if all(Var(index.name) in statement.subscripts for index in statement.indices):
        return
    message = f"two points may write the same element of {statement.target}"
    proof = _Proof(scope, statement)
    while proof.unknown:
        if proof.step():
            continue
        undetermined = ", ".join(proof.unknown)
        condition = proof.conditional_step()
        if condition is None or reads(condition):
            note = f"the left subscripts do not determine {undetermined}"
            raise SourceError(message, statement.span, note, hint)
        fixed = [i for i in statement.indices if not proof.varies(i.start, i.stop) and not reads(i.start, i.stop)]
        empty = [build.binary("<=", index.stop, index.start) for index in fixed]
        scope.require(_join("||", [condition, *empty]), message, hint, statement.span)


def _join(op: str, conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(functools.partial(build.binary, op), conditions)


class _Proof:
    def __init__(self, scope: Scope, statement: Statement) -> None:
        self.indices = statement.indices
        self.names = [index.name for index in statement.indices]
        self.facts = scope.facts_over(statement.indices)
        self.known: set[Expr] = set()  # atoms that are equal at any two points which reach one element
        self.values = [polynomial(subscript) for subscript in statement.subscripts]  # and these are too
        self.values += _equalities(statement.guards)
        self.eliminated = False

    @property
    def unknown(self) -> list[str]:
        return [name for name in self.names if Var(name) not in self.known]

    def varies(self, *roots: Expr) -> bool:
        return any(name in self.names for name in variables(*roots))

    def step(self) -> bool:
        """Learn something that holds at all sizes."""
        for value in self.values:
            terms = self._terms(value) or {}
            for atom in terms:
                margin = self._margin(terms, atom, [other for other in terms if other is not atom])
                if margin is not None and self.facts.nonnegative(margin):
                    self.known.add(atom)
                    return True
        for numerator, divisor in self._remainders():
            quotient = self._terms(numerator // divisor)
            width = self._width(numerator)
            if quotient == {} or (width is not None and self.facts.nonnegative(divisor - width - 1)):
                self.values.append(numerator)
                return True
        for value in self._under_bits():
            if value not in self.values:
                self.values.append(value)
                return True
        for variable in map(Var, self.unknown):
            width = self._width(polynomial(variable))
            if width is not None and self.facts.nonnegative(-width):
                self.known.add(variable)
                return True
        for value, bits in self._shifted():
            for index in self.indices:
                is_alone = polynomial(Var(index.name)) in (value, -value)
                if index.name in self.unknown and is_alone and _is_within(index, bits):
                    self.known.add(Var(index.name))
                    return True
        return self._eliminate()

    def conditional_step(self) -> Expr | None:
        """Learn something that holds at some sizes, and return the condition."""
        for value in self.values:
            terms = self._terms(value)
            if terms and (orders := [c for order in _orders(terms) if (c := self._digits(terms, order))]):
                self.known.update(terms)
                return _join("||", orders)
        for numerator, divisor in self._remainders():
            width = self._width(numerator)
            if width is not None and divisor.constant is None and not self.varies(divisor.expr):
                self.values.append(numerator)
                return build.binary("<", width.expr, divisor.expr)
        for value, bits in self._shifted():
            if value not in self.values and (width := self._width(value)) is not None:
                self.values.append(value)
                return build.binary("<", width.expr, build.const(2 ** min(bits, 62)))
        return None

    def _under_bits(self) -> Iterator[Polynomial]:
        """What a known `a ^ b` or `a | b` fixes: one side if the other is fixed, or their sum if they share no bit."""
        for atom in [atom for value in self.values for atom in value.atoms if atom in self.known]:
            if isinstance(atom, Binary) and atom.op in ("^", "|") and atom.type is Type.INDEX:
                for value, other in atom.operands, atom.operands[::-1]:
                    part = polynomial(other)
                    if atom.op == "^" and not part.mentions(self.unknown):
                        yield polynomial(value)
                    elif self.facts.nonnegative(part) and self.facts.nonnegative(-part + low_zeros(value) - 1):
                        yield polynomial(value) + part

    def _shifted(self) -> Iterator[tuple[Polynomial, int]]:
        for atom in [atom for value in self.values for atom in value.atoms if atom in self.known]:
            if atom.type.is_integer and not atom.type.is_weak and (unshifted := self._unshifted(atom)):
                yield unshifted

    def _unshifted(self, total: Expr) -> tuple[Polynomial, int] | None:
        """A sum of indices and known data, less the data; and the bits at which it wraps around."""
        unknown, bits = self.unknown, total.type.bits
        parts: dict[Expr, Polynomial | None] = {}
        for node in walk(total):
            a, b, *_ = *(parts[operand] for operand in node.operands), None, None
            match node:
                case _ if node.type is Type.INDEX:
                    parts[node] = polynomial(node)
                case _ if not Polynomial.atom(node).mentions(unknown):
                    parts[node] = polynomial(0)
                case Binary("+" | "-" as op) if node.type.is_integer and a is not None and b is not None:
                    parts[node], bits = a + b if op == "+" else a - b, min(bits, node.type.bits)
                case Unary("-") if node.type.is_integer and a is not None:
                    parts[node], bits = -a, min(bits, node.type.bits)
                case _:
                    parts[node] = None
        value = parts[total]
        return None if value is None else (value, bits)

    def _terms(self, value: Polynomial) -> _Terms | None:
        unknown, terms = self.unknown, {}
        for atom in value.atoms:
            if atom not in self.known and Polynomial.atom(atom).mentions(unknown):
                factor, _ = value.split(atom)
                if self.varies(*factor.atoms):
                    return None
                terms[atom] = -factor if self.facts.nonnegative(-factor) else factor
        return terms

    def _width(self, value: Polynomial) -> Polynomial | None:
        """How far apart `value` can be at two points that agree on the known indices."""
        unknown = self.unknown
        inner = ends(value, [index for index in self.indices if index.name in unknown], self.facts)
        outer = inner and ends(inner[1] - inner[0], self.indices, self.facts)
        return outer[1] if outer else None

    def _margin(
        self, terms: _Terms, atom: Expr, others: Sequence[Expr], assumed: Sequence[Polynomial] = ()
    ) -> Polynomial | None:
        """At least 0 if one step of `atom` is more than `others` can make up for, as with digits.

        The `assumed` factors are taken to be 0 or more.
        """
        margin = terms[atom] - 1
        for other in others:
            width = None
            match other:
                case Binary("%", _, divisor, Type.INDEX) if not self.varies(divisor):
                    width = polynomial(divisor) - 1 if self.facts.nonnegative(divisor) else None
                case _:
                    width = self._width(Polynomial.atom(other))
            if width is None or not (terms[other] in assumed or self.facts.nonnegative(terms[other])):
                return None
            margin -= terms[other] * width
        return margin

    def _digits(self, terms: _Terms, order: Sequence[Expr]) -> Expr | None:
        """The condition under which the atoms are digits, the most significant first."""
        # Only a call can tell that `1 << t` does not reach the sign bit.
        powers = [f for f in terms.values() if any(isinstance(x, Binary) and x.op == "<<" for x in f.atoms)]
        conditions = [build.binary(">=", factor.expr, build.ZERO) for factor in powers]
        for position, atom in enumerate(order):
            margin = self._margin(terms, atom, order[position + 1 :], powers)
            if margin is None or (margin.constant is not None and margin.constant < 0):
                return None
            condition = build.binary(">=", margin.expr, build.ZERO)
            if (width := self._width(Polynomial.atom(atom))) is not None:
                condition = build.binary("||", condition, build.binary("<=", width.expr, build.ZERO))
            conditions.append(condition)
        return _join("&&", conditions)

    def _remainders(self) -> Iterator[tuple[Polynomial, Polynomial]]:
        """Each `numerator % divisor` that is known, while its numerator is not."""
        for atom in walk(*(atom for value in self.values for atom in value.atoms)):
            match atom:
                case Binary("%", left, right, Type.INDEX) if atom in self.known:
                    if polynomial(left) not in self.values and not polynomial(right).mentions(self.unknown):
                        yield polynomial(left), polynomial(right)

    def _eliminate(self) -> bool:
        """Gaussian elimination, once: `i + j` and `i - j` give `i` and `j`."""
        if self.eliminated:
            return False
        self.eliminated = True
        rows = list(self.values)
        for name in self.unknown:
            factors = [row.split(Var(name))[0].constant for row in rows]
            if pivots := [(row, factor) for row, factor in zip(rows, factors, strict=True) if factor]:
                pivot, scale = pivots[0]
                rows = [
                    row * scale - pivot * factor if factor else row
                    for row, factor in zip(rows, factors, strict=True)
                    if row is not pivot
                ]
                self.values += [row for row in rows if row not in self.values]
        return True


def _is_within(index: Index, bits: int) -> bool:
    """Whether a range from data has at most 2^bits values, by the type of its bounds."""
    start, stop = index.start, index.stop
    return bool(reads(start, stop)) and stop.type.bits <= bits and (start is build.ZERO or start.type is stop.type)


def _orders(terms: _Terms) -> Iterable[Sequence[Expr]]:
    """Equal factors give none: `i + k` collides at all but trivial sizes."""
    if len(set(terms.values())) < len(terms):
        return []
    if len(terms) <= _MAX_ORDERED_TERMS and any(factor.constant is None for factor in terms.values()):
        return itertools.permutations(terms)

    def magnitude(atom: Expr) -> tuple[int, int]:
        return max((len(monomial), factor) for monomial, factor in terms[atom].terms.items())

    return [sorted(terms, key=magnitude, reverse=True)]


def _equalities(guards: Sequence[Expr]) -> Iterator[Polynomial]:
    pending, seen = list(guards), set()
    while pending:
        match guard := pending.pop():
            case Binary("&&") if guard not in seen:
                seen.add(guard)
                pending += guard.operands
            case Binary("==", left, right) if left.type.is_integer and right.type.is_integer:
                yield polynomial(left) - polynomial(right)
