"""Integer polynomials with floor division, `%`, min and max, over symbolic sizes.

normal_form((2*i + 4) / 2 - i)            ->  2
linear(s*i + k, "i")                      ->  s, k

Only INDEX arithmetic is looked into: any other node is an opaque atom. Divisors are taken to be non-zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from tcdsl.arith.atom_order import factor_order, term_order
from tcdsl.arith.fold import number
from tcdsl.ir.tensor.nodes import Binary, Call, Const, Expr, Unary, Var, variables
from tcdsl.ir.types import Type

Monomial = tuple[Expr, ...]  # a product of atoms, sorted

# A product past these stays one atom, since a chain of lets can square a polynomial again and again.
_MAX_PRODUCT_TERMS = 256
_MAX_DEGREE = 16
_MAX_COMPARED_CHOICES = 12  # of a min or max: each pair takes a proof
_MAX_REMEMBERED = 4096


class Polynomial:
    """An immutable sum of monomials with integer coefficients. Python's `+ - * // %` work on it."""

    __slots__ = ("terms",)
    __match_args__ = ("terms",)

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
        # Not by the class's name, which is gone when the table of interned nodes is cleared at exit.
        return isinstance(other, self.__class__) and self.terms == other.terms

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
                monomial = tuple(sorted(left + right, key=factor_order)) if left and right else left + right
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Polynomial({monomial: factor for monomial, factor in terms.items() if factor})

    def ceil_div(self, divisor: Polynomial) -> Polynomial:
        return -(-self // divisor)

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
            return not monomial, factor < 0, -len(monomial), [term_order(atom) for atom in monomial]

        ordered = sorted(terms.items(), key=order)
        if ordered and ordered[0][1] < 0 < ordered[-1][1]:
            ordered.insert(0, ordered.pop())
        total: Expr | None = None
        for monomial, factor in ordered:
            if total is None:
                total = _product(factor, monomial)
            else:
                total = Binary("+" if factor > 0 else "-", total, _product(abs(factor), monomial), Type.INDEX)
        return total or number(0)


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
        factors.insert(0, number(factor))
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


# A min or max takes the normal form of each one inside it, which would otherwise start again from the leaves.
_extrema: dict[Expr, Polynomial] = {}


@functools.lru_cache(maxsize=_MAX_REMEMBERED)
def _normal_form(root: Expr) -> Polynomial:
    done: dict[Expr, Polynomial] = {}
    pending = [root]
    while pending:
        node = pending[-1]
        operands = node.operands if _is_arithmetic(node) else ()
        if known := _extrema.get(node):
            done[pending.pop()] = known
        elif missing := [operand for operand in operands if operand not in done]:
            pending += missing
        elif pending.pop() not in done:
            done[node] = _combine(node, [done[operand] for operand in operands])
            if isinstance(node, Call):
                if len(_extrema) >= _MAX_REMEMBERED:
                    _extrema.clear()
                _extrema[node] = done[node]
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
            return extremum(function, operands)
    return Polynomial.atom(node)


def _choices(function: str, value: Polynomial) -> list[Polynomial]:
    """The arguments of nested calls of min or max: `min(a, b) + 1` gives `a + 1` and `b + 1`."""
    offset = value.terms.get((), 0)
    match list((value - offset).terms.items()):
        case [((Call(name, arguments, Type.INDEX),), 1)] if name == function:
            choices = [choice for a in arguments for choice in _choices(function, polynomial(a))]
            # Round after round, an offset would make a new copy of every earlier choice.
            if not offset or len(choices) <= _MAX_COMPARED_CHOICES:
                return [choice + offset for choice in choices]
    return [value]


def extremum(
    function: str, values: Iterable[Polynomial], nonnegative: Callable[[Polynomial], bool] | None = None
) -> Polynomial:
    """The "min" or "max" of the values, without those that a constant or a proof by `nonnegative` rules out."""
    sign = 1 if function == "min" else -1
    offsets: dict[Polynomial, int] = {}  # the winner among the values that differ by a constant
    for value in (choice for given in values for choice in _choices(function, given)):
        offset = value.terms.get((), 0)
        offsets[value - offset] = sign * min(sign * offset, sign * offsets.get(value - offset, offset))
    kept = [value + offset for value, offset in offsets.items()]
    if nonnegative and len(kept) <= _MAX_COMPARED_CHOICES:
        for value in list(kept):
            if any(other is not value and nonnegative((value - other) * sign) for other in kept):
                kept.remove(value)
    if len(kept) == 1:
        return kept[0]
    return Polynomial.atom(_balanced(function, sorted((value.expr for value in kept), key=term_order)))


def _balanced(function: str, arguments: Sequence[Expr]) -> Expr:
    if len(arguments) == 1:
        return arguments[0]
    half = (len(arguments) + 1) // 2
    return Call(function, (_balanced(function, arguments[:half]), _balanced(function, arguments[half:])), Type.INDEX)


def normal_form(expr: Expr) -> Expr:
    """The normal form of an INDEX expression. Equal polynomials give the same node."""
    return polynomial(expr).expr if expr.type is Type.INDEX else expr


def linear(expr: Expr | Polynomial, name: str) -> tuple[Polynomial, Polynomial] | None:
    """`factor` and `rest`, both free of `name`, such that `expr` is `factor * name + rest`."""
    factor, rest = polynomial(expr).split(Var(name))
    return None if factor.mentions([name]) or rest.mentions([name]) else (factor, rest)
