"""The defs of benchmarks/recurrences.tc and cases/everyday.tc against PyTorch, and what long loops cost."""

import numpy as np
import pytest
import torch

import tcdsl
from tests.support import torch_recurrences
from tests.support.defs import as_tuple, run
from tests.support.paths import ROOT
from tests.support.sweeps import long, sweep

TIMED = tcdsl.load(ROOT / "benchmarks" / "recurrences.tc")
EVERYDAY = tcdsl.load(ROOT / "tests" / "cases" / "everyday.tc")


def arguments_of(name, random, n):
    """`n` is the length of the axes that can fill vectors."""

    def between(low, high, *shape):
        return random.uniform(low, high, shape).astype(np.float32 if name in TIMED else np.float64)

    def signed(*shape):
        return between(-1, 1, *shape)

    def integers(stop, count):
        return random.integers(stop, size=count, dtype=np.int32)

    rows = np.sort(integers(3 * n + 1, n + 1)), integers(n, 3 * n), signed(3 * n)
    return {
        "smooth": [signed(n, 37), signed(n)],
        "selective_scan": [signed(3, 9, n), between(0, 1, 3, 9, n), -between(0, 2, n, 7), *signed(2, 3, 9, 7)],
        "gru": [signed(7, 5, 3, n), signed(3, n, n) / n**0.5],
        "soft_dtw": [between(0, 2, n, 5, 7)],
        "chain_likelihood": [signed(5, 7, n), signed(n, n)],
        "diffuse": [signed(7, n), between(0, 0.25, 7, n), 5],
        "csr_matmul": [*rows, signed(n, n + 2)],
        "edge_attention": [*rows, signed(n, n + 2)],
        "running_sum": [signed(9 * n)],
        "lstm": [signed(7, 3, 5), signed(4, n, 5), signed(4, n, n) / n**0.5, signed(4, n)],
        "kalman": [signed(9), signed(n, n) / n**0.5, signed(n), 0.3, 0.7],
        "viterbi": [signed(n, 5, 3), signed(3, 3)],
        "kepler": [3 * signed(n), 0.6, 3],
        "biquads": [signed(n, 21), signed(3, 3), signed(3, 2) / 2],
        "sinkhorn": [signed(n, n + 2), 3],
        "wave": [between(0.3, 0.6, 5, n), signed(9)],
        "runge_kutta": [signed(3, n), 8.0, 0.05, 3],
        "thomas": [signed(n, 9), between(3, 4, n, 9), *signed(2, n, 9)],
        "last_state": [signed(n, 9), integers(10, n), 0.8],
        "page_rank": [*rows, 3],
        "knapsack": [1 + integers(n // 2 + 1, 7), between(1, 2, 7), n],
        "horner": [signed(7), signed(n)],
        "drawdown": [between(0.8, 1.2, n, 21)],
    }[name]


def in_torch(x):
    if isinstance(x, int):
        return x
    return torch.tensor(x) if np.asarray(x).dtype.kind == "i" else torch.tensor(np.float64(x), requires_grad=True)


def assert_close(actual, expected):
    for a, e in zip(actual, expected, strict=True):
        tolerance = 1e-5 if a.dtype == np.float32 else 1e-10
        np.testing.assert_allclose(a, e.detach().numpy(), rtol=tolerance, atol=tolerance, strict=a.dtype != np.float32)


NAMES = [*TIMED, *(name for name in EVERYDAY if name != "lorenz_96")]
ELSEWHERE = [long("reference", 3), long("cpu", 1), long("cpu", 67), long("cpu:haswell", 35)]


@pytest.mark.parametrize("name", sweep(NAMES, quick=TIMED))
@pytest.mark.parametrize(("target", "n"), [("cpu", 19), *ELSEWHERE], indirect=["target"])
def test_values_and_gradients_match_pytorch(name, target, n):
    function, random = (TIMED if name in TIMED else EVERYDAY)[name], np.random.default_rng(n)
    arguments = arguments_of(name, random, n)
    tensors = list(map(in_torch, arguments))
    results, expected = run(function, *arguments, target=target), as_tuple(getattr(torch_recurrences, name)(*tensors))
    assert_close(results, expected)

    seeds = [np.asarray(random.normal(size=y.shape), y.dtype) for y in results if y.dtype.kind == "f"]
    outputs, inputs = ([x for x in each if getattr(x, "requires_grad", False)] for each in (expected, tensors))
    gradients = torch.autograd.grad(outputs, inputs, [torch.tensor(seed).double() for seed in seeds])
    assert_close(run(tcdsl.grad(function), *arguments, *seeds, target=target), gradients)


def floats(*shapes):
    return [tcdsl.Spec(shape, "float32") for shape in shapes]


# The arguments for `t` turns, and then the seed.
SPECS = {
    "smooth": lambda t: floats((19, t), (19,), (19, t)),
    "gru": lambda t: floats((t, 2, 3, 8), (3, 8, 8), (t, 2, 8)),
    "chain_likelihood": lambda t: floats((2, t, 8), (8, 8), (2,)),
    "diffuse": lambda t: [*floats((4, 8), (4, 8)), t, *floats((4, 8))],
}


@pytest.mark.parametrize("name", sweep(SPECS, quick=["smooth"]))
@pytest.mark.parametrize("is_gradient", [False, True], ids=["forward", "gradient"])
def test_the_code_does_not_grow_with_the_turns(name, is_gradient):
    """Ten turns take less code than many, as they need no polls for signals, no threads and no transposed strips."""

    def lines(turns):
        specs = SPECS[name](turns)
        kernel = (
            tcdsl.compile(tcdsl.grad(TIMED[name]), *specs) if is_gradient else tcdsl.compile(TIMED[name], *specs[:-1])
        )
        return kernel.emit("loops").count("\n")

    assert lines(2 * 10**9) < 1.1 * lines(2 * 10**7)  # both have checkpoints, if either has
    assert lines(10**6) < 3 * lines(10)


@pytest.mark.parametrize("turns", [1024, long(tcdsl.Dynamic(1024))], ids=["fixed", "run-time"])
def test_a_scan_whose_history_is_only_summed_stores_none(turns):
    signal, state = (2, turns, 384), (2, turns, 16)
    kernel = tcdsl.compile(TIMED.selective_scan, *floats(signal, signal, (384, 16), state, state))
    history = 2 * 1024 * 384 * 16 * 4
    assert kernel.workspace_bytes < history / 100
