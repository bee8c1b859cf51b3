"""What bounds every plan of a nest: the rule for long sums, and the scratch memory that it may take.

Tuning records are checked against these limits, so making one tighter would turn stored plans away.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tcdsl.ir.nests.long_sums import most_in_a_row
from tcdsl.ir.nests.nest import TypicalNest
from tcdsl.schedule.common.operands import find_axes, operand, operands, points
from tcdsl.schedule.cpu.bands import banded_indices, most_trips, trips
from tcdsl.schedule.cpu.fixed_order import keeps_the_order
from tcdsl.schedule.cpu.plan import CpuPlan
from tcdsl.schedule.cpu.ragged import uncut
from tcdsl.schedule.machines import Cpu

MAX_SPLITS = 64
_MAX_OPERANDS = 6  # the largest ones stand for a nest's memory
_SCRATCH_SHARE, _FREE_SCRATCH_BYTES = 0.8, 1 << 20  # scratch memory stays within the size of the nest's arrays
_PRIVATE_L2_SHARE, _MAX_L2_BYTES = 1.3, 2 << 20  # of a worker's copies and totals; a larger cache counts as this


class Limits:
    def __init__(self, nest: TypicalNest, cpu: Cpu) -> None:
        self.nest = nest
        self.target = operand(nest.target, nest.extents)
        self.operands = sorted(operands(nest, *nest.inputs), key=lambda source: -source.distinct(nest.extents))
        self.largest = self.operands[:_MAX_OPERANDS]
        self.array_bytes = sum(
            {s.expr: s.distinct(nest.extents) * s.bytes for s in (self.target, *self.largest)}.values()
        )
        self.total_bytes = float(nest.count(nest.left) * nest.value.type.bytes)  # which may pass 2^63
        self.shared_bytes = _SCRATCH_SHARE * self.array_bytes + _FREE_SCRATCH_BYTES
        self.private_bytes = _PRIVATE_L2_SHARE * min(cpu.l2_bytes, _MAX_L2_BYTES)
        self._widest = {index: most_trips(nest, index) for index in banded_indices(nest)}
        self._counted = [index for index in nest.reduced if index not in uncut(nest)]  # others carry their own totals
        terms = math.prod(int(self._longest(i, nest.extents[i], dict.fromkeys(nest.extents, 1))) for i in nest.reduced)
        self.steps = most_in_a_row(nest, terms) or math.inf

    def _longest(self, index: str, block: Any, box: Mapping[str, Any]) -> Any:
        """How far a block's loop runs where a band is widest, since the rule holds for every element."""
        if index not in self._widest:
            return block
        count = trips(self.nest, self.nest.ranges, index, lambda other: box[other] - 1)
        return np.minimum(block, np.maximum(np.ceil(count), self._widest[index]))

    def steps_in(self, blocks: Mapping[str, Any], tile: Mapping[str, Any], lanes: Mapping[str, Any]) -> Any:
        """How many terms an accumulator adds in one block. `lanes` is the tile's size for its lane index, else 1."""
        box = {index: (blocks if index in self.nest.reduced else tile)[index] for index in blocks}
        return math.prod(np.ceil(self._longest(i, blocks[i], box) / lanes[i]) for i in self._counted)

    def allow(self, plan: CpuPlan) -> bool:
        nest, tile = self.nest, plan.tile
        shared = plan.splits * self.total_bytes if plan.splits > 1 else 0
        has_partials = plan.reduction_blocks(nest) > plan.splits
        private = nest.value.type.bytes * points(plan.blocks, nest.left) if has_partials else 0
        room = self.shared_bytes
        for source in (source for source in self.operands if source.expr in tile.packed):
            box = nest.extents if source.expr in plan.shared else plan.blocks
            box = {index: max(size, tile.size(index)) for index, size in box.items()}
            size = math.prod(axis.distinct(box) for axis in find_axes(source.element, nest.extents, tile.lane))
            if source.expr in plan.shared:
                shared += size * source.expr.type.bytes
            else:
                private += size * source.expr.type.bytes
            if source not in self.largest:
                room += _SCRATCH_SHARE * source.distinct(nest.extents) * source.bytes
        sizes = {index: tile.size(index) for index in nest.extents}
        lanes = {index: size if index == tile.lane else 1 for index, size in sizes.items()}
        is_accurate = bool(self.steps_in(plan.blocks, sizes, lanes) <= self.steps)
        return keeps_the_order(nest, plan) and is_accurate and shared <= room and private <= self.private_bytes
