"""A contraction as an implicit matrix product: each thread block computes one tile of the result.

The block walks through the *depth*, the reduced indices, a step at a time: see `contraction_steps.py`.

With too few tiles to fill the GPU, or a long sum, blocks take parts of the depth (split-K), and a second launch
merges their totals in a fixed order. With run-time sizes, each call has its own number of parts.
"""

from __future__ import annotations

from dataclasses import replace

from tcdsl.arith.extents import product, typical
from tcdsl.ir.loops.nodes import Space
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.ir.nests.program import fresh_name
from tcdsl.schedule.common.typical import typical_nest
from tcdsl.schedule.gpu.builder import GpuContext
from tcdsl.schedule.gpu.choice import Choice
from tcdsl.schedule.gpu.contraction_block import ThreadBlock
from tcdsl.schedule.gpu.contraction_form import COLUMNS, ROWS, Contraction, as_contraction
from tcdsl.schedule.gpu.contraction_plan import ContractionPlan, candidate_plans
from tcdsl.schedule.gpu.contraction_results import write_results
from tcdsl.schedule.gpu.contraction_steps import write_steps
from tcdsl.schedule.gpu.contraction_tiles import RegisterTile, TensorTile
from tcdsl.schedule.gpu.nests import write_plain
from tcdsl.schedule.gpu.splits import split_reduction
from tcdsl.schedule.gpu.staging import Stage


def write_contraction(context: GpuContext, nest: FlatNest) -> bool:
    """False, with nothing written, for a nest that tiles would not help."""
    form = as_contraction(nest)
    if form is None or (plan := _plan_for(context, form)) is None:
        return False
    code, type, parts = context.code, nest.value.type, plan.parts(form)
    context.plans.append((typical_nest(nest), (form, replace(plan, splits=typical(parts)))))
    part = fresh_name("part", nest.extents)
    order = (*form.batch.indices, *form.sides[ROWS].indices, *form.sides[COLUMNS].indices)
    split = split_reduction(context, nest, parts, f"{nest.written}_parts", order, (part, part))
    with code.launch(parts * form.batch.size * product(plan.tile_counts(form)), plan.threads) as (number, thread):
        block = ThreadBlock(context, form, plan, parts, number, thread)
        with context.briefly():
            stages = [Stage(block, source, copy) for source, copy in zip(form.sources, plan.copies, strict=True)]
            tile = TensorTile(block, stages) if plan.tensor_type else RegisterTile(block, stages)
            write_steps(block, stages, tile)
        with context.briefly():
            # The totals take the place of the staged tiles.
            pitch = plan.totals_pitch(type)
            totals = context.scratch("totals", type, plan.tile[ROWS] * pitch, Space.SHARED)
            tile.put(totals, pitch)
            code.barrier()
            outer = {part: block.split}
            split.finish(code, lambda own: write_results(block, totals, pitch, own.target, own.result, outer))
    if split.merge:
        with code.only_if(split.is_split):
            write_plain(context, split.merge)
    return True


def _plan_for(context: GpuContext, form: Contraction) -> ContractionPlan | None:
    if (chosen := Choice(context, form.nest, tuple(form.nest.left), form=form).answer()) is not None:
        return chosen if isinstance(chosen, ContractionPlan) else None
    candidates = candidate_plans(context, form)
    return min(candidates, key=candidates.__getitem__, default=None)
