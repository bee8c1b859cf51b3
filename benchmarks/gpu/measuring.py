"""One entry's case in a process of the pool: it is compiled and checked, and then timed with the GPU to itself.

start("cuda")
row = prepare(entry, "cuda", rounds=6)()
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch

import tcdsl
from benchmarks.gpu.cases import JudgedCase, Unavailable
from benchmarks.gpu.entries import Entry
from benchmarks.gpu.timer import Gpu, allow_tf32, becomes_idle, peak_bytes, stored_as
from benchmarks.harness import TOLERANCES, Case, difference, race, race_peers
from benchmarks.process_pool import failure

TUNING = 10  # seconds for a tuned case

# Of the largest element. Factors keep 11 bits in TF32 and float16, and 8 in bfloat16; so do the latter's results.
_TOLERANCES = {**TOLERANCES, "tf32": 2**-8, "float16": 2**-8, "bfloat16": 2**-5}

Peers = dict[str, Callable[[], Any]]


class WrongValues(Exception):
    """Nothing confirms our values."""


@dataclass(frozen=True)
class Skipped:
    reason: str


@dataclass(frozen=True)
class Row:
    ours: float  # seconds
    peers: dict[str, float]  # of those whose values were right
    flops: int
    traffic: int
    queued: tuple[float, float] | None  # our seconds and the best peer's without the host's share; not with JAX
    memory: tuple[int, int] | None  # likewise, the peak bytes
    untuned: float | None  # our seconds before tuning
    notes: list[str]


def start(device: str) -> Callable[[], None]:
    """cuDNN and cuBLAS are loaded now, while other processes go on."""
    os.environ.update(JAX_PLATFORMS=f"{device},cpu".removeprefix("cpu,"), XLA_PYTHON_CLIENT_PREALLOCATE="false")
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # or it would use TF32
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True
    image = torch.ones(1, 8, 8, 8, device=device)
    torch.nn.functional.conv2d(image @ image, image)
    gc.freeze()
    return _tidy


def _tidy() -> None:
    """After a fault in a kernel, this raises."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def _settings(entry: Entry) -> Iterator[None]:
    """Both sides have the same precision, and a kernel of ours is for exactly its sizes."""
    allow_tf32(entry.type == "tf32")
    torch.use_deterministic_algorithms(entry.part == "deterministic")
    with tcdsl.options(dynamic=False, precision=entry.precision):
        yield


def _check(ours: Any, expected: Any, judge: str, type: str) -> None:
    if (error := difference(ours, expected)) > _TOLERANCES[type]:
        raise WrongValues(f"ours differ from those of {judge} by {error:.1e} of the largest element")


def _right_peers(case: Case, type: str, notes: list[str]) -> Peers:
    """Those that agree with us. A library's own choice of algorithm may be what is off, so one is enough."""
    ours, right = case.ours(), dict[str, Callable[[], Any]]()
    if isinstance(case, JudgedCase):
        _check(ours, case.judge(), "float64", type)
        return dict(case.peers)
    for name, peer in case.peers.items():
        try:
            _check(ours, peer(), name, type)
        except Exception as error:
            notes.append(f"{name} is left out: {failure(error).reason}")
        else:
            right[name] = peer
    if not right:
        raise WrongValues(f"no peer agrees; {notes[0]}")
    return right


def prepare(entry: Entry, device: str, rounds: int) -> Callable[[], Row | Skipped]:
    notes: list[str] = []
    with _settings(entry):
        try:
            case = entry.make(device, stored_as(entry.type))
        except (Unavailable, ModuleNotFoundError) as error:
            return partial(Skipped, str(error))
        peers = _right_peers(case, entry.type, notes)
    gc.collect()
    torch.cuda.synchronize()
    return partial(_measure, entry, case, peers, rounds, notes)


@contextlib.contextmanager
def _tuned(case: Case, type: str, rounds: int) -> Iterator[float]:
    """Gives our seconds before. The records are in a folder of their own, so that no other case finds them."""
    before, (seconds,) = case.ours(), race([case.ours], rounds, 0, Gpu())
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TCDSL_CACHE_DIR=folder):
        with tcdsl.autotuning(TUNING):
            case.ours()
        _check(case.ours(), before, "the untuned kernel", type)
        yield seconds


def _measure(entry: Entry, case: Case, peers: Peers, rounds: int, notes: list[str]) -> Row:
    gpu, queued, memory = Gpu(), None, None
    if not becomes_idle():
        notes.append("another process kept the GPU busy")
    tuning = _tuned(case, entry.type, rounds) if entry.part == "tuned" else contextlib.nullcontext()
    with _settings(entry), tuning as untuned:
        if isinstance(case, JudgedCase):
            for peer in peers.values():
                peer()
        ours, others = race_peers(dataclasses.replace(case, pause=0), peers, rounds, gpu)
        best = min(others, key=others.__getitem__)
        if not best.startswith("jax"):  # whose stream and memory are its own
            queued = gpu.time_queued(case.ours, ours), gpu.time_queued(peers[best], others[best])
            memory = peak_bytes(case.ours), peak_bytes(peers[best])
    return Row(ours, others, case.flops, case.traffic, queued, memory, untuned, notes)
