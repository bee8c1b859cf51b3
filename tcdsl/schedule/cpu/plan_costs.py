"""Estimate the cycles of whole plans: a tile's own, plus packing, waiting for memory, blocks and idle threads.

A plan's loops make a ladder of boxes, from one step of the tile up to the whole nest. What one turn of a loop shares
with the next is still in a cache if the turn's box fits there; otherwise it is fetched again.

    Y(i, j) +=! A(i, k) * B(k, j), for j: for i: for k      ->      B's panel is reused if it, and a few rows of A, fit

*Near* lines come from the second-level cache, and *far* ones from beyond it. A *jump* is a far line that no
prefetcher sees coming. Tables are by level, then by index or array, then by plan.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tcdsl.schedule.common.operands import LINE_BYTES, PAGE_BYTES
from tcdsl.schedule.cpu.bands import trips
from tcdsl.schedule.cpu.copy_costs import Copy, copy_cycles
from tcdsl.schedule.cpu.footprints import Footprint, lines_of
from tcdsl.schedule.cpu.plan_model import PlanModel
from tcdsl.schedule.cpu.tables import Flags, Numbers, Table, overflow, together

_STRIDED_GAP_BYTES = 12  # a vector's shuffles skip so much
_HUGE_COPY_BYTES = 32 << 20  # on Zen 3, 512 rows times a copy of 147 MiB were a tenth slower than with blocks of it


@dataclass(frozen=True)
class Plans:
    tile: Numbers  # a place in the model's list
    busy: Table  # the tile's cycles
    blocks: Table
    depths: Table  # of each index's loop inside a block, from 0 for the innermost
    block_depths: Table  # of a left index's loop over blocks, likewise
    splits: Table
    shared: Flags | None = None  # by array; None leaves it to the estimate


class Estimate(NamedTuple):
    cycles: Table  # on one core
    chunks: Table
    shared: Flags
    private_bytes: Table


class _Misses(NamedTuple):
    """By array: the cycles of fetching lines and of jumps, and the share of the tiles that they fall on."""

    lines: Table
    jumps: Table
    spread: Table

    def stall(self, busy: Table, exposed_lines: float, exposed_jumps: float) -> Table:
        """What the arithmetic that runs beside the fetching leaves uncovered."""
        coverable = (1 - exposed_lines) * self.lines + (1 - exposed_jumps) * self.jumps
        total: Table = coverable.sum(0) + 1
        cover: Table = busy * (coverable * self.spread).sum(0) / total
        exposed: Table = (exposed_lines * self.lines + exposed_jumps * self.jumps).sum(0)
        return exposed - cover + together(total, cover)


def _reused(touches: Table) -> Table:
    """What the boxes of each level touch that those of the next do not touch anew."""
    reuse = touches.copy()
    reuse[:-1] -= touches[1:]
    return np.maximum(reuse, 0)


def estimated(model: PlanModel, plans: Plans, is_parallel: bool) -> Estimate:
    return _Estimator(model, plans, is_parallel).estimate()


class _Estimator:
    def __init__(self, model: PlanModel, plans: Plans, is_parallel: bool) -> None:
        self.model, self.plans, self.is_parallel, self.costs = model, plans, is_parallel, model.cpu.costs
        self.tile = model.sizes[:, plans.tile]
        self.counts = np.ceil(model.extents / plans.blocks)
        self.left_blocks = np.where(model.is_reduced, 1, self.counts).prod(0)
        self.rounds = self.counts.prod(0) / self.left_blocks
        # A chunk goes through the blocks of its reduction, unless each is a chunk of its own.
        reduced, count = len(model.nest.reduced), len(model.indices)
        is_outside = (plans.splits == self.rounds) & (plans.splits > 1)
        depths = np.where(model.is_reduced, plans.depths, plans.block_depths)
        self.block_depths = np.where(is_outside, (depths - reduced) % max(count, 1), depths)
        levels = np.arange(count + 1)[:, None, None]
        inner = np.where(plans.depths < levels, plans.blocks, np.minimum(self.tile, plans.blocks))
        outer = np.where(self.block_depths < levels, model.extents, plans.blocks)
        self.block, self.whole_tile = count, reduced  # two levels; the one after the block's has the same box
        self.boxes, turns = self._within_bands(np.concatenate([inner, outer]))
        left_turns = np.where(model.is_reduced, 1, turns).prod(1)
        self.turns = turns.prod(1)
        self.visits = np.where(model.in_steps, self.turns[:, None], left_turns[:, None])
        self.in_place = model.layouts.touched(self.boxes)
        self.totals_bytes = (self.rounds > plans.splits) * model.limits.total_bytes / self.left_blocks

    def _within_bands(self, boxes: Table) -> tuple[Table, Table]:
        """The boxes without what guards keep the loops out of, and how many of each there are along each index."""
        model = self.model
        if not model.banded:
            return boxes, model.extents / boxes
        extents = np.broadcast_to(model.extents, boxes.shape).copy()
        for index in model.banded:
            extents[:, model.indices.index(index)] = trips(
                model.nest, model.nest.ranges, index, lambda other: boxes[:, model.indices.index(other)] - 1
            )
        return np.minimum(boxes, extents), np.maximum(extents / boxes, 1)

    @functools.cached_property
    def _packed(self) -> Flags:
        flags: Flags = self.model.is_packed[:, self.plans.tile]
        return flags

    @functools.cached_property
    def _copy(self) -> Copy:
        return Copy(*self.model.copies[..., self.plans.tile])

    def _axis_lengths(self, boxes: Table, axis: int) -> Table:
        """Of the copies' innermost axes (0), or their outermost (1)."""
        lengths: Table = 1 + (self.model.axis_weights[axis][..., self.plans.tile] * (boxes[:, None] - 1)).sum(2)
        return lengths

    def _as_read(self) -> Footprint:
        """Inside a block, a packed operand is read from its copy."""
        if not self.model.copied:
            return self.in_place
        inside = slice(self.block + 1), slice(len(self.model.copied))
        row, layers = (self._axis_lengths(self.boxes[inside[0]], axis) for axis in (0, 1))
        elements, size = self.in_place.elements[inside], self.model.cell_bytes
        layer = elements / layers
        runs = np.where((row[-1] - row) * size > LINE_BYTES, elements / row, np.where(layer < layer[-1] / 2, layers, 1))
        pieces = self.in_place.runs[inside]  # of one stretch of the operand, which a straight copy keeps as it is
        runs = np.maximum(runs, (self._copy.straight > 0) * pieces / pieces[-1])
        runs = np.where(self._copy.panel, 1, np.clip(runs, 1, elements))
        run_lines = lines_of(elements / runs * size)
        pitch = np.minimum(elements[-1] / runs * size / PAGE_BYTES, 1)
        pages = np.maximum(runs * np.maximum(pitch * (runs > 1), run_lines * LINE_BYTES / PAGE_BYTES), 1)
        merged = [table.copy() for table in self.in_place]
        for table, own in zip(
            merged, (elements, runs, run_lines, runs * run_lines, pages, 0 * runs, 0 * runs), strict=True
        ):
            np.copyto(table[inside], own, where=self._packed)
        return Footprint(*merged)

    def _missed(self, reuse: Table, lost_share: Table) -> tuple[Table, Table]:
        """The lines that a cache has lost: of those that a block reads again, and of those that it reads first."""
        lost = reuse * lost_share
        return lost[: self.block].sum(0), lost[self.block + 1 :].sum(0)

    def _lost_share(self, held: Table, crowding: Table, capacity: float) -> Table:
        """A set holds a fixed number of lines, so crowding sets in more suddenly than overflow does."""
        return np.maximum(overflow(held, capacity), overflow(np.square(crowding / capacity), self.costs.crowd_factor))

    def _jump_shares(self, read: Footprint, far: Table) -> tuple[Table, Table]:
        """Of the lines that tiles fetch, and of those that copies do.

        Prefetchers follow only so many runs at once, fewer if those crowd the same sets, and only one in each page.
        """
        model, costs = self.model, self.costs
        starts = 1 / np.minimum(read.run_lines, PAGE_BYTES / LINE_BYTES)
        runs = read.runs[:-1]
        rivals = runs + costs.rival_runs_share * ((runs * far).sum(1, keepdims=True) / (far + 1) - runs).clip(0, runs)
        followed = 1 - overflow(rivals, np.where(model.is_target, costs.prefetched_written_runs, costs.prefetched_runs))
        is_crowded = overflow(np.square(read.crowding[:-1] / model.cpu.l1_bytes), costs.crowd_factor)
        followed = followed * (1 - costs.crowded_runs_share * is_crowded)
        growth = np.maximum(starts[:-1] - starts[1:], 0)
        mixed = costs.shared_page_share * overflow(read.page_spread[:-1], costs.shared_page_bytes)
        unseen = growth * np.maximum(1 - followed, mixed / starts[:-1])
        between_blocks = unseen[self.block + 1 :].sum(0) + starts[-1]
        in_blocks = unseen[: self.block].sum(0) * np.where(model.is_walked[:, self.plans.tile], costs.walked_share, 1)
        return in_blocks + between_blocks, between_blocks

    def estimate(self) -> Estimate:
        model, costs, block, cpu = self.model, self.costs, self.block, self.model.cpu
        read = self._as_read()
        touches = self.visits * read.lines
        held = read.lines.sum(1, keepdims=True) * LINE_BYTES
        held[block:] += self.totals_bytes
        rivals = read.crowding * ((np.arange(len(held)) >= self.whole_tile)[:, None, None] | model.in_steps)
        crowding, reuse = (rivals > 0) * rivals.sum(1, keepdims=True), _reused(touches)
        lost = [self._lost_share(held, crowding, size) for size in (cpu.l1_bytes, costs.l2_share * cpu.l2_bytes)]
        again, first = zip(
            *(self._missed(reuse, share) for share in (*lost, overflow(held, costs.l3_bytes))), strict=True
        )
        near_first, far_first, slow_first = first[0], first[1] * ~model.is_fresh, first[2] * ~model.is_fresh
        jumps, copy_jumps = self._jump_shares(read, again[1] + far_first)

        packing, shared, private_bytes = np.zeros(1), np.zeros_like(self._packed), self.totals_bytes
        if model.copied:
            copied = slice(len(model.copied))
            line_cycles = costs.copy_line_cycles + copy_jumps[copied] * costs.copy_jump_cycles
            fetching = far_first[copied] * line_cycles + slow_first[copied] * costs.memory_line_cycles
            far_share = far_first[copied] / touches[block + 1, copied]
            packing, shared, private_bytes = self._packing(fetching, far_share * touches[block, copied])
            # A worker's own copy was written just before; a shared one comes from as far as the operand would.
            for table, share in (near_first, lost[0][block]), (far_first, lost[1][block]):
                own = np.where(shared & (table is far_first), far_share, share[copied])
                np.copyto(table[copied], own * touches[block, copied], where=self._packed)
            slow_first[copied] *= shared | ~self._packed

        near, far, slow = (a + b for a, b in zip(again, (near_first, far_first, slow_first), strict=True))
        cycles = self._running_cycles(read, near, far, slow, jumps) + packing + self._block_cycles(held[block, 0])
        return Estimate(cycles, self.left_blocks * self.plans.splits, shared, private_bytes)

    def _running_cycles(self, read: Footprint, near: Table, far: Table, slow: Table, jumps: Table) -> Table:
        """Of the tiles, with their waits for these lines. The `slow` ones are beyond the third-level cache."""
        model, costs = self.model, self.costs
        each_tile = self.visits[self.whole_tile] * read.lines[self.whole_tile]
        written = np.where(model.is_target, costs.written_line_factor, 1)
        jumps = jumps * np.where(model.is_target, costs.written_jump_factor, 1)
        is_vector = model.is_vector[:, self.plans.tile]
        unmapped = overflow(read.pages.sum(1, keepdims=True), costs.mapped_pages)
        lookups, _ = self._missed(_reused(self.visits * read.pages), unmapped)
        from_near = _Misses(
            near * written * costs.near_line_cycles,
            near * jumps * np.where(is_vector, costs.near_jump_cycles, costs.near_scalar_jump_cycles)
            + lookups * costs.page_lookup_cycles,
            np.minimum(near / each_tile, 1),
        )
        from_far = _Misses(
            written * (far * costs.far_line_cycles + slow * costs.memory_line_cycles),
            jumps * (far * costs.far_jump_cycles + slow * costs.memory_jump_cycles),
            np.minimum(far / each_tile, 1),
        )
        busy = self.plans.busy + self._loop_cycles()
        busy = busy + from_near.stall(busy, costs.near_exposed_share, costs.near_jump_exposed_share)
        return busy + from_far.stall(busy, costs.far_exposed_share, costs.far_jump_exposed_share)

    def _loop_cycles(self) -> Table:
        """Of the reduction's loops, beyond what the tile's estimate has, which takes the longest for the innermost."""
        model, costs = self.model, self.costs
        if not self.whole_tile:
            return np.zeros(1)
        turns = self.turns[: self.whole_tile + 1]
        is_loop = turns[1:] < turns[:-1]
        longest = np.where(model.is_reduced, self.boxes[-1] / self.tile, 1).max(0)
        cycles: Table = np.maximum((turns[1:] * is_loop).sum(0) - turns[0] / longest, 0) * costs.loop_entry_cycles
        if not model.is_bordered.any():
            return cycles
        # Each turn of a loop that moves a border tests where the tile is.
        levels = np.arange(self.whole_tile)[:, None, None]
        has_test = is_loop & ((self.plans.depths == levels) & model.is_bordered[:, self.plans.tile]).any(1)
        tests: Table = (turns[:-1] * has_test).sum(0)
        return cycles + tests * costs.border_test_cycles

    def _block_cycles(self, held: Table) -> Table:
        """`held` is the bytes that a block touches."""
        model, costs, splits = self.model, self.costs, self.plans.splits
        is_across = (model.is_lane & model.is_reduced).any(0)[self.plans.tile]
        vectors = model.nest.count(model.nest.left) / np.where(is_across, 1, model.widths[self.plans.tile])
        fetching = overflow(held, model.cpu.l1_bytes) * costs.near_total_cycles
        fetching = fetching + overflow(held, costs.l2_share * model.cpu.l2_bytes) * costs.far_total_cycles
        carrying = (self.rounds > 1) * self.rounds * vectors * (costs.partial_total_cycles + fetching)
        merging = costs.parallel_loop_cycles + splits * model.limits.total_bytes / LINE_BYTES * costs.merge_line_cycles
        cycles: Table = self.left_blocks * self.rounds * costs.block_cycles + carrying + (splits > 1) * merging
        return cycles

    def _copies(self) -> tuple[Table, Table]:
        """The cycles and the bytes of each operand's copy: for a block, and for the whole nest."""
        model, copy, copied = self.model, self._copy, slice(len(self.model.copied))
        boxes = np.stack([np.maximum(box, self.tile) for box in (self.plans.blocks, model.extents)])
        read, length = model.layouts.touched(boxes, _STRIDED_GAP_BYTES), self._axis_lengths(boxes, 0)
        row = np.where(copy.panel, copy.panel, length)
        cells = read.elements[:, copied] * np.ceil(length / row) * row / length
        read_row = np.maximum(read.elements[:, copied] / read.runs[:, copied], 1)
        return copy_cycles(copy, cells, read_row, row, self.costs), cells * model.cell_bytes

    def _packing(self, fetching: Table, far_lines: Table) -> tuple[Table, Flags, Table]:
        """The cycles of all copies, which are shared, and a worker's bytes.

        `fetching` is the time that reading the operands block by block takes, and `far_lines` is what the tiles would
        fetch of shared copies.
        """
        model, costs, plans, copied = self.model, self.costs, self.plans, slice(len(self.model.copied))
        # A worker keeps its copy until an index of the operand moves on.
        first = np.where(model.is_moved & (self.counts > 1), self.block_depths, np.inf).min(1, keepdims=True)
        times = np.where(self.block_depths >= first, self.counts, 1).prod(1)
        times = np.minimum(times + (costs.typical_workers - 1) * self.is_parallel, self.left_blocks * self.rounds)
        (cycles, whole_cycles), (block_bytes, whole_bytes) = self._copies()
        disorder = 1 + (self._copy.transposed > 0) * costs.transposed_line_penalty
        own = together(times * cycles, fetching * disorder) + times * costs.pack_block_cycles
        lines = self.in_place.lines[-1, copied] * disorder + costs.written_line_factor * whole_bytes / LINE_BYTES
        once = together(whole_cycles, lines * costs.shared_copy_line_cycles) + costs.parallel_loop_cycles
        # A huge copy goes out to memory, and is fetched from there by each block that reads it.
        is_huge = whole_bytes > _HUGE_COPY_BYTES
        once = once + is_huge * (lines + far_lines) * costs.memory_line_cycles
        shared = plans.shared
        if shared is None:
            may_share = self.is_parallel | (model.nest.is_grouped & ~model.is_fresh[copied])
            pays = once + far_lines * costs.far_line_cycles * costs.far_exposed_share < own
            shared = self._packed & may_share & (pays | (block_bytes > model.limits.private_bytes))
            taken = (plans.splits > 1) * plans.splits * model.limits.total_bytes
            for flags, size in zip(shared, whole_bytes, strict=True):
                flags &= taken + size <= model.limits.shared_bytes
                taken = taken + flags * size
        private_bytes = self.totals_bytes + (block_bytes * (self._packed & ~shared)).sum(0)
        return (np.where(shared, once, own) * self._packed).sum(0), shared, private_bytes
