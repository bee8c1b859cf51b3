"""All the answers to one Choice that give a right kernel, for the tuner to search and to check a record against.

space = space_of(choice)
space.legal(space.mutate(space.default, random))   ->   another plan, or None

A contraction may also be written as any other nest is, so its space has plans of both kinds.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from random import Random

from tcdsl.ir.nests.cost import cost
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.schedule.common.operands import operand, operands
from tcdsl.schedule.gpu.choice import BLOCK_SIZES, BlockChoice, BlockPlan, Choice, GpuPlan
from tcdsl.schedule.gpu.contraction_plan import ContractionPlan
from tcdsl.schedule.gpu.contraction_space import ContractionSpace
from tcdsl.schedule.gpu.fixed_order import keeps_the_order
from tcdsl.schedule.gpu.plan import ThreadPlan
from tcdsl.schedule.gpu.thread_space import ThreadSpace

_OPERATIONS_PER_BYTE = 10  # about what a card does in the time that its memory gives one
_TILED_PER_PLAIN = 3  # of a contraction's alternatives


def _work(nest: FlatNest) -> float:
    """Roughly, in operations."""
    arrays = [operand(nest.target, nest.typical_extents), *operands(nest, nest.value, nest.condition, nest.result)]
    moved = sum(array.distinct(nest.typical_extents) * array.element.type.bytes for array in arrays)
    return 1 + nest.volume * (1 + cost(nest.value, nest.condition)) + _OPERATIONS_PER_BYTE * moved


class NestSpace:
    def __init__(self, choice: Choice) -> None:
        self.choice, self.nests = choice, (choice.nest,)
        self._threads = ThreadSpace(choice)
        self._tiles = ContractionSpace(choice.context, choice.form) if choice.form else None

    @functools.cached_property
    def default(self) -> GpuPlan:
        return (self._tiles and self._tiles.default) or self._threads.default

    @property
    def work(self) -> float:
        return _work(self.choice.nest)

    def legal(self, plan: GpuPlan) -> GpuPlan | None:
        """The plan as it is to be written, or None."""
        if isinstance(plan, ContractionPlan):
            legal: ContractionPlan | ThreadPlan | None = self._tiles.legal(plan) if self._tiles else None
        else:
            legal = self._threads.legal(plan) if isinstance(plan, ThreadPlan) else None
        return replace(legal, is_tuned=True) if legal and keeps_the_order(self.choice.nest, legal) else None

    def alternatives(self) -> Iterator[GpuPlan]:
        plain = self._threads.alternatives()
        if self._tiles and self._tiles.default:
            tiled = self._tiles.alternatives()
            # If the best plain plans lose, the rest will too. If one wins, it is mutated.
            for plan in itertools.islice(plain, 2):
                yield from itertools.islice(tiled, _TILED_PER_PLAIN)
                yield plan
            yield from tiled
        yield from plain

    def mutate(self, plan: GpuPlan, random: Random) -> GpuPlan:
        if isinstance(plan, ThreadPlan):
            return self._threads.mutate(plan, random)
        assert self._tiles and isinstance(plan, ContractionPlan)
        return self._tiles.mutate(plan, random)


class BlockSpace:
    def __init__(self, choice: BlockChoice) -> None:
        self.choice, self.nests, self.default = choice, choice.nests, BlockPlan(choice.threads)

    @property
    def work(self) -> float:
        return sum(map(_work, self.nests))

    def legal(self, plan: GpuPlan) -> GpuPlan | None:
        return plan if isinstance(plan, BlockPlan) and plan.threads in BLOCK_SIZES else None

    def alternatives(self) -> Iterator[GpuPlan]:
        own = self.choice.threads
        return map(BlockPlan, sorted(BLOCK_SIZES, key=lambda threads: max(threads / own, own / threads)))

    def mutate(self, plan: GpuPlan, random: Random) -> GpuPlan:
        return BlockPlan(random.choice(BLOCK_SIZES))


GpuSpace = NestSpace | BlockSpace


def space_of(choice: Choice | BlockChoice) -> GpuSpace:
    return NestSpace(choice) if isinstance(choice, Choice) else BlockSpace(choice)
