"""What this package needs of JAX, checked before it is used.

check()   raises   Error: tcdsl cannot work with JAX 0.5.0
"""

from __future__ import annotations

import functools
import importlib
import re
from pathlib import Path

import jax

from tcdsl.support.errors import Error

OLDEST, NEWEST = "0.6.2", "0.12.2"
# XLA changes the major version of its foreign function interface (FFI) when it moves a field. Minor ones only add.
FFI_MAJOR, FFI_MINORS = 0, range(1, 7)

NEEDED = {
    "jax.core": ["ShapedArray"],
    "jax.extend.core": ["Primitive"],
    "jax.extend.mlir.dialects.stablehlo": ["convert"],
    "jax.ffi": ["ffi_lowering", "pycapsule", "register_ffi_target"],
    "jax.interpreters.ad": ["Zero", "is_undefined_primal", "primitive_jvps", "primitive_transposes"],
    "jax.interpreters.batching": ["fancy_primitive_batchers"],
    "jax.interpreters.mlir": ["dtype_to_ir_type", "ir_constant", "lower_fun", "register_lowering"],
}


def check() -> None:
    if jax.__version_info__ < tuple(map(int, OLDEST.split("."))):
        raise unfit("it is too old")
    if missing := [f"{module}.{name}" for module in NEEDED for name in NEEDED[module] if not _exists(module, name)]:
        raise unfit(f"it has no {', '.join(missing)}")
    major, minor = ffi_version()
    if major != FFI_MAJOR or minor < FFI_MINORS[0]:
        raise unfit(f"its FFI has the version {major}.{minor}, and tcdsl speaks {FFI_MAJOR}.{FFI_MINORS[-1]}")


def header() -> Path:
    return Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")


@functools.cache
def ffi_version() -> tuple[int, int]:
    """As jaxlib's header gives it."""
    try:
        found = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header().read_text(encoding="utf-8")))
        return int(found["MAJOR"]), int(found["MINOR"])
    except (OSError, KeyError):
        raise unfit(f"the version of its FFI cannot be read from {header()}") from None


def _exists(module: str, name: str) -> bool:
    try:
        return hasattr(importlib.import_module(module), name)
    except ImportError:
        return False


def unfit(reason: str) -> Error:
    hint = f"use JAX {OLDEST} or later (tested up to {NEWEST}), or call tcdsl outside jit, grad and vmap"
    return Error(f"tcdsl cannot work with JAX {jax.__version__}", note=reason, hint=hint)
