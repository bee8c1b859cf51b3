"""Whether two accesses to a tensor may meet at one element, and in which order. The sizes are unknown.

for t in 0:T { Y(t) = Y(t - 1) ?? 0 }      the read is *settled*: nothing writes its element afterwards
for t in 0:T { U(i) = 2 * U(i) }           this one is not

What is not affine, such as a lookup, may have any value. So "may" can be wrong, and "cannot" is sure.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tcdsl.arith.logic import TRUE, any_of, conjunction, within
from tcdsl.arith.overflow import may_wrap
from tcdsl.ir.tensor.bodies import assigned_part
from tcdsl.ir.tensor.build import binary
from tcdsl.ir.tensor.nodes import Body, Expr, Index, Loop, Statement, Var, reads, substitute, variables
from tcdsl.ir.types import Type

Path: TypeAlias = tuple[int, ...]  # the position in the def's body, then in that loop's body, and so on


@dataclass(frozen=True, eq=False)
class Site:
    """A statement in its place."""

    statement: Statement
    path: Path
    around: tuple[Loop, ...]

    @property
    def turns(self) -> tuple[Index, ...]:
        return tuple(loop.index for loop in self.around)

    def is_inside(self, loop: Path) -> bool:
        return self.path[: len(loop)] == loop

    def access(self, subscripts: Sequence[Expr], domain: Statement | None = None) -> Access:
        domain = domain or self.statement
        return Access(self, tuple(subscripts), domain.indices, domain.guards)

    @property
    def written(self) -> Access:
        """The elements that the statement reaches."""
        statement = self.statement
        indices, guards = assigned_part(statement) if statement.keeps_rest else (statement.indices, statement.guards)
        return Access(self, statement.subscripts, indices, guards)


@dataclass(frozen=True)
class Access:
    """The elements at `subscripts`, for each point of `indices` where `guards` hold. No subscripts stand for all."""

    site: Site
    subscripts: tuple[Expr, ...]
    indices: tuple[Index, ...]
    guards: tuple[Expr, ...]


def sites_in(body: Body, path: Path = (), around: tuple[Loop, ...] = ()) -> Iterator[Site]:
    for position, item in enumerate(body):
        if isinstance(item, Loop):
            yield from sites_in(item.body, (*path, position), (*around, item))
        else:
            yield Site(item, (*path, position), around)


class Accesses:
    def __init__(self, body: Body) -> None:
        self.sites = {site.path: site for site in sites_in(body)}
        self.writers: dict[str, list[Site]] = defaultdict(list)
        self._depths: dict[str, int] = {}  # of a local: the loops whose each turn has a new one
        for site in self.sites.values():
            self.writers[site.statement.target].append(site)
            for depth, loop in enumerate(site.around, 1):
                self._depths.update(dict.fromkeys(loop.locals, depth))
        self.writers = dict(self.writers)

    def changed(self, site: Site) -> Access:
        """A `!` changes every element, though before a tensor's first statement nobody has seen them."""
        statement = site.statement
        if statement.reset and not statement.keeps_rest and site is not self.writers[statement.target][0]:
            return Access(site, (), (), ())
        return site.written

    def is_settled(self, tensor: str, read: Access, is_after: bool = False) -> bool:
        """Whether the read sees final values. It comes before its own statement's write, unless it `is_after`."""
        return not any(self.overwrites(writer, read, is_after) for writer in self.writers.get(tensor, ()))

    def overwrites(self, writer: Site, access: Access, is_after: bool = False) -> bool:
        """Whether `writer` may change an element once `access` has met it."""
        return self.may_follow(writer.statement.target, access, self.changed(writer), at_once=not is_after)

    def unsettled_reads(self, site: Site) -> set[str]:
        """The tensors that the statement reads while they are still changing."""
        found = reads(*site.statement.expressions)
        return {x.tensor for x in found if not self.is_settled(x.tensor, site.access(x.subscripts))}

    def may_follow(self, tensor: str, first: Access, second: Access, at_once: bool = False) -> bool:
        """Whether `second` may meet an element that `first` has. With `at_once`, in the same statement too."""
        depth = self._depths.get(tensor, 0)
        a, b = first.site, second.site
        orders: list[Expr] = []
        same: list[Expr] = []
        for level, loop in enumerate(a.around[depth:], depth):
            if not b.is_inside(a.path[: level + 1]):
                break
            turn, other = Var(loop.index.name), _other(loop.index.name)
            orders.append(conjunction([*same, binary(">" if loop.is_reversed else "<", turn, other)]))
            same.append(binary("==", turn, other))
        if a.path < b.path or (at_once and a is b):
            orders.append(conjunction(same))
        return bool(orders) and _may_meet(first, second, depth, any_of(orders))


def may_overlap(first: Access, second: Access) -> bool:
    """Whether two accesses of one statement may meet in the same turn."""
    return _may_meet(first, second, len(first.site.around), TRUE)


def _other(name: str) -> Var:
    return Var(f"{name}'")


def _may_meet(first: Access, second: Access, shared_loops: int, order: Expr) -> bool:
    own = (*second.site.turns[shared_loops:], *second.indices)
    others = {index.name: _other(index.name) for index in own}
    first, second = replace(first, indices=(*first.site.turns, *first.indices)), replace(second, indices=own)
    pairs = zip(first.subscripts, second.subscripts, strict=False)
    same_element = [binary("==", a, substitute(b, others)) for a, b in pairs]
    return _may_hold(conjunction([*same_element, _domain(first), substitute(_domain(second), others), order]))


def _domain(access: Access) -> Expr:
    ranges = [test for index in access.indices for test in within(index.start, Var(index.name), index.stop)]
    return conjunction([*ranges, *access.guards])


@functools.lru_cache(maxsize=4096)
def _may_hold(condition: Expr) -> bool:
    from tcdsl.arith.integer_sets import Answer, first_point  # isl is slow to import, and only loops need it here

    box = dict.fromkeys(variables(condition), Type.INDEX.limits)
    return first_point(box, condition, lambda x: x.type is not Type.INDEX or may_wrap(x)) is not Answer.NOWHERE
