"""Timing work on a GPU, between two events on its stream.

with device.queue(0) as queue:
    Stopwatch(device).seconds(queue, lambda: loaded.enqueue(queue, ...), launches=1)   ->   3.1e-06

Python takes longer to launch a small kernel than the GPU takes to run it. So the GPU is first given a kernel that only
passes the time, the *head start*, and finds all the work waiting when it reaches the first event.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from tcdsl.arith.extents import Symbol
from tcdsl.codegen.cuda import CudaModule, Entry, Pointer
from tcdsl.ir.loops.nodes import Space
from tcdsl.runtime.cuda.driver import Device, DeviceMemory, Queue, Resource
from tcdsl.runtime.cuda.launch import LoadedModule

T = TypeVar("T")

MAX_QUEUED = 256  # launches that surely wait in a stream without blocking the host

# For each launch. A step waits for the one before, which takes four cycles or more: so these are 20 us and 320 us.
_LEAST_STEPS, _MOST_STEPS = 10_000, 160_000
_WAIT = """extern "C" __global__ void tcdsl_wait(float *result, long long steps) {
  float x = 0.5f;
  for (long long step = 0; step < steps; ++step) x = x * x - 1.5f;
  *result = x;
}
"""


class Events(Resource):
    """A pair, which times whatever is between them, the host's delays included."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        with device:
            self._owned += [device.pycuda.Event(), device.pycuda.Event()]
        self.began_early = False  # whether the GPU began the last work before the host had given it all

    def timed(self, queue: Queue, work: Callable[[], T]) -> tuple[T, float]:
        """What `work` gives, and the seconds."""
        self._owned[0].record(queue.stream)
        result = work()
        self._owned[1].record(queue.stream)
        self.began_early = self._owned[0].query()
        self._owned[1].synchronize()
        return result, self._owned[0].time_till(self._owned[1]) / 1e3


class Stopwatch:
    def __init__(self, device: Device) -> None:
        steps = Symbol("steps", 0, 0, _MOST_STEPS * MAX_QUEUED, _LEAST_STEPS)
        entry = Entry("tcdsl_wait", (1, 1, 1), (1, 1, 1), 0, (Pointer(Space.ARGUMENT, 0),), False, symbols=(steps,))
        self._wait = LoadedModule(CudaModule(_WAIT, (entry,), 0), device, symbol_count=1)
        self._events, self._result, self._steps = Events(device), DeviceMemory(device, 4), _LEAST_STEPS

    def seconds(self, queue: Queue, work: Callable[[], object], launches: int) -> float:
        """`work` makes so many launches, and does not wait. It is done again if the head start was too short."""
        while True:
            steps = self._steps * min(launches + 1, MAX_QUEUED)
            self._wait.enqueue(queue, [self._result.address], 0, self._wait.at_sizes(steps)[1])
            _, seconds = self._events.timed(queue, work)
            if not self._events.began_early or launches > MAX_QUEUED or self._steps == _MOST_STEPS:
                self._steps = max(_LEAST_STEPS, self._steps * 15 // 16)
                return seconds
            self._steps = min(2 * self._steps, _MOST_STEPS)
