"""Stores a tile's results from its totals in shared memory, with neighbouring threads on neighbouring columns.

write_results(block, totals, pitch, nest.target, nest.result, {})
"""

from __future__ import annotations

import functools

from tcdsl.arith.affine import at_least_zero
from tcdsl.arith.logic import conjunction
from tcdsl.ir.loops.builder import Offset, fixed
from tcdsl.ir.loops.nodes import Buffer, Value
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Expr, Select
from tcdsl.schedule.common.evaluate import Point, literal
from tcdsl.schedule.common.reductions import combine
from tcdsl.schedule.gpu.builder import VECTOR_BYTES, IndexValues
from tcdsl.schedule.gpu.contraction_block import ThreadBlock, decode
from tcdsl.schedule.gpu.contraction_form import COLUMNS, ROWS, tests_of, with_bounds
from tcdsl.schedule.gpu.contraction_plan import touched, vector_width
from tcdsl.schedule.machines import SECTOR_BYTES, WARP


def write_results(
    block: ThreadBlock, totals: Buffer, pitch: int, target: Element, result: Expr, outer: IndexValues
) -> None:
    """`outer` has the indices of `target` that the nest lacks."""
    code, form, plan = block.code, block.form, block.plan
    rows, columns = form.sides
    width = min(vector_width(block.context, columns, target), VECTOR_BYTES // totals.type.bytes)
    across = _lanes_across(block, target, width)
    first_row, first_column = code.digits(block.thread, [plan.threads // across, across])
    row_stop = code.minimum(fixed(plan.tile[ROWS]), -block.corner[ROWS] + rows.size)
    left = -code.divide(block.corner[COLUMNS], width) + columns.size // width
    column_stop = code.minimum(fixed(plan.tile[COLUMNS] // width), left)
    passes = conjunction(tests_of(form.nest, is_outer=True))
    nothing = literal(form.reduction.identity(totals.type))

    with (
        code.loop("column", first_column, column_stop, across) as vector,
        code.loop("row", first_row, row_stop, plan.threads // across) as row,
    ):
        place = row * pitch + vector * width
        line = outer | decode(code, rows, block.corner[ROWS] + row)

        def origin(lane: Offset) -> IndexValues:
            return line | decode(code, columns, block.corner[COLUMNS] + vector * width + lane)

        def read() -> list[Value]:
            values = code.load(code.address(totals, place), width)
            return [code.lane(values, lane) for lane in range(width)]

        def repair() -> None:
            with code.inline(isolated=True), code.loop("lane", fixed(0), fixed(width), unroll=1) as lane:
                code.store(code.address(totals, place + lane), _exact_total(block, origin(lane)))

        if form.may_spoil:
            code.branch(code.op("isnan", functools.reduce(functools.partial(code.op, "+"), read())), repair)
        evaluators = [block.evaluator(origin(fixed(lane))) for lane in range(width)]
        results = [
            evaluator.value(result, Point(), code.select(evaluator.value(passes, Point()), total, nothing))
            for evaluator, total in zip(evaluators, read(), strict=True)
        ]
        mask = evaluators[0].inside(target, Point())
        code.store(evaluators[0].address(target, Point()), code.pack(results), mask)


def _lanes_across(block: ThreadBlock, target: Element, width: int) -> int:
    """How many neighbouring threads take one row: all that can, unless a warp then touches far more of the target."""
    rows, columns = block.form.sides
    widest = min(block.plan.tile[COLUMNS] // width, block.plan.threads)
    sectors = {n: touched(target, columns, rows, width, n, SECTOR_BYTES) for n in (widest, 8, 4, 2, 1) if n <= widest}
    usable = [n for n in sectors if n == widest or WARP // n <= block.plan.tile[ROWS]]
    return next(n for n in usable if sectors[n] < 2 * min(map(sectors.__getitem__, usable)))


def _exact_total(block: ThreadBlock, origin: IndexValues) -> Value:
    """One total, term by term from memory, leaving out those whose guards fail rather than multiplying them by 0."""
    code, form, plan, nest = block.code, block.form, block.plan, block.form.nest
    nothing = form.reduction.identity(nest.value.type)
    test = conjunction([*map(at_least_zero, block.tail), *tests_of(nest, is_outer=False)])
    term = with_bounds(Select(test, nest.value, nothing, nothing.type), block.tail)
    total = code.declare("exact", literal(nothing))
    # One loop: with one for the steps and one inside it, CUDA 13.0's compiler crashes on some strides.
    with code.loop("term", block.start * plan.depth, block.stop * plan.depth, unroll=1) as number:
        step, depth = code.divide(number, plan.depth), code.digits(number, [plan.depth])[0]
        fixed_indices, base = block.down(step)
        evaluator = block.evaluator(origin | fixed_indices | decode(code, plan.tiled, base + depth))
        code.assign(total, combine(code, form.reduction, code.pin(total), evaluator.value(term, Point())))
    return code.pin(total)
