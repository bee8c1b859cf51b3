"""Compile conv.tc, derive its two gradients, then check and time all three on a ResNet layer."""

from __future__ import annotations

import functools
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich import box
from rich.console import Console
from rich.table import Table

import tcdsl
from tcdsl.tuning.measure import best_time, peak_flops

PAD = 1
TOLERANCE = 1e-5  # of the largest element


def with_numpy(I: NDArray[Any], W: NDArray[Any], d_O: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """The same three results in float64, one filter tap at a time."""
    padded = np.pad(I.astype(np.float64), [(0, 0), (0, 0), (PAD, PAD), (PAD, PAD)])
    W, d_O = W.astype(np.float64), d_O.astype(np.float64)
    O, d_padded, d_W = np.zeros_like(d_O), np.zeros_like(padded), np.zeros_like(W)
    for ky, kx in np.ndindex(W.shape[2:]):
        window = np.s_[:, :, ky : ky + O.shape[2], kx : kx + O.shape[3]]
        O += np.einsum("ncyx,mc->nmyx", padded[window], W[:, :, ky, kx], optimize=True)
        d_padded[window] += np.einsum("nmyx,mc->ncyx", d_O, W[:, :, ky, kx], optimize=True)
        d_W[:, :, ky, kx] = np.einsum("nmyx,ncyx->mc", d_O, padded[window], optimize=True)
    return {"O": O, "d_I": d_padded[:, :, PAD:-PAD, PAD:-PAD], "d_W": d_W}


def main() -> int:
    console = Console(highlight=False)
    path = Path(__file__).with_name("conv.tc")
    conv = tcdsl.load(path).conv2d
    functions = {"O": conv, "d_I": tcdsl.grad(conv, wrt=("I",)), "d_W": tcdsl.grad(conv, wrt=("W",))}
    for name, function in functions.items():
        console.rule(f"[bold]{path.name}" if function is conv else f"[bold]{name}, derived", align="left")
        console.print(function.source.strip() + "\n", style="cyan", markup=False, soft_wrap=True)

    random = np.random.default_rng(0)
    I, W, d_O = (
        random.standard_normal(shape, np.float32) for shape in [(8, 64, 56, 56), (64, 64, 3, 3), (8, 64, 56, 56)]
    )
    flops = 2 * d_O.size * W[0].size  # a multiply and an add for each output and tap, in all three

    results, timings = {}, {}
    for name, function in functions.items():
        arguments = {"I": I, "W": W} if function is conv else {"I": I, "W": W, "d_O": d_O}
        call = functools.partial(function, **arguments, pad=PAD)
        start = time.perf_counter()
        results[name] = call()
        timings[name] = time.perf_counter() - start, best_time(call)
    peak = peak_flops("float32")

    # NumPy goes last, as its threads keep spinning after a call.
    expected = with_numpy(I, W, d_O)
    errors = {name: np.abs(results[name] - right).max() / np.abs(right).max() for name, right in expected.items()}

    table = Table("", box=box.SIMPLE_HEAD)
    for title in ["first call", "best call", "GFLOP/s", "of peak", "error against NumPy"]:
        table.add_column(title, justify="right")
    for name, (first, best) in timings.items():
        verdict = "[green]ok" if errors[name] <= TOLERANCE else "[red]WRONG"
        speed = [f"{flops / best / 1e9:.0f}", f"{flops / best / peak:.0%}"]
        table.add_row(name, f"{first:.2f} s", f"{best * 1e3:.2f} ms", *speed, f"{errors[name]:.1e} {verdict}")
    console.rule(f"[bold]I{I.shape}, W{W.shape}, pad={PAD}, float32", align="left")
    console.print(table)
    console.print(f"Measured FMA peak on {tcdsl.get_num_threads()} threads: [bold]{peak / 1e9:.0f} GFLOP/s")
    console.print("The first call includes compiling.")
    return 0 if all(error <= TOLERANCE for error in errors.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
