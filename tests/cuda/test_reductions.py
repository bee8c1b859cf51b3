"""Running reductions, `logsumexp`, `argmax` and `argmin` on a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.special

import tcdsl
from tcdsl.driver.recipe import Recipe
from tcdsl.support.thresholds import Thresholds
from tests.support import defs, running
from tests.support.recipes import following
from tests.support.sweeps import sweep
from tests.support.thresholds import TINY_GPU

IN_BLOCKS = Recipe(replace(TINY_GPU, **running.SMALL_BLOCKS))


@pytest.mark.parametrize("case", sweep(running.CASES, quick=["logsumexp exclusive", "max from the end"]))
def test_running_reductions(run, case):
    f, args = running.function(case), running.arguments(np.random.default_rng(0))
    np.testing.assert_allclose(run(following(f, IN_BLOCKS), *args), *defs.run(f, *args), rtol=1e-12, atol=1e-12)


def test_the_gradient_of_a_long_running_sum(run):
    f = defs.define("def f(float(N) X) -> (float(N) Y) { Y(i) +=! X(k) where k in 0:i + 1 }")
    seed = np.random.default_rng(0).integers(-99, 99, 4500).astype(np.float32)
    np.testing.assert_array_equal(run(tcdsl.grad(f), seed, seed), seed[::-1].cumsum()[::-1])


@pytest.mark.parametrize("dtype", sweep(["float16", "float32", "float64"], quick=["float32"]))
def test_compound_reductions_of_awkward_and_empty_rows(run, dtype):
    f = defs.define("""def f(num(N, K) X) -> (L, P, Q, LE, PE) {
        L(i) logsumexp=! X(i, k)   P(i) argmax=! X(i, k)   Q(i) argmin=! X(i, k)
        LE(i) logsumexp=! X(i, k) where k in 3:3   PE(i) argmax=! X(i, k) where k in 3:3
    }""")
    x = np.random.default_rng(0).integers(-8, 8, (7, 37)).astype(dtype)
    x[0], x[1, 1:], x[2, [3, 7]], x[3, [5, 9]] = -np.inf, -np.inf, np.inf, np.nan
    x[4] *= 1000
    total, greatest, least, no_total, no_place = run(f, x)
    np.testing.assert_allclose(total, scipy.special.logsumexp(x.astype(np.float64), 1), rtol=4 * np.finfo(dtype).eps)
    np.testing.assert_array_equal([greatest, least], [x.argmax(1), x.argmin(1)])
    np.testing.assert_array_equal([no_total, no_place], [[-np.inf] * 7, [-1] * 7])


def test_a_result_without_terms_reads_no_unwritten_memory(run):
    f = defs.define("def f(float(N) X) -> (Y) { P(i) *=! X(k) where i in 0:N, k in i + 1:N  Y(i) = P(i) + 1 }")
    np.testing.assert_array_equal(run(following(f, IN_BLOCKS), np.float32([5, 2, 3, 4])), [25, 13, 5, 2])


@pytest.mark.parametrize("threads", [64, 2048])
def test_a_long_sum_with_many_results_stays_accurate_without_a_copy_of_them_for_each_part(run, threads):
    """A float32 total that took these terms in a row would be off by 4 parts in 10,000."""
    source = "def f(float(N) X, float(M) Z) -> (Y) { Y(i) +=! max(X(i), Z(j)) }"
    function = following(tcdsl.define(source).f, Recipe(Thresholds(gpu_threads=threads)))
    X, Z = np.full(64, 0.1, "f4"), np.zeros(40_000, "f4")
    np.testing.assert_allclose(run(function, X, Z), 40_000 * X.astype("f8"), rtol=1e-5)
    specs = [tcdsl.Spec((size,), "float32") for size in (1_000_003, 2_000_003)]
    assert tcdsl.compile(function, *specs, target="cuda").workspace_bytes < 4 * 1_000_003
