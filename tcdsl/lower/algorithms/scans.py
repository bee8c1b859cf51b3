"""Writes a *scan*: a loop that keeps the total of the terms so far, and uses it in each turn.

    S(c) = 0   for k in 0:N { S(c) = S(c) + X(c, k)   Y(c, k) = S(c) }

Where there are few channels `c`, a long one is cut into blocks. Each starts from the total of those before it, so they
run side by side as channels do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tcdsl.arith import fold
from tcdsl.arith.affine import expr_of, form_of, interval, simplify, variable
from tcdsl.arith.extents import Extent, as_expr, is_at_most, maximum, most, new_turn, size_of, typical_volume, widest
from tcdsl.arith.logic import conjunction, within
from tcdsl.ir.concrete.program import Array, Order, Repeat
from tcdsl.ir.nests.cost import cost
from tcdsl.ir.nests.program import fresh_name, new_temporary
from tcdsl.ir.nests.values import combined
from tcdsl.ir.tensor.nodes import Call, Expr, Index, Read, Reduction, Statement, substitute
from tcdsl.ir.types import Type
from tcdsl.lower.common.exactness import box_around
from tcdsl.support.thresholds import LONG_SUM, MAX_LOOK_BACK, Thresholds

Written: TypeAlias = Iterator[Statement | Repeat[Statement]]

_GPU_BLOCKS = MAX_LOOK_BACK + 1  # fewer would be written out as taps, and all go to one thread
_SECTOR_TERMS = 8  # a shortened block has a multiple, so that it starts on a sector of the cache


@dataclass(frozen=True)
class ScanLimits:
    """The thresholds for one machine."""

    min_terms: int
    blocked_terms: int  # from which a scan with few channels is cut into blocks
    channels: int  # that keep it busy
    adjacent_channels: int  # the same, if they are neighbours in memory
    block_multiple: int  # blocks run in sets of this many
    thresholds: Thresholds
    least_blocks: int = 1  # for which a scan's blocks may be made shorter

    @staticmethod
    def of_cpu(thresholds: Thresholds) -> ScanLimits:
        terms = thresholds.running_min_terms, thresholds.running_min_blocked_terms
        channels = thresholds.running_channels, thresholds.running_adjacent_channels
        return ScanLimits(*terms, *channels, thresholds.running_block_multiple, thresholds)

    @staticmethod
    def of_gpu(threads: int, thresholds: Thresholds) -> ScanLimits:
        threads = thresholds.gpu_threads or threads
        blocked = min(thresholds.gpu_running_blocked_terms, thresholds.running_min_blocked_terms)
        return ScanLimits(thresholds.gpu_running_min_terms, blocked, threads, threads, 1, thresholds, _GPU_BLOCKS)

    def for_block_totals(self) -> ScanLimits:
        """Their scan has so little work that it may leave more of the machine idle."""
        size = self.thresholds.running_block_terms
        return replace(self, channels=self.channels // size, adjacent_channels=self.adjacent_channels // size)


@dataclass(frozen=True)
class Scan:
    """The totals of each of `terms`, where `guards` hold, over `inner` and up to each value of `along`."""

    name: str
    reduction: Reduction
    axes: tuple[Index, ...]  # `along` and the channels
    along: Index
    is_reversed: bool
    inner: tuple[Index, ...]
    terms: tuple[Expr, ...]
    guards: tuple[Expr, ...]
    uses: Callable[[Sequence[Expr]], Sequence[Statement]]  # given the totals; `along` is none of their indices

    @property
    def channels(self) -> tuple[Index, ...]:
        return tuple(index for index in self.axes if index != self.along)

    @property
    def is_float_sum(self) -> bool:
        return self.reduction is Reduction.SUM and self.terms[0].type.is_float

    def widened(self) -> Scan:
        """A total that has outgrown its terms would stop growing in float32."""
        if self.reduction in (Reduction.MIN, Reduction.MAX) or not self.terms[0].type.is_float:
            return self
        return replace(self, terms=tuple(fold.cast(term, Type.FLOAT64) for term in self.terms))


class ScanWriter:
    def __init__(self, arrays: dict[str, Array], limits: ScanLimits) -> None:
        self.arrays, self.limits, self.thresholds = arrays, limits, limits.thresholds

    def steps(self, scan: Scan) -> Written:
        enough = self.limits.channels if scan.axes[-1] == scan.along else self.limits.adjacent_channels
        is_narrow = typical_volume(map(length, scan.channels)) < enough
        if scan.inner or (is_narrow and cost(*scan.terms) >= self.thresholds.running_stored_cost):
            stored = self._elements(scan, scan.axes)
            yield from _reduced(stored, scan, (*scan.axes, *scan.inner))
            scan = replace(scan, inner=(), terms=stored, guards=())
        if is_narrow and typical_volume([length(scan.along)]) >= self.limits.blocked_terms:
            yield from self._in_blocks(scan)
        else:
            is_short_sum = scan.is_float_sum and most(length(scan.along)) <= LONG_SUM
            yield from self._from_nothing(scan if is_short_sum else scan.widened())

    def element(self, like: str, type: Type, indices: Sequence[Index]) -> Read:
        """Of a new array, with one for each point."""
        array = new_temporary(self.arrays, like, type, tuple(widest(length(index)) for index in indices))
        return Read(array.name, tuple(expr_of(variable(i.name) - extent(i.start)) for i in indices), type)

    def _elements(self, scan: Scan, indices: Sequence[Index]) -> tuple[Read, ...]:
        return tuple(self.element(scan.name, term.type, indices) for term in scan.terms)

    def _from_nothing(self, scan: Scan) -> Written:
        states = self._elements(scan, scan.channels)
        yield from (assigned(state, scan.channels, scan.reduction.identity(state.type)) for state in states)
        yield _loop(scan, states)

    def _in_blocks(self, scan: Scan) -> Written:
        """The whole blocks come first, and the rest goes on from their total."""
        along, size, multiple = scan.along, self.thresholds.running_block_terms, self.limits.block_multiple
        start, stop = extent(along.start), extent(along.stop)
        size = min(
            size, max(1, typical_volume([stop - start]) // self.limits.least_blocks // _SECTOR_TERMS) * _SECTOR_TERMS
        )
        count = maximum(stop - start, 0) // (size * multiple) * multiple
        first = stop - count * size if scan.is_reversed else start
        rest = _index(along.name, start, first) if scan.is_reversed else _index(along.name, first + count * size, stop)
        taken = [index.name for use in scan.uses(scan.terms) for index in (*scan.axes, *use.indices)]
        blocks, step = _index(fresh_name(along.name, taken), 0, count), _index(along.name, 0, size)
        axes = tuple(blocks if index == along else index for index in scan.axes)
        place = expr_of(variable(blocks.name) * size + variable(step.name) + first)

        def moved(expr: Expr) -> Expr:
            return substitute(expr, {along.name: place})

        def uses(totals: Sequence[Expr]) -> list[Statement]:
            if scan.is_float_sum:
                totals = [fold.binary("+", *pair) for pair in zip(starts, totals, strict=True)]
            return [replace(use.map(moved), indices=(blocks, *use.indices)) for use in scan.uses(totals)]

        # A block of a sum is short enough for its terms' own type, if it is added up apart from its start.
        terms = tuple(map(moved, (scan if scan.is_float_sum else scan.widened()).terms))
        in_block = replace(scan, axes=(*axes, step), along=step, terms=terms, guards=tuple(map(moved, scan.guards)))
        totals, starts = self._elements(in_block, axes), self._elements(in_block, axes)
        yield from _reduced(totals, in_block, in_block.axes)
        of_blocks = replace(scan, axes=axes, along=blocks, terms=totals, guards=()).widened()
        yield from ScanWriter(self.arrays, self.limits.for_block_totals()).steps(_before_each(of_blocks, starts))
        in_block = replace(in_block, uses=uses)
        yield from self._from_nothing(in_block) if scan.is_float_sum else [_loop(in_block, starts)]
        if not is_at_most(length(rest), 0):
            states = self._elements(of_blocks, scan.channels)
            yield from _reduced(states, of_blocks, (*scan.channels, blocks))
            yield _loop(replace(scan.widened(), axes=(*scan.channels, rest), along=rest), states)


def _before_each(scan: Scan, totals: Sequence[Read]) -> Scan:
    """One that stores the total before each term, and so without it."""
    along = scan.along
    previous = expr_of(variable(along.name) + (1 if scan.is_reversed else -1))

    def stores(found: Sequence[Expr]) -> list[Statement]:
        return [assigned(total, scan.channels, value) for total, value in zip(totals, found, strict=True)]

    terms = tuple(substitute(term, {along.name: previous}) for term in scan.terms)
    return replace(scan, terms=terms, guards=within(along.start, previous, along.stop), uses=stores)


def _loop(scan: Scan, states: Sequence[Read]) -> Repeat[Statement]:
    body = []
    for state, term in zip(states, scan.terms, strict=True):
        term = fold.select(conjunction(scan.guards), term, scan.reduction.identity(term.type))
        is_logarithm = scan.reduction is Reduction.LOGSUMEXP
        total = Call("logaddexp", (state, term), term.type) if is_logarithm else combined(scan.reduction, state, term)
        body.append(assigned(state, scan.channels, total))
    body += scan.uses(states)
    turn = new_turn(f"{scan.along.name}'{states[0].tensor}", extent(scan.along.start), extent(scan.along.stop))

    def in_turn(statement: Statement) -> Statement:
        ranges = box_around(statement.indices)
        return statement.map(lambda expr: simplify(expr, ranges, {scan.along.name: size_of(turn)}))

    steps = tuple(map(in_turn, body))
    return Repeat(turn, Order.DOWN if scan.is_reversed else Order.UP, steps, frozenset(step.target for step in steps))


def assigned(element: Read, indices: tuple[Index, ...], value: Expr) -> Statement:
    return Statement(element.tensor, element.subscripts, None, False, indices, (), value)


def _reduced(elements: Sequence[Read], scan: Scan, indices: tuple[Index, ...]) -> Iterator[Statement]:
    for element, term in zip(elements, scan.terms, strict=True):
        yield Statement(element.tensor, element.subscripts, scan.reduction, True, indices, scan.guards, term)


def _index(name: str, start: Extent, stop: Extent) -> Index:
    return Index(name, as_expr(start), as_expr(stop))


def extent(bound: Expr) -> Extent:
    """The value of a bound that holds no index."""
    return interval(form_of(simplify(bound, {})), {})[0]


def length(index: Index) -> Extent:
    return extent(index.stop) - extent(index.start)
