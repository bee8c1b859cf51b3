"""The arrays of a block of pairs as each thread's variables, and the maps and row reductions on them.

    P(j, i) = exp(S(j, i) - M(i))      ->      P_3 = exp(S_3 - M_0), and so on for each of the thread's cells
    Z(i) += sum over j of P(j, i)      ->      a sum of the thread's cells, then exchanges with its mates

An array with only an element for each row is held by all of that row's mates.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from tcdsl.arith.affine import indices_of, variable
from tcdsl.ir.loops.builder import ALWAYS, Offset, zero
from tcdsl.ir.loops.nodes import Name, Value
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Expr, Reduction, Select
from tcdsl.ir.types import Type
from tcdsl.schedule.common.evaluate import Point, literal
from tcdsl.schedule.common.reductions import combine
from tcdsl.schedule.gpu.builder import GpuContext, IndexValues
from tcdsl.schedule.gpu.pairs.forms import COLUMN, OWN, ROW, padded
from tcdsl.schedule.gpu.pairs.plan import PairsPlan
from tcdsl.schedule.gpu.vectors import TileEvaluator
from tcdsl.schedule.machines import WARP

Given: TypeAlias = Mapping[Expr, Callable[[Point], Value]]


class Registers:
    def __init__(self, context: GpuContext, plan: PairsPlan, thread: Offset) -> None:
        self.context, self.code, self.plan, self.layout, self.thread = context, context.code, plan, plan.layout, thread
        code, layout = self.code, plan.layout
        warp, team, mate = code.digits(thread, [layout.threads // WARP, layout.teams, layout.mates])
        self.team, self.mate = code.named("team", team), code.named("mate", mate)
        self.first_row = code.named("warp", warp) * (layout.teams * layout.own_rows)  # of the warp
        self.origin = {ROW: self.first_row + self.team} | dict.fromkeys((COLUMN, OWN), self.mate * layout.width)
        self._cells = {
            (name, *_place(nest.target, point)): code.declare(name, zero(nest.target.type))
            for name, nest in plan.held.items()
            for point in self.points(nest, nest.left)
        }

    def points(self, nest: FlatNest, indices: Sequence[str]) -> list[Point]:
        """Those of this thread, row by row."""
        order = sorted(indices, key=lambda index: index != ROW)
        steps = [self.layout.steps(index, padded(nest.extents[index])) for index in order]
        return [Point(dict(zip(order, each, strict=True))) for each in itertools.product(*steps)]

    def cell(self, element: Element, point: Point) -> Name | None:
        return self._cells[element.array, *_place(element, point)] if element.array in self.plan.held else None

    def evaluator(self, nest: FlatNest, moved: IndexValues | None = None, given: Given | None = None) -> CellEvaluator:
        """At this thread's cells, but for the indices that are `moved`. Those are not known to be aligned."""
        tile = {index: self.layout.width for index in (COLUMN, OWN) if index not in (moved or {})}
        evaluator = CellEvaluator(self.context, nest, tile, self.origin | (moved or {}))
        evaluator.registers, evaluator.given = self, given or {}
        return evaluator

    def write_map(self, nest: FlatNest) -> None:
        """Or a reduction that has one term for each result."""
        evaluator, points = self.evaluator(nest), self.points(nest, nest.left)
        if nest.reduction is None:
            self.finish(nest, points, [evaluator.value(nest.value, point) for point in points])
        else:
            self.finish(nest, points, [self._term(evaluator, point) for point in points])

    def write_row_reduction(self, nest: FlatNest) -> None:
        code, evaluator, rows = self.code, self.evaluator(nest), self.points(nest, nest.left)
        assert nest.reduction is not None
        merge = functools.partial(combine, code, nest.reduction)
        if nest.reduction is Reduction.MAX and nest.value.type is Type.FLOAT32:
            merge = functools.partial(code.op, "quick_max")
        totals = []
        for row in rows:
            points = [Point({**row.steps, **point.steps}) for point in self.points(nest, nest.reduced)]
            totals.append(functools.reduce(merge, [self._term(evaluator, point) for point in points]))
        for power in range(self.layout.mates.bit_length() - 1):
            totals = [merge(total, code.exchange(total, 1 << power)) for total in totals]
        self.finish(nest, rows, totals)

    def _term(self, evaluator: CellEvaluator, point: Point) -> Value:
        nest = evaluator.nest
        assert nest.reduction is not None
        is_taken = self.code.both(evaluator.value(nest.taken, point), evaluator.exists(nest.reduced, point))
        nothing = literal(nest.reduction.identity(nest.value.type))
        return self.code.select(is_taken, evaluator.value(nest.value, point), nothing)

    def finish(self, nest: FlatNest, points: Sequence[Point], totals: Sequence[Value]) -> None:
        code = self.code

        def store() -> None:
            evaluator = self.evaluator(nest)
            results = [
                (point, evaluator.value(nest.result, point, total), evaluator.stores(point))
                for point, total in zip(points, totals, strict=True)
            ]
            if nest.written not in self.plan.held:
                evaluator.store_all(nest.target, results)
                return
            for point, value, mask in results:
                cell = self.cell(nest.target, point)
                assert cell is not None
                code.assign(cell, value if mask == ALWAYS else code.select(mask, value, code.pin(cell)))

        is_repeated = nest.written not in self.plan.held and len(nest.left) == 1
        code.branch(code.non_negative(-self.mate) if is_repeated else ALWAYS, store)


def _place(element: Element, point: Point) -> tuple[int, int]:
    side = next(iter(indices_of(element) - {ROW}), None)
    return point.steps[ROW], point.steps[side] if side else 0


class CellEvaluator(TileEvaluator):
    registers: Registers
    given: Given

    def value(self, expr: Expr, point: Point, total: Value | None = None) -> Value:
        return self.given[expr](point) if expr in self.given else super().value(expr, point, total)

    def _compute(self, expr: Expr, point: Point, total: Value | None) -> Value:
        if not (isinstance(expr, Select) and expr.type.is_float and {ROW, COLUMN} <= indices_of(expr)):
            return super()._compute(expr, point, total)
        # As variables, the arms stay out of the `?:`, of which CUDA's compiler would make a branch for each cell.
        mask, *arms = (self.value(operand, point, total) for operand in expr.operands)
        return self.code.select(mask, *(self.code.declare("arm", x) if isinstance(x, Name) else x for x in arms))

    def _load(self, element: Element, point: Point) -> Value:
        cell = self.registers.cell(element, point)
        return self.code.pin(cell, element.array) if cell else super()._load(element, point)

    def exists(self, indices: Sequence[str], point: Point) -> Value:
        """Whether the point is more than padding, along these indices."""
        return self.code.both(*[self.holds(-variable(i) + self.nest.extents[i] - 1, point) for i in indices])

    def stores(self, point: Point) -> Value:
        return ALWAYS if self.nest.reduction else self.value(self.nest.taken, point)
