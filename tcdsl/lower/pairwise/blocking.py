"""How a region is cut: the sides of a block, and what makes up a chunk for a thread.

12 heads of 1,024 by 1,024 pairs      ->      blocks of 64 by 96; a chunk is one head and every second block of rows
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith.affine import Form, indices_of
from tcdsl.arith.extents import (
    Extent,
    Size,
    maximum,
    minimum,
    most,
    pieces,
    product,
    typical,
    typical_count,
    typical_volume,
    volume,
)
from tcdsl.arith.integers import ceil_div
from tcdsl.ir.concrete.program import Array, Role
from tcdsl.ir.nests.nest import HeldBlock, Nest
from tcdsl.ir.tensor.nodes import Var
from tcdsl.ir.types import Type
from tcdsl.lower.pairwise.region import Kind, Member, Region, argument_bytes
from tcdsl.support.thresholds import Thresholds

_BLOCK_OVERHEAD_ROWS = 4  # fetching a block's columns costs as much as the arithmetic of this many rows
_ROW_VECTORS = (2, 4, 6, 8, 12, 16, 24)  # which good tiles divide; with 10, a sum of squares took a fifth longer
_MAX_ROWS = 96  # or 8 vectors; at 144 no size was faster
_MAX_FLOAT32_BLOCKS = 256  # half of what one accumulator takes in a long sum
_RUN_TIME_GROWTH = 4  # how far above its typical value a run-time count of rows may well be
_FEW_BLOCKS, _MANY_BLOCKS = 2, 16  # of rows for each share: one costs 2% and 0.3% of their time
_SHARE_ARGUMENTS = 2  # the memory that all shares may take, in units of the arguments
_SHARE_INPUTS, _ALWAYS_SLOTS = 3, 2  # at run-time sizes: that memory in units of the inputs, and the fewest shares


@dataclass(frozen=True)
class Blocking:
    row_step: int  # a run-time count of rows is padded to a multiple of this
    rows: int
    columns: int
    in_order: tuple[str, ...]  # the indices of the batch that one worker goes through
    slots: Extent | None  # of workers that share a table's blocks of rows; None if each block is a chunk
    held: HeldBlock | None = None  # if the worker is a GPU's thread block
    may_round: bool = False  # there: products may round their factors, beside which float32 totals do
    has_quick_exp: bool = False  # there: the terms take `low_exp` for `exp`

    def additions(self, member: Member, region: Region) -> Extent:
        """How many blocks, at most, add to one element of a share. A scatter adds its terms one by one."""
        nest, extents = member.nest, region.extents
        sides = {region.row: (self.slots or 1) * (1 if nest.ordered else self.rows), **dict.fromkeys(self.in_order, 1)}
        sides |= {} if nest.ordered else {region.column: self.columns}
        return product(pieces(extents[index], side) for index, side in sides.items() if index in nest.reduced)

    def share_axes(self, member: Member, region: Region) -> dict[str, Extent]:
        """The member's reduced indices for whose values different workers keep different shares."""
        spread = {index for index in region.batch if index not in self.in_order}
        indices = [index for index in member.source.reduced if indices_of(member.places[index]) <= spread]
        return {index: member.source.extents[index] for index in indices}


def carried_type(nest: Nest, blocks: Extent) -> Type:
    """Of a total that gets so many blocks, one after another."""
    return Type.FLOAT64 if nest.is_float_sum and most(blocks) > _MAX_FLOAT32_BLOCKS else nest.value.type.stored


def column_range(region: Region, diagonals: Sequence[Form], first_row: Extent, rows: int) -> tuple[Extent, Extent]:
    """The start and stop of the columns that these rows need."""
    starts, stops = column_limits(region, diagonals, first_row, rows)
    return maximum(0, *starts), minimum(region.extents[region.column], *stops)


def column_limits(
    region: Region, diagonals: Sequence[Form], first_row: Extent, rows: int
) -> tuple[list[Extent], list[Extent]]:
    starts: list[Extent] = []
    stops: list[Extent] = []
    for guard in diagonals:
        down, across = guard[Var(region.row)], guard[Var(region.column)]
        reach = down * (first_row + (rows - 1) * (down > 0)) + guard.constant
        (starts if across > 0 else stops).append(pieces(-reach, across) if across > 0 else reach // -across + 1)
    return starts, stops


def visited_pairs(region: Region, diagonals: Sequence[Form], rows: int) -> float:
    """Of one table, typically. A few blocks stand for all."""
    blocks = ceil_div(region.rows, rows)
    sampled = range(blocks // 16, blocks, ceil_div(blocks, 8))
    ranges = [column_range(region, diagonals, block * rows, rows) for block in sampled]
    padded = region.rows + rows / 2 if isinstance(region.extents[region.row], Size) else blocks * rows
    return (
        padded
        * sum(max(0, min(typical(stop), region.columns) - typical(start)) for start, stop in ranges)
        / len(ranges)
    )


def choose_blocking(
    region: Region, diagonals: Sequence[Form], arrays: Mapping[str, Array], lanes: int, thresholds: Thresholds
) -> Blocking:
    tables = typical_volume(region.extents[index] for index in region.batch)

    def cycles(rows: int) -> float:
        idle = max(1, thresholds.pairs_min_chunks / 4 / (tables * ceil_div(region.rows, rows)))
        return visited_pairs(region, diagonals, rows) * (1 + _BLOCK_OVERHEAD_ROWS / rows) * idle

    sides = [count * lanes for count in _ROW_VECTORS if count * lanes <= max(_MAX_ROWS, 8 * lanes)]
    rows = thresholds.pairs_block_rows or min(sides, key=cycles)
    columns = thresholds.pairs_block_columns
    summing = [member for member in region.of_kind(Kind.DOWN) if member.nest.reduction]
    room = _SHARE_ARGUMENTS * argument_bytes(arrays) + thresholds.pairs_share_bytes

    def share_bytes(blocking: Blocking) -> int:
        return sum(
            typical_volume([*blocking.share_axes(member, region).values(), *member.source.left_extents.values()])
            * (typical(blocking.slots or 1) if region.row in member.nest.reduced else 1)
            * carried_type(member.nest, blocking.additions(member, region)).bytes
            for member in summing
        )

    in_order: tuple[str, ...] = ()
    for index in region.batch:
        is_summed = any(index in member.nest.reduced for member in summing)
        if is_summed and share_bytes(Blocking(lanes, rows, columns, in_order, 1)) > room:
            in_order += (index,)
    if not any(region.row in member.nest.reduced for member in summing):
        return Blocking(lanes, rows, columns, in_order, None)
    spread = math.prod(typical_count(region.extents[index]) for index in region.batch if index not in in_order)
    blocks = ceil_div(region.rows, rows) * (_RUN_TIME_GROWTH if isinstance(region.extents[region.row], Size) else 1)
    # A share is cleared and merged whole, so it needs more blocks of rows if these are short.
    blocks = math.ceil(blocks * visited_pairs(region, diagonals, rows) / visited_pairs(region, (), rows))
    slots = max(
        1,
        min(ceil_div(thresholds.pairs_min_chunks, spread), ceil_div(blocks, _FEW_BLOCKS)),
        min(ceil_div(4 * thresholds.pairs_min_chunks, spread), blocks // _MANY_BLOCKS),
    )
    while slots > 1 and share_bytes(Blocking(lanes, rows, columns, in_order, slots)) > room:
        slots = slots * 2 // 3 if slots > 8 else slots - 1
    return _at_any_size(Blocking(lanes, rows, columns, in_order, slots), summing, region, arrays, thresholds)


def _at_any_size(
    blocking: Blocking, summing: Sequence[Member], region: Region, arrays: Mapping[str, Array], thresholds: Thresholds
) -> Blocking:
    """A call with far more columns than is typical has fewer shares, as they would outgrow its arguments."""
    one_share: Extent = sum(
        volume([*blocking.share_axes(member, region).values(), *member.source.left_extents.values()])
        * carried_type(member.nest, blocking.additions(member, region)).bytes
        for member in summing
        if region.row in member.nest.reduced
    )
    if not isinstance(one_share, Size) or not isinstance(blocking.slots, int) or blocking.slots <= _ALWAYS_SLOTS:
        return blocking
    inputs: Extent = sum(array.size * array.type.bytes for array in arrays.values() if array.role is Role.INPUT)
    fitting = (inputs * _SHARE_INPUTS + thresholds.pairs_share_bytes) // maximum(one_share, 1)
    return replace(blocking, slots=minimum(blocking.slots, maximum(_ALWAYS_SLOTS, fitting)))
