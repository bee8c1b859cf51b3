"""A contraction as an implicit matrix product: each thread block computes one tile of the result.

The block walks through the *depth*, the reduced indices, a step at a time. Shared memory is double-buffered:

    for step:  fetch this step;  accumulate the one before, from one slot;  put this one in the other;  barrier

With too few tiles to fill the GPU, or a long sum, blocks take parts of the depth (split-K), and a second launch
merges their totals in a fixed order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tcdsl.ir.loops.builder import Offset
from tcdsl.ir.loops.nodes import Space
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.program import fresh_name
from tcdsl.ir.nests.shares import flat_share, leaving, merging, shares_size
from tcdsl.schedule.gpu.builder import GpuContext
from tcdsl.schedule.gpu.contraction_block import ThreadBlock
from tcdsl.schedule.gpu.contraction_form import COLUMNS, ROWS, as_contraction
from tcdsl.schedule.gpu.contraction_plan import candidate_plans
from tcdsl.schedule.gpu.contraction_results import write_results
from tcdsl.schedule.gpu.contraction_tiles import RegisterTile, TensorTile
from tcdsl.schedule.gpu.nests import write_plain
from tcdsl.schedule.gpu.staging import Stage


def write_contraction(context: GpuContext, nest: FlatNest) -> bool:
    """False, with nothing written, for a nest that tiles would not help."""
    form = as_contraction(nest)
    if form is None or not (candidates := candidate_plans(context, form)):
        return False
    plan = min(candidates, key=candidates.__getitem__)
    context.plans.append((nest, (form, plan)))
    code, type = context.code, nest.value.type
    first, merge = nest, None
    part = fresh_name("part", nest.extents)
    if plan.splits > 1:
        buffer = context.scratch(f"{nest.written}_parts", type, shares_size(nest, plan.splits), Space.WORKSPACE)
        order = (*form.batch.indices, *form.sides[ROWS].indices, *form.sides[COLUMNS].indices)
        share = flat_share(nest, buffer.name, part, order)
        first, merge = leaving(nest, share), merging(nest, share, {part: plan.splits}, nest.left_extents)
    blocks = plan.splits * form.batch.size * math.prod(plan.tile_counts(form))
    with code.launch(blocks, plan.threads) as (number, thread):
        block = ThreadBlock(context, form, plan, number, thread)
        with context.briefly():
            stages = [Stage(block, source, copy) for source, copy in zip(form.sources, plan.copies, strict=True)]
            tile = TensorTile(block, stages) if plan.half_type else RegisterTile(block, stages)
            _write_steps(block, stages, tile)
        with context.briefly():
            # The totals take the place of the staged tiles.
            pitch = plan.tile[COLUMNS] + plan.padding(type)
            totals = context.scratch("totals", type, plan.tile[ROWS] * pitch, Space.SHARED)
            tile.put(totals, pitch)
            code.barrier()
            write_results(block, totals, pitch, first.target, first.result, {part: block.split})
    if merge:
        write_plain(context, merge)
    return True


def _write_steps(block: ThreadBlock, stages: Sequence[Stage], tile: RegisterTile | TensorTile) -> None:
    """The branches also stop the compiler from putting the loads off until the arithmetic is nearly done."""
    code = block.code

    def fetch(step: Offset) -> None:
        for stage in stages:
            stage.fetch(step)

    with code.loop("step", block.start, block.stop + 1, unroll=1) as step:
        slot, other = (code.named(name, code.digits(step + n, [2])[0]) for n, name in enumerate(("slot", "other")))
        code.branch(code.non_negative(block.stop - step - 1), lambda: fetch(step))
        code.branch(code.non_negative(step - block.start - 1), lambda: tile.accumulate(step - 1, other))
        for stage in stages:
            stage.put(step, slot)
        code.barrier()
