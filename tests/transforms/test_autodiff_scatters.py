"""A gradient stays a scatter where its gather would try far more points, or would not wrap as the subscript does."""

import numpy as np
import pytest

import tcdsl
from tcdsl.api.function import routine_of
from tests.support.defs import define, run

N = 1_000_003


def reading(subscript, ranges, static="int"):
    return define(f"def f(double(N) X, {static} s) -> (Y) {{ Y(i) +=! X({subscript}) * (k + 1) where {ranges} }}")


@pytest.mark.parametrize(
    ("subscript", "s"),
    [
        ("(i*1103515245 + 12345) % N", 1),
        ("(i*s + k) % N", 999_983),
        ("(i*N + k) % 999983", 1),
        ("(i*i + k) % N", 1),
        ("(i*2654435761) % 4294967296 / 8192", 1),
        ("i % 500009 + i % 400009", 1),
        ("(i*s + k) % N", 6364136223846793005),
        ("(i + s*k) % N", 2**63 - 5),
    ],
)
def test_hashed_reads(subscript, s):
    """As gathers, these would take 10^11 steps or more, or be wrong."""
    function = reading(subscript, "i in 0:N, k in 0:2", "int64" if s >= 2**31 else "int")
    seed, expected = np.random.default_rng(0).normal(size=N), np.zeros(N)
    for k in range(2):
        at = eval(subscript.replace("/", "//"), {"i": np.arange(N), "k": k, "s": s, "N": N})
        expected += np.bincount(at, seed * (k + 1), N)
    np.testing.assert_allclose(tcdsl.grad(function)(np.zeros(N), s, seed), expected, atol=1e-10)


@pytest.mark.parametrize("subscript", ["i*160/147 + k", "i*97/5 + k", "(i*s + 3)/1500 + 2*k", "1009*i/7"])
def test_resampling_at_a_rational_rate(subscript):
    X, seed = np.zeros(100_000), np.random.default_rng(0).normal(size=600)
    i, k = np.indices((600, 32))
    expected = np.zeros_like(X)
    np.add.at(expected, eval(subscript.replace("/", "//"), {"i": i, "k": k, "s": 2000}), seed[:, None] * (k + 1))
    gradient = tcdsl.grad(reading(subscript, "i in 0:600, k in 0:32"))
    np.testing.assert_allclose(gradient(X, 2000, seed), expected, atol=1e-10)
    kernel = tcdsl.compile(gradient, X, 2000, seed)
    nests = [nest for section in kernel._prepared.lower().body for nest, _ in section.plans]
    assert sum(nest.volume for nest in nests) < 4 * (X.size + i.size)


def test_large_coprime_strides():
    X, seed = np.zeros(2_000_000), np.random.default_rng(0).normal(size=10)
    expected = np.zeros_like(X)
    np.add.at(expected, 100003 * np.arange(10)[:, None] + 99991 * np.arange(10), seed[:, None] * np.arange(1, 11))
    kernel = tcdsl.compile(tcdsl.grad(reading("100003*i + s*k", "i in 0:10, k in 0:10")), X, 99991, seed)
    assert "in order" in kernel.explain()
    np.testing.assert_array_equal(kernel(X, seed), expected)


@pytest.mark.parametrize(
    "body",
    [
        "Y(i) = X((i*6364136223846793005 + 1) % N) where i in 0:N",
        "Y(i) = X(4611686018427387904*i + 1) ?? 0 where i in 0:N",
        "Y(i) = X(s*i + 1) ?? 0 where i in 0:N",
        "Y(i) = X(i) where i in 0:N, if s*i >= 0",
        "Y(i) = X((i + 3) / 6364136223846793005) where i in 0:N",
        "Y(i) = X(i + 1) * ((i*6364136223846793005) % 5)",
        "Y(i) = X(i + 1) * ((i*65536*65536*65536*65535) % 5)",
        "Y(i) = X(i) where i in 0:N, if i*6364136223846793005 >= 0",
    ],
)
def test_the_gradient_wraps_as_the_def_does(body):
    function, s = define(f"def f(double(N) X, int64 s) -> (Y) {{ {body} }}"), 2**62
    jacobian = np.array([run(function, unit, s)[0] for unit in np.eye(12)])
    seed = np.random.default_rng(0).normal(size=jacobian.shape[1])
    np.testing.assert_allclose(run(tcdsl.grad(function), np.zeros(12), s, seed)[0], jacobian @ seed)


@pytest.mark.parametrize(
    ("subscript", "ranges"),
    [
        ("(i + k - 1) % N", "i in 0:N, k in 0:3"),
        ("(i + s*k) % N", "i in 0:N, k in 0:3"),
        ("(s*i + k) % N", "i in 0:N / s, k in 0:3"),
        ("i*N / s", "i in 0:s, k in 0:3"),
    ],
)
def test_circular_windows_and_resampling_are_gathers(subscript, ranges):
    (statement,) = routine_of(tcdsl.grad(reading(subscript, ranges))).definition.statements
    assert not statement.subscripts[0].operands
