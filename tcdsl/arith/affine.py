"""The index arithmetic of a kernel: integer combinations of atoms plus an extent, and their ranges.

An atom is an index, or whatever is not linear: a floor division, a product, a tensor read. A run-time size times
an index is an atom too, but one with a known *slope*.

    simplify((4*i + j) / 4, {"i": (0, 9), "j": (0, 3)})   ->  i
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, TypeAlias, TypeVar

from tcdsl.arith.bits import low_zeros
from tcdsl.arith.evaluate import COMPARE
from tcdsl.arith.extents import (
    EXTENTS,
    Extent,
    Range,
    Size,
    as_expr,
    as_extent,
    is_at_most,
    is_nonnegative,
    least,
    limits,
    maximum,
    minimum,
    most,
)
from tcdsl.arith.fold import binary, both, cast, either, number, select
from tcdsl.arith.intervals import Interval, of_node, of_operation
from tcdsl.arith.logic import logical_not
from tcdsl.arith.size_formulas import divided
from tcdsl.ir.tensor.nodes import (
    BIT_OPERATORS,
    Binary,
    Call,
    Cast,
    Const,
    Expr,
    Padded,
    Read,
    Select,
    Unary,
    Var,
    rewrite,
    walk,
)
from tcdsl.ir.types import Type

Atom = TypeVar("Atom", bound=Hashable)
Ranges: TypeAlias = Mapping[str, Range]

DATA_LIMIT = 1 << 50  # no loop gets this far, and sums of a few such numbers are exact


class Affine(Generic[Atom]):
    """`constant + sum(coefficient * atom)`. Immutable."""

    __slots__ = ("constant", "terms")

    def __init__(self, terms: Mapping[Atom, int] | None = None, constant: Extent = 0) -> None:
        self.terms: Mapping[Atom, int] = {atom: c for atom, c in terms.items() if c} if terms else {}
        self.constant = constant

    def with_constant(self, constant: Extent) -> Affine[Atom]:
        """The same terms, which are not copied."""
        moved: Affine[Atom] = Affine(None, constant)
        moved.terms = self.terms
        return moved

    def __add__(self, other: Affine[Atom] | Extent) -> Affine[Atom]:
        if not isinstance(other, Affine):
            return self.with_constant(self.constant + other)
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient
        return Affine(terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> Affine[Atom]:
        if factor == 1:
            return self
        return Affine({atom: c * factor for atom, c in self.terms.items()}, self.constant * factor)

    def __neg__(self) -> Affine[Atom]:
        return self * -1

    def __sub__(self, other: Affine[Atom] | Extent) -> Affine[Atom]:
        return self + -other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Affine) and (self.constant, self.terms) == (other.constant, other.terms)

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))

    def __getitem__(self, atom: Atom) -> int:
        return self.terms.get(atom, 0)

    def without(self, atom: Atom) -> Affine[Atom]:
        return Affine({**self.terms, atom: 0}, self.constant)

    def interval(self, of_atom: Callable[[Atom], Range]) -> Range:
        low = high = self.constant
        for atom, coefficient in self.terms.items():
            first, last = of_atom(atom)
            low += coefficient * (first if coefficient > 0 else last)
            high += coefficient * (last if coefficient > 0 else first)
        return low, high

    def limits(self, of_atom: Callable[[Atom], Interval]) -> Interval:
        """Numbers that hold at every size."""
        low, high = limits(self.with_constant(0).interval(of_atom))
        return low + least(self.constant), high + most(self.constant)

    def primitive(self) -> Affine[Atom]:
        """The constraint `self >= 0` with coprime coefficients."""
        divisor = math.gcd(*self.terms.values()) or 1
        return Affine({atom: c // divisor for atom, c in self.terms.items()}, self.constant // divisor)

    def implies(self, other: Affine[Atom]) -> bool:
        """Whether `self >= 0` plainly gives `other >= 0`."""
        return self.terms == other.terms and is_at_most(self.constant, other.constant)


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
        case Size():
            return Affine(constant=expr)
        case Binary("*", Size() as size, other, Type.INDEX) | Binary("*", other, Size() as size, Type.INDEX):
            return scaled(form_of(other), size)
    return Affine({expr: 1})


def scaled(form: Form, factor: Extent) -> Form:
    if isinstance(factor, int):
        return form * factor
    result: Form = Affine(constant=form.constant * factor)
    for atom, coefficient in form.terms.items():
        own, inner = factored(atom)
        result += Affine({Binary("*", as_expr(own * factor), inner, Type.INDEX): coefficient})
    return result


def factored(atom: Expr) -> tuple[Extent, Expr]:
    """The run-time size that an atom is a multiple of, or 1, and the rest of the atom."""
    if isinstance(atom, Binary) and atom.op == "*" and isinstance(atom.left, Size):
        return atom.left, atom.right
    return 1, atom


def expr_of(form: Form) -> Expr:
    """The one expression for a form, so that equal subscripts are one node."""
    result: Expr | None = None
    for atom in sorted(form.terms, key=lambda atom: (0, atom.name) if isinstance(atom, Var) else (1, "")):
        term = atom if form[atom] == 1 else Binary("*", number(form[atom]), atom, Type.INDEX)
        result = term if result is None else Binary("+", result, term, Type.INDEX)
    if result is None:
        return as_expr(form.constant)
    return Binary("+", result, as_expr(form.constant), Type.INDEX) if form.constant else result


def is_linear(form: Form) -> bool:
    return all(isinstance(atom, Var) for atom in form.terms)


def coefficients(form: Form) -> dict[str, int]:
    """The coefficient of each index that stands outside the other atoms."""
    return {atom.name: c for atom, c in form.terms.items() if isinstance(atom, Var)}


def hidden_indices(form: Form) -> frozenset[str]:
    """The indices inside atoms that are not linear."""
    return frozenset().union(*(indices_of(atom) for atom in form.terms if not isinstance(atom, Var)))


def slopes(form: Form) -> dict[str, Extent]:
    """As `coefficients`, with those that are run-time sizes."""
    found: dict[str, Extent] = {}
    for atom, coefficient in form.terms.items():
        factor, inner = factored(atom)
        if isinstance(inner, Var):
            found[inner.name] = found.get(inner.name, 0) + factor * coefficient
    return found


def solved_for(form: Form, index: str) -> tuple[Extent, Form] | None:
    """The `slope` and `rest` of `slope*index + rest`, if the slope has one sign at all sizes."""
    slope = slopes(form).get(index, 0)
    if slope == 0 or index in opaque_indices(form) or not (is_nonnegative(slope) or is_at_most(slope, 0)):
        return None
    return slope, Affine({atom: c for atom, c in form.terms.items() if factored(atom)[1] != Var(index)}, form.constant)


def has_slopes_only(form: Form) -> bool:
    return all(isinstance(factored(atom)[1], Var) for atom in form.terms)


def opaque_indices(form: Form) -> frozenset[str]:
    """The indices inside atoms that have no slope."""
    return frozenset().union(*(indices_of(atom) for atom in form.terms if not isinstance(factored(atom)[1], Var)))


@functools.lru_cache(maxsize=32768)
def indices_of(expr: Expr) -> frozenset[str]:
    if isinstance(expr, Var):
        return frozenset([expr.name])
    return frozenset().union(*[indices_of(operand) for operand in expr.operands])


def interval(form: Form, ranges: Ranges) -> Range:
    """A range that holds every value of `form`."""
    known: dict[Expr, Range] = {}

    def of_expr(expr: Expr) -> Range:
        if expr not in known:
            known[expr] = form_of(expr).interval(of_atom)
        return known[expr]

    def of_atom(atom: Expr) -> Range:
        match atom:
            case Var(name):
                return ranges[name]
            case Cast(operand, _) if not operand.type.is_float and operand.type.bits < 64:
                return operand.type.limits
            case Cast(Call("min", (Call("max", (operand, _)), _))) if atom is clamped(operand):
                return -DATA_LIMIT, DATA_LIMIT
            case Binary("/" | "%" as op, left, right) if any(isinstance(end, Size) for end in of_expr(right)):
                return _of_division(op, of_expr(left), of_expr(right))
        return of_node(atom, of_expr, EXTENTS) or Type.INT64.limits

    return form.interval(of_atom)


def clamped(data: Expr) -> Expr:
    """Integer data as an atom that index arithmetic can hold. It compares with nearer numbers as the data does."""
    value = cast(data, Type.INT64)
    for function, limit in ("max", -DATA_LIMIT), ("min", DATA_LIMIT):
        value = Call(function, (value, Const(limit, Type.INT64)), Type.INT64)
    return Cast(value, Type.INDEX)


def _of_division(op: str, dividend: Range, divisor: Range) -> Range:
    """A run-time size may be 0, and a kernel's division by that gives 0."""
    if is_nonnegative(divisor[0] - 1):
        return of_operation(op, [dividend, divisor], EXTENTS)
    if not is_nonnegative(divisor[0]):
        return of_operation(op, [dividend, limits(divisor)], EXTENTS)
    low, high = of_operation(op, [dividend, (maximum(divisor[0], 1), maximum(divisor[1], 1))], EXTENTS)
    return minimum(low, 0), maximum(high, 0)


def may_fail(guard: Form, ranges: Ranges) -> bool:
    """Whether `guard` may be below 0."""
    return not is_nonnegative(interval(guard, ranges)[0])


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


def bounds_of(subscripts: Iterable[Form], shape: Iterable[Extent]) -> list[Form]:
    """The forms that are all `>= 0` exactly where the subscripts lie inside the shape."""
    return [bound for form, size in zip(subscripts, shape, strict=True) for bound in (form, -form + size - 1)]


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

    def rule(node: Expr) -> Expr:
        match node:
            case Var(name) if values:
                return values.get(name, node)
            case Binary("/" | "%" as op, left, Const(divisor, _), Type.INDEX) if divisor > 0:
                return expr_of(_divide(op, form_of(left), int(divisor), ranges))
            case Binary("/" | "%" as op, left, Size() as size, Type.INDEX):
                if (known := as_extent(left)) is not None:
                    return as_expr(divided(op, known, size))
                low, high = interval(form_of(left), ranges)
                if is_nonnegative(low) and is_at_most(high + 1, size):
                    return left if op == "%" else number(0)
            case Binary("+" | "-" | "*", _, _, Type.INDEX) | Unary("-", _, Type.INDEX):
                return expr_of(form_of(node))
            case Binary(op, left, right, Type.INDEX) if op in BIT_OPERATORS:
                return _without_bits(node, ranges)
            case Call("min" | "max" as function, (left, right), Type.INDEX):
                low, high = interval(form_of(left) - form_of(right), ranges)
                if is_nonnegative(low) or is_at_most(high, 0):
                    return left if is_nonnegative(low) == (function == "max") else right
                if (a := as_extent(left)) is not None and (b := as_extent(right)) is not None:
                    return as_expr(minimum(a, b) if function == "min" else maximum(a, b))
            case Binary(op, left, right, Type.BOOL) if left.type is Type.INDEX:
                signs = _signs(*interval(form_of(left) - form_of(right), ranges))
                if len(answers := {COMPARE[op](sign, 0) for sign in signs}) == 1:
                    return Const(answers.pop(), Type.BOOL)
            case Binary("&&" | "||" as op, left, right) if isinstance(left, Const) or isinstance(right, Const):
                return both(left, right) if op == "&&" else either(left, right)
            case Unary("!", Const() as test):
                return logical_not(test)
            case Select(Const() as test, then, otherwise):
                return select(test, then, otherwise)
            case Cast(Const(value, Type.INDEX), type) if type.is_float and type.bits >= 32 and abs(value) < 2**24:
                return Const(float(value), type)
        return node

    return rewrite(expr, rule)


def _without_bits(node: Binary, ranges: Ranges) -> Expr:
    plain = binary(node.op, node.left, node.right)
    if plain is not node:
        return simplify(plain, ranges)
    for whole, part in (node.operands, node.operands[::-1]) if node.op in ("|", "^") else ():
        if low_zeros(whole) > 1:
            low, high = limits(interval(form_of(part), ranges))
            if low >= 0 and high < low_zeros(whole):
                return expr_of(form_of(whole) + form_of(part))
    return node


def _signs(low: Extent, high: Extent) -> range:
    """Those that a number in the range may have."""
    first = 1 if is_nonnegative(low - 1) else 0 if is_nonnegative(low) else -1
    last = -1 if is_at_most(high, -1) else 0 if is_at_most(high, 0) else 1
    return range(min(first, last), max(first, last) + 1)
