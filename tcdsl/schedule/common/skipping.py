"""Branches around costly values that no lane needs.

t = lgamma(x)                  t = 0
y = select(m, t, x)     ->     if any(m): t = lgamma(x)
                               y = select(m, t, x)

The selects stay, and a lane that is needed is computed as before, so no result changes.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tcdsl.arith.logic import TRUE
from tcdsl.ir.loops import nodes as loops
from tcdsl.ir.loops.builder import zero
from tcdsl.ir.loops.nodes import Block, Instruction, Let, Literal, LoopKernel, Name, Operation, Value
from tcdsl.ir.loops.traverse import map_blocks, names_read
from tcdsl.ir.nests.cost import computed_nodes, cost
from tcdsl.ir.tensor.nodes import Binary, Expr, Select
from tcdsl.ir.types import Type
from tcdsl.schedule.common.costs import cost_of
from tcdsl.schedule.common.needs import EVERYWHERE, Case, Need, Needs
from tcdsl.support.thresholds import Thresholds


def _is_costly(min_cost: int, *roots: Expr) -> bool:
    """Whether some part of these could be worth skipping."""
    remainders = (isinstance(node, Binary) and node.op == "%" and node.type.is_float for node in computed_nodes(*roots))
    return cost(*roots) >= min_cost or any(remainders)


def may_skip(value: Expr, condition: Expr, min_cost: int) -> bool:
    """Whether the value, which counts where the condition holds, or an arm in it is costly and not always needed."""
    if not _is_costly(min_cost, value):
        return False
    choices = filter(_is_choice, computed_nodes(value))
    return condition != TRUE or any(_is_costly(min_cost, *choice.operands[1:]) for choice in choices)


def _is_choice(node: Expr) -> bool:
    return isinstance(node, Select) or (isinstance(node, Binary) and node.op in ("&&", "||"))


def skip_unneeded(kernel: LoopKernel, thresholds: Thresholds) -> LoopKernel:
    min_cost = thresholds.skip_min_cost

    def section(part: Instruction) -> Instruction:
        if isinstance(part, loops.Section) and any(_is_costly(min_cost, *nest.inputs) for nest, _ in part.plans):
            return replace(part, body=_rewritten(part.body, Needs(part.body), set(), min_cost))
        return part

    return replace(kernel, body=tuple(map(section, kernel.body)))


def _rewritten(block: Block, needs: Needs, at_hand: set[Value], min_cost: int) -> Block:
    result: list[Instruction] = []
    lets: list[Let] = []
    for instruction in block:
        if isinstance(instruction, Let):
            lets.append(instruction)
        else:
            result += _Run(lets, needs, at_hand, min_cost).write()
            # Workers and launches see no mask that was computed outside them.
            visible = set() if isinstance(instruction, loops.Parallel | loops.Launch) else at_hand
            inner = functools.partial(_rewritten, needs=needs, at_hand=visible, min_cost=min_cost)
            result.append(map_blocks(instruction, inner))
            lets = []
    return (*result, *_Run(lets, needs, at_hand, min_cost).write())


class _Run:
    """Consecutive Lets. Each is held back, with the others of its need, until one of another need uses it."""

    def __init__(self, lets: Sequence[Let], needs: Needs, at_hand: set[Value], min_cost: int) -> None:
        self.needs, self.at_hand, self.min_cost = needs, at_hand, min_cost
        self.waiting: dict[Value, Let] = {let.name: let for let in lets if needs.uses[let.name]}
        self.held: dict[Value, Need] = {}
        self.groups: dict[Need, list[Let]] = {}
        self.result: list[Instruction] = []

    def write(self) -> list[Instruction]:
        """In the order given, unless something is skipped."""
        lets = list(self.waiting.values())
        for let in lets:
            if let.name in self.waiting:
                need = self.needs.of(let.name, self.min_cost)
                for mask in self._masks(need) if cost_of(let.value) > 1 else ():
                    for step in self._cheap_steps_to(mask, let):
                        self._place(step, EVERYWHERE)
                self._place(let, need)
        while self.groups:
            self._release(next(iter(self.groups)))
        return self.result if any(isinstance(instruction, loops.If) for instruction in self.result) else [*lets]

    def _masks(self, need: Need) -> list[Value]:
        names = {mask for case in need for mask, _ in case if isinstance(mask, Name)}
        return sorted(names, key=self.needs.places.__getitem__)

    def _cheap_steps_to(self, mask: Value, let: Let) -> list[Let]:
        """What brings the mask of a later user forward; nothing if that takes `let` itself, or costs too much."""
        steps: dict[Value, Let] = {}
        pending, total = [mask], 0
        while pending:
            if (step := self.waiting.get(pending.pop())) and step.name not in steps:
                steps[step.name] = step
                total += cost_of(step.value)
                if step is let or total >= self.min_cost:
                    return []
                pending += names_read(step)
        return sorted(steps.values(), key=lambda step: self.needs.places[step.name])

    def _place(self, let: Let, need: Need) -> None:
        del self.waiting[let.name]
        for name in names_read(let) if self.held else ():
            if self.held.get(name, need) != need:
                self._release(self.held[name])
        if need == EVERYWHERE:
            self.result.append(let)
            self.at_hand.add(let.name)
        else:
            self.groups.setdefault(need, []).append(let)
            self.held[let.name] = need

    def _release(self, need: Need) -> None:
        lets = self.groups.pop(need)
        for let in lets:
            del self.held[let.name]
        condition = self._condition(need) if _cost_together(lets) >= self.min_cost else None
        if condition is None:
            self.result += lets
            self.at_hand.update(let.name for let in lets)
            return
        inner_uses = Counter(name for let in lets for name in names_read(let))
        shown = [let.name for let in lets if self.needs.uses[let.name] > inner_uses[let.name]]
        self.result += [loops.Declare(name, zero(name.type, name.lanes)) for name in shown]
        self.result.append(
            loops.If(condition, tuple(loops.Assign(x.name, x.value) if x.name in shown else x for x in lets))
        )
        self.at_hand.update(shown)

    def _condition(self, need: Need) -> Value | None:
        """Whether any lane may have the need, or None if the masks at hand do not tell."""
        for mask in self._masks(need):
            if mask in self.held:
                self._release(self.held[mask])
        cases = [value for case in need if (value := self._in_any_lane(case))]
        return _joined("or", sorted(cases, key=repr)) if len(cases) == len(need) else None

    def _in_any_lane(self, case: Case) -> Value | None:
        if not any(mask in self.at_hand for mask, _ in case):
            return None
        tests = [test for test in self.needs.ordered(case) if test[0] in self.at_hand or isinstance(test[0], Literal)]
        masks = [mask if outcome else Operation("not", (mask,), Type.BOOL, mask.lanes) for mask, outcome in tests]
        scalars, vectors = [mask for mask in masks if mask.lanes == 1], [mask for mask in masks if mask.lanes > 1]
        return _joined(
            "and", [*scalars, Operation("any", (_joined("and", vectors),), Type.BOOL)] if vectors else scalars
        )


def _cost_together(lets: Sequence[Let]) -> int:
    """The circular functions of one angle share most of their instructions."""
    costs: dict[object, int] = {}
    for let in lets:
        value = let.value
        key = value.operands if isinstance(value, Operation) and value.op in ("sin", "cos", "tan") else let.name
        costs[key] = cost_of(value)
    return sum(costs.values())


def _joined(op: str, masks: Sequence[Value]) -> Value:
    return functools.reduce(lambda a, b: Operation(op, (a, b), Type.BOOL, a.lanes), masks)
