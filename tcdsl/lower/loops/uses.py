"""What steps read and write, loops included, and the changing of steps inside loops.

written_in([for t { Y(t) = X(t) }])   ->   {"Y"}
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeAlias, TypeVar

from tcdsl.ir.concrete.program import Abort, Repeat, Steps, leaves
from tcdsl.ir.nests.cost import computed_nodes, cost, own_cost
from tcdsl.ir.nests.nest import Nest
from tcdsl.ir.tensor.nodes import Expr, Padded, Read, reads, rewrite
from tcdsl.ir.types import Type

Loop: TypeAlias = Repeat[Nest]
Step: TypeAlias = Nest | Abort | Loop
Leaf = TypeVar("Leaf", bound=Nest | Abort)

_CONTRACTION_REUSE = 4
_CONTRACTION_COST = 6  # a product of two or three reads


def loops_in(steps: Iterable[Step]) -> Iterator[Loop]:
    """Each comes before those inside it."""
    for step in steps:
        if isinstance(step, Repeat):
            yield step
            yield from loops_in(step.body)


def nests_of(steps: Iterable[Step]) -> list[Nest]:
    return [step for step in leaves(steps) if isinstance(step, Nest)]


def reads_of(step: Nest | Abort) -> list[Read | Padded]:
    return list(_reads_in(step.inputs))


@functools.lru_cache(maxsize=4096)
def _reads_in(roots: tuple[Expr, ...]) -> tuple[Read | Padded, ...]:
    return tuple(reads(*roots))


def accesses_of(step: Nest | Abort) -> list[Read | Padded]:
    return list(dict.fromkeys([*reads_of(step), *([step.target] if isinstance(step, Nest) else [])]))


def written_in(steps: Iterable[Step]) -> set[str]:
    return {nest.written for nest in nests_of(steps)}


def read_in(steps: Iterable[Step]) -> set[str]:
    return {read.tensor for step in leaves(steps) for read in reads_of(step)}


def arrays_used(steps: Iterable[Step]) -> list[str]:
    return list(dict.fromkeys(access.tensor for step in leaves(steps) for access in accesses_of(step)))


def conflict(a: Iterable[Step], b: Iterable[Step]) -> bool:
    """Whether one writes an array that the other uses."""
    a, b = list(a), list(b)
    return not (written_in(a).isdisjoint(arrays_used(b)) and written_in(b).isdisjoint(arrays_used(a)))


def work_of(steps: Iterable[Step]) -> int:
    """The typical cost of all points of all nests in all turns."""
    return sum(
        step.typical_count * work_of(step.body)
        if isinstance(step, Repeat)
        else step.volume * (1 + value_cost(step.value, step.condition))
        for step in steps
        if not isinstance(step, Abort)
    )


def value_cost(*roots: Expr) -> int:
    """Without the arithmetic of addresses, which most points share with others."""
    nodes = (node for node in computed_nodes(*roots) if node.type is not Type.INDEX)
    return sum(own_cost(node) + isinstance(node, Read | Padded) for node in nodes)


def is_contraction(nest: Nest) -> bool:
    """Whether it uses each element so often that it needs tiles of many rows."""
    largest = max(nest.points_of(access) for access in accesses_of(nest))
    return nest.volume >= _CONTRACTION_REUSE * largest and cost(nest.value) <= _CONTRACTION_COST


def map_steps(steps: Iterable[Step], change: Callable[[Nest | Abort], Nest | Abort]) -> Steps[Nest]:
    return tuple(
        replace(step, body=map_steps(step.body, change)) if isinstance(step, Repeat) else change(step) for step in steps
    )


def map_accesses(step: Leaf, name: str, change: Callable[[Read | Padded], Expr]) -> Leaf:
    """With the reads and the target that name one array changed."""

    def rule(node: Expr) -> Expr:
        return change(node) if isinstance(node, Read | Padded) and node.tensor == name else node

    if all(access.tensor != name for access in accesses_of(step)):
        return step
    return step.map(lambda expr: rewrite(expr, rule))  # type: ignore[return-value]


def carrying(steps: Iterable[Step], name: str) -> Steps[Nest]:
    """With each loop that writes an array carrying it."""
    return tuple(
        replace(step, body=carrying(step.body, name), carried=step.carried | {name})
        if isinstance(step, Repeat) and name in written_in([step])
        else step
        for step in steps
    )
