"""Pauses Python's garbage collector while a kernel compiles.

with collector_paused():
    code = assemble(lower(program, cpu), cpu)

A compile makes very many small objects and drops nearly all of them by its end. Searching them for cycles meanwhile
takes a twentieth of its time.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Of several threads, the one that found the collector running starts it again."""
    was_running = gc.isenabled()
    try:
        if was_running:
            gc.disable()
        yield
    finally:
        if was_running:
            gc.enable()
