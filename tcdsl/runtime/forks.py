"""Makes a fork wait until no other thread is compiling. Else the child could inherit an import's lock, held for ever.

@compiler_entry
def check(name): ...
"""

from __future__ import annotations

import contextvars
import functools
import logging  # noqa: F401
import os
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from tcdsl.runtime import jit  # noqa: F401
from tcdsl.support.stack import with_deep_stack
from tcdsl.support.untraced import unread

P = ParamSpec("P")
T = TypeVar("T")

_PATIENCE = 30  # seconds, in case the compiling thread waits for the forking one

_door = threading.RLock()
_visits: set[object] = set()
_own_visit: contextvars.ContextVar[object] = contextvars.ContextVar("visit", default=None)  # a deep stack inherits it


def compiler_entry(function: Callable[P, T]) -> Callable[P, T]:
    """For what runs a stage of the compiler: it gets a deep stack if it needs one, and no fork splits it."""
    deep = with_deep_stack(function)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if _own_visit.get():
            return deep(*args, **kwargs)
        token = _own_visit.set(visit := object())
        try:
            with _door:
                _visits.add(visit)
            return unread(deep)(*args, **kwargs)
        finally:
            _visits.discard(visit)
            _own_visit.reset(token)

    return wrapper


def _wait_for_others() -> None:
    _door.acquire()
    deadline = time.monotonic() + _PATIENCE
    while _visits - {_own_visit.get()} and time.monotonic() < deadline:
        time.sleep(0.001)


def _forget_others() -> None:
    _visits.intersection_update({_own_visit.get()})
    _door.release()


# The last hook to be registered runs first. `logging` and `jit` are imported above because theirs take locks that
# a compiling thread needs in order to finish.
os.register_at_fork(before=_wait_for_others, after_in_parent=_door.release, after_in_child=_forget_others)
