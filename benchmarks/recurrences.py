"""The defs of recurrences.tc, against the fastest of `jax.jit`, a Numba loop and a library's handwritten kernel.

Here are their sizes; the peers are in scans/. `costs` is what loops take in memory and in compile time.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import time
from pathlib import Path
from unittest import mock

import tcdsl
from benchmarks.harness import OPENBLAS_PAUSE, Settings, compete
from benchmarks.scans import in_jax, in_libraries, in_numba, inputs
from benchmarks.scans.channels import on_channels
from benchmarks.scans.recurrence import Recurrence, chosen_cases
from benchmarks.workload import RESULTS

SOURCE = Path(__file__).with_name("recurrences.tc")
MIB = 2**20
GRAPH = {"N": 50_000, "E": 600_000, "D": 64}

_recurrence = functools.partial(Recurrence, SOURCE)
RECURRENCES = {
    recurrence.name: recurrence
    for recurrence in (
        on_channels(SOURCE, "smooth", {"C": 64, "T": 48_000}, order=1),
        _recurrence(
            "selective_scan",
            {"B": 2, "T": 1024, "D": 384, "N": 16},
            inputs.selective_scan,
            [
                in_jax.peer(in_jax.selective_scan, in_jax.selective_scan_by_recomputing),
                in_numba.peer(in_numba.selective_scan, in_numba.selective_scan_gradient),
            ],
            flops=8 * 2 * 1024 * 384 * 16,
        ),
        _recurrence(
            "gru",
            {"T": 200, "B": 32, "D": 128},
            inputs.gru,
            [in_jax.peer(in_jax.gru), in_numba.peer(in_numba.gru, in_numba.gru_gradient, has_threads=False)],
            flops=2 * 200 * 32 * 3 * 128 * 128,
            pause=OPENBLAS_PAUSE,
        ),
        _recurrence(
            "soft_dtw",
            {"B": 32, "N": 200, "M": 240},
            inputs.soft_dtw,
            [
                in_jax.peer(in_jax.soft_dtw, in_jax.soft_dtw_by_diagonals),
                in_numba.peer(in_numba.soft_dtw, in_numba.soft_dtw_gradient),
            ],
            flops=6 * 32 * 200 * 240,
        ),
        _recurrence(
            "chain_likelihood",
            {"B": 32, "T": 250, "S": 48},
            inputs.chain,
            [
                in_jax.peer(in_jax.chain_likelihood, in_jax.chain_likelihood_by_recomputing),
                in_numba.peer(in_numba.chain_likelihood, in_numba.chain_likelihood_gradient),
            ],
            flops=3 * 32 * 250 * 48 * 48,
        ),
        _recurrence(
            "diffuse",
            {"H": 256, "W": 256, "steps": 200},
            inputs.diffuse,
            [in_jax.peer(in_jax.diffuse), in_numba.peer(in_numba.diffuse, in_numba.diffuse_gradient)],
            flops=7 * 256 * 256 * 200,
        ),
        _recurrence(
            "csr_matmul",
            GRAPH,
            inputs.sparse,
            [
                in_libraries.torch_csr,
                in_libraries.csr_matmul,
                in_jax.peer(in_jax.csr_product),
                in_numba.peer(in_numba.csr_matmul, in_numba.csr_matmul_gradient),
            ],
            flops=2 * GRAPH["E"] * GRAPH["D"],
        ),
        _recurrence(
            "edge_attention",
            GRAPH,
            inputs.sparse,
            [
                in_libraries.edge_attention,
                in_jax.peer(in_jax.edge_attention),
                in_numba.peer(in_numba.edge_attention, in_numba.edge_attention_gradient),
            ],
            flops=2 * GRAPH["E"] * GRAPH["D"],
        ),
        on_channels(SOURCE, "running_sum", {"T": 100_000}, order=0),
    )
}
FILTERS = {"name": (*RECURRENCES, "costs"), "result": RESULTS}


def compiled(name: str, result: str, **sizes: int) -> tuple[tcdsl.Kernel, float]:
    """A new kernel for a recurrence with some sizes changed, and the seconds that compiling it took."""
    recurrence = RECURRENCES[name]
    arguments, seeds = dataclasses.replace(recurrence, sizes={**recurrence.sizes, **sizes}).arguments(result)
    function = tcdsl.load(SOURCE)[name]
    function = tcdsl.grad(function) if seeds else function
    with mock.patch.dict(os.environ, TCDSL_CACHE_MB="0"):
        start = time.perf_counter()
        return tcdsl.compile(function, *arguments, *seeds), time.perf_counter() - start


def show_costs(settings: Settings) -> None:
    def show(name: str, value: float, unit: str) -> None:
        print(f"{name:70}{value:10.2f} {unit}", flush=True)
        settings.note(name, value, unit)

    for name, result, sizes in ("selective_scan", "forward", {}), ("diffuse", "gradient", {"steps": 20_000}):
        kernel, _ = compiled(name, result, **sizes)
        at = "".join(f", {size:,} {what}" for what, size in sizes.items())
        show(f"workspace of {name} {result}{at}", kernel.workspace_bytes / MIB, "MiB")
    for result in RESULTS:
        for turns in 10, 1_000_000:
            seconds = min(compiled("smooth", result, C=16, T=turns)[1] for _ in range(3))
            show(f"compiling smooth {result}, {turns:,} turns", seconds, "s")
    print()


def run(settings: Settings) -> bool:
    if settings.wants(name="costs"):
        show_costs(settings)
    return settings.chosen["name"] == {"costs"} or compete(chosen_cases(RECURRENCES, settings), settings)
