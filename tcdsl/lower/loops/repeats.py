"""Compute once a costly value that several nests of a turn hold, or that the next turn wants again.

    for t { A(i) = f(exp(X(t, i)))   B(j) = g(exp(X(t, j)), exp(X(t - 1, j))) }
    ->      Old(i) = exp(X(-1, i))
            for t { E(i) = exp(X(t, i))   A(i) = f(E(i))   B(j) = g(E(j), Old(j))   Old(i) = E(i) }

Gradients are full of these, as each of their statements spells out the forward values that it needs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tcdsl.arith.extents import Extent, as_expr, size_of
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.nests.cost import own_cost
from tcdsl.ir.nests.nest import Nest, assignment
from tcdsl.ir.nests.program import LoopedProgram, new_temporary
from tcdsl.ir.nests.values import Estimate, Total
from tcdsl.ir.tensor.nodes import Call, Expr, Read, Var, reads, substitute, variables, walk
from tcdsl.lower.loops.invariants import with_parts
from tcdsl.lower.loops.levels import Level, on_each_level
from tcdsl.lower.loops.turns import direction, first_and_past, holds_turn, value_in_turn
from tcdsl.lower.loops.uses import Step, written_in
from tcdsl.support.thresholds import Thresholds


@dataclass(frozen=True)
class _Value:
    """With its indices numbered, so that it is the same in any nest."""

    expr: Expr
    extents: tuple[Extent, ...]

    @property
    def indices(self) -> dict[str, Extent]:
        return {f"i{number}": extent for number, extent in enumerate(self.extents)}

    @property
    def sources(self) -> set[str]:
        return {read.tensor for read in reads(self.expr)}


@dataclass(frozen=True)
class _Place:
    position: int
    node: Expr


def share_repeats(program: LoopedProgram, thresholds: Thresholds) -> LoopedProgram:
    def change(level: Level) -> None:
        for position in level.ordered_loops():
            while (moved := _share_one(level, position, thresholds)) is not None:
                position = moved

    return on_each_level(program, change)


def _places(body: list[Step], thresholds: Thresholds) -> dict[_Value, list[_Place]]:
    """Of a nest's values, an outer one comes first."""
    found = defaultdict(list)
    for position, nest in enumerate(body):
        if isinstance(nest, Nest) and not nest.ragged and nest.estimate is None:
            for node in reversed(list(_costly_calls(nest, thresholds))):
                names = variables(node)
                numbered = substitute(node, {name: Var(f"i{number}") for number, name in enumerate(names)})
                found[_Value(numbered, tuple(nest.extents[name] for name in names))].append(_Place(position, node))
    return found


def _costly_calls(nest: Nest, thresholds: Thresholds) -> Iterator[Expr]:
    for node in walk(nest.value, nest.condition, nest.result):
        is_costly = isinstance(node, Call) and node.type.is_float and own_cost(node) >= thresholds.precompute_min_cost
        if is_costly and not any(isinstance(part, Total | Estimate) for part in walk(node)):
            yield node


def _share_one(level: Level, position: int, thresholds: Thresholds) -> int | None:
    """Gives the loop's new position."""
    loop = level.loop_at(position)
    body = list(loop.body)
    places, written = _places(body, thresholds), written_in([loop])
    for value, own in places.items():
        first = own[0].position
        same = [place for place in own if value.sources.isdisjoint(written_in(body[first : place.position]))]
        before = _Value(value_in_turn(value.expr, loop.turn, size_of(loop.turn) - direction(loop)), value.extents)
        is_steady = value.sources.isdisjoint(written) and not holds_turn(loop.turn, *map(as_expr, value.extents))
        again = places.get(before, []) if is_steady and before != value else []
        if len({place.position for place in same}) == 1 and not again:
            continue
        new = _array_for(value, body[first], level.arrays)
        _read_instead(body, same, new)
        starts, carried = [], loop.carried
        if again:
            old = _array_for(value, body[first], level.arrays)
            _read_instead(body, again, old)
            start = value_in_turn(before.expr, loop.turn, first_and_past(loop)[0])
            starts, carried = [assignment(old, value.indices, start)], carried | {old.tensor}
            body.append(assignment(old, value.indices, new))
        body.insert(first, assignment(new, value.indices, value.expr))
        level.steps[position : position + 1] = [*starts, replace(loop, body=tuple(body), carried=carried)]
        return position + len(starts)
    return None


def _array_for(value: _Value, user: Step, arrays: dict[str, Array]) -> Read:
    array = new_temporary(arrays, min(written_in([user])), value.expr.type, value.extents)
    return Read(array.name, tuple(map(Var, value.indices)), array.type)


def _read_instead(body: list[Step], places: list[_Place], cell: Read) -> None:
    for place in places:
        nest = body[place.position]
        assert isinstance(nest, Nest)
        body[place.position] = with_parts(nest, {place.node: cell.with_operands([*map(Var, variables(place.node))])})
