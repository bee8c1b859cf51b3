"""Going through the body of a def, whose statements may be inside loops.

for t in 0:T { Y(t) = ... }      ->      that statement, with the one loop around it
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from tcdsl.ir.tensor.nodes import Binary, Body, Expr, Index, Loop, Statement, variables, walk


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


def assigned_part(statement: Statement) -> tuple[tuple[Index, ...], tuple[Expr, ...]]:
    """The indices and guards that say which elements a `keeps_rest` statement assigns: those with no reduced index.

    Y(i, j) +=! X(i, k) where k in 0:N, if i > j && k <= j      ->      i and j, and the guard i > j
    """
    left = variables(*statement.subscripts)
    reduced = {index.name for index in statement.indices if index.name not in left}
    sides = walk(*statement.guards, into=lambda node: node.operands if _is_conjunction(node) else ())
    guards = tuple(side for side in sides if not _is_conjunction(side) and reduced.isdisjoint(variables(side)))
    return tuple(index for index in statement.indices if index.name in left), guards


def _is_conjunction(node: Expr) -> bool:
    return isinstance(node, Binary) and node.op == "&&"
