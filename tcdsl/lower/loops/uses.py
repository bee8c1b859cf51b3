"""What steps read and write, loops included, and the changing of steps inside loops.

written_in([for t { Y(t) = X(t) }])   ->   {"Y"}
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeAlias

from tcdsl.arith.affine import expr_of
from tcdsl.ir.concrete.program import Abort, Repeat, Steps, leaves
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.tensor.nodes import Expr, Padded, Read, reads

Loop: TypeAlias = Repeat[Nest]
Step: TypeAlias = Nest | Abort | Loop


def loops_in(steps: Iterable[Step]) -> Iterator[Loop]:
    """Each comes before those inside it."""
    for step in steps:
        if isinstance(step, Repeat):
            yield step
            yield from loops_in(step.body)


def nests_of(steps: Iterable[Step]) -> list[Nest]:
    return [step for step in leaves(steps) if isinstance(step, Nest)]


def reads_of(step: Nest | Abort) -> list[Read | Padded]:
    return reads(*step.inputs, *map(expr_of, step.guards if isinstance(step, Nest) else ()))


def accesses_of(step: Nest | Abort) -> list[Read | Padded]:
    return list(dict.fromkeys([*reads_of(step), *([step.target] if isinstance(step, Nest) else [])]))


def written_in(steps: Iterable[Step]) -> set[str]:
    return {nest.written for nest in nests_of(steps)}


def read_in(steps: Iterable[Step]) -> set[str]:
    return {read.tensor for step in leaves(steps) for read in reads_of(step)}


def arrays_used(steps: Iterable[Step]) -> list[str]:
    return list(dict.fromkeys(access.tensor for step in leaves(steps) for access in accesses_of(step)))


def typical_points(steps: Iterable[Step], weight: Callable[[Nest], float] = lambda nest: 1) -> float:
    """Those of all nests in all turns, each times its nest's weight."""
    return sum(
        step.typical_count * typical_points(step.body, weight)
        if isinstance(step, Repeat)
        else step.volume * weight(step)
        for step in steps
        if not isinstance(step, Abort)
    )


def map_expressions(steps: Iterable[Step], change: Callable[[Expr], Expr]) -> Steps[Nest]:
    return tuple(
        replace(step, body=map_expressions(step.body, change)) if isinstance(step, Repeat) else step.map(change)
        for step in steps
    )
