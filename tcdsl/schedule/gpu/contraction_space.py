"""The ContractionPlans that are right for a contraction, and the steps from one to another.

space = ContractionSpace(context, form)
space.legal(space.mutate(space.default, random))   ->   a plan with another tile, depth, copy, stages or split, or None

A plan's *shape* is its tile, shares and depth. Only the shapes that the cost model considers are legal, all of them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from random import Random

from tcdsl.arith.extents import typical
from tcdsl.arith.integers import ceil_div
from tcdsl.schedule.gpu.builder import GpuContext
from tcdsl.schedule.gpu.contraction_form import Contraction
from tcdsl.schedule.gpu.contraction_plan import MAX_STAGES, ContractionPlan, candidate_plans, copies_of, fewest_parts
from tcdsl.schedule.gpu.thread_space import most_splits, other_splits

_PLAUSIBLE = 3  # times the least estimate


def _shape(plan: ContractionPlan) -> tuple[object, ...]:
    return *plan.tile, *plan.share, plan.depth, plan.tiled.indices, plan.tensor_type


class ContractionSpace:
    def __init__(self, context: GpuContext, form: Contraction) -> None:
        self._context, self._form = context, form

    @functools.cached_property
    def _cycles(self) -> dict[ContractionPlan, float]:
        """Of each shape's best plan, the least first."""
        timed = sorted(candidate_plans(self._context, self._form, every=True).items(), key=lambda each: each[1])
        bests = {_shape(plan): (plan, cycles) for plan, cycles in reversed(timed)}
        return dict(sorted(bests.values(), key=lambda each: each[1]))

    @functools.cached_property
    def default(self) -> ContractionPlan | None:
        candidates = candidate_plans(self._context, self._form)
        return min(candidates, key=candidates.__getitem__, default=None)

    def legal(self, plan: ContractionPlan) -> ContractionPlan | None:
        """The plan as it is to be written, or None.

        A copy gives only its direction, and whether to be asynchronous if it can. Alignment decides the rest.
        """
        context, form, nest = self._context, self._form, self._form.nest
        known = next((known for known in self._cycles if _shape(known) == _shape(plan)), None)
        if known is None or len(plan.copies) != len(known.copies) or not 2 <= plan.stages <= MAX_STAGES:
            return None
        steps = nest.count(nest.reduced) // known.tiled.typical_size * ceil_div(known.tiled.typical_size, known.depth)
        fewest = typical(fewest_parts(form, steps * known.depth, nest.count(nest.left)))
        if not fewest <= plan.splits <= max(known.splits, most_splits(nest, steps)):
            return None
        copies = []
        for source, asked in zip(form.sources, plan.copies, strict=True):
            ways = {(own.is_along_depth, own.is_async): own for own in copies_of(context, form, known, source)}
            copies.append(ways.get((asked.is_along_depth, asked.is_async), ways[asked.is_along_depth, False]))
        stages = plan.stages if any(copy.is_async for copy in copies) else 2
        plan = replace(known, copies=tuple(copies), splits=plan.splits, stages=stages)
        return plan if plan.shared_bytes(form) <= context.gpu.shared_bytes else None

    def alternatives(self) -> Iterator[ContractionPlan]:
        """First the best of each size of tile, then of each share, and then all that are not far behind."""
        least = min(self._cycles.values(), default=0)
        plausible = [plan for plan, cycles in self._cycles.items() if cycles <= _PLAUSIBLE * least]
        for fields in (2, 4):
            bests: dict[tuple[object, ...], ContractionPlan] = {}
            for plan in plausible:
                bests.setdefault((*_shape(plan)[:fields], plan.tensor_type), plan)
            yield from bests.values()
        yield from plausible

    def mutate(self, plan: ContractionPlan, random: Random) -> ContractionPlan:
        match random.choices(["shape", "jump", "splits", "stages", "copy"], [10, 1, 4, 3, 3])[0]:
            case "shape":
                other = self._with_another(plan, random.randrange(len(_shape(plan))), random)
                return random.choice(
                    [other, replace(other, copies=plan.copies, splits=plan.splits, stages=plan.stages)]
                )
            case "jump":
                return random.choice(list(self._cycles))
            case "splits":
                return replace(plan, splits=other_splits(plan.splits, random))
            case "stages":
                return replace(plan, stages=random.randint(2, MAX_STAGES))
        copies, place = list(plan.copies), random.randrange(len(plan.copies))
        copies[place] = replace(copies[place], is_along_depth=random.random() < 0.5, is_async=random.random() < 0.5)
        return replace(plan, copies=tuple(copies))

    def _with_another(self, plan: ContractionPlan, part: int, random: Random) -> ContractionPlan:
        """One of the nearest shapes that differ in this part. It may take changes to others to keep the threads."""
        own = _shape(plan)
        others = [other for other in self._cycles if _shape(other)[part] != own[part]]
        distances = [sum(a != b for a, b in zip(_shape(other), own, strict=True)) for other in others]
        most = min(distances, default=0) + random.choice([0, 0, 1])
        return random.choice([other for other, far in zip(others, distances, strict=True) if far <= most] or [plan])
