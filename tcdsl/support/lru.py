"""A bounded cache that drops its least recently used entries.

cache = Lru(2); cache.put("a", 1); cache.get("a")   ->  1
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(slots=True)
class _Entry(Generic[T]):
    value: T
    last_use: int


class Lru(Generic[T]):
    """Every step is one atomic dict operation, so threads need no lock and a fork cannot inherit one."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: dict[Hashable, _Entry[T]] = {}
        self._clock = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> T | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.last_use = next(self._clock)
        return entry.value

    def put(self, key: Hashable, value: T) -> T:
        """Returns the value now stored, which is another thread's if that came first."""
        stored = self._entries.setdefault(key, _Entry(value, next(self._clock)))
        if len(self._entries) > self.capacity:
            # An eighth goes at once, since finding the oldest takes a look at all.
            entries = sorted(self._entries.copy().items(), key=lambda item: -item[1].last_use)
            for oldest, _ in entries[self.capacity - self.capacity // 8 :]:
                self.drop(oldest)
        return stored.value

    def drop(self, key: Hashable) -> None:
        self._entries.pop(key, None)
