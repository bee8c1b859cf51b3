"""A nest is a statement in normal form: a dense box of indices from 0, in which each element has one writer.

Nest       Y(i, j) = total, the sum over k of A(i, k) * B(k, j)
FlatNest   Y.at(8*i + j) = total, the sum over k of A.at(4*i + k) * B.at(8*k + j)
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Generic, Self, TypeVar

from tcdsl.arith.affine import Form, at_least_zero, expr_of, form_of, indices_of, may_fail, simplify
from tcdsl.arith.extents import Extent, Range, Size, as_expr, typical_count
from tcdsl.arith.fold import number, select
from tcdsl.arith.logic import TRUE, conjunction, conjuncts
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.nests.ragged import is_from_data, reads_data, rows_first
from tcdsl.ir.nests.values import Element, Estimate, Total, combined, converted
from tcdsl.ir.tensor.nodes import Expr, Read, Reduction, Var, rewrite, walk
from tcdsl.ir.types import Type

Access = TypeVar("Access", Read, Element)


@dataclass(frozen=True)
class FixedTile:
    """The points that a CPU computes together, for a nest whose arrays a pass has laid out to suit them.

    Only its padded reads can leave their arrays. A map that has one has no guards or condition, and its points are
    stored one by one.
    """

    lane: str
    width: int
    sizes: Mapping[str, int]  # of the lane index and those that are unrolled


@dataclass(frozen=True)
class HeldBlock:
    """A block of pairs whose arrays the threads of a GPU's block hold in their registers."""

    row: str
    column: str
    half_type: Type | None  # of both factors of a table, here or in another sweep over the same pairs
    has_unit_weights: bool = False  # whether this nest's factor of pairs is at most 1, and reaches that in each row


@dataclass(frozen=True)
class Rerun:
    """Earlier steps have worked out a nest's target in a quicker way. It runs only if they set the `flag`."""

    flag: Expr
    is_rare: bool  # so that little code matters more than speed
    method: object = field(compare=False, repr=False)  # kept for `explain`


@dataclass(frozen=True)
class BaseNest(Generic[Access]):
    """`target = result` for each point of the left indices; a target outside its array is skipped.

    A point takes part if all `guards` are `>= 0` and `condition` holds. With a reduction, the others add
    nothing; without one, they store nothing. Points that differ only in `ordered` indices may reach the
    same element, so these run in order. A run-time extent may come to 0 or less, and then there are no points.
    A `ragged` index (see `ragged.py`) has no points outside the ranges that its guards read from data. Its rows need
    no order if their ranges are known to be disjoint.
    """

    target: Access
    extents: Mapping[str, Extent]
    value: Expr  # at one point; a term, if there is a reduction
    result: Expr  # what is stored, in terms of the Total
    reduction: Reduction | None = None
    reduced: tuple[str, ...] = ()
    guards: tuple[Form, ...] = ()
    condition: Expr = TRUE
    ordered: tuple[str, ...] = ()
    ragged: Mapping[str, int] = field(default_factory=dict)  # the typical length of each such index's ranges
    tile: FixedTile | None = None  # None leaves the choice to the scheduler
    rerun: Rerun | None = None
    # Whether it must add in an order that depends on its reduced indices alone, as another nest has to get its bits.
    # A scatter that has this keeps its order on a GPU too.
    is_repeatable: bool = field(default=False, kw_only=True)
    is_compared: bool = field(default=False, kw_only=True)  # and whether a comparison relies on those bits
    block: HeldBlock | None = field(default=None, kw_only=True)  # if it uses arrays that are in such a one's registers
    has_no_nans: bool = field(default=False, kw_only=True)  # among the terms of a minimum or maximum, or it runs again

    @functools.cached_property
    def free(self) -> tuple[str, ...]:
        """The indices that a schedule may cut and reorder."""
        return tuple(index for index in self.extents if index not in self.ordered)

    @functools.cached_property
    def left(self) -> tuple[str, ...]:
        """The indices that are not reduced."""
        return tuple(index for index in self.extents if index not in self.reduced)

    @property
    def left_extents(self) -> dict[str, Extent]:
        return {index: self.extents[index] for index in self.left}

    @functools.cached_property
    def data_guards(self) -> tuple[Form, ...]:
        return tuple(filter(is_from_data, self.guards))

    @functools.cached_property
    def ragged_left(self) -> tuple[str, ...]:
        """Each after its rows."""
        order = rows_first(self.left, self.data_guards) if self.ragged else ()
        return tuple(index for index in order if index in self.ragged)

    @property
    def is_float_sum(self) -> bool:
        return self.reduction is Reduction.SUM and self.value.type.is_float

    @property
    def ranges(self) -> dict[str, Range]:
        return {index: (0, extent - 1) for index, extent in self.extents.items()}

    @functools.cached_property
    def typical_extents(self) -> dict[str, int]:
        """These, and the counts of points below, are for weighing choices: no proof may rest on them."""
        return {index: self.ragged.get(index) or typical_count(extent) for index, extent in self.extents.items()}

    @property
    def volume(self) -> int:
        return math.prod(self.typical_extents.values())

    def varies(self, index: str) -> bool:
        """Whether the length of its loop is known only at run time."""
        return index in self.ragged or isinstance(self.extents.get(index), Size)

    def count(self, indices: Iterable[str]) -> int:
        """The number of values that these take together."""
        return math.prod(self.typical_extents[index] for index in indices)

    @functools.cached_property
    def inputs(self) -> tuple[Expr, ...]:
        """Every expression that can read a tensor."""
        flags: list[Expr] = [self.rerun.flag] if self.rerun else []
        return (self.value, self.condition, self.result, *self.target.operands, *map(expr_of, self.data_guards), *flags)

    @property
    def addend(self) -> Expr | None:
        """What a reduction merges into its target's present value, if its result is no more than that."""
        if not (self.reduction and self.result.operands and self.target.type is self.result.operands[-1].type):
            return None
        last = self.result.operands[-1]
        return last if self.result is combined(self.reduction, self.target, last) else None

    @property
    def merged(self) -> tuple[Reduction, Expr] | None:
        """Like `addend`, but also where the target is combined in another way than the terms are."""
        if self.reduction and (operands := self.result.operands) and self.target.type is operands[-1].type:
            for way in self.reduction, Reduction.SUM, Reduction.MAX:
                if self.result is combined(way, self.target, operands[-1]):
                    return way, operands[-1]
        return None

    @property
    def may_use_atomics(self) -> bool:
        """Whether it scatters to addresses that depend on data, and a GPU can merge each point in one step."""
        is_indirect = self.ragged_left or reads_data(*self.target.operands)
        return bool(self.ordered and is_indirect and self.merged and self.target.type.bits >= 32)

    @property
    def taken(self) -> Expr:
        """Whether a point takes part."""
        return conjunction([*map(at_least_zero, self.guards), self.condition])

    @property
    def outer_condition(self) -> Expr:
        """The part of the condition that holds or fails for a whole total."""
        return conjunction(test for test in conjuncts(self.condition) if self.is_outer(test))

    @property
    def switch(self) -> Expr:
        """The part of the condition that holds no index, if the nest changes nothing without it; and a rerun's flag."""
        is_idle = self.reduction is None or self.addend is not None or self.may_use_atomics
        tests: list[Expr] = [test for test in conjuncts(self.condition) if is_idle and not indices_of(test)]
        return conjunction([*tests, self.rerun.flag if self.rerun else TRUE])

    @functools.cached_property
    def estimate(self) -> Estimate | None:
        return next((node for node in walk(self.result) if isinstance(node, Estimate)), None)

    @property
    def is_rare(self) -> bool:
        return self.rerun is not None and self.rerun.is_rare

    def switched_on(self) -> Self:
        """The nest without the part of its condition that is its switch."""
        known = conjuncts(self.switch)
        return replace(self, condition=conjunction(test for test in conjuncts(self.condition) if test not in known))

    def result_with(self, total: Expr) -> Expr:
        """The result, given what its Estimate stands for, or without one its Total."""
        kind = Estimate if self.estimate else Total
        return rewrite(self.result, lambda node: total if isinstance(node, kind) else node)

    def as_written(self) -> Self:
        """The nest with no Estimate."""
        if self.estimate is None:
            return self
        return replace(self, value=self.estimate.term, result=self.result_with(Total(self.estimate.type)))

    def with_estimated_term(self, term: Expr) -> Self:
        """The nest whose Estimate, if it has one, stands for the sum of another term."""
        if self.estimate is None:
            return self
        return replace(self, result=self.result_with(Estimate(self.estimate.value, self.estimate.doubt, term)))

    def points_of(self, expr: Expr) -> int:
        return self.count(indices_of(expr))

    def is_outer(self, expr: Expr) -> bool:
        """Whether the nest is a reduction, and `expr` is the same for all terms of one total."""
        return self.reduction is not None and indices_of(expr).isdisjoint(self.reduced)

    def map(self, change: Callable[[Expr], Expr]) -> Self:
        target = change(self.target)
        assert isinstance(target, type(self.target))
        return replace(
            self,
            target=target,
            value=change(self.value),
            result=change(self.result),
            condition=change(self.condition),
            rerun=self.rerun and replace(self.rerun, flag=change(self.rerun.flag)),
            guards=tuple(form_of(change(expr_of(guard))) for guard in self.guards),
        )

    def reindex(self, extents: Mapping[str, Extent], values: Mapping[str, Expr]) -> Self:
        """The nest over other indices, given what the old ones are in terms of them."""
        ranges = {index: (0, extent - 1) for index, extent in extents.items()}
        nest = self.map(lambda expr: simplify(expr, ranges, values))
        return replace(
            nest,
            extents=extents,
            guards=tuple(guard for guard in nest.guards if may_fail(guard, ranges)),
            reduced=tuple(index for index in self.reduced if index in extents),
            ordered=tuple(index for index in self.ordered if index in extents),
            ragged={index: length for index, length in self.ragged.items() if index in extents},
        )


@dataclass(frozen=True)
class Nest(BaseNest[Read]):
    """Reaches arrays by subscripts, so that their layouts are still open."""

    @property
    def written(self) -> str:
        return self.target.tensor

    def finished(self, total: Expr) -> Nest:
        """The map that stores `result_with(total)`."""
        return assignment(self.target, self.left_extents, self.result_with(total))

    @property
    def always_stores(self) -> bool:
        """Whether each point of its left indices does."""
        return self.reduction is not None or (not self.guards and self.condition is TRUE)

    def at(self, index: str, value: Extent) -> Nest:
        """The points at which an index has this value."""
        others = {other: extent for other, extent in self.extents.items() if other != index}
        return self.reindex(others, {index: as_expr(value)})

    def without_unit_indices(self) -> Nest:
        units = {index: number(0) for index, extent in self.extents.items() if extent == 1}
        return self.reindex({index: extent for index, extent in self.extents.items() if index not in units}, units)

    def as_a_map(self) -> Nest:
        """The same, if it is a reduction of one term for each element."""
        if self.reduction is None or self.reduced or self.ordered or self.ragged:
            return self
        nest = self.as_written()
        return nest.finished(select(nest.taken, nest.value, self.reduction.identity(nest.value.type)))


@dataclass(frozen=True)
class FlatNest(BaseNest[Element]):
    """Reaches arrays by offsets. A nest is planned on its own, so a member of a group knows this much of the group."""

    group_indices: tuple[str, ...] = ()  # the group's loop runs over these, not the nest's own loops
    group_writes: frozenset[str] = frozenset()  # the targets of all members

    @property
    def written(self) -> str:
        return self.target.array

    @property
    def is_grouped(self) -> bool:
        return bool(self.group_writes)

    @functools.cached_property
    def free(self) -> tuple[str, ...]:
        return tuple(index for index in self.extents if index not in (*self.ordered, *self.group_indices))


@dataclass(frozen=True)
class TypicalNest(FlatNest):
    """A FlatNest with the typical value for each run-time size. Cost models see only these."""

    extents: Mapping[str, int]
    most: Mapping[str, int] = field(default_factory=dict)  # the limit of each extent that is a run-time one


AnyNest = TypeVar("AnyNest", Nest, FlatNest)


def assignment(target: Read, extents: Mapping[str, Extent], value: Expr) -> Nest:
    """The nest `target = value`."""
    return Nest(target, extents, converted(value, target.type), Total(target.type))


def whole_array(array: Array) -> tuple[Read, dict[str, Extent]]:
    """A read of every element of `array`, and the extents of its indices."""
    extents = {f"i{axis}": size for axis, size in enumerate(array.shape) if size not in (0, 1)}
    subscripts = (Var(f"i{a}") if f"i{a}" in extents else number(0) for a in range(len(array.shape)))
    return Read(array.name, tuple(subscripts), array.type), extents
