"""Index arithmetic once sizes are numbers: integer combinations of atoms, and their ranges.

An atom is an index, or whatever is not linear: a floor division, a product, a tensor read.

    simplify((4*i + j) / 4, {"i": (0, 9), "j": (0, 3)})   ->  i
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, TypeAlias, TypeVar

from tcdsl.arith.evaluate import COMPARE
from tcdsl.arith.fold import both, either, number, select
from tcdsl.arith.intervals import INTEGERS, Interval, of_node
from tcdsl.arith.logic import logical_not
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Const, Expr, Padded, Read, Select, Unary, Var, rewrite, walk
from tcdsl.ir.types import Type

Atom = TypeVar("Atom", bound=Hashable)
Ranges: TypeAlias = Mapping[str, Interval]


class Affine(Generic[Atom]):
    """`constant + sum(coefficient * atom)`. Immutable."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: Mapping[Atom, int] | None = None, constant: int = 0) -> None:
        self.terms: Mapping[Atom, int] = {atom: c for atom, c in terms.items() if c} if terms else {}
        self.constant = constant

    def __add__(self, other: Affine[Atom] | int) -> Affine[Atom]:
        if isinstance(other, int):
            return Affine(self.terms, self.constant + other)
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient
        return Affine(terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> Affine[Atom]:
        return Affine({atom: c * factor for atom, c in self.terms.items()}, self.constant * factor)

    def __neg__(self) -> Affine[Atom]:
        return self * -1

    def __sub__(self, other: Affine[Atom] | int) -> Affine[Atom]:
        return self + -other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Affine) and (self.constant, self.terms) == (other.constant, other.terms)

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))

    def __getitem__(self, atom: Atom) -> int:
        return self.terms.get(atom, 0)

    def without(self, atom: Atom) -> Affine[Atom]:
        return Affine({**self.terms, atom: 0}, self.constant)

    def interval(self, of_atom: Callable[[Atom], Interval]) -> Interval:
        low = high = self.constant
        for atom, coefficient in self.terms.items():
            least, greatest = of_atom(atom)
            low += coefficient * (least if coefficient > 0 else greatest)
            high += coefficient * (greatest if coefficient > 0 else least)
        return low, high

    def primitive(self) -> Affine[Atom]:
        """The constraint `self >= 0` with coprime coefficients."""
        divisor = math.gcd(*self.terms.values()) or 1
        return Affine({atom: c // divisor for atom, c in self.terms.items()}, self.constant // divisor)

    def implies(self, other: Affine[Atom]) -> bool:
        """Whether `self >= 0` plainly gives `other >= 0`."""
        return self.terms == other.terms and self.constant <= other.constant


Form: TypeAlias = Affine[Expr]


def variable(name: str) -> Form:
    return Affine({Var(name): 1})


def total(forms: Iterable[Affine[Atom]]) -> Affine[Atom]:
    return sum(forms, Affine())


@functools.lru_cache(maxsize=8192)
def form_of(expr: Expr) -> Form:
    match expr:
        case Const(value, _):
            return Affine(constant=int(value))
        case Unary("-", operand, Type.INDEX):
            return -form_of(operand)
        case Binary("+", left, right, Type.INDEX):
            return form_of(left) + form_of(right)
        case Binary("-", left, right, Type.INDEX):
            return form_of(left) - form_of(right)
        case Binary("*", Const(factor, _), other, Type.INDEX) | Binary("*", other, Const(factor, _), Type.INDEX):
            return form_of(other) * int(factor)
    return Affine({expr: 1})


def expr_of(form: Form) -> Expr:
    """The one expression for a form, so that equal subscripts are one node."""
    result: Expr | None = None
    for atom in sorted(form.terms, key=lambda atom: (0, atom.name) if isinstance(atom, Var) else (1, "")):
        term = atom if form[atom] == 1 else Binary("*", number(form[atom]), atom, Type.INDEX)
        result = term if result is None else Binary("+", result, term, Type.INDEX)
    if result is None:
        return number(form.constant)
    return Binary("+", result, number(form.constant), Type.INDEX) if form.constant else result


def is_linear(form: Form) -> bool:
    return all(isinstance(atom, Var) for atom in form.terms)


def coefficients(form: Form) -> dict[str, int]:
    """The coefficient of each index that stands outside the other atoms."""
    return {atom.name: c for atom, c in form.terms.items() if isinstance(atom, Var)}


def hidden_indices(form: Form) -> frozenset[str]:
    """The indices inside atoms that are not linear."""
    return frozenset().union(*(indices_of(atom) for atom in form.terms if not isinstance(atom, Var)))


@functools.lru_cache(maxsize=32768)
def indices_of(expr: Expr) -> frozenset[str]:
    if isinstance(expr, Var):
        return frozenset([expr.name])
    return frozenset().union(*[indices_of(operand) for operand in expr.operands])


def interval(form: Form, ranges: Ranges) -> Interval:
    """A range that holds every value of `form`."""
    known: dict[Expr, Interval] = {}

    def of_expr(expr: Expr) -> Interval:
        if expr not in known:
            known[expr] = form_of(expr).interval(of_atom)
        return known[expr]

    def of_atom(atom: Expr) -> Interval:
        match atom:
            case Var(name):
                return ranges[name]
            case Cast(operand, _) if not operand.type.is_float and operand.type.bits < 64:
                return operand.type.limits
        return of_node(atom, of_expr, INTEGERS) or Type.INT64.limits

    return form.interval(of_atom)


def is_index_arithmetic(expr: Expr) -> bool:
    """Whether `expr` is made of indices and integers alone, so that it is exact and reads nothing."""
    return all(node.type in (Type.INDEX, Type.BOOL) and not isinstance(node, Read | Padded) for node in walk(expr))


def inequality(condition: Expr) -> Form | None:
    """The form that is `>= 0` exactly where an ordering of index arithmetic holds."""
    match condition:
        case Binary("<" | "<=" | ">" | ">=" as op, left, right, _) if is_index_arithmetic(condition):
            difference = form_of(left) - form_of(right)
            return ((difference if op[0] == ">" else -difference) - (0 if "=" in op else 1)).primitive()
    return None


def at_least_zero(form: Form) -> Expr:
    return Binary(">=", expr_of(form), number(0), Type.BOOL)


def _divide(op: str, numerator: Form, divisor: int, ranges: Ranges) -> Form:
    whole = Affine({atom: c // divisor for atom, c in numerator.terms.items() if c % divisor == 0})
    rest = numerator - whole * divisor
    low, high = interval(rest, ranges)
    if low // divisor == high // divisor:
        return whole + low // divisor if op == "/" else rest - low // divisor * divisor
    atom: Form = Affine({Binary(op, expr_of(rest), number(divisor), Type.INDEX): 1})
    return whole + atom if op == "/" else atom


def simplify(expr: Expr, ranges: Ranges, values: Mapping[str, Expr] | None = None) -> Expr:
    """Substitute `values` for indices, put index arithmetic in its one form, and decide what `ranges` can."""

    def span(left: Expr, right: Expr) -> Interval:
        return interval(form_of(left) - form_of(right), ranges)

    def rule(node: Expr) -> Expr:
        match node:
            case Var(name) if values:
                return values.get(name, node)
            case Binary("/" | "%" as op, left, Const(divisor, _), Type.INDEX) if divisor > 0:
                return expr_of(_divide(op, form_of(left), int(divisor), ranges))
            case Binary("+" | "-" | "*", _, _, Type.INDEX) | Unary("-", _, Type.INDEX):
                return expr_of(form_of(node))
            case Call("min" | "max" as function, (left, right), Type.INDEX):
                low, high = span(left, right)
                if low >= 0 or high <= 0:
                    return left if (low >= 0) == (function == "max") else right
            case Binary(op, left, right, Type.BOOL) if left.type is Type.INDEX:
                low, high = span(left, right)
                if op in ("<", "<=", ">", ">=") and COMPARE[op](low, 0) == COMPARE[op](high, 0):
                    return Const(COMPARE[op](low, 0), Type.BOOL)
                if op in ("==", "!=") and (low == high or low > 0 or high < 0):
                    return Const((low == 0) == (op == "=="), Type.BOOL)
            case Binary("&&" | "||" as op, left, right) if isinstance(left, Const) or isinstance(right, Const):
                return both(left, right) if op == "&&" else either(left, right)
            case Unary("!", Const() as known):
                return logical_not(known)
            case Select(Const() as known, then, otherwise):
                return select(known, then, otherwise)
            case Cast(Const(value, Type.INDEX), type) if type.is_float and type.bits >= 32 and abs(value) < 2**24:
                return Const(float(value), type)
        return node

    return rewrite(expr, rule)
