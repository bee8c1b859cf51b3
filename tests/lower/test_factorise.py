"""A sum of products is taken index by index where that saves work."""

import numpy as np
import pytest

import tcdsl

PROGRAM = tcdsl.define("""
def chain(double(N, N) A, double(N, N) B, double(N, N) C) -> (Y) { Y(i, j) +=! A(i, k) * B(k, l) * C(l, j) }
def longer(double(N, N) A, double(N, N) B, double(N, N) C) -> (Y) {
  Y(i) +=! A(i, k) * B(k, l) * C(l, m) / (2 + abs(A(m, i)))
}
def separable(double(N, N) A, double(N, N) B, double(N, N) C) -> (double(N, N) Y) {
  Y(y, x) +=! (A(y + i - 4, 2*x - j) ?? 1) * B(0, i) * C(j, 1) where i in 0:9, j in 0:11
}
def triangular(double(N, N) A, double(N, N) B, double(N, N) C) -> (Y) {
  Y(i, j) +=! A(i, k) * B(k, l) * C(l, j) where if l < i
}
""")


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("name", list(PROGRAM))
def test_values(name, gradient):
    random = np.random.default_rng(0)
    function, arguments = PROGRAM[name], list(random.standard_normal((3, 19, 19)))
    if gradient:
        function, arguments = tcdsl.grad(function), [*arguments, random.standard_normal(function(*arguments).shape)]
    expected = tcdsl.compile(function, *arguments, target="reference")(*arguments)
    np.testing.assert_allclose(function(*arguments), expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(("name", "cells"), [("chain", 64 * 64), ("separable", 72 * 64)])
def test_the_inner_sum_gets_an_array(name, cells):
    kernel = tcdsl.compile(PROGRAM[name], *[tcdsl.Spec((64, 64), "float64")] * 3)
    assert kernel.emit("loops").count("section") == 2
    assert cells * 8 <= kernel.workspace_bytes


def test_an_empty_sum_stays_zero_beside_an_infinite_factor():
    ones = np.ones((19, 19))
    assert (PROGRAM.triangular(ones * np.inf, ones, ones * np.inf)[0] == 0).all()
