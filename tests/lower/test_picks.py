"""Zeros with one picked element in each row are never stored if one map reads them, and keep the reference's values."""

import numpy as np
import pytest

import tcdsl

SOURCE = """
def f(float(N, C, S) X, {type}(N, S) T, float(N, S) D) -> (Y) {{
  float(N, C, S) G
  {pick}
  {use}
}}"""
PICK, MAP = "G(n, T(n, s), s) +=! D(n, s)", "Y(n, c, s) = G(n, c, s) + X(n, c, s)"


@pytest.mark.parametrize(
    "type, pick, use, is_a_map",
    [
        ("int64", f"{PICK} where if 0 <= T(n, s) < C", MAP, True),
        ("uint8", "G(n, T(n, s) % C, s) max=! D(n, s)", "Y(n, c, s) = exp(G(n, C - 1 - c, s)) * X(n, c, s)", True),
        ("int64", "G(n, T(n, s) % C, 0) +=! D(n, s)", MAP, False),  # several points reach one row
        ("int64", "G(n, T(n, s) % C, s) +=! D(n, s) where n in 0:N - 1", MAP, False),  # none reaches the last
        ("int64", "G(n, T(n, s) % C, s) +=! D(n, s)", "Y(n, c) +=! G(n, c, s) * X(0, c, s)", False),
    ],
)
def test_a_pick(type, pick, use, is_a_map):
    function, rng = tcdsl.define(SOURCE.format(type=type, pick=pick, use=use)).f, np.random.default_rng(0)
    places = rng.integers(-1, 12, (5, 9))
    places[0, :2] = 2**32 + 1, -(2**63)  # in 32 bits, these would pass for 1 and 0
    arguments = (
        rng.standard_normal((5, 11, 9), np.float32),
        places.astype(type),
        rng.standard_normal((5, 9), np.float32),
    )
    arguments[2][1, :2] = np.inf, np.nan
    kernel = tcdsl.compile(function, *arguments)
    assert ("temporary float(5, 11, 9)" not in kernel.emit("nests")) == is_a_map
    expected = tcdsl.compile(function, *arguments, target="reference")(*arguments)
    np.testing.assert_allclose(kernel(*arguments), expected, rtol=1e-5, atol=1e-6)
