"""Which plan to measure next. Each nest of a kernel gets trials in proportion to its estimated cost.

proposals = Proposals(nests, cpu)
name, plan = proposals.next(best_plans, share=0.9)   those take 0.9 of the default's time
proposals.report(name, plan, share=0.8)              what the new plan was measured to take
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from random import Random
from typing import Any

from tcdsl.driver.records import Plans, decode, encode
from tcdsl.ir.nests.nest import TypicalNest
from tcdsl.schedule.cpu.blocking import best_plan
from tcdsl.schedule.cpu.plan import CpuPlan
from tcdsl.schedule.cpu.space import alternatives, is_legal, mutate
from tcdsl.schedule.machines import Cpu
from tcdsl.support.stack import with_deep_stack

_DRAWS = 60  # a nest is done when this many in a row give nothing new
_CLOSE = 1.12  # a plan this near to the best one is worth improving too


class _Explorer:
    def __init__(self, nest: TypicalNest, cpu: Cpu) -> None:
        self.nest, self.cpu = nest, cpu
        self.default = best_plan(nest, cpu)
        self.turns = 0
        self.close: list[tuple[float, CpuPlan]] = []  # with each one's time as a share of the default kernel's
        self._alternatives = alternatives(nest, cpu)
        self._seen: set[str] = set()
        self._is_new(self.default)

    def _is_new(self, plan: CpuPlan) -> bool:
        text = json.dumps(encode(plan, self.nest) | {"cycles": 0}, sort_keys=True)
        is_new = text not in self._seen
        self._seen.add(text)
        return is_new

    def draw(self, best: CpuPlan, share: float, random: Random) -> CpuPlan | None:
        self.turns += 1
        self._is_new(best)
        rivals = [plan for own, plan in self.close if own <= _CLOSE * share]
        wants_other_tile = self.turns <= 4 or self.turns % 3 == 0
        for _ in range(_DRAWS):
            plan = next(self._alternatives, None) if wants_other_tile else None
            if plan is None:
                parent = random.choice(rivals) if rivals and random.random() < 0.35 else best
                plan = mutate(self.nest, parent, self.cpu, random)
            if self._is_new(plan) and is_legal(self.nest, plan, self.cpu):
                return plan
        return None


class Proposals:
    @with_deep_stack
    def __init__(self, nests: Mapping[str, TypicalNest], cpu: Cpu) -> None:
        self._explorers = {name: _Explorer(nest, cpu) for name, nest in nests.items()}
        self._random = Random()  # unseeded, so that tuning again tries other plans

    @with_deep_stack
    def next(self, best: Plans, share: float) -> tuple[str, dict[str, Any]] | None:
        """A nest and a new plan for it, or None when all are done. `best` takes `share` of the default's time."""
        while explorers := self._explorers:
            name = max(explorers, key=lambda name: explorers[name].default.cycles / (explorers[name].turns + 1))
            own = explorers[name]
            if plan := own.draw(decode(best.get(name), own.nest, own.cpu) or own.default, share, self._random):
                return name, encode(plan, own.nest)
            del explorers[name]
        return None

    @with_deep_stack
    def report(self, name: str, data: dict[str, Any], share: float) -> None:
        own = self._explorers[name]
        if plan := decode(data, own.nest, own.cpu):
            own.close.append((share, plan))
