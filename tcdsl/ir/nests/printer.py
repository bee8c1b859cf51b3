"""A program of nests as text for people, which `emit("nests")` shows. It is not meant to be parsed.

for i in 0:8:
  total = sum for k in 0:3 if i >= k of X(i - k) * W(k)
  Y(i) = max(total, float(0.0))

A Word is `word(parts...)`, and a Dot a call of its instruction.
An Estimate is `estimate(value, doubt, term)`, and an Element is `X.at(offset, bounds..., fill)`.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias

from tcdsl.arith.affine import Affine, Form, expr_of, form_of
from tcdsl.arith.extents import Extent, offset_in, spelled_out
from tcdsl.arith.logic import TRUE
from tcdsl.ir.concrete.printer import print_abort, print_kernel, print_repeat
from tcdsl.ir.concrete.program import Abort, Repeat
from tcdsl.ir.nests.nest import FlatNest, Nest
from tcdsl.ir.nests.program import AnyProgram, Group, fresh_name
from tcdsl.ir.nests.values import Dot, Element, Estimate, Total, Word
from tcdsl.ir.tensor.nodes import Binary, Call, Const, Expr, Var, reads, rewrite
from tcdsl.ir.tensor.printer import print_expr, print_together
from tcdsl.ir.types import Type


def print_nests(program: AnyProgram) -> str:
    return print_kernel(program.name, program.arguments, program.arrays, map(_print_step, program.steps))


_Step: TypeAlias = Nest | FlatNest | Group[Nest] | Group[FlatNest]


def _print_step(step: _Step | Abort | Repeat[_Step]) -> str:
    match step:
        case Repeat():
            shown = replace(step, rerun_if=step.rerun_if and _plain(step.rerun_if))
            return print_repeat(shown, map(_print_step, step.body))
        case Abort():
            return print_abort(step.map(_plain))
        case Group(extents, run, body):
            heading = f"group{_loops(extents)}{f' in runs of {run}' if run != 1 else ''}"
            return _block(heading, (_print_nest(nest, extents) for nest in body))
    return _print_nest(step, {})


def _print_nest(nest: Nest | FlatNest, outer: Mapping[str, Extent]) -> str:
    free = {index: extent for index, extent in nest.left_extents.items() if index not in (*outer, *nest.ordered)}
    ordered = {index: nest.extents[index] for index in nest.ordered}
    heading = f"{_loops(free)}{_loops(ordered)}{' in order' * bool(ordered)}".strip()
    text = _block(heading, _lines(nest)) if heading else "\n".join(_lines(nest))
    return _block(f"if {print_expr(_plain(nest.rerun.flag))}", [text]) if nest.rerun else text


def _lines(nest: Nest | FlatNest) -> Iterator[str]:
    tests = [*map(_comparison, nest.guards), *([] if nest.condition is TRUE else [nest.condition])]
    result = nest.result if nest.reduction else nest.result_with(nest.value)
    roots = [result, *([nest.value] if nest.reduction else []), *tests]
    taken = {*nest.extents, *(read.tensor for read in reads(nest.target, *roots))}
    total = fresh_name("total", taken)
    (stored, *rest), lets = print_together([_plain(root, total) for root in roots])
    test = f" if {', '.join(rest[len(rest) - len(tests) :])}" if tests else ""
    yield from (f"let {let}" for let in lets)
    if nest.reduction:
        reduced = {index: nest.extents[index] for index in nest.reduced}
        yield f"{total} = {nest.reduction.name.lower()}{_loops(reduced)}{test} of {rest[0]}"
    yield f"{print_expr(_plain(nest.target))} = {stored}{'' if nest.reduction else test}"


def _loops(extents: Mapping[str, Extent]) -> str:
    return f" for {', '.join(f'{index} in 0:{extent}' for index, extent in extents.items())}" if extents else ""


def _block(heading: str, lines: Iterable[str]) -> str:
    return f"{heading}:\n" + textwrap.indent("\n".join(lines), "  ")


def _comparison(guard: Form) -> Expr:
    """`guard >= 0`, with what it subtracts on the right."""
    subtracted = Affine({atom: -c for atom, c in guard.terms.items() if c < 0}, max(0, -offset_in(guard.constant)))
    return Binary(">=", expr_of(guard + subtracted), expr_of(subtracted), Type.BOOL)


def _plain(root: Expr, total: str = "") -> Expr:
    """The nodes that only nests have, spelled as names and calls, and `i - k` for the normal form `i + -1*k`."""

    def rule(node: Expr) -> Expr:
        match node:
            case Binary("+", left, right, Type.INDEX) if _is_negative(form_of(right)):
                return Binary("-", left, expr_of(-form_of(right)), Type.INDEX)
            case Binary("+", left, right, Type.INDEX) if _is_negative(form_of(left)):
                return Binary("-", right, expr_of(-form_of(left)), Type.INDEX)
            case Total():
                return Var(total)
            case Estimate():
                return Call("estimate", node.operands, node.type)
            case Dot(instruction):
                return Call(instruction, node.operands, node.type)
            case Word(parts, shift):
                shifted = (Binary("+", part, Const(shift, part.type), part.type) if shift else part for part in parts)
                return Call("word", tuple(shifted), node.type)
            case Element(array, offset, bounds, fill, type):
                tests = tuple(_comparison(form_of(bound)) for bound in bounds)
                return Call(f"{array}.at", (offset, *tests, *([fill] if fill else [])), type)
        return node

    return spelled_out(rewrite(root, rule))


def _is_negative(form: Form) -> bool:
    return isinstance(form.constant, int) and max(form.terms.values(), default=form.constant) < 0 and form.constant <= 0
