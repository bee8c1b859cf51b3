"""A scatter that adds many terms to one element is as accurate as any long sum."""

import numpy as np
import pytest

import tcdsl

PROGRAM = tcdsl.define("""
def tally(int(N) P, num(N) X, int B) -> (num(B) H) { H(P(i)) +=! X(i) }
def rows(int(N) P, num(N, D) X, int B) -> (num(B, D) H) { H(P(i), d) +=! X(i, d) }
def lookup(int(N) P, num(B, D) E) -> (Y) { Y(i, d) = E(P(i), d) }
def clamped(num(N) X, int B) -> (num(B) H) { H(b) = 1  H(min(i, B - 1)) += X(i) }
""")


def test_twenty_million_ones_reach_one_of_many_cells():
    count = 20_000_000
    found = PROGRAM.tally(np.broadcast_to(np.int32(0), count), np.broadcast_to(np.float32(1), count), 2_000_000)
    assert found[0] == count and not found[1:].any()


@pytest.mark.parametrize("cells", [3, 20_000])
@pytest.mark.parametrize("busy", [False, True])
def test_rows_with_and_without_a_busy_one(cells, busy, run):
    random = np.random.default_rng(0)
    P = random.integers(0, cells, 20_000, np.int32) * (not busy)
    X = np.full((20_000, 9), 0.1, np.float32) * np.arange(1, 10, dtype=np.float32)
    expected = np.bincount(P, minlength=cells)[:, None] * X[0].astype(np.float64)
    tolerance = 1e-7 if busy else 1e-4
    np.testing.assert_allclose(run(PROGRAM.rows, P, X, cells), expected, rtol=tolerance)
    d_E = run(tcdsl.grad(PROGRAM.lookup), P, np.zeros((cells, 9), np.float32), X)
    np.testing.assert_allclose(d_E, expected, rtol=tolerance)


def test_onto_present_values_with_no_data_in_the_subscript(run):
    found = run(PROGRAM.clamped, np.full(60_000, 0.1, np.float32), 30_000)
    np.testing.assert_allclose(found, [*[1.1] * 29_999, 3001.1], rtol=1e-7)


def test_a_scatter_into_one_row_widens_only_that_row():
    source = "def f(int(N) P, float(T, B) X) -> (Y) { Y(t, b) = X(t, b)  Y(3, P(i)) += 0.1 }"
    P, X = np.full(100_000, 5, np.int32), np.ones((50, 40_000), np.float32)
    kernel = tcdsl.compile(tcdsl.define(source).f, P, X)
    assert kernel.workspace_bytes < X.nbytes / 10
    found = kernel(P, X)
    assert found[3, 5] == 10_001 and (found != 1).sum() == 1
