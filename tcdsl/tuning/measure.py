"""Timing, and this machine's measured peaks.

seconds = best_time(lambda: conv(I, W))
share = count_flops(definition, sizes) / seconds / peak_flops("float32")
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from tcdsl.codegen.llvm import print_llvm
from tcdsl.ir.dtypes import NDArray
from tcdsl.ir.loops import nodes as loops
from tcdsl.ir.loops.builder import integer
from tcdsl.ir.types import Type
from tcdsl.runtime.jit import compile_object
from tcdsl.runtime.launch import LoadedKernel
from tcdsl.runtime.targets import cpu_target
from tcdsl.runtime.threads import get_num_threads


def best_time(fn: Callable[[], object], seconds: float = 0.3, calls: int = 3) -> float:
    """The shortest call of `fn` in seconds, out of at least `calls` that go on for at least `seconds`."""
    best = math.inf
    end = time.perf_counter()
    deadline = end + seconds
    while calls > 0 or end < deadline:
        start = time.perf_counter()
        fn()
        end = time.perf_counter()
        best = min(best, end - start)
        calls -= 1
    return best


def peak_flops(dtype: Type | DTypeLike = "float32") -> float:
    """FLOP/s of independent multiply-adds in registers, on the current number of threads.

    64-bit types are measured as float64 and all others as float32.
    """
    size = dtype.bytes if isinstance(dtype, Type) else np.dtype(dtype).itemsize
    type = Type.FLOAT64 if size >= 8 else Type.FLOAT32
    cpu = cpu_target(None)
    lanes = cpu.vector_bytes // type.bytes
    chains, steps, chunks = cpu.registers * 3 // 4, 50_000, 4 * get_num_threads()
    # Every value is loaded and every result stored, so LLVM can neither fold nor merge the chains.
    seeds = np.random.default_rng(0).uniform(1, 2, (chains + 1, lanes)).astype(type.value)
    seeds[chains] *= -1e-7
    results = np.empty((chunks, chains, lanes), type.value)
    source, target = _buffers(seeds, results)
    chunk, step = loops.Name("chunk", Type.INT64), loops.Name("step", Type.INT64)
    rate = loops.Name("rate", type, lanes)
    values = [loops.Name(f"chain{i}", type, lanes) for i in range(chains)]
    loads = [loops.Load(loops.Address(source, integer(0), i * lanes), lanes) for i in range(chains + 1)]
    updates = [loops.Assign(x, loops.Operation("muladd", (x, rate, x), type, lanes)) for x in values]
    row = _times(chunk, chains * lanes)
    body: loops.Block = (
        loops.Let(rate, loads[chains]),
        *map(loops.Declare, values, loads),
        loops.For(step, integer(0), integer(steps), 1, tuple(updates)),
        *(loops.Store(loops.Address(target, row, i * lanes), x) for i, x in enumerate(values)),
    )
    seconds = _time_kernel(loops.Parallel(chunk, chunks, (), body), seeds, results)
    return 2 * chunks * steps * chains * lanes / seconds


def peak_bandwidth() -> float:
    """Bytes read plus bytes written per second in a large copy, on the current number of threads."""
    chunks, lanes = 4 * get_num_threads(), 16
    length = 2**25 // chunks // lanes * lanes  # 128 MB each way, which is beyond the caches
    original = np.ones((chunks, length), np.float32)
    copy = np.empty_like(original)
    source, target = _buffers(original, copy)
    chunk, i = loops.Name("chunk", Type.INT64), loops.Name("i", Type.INT64)
    offset = loops.Operation("+", (_times(chunk, length), i), Type.INT64)
    move = loops.Store(loops.Address(target, offset), loops.Load(loops.Address(source, offset), lanes))
    body = (loops.For(i, integer(0), integer(length), lanes, (move,)),)
    return 2 * original.nbytes / _time_kernel(loops.Parallel(chunk, chunks, (), body), original, copy)


def _times(name: loops.Name, factor: int) -> loops.Operation:
    return loops.Operation("*", (name, integer(factor)), Type.INT64)


def _buffers(*arrays: NDArray) -> tuple[loops.Buffer, ...]:
    return tuple(
        loops.Buffer(f"array{position}", Type(array.dtype.name), loops.Space.ARGUMENT, position, array.size)
        for position, array in enumerate(arrays)
    )


def _time_kernel(work: loops.Parallel, *arrays: NDArray) -> float:
    cpu = cpu_target(None)
    text = print_llvm(loops.LoopKernel("peak", _buffers(*arrays), 0, 0, (work,)), cpu)
    kernel = LoadedKernel(compile_object(text, cpu), len(arrays), 0, 0, work.chunks)
    addresses = [array.ctypes.data for array in arrays]
    return best_time(lambda: kernel.run(*addresses))
