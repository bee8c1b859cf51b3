"""`logsumexp`, `argmax` and `argmin` in kernels, against SciPy, NumPy and the reference."""

import numpy as np
import pytest
import scipy.special

import tcdsl
from tests.support.defs import define, run

INF, NAN = np.inf, np.nan


def awkward(shape, dtype):
    """Ties everywhere, and rows with infinities and NaNs."""
    x = np.random.default_rng(0).integers(-8, 8, shape).astype(dtype)
    x[0], x[1, 1:], x[2, [3, 7]], x[3, [5, 9]], x[4, 2], x[4, 4] = -INF, -INF, INF, NAN, INF, NAN
    x[5] *= 1000
    return x


@pytest.mark.parametrize(("dtype", "rtol"), [("float16", 1e-3), ("float32", 1e-6), ("float64", 1e-14)])
def test_along_each_axis(dtype, rtol):
    f = define("""def f(num(N, K) X, num(K, N) T) -> (L, P, Q, LT, PT) {
        L(i) logsumexp=! X(i, k)   P(i) argmax=! X(i, k)   Q(i) argmin=! X(i, k)
        LT(i) logsumexp=! T(k, i)   PT(i) argmax=! T(k, i)
    }""")
    x = awkward((21, 37), dtype)
    total, greatest, least, total_t, greatest_t = f(x, x.T.copy())
    expected = scipy.special.logsumexp(x.astype(np.float64), 1)
    expected[4] = NAN
    np.testing.assert_allclose([total, total_t], [expected] * 2, rtol=rtol)
    np.testing.assert_array_equal([greatest, greatest_t, least], [x.argmax(1), x.argmax(1), x.argmin(1)])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "uint64"])
def test_integers_are_compared_exactly(dtype):
    f = define(f"def f({dtype}(N, K) X) -> (P, int8(N) Q) {{ P(i) argmax=! X(i, k)  Q(i) argmin=! X(i, k) }}")
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = np.array([low, low + 1, high - 1, high], dtype)
    x = np.concatenate([np.random.default_rng(0).choice(values, (40, 5)), np.repeat(values[:, None], 5, 1)])
    np.testing.assert_array_equal(f(x), [x.argmax(1), x.argmin(1)])


def test_a_long_logsumexp_is_accurate():
    x = np.random.default_rng(0).uniform(-0.1, 0, 1 << 21).astype(np.float32)
    total = define("def f(float(N) X) -> (Y) { Y logsumexp=! X(k) }")(x)
    assert total == pytest.approx(scipy.special.logsumexp(x.astype(np.float64)), rel=2e-7)


STATEMENTS = [
    "Y(i) logsumexp=! X(i, k) where if k < i - 2 && Bin(k) != 1",
    "Y(i) logsumexp=! X(i, k) where k in i:i",
    "Y(Bin(k)) logsumexp=! X(i, k) where i in 5:N",
    "Y(i / 2) logsumexp=! X(i, k) where i in 0:N",
    "Y(i) logsumexp=! Bin(i) + Bin(k)",
    "Y(i) = X(i, 0)  Y(i) logsumexp= X(i, k) - Y(N - 1 - i)",
    "Y(i) = X(i, 0)  Y(Bin(k)) logsumexp= X(7, k)",
    "Y(i) = X(i, 0)  Y(Bin(3)) logsumexp= X(7, k)",
    "Y(i) = X(i, 0)  Y(i + k - 3) logsumexp= X(i + 6, k) where i in 0:4, k in 0:3, if i + k >= 3",
    "Y(i) = X(i, 0)  Y(i) logsumexp= X(i, 1)",
    "P(i) argmax=! X(i, k) where k in i - 2:min(i + 1, K), if k >= 0",
    "P(i) argmax=! X(i, k + 4) where k in -4:3",
    "P(i) argmin=! X(i, k) where if Bin(k) > i",
    "P(i) argmax=! k % 5 - i where k in 0:K",
    "P(i) argmax=! sin(k * i) where k in 0:K",
    "P(i) argmax=! -k where k in 3000000000:3000000009",
    "P(2 * i + 1) argmin=! X(i, k) where i in 2:6",
]


@pytest.mark.parametrize("statements", STATEMENTS)
def test_as_the_reference(statements):
    output = "int64(N) P" if statements.startswith("P") else "float(N) Y"
    f = define(f"def f(float(N, K) X, int(K) Bin) -> ({output}) {{ {statements} }}")
    args = awkward((13, 19), "float32"), np.random.default_rng(1).integers(0, 9, 19, np.int32)
    np.testing.assert_allclose(f(*args), *run(f, *args), rtol=1e-6)


def test_run_time_sizes():
    f = define("def f(float(N, K) X) -> (L, P) { L(i) logsumexp=! X(i, k)  P(i) argmax=! X(i, k) }")
    kernel = tcdsl.compile(f, tcdsl.Spec((tcdsl.Dynamic(9), tcdsl.Dynamic(33)), "float32"))
    for shape in (7, 0), (0, 7), (1, 1), (40, 300):
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        np.testing.assert_allclose(kernel(x), run(f, x), rtol=1e-6)


def test_in_a_loop_with_states_that_cannot_be_reached():
    f = define("""def f(float(T, S) Emit, float(S, S) Move) -> (float(T, S) Alpha, int(T, S) From, float(S) Seen) {
        Alpha(0, s) = s == 0 ? 0 : -inf
        Seen(s) = -inf
        for t in 1:T {
            Alpha(t, s) logsumexp=! Alpha(t - 1, r) + Move(r, s) + Emit(t, s)
            From(t, s) argmax=! Alpha(t - 1, r) + Move(r, s) where if r < s
            Seen(s) logsumexp= Alpha(t, s)
        }
    }""")
    rng = np.random.default_rng(0)
    steps = np.subtract.outer(np.arange(19), np.arange(19))
    move = np.where((steps == 0) | (steps == -1), rng.normal(size=(19, 19)), -INF).astype(np.float32)
    args = rng.normal(size=(12, 19)).astype(np.float32), move
    for result, expected in zip(f(*args), run(f, *args), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)
