"""A product of complex factors, whose two parts cannot be reduced one by one.

P(i) *=! Z(i, k)      ->      P(i) = 1      for k in 0:K { P(i) = P(i) * Z(i, k) }

A loop's bounds cannot depend on indices or data. Where those of a product do, it multiplies the factors' magnitudes and
adds their angles, in float64: two ordinary reductions, which also take linear time if they are running ones.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from tcdsl.arith.affine import coefficients, form_of, is_linear
from tcdsl.arith.extents import Turn, as_expr, as_extent, is_at_most, new_turn, size_of
from tcdsl.ir.concrete.program import Order, Repeat
from tcdsl.ir.nests.program import fresh_name, new_temporary
from tcdsl.ir.tensor.bodies import assigned_part
from tcdsl.ir.tensor.nodes import Read, Reduction, Statement, substitute
from tcdsl.ir.types import Type
from tcdsl.lower.common.whole_box import whole_box
from tcdsl.lower.complex.functions import Pair, angle, magnitude, multiply, scaled
from tcdsl.lower.complex.terms import Term, call
from tcdsl.lower.complex.writer import Writer


def multiplied(statement: Statement, writer: Writer) -> Iterator[Statement | Repeat[Statement]]:
    turns = _turns(statement, writer)
    is_rounded = statement.value.type is not writer.program.arrays[statement.target].type
    reads_itself = statement.target in statement.tensors_read
    if turns is None or (turns and is_rounded) or (reads_itself and (turns or statement.reset)):
        yield from _in_polar_form(statement, writer)
        return
    if statement.reset:
        one = Pair.of_real(Term(Reduction.PRODUCT.identity(statement.value.type.part)))
        yield writer.both_parts(_reset_part(statement, writer), one)
    if any(is_at_most(turn.range.stop, turn.range.start) for turn in turns.values()):
        return
    values = {name: as_expr(size_of(turn)) for name, turn in turns.items()}
    rest = tuple(index for index in statement.indices if index.name not in turns)
    one_turn = replace(statement, indices=rest, reduction=None, reset=False, keeps_rest=False)
    one_turn = one_turn.map(lambda root: substitute(root, values))
    factor = writer.parts.pair(one_turn.value)
    step: Statement | Repeat[Statement] = writer.both_parts(one_turn, multiply(_old(one_turn, writer, factor), factor))
    for turn in reversed(turns.values()):
        step = Repeat(turn, Order.UP, (step,), frozenset([statement.target]))
    yield step


def _turns(statement: Statement, writer: Writer) -> dict[str, Turn] | None:
    """A loop for each index that may differ between two factors of one element, if their bounds allow."""
    forms = [form_of(subscript) for subscript in statement.subscripts]
    apart = {name for form in forms if is_linear(form) and len(form.terms) == 1 for name in coefficients(form)}
    turns = {}
    for index in statement.indices:
        if index.name not in apart:
            start, stop = as_extent(index.start), as_extent(index.stop)
            if start is None or stop is None:
                return None
            turns[index.name] = new_turn(fresh_name(index.name, [index.name]), start, stop)
    return turns


def _reset_part(statement: Statement, writer: Writer) -> Statement:
    """An `=` over the elements that the statement starts afresh."""
    if statement.keeps_rest:
        indices, guards = assigned_part(statement)
        return Statement(statement.target, statement.subscripts, None, False, indices, guards, statement.value)
    indices, cell = whole_box(writer.program.arrays[statement.target].shape)
    return Statement(statement.target, cell, None, False, indices, (), statement.value)


def _old(statement: Statement, writer: Writer, like: Pair) -> Pair:
    type = writer.program.arrays[statement.target].type
    return writer.parts.pair(Read(statement.target, statement.subscripts, type)).to(like.re.type)


def _in_polar_form(statement: Statement, writer: Writer) -> Iterator[Statement]:
    """Angles count half turns, so that those of the axes add up exactly."""
    shape = writer.program.arrays[statement.target].shape
    size, phase = (new_temporary(writer.arrays, statement.target, Type.FLOAT64, shape).name for _ in range(2))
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
