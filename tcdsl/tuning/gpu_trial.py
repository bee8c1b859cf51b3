"""A trial on a GPU. Candidates run on copies there, so that not even a wrong one can reach the caller's arrays.

trial = GpuTrial(call, [x, Spec((8,), "float32")], Place(0)); trial.adopt(default)
trial.agrees(candidate), trial.seconds(candidate, calls=10)   ->  True, 3.1e-06
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tcdsl.driver.arguments import Argument
from tcdsl.driver.prepared import PreparedCall
from tcdsl.ir.dtypes import NDArray
from tcdsl.runtime.arrays import extent
from tcdsl.runtime.cuda.driver import Queue, open_device
from tcdsl.runtime.cuda.launch import LoadedModule
from tcdsl.runtime.cuda.stopwatch import MAX_QUEUED, Events, Stopwatch
from tcdsl.runtime.device.array import DeviceArray, Place
from tcdsl.support.errors import DeviceError
from tcdsl.support.precision import Precision
from tcdsl.tuning.trial import BaseTrial, CannotRun

_ALIGNMENT = 256
_TF32_TOLERANCE = 4e-3  # at fast precision, one plan may round factors to 10 bits and another not
_MOST_SECONDS = 0.02  # of one timing, if a single call takes less
_GARBAGE = 0xFFFFFFFF  # as a float, a NaN


def _allocate(place: Place, size: int) -> tuple[int, Any]:
    """PyTorch's own error is no MemoryError, and would end the tuning of a whole step."""
    try:
        return place.allocate(size)
    except place.out_of_memory:
        raise MemoryError(f"GPU {place.device} has no room for {size:,} more bytes, which tuning needs") from None


class _Mirror:
    """Memory on the GPU in the layout of an array on the host, with its first element aligned."""

    def __init__(self, array: NDArray, place: Place) -> None:
        self.data, offset = extent(array)
        start, self._owner = _allocate(place, self.data.size + _ALIGNMENT)
        self._start = start + -offset % _ALIGNMENT
        self.address = self._start + offset

    def send(self, queue: Queue) -> None:
        if self.data.size:
            queue.upload(self._start, self.data)

    def fetch(self, queue: Queue, into: NDArray) -> NDArray:
        if into.size:
            queue.download(into, self._start)
        return into


class GpuTrial(BaseTrial[LoadedModule]):
    def __init__(self, call: PreparedCall, arguments: Sequence[Argument], place: Place) -> None:
        super().__init__(call, [x.on_host() if isinstance(x, DeviceArray) else x for x in arguments])
        if call.origin.precision is Precision.FAST and self._tolerance > 1e-9:
            self._tolerance = max(self._tolerance, _TF32_TOLERANCE)
        self._place, self._device = place, open_device(place.device)
        self._stopwatch, self._events = Stopwatch(self._device), Events(self._device)
        self._most_calls: WeakKeyDictionary[LoadedModule, int] = WeakKeyDictionary()
        self._sources: list[_Mirror] = []
        self._results = [_Mirror(y, place) for y in self._outputs]
        self._scratch: tuple[int, Any] = 0, None
        self._scratch_bytes = 0

    def _use(self, inputs: list[NDArray]) -> None:
        self._sources.clear()  # before there are two sets
        self._sources += [_Mirror(x, self._place) for x in inputs]
        with self._queue() as queue:
            for source in self._sources:
                source.send(queue)

    def _queue(self) -> Queue:
        return self._device.queue(self._place.stream())

    def _addresses(self) -> list[int]:
        return [mirror.address for mirror in (*self._sources, *self._results)]

    def _scratch_of(self, size: int) -> int:
        """All kernels share it, and every use has ended when the next begins."""
        if size > self._scratch_bytes:
            self._scratch, self._scratch_bytes = (0, None), 0
            self._scratch, self._scratch_bytes = _allocate(self._place, size + 3), size
        return self._scratch[0]

    def _run(self, kernel: LoadedModule) -> tuple[int, Sequence[int]] | None:
        size, launches = kernel.at_sizes(*self._call.typical)
        scratch = self._scratch_of(size)
        with self._queue() as queue:
            for result in self._results:
                result.send(queue)
            if size:  # or else a kernel could be right by what the last one left there
                queue.fill(scratch, size + 3, _GARBAGE)
            failure, seconds = self._events.timed(
                queue, lambda: kernel.run(queue, self._addresses(), scratch, launches)
            )
            self._most_calls[kernel] = int(_MOST_SECONDS / max(seconds, 1e-9))
            for result in self._results:
                result.fetch(queue, result.data)
        return failure

    def agrees(self, kernel: LoadedModule) -> bool:
        try:
            is_right = super().agrees(kernel)
        except (DeviceError, MemoryError):
            self._device.synchronise()  # raises too, if the launch was not just refused but has broken the context
            raise CannotRun from None
        with self._queue() as queue:
            damaged = [x for x in self._sources if not np.array_equal(x.fetch(queue, np.empty_like(x.data)), x.data)]
            for source in damaged:
                source.send(queue)
        return is_right and not damaged

    def seconds(self, kernel: LoadedModule, calls: int) -> float:
        """The mean time on the GPU, of fewer calls if a stream could not hold them all, or if the kernel is slow."""
        size, (_, launches) = kernel.at_sizes(*self._call.typical)
        count = max(1, sum(1 for _, grid, _ in launches if grid[0]))
        calls = max(1, min(calls, MAX_QUEUED // count, self._most_calls[kernel]))
        addresses, scratch = self._addresses(), self._scratch_of(size)

        def work() -> None:
            for _ in range(calls):
                kernel.enqueue(queue, addresses, scratch, kernel.at_sizes(*self._call.typical)[1])

        with self._queue() as queue:
            return max(self._stopwatch.seconds(queue, work, calls * count), 1e-9) / calls
