"""The kernels that run while a block of code does: how often, for how long, and on what.

with recording() as runs: matmul(A, B), matmul(A, B)
[(run.call.definition.name, run.calls) for run in runs.values()]   ->  [("matmul", 2)]

Kernels are watched where they are given addresses, so no way of calling is missed. That is too low down to keep an
array alive, so the inputs of each kernel's first call are copied.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tcdsl.arith.sizes import shape_of
from tcdsl.driver import cpu, cuda
from tcdsl.driver.prepared import PreparedCall
from tcdsl.driver.signature import CallSignature
from tcdsl.ir.dtypes import NDArray, dtype_of
from tcdsl.ir.tensor.nodes import Parameter
from tcdsl.runtime.arrays import copy_from, element_range, strided_zeros
from tcdsl.runtime.cuda.driver import Queue, open_device
from tcdsl.runtime.cuda.stopwatch import Events
from tcdsl.runtime.device.array import DeviceArray, Place
from tcdsl.runtime.launch import Failure, LoadedKernel, load_helpers
from tcdsl.support.errors import Error

_MOST_COPIED = 2 << 30  # bytes; after that only integers are copied, as they may be subscripts

clock = time.perf_counter


@dataclass
class Run:
    """The calls of one kernel at one set of sizes."""

    call: PreparedCall
    signature: CallSignature  # exact, even where the call's is not
    copies: dict[str, NDArray]
    place: Place | None = None  # of a call on a GPU
    calls: int = 0
    least_seconds: float = math.inf  # the first call also pays for its pages

    @property
    def seconds(self) -> float:
        return self.calls * self.least_seconds

    @property
    def numbers(self) -> tuple[dict[str, int], dict[str, tuple[int, ...]]]:
        """The sizes and the strides, by name."""
        exact: Any = self.signature
        return dict(exact.sizes), dict(exact.strides)

    def arguments(self) -> list[NDArray | int]:
        """In the calls' strides. Values are made up for an input that was not copied."""
        sizes, strides = self.numbers
        random = np.random.default_rng(0)

        def made_up(parameter: Parameter) -> NDArray:
            array = strided_zeros(shape_of(parameter, sizes), strides[parameter.name], dtype_of(parameter.type))
            array[...] = random.random(array.shape, np.float32) * 0.9 + 0.1
            return array

        return [
            sizes[p.name] if p.static else self.copies[p.name] if p.name in self.copies else made_up(p)
            for p in self.call.definition.parameters
        ]


Runs: TypeAlias = dict[tuple[PreparedCall, tuple[int, ...]], Run]  # by the kernel and the values of its symbols


class _Recorder:
    """Threads that race here may count a call wrongly, and do no other harm."""

    def __init__(self) -> None:
        self.runs: Runs = {}
        self.is_open = True
        self._copied = 0

    def note(self, call: PreparedCall, words: tuple[int, ...], seconds: float, place: Place | None = None) -> None:
        key = call, words[len(call.inputs) + len(call.outputs) :]
        run = self.runs.get(key) or self.runs.setdefault(key, self._first(*key, words, place))
        run.calls += 1
        run.least_seconds = min(run.least_seconds, seconds)

    def _first(self, call: PreparedCall, symbols: Sequence[int], addresses: Sequence[int], place: Place | None) -> Run:
        run = Run(call, call.signature.at(symbols), {}, place)
        copy = functools.partial(_copy_from_gpu, place) if place else copy_from
        sizes, strides = run.numbers
        for position, address in zip(call.inputs, addresses, strict=False):
            parameter = call.definition.parameters[position]
            shape, dtype = shape_of(parameter, sizes), dtype_of(parameter.type)
            size = element_range(shape, strides[parameter.name])[1] * dtype.itemsize
            if not parameter.type.is_float or not shape or self._copied + size <= _MOST_COPIED:
                with contextlib.suppress(MemoryError):  # the step itself must go on
                    run.copies[parameter.name] = copy(address, shape, strides[parameter.name], dtype)
                    self._copied += size
        return run

    def watch_gpu(
        self, call: cuda.CudaCall, words: Sequence[int], place: Place, queue: Queue, run: Callable[[], Failure | None]
    ) -> Failure | None:
        """Each call is waited for. One that goes into a CUDA graph does not run now, so it is not seen."""
        if queue.is_capturing():
            return run()
        failure, seconds = Events(open_device(place.device)).timed(queue, run)
        if failure is None and self.is_open:
            self.note(call, tuple(words), seconds, place)
        return failure


def _copy_from_gpu(
    place: Place, address: int, shape: tuple[int, ...], strides: Sequence[int], dtype: np.dtype[Any]
) -> NDArray:
    return DeviceArray(address, shape, tuple([s * dtype.itemsize for s in strides]), dtype, place, None).on_host()


@dataclass(frozen=True)
class _Watched:
    recorder: _Recorder
    call: cpu.CpuCall
    kernel: LoadedKernel

    def run(self, *words: int) -> Failure | None:
        start = clock()
        failure = self.kernel.run(*words)
        if failure is None and self.recorder.is_open:
            self.recorder.note(self.call, words, clock() - start)
        return failure


_OPEN: dict[None, _Recorder] = {}  # a dict, as `setdefault` is atomic


@contextlib.contextmanager
def recording() -> Iterator[Runs]:
    """It sees every thread of the process."""
    recorder = _Recorder()
    if _OPEN.setdefault(None, recorder) is not recorder:
        raise Error("tcdsl.autotuning is already recording in this process", hint="use one block for the whole step")
    try:
        load_helpers()
        cpu.watch(lambda call, kernel: _Watched(recorder, call, kernel))
        cuda.watch(recorder.watch_gpu)
        yield recorder.runs
    finally:
        _close()


def _close() -> None:
    if recorder := _OPEN.get(None):
        recorder.is_open = False
        cpu.watch(None)
        cuda.watch(None)
        _OPEN.clear()


os.register_at_fork(after_in_child=_close)  # a loader's workers would make copies that nobody reads
