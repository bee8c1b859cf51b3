"""Integer polynomials with floor division, `%`, min and max, over symbolic sizes.

simplify((2*i + 4) / 2 - i)            ->  2
coefficient(s*i + k, "i")              ->  s
is_nonnegative(N - 1 - i, sizes=["N"], indices=[i in 0:N])  ->  True

Only INDEX arithmetic is looked into: any other node is an opaque atom. Divisors are taken to be non-zero.
"""

from __future__ import annotations

import functools
import hashlib
import math
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tcdsl.ir.nodes import Binary, Call, Const, Expr, Index, Select, Unary, Var, variables, walk
from tcdsl.ir.types import Type

Monomial = tuple[Expr, ...]  # a product of atoms, sorted

# A product past these stays one atom, since a chain of lets can square a polynomial again and again.
_MAX_PRODUCT_TERMS = 256
_MAX_DEGREE = 16
_MAX_PROOF_STEPS = 400
_MAX_COMPARED_CHOICES = 12  # of a min or max: each pair takes a proof

_digests: weakref.WeakKeyDictionary[Expr, str] = weakref.WeakKeyDictionary()


def _digest(root: Expr) -> str:
    """A fingerprint that is the same in every process, unlike a node's hash."""
    pending = [root]
    while pending:
        node = pending[-1]
        if missing := [operand for operand in node.operands if operand not in _digests]:
            pending += missing
            continue
        pending.pop()
        label = [getattr(node, field, None) for field in ("op", "function", "tensor", "name", "value")]
        text = repr((label, node.type.value, [_digests[operand] for operand in node.operands]))
        _digests[node] = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
    return _digests[root]


def _term_order(atom: Expr) -> tuple[int, str]:
    return (0, atom.name) if isinstance(atom, Var) else (1, _digests.get(atom) or _digest(atom))


def _factor_order(atom: Expr) -> tuple[int, int, str]:
    """Sizes and long names come first, as in `N*i` and `stride*i`."""
    kind, name = _term_order(atom)
    return kind, -len(name), name


def _literal(value: int) -> Expr:
    return Const(value, Type.INDEX)


class Polynomial:
    """An immutable sum of monomials with integer coefficients. Python's `+ - * // %` work on it."""

    __slots__ = ("terms",)

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms: Mapping[Monomial, int] = terms

    @staticmethod
    def atom(node: Expr) -> Polynomial:
        return Polynomial({(node,): 1})

    @property
    def constant(self) -> int | None:
        """The value, if there are no atoms."""
        return self.terms.get((), 0) if len(self.terms) == (() in self.terms) else None

    @property
    def atoms(self) -> list[Expr]:
        return list(dict.fromkeys(atom for monomial in self.terms for atom in monomial))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __add__(self, other: Polynomial | int) -> Polynomial:
        terms = dict(self.terms)
        for monomial, factor in polynomial(other).terms.items():
            terms[monomial] = terms.get(monomial, 0) + factor
            if not terms[monomial]:
                del terms[monomial]
        return Polynomial(terms)

    def __neg__(self) -> Polynomial:
        return Polynomial({monomial: -factor for monomial, factor in self.terms.items()})

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return self + -polynomial(other)

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        other = polynomial(other)
        if min(len(self.terms), len(other.terms)) > 1 and (len(self.terms) * len(other.terms) > _MAX_PRODUCT_TERMS):
            return self._opaque("*", other)
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                if len(left) + len(right) > _MAX_DEGREE or abs(a * b) >= 2**63:
                    return self._opaque("*", other)
                monomial = tuple(sorted(left + right, key=_factor_order)) if left and right else left + right
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Polynomial({monomial: factor for monomial, factor in terms.items() if factor})

    def __floordiv__(self, other: Polynomial | int) -> Polynomial:
        divisor = polynomial(other)
        step = divisor.constant
        if step is not None and step < 0:
            return -self // -step
        quotient, rest = self._split_multiples(divisor)
        if step != 0 and not rest.terms:
            return quotient
        if not step:
            return quotient + rest._opaque("/", divisor)
        common = math.gcd(step, *(factor for monomial, factor in rest.terms.items() if monomial))
        if common > 1:
            reduced = {monomial: factor // common for monomial, factor in rest.terms.items()}
            return quotient + Polynomial({m: f for m, f in reduced.items() if f}) // (step // common)
        return quotient + rest._opaque("/", divisor)

    def __mod__(self, other: Polynomial | int) -> Polynomial:
        divisor = polynomial(other)
        _, rest = self._split_multiples(divisor)
        if divisor.terms and (not rest.terms or None not in (rest.constant, divisor.constant)):
            return rest
        return rest._opaque("%", divisor)

    def _opaque(self, op: str, other: Polynomial) -> Polynomial:
        return Polynomial.atom(Binary(op, self.expr, other.expr, Type.INDEX))

    def _split_multiples(self, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
        """`quotient` and `rest`, such that self is `quotient * divisor + rest`."""
        if len(divisor.terms) != 1:
            exact = bool(divisor.terms) and self == divisor
            return (polynomial(1), polynomial(0)) if exact else (polynomial(0), self)
        ((atoms, step),) = divisor.terms.items()
        quotient: dict[Monomial, int] = {}
        rest: dict[Monomial, int] = {}
        for monomial, factor in self.terms.items():
            cofactor = _without(monomial, atoms)
            if cofactor is None or (monomial and factor % step):
                rest[monomial] = factor
                continue
            if factor // step:
                quotient[cofactor] = factor // step
            if factor % step:
                rest[monomial] = factor % step
        return Polynomial(quotient), Polynomial(rest)

    def split(self, atom: Expr) -> tuple[Polynomial, Polynomial]:
        """`factor` and `rest`, such that self is `factor * atom + rest` and no term of `rest` has `atom`."""
        factor: dict[Monomial, int] = {}
        rest: dict[Monomial, int] = {}
        for monomial, value in self.terms.items():
            cofactor = _without(monomial, (atom,))
            if cofactor is None:
                rest[monomial] = value
            else:
                factor[cofactor] = value
        return Polynomial(factor), Polynomial(rest)

    def mentions(self, names: Collection[str]) -> bool:
        return any(name in names for name in variables(*self.atoms))

    @property
    def expr(self) -> Expr:
        """The expression, with added terms first: `N - K + 1`."""
        terms = dict(self.terms)
        _fold_offset(terms)

        def order(term: tuple[Monomial, int]) -> tuple[object, ...]:
            monomial, factor = term
            return not monomial, factor < 0, -len(monomial), [_term_order(atom) for atom in monomial]

        ordered = sorted(terms.items(), key=order)
        if ordered and ordered[0][1] < 0 < ordered[-1][1]:
            ordered.insert(0, ordered.pop())
        total: Expr | None = None
        for monomial, factor in ordered:
            if total is None:
                total = _product(factor, monomial)
            else:
                total = Binary("+" if factor > 0 else "-", total, _product(abs(factor), monomial), Type.INDEX)
        return total or _literal(0)


def _without(monomial: Monomial, atoms: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in atoms:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _product(factor: int, monomial: Monomial) -> Expr:
    factors = list(monomial)
    if factor == -1 and factors:
        factors[0] = Unary("-", factors[0], Type.INDEX)
    elif factor != 1 or not factors:
        factors.insert(0, _literal(factor))
    return functools.reduce(lambda a, b: Binary("*", a, b, Type.INDEX), factors)


def _fold_offset(terms: dict[Monomial, int]) -> None:
    """Write the normal form `(j + 1)/2 - 1` as a person would: `(j - 1)/2`."""
    if terms.get((), 0) >= 0:
        return
    for monomial, factor in terms.items():
        match monomial:
            case (Binary("/", left, Const(int(step)) as right, Type.INDEX),) if factor == 1 and step > 0:
                if len(terms) == 2 and () in polynomial(left).terms:
                    numerator = polynomial(left) + terms.pop(()) * step
                    terms.clear()
                    terms[(Binary("/", numerator.expr, right, Type.INDEX),)] = 1
                    return


def _is_arithmetic(node: Expr) -> bool:
    return node.type is Type.INDEX and (
        isinstance(node, Binary | Unary) or (isinstance(node, Call) and node.function in ("min", "max"))
    )


def polynomial(value: Expr | Polynomial | int) -> Polynomial:
    if isinstance(value, Polynomial):
        return value
    if isinstance(value, int):
        return Polynomial({(): value} if value else {})
    return _normal_form(value)


@functools.lru_cache(maxsize=4096)
def _normal_form(root: Expr) -> Polynomial:
    done: dict[Expr, Polynomial] = {}
    pending = [root]
    while pending:
        node = pending[-1]
        operands = node.operands if _is_arithmetic(node) else ()
        if missing := [operand for operand in operands if operand not in done]:
            pending += missing
        elif pending.pop() not in done:
            done[node] = _combine(node, [done[operand] for operand in operands])
    return done[root]


def _combine(node: Expr, operands: Sequence[Polynomial]) -> Polynomial:
    match node, operands:
        case Const(int(value), Type.INDEX), _:
            return polynomial(value)
        case Unary(), [a]:
            return -a
        case Binary("+"), [a, b]:
            return a + b
        case Binary("-"), [a, b]:
            return a - b
        case Binary("*"), [a, b]:
            return a * b
        case Binary("/"), [a, b]:
            return a // b
        case Binary("%"), [a, b]:
            return a % b
        case Call(function), [_, _]:
            return _extremum(function, operands, NO_FACTS)
    return Polynomial.atom(node)


def _choices(function: str, value: Polynomial) -> list[Polynomial]:
    """The arguments of nested calls of min or max: `min(a, b) + 1` gives `a + 1` and `b + 1`."""
    offset = value.terms.get((), 0)
    match list((value - offset).terms.items()):
        case [((Call(name, arguments, Type.INDEX),), 1)] if name == function:
            return [choice + offset for a in arguments for choice in _choices(function, polynomial(a))]
    return [value]


def _extremum(function: str, values: Iterable[Polynomial], facts: Facts) -> Polynomial:
    sign = 1 if function == "min" else -1
    offsets: dict[Polynomial, int] = {}  # the winner among the values that differ by a constant
    for value in (choice for given in values for choice in _choices(function, given)):
        offset = value.terms.get((), 0)
        offsets[value - offset] = sign * min(sign * offset, sign * offsets.get(value - offset, offset))
    kept = [value + offset for value, offset in offsets.items()]
    if facts is not NO_FACTS and len(kept) <= _MAX_COMPARED_CHOICES:
        for value in list(kept):
            if any(other is not value and facts.nonnegative((value - other) * sign) for other in kept):
                kept.remove(value)
    if len(kept) == 1:
        return kept[0]
    return Polynomial.atom(_balanced(function, sorted((value.expr for value in kept), key=_term_order)))


def _balanced(function: str, arguments: Sequence[Expr]) -> Expr:
    if len(arguments) == 1:
        return arguments[0]
    half = (len(arguments) + 1) // 2
    return Call(function, (_balanced(function, arguments[:half]), _balanced(function, arguments[half:])), Type.INDEX)


@dataclass(frozen=True)
class Facts:
    """What is known: `sizes` are at least 0, `positive` names at least 1, `indices` inside their ranges."""

    sizes: Collection[str] = ()
    positive: Collection[str] = ()
    indices: Sequence[Index] = ()  # a range may use the indices before it

    def nonnegative(self, value: Expr | Polynomial) -> bool:
        """True if proved; False says nothing."""
        value = polynomial(value)
        if value.constant is not None:
            return value.constant >= 0
        return _Proof(self).holds(value)

    def minimum(self, *values: Polynomial) -> Polynomial:
        return _extremum("min", values, self)

    def maximum(self, *values: Polynomial) -> Polynomial:
        return _extremum("max", values, self)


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
        for name in reversed(self.ranges):
            if Var(name) in atoms:
                return self._holds_without(value, Var(name))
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


def simplify(expr: Expr) -> Expr:
    """The normal form of an INDEX expression. Equal polynomials give the same node."""
    return polynomial(expr).expr if expr.type is Type.INDEX else expr


def linear(expr: Expr | Polynomial, name: str) -> tuple[Polynomial, Polynomial] | None:
    """`factor` and `rest`, both free of `name`, such that `expr` is `factor * name + rest`."""
    factor, rest = polynomial(expr).split(Var(name))
    return None if factor.mentions([name]) or rest.mentions([name]) else (factor, rest)


def coefficient(expr: Expr, name: str) -> Expr | None:
    """The factor of `name` in `expr` (0 if it is absent), or None if `expr` is not linear in it."""
    parts = linear(expr, name)
    return parts[0].expr if parts else None


def is_nonnegative(
    expr: Expr, sizes: Collection[str] = (), positive: Collection[str] = (), indices: Sequence[Index] = ()
) -> bool:
    return Facts(sizes, positive, indices).nonnegative(expr)
