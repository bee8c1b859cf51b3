"""The one function that XLA calls (handler.ll), and the table in which it finds a kernel by its key.

key, scratch_bytes = register(runnable, repeat, False)   ->  "4f1c...", 4224

An executable holds only the key, which is a hash of the code and of how it is called. So one that comes from JAX's
persistent cache or `jax.export` runs the same code or fails with a message. Kernels stay loaded for good, since JAX
does not say when the last executable that names one has finished.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any, TypeAlias

import jax

from tcdsl.codegen import abi
from tcdsl.driver.bound import BoundCall
from tcdsl.driver.bound import Call as Runnable
from tcdsl.driver.cpu import CpuCall
from tcdsl.interop.jax import requirements
from tcdsl.runtime import disk_cache, jit
from tcdsl.runtime.launch import LoadedKernel
from tcdsl.runtime.pool import parallel_for
from tcdsl.runtime.store import digest
from tcdsl.runtime.targets import cpu_target
from tcdsl.schedule.machines import Cpu

TARGET = "tcdsl"

# Where the handler finds the fields of xla/ffi/api/c_api.h, in bytes, and the values that it takes from there.
OFFSETS = {
    "CallFrame.extension_start": 8,
    "CallFrame.api": 16,
    "CallFrame.args.size": 56,
    "CallFrame.args.args": 72,
    "CallFrame.rets.size": 96,
    "CallFrame.rets.rets": 112,
    "CallFrame.attrs.size": 136,
    "CallFrame.attrs.types": 144,
    "CallFrame.attrs.attrs": 160,
    "Extension_Base.type": 8,
    "Metadata_Extension.metadata": 24,
    "Metadata.api_version.struct_size": 8,
    "Metadata.api_version.extension_start": 16,
    "Metadata.api_version.major_version": 24,
    "Metadata.api_version.minor_version": 28,
    "Metadata.traits": 32,
    "Api.XLA_FFI_Error_Create": 48,
    "Error_Create_Args.extension_start": 8,
    "Error_Create_Args.message": 16,
    "Error_Create_Args.errc": 24,
    "Buffer.data": 24,
    "Buffer.dims": 40,
    "ByteSpan.ptr": 0,
    "ByteSpan.len": 8,
}
CONSTANTS = {
    "Extension_Metadata": 1,
    "AttrType_STRING": 4,
    "Error_Code_INVALID_ARGUMENT": 3,
    "Api_Version_STRUCT_SIZE": 24,
    "Error_Create_Args_STRUCT_SIZE": 28,
}

_KEY_LENGTH = 32
_BUCKETS = 4093
_SCRATCH_ALIGNMENT = 128
_MESSAGE_BYTES = 4096
# XLA maps a large result afresh for each call. In small pages, the faults take a sum of 64 MiB four times as long as it
# takes on NumPy's arrays, which ask for huge pages from this size on.
_HUGE_PAGES_FROM = 4 << 20 if hasattr(mmap, "MADV_HUGEPAGE") else math.inf
_MESSAGES = {
    "unknown": "this executable calls a kernel of tcdsl that is not loaded in this process\n"
    "  help: lower the same function here first, for the same shapes, processor and number of threads",
    "failed": "a run-time check of tcdsl failed",
}

Repeat: TypeAlias = Callable[[Sequence[int]], None]
_Describe = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p)


class _Record(ctypes.Structure):
    """%Record of handler.ll."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("key", ctypes.c_char * _KEY_LENGTH),
        ("entry", ctypes.c_void_p),
        ("pool", ctypes.c_void_p),
        ("threads", ctypes.c_int64),
        ("buffer_count", ctypes.c_int64),
        ("scratch_bytes", ctypes.c_int64),
        ("symbol_count", ctypes.c_int64),
        ("symbols", ctypes.POINTER(ctypes.c_int64)),
        ("huge_bytes", ctypes.POINTER(ctypes.c_int64)),
    )


@dataclass(frozen=True)
class _Entry:
    record: _Record
    kernel: LoadedKernel
    repeat: Repeat
    is_shard: bool


_ENTRIES: dict[bytes, _Entry] = {}


def register(runnable: Runnable, repeat: Repeat, is_shard: bool) -> tuple[str, int]:
    """The key of a call, and its bytes of scratch memory. `repeat` raises its error, given its arrays' addresses."""
    prepared, symbols = runnable.prepared, runnable.symbols if isinstance(runnable, BoundCall) else ()
    assert isinstance(prepared, CpuCall)
    code, kernel = prepared.self_contained(symbols)
    demands = kernel.demands(symbols)
    assert demands
    threads, scratch_bytes = demands[0], demands[1] + _SCRATCH_ALIGNMENT
    # A message quotes the source, which the code does not depend on.
    about = prepared.origin.key, prepared.signature.to_plain(), is_shard
    key = digest(code.object_code.hex(), about, list(symbols), threads, scratch_bytes)[:_KEY_LENGTH].encode()
    sizes = [*[math.prod(shape) * dtype.itemsize for shape, _, dtype in runnable.layouts], scratch_bytes]
    record = _Record(
        key=key,
        entry=kernel.address,
        pool=parallel_for() if threads > 1 else None,
        threads=threads,
        buffer_count=len(prepared.inputs) + len(prepared.outputs),
        scratch_bytes=scratch_bytes,
        symbol_count=len(symbols),
        symbols=_words(symbols),
        huge_bytes=_words([size if size >= _HUGE_PAGES_FROM else 0 for size in sizes]),
    )
    with jit.lock:
        if key not in _ENTRIES:
            add = _handler().add  # which may refuse
            _ENTRIES[key] = _Entry(record, kernel, repeat, is_shard)
            add(ctypes.addressof(record))
    return key.decode(), scratch_bytes


def _words(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


def _describe(address: int, words: Any, message: int) -> None:
    """XLA's thread calls this after a check has failed."""
    record = _Record.from_address(address)
    entry = _ENTRIES[record.key]
    try:
        entry.repeat(words[: record.buffer_count])
    except Exception as error:
        said = f"{type(error).__name__}: {error}"
        if entry.is_shard:  # if the other devices wait for this one, XLA ends the process and raises nothing
            print(f"tcdsl, on one device of a shard_map: {said}", file=sys.stderr, flush=True)
        text = said.encode(errors="replace")[: _MESSAGE_BYTES - 1]
        text = text.decode(errors="ignore").encode()  # the cut may have split a character
        ctypes.memmove(message, text + b"\0", len(text) + 1)


def handler_llvm(cpu: Cpu) -> str:
    is_x86 = cpu.triple.startswith("x86_64")
    strings = {name: "".join(f"\\{byte:02X}" for byte in f"{text}\0".encode()) for name, text in _MESSAGES.items()}
    text = Template(Path(__file__).with_suffix(".ll").read_text(encoding="utf-8")).substitute(
        {name.replace(".", "_"): value for name, value in (OFFSETS | CONSTANTS).items()},
        **{name: f'[{len(_MESSAGES[name]) + 1} x i8] c"{text}"' for name, text in strings.items()},
        **{word: getattr(abi, word) for word in ("SCRATCH", "ERROR", "PARALLEL_FOR", "THREADS", "ARGUMENTS", "WATCH")},
        major=requirements.FFI_MAJOR,
        minor=min(requirements.ffi_version()[1], requirements.FFI_MINORS[-1]),
        KEY_LENGTH=_KEY_LENGTH,
        PAGE=mmap.PAGESIZE,
        MADV_HUGEPAGE=getattr(mmap, "MADV_HUGEPAGE", 0),
        BUCKETS=_BUCKETS,
        ALIGNMENT=_SCRATCH_ALIGNMENT,
        MESSAGE_BYTES=_MESSAGE_BYTES,
        FLUSHING=0x8040 if is_x86 else 1 << 24,  # MXCSR's FTZ and DAZ, or FPCR's FZ
        float_mode=_X86_FLOAT_MODE if is_x86 else _ARM_FLOAT_MODE,
    )
    return f'target triple = "{cpu.triple}"\n{text}'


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


class _Handler:
    def __init__(self) -> None:
        host = cpu_target(None)
        llvm = handler_llvm(host)
        code = disk_cache.remembered(("xla", jit.version(), host, llvm), lambda: jit.compile_object(llvm, host))
        self._library = jit.LinkedCode(code, ["tcdsl_handler", "tcdsl_add_record", "tcdsl_describe_with"])
        handle, self.add, describe_with = map(ctypes.CFUNCTYPE(None, ctypes.c_void_p), self._library.addresses.values())
        self._describe = _Describe(_describe)
        describe_with(self._describe)
        atexit.register(describe_with, None)  # an executable may outlive the interpreter
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self, _ENTRIES)))  # so none of this is ever freed
        try:
            jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handle), platform="cpu")
        except jax.errors.JaxRuntimeError as error:
            raise requirements.unfit(f"XLA refuses tcdsl's handler: {error}") from None


_handler = functools.cache(_Handler)
