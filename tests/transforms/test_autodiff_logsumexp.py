"""Derivatives of `logsumexp`, against differences and PyTorch; and that positions have none."""

import numpy as np
import pytest
import torch

import tcdsl
from tests.support.defs import define, run
from tests.support.differences import arguments, check_gradient, check_tangent

SHAPE = "def f(num(N, K) X, num(N) A) -> (num(N) Y)"
BODIES = {
    "rows": "Y(i) logsumexp=! X(i, k) * A(i)",
    "shared terms": "Y(i) logsumexp=! A(i) + X(i, k) - sin(X(i, 0))",
    "guarded": "Y(i) logsumexp=! X(i, k) + A(i) where if k + 1 < 2*i",
    "onto": "Y(i) = A(i)  Y(i) logsumexp= X(i, k) + Y(i)",
    "pointwise": "Y(i) logsumexp=! A(i)  Y(i) logsumexp= X(i, 0)",
    "scatter": "Y((i + k) % N) logsumexp=! X(i, k) + A(i) where i in 0:N, k in 0:K",
}


@pytest.mark.parametrize("name", BODIES)
def test_derivatives_match_differences(name):
    rng, f = np.random.default_rng(0), define(f"{SHAPE} {{ {BODIES[name]} }}")
    args = arguments([(3, 4), (3,)], rng)
    check_gradient(f, args, rng, order=2)
    check_tangent(f, args, rng)


def test_terms_of_minus_infinity_get_nothing_at_any_order():
    f = define(f"{SHAPE} {{ Y(i) logsumexp=! X(i, k) + A(i) }}")
    X, A, ones = np.array([[0, -np.inf, 0], [-np.inf] * 3, [0, 0, 0]]), np.array([1, 1, -np.inf]), np.ones(3)
    d_X, d_A = run(tcdsl.grad(f), X, A, ones)
    np.testing.assert_allclose(d_X, [[0.5, 0, 0.5], [0, 0, 0], [0, 0, 0]])
    np.testing.assert_allclose(d_A, [1, 0, 0])
    np.testing.assert_allclose(run(tcdsl.jvp(f), X, A, np.ones((3, 3)), ones)[0], [2, 0, 0])
    second = run(tcdsl.grad(tcdsl.grad(f)), X, A, ones, np.eye(3), ones)
    np.testing.assert_allclose(second[0], [[0.25, 0, -0.25], [0, 0, 0], [0, 0, 0]])
    np.testing.assert_allclose(second[1], 0, atol=1e-15)


def test_a_rounded_result_does_not_spoil_the_weights():
    f = define("def f(half(N) X) -> (half Y) { Y logsumexp=! X(i) }")
    X = (1000 + np.arange(4) / 2).astype("float16")
    expected = torch.softmax(torch.tensor(X, dtype=torch.float64), 0)
    np.testing.assert_allclose(run(tcdsl.grad(f), X, np.float16(1))[0], expected, rtol=2e-3)


def test_a_position_has_no_gradient_even_as_a_float():
    f = define("def f(double(N) X) -> (Y) { double P  P argmax=! X(i)  Y = P * X(0) }")
    X = np.array([1.0, 2, 5])
    assert run(tcdsl.grad(f), X, 1.0)[0].tolist() == [2, 0, 0]
    assert run(tcdsl.jvp(f), X, np.ones(3))[0] == 2
