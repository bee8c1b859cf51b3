"""As much of `torch.cuda` as the GPU benchmark uses, on the host's clock, so that its code can run on CPU tensors."""

import time

import torch


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self._time = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return (end._time - self._time) * 1e3


def imitate_torch_cuda(setattr):
    setattr(torch.cuda, "Event", Event)
    for name in ("synchronize", "empty_cache", "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        setattr(torch.cuda, name, lambda: 0)
    setattr(torch.cuda, "_sleep", range)  # which likewise takes only an integer
