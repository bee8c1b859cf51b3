"""Borrowing PyTorch's OpenMP threads. They spin when idle, so a second thread pool would compete with them.

torch_threads()        ->   what torch.get_num_threads() gives, or 0 if PyTorch is not loaded
shared_parallel_for()  ->   the address of its GOMP_parallel, or 0 if there is none that is safe to call
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_first_process = os.getpid()


def torch_threads() -> int:
    get = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return get() if get else 0


@functools.cache
def shared_parallel_for() -> int:
    """Call it only once PyTorch is loaded."""
    if _was_forked():  # the runtime would wait for ever for the parent's workers
        return 0
    try:
        # A look-up through PyTorch's own library finds the runtime that it links to, and no other.
        library = ctypes.CDLL(sys.modules["torch._C"].__file__, os.RTLD_NOLOAD)
        return ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, KeyError, OSError):
        return 0


def _was_forked() -> bool:
    """The fork may have come before tcdsl was imported."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and multiprocessing.get_start_method(True) == "fork":
        return True
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except (OSError, IndexError, ValueError):
        flags = 0
    return os.getpid() != _first_process or bool(flags & _FORKED_WITHOUT_EXEC)


os.register_at_fork(after_in_child=shared_parallel_for.cache_clear)
