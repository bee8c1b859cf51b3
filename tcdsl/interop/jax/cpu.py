"""A call as XLA runs it on the CPU: machine code on XLA's buffers, entered through cpu.ll.

register(call, is_shard=False)   ->  CustomCall("tcdsl", "4f1c...", scratch_bytes=4224)
"""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
from collections.abc import Sequence
from typing import Any

from tcdsl.codegen import abi
from tcdsl.driver.bound import BoundCall
from tcdsl.driver.bound import Call as Runnable
from tcdsl.driver.cpu import CpuCall
from tcdsl.interop.jax import host
from tcdsl.interop.jax.calls import Call
from tcdsl.interop.jax.handler import CustomCall, Entry, Handler, handler_llvm, key_of
from tcdsl.ir.dtypes import dtype_of
from tcdsl.runtime import jit
from tcdsl.runtime.arrays import copy_from
from tcdsl.runtime.pool import parallel_for
from tcdsl.runtime.targets import cpu_target
from tcdsl.schedule.machines import Cpu

TARGET = "tcdsl"

_SCRATCH_ALIGNMENT = 128
# XLA maps a large result afresh for each call. In small pages, the faults take a sum of 64 MiB four times as long as it
# takes on NumPy's arrays, which ask for huge pages from this size on.
_HUGE_PAGES_FROM = 4 << 20 if hasattr(mmap, "MADV_HUGEPAGE") else math.inf


class _Details(ctypes.Structure):
    """%Details of cpu.ll."""

    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("pool", ctypes.c_void_p),
        ("threads", ctypes.c_int64),
        ("symbol_count", ctypes.c_int64),
        ("symbols", ctypes.POINTER(ctypes.c_int64)),
        ("huge_bytes", ctypes.POINTER(ctypes.c_int64)),
    )


def register(call: Call, runnable: Runnable, is_shard: bool) -> CustomCall:
    prepared, symbols = runnable.prepared, runnable.symbols if isinstance(runnable, BoundCall) else ()
    assert isinstance(prepared, CpuCall)
    code, kernel = prepared.self_contained(symbols)
    demands = kernel.demands(symbols)
    assert demands
    threads, scratch_bytes = demands[0], demands[1] + _SCRATCH_ALIGNMENT
    key = key_of(prepared, is_shard, code.object_code.hex(), list(symbols), threads, scratch_bytes)
    sizes = [*[math.prod(shape) * dtype.itemsize for shape, _, dtype in runnable.layouts], scratch_bytes]
    details = _Details(
        entry=kernel.address,
        pool=parallel_for() if threads > 1 else None,
        threads=threads,
        symbol_count=len(symbols),
        symbols=_words(symbols),
        huge_bytes=_words([size if size >= _HUGE_PAGES_FROM else 0 for size in sizes]),
    )
    repeat = functools.partial(
        _repeat, call.without_constants()
    )  # it also serves later calls that differ only in those
    count = len(prepared.inputs) + len(prepared.outputs)
    with jit.lock:  # so that there is only one handler
        _handler().add(key, Entry(count, scratch_bytes, details, kernel, repeat, is_shard))
    return CustomCall(TARGET, key, scratch_bytes)


def _words(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


def _repeat(call: Call, words: int) -> None:
    """Raise the error of a call that has failed on the arrays whose addresses are there."""
    host.run(call, [copy_from(at, *slot.layout, dtype_of(slot.type)) for slot, at in call.operands_at(words)])


def llvm_for(cpu: Cpu) -> str:
    is_x86 = cpu.triple.startswith("x86_64")
    names = {
        **{word: getattr(abi, word) for word in ("SCRATCH", "ERROR", "PARALLEL_FOR", "THREADS", "ARGUMENTS", "WATCH")},
        "PAGE": mmap.PAGESIZE,
        "MADV_HUGEPAGE": getattr(mmap, "MADV_HUGEPAGE", 0),
        "FLUSHING": 0x8040 if is_x86 else 1 << 24,  # MXCSR's FTZ and DAZ, or FPCR's FZ
        "float_mode": _X86_FLOAT_MODE if is_x86 else _ARM_FLOAT_MODE,
    }
    return handler_llvm("cpu.ll", _SCRATCH_ALIGNMENT, names)


_X86_FLOAT_MODE = """define internal i64 @float_mode() nounwind {
  %word = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %word)
  %mode = load i32, ptr %word
  %wide = zext i32 %mode to i64
  ret i64 %wide
}

define internal void @set_float_mode(i64 %mode) nounwind {
  %word = alloca i64
  store i64 %mode, ptr %word
  call void @llvm.x86.sse.ldmxcsr(ptr %word)
  ret void
}"""
_ARM_FLOAT_MODE = """define internal i64 @float_mode() nounwind {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) nounwind {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}"""


@functools.cache
def _handler() -> Handler:
    return Handler("cpu", [TARGET], llvm_for(cpu_target(None)))
