"""Sizes that never stand alone in a signature, as exact ones and as run-time ones."""

import numpy as np
import pytest

import tcdsl
from tcdsl import Dynamic, Spec
from tcdsl.api.function import routine_of

SOURCE = """
def steps(float(N + 1) X) -> (float(N) Y) { Y(i) = X(i + 1) - X(i) }
def gated(float(2*D) X) -> (float(D) Y) { Y(i) = X(i) * X(D + i) }
def rows(float(H*W) X, float(W) V) -> (float(H) Y) { Y(i) +=! X(W*i + j) * V(j) }
def chained(float(2*D + N) X, float(N + 1) V) -> (float(D, N) Y) { Y(i, j) = X(i) * V(j) }
def caller(float(M) X) -> (Y) { Z = steps(X)  Y = gated(Z) }
def spread(float(N + 1) X) -> (Y) { float(N) S  S(i) +=! X(k) * X(i) where k in 0:i  Y +=! S(i) * S(i) }
"""
PROGRAM = tcdsl.define(SOURCE)


def ramp(n):
    return np.arange(n, dtype=np.float32) ** 2


def test_each_size_is_solved():
    assert PROGRAM.steps(ramp(4)).tolist() == [1, 3, 5] and PROGRAM.steps(ramp(1)).shape == (0,)
    assert PROGRAM.rows(ramp(4), [1, 10]).tolist() == [10, 94]
    assert PROGRAM.chained(ramp(8), ramp(3)).shape == (3, 2)
    assert PROGRAM.caller(ramp(5)).tolist() == [5, 21]


@pytest.mark.parametrize(
    ("name", "lengths", "words"),
    [
        ("steps", [0], r"dimension 0 of X is 0, and no N of 0 or more makes N \+ 1 equal to that"),
        ("gated", [5], r"no D of 0 or more makes 2\*D equal to that"),
        ("rows", [3, 0], "no H of 0 or more"),
        ("rows", [0, 0], r"H\*W is that for every H"),
        ("caller", [0], "X of steps needs N \\+ 1"),
        ("caller", [4], r"X of gated needs 2\*D"),
    ],
)
def test_no_solution_is_a_shape_error(name, lengths, words):
    with pytest.raises(tcdsl.ShapeError, match=words):
        PROGRAM[name](*map(ramp, lengths))


def test_a_stream_of_sizes_shares_a_kernel():
    rows = tcdsl.define(SOURCE).rows
    for height, width in [(9, 10), (11, 12), (13, 9), (20, 17), (0, 11)]:
        x, v = ramp(height * width), np.ones(width, np.float32)
        np.testing.assert_allclose(rows(x, v), x.reshape(height, width).sum(1), rtol=1e-6)
    assert routine_of(rows).origin.kernel_count == 2
    for lengths in [(25, 10), (0, 0)]:
        with pytest.raises(tcdsl.ShapeError, match="dimension 0 of X"):
            rows(*map(ramp, lengths))


@pytest.mark.parametrize("typical", [None, 65])
def test_a_dynamic_dimension_makes_its_size_dynamic(typical):
    kernel = tcdsl.compile(PROGRAM.gated, Spec((Dynamic(typical),), "float32"))
    for half in (0, 3, 50):
        x = ramp(2 * half)
        np.testing.assert_array_equal(kernel(x), x[:half] * x[half:])
    with pytest.raises(tcdsl.ShapeError, match="no D of 0 or more"):
        kernel(ramp(7))


def test_a_fixed_dimension_beside_a_dynamic_one():
    specs = Spec((Dynamic(),), "float32"), Spec((3,), "float32")
    assert tcdsl.compile(PROGRAM.chained, *specs)(ramp(8), ramp(3)).shape == (3, 2)
    with pytest.raises(tcdsl.ShapeError, match="no N of 0 or more"):
        tcdsl.compile(PROGRAM.chained, specs[0], Spec((0,), "float32"))


def test_a_pullback_solves_them_too():
    total, pullback = tcdsl.vjp(PROGRAM.spread, np.float32([1, 2, 7]))
    assert total == 4 and np.ravel(pullback(np.float32(1))).tolist() == [8, 4, 0]
