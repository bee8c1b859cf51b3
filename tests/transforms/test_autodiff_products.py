"""The gradient of a product takes linear time, and stays accurate at factors that are 0, tiny or huge."""

import decimal
import functools
import itertools
import math

import numpy as np
import pytest

import tcdsl
from tests.support.defs import run


@functools.cache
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


def others(x):
    """The product of the other factors along the last axis, by running products from both ends."""
    ones = np.ones((*x.shape[:-1], 1), int)
    before = np.cumprod(np.concatenate([ones, x[..., :-1]], -1), -1)
    return before * np.cumprod(np.concatenate([ones, x[..., :0:-1]], -1), -1)[..., ::-1]


def with_zeros(rng, length, counts):
    """A row for each count of zeros, which also has small factors."""
    x = rng.uniform(0.7, 1.4, (len(counts), length)) * rng.choice([-1, 1], (len(counts), length))
    for row, count in zip(x, counts, strict=True):
        places = rng.permutation(length)
        row[places[-3:]] *= [0.1, 1e-4, 0.01]
        row[places[:count]] = 0
    return x


def test_a_million_zeros_take_no_longer_than_other_factors():
    """In quadratic time this would not end."""
    X = np.random.default_rng(0).integers(0, 2, 2_000_000).astype("float32") * 3
    first = tcdsl.grad(product("float"))
    assert not first(X, 1).any()
    assert not tcdsl.grad(first, wrt="X")(X, 1, np.ones_like(X)).any()


def test_many_zeros_and_tiny_factors_in_the_cells_of_a_scatter():
    rng = np.random.default_rng(1)
    x, seed = with_zeros(rng, 10, rng.integers(0, 7, 50_000)), rng.normal(size=50_000)
    order = rng.permutation(x.size)
    f = tcdsl.define("def f(double(N) X, int64(N) P) -> (double(N / 10) Y) { Y(P(i)) *=! X(i) }").f
    found = tcdsl.grad(f)(x.ravel()[order], order // 10, seed)
    np.testing.assert_allclose(found, (others(x) * seed[:, None]).ravel()[order], rtol=1e-13)


@pytest.mark.parametrize("length", [9, 40])
def test_rows_with_any_number_of_zeros_in_each_mode(length):
    rng = np.random.default_rng(2)
    x = with_zeros(rng, length, range(9))
    f = tcdsl.define("""def f(double(N, K) X, double(N) A) -> (Y) {
      Y(n) = A(n)
      Y(n) *= X(n, k) where if k != 3
    }""").f
    a, seed, tangent = rng.normal(size=9), rng.normal(size=9), rng.normal(size=x.shape)
    kept = np.arange(length) != 3
    slopes = others(np.where(kept, x, 1)) * kept * a[:, None]
    np.testing.assert_allclose(tcdsl.vjp(f, x, a)[1](seed)[0], slopes * seed[:, None], rtol=1e-13)
    np.testing.assert_allclose(tcdsl.jvp(f, wrt="X")(x, a, tangent), (slopes * tangent).sum(1), rtol=1e-12)


def along(x, directions):
    """The gradient of the rows' products, differentiated along each direction: a sum over distinct factors."""
    if not directions:
        return others(x)
    total = np.zeros_like(x)
    for k in range(x.shape[1]):
        rest = np.arange(x.shape[1]) != k
        total[:, rest] += directions[0][:, [k]] * along(x[:, rest], [d[:, rest] for d in directions[1:]])
    return total


@pytest.mark.parametrize(("length", "orders"), [(33, 3), (6, 6)])
def test_higher_orders_at_any_number_of_zeros(length, orders):
    rng = np.random.default_rng(3)
    x = with_zeros(rng, length, range(7))
    function, directions = tcdsl.define("def f(double(N, K) X) -> (Y) { Y(n) *=! X(n, k) }").f, []
    if length < 33:
        function = tcdsl.define("def f(double(N, 6) X) -> (Y) { Y(n) *=! X(n, k) }").f
    for _ in range(orders):
        function = tcdsl.grad(function, wrt="X")
        (found,) = run(function, x, np.ones(len(x)), *directions)
        for row, expected in zip(found, along(x, directions), strict=True):
            np.testing.assert_allclose(row, expected, rtol=0, atol=1e-12 * abs(expected).max())
        directions.append(rng.normal(size=x.shape))


@pytest.mark.parametrize(
    "special",
    [
        [1e200, 1e-200, 1e200, 1e-200],
        [1e300, 1e-300, 0, 1e-300, -1e300],
        [1e210, 1e210],
        [1e-210, 1e-210],
        [0, 1e300, 1e300, 1e300, 0],
        [math.inf],
        [math.nan],
        [math.inf, 0, 0, 0, 0, 0],
        [0.1, -10] * 5001,
        [0, *[0.1, -10] * 5001],
    ],
    ids=range(10),
)
def test_long_products_that_leave_the_range_on_the_way(special):
    X = np.array([*special, *[1.5] * (10_004 - len(special) if len(special) > 9 else 40 - len(special))])
    with decimal.localcontext(traps=[]):
        expected = others(np.array([decimal.Decimal(x) for x in X], object)).astype(float)
    np.testing.assert_allclose(tcdsl.grad(product("double"))(X, 1), expected, rtol=1e-11)


def test_long_products_with_any_mix_of_zeros_infinities_and_nans():
    rng = np.random.default_rng(4)
    counts = list(itertools.product(range(7), repeat=3))
    x = rng.uniform(0.1, 2, (len(counts), 40))
    for row, (zeros, infinities, nans) in zip(x, counts, strict=True):
        row[: zeros + infinities + nans] = [0] * zeros + [math.inf] * infinities + [math.nan] * nans
    x = rng.permuted(x, axis=1) * rng.choice([-1, 1], x.shape)
    f, seed = tcdsl.define("def f(double(N, K) X) -> (Y) { Y(n) *=! X(n, k) }").f, rng.normal(size=len(x))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(tcdsl.grad(f)(x, seed), others(x) * seed[:, None], rtol=1e-12)
