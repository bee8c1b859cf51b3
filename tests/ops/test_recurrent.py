"""lfilter against SciPy, and selective_scan against a loop in PyTorch."""

import random

import numpy as np
import pytest

import tcdsl
from tcdsl import ops
from tests.support.paths import ROOT
from tests.support.sweeps import long, sweep

torch = pytest.importorskip("torch")
signal = pytest.importorskip("scipy.signal")

from tests.support.against_torch import DTYPES, compare, draw, seeds  # noqa: E402


def plain_scan(x, step, a, b, c):
    h, rows = x.new_zeros(len(x), *a.shape), [x[:, :0]]
    for t in range(x.shape[1]):
        h = (step[:, t, :, None] * a).exp() * h + (step[:, t] * x[:, t])[..., None] * b[:, t, None]
        rows.append((h * c[:, t, None]).sum(-1)[:, None])
    return torch.cat(rows, 1)


def scan_arguments(rng, B, T, D, N, dtype=torch.float64):
    x, step, a, b, c = (draw(rng, shape) for shape in [(B, T, D), (B, T, D), (D, N), (B, T, N), (B, T, N)])
    return [each.to(dtype) for each in (x, step.sigmoid(), -a.exp(), b, c)]


@pytest.mark.parametrize("seed", sweep(seeds(15), quick=[0]))
def test_selective_scan(seed):
    rng, dtype = random.Random(seed), DTYPES[seed % len(DTYPES)]
    sizes = [rng.choice(choices) for choices in ([1, 3], [1, 7, 40], [1, 5, 20], [1, 4, 16])] if seed else [2, 7, 5, 4]
    order = 2 if dtype == torch.float64 else 1
    compare(rng, "selective_scan", *scan_arguments(rng, *sizes, dtype), order=order, reference=plain_scan)


def test_selective_scan_keeps_float32_rates_beside_halves():
    x, step, a, b, c = scan_arguments(random.Random(0), 1, 50, 3, 4, torch.float32)
    x, step, b, c = (each.bfloat16() for each in (x, step, b, c))
    expected = plain_scan(*(each.double() for each in (x, step, a, b, c)))
    torch.testing.assert_close(ops.selective_scan(x, step, a, b, c), expected.bfloat16(), rtol=2**-7, atol=1e-5)


def plain_filter(b, a, x):
    """As a triangular system."""
    lags = torch.arange(x.shape[-1])[None] - torch.arange(x.shape[-1])[:, None]
    B, A = (torch.where((lags >= 0) & (lags < len(v)), v[lags.clamp(0, len(v) - 1)], 0) for v in (b, a))
    return x @ B @ torch.linalg.inv(A)


def stable(rng, order, dtype=torch.float64):
    return torch.tensor(
        rng.uniform(0.5, 2) * np.atleast_1d(np.poly([rng.uniform(-0.5, 0.5) for _ in range(order)]))
    ).to(dtype)


@pytest.mark.parametrize("seed", sweep(seeds(30), quick=[0]))
def test_lfilter_and_its_gradients(seed):
    rng, dtype = random.Random(seed), DTYPES[seed % len(DTYPES)]
    shape = (*rng.choice([(), (1,), (3,), (2, 9)]), rng.choice([1, 2, 17, 150])) if seed else (2, 3, 11)
    taps, order = (rng.choice([1, 2, 5, 30]), rng.choice([0, 1, 2, 3, 8, 20])) if seed else (4, 2)
    b, a, x = draw(rng, [taps], dtype), stable(rng, order, dtype), draw(rng, shape, dtype)
    compare(rng, "lfilter", b, a, x, order=2 if dtype == torch.float64 else 1, reference=plain_filter)


@pytest.mark.parametrize(
    "b, a, shape",
    [
        (signal.firwin(33, 0.3), 2, (100,)),
        long(*signal.butter(4, 0.2), (70_000,)),
        long(*signal.cheby1(8, 1, 0.4), (3, 20_000)),
        long([1], [1, -1], (40_000,)),
        long([1, 2j], np.array([1 + 1j, 0.5]), (3, 500)),
        long(*signal.butter(20, 0.5), (9, 300)),
        long([1], [1, *[0] * 99, -0.5], (2, 1000)),
        long([1, -1], [2, -1.9999], (20, 3000)),
        long(signal.firwin(1001, 0.1), [1], (2, 700)),
        long(*signal.butter(2, 0.2), (0, 5)),
        long(*signal.butter(2, 0.2), (3, 0)),
    ],
)
def test_lfilter_is_scipys(b, a, shape):
    x = np.random.default_rng(0).standard_normal(shape)[..., ::-1]
    np.testing.assert_allclose(ops.lfilter(b, a, x), signal.lfilter(b, a, x), rtol=1e-9, atol=1e-10)


@pytest.mark.long
def test_complex_gradients():
    given = [torch.tensor(v, dtype=torch.complex128, requires_grad=True) for v in ([1, 2j], [2 + 1j, 0.5], [1, 1j, 3])]
    assert torch.autograd.gradcheck(ops.lfilter, given)


def test_the_type_of_lfilter():
    x, b = np.float32([1, 2, 3]), np.float32([1, 1])
    tensor = torch.from_numpy(x)
    for given, dtype in [
        ((b, np.float32(2), x), np.float32),
        ((b, 2, x), np.float64),
        (([1, 1], [2], [1, 2, 3]), np.float64),
        ((b.astype(np.float16), np.float16([2]), x.astype(np.float16)), np.float16),
        (([1, 1], 2, tensor), torch.float32),
        ((np.ones(2), 2, tensor), torch.float64),
        ((torch.ones(2), np.float32([2]), x), torch.float32),
    ]:
        y = ops.lfilter(*given)
        assert (y.dtype, y.tolist()) == (dtype, [0.5, 1.5, 2.5])


def test_each_short_order_has_its_own_kernels():
    """One with a run-time order could keep no state in a register."""
    lfilter, x = tcdsl.load(ROOT / "library" / "recurrent.tc").lfilter, np.ones((1, 5))
    counts = []
    for order in 1, 2, 3, 40, 41, 42:
        a = np.ones(order + 1)
        np.testing.assert_allclose(lfilter(x, np.ones(1), a), signal.lfilter([1], a, x))
        counts.append(lfilter.kernel_count)
    assert counts == [1, 2, 3, 4, 5, 5]


X = np.ones((2, 3, 4))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: ops.lfilter([1], [0, 1], X), tcdsl.ShapeError, r"a\[0\] must not be 0"),
        (lambda: ops.lfilter([1], torch.zeros(2), torch.ones(3)), tcdsl.ShapeError, r"a\[0\] must not be 0"),
        (lambda: ops.lfilter([], [1], X), tcdsl.ShapeError, "b must be a vector of at least one coefficient"),
        (lambda: ops.lfilter([1], X[0], X), tcdsl.ShapeError, r"a must be a vector .* \(3, 4\)"),
        (lambda: ops.lfilter([[1]], [1], X), tcdsl.ArgumentError, "b must be an array or a flat sequence"),
        (lambda: ops.lfilter([1], None, X), tcdsl.ArgumentError, "a must be an array, but is None"),
        (lambda: ops.lfilter([1], [1], np.array(1.0)), tcdsl.ShapeError, "the last axis of x, which has none"),
        (lambda: ops.lfilter([1], [1], [[1], [1, 2]]), tcdsl.ShapeError, "the rows of x must all have one length"),
        (lambda: ops.lfilter(*torch.ones(2, 2), torch.ones(3).to_sparse()), tcdsl.ArgumentError, "x is a sparse_coo"),
        (lambda: ops.lfilter([1], [1], ["1"]), tcdsl.ArgumentError, "x of lfilter must be float16"),
        (lambda: ops.selective_scan(X, X, X[0], X, X), tcdsl.ShapeError, r"a of selective_scan must be \(D, N\)"),
        (lambda: ops.selective_scan(X, X[0], X[0].T, X, X), tcdsl.ShapeError, r"step .* must be \(B, T, D\)"),
        (lambda: ops.selective_scan(X.astype(int), X, X, X, X), tcdsl.ArgumentError, "x of selective_scan must be"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
