"""The defs of more_recurrences.tc, against the fastest of `jax.jit`, a Numba loop and a library's handwritten kernel.

Here are their sizes; the peers are in scans/.
"""

from __future__ import annotations

import functools
from pathlib import Path

from benchmarks.harness import OPENBLAS_PAUSE, Settings, compete
from benchmarks.scans import in_jax, in_libraries, in_numba, inputs
from benchmarks.scans.channels import on_channels
from benchmarks.scans.recurrence import Recurrence, chosen_cases
from benchmarks.workload import RESULTS

SOURCE = Path(__file__).with_name("more_recurrences.tc")
RULES = {"filter": (1, False), "resonator": (2, False), "sum": (0, False), "tanh": (1, True)}  # order, has_tanh
LAYOUTS = {"one_channel": {"T": 500_000}, "time_first": {"T": 1000, "C": 3000}, "time_last": {"C": 3000, "T": 1000}}

_recurrence = functools.partial(Recurrence, SOURCE)
RECURRENCES = {
    recurrence.name: recurrence
    for recurrence in (
        *(on_channels(SOURCE, f"{rule}_{way}", LAYOUTS[way], *RULES[rule]) for rule in RULES for way in LAYOUTS),
        _recurrence(
            "rnn",
            {"T": 2000, "D": 200},
            inputs.rnn,
            [in_jax.peer(in_jax.rnn), in_numba.peer(in_numba.rnn, in_numba.rnn_gradient, has_threads=False)],
            flops=2 * 2000 * 200 * 200,
            pause=OPENBLAS_PAUSE,
        ),
        _recurrence(
            "scaled_chain",
            {"B": 32, "T": 250, "S": 48},
            inputs.chain,
            [in_jax.peer(in_jax.scaled_chain)],
            flops=2 * 32 * 250 * 48 * 48,
        ),
        _recurrence(
            "ctc_loss",
            {"T": 200, "B": 32, "V": 29, "L": 40},
            inputs.ctc_loss,
            [in_libraries.ctc_loss],
            flops=4 * 200 * 32 * 81,
        ),
        _recurrence(
            "edit_distance",
            {"N": 1500, "M": 1700},
            inputs.words,
            [in_jax.peer(in_jax.edit_distance), in_numba.peer(in_numba.edit_distance, has_threads=False)],
            flops=4 * 1500 * 1700,
            results=("forward",),
        ),
        _recurrence(
            "csr_matvec",
            {"N": 50_000, "E": 600_000},
            inputs.sparse,
            [
                in_libraries.scipy_csr,
                in_libraries.torch_csr,
                in_jax.peer(in_jax.csr_product),
                in_numba.peer(in_numba.csr_matvec, in_numba.csr_matvec_gradient),
            ],
            flops=2 * 600_000,
        ),
    )
}
FILTERS = {"name": tuple(RECURRENCES), "result": RESULTS}


def run(settings: Settings) -> bool:
    return compete(chosen_cases(RECURRENCES, settings), settings)
