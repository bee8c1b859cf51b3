"""Compute before a loop what is the same in all its turns.

for t { Y(t, c) = exp(A(c)) * Y(t - 1, c) }      ->      E(c) = exp(A(c))   for t { Y(t, c) = E(c) * Y(t - 1, c) }
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Set
from dataclasses import replace

from tcdsl.arith.affine import indices_of
from tcdsl.arith.extents import as_expr
from tcdsl.ir.concrete.program import Array, Repeat, Steps
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import LoopedProgram
from tcdsl.ir.nests.values import Estimate, Total
from tcdsl.ir.tensor.nodes import Expr, Padded, Read, walk
from tcdsl.ir.types import Type
from tcdsl.lower.common.parts import Part, replace_outermost
from tcdsl.lower.loops.turns import holds_turn, shape_of
from tcdsl.lower.loops.uses import Loop, Step, loops_in, nests_of, read_in, value_cost, written_in
from tcdsl.support.thresholds import Thresholds


def hoist_invariants(program: LoopedProgram, thresholds: Thresholds) -> LoopedProgram:
    if not any(loops_in(program.steps)):
        return program
    arrays = dict(program.arrays)

    def hoisted(steps: Steps[Nest]) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, Repeat):
                yield from _hoisted(replace(step, body=tuple(hoisted(step.body))), arrays, thresholds)
            else:
                yield step

    return replace(program, steps=tuple(hoisted(program.steps)), arrays=arrays)


def unchanging_parts(nest: Nest, written: Set[str], is_wanted: Callable[[Expr], bool]) -> list[Expr]:
    """The largest wanted parts of a nest's arithmetic that read none of `written`."""
    roots, changing = (nest.value, nest.condition, nest.result), set[Expr]()
    for node in walk(*roots):
        is_written = isinstance(node, Read | Padded) and node.tensor in written
        if is_written or isinstance(node, Total | Estimate) or not changing.isdisjoint(node.operands):
            changing.add(node)
    parts: dict[Expr, bool] = {}

    def inside(node: Expr) -> tuple[Expr, ...]:
        parts[node] = node not in changing and node.type is not Type.INDEX and is_wanted(node)
        return () if parts[node] else node.operands

    return [node for node in walk(*roots, into=inside) if parts[node]]


def with_parts(nest: Nest, stored: dict[Expr, Expr]) -> Nest:
    value, condition, result = (replace_outermost(e, stored) for e in (nest.value, nest.condition, nest.result))
    return replace(nest, value=value, condition=condition, result=result)


def _hoisted(loop: Loop, arrays: dict[str, Array], thresholds: Thresholds) -> Iterator[Step]:
    written, writers = written_in([loop]), Counter(nest.written for nest in nests_of([loop]))
    largest = max(array.typical_size for array in arrays.values())
    body: list[Step] = []
    for step in loop.body:
        if not isinstance(step, Nest) or step.ragged:
            body.append(step)
            continue
        sides = map(as_expr, arrays[step.written].shape)
        is_fixed = not holds_turn(loop.turn, step.target, *step.inputs, *shape_of(step), *sides)
        if (
            is_fixed
            and writers[step.written] == 1
            and step.written not in loop.carried
            and not read_in([step]) & written
        ):
            written.remove(step.written)
            yield step
            continue

        def is_wanted(node: Expr, nest: Nest = step) -> bool:
            extents = [as_expr(nest.extents[index]) for index in indices_of(node)]
            is_costly = node.type.is_float and value_cost(node) >= thresholds.precompute_min_cost
            return is_costly and nest.points_of(node) <= largest and not holds_turn(loop.turn, node, *extents)

        stored: dict[Expr, Expr] = {}
        for part in unchanging_parts(step, written, is_wanted):
            writer, stored[part] = Part.of(part, step, arrays).store(arrays)
            yield writer
        body.append(with_parts(step, stored) if stored else step)
    yield replace(loop, body=tuple(body))
