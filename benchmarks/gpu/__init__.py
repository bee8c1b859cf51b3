"""Cases of most suites on a CUDA GPU, against cuDNN, `torch.compile`, PyTorch's other kernels and `jax.jit`.

python -m benchmarks gpu conv tf32 channels-last

`entries` lists them in order and `cases` makes them. In a `process_pool`, `measuring` compiles and checks
several at once, and times one at a time with `timer`. `table` prints. The run ends after BUDGET seconds.
"""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from functools import partial

import torch

from benchmarks import process_pool
from benchmarks.gpu import measuring, timer
from benchmarks.gpu.entries import ENTRIES, Entry
from benchmarks.gpu.table import HEADING, Table
from benchmarks.harness import Settings

BUDGET = float(os.environ.get("TCDSL_BENCH_SECONDS", "540"))  # tools/gpu_machine.py sets it from the time left
PROCESS_BYTES = 5 << 30  # of the GPU's memory for each process, with a large case
MOST_PROCESSES = 12  # more would only wait for their turn on the GPU

FILTERS = {kind: tuple(dict.fromkeys(filter(None, [e.words[kind] for e in ENTRIES]))) for kind in ENTRIES[0].words}


def measure(entries: Sequence[Entry], rounds: int, device: str, processes: int) -> bool:
    deadline, peaks = time.monotonic() + BUDGET, timer.peaks(device)
    torch.cuda.empty_cache()
    rates = [
        f"{rate / 1e9:.0f} GB/s" if kind == "copy" else f"{rate / 1e12:.1f} TFLOP/s" for kind, rate in peaks.items()
    ]
    print("peaks:", ", ".join(map(" ".join, zip(peaks, rates, strict=True))))
    print(f"{len(entries)} cases in {processes} processes, best of {rounds} rounds\n{HEADING}", flush=True)
    table, waiting = Table(peaks), dict(enumerate(entries))
    jobs = [partial(measuring.prepare, entry, device, rounds) for entry in entries]
    try:
        for number, outcome in process_pool.outcomes(partial(measuring.start, device), jobs, processes, deadline):
            table.add(waiting.pop(number), outcome)
    finally:
        all_right = table.sum_up(list(waiting.values()))
    return all_right


def run(settings: Settings) -> bool:
    if not (entries := [entry for entry in ENTRIES if settings.wants(**entry.words)]):
        print("no case has all of these filter words")
        return False
    if not torch.cuda.is_available():
        print("this suite needs a CUDA GPU, and a build of PyTorch for CUDA")
        return False
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    processes = min(MOST_PROCESSES, len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // PROCESS_BYTES)
    return measure(entries, settings.rounds, "cuda", max(1, processes))
