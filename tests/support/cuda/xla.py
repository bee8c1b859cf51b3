"""JAX's CPU devices passing for GPUs: calls are lowered as for CUDA, and reach that handler through xla_bridge.cpp.

with pass_for_gpus(driver, monkeypatch) as bridge:
    jax.jit(f)(x); driver.log   ->  [..., ("launch", 0, bridge.streams[0], "f_0"), ...]
"""

import contextlib
import ctypes
import functools
from pathlib import Path

import jax
from jax.interpreters import mlir

from tcdsl.api import kinds
from tcdsl.interop.jax import cuda, lowering, primitive
from tcdsl.runtime.cuda.driver import open_device
from tests.support.cuda.stand_in import library
from tests.support.cuda.toolchain import compiled

TARGETS = cuda.TARGET, cuda.GRAPH_TARGET


class Bridge(ctypes.Structure):
    """`settings` of xla_bridge.cpp."""

    _fields_ = (("handlers", ctypes.c_void_p * 2), ("streams", ctypes.c_void_p * 4), ("skew", ctypes.c_size_t))


@functools.cache
def _library():
    text = Path(__file__).with_name("xla_bridge.cpp").read_text(encoding="utf-8")
    flags = ["-shared", "-fPIC", "-fpermissive", "-w", f"-I{jax.ffi.include_dir()}", library()]
    bridge = ctypes.CDLL(str(compiled("xla_bridge.cpp", text, flags)))
    Bridge.in_dll(bridge, "settings").handlers[:] = [cuda.handler().library.addresses[name] for name in TARGETS]
    for number, target in enumerate(TARGETS):
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(bridge[f"bridge_{number}"]), platform="cpu")
    return bridge


def traits_of(target):
    return _library().traits_of(ctypes.c_void_p(cuda.handler().library.addresses[target]))


def _lower_with(rule):
    mlir.register_lowering(primitive.call_p, rule, platform="cpu")
    jax.clear_caches()


@contextlib.contextmanager
def pass_for_gpus(driver, patch):
    """The first two do. The stand-in's GPUs differ in their architecture."""
    open_device(0)
    bridge = Bridge.in_dll(_library(), "settings")
    bridge.streams[:2], bridge.skew = [driver.new_stream(device) for device in range(2)], 16
    patch.setattr(cuda, "local_gpus", lambda: [0, 1])
    patch.setattr(kinds, "is_on_jax_accelerator", lambda x: isinstance(x, jax.Array) and not kinds.is_traced(x))
    _lower_with(lowering.on_cuda)
    try:
        yield bridge
    finally:
        _lower_with(lowering.on_cpu)
