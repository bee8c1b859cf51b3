"""The loops over blocks of pairs, in words.

blocks of 64 i by 96 j, with a running maximum, skipping those that a guard rules out; 32 chunks for the threads
"""

from __future__ import annotations

import math

from tcdsl.arith.extents import most, turns_in
from tcdsl.explain.words import stem
from tcdsl.ir.concrete.program import Repeat
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import Group, nests_in
from tcdsl.lower.pairwise.frame import TRIP
from tcdsl.lower.pairwise.rescaling import RATIO
from tcdsl.schedule.common.steps import shared_out
from tcdsl.support.spelling import counted

RERUN = "  all this runs again without its shortcuts if a check finds that an infinity or a NaN could matter"


def describe_blocks(loop: Repeat[Nest | Group[Nest]], workers: str = "") -> str | None:
    """None for any other loop."""
    if not (trips := _trips(loop)):
        return None
    *_, (column, columns), (row, rows) = nests_in(trips[0])[0].left_extents.items()
    parts = [f"pairs go in blocks of {most(rows)} {stem(row)} by {most(columns)} {stem(column)}"]
    if any(stem(nest.written) == RATIO for nest in nests_in(loop)):
        parts.append("with a running maximum or total")
    if len(trips) > 1:
        parts.append(f"in {len(trips)} trips along {stem(column)}")
    if turns_in(trips[0].count):
        parts.append("skipping those that a guard rules out")
    chunks = math.prod(each.typical_count for each in shared_out(loop))
    return f"{', '.join(parts)}; {workers or counted(chunks, 'chunk') + ' for the threads'}"


def _trips(loop: Repeat[Nest | Group[Nest]]) -> list[Repeat[Nest | Group[Nest]]]:
    if TRIP in loop.turn.name.split("'")[1:]:
        return [loop]
    return [trip for step in loop.body if isinstance(step, Repeat) for trip in _trips(step)]
