"""A plan's blocks in a nest whose extents may be run-time ones.

The plan gives the longest block. A call cuts its extent into the fewest that are no longer, and all about equal:

    blocks of at most 96 rows, in tiles of 6      ->      N=100: 54 + 46      N=250: 84 + 84 + 82
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from tcdsl.arith.extents import Extent, maximum, minimum, most, pieces, product
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.schedule.cpu.plan import CpuPlan

_LONGEST_FIXED = 4096  # a rest or a block of another nest has a limit below this, and a whole extent one far above


@dataclass(frozen=True)
class Blocks:
    nest: FlatNest
    plan: CpuPlan

    @functools.cached_property
    def counts(self) -> dict[str, Extent]:
        """At least 1, since an empty reduction has a result too."""
        longest = self.plan.blocks
        return {
            index: maximum(pieces(extent, longest[index]), 1) if longest[index] < most(extent) else 1
            for index, extent in self.nest.extents.items()
        }

    @functools.cached_property
    def units(self) -> dict[str, int]:
        """Each block starts at a multiple of this."""
        is_even = {index: isinstance(count, int) or index not in self.nest.free for index, count in self.counts.items()}
        return {index: self.plan.blocks[index] if is_even[index] else self.plan.tile.size(index) for index in is_even}

    def steps(self, index: str) -> Extent:
        """The units from one block to the next."""
        unit, longest = self.units[index], self.plan.blocks[index]
        return (
            1
            if unit == longest
            else minimum(pieces(self.nest.extents[index], self.counts[index] * unit), longest // unit)
        )

    def size(self, index: str) -> Extent:
        is_whole = self.counts[index] == 1 and not isinstance(self.nest.extents[index], int)
        return self.nest.extents[index] if is_whole else self.steps(index) * self.units[index]

    def room(self, index: str) -> Extent:
        """No less than `size`, and a number unless a run-time extent is left whole."""
        return (
            self.size(index)
            if self.plan.blocks[index] > _LONGEST_FIXED and self.counts[index] == 1
            else self.plan.blocks[index]
        )

    @property
    def rounds(self) -> Extent:
        """The blocks of one total's reduction."""
        return product(self.counts[index] for index in self.nest.reduced)

    @property
    def splits(self) -> Extent:
        return minimum(self.plan.splits, self.rounds)

    def chunks(self, besides: tuple[str, ...] = ()) -> Extent:
        return self.splits * product(self.counts[index] for index in self.nest.left if index not in besides)
