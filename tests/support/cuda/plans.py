"""Records the plans of a test's contractions, and draws them at random from all that fit."""

import random
from dataclasses import replace

from tcdsl.schedule.gpu.contraction_plan import candidate_plans, tensor_type_of


class Plans(list):
    """The plans that were used. `draw` makes the next ones random."""

    seed = None
    wanted = staticmethod(lambda plan: True)

    def draw(self, seed, wanted=None):
        self.seed, self.wanted = seed, wanted or self.wanted

    def choose(self, context, form):
        candidates = candidate_plans(context, form, every=bool(self.seed))
        plan = min(candidates, key=candidates.get)
        if self.seed:
            chance, type = random.Random(f"{self.seed} {form.nest.extents}"), tensor_type_of(context, form)
            plan = chance.choice([plan for plan in candidates if plan.tensor_type is type and self.wanted(plan)])
            plan = replace(plan, splits=chance.choice([1, 1, 2, 3]))
        self.append(plan)
        return {plan: 0.0}
