"""The gradient of a product stays accurate at factors that are tiny or huge but not 0 or infinite."""

import math

import numpy as np
import pytest

import tcdsl


def product(type):
    return tcdsl.define(f"def f({type}(N) X) -> (Y) {{ Y *=! X(i) }}").f


@pytest.mark.parametrize("extreme", [1e-30, 1e30])
def test_slopes_survive_a_product_that_leaves_the_range(extreme):
    X = np.array([extreme, extreme, 3], "float32")
    np.testing.assert_allclose(tcdsl.grad(product("float"))(X, 1)[:2], 3 * extreme, rtol=1e-6)
    X = np.array([extreme**7, extreme**7, 3])
    np.testing.assert_allclose(tcdsl.grad(product("double"))(X, 1)[:2], 3 * extreme**7, rtol=1e-12)


@pytest.mark.parametrize("type", ["float32", "float64"])
@pytest.mark.parametrize("small", [1e-9, 1e-5, 2e-3])
def test_second_derivatives_at_a_small_factor(type, small):
    X, seed = np.array([small, 2, 3, 4], type), np.random.default_rng(0).uniform(1, 2, 4).astype(type)
    rest = [
        [math.prod(float(X[k]) for k in range(4) if k not in (i, j)) * (i != j) for j in range(4)] for i in range(4)
    ]
    second = tcdsl.grad(tcdsl.grad(product(type)), wrt=["X"])
    np.testing.assert_allclose(second(X, 1, seed), np.array(rest) @ seed, rtol=1e-6)
