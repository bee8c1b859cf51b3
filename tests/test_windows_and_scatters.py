"""Windows over bent subscripts, and scatters that are large enough to be shared out or turned."""

import numpy as np
import pytest

import tcdsl

WINDOWS = tcdsl.define("""
def clamped(double(H, W) X, double(3, 4) K) -> (double(H, W) Y) {
  Y(y, x) +=! X(min(max(y + i - 1, 0), H - 1), min(max(x - j + 2, 0), W - 1)) * K(i, j)
}
def mirrored(double(H, W) X, double(3, 4) K) -> (double(H, W / 2) Y) {
  Y(y, x) max=! (X(y + i - 1, min(abs(2*x + j - 2), 2*W - 2*x - j)) ?? 7) * K(i, j)
}
def wrapped(double(H, W) X, double(3, 4) K) -> (double(H, W) Y) {
  Y(y, x) +=! X((y - i) % H, (x + j + y) % W) * K(i, j) where if x != j
}
def updated(double(H, W) X, double(3, 4) K) -> (Y) {
  Y(y, x) = X(y, x)
  Y(abs(y + i - 2), max(x - j, 0)) += Y(y, min(x + j, W - 1)) * K(i, j) where y in 0:H, x in 0:W
}
""")


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("name", list(WINDOWS))
def test_windows(name, gradient):
    random = np.random.default_rng(0)
    function, arguments = WINDOWS[name], [random.standard_normal((19, 23)), random.standard_normal((3, 4))]
    if gradient:
        function, arguments = tcdsl.grad(function), [*arguments, random.standard_normal(function(*arguments).shape)]
    found, expected = (tcdsl.compile(function, *arguments, target=t)(*arguments) for t in ("cpu", "reference"))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-10)


def test_a_clamped_window_slides_over_a_padded_copy():
    kernel = tcdsl.compile(WINDOWS.clamped, np.ones((64, 64)), np.ones((3, 4)))
    assert kernel.emit("loops").count("section") == 2


@pytest.mark.parametrize(("op", "at"), [("+=", np.add.at), ("max=", np.maximum.at)])
@pytest.mark.parametrize(("points", "channels", "bins"), [(100_003, 1, 50), (9001, 17, 30), (5003, 17, 3000)])
@pytest.mark.parametrize("is_turned", [False, True])
def test_large_scatters(op, at, points, channels, bins, is_turned):
    dims, cell = ("C, B", "c, P(n)") if is_turned else ("B, C", "P(n), c")
    source = f"""def f(int(N, C) X, int(N) P, int({dims}) Start) -> (Y) {{
      Y(a, b) = Start(a, b)
      Y({cell}) {op} X(n, c)
    }}"""
    random = np.random.default_rng(0)
    X, P = random.integers(-999, 999, (points, channels), np.int32), random.integers(0, bins, points, np.int32)
    start = random.integers(-9, 9, (bins, channels), np.int32)
    expected = start.copy()
    at(expected, P, X)
    found = tcdsl.define(source).f(X, P, start.T if is_turned else start)
    np.testing.assert_array_equal(found.T if is_turned else found, expected)
