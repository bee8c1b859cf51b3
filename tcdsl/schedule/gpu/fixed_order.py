"""The one order in which every plan adds the terms of a repeatable nest: one thread takes them as the nest has them.

sum for h in 0:4, d in 0:64      ->      no team and no parts; tiles along d at most

Tensor cores round in their own way, so a nest whose values are compared cannot have them.
"""

from __future__ import annotations

from tcdsl.ir.nests.nest import FlatNest
from tcdsl.schedule.gpu.contraction_plan import ContractionPlan
from tcdsl.schedule.gpu.plan import ThreadPlan


def keeps_the_order(nest: FlatNest, plan: ThreadPlan | ContractionPlan) -> bool:
    if not nest.is_repeatable:
        return True
    if isinstance(plan, ContractionPlan):
        is_in_order = plan.tiled.indices == nest.reduced[-1:]
        return plan.splits == 1 and is_in_order and not (plan.tensor_type and nest.is_compared)
    is_in_order = plan.reduced == nest.reduced[::-1] and plan.tile.keys().isdisjoint(nest.reduced[:-1])
    return plan.team * plan.splits == 1 and is_in_order and not plan.most_terms
