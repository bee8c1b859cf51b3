"""A loop's variable inside expressions, and the subscripts that move with it.

for t in 1:T { Y(c, t) = Y(c, t - 2) }      ->      Y has a *track* on axis 1: it leads with t, and is read at lag 2
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

from tcdsl.arith.affine import expr_of
from tcdsl.arith.extents import Extent, Size, Turn, as_expr, as_extent, maximum, minimum, size_of, turns_in, with_turn
from tcdsl.ir.concrete.program import Abort, Order
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.tensor.nodes import Binary, Call, Expr, Padded, Read, rewrite, walk
from tcdsl.ir.types import Type
from tcdsl.lower.loops.uses import Loop, loops_in, nests_of


def first_and_past(loop: Loop) -> tuple[Extent, Extent]:
    """The variable in the first turn, and in the one that would follow the last. With no turns they are equal."""
    start, stop = loop.turn.range.start, loop.turn.range.stop
    return (maximum(start, stop) - 1, start - 1) if loop.order is Order.DOWN else (minimum(start, stop), stop)


def direction(loop: Loop) -> int:
    return -1 if loop.order is Order.DOWN else 1


def holds_turn(turn: Turn, *roots: Expr) -> bool:
    return any(isinstance(node, Size) and turn in node.turns for node in walk(*roots))


def shape_of(nest: Nest) -> list[Expr]:
    """What decides which points it has."""
    return [*map(as_expr, nest.extents.values()), *map(expr_of, nest.guards)]


def value_in_turn(expr: Expr, turn: Turn, value: Extent) -> Expr:
    return rewrite(expr, lambda node: as_expr(with_turn(node, turn, value)) if isinstance(node, Size) else node)


def in_turn(step: Nest | Abort, turn: Turn, value: Extent) -> Nest | Abort:
    """For a step that is directly inside the loop."""
    step = step.map(lambda expr: value_in_turn(expr, turn, value))
    if isinstance(step, Abort):
        return step
    return replace(step, extents={index: with_turn(extent, turn, value) for index, extent in step.extents.items()})


def turn_as_index(expr: Expr, turn: Turn, value: Expr) -> Expr:
    """With index arithmetic in the place of an innermost loop's variable."""

    def combine(op: str, a: Expr, b: Expr) -> Expr:
        return Call(op, (a, b), Type.INDEX) if op in ("min", "max") else Binary(op, a, b, Type.INDEX)

    def rule(node: Expr) -> Expr:
        if isinstance(node, Size) and turn in node.turns:
            return node.fold(as_expr, lambda symbol: value if symbol is turn else size_of(symbol), combine)
        return node

    return rewrite(expr, rule)


@dataclass(frozen=True)
class Track:
    """An axis along which a loop moves by one element in each turn."""

    axis: int
    step: int  # 1 or -1, from one turn to the next
    lead: Extent  # the foremost subscript

    def lag(self, access: Read | Padded) -> int | None:
        """How many turns ago the lead was where this subscript is."""
        subscript = as_extent(access.subscripts[self.axis])
        behind = None if subscript is None else (self.lead - subscript) * self.step
        return behind if isinstance(behind, int) else None

    def at(self, turn: Turn, value: Extent) -> Track:
        return replace(self, lead=with_turn(self.lead, turn, value))

    def passed(self, loop: Loop) -> tuple[Extent, Extent]:
        """The start and stop of what the lead passes over."""
        first, past = (self.at(loop.turn, value).lead for value in first_and_past(loop))
        return (first, past) if self.step > 0 else (past + 1, first + 1)


def track_of(loop: Loop, accesses: Iterable[Read | Padded]) -> Track | None:
    """The first axis on which all these accesses of one array keep a fixed distance."""
    found, inner = list(accesses), {each.turn for each in loops_in(loop.body)}
    for axis, subscript in enumerate(found[0].subscripts if found else ()):
        if slope := _slope(subscript, loop.turn, inner):
            assert isinstance(subscript, Size)
            track = Track(axis, slope * direction(loop), subscript)
            lags = [lag for access in found if (lag := track.lag(access)) is not None]
            if len(lags) == len(found):
                return replace(track, lead=subscript - min(lags) * track.step)
    return None


def written_track(loop: Loop, name: str) -> Track | None:
    """The track of an array whose slices are each written in one turn."""
    targets = [nest.target for nest in nests_of(loop.body) if nest.written == name]
    track = track_of(loop, targets)
    return track if track and all(track.lag(target) == 0 for target in targets) else None


def _slope(subscript: Expr, turn: Turn, inner: Container[Turn]) -> int | None:
    if not isinstance(subscript, Size) or any(each in inner for each in subscript.turns):
        return None
    return next((sign for sign in (1, -1) if turn not in turns_in(subscript - size_of(turn) * sign)), None)
