"""`vmap` runs one kernel for a batch, with the results of PyTorch's operators or of a call for each item."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tcdsl
from tcdsl import ops
from tcdsl.api.function import routine_of
from tcdsl.driver.cpu import CpuCall
from tcdsl.interop.pytorch.tensors import from_numpy
from tests.support.random_programs import random_case
from tests.support.sweeps import sweep

SEEDS = range(int(os.environ.get("TCDSL_TEST_PROGRAMS", "200")) // 10)
PROGRAM = tcdsl.define("""
def shared(num(BATCH) X, num(BATCH) W, num a = 2) -> (Y, S) {
  S +=! W(item) * W(item)
  T(item) = exp(W(item))
  Y(item) = a * (X(item - 1) ?? (T(item))) / S
}
def scatter(num(N) X, int64(N) P, int B) -> (num(B) H) { H(P(i)) +=! X(i) where if P(i) > 0 }
def running(num(N) X) -> (Y) { Y(i) max=! X(j) where i in 0:N, j in 0:i + 1 }
def peaks(num(N) X) -> (L, P) { L logsumexp=! X(i)  P argmin=! X(i) }
def pick(num(N) X, int64(M) P) -> (Y) { Y(i) = X(P(i)) }
""")


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


PLACES = torch.tensor([[0, 1, 1, 2], [2, 2, 0, 1], [1, 0, 0, 0]])


@pytest.mark.parametrize(
    ("name", "values", "dims"),
    [
        ("shared", (randn(4, 3), randn(4), 0.5), (1, None, None)),
        ("shared", (randn(4), randn(3, 4), 0.5), (None, 0, None)),
        ("shared", (randn(4), randn(4), randn(3)), (None, None, 0)),
        ("scatter", (randn(4), PLACES, 3), (None, 0, None)),
        ("running", (randn(3, 4),), (0,)),
        ("running", (randn(3, 99),), (0,)),
        ("peaks", (randn(4, 3),), (1,)),
        ("pick", (randn(3, 4), PLACES), (0, 0)),
    ],
)
def test_one_kernel_gives_every_items_results(name, values, dims, monkeypatch):
    function = PROGRAM[name]
    items = [
        function(*[x if d is None else x.select(d, n) for x, d in zip(values, dims, strict=True)]) for n in range(3)
    ]
    expected = tuple(map(torch.stack, zip(*items, strict=True))) if isinstance(items[0], tuple) else torch.stack(items)
    launches, launch = [], CpuCall.launch
    monkeypatch.setattr(CpuCall, "launch", lambda self, addresses: launches.append(launch(self, addresses)))
    assert_close(torch.vmap(function, dims)(*values), expected)
    assert len(launches) == 1


def test_errors_point_at_the_users_def():
    with pytest.raises(tcdsl.BoundsError, match="<source>:10"):
        torch.vmap(PROGRAM.pick)(randn(3, 2), PLACES)
    with pytest.raises(tcdsl.ShapeError, match="<source>:2"):
        torch.vmap(PROGRAM.shared)(randn(3, 2), randn(3, 4))


def test_per_sample_gradients_of_a_network():
    def loss(library):
        def of(w, x):
            y = library.max_pool2d(library.conv2d(x[None], w, padding=1, groups=2), 2)
            return library.log_softmax(library.adaptive_avg_pool2d(y, 2).flatten(), 0)[1]

        return torch.vmap(torch.func.grad(of), (None, 0))

    w, x = randn(4, 2, 3, 3), randn(3, 6, 6, 4).permute(0, 3, 1, 2)
    assert_close(loss(ops)(w, x), loss(F)(w, x))


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorized_jacobian(strategy):
    def jacobian(conv):
        inputs = randn(1, 2, 5), randn(2, 2, 3), randn(2)
        return torch.autograd.functional.jacobian(conv, inputs, vectorize=True, strategy=strategy)

    assert_close(jacobian(ops.conv1d), jacobian(F.conv1d))


@pytest.mark.filterwarnings("ignore::tcdsl.check.ExtentWarning")
@pytest.mark.parametrize("seed", sweep(SEEDS, quick=SEEDS[:8]))
def test_random_programs(seed):
    case = random_case(seed)
    function, first = tcdsl.define(case.source).f, list(case.arguments.values())
    arrays = [n for n, x in enumerate(first) if isinstance(x, np.ndarray)]
    chosen = arrays[seed % 2 :: 2] or arrays
    second = [np.flip(x).copy() if n in chosen else x for n, x in enumerate(first)]
    second = [np.asarray(x) if n in arrays else x for n, x in enumerate(second)]
    if not chosen or routine_of(function).accumulates:
        pytest.skip("nothing to batch")
    values = [from_numpy(np.stack([x, second[n]])) if n in chosen else x for n, x in enumerate(first)]
    mapped = torch.vmap(function, tuple([0 if n in chosen else None for n in range(len(first))]))
    reference = tcdsl.compile(function, *first, target="reference")
    varying = [n for n, p in enumerate(routine_of(function).definition.parameters) if not p.static]
    try:
        items = [reference(*[item[n] for n in varying]) for item in (first, second)]
    except (tcdsl.BoundsError, tcdsl.DivisionError):
        with pytest.raises((tcdsl.BoundsError, tcdsl.DivisionError)):
            mapped(*values)
        return
    results = mapped(*values)
    results, *items = [y if isinstance(y, tuple) else (y,) for y in (results, *items)]
    assert_close(results, [from_numpy(np.stack(pair)) for pair in zip(*items, strict=True)], equal_nan=True)
