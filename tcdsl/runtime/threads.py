"""How many threads a kernel may use.

set_num_threads(4); get_num_threads()   ->   4
"""

from __future__ import annotations

import operator
import os
import re

from tcdsl.codegen.abi import MAX_THREADS
from tcdsl.runtime.openmp import torch_threads
from tcdsl.runtime.quota import quota_cores
from tcdsl.support.errors import ArgumentError, Error

_count: int | None = None  # the number that the user gave to tcdsl
_fallback: int | None = None
_rationed: dict[int, int] = {}  # what to use instead of the numbers that PyTorch picks by itself


class ThreadCountError(Error, ValueError):
    """A number of threads that cannot be used."""


def set_num_threads(n: int) -> None:
    """Let kernels use `n` threads, the caller's among them. Results do not depend on it."""
    global _count
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise ArgumentError(f"the number of threads must be an integer, not {n!r}", hint="pass 1 or more")
    count = operator.index(n)
    if not 1 <= count <= MAX_THREADS:
        raise ThreadCountError(f"cannot use {count} threads", hint=f"pass a number from 1 to {MAX_THREADS}")
    _count = count


def get_num_threads() -> int:
    """The number set, else TCDSL_NUM_THREADS, else PyTorch's if it is loaded, else OMP_NUM_THREADS, else the cores.

    A number that nobody chose stays within the CPU quota of the process's container.
    """
    global _count, _fallback, _rationed
    if _count is None and _fallback is None:
        _count, (_fallback, _rationed) = _from_variable(), _defaults()
    if _count:
        return _count
    theirs = torch_threads()
    return _rationed.get(theirs) or (theirs if theirs < MAX_THREADS else MAX_THREADS) or _fallback or 1


def _from_variable() -> int | None:
    text = os.environ.get("TCDSL_NUM_THREADS", "").strip()
    if text and not 1 <= _number(text) <= MAX_THREADS:
        hint = f"set it to a number from 1 to {MAX_THREADS}, or unset it"
        raise ThreadCountError(f"TCDSL_NUM_THREADS is {text!r}, which is no number of threads", hint=hint)
    return int(text) if text else None


def _defaults() -> tuple[int, dict[int, int]]:
    # OpenMP's variable may list a count for each level of nesting. Like OpenMP, pass over a bad value.
    if count := _number(os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()):
        return min(count, MAX_THREADS), {}
    usable, limit = _usable_cores(), min(quota_cores() or MAX_THREADS, MAX_THREADS)
    # PyTorch knows of no quota. It counts the cores, with or without their second hardware threads.
    unchosen = [cores // share for cores in (usable, os.cpu_count() or 1) for share in (1, 2)]
    return min(usable, limit), {count: limit for count in unchosen if count > limit}


def _number(text: str) -> int:
    return int(text) if re.fullmatch(r"\+?[0-9]{1,9}", text) else 0


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
