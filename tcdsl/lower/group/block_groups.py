"""Groups for a GPU: one thread block takes a row through all the nests, with the temporaries in shared memory.

top(n) max=! X(n, d)   E(n, d) = exp(X(n, d) - top(n))   ...      ->      one launch; top and E in shared memory

A temporary whose rows have a run-time length stays in the workspace, since a block's shared memory is fixed.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from tcdsl.arith.extents import Extent, Size, most, typical, volume
from tcdsl.arith.integers import ceil_div, divisor_near
from tcdsl.ir.concrete.program import Abort, row_major
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import GroupedProgram, NestProgram
from tcdsl.lower.group.cuts import Cut, GroupSearch, blocks_in
from tcdsl.lower.group.groups import form_groups
from tcdsl.lower.group.rows import Rows
from tcdsl.support.thresholds import Thresholds

_MAX_REUSE = 8  # a nest that uses each element more often than this needs its own tiles
_FEW_POINTS, _MOST_POINTS = 8192, 2**17  # of a turn
_PRIVATE_BYTES = 24 * 1024  # larger temporaries stay in the workspace, where the cache holds a turn's part


def form_block_groups(program: NestProgram, enough_blocks: int, thresholds: Thresholds) -> GroupedProgram:
    return form_groups(
        program, _PRIVATE_BYTES, thresholds, functools.partial(_BlockSearch, enough_blocks=enough_blocks)
    )


@dataclass
class _BlockSearch(GroupSearch):
    enough_blocks: int
    cuts: list[Cut] = field(default_factory=list)

    def best_cuts(self) -> list[Cut]:
        first = self.steps[0]
        if isinstance(first, Abort) or not (finder := self.finder(first, lambda name: True)):
            return []
        found = [rows for index in first.left if (rows := finder.follow(index, self._is_light))]
        for rows in sorted(found, key=lambda rows: -len(rows.indices)):
            members = self.members(rows)
            if len(members) > 1 and any(nest.reduced for nest in members.values()):
                alike = [other for other in found if other.indices.keys() == members.keys()]
                self.cuts = self._block_cuts(alike, self._dimensions(finder, first, rows))
                if self.cuts:
                    break
        return self.cuts

    def _is_light(self, position: int, index: str) -> bool:
        nest = self.steps[position]
        if not isinstance(nest, Nest):
            return False
        is_slow = nest.may_use_atomics and nest.count(nest.ordered) > self.thresholds.gpu_in_order_points  # in order
        return index in nest.left and self.reuse(nest) < _MAX_REUSE and not is_slow

    def _pitch(self, rows: Rows) -> int:
        """The fewest bytes between two rows of a large array."""
        arrays = [self.arrays[name] for name in rows.axes]
        largest = max(array.typical_size for array in arrays)
        large = [array for array in arrays if 4 * array.typical_size >= largest]
        laid_out = [array for array in large if array.strides] or large
        pitches = [abs(typical((a.strides or row_major(a.shape))[rows.axes[a.name]])) * a.type.bytes for a in laid_out]
        return min(filter(None, pitches), default=self.thresholds.gpu_group_min_bytes)

    def _block_cuts(self, dimensions: Sequence[Rows], with_reduced: Sequence[Rows]) -> list[Cut]:
        """Single rows along the outer dimensions, and along the next as many as keep a block busy and coalesced."""
        min_bytes, min_points = self.thresholds.gpu_group_min_bytes, self.thresholds.gpu_group_min_points
        points = max(nest.volume for nest in self.members(dimensions[0]).values())
        may_outgrow = self._may_outgrow(dimensions[0])
        cuts: list[Cut] = []
        for rows in sorted(dimensions, key=self._pitch, reverse=True):
            if any(rows.shares_an_index(cut.rows) for cut in cuts):
                continue
            each = max(1, points // rows.typical)
            least = max(ceil_div(min_bytes, self._pitch(rows)), ceil_div(min_points, each))
            size = 1 if may_outgrow else divisor_near(rows.typical, least, least)
            if size < most(rows.extent):
                cuts.append(Cut.of(rows, size))
                points = each * size
                if cuts[-1].rest:  # which only the last cut can have
                    break
        if piece := self._piece_of_a_row(cuts, with_reduced):
            cuts.append(piece)
            points = points * min(typical(piece.size), piece.rows.typical) // piece.rows.typical
        is_parallel = may_outgrow or blocks_in(cuts) >= self.enough_blocks
        return cuts if points <= (_MOST_POINTS if is_parallel else _FEW_POINTS) else []

    def _may_outgrow(self, rows: Rows) -> bool:
        """Whether a temporary dwarfs the arguments once several run-time sizes have grown, as one of N x M does."""
        return any(
            sum(isinstance(size, Size) for size in self.arrays[name].shape) > 1 and self._may_be_huge(name)
            for name in super().private(rows)
        )

    def _piece_of_a_row(self, cuts: Sequence[Cut], dimensions: Sequence[Rows]) -> Cut | None:
        """A cut inside rows that outgrow shared memory, if their temporaries would otherwise dwarf the arguments."""
        if not cuts or any(cut.size != 1 for cut in cuts):
            return None
        total = sum(map(self._bytes, super().private(cuts[0].rows)))
        row_bytes = total / blocks_in(cuts)
        if self._may_outgrow(cuts[0].rows):
            dimensions = [columns for columns in dimensions if isinstance(columns.extent, Size)]
        elif row_bytes <= self.cache or not self._is_huge(total):
            return None
        for columns in dimensions:
            fitting = int(columns.typical * self.cache / row_bytes)
            if fitting >= self.thresholds.gpu_group_min_points and not any(
                columns.shares_an_index(cut.rows) for cut in cuts
            ):
                size = divisor_near(columns.typical, 1, fitting * 2 // 3)  # it may be half as large again
                return Cut.of(columns, size)
        return None

    def private(self, rows: Rows) -> set[str]:
        """The smallest of the temporaries that only members use, as many as fit in shared memory."""
        names = sorted(super().private(rows), key=lambda name: (self._bytes(name), name))
        sizes = {name: size for name in names if isinstance(size := self._turn_bytes(name), int)}
        totals = itertools.accumulate(sizes.values())
        return {name for name, total in zip(sizes, totals, strict=True) if total <= self.cache}

    def _turn_bytes(self, name: str) -> Extent:
        array, blocks = self.arrays[name], {cut.rows.axes[name]: cut.size for cut in self.cuts}
        return volume(blocks.get(axis, size) for axis, size in enumerate(array.shape)) * array.type.bytes
