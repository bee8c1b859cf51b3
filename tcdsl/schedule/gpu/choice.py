"""What a tuner is asked about each nest, before the cost models are.

planner(Choice(context, matmul, left=("i", "j"), form=form))   ->   a ContractionPlan, a ThreadPlan or None

None leaves the nest to the cost models. A planner answers only with plans that `space.py` has found legal.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from tcdsl.ir.nests.nest import FlatNest
from tcdsl.schedule.gpu.builder import GpuContext
from tcdsl.schedule.gpu.contraction_form import Contraction
from tcdsl.schedule.gpu.contraction_plan import ContractionPlan
from tcdsl.schedule.gpu.plan import ThreadPlan

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024)


@dataclass(frozen=True)
class Choice:
    context: GpuContext = field(compare=False)
    nest: FlatNest
    left: tuple[str, ...]  # the indices to spread over threads
    threads: int | None = None  # of the one block that runs the whole nest, if it has no launch of its own
    form: Contraction | None = None  # if the nest may be written as a matrix product

    def answer(self) -> GpuPlan | None:
        planner: GpuPlanner | None = self.context.planner
        return planner(self) if planner else None


@dataclass(frozen=True)
class BlockChoice:
    """The size of the blocks in the one launch of a group or a loop. The nests' own choices come after it."""

    context: GpuContext = field(compare=False)
    nests: tuple[FlatNest, ...]
    threads: int  # by default

    def answer(self) -> int:
        plan = self.context.planner(self) if self.context.planner and self.nests else None
        return plan.threads if isinstance(plan, BlockPlan) else self.threads


@dataclass(frozen=True)
class BlockPlan:
    threads: int


GpuPlan: TypeAlias = ThreadPlan | ContractionPlan | BlockPlan
GpuPlanner: TypeAlias = Callable[[Choice | BlockChoice], GpuPlan | None]
