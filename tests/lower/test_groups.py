"""Nests that share rows run block by block: values stay the reference's, and large temporaries never exist."""

import itertools
import os
import random

import numpy as np
import pytest

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.driver.recipe import Recipe
from tcdsl.support.thresholds import Thresholds
from tests.support.random_plans import random_plan
from tests.support.recipes import following
from tests.support.sweeps import sweep
from tests.support.thresholds import low_thresholds

ROUNDS = max(2, int(os.environ.get("TCDSL_TEST_ROUNDS", "2")))  # odd seeds have random plans

PROGRAM = tcdsl.define("""
def layer_norm(double(A, B, C) X, double(C) G) -> (Y) {
  mean(a, b) +=! X(a, b, c) / C
  var(a, b) +=! (X(a, b, c) - mean(a, b)) * (X(a, b, c) - mean(a, b)) / C
  Y(a, b, c) = (X(a, b, c) - mean(a, b)) * rsqrt(var(a, b) + 0.1) * G(c)
}
def gaussian_sum(double(A, C) X, double(B, C) Z, double(B) V) -> (Y) {
  dist(i, j) +=! (X(i, c) - Z(j, c)) * (X(i, c) - Z(j, c))
  Y(i) +=! exp(-dist(i, j) / C) * V(j)
}
def both_ways(double(A, C) X, double(B, C) Z) -> (L, near) {
  dist(i, j) +=! abs(X(i, c) - Z(j, c))
  near(i) min=! dist(i, j)
  far(j) max=! dist(i, j)
  L +=! near(i)
  L += far(j)
}
def window(double(A, B, C) Q, double(A, B, C) K) -> (Y) {
  double(A, B, 5) S
  S(a, t, r) +=! Q(a, t, c) * K(a, t - r, c) / C where if r <= t
  top(a, t) max=! S(a, t, r) where if r <= t
  E(a, t, r) = r <= t ? exp(S(a, t, r) - top(a, t)) : 0
  total(a, t) +=! E(a, t, r)
  Y(a, t, c) +=! E(a, t, r) / total(a, t) * K(a, t - r, c) where if r <= t
}
def blur(double(A, B, C) X, double(3) K) -> (double(A, B, C) Y) {
  double(A, B, C) T
  T(a, b, c) +=! (X(a, b, c + j - 1) ?? 0) * K(j)
  Y(a, b, c) +=! (T(a, b + i - 1, c) ?? 0) * K(i)
}
def transposed(double(A, A) X) -> (Y) {
  T(i, j) +=! X(i, k) * X(k, j)
  Y(i) +=! T(i, j) * T(j, i)
}
def looked_up(double(A, B) X, int(A) P) -> (L, Y) {
  s(a) +=! exp(X(a, b))
  L +=! log(s(a)) - X(a, P(a))
  Y(a, b) = X(a, b) / s(a)
  Y(a, 0) = L
}
""")
QUICK = [(name, False, 1) for name in PROGRAM] + [(name, True, int(name == "window")) for name in PROGRAM]


@pytest.mark.parametrize("name, gradient, seed", sweep(itertools.product(PROGRAM, [False, True], range(ROUNDS)), QUICK))
def test_groups_keep_the_values(name, gradient, seed):
    rng = random.Random(f"{name}{seed}")
    planner = (lambda nest, _: random_plan(rng, nest)) if seed % 2 else None
    function = following(PROGRAM[name], Recipe(low_thresholds(rng), planner))
    numbers = np.random.default_rng(seed)
    sizes = {"A": rng.randint(9, 23), "B": rng.randint(9, 19), "C": rng.randint(2, 9)}
    arguments = []
    for parameter in routine_of(function).definition.parameters:
        shape = [sizes[size.name] if hasattr(size, "name") else size.value for size in parameter.shape]
        values = numbers.standard_normal(shape) if parameter.type.is_float else numbers.integers(0, 9, shape, "i4")
        arguments.append(np.asarray(values, order=rng.choice("CCF")))
    if gradient:
        outputs = tcdsl.compile(function, *arguments, target="reference")(*arguments)
        arguments += [numbers.standard_normal(y.shape) for y in (outputs if isinstance(outputs, tuple) else [outputs])]
        function = tcdsl.grad(function)
    expected = tcdsl.compile(function, *arguments, target="reference")(*arguments)
    kernel = tcdsl.compile(function, *arguments)
    titles = [line for line in kernel.emit("loops").splitlines() if "section" in line]
    assert any("," in title for title in titles) or name == "transposed", "no group was formed"
    found = kernel(*arguments)
    for ours, theirs in zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]:
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("columns", [3, 200])
def test_pairwise_sums_and_their_gradients_hold_no_matrix(columns):
    X, V = tcdsl.Spec((8191, columns), "float64"), tcdsl.Spec((8191,), "float64")
    matrix = 8191 * 8191 * 8
    assert tcdsl.compile(PROGRAM.gaussian_sum, X, X, V).workspace_bytes < matrix / 16
    assert tcdsl.compile(tcdsl.grad(PROGRAM.gaussian_sum), X, X, V, V).workspace_bytes < matrix / 2


def test_rows_that_outgrow_the_cache_hold_no_matrix_and_keep_the_values():
    numbers = np.random.default_rng(0)
    arguments = [numbers.standard_normal(shape) for shape in [(1009, 2), (1013, 2), 1013, 1009]]
    gradient = tcdsl.grad(following(PROGRAM.gaussian_sum, Recipe(Thresholds(group_cache_bytes=2048))))
    kernel, reference = (tcdsl.compile(gradient, *arguments, target=target) for target in ("cpu", "reference"))
    assert kernel.workspace_bytes < 1009 * 1013 * 8 / 4
    for ours, theirs in zip(kernel(*arguments), reference(*arguments), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-10)


def test_a_long_sum_over_rows_stays_accurate():
    source = "def f(float(N, D) X) -> (top, S) { top(n) max=! X(n, d)  S(d) +=! X(n, d) * top(n) }"
    _, sums = tcdsl.define(source).f(np.full((2_000_003, 16), 0.1, np.float32))
    np.testing.assert_allclose(sums, 2_000_003 * float(np.float32(0.1)) ** 2, rtol=1e-5)


def test_left_over_rows_that_a_guard_rules_out():
    function = tcdsl.define("""def f(double(N, D) X) -> (Y) {
      top(n) max=! X(n, d)
      Y(n) +=! exp(X(n, d) - top(n)) where n in 0:N, if n < 500
    }""").f
    X = np.random.default_rng(0).standard_normal((4099, 128))
    expected = np.exp(X - X.max(axis=1, keepdims=True)).sum(axis=1) * (np.arange(len(X)) < 500)
    np.testing.assert_allclose(function(X), expected, rtol=1e-12)
