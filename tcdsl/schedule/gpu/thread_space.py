"""The ThreadPlans that are right for a nest, and the steps from one to another.

space = ThreadSpace(choice)
space.mutate(space.default, random)   ->   a plan with another tile, order, team or split
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random

from tcdsl.arith.extents import most
from tcdsl.arith.integers import ceil_div, power_of_two_above
from tcdsl.ir.nests.nest import FlatNest
from tcdsl.schedule.gpu.choice import BLOCK_SIZES, Choice
from tcdsl.schedule.gpu.plan import ThreadPlan, ThreadPlanner

_SIDES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 32)
_HOPELESS = 16  # times the default's estimate; a kernel cannot be stopped, and one thread's sum could take minutes
_MAX_MERGED_BYTES = 32 << 10  # of the shared memory through which a block's teams merge their totals
_MAX_SHARES_BYTES = 16 << 20  # of a split that is only for speed


def most_splits(nest: FlatNest, steps: int) -> int:
    """For a reduction of so many steps."""
    each = math.prod(most(nest.extents[index]) for index in nest.left) * max(4, nest.value.type.bytes)
    return max(1, min(steps, _MAX_SHARES_BYTES // max(each, 1)))


def other_splits(splits: int, random: Random) -> int:
    """Near ones too, as whole waves of blocks matter."""
    return random.choice([1, splits + 1, splits - 1, splits // 2, splits * 2, splits * 3 // 2 + 1, splits * 4])


class ThreadSpace:
    def __init__(self, choice: Choice) -> None:
        self._choice, self._nest = choice, choice.nest
        self._planner = planner = ThreadPlanner(choice.context, choice.nest, choice.left, choice.threads)
        self._is_shared = bool(planner.reduced) and not planner.is_solitary and choice.threads != 1
        self._has_free_order = self._is_shared and not self._nest.data_guards

    @functools.cached_property
    def default(self) -> ThreadPlan:
        return self._planner.best()

    def legal(self, plan: ThreadPlan) -> ThreadPlan | None:
        """The plan as it is to be written, or None. Its `most_terms` is worked out here."""
        planner, extents = self._planner, self._nest.extents
        if sorted(plan.left) != sorted(self._choice.left) or sorted(plan.reduced) != sorted(planner.reduced):
            return None
        if not all(i in planner.tiled and size > 0 and extents[i] % size == 0 for i, size in plan.tile.items()):
            return None
        if plan.reduced != planner.reduced and not self._has_free_order:
            return None
        if threads := self._choice.threads:  # the block's size is a choice of its own, and may have changed since
            plan = replace(plan, threads=threads, team=threads if plan.team == plan.threads > 1 else plan.team)
        elif plan.threads not in BLOCK_SIZES:
            return None
        tile = {index: plan.tile[index] for index in planner.tiled if plan.tile.get(index, 1) > 1}
        plan = planner.accurate(replace(plan, tile=tile, most_terms=0))
        return plan if (not tile or planner.fits(tile)) and self._shares_rightly(plan) else None

    def _shares_rightly(self, plan: ThreadPlan) -> bool:
        planner, nest = self._planner, self._nest
        if (plan.team, plan.splits) == (1, 1):
            return True
        if not self._is_shared or plan.team not in [1 << n for n in range(plan.threads.bit_length())]:
            return False
        steps = planner.steps(plan.tile, plan.reduced)
        merged = plan.threads * planner.totals(plan.tile) * max(4, nest.value.type.bytes) * (plan.team > 1)
        if plan.splits < 1 or plan.team > power_of_two_above(steps) or merged > _MAX_MERGED_BYTES:
            return False
        most = 1 if self._choice.threads else max(self.default.splits, most_splits(nest, ceil_div(steps, plan.team)))
        return plan.splits <= most and bool(plan.shared(nest))

    def alternatives(self) -> Iterator[ThreadPlan]:
        """The best for each order and kind of team, however they were estimated."""
        if self._choice.threads != 1:
            yield from (plan for _, plan in sorted(self._planner.options(), key=lambda option: option[0]))

    def mutate(self, plan: ThreadPlan, random: Random) -> ThreadPlan:
        """The plan itself, where the step leads to one that is not legal or has no hope."""
        other = plan
        for _ in range(random.choice([1, 1, 1, 2, 2, 3])):
            other = self._changed(other, random)
        legal, time = self.legal(other), self._planner.time
        return legal if legal and (legal.threads == 1 or time(legal) <= _HOPELESS * time(self.default)) else plan

    def _changed(self, plan: ThreadPlan, random: Random) -> ThreadPlan:
        launches = not self._choice.threads
        odds = {
            "tile": 4 * bool(self._planner.tiled),
            "left": len(plan.left) > 1,
            "reduced": len(plan.reduced) > 1 and self._has_free_order,
            "threads": 2 * launches,
            "team": 3 * self._is_shared,
            "is_team_inner": plan.team > 1,
            "splits": 2 * self._is_shared * launches,
        }
        match random.choices(list(odds), list(odds.values()))[0] if any(odds.values()) else None:
            case "tile":
                return replace(plan, tile=self._other_tile(plan.tile, random))
            case "left":
                return replace(plan, left=_moved(plan.left, random))
            case "reduced":
                return replace(plan, reduced=_moved(plan.reduced, random))
            case "threads":
                threads = random.choice(BLOCK_SIZES)
                return replace(plan, threads=threads, team=min(plan.team, threads))
            case "team":
                team = 1 << random.randrange(plan.threads.bit_length())
                splits = random.choice([plan.splits, ceil_div(plan.splits * plan.team, team)]) if plan.splits > 1 else 1
                is_inner = team > 1 and (plan.is_team_inner if plan.team > 1 else random.random() < 0.5)
                return replace(plan, team=team, is_team_inner=is_inner, splits=splits)
            case "is_team_inner":
                return replace(plan, is_team_inner=not plan.is_team_inner)
            case "splits":
                return replace(plan, splits=max(1, other_splits(plan.splits, random)))
        return plan

    def _other_tile(self, tile: Mapping[str, int], random: Random) -> dict[str, int]:
        sides = [(i, n) for i, n in itertools.product(self._planner.tiled, _SIDES) if self._nest.extents[i] % n == 0]
        index, size = random.choices(sides, [3 if size in (1, 2, 4, 8) else 1 for _, size in sides])[0]
        return {index: size for index, size in {**tile, index: size}.items() if size > 1}


def _moved(order: Sequence[str], random: Random) -> tuple[str, ...]:
    moved = list(order)
    moved.insert(random.randrange(len(order)), moved.pop(random.randrange(len(order))))
    return tuple(moved)
