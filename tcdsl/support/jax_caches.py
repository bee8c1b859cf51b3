"""JAX keeps what it has traced, so it must be told of an option that changes what a trace holds.

with keyed_by("fast"):   jitted(x)   is traced anew, and apart from calls outside the block
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


def keyed_by(precision: str) -> AbstractContextManager[object]:
    """It does nothing unless JAX is loaded, and is new enough to offer this."""
    make = getattr(sys.modules.get("jax"), "make_user_context", None)
    return _context(make)(precision) if make else contextlib.nullcontext()


@functools.cache
def _context(make: Callable[[], Any]) -> Callable[[str], AbstractContextManager[object]]:
    context: Callable[[str], AbstractContextManager[object]] = make()
    return context
