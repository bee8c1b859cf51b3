"""One nest and its plan to loop IR: everything around the register tile, which is `tile.py`'s.

for each chunk, in parallel: for each block of the reduction: pack the operands; for each tile of the block: ...
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tcdsl.arith.affine import coefficients
from tcdsl.arith.integers import ceil_div
from tcdsl.ir.loops.builder import Builder, Offset, fixed, integer, offset_of
from tcdsl.ir.loops.nodes import Address, Buffer, If, Literal, Name, Parallel, Space, Value
from tcdsl.ir.nests.long_sums import carry_type
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.shares import flat_share, leaving, merging, shares_size
from tcdsl.ir.tensor.nodes import rewrite
from tcdsl.ir.types import Type
from tcdsl.lower.layout.flatten import merge_indices
from tcdsl.schedule.common.memory import Memory
from tcdsl.schedule.common.operands import Operand, absorbed_guards, is_fresh, is_update, operands
from tcdsl.schedule.common.reductions import combine
from tcdsl.schedule.cpu.blocking import best_plan, plan_for, whole_plan
from tcdsl.schedule.cpu.packing import Pack, block_number, pack, tile_number
from tcdsl.schedule.cpu.plan import CpuPlan
from tcdsl.schedule.cpu.tile import TileWriter, tile_loop
from tcdsl.schedule.cpu.tiling import best_tiles
from tcdsl.schedule.machines import Cpu
from tcdsl.support.thresholds import Thresholds

_MAX_OVERLAP = 0.02
_SPLIT = "@split"

Position = Mapping[str, Offset]


@dataclass(frozen=True)
class CpuContext:
    code: Builder
    memory: Memory
    cpu: Cpu
    thresholds: Thresholds


def write_nest(
    context: CpuContext, nest: FlatNest, plan: CpuPlan, exact: FlatNest | None = None, spoiled: Address | None = None
) -> None:
    """Write a nest that is in no group, with its chunks spread over the workers.

    `exact` is what the nest stands for, if the two can differ where totals are not finite.
    `spoiled` is the flag of another nest, which this one finishes.
    """
    writer = NestWriter(context, nest, plan, exact, spoiled)
    writer.write(lambda: parallel(context.code, plan.chunks(nest), writer.declare_keys, writer.write_chunk))
    writer.release()


def write_inside(context: CpuContext, nest: FlatNest, plan: CpuPlan, outer: Position) -> None:
    """Write a nest for one worker. `outer` binds the variables of the enclosing loops."""
    writer = NestWriter(context, nest, plan)
    writer.declare_keys()
    writer.write_turn(outer)
    writer.release()


def parallel(code: Builder, chunks: int, setup: Callable[[], object], body: Callable[[Offset], object]) -> None:
    if chunks == 1:
        setup()
        body(fixed(0))
        return
    with code.worker() as once:
        setup()
        with code.scope() as each:
            chunk = code.name("chunk", Type.INT64, span=(0, chunks - 1))
            body(offset_of(chunk))
    code.emit(Parallel(chunk, chunks, tuple(once), tuple(each)))


def _split(nest: FlatNest, plan: CpuPlan, buffer: Buffer) -> tuple[FlatNest, FlatNest]:
    """A nest that leaves each share of the reduction in `buffer`, and one that merges the shares."""
    order = sorted((index for index in plan.order if index in nest.left), key=lambda index: index == plan.tile.lane)
    share = flat_share(nest, buffer.name, _SPLIT, order)
    merge = merging(nest, share, {_SPLIT: plan.splits}, {index: nest.extents[index] for index in order})
    return leaving(nest, share), merge_indices(merge)


class NestWriter:
    """Making one takes the nest's scratch memory and writes the copies that all workers share."""

    def __init__(
        self,
        context: CpuContext,
        nest: FlatNest,
        plan: CpuPlan,
        exact: FlatNest | None = None,
        spoiled: Address | None = None,
    ) -> None:
        self.context, self.code, self.plan = context, context.code, plan
        self.scratch: list[str] = []
        self.keys: list[Name] = []  # for each private copy, the number of the block that it holds
        sources = [source for source in operands(nest, nest.value, nest.condition) if source.expr in plan.tile.packed]
        packs = [self._pack(nest, source) for source in sources]
        self.packs = [packed for packed in packs if packed.source.expr not in plan.shared]
        copies = {packed.source.expr: packed.element for packed in packs}
        value, condition = (rewrite(expr, lambda node: copies.get(node, node)) for expr in (nest.value, nest.condition))
        self.nest = replace(nest, value=value, condition=condition)
        self.merge = None
        name, type = nest.written, nest.value.type.stored
        if plan.splits > 1:
            size = shares_size(nest, plan.splits)
            self.nest, self.merge = _split(self.nest, plan, self._allocate(name, type, size, Space.WORKSPACE))
        absorbed = {
            source.expr: [g for g in absorbed_guards(nest, source) if coefficients(g).keys() & plan.tile.sizes.keys()]
            for source in sources
        }
        guards = [guard for own in absorbed.values() for guard in own]
        self.tiles = TileWriter(
            self.code, context.memory.buffers, self.nest, plan.tile, plan.order, guards, context.thresholds
        )
        self.partials: Buffer | None = None  # the totals of a block, between blocks of the reduction
        if (rounds := ceil_div(plan.reduction_blocks(nest), plan.splits)) > 1:
            carried = carry_type(nest, rounds, context.thresholds)
            self.partials = self._allocate(name, carried, self._block_totals(), Space.PRIVATE)
        self.spoiled = spoiled
        self.exact: FlatNest | None = None  # what runs after all, once `spoiled` is set
        has_zeros = type.is_float and any(own and expr is not nest.value for expr, own in absorbed.items())
        if not spoiled and (exact or has_zeros or nest.estimate):
            self.exact = (exact or nest).as_written()
            space = Space.PRIVATE if nest.is_grouped else Space.WORKSPACE
            self.spoiled = Address(self._allocate("spoiled", Type.INT32, 1, space), integer(0))
        # An Estimate is checked where it is stored, which for a split nest is in the merge.
        self.checks_totals = self.exact is not None and nest.estimate is None

    def _allocate(self, like: str, type: Type, size: int, space: Space) -> Buffer:
        self.scratch.append(self.context.memory.new_name(like))
        return self.context.memory.allocate(self.scratch[-1], type, size, space)

    def release(self) -> None:
        self.context.memory.release(*self.scratch)

    def _pack(self, nest: FlatNest, source: Operand) -> Pack:
        memory, cpu = self.context.memory, self.context.cpu
        self.scratch.append(memory.new_name(source.element.array))
        packed = pack(nest, self.plan, source, self.scratch[-1])
        is_shared = source.expr in self.plan.shared
        memory.allocate(
            self.scratch[-1], source.expr.type, packed.size, Space.WORKSPACE if is_shared else Space.PRIVATE
        )
        if is_shared:
            tile = best_tiles(packed.copy, cpu, may_pack=False)[0]
            write_nest(self.context, packed.copy, plan_for(packed.copy, tile, cpu))
        return packed

    def _tile_vectors(self) -> int:
        tile = self.plan.tile
        return math.prod(n for i, n in tile.sizes.items() if i not in self.nest.reduced or i == tile.lane)

    def _block_totals(self) -> int:
        tiles = math.prod(ceil_div(self.plan.blocks[index], self.plan.tile.size(index)) for index in self.nest.left)
        return tiles * self._tile_vectors()

    def declare_keys(self) -> None:
        self.keys = [self.code.declare("packed", integer(-1)) for _ in self.packs]

    def write(self, write_chunks: Callable[[], None], outer: Position | None = None) -> None:
        """The chunks, and what has to follow them."""
        code, context, nest = self.code, self.context, self.exact
        if nest and self.spoiled:
            code.store(self.spoiled, Literal(0, Type.INT32))
        write_chunks()
        if self.merge:
            unsplit = replace(best_plan(self.merge, context.cpu), splits=1)  # its own index is the split's
            write_nest(context, self.merge, unsplit, spoiled=self.spoiled)
        if nest and self.spoiled:
            # A padding zero may have met an infinity or missed one, or moved factors may have left the floats'
            # range. Only then is the nest run again, as it was written.
            exact = plan_for(nest, best_tiles(nest, context.cpu, may_pack=False, is_small=True)[0], context.cpu)
            code.branch(
                code.op("!=", code.load(self.spoiled), Literal(0, Type.INT32)),
                lambda: (
                    write_nest(context, nest, exact) if outer is None else write_inside(context, nest, exact, outer)
                ),
            )

    def write_turn(self, outer: Position) -> None:
        """All the chunks for one value of the enclosing loops' variables."""
        code, nest = self.code, self.nest
        for packed, key in zip(self.packs, self.keys, strict=True):
            if is_fresh(nest, packed.source):
                code.assign(key, integer(-1))

        def write_chunks() -> None:
            count = self.plan.chunks(nest) // math.prod(nest.extents[index] for index in nest.group_indices)
            with code.loop("chunk", fixed(0), fixed(count)) as chunk:
                self.write_chunk(chunk, outer)

        self.write(write_chunks, outer)

    def write_chunk(self, chunk: Offset, outer: Position | None = None) -> None:
        code, nest, plan, outer = self.code, self.nest, self.plan, outer or {}
        left = [index for index in plan.block_order if index not in nest.group_indices]
        split, *numbers = code.digits(chunk, [plan.splits, *(plan.count(nest, index) for index in left)])
        reduced = [index for index in plan.order if index in nest.reduced]
        rounds = plan.reduction_blocks(nest)
        first, stop = code.divide(split * rounds, plan.splits), code.divide((split + 1) * rounds, plan.splits)
        with code.loop("block", first, stop) as number:
            numbers += code.digits(number, [plan.count(nest, index) for index in reduced])
            blocks = {index: outer[index] for index in nest.group_indices}
            blocks.update(zip([*left, *reduced], numbers, strict=True))
            origin = {**outer, _SPLIT: split, **{block_number(index): value for index, value in blocks.items()}}
            for packed, key in zip(self.packs, self.keys, strict=True):
                self._fill(packed, key, origin)
            spans = {}
            for index, value in blocks.items():
                start = value * plan.blocks[index]
                spans[index] = (start, code.minimum(start + plan.blocks[index], fixed(nest.extents[index])))
            slot = code.declare("slot", integer(0)) if self.partials else None

            def tile(origin: Position, sizes: Mapping[str, int]) -> None:
                totals = self.tiles.totals(origin, sizes, spans)
                if self.checks_totals:
                    self._spoil(self.tiles.is_not_finite(totals.values()))

                def finish(totals: Mapping[tuple[int, ...], Value]) -> None:
                    self._spoil(self.tiles.finish(origin, sizes, totals))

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
            wanted = wanted * (last + 1) + origin[name]

        def copy() -> None:
            tile = best_tiles(packed.copy, cpu, packed.outer, may_pack=False)[0]
            write_inside(self.context, packed.copy, whole_plan(packed.copy, tile), origin)
            code.assign(key, code.scalar(wanted))

        code.branch(code.op("==", code.pin(key), code.scalar(wanted)), lambda: None, copy)

    def _tile_loops(
        self,
        indices: Sequence[str],
        origin: Position,
        sizes: Mapping[str, int],
        spans: Mapping[str, tuple[Offset, Offset]],
        body: Callable[[Position, Mapping[str, int]], None],
    ) -> None:
        if not indices:
            body(origin, sizes)
            return
        index, size = indices[0], self.plan.tile.size(indices[0])

        def inner(start: Offset, count: int) -> None:
            at = {**origin, index: start, tile_number(index): self.code.divide(start, size)}
            self._tile_loops(indices[1:], at, {**sizes, index: count} if size > 1 else sizes, spans, body)

        extent = self.nest.extents[index]
        if self._may_overlap(index):
            with self.code.loop(index, fixed(0), fixed(ceil_div(extent, size))) as number:
                inner(self.code.minimum(number * size, fixed(extent - size)), size)
        else:
            tile_loop(self.code, index, *spans[index], extent, size, inner)

    def _may_overlap(self, index: str) -> bool:
        """Whether the last tile should redo a few points of the one before, rather than have code of its own."""
        extent, tile = self.nest.extents[index], self.plan.tile
        is_small = 0 < -extent % tile.size(index) <= _MAX_OVERLAP * extent
        return is_small and index != tile.lane and self.plan.blocks[index] >= extent and not is_update(self.nest)

    def _carry(
        self,
        slot: Name,
        totals: Mapping[tuple[int, ...], Value],
        is_first: Value,
        is_last: Value,
        finish: Callable[[Mapping[tuple[int, ...], Value]], None],
    ) -> None:
        """Add this block's totals to the earlier blocks', and finish the tile after the last."""
        code, buffer, reduction, width = self.code, self.partials, self.nest.reduction, self.plan.tile.width
        assert buffer is not None and reduction is not None
        start = offset_of(code.pin(slot))
        code.assign(slot, code.scalar(start + self._tile_vectors()))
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

        code.emit(If(is_first, code.block(begin, isolated=True), code.block(add, isolated=True)))
        code.branch(
            is_last,
            lambda: finish({k: code.cast(code.load(cells[k], width), v.type) for k, v in totals.items()}),
        )
