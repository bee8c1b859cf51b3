"""A bounded cache that drops its least recently used entry.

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
        while len(self._entries) > self.capacity:
            entries = self._entries.copy()
            oldest, _ = min(entries.items(), key=lambda item: item[1].last_use)
            self._entries.pop(oldest, None)
        return stored.value
