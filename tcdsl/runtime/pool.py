"""The native thread pool (pool.ll), compiled and loaded when a kernel first needs it.

parallel_for()   ->   the address to pass to a kernel
"""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path
from string import Template

from tcdsl.runtime import disk_cache, jit
from tcdsl.runtime.targets import cpu_target
from tcdsl.schedule.machines import Cpu


def pool_llvm(cpu: Cpu) -> str:
    """A module that defines `tcdsl_parallel_for`, and `tcdsl_reset_pool` to call before it."""
    is_x86 = cpu.triple.startswith("x86_64")
    text = Template(Path(__file__).with_suffix(".ll").read_text(encoding="utf-8")).substitute(
        spin_hint="@llvm.x86.sse2.pause()" if is_x86 else "@llvm.aarch64.isb(i32 15)",
        monotonic_clock=6 if "apple" in cpu.triple else 1,
    )
    return f'target triple = "{cpu.triple}"\n{text}'


@functools.cache
def parallel_for() -> int:
    with jit.lock:  # two threads may get here at once, and there must be one pool
        return _library().addresses["tcdsl_parallel_for"]


@functools.cache
def _library() -> jit.LinkedCode:
    """The cache keeps it loaded for good, as its threads never end."""
    host = cpu_target(None)
    code = disk_cache.remembered(("pool", jit.version(), host), lambda: jit.compile_object(pool_llvm(host), host))
    library = jit.LinkedCode(code, ["tcdsl_parallel_for", "tcdsl_reset_pool"])
    reset = ctypes.CFUNCTYPE(None)(library.addresses["tcdsl_reset_pool"])
    reset()
    os.register_at_fork(after_in_child=reset)
    return library
