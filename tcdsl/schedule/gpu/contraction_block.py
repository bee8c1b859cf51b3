"""From a thread block's number to its tile of a contraction, and to the steps of the depth that guards allow.

For `Y(i, j) +=! L(i, k) * X(k, j) where if k <= i`, the block of rows 64 to 127 takes the steps of k in 0:128.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

from tcdsl.arith.affine import Affine, Form, coefficients, is_linear, variable
from tcdsl.arith.extents import Extent, Size
from tcdsl.ir.loops.builder import ALWAYS, NEVER, Offset, fixed, integer, known, offset_of
from tcdsl.ir.loops.nodes import Value
from tcdsl.ir.tensor.nodes import Expr
from tcdsl.schedule.common.evaluate import Evaluator, Point
from tcdsl.schedule.common.loop_bounds import loop_bounds
from tcdsl.schedule.gpu.builder import GpuBuilder, GpuContext, IndexValues
from tcdsl.schedule.gpu.contraction_form import Contraction, Merged, elements_of, strides_of
from tcdsl.schedule.gpu.contraction_plan import ContractionPlan


def decode(code: GpuBuilder, group: Merged, number: Offset) -> IndexValues:
    """The indices at `number`, as differences of quotients: where a read runs on across them, these cancel."""
    origin = {}
    for index, extent in zip(group.indices[:0:-1], group.extents[:0:-1], strict=True):
        quotient = _divide(code, number, extent)
        origin[index], number = number - code.times(quotient, extent), quotient
    return {**origin, **dict.fromkeys(group.indices[:1], number)}


def _divide(code: GpuBuilder, number: Offset, divisor: Extent) -> Offset:
    """Leave out the terms that cannot carry, so that neighbouring numbers share one division."""
    if isinstance(divisor, Size):
        return code.divide(number, divisor)
    for unit in sorted({math.gcd(divisor, c) for c in number.terms.values()} - {1}, reverse=True):
        whole = Affine({name: c // unit for name, c in number.terms.items() if c % unit == 0})
        low, high = code.interval(number - whole * unit)
        if low // unit == high // unit:
            return code.divide(whole + low // unit, divisor // unit)
    return code.divide(number, divisor)


class Substituting(Evaluator):
    """Takes the values of some expressions as given."""

    code: GpuBuilder
    given: Mapping[Expr, Value] = {}

    def holds(self, form: Form, point: Point) -> Value:
        """On the indices by name, and with one sum for both ends of a range."""
        if not is_linear(form) or not form.terms or any(assumed.implies(form) for assumed in self.assumed):
            return super().holds(form, point)
        code = self.code
        terms = [code.named(index, self.origin[index]) * c for index, c in sorted(coefficients(form).items())]
        offset = sum(terms, fixed(form.constant))
        low, high = code.interval(offset)
        if low >= 0 or high < 0 or not offset.terms:
            return code.non_negative(offset)
        moving = offset - offset.constant
        if next(iter(moving.terms.values())) > 0:
            return code.op(">=", code.scalar(moving), known(-offset.constant))
        return code.op("<=", code.scalar(-moving), known(offset.constant))

    def value(self, expr: Expr, point: Point, total: Value | None = None) -> Value:
        return self.given[expr] if expr in self.given else super().value(expr, point, total)


class ThreadBlock:
    """The block takes the steps in `start:stop`. At each of them the `assumed` guards hold."""

    def __init__(
        self,
        context: GpuContext,
        form: Contraction,
        plan: ContractionPlan,
        parts: Extent,
        number: Offset,
        thread: Offset,
    ) -> None:
        self.context, self.code, self.form, self.plan, self.thread = context, context.code, form, plan, thread
        radices = [parts, *form.batch.extents, *plan.tile_counts(form)]
        split, *batch, row, column = self.code.digits(number, radices)
        self.split = self.code.named("part", split)
        self.batch = {index: self.code.named(index, at) for index, at in zip(form.batch.indices, batch, strict=True)}
        tiles = self.code.named("tile_row", row), self.code.named("tile_column", column)
        self.corner = [tile * length for tile, length in zip(tiles, plan.tile, strict=True)]
        self.assumed: tuple[Form, ...] = ()
        self._loops, is_wanted = self._bounded_loops()
        steps = functools.reduce(self._times, (count for _, count in self._loops.values()))
        steps = self._choose(self.code.both(is_wanted, self._any_passes()), steps)
        self.start, self.stop = (
            self.code.divide(self._times(steps, part), parts) for part in (self.split, self.split + 1)
        )

    @property
    def tail(self) -> list[Form]:
        """The guard, if one is needed, against the part of a last step that is beyond the tiled indices."""
        tiled = self.plan.tiled
        return [-variable(tiled.indices[0]) + tiled.extents[0] - 1] if tiled.size % self.plan.depth else []

    def evaluator(self, origin: IndexValues, given: Mapping[Expr, Value] | None = None) -> Evaluator:
        evaluator = Substituting(self.code, self.context.memory.buffers, {**self.batch, **origin}, self.assumed)
        evaluator.given = given or {}
        return evaluator

    def across(self, side: int, place: Offset, width: int = 1) -> IndexValues:
        """The indices at the tile's `place`th vector. Beyond the edge the last one stands in, so reads need no mask."""
        group = self.form.sides[side]
        number = self.code.divide(self.corner[side], width) + place
        return decode(self.code, group, self.code.minimum(number, fixed(group.size // width - 1)) * width)

    def down(self, step: Offset) -> tuple[IndexValues, Offset]:
        """The indices that are fixed throughout a step, and the number of the tiled ones where it begins."""
        code, origin = self.code, {}
        for place, (index, (first, count)) in reversed(list(enumerate(self._loops.items()))):
            if place == 0:
                digit = step
            elif count.terms:
                divisor = code.maximum(count, fixed(1))
                operands = code.scalar(step), code.scalar(divisor)
                digit = code.within(code.op("%", *operands), 0, code.interval(divisor)[1] - 1)
                step = code.within(code.op("/", *operands), 0, code.interval(step)[1])
            elif isinstance(count.constant, Size):
                step, digit = code.divide_with_rest(step, count.constant)
            else:
                radix = max(1, count.constant)
                digit, step = code.digits(step, [radix])[0], code.divide(step, radix)
            origin[index] = code.named("tile_depth" if index in self.plan.tiled.indices else index, first + digit)
        base = origin.pop(self.plan.tiled.indices[0]) * self.plan.depth
        return origin, base

    def _bounded_loops(self) -> tuple[dict[str, tuple[Offset, Offset]], Value]:
        """The first value and the count of each loop, outermost first, and whether the tile has any term at all."""
        code, nest, tiled, depth = self.code, self.form.nest, self.plan.tiled, self.plan.depth
        top, weight = tiled.indices[0], tiled.weights[tiled.indices[0]]
        box = self._box()

        def greatest(form: Form) -> Offset:
            return sum((box[i][c > 0] * c for i, c in coefficients(form).items()), fixed(form.constant))

        guards = [guard for guard in nest.guards if is_linear(guard)]
        loops = {}
        looped = [index for index in nest.reduced if index not in tiled.indices[1:]]
        for index in looped if nest.is_repeatable else sorted(looped, key=self._rank, reverse=True):
            first, stop = fixed(0), fixed(nest.extents[index])
            for guard in guards:
                if slope := coefficients(guard).get(index):
                    rest = guard - variable(index) * slope
                    first, stop = loop_bounds(code, first, stop, slope, greatest(rest))
                    if index != top and coefficients(rest).keys() <= self.batch.keys():
                        self.assumed += (guard,)
            if index == top:
                first, stop = (code.times(end, weight) for end in (first, stop))
                first, stop = code.divide(first, depth), code.divide(stop + depth - 1, depth)
            loops[index] = first, code.maximum(stop - first, fixed(0))
        outer = [guard for guard in guards if coefficients(guard).keys().isdisjoint(nest.reduced)]
        return loops, code.both(*[code.non_negative(greatest(guard)) for guard in outer])

    def _box(self) -> dict[str, tuple[Offset, Offset]]:
        """The least and greatest value of each index in this block."""
        box = {index: (fixed(0), fixed(extent - 1)) for index, extent in self.form.nest.extents.items()}
        guarded = {index for guard in self.form.nest.guards for index in coefficients(guard)}
        for side, corner, length in zip(self.form.sides, self.corner, self.plan.tile, strict=True):
            if (top := side.indices[0]) in guarded:
                low, high = (self.code.divide(end, side.weights[top]) for end in (corner, corner + length - 1))
                box[top] = low, high
            for index, extent in zip(side.indices[1:], side.extents[1:], strict=True):
                weight = side.weights[index]
                if index in guarded and isinstance(extent, int) and isinstance(weight, int) and weight % length == 0:
                    value = self.code.digits(self.code.divide(corner, weight), [extent])[
                        0
                    ]  # the same in the whole tile
                    box[index] = value, value
        return box | {index: (value, value) for index, value in self.batch.items()}

    def _any_passes(self) -> Value:
        """Whether data may want any total of the tile. A sum that is run again where it failed mostly wants none."""
        code, plan, condition = self.code, self.plan, self.form.nest.outer_condition
        if not elements_of(condition):
            return ALWAYS
        found = code.declare("is_wanted", NEVER)
        with code.loop("cell", self.thread, fixed(math.prod(plan.tile)), plan.threads) as cell:
            rows, columns = (self.across(side, place) for side, place in enumerate(code.digits(cell, plan.tile)))
            code.assign(found, code.op("or", code.pin(found), self.evaluator(rows | columns).value(condition, Point())))
        return code.vote(code.pin(found))

    def _rank(self, index: str) -> tuple[bool, int]:
        """The taps of a window are the innermost loops, so that its elements are still cached when they come again."""
        nest, is_tap = self.form.nest, False
        for element in (element for source in self.form.sources for element in source.elements):
            spans = {i: (abs(step), abs(step) * nest.count([i])) for i, step in strides_of(element).items()}
            step, end = spans.get(index, (0, 0))
            is_tap |= any(step < spans[i][1] and spans[i][0] < end for i in nest.left if i in spans)
        return index in self.plan.tiled.indices or not is_tap, self._stride(index)

    def _stride(self, index: str) -> int:
        """How far one step of the index's loop moves in memory."""
        tiled = self.plan.tiled
        moved, factor = (tiled.indices[-1], self.plan.depth) if index in tiled.indices else (index, 1)
        elements = [element for source in self.form.sources for element in source.elements]
        return factor * max(abs(strides_of(element).get(moved, 0)) for element in elements)

    def _times(self, a: Offset, b: Offset) -> Offset:
        code = self.code
        if not a.terms or not b.terms:
            return code.times(a, b.constant) if a.terms else code.times(b, a.constant)
        return code.within(code.op("*", code.scalar(a), code.scalar(b)), 0, code.interval(a)[1] * code.interval(b)[1])

    def _choose(self, is_wanted: Value, steps: Offset) -> Offset:
        whole = self.code.scalar(steps)
        chosen = self.code.select(is_wanted, whole, integer(0))
        if chosen is whole:
            return steps
        self.code.within(chosen, 0, self.code.interval(steps)[1])
        return offset_of(chosen)
