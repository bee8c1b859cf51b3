"""Choose a nest's register tile: the index to vectorise (its *lanes*), those to unroll, and the operands to pack.

    Y(i, j) +=! A(i, k) * B(k, j)      ->      lanes along j, 6 x 64 points, B packed

*Rows* are the unrolled indices of the target, here i. *Taps* are short reduced indices that are unrolled whole, such
as those of a 3 x 3 filter. To *pack* an operand is to copy it into the order in which the tile reads it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from tcdsl.arith.affine import Ranges
from tcdsl.arith.integers import ceil_div, even_piece, power_of_two_above
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.schedule.common.operands import Operand, refills
from tcdsl.schedule.common.vectors import MAX_SHUFFLED_STRIDE
from tcdsl.schedule.cpu.plan import Tile
from tcdsl.schedule.cpu.tile_costs import Candidates, Model
from tcdsl.schedule.machines import Cpu

_MAX_LANE_CHOICES = 5
_MAX_ROW_CHOICES = 5
_MAX_ROW_INDICES = 3
_MAX_PACKED = 3
_MAX_TAPS = 27


def best_tiles(
    nest: FlatNest, cpu: Cpu, outer: Ranges | None = None, may_pack: bool = True, is_small: bool = False
) -> list[Tile]:
    """The best tile for each choice of lanes, taps and packing, the fastest first.

    `outer` has the ranges of enclosing loops. `is_small` asks for little code rather than speed.
    """
    model = _Choices(nest, cpu, {**(outer or {}), **nest.ranges}, may_pack, is_small)
    tiles = [tile for lane in model.lane_choices() for tile in model.tiles(lane) if tile.cycles < math.inf]
    return sorted(tiles, key=lambda tile: tile.cycles)


@functools.cache
def _balanced_sizes(extent: int, most: int) -> tuple[int, ...]:
    """The smallest tile size for each number of tiles, up to `most`. An extent of 10 has 1, 2, 3, 4, 5 and 10."""
    return tuple(sorted({even_piece(extent, size) for size in range(1, min(extent, most) + 1)}))


class _Choices(Model):
    def __init__(self, nest: FlatNest, cpu: Cpu, ranges: Ranges, may_pack: bool, is_small: bool) -> None:
        super().__init__(nest, cpu, ranges, max_accumulators=2 if is_small else 64)
        self.may_pack, self.max_taps = may_pack, 1 if is_small else _MAX_TAPS

    def _nearest_stride(self, index: str) -> float:
        strides = [abs(source.strides.get(index, 0)) for source in (self.target, *self.operands)]
        return min(filter(None, strides), default=math.inf)

    def lane_choices(self) -> list[str | None]:
        extents = self.nest.extents
        near = [index for index in self.free if self._nearest_stride(index) <= MAX_SHUFFLED_STRIDE]
        long = sorted((i for i in self.free if i not in near and extents[i] >= 8), key=lambda index: -extents[index])
        chosen = sorted([*near, *(long if self.may_pack or not near else [])], key=lambda index: extents[index] < 4)
        chosen = chosen[:_MAX_LANE_CHOICES]
        return [*chosen] if near and max(extents[index] for index in chosen) >= 64 else [*chosen, None]

    def _row_choices(self, lane: str | None) -> list[str]:
        def gains_nothing(index: str) -> bool:
            is_shared = any(
                index not in source.indices or any(index in a.weights and len(a.weights) > 1 for a in source.axes)
                for source in self.operands
            )
            return not is_shared and abs(self.target.strides.get(index, 0)) > MAX_SHUFFLED_STRIDE

        free = [index for index in self.nest.left if index != lane and index in self.free]
        free.sort(key=lambda index: (gains_nothing(index), self._nearest_stride(index)))
        return [i for n, i in enumerate(free) if n < 2 or not gains_nothing(i)][:_MAX_ROW_CHOICES]

    def _tap_choices(self, lane: str | None) -> list[tuple[str, ...]]:
        """The sets of short reduced indices worth unrolling whole."""
        extents = self.nest.extents
        short = [index for index in self.nest.reduced if index != lane and extents[index] <= 8]
        short = sorted(short, key=lambda index: (extents[index], self._nearest_stride(index)))[:3]
        subsets = [taps for count in range(len(short) + 1) for taps in itertools.combinations(short, count)]
        return [taps for taps in subsets if math.prod(extents[index] for index in taps) <= self.max_taps]

    def tiles(self, lane: str | None) -> Iterator[Tile]:
        extents = self.nest.extents
        width = min(self.full_width, power_of_two_above(extents[lane])) if lane else 1
        units = {index: ceil_div(extent, width) if index == lane else extent for index, extent in extents.items()}
        indices = [*self._row_choices(lane), *([lane] if lane else [])]
        table = np.ones((1, 0))
        for index in indices:
            sizes = _balanced_sizes(units[index], min(self.max_accumulators, 16 if index == lane else 32))
            table = np.column_stack([np.repeat(table, len(sizes), axis=0), np.tile(sizes, len(table))])
            is_few = (table > 1).sum(axis=1) <= _MAX_ROW_INDICES + (index == lane)
            table = table[is_few & (table.prod(axis=1) <= self.max_accumulators)]
        packable = [source for source in self.operands if self.may_pack and self._may_gain(source, lane)]
        packable = sorted(packable, key=lambda source: -source.distinct(extents))[:_MAX_PACKED]
        for taps in self._tap_choices(lane):
            sizes_of = dict(zip(indices, table.T, strict=True))
            sizes_of |= {index: np.full(len(table), float(extents[index])) for index in taps}
            candidates = Candidates(self, lane, width, units, sizes_of, len(table))
            for count in range(len(packable) + 1) if candidates.fits.any() else ():
                for packed in itertools.combinations(packable, count):
                    cycles = candidates.cycles(packed)
                    best = int(cycles.argmin())
                    chosen = {i: int(size[best]) * (width if i == lane else 1) for i, size in sizes_of.items()}
                    chosen = {index: size for index, size in chosen.items() if size > 1}
                    yield Tile(lane, width, chosen, tuple(source.expr for source in packed), float(cycles[best]))

    def _may_gain(self, source: Operand, lane: str | None) -> bool:
        is_reused = self.nest.volume >= 2 * source.distinct(self.nest.extents) * refills(self.nest, source)
        is_scattered = lane in source.indices and source.strides.get(lane) != 1
        return source.is_packable and (is_reused or is_scattered)
