"""Writes a *scan*: a loop that keeps the total of the terms so far, and uses it in each turn.

    S(c) = 0   for k in 0:N { S(c) = S(c) + double(X(c, k))   Y(c, k) = S(c) }

Where there are few channels `c`, a long one is cut into blocks. Each starts from the total of those before it, so they
run side by side as channels do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tcdsl.arith import fold
from tcdsl.arith.affine import expr_of, form_of, interval, simplify, variable
from tcdsl.arith.extents import Extent, as_expr, is_at_most, maximum, new_turn, size_of, typical_volume, widest
from tcdsl.arith.logic import conjunction
from tcdsl.ir.concrete.program import Array, Order, Repeat
from tcdsl.ir.nests.cost import cost
from tcdsl.ir.nests.program import fresh_name, new_temporary
from tcdsl.ir.nests.values import combined
from tcdsl.ir.tensor.nodes import Call, Expr, Index, Read, Reduction, Statement, Var, substitute
from tcdsl.ir.types import Type
from tcdsl.lower.common.exactness import box_around
from tcdsl.support.thresholds import Thresholds

Written: TypeAlias = Iterator[Statement | Repeat[Statement]]


@dataclass(frozen=True)
class ScanLimits:
    """The thresholds for one machine."""

    min_terms: int
    channels: int  # that keep it busy
    thresholds: Thresholds

    @staticmethod
    def of_cpu(thresholds: Thresholds) -> ScanLimits:
        return ScanLimits(thresholds.running_min_terms, thresholds.running_channels, thresholds)

    @staticmethod
    def of_gpu(threads: int, thresholds: Thresholds) -> ScanLimits:
        return ScanLimits(thresholds.gpu_running_min_terms, thresholds.gpu_threads or threads, thresholds)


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

    def carried(self, term: Expr) -> Expr:
        """A total that has outgrown its terms would stop growing in float32."""
        is_exact = self.reduction in (Reduction.MIN, Reduction.MAX) or not term.type.is_float
        return term if is_exact else fold.cast(term, Type.FLOAT64)


class ScanWriter:
    def __init__(self, arrays: dict[str, Array], limits: ScanLimits) -> None:
        self.arrays, self.limits, self.thresholds = arrays, limits, limits.thresholds

    def steps(self, scan: Scan) -> Written:
        is_narrow = typical_volume(map(length, scan.channels)) < self.limits.channels
        if scan.inner or (is_narrow and cost(*scan.terms) >= self.thresholds.running_stored_cost):
            stored = tuple(self.element(scan.name, term.type, scan.axes) for term in scan.terms)
            for element, term in zip(stored, scan.terms, strict=True):
                yield _reduced(element, scan.reduction, (*scan.axes, *scan.inner), scan.guards, term)
            scan = replace(scan, inner=(), terms=stored, guards=())
        scan = replace(scan, terms=tuple(map(scan.carried, scan.terms)))
        states = [self.element(scan.name, term.type, scan.channels) for term in scan.terms]
        size = self.thresholds.running_block_terms
        if is_narrow and typical_volume([length(scan.along)]) >= size * self.thresholds.running_min_blocks:
            yield from self._in_blocks(scan, states, size)
            return
        yield from (assigned(state, scan.channels, scan.reduction.identity(state.type)) for state in states)
        yield _loop(scan, states)

    def element(self, like: str, type: Type, indices: Sequence[Index]) -> Read:
        """Of a new array, with one for each point."""
        array = new_temporary(self.arrays, like, type, tuple(widest(length(index)) for index in indices))
        return Read(array.name, tuple(expr_of(variable(i.name) - extent(i.start)) for i in indices), type)

    def _in_blocks(self, scan: Scan, states: Sequence[Read], size: int) -> Written:
        """The whole blocks come first. The terms that are left go on from `states`."""
        along, count = scan.along, maximum(length(scan.along), 0) // size
        start, stop = extent(along.start), extent(along.stop)
        first = stop - count * size if scan.is_reversed else start
        rest = _index(along.name, start, first) if scan.is_reversed else _index(along.name, first + count * size, stop)
        taken = [index.name for use in scan.uses(states) for index in (*scan.axes, *use.indices)]
        blocks, step = _index(fresh_name(along.name, taken), 0, count), _index(along.name, 0, size)
        place = expr_of(variable(blocks.name) * size + variable(step.name) + first)

        def moved(expr: Expr) -> Expr:
            return substitute(expr, {along.name: place})

        def uses(totals: Sequence[Expr]) -> list[Statement]:
            return [replace(use.map(moved), indices=(blocks, *use.indices)) for use in scan.uses(totals)]

        axes = tuple(blocks if index == along else index for index in scan.axes)
        terms, guards = tuple(map(moved, scan.terms)), tuple(map(moved, scan.guards))
        starts = [self.element(scan.name, term.type, axes) for term in terms]
        for term, begun, state in zip(terms, starts, states, strict=True):
            own = self.element(scan.name, term.type, axes)
            yield _reduced(own, scan.reduction, (*axes, step), guards, term)
            yield _reduced(state, scan.reduction, (*scan.channels, blocks), (), own)
            yield from self._before_each(replace(scan, axes=axes, along=blocks), own, begun)
        yield _loop(replace(scan, axes=(*axes, step), along=step, terms=terms, guards=guards, uses=uses), starts)
        if not is_at_most(length(rest), 0):
            yield _loop(replace(scan, axes=(*scan.channels, rest), along=rest), states)

    def _before_each(self, scan: Scan, own: Read, totals: Read) -> Written:
        """The `totals` of the blocks before each. That scan has so little work that it may leave more lanes idle."""
        block, start, stop = Var(scan.along.name), scan.along.start, scan.along.stop
        previous = expr_of(form_of(block) + (1 if scan.is_reversed else -1))
        exists = fold.binary("<", previous, stop) if scan.is_reversed else fold.binary(">", block, start)
        term = substitute(own, {block.name: previous})
        limits = replace(self.limits, channels=self.limits.channels // self.thresholds.running_block_terms)
        yield from ScanWriter(self.arrays, limits).steps(
            replace(
                scan, terms=(term,), guards=(exists,), uses=lambda found: [assigned(totals, scan.channels, found[0])]
            )
        )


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


def _reduced(
    element: Read, reduction: Reduction, indices: tuple[Index, ...], guards: tuple[Expr, ...], term: Expr
) -> Statement:
    return Statement(element.tensor, element.subscripts, reduction, True, indices, guards, term)


def _index(name: str, start: Extent, stop: Extent) -> Index:
    return Index(name, as_expr(start), as_expr(stop))


def extent(bound: Expr) -> Extent:
    """The value of a bound that holds no index."""
    return interval(form_of(simplify(bound, {})), {})[0]


def length(index: Index) -> Extent:
    return extent(index.stop) - extent(index.start)
