"""Lets make a subscript or guard a DAG. Work that doubled with each round would not end on these."""

import numpy as np
import pytest

import tcdsl
from tests.support.defs import define, run
from tests.support.differences import check_gradient

ROUNDS = {
    "remainders": "({0}*3 + {0}/2 + 1) % M",
    "squares": "({0}*{0} + {0} + 1) % M",
    "clamps": "min(max(2*{0} - {1}, {0}/2), M - 1)",
    "choices": "{0} < {1} + 3 ? {0} + 1 : {0} - 1",
    "halvings": "{0} % 2 == 0 ? {0}/2 : (3*{0} + 1) % M",
    "quotients": "{0}/2 + {0}/3 + {1}",
    "maxima": "max({0} + 1, 2*{0}/3 - {1})",
}


def rounds(kind, first, count=32):
    lets = (f"a{n + 1} = {ROUNDS[kind].format(f'a{n}', n)}" for n in range(count))
    return ", ".join([f"a0 = {first}", *lets, f"a = a{count}"])


def check(body):
    """The forward values and the gradient, compiled, against the reference and finite differences."""
    function, rng = define(f"def f(double(M) X, double(K) W) -> (Y) {{ {body} }}"), np.random.default_rng(0)
    args = [rng.normal(size=200), rng.normal(size=3)]
    (expected,) = run(function, *args)
    assert expected.any()
    np.testing.assert_allclose(function(*args), expected, atol=1e-12)
    check_gradient(function, args, rng)
    backward, seed = tcdsl.grad(function), rng.normal(size=expected.shape)
    for found, wanted in zip(backward(*args, seed), run(backward, *args, seed), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-12)
    return function, args


@pytest.mark.parametrize("kind", ["remainders", "squares", "choices"])
def test_a_deep_subscript(kind):
    check(f"Y(i) +=! sin(X(a)) * W(k) where i in 0:M, {rounds(kind, 'i')}, if 0 <= a < M")


def test_a_short_sum_with_a_very_costly_factor_outside_it():
    source = f"Y(i) +=! sin(X(a % M)) * W(k) where i in 0:M, {rounds('halvings', 'i', 64)}"
    function, X = define(f"def f(double(M) X, double(K) W) -> (Y) {{ {source} }}"), np.arange(50.0)
    np.testing.assert_allclose(function(X, X[:3]), run(function, X, X[:3])[0])


@pytest.mark.parametrize("kind", ["quotients", "maxima"])
def test_a_deep_guard(kind):
    check(f"Y(i) +=! sin(X(i)) * W(k) where i in 0:M, {rounds(kind, 'i')}, if a >= 40")


def test_a_guard_that_sums_many_minima():
    terms = " + ".join(f"min(i + {n}, {n + 2}*k)" for n in range(32))
    check(f"Y(i) +=! sin(X(i)) * W(k) where i in 0:M, if {terms} >= 700")


def test_conditions_that_share_conditions():
    lets = ", ".join(f"c{n + 1} = (c{n} && i != {n}) && !(!c{n} || i == k + {2 * n})" for n in range(32))
    check(f"Y(i) +=! sin(X(i)) * W(k) where i in 0:M, c0 = i < k + 90, {lets}, if c32")


def test_a_size_that_is_inferred_from_a_deep_subscript():
    function, args = check(f"Y(i) +=! sin(X(i + a)) * W(k) where {rounds('clamps', 'k', 20)}")
    check_gradient(function, args, np.random.default_rng(1), order=2)
    with pytest.raises(tcdsl.ShapeError):
        tcdsl.grad(function)(*args, np.ones(len(function(*args)) + 1))
