"""Evaluates a thread's tile point by point, moving neighbouring elements as one aligned vector.

X[4*i], X[4*i + 1], X[4*i + 2], X[4*i + 3]      ->      the lanes of X[4*i : 4]
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tcdsl.arith.affine import Form, coefficients, factored, form_of, hidden_indices, indices_of, interval, is_linear
from tcdsl.arith.extents import Extent, common_factor, offset_in
from tcdsl.ir.loops.builder import Offset
from tcdsl.ir.loops.nodes import Value
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Const
from tcdsl.schedule.common.evaluate import Evaluator, Point, literal
from tcdsl.schedule.gpu.builder import GpuContext


def vector_of(context: GpuContext, nest: FlatNest, element: Element, tile: Mapping[str, int]) -> tuple[str | None, int]:
    """The index along which a tile's elements are neighbours, and how many of them alignment lets move at once."""
    form = form_of(element.offset)
    strides, hidden = coefficients(form), hidden_indices(form)
    along = [index for index, size in tile.items() if size > 1 and strides.get(index) == 1 and index not in hidden]
    if not along:
        return None, 1
    index = max(along, key=tile.__getitem__)
    steps = [_sizes_multiple(form.constant)]
    for atom, coefficient in form.terms.items():
        factor, inner = factored(atom)
        steps.append(coefficient * common_factor(factor) * tile.get(getattr(inner, "name", ""), 1))
    used = interval(form, nest.ranges)[1] + 1 if is_linear(form) else None
    return index, math.gcd(context.widest(context.memory.buffers[element.array], used), *steps)


def _sizes_multiple(constant: Extent) -> int:
    """A number that divides the part of `constant` that is known only at run time."""
    return common_factor(constant - offset_in(constant))


def _aligned(place: Offset, width: int) -> tuple[int, int]:
    """The widest vector, up to `width`, in which `place` is always the same lane, and that lane."""
    width = math.gcd(width, _sizes_multiple(place.constant), *place.terms.values())
    return width, offset_in(place.constant) % width


class TileEvaluator(Evaluator):
    """`origin` is a multiple of `tile` along each index."""

    def __init__(
        self,
        context: GpuContext,
        nest: FlatNest,
        tile: Mapping[str, int],
        origin: Mapping[str, Offset],
        assumed: tuple[Form, ...] = (),
    ) -> None:
        super().__init__(context.code, context.memory.buffers, origin, assumed)
        self.context, self.nest, self.tile = context, nest, tile
        self.changing = nest.group_writes or {nest.written}

    def _load(self, element: Element, point: Point) -> Value:
        code = self.context.code
        index, width = vector_of(self.context, self.nest, element, self.tile)
        start = self.offset(form_of(element.offset), point)
        width, lane = _aligned(start, width)
        if index is None or width == 1:
            return super()._load(element, point)
        is_own = lane == point.steps[index] % width and not any(index in indices_of(b) for b in element.bounds)
        # Lanes that the tile does not ask for must exist, and no other thread may be writing them.
        if not is_own and (element.array in self.changing or element.array not in self.context.dense):
            return super()._load(element, point)
        mask = self.inside(element, point)
        value = code.lane(code.load(code.address(self.buffers[element.array], start - lane), width, mask), lane)
        if isinstance(element.fill, Const) and not element.fill.has_no_bits_set:
            return code.select(mask, value, literal(element.fill))
        return value

    def store_all(self, target: Element, results: Sequence[tuple[Point, Value, Value]]) -> None:
        """Store each point's value where its mask holds."""
        code, buffer = self.context.code, self.buffers[target.array]
        width = vector_of(self.context, self.nest, target, self.tile)[1]
        runs: dict[tuple[Offset, Value], dict[int, Value]] = {}
        for point, value, mask in results:
            place = self.offset(form_of(target.offset), point)
            lane = _aligned(place, width)[1]
            runs.setdefault((place - lane, code.both(mask, self.inside(target, point))), {})[lane] = value
        for (start, mask), lanes in runs.items():
            if len(lanes) == width:
                code.store(code.address(buffer, start), code.pack([lanes[n] for n in range(width)]), mask)
            else:
                for lane, value in lanes.items():
                    code.store(code.address(buffer, start + lane), value, mask)
