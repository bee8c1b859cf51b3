"""Timing calls on a GPU with events, and its peaks.

gpu = Gpu()
gpu.time(call), gpu.time_queued(call, 2e-5), peak_bytes(call), peaks("cuda")["tf32"]
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeAlias

import torch

from benchmarks.harness import Machine

Call: TypeAlias = Callable[[], object]

TYPES = ("tf32", "float32", "float16", "bfloat16")  # the first two are float32 with TF32 and without, on both sides
TURN = 0.003  # seconds of calls between two events
SLOW = 0.1  # seconds of a call that is timed only once
QUEUED_CALLS = 10
PROMPT, PATIENCE = 5e-4, 0.3  # seconds: of an empty kernel on an idle GPU, and of waiting for that
CLOCK = 2e9  # cycles a second, which few GPUs pass
SIDE, ELEMENTS = 4096, 2**27  # of the matrices and of the copy that give the peaks


def allow_tf32(is_allowed: bool) -> None:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = is_allowed


def stored_as(type: str) -> str:
    return "float32" if type == "tf32" else type


def _mean(call: Call, count: int, head_start: float = 0) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    if head_start:
        torch.cuda._sleep(int(head_start * CLOCK))
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / count


class Gpu(Machine):
    def __init__(self) -> None:
        self._slow: dict[Call, float] = {}

    def time(self, call: Call) -> float:
        """Calls follow each other as in a model, so the host's share counts only where the GPU has to wait for it."""
        once = self._slow.get(call) or _mean(call, 1)
        if once > SLOW:
            self._slow[call] = once
        return once if once > TURN else _mean(call, min(100, 1 + int(TURN / max(once, 1e-6))))

    def time_queued(self, call: Call, whole: float) -> float:
        """Without the host's share: the GPU idles until all calls are in its queue. `whole` is what `time` gave."""
        if whole > TURN:
            return whole
        return min(whole, *[_mean(call, QUEUED_CALLS, 2 * QUEUED_CALLS * whole) for _ in range(3)])


def becomes_idle() -> bool:
    """Whether the kernels that other processes have queued end soon. While one runs, ours wait for a slice of time."""
    deadline, prompt = time.perf_counter() + PATIENCE, 0
    while prompt < 5 and (began := time.perf_counter()) < deadline:
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        prompt = prompt + 1 if time.perf_counter() - began < PROMPT else 0
    return prompt == 5


def peak_bytes(call: Call) -> int:
    """The most that one call holds of PyTorch's memory, with its results. Our workspace comes from there too."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return int(torch.cuda.max_memory_allocated() - before)


def peaks(device: str) -> dict[str, float]:
    """For each type, the FLOP/s of a large matrix product in cuBLAS; under "copy", the bytes a second of a copy."""

    def best(call: Call) -> float:
        return min(_mean(call, 3) for _ in range(4))

    def flops(type: str) -> float:
        allow_tf32(type == "tf32")
        matrix = torch.randn(SIDE, SIDE, device=device).to(getattr(torch, stored_as(type)))
        return 2 * SIDE**3 / best(lambda: matrix @ matrix)

    source, target = torch.randn(2, ELEMENTS, device=device)
    return {type: flops(type) for type in TYPES} | {"copy": 2 * source.nbytes / best(lambda: target.copy_(source))}
