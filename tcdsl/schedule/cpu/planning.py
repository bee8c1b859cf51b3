"""Plans for nests whose sizes may be run-time ones: the cost model chooses for the typical nest, and that is adapted.

typical: 128 rows in one block      ->      blocks of up to 256 rows, so that more rows get more chunks
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from tcdsl.arith.affine import Ranges
from tcdsl.arith.extents import most, typical_count
from tcdsl.arith.integers import round_up
from tcdsl.ir.nests.nest import FlatNest, TypicalNest
from tcdsl.ir.tensor.nodes import Expr
from tcdsl.schedule.common.operands import Operand, find_axes, operands
from tcdsl.schedule.common.typical import typical_expr, typical_nest
from tcdsl.schedule.cpu.bands import most_trips
from tcdsl.schedule.cpu.blocking import best_plan, plan_among, plan_for, whole_plan
from tcdsl.schedule.cpu.fixed_order import fixed_blocks
from tcdsl.schedule.cpu.plan import CpuPlan, Tile
from tcdsl.schedule.cpu.ragged import within_the_rules
from tcdsl.schedule.cpu.tiling import best_tiles, likeliest_tiles
from tcdsl.schedule.machines import Cpu

_KEPT_COPY_GROWTH = 8  # packing again for each chunk made a triangular product 4 times slower; leaving the cache, less
_REDUCTION_GROWTH = 16  # further blocks of a reduction bring no threads, and their totals go through memory
# With more run-time extents, most must be tiny, and cutting each into blocks and tiles takes LLVM tens of seconds.
_MOST_PLANNED_SIZES = 12


def default_plan(nest: FlatNest, cpu: Cpu) -> CpuPlan:
    typical = typical_nest(nest)
    return adapted(nest, typical, best_plan(typical, cpu), cpu)


def unpacked_plan(nest: FlatNest, cpu: Cpu, is_small: bool = False) -> CpuPlan:
    typical = typical_nest(nest)
    tiles = (
        best_tiles(typical, cpu, may_pack=False, is_small=True)[:1]
        if is_small
        else likeliest_tiles(typical, cpu, may_pack=False)
    )
    return adapted(nest, typical, plan_among(typical, tiles, cpu), cpu)


def settled_plan(nest: TypicalNest, cpu: Cpu) -> CpuPlan | None:
    """That of a nest which leaves nothing to search for: it has its tile, hardly ever runs, or is beyond the model."""
    if len(nest.most) > _MOST_PLANNED_SIZES and nest.tile is None:
        return _plain_plan(nest, cpu)
    if nest.is_rare:
        return plan_for(nest, best_tiles(nest, cpu, may_pack=False, is_small=True)[0], cpu)
    if nest.tile is None:
        return None
    sizes = {index: size for index, size in nest.tile.sizes.items() if index in nest.extents and size > 1}
    plan = whole_plan(nest, Tile(nest.tile.lane, nest.tile.width, sizes))
    return replace(plan, blocks={**plan.blocks, **nest.most})


def _plain_plan(nest: TypicalNest, cpu: Cpu) -> CpuPlan:
    """A small tile and no copies. Threads share the outermost indices, and the others are never cut."""
    plan = whole_plan(nest, best_tiles(nest, cpu, may_pack=False, is_small=True)[0])
    outer = [index for index in plan.block_order if index in nest.free and index not in plan.tile.sizes]
    blocks, chunks = {**plan.blocks, **nest.most, **dict.fromkeys(nest.group_indices, 1)}, 1
    for index in () if nest.is_grouped else outer[:-1]:
        if chunks < cpu.costs.many_workers:
            blocks[index], chunks = 1, chunks * nest.extents[index]
    return replace(plan, blocks=blocks)


def one_block_plan(nest: FlatNest, cpu: Cpu, outer: Ranges) -> CpuPlan:
    """For a copy that one worker makes. `outer` has the ranges of enclosing loops."""
    typical = typical_nest(nest)
    ranges = {name: (0, typical_count(last + 1) - 1) for name, (_, last) in outer.items()}
    plan = plan_among(typical, likeliest_tiles(typical, cpu, ranges, may_pack=False), cpu, is_one_block=True)
    return replace(plan, blocks={**plan.blocks, **typical.most})


def adapted(nest: FlatNest, typical: TypicalNest, plan: CpuPlan, cpu: Cpu) -> CpuPlan:
    """The typical nest's plan, in terms of the nest's own operands and with blocks for any size."""
    sources = [source for source in operands(nest, nest.value, nest.condition) if source.is_packable]

    def own(chosen: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(source.expr for expr in chosen for source in sources if typical_expr(source.expr, nest) is expr)

    plan = replace(plan, tile=replace(plan.tile, packed=own(plan.tile.packed)), shared=own(plan.shared))
    return within_the_rules(nest, replace(plan, blocks=_longest_blocks(nest, typical, plan, cpu)))


def _longest_blocks(nest: FlatNest, typical: TypicalNest, plan: CpuPlan, cpu: Cpu) -> dict[str, int]:
    """A run-time extent that is typically one block stays one when it is somewhat longer.

    Its block doubles once, and then until a chunk is worth a thread or a reduction's overhead is nothing.
    """
    blocks = dict(plan.blocks)
    chunk_cycles = max(plan.tile.cycles / plan.chunks(typical), cpu.costs.block_cycles)
    for index in plan.order:
        if index not in typical.most or index in nest.group_indices or blocks[index] < typical.extents[index]:
            continue
        if index in nest.ordered or (index in nest.reduced and most_trips(nest, index) < typical.extents[index]):
            blocks[index] = typical.most[index]  # in order; or in a band, outside which blocks would be empty
            continue
        blocks[index] = round_up(blocks[index], plan.tile.size(index))
        if index in nest.reduced and _outlasts_a_chunk(nest, typical, plan):
            blocks[index] *= _KEPT_COPY_GROWTH
        enough = 2 * chunk_cycles if index in nest.left else _REDUCTION_GROWTH * chunk_cycles
        while chunk_cycles < max(enough, cpu.costs.min_parallel_cycles) and blocks[index] < typical.most[index]:
            if not _fits_the_cache(nest, plan, {**blocks, index: 2 * blocks[index]}, cpu):
                break
            blocks[index], chunk_cycles = 2 * blocks[index], 2 * chunk_cycles
    return blocks | fixed_blocks(typical)


def _outlasts_a_chunk(nest: FlatNest, typical: TypicalNest, plan: CpuPlan) -> bool:
    """Whether a worker's copy may serve its next chunk too, which it does only while the reduction is one block."""
    cut = {index for index in nest.left if plan.count(typical, index) > 1}
    return plan.reduction_blocks(typical) == 1 and any(cut - source.indices for source in _own_copies(nest, plan))


def _own_copies(nest: FlatNest, plan: CpuPlan) -> list[Operand]:
    sources = operands(nest, nest.value, nest.condition)
    return [source for source in sources if source.expr in plan.tile.packed and source.expr not in plan.shared]


def _fits_the_cache(nest: FlatNest, plan: CpuPlan, blocks: Mapping[str, int], cpu: Cpu) -> bool:
    """Whether a block's copies and partial totals do."""
    sizes = {index: nest.typical_extents[index] if index in nest.ordered else blocks[index] for index in blocks}
    held = 0
    for source in _own_copies(nest, plan):
        axes = find_axes(source.element, sizes, plan.tile.lane)
        held += math.prod(axis.length(sizes) for axis in axes) * source.expr.type.bytes
    if any(blocks[index] < most(nest.extents[index]) for index in nest.reduced):
        held += math.prod(sizes[index] for index in nest.left) * nest.value.type.bytes
    return held <= cpu.l2_bytes
