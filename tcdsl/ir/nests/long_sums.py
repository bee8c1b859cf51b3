"""The rule that keeps long float sums accurate, on every target.

Each addition rounds, so a running total that has grown far beyond its terms stops growing. A sum of more than
LONG_SUM terms therefore goes in blocks, and many blocks' totals are added up in float64.
"""

from __future__ import annotations

from tcdsl.arith.extents import Extent, most
from tcdsl.ir.nests.nest import FlatNest, Nest
from tcdsl.ir.types import Type
from tcdsl.support.thresholds import LONG_SUM, Thresholds

_BLOCK_TERMS = 512


def most_in_a_row(nest: FlatNest, terms: int) -> int | None:
    """How many of a total's `terms` one accumulator may take; None for all."""
    return _BLOCK_TERMS if nest.is_float_sum and terms > LONG_SUM else None


def carry_type(nest: Nest | FlatNest, blocks: Extent, thresholds: Thresholds) -> Type:
    """The type of memory in which to merge the totals of this many blocks, one after another."""
    if nest.is_float_sum and most(blocks) > thresholds.carry_max_blocks:
        return Type.FLOAT64
    return nest.value.type.stored
