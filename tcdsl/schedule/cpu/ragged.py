"""What a plan must keep to, so that a nest visits only the ranges that its guards read from data.

    for a chunk of the rows i:  for each tile of d:  for e in Start(i):Start(i + 1):  ...

A tile holds one row, and a ragged index runs whole inside its rows' loops, down the ladder of a run-time extent.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tcdsl.arith.affine import Form, expr_of, form_of, indices_of, is_linear, opaque_indices, slopes, solved_for
from tcdsl.arith.extents import most
from tcdsl.arith.logic import TRUE
from tcdsl.ir.loops.builder import Builder, Offset, fixed, integer
from tcdsl.ir.loops.nodes import Buffer
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.ragged import always_evaluated, bounded_by_data, is_from_data, rows_first, rows_of
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Expr, walk
from tcdsl.schedule.common.evaluate import Evaluator, Point
from tcdsl.schedule.common.loop_bounds import range_of
from tcdsl.schedule.common.operands import operands
from tcdsl.schedule.cpu.plan import CpuPlan


def untiled(nest: FlatNest) -> frozenset[str]:
    """The rows. In a padded array whose rows are neighbours in memory, masked lanes along them beat skipping."""
    if not nest.data_guards:
        return frozenset()
    bounded = {index for guard in nest.data_guards for index in bounded_by_data(guard)}
    padded = [source for source in operands(nest, nest.target, nest.value) if bounded & source.strides.keys()]
    near = {index for source in padded for index, stride in source.strides.items() if abs(stride) == 1}
    return rows_of(nest.guards, nest.ragged) | (rows_of(nest.guards, bounded) - near)


def uncut(nest: FlatNest) -> frozenset[str]:
    """The indices that are one block. Totals along a ragged left index have no room to wait in between blocks."""
    return frozenset([*nest.ragged, *(nest.reduced if nest.ragged_left else ())])


def within_the_rules(nest: FlatNest, plan: CpuPlan) -> CpuPlan:
    if not nest.data_guards:
        return plan
    tile, rows = plan.tile, untiled(nest)
    if tile.lane in rows:
        tile = replace(tile, lane=None, width=1)
    tile = replace(
        tile,
        sizes={index: size for index, size in tile.sizes.items() if index not in rows},
        packed=tuple(expr for expr in tile.packed if indices_of(expr).isdisjoint(nest.ragged)),
    )
    left, reduced = ([index for index in plan.order if index in side] for side in (nest.left, nest.reduced))
    return replace(
        plan,
        tile=tile,
        order=(*(rows_first(left, nest.guards) if nest.ragged else left), *rows_first(reduced, nest.guards)),
        blocks={**plan.blocks, **{index: most(nest.extents[index]) for index in uncut(nest)}},
        shared=tuple(expr for expr in plan.shared if expr in tile.packed),
    )


@dataclass(frozen=True)
class LeftRanges:
    """The loop bounds of a nest's ragged left indices. Those of reduced ones are the tile's."""

    nest: FlatNest
    plan: CpuPlan

    @property
    def remaining_guards(self) -> tuple[Form, ...]:
        """Those that some visited point may still fail."""
        return tuple(guard for guard in self.nest.guards if not self._is_exact(guard))

    def _is_exact(self, guard: Form) -> bool:
        if guard in _row_guards(self.nest):
            return True
        *others, last = [index for index in self.plan.order if index in indices_of(expr_of(guard))] or [""]
        is_bound = last in self.nest.ragged_left and solved_for(guard, last) is not None
        return is_bound and all(self.plan.tile.size(index) == 1 for index in others)

    def span(
        self,
        code: Builder,
        buffers: Mapping[str, Buffer],
        origin: Mapping[str, Offset],
        sizes: Mapping[str, int],
        index: str,
    ) -> tuple[Offset, Offset]:
        """For the tile of these `sizes` at the `origin` of the loops outside."""
        nest, outer = self.nest, self.plan.order[: self.plan.order.index(index)]
        inner = {other: extent for other, extent in nest.extents.items() if other not in outer}
        evaluator = Evaluator(code, buffers, {**origin, **dict.fromkeys(inner, fixed(0))})
        start, stop = range_of(evaluator, nest, index, {**inner, **sizes})
        tests = [evaluator.holds(guard, Point()) for guard in _row_guards(nest) if index == nest.ragged_left[0]]
        if not tests:
            return start, stop
        low, high = code.interval(stop)
        end = code.select(code.both(*tests), code.scalar(stop), integer(0))
        return start, code.within(end, min(low, 0), max(high, 0))


def _row_guards(nest: FlatNest) -> list[Form]:
    """Those that hold only the rows of the first ragged left index, whose range is empty where one fails."""
    rows = rows_of(nest.guards, nest.ragged_left[:1])
    return [guard for guard in nest.guards if rows and is_linear(guard) and indices_of(expr_of(guard)) <= rows]


def without_checked_bounds(nest: FlatNest) -> FlatNest:
    """Drop the masks of accesses through data that an Abort has checked, if the loops visit only points that count."""
    rows = untiled(nest)

    def is_exact(guard: Form) -> bool:
        own = slopes(guard).keys() - rows
        return len(own) == 1 and own <= nest.ragged.keys() and opaque_indices(guard) <= rows

    order = rows_first(list(nest.extents), nest.guards)
    is_nested = all(order.index(row) < order.index(i) for i in nest.ragged for row in rows_of(nest.guards, [i]))
    others = [guard for guard in nest.guards if guard not in _row_guards(nest)]
    if not (nest.ragged and is_nested and nest.condition is TRUE and all(map(is_exact, others))):
        return nest
    checked = set(always_evaluated(nest.target, nest.value))
    checked -= set(walk(*map(expr_of, nest.guards)))

    def unmasked(root: Expr) -> Expr:
        done: dict[Expr, Expr] = {}
        for node in walk(root):
            new = node.with_operands([done[operand] for operand in node.operands])
            if isinstance(new, Element) and node in checked and new.fill is None:
                bounds = tuple(bound for bound in new.bounds if not is_from_data(form_of(bound)))
                new = Element(new.array, new.offset, bounds, None, new.type)
            done[node] = new
        return done[root]

    return nest.map(unmasked)
