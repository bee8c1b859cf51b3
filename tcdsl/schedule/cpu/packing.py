"""A copy of the part of an operand that one block reads, padded and laid out for the tile.

W[576*m + k], lanes along m      ->      W'[32*576*tile + 32*k + lane], filled by a nest of its own
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tcdsl.arith.affine import Affine, Form, coefficients, expr_of, form_of, interval, total, variable
from tcdsl.arith.integers import ceil_div
from tcdsl.arith.intervals import Interval, narrowed
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.values import Element, Total, converted
from tcdsl.ir.tensor.nodes import Reduction, Var
from tcdsl.lower.layout.flatten import merge_indices, undecided, with_default
from tcdsl.schedule.common.operands import (
    LINE_BYTES,
    Axis,
    Operand,
    absorbed_guards,
    find_axes,
    is_aliasing,
    neutral_fill,
)
from tcdsl.schedule.cpu.plan import CpuPlan


def block_number(index: str) -> str:
    """The variable for which block of `index` is being worked on."""
    return f"{index}@block"


def tile_number(index: str) -> str:
    return f"{index}@tile"


@dataclass(frozen=True)
class Pack:
    source: Operand
    copy: FlatNest  # may use the block numbers in `outer`
    outer: Mapping[str, Interval]
    element: Element  # what the tile reads instead; may use the lane index's tile number too
    size: int


def pack(nest: FlatNest, plan: CpuPlan, source: Operand, name: str) -> Pack:
    tile = plan.tile
    sizes = nest.extents if source.expr in plan.shared else plan.blocks
    blocked = [index for index in nest.extents if index in source.indices and sizes[index] < nest.extents[index]]
    outer = {block_number(index): (0, plan.count(nest, index) - 1) for index in blocked}
    axes = list(find_axes(source.element, sizes, tile.lane))
    lane_axis = next((axis for axis in axes if tile.lane in axis.weights), None)
    is_panel = lane_axis is not None and len(lane_axis.weights) == 1 and tile.lane not in nest.reduced
    if is_panel:
        axes.sort(key=lambda axis: -max(map(plan.order.index, axis.weights)))
    axes.sort(key=lambda axis: axis is not lane_axis)

    originals = [form_of(source.element.offset), *source.bounds]
    copied: list[Form] = [Affine(constant=form.constant) for form in originals]
    edges: list[Form] = []
    kept: list[Form] = []
    extents: dict[str, int] = {}
    written: Form = Affine()
    read: Form = Affine()
    stride = 1
    for number, axis in enumerate(axes):
        along = total(variable(index) * weight for index, weight in axis.weights.items())
        first = total(variable(block_number(i)) * (w * sizes[i]) for i, w in axis.weights.items() if i in blocked)
        first += sum(min(0, weight * (sizes[index] - 1)) for index, weight in axis.weights.items())
        length = axis.length(sizes)
        if not first.terms and (skipped := _never_read(nest, plan, source, axis)):
            low, high = _clipped(axis, skipped, (first.constant, first.constant + length - 1))
            first, length = Affine(constant=low), max(1, high - low + 1)
            kept += skipped
        cell = f"a{number}"
        extents[cell] = tile.size(tile.lane or "") if is_panel and axis is lane_axis else length
        at = first + variable(cell)
        written, read = written + variable(cell) * stride, read + (along - first) * stride
        stride *= extents[cell]
        if is_panel and axis is lane_axis:
            extents["panel"] = ceil_div(length, extents[cell])
            at += variable("panel") * extents[cell]
        elif not is_panel and is_aliasing(stride, source.expr.type):
            stride += LINE_BYTES // source.expr.type.bytes
        index, weight = next(iter(axis.weights.items()))
        copied = [form + at * (old[Var(index)] // weight) for form, old in zip(copied, originals, strict=True)]
        low, high = interval(along, nest.ranges)
        edges += [at - low, -at + high]
    if is_panel:
        assert tile.lane is not None
        size = tile.size(tile.lane)
        panel = variable(tile_number(tile.lane))
        if tile.lane in blocked:
            panel -= variable(block_number(tile.lane)) * (sizes[tile.lane] // size)
        written, read = written + variable("panel") * stride, read + panel * (stride - size)
        stride *= extents["panel"]

    ranges = {**outer, **{cell: (0, extent - 1) for cell, extent in extents.items()}}
    old, type = source.element, source.expr.type
    element = Element(old.array, expr_of(copied[0]), undecided([*copied[1:], *edges], ranges), old.fill, old.type)
    copy = _copy(nest, source, element, Element(name, expr_of(written), (), None, type), extents)
    return Pack(source, copy, outer, Element(name, expr_of(read), tuple(map(expr_of, kept)), None, type), stride)


def _copy(nest: FlatNest, source: Operand, element: Element, target: Element, extents: dict[str, int]) -> FlatNest:
    """The nest `target = element`, with padding that changes no total. `extents` has the innermost first."""
    type = target.type
    neutral = neutral_fill(nest, source) if absorbed_guards(nest, source) else None
    value = converted(element, type) if element.fill else with_default(element, neutral or Reduction.SUM.identity(type))
    copy = FlatNest(target, dict(reversed(extents.items())), converted(value, type), Total(type))
    zero = {cell: expr_of(Affine()) for cell, extent in extents.items() if extent == 1}
    return merge_indices(copy.reindex({cell: n for cell, n in copy.extents.items() if n > 1}, zero))


def _never_read(nest: FlatNest, plan: CpuPlan, source: Operand, axis: Axis) -> list[Form]:
    """The operand's bounds on this axis that loop bounds enforce exactly, so that no padding is needed."""
    if any(plan.tile.size(index) > 1 for index in axis.weights):
        return []
    return [
        bound for bound in source.bounds if bound in nest.guards and coefficients(bound).keys() == axis.weights.keys()
    ]


def _clipped(axis: Axis, bounds: list[Form], span: Interval) -> Interval:
    index, weight = next(iter(axis.weights.items()))
    for bound in bounds:
        span = narrowed(span, bound[Var(index)] // weight, bound.constant)
    return span
