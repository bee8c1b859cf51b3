"""A statement that changes a part of a tensor takes work for that part only, whatever it reads of the rest."""

import numpy as np
import pytest

import tcdsl


def test_rows_that_follow_from_one_another_are_written_in_place():
    rows = "".join(f"Y({t}, d) = 0.9*Y({t - 1}, d) + X({t}, d)\n" for t in range(1, 12))
    function = tcdsl.define(f"def f(float(12, D) X) -> (float(12, D) Y) {{ Y(0, d) = X(0, d)\n{rows} }}").f
    X = np.random.default_rng(0).standard_normal((12, 2000), np.float32)
    expected = X.copy()
    for t in range(1, 12):
        expected[t] += np.float32(0.9) * expected[t - 1]
    kernel = tcdsl.compile(function, X)
    np.testing.assert_array_equal(kernel(X), expected)
    assert kernel.workspace_bytes == 0


@pytest.mark.parametrize(
    "statement",
    [
        "Y(1, d) = Y(1, D - 1 - d)",
        "Y(1, d) = (Y(1, d - 1) ?? (Y(0, d))) + Y(2, d) where d in 0:D",
        "Y(t, 3) = Y(T - 1 - t, 3) + Y(t, 4)",
        "Y(2, d) += Y(k, d) * Y(2, k) where k in 0:4",
        "Y(2, d) = Y(int(abs(Y(2, D - 1 - d))) % T, d)",
        "Y(int(abs(Y(k, 0))) % T, 0) += Y(int(abs(Y(k, 0))) % T, 0) where k in 0:T",
        "Y(0, d) = 7 where d in 1:D, if Y(0, d - 1) < 5",
    ],
)
def test_only_what_could_be_overwritten_is_copied(statement, run):
    function = tcdsl.define(f"def f(float(T, D) X) -> (Y) {{ Y(t, d) = X(t, d)  {statement} }}").f
    X = np.random.default_rng(0).integers(-9, 9, (60, 70)).astype(np.float32)
    np.testing.assert_array_equal(run(function, X), tcdsl.compile(function, X, target="reference")(X))
    assert tcdsl.compile(function, X).workspace_bytes < X.nbytes / 4


def test_a_scatter_in_shares_reads_the_rest_of_its_own_tensor():
    source = "def f(int(N) P, int(B) X) -> (int(2, B) Y) { Y(1, b) = X(b)  Y(0, P(i)) += Y(1, i % B) }"
    P, X = np.random.default_rng(0).integers(0, 50, 100_000, np.int32), np.arange(50, dtype=np.int32)
    np.testing.assert_array_equal(tcdsl.define(source).f(P, X), [np.bincount(P, np.resize(X, P.size)), X])
