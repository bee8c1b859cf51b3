"""A plan's blocks in a nest whose extents may be run-time ones.

The plan gives the longest block. A call cuts its extent into the fewest that are no longer, and all about equal:

    blocks of at most 96 rows, in tiles of 6      ->      N=100: 54 + 46      N=250: 84 + 84 + 82
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from tcdsl.arith.extents import Extent, Size, maximum, minimum, most, pieces, product, volume
from tcdsl.arith.integers import ceil_div, round_up
from tcdsl.arith.size_formulas import is_true
from tcdsl.ir.nests.long_sums import most_in_a_row
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.schedule.cpu.bands import most_trips
from tcdsl.schedule.cpu.plan import CpuPlan, Tile
from tcdsl.schedule.cpu.ragged import uncut
from tcdsl.support.thresholds import LONG_SUM

_LONGEST_FIXED = 4096  # a rest or a block of another nest has a limit below this, and a whole extent one far above


def steps_in_a_row(nest: FlatNest, tile: Tile, blocks: Mapping[str, int]) -> int:
    """The most terms that one accumulator adds in a block."""
    lanes = {tile.lane: tile.size(tile.lane or "")}
    return math.prod(
        ceil_div(min(blocks[i], most_trips(nest, i)), lanes.get(i, 1)) for i in nest.reduced if i not in uncut(nest)
    )


def _count(extent: Extent, longest: int) -> Extent:
    return maximum(pieces(extent, longest), 1) if longest < most(extent) else 1


@dataclass(frozen=True)
class Blocks:
    nest: FlatNest
    plan: CpuPlan

    @functools.cached_property
    def counts(self) -> dict[str, Extent]:
        """At least 1, since an empty reduction has a result too."""
        nest = self.nest
        counts = {index: _count(extent, self.plan.blocks[index]) for index, extent in nest.extents.items()}
        trips = [minimum(nest.extents[index], most_trips(nest, index)) for index in nest.reduced]
        if isinstance(terms := volume(trips), Size) and (limit := most_in_a_row(nest, most(terms))):
            # The plan may be one for a short sum. A call whose sum is long cuts it finer.
            for index, longest in self._shortened(limit).items():
                finer = is_true(">", terms, LONG_SUM) * _count(nest.extents[index], longest)
                counts[index] = maximum(counts[index], finer)
        return counts

    def _shortened(self, most_steps: int) -> dict[str, int]:
        """The reduced indices whose blocks must shrink to keep to so many steps, the outermost first."""
        nest, tile, blocks, shortened = self.nest, self.plan.tile, dict(self.plan.blocks), {}
        for index in (index for index in self.plan.order if index in nest.reduced and index not in uncut(nest)):
            while steps_in_a_row(nest, tile, blocks) > most_steps and blocks[index] > tile.size(index):
                shortened[index] = blocks[index] = round_up(ceil_div(blocks[index], 2), tile.size(index))
        return shortened

    @functools.cached_property
    def units(self) -> dict[str, int]:
        """Each block starts at a multiple of this."""
        is_even = {index: isinstance(count, int) or index not in self.nest.free for index, count in self.counts.items()}
        return {index: self.plan.blocks[index] if is_even[index] else self.plan.tile.size(index) for index in is_even}

    def steps(self, index: str) -> Extent:
        """The units from one block to the next."""
        unit, longest = self.units[index], self.plan.blocks[index]
        if unit == longest:
            return 1
        return minimum(pieces(self.nest.extents[index], self.counts[index] * unit), ceil_div(longest, unit))

    def size(self, index: str) -> Extent:
        is_whole = self.counts[index] == 1 and not isinstance(self.nest.extents[index], int)
        return self.nest.extents[index] if is_whole else self.steps(index) * self.units[index]

    def room(self, index: str) -> Extent:
        """What a copy leaves room for. A number keeps its strides constant, but a reduction's would be mostly gaps."""
        is_whole = self.plan.blocks[index] > _LONGEST_FIXED and self.counts[index] == 1
        return self.size(index) if is_whole or index in self.nest.reduced else self.plan.blocks[index]

    @property
    def rounds(self) -> Extent:
        """The blocks of one total's reduction."""
        return product(self.counts[index] for index in self.nest.reduced)

    @property
    def splits(self) -> Extent:
        return minimum(self.plan.splits, self.rounds)

    def chunks(self, besides: tuple[str, ...] = ()) -> Extent:
        return self.splits * product(self.counts[index] for index in self.nest.left if index not in besides)
