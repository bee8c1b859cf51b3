"""What the descriptions of all targets share: the user's names for a flat nest's indices, and common phrases.

Names(nest, flat).sizes({"w": 16, "m": 4})   ->  "h*w:16 x m:4", where h and w were merged into one index
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import TypeVar

from tcdsl.arith.extents import turns_in, typical
from tcdsl.ir.concrete.program import Order, Repeat, Steps
from tcdsl.ir.loops.nodes import Section
from tcdsl.ir.loops.traverse import instructions_in, values_in
from tcdsl.ir.nests.nest import FlatNest, Nest
from tcdsl.ir.nests.program import Group, nests_in
from tcdsl.ir.nests.values import Element
from tcdsl.ir.tensor.nodes import Const, Expr, Reduction, walk
from tcdsl.lower.bounds.faults import Fault, OutOfBounds
from tcdsl.lower.loops.uses import arrays_used
from tcdsl.support.spelling import counted, listed

REDUCTIONS = {Reduction.SUM: "sum", Reduction.PRODUCT: "product", Reduction.MIN: "minimum", Reduction.MAX: "maximum"}

T = TypeVar("T")


@dataclass(frozen=True)
class KernelPart:
    """One nest, group or loop, not yet flattened, and the code that was written for it."""

    step: Nest | Group[Nest] | Repeat[Nest | Group[Nest]]
    section: Section
    private: Sequence[str]  # the temporaries that exist only a block at a time
    unspoken: Set[str] = frozenset()  # arrays whose nests get no lines, as those of a rerun cover them

    @property
    def nests(self) -> tuple[Nest, ...]:
        return nests_in(self.step)

    def is_spoken_of(self, nest: Nest) -> bool:
        return nest.rerun is not None or self.unspoken.isdisjoint(arrays_used([nest]))

    def find(self, kind: type[T]) -> Iterator[T]:
        """The instructions or values of one kind in the code."""
        for instruction in instructions_in(self.section.body):
            yield from (node for node in (instruction, *values_in(instruction)) if isinstance(node, kind))

    def outline(self, entries: Iterator[Iterable[str]]) -> Iterator[str]:
        """The lines of each nest, from `entries`, under those of the loops that run in order."""

        def lines(steps: Steps[Nest | Group[Nest]], indent: str) -> Iterator[str]:
            for step in steps:
                if not isinstance(step, Repeat):
                    yield from (indent + line for _ in nests_in(step) for line in next(entries))
                elif step.order is Order.ANY and turns_in(step.count) and step is not steps[0]:
                    list(lines(step.body, indent))
                    yield f"{indent}  and the same for the channels that are left over"
                elif step.order is Order.ANY:
                    yield from lines(step.body, indent)
                elif inner := list(lines(step.body, indent + "  ")):
                    yield from (f"{indent}  {loop_heading(step)}", *inner)

        return lines((self.step,), "")

    def group_heading(self, group: Group[Nest], how: str, where: str) -> str:
        members = listed(dict.fromkeys(nest.written for nest in group.body))
        kept = f"; {listed(self.private)} {'stay' if self.private[1:] else 'stays'} in {where}" if self.private else ""
        rows = ", ".join(dict.fromkeys(index.partition("@")[0] for index in group.extents)) or "rows"
        return f"fused: {members} take turns on blocks of {rows}, {how}{kept}"


class Names:
    """A flat nest has one index for each run of the user's that are neighbours in memory."""

    def __init__(self, nest: Nest, flat: FlatNest) -> None:
        self._nest, self._is_grouped = nest, flat.is_grouped
        self._merged: dict[str, list[str]] = {}
        order = list(nest.extents)
        lost = [index for index in order if index not in flat.extents]
        for index in (index for index in order if flat.typical_extents.get(index, 0) > nest.typical_extents[index]):
            alike = [other for other in lost if (other in nest.reduced) == (index in nest.reduced)]
            alike.sort(key=lambda other: (order.index(index) - order.index(other)) % len(order))
            runs = (run for count in range(len(alike), 0, -1) for run in itertools.combinations(alike, count))
            ratio = flat.typical_extents[index] // nest.typical_extents[index]
            run = next((run for run in runs if math.prod(nest.typical_extents[other] for other in run) == ratio), ())
            lost = [other for other in lost if other not in run]
            self._merged[index] = sorted([*run, index], key=order.index)

    def __call__(self, *indices: str) -> str:
        # The compiler's own indices start with @.
        return ", ".join("*".join(self._merged.get(index, [index])).replace("@", "") for index in indices)

    def sizes(self, sizes: Mapping[str, int]) -> str:
        return " x ".join(f"{self(index)}:{size}" for index, size in sizes.items())

    def entry(self, choices: Iterable[str], notes: Iterable[str]) -> Iterator[str]:
        """A nest's lines. A member of a group gets only one, besides its notes."""
        if self._is_grouped:
            yield f"  {'; '.join([self._heading(), *choices])}"
        else:
            yield from (self._heading(), f"  {'; '.join(choices)}")
        yield from (f"{'    ' if self._is_grouped else '  '}{note}" for note in dict.fromkeys(notes))

    def _heading(self) -> str:
        nest, name = self._nest, self._nest.written
        if nest.reduction and nest.ordered:
            return f"{name}: scattered {REDUCTIONS[nest.reduction]}"
        if nest.reduction and nest.reduced:
            return f"{name}: {REDUCTIONS[nest.reduction]} over {', '.join(nest.reduced).replace('@', '')}"
        return f"{name}: {'fill' if isinstance(nest.value, Const) else 'map'}"


def loop_heading(loop: Repeat[object]) -> str:
    count = max(0, typical(loop.count))
    unit = next((unit for unit in ("strip", "piece", "panel") if loop.turn.name.endswith(f"'{unit}")), "turn")
    turns = counted(count, unit) if isinstance(loop.count, int) else f"typically {counted(count, unit)}"
    return f"loop over {stem(loop.turn.name)}{', backwards' * (loop.order is Order.DOWN)}: {turns}"


def stem(name: str) -> str:
    return name.partition("'")[0]


def arrays_in(*roots: Expr) -> list[str]:
    return list(dict.fromkeys(node.array for node in walk(*roots) if isinstance(node, Element)))


def address_source(element: Element) -> str:
    """Why an address is not a linear function of the indices."""
    sources = arrays_in(element.offset)
    return f"depend on the values of {listed(sources)}" if sources else "are not linear in the indices"


def ordered_scatter(flat: FlatNest, names: Names) -> str:
    return f"slow: points can reach the same element, so {names(*flat.ordered)} must run in order"


def checked(fault: Fault) -> str:
    """What a run-time check makes sure of."""
    claim = (
        f"{fault.access} stays inside {fault.where}"
        if isinstance(fault, OutOfBounds)
        else f"{fault.division} does not divide by zero"
    )
    return claim + (f" (line {fault.span.line})" if fault.span else "")
