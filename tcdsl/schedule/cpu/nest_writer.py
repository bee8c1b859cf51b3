"""One nest and its plan to loop IR: everything around the register tile, which is `tile.py`'s.

for each chunk, in parallel: for each block of the reduction: pack the operands; for each tile of the block: ...
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith.affine import Affine, coefficients, expr_of, factored, form_of, slopes
from tcdsl.arith.extents import Extent, Size, most, pieces, volume
from tcdsl.arith.integers import ceil_div
from tcdsl.ir.loops.builder import Builder, Offset, fixed, integer, offset_of
from tcdsl.ir.loops.nodes import Address, Buffer, Fail, If, Literal, Name, Parallel, Space, Value
from tcdsl.ir.nests.long_sums import carry_type
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.shares import flat_share, leaving, merging, shares_size
from tcdsl.ir.nests.shifts import taps_of
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Expr, rewrite
from tcdsl.ir.types import Type
from tcdsl.lower.layout.flatten import merge_indices
from tcdsl.schedule.common.memory import Memory
from tcdsl.schedule.common.operands import Operand, absorbed_guards, is_fresh, is_update, operands
from tcdsl.schedule.common.reductions import combine
from tcdsl.schedule.cpu.blocks import Blocks
from tcdsl.schedule.cpu.packing import Pack, block_number, pack, tile_number
from tcdsl.schedule.cpu.padding import Exact, looking_at
from tcdsl.schedule.cpu.plan import CpuPlan
from tcdsl.schedule.cpu.planning import default_plan, one_block_plan, unpacked_plan
from tcdsl.schedule.cpu.ragged import LeftRanges
from tcdsl.schedule.cpu.tile import TileWriter
from tcdsl.schedule.cpu.tile_loops import Ladder, Tail, rungs, tile_loop
from tcdsl.schedule.cpu.tile_points import may_overlap
from tcdsl.schedule.cpu.tile_store import TileStore
from tcdsl.schedule.cpu.walks import far_walks
from tcdsl.schedule.machines import Cpu
from tcdsl.support.thresholds import Thresholds

_MAX_OVERLAP = 0.02
_MAX_WRITTEN_TAPS = 64  # a cubic in three dimensions; in five, writing out all took 7 s to compile
_SPLIT = "@split"

Position = Mapping[str, Offset]
Totals = Mapping[tuple[int, ...], Value]


@dataclass(frozen=True)
class CpuContext:
    code: Builder
    memory: Memory
    cpu: Cpu
    thresholds: Thresholds
    rerun_site: int | None  # if given, a nest outside a group that has to run again fails with this instead


def write_nest(
    context: CpuContext, nest: FlatNest, plan: CpuPlan, exact: Exact | None = None, spoiled: Address | None = None
) -> None:
    """Write a nest that is in no group, with its chunks spread over the workers.

    `exact` is what the nest stands for, if the two can differ where totals are not finite.
    `spoiled` is the flag of another nest, which this one finishes.
    """
    writer = NestWriter(context, nest, plan, exact, spoiled)
    writer.write(lambda: parallel(context.code, writer.blocks.chunks(), writer.declare_keys, writer.write_chunk))
    writer.release()


def write_inside(context: CpuContext, nest: FlatNest, plan: CpuPlan, outer: Position) -> None:
    """Write a nest for one worker. `outer` binds the variables of the enclosing loops."""
    writer = NestWriter(context, nest, plan)
    writer.declare_keys()
    writer.write_turn(outer)
    writer.release()


def parallel(code: Builder, chunks: Extent, setup: Callable[[], object], body: Callable[[Offset], object]) -> None:
    if chunks == 1:
        setup()
        body(fixed(0))
        return
    with code.worker() as once:
        setup()
        with code.scope() as each:
            chunk = code.name("chunk", Type.INT64, span=(0, most(chunks) - 1))
            body(offset_of(chunk))
    code.branch(
        code.non_negative(fixed(chunks - 1)), lambda: code.emit(Parallel(chunk, chunks, tuple(once), tuple(each)))
    )


def _split(nest: FlatNest, plan: CpuPlan, splits: Extent, buffer: Buffer) -> tuple[FlatNest, FlatNest]:
    """A nest that leaves each share of the reduction in `buffer`, and one that merges the shares."""
    order = sorted((index for index in plan.order if index in nest.left), key=lambda index: index == plan.tile.lane)
    share = flat_share(nest, buffer.name, _SPLIT, order)
    merge = merging(nest, share, {_SPLIT: splits}, {index: nest.extents[index] for index in order})
    return leaving(nest, share), merge_indices(merge)


class NestWriter:
    """Making one takes the nest's scratch memory and writes the copies that all workers share."""

    def __init__(
        self,
        context: CpuContext,
        nest: FlatNest,
        plan: CpuPlan,
        exact: Exact | None = None,
        spoiled: Address | None = None,
    ) -> None:
        self.context, self.code, self.plan = context, context.code, plan
        self.blocks = blocks = Blocks(nest, plan)
        self.scratch: list[str] = []
        self.keys: list[Name] = []  # for each private copy, the number of the block that it holds
        sources = [source for source in operands(nest, nest.value, nest.condition) if source.expr in plan.tile.packed]
        packs = [self._pack(nest, source) for source in sources]
        self.panelled = {packed.panel_index for packed in packs}
        self.packs = [packed for packed in packs if packed.source.expr not in plan.shared]
        copies = {packed.source.expr: packed.element for packed in packs}
        value, condition = (rewrite(expr, lambda node: copies.get(node, node)) for expr in (nest.value, nest.condition))
        self.ranges = LeftRanges(nest, plan)
        self.nest = replace(nest, value=value, condition=condition, guards=self.ranges.remaining_guards)
        self.merge = None
        name, type = nest.written, nest.value.type.stored
        if blocks.splits != 1:
            shares = self._allocate(name, type, shares_size(nest, blocks.splits), Space.WORKSPACE)
            self.nest, self.merge = _split(self.nest, plan, blocks.splits, shares)
        absorbed = {
            source.expr: [g for g in absorbed_guards(nest, source) if coefficients(g).keys() & plan.tile.sizes.keys()]
            for source in sources
        }
        guards = [guard for own in absorbed.values() for guard in own]
        self.tiles = TileWriter(
            self.code, context.memory.buffers, self.nest, plan.tile, plan.order, guards, context.thresholds
        )
        self.tiles.walks = far_walks(nest, plan, context.cpu)
        self.tiles.padded = frozenset(packed.element.array for packed in packs if packed.has_whole_vectors)
        self.store = TileStore(self.code, context.memory.buffers, self.nest, plan.tile)
        self.partials: Buffer | None = None  # the totals of a block, between blocks of the reduction
        if (rounds := ceil_div(most(blocks.rounds), plan.splits)) > 1:
            carried = carry_type(nest, rounds, context.thresholds)
            self.partials = self._allocate(name, carried, self._block_totals(), Space.PRIVATE)
        self.each_tile: Callable[[], None] | None = None  # writes prefetches
        self.spoiled = spoiled
        self.exact: Exact | None = None  # what runs after all, once `spoiled` is set
        has_zeros = type.is_float and any(own and expr is not nest.value for expr, own in absorbed.items())
        if not spoiled and (exact or has_zeros or nest.estimate):
            self.exact = replace(exact, nest=exact.nest.as_written()) if exact else Exact(nest.as_written())
            space = Space.PRIVATE if nest.is_grouped else Space.WORKSPACE
            self.spoiled = Address(self._allocate("spoiled", Type.INT32, 1, space), integer(0))
        # An Estimate is checked where it is stored, which for a split nest is in the merge.
        self.checks_totals = self.exact is not None and nest.estimate is None

    def _allocate(self, like: str, type: Type, size: Extent, space: Space) -> Buffer:
        self.scratch.append(self.context.memory.new_name(like))
        return self.context.memory.allocate(self.scratch[-1], type, size, space)

    def release(self) -> None:
        self.context.memory.release(*self.scratch)

    def _pack(self, nest: FlatNest, source: Operand) -> Pack:
        memory, cpu = self.context.memory, self.context.cpu
        self.scratch.append(memory.new_name(source.element.array))
        packed = pack(self.blocks, source, self.scratch[-1])
        is_shared = source.expr in self.plan.shared
        memory.allocate(
            self.scratch[-1], source.expr.type, packed.size, Space.WORKSPACE if is_shared else Space.PRIVATE
        )
        if is_shared:
            plan = unpacked_plan(packed.copy, cpu)
            self.code.branch(self._has_points(nest.extents), lambda: write_nest(self.context, packed.copy, plan))
        return packed

    def _has_points(self, indices: Iterable[str]) -> Value:
        return self.code.both(*(self.code.non_negative(fixed(self.blocks.nest.extents[i] - 1)) for i in indices))

    def _tile_vectors(self) -> int:
        tile = self.plan.tile
        return math.prod(n for i, n in tile.sizes.items() if i not in self.nest.reduced or i == tile.lane)

    def _block_totals(self) -> Extent:
        """The rungs of a run-time extent's ladder may together take up two more tiles."""
        nest, tile = self.nest, self.plan.tile
        spare = {index: 2 * (isinstance(nest.extents[index], Size) and tile.size(index) > 1) for index in nest.left}
        return self._tile_vectors() * volume(pieces(self.blocks.room(i), tile.size(i)) + spare[i] for i in nest.left)

    def declare_keys(self) -> None:
        self.keys = [self.code.declare("packed", integer(-1)) for _ in self.packs]

    def write(self, write_chunks: Callable[[], None], outer: Position | None = None) -> None:
        """The chunks, and what has to follow them."""
        self.code.branch(
            self._has_points(i for i in self.nest.left if i not in (outer or ())),
            lambda: self._write(write_chunks, outer),
        )

    def _write(self, write_chunks: Callable[[], None], outer: Position | None) -> None:
        code, context, exact = self.code, self.context, self.exact
        if exact and self.spoiled:
            holds = code.both(*(code.non_negative(fixed(condition)) for condition in exact.conditions))
            code.store(self.spoiled, code.select(holds, Literal(0, Type.INT32), Literal(1, Type.INT32)))
        if exact and exact.unseen:
            self._look_at(exact.unseen, exact.nest)
        write_chunks()
        if self.merge:
            unsplit = replace(default_plan(self.merge, context.cpu), splits=1)  # its own index is the split's
            write_nest(context, self.merge, unsplit, spoiled=self.spoiled)
        if exact and self.spoiled:
            # A padding zero may have met an infinity or missed one, or moved factors may have left the floats'
            # range. Only then is the nest run again, as it was written.
            is_spoiled = code.op("!=", code.load(self.spoiled), Literal(0, Type.INT32))
            code.branch(is_spoiled, lambda: self._rerun(exact.nest, outer))

    def _look_at(self, factor: Expr, nest: FlatNest) -> None:
        total = self._allocate("unseen", factor.type, 1, Space.WORKSPACE)
        look = looking_at(factor, nest, Element(total.name, expr_of(Affine()), (), None, factor.type))
        write_nest(self.context, look, unpacked_plan(look, self.context.cpu))
        self._spoil(self.code.op("isnan", self.code.load(Address(total, integer(0)))))

    def _rerun(self, nest: FlatNest, outer: Position | None) -> None:
        context = self.context
        if outer is not None:
            write_inside(context, nest, unpacked_plan(nest, context.cpu, is_small=True), outer)
        elif context.rerun_site is None:
            write_nest(context, nest, unpacked_plan(nest, context.cpu, is_small=True))
        else:
            self.code.emit(Fail(context.rerun_site, ()))

    def write_turn(self, outer: Position) -> None:
        """All the chunks for one value of the enclosing loops' variables."""
        code, nest = self.code, self.nest
        for packed, key in zip(self.packs, self.keys, strict=True):
            if is_fresh(nest, packed.source):
                code.assign(key, integer(-1))

        def write_chunks() -> None:
            with code.loop("chunk", fixed(0), fixed(self.blocks.chunks(besides=nest.group_indices))) as chunk:
                self.write_chunk(chunk, outer)

        self.write(write_chunks, outer)

    def write_chunk(self, chunk: Offset, outer: Position | None = None) -> None:
        code, nest, plan, blocks, outer = self.code, self.nest, self.plan, self.blocks, outer or {}
        left = [index for index in plan.block_order if index not in nest.group_indices]
        split, *numbers = code.digits(chunk, [blocks.splits, *(blocks.counts[index] for index in left)])
        reduced = [index for index in plan.order if index in nest.reduced]
        first, stop = (code.divide(code.times(end, blocks.rounds), blocks.splits) for end in (split, split + 1))
        with code.loop("block", first, stop) as number:
            numbers += code.digits(number, [blocks.counts[index] for index in reduced])
            places = {index: outer[index] for index in nest.group_indices}
            places |= {
                i: code.times(value, blocks.steps(i)) for i, value in zip([*left, *reduced], numbers, strict=True)
            }
            origin = {**outer, _SPLIT: split, **{block_number(index): value for index, value in places.items()}}
            for packed, key in zip(self.packs, self.keys, strict=True):
                code.branch(self._has_points(reduced), functools.partial(self._fill, packed, key, origin))
            spans = {}
            for index, value in places.items():
                start = value * blocks.units[index]
                spans[index] = (start, code.minimum(start + blocks.size(index), fixed(nest.extents[index])))
            slot = code.declare("slot", integer(0)) if self.partials else None

            def tile(origin: Position, sizes: Mapping[str, int], lane_stop: Offset | None) -> None:
                if self.each_tile:
                    self.each_tile()
                if nest.tile and nest.reduction is None:
                    self.tiles.store_each(origin, sizes, lane_stop)
                    return
                totals = self.tiles.totals(
                    origin, sizes, spans, None if self._lane_tail is Tail.STICK_OUT else lane_stop
                )
                if self.checks_totals:
                    self._spoil(self.store.is_not_finite(totals.values()))

                def finish(totals: Totals) -> None:
                    self.store.write(origin, sizes, totals, lane_stop, self._spoil)

                if slot is None:
                    finish(totals)
                else:
                    self._carry(
                        slot, totals, code.non_negative(first - number), code.non_negative(number + 1 - stop), finish
                    )

            with code.writing_only(nest.written):
                self._tile_loops([index for index in plan.order if index not in nest.reduced], origin, {}, spans, tile)

    def _spoil(self, condition: Value) -> None:
        if spoiled := self.spoiled:
            self.code.branch(condition, lambda: self.code.store(spoiled, Literal(1, Type.INT32)))

    def _fill(self, packed: Pack, key: Name, origin: Position) -> None:
        code, cpu = self.code, self.context.cpu
        wanted = fixed(0)
        for name, (_, last) in packed.outer.items():
            wanted = code.times(wanted, last + 1) + origin[name]

        def copy() -> None:
            write_inside(self.context, packed.copy, one_block_plan(packed.copy, cpu, packed.outer), origin)
            code.assign(key, code.scalar(wanted))

        code.branch(code.op("==", code.pin(key), code.scalar(wanted)), lambda: None, copy)

    def _tile_loops(
        self,
        indices: Sequence[str],
        origin: Position,
        sizes: Mapping[str, int],
        spans: Mapping[str, tuple[Offset, Offset]],
        body: Callable[[Position, Mapping[str, int], Offset | None], None],
        lane_stop: Offset | None = None,
    ) -> None:
        if not indices:
            body(origin, sizes, lane_stop)
            return
        code, tile, index = self.code, self.plan.tile, indices[0]
        size, extent = tile.size(index), self.nest.extents[index]

        def inner(start: Offset, count: int, stop: Offset | None = None) -> None:
            at = {**origin, index: start, tile_number(index): code.divide(start, size)}
            own = {**sizes, index: count} if size > 1 else sizes
            self._tile_loops(indices[1:], at, own, spans, body, stop or lane_stop)

        if index in self.nest.ragged:
            spans = {**spans, index: self.ranges.span(code, self.context.memory.buffers, origin, sizes, index)}
        is_fixed = not self.nest.varies(index)
        taps = self._scattered_taps
        if index in taps and all(i in taps or self.plan.blocks[i] <= tile.size(i) for i in indices):
            for tap in range(most(extent)):
                inner(fixed(tap), 1)
        elif is_fixed and self._should_overlap(index, most(extent)):
            with code.loop(index, fixed(0), fixed(pieces(extent, size))) as number:
                inner(code.minimum(number * size, fixed(extent - size)), size)
        elif is_fixed and index == tile.lane:
            tile_loop(
                code, index, *spans[index], most(extent), size, inner, self._shortest_tail, self.tiles.inside_lanes
            )
        elif is_fixed:
            tile_loop(code, index, *spans[index], most(extent), size, inner)
        elif index in self.nest.group_indices or self._is_one_scattered_row(index):
            inner(spans[index][0], 1)
        elif size == 1:
            with code.loop(index, *spans[index]) as start:
                inner(start, 1)
        else:
            unit = tile.width if index == tile.lane else 1
            tail = self._lane_tail if index == tile.lane else Tail.NOTHING if is_update(self.nest) else Tail.OVERLAP
            # Corners are few, so the lower rungs of one ladder get only short ladders inside them.
            is_corner = any(n < tile.size(i) and self.nest.varies(i) for i, n in sizes.items())
            limits = [] if tail is Tail.STICK_OUT else self.tiles.fences(origin, index)
            Ladder(index, [size] if is_corner else rungs(size, unit, tail), unit, tail, limits).write(
                code, *spans[index], inner
            )

    def _is_one_scattered_row(self, index: str) -> bool:
        """A chunk of one row needs no loop, which in a scatter would be the innermost."""
        is_free = bool(self.nest.ordered) and index in self.nest.free and not self.nest.ragged
        return is_free and self.blocks.size(index) == 1 and self.plan.tile.size(index) == 1

    @functools.cached_property
    def _scattered_taps(self) -> frozenset[str]:
        """A scatter's steps through neighbours. Written out, they share their loads, tests and addresses."""
        nest = self.nest
        subscripts = (factored(atom)[1] for atom in form_of(nest.target.offset).terms)
        taps = taps_of(subscripts, nest).intersection(nest.ordered)
        whole = [index for index in self.plan.order if index in taps and self.plan.blocks[index] >= nest.count([index])]
        while nest.count(whole) > _MAX_WRITTEN_TAPS:
            del whole[0]
        return frozenset(whole)

    @functools.cached_property
    def _lane_tail(self) -> Tail:
        """A copy that is laid out tile by tile, as *panels*, is padded to whole ones, but fixes where they start."""
        nest, lane = self.nest, self.plan.tile.lane or ""
        read = operands(nest, nest.value, nest.condition, *map(expr_of, nest.data_guards))
        along = [slopes(form_of(source.element.offset)) for source in read if lane in source.indices]
        are_panels = [tile_number(lane) in own for own in along]  # a gather by a panel's values is none itself
        if any(are_panels):
            return Tail.STICK_OUT if all(are_panels) and isinstance(nest.extents[lane], Size) else Tail.NOTHING
        return Tail.NOTHING if is_update(nest) else Tail.OVERLAP

    @property
    def _shortest_tail(self) -> int:
        """A last tile of less than a vector moves back to fill one, if that keeps it inside its block."""
        tile = self.plan.tile
        extent, block = most(self.nest.extents[tile.lane or ""]), self.plan.blocks[tile.lane or ""]
        has_room = (extent - 1) % block + 1 >= tile.width
        return tile.width if has_room and self._lane_tail is Tail.OVERLAP and may_overlap(self.nest, tile) else 1

    def _should_overlap(self, index: str, extent: int) -> bool:
        """Whether the last tile should redo a few points of the one before, rather than have code of its own."""
        tile = self.plan.tile
        is_small = 0 < -extent % tile.size(index) <= _MAX_OVERLAP * extent
        may_move = index != tile.lane and index not in self.panelled
        return is_small and may_move and self.plan.blocks[index] >= extent and not is_update(self.nest)

    def _carry(
        self,
        slot: Name,
        totals: Totals,
        is_first: Value,
        is_last: Value,
        finish: Callable[[Totals], None],
    ) -> None:
        """Add this block's totals to the earlier blocks', and finish the tile after the last."""
        code, buffer, reduction, width = self.code, self.partials, self.nest.reduction, self.plan.tile.width
        assert buffer is not None and reduction is not None
        start = offset_of(code.pin(slot))
        is_laddered = any(isinstance(self.nest.extents[index], Size) for index in self.nest.left)
        code.assign(slot, code.scalar(start + (len(totals) * width if is_laddered else self._tile_vectors())))
        cells = {key: code.address(buffer, start + number * width) for number, key in enumerate(totals)}

        def begin() -> None:
            for key, value in totals.items():
                code.store(cells[key], code.cast(value, buffer.type))

        def add() -> None:
            for key, value in totals.items():
                code.store(
                    cells[key],
                    combine(code, reduction, code.load(cells[key], width), code.cast(value, buffer.type)),
                )

        def keep() -> None:
            code.emit(If(is_first, code.block(begin, isolated=True), code.block(add, isolated=True)))

        def kept() -> Totals:
            return {key: code.cast(code.load(cells[key], width), value.type) for key, value in totals.items()}

        if isinstance(self.blocks.rounds, int):
            keep()
            code.branch(is_last, lambda: finish(kept()))
            return
        # At most sizes there may be only one block, whose totals need not go through memory.
        results = {key: code.declare("total", value) for key, value in totals.items()}

        def fetch() -> None:
            for key, value in kept().items():
                code.assign(results[key], value)

        def through_memory() -> None:
            keep()
            code.branch(is_last, fetch)

        code.branch(code.op("not", code.both(is_first, is_last)), through_memory)
        code.branch(is_last, lambda: finish({key: code.pin(result) for key, result in results.items()}))
