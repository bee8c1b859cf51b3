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
from tcdsl.arith.extents import Extent, maximum, minimum, pieces, typical
from tcdsl.arith.integers import ceil_div, even_piece
from tcdsl.ir.concrete.program import row_major
from tcdsl.lower.algorithms.winograd.match import Convolution, Window
from tcdsl.lower.algorithms.winograd.transforms import Algorithm

Counts: TypeAlias = Mapping[str, Extent]
Place: TypeAlias = Mapping[str, Extent]  # the number of a block along each index that is cut


def _divides(part: Extent, whole: Extent) -> bool:
    return isinstance(part, int) and whole % part == 0


@dataclass(frozen=True)
class WinogradPlan:
    convolution: Convolution
    algorithms: Mapping[Window, Algorithm]  # the outermost first
    order: tuple[str, ...]  # of the row indices and positions, likewise
    limit: int  # on the patches in a box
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
        return dict.fromkeys(self.order, 1) | {
            window.position: each.outputs for window, each in self.algorithms.items()
        }

    @functools.cached_property
    def box(self) -> dict[str, Extent]:
        """The most patches along each index."""
        return self._box(self.convolution.nest.extents)

    @functools.cached_property
    def typical_box(self) -> dict[str, int]:
        return {index: typical(count) for index, count in self._box(self.convolution.nest.typical_extents).items()}

    def _box(self, extents: Counts) -> dict[str, Extent]:
        """All of the innermost indices, and a part of the next. Which that is may depend on run-time sizes."""
        box: dict[str, Extent] = dict.fromkeys(self.order, 1)
        left: Extent = self.limit
        for index in reversed(self.order):
            whole = pieces(extents[index], self.steps[index])
            if isinstance(whole, int) and isinstance(left, int):
                box[index], left = even_piece(whole, left), max(1, left // whole)
            elif left != 1:
                box[index] = maximum(minimum(whole, left), 1)
                left //= box[index]
        return box

    @property
    def room(self) -> int:
        """The most patches in a box, at any size."""
        return (
            self.limit if any(map(self.convolution.nest.varies, self.order)) else math.prod(self.typical_box.values())
        )

    @functools.cached_property
    def sides(self) -> dict[str, Extent]:
        """Of a whole block, along each index where that may be more than 1."""
        return self._sides(self.box)

    def _sides(self, box: Counts) -> dict[str, Extent]:
        sides = {index: count * self.steps[index] for index, count in box.items()}
        return {**sides, self.depth: self.slab, self.column: self.panel}

    def counts(self, *indices: str) -> dict[str, Extent]:
        """Of the blocks along these."""
        return {index: pieces(self.convolution.nest.extents[index], self.sides.get(index, 1)) for index in indices}

    def typical_count(self, *indices: str) -> int:
        extents, sides = self.convolution.nest.typical_extents, self._sides(self.typical_box)
        return math.prod(ceil_div(extents[index], typical(sides.get(index, 1))) for index in indices)

    def start(self, index: str, place: Place) -> Extent:
        return place[index] * self.sides.get(index, 1)

    def length(self, index: str, place: Place) -> Extent:
        """How much of a block is inside the nest."""
        extent, side = self.convolution.nest.extents[index], self.sides[index]
        return side if _divides(side, extent) else minimum(side, extent - self.start(index, place))

    def patches(self, place: Place) -> dict[str, Extent]:
        """Along each index of a box. Only a last box has fewer than the most."""
        found: dict[str, Extent] = {}
        for index, count in self.box.items():
            whole = pieces(self.convolution.nest.extents[index], self.steps[index])
            found[index] = count if _divides(count, whole) else minimum(count, whole - count * place[index])
        return found

    def patch_number(self, place: Place) -> Form:
        """In its box, given that the box's indices count patches."""
        patches = self.patches(place)
        return total(map(scaled, map(variable, patches), row_major([*patches.values()])))
