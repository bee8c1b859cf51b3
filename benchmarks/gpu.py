"""Convolutions against cuDNN, adaptive pooling against PyTorch, and custom formulas against `torch.compile`, on a GPU.

All is float32 with TF32 off. No case is started after BUDGET seconds; those left out are counted. The three parts
alternate, so a run that is cut short has the first cases of each.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator

import torch

from benchmarks import conv, formulas, pooling
from benchmarks.harness import Case, Machine, Settings, compete
from benchmarks.layers import FORMATS, LAYERS, PASSES
from benchmarks.workload import RESULTS

BUDGET = float(os.environ.get("TCDSL_BENCH_SECONDS", "480"))  # tools/gpu_machine.py sets it from the time left
TURN = 0.003  # seconds of calls between two events

_LAYERS = {name: (set_, layer) for set_ in ("dense", "other") for name, layer in LAYERS[set_].items()}

FILTERS = {
    "part": ("conv", "pooling", "formulas"),
    "name": (*_LAYERS, *pooling.SIZES, *formulas.WORKLOADS),
    "result": (*PASSES, "gradient"),
    "format": FORMATS,
}


class Gpu(Machine):
    """The peaks are those of a large matrix product in cuBLAS, and of a large copy."""

    def __init__(self) -> None:
        matrix, data = torch.randn(4096, 4096, device="cuda"), torch.randn(2**27, device="cuda")
        copy = torch.empty_like(data)
        self._flops: float = 2 * len(matrix) ** 3 / min(self.time(lambda: matrix @ matrix) for _ in range(5))
        self._bandwidth: float = 2 * data.nbytes / min(self.time(lambda: copy.copy_(data)) for _ in range(5))

    def __str__(self) -> str:
        return f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}, TF32 off"

    def time(self, call: Callable[[], object]) -> float:
        """Calls follow each other as in a model, so the host's share counts only where the GPU has to wait for it."""
        return self._mean(call, max(2, min(100, int(TURN / max(self._mean(call, 1), 1e-6)))))

    def _mean(self, call: Callable[[], object], count: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        for _ in range(count):
            call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / count

    def peak_flops(self, dtype: str) -> float:
        return self._flops

    def peak_bandwidth(self) -> float:
        return self._bandwidth


def convolution(name: str, result: str, format: str, device: str) -> Case:
    set_, layer = _LAYERS[name]
    tensors = [torch.from_numpy(array).to(device) for array in layer.arrays(format)]
    ours, theirs = layer.call(result, *tensors), conv.torch_call(layer, result, *tensors)
    return Case(f"{name} {result} {format}", f"{set_} {format}", ours, {"cuDNN": theirs}, layer.flops)


def makers(settings: Settings) -> Iterator[Callable[[str], Case]]:
    """For each wanted case, a function of the device."""
    layers = [
        functools.partial(convolution, name, result, format)
        for format, name, result in itertools.product(FORMATS, _LAYERS, PASSES)
        if settings.wants(part="conv", name=name, result=result, format=format)
    ]
    pools = [
        functools.partial(pooling.case, format, name, result)
        for format, name, result in itertools.product(FORMATS, pooling.SIZES, RESULTS)
        if settings.wants(part="pooling", name=name, result=result, format=format)
    ]
    workloads = [
        functools.partial(workload.case, result)
        for result, (name, workload) in itertools.product(RESULTS, formulas.WORKLOADS.items())
        if settings.wants(part="formulas", name=name, result=result, format="contiguous")
    ]
    shares = [(done / len(part), maker) for part in (layers, pools, workloads) for done, maker in enumerate(part)]
    return (maker for _, maker in sorted(shares, key=lambda pair: pair[0]))


def cases(settings: Settings, device: str, failed: list[str]) -> Iterator[Case]:
    """A case that raises at its first calls is added to `failed`, and does not cost the rest their turn."""
    deadline = time.monotonic() + BUDGET
    waiting = list(makers(settings))
    while waiting and time.monotonic() < deadline:
        name = "making a case"
        try:
            case = waiting.pop(0)(device)
            for contender, call in {"ours": case.ours, **case.peers}.items():
                name = f"{case.name}, {contender}"
                call()
        except Exception as error:
            print(f"{name:43} FAILED: {type(error).__name__}: {str(error)[:500]}", flush=True)
            failed.append(name)
        else:
            yield dataclasses.replace(case, pause=0.0)
    if waiting:
        print(f"out of time: the last {len(waiting)} cases were left out; choose them with filter words")


def run(settings: Settings) -> bool:
    if not torch.cuda.is_available():
        print("this suite needs a CUDA GPU, and a build of PyTorch for CUDA")
        return False
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    failed: list[str] = []
    return compete(cases(settings, "cuda", failed), settings, Gpu()) and not failed
