"""The prepared calls of this process that follow tuning records, so that the tuner can reach them all.

retune(key, record)   ->   each call that the key is for runs the record's plans from its next call on
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Protocol


class Follower(Protocol):
    def follow(self, key: str, record: bytes | None) -> None:
        """Take this record if the key is one of the call's own."""


_LIVE: weakref.WeakValueDictionary[int, Follower] = weakref.WeakValueDictionary()


def enrol(call: Follower) -> None:
    _LIVE[id(call)] = call


def live_calls() -> Iterator[Follower]:
    return (call for reference in _LIVE.valuerefs() if (call := reference()))


def retune(key: str, record: bytes | None) -> None:
    for call in live_calls():
        call.follow(key, record)
