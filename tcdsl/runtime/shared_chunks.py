"""The one copy of the functions of `codegen/chunks.py`, compiled and loaded when a kernel first needs it.

LinkedCode(object_code, [abi.ENTRY], uses=chunk_functions_for(object_code))
"""

from __future__ import annotations

import functools

from tcdsl.codegen.chunks import FUNCTIONS, shared_llvm
from tcdsl.runtime import disk_cache, jit
from tcdsl.runtime.targets import cpu_target


def chunk_functions_for(object_code: bytes) -> jit.LinkedCode | None:
    """None for code that names none of them, such as a small kernel's."""
    return _library() if any(symbol.encode() in object_code for symbol in FUNCTIONS) else None


@functools.cache
def _library() -> jit.LinkedCode:
    host = cpu_target(None)
    code = disk_cache.remembered(("chunks", jit.version(), host), lambda: jit.compile_object(shared_llvm(host), host))
    return jit.LinkedCode(code, list(FUNCTIONS))
