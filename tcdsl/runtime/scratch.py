"""Scratch memory for kernels. Fresh pages are slow, so each calling thread keeps its block between calls.

reserve(1 << 20).address   ->   1 MiB or more, aligned to a page
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import threading

from tcdsl.arith.integers import round_up
from tcdsl.codegen.abi import WATCH

MAX_KEPT_BYTES = 256 << 20
_HUGE_PAGE = 2 << 20


class Scratch:
    """`size` bytes at `address`, and a record for a kernel's error. Freed with the last reference."""

    __slots__ = ("_pages", "address", "error", "error_address", "size")

    def __init__(self, size: int) -> None:
        unit = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else mmap.PAGESIZE
        self.size = round_up(max(size, 1), unit)
        try:
            # Private, or a forked child would share it. The extra unit leaves room to align.
            self._pages = mmap.mmap(-1, self.size + unit, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError):
            raise MemoryError(f"cannot allocate {size:,} bytes of scratch memory for a kernel") from None
        if unit == _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):  # only advice, which a system may not take
                self._pages.madvise(mmap.MADV_HUGEPAGE)
        self.address = round_up(ctypes.addressof(ctypes.c_char.from_buffer(self._pages)), unit)
        self.error = (ctypes.c_int64 * (WATCH + 1))()
        self.error_address = ctypes.addressof(self.error)


class _Kept(threading.local):
    scratch: Scratch | None = None


_kept = _Kept()


def reserve(size: int) -> Scratch:
    """Memory for one call from this thread. Hold the result for as long as the call runs."""
    scratch = _kept.scratch
    if scratch is None or scratch.size < size:
        # A new block's pages all fault again, so sizes that keep growing must seldom need one.
        scratch = Scratch(max(size, min(2 * scratch.size, MAX_KEPT_BYTES)) if scratch else size)
        if size <= MAX_KEPT_BYTES:
            _kept.scratch = scratch
    return scratch


def swap_kept(scratch: Scratch | None) -> Scratch | None:
    """Keep this block for the thread's next calls, and give the one that was kept."""
    kept, _kept.scratch = _kept.scratch, scratch
    return kept
