"""A contraction as an implicit matrix product: each thread block computes one tile of the result.

The block walks through the *depth*, the reduced indices, a step at a time. Shared memory is double-buffered:

    for step:  fetch this step;  accumulate the one before, from one slot;  put this one in the other;  barrier

With too few tiles to fill the GPU, or a long sum, blocks take parts of the depth (split-K), and a second launch
merges their totals in a fixed order. With run-time sizes each call has its own number of parts. Where that is 1, the
first launch stores the results itself, and the second has no blocks.
"""

from __future__ import annotations

from collections.abc import Sequence

from tcdsl.arith.extents import Extent, minimum, product
from tcdsl.ir.loops.builder import Offset, fixed
from tcdsl.ir.loops.nodes import Space
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.program import fresh_name
from tcdsl.ir.nests.shares import flat_share, leaving, merging, shares_size
from tcdsl.schedule.common.typical import typical_nest
from tcdsl.schedule.gpu.builder import GpuContext
from tcdsl.schedule.gpu.contraction_block import ThreadBlock
from tcdsl.schedule.gpu.contraction_form import COLUMNS, ROWS, Contraction, as_contraction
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
    context.plans.append((typical_nest(nest), (form, plan)))
    code, type, parts = context.code, nest.value.type, plan.parts(form)
    part = fresh_name("part", nest.extents)
    first, merge = (nest, None) if parts == 1 else _split(context, form, part, parts)
    with code.launch(parts * form.batch.size * product(plan.tile_counts(form)), plan.threads) as (number, thread):
        block = ThreadBlock(context, form, plan, parts, number, thread)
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
            code.branch(
                code.non_negative(fixed(parts - 2)),
                lambda: write_results(block, totals, pitch, first.target, first.result, {part: block.split}),
                lambda: write_results(block, totals, pitch, nest.target, nest.result, {}),
            )
    if merge:
        write_plain(context, merge)
    return True


def _split(context: GpuContext, form: Contraction, part: str, parts: Extent) -> tuple[FlatNest, FlatNest]:
    """A nest that leaves each part's totals in the workspace, and one that merges them, unless there is only one."""
    nest, is_split = form.nest, minimum(parts - 1, 1)
    size = shares_size(nest, parts) * is_split
    buffer = context.scratch(f"{nest.written}_parts", nest.value.type, size, Space.WORKSPACE)
    order = (*form.batch.indices, *form.sides[ROWS].indices, *form.sides[COLUMNS].indices)
    share = flat_share(nest, buffer.name, part, order)
    left = nest.left_extents | {order[0]: nest.extents[order[0]] * is_split}
    return leaving(nest, share), merging(nest, share, {part: parts}, left)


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
