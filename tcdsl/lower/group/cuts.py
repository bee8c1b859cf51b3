"""Choose which nests form a group, and how its rows are cut into blocks that fit the cache.

softmax over 4096 rows of 4 KB      ->      its four nests, in 2048 blocks of 2 rows
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith.affine import coefficients, expr_of, form_of, indices_of
from tcdsl.arith.extents import Extent, Size, maximum, minimum, pieces, turns_in, typical, typical_count
from tcdsl.arith.extents import most as limit_of
from tcdsl.arith.integers import ceil_div, divisor_near
from tcdsl.ir.concrete.program import Abort, Array, Role
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.tensor.nodes import Padded, Read, Var, reads
from tcdsl.lower.common.bands import banded_share
from tcdsl.lower.group.rows import RowFinder, Rows
from tcdsl.support.thresholds import Thresholds

_LOOKAHEAD = 64  # steps
_MIN_RUN_BYTES = 512  # of consecutive memory, for the prefetcher
_LONG_ROWS = 8  # in a block, if they outgrow the cache anyway: single rows of distances cost 3 to 4 times the cycles
# How far above its typical value a run-time size may well be, and how far it must not cost huge scratch memory.
_NEAR_GROWTH, _FAR_GROWTH = 4, 1024
# A run that is typically short adds in float32, which made the gradient of attention a tenth faster. So it has a limit.
_LONGEST_SHORT_RUN = 256
_LANE_ROWS = 16  # with as many planes in a block, an adaptive max pool's training step took 0.6 of the time
_MAX_REUSE = 128  # a nest that uses each element more often than this hardly waits for memory


@dataclass(frozen=True)
class Cut:
    """`count` blocks of `size` rows, from `start`. A `run` of blocks adds to the same partial results."""

    rows: Rows
    size: Extent
    count: Extent
    start: Extent = 0
    wanted_slots: int | None = None  # of partial results; by default each block has its own
    longest_run: int | None = None  # beyond this, a run-time count gets more slots instead

    @staticmethod
    def of(rows: Rows, size: int) -> Cut:
        return Cut(rows, size, rows.extent // size)

    @property
    def index(self) -> str:
        """The index that counts the blocks."""
        return f"{self.rows.indices[0]}@rows"

    @property
    def run(self) -> Extent:
        run = maximum(pieces(self.count, self.wanted_slots), 1) if self.wanted_slots else 1
        return minimum(run, self.longest_run or run)

    @property
    def slots(self) -> Extent:
        return maximum(pieces(self.count, self.run), 1)

    @property
    def rest(self) -> Cut | None:
        """One block of the rows that are left over."""
        extent, start = self.rows.extent, self.size * self.count
        size = minimum(extent - start, self.size - 1, extent)
        return Cut(self.rows, size, 1, start) if limit_of(size) > 0 else None


def blocks_in(cuts: Sequence[Cut]) -> int:
    return math.prod(max(1, cut.rows.typical // typical(cut.size)) for cut in cuts)


def touched(nest: Nest) -> list[Read | Padded]:
    return list(reads(nest.target, *nest.inputs))


def reduced_cuts(cuts: Sequence[Cut], position: int, nest: Nest) -> list[Cut]:
    return [cut for cut in cuts if cut.rows.indices[position] in nest.reduced]


@dataclass
class GroupSearch:
    """The best group that starts with the first of `steps`."""

    steps: Sequence[Nest | Abort]
    arrays: Mapping[str, Array]
    changing: set[str]  # the arrays that are written more than once
    uses: Mapping[str, int]  # how many steps read each array
    cache: int  # the bytes that a block of rows should fit in
    thresholds: Thresholds
    layouts: Mapping[str, tuple[Extent, ...] | None]  # the strides that a temporary gets if it is stored whole

    def _bytes(self, name: str) -> int:
        return self.arrays[name].typical_size * self.arrays[name].type.bytes

    def _is_large(self, name: str) -> bool:
        is_large = _grown_bytes(self.arrays[name], _NEAR_GROWTH) >= (self.thresholds.group_large_bytes or self.cache)
        return is_large or self._may_be_huge(name)

    @functools.cached_property
    def _argument_bytes(self) -> int:
        return sum(self._bytes(array.name) for array in self._arguments)

    @functools.cached_property
    def _arguments(self) -> list[Array]:
        return [array for array in self.arrays.values() if array.role not in (Role.TEMPORARY, Role.PRIVATE)]

    def _is_huge(self, size_bytes: int) -> bool:
        """Whether this much scratch memory dwarfs the arguments, so that memory matters more than speed."""
        return size_bytes >= max(8 * self.cache, 4 * self._argument_bytes)

    def _may_be_huge(self, name: str) -> bool:
        """At typical sizes, or far above them."""
        if isinstance(self.arrays[name].size, int):
            return self._is_huge(self._bytes(name))
        return _grown_bytes(self.arrays[name], _FAR_GROWTH) >= max(8 * self.cache, 4 * self._far_argument_bytes)

    @functools.cached_property
    def _far_argument_bytes(self) -> int:
        return sum(_grown_bytes(array, _FAR_GROWTH) for array in self._arguments)

    def _far_row_bytes(self, rows: Rows) -> float:
        """Of the temporaries that would become private, where they may dwarf the arguments by their run-time sizes."""
        arrays = [self.arrays[name] for name in self.private(rows) if self._may_be_huge(name)]
        count = min(limit_of(rows.extent), _FAR_GROWTH * rows.typical)
        return sum(_grown_bytes(array, _FAR_GROWTH) for array in arrays) / count if count > rows.typical else 0

    def reuse(self, nest: Nest) -> float:
        return nest.volume / max(1, *(self.arrays[access.tensor].typical_size for access in touched(nest)))

    def members(self, rows: Rows) -> dict[int, Nest]:
        return {at: step for at in sorted(rows.indices) if isinstance(step := self.steps[at], Nest)}

    def private(self, rows: Rows) -> set[str]:
        """The temporaries that only members use."""
        members = self.members(rows).values()
        inside = Counter(name for nest in members for name in {read.tensor for read in reads(*nest.inputs)})
        names = [nest.written for nest in members]
        return {n for n in names if self.arrays[n].role is Role.TEMPORARY and inside[n] == self.uses[n]}

    def finder(self, first: Nest, is_large: Callable[[str], bool]) -> RowFinder | None:
        """None if the first step touches an array that is still to change, and so cannot start a group."""
        unsettled = self.changing & {step.written for step in self.steps if isinstance(step, Nest)}
        if any(access.tensor in unsettled for access in touched(first)):
            return None
        return RowFinder(self.steps[:_LOOKAHEAD], unsettled, is_large)

    def best_cuts(self) -> list[Cut]:
        first = self.steps[0]
        if isinstance(first, Abort) or not any(self._is_large(access.tensor) for access in touched(first)):
            return []
        if not (finder := self.finder(first, self._is_large)):
            return []
        options = [self._with_runs(cuts) for cuts in self._options(finder, first) if cuts]
        gain, cuts = max(options, key=lambda option: option[0], default=(0, []))
        return cuts if gain > self.thresholds.group_min_gain else []

    def _options(self, finder: RowFinder, first: Nest) -> Iterator[list[Cut]]:
        tried: set[frozenset[int]] = set()  # the members, which decide the dimensions
        for index in first.extents:
            for may_reduce in (True, False):
                rows = finder.follow(index, functools.partial(self._may_join, may_reduce=may_reduce))
                if rows and len(rows.indices) > 1 and frozenset(rows.indices) not in tried:
                    dimensions = self._dimensions(finder, first, rows)
                    if dimensions[0] is not rows:
                        tried.add(frozenset(rows.indices))
                    yield self._cuts(dimensions) or self._cuts(sorted(dimensions, key=self._stride, reverse=True))

    def _stride(self, rows: Rows) -> int:
        """In bytes, of the large arrays that have a layout."""
        arrays = [(self.arrays[name], axis) for name, axis in rows.axes.items() if self._is_large(name)]
        return min((abs(typical(a.strides[axis])) * a.type.bytes for a, axis in arrays if a.strides), default=0)

    def _dimensions(self, finder: RowFinder, first: Nest, rows: Rows) -> list[Rows]:
        """All the dimensions that the members of `rows` share; first those that can go one row at a time."""
        members = rows.indices.keys()
        found = [finder.follow(index, lambda at, _: at in members) for index in first.extents]
        alike = [other for other in found if other and other.indices.keys() == members]
        return sorted(alike, key=lambda other: self._least_block(other) > 1) or [rows]

    def _may_join(self, position: int, index: str, may_reduce: bool) -> bool:
        nest = self.steps[position]
        assert isinstance(nest, Nest)
        names = [access.tensor for access in touched(nest)]
        if index in nest.reduced and not (may_reduce and any(map(self._is_large, names))):
            return False
        return self.reuse(nest) < _MAX_REUSE or any(map(self._may_be_huge, names))

    def _least_block(self, rows: Rows, most: float = math.inf) -> int:
        """Fewer rows than this would cost a member its register tile, or memory its long runs.

        What all rows share is also best fetched for several at once, if that many fit: `most` do.
        """
        if self.thresholds.group_block_rows:
            return self.thresholds.group_block_rows
        least, private = 1, self.private(rows)
        for position, nest in self.members(rows).items():
            shared = [a for a in touched(nest) if rows.indices[position] not in indices_of(a)]
            share = (
                max((self.arrays[access.tensor].typical_size for access in shared), default=0)
                * rows.typical
                / nest.volume
            )
            least = max(least, math.ceil(min(1, share) * max(min(8, most), min(48, self.reuse(nest)))))
            for access in (access for access in touched(nest) if self._is_large(access.tensor)):
                array = self.arrays[access.tensor]
                for subscript, stride in zip(access.subscripts, array.strides or (), strict=False):
                    # In `X(10*g + k)`, a row is a few elements of an axis.
                    if (step := abs(form_of(subscript)[Var(rows.indices[position])])) > 1 and typical(stride):
                        least = max(least, ceil_div(_MIN_RUN_BYTES, abs(step * typical(stride) * array.type.bytes)))
            if _has_only_short_windows(nest, rows.indices[position]) and rows.typical >= _LANE_ROWS:
                least = max(least, _LANE_ROWS)
        for name, axis in rows.axes.items():
            array = self.arrays[name]
            strides = array.strides or (None if name in private else self.layouts.get(name))
            if strides and (stride := typical(strides[axis])) and self._is_large(name):
                least = max(least, ceil_div(_MIN_RUN_BYTES, abs(stride * array.type.bytes)))
        return least

    def _cuts(self, dimensions: Sequence[Rows]) -> list[Cut]:
        """Single rows along the first dimensions and blocks along the last, until a block is small."""
        counts = self._touches(dimensions[0])
        held = float(sum(self._bytes(name) for name in dimensions[0].axes if counts[name] > 1))
        is_huge = any(map(self._may_be_huge, self.private(dimensions[0])))
        min_chunks = self.thresholds.group_min_chunks / (2 if is_huge else 1)
        enough_chunks = self.thresholds.group_enough_chunks
        cuts: list[Cut] = []
        for rows in dimensions:
            if any(rows.shares_an_index(cut.rows) for cut in cuts):
                continue
            row_bytes, chunks = max(1, held / rows.typical), blocks_in(cuts)
            fitting = self.cache / row_bytes
            most = max(4 * fitting, min(_LONG_ROWS, self._argument_bytes / row_bytes) if is_huge else 0)
            least = max(1, min(self._least_block(rows, fitting / 2), int(most)))
            wanted = min(int(fitting / 32), rows.typical * chunks // enough_chunks)
            size = divisor_near(rows.typical, least, max(least, wanted))
            if size >= rows.typical and not (is_huge and isinstance(rows.extent, Size)):
                continue
            if turns_in(rows.extent) and 2 * size * self._far_row_bytes(rows) > self._far_argument_bytes:
                return []  # a turn of the loop may have fewer rows than a block, so as to stay within memory
            if is_huge and cuts and chunks >= min_chunks and self._is_huge(self._partial_bytes(cuts)):
                break  # only the last cut has runs, so each row of the others would get a partial result
            cuts.append(Cut.of(rows, size))
            held = row_bytes * size
            if size > 1 or (held <= self.cache / 4 and chunks * rows.typical >= enough_chunks):
                break
        growth = _FAR_GROWTH if is_huge else _NEAR_GROWTH
        is_spread = blocks_in(cuts) * growth ** any(isinstance(cut.count, Size) for cut in cuts) >= min_chunks
        return cuts if is_spread and (held <= self.cache or is_huge) else []

    def _touches(self, rows: Rows) -> Counter[str]:
        return Counter(name for nest in self.members(rows).values() for name in {a.tensor for a in touched(nest)})

    def _partial_bytes(self, cuts: Sequence[Cut]) -> int:
        return sum(
            math.prod(typical(cut.slots) for cut in over) * self._bytes(nest.written)
            for position, nest in self.members(cuts[-1].rows).items()
            if (over := reduced_cuts(cuts, position, nest))
        )

    def _with_runs(self, cuts: Sequence[Cut]) -> tuple[float, list[Cut]]:
        """The bytes of far memory that are no longer moved, and the cuts with as many partial results as pay."""
        *outer, last = cuts
        members, private, counts = self.members(last.rows), self.private(last.rows), self._touches(last.rows)
        large = [name for name in cuts[0].rows.axes if self._is_large(name)]
        saved = sum(self._bytes(name) * (counts[name] - 1 + (name in private)) for name in large)
        is_reduced = any(reduced_cuts([last], *member) for member in members.items())
        for share in (1, 2, 4, 8):
            slots = ceil_div(self.thresholds.group_enough_chunks, share * blocks_in(outer))
            cuts = [*outer, replace(last, wanted_slots=slots if is_reduced else None)]
            if isinstance(run := cuts[-1].run, Size) and run.typical <= self.thresholds.carry_max_blocks:
                cuts[-1] = replace(cuts[-1], longest_run=_LONGEST_SHORT_RUN)
            partials = self._partial_bytes(cuts)
            if partials <= max(4 * self.cache, saved / 32):
                break
        return saved - self.thresholds.group_partials_cost * partials, list(cuts)


def _has_only_short_windows(nest: Nest, row: str) -> bool:
    """Whether it reduces over bands of a few terms along each index, so that only the rows can fill its tiles."""
    guarded = frozenset().union(*(indices_of(expr_of(guard)) for guard in nest.guards))
    if (
        not nest.reduced
        or row in guarded
        or not guarded.issuperset(nest.reduced)
        or (share := banded_share(nest)) > 0.5
    ):
        return False
    return bool(nest.count(nest.reduced) * share < _LANE_ROWS ** len(nest.reduced)) and _moves_by_jumps(nest)


def _moves_by_jumps(nest: Nest) -> bool:
    """Whether no left index moves a window by one term, so that none makes good lanes."""
    steps = [[abs(c) for c in coefficients(guard).values()] for guard in nest.guards]
    return all(len(set(each)) > 1 for each in steps)


def _grown_bytes(array: Array, growth: int) -> int:
    """With each run-time extent at so many times its typical value."""
    extents = (min(limit_of(extent), growth * typical_count(extent)) for extent in array.shape)
    return math.prod(extents) * array.type.bytes
