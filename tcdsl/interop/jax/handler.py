"""The functions that XLA calls (handler.ll), and the table in which they find a kernel by its key.

handler = Handler("cpu", ["tcdsl"], llvm)
handler.add("4f1c...", Entry(buffer_count=3, scratch_bytes=4224, ...))

An executable holds only the key, which is a hash of the code and of how it is called. So one that comes from JAX's
persistent cache or `jax.export` runs the same code or fails with a message. Kernels stay loaded for good, since JAX
does not say when the last executable that names one has finished.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import copy
import ctypes
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

import jax

from tcdsl.driver.prepared import PreparedCall
from tcdsl.interop.jax import requirements
from tcdsl.runtime import disk_cache, jit
from tcdsl.runtime.store import digest
from tcdsl.runtime.targets import cpu_target

# Where the handler finds the fields of xla/ffi/api/c_api.h, in bytes, and the values that it takes from there.
OFFSETS = {
    "CallFrame.extension_start": 8,
    "CallFrame.api": 16,
    "CallFrame.ctx": 24,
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
    "Api.XLA_FFI_Stream_Get": 80,
    "Stream_Get_Args.extension_start": 8,
    "Stream_Get_Args.ctx": 16,
    "Stream_Get_Args.stream": 24,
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
    "Stream_Get_Args_STRUCT_SIZE": 32,
    "HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE": 1,
}

_KEY_LENGTH = 32
_BUCKETS = 4093
_MESSAGE_BYTES = 4096
_MESSAGES = {
    "unknown": "this executable calls a kernel of tcdsl that is not loaded in this process\n"
    "  help: lower the same function here first, for the same shapes, processor and number of threads",
    "failed": "a run-time check of tcdsl failed",
}

_Describe = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


# The latest errors that XLA has been given, each with its text there.
_DESCRIBED: collections.deque[tuple[str, Exception]] = collections.deque(maxlen=16)


class _Record(ctypes.Structure):
    """%Record of handler.ll."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("key", ctypes.c_char * _KEY_LENGTH),
        ("buffer_count", ctypes.c_int64),
        ("scratch_bytes", ctypes.c_int64),
        ("details", ctypes.c_void_p),
    )


@dataclass(frozen=True)
class Entry:
    buffer_count: int
    scratch_bytes: int
    details: Any  # the platform's %Details
    code: object  # what keeps the addresses in there valid
    fail: Callable[[int], None]  # raises the error of a call, given the address of the words that it left
    is_shard: bool


@dataclass(frozen=True)
class CustomCall:
    """What an executable says of a call."""

    target: str
    key: str
    scratch_bytes: int


def key_of(prepared: PreparedCall, is_shard: bool, *code: object) -> str:
    # A message quotes the source, which the code does not depend on.
    return digest(prepared.origin.key, prepared.signature.to_plain(), is_shard, *code)[:_KEY_LENGTH]


def handler_llvm(part: str, alignment: int, names: Mapping[str, object]) -> str:
    """handler.ll and a platform's file, whose own `names` are filled in too. `alignment` is that of scratch memory."""
    files = [Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("handler.ll", part)]
    strings = {name: "".join(f"\\{byte:02X}" for byte in f"{text}\0".encode()) for name, text in _MESSAGES.items()}
    return Template("\n".join(files)).substitute(
        {name.replace(".", "_"): value for name, value in (OFFSETS | CONSTANTS).items()},
        **{name: f'[{len(_MESSAGES[name]) + 1} x i8] c"{text}"' for name, text in strings.items()},
        **names,
        major=requirements.FFI_MAJOR,
        minor=min(requirements.ffi_version()[1], requirements.FFI_MINORS[-1]),
        KEY_LENGTH=_KEY_LENGTH,
        BUCKETS=_BUCKETS,
        ALIGNMENT=alignment,
        MESSAGE_BYTES=_MESSAGE_BYTES,
    )


def linked(llvm: str, symbols: Sequence[str]) -> jit.LinkedCode:
    host = cpu_target(None)
    llvm = f'target triple = "{host.triple}"\n{llvm}'
    code = disk_cache.remembered(("xla", jit.version(), host, llvm), lambda: jit.compile_object(llvm, host))
    return jit.LinkedCode(code, symbols)


class Handler:
    """That of one platform, registered with XLA. `llvm` has a function with the name of each target."""

    def __init__(self, platform: str, targets: Sequence[str], llvm: str) -> None:
        self._entries: dict[str, tuple[Entry, _Record]] = {}
        self.library = linked(llvm, ["tcdsl_add_record", "tcdsl_describe_with", *targets])
        functions = map(ctypes.CFUNCTYPE(None, ctypes.c_void_p), self.library.addresses.values())
        self._add_record, describe_with, *handles = functions
        self._callback = _Describe(self._describe)
        describe_with(self._callback)
        atexit.register(describe_with, None)  # an executable may outlive the interpreter
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # so none of this is ever freed
        try:
            for target, handle in zip(targets, handles, strict=True):
                jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handle), platform=platform)
        except jax.errors.JaxRuntimeError as error:
            raise requirements.unfit(f"XLA refuses tcdsl's handler: {error}") from None

    def has(self, key: str) -> bool:
        return key in self._entries

    def add(self, key: str, entry: Entry) -> None:
        """The first entry of a key stays."""
        record = _Record(None, key.encode(), entry.buffer_count, entry.scratch_bytes, ctypes.addressof(entry.details))
        with jit.lock:
            if key not in self._entries:
                self._entries[key] = entry, record
                self._add_record(ctypes.addressof(record))

    def _describe(self, record: int, words: int, message: int) -> None:
        """XLA's thread calls this after a call has failed."""
        entry, _ = self._entries[_Record.from_address(record).key.decode()]
        try:
            entry.fail(words)
        except Exception as error:
            said = f"{type(error).__name__}: {error}"
            if entry.is_shard:  # if the other devices wait for this one, XLA ends the process and raises nothing
                print(f"tcdsl, on one device of a shard_map: {said}", file=sys.stderr, flush=True)
            text = said.encode(errors="replace")[: _MESSAGE_BYTES - 1]
            text = text.decode(errors="ignore").encode()  # the cut may have split a character
            ctypes.memmove(message, text + b"\0", len(text) + 1)
            error.__context__ = None  # as its traceback, like the error's own, holds the arrays
            _DESCRIBED.appendleft((text.decode(), error.with_traceback(None)))


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """XLA passes on only the text of an error. Inside this block, tcdsl's own is raised in place of XLA's."""
    try:
        yield
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        for text, own in list(_DESCRIBED):
            if text in str(error):
                raise copy.copy(own) from None
        raise
