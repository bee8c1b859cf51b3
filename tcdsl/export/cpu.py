"""A prepared call as a header and an object file, which also holds the thread pool, `runtime.ll` and `quota.ll`.

cpu_files(interface, call)   ->   {"conv2d.h": b"...", "conv2d.o": b"\\x7fELF..."}

Each object has its own copy of that code, built for its own processor. The variables are weak symbols, which the
linker merges, so all kernels of a program share one pool and each thread's scratch memory.
"""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path
from string import Template

from tcdsl.arith.extents import typical
from tcdsl.codegen import abi
from tcdsl.codegen.llvm import print_llvm
from tcdsl.driver.cpu import CpuCall
from tcdsl.export.cpu_entries import Needs, print_entries
from tcdsl.export.header import header, prototype
from tcdsl.export.interface import Interface, Status
from tcdsl.runtime import quota
from tcdsl.runtime.jit import compile_object
from tcdsl.runtime.pool import pool_llvm
from tcdsl.runtime.scratch import MAX_KEPT_BYTES
from tcdsl.schedule.machines import Cpu

_LINUX = {
    "get_affinity": "call i32 @sched_getaffinity(i32 0, i64 128, ptr %mask)",
    "online_cores": 84,  # _SC_NPROCESSORS_ONLN
    "any_library": 0,  # RTLD_DEFAULT
    "keep_loaded": 0x1005,  # RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE
    "huge_pages": 14,  # MADV_HUGEPAGE
    "once_signature": 0,  # PTHREAD_ONCE_INIT
}
_APPLE = {
    "get_affinity": "add i32 -1, 0",
    "online_cores": 58,
    "any_library": -2,
    "keep_loaded": 0x91,
    "huge_pages": 0,
    "once_signature": 0x30B1BCBA,
}


def cpu_files(interface: Interface, call: CpuCall) -> dict[str, bytes]:
    name, loops, cpu = interface.name, call.lower(), call.cpu
    needs = Needs(abi.padded(loops.workspace_bytes), abi.padded(loops.private_bytes), abi.max_chunks(loops.body))
    shared, private, chunks = map(typical, needs)
    usage = f"""
        Link {name}.o with -lm -pthread. Any number of threads may call at once.
        A call {"at the sizes planned for" if interface.symbols else ""} uses up to {chunks}
        thread{"s" * (chunks > 1)}, limited by TCDSL_NUM_THREADS, else OMP_NUM_THREADS, else the usable cores, and
        allocates {shared} bytes of scratch memory, plus {private} for each thread."""
    failures = {
        Status.ERROR_MEMORY: "there is no memory for the scratch space",
        Status.ERROR_THREADS: f"TCDSL_NUM_THREADS is set, but not to a number from 1 to {abi.MAX_THREADS}",
    }
    declaration = f"{prototype(name, interface.parameters())};"
    private_code = f"{print_llvm(loops, cpu)}\n{_runtime(cpu)}"
    private_code = re.sub(r"(?m)^define (?!internal )", "define internal ", private_code)
    return {
        f"{name}.h": header(interface, f"{cpu.name} ({cpu.triple})", usage, failures, declaration),
        f"{name}.o": compile_object(private_code + print_entries(interface, needs, cpu), cpu),
    }


def _runtime(cpu: Cpu) -> str:
    """The code around the kernel, with names that no C function can have."""
    parts = [Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("runtime.ll", "quota.ll")]
    own = Template("".join(parts)).substitute(
        _APPLE if "apple" in cpu.triple else _LINUX,
        **{status.name: status.value for status in Status},
        **{word: getattr(abi, word) for word in ("SCRATCH", "ERROR", "PARALLEL_FOR", "THREADS", "ARGUMENTS")},
        ERROR_WORDS=abi.ERROR_WORDS,
        MAX_THREADS=abi.MAX_THREADS,
        MAX_KEPT_BYTES=MAX_KEPT_BYTES,
        ENTRY=abi.ENTRY,
        groups_path=_string(f"{quota.PROCESS}/cgroup"),
        mounts_path=_string(f"{quota.PROCESS}/mountinfo"),
        usual_v1=_string(f"{quota.USUAL_MOUNT}/cpu"),
        usual_v2=_string(quota.USUAL_MOUNT),
    )
    text = re.sub(r"(?m)^target triple.*", "", pool_llvm(cpu)) + own
    # Objects share variables only if they agree on how to use them.
    version = hashlib.sha256(text.encode()).hexdigest()[:8]
    names = {name: f"tcdsl.runtime.{name}" for name in re.findall(r"(?m)^define [^@]*@(\w+)", text)}
    names |= {name: f"tcdsl.{version}.{name}" for name in re.findall(r"(?m)^@(\w+) =", text)}
    text = re.sub(r"@([\w.]+)", lambda match: f"@{names.get(match[1], match[1])}", text)
    return text.replace("= internal global", "= weak hidden global")


def _string(text: str) -> str:
    data = os.fsencode(text) + b"\0"
    return f"[{len(data)} x i8] [{', '.join(f'i8 {byte}' for byte in data)}]"
