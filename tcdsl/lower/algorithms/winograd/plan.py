"""How a convolution is cut up for Winograd's algorithm, and where each block lies.

A *patch* is the outputs that one set of products gives, such as 4 x 4. A *box* is a block of patches, which are the
rows of one matrix product for each point. A *slab* is a block of the depth, and a *panel* one of the columns:

    56 x 56 images, 64 channels in and out      ->      boxes of 2 x 14 patches, 4 slabs and 4 panels of 16
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from tcdsl.arith.affine import Form, scaled, total, variable
from tcdsl.arith.extents import Extent, minimum, pieces
from tcdsl.arith.integers import ceil_div
from tcdsl.ir.concrete.program import row_major
from tcdsl.lower.algorithms.winograd.match import Convolution, Window
from tcdsl.lower.algorithms.winograd.transforms import Algorithm

Counts: TypeAlias = Mapping[str, Extent]
Place: TypeAlias = Mapping[str, Extent]  # the number of a block along each index that is cut


@dataclass(frozen=True)
class WinogradPlan:
    convolution: Convolution
    algorithms: Mapping[Window, Algorithm]  # the outermost first
    box: Mapping[str, int]  # the most patches along each row index and position, the outermost first
    slab: int
    panel: int
    lanes: int
    tile_rows: int  # of a matrix product's register tile, which is a panel wide
    threads_take_boxes: bool  # or else the slabs and panels of one box after another
    shares: int = 1  # partial sums, if the threads take boxes that are summed over

    @property
    def depth(self) -> str:
        """The index that slabs are cut from. They have one value of any other."""
        return self.convolution.depth[-1]

    @property
    def column(self) -> str:
        """Likewise for panels."""
        return self.convolution.columns[-1]

    @property
    def points(self) -> int:
        return math.prod(algorithm.points for algorithm in self.algorithms.values())

    @functools.cached_property
    def steps(self) -> dict[str, int]:
        """How far one patch reaches along each index of the box."""
        return dict.fromkeys(self.box, 1) | {window.position: each.outputs for window, each in self.algorithms.items()}

    @functools.cached_property
    def sides(self) -> dict[str, int]:
        """Of a whole block, along each index where that may be more than 1."""
        box = {index: count * self.steps[index] for index, count in self.box.items()}
        return {**box, self.depth: self.slab, self.column: self.panel}

    def counts(self, *indices: str) -> dict[str, Extent]:
        """Of the blocks along these."""
        return {index: pieces(self.convolution.nest.extents[index], self.sides.get(index, 1)) for index in indices}

    def typical_count(self, *indices: str) -> int:
        extents = self.convolution.nest.typical_extents
        return math.prod(ceil_div(extents[index], self.sides.get(index, 1)) for index in indices)

    @functools.cached_property
    def typical_box(self) -> dict[str, int]:
        extents = self.convolution.nest.typical_extents
        return {index: min(count, ceil_div(extents[index], self.steps[index])) for index, count in self.box.items()}

    def start(self, index: str, place: Place) -> Extent:
        return place[index] * self.sides.get(index, 1)

    def length(self, index: str, place: Place) -> Extent:
        """How much of a block is inside the nest."""
        extent, side = self.convolution.nest.extents[index], self.sides[index]
        return side if extent % side == 0 else minimum(side, extent - self.start(index, place))

    def patches(self, place: Place) -> dict[str, Extent]:
        """Along each index of a box. Only a last box has fewer than the most."""
        found: dict[str, Extent] = {}
        for index, count in self.box.items():
            whole = pieces(self.convolution.nest.extents[index], self.steps[index])
            found[index] = count if count == 1 or whole % count == 0 else minimum(count, whole - count * place[index])
        return found

    def patch_number(self, place: Place) -> Form:
        """In its box, given that the box's indices count patches."""
        patches = self.patches(place)
        return total(map(scaled, map(variable, patches), row_major([*patches.values()])))
