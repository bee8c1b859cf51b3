"""Moving the factors of a sum never takes a result out of the floats' range."""

import random

import numpy as np
import pytest

import tcdsl
from tcdsl.driver.recipe import Recipe
from tests.support.random_plans import random_plan
from tests.support.recipes import following


def define(signature, body):
    return tcdsl.define(f"def f({signature} {{ {body} }}").f


def full(shape, value, dtype=np.float32):
    return np.full(shape, value, dtype)


@pytest.mark.parametrize(
    ("dtype", "unit"), [("float32", 1e20), ("float32", 1e-25), ("float64", 1e200), ("float64", 1e-200)]
)
@pytest.mark.parametrize("square", ["(X(i)/s) * (X(i)/s)", "pow(X(i)/s, 2)"])
def test_a_scaled_norm(square, dtype, unit, run):
    function = define("num(N) X) -> (Y)", f"s max=! abs(X(i))  Q +=! {square}  Y = s * sqrt(Q)")
    np.testing.assert_allclose(run(function, np.array([3 * unit, 4 * unit], dtype)), 5 * unit, rtol=1e-6)


@pytest.mark.parametrize("count", [3, 100, 300_000])
def test_a_mean_of_huge_values(count, run):
    mean = run(define("float(N) X) -> (Y)", "Y +=! X(i) / N"), full(count, 2e38))
    np.testing.assert_allclose(mean, 2e38, rtol=1e-5)


MATRICES = "float(N, K) A, float(K, M) B, float(K) C, float(K) D, float s"
# The statement, the values of A, B, C, D and s, and the value of one term.
TERMS = [
    ("Y(n) +=! A(n, k) * C(k) / D(k)", (0, 0, 1, 1e-39, 0), 0),
    ("Y(n) +=! A(n, k) * C(k) * D(k)", (1e-30, 0, 1e25, 1e25, 0), 1e20),
    ("Y(n) +=! A(n, k) * C(k) * D(k)", (1e30, 0, 1e-25, 1e-25, 0), 1e-20),
    ("Y(n, m) +=! A(n, k) * B(k, m) / D(k)", (1e30, 1e-25, 0, 1e25, 0), 1e-20),
    ("Y(n, m) +=! A(n, k) * B(k, m) / K", (1e19, 1e19, 0, 0, 0), 1e38 / 70),
    ("Y(n, m) +=! s * A(n, k) * B(k, m)", (1e25, 1e25, 0, 0, 1e-30), 1e20),
    ("Y(n, m) +=! s * A(n, k) * B(k, m)", (1e-25, 1e-25, 0, 0, 1e30), 1e-20),
    ("Y(n, m) +=! (A(n, k) * s) * (B(k, m) / s)", (1, 1e-20, 0, 0, 1e-30), 1e-20),
    ("Y(n) +=! pow(A(n, k) / s, 4)", (1e-12, 0, 0, 0, 1e-3), 1e-36),
    ("Y(n) +=! A(n, k) * B(k, m) / C(k)", (0, 1, 1e-39, 0, 0), 0),
    ("Y(n) +=! A(n, k) / C(k) * B(k, m)", (1e30, 1e-20, 1e30, 0, 0), 45e-20),
    ("Y +=! (A(n, k) / s) * (B(k, m) / s)", (1e-25, 1e-25, 0, 0, 1e-25), 67 * 45),
    ("Y(m) +=! A(n, k) / N * B(k, m)", (1e37, 1e-3, 0, 0, 0), 1e34),
    ("Y(m) +=! A(n, k) / A(n, 0) * (A(n, k) / A(n, 0)) * B(0, m) / N", (1e25, 1, 0, 0, 0), 1),
    ("T(n, m) +=! A(n, k) * B(k, m) / K  Y(n, m) = T(n, m) < inf ? T(n, m) : 0", (1e19, 1e19, 0, 0, 0), 1e38 / 70),
    (
        "Y(n, m) = 0.0 where n in 0:2, m in 0:M  Y(1, m) += A(1, k) * B(k, m) / K  Y(0, m) = Y(1, m)",
        (1e19, 1e19, 0, 0, 0),
        1e38 / 70,
    ),
]


def arguments(values):
    return [full(shape, value) for shape, value in zip([(67, 70), (70, 45), 70, 70, ()], values, strict=True)]


@pytest.mark.parametrize(("body", "values", "term"), TERMS)
def test_terms_that_are_finite_as_written(body, values, term, run):
    np.testing.assert_allclose(run(define(f"{MATRICES}) -> (Y)", body), *arguments(values)), 70 * term, rtol=1e-4)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("body", "values", "term"), TERMS[3:7])
def test_any_plan_notices_one_such_row_among_others(body, values, term, seed):
    generator = random.Random(seed)
    recipe = Recipe(planner=lambda nest, _: random_plan(generator, nest))
    A, *others = arguments(values)
    A[:-1] = 0
    found = following(define(f"{MATRICES}) -> (Y)", body), recipe)(A, *others)
    np.testing.assert_allclose(found, np.where(A[:, :45] != 0, 70 * term, 0), rtol=1e-4)


def test_a_sum_over_the_rows_of_a_group(run):
    function = define("float(N, D) X) -> (Y, Mean)", "Y(n, d) = -X(n, d)  Mean(d) +=! X(n, d) / N")
    X = full((4100, 300), 2e38)
    X[:, ::2] = 3
    assert "take turns" in tcdsl.compile(function, X).explain()
    np.testing.assert_allclose(run(function, X)[1], X[0], rtol=1e-4)


def test_a_scale_still_leaves_the_inner_loop():
    function = define(f"{MATRICES}) -> (Y)", "Y(n, m) +=! A(n, k) * B(k, m) / s")
    assert tcdsl.compile(function, *arguments([1] * 5)).emit("loops").count("muladd") > 8


@pytest.mark.parametrize("term", ["A(n, k) / max(A(n, 0), 1e-8) * B(k, m)", "s * A(n, k) * B(k, m)"])
def test_a_much_used_operand_is_scaled_as_written_so_that_zeros_cost_no_second_sum(term):
    kernel = tcdsl.compile(define(f"{MATRICES}) -> (Y)", f"Y(n, m) +=! {term}"), *arguments([1] * 5))
    assert "spoiled" not in kernel.emit("loops") and "precomputed" in kernel.explain()
