"""`...` on arrays on a GPU."""

import numpy as np
import pytest

import tcdsl
from tests.support.cuda.device_arrays import Interface
from tests.support.defs import define

SUMS = define("def f(float(..., D) X) -> (Y) { Y(...) +=! X(..., d) * X(..., d) }")
X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-1, :2], np.s_[1, 2, :]], ids=["merges", "copied", "none"])
def test_values_and_gradients(view, gpu):
    x, expected = Interface.of(X)[view], (X[view] ** 2).sum(-1)
    y, pullback = tcdsl.vjp(SUMS, x)
    for result in SUMS(x), y:
        np.testing.assert_array_equal(np.asarray(result), expected, strict=True)
    np.testing.assert_array_equal(np.asarray(pullback(y)), 2 * X[view] * expected[..., None], strict=True)


@pytest.mark.parametrize("columns", [3, 5])
def test_out(columns, gpu):
    whole = Interface.of(np.zeros((2, columns), np.float32))
    out = whole[:, :3]
    assert SUMS(Interface.of(X), out=out) is out
    np.testing.assert_array_equal(whole.get(), np.pad((X**2).sum(-1), [(0, 0), (0, columns - 3)]))
