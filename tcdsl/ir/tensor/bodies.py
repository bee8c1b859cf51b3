"""Going through the body of a def, whose statements may be inside loops.

for t in 0:T { Y(t) = ... }      ->      that statement, with the one loop around it
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from tcdsl.ir.tensor.nodes import Body, Loop, Statement


def in_their_loops(body: Body, around: tuple[Loop, ...] = ()) -> Iterator[tuple[Statement, tuple[Loop, ...]]]:
    """Each statement in the order of the text, with the loops around it, the outermost first."""
    for item in body:
        if isinstance(item, Loop):
            yield from in_their_loops(item.body, (*around, item))
        else:
            yield item, around


def loops_in(body: Body) -> Iterator[Loop]:
    """Each comes before those inside it."""
    for item in body:
        if isinstance(item, Loop):
            yield item
            yield from loops_in(item.body)


def expand_body(body: Body, replacements: Callable[[Statement], Iterable[Statement | Loop]]) -> Body:
    """The body with each statement's replacements in its place."""
    items: list[Statement | Loop] = []
    for item in body:
        if isinstance(item, Loop):
            items.append(replace(item, body=expand_body(item.body, replacements)))
        else:
            items += replacements(item)
    return tuple(items)


def map_body(body: Body, change: Callable[[Statement], Statement]) -> Body:
    return expand_body(body, lambda statement: [change(statement)])


def over_all_turns(statement: Statement, around: Sequence[Loop]) -> Statement:
    """The statement with its loops' variables as its first indices. It has the points of all turns, but no order."""
    return replace(statement, indices=(*(loop.index for loop in around), *statement.indices))
