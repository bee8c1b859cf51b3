"""How many of a loop's channels a CPU's worker takes at a time.

Small blocks make many chunks for the threads and keep states in registers. But a turn waits for the one before, so it
needs a few vectors of work; a run of memory has to be long enough to prefetch; and a matrix product needs rows.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tcdsl.arith.extents import Size
from tcdsl.arith.integers import ceil_div, round_up
from tcdsl.ir.concrete.program import Array
from tcdsl.ir.nests.cost import MAX_SHUFFLED_STRIDE
from tcdsl.lower.loops.channels import Channel
from tcdsl.lower.loops.staging import pitch_in_time
from tcdsl.lower.loops.turns import holds_turn
from tcdsl.lower.loops.uses import Loop, accesses_of, is_contraction, loops_in, nests_of, value_cost, work_of
from tcdsl.support.thresholds import Thresholds

_COSTLY = 16  # a value that costs this much has a long chain of dependent operations, which more lanes hide
_MIN_ROWS = 4
_ENOUGH_CHUNKS = 8
_HUGE_TURN = 256  # times `loop_pool_work`. From about a millisecond, waiting for one another costs the threads nothing


def block_sizes(
    loop: Loop, channels: Sequence[Channel], arrays: Mapping[str, Array], lanes: int, thresholds: Thresholds
) -> list[int | None]:
    count = math.prod(channel.typical for channel in channels)
    hot = max((each for each in loops_in([loop]) if not any(loops_in(each.body))), key=lambda each: work_of([each]))
    if not (nests := nests_of(hot.body)):
        return [None] * len(channels)
    main, turn_work = max(nests, key=lambda nest: work_of([nest])), work_of(hot.body)
    points = ceil_div(main.volume, count)
    unit = least = ceil_div(min(lanes, thresholds.loop_min_lanes), points)
    wanted = ceil_div(thresholds.loop_min_lanes * (2 if value_cost(main.value) >= _COSTLY else 1), points)
    pitches = [pitch_in_time(access, hot.turn, arrays) for nest in nests for access in accesses_of(nest)]
    if any(pitch > MAX_SHUFFLED_STRIDE for pitch in pitches) and not any(
        0 < pitch <= MAX_SHUFFLED_STRIDE for pitch in pitches
    ):
        wanted = max(wanted, ceil_div(thresholds.loop_stream_work * count, turn_work))
    moving = (access for access in accesses_of(main) if holds_turn(hot.turn, access))
    if any(1 < main.points_of(access) < main.count(main.left) for access in moving):  # channels share what a turn reads
        wanted = max(wanted, ceil_div(thresholds.loop_state_bytes // main.value.type.stored.bytes, points))
    if any(is_contraction(nest) for nest in nests):
        wanted, least = max(wanted, thresholds.loop_min_rows), max(least, min(_MIN_ROWS, thresholds.loop_min_rows))
    wanted = min(wanted, max(least, ceil_div(count, 2)))
    chunks, may_grow = ceil_div(count, wanted), any(isinstance(channel.extent, Size) for channel in channels)
    needs_all = thresholds.loop_pool_work * (_HUGE_TURN if chunks > 1 else 1)
    if (chunks < 2 and not may_grow) or (chunks < _ENOUGH_CHUNKS and turn_work >= needs_all):
        return [None] * len(channels)
    return _sizes(channels, wanted, unit)


def _sizes(channels: Sequence[Channel], wanted: int, unit: int) -> list[int | None]:
    """The innermost channels stay whole, the next is cut into even blocks, and the outer ones go one by one."""
    *outer, inner = channels
    if outer and inner.typical <= wanted:
        return [*_sizes(outer, ceil_div(wanted, inner.typical), ceil_div(unit, inner.typical)), None]
    count = round_up(ceil_div(inner.typical, wanted), 1 if outer else 2)
    size = wanted if isinstance(inner.extent, Size) else ceil_div(inner.typical, count)
    return [*(1 for _ in outer), min(round_up(size, unit), max(inner.typical, unit))]
