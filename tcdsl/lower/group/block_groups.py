"""Groups for a GPU: one thread block takes a row through all the nests, with the temporaries in shared memory.

top(n) max=! X(n, d)   E(n, d) = exp(X(n, d) - top(n))   ...      ->      one launch; top and E in shared memory
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tcdsl.arith.integers import ceil_div
from tcdsl.ir.concrete.program import Abort, row_major
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import GroupedProgram, NestProgram
from tcdsl.lower.group.cuts import Cut, GroupSearch, divisor_near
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
        return isinstance(nest, Nest) and index in nest.left and self.reuse(nest) < _MAX_REUSE

    def _pitch(self, rows: Rows) -> int:
        """The fewest bytes between two rows of a large array."""
        arrays = [self.arrays[name] for name in rows.axes]
        largest = max(array.size for array in arrays)
        large = [array for array in arrays if 4 * array.size >= largest]
        laid_out = [array for array in large if array.strides] or large
        pitches = [abs((a.strides or row_major(a.shape))[rows.axes[a.name]]) * a.type.bytes for a in laid_out]
        return min(filter(None, pitches), default=self.thresholds.gpu_group_min_bytes)

    def _block_cuts(self, dimensions: Sequence[Rows], with_reduced: Sequence[Rows]) -> list[Cut]:
        """Single rows along the outer dimensions, and along the next as many as keep a block busy and coalesced."""
        min_bytes, min_points = self.thresholds.gpu_group_min_bytes, self.thresholds.gpu_group_min_points
        points = max(nest.volume for nest in self.members(dimensions[0]).values())
        cuts: list[Cut] = []
        for rows in sorted(dimensions, key=self._pitch, reverse=True):
            if any(rows.shares_an_index(cut.rows) for cut in cuts):
                continue
            each = max(1, points // rows.extent)
            least = max(ceil_div(min_bytes, self._pitch(rows)), ceil_div(min_points, each))
            if (size := divisor_near(rows.extent, least, least)) < rows.extent:
                cuts.append(Cut.of(rows, size))
                points = each * size
        if piece := self._piece_of_a_row(cuts, with_reduced):
            cuts.append(piece)
            points = points * piece.size // piece.rows.extent
        is_parallel = math.prod(cut.count for cut in cuts) >= self.enough_blocks
        return cuts if points <= (_MOST_POINTS if is_parallel else _FEW_POINTS) else []

    def _piece_of_a_row(self, cuts: Sequence[Cut], dimensions: Sequence[Rows]) -> Cut | None:
        """A cut inside rows that outgrow shared memory, if their temporaries would otherwise dwarf the arguments."""
        if not cuts or any(cut.size > 1 for cut in cuts):
            return None
        total = sum(map(self._bytes, super().private(cuts[0].rows)))
        row_bytes = total / math.prod(cut.count for cut in cuts)
        if row_bytes <= self.cache or not self._is_huge(total):
            return None
        for columns in dimensions:
            fitting = int(columns.extent * self.cache / row_bytes)
            if fitting >= self.thresholds.gpu_group_min_points and not any(
                columns.shares_an_index(cut.rows) for cut in cuts
            ):
                size = divisor_near(columns.extent, 1, fitting * 2 // 3)  # it may be half as large again
                return Cut.of(columns, size)
        return None

    def private(self, rows: Rows) -> set[str]:
        """The smallest of the temporaries that only members use, as many as fit in shared memory."""
        rows_in_turn, all_rows = math.prod(c.size for c in self.cuts), math.prod(c.rows.extent for c in self.cuts)
        names = sorted(super().private(rows), key=lambda name: (self._bytes(name), name))
        totals = itertools.accumulate(self._bytes(name) * rows_in_turn // all_rows for name in names)
        return {name for name, total in zip(names, totals, strict=True) if total <= self.cache}
