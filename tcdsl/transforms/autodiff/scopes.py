"""The last touches that make a derivative's statements a valid body: no dead code, first values, and locals.

for t in 0:T { S +=! X(t, k)  Unused = 2 * S  Y += S }
->   Y = 0   for t in 0:T { S +=! X(t, k)  Y += S }, with S as a local of the loop

A tensor's *depth* is the number of loops whose each turn has a new one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from tcdsl.ir.tensor.nodes import Body, Expr, Index, Loop, Reduction, Statement, statements_in

# From a tensor's name, subscripts to name the indices after, and the loops around.
_Zeros = Callable[[str, Sequence[Expr], Sequence[Index]], Statement]


def needed_part(body: Body, needed: set[str], given: Collection[str] = ()) -> Body:
    """The statements that the tensors `needed` depend on, whose reads join that set. Those `given` need none."""
    kept: list[Statement | Loop] = []
    for item in reversed(body):
        if isinstance(item, Loop):
            count = -1
            while count < (count := len(needed)):  # the turn before may need more
                inner = needed_part(item.body, needed, given)
            kept += [replace(item, body=inner)] if inner else []
        elif item.target in needed and item.target not in given:
            kept.append(item)
            needed |= item.tensors_read
    return tuple(reversed(kept))


def with_first_values(body: Body, zeros: _Zeros, depths: dict[str, int], turns: tuple[Index, ...] = ()) -> Body:
    """Each tensor in `depths` gets its `zeros` where the language does not imply them, and leaves `depths`."""
    items: list[Statement | Loop] = []
    for item in body:
        statements = list(statements_in([item]))
        firsts = {statement.target: statement for statement in reversed(statements)}
        for name in dict.fromkeys(x for s in statements for x in (*sorted(s.tensors_read), s.target)):
            if depths.get(name) == len(turns):
                del depths[name]
                first = firsts.get(name)
                if isinstance(item, Statement) and name not in item.tensors_read:
                    item = replace(item, reset=True) if item.reduction is Reduction.SUM else item
                elif isinstance(item, Statement) or first is None or (first.reduction and not first.reset):
                    items.append(zeros(name, first.subscripts if first else (), turns))
        if isinstance(item, Loop):
            item = replace(item, body=with_first_values(item.body, zeros, depths, (*turns, item.index)))
        items.append(item)
    return tuple(items)


def with_locals(body: Body, depth_of: Callable[[str], int], depth: int = 0) -> Body:
    """Loops list their locals, and a `!` on a tensor that is carried keeps the rest."""
    items: list[Statement | Loop] = []
    for item in body:
        if isinstance(item, Loop):
            targets = dict.fromkeys(statement.target for statement in statements_in(item.body))
            own = tuple(name for name in targets if depth_of(name) == depth + 1)
            items.append(replace(item, body=with_locals(item.body, depth_of, depth + 1), locals=own))
        else:
            items.append(replace(item, keeps_rest=item.reset and depth_of(item.target) < depth))
    return tuple(items)
