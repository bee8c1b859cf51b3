"""The loops that cover a stretch of an index with tiles.

If the extent is a number, its short last tile has code of its own. A run-time extent goes down a *ladder* of sizes:

    23 rows, on the ladder 6, 3, 1      ->      6 + 6 + 6 + 3 + 1 + 1,   or if tiles may overlap   6 + 6 + 6 + 6
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tcdsl.arith.integers import ceil_div
from tcdsl.ir.loops.builder import Builder, Offset, fixed, integer, offset_of


def tile_loop(
    code: Builder,
    index: str,
    start: Offset,
    stop: Offset,
    extent: int,
    size: int,
    body: Callable[[Offset, int], None],
) -> None:
    """Call `body(first, count)` for the whole tiles in `start:stop`, then for the index's last, short one."""
    whole = extent // size * size
    if whole:
        first, end = code.divide(start, size), code.divide(code.minimum(stop, fixed(whole)), size)
        with code.loop(index, first, end) as number:
            body(number * size, size)
    if whole < extent:
        code.in_one_block(code.non_negative(stop - extent), lambda: body(fixed(whole), extent - whole))


def ladder(size: int, unit: int, may_overlap: bool) -> list[int]:
    """The sizes above the last rung, which is one row, or one masked vector of `unit` lanes."""
    half = ceil_div(size // unit, 2) * unit
    is_useful = half > unit or (unit > 1 and may_overlap)
    return [size, half] if is_useful and half < size else [size]


def tile_ladder(
    code: Builder,
    index: str,
    start: Offset,
    stop: Offset,
    sizes: Sequence[int],
    unit: int,
    body: Callable[[Offset, int, Offset | None], None],
    may_overlap: bool = False,
) -> None:
    """Call `body(first, count, lane_stop)` for each rung. With `may_overlap`, a last tile moves back to fit."""
    done, highest = start, code.interval(stop)[1]
    rest = code.longest(stop - start)  # the most that is left for the present rung
    for size, smaller in zip(sizes, [*sizes[1:], int(unit == 1)], strict=True):
        count = code.divide(stop - done + (size - 1 - smaller if may_overlap else 0), size)
        if may_overlap:
            count = offset_of(code.select(code.non_negative(stop - start - size), code.scalar(count), integer(0)))
        count = code.within(code.scalar(code.maximum(count, fixed(0))), 0, ceil_div(max(rest, 1), size))
        with code.loop(index, fixed(0), count) as number:
            first = done + number * size
            if may_overlap:
                first = code.within(code.scalar(code.minimum(first, stop - size)), 0, max(highest - size, 1))
            body(first, size, None)
        done, rest = done + count * size, size - 1
    count = code.maximum(code.divide(stop - done + unit - 1, unit), fixed(0))
    with code.loop(index, fixed(0), code.within(code.scalar(count), 0, ceil_div(rest, unit))) as number:
        body(done + number * unit, unit, stop if unit > 1 else None)
