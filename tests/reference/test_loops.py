"""Loops, ranges from data and the reductions that need more than a ufunc, in the interpreter, against NumPy."""

import tracemalloc

import numpy as np
import pytest
from scipy import linalg, special

import tcdsl
from tcdsl.reference import statements

RANDOM = np.random.default_rng(0)


def run(source, *args, **statics):
    return tcdsl.compile(tcdsl.define(source).f, *args, target="reference", **statics)(*args)


@pytest.fixture(params=["one batch", "many batches"])
def batches(request, monkeypatch):
    if request.param == "many batches":
        monkeypatch.setattr(statements, "_VALUES_PER_BATCH", 1)


def test_cholesky():
    x = RANDOM.standard_normal((9, 9))
    a = x @ x.T + np.eye(9)
    source = """def f(double(N, N) A) -> (double(N, N) L) {
      for j in 0:N {
        S(i) +=! L(i, k) * L(j, k) where k in 0:j
        L(i, j) = (A(i, j) - S(i)) / sqrt(A(j, j) - S(j)) where if i >= j
      }
    }"""
    np.testing.assert_allclose(run(source, a), linalg.cholesky(a, lower=True))


def test_a_declared_local_starts_from_zeros_in_each_turn():
    source = """def f(int(T) X) -> (int(T) Y) {
      for t in reversed(0:T) { int(T) Z  for s in 0:t { Z(s) = Z(s) + X(s) }  Y(t) +=! Z(k) }
    }"""
    assert run(source, [1, 2, 4, 8]).tolist() == [0, 1, 3, 7]


def test_a_tensor_that_is_written_only_after_the_loop_is_zeros_in_it():
    source = "def f(int(T) X) -> (int(T) Y, int(T) Z) { for t in 0:T { Y(t) = Z(t) + X(t) }  Z(0) = 5 }"
    assert [y.tolist() for y in run(source, [1, 2])] == [[1, 2], [5, 0]]


def test_calls_in_loops_and_loops_in_calls():
    source = """
    def scan(double(N) X, double a) -> (double(N) Y) { for t in 0:N { Y(t) = a * (Y(t - 1) ?? 0) + X(t) } }
    def head(double(N) X, int n) -> (S) { S +=! X(t) where t in 0:n }
    def f(double(N) X) -> (H, double(N) First, double(N) Sums) {
      H = scan(X, 0)
      for t in 0:N { H = scan(H, t)  First = scan(X, 1)  S = head(H, t)  Sums(t) = S }
    }"""
    x = RANDOM.standard_normal(4)
    h, sums = x.copy(), []
    for t in range(4):
        for i in range(1, 4):
            h[i] += t * h[i - 1]
        sums.append(h[:t].sum())
    for found, expected in zip(run(source, x), (h, np.cumsum(x), sums), strict=True):
        np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("statement", ["Y(t, i) = X(i) + t", "Y(t, i) +=! X(i) + t", "Y(t, i) max= X(i) + t"])
def test_a_turn_does_not_copy_the_tensor_that_it_writes(statement):
    source = (
        f"def f(double(N) X) -> (S) {{ double(100000, N) Y  Y(0, 0) = 0  for t in 0:3 {{ {statement} }}  S = Y(2, 1) }}"
    )
    x = np.arange(10.0)
    kernel = tcdsl.compile(tcdsl.define(source).f, x, target="reference")
    tracemalloc.start()
    try:
        assert kernel(x) == 3
        assert tracemalloc.get_traced_memory()[1] < 1.5 * 8_000_000
    finally:
        tracemalloc.stop()


def test_a_bounds_error_names_the_loops_first():
    source = "def f(float(N) X) -> (float(N) Y) { for t in 0:N { for s in 0:2 { Y(i) = X(i + t*s) } } }"
    with pytest.raises(tcdsl.BoundsError, match="at t=1, s=1, i=2 the subscript is 3"):
        run(source, [1, 2, 3])


@pytest.mark.parametrize(
    ("type", "low", "high", "subscript"),
    [
        ("int64", [0, 0, 0], [2**62, 2**62, 2**63 - 1], 2),
        ("int64", [0, -(2**63), 0], [1, 2**63 - 1, 1], -(2**63)),
        ("uint64", [0], [2**63 + 5], 2),
        ("int8", [-128], [127], -128),
    ],
)
def test_a_huge_range_from_data_fails_at_its_first_bad_point(type, low, high, subscript):
    source = f"def f({type}(N) A, {type}(N) B, float(E) V) -> (Y) {{ Y(i) +=! V(e) where e in A(i):B(i) }}"
    with pytest.raises(tcdsl.BoundsError, match=f"the subscript is {subscript};"):
        run(source, np.array(low, type), np.array(high, type), [1, 2])
    assert not run(source, np.array(high, type), np.array(low, type), [1, 2]).any()


@pytest.mark.usefixtures("batches")
def test_argmax_argmin_and_logsumexp():
    x = RANDOM.integers(-9, 9, (5, 700)).astype(np.float64)
    x[1, [400, 600]], x[2], x[3, 650] = np.nan, -np.inf, np.inf
    source = (
        "def f(double(N, K) X) -> (P, Q, L) { P(i) argmax=! X(i, k)  Q(i) argmin=! X(i, k)  L(i) logsumexp=! X(i, k) }"
    )
    most, least, total = run(source, x)
    assert (most.tolist(), least.tolist()) == (x.argmax(1).tolist(), x.argmin(1).tolist())
    np.testing.assert_allclose(total, special.logsumexp(x, 1))


@pytest.mark.usefixtures("batches")
def test_a_reset_in_a_loop_assigns_the_identity_where_it_has_no_terms():
    source = """def f(int(N, K) X) -> (P) {
      P(i) = 99 where i in 0:N
      for t in 0:1 { P(i) argmax=! X(i, k) where if i % 2 == t && X(i, k) > 0 }
    }"""
    x = RANDOM.integers(1, 9, (6, 300), np.int32)
    x[2] = 0
    assert run(source, x).tolist() == [x[0].argmax(), 99, -1, 99, x[4].argmax(), 99]
