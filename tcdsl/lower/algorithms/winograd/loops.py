"""Winograd's algorithm for a whole convolution: the loops over blocks, around the nests of `stages.py`.

With many patches and a small filter, a thread takes a box all the way from the image to the result:
    transform the filter;   for each box, in parallel { transform it;   for each panel { multiply, transform, store } }
Otherwise the transformed filter would be the largest array, so it never exists whole:
    for each box { transform it;   for each panel, in parallel { for each slab { transform the filter, multiply } .. } }

A filter's gradient goes the same two ways, and adds up the boxes' results. Last comes the nest as it was written, which
runs only if some result was not finite, or at run-time sizes where it is the faster.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tcdsl.arith.affine import Affine, Form, at_least_zero, simplify
from tcdsl.arith.extents import Extent, Turn, maximum, minimum, most, new_turn, pieces, size_of, volume
from tcdsl.arith.fold import both, zero
from tcdsl.arith.logic import TRUE, conjunction, logical_not
from tcdsl.ir.concrete.program import Array, Order, Repeat, Role, leaves, row_major
from tcdsl.ir.nests.nest import Nest, Rerun, assignment, whole_array
from tcdsl.ir.nests.values import Total, converted
from tcdsl.ir.tensor.nodes import Binary, Expr, Read, Reduction
from tcdsl.ir.types import Type
from tcdsl.lower.algorithms.winograd.plan import Counts, Place, WinogradPlan
from tcdsl.lower.algorithms.winograd.stages import PATCH, Stages
from tcdsl.lower.algorithms.winograd.values import Values, added, element_at, is_below
from tcdsl.support.thresholds import Thresholds

Step: TypeAlias = Nest | Repeat[Nest]
_Body: TypeAlias = Callable[[Place], Iterable[Step]]

_SHARE = "@share"


def winograd_steps(
    plan: WinogradPlan, arrays: dict[str, Array], shared: Role, is_used: Extent, thresholds: Thresholds
) -> list[Step]:
    """`is_used` is 0 at the sizes where the nest is to run as written instead, and 1 at others.

    The new arrays are added to `arrays`. Those that outlive one thread's piece of the work get the role `shared`.
    """
    older = set(arrays)
    writer = _Writer(plan, arrays, shared, thresholds)
    if plan.convolution.gives_taps:
        steps = writer.taps_by_boxes() if plan.threads_take_boxes else writer.taps_by_panels()
    else:
        steps = writer.positions_by_boxes() if plan.threads_take_boxes else writer.positions_by_panels()
    test = writer.test()
    rerun = replace(plan.convolution.written.as_written(), rerun=Rerun(test.target, is_used == 1, plan))
    if is_used == 1:
        return [*steps, test, rerun]
    turn = new_turn("@winograd", 0, is_used)
    return [
        assignment(test.target, {}, TRUE),
        *_nested([turn], Order.UP, [*steps, test], older | {test.written}),
        rerun,
    ]


def _axes(counts: Counts) -> dict[str, Extent]:
    """Along which an array holds the blocks of these indices."""
    return {f"{index}@block": count for index, count in counts.items()}


def _block_of(array: Read, place: Place) -> Read:
    return element_at(array, _axes(place))


def _all(*forms: Form) -> Expr:
    """Whether all are 0 or more."""
    return conjunction(simplify(at_least_zero(form), {}) for form in forms)


class _Writer:
    def __init__(self, plan: WinogradPlan, arrays: dict[str, Array], shared: Role, thresholds: Thresholds) -> None:
        self.plan, self.arrays, self.shared, self.thresholds = plan, arrays, shared, thresholds
        self.stages = stages = Stages(plan, arrays)
        convolution, self.nest = plan.convolution, plan.convolution.nest
        self.groups, self.boxes = plan.counts(*convolution.groups), plan.counts(*plan.box)
        self.slabs, self.panels = plan.counts(*convolution.depth), plan.counts(*convolution.columns)
        self.filter_blocks = {**self.groups, **self.panels, **self.slabs}
        self.box_axes = {**stages.points, PATCH: plan.room}
        axes = {**_axes(self.slabs), **self.box_axes, plan.depth: plan.slab}
        role = Role.PRIVATE if plan.threads_take_boxes else shared
        self.image = stages.array(stages.name_of(convolution.image), axes, role)
        blocks = self.filter_blocks if convolution.gives_taps else {**self.groups, **self.boxes, **self.panels}
        self.checks = stages.array(self.nest.written, _axes(blocks), shared)

    def positions_by_boxes(self) -> list[Step]:
        summed = {**_axes(self.slabs), self.plan.depth: self.plan.slab}
        filters = self._other({**_axes({**self.groups, **self.panels}), **self.stages.points, **summed}, self.shared)

        def panel(place: Place) -> list[Nest]:
            products, factors = self._products(self.box_axes), (self.image, _block_of(filters, place))
            return [self.stages.product(products, factors, self._rows(place), summed), *self._stored(place, products)]

        def box(place: Place) -> list[Step]:
            return [*self._each(self.slabs, place, self._image), *self._each(self.panels, place, panel)]

        return [
            *self._parallel(self.filter_blocks, {}, lambda place: self.stages.taps(place, _block_of(filters, place))),
            *self._parallel({**self.groups, **self.boxes}, {}, box),
        ]

    def positions_by_panels(self) -> list[Step]:
        summed = {self.plan.depth: self.plan.slab}

        def panel(outer: Place) -> list[Step]:
            products = self._products(self.box_axes)

            def slab(place: Place) -> list[Nest]:
                filters = self._other({**self.stages.points, **summed})
                product = self.stages.product(
                    products, (_block_of(self.image, place), filters), self._rows(place), summed
                )
                return [*self.stages.taps(place, filters), added(product)]

            return [self._cleared(products), *self._each(self.slabs, outer, slab), *self._stored(outer, products)]

        return self._box_by_box(panel)

    def taps_by_panels(self) -> list[Step]:
        """The first box starts the running totals and the last one finishes them, so one alone does not touch them."""
        count, units = volume(self.boxes.values()), row_major([*self.boxes.values()])
        type = Type.FLOAT64 if most(count) > self.thresholds.winograd_float_boxes else self.stages.type
        running = None if count == 1 else self._running({}, type)

        def finish(place: Place, totals: Values) -> list[Nest]:
            check, store = self.stages.finish(place, totals, _block_of(self.checks, place))
            if running is None:
                return [check, store]
            assert isinstance(totals.expr, Read)
            box: Form = Affine(constant=sum(place[i] * unit for i, unit in zip(self.boxes, units, strict=True)))
            kept, own = _block_of(running, place), totals.expr
            summed = Binary("+", kept, converted(own, kept.type), kept.type)
            return [
                replace(assignment(kept, totals.extents, own), condition=_all(-box, -box + count - 2)),
                replace(assignment(kept, totals.extents, summed), condition=_all(box - 1, -box + count - 2)),
                replace(assignment(own, totals.extents, summed), condition=_all(box - 1, box - count + 1)),
                check,
                replace(store, condition=_all(box - count + 1)),
            ]

        return self._box_by_box(lambda place: self._taps(place, None, finish))

    def taps_by_boxes(self) -> list[Step]:
        count = volume(self.boxes.values())
        shares = maximum(minimum(self.plan.shares, count), pieces(count, self.thresholds.winograd_float_boxes), 1)
        running = self._running({_SHARE: shares}, self.stages.type)
        radices = [maximum(each, 1) for each in self.boxes.values()]

        def share(outer: Place) -> list[Step]:
            turn = new_turn("@box", outer[_SHARE] * count // shares, (outer[_SHARE] + 1) * count // shares)
            digits = (size_of(turn) // unit % radix for unit, radix in zip(row_major(radices), radices, strict=True))
            place = {index: outer[index] for index in self.groups} | dict(zip(self.boxes, digits, strict=True))
            own, older = element_at(running, {_SHARE: outer[_SHARE]}), set(self.arrays)
            panels = self._each(self.panels, place, lambda place: self._taps(place, own, lambda *_: []))
            return _nested([turn], Order.UP, [*self._each(self.slabs, place, self._image), *panels], older)

        sums = self._parallel({**self.groups, _SHARE: shares}, {}, share)
        return [self._cleared(running), *sums, *self._merged(running, shares)]

    def test(self) -> Nest:
        """Sets a flag if the result cannot be trusted."""
        type, (checks, extents) = self.stages.type, whole_array(self.arrays[self.checks.tensor])
        is_finite = is_below(Total(type), math.inf)
        if self.plan.convolution.gives_taps:  # with no box, nothing has been stored
            is_finite = both(is_finite, _all(Affine(constant=volume(self.boxes.values()) - 1)))
        flag = self.stages.array("@spoiled", {}, self.shared, Type.BOOL)
        return Nest(flag, extents, checks, logical_not(is_finite), Reduction.SUM, tuple(extents)).as_a_map()

    def _box_by_box(self, panel: _Body) -> list[Step]:
        def box(place: Place) -> list[Step]:
            return [*self._parallel(self.slabs, place, self._image), *self._parallel(self.panels, place, panel)]

        return self._each({**self.groups, **self.boxes}, {}, box)

    def _image(self, place: Place) -> list[Nest]:
        return self.stages.image(place, _block_of(self.image, place))

    def _stored(self, place: Place, products: Read) -> list[Nest]:
        nests, totals = self.stages.to_positions(place, products)
        return [*nests, *self.stages.finish(place, totals, _block_of(self.checks, place))]

    def _taps(self, outer: Place, running: Read | None, then: Callable[[Place, Values], list[Nest]]) -> list[Step]:
        """What a panel of a box gives the result, slab by slab."""
        stages, rows, other = self.stages, {self.plan.depth: self.plan.slab}, self._other(self.box_axes)

        def slab(place: Place) -> list[Nest]:
            products = self._products({**stages.points, **rows})
            product = stages.product(products, (_block_of(self.image, place), other), rows, self._rows(place))
            nests, totals = stages.to_taps(products, running and _block_of(running, place))
            return [product, *nests, *then(place, totals)]

        return [*stages.positions(outer, other), *self._each(self.slabs, outer, slab)]

    def _running(self, shares: Counts, type: Type) -> Read:
        """The totals of the boxes so far."""
        axes = {**shares, **_axes(self.filter_blocks), **self.stages.filter_block}
        return self.stages.array(self.nest.written, axes, self.shared, type)

    def _merged(self, running: Read, shares: Extent) -> list[Step]:
        stages, extents = self.stages, self.stages.filter_block

        def block(place: Place) -> list[Nest]:
            totals, total = stages.array(self.nest.written, extents), converted(Total(running.type), stages.type)
            terms = {**extents, _SHARE: shares}
            merge = (
                Nest(totals, terms, _block_of(running, place), total, Reduction.SUM, (_SHARE,))
                .without_unit_indices()
                .as_a_map()
            )
            return [merge, *stages.finish(place, Values(totals, extents), _block_of(self.checks, place))]

        return self._parallel(self.filter_blocks, {}, block)

    def _rows(self, place: Place) -> Counts:
        return {PATCH: volume(self.plan.patches(place).values())}

    def _other(self, axes: Counts, role: Role = Role.PRIVATE) -> Read:
        name = self.stages.name_of(self.plan.convolution.other)
        return self.stages.array(name, {**axes, self.plan.column: self.plan.panel}, role)

    def _products(self, axes: Counts) -> Read:
        return self.stages.array(self.nest.written, {**axes, self.plan.column: self.plan.panel})

    def _cleared(self, array: Read) -> Nest:
        return assignment(*whole_array(self.arrays[array.tensor]), zero(array.type))

    def _parallel(self, counts: Counts, place: Place, body: _Body) -> list[Step]:
        """Only a worker has private arrays, so even one block gets a loop."""
        if any(count != 1 for count in counts.values()):
            return self._each(counts, place, body, Order.ANY)
        older = set(self.arrays)
        return _nested([new_turn("@alone", 0, 1)], Order.ANY, self._each(counts, place, body), older)

    def _each(self, counts: Counts, place: Place, body: _Body, order: Order = Order.UP) -> list[Step]:
        turns = {index: new_turn(f"{index}@block", 0, count) for index, count in counts.items() if count != 1}
        own: Place = {index: size_of(turns[index]) if index in turns else 0 for index in counts}
        older = set(self.arrays)
        return _nested([*turns.values()], order, [*body({**place, **own})], older)


def _nested(turns: Sequence[Turn], order: Order, steps: list[Step], older: set[str]) -> list[Step]:
    """Loops around the steps, which carry the arrays that are `older` than these."""
    carried = frozenset(step.written for step in leaves(steps) if isinstance(step, Nest)) & older
    for turn in reversed(turns):
        steps = [Repeat[Nest](turn, order, tuple(steps), carried)]
    return steps
