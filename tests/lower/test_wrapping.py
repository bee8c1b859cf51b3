"""Arithmetic on indices wraps in 64 bits, wherever it stands."""

import numpy as np
import pytest

import tcdsl

BIG = 6364136223846793005
I = np.arange(300, dtype=np.int64)
WRAPPED = I * np.int64(BIG)
X = np.arange(300, dtype=np.float32)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"Y(i) = (i*{BIG}) % 5", WRAPPED % 5),
        (f"Y(i) = (i*{BIG}) / {BIG}", WRAPPED // BIG),
        (f"Y(i) = i*{BIG} < 0 ? 1 : 0", WRAPPED < 0),
        (f"Y(i) = min(i*{BIG}, 0) + abs(i*{BIG}) % 7", np.minimum(WRAPPED, 0) + abs(WRAPPED) % 7),
        ("Y(i) = (i + 9223372036854775700) % 7", (I + np.int64(9223372036854775700)) % 7),
        ("Y(i) = (i*i*i*i*i*i*i*i*i*3) % 3", (I**9 * 3) % 3),
        (f"Y(i) = X((i*{BIG}) % 5)", WRAPPED % 5),
        ("Y(i) = X(i*4611686018427387904 + 1) ?? -1", np.where(I % 4 == 0, 1, -1)),
        (f"Y((i*{BIG}) % 5) +=! 1 where i in 0:N", np.bincount(WRAPPED % 5, minlength=300)),
        (f"Y(i) +=! 2*k + 1 where k in 0:(i*{BIG}) % 5", (WRAPPED % 5) ** 2),
        (f"Y(i) +=! 1 where k in 0:N, if k*{BIG} <= i*{BIG}", (WRAPPED[:, None] >= WRAPPED).sum(1)),
        ("Y(i) +=! 1 where k in 0:N, if (i - k)*4611686018427387904 == 0", np.full(300, 75)),
    ],
)
def test_values(body, expected, run):
    function = tcdsl.define(f"def f(float(N) X) -> (double(N) Y) {{ {body} }}").f
    np.testing.assert_array_equal(run(function, X), expected.astype(np.float64))


@pytest.mark.parametrize("limit", ["k in max(0, i - W):i + 1", "k in 0:i + 1, if i - k < W"])
def test_a_huge_limit_costs_nothing(limit):
    source = "def f(float(N) X, int64 W) -> (float(N) Y) {{ Y(i) +=! X(k) where {} }}"
    limited = tcdsl.compile(tcdsl.define(source.format(limit)).f, X, 2**62)
    assert limited.emit("loops") == tcdsl.compile(tcdsl.define(source.format(limit)).f, X, 1000).emit("loops")
    np.testing.assert_array_equal(limited(X), X.cumsum())
