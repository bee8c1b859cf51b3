"""Take a worker's long row through a turn's maps a few vectors at a time, so that their streams of memory overlap.

for t { S(c) = f(S(c), X(t, c))   Y(t, c) = S(c) }
->      for t { for piece { S(64*piece + c) = ...   Y(t, 64*piece + c) = S(64*piece + c) } }
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tcdsl.arith.affine import expr_of, form_of, variable
from tcdsl.arith.extents import Extent, new_turn, size_of, turns_in, typical
from tcdsl.ir.concrete.program import Order, Repeat
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import LoopedProgram
from tcdsl.lower.loops.levels import Level, on_each_level
from tcdsl.lower.loops.uses import Loop, Step, accesses_of, loops_in, written_in
from tcdsl.support.thresholds import Thresholds

_MIN_PIECES = 4


def interleave_maps(program: LoopedProgram, thresholds: Thresholds) -> LoopedProgram:
    """It comes last, as no other pass knows that its pieces are no turns."""

    def change(level: Level) -> None:
        for position in level.ordered_loops() if level.is_in_a_worker else ():
            loop = level.loop_at(position)
            if not any(loops_in(loop.body)) and not loop.turn.name.endswith("'piece"):
                level.steps[position] = replace(loop, body=tuple(_interleaved(loop, thresholds.loop_piece_points)))

    return on_each_level(program, change)


def _interleaved(loop: Loop, size: int) -> Iterator[Step]:
    run: list[Nest] = []
    for step in loop.body:
        if not (isinstance(step, Nest) and _go_together([*run, step], size)):
            yield from _in_pieces(run, loop, size)
            run = []
        if isinstance(step, Nest) and _go_together([*run, step], size):
            run.append(step)
        else:
            yield step
    yield from _in_pieces(run, loop, size)


def _go_together(nests: Sequence[Nest], size: int) -> bool:
    """Whether they are maps of one long index, each value of which has its own elements in all that they write."""
    lengths = {tuple(nest.extents.values()) for nest in nests}
    if len(lengths) > 1 or any(
        nest.reduction or nest.ordered or nest.ragged or len(nest.extents) != 1 for nest in nests
    ):
        return False
    [[length]], written = lengths, written_in(nests)
    places = defaultdict(list)
    for nest in nests:
        own = variable(*nest.extents)
        for access in (access for access in accesses_of(nest) if access.tensor in written):
            shifts = ((axis, form_of(subscript) - own) for axis, subscript in enumerate(access.subscripts))
            places[access.tensor].append({(axis, shift.constant) for axis, shift in shifts if not shift.terms})
    is_long = typical(length) >= _MIN_PIECES * size and not turns_in(length)
    return is_long and all(set.intersection(*found) for found in places.values())


def _in_pieces(nests: Sequence[Nest], loop: Loop, size: int) -> Iterator[Step]:
    if len(nests) < 2:
        yield from nests
        return
    [length] = nests[0].extents.values()
    piece = new_turn(f"{loop.turn.name}'piece", 0, length // size)
    body = tuple(_part(nest, size_of(piece) * size, size) for nest in nests)
    yield Repeat(piece, Order.UP, body, frozenset(written_in(nests)))
    if rest := length % size:
        yield from (_part(nest, length - rest, rest) for nest in nests)


def _part(nest: Nest, start: Extent, length: Extent) -> Nest:
    [index] = nest.extents
    return nest.reindex({index: length}, {index: expr_of(variable(index) + start)})
