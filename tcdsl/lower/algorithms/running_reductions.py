"""Running reductions in linear time: each becomes a scan (`scans.py`).

    Y(i) +=! X(k) / (i + 1) where k in 0:i + 1
    ->   S = 0   for k in 0:N { S = S + double(X(k))   Y(k) = S / (k + 1) }

Where the results do not go in step with the terms, the scan stores its totals, and each result looks its own up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tcdsl.arith import fold
from tcdsl.arith.affine import coefficients, expr_of, form_of, indices_of, interval, is_linear, simplify, variable
from tcdsl.arith.extents import as_expr, is_at_most, maximum, minimum, most, typical_volume
from tcdsl.arith.factors import Factor
from tcdsl.arith.facts import NO_FACTS
from tcdsl.arith.logic import TRUE, within
from tcdsl.ir.concrete.program import Array, Concrete, expand
from tcdsl.ir.tensor.nodes import (
    Call,
    Cast,
    Const,
    Expr,
    Index,
    Reduction,
    Statement,
    Var,
    reads,
    substitute,
    variables,
)
from tcdsl.ir.types import Type
from tcdsl.lower.algorithms.scans import Scan, ScanLimits, ScanWriter, Written, assigned, extent, length
from tcdsl.lower.common.exactness import box_around
from tcdsl.transforms.running.match import Running, match_running


def scan_running_reductions(program: Concrete, limits: ScanLimits) -> Concrete:
    arrays = dict(program.arrays)
    writer = ScanWriter(arrays, limits)

    def expanded(statement: Statement) -> Written:
        target = arrays[statement.target]
        matches = match_running(statement, [as_expr(size) for size in target.shape], NO_FACTS)
        running = next((each for each in matches if _pays(each, limits.min_terms)), None)
        if running is None or not target.size or any(is_at_most(length(index), 0) for index in running.axes):
            yield statement
        elif target.name not in statement.tensors_read and (steps := _in_step(running, target, writer)):
            yield from steps
        else:
            totals = [writer.element(target.name, term.type, running.axes) for term in _terms(running)]

            def stores(found: Sequence[Expr]) -> list[Statement]:
                return [assigned(total, running.batch, value) for total, value in zip(totals, found, strict=True)]

            yield from writer.steps(_scan(running, stores))
            value = _result(running, [substitute(total, {running.along.name: running.last}) for total in totals])
            guards = (*running.has_terms, *running.results.guards)
            yield from expanded(replace(running.results, guards=guards, value=value))  # another axis may run too

    return replace(program, steps=expand(program.steps, expanded), arrays=arrays)


def _pays(running: Running, least: int) -> bool:
    results, sharing = running.results, [length(index) for index in running.sharing]
    reduced = {index.name for index in results.indices}.difference(variables(*results.subscripts))
    if any(reads(guard) and reduced.intersection(variables(guard)) for guard in results.guards):
        return False  # the data may leave few points of a box that no array limits
    if running.contracted:  # as written it is two matrix products, whose points are far cheaper than a scan's
        return typical_volume(sharing) >= least * typical_volume(map(length, running.contracted))
    # Run-time sizes may come to any length, however short they typically are.
    return min(most(length(running.along)), math.prod(map(most, sharing))) >= least


def _in_step(running: Running, target: Array, writer: ScanWriter) -> Written | None:
    """A scan whose every turn writes the results that end there, if that is simple."""
    results, last = running.results, form_of(simplify(running.last, box_around(running.results.indices)))
    left = [index for index in results.indices if Var(index.name) in results.subscripts]
    if len(left) != len(results.subscripts) or len(left) + len(running.contracted) != len(results.indices):
        return None
    match [(index, coefficients(last).get(index.name)) for index in left if index.name in indices_of(running.last)]:
        case [(index, 1 | -1 as slope)] if index in running.sharing and is_linear(last) and len(last.terms) == 1:
            own = expr_of((variable(running.along.name) - last.constant) * slope)
        case _:
            return None
    others = tuple(other for other in results.indices if other != index)
    ranges = box_around([running.along, *others])
    tests = (*within(index.start, Var(index.name), index.stop), *running.has_terms[1:], *results.guards)
    guards = tuple(test for each in tests if (test := simplify(each, ranges, {index.name: own})) is not TRUE)

    def uses(totals: Sequence[Expr], reduction: Reduction | None) -> list[Statement]:
        value = _result(running, totals)
        use = replace(results, reduction=reduction, reset=False, indices=others, guards=guards, value=value)
        return [use.map(lambda expr: substitute(expr, {index.name: own}))]

    def assigning() -> Written:
        yield from writer.steps(_scan(running, lambda totals: uses(totals, None)))
        if not is_at_most(length(idle := _without_terms(running, index, own, slope)), 0):
            indices = tuple(idle if each == index else each for each in results.indices)
            yield replace(results, reduction=None, reset=False, indices=indices, value=nothing)

    def adding() -> Written:
        if results.reset:
            yield replace(results, indices=tuple(left), guards=(), value=nothing)
        yield from writer.steps(_scan(running, lambda totals: uses(totals, Reduction.SUM)))

    nothing = running.reduction.identity(results.value.type)
    is_whole = len(tests) == 2 and all(_spans(each, target, results) for each in left)
    is_clamped = running.reduction in (Reduction.MIN, Reduction.MAX) and not target.type.is_float
    if results.reset and is_whole and not running.contracted and not (is_clamped and target.type is not nothing.type):
        return assigning()
    return adding() if running.reduction is Reduction.SUM else None


def _without_terms(running: Running, index: Index, own: Expr, slope: int) -> Index:
    """The part of `index` that comes before the first term's `own` result."""
    along, start, stop = running.along, extent(index.start), extent(index.stop)
    first_term = extent(along.stop) - 1 if running.is_reversed else extent(along.start)
    first = extent(substitute(own, {along.name: as_expr(first_term)}))
    if (slope < 0) == running.is_reversed:
        return replace(index, stop=as_expr(minimum(stop, first)))
    return replace(index, start=as_expr(maximum(start, first + 1)))


def _spans(index: Index, target: Array, statement: Statement) -> bool:
    size = target.shape[statement.subscripts.index(Var(index.name))]
    return is_at_most(extent(index.start), 0) and is_at_most(size, extent(index.stop))


def _scan(running: Running, uses: Callable[[Sequence[Expr]], Sequence[Statement]]) -> Scan:
    return Scan(
        name=running.results.target,
        reduction=running.reduction,
        axes=running.axes,
        along=running.along,
        is_reversed=running.is_reversed,
        inner=running.inner,
        terms=_terms(running),
        guards=running.term_guards,
        uses=uses,
    )


def _terms(running: Running) -> tuple[Expr, ...]:
    """With a scale that may not be finite, also the term times infinity. That sums to 0 only if there are none."""
    if not running.scale:
        return (running.results.value,)
    type = running.results.value.type
    if not type.is_float:
        return (_scaled(Const(1, type), running.term),)
    term = _scaled(Const(1.0, Type.FLOAT64), running.term)  # its total may be far larger than the results
    if all(_is_finite(factor, running) for factor in running.scale):
        return (term,)
    return term, fold.binary("*", term, Const(math.inf, term.type))


def _result(running: Running, totals: Sequence[Expr]) -> Expr:
    total, *infinite = totals
    if not infinite:
        return fold.cast(_scaled(total, running.scale), running.results.value.type)
    (signs,), zero = infinite, fold.zero(total.type)
    is_infinite = Call("isinf", (_scaled(Const(1.0, total.type), running.scale),), Type.BOOL)
    value = _scaled(fold.select(is_infinite, signs, total), running.scale)
    return fold.cast(fold.select(fold.binary("==", signs, zero), zero, value), running.results.value.type)


def _scaled(value: Expr, scale: Sequence[Factor]) -> Expr:
    for op, factor in scale:
        value = fold.binary(op, value, fold.cast(factor, value.type))
    return value


def _is_finite(factor: Factor, running: Running) -> bool:
    match factor:
        case "*", Cast(operand):
            return operand.type.is_integer and factor[1].type.bits >= 32
        case "/", Cast(operand) if operand.type is Type.INDEX:
            return is_at_most(1, interval(form_of(operand), box_around(running.results.indices))[0])
    return False
