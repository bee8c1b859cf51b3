"""The one order in which every plan adds the terms of a repeatable nest.

sum for d in 0:768      ->      two blocks of 384 terms, one after another, with the lanes along another index
"""

from __future__ import annotations

from tcdsl.arith.integers import even_piece
from tcdsl.ir.nests.nest import TypicalNest
from tcdsl.schedule.cpu.plan import CpuPlan

_BLOCK_TERMS = 384  # within the rule for long sums, and two such operands of a block fit the second-level cache


def fixed_blocks(nest: TypicalNest) -> dict[str, int]:
    """The blocks of the reduced indices, if the plan has no say in them."""
    blocks, left = {}, _BLOCK_TERMS
    for index in reversed(nest.reduced if nest.is_repeatable else ()):
        blocks[index] = left if index in nest.most else even_piece(nest.extents[index], left)
        left //= blocks[index]
    return blocks


def keeps_the_order(nest: TypicalNest, plan: CpuPlan) -> bool:
    if not nest.is_repeatable:
        return True
    is_unrolled = len(nest.reduced) > 1 and any(index in plan.tile.sizes for index in nest.reduced)
    return (
        plan.splits == 1
        and plan.tile.lane not in nest.reduced
        and not is_unrolled
        and tuple(index for index in plan.order if index in nest.reduced) == nest.reduced
        and all(plan.blocks[i] == min(size, nest.extents[i]) for i, size in fixed_blocks(nest).items())
    )
