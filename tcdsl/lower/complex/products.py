"""A product of complex factors, whose two parts cannot be reduced one by one.

P(i) *=! Z(i, k)      ->      P(i) = 1      for k in 0:K { P(i) = P(i) * Z(i, k) }

A loop's bounds cannot depend on indices or data. Where those of a product do, and it is not a running one, it
multiplies the factors' magnitudes and adds their angles, in float64: two ordinary reductions.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias

from tcdsl.arith.affine import coefficients, form_of, is_linear
from tcdsl.arith.extents import Turn, as_expr, as_extent, is_at_most, new_turn, size_of
from tcdsl.arith.facts import NO_FACTS
from tcdsl.ir.concrete.program import Order, Repeat
from tcdsl.ir.tensor.bodies import assigned_part
from tcdsl.ir.tensor.nodes import Cast, Read, Reduction, Statement, reads, substitute
from tcdsl.ir.types import Type
from tcdsl.lower.common.exactness import box_around
from tcdsl.lower.common.whole_box import whole_box
from tcdsl.lower.complex.functions import Pair, angle, magnitude, multiply, scaled
from tcdsl.lower.complex.terms import Term, call
from tcdsl.lower.complex.writer import Writer
from tcdsl.transforms.running.match import Running, match_running

_Steps: TypeAlias = Iterator[Statement | Repeat[Statement]]


def multiplied(statement: Statement, writer: Writer) -> _Steps:
    target, turns = writer.declared[statement.target], _turns(statement)
    running = next(match_running(statement, tuple(map(as_expr, target.shape)), NO_FACTS), None)
    is_rounded = statement.value.type is not target.type
    reads_itself = statement.target in statement.tensors_read
    if running and all(read.tensor != target.name for read in reads(*statement.guards)):
        yield from _running(running, writer)
    elif turns is None or (turns and is_rounded) or (reads_itself and (turns or statement.reset)):
        yield from _in_polar_form(statement, writer)
    else:
        yield from _in_turns(statement, turns, writer)


def _in_turns(statement: Statement, turns: dict[str, Turn], writer: Writer) -> _Steps:
    if statement.reset:
        yield _ones(_reset_part(statement, writer), writer)
    if any(is_at_most(turn.range.stop, turn.range.start) for turn in turns.values()):
        return
    one_turn = replace(_at(turns, statement), reduction=None, reset=False, keeps_rest=False)
    factor = writer.parts.pair(one_turn.value)
    step: Statement | Repeat[Statement] = writer.both_parts(one_turn, multiply(_old(one_turn, writer, factor), factor))
    for turn in reversed(turns.values()):
        step = Repeat(turn, Order.UP, (step,), frozenset([statement.target]))
    yield step


def _running(running: Running, writer: Writer) -> _Steps:
    """A loop stores the product so far, and each result looks its own up."""
    results, along, box = running.results, running.along, box_around(running.axes)
    type, (first, last) = results.value.type, box[along.name]
    totals, axes = writer.new_array(results.target, type, box)
    state, batch = writer.new_array(results.target, type.double, {i.name: box[i.name] for i in running.batch})
    if not is_at_most(last + 1, first):
        turn = new_turn(f"{along.name}'{state.tensor}", first, last + 1)
        term = results.value if type is type.double else Cast(results.value, type.double)
        indices = (*batch, *running.inner)
        update = Statement(state.tensor, state.subscripts, Reduction.PRODUCT, False, indices, running.term_guards, term)
        store = Statement(totals.tensor, totals.subscripts, None, False, axes, (), Cast(state, type))
        body = (*multiplied(_at({along.name: turn}, update), writer), writer.plain(_at({along.name: turn}, store)))
        yield _ones(Statement(state.tensor, state.subscripts, None, False, batch, (), state), writer)
        order = Order.DOWN if running.is_reversed else Order.UP
        yield Repeat(turn, order, body, frozenset([state.tensor, totals.tensor]))
    total = substitute(totals, {along.name: running.last})
    if results.keeps_rest:  # an element with no terms is assigned all the same
        yield _ones(_reset_part(results, writer), writer)
        results = replace(results, reset=False, keeps_rest=False)
    yield from multiplied(replace(results, guards=(*running.has_terms, *results.guards), value=total), writer)


def _at(turns: Mapping[str, Turn], statement: Statement) -> Statement:
    """In one turn of the loops that take the place of some indices."""
    values = {name: as_expr(size_of(turn)) for name, turn in turns.items()}
    rest = tuple(index for index in statement.indices if index.name not in turns)
    return replace(statement, indices=rest).map(lambda root: substitute(root, values))


def _ones(statement: Statement, writer: Writer) -> Statement:
    return writer.both_parts(statement, Pair.of_real(Term(Reduction.PRODUCT.identity(statement.value.type.part))))


def _turns(statement: Statement) -> dict[str, Turn] | None:
    """A loop for each index that may differ between two factors of one element, if their bounds allow."""
    forms = [form_of(subscript) for subscript in statement.subscripts]
    apart = {name for form in forms if is_linear(form) and len(form.terms) == 1 for name in coefficients(form)}
    turns = {}
    for index in statement.indices:
        if index.name not in apart:
            start, stop = as_extent(index.start), as_extent(index.stop)
            if start is None or stop is None:
                return None
            turns[index.name] = new_turn(f"{index.name}'{statement.target}", start, stop)
    return turns


def _reset_part(statement: Statement, writer: Writer) -> Statement:
    """An `=` over the elements that the statement starts afresh."""
    if statement.keeps_rest:
        indices, guards = assigned_part(statement)
        return Statement(statement.target, statement.subscripts, None, False, indices, guards, statement.value)
    indices, cell = whole_box(writer.declared[statement.target].shape)
    return Statement(statement.target, cell, None, False, indices, (), statement.value)


def _old(statement: Statement, writer: Writer, like: Pair) -> Pair:
    type = writer.declared[statement.target].type
    return writer.parts.pair(Read(statement.target, statement.subscripts, type)).to(like.re.type)


def _in_polar_form(statement: Statement, writer: Writer) -> Iterator[Statement]:
    """Angles count half turns, so that those of the axes add up exactly."""
    shape = writer.declared[statement.target].shape
    box = {f"i{axis}": (0, length - 1) for axis, length in enumerate(shape)}
    size, phase = (writer.new_array(statement.target, Type.FLOAT64, box)[0].tensor for _ in range(2))
    factor = writer.parts.pair(statement.value).to(Type.FLOAT64)
    points = replace(writer.domain(statement), reset=True, keeps_rest=False)
    yield replace(points, target=size, value=magnitude(factor).expr)
    yield replace(points, target=phase, reduction=Reduction.SUM, value=(angle(factor) / math.pi).expr)

    whole = writer.domain(_reset_part(statement, writer))
    radius, turn = (Term(Read(name, whole.subscripts, Type.FLOAT64)) for name in (size, phase))
    product = Pair(call("cospi", turn), call("sinpi", turn)).map(lambda part: scaled(part, radius))
    whole = _reset_part(statement, writer)
    yield writer.both_parts(
        whole,
        (product if statement.reset else multiply(_old(whole, writer, product), product)).to(statement.value.type.part),
    )
