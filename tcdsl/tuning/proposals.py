"""Which plan to measure next. Each nest of a kernel gets trials in proportion to its estimated cost.

proposals = Proposals(subject.explorers())
name, plan = proposals.next(best_plans, share=0.9)   those take 0.9 of the default's time
proposals.report(name, plan, share=0.8)              what the new plan was measured to take
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from random import Random
from typing import Any, Generic, Protocol, TypeVar

from tcdsl.driver.records import Plans, encode_algorithm
from tcdsl.lower.algorithms.winograd.choice import Options
from tcdsl.support.stack import with_deep_stack

_DRAWS = 60  # a nest is done when this many in a row give nothing new
_CLOSE = 1.12  # a plan this near to the best one is worth improving too
_PLAUSIBLE = 1.5  # times the least estimate; the model of Winograd's algorithm is seldom further out

Plan = TypeVar("Plan")


class PlanSpace(Protocol[Plan]):
    """The plans of one nest on one back end, and their form in a record."""

    def start(self) -> tuple[Plan, float]:
        """The default, and the nest's weight among the others."""

    def alternatives(self) -> Iterator[Plan]:
        """Plans that are far apart, the most promising first."""

    def mutate(self, plan: Plan, random: Random) -> Plan:
        """A neighbour, which may not be legal."""

    def is_legal(self, plan: Plan) -> bool: ...

    def encode(self, plan: Plan) -> dict[str, Any]: ...

    def decode(self, data: Any) -> Plan | None: ...


class Explorer(Protocol):
    cycles: float
    turns: int

    def propose(self, data: Any, share: float, random: Random) -> dict[str, Any] | None:
        """`data` is the best plan so far, or None."""

    def report(self, data: dict[str, Any], share: float) -> None: ...


class PlanExplorer(Generic[Plan]):
    def __init__(self, space: PlanSpace[Plan]) -> None:
        self._space, self.turns = space, 0
        self._default, self.cycles = space.start()
        self._close: list[tuple[float, Plan]] = []  # with each one's time as a share of the default kernel's
        self._alternatives = space.alternatives()
        self._seen: set[str] = set()
        self._is_new(self._default)

    def _is_new(self, plan: Plan) -> bool:
        text = json.dumps(self._space.encode(plan) | {"cycles": 0}, sort_keys=True)
        is_new = text not in self._seen
        self._seen.add(text)
        return is_new

    def propose(self, data: Any, share: float, random: Random) -> dict[str, Any] | None:
        plan = self._draw(self._space.decode(data) or self._default, share, random)
        return self._space.encode(plan) if plan else None

    def report(self, data: dict[str, Any], share: float) -> None:
        if plan := self._space.decode(data):
            self._close.append((share, plan))

    def _draw(self, best: Plan, share: float, random: Random) -> Plan | None:
        self.turns += 1
        self._is_new(best)
        rivals = [plan for own, plan in self._close if own <= _CLOSE * share]
        wants_other_tile = self.turns <= 4 or self.turns % 3 == 0
        for _ in range(_DRAWS):
            plan = next(self._alternatives, None) if wants_other_tile else None
            if plan is None:
                parent = random.choice(rivals) if rivals and random.random() < 0.35 else best
                plan = self._space.mutate(parent, random)
            if self._is_new(plan) and self._space.is_legal(plan):
                return plan
        return None


class AlgorithmExplorer:
    """Goes through a convolution's options by their estimates, changing one thing at a time while it can."""

    def __init__(self, options: Options) -> None:
        self.cycles, self.turns = options.cycles(options.default), 0
        self._default = encode_algorithm(options.default)
        costed = sorted(((options.cycles(plan), plan) for plan in (None, *options.plans)), key=lambda each: each[0])
        found = [encode_algorithm(plan) for cycles, plan in costed if cycles <= _PLAUSIBLE * costed[0][0]]
        self._untried = [data for data in found if data != self._default]

    def propose(self, data: Any, share: float, random: Random) -> dict[str, Any] | None:
        best = self._default if data is None else data
        self.turns += 1
        self._untried = [other for other in self._untried if other != best]
        if not self._untried:
            return None
        near = (other for other in self._untried if sum(best.get(key) != other[key] for key in other) <= 1)
        chosen = self._untried[0] if self.turns % 3 == 0 else next(near, self._untried[0])
        self._untried.remove(chosen)
        return chosen

    def report(self, data: dict[str, Any], share: float) -> None:
        pass


class Proposals:
    def __init__(self, explorers: Mapping[str, Explorer]) -> None:
        self._explorers, self._open = explorers, dict(explorers)
        self._random = Random()  # unseeded, so that tuning again tries other plans

    @with_deep_stack
    def next(self, best: Plans, share: float) -> tuple[str, dict[str, Any]] | None:
        """A nest and a new plan for it, or None when all are done. `best` takes `share` of the default's time."""
        while explorers := self._open:
            name = max(explorers, key=lambda name: explorers[name].cycles / (explorers[name].turns + 1))
            if (data := explorers[name].propose(best.get(name), share, self._random)) is not None:
                return name, data
            del explorers[name]
        return None

    @with_deep_stack
    def report(self, name: str, data: dict[str, Any], share: float) -> None:
        self._explorers[name].report(data, share)
