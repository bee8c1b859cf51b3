"""Choose a nest's register tile: the index to vectorise (its *lanes*), those to unroll, and the operands to pack.

    Y(i, j) +=! A(i, k) * B(k, j)      ->      lanes along j, 6 x 64 points, B packed

*Rows* are the unrolled indices of the target, here i. *Taps* are short reduced indices that are unrolled whole, such
as those of a 3 x 3 filter. To *pack* an operand is to copy it into the order in which the tile reads it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from tcdsl.arith.affine import Ranges, coefficients
from tcdsl.arith.integers import ceil_div, even_piece, power_of_two_above
from tcdsl.ir.nests.cost import MAX_SHUFFLED_STRIDE
from tcdsl.ir.nests.nest import TypicalNest
from tcdsl.ir.tensor.nodes import Expr
from tcdsl.schedule.common.operands import LINE_BYTES, PAGE_BYTES, Operand, refills
from tcdsl.schedule.cpu.narrow_lanes import narrow_width
from tcdsl.schedule.cpu.plan import Tile
from tcdsl.schedule.cpu.ragged import untiled
from tcdsl.schedule.cpu.scattered_planes import plane_limits
from tcdsl.schedule.cpu.tables import Numbers, Table
from tcdsl.schedule.cpu.tile_costs import Candidates
from tcdsl.schedule.cpu.tile_work import TileWork
from tcdsl.schedule.machines import Cpu

T = TypeVar("T")

_MAX_LANE_CHOICES = 5
_MAX_ROW_CHOICES = 5
_MAX_ROW_INDICES = 3
_MAX_PACKED = 3
_MAX_TAPS = 27
_MAX_LIKELY, _MAX_SHAPES = 40, 6  # tiles in all, and for one choice of lanes and packing
_MAX_LIKELY_UNPACKED = 12  # such a nest is itself a copy
_UNLIKELY = 2.5  # times the best tile's cycles; memory seldom makes up for more
_REPEAT_PENALTY = 0.1  # for each better tile with the same lanes and packing
_SCATTER_VECTORS = 8  # threads share a scatter's longer rows, so those go in tiles of whole cache lines
MIN_CUT_BYTES = 128  # on Zen 3, two passes with this much of each row take 1.3 times as long as one with all


def best_tiles(
    nest: TypicalNest, cpu: Cpu, outer: Ranges | None = None, may_pack: bool = True, is_small: bool = False
) -> list[Tile]:
    """The best tile for each choice of lanes, taps and packing, the fastest first.

    `outer` has the ranges of enclosing loops. `is_small` asks for little code rather than speed.
    """
    model = _Choices(nest, cpu, {**(outer or {}), **nest.ranges}, may_pack, is_small)
    tiles = [tile for lane in model.lane_choices() for tile in model.weighed(lane).best_shapes()]
    return sorted(tiles, key=lambda tile: tile.cycles)


def likeliest_tiles(nest: TypicalNest, cpu: Cpu, outer: Ranges | None = None, may_pack: bool = True) -> list[Tile]:
    """Those that could be the best once memory is counted: good ones that reach it in different ways."""
    model = _Choices(nest, cpu, {**(outer or {}), **nest.ranges}, may_pack, is_small=False)
    lanes = [model.weighed(lane) for lane in model.lane_choices()]
    lines = sum(source.distinct(nest.extents) * source.bytes for source in (model.target, *model.operands)) / LINE_BYTES
    least = min(weighed.cycles.min() for weighed in lanes)
    fetching = lines * (cpu.costs.near_line_cycles + cpu.costs.far_line_cycles)
    ranked = [
        ((weighed.cycles[place] + fetching) * (1 + _REPEAT_PENALTY * rank), weighed, place)
        for weighed in lanes
        for rank, place in weighed.varied(_UNLIKELY * (least + fetching) - fetching)
    ]
    ranked = sorted(ranked, key=lambda item: item[0])[: _MAX_LIKELY if may_pack else _MAX_LIKELY_UNPACKED]
    return [weighed.tile(*place) for _, weighed, place in ranked]


class _Weighed(NamedTuple):
    """The tiles with one lane index."""

    lane: str | None
    width: int
    tap_sets: Sequence[Mapping[str, int]]
    packings: Sequence[tuple[Expr, ...]]
    shapes: Mapping[str, Table]
    cycles: Table  # by taps, packing and shape
    copy_cycles: Table  # by packing

    def tile(self, taps: int, packing: int, shape: int) -> Tile:
        sizes = {i: int(size[shape]) * (self.width if i == self.lane else 1) for i, size in self.shapes.items()}
        sizes = {index: size for index, size in (sizes | dict(self.tap_sets[taps])).items() if size > 1}
        cycles = float(self.cycles[taps, packing, shape]), float(self.copy_cycles[packing])
        return Tile(self.lane, self.width, sizes, self.packings[packing], *cycles)

    def best_shapes(self) -> Iterator[Tile]:
        for (taps, packing), shape in np.ndenumerate(self.cycles.argmin(2)):
            if self.cycles[taps, packing, shape] < math.inf:
                yield self.tile(taps, packing, int(shape))

    def varied(self, most_cycles: float) -> Iterator[tuple[int, tuple[int, int, int]]]:
        """For each packing, the ranks and places of the best shapes that differ in their vectors or in which rows."""
        kinds: Numbers = np.zeros(self.cycles.shape[2], np.intp)
        for index, size in self.shapes.items():
            kinds = kinds * 32 + (size.astype(np.intp) if index == self.lane else size > 1)
        rows = sum((size > 1 for index, size in self.shapes.items() if index != self.lane), np.zeros_like(kinds))
        for packing, (least, taps) in enumerate(zip(self.cycles.min(0), self.cycles.argmin(0), strict=True)):
            (close,) = (least <= most_cycles).nonzero()
            close = close[np.argsort(least[close], kind="stable")]
            firsts = np.sort(np.unique(kinds[close], return_index=True)[1])[:_MAX_SHAPES]
            shapes = [*close[firsts]]
            if not packing:  # one row is one stream, which memory serves best
                shapes = [*dict.fromkeys([*shapes[:1], *close[rows[close] == 0][:1], *shapes[1:]])]
            yield from enumerate((int(taps[shape]), packing, int(shape)) for shape in shapes)


@functools.cache
def _balanced_sizes(extent: int, most: int) -> tuple[int, ...]:
    """The smallest tile size for each number of tiles, up to `most`. An extent of 10 has 1, 2, 3, 4, 5 and 10."""
    return tuple(sorted({even_piece(extent, size) for size in range(1, min(extent, most) + 1)}))


def _subsets(items: Sequence[T]) -> list[tuple[T, ...]]:
    """From none of the items to all."""
    return [subset for count in range(len(items) + 1) for subset in itertools.combinations(items, count)]


class _Choices(TileWork):
    def __init__(self, nest: TypicalNest, cpu: Cpu, ranges: Ranges, may_pack: bool, is_small: bool) -> None:
        super().__init__(nest, cpu, ranges, max_accumulators=2 if is_small else 64)
        self.may_pack, self.max_taps = may_pack, 1 if is_small else _MAX_TAPS
        self.plane_limits = plane_limits(nest)

    def _nearest_stride(self, index: str) -> float:
        strides = [source.in_values(abs(source.strides.get(index, 0))) for source in (self.target, *self.operands)]
        return min(filter(None, strides), default=math.inf)

    def lane_choices(self) -> list[str | None]:
        extents = self.nest.extents
        free = [index for index in self.free if not (self.nest.is_repeatable and index in self.nest.reduced)]
        free = [index for index in free if index not in self.plane_limits]
        near = [index for index in free if self._nearest_stride(index) <= MAX_SHUFFLED_STRIDE]
        long = sorted((i for i in free if i not in near and extents[i] >= 8), key=lambda index: -extents[index])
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

        free = [index for index in self.nest.left if index not in (lane, *self.nest.ragged) and index in self.free]
        if self.nest.most and not self.nest.reduction:  # there, rows at a border would only multiply the masks
            bordered = {index for source in self.operands for bound in source.bounds for index in coefficients(bound)}
            free = [index for index in free if index not in bordered or self._nearest_stride(index) == 1]
        free.sort(key=lambda index: (gains_nothing(index), self._nearest_stride(index)))
        return [i for n, i in enumerate(free) if n < 2 or not gains_nothing(i)][:_MAX_ROW_CHOICES]

    def _is_in_a_window(self, index: str) -> bool:
        return any(index in a.weights and a.is_window(self.nest.extents) for s in self.operands for a in s.axes)

    def _tap_choices(self, lane: str | None) -> list[tuple[str, ...]]:
        """The sets of short reduced indices worth unrolling whole."""
        extents = self.nest.extents
        short = [index for index in self.nest.reduced if index not in (lane, *self.nest.most) and extents[index] <= 8]
        short = [index for index in short if index not in untiled(self.nest)]
        if len(short) < len(self.nest.reduced):  # a loop remains anyway, and further planes are only further streams
            short = [
                index
                for index in short
                if self._nearest_stride(index) * self.element_bytes < PAGE_BYTES or self._is_in_a_window(index)
            ]
        if self.nest.is_repeatable and (len(self.nest.reduced) > 1):
            short = []
        if self.nest.ragged and lane is None:  # a chain of scalar sums cannot overlap with the next row's
            short = [index for index in short if extents[index] < self.full_width]
        short = sorted(short, key=lambda index: (extents[index], self._nearest_stride(index)))[:3]
        return [taps for taps in _subsets(short) if math.prod(extents[index] for index in taps) <= self.max_taps]

    def width(self, lane: str | None) -> int:
        if lane is None:
            return 1
        usual = min(self.full_width, power_of_two_above(self.nest.extents[lane]))
        return max(usual, narrow_width(self.nest, lane, self.cpu))

    def weighed(self, lane: str | None) -> _Weighed:
        extents = self.nest.extents
        width = self.width(lane)
        units = {index: ceil_div(extent, width) if index == lane else extent for index, extent in extents.items()}
        shapes, tap_sets, packings = self._shapes(lane, units), self._tap_choices(lane), self._packing_choices(lane)
        sizes = shapes | {
            index: np.array([extents[index] if index in taps else 1.0 for taps in tap_sets])[:, None, None]
            for index in dict.fromkeys(itertools.chain(*tap_sets))
        }
        is_packed = {expr: np.array([expr in packed for packed in packings])[:, None] for expr in packings[-1]}
        cycles, copies = Candidates(self, lane, width, units, sizes).cycles(is_packed)
        cycles = np.broadcast_to(cycles + copies, (len(tap_sets), len(packings), cycles.shape[-1]))
        taps = [{index: extents[index] for index in own} for own in tap_sets]
        return _Weighed(lane, width, taps, packings, shapes, cycles, copies.ravel())

    def _needs_halves(self, lane: str) -> bool:
        """Whether a large scatter over ranges from data can get threads only from a cut across its lanes."""
        nest = self.nest
        is_wide = nest.extents[lane] * self.element_bytes >= 2 * MIN_CUT_BYTES
        is_large = nest.volume >= self.cpu.costs.large_nest_cycles
        return bool(nest.ragged) and nest.free == (lane,) and lane in nest.left and is_wide and is_large

    def _shapes(self, lane: str | None, units: Mapping[str, int]) -> dict[str, Table]:
        """The sizes of rows and lanes, for each way to combine them that the accumulators allow."""
        shapes: dict[str, Table] = {}
        accumulators, unrolled = np.ones(1), np.zeros(1)
        for index in [*self._row_choices(lane), *([lane] if lane else [])]:
            most = min(self.max_accumulators, 16 if index == lane else 32)
            if index == lane and self._needs_halves(lane):
                most = min(most, ceil_div(units[index], 2))
            sizes = np.array(_balanced_sizes(units[index], most), float)
            if index == lane and self.nest.ordered and units[index] > _SCATTER_VECTORS:
                sizes = np.array([size for size in (1, 2, 4, _SCATTER_VECTORS) if size <= most], float)
            if index in self.plane_limits:  # which its blocks are a multiple of
                sizes = np.array([size for size in (1, 2, 4) if size <= most], float)
            if index in self.nest.most:  # no size divides it
                sizes = np.arange(1.0, 1 + min(most, units[index]))
            accumulators, unrolled = accumulators[:, None] * sizes, unrolled[:, None] + (sizes > 1)
            is_allowed = (accumulators <= self.max_accumulators) & (unrolled <= _MAX_ROW_INDICES + (index == lane))
            old, new = is_allowed.nonzero()
            shapes = {other: size[old] for other, size in shapes.items()} | {index: sizes[new]}
            accumulators, unrolled = accumulators[is_allowed], unrolled[is_allowed]
        return shapes

    def _packing_choices(self, lane: str | None) -> list[tuple[Expr, ...]]:
        packable = [source for source in self.operands if self.may_pack and self._may_gain(source, lane)]
        packable.sort(key=lambda source: -self.footprints[source.expr])
        return _subsets([source.expr for source in packable[:_MAX_PACKED]])

    def _may_gain(self, source: Operand, lane: str | None) -> bool:
        is_reused = self.nest.volume >= 2 * self.footprints[source.expr] * refills(self.nest, source)
        is_scattered = lane in source.indices and source.strides.get(lane) != source.adjacent_parts
        is_plain = source.indices.isdisjoint(self.nest.reduced) or [*source.strides.values()] == [1]
        if is_plain and source.expr is source.element and not source.bounds:
            is_reused = False  # a copy would be read in just the same way
        return source.is_packable and source.indices.isdisjoint(self.nest.ragged) and (is_reused or is_scattered)
