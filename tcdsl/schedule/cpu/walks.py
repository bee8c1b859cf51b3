"""Prefetch for a reduction that walks down the rows of a large array, and takes only a piece of each.

    Y(i, j) +=! A(i, k) * B(k, j), lanes along j      ->      each step asks for B(k, j + 32), which the next tile reads

Processors follow a few streams, but not one for each row. On Zen 3, 4 rows by a matrix of 16 MiB take half the time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tcdsl.arith.affine import form_of
from tcdsl.arith.integers import round_up
from tcdsl.ir.loops.nodes import Prefetch
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.values import Element
from tcdsl.schedule.common.evaluate import Evaluator, Point
from tcdsl.schedule.common.operands import LINE_BYTES, Operand, operands
from tcdsl.schedule.cpu.plan import CpuPlan
from tcdsl.schedule.machines import Cpu

_FOLLOWED_ROWS = 8  # so many need no help, even if they share the cache's sets
_MAX_USES = 64  # of an element; with more, most prefetches would find their lines at hand
# Of an operand that the third-level cache holds. On Zen 3, 16 to 64 rows took up to 1.4 times as long with prefetches.
_MAX_CACHED_USES = 12
_CACHED_BYTES = 16_000_000  # the largest operands that this was seen on
_MIN_AHEAD_BYTES = 128


@dataclass(frozen=True)
class Walk:
    element: Element
    distances: Sequence[int]  # from the tile's first element, in elements

    def prefetch(self, evaluator: Evaluator) -> None:
        code, start = evaluator.code, evaluator.offset(form_of(self.element.offset), Point())
        for distance in self.distances:
            code.emit(Prefetch(code.address(evaluator.buffers[self.element.array], start + distance)))


def may_walk(nest: FlatNest, source: Operand, lane: str | None, cpu: Cpu) -> bool:
    """Whether the operand is one to prefetch, if it is read in place and the innermost loop is long."""
    extents = nest.typical_extents
    elements = source.distinct(extents)
    is_plain = not source.hidden and source.parts == 1 and source.strides.get(lane or "") == 1
    most_uses = _MAX_CACHED_USES if elements * source.bytes < _CACHED_BYTES else _MAX_USES
    is_far = elements * source.bytes > cpu.l2_bytes and nest.volume <= most_uses * elements
    if not (is_plain and is_far and lane in nest.left and nest.reduced and not nest.ragged):
        return False
    # In a window, other taps have fetched most lines; a depthwise layer took a fifth longer.
    return not any(axis.is_window(extents) for other in operands(nest, nest.value) for axis in other.axes)


def far_walks(nest: FlatNest, plan: CpuPlan, cpu: Cpu) -> list[Walk]:
    tile, extents, lane = plan.tile, nest.typical_extents, plan.tile.lane or ""
    loops = [index for index in plan.order if index in nest.reduced and index not in tile.sizes]
    if not loops or min(plan.blocks[loops[-1]], extents[loops[-1]]) <= _FOLLOWED_ROWS:
        return []
    found = []
    for source in operands(nest, nest.value):
        if source.expr not in tile.packed and may_walk(nest, source, lane, cpu):
            piece, line = tile.size(lane), LINE_BYTES // source.bytes
            ahead = round_up(max(piece, _MIN_AHEAD_BYTES // source.bytes), line)
            if min(abs(source.strides.get(loops[-1], 0)), extents[lane]) >= ahead + piece:
                found.append(Walk(source.element, range(ahead, ahead + piece, line)))
    return found
