"""Settles the types of a def in which a later statement widens the type of a tensor that earlier ones read.

A = 0   B = A   A = 0.5   ->   `B = A` alone is checked again, and B becomes float32

What is learnt goes into the scope's Storage, for the next check of the whole def.
"""

from __future__ import annotations

import contextlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tcdsl.check.scope import Scope
from tcdsl.parser import syntax
from tcdsl.support.errors import SourceError

Item = syntax.Assignment | syntax.Call


@dataclass(frozen=True)
class Checkpoint:
    """A statement, with as much of the scope before it as it can see."""

    item: Item
    scope: Scope

    @staticmethod
    def before(item: Item, scope: Scope) -> Checkpoint:
        names = {node.name for node in syntax.descendants(item) if isinstance(node, syntax.Name)}
        return Checkpoint(item, _copy(scope, sorted(names)))


def _copy(scope: Scope, names: Sequence[str]) -> Scope:
    return replace(
        scope,
        tensors={name: replace(scope.tensors[name]) for name in names if name in scope.tensors},
        sizes={name: scope.sizes[name] for name in names if name in scope.sizes},
        loops=list(scope.loops),
        open_sizes=set(scope.open_sizes),
        positive=set(scope.positive),
        requirements={},
        warnings=[],
    )


def settle_types(checkpoints: Sequence[Checkpoint], check: Callable[[Scope, Item], object]) -> None:
    """Short statements go first, so that one which reads many tensors waits until they have all changed."""
    jobs = [(point.item.end - point.item.start, position) for position, point in enumerate(checkpoints)]
    readers = defaultdict(list)
    stale = set()
    for job, point in zip(jobs, checkpoints, strict=True):
        for entry in point.scope.tensors.values():
            if not entry.declared:
                readers[point.scope.stored_as(entry.name)].append(job)
                if entry.type is not point.scope.type_of(entry.name):
                    stale.add(job)
    pending = sorted(stale)
    while pending:
        stale.remove(job := heapq.heappop(pending))
        item, saved = checkpoints[job[1]].item, checkpoints[job[1]].scope
        scope = _copy(saved, [*saved.tensors, *saved.sizes])
        for entry in scope.tensors.values():
            if not entry.declared:
                scope.retype(entry)
        written = [scope.stored_as(target.name) for target in syntax.targets(item)]
        types = {name: scope.storage.type_of(name) for name in written if name in readers}
        with contextlib.suppress(SourceError):  # if the final types are at fault too, the next check says so
            check(scope, item)
        for name, type in types.items():
            for reader in readers[name] if scope.storage.type_of(name) is not type else ():
                if reader not in stale:
                    stale.add(reader)
                    heapq.heappush(pending, reader)
