"""The nests of Winograd's algorithm for one block: fetch an operand, transform it, multiply, transform back, store.

    X(y, x, c) = I(n, c + 16*slab, y + 8*box - 1, x - 1) ?? 0             channels innermost, zeros around
    T(a, y, x, c) = a <= 0 ? X(4*y, x, c) - ... : a <= 1 ? ...            one dimension after another
    V(slab, a, b, 14*y + x, c) = b <= 0 ? T(a, y, 4*x, c) - ... : ...
    M(a, b, patch, m) = sum over s, c of V(s, a, b, patch, c) * U(panel, a, b, s, c, m)

Lanes run along the channels, which are padded with zeros to whole slabs and panels. A transform's point is unrolled
whole, so its `?:` costs nothing and its arms share their parts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from tcdsl.arith.affine import Form, at_least_zero, variable
from tcdsl.arith.extents import Extent, common_factor, most, product, widest
from tcdsl.arith.fold import either, select, zero
from tcdsl.arith.logic import conjunction, logical_not
from tcdsl.ir.concrete.program import Array, Role, row_major
from tcdsl.ir.nests.nest import FixedTile, Nest, assignment
from tcdsl.ir.nests.program import fresh_name
from tcdsl.ir.nests.values import Total, converted
from tcdsl.ir.tensor.nodes import Binary, Const, Expr, Read, Reduction, Var, reads, rewrite
from tcdsl.ir.types import Type
from tcdsl.lower.algorithms.winograd.match import Operand, Window
from tcdsl.lower.algorithms.winograd.plan import Counts, Place, WinogradPlan
from tcdsl.lower.algorithms.winograd.transforms import TAPS, Algorithm
from tcdsl.lower.algorithms.winograd.values import (
    Values,
    added,
    at,
    cases,
    element_at,
    is_below,
    or_zero,
    plain_read,
    strides_in,
)

PATCH = "@patch"
_ALIASING_BYTES = 512  # 36 points a multiple of this apart crowd into few sets of the first-level cache
_HARMLESS_SCALE = 2.0**12  # what underflow loses stays tiny under a factor up to this
_TINY = {Type.FLOAT32: 2.0**-100, Type.FLOAT64: 2.0**-960}

_Change = Callable[[Values, Window, Algorithm], Values]


def _point_of(window: Window) -> str:
    return f"{window.tap}@point"


class Stages:
    """Its nests' arrays are added to `arrays`."""

    def __init__(self, plan: WinogradPlan, arrays: dict[str, Array]) -> None:
        self.plan, self.arrays = plan, arrays
        self.convolution, self.nest = plan.convolution, plan.convolution.nest
        self.type = self.nest.value.type
        self.points = {_point_of(window): algorithm.points for window, algorithm in plan.algorithms.items()}

    def array(self, like: str, axes: Counts, role: Role = Role.PRIVATE, type: Type | None = None) -> Read:
        """A new array in row-major order, read at the indices that its axes are named after."""
        shape, type = [*axes.values()], type or self.type
        inner = max((number + 1 for number, axis in enumerate(axes) if axis in self.points), default=len(axes))
        if len(axes) - inner > 1 and common_factor(product(shape[inner:])) * type.bytes % _ALIASING_BYTES == 0:
            shape[-2] += 1
        array = Array(fresh_name(like, self.arrays), type, tuple(shape), role, row_major(shape))
        self.arrays[array.name] = array
        return Read(array.name, tuple(map(Var, axes)), type)

    def name_of(self, operand: Operand) -> str:
        named = [read.tensor for read in reads(operand.product)]
        return max(named, key=lambda name: self.arrays[name].typical_size, default=self.nest.written)

    def image(self, place: Place, target: Read) -> list[Nest]:
        """Transform a slab of a box of the image."""

        def spread(values: Values, window: Window, algorithm: Algorithm) -> Values:
            results = algorithm.image_to_points(self._along(values, window, algorithm.points))
            return self._at_points(values, window, results, place)

        extents = {**self._covered(place, TAPS - 1), self.plan.depth: self.plan.slab}
        target = element_at(target, {PATCH: self.plan.patch_number(place)})
        return self._to_points(self.convolution.image, place, extents, spread, target)

    def positions(self, place: Place, target: Read) -> list[Nest]:
        """Transform a panel of a box of the other operand, which has the positions."""

        def spread(values: Values, window: Window, algorithm: Algorithm) -> Values:
            results = algorithm.to_points(self._along(values, window, algorithm.outputs), are_taps=False)
            return self._at_points(values, window, results, place)

        extents = {**self._covered(place), self.plan.column: self.plan.panel}
        target = element_at(target, {PATCH: self.plan.patch_number(place)})
        return self._to_points(self.convolution.other, place, extents, spread, target)

    def taps(self, place: Place, target: Read) -> list[Nest]:
        """Transform a slab of a panel of the other operand, which has the taps."""

        def spread(values: Values, window: Window, algorithm: Algorithm) -> Values:
            taps = [at(values.expr, {window.tap: tap}) for tap in range(TAPS)]
            results = algorithm.to_points(taps[::-1] if window.is_mirrored else taps, are_taps=True)
            return self._at_points(values, window, results, place)

        return self._to_points(self.convolution.other, place, self.filter_block, spread, target)

    def product(self, target: Read, factors: Sequence[Expr], rows: Counts, summed: Counts) -> Nest:
        """A matrix product for each point. `rows` has one index."""
        plan = self.plan
        tile = FixedTile(plan.column, plan.lanes, {**dict.fromkeys(rows, plan.tile_rows), plan.column: plan.panel})
        extents = {**self.points, **rows, plan.column: plan.panel, **summed}
        term = Binary("*", factors[0], factors[1], self.type)
        return Nest(
            target, extents, term, Total(self.type), Reduction.SUM, tuple(summed), tile=tile
        ).without_unit_indices()

    def to_positions(self, place: Place, products: Read) -> tuple[list[Nest], Values]:
        """Transform a panel of a box back."""
        plan = self.plan

        def gather(values: Values, window: Window, algorithm: Algorithm) -> Values:
            return self._from_points(values, window, algorithm.from_points(self._each(values, window), to_taps=False))

        extents = {**self._covered(place), plan.column: plan.panel}
        stored = self._staging(self.nest.written, extents)
        inside = {
            w.position: variable(w.position) * plan.steps[w.position] + variable(_point_of(w)) for w in plan.algorithms
        }
        patches = {**self.points, **plan.patches(place), plan.column: plan.panel}
        values = Values(at(products, {PATCH: plan.patch_number(place)}), patches)
        return self._transform(self.nest.written, values, gather, element_at(stored, inside)), Values(stored, extents)

    def to_taps(self, products: Read, running: Read | None) -> tuple[list[Nest], Values]:
        """Transform a slab of a panel back, and add it to the `running` totals if there are any."""
        plan = self.plan

        def gather(values: Values, window: Window, algorithm: Algorithm) -> Values:
            results = algorithm.from_points(self._each(values, window), to_taps=True)
            return self._from_points(values, window, results[::-1] if window.is_mirrored else results)

        stored = running or self._staging(self.nest.written, self.filter_block)
        values = Values(products, {**self.points, plan.depth: plan.slab, plan.column: plan.panel})
        target = element_at(stored, {window.tap: variable(_point_of(window)) for window in plan.algorithms})
        *nests, last = self._transform(self.nest.written, values, gather, target)
        return [*nests, added(last) if running else last], Values(stored, self.filter_block)

    @property
    def filter_block(self) -> dict[str, Extent]:
        """A slab of a panel. It keeps the filter's order, so that a copy can walk through several indices as one."""
        plan, convolution = self.plan, self.convolution
        strides = strides_in(self.nest.target if convolution.gives_taps else convolution.other.product, self.arrays)
        extents = {plan.depth: plan.slab, **{window.tap: TAPS for window in plan.algorithms}}
        return {**dict(sorted(extents.items(), key=lambda item: -strides.get(item[0], 0))), plan.column: plan.panel}

    def finish(self, place: Place, totals: Values, check: Read) -> list[Nest]:
        """Store a block of the result. `check` gets a number that is not finite if the block cannot be trusted."""
        nest, plan = self.nest, self.plan
        extents = {i: plan.length(i, place) if i in plan.sides else count for i, count in totals.extents.items()}
        moved = self._moved(place, extents)

        scaled = self._scaled(totals.expr, moved)

        def with_totals(expr: Expr) -> Expr:
            return rewrite(at(expr, moved), lambda node: scaled if isinstance(node, Total) else node)

        trusted = with_totals(nest.estimate.or_nan) if nest.estimate else scaled
        checked = totals if trusted is totals.expr else Values(trusted, extents)
        checking = Nest(check, checked.extents, checked.expr, Total(self.type), Reduction.SUM, tuple(checked.extents))
        result = nest.result_with(nest.estimate.value) if nest.estimate else nest.result
        return [
            checking.without_unit_indices(),
            assignment(element_at(nest.target, moved), extents, with_totals(result)).without_unit_indices(),
        ]

    def _scaled(self, total: Expr, moved: Mapping[str, Form | Extent]) -> Expr:
        """NaN where a large factor meets a total that may have underflowed."""
        scale = self.convolution.scale
        if scale.factors:
            factor = at(scale.product, moved)
            is_sound = either(is_below(factor, _HARMLESS_SCALE), logical_not(is_below(total, _TINY[self.type])))
            total = select(is_sound, Binary("*", total, factor, self.type), Const(math.nan, self.type))
        return select(at(conjunction(scale.tests), moved), total, zero(self.type))

    def _moved(self, place: Place, own: Iterable[str]) -> dict[str, Form | Extent]:
        """The nest's indices in terms of a block's `own`."""
        starts = {index: self.plan.start(index, place) for index in place}
        return {index: variable(index) + start if index in own else start for index, start in starts.items()}

    def _covered(self, place: Place, halo: int = 0) -> dict[str, Extent]:
        steps = self.plan.steps
        return {i: count * steps[i] + halo * (steps[i] > 1) for i, count in self.plan.patches(place).items()}

    def _staging(self, like: str, extents: Counts) -> Read:
        return self.array(like, {index: widest(extent) for index, extent in extents.items()})

    def _to_points(self, operand: Operand, place: Place, extents: Counts, spread: _Change, target: Read) -> list[Nest]:
        """The block has zeros beyond the operand's ends. It is copied first, unless lanes can read it in place."""
        plan, name, tests = self.plan, self.name_of(operand), [*operand.tests]
        halo = (TAPS - 1) * (operand is self.convolution.image)
        for index in (index for index in extents if index in plan.sides):
            if (extent := self.nest.extents[index]) % plan.steps.get(index, plan.sides[index]) != 0:
                tests.append(at_least_zero(-variable(index) + extent + halo * (index in plan.steps) - 1))
        values = Values(at(or_zero(operand.product, tests, self.arrays), self._moved(place, extents)), extents)
        # A block may hang over the end of an array that a subscript reads, and only a copy masks that.
        is_plain = (read := plain_read(operand.product)) and not reads(*tests, *read.subscripts)
        if is_plain and strides_in(operand.product, self.arrays).get(values.lane) == 1:
            return self._transform(name, values, spread, target)
        copy = self._staging(name, extents)
        fetch = assignment(copy, extents, values.expr).without_unit_indices()
        return [fetch, *self._transform(name, Values(copy, extents), spread, target)]

    def _along(self, values: Values, window: Window, count: int) -> list[Expr]:
        start = variable(window.position) * self.plan.steps[window.position]
        return [at(values.expr, {window.position: start + step}) for step in range(count)]

    def _each(self, values: Values, window: Window) -> list[Expr]:
        return [at(values.expr, {_point_of(window): point}) for point in range(self.plan.algorithms[window].points)]

    def _at_points(self, values: Values, window: Window, results: Sequence[Expr], place: Place) -> Values:
        """The window's point takes the place of its tap, or else its position now counts patches."""
        extents = {index: count for index, count in values.extents.items() if index != window.tap}
        if window.position in extents:
            extents[window.position] = self.plan.patches(place)[window.position]
        points = {index: count for index, count in self.points.items() if index in (*extents, _point_of(window))}
        return Values(cases(_point_of(window), results), {**points, **extents})

    def _from_points(self, values: Values, window: Window, results: Sequence[Expr]) -> Values:
        return Values(cases(_point_of(window), results), {**values.extents, _point_of(window): len(results)})

    def _transform(self, name: str, values: Values, change: _Change, target: Read) -> list[Nest]:
        """A nest for each window. A filter's last two share one, as its 3 x 3 taps fit the registers."""
        windows, lanes, nests, unrolled = [*self.plan.algorithms], self.plan.lanes, [], []
        is_a_filter = windows[0].position not in values.extents
        for window in windows:
            values = change(values, window, self.plan.algorithms[window])
            unrolled.append(_point_of(window))
            if not (is_a_filter and window in windows[-2:-1]):
                stored = target if window == windows[-1] else self._staging(name, values.extents)
                sizes = {index: most(values.extents[index]) for index in unrolled} | {values.lane: lanes}
                nest = Nest(stored, values.extents, values.expr, converted(Total(self.type), stored.type))
                nests.append(replace(nest, tile=FixedTile(values.lane, lanes, sizes)).without_unit_indices())
                values, unrolled = Values(stored, values.extents), []
        return nests
