"""The expressions that only nests have, and constructors for the values of a reduction."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from tcdsl.arith.affine import form_of
from tcdsl.arith.extents import Extent
from tcdsl.arith.logic import FALSE
from tcdsl.ir.dot_instructions import DOT_INSTRUCTIONS, WORD
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Const, Expr, Reduction, Select
from tcdsl.ir.types import Type


@dataclass(frozen=True, eq=False)
class Total(Expr):
    """In a nest's `result`: what its reduction came to."""

    type: Type


@dataclass(frozen=True, eq=False)
class Estimate(Expr):
    """In a nest's `result`: the sum of `term`, worked out as `value` from the Total of a cheaper term.

    The two differ only in rounding, unless `value` is not finite or `doubt` holds. Then `term` has to be summed.
    """

    value: Expr
    doubt: Expr
    term: Expr

    @property
    def type(self) -> Type:  # type: ignore[override]
        return self.value.type

    @property
    def or_nan(self) -> Expr:
        """The value, or NaN where it is in doubt."""
        return (
            self.value if self.doubt is FALSE else Select(self.doubt, Const(math.nan, self.type), self.value, self.type)
        )


@dataclass(frozen=True, eq=False)
class Element(Expr):
    """A read once layouts are fixed: `array[offset]` where all `bounds` are `>= 0`.

    Elsewhere it is `fill`, or without one any value.
    """

    array: str
    offset: Expr
    bounds: tuple[Expr, ...]
    fill: Expr | None
    type: Type


@dataclass(frozen=True, eq=False)
class Word(Expr):
    """Neighbouring terms' elements of one array, side by side in 32 bits: each as a `part_type`, plus `shift`."""

    parts: tuple[Element, ...]  # each has a fill
    shift: int
    part_type: Type
    type = WORD

    @functools.cached_property
    def step(self) -> Extent:
        """From one part's offset to the next's."""
        return (form_of(self.parts[1].offset) - form_of(self.parts[0].offset)).constant


@dataclass(frozen=True, eq=False)
class Dot(Expr):
    """The sum of the products of two words' parts, by one of DOT_INSTRUCTIONS. It is only ever a sum's whole term."""

    instruction: str
    left: Expr
    right: Expr

    @property
    def type(self) -> Type:  # type: ignore[override]
        return DOT_INSTRUCTIONS[self.instruction].total


def converted(value: Expr, type: Type) -> Expr:
    return value if value.type is type else Cast(value, type)


def combined(reduction: Reduction, a: Expr, b: Expr) -> Expr:
    if a.type is Type.BOOL:
        return Binary("||" if reduction in (Reduction.SUM, Reduction.MAX) else "&&", a, b, Type.BOOL)
    if reduction in (Reduction.SUM, Reduction.PRODUCT):
        return Binary(reduction.value, a, b, a.type)
    return Call(reduction.value, (a, b), a.type)


def widened_half(value: Expr) -> Type | None:
    """The 16-bit type that a float32 is nothing but a conversion of."""
    is_widened = isinstance(value, Cast) and value.type is Type.FLOAT32 and value.operands[0].type.may_be_half
    return value.operands[0].type if is_widened else None


def half_factors(term: Expr) -> Type | None:
    """That of both factors, if the term is a product of two such values."""
    types = set(map(widened_half, term.operands)) if isinstance(term, Binary) and term.op == "*" else set()
    return types.pop() if len(types) == 1 else None
