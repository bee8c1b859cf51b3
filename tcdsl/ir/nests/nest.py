"""The normal form of a statement: a dense box of indices from 0, in which each element has one writer.

Y(2*j + p) = result(sum over k of d_Y(j - k) * W(2*k + p))   where j - k >= 0, ...
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith.affine import (
    FALSE,
    TRUE,
    Form,
    Interval,
    conjunction,
    conjuncts,
    expr_of,
    form_of,
    indices_of,
    interval,
    simplify,
)
from tcdsl.ir.tensor.concrete import Abort, Array, Role
from tcdsl.ir.tensor.nodes import Binary, Call, Cast, Const, Expr, Reduction, Select, rewrite, walk
from tcdsl.ir.types import Type

LONG_SUM = 8192  # a float sum of more terms than this is not added up in one row
_MAX_NARROW_BLOCKS = 16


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

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.value, self.doubt, self.term)

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Estimate(*operands)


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

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.offset, *self.bounds, *([self.fill] if self.fill else []))

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        bounds = tuple(operands[1 : 1 + len(self.bounds)])
        return Element(self.array, operands[0], bounds, operands[-1] if self.fill else None, self.type)


@dataclass(frozen=True, eq=False)
class Group:
    """Consecutive nests that take turns: all run for one point of `indices` before the next point.

    These are left indices of each nest. `run` consecutive values of the last one go to one worker, in order.
    """

    indices: tuple[str, ...]
    run: int
    written: frozenset[str]  # the nests' targets


@dataclass(frozen=True)
class Nest:
    """`target = result` for each point of the left indices; a target outside its array is skipped.

    A point takes part if all `guards` are `>= 0` and `condition` holds. With a reduction, the others add
    nothing; without one, they store nothing. Points that differ only in `ordered` indices may reach the
    same element, so these run in order.
    """

    target: Expr  # a Read, or an Element once layouts are fixed
    extents: Mapping[str, int]
    value: Expr
    result: Expr
    reduction: Reduction | None = None
    reduced: tuple[str, ...] = ()
    guards: tuple[Form, ...] = ()
    condition: Expr = TRUE
    ordered: tuple[str, ...] = ()
    group: Group | None = None

    @property
    def bound(self) -> tuple[str, ...]:
        """The indices that the group's loops run over."""
        return self.group.indices if self.group else ()

    @property
    def free(self) -> tuple[str, ...]:
        """The indices that a schedule may cut and reorder."""
        return tuple(index for index in self.extents if index not in (*self.bound, *self.ordered))

    @property
    def left(self) -> tuple[str, ...]:
        return tuple(index for index in self.extents if index not in self.reduced)

    @property
    def ranges(self) -> dict[str, Interval]:
        return {index: (0, extent - 1) for index, extent in self.extents.items()}

    @property
    def volume(self) -> int:
        return math.prod(self.extents.values())

    @property
    def inputs(self) -> tuple[Expr, ...]:
        """Every expression that can read a tensor."""
        return (self.value, self.condition, self.result, *self.target.operands)

    @property
    def addend(self) -> Expr | None:
        """What a reduction merges into its target's present value, if its result is no more than that."""
        if not (self.reduction and self.result.operands and self.target.type is self.result.operands[-1].type):
            return None
        last = self.result.operands[-1]
        return last if self.result is combined(self.reduction, self.target, last) else None

    @property
    def outer_condition(self) -> Expr:
        """The part of the condition that holds or fails for a whole total."""
        return conjunction(test for test in conjuncts(self.condition) if self.is_outer(test))

    @property
    def switch(self) -> Expr:
        """The part of the condition that holds no index, if the nest changes nothing where that is false."""
        is_idle = self.reduction is None or self.addend is not None
        return conjunction(test for test in conjuncts(self.condition) if is_idle and not indices_of(test))

    @functools.cached_property
    def estimate(self) -> Estimate | None:
        return next((node for node in walk(self.result) if isinstance(node, Estimate)), None)

    def result_with(self, total: Expr) -> Expr:
        """The result, given what its Estimate stands for, or without one its Total."""
        kind = Estimate if self.estimate else Total
        return rewrite(self.result, lambda node: total if isinstance(node, kind) else node)

    def finished(self, total: Expr) -> Nest:
        """The map that stores `result_with(total)`."""
        return assignment(self.target, {index: self.extents[index] for index in self.left}, self.result_with(total))

    def as_written(self) -> Nest:
        """The nest with no Estimate."""
        if self.estimate is None:
            return self
        return replace(self, value=self.estimate.term, result=self.result_with(Total(self.value.type)))

    def needs_wide_carry(self, blocks: int) -> bool:
        """Whether adding up the totals of this many blocks, one after another, has to be done in float64."""
        return blocks > _MAX_NARROW_BLOCKS and self.reduction is Reduction.SUM and self.value.type.is_float

    def points_of(self, expr: Expr) -> int:
        """The number of values that the indices in `expr` take together."""
        return math.prod(self.extents[index] for index in indices_of(expr))

    def is_outer(self, expr: Expr) -> bool:
        """Whether the nest is a reduction, and `expr` is the same for all terms of one total."""
        return self.reduction is not None and indices_of(expr).isdisjoint(self.reduced)

    def map(self, change: Callable[[Expr], Expr]) -> Nest:
        return replace(
            self,
            target=change(self.target),
            value=change(self.value),
            result=change(self.result),
            condition=change(self.condition),
            guards=tuple(form_of(change(expr_of(guard))) for guard in self.guards),
        )

    def reindex(self, extents: Mapping[str, int], values: Mapping[str, Expr]) -> Nest:
        """The nest over other indices, given what the old ones are in terms of them."""
        ranges = {index: (0, extent - 1) for index, extent in extents.items()}
        nest = self.map(lambda expr: simplify(expr, ranges, values))
        return replace(
            nest,
            extents=extents,
            guards=tuple(guard for guard in nest.guards if interval(guard, ranges)[0] < 0),
            reduced=tuple(index for index in self.reduced if index in extents),
            ordered=tuple(index for index in self.ordered if index in extents),
        )


@dataclass(frozen=True)
class NestProgram:
    """A Concrete program in normal form."""

    name: str
    arrays: Mapping[str, Array]
    arguments: tuple[str, ...]
    steps: tuple[Nest | Abort, ...]


def converted(value: Expr, type: Type) -> Expr:
    return value if value.type is type else Cast(value, type)


def assignment(target: Expr, extents: Mapping[str, int], value: Expr) -> Nest:
    """The nest `target = value`."""
    return Nest(target, extents, converted(value, target.type), Total(target.type))


def combined(reduction: Reduction, a: Expr, b: Expr) -> Expr:
    if a.type is Type.BOOL:
        return Binary("||" if reduction in (Reduction.SUM, Reduction.MAX) else "&&", a, b, Type.BOOL)
    if reduction in (Reduction.SUM, Reduction.PRODUCT):
        return Binary(reduction.value, a, b, a.type)
    return Call(reduction.value, (a, b), a.type)


def new_temporary(arrays: dict[str, Array], like: str, type: Type, shape: tuple[int, ...]) -> Array:
    """Adds it to `arrays`."""
    array = Array(fresh_name(like, arrays), type, shape, Role.TEMPORARY)
    arrays[array.name] = array
    return array


def fresh_name(name: str, taken: Mapping[str, object]) -> str:
    """`name`, or `name'2` and so on: no user's name has an apostrophe."""
    stem, count = name.split("'")[0], 1
    while name in taken:
        count += 1
        name = f"{stem}'{count}"
    return name
