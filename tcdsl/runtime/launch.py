"""Object code loaded into this process and called on addresses.

kernel = LoadedKernel(code, argument_count=2, workspace_bytes=0, private_bytes=0, max_chunks=1)
kernel.run(X.ctypes.data, Y.ctypes.data)   ->   None, or (site, details) after a failed check

A kernel with run-time sizes takes the value of each symbol after the addresses, and its needs are formulas in those.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from tcdsl.codegen import abi
from tcdsl.runtime.formulas import evaluator
from tcdsl.runtime.jit import LinkedCode
from tcdsl.runtime.openmp import shared_parallel_for, torch_threads
from tcdsl.runtime.pool import parallel_for
from tcdsl.runtime.scratch import reserve
from tcdsl.runtime.shared_chunks import chunk_functions_for
from tcdsl.runtime.signals import handles_signals, run_watched, watch_code
from tcdsl.runtime.threads import get_num_threads

if TYPE_CHECKING:
    from tcdsl.arith.extents import Extent

TOO_LARGE = -2  # the site of a call that is refused for its scratch memory

# ctypes releases the GIL. With no argument types it passes a bytes object's address, at the least cost.
_KernelFunction = ctypes.CFUNCTYPE(ctypes.c_int)


Failure: TypeAlias = tuple[int, Sequence[int]]  # a site and its details


class Runner(Protocol):
    """A LoadedKernel, or what stands in front of one."""

    def run(self, *words: int) -> Failure | None: ...


class LoadedKernel:
    """A kernel's code, which is unloaded with this object. Several threads may run it at once."""

    def __init__(
        self,
        object_code: bytes,
        argument_count: int,
        workspace_bytes: Extent,
        private_bytes: Extent,
        max_chunks: Extent,
        polls: Extent = False,
        symbol_count: int = 0,
        excess_bytes: Extent = 0,
    ) -> None:
        """Ctrl-C can stop a call for which `polls` is above 0. One with `excess_bytes` above 0 is not run."""
        self._library = LinkedCode(object_code, [abi.ENTRY], uses=chunk_functions_for(object_code))
        self.address = self._library.addresses[abi.ENTRY]
        self._entry: Callable[[bytes], int] = _KernelFunction(self.address)
        self._pack = struct.Struct(f"{abi.ARGUMENTS + argument_count}P{symbol_count}q").pack
        self._argument_count = argument_count
        self._needs: Any = abi.padded(workspace_bytes), abi.padded(private_bytes), max_chunks, polls, excess_bytes
        is_known = all(isinstance(need, int) for need in self._needs)
        self._needs_at = None if is_known else evaluator(self._needs, symbol_count)

    def demands(self, symbols: Sequence[int]) -> tuple[int, int] | None:
        """The threads and the scratch bytes for a caller that packs its own arguments. None if the call is refused."""
        shared_bytes, worker_bytes, chunks, _, excess = self._needs_at(*symbols) if self._needs_at else self._needs
        threads = get_num_threads() if chunks > 1 else 1
        return None if excess > 0 else (threads, shared_bytes + worker_bytes * max(1, min(threads, chunks)))

    def run(self, *words: int) -> Failure | None:
        needs = self._needs_at(*words[self._argument_count :]) if self._needs_at else self._needs
        shared_bytes, worker_bytes, chunks, polls, excess = needs
        if excess > 0:
            return TOO_LARGE, ()
        if chunks <= 1 or (threads := get_num_threads()) == 1:
            pool, threads, workers = 0, 1, 1
        else:
            # With another count than PyTorch's, OpenMP would end and start workers at every change of hands.
            pool = (threads == torch_threads() and shared_parallel_for()) or parallel_for()
            workers = threads if threads < chunks else chunks
        scratch = reserve(shared_bytes + worker_bytes * workers)
        call = self._pack(scratch.address, scratch.error_address, pool, threads, *words)
        if run_watched(self.address, call) if polls > 0 and handles_signals() else self._entry(call):
            site, count, *details = scratch.error
            return site, details[:count]
        return None


def load_helpers() -> None:
    """Compile now what the first large call would, so that its time is its own."""
    parallel_for()
    watch_code()
