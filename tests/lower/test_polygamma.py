"""digamma and polygamma, against mpmath and PyTorch."""

import math

import mpmath
import numpy as np
import pytest
import torch

from tests.support.defs import define, run
from tests.support.sweeps import long, sweep

RNG = np.random.default_rng(0)
POINTS = np.concatenate([10 ** RNG.uniform(-2, 2.5, 50), -RNG.uniform(0, 20, 40), [1, 2, 1.4616, -0.5, -7.5, -1e-2]])
FAR = [1e-9, -1e-9, 1e6, 1e30, -1000.3]


def function_of(order):
    return define(f"def f(num(N) X) -> (Y) {{ Y(i) = {f'polygamma({order}, ' if order else 'digamma('}X(i)) }}")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", sweep([0, 1, 2, 3, 4, 7, 20, 100], quick=[0, 1, 2]))
def test_values(order, dtype):
    x = np.concatenate([POINTS, FAR if order < 5 else []]).astype(dtype)
    with mpmath.workdps(40 + 3 * order), np.errstate(over="ignore"):
        expected = np.array([float(mpmath.psi(order, float(value))) for value in x]).astype(dtype)
    # A power magnifies the rounding of its base. The even orders have zeros, where terms of a known size cancel.
    eps = np.finfo(dtype).eps
    rtol = eps if dtype is np.float32 else eps * 4 * (order + 2)
    cancelling = (x < 0 if order else x < 3) * (order % 2 == 0) * float(math.factorial(order) * 2 ** (order + 1))
    atol = cancelling * (5e-10 if dtype is np.float32 else 4 * eps) + np.finfo(dtype).tiny
    for target in "reference", "cpu":
        actual = run(function_of(order), x, target=target)[0]
        assert x[~np.isclose(actual, expected, rtol, atol)].tolist() == [], target


@pytest.mark.parametrize("order", [0, 1, 2])
def test_poles_and_infinities(order):
    x = np.array([0, -0.0, -1, -1e300, np.inf, -np.inf, np.nan])
    pole = [np.nan, np.inf, -np.inf][order]
    at_zero = np.inf if order % 2 else -np.inf
    expected = [at_zero, np.inf, pole, pole, 0 if order else np.inf, np.nan, np.nan]
    for target in "reference", "cpu":
        np.testing.assert_array_equal(run(function_of(order), x, target=target)[0], expected)


@pytest.mark.parametrize(("name", "oracle"), [("lgamma", torch.lgamma), long("tgamma", lambda x: x.lgamma().exp())])
def test_derivatives_to_the_fourth_order(name, oracle):
    x = torch.linspace(0.3, 6, 11, dtype=torch.float64, requires_grad=True)
    results = [define(f"def f(num(N) X) -> (Y) {{ Y(i) = {name}(X(i)) }}")(x), oracle(x)]
    for _ in range(4):
        results = [torch.autograd.grad(y.sum(), x, create_graph=True)[0] for y in results]
        torch.testing.assert_close(*results, rtol=1e-8, atol=1e-8)  # PyTorch's trigamma has nine digits
