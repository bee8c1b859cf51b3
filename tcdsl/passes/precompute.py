"""Store the costly parts of a value that many points share.

Y(i) +=! exp(X(i + k)) * W(k)      ->      T(u) = exp(X(u))   Y(i) +=! T(i + k) * W(k)
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tcdsl.ir.affine import Interval, expr_of, form_of, indices_of, interval, is_linear, number, variable
from tcdsl.ir.concrete import Abort, Array, Role
from tcdsl.ir.cost import cost
from tcdsl.ir.nest import Nest, Program, Total, assignment, fresh_name
from tcdsl.ir.nodes import Expr, Padded, Read, Var, reads, variables
from tcdsl.ir.types import Type
from tcdsl.passes.dataflow import written

_MIN_COST = 8
_MIN_VOLUME = 1024


def precompute(program: Program) -> Program:
    arrays = dict(program.arrays)
    largest = max((array.size for array in arrays.values()), default=0)

    def expanded(nest: Nest) -> Iterator[Nest]:
        stored: dict[Expr, Expr] = {}
        for part, axes in _costly_parts(nest, arrays, largest):
            indices = {s: s.name if isinstance(s, Var) else f"@{axis}" for axis, s in enumerate(axes)}
            extents = {indices[subscript]: high - low + 1 for subscript, (low, high) in axes.items()}
            array = Array(fresh_name(written(nest), arrays), part.type, tuple(extents.values()), Role.TEMPORARY)
            arrays[array.name] = array
            stored[part] = Read(array.name, tuple(expr_of(form_of(s) - axes[s][0]) for s in axes), array.type)
            value = _replace_outermost(part, {s: expr_of(variable(indices[s]) + axes[s][0]) for s in axes})
            yield from expanded(assignment(Read(array.name, tuple(map(Var, extents)), array.type), extents, value))
        yield replace(nest, value=_replace_outermost(nest.value, stored)) if stored else nest

    steps = [new for step in program.steps for new in ([step] if isinstance(step, Abort) else expanded(step))]
    return replace(program, arrays=arrays, steps=tuple(steps))


def _costly_parts(nest: Nest, arrays: Mapping[str, Array], max_size: int) -> list[tuple[Expr, dict[Expr, Interval]]]:
    """The largest such parts, each with the axes of its array."""
    parts, seen, pending = [], set(), [nest.value]
    while pending and nest.volume >= _MIN_VOLUME:
        node = pending.pop()
        if node in seen or node.type is Type.INDEX or isinstance(node, Read | Padded | Total):
            continue
        seen.add(node)
        axes = _axes(node, nest, arrays)
        if _size(axes) > min(max_size, nest.volume // 4):
            pending += node.operands
        elif node.type.is_float and cost(node) >= _MIN_COST:
            parts.append((node, axes))
    return parts


def _size(axes: Mapping[Expr, Interval]) -> int:
    return math.prod(high - low + 1 for low, high in axes.values())


def _axes(part: Expr, nest: Nest, arrays: Mapping[str, Array]) -> dict[Expr, Interval]:
    """The part's indices with their ranges, or else its reads' subscripts, if these take no more values."""
    found = list(reads(part))
    by_index: dict[Expr, Interval] = {Var(index): (0, nest.extents[index] - 1) for index in variables(*found, part)}
    by_subscript: dict[Expr, Interval] = {}
    for read in found:
        for subscript, size in zip(read.subscripts, arrays[read.tensor].shape, strict=True):
            if not is_linear(form_of(subscript)):
                return by_index
            low, high = interval(form_of(subscript), nest.ranges)
            if not isinstance(read, Padded) and not isinstance(subscript, Var):
                low, high = max(low, 0), min(high, size - 1)
            if indices_of(subscript):
                known = by_subscript.get(subscript, (low, high))
                by_subscript[subscript] = (min(low, known[0]), max(high, known[1]))
    if all(isinstance(subscript, Var) for subscript in by_subscript) or any(a > b for a, b in by_subscript.values()):
        return by_index
    rest = _replace_outermost(part, dict.fromkeys(by_subscript, number(0)))
    return by_subscript if not indices_of(rest) and _size(by_subscript) <= _size(by_index) else by_index


def _replace_outermost(expr: Expr, replacements: dict[Expr, Expr]) -> Expr:
    if expr not in replacements:
        operands = [_replace_outermost(operand, replacements) for operand in expr.operands]
        replacements[expr] = expr.with_operands(operands)
    return replacements[expr]
