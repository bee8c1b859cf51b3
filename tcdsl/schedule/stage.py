"""One planned nest to loop IR: chunks for the threads, blocks, packed copies, and the loops over tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tcdsl.ir.affine import coefficients, expr_of, total, variable
from tcdsl.ir.nest import Element, Nest, Total
from tcdsl.ir.nodes import Reduction, rewrite
from tcdsl.ir.types import Type
from tcdsl.passes.flatten import merge_indices
from tcdsl.schedule.blocking import best_plan, plan_for, whole_plan
from tcdsl.schedule.builder import Builder, Offset, fixed, integer, offset_of
from tcdsl.schedule.evaluate import machine_type
from tcdsl.schedule.loops import Address, Buffer, If, Literal, Name, Parallel, Space, Value
from tcdsl.schedule.memory import Memory
from tcdsl.schedule.operands import absorbed_guards, operands
from tcdsl.schedule.packing import Pack, block_number, pack, tile_number
from tcdsl.schedule.plan import Plan
from tcdsl.schedule.target import Cpu
from tcdsl.schedule.tile import TileWriter, combine, tile_loop
from tcdsl.schedule.tiling import best_tiles

_SPLIT = "@split"
_MAX_NARROW_BLOCKS = 16  # a float32 sum of more blocks than this is carried in float64

Origin = Mapping[str, Offset]


@dataclass(frozen=True)
class Context:
    code: Builder
    memory: Memory
    cpu: Cpu


def write_nest(context: Context, nest: Nest, plan: Plan, outer: Origin | None = None) -> None:
    """Write all that a nest needs. `outer` binds the variables of enclosing loops."""
    code, memory, cpu = context.code, context.memory, context.cpu
    scratch: list[str] = []

    def allocate(name: str, type: Type, size: int, space: Space) -> Buffer:
        scratch.append(name)
        return memory.allocate(name, type, size, space)

    assert isinstance(nest.target, Element)
    packs, absorbed, may_spoil = [], [], False
    for source in operands(nest, nest.value, nest.condition):
        if source.expr in plan.tile.packed:
            packed = pack(nest, plan, source, memory.new_name(source.element.array))
            is_shared = source.expr in plan.shared
            allocate(
                packed.element.array,
                source.expr.type,
                packed.size,
                Space.WORKSPACE if is_shared else Space.PRIVATE,
            )
            if is_shared:
                write_nest(
                    context,
                    packed.copy,
                    plan_for(packed.copy, best_tiles(packed.copy, cpu, may_pack=False)[0], cpu),
                )
            packs.append(packed)
            guards = [
                g for g in absorbed_guards(nest, source) if not coefficients(g).keys().isdisjoint(plan.tile.sizes)
            ]
            absorbed += guards
            may_spoil |= bool(guards) and nest.value.type.is_float and nest.value is not source.expr
    copies = {packed.source.expr: packed.element for packed in packs}
    value, condition = (rewrite(expr, lambda node: copies.get(node, node)) for expr in (nest.value, nest.condition))
    main = replace(nest, value=value, condition=condition)
    merge = None
    if plan.splits > 1:
        size = plan.splits * math.prod(nest.extents[index] for index in nest.left)
        main, merge = _split(
            main,
            plan,
            allocate(memory.new_name(nest.target.array), machine_type(nest.value.type), size, Space.WORKSPACE),
        )
    stage = _Stage(context, main, plan, TileWriter(code, memory.buffers, main, plan.tile, plan.order, absorbed))
    stage.packs = [packed for packed in packs if packed.source.expr not in plan.shared]
    if (rounds := -(-plan.reduction_blocks(nest) // plan.splits)) > 1:
        is_long = rounds > _MAX_NARROW_BLOCKS and nest.reduction is Reduction.SUM and nest.value.type.is_float
        type = Type.FLOAT64 if is_long else machine_type(nest.value.type)
        stage.partials = allocate(memory.new_name(nest.target.array), type, stage.block_totals(), Space.PRIVATE)
    if may_spoil:
        stage.spoiled = Address(allocate(memory.new_name("spoiled"), Type.INT32, 1, Space.WORKSPACE), integer(0))
        code.store(stage.spoiled, Literal(0, Type.INT32))
    stage.write(outer or {})
    if merge:
        write_nest(context, merge, best_plan(merge, cpu))
    if stage.spoiled:
        # A padding zero may have met an infinity. Only then is the nest run again, with masks.
        exact = plan_for(nest, best_tiles(nest, cpu, may_pack=False, max_accumulators=2)[0], cpu)
        is_spoiled = code.op("!=", code.load(stage.spoiled), Literal(0, Type.INT32))
        code.branch(is_spoiled, lambda: write_nest(context, nest, exact))
    memory.release(*scratch)


def _split(nest: Nest, plan: Plan, buffer: Buffer) -> tuple[Nest, Nest]:
    """A nest that leaves each share of the reduction in `buffer`, and one that merges the shares in order."""
    order = sorted(
        (index for index in plan.order if index not in nest.reduced),
        key=lambda index: index == plan.tile.lane,
    )
    extents = {_SPLIT: plan.splits, **{index: nest.extents[index] for index in order}}
    sizes = list(extents.values())
    offset = total(variable(index) * math.prod(sizes[n + 1 :]) for n, index in enumerate(extents))
    share = Element(buffer.name, expr_of(offset), (), None, nest.value.type)
    merge = Nest(nest.target, extents, share, nest.result, nest.reduction, (_SPLIT,))
    return replace(nest, target=share, result=Total(share.type)), merge_indices(merge)


class _Stage:
    def __init__(self, context: Context, nest: Nest, plan: Plan, writer: TileWriter) -> None:
        self.context, self.code, self.nest, self.plan, self.writer = context, context.code, nest, plan, writer
        self.packs: list[Pack] = []
        self.partials: Buffer | None = None  # the totals of a block, between blocks of the reduction
        self.spoiled: Address | None = None

    def _tile_vectors(self) -> int:
        tile = self.plan.tile
        return math.prod(n for i, n in tile.sizes.items() if i not in self.nest.reduced or i == tile.lane)

    def block_totals(self) -> int:
        tiles = math.prod(-(-self.plan.blocks[index] // self.plan.tile.size(index)) for index in self.nest.left)
        return tiles * self._tile_vectors()

    def write(self, outer: Origin) -> None:
        code, chunks = self.code, self.plan.chunks(self.nest)
        if chunks == 1:
            self._chunk(fixed(0), outer, self._declare_keys())
        elif outer:
            keys = self._declare_keys()
            with code.loop("chunk", fixed(0), fixed(chunks)) as number:
                self._chunk(number, outer, keys)
        else:
            with code.scope(isolated=True) as setup:
                keys = self._declare_keys()
                with code.scope() as body:
                    chunk = code.name("chunk", Type.INT64, span=(0, chunks - 1))
                    self._chunk(offset_of(chunk), outer, keys)
            code.emit(Parallel(chunk, chunks, tuple(setup), tuple(body)))

    def _declare_keys(self) -> list[Name]:
        """For each packed buffer, the number of the block that it holds."""
        return [self.code.declare("packed", integer(-1)) for _ in self.packs]

    def _chunk(self, chunk: Offset, outer: Origin, keys: Sequence[Name]) -> None:
        code, nest, plan = self.code, self.nest, self.plan
        split, *numbers = code.digits(chunk, [plan.splits, *(plan.count(nest, index) for index in plan.block_order)])
        reduced = [index for index in plan.order if index in nest.reduced]
        rounds = plan.reduction_blocks(nest)
        first, stop = code.divide(split * rounds, plan.splits), code.divide((split + 1) * rounds, plan.splits)
        with code.loop("block", first, stop) as number:
            numbers += code.digits(number, [plan.count(nest, index) for index in reduced])
            blocks = dict(zip([*plan.block_order, *reduced], numbers, strict=True))
            origin = {
                **outer,
                _SPLIT: split,
                **{block_number(index): value for index, value in blocks.items()},
            }
            for packed, key in zip(self.packs, keys, strict=True):
                self._fill(packed, key, origin)
            spans = {}
            for index, value in blocks.items():
                start = value * plan.blocks[index]
                spans[index] = (start, code.minimum(start + plan.blocks[index], fixed(nest.extents[index])))
            slot = code.declare("slot", integer(0)) if self.partials else None

            def tile(origin: Origin, sizes: Mapping[str, int]) -> None:
                totals = self.writer.totals(origin, sizes, spans)
                if self.spoiled:
                    spoiled = self.spoiled
                    code.branch(self.writer.has_nan(totals), lambda: code.store(spoiled, Literal(1, Type.INT32)))
                if slot is None:
                    self.writer.finish(origin, sizes, totals)
                else:
                    ends = code.non_negative(first - number), code.non_negative(number + 1 - stop)
                    self._carry(slot, totals, *ends, lambda totals: self.writer.finish(origin, sizes, totals))

            self._tiles([index for index in plan.order if index not in nest.reduced], origin, {}, spans, tile)

    def _fill(self, packed: Pack, key: Name, origin: Origin) -> None:
        code, cpu = self.code, self.context.cpu
        wanted = fixed(0)
        for name, (_, last) in packed.outer.items():
            wanted = wanted * (last + 1) + origin[name]

        def copy() -> None:
            tile = best_tiles(packed.copy, cpu, packed.outer, may_pack=False)[0]
            write_nest(self.context, packed.copy, whole_plan(packed.copy, tile), origin)
            code.assign(key, code.scalar(wanted))

        code.branch(code.op("==", code.pin(key), code.scalar(wanted)), lambda: None, copy)

    def _tiles(
        self,
        indices: Sequence[str],
        origin: Origin,
        sizes: Mapping[str, int],
        spans: Mapping[str, tuple[Offset, Offset]],
        body: Callable[[Origin, Mapping[str, int]], None],
    ) -> None:
        if not indices:
            body(origin, sizes)
            return
        index, size = indices[0], self.plan.tile.size(indices[0])

        def inner(start: Offset, count: int) -> None:
            at = {**origin, index: start, tile_number(index): self.code.divide(start, size)}
            self._tiles(indices[1:], at, {**sizes, index: count} if size > 1 else sizes, spans, body)

        tile_loop(self.code, index, *spans[index], self.nest.extents[index], size, inner)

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
