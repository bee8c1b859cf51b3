"""Shorten the chain of operations that each turn has to wait for. Only the sign of a zero that ties can change.

for t { S = min(min(A(t), S), B(t)) }      ->      for t { S = min(S, min(A(t), B(t))) }
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Set
from dataclasses import replace

from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.nests.program import LoopedProgram
from tcdsl.ir.tensor.nodes import Call, Expr, reads, rewrite
from tcdsl.lower.loops.levels import Level, on_each_level
from tcdsl.lower.loops.turns import holds_turn
from tcdsl.lower.loops.uses import Step, nests_of


def shorten_chains(program: LoopedProgram) -> LoopedProgram:
    def change(level: Level) -> None:
        for position in level.ordered_loops():
            loop = level.loop_at(position)
            states = {nest.written for nest in nests_of([loop]) if not holds_turn(loop.turn, nest.target)}
            level.steps[position] = replace(loop, body=tuple(_shortened(step, states) for step in loop.body))

    return on_each_level(program, change)


def _shortened(step: Step, states: Set[str]) -> Step:
    def rule(node: Expr) -> Expr:
        if not isinstance(node, Call) or node.function not in ("min", "max"):
            return node
        operands = list(_operands(node, node.function))
        late = [operand for operand in operands if any(read.tensor in states for read in reads(operand))]
        early = [operand for operand in operands if operand not in late]
        if len(early) < 2 or not late:
            return node
        return functools.reduce(lambda rest, operand: node.with_operands((operand, rest)), [*early, *late])

    return replace(step, value=rewrite(step.value, rule)) if isinstance(step, Nest) and not step.reduction else step


def _operands(node: Expr, function: str) -> Iterator[Expr]:
    if isinstance(node, Call) and node.function == function:
        for operand in node.operands:
            yield from _operands(operand, function)
    else:
        yield node
