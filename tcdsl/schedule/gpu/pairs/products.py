"""A product of a block of pairs, from its sources in shared memory to each thread's cells.

for depth in steps of 4:   4 vectors of the rows' source, 8 of the columns', and 128 multiply-adds

Every total takes its terms in the order of the depth, so a table has the same bits whichever side its rows are.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tcdsl.arith.extents import most
from tcdsl.arith.integers import ceil_div
from tcdsl.arith.logic import conjunction
from tcdsl.ir.loops.builder import ALWAYS, Offset, fixed
from tcdsl.ir.loops.nodes import Literal, Name, Value
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.values import Total
from tcdsl.schedule.common.evaluate import Point, literal
from tcdsl.schedule.common.reductions import accumulated
from tcdsl.schedule.gpu.contraction_form import tests_of
from tcdsl.schedule.gpu.pairs.forms import OWN, Product, Source
from tcdsl.schedule.gpu.pairs.registers import Registers
from tcdsl.schedule.gpu.pairs.stages import Stages
from tcdsl.schedule.gpu.pairs.tensor_products import tensor_totals

_STEP = 4  # of the depth, which one vector holds
_MAX_TOTAL_BYTES = 128  # of a thread at one time; a wider result goes in pieces
_UNROLLED_STEPS = 4  # 512 multiply-adds, so that loads run well ahead of their use


def write_product(stages: Stages, product: Product) -> None:
    registers, code, nest = stages.registers, stages.code, product.nest
    assert nest.reduction is not None
    stages.put_tables(product)
    points = registers.points(nest, nest.left)
    steps = sorted({point.steps[product.side] for point in points})
    count = max(registers.layout.width, _MAX_TOTAL_BYTES // max(4, nest.value.type.bytes) // registers.layout.own_rows)
    for first in range(0, len(steps), count):
        piece = [point for point in points if point.steps[product.side] in steps[first : first + count]]
        with code.inline():
            totals = (tensor_totals if product.tensor_type else _totals)(stages, product, piece)
            evaluator, passes = registers.evaluator(nest), conjunction(tests_of(nest, is_outer=True))
            nothing = literal(nest.reduction.identity(nest.value.type))
            totals = [code.select(evaluator.value(passes, p), x, nothing) for p, x in zip(piece, totals, strict=True)]
            if nest.estimate or (product.terms[1:] and product.depth == OWN):
                registers.finish(nest.as_written(), piece, _mended(registers, nest, piece, totals))
            else:
                registers.finish(nest, piece, totals)


def _totals(stages: Stages, product: Product, points: Sequence[Point]) -> list[Value]:
    registers, code, nest, depth = stages.registers, stages.code, product.nest, product.depth
    assert nest.reduction is not None
    totals = [code.declare("acc", literal(nest.reduction.identity(nest.value.type))) for _ in points]
    is_taken = conjunction(tests_of(nest, is_outer=False))
    unroll = _UNROLLED_STEPS if product.factors and not stages.plan.is_rerun else 1
    with code.loop("depth", fixed(0), fixed(ceil_div(most(nest.extents[depth]), _STEP)), unroll=unroll) as step:
        start = step * _STEP
        given = {x: functools.partial(_staged, stages, product, s, start) for x, s in product.sources.items()}
        evaluator = registers.evaluator(nest, {depth: start}, given)
        values: list[Value] = [code.pin(total, "acc") for total in totals]
        for lane in range(_STEP):
            for number, held in enumerate(points):
                point = Point({**held.steps, depth: lane})
                exists = ALWAYS if product.factors else evaluator.exists([depth], point)
                mask = code.both(exists, evaluator.value(is_taken, point))
                values[number] = code.select(mask, accumulated(evaluator, nest, point, values[number]), values[number])
        for total, value in zip(totals, values, strict=True):
            code.assign(total, value)
    return [code.pin(total, "total") for total in totals]


def _staged(stages: Stages, product: Product, source: Source, start: Offset, point: Point) -> Value:
    """A source's value at a point, as a lane of the vector that holds it."""
    origin = stages.registers.origin | {product.depth: start}
    width = _STEP if source.run == product.depth else stages.registers.layout.width
    vector, lane = divmod(point.steps[source.run], width)
    line = origin[source.line] + point.steps[source.line]
    value = stages.read(source, line, origin[source.run] + vector * width, width)[lane]
    return stages.code.cast(value, source.expr.type)


def _mended(registers: Registers, nest: FlatNest, points: Sequence[Point], totals: Sequence[Value]) -> list[Value]:
    """The sums of the nest as written. A thread whose Estimate or total is in doubt sums them again, from memory."""
    code, evaluator, plain, (depth,) = registers.code, registers.evaluator(nest), nest.as_written(), nest.reduced
    assert nest.reduction is not None
    nothing = literal(nest.reduction.identity(plain.value.type))
    estimate = nest.estimate.or_nan if nest.estimate else Total(nest.value.type)
    estimates = [evaluator.value(estimate, p, total) for p, total in zip(points, totals, strict=True)]
    are_sound = [code.op("<", code.op("abs", x), Literal(math.inf, x.type)) for x in estimates]
    results: list[Name] = [code.declare("estimate", x) for x in estimates]

    def sum_again() -> None:
        sums = [code.declare("exact", nothing) for _ in points]
        with code.loop("term", fixed(0), fixed(nest.extents[depth]), unroll=1) as term:
            inner = registers.evaluator(plain, {depth: term})
            for point, total in zip(points, sums, strict=True):
                old = code.pin(total)
                new = accumulated(inner, plain, point, old)
                code.assign(total, code.select(inner.value(plain.taken, point), new, old))
        for result, total, is_sound in zip(results, sums, are_sound, strict=True):
            code.assign(result, code.select(is_sound, code.pin(result), code.pin(total)))

    code.branch(code.both(*are_sound), lambda: None, sum_again)
    return [code.pin(result) for result in results]
