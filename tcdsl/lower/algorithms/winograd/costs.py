"""Estimate the cycles of a convolution, by Winograd's algorithm and as it was written.

    56 x 56 images, 64 channels in and out, AVX2:   winograd_cycles(plan) / direct_cycles(nest)   ->   0.34

Everything is counted in vectors, at the typical sizes. The figures were fitted to profiles on Zen 3.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tcdsl.arith.affine import coefficients, is_linear
from tcdsl.arith.extents import Extent, pieces, typical, volume
from tcdsl.arith.integers import ceil_div
from tcdsl.arith.size_formulas import is_true
from tcdsl.ir.nests.cost import cost
from tcdsl.ir.nests.nest import Nest
from tcdsl.lower.algorithms.winograd.match import Convolution
from tcdsl.lower.algorithms.winograd.plan import Counts, WinogradPlan
from tcdsl.lower.algorithms.winograd.transforms import TAPS

_PRODUCT_CYCLES = 0.52  # two multiply-adds a cycle, nearly always
_DIRECT_PRODUCT_CYCLES = 0.56  # the best direct kernels reach 90% of the peak
_BUSY_ACCUMULATORS = 8  # with fewer, a step waits for the one before
_TILE_CYCLES, _TOTAL_CYCLES = 8, 1.2  # to enter a register tile, and to store each of its totals
_MOVE_CYCLES = 1.0  # for each load or store of a transform, whose arithmetic hides behind them
_COPY_CYCLES = 4.0  # to fetch from an operand or store to the result, transposing if need be
_ROW_VECTORS = 4  # what starting a row of such a copy costs
_DIRECT_COPY_CYCLES, _DIRECT_FAR_FILTER_CYCLES = 2.0, 8.0  # the second is for packing a large filter
_FAR_CYCLES = 0.8  # more, for a vector that has to come from beyond the second-level cache
_NEST_CYCLES = 60
_PARALLEL_CYCLES = 4000  # to start the threads and wait for them
_SAMPLE, _BORDER_SHARE = 512, 0.8  # guards that leave more of the points than this save nothing, as they cut tiles
_IDLE_ROWS = 1  # what the short last tile of a run-time count of patches wastes
_PARTS_OF_A_CYCLE = 4
_MANY_CHUNKS = 16
_FEW_CHUNKS_PENALTY = 0.15  # for what a larger machine would lose


@dataclass(frozen=True)
class Core:
    """What the choice knows about a processor."""

    vector_bytes: int
    registers: int
    l2_bytes: int


def direct_cycles(convolution: Convolution, core: Core) -> float:
    """On the low side: all lanes are taken to be busy, and each row to skip a term that falls on padding."""
    nest, windows = convolution.nest, convolution.windows
    live = math.prod(1 - 1 / (TAPS * nest.typical_extents[window.position]) for window in windows)
    live = min(live, _share_of_guards(nest) / _BORDER_SHARE)
    lanes, sizes = (
        core.vector_bytes // nest.value.type.bytes,
        [nest.count(convolution.other.indices), nest.count(nest.left)],
    )
    taps, positions = reversed(sizes) if convolution.gives_taps else sizes
    copies = (nest.count(convolution.image.indices) + positions + taps) * _DIRECT_COPY_CYCLES
    copies += taps * _DIRECT_FAR_FILTER_CYCLES * _far_share(taps // lanes, core)
    return (nest.volume * live * _DIRECT_PRODUCT_CYCLES + copies * _width_factor(core)) / lanes


def _share_of_guards(nest: Nest) -> float:
    """The share of the points that pass the linear ones, in a sample that is always the same."""
    if not nest.guards:
        return 1
    rng, is_live = np.random.RandomState(0), np.ones(_SAMPLE, bool)  # this generator's stream never changes
    points = {index: rng.randint(extent, size=_SAMPLE) for index, extent in nest.typical_extents.items()}
    for guard in filter(is_linear, nest.guards):
        is_live &= sum(points[index] * c for index, c in coefficients(guard).items()) + typical(guard.constant) >= 0
    return float(is_live.mean())


def tile_cycles(rows: int, tile_rows: int, vectors: int, steps: int) -> float:
    """Of a matrix product that is `vectors` wide."""

    def one(height: int) -> float:
        step = max(height * vectors, height + vectors, _BUSY_ACCUMULATORS) * _PRODUCT_CYCLES
        return steps * step + _TILE_CYCLES + height * vectors * _TOTAL_CYCLES

    return rows // tile_rows * one(tile_rows) + (one(rows % tile_rows) if rows % tile_rows else 0)


def winograd_cycles(plan: WinogradPlan, core: Core) -> float:
    """The threads' work, and the time for which some stand idle."""
    model, gives_taps = _Model(plan, core), plan.convolution.gives_taps
    image, rest = model.image(), model.positions() + (model.to_taps() if gives_taps else model.from_taps())
    if not plan.threads_take_boxes:
        each = image * _idling(model.slabs) + rest * _idling(model.panels) + 2 * model.boxes * _PARALLEL_CYCLES
        return model.groups * each
    idling = max(_idling(model.groups * count) for count in (model.boxes, plan.shares if gives_taps else model.boxes))
    return model.groups * (image + rest) * idling + 2 * _PARALLEL_CYCLES


def pays(plan: WinogradPlan, core: Core, gain: float) -> Extent:
    """1 at the run-time sizes where the plan is so many times as fast as the sum, and 0 at others.

    Each part of the estimate at the typical sizes is scaled by the patches, slabs and panels that it grows with.
    """
    convolution, nest, model = plan.convolution, plan.convolution.nest, _Model(plan, core)
    image, positions, filters = model.image(), model.positions(), model.filter_transform + model.filter_copy
    products = (model.to_taps() if convolution.gives_taps else model.from_taps()) - filters
    width = _width_factor(core)

    def margin(extents: Counts) -> Extent:
        def count(indices: Iterable[str], sides: Mapping[str, int]) -> Extent:
            return volume(pieces(extents[index], sides.get(index, 1)) for index in indices)

        patches, rows = count(plan.order, plan.steps), count(plan.order, {})
        slabs, panels = (
            count(convolution.depth, {plan.depth: plan.slab}),
            count(convolution.columns, {plan.column: plan.panel}),
        )
        depth, columns = count(convolution.depth, {}), count(convolution.columns, {})
        ours = [
            (image / model.patches / model.slabs, patches * slabs),
            (positions / model.patches / model.panels, patches * panels),
            (products / model.patches / model.slabs / model.panels, (patches + _IDLE_ROWS) * slabs * panels),
            (filters / model.slabs / model.panels, slabs * panels),
        ]
        direct = [
            (_DIRECT_PRODUCT_CYCLES * model.taps, rows * depth * columns),
            (_DIRECT_COPY_CYCLES * width, rows * (depth + columns)),
            ((_DIRECT_COPY_CYCLES + _DIRECT_FAR_FILTER_CYCLES / 2) * width * model.taps, depth * columns),
        ]
        weighted = [*direct, *((-cycles * gain * plan.lanes, times) for cycles, times in ours)]
        return sum(round(cycles * _PARTS_OF_A_CYCLE) * times for cycles, times in weighted)

    varying = [index for index in nest.extents if nest.varies(index)]
    only_more_rows = {*varying} <= {*convolution.rows, *convolution.groups}
    if (
        not varying
        or not gain
        or (only_more_rows and typical(margin({**nest.extents, **dict.fromkeys(varying, 1)})) >= 0)
    ):
        return 1
    return is_true(">=", margin(nest.extents), 0)


class _Model:
    """The cycles of each part of the work, for one group."""

    def __init__(self, plan: WinogradPlan, core: Core) -> None:
        self.plan, self.core = plan, core
        convolution, extents = plan.convolution, plan.convolution.nest.typical_extents
        self.groups, self.boxes = plan.typical_count(*convolution.groups), plan.typical_count(*plan.order)
        self.slabs, self.panels = plan.typical_count(*convolution.depth), plan.typical_count(*convolution.columns)
        self.patches = math.prod(ceil_div(extents[index], step) for index, step in plan.steps.items())
        self.rows = math.prod(plan.typical_box.values())
        self.deep, self.wide = plan.slab // plan.lanes, plan.panel // plan.lanes  # in vectors
        self.spans = [algorithm.points for algorithm in plan.algorithms.values()]
        self.filters: int = self.slabs * self.panels * plan.slab * self.wide  # the vectors of each tap or point
        self.taps: int = TAPS ** len(self.spans)
        width, last = _width_factor(core), plan.order[-1]
        self.move = (_MOVE_CYCLES + self._far(2 * plan.points * self.rows * max(self.deep, self.wide))) * width
        self.row_copy = _COPY_CYCLES * width * (1 + _ROW_VECTORS / (plan.typical_box[last] * plan.steps[last]))
        self.filter_copy: float = self.filters * self.taps * _COPY_CYCLES * width
        moves = _moves([TAPS] * len(self.spans), self.spans, joined=2)
        self.filter_transform: float = self.filters * moves * _MOVE_CYCLES * width
        self.image_miss = self._far(self.slabs * self.rows * self.deep * plan.points)

    def _far(self, vectors: int) -> float:
        return _FAR_CYCLES * _far_share(vectors, self.core)

    def image(self) -> float:
        plan, image = self.plan, self.plan.convolution.image
        sides = [each.outputs + (TAPS - 1) / plan.typical_box[w.position] for w, each in plan.algorithms.items()]
        fetch = math.prod(sides) * (self.row_copy + cost(image.product, *image.tests) / 2)
        each = _moves(sides, self.spans) * self.move + fetch + plan.points * self.image_miss
        return self.slabs * (self.patches * self.deep * each + self.boxes * _NEST_CYCLES)

    def positions(self) -> float:
        """Transforming the array that has them, and reading the image again for each panel."""
        sides = [algorithm.outputs for algorithm in self.plan.algorithms.values()]
        each = self.wide * (_moves(sides, self.spans) * self.move + math.prod(sides) * self.row_copy)
        each += self.slabs * self.deep * self.plan.points * self.image_miss
        return self.panels * (self.patches * each + self.boxes * _NEST_CYCLES * (len(sides) + 2))

    def to_taps(self) -> float:
        plan, totals = self.plan, self.filters * self.taps
        products = plan.points * tile_cycles(plan.slab, plan.tile_rows, self.wide, ceil_div(self.patches, self.boxes))
        box = self.slabs * self.panels * (products + 2 * _NEST_CYCLES) + self.filter_transform
        update = 2 * totals * (self.move + self._far(totals))
        if plan.threads_take_boxes:
            return self.boxes * (box + 2 * totals * self._far(totals)) + (plan.shares + 1) * self.filter_copy
        return self.boxes * box + (self.boxes - 1) * update + self.filter_copy

    def from_taps(self) -> float:
        plan, filters = self.plan, self.filter_transform + self.filter_copy
        passes = 1 if plan.threads_take_boxes else self.slabs
        steps, transformed = self.slabs * plan.slab // passes, self.filters * plan.points
        products = self.patches / self.rows * tile_cycles(self.rows, plan.tile_rows, self.wide, steps)
        cycles = self.panels * passes * (plan.points * products + self.boxes * _NEST_CYCLES)
        if plan.threads_take_boxes:
            return cycles + filters + (self.boxes + 2) * transformed * self._far(transformed)
        totals = self.panels * self.slabs * plan.points * self.patches * self.wide
        return cycles + self.boxes * filters + 2 * totals * self._far(plan.points * self.rows * self.wide)


def _moves(before: Sequence[float], after: Sequence[int], joined: int = 1) -> float:
    """The loads and stores of transforming one patch, a dimension at a time but for the `joined` last ones."""
    cuts = [*range(max(1, len(after) - joined + 1)), len(after)]
    sizes = [math.prod(after[:cut]) * math.prod(before[cut:]) for cut in cuts]
    return 2 * sum(sizes) - sizes[0] - sizes[-1]


def _far_share(vectors: int, core: Core) -> float:
    """How much of an array the second-level cache does not keep."""
    return min(1, max(0, 2 * vectors * core.vector_bytes / core.l2_bytes - 1))


def _width_factor(core: Core) -> float:
    """Caches and memory have not grown as much wider as AVX-512's multiply-adds."""
    return math.sqrt(max(1, core.vector_bytes / 32))


def _idling(chunks: int) -> float:
    """On two threads, with some regard for more. The number that there are must not change the result's bits."""
    return (chunks + chunks % 2) / chunks * (1 + _FEW_CHUNKS_PENALTY * max(0, 1 - chunks / _MANY_CHUNKS))
