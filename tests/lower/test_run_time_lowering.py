"""What the passes and the scheduler promise at exact sizes, far from the typical ones that they chose for."""

import random

import numpy as np
import pytest

import tcdsl
from benchmarks.extras import WORKLOADS as EXTRAS
from benchmarks.formulas import WORKLOADS
from tcdsl import Dynamic, Spec
from tcdsl.api.function import routine_of
from tcdsl.arith.sizes import shape_of
from tests.support.defs import as_tuple, run
from tests.support.random_plans import random_recipe
from tests.support.random_sizes import dynamic_kernel, random_names, taken_by
from tests.support.recipes import following, prepared
from tests.support.sweeps import sweep

DEFS = tcdsl.define("""
def total(float(N) X) -> (S) { S +=! X(i) }
def columns(float(N, D) X) -> (S) { S(d) +=! X(n, d) }
def product(float(M, K) A, float(K, N) B) -> (C) { C(m, n) +=! A(m, k) * B(k, n) }
def centred_total(float(N, D) X) -> (S) {
  top(n) max=! X(n, d)
  S(d) +=! X(n, d) / top(n)
}
def histogram(float(N) X, int64(N) P) -> (float(2) H) { H(P(i)) +=! X(i) }
def mean(float(N, D) X, float(N) G) -> (Y) { Y(n) +=! X(n, d) * G(n) / D }
def separable(float(N) A, float(K) B) -> (S) { S +=! A(i) * B(k) }
def padded(float(C, N) X, float(M, C, 3) W) -> (float(M, N) Y) { Y(m, i) +=! (X(c, i + k - 1) ?? 0) * W(m, c, k) }
def prefix(float(N) X, int count) -> (Y) { Y(i) = X(2*i) where i in 0:count }
def hashed(int count) -> (Y) { Y(i) = (i * 6364136223846793005) % 7 + i*i*i*i % 5 where i in 0:count }
def capped(float(N) X, int64 a, int64 b) -> (Y) { Y(i) = X(i) where i in 0:min(N, a*b) }
def skipping(float(N) X, int64 a, int64 b) -> (S) { S +=! X(k) where k in (a*b) % 7:N }
def steps(float(N) X, float(M) Z) -> (float(N) Y) { Y(i) +=! X(k) where if M*k <= i - 1 <= M*(k + 2) }
def kernel_sum(float(N, D) X, float(M, D) Z) -> (Y) {
  dist(i, j) +=! (X(i, d) - Z(j, d)) * (X(i, d) - Z(j, d))
  Y(i) +=! exp(-dist(i, j))
}
""")
LONG = 1_000_000


def compiled(function, *arguments):
    """A tuple is the shape of a float32 array, with None for a run-time size that is typically 24."""
    shapes = [[Dynamic(24) if n is None else n for n in x] if isinstance(x, tuple) else x for x in arguments]
    return tcdsl.compile(function, *(Spec(x, "float32") if isinstance(x, list) else x for x in shapes))


def tenths(*shape):
    """Added one by one in float32, a million of them come to 1% too much."""
    return np.full(shape, 0.1, np.float32)


@pytest.mark.parametrize("count", [8192, 8193, LONG])
def test_long_sums_stay_accurate(count):
    expected, tolerance = count * float(np.float32(0.1)), 1e-5 if count > 8192 else 1e-4
    np.testing.assert_allclose(compiled(DEFS.total, (None,))(tenths(count)), expected, tolerance)
    np.testing.assert_allclose(compiled(DEFS.columns, (None, 8))(tenths(count, 8)), expected, tolerance)
    product = compiled(DEFS.product, (3, None), (None, 8))
    np.testing.assert_allclose(product(np.ones((3, count), np.float32), tenths(count, 8)), expected, tolerance)
    histogram = compiled(DEFS.histogram, (None,), Spec((Dynamic(24),), "int64"))
    np.testing.assert_allclose(histogram(tenths(count), np.zeros(count, np.int64)), [expected, 0], tolerance)


def test_a_groups_partial_results_stay_accurate():
    kernel = tcdsl.compile(DEFS.centred_total, Spec((Dynamic(8192), 16), "float32"))
    x = tenths(4 * LONG, 16)
    x[:, 0] = 1
    assert "take turns" in kernel.explain()
    np.testing.assert_allclose(kernel(x)[1:], 4 * LONG * float(np.float32(0.1)), 1e-5)


def test_an_empty_sum_is_zero_whatever_was_moved_out_of_it():
    infinite = np.full(5000, np.inf, np.float32)
    assert compiled(DEFS.mean, (3, None), (3,))(tenths(3, 0), infinite[:3]).tolist() == [0, 0, 0]
    kernel = compiled(DEFS.separable, (5000,), (None,))
    assert kernel.emit("nests").count("sum for") == 2
    assert kernel(infinite, tenths(0)) == 0


@pytest.mark.parametrize("length", [1, 2, 24])
def test_an_infinite_tap_meets_the_padding_even_if_it_meets_nothing_else(length):
    x, w = tenths(32, length), tenths(8, 32, 3)
    w[2, 5, 0] = np.inf
    (expected,) = run(DEFS.padded, x, w, target="reference")
    assert np.isnan(expected[2, 0])
    np.testing.assert_allclose(compiled(DEFS.padded, (32, None), (8, 32, 3))(x, w), expected, 1e-5)


def test_a_bound_that_sizes_decide_is_a_condition_and_no_pass_over_the_points():
    kernel = compiled(DEFS.prefix, (None,), Dynamic(8))
    assert "abort" not in kernel.emit("concrete") and "require" in kernel.emit("concrete")
    assert kernel(np.arange(7, dtype=np.float32), 4).tolist() == [0, 2, 4, 6]
    assert kernel(tenths(0), 0).size == 0
    with pytest.raises(tcdsl.BoundsError, match="at i=3 the subscript is 6; the size is 6"):
        kernel(tenths(6), 4)


def test_index_arithmetic_wraps_only_where_it_does_at_exact_sizes():
    i = np.arange(100_000)
    assert np.array_equal(compiled(DEFS.hashed, Dynamic(4))(i.size), i * 6364136223846793005 % 7 + i**4 % 5)


def test_a_shape_or_a_range_that_overflows_is_left_to_exact_sizes():
    x, huge = np.arange(9, dtype=np.float32), 2**32
    assert [DEFS.capped(x, a, b).size for a, b in [(1, 2), (2, 3)]] == [2, 6]
    with pytest.raises(tcdsl.LimitError, match="does not fit in 64 bits"):
        DEFS.capped(x, huge, huge)
    assert [DEFS.skipping(x, a, b) for a, b in [(1, 1), (2, 3), (huge, huge)]] == [36, 21, 36]
    assert DEFS.skipping.kernel_count == 3


def test_a_guard_with_a_run_time_slope_becomes_loop_bounds():
    kernel = tcdsl.compile(DEFS.steps, Spec((Dynamic(500),), "float32"), Spec((Dynamic(4),), "float32"))
    assert "slow" not in kernel.explain()
    for length, slope in [(0, 2), (9, 0), (9, 1), (70, 3), (70, 11), (5, 99)]:
        x = np.arange(1, length + 1, dtype=np.float32)
        i, k = np.ogrid[:length, :length]
        assert np.array_equal(kernel(x, tenths(slope)), ((slope * k <= i - 1) & (i - 1 <= slope * (k + 2))) @ x)


def test_an_axis_that_a_pool_keeps_has_no_window():
    gradient = tcdsl.grad(tcdsl.library("adaptive_pool").adaptive_avg_pool_keeping)
    kernel = compiled(gradient, (2, 3, 1, 4, None), 1, 1, 0, (2, 3, 1, 1, None))
    assert "sum for" not in kernel.emit("nests")
    seed = np.random.default_rng(0).random((2, 3, 1, 1, 37), np.float32)
    assert np.array_equal(kernel(tenths(2, 3, 1, 4, 37), seed), np.repeat(seed / 4, 4, axis=3))


def test_a_table_of_all_pairs_is_never_held_whole():
    loops = prepared(DEFS.kernel_sum, *[Spec((Dynamic(24), 3), "float32")] * 2).lower()
    needs = [n if isinstance(n, int) else n.at(lambda _: LONG) for n in (loops.workspace_bytes, loops.private_bytes)]
    assert sum(needs) < 256 * LONG


FORMULAS = [(name, result) for name in (*WORKLOADS, *EXTRAS) for result in ("forward", "gradient")]
QUICK = [("window_attention", "forward"), ("bilateral_filter", "forward"), ("gaussian_sum", "gradient")]


@pytest.mark.parametrize(("name", "result"), sweep(FORMULAS, QUICK))
def test_the_benchmarks_formulas_under_random_plans(name, result):
    rng, numbers, workload = random.Random(name + result), np.random.default_rng(0), (WORKLOADS | EXTRAS)[name]
    plain = workload.function(result)
    function, definition = following(plain, random_recipe(rng, "smooth")), routine_of(plain).definition
    small = {
        size: min(value, {"H": 9, "W": 9, "HX": 13, "WX": 13}.get(size, 5)) for size, value in workload.sizes.items()
    }

    def arguments_at(sizes):
        """Eighths have exact sums and products, so that no rounding decides a maximum."""
        arrays = {p: numbers.integers(1, 17, shape_of(p, sizes)) / 8 for p in definition.parameters if not p.static}
        return [sizes[p.name] if p.static else arrays[p].astype(np.float32) for p in definition.parameters]

    example = arguments_at(workload.sizes | small)
    names = random_names(rng, function, example)
    kernel, compared = dynamic_kernel(rng, function, example, names), 0
    for _ in range(40):
        sizes = small | {size: rng.choice([1, 2, 3, 7, 9, 17]) for size in names if rng.random() < 0.4}
        try:
            arguments = arguments_at(sizes)
            expected = as_tuple(run(plain, *arguments, target="reference"))
        except (tcdsl.ShapeError, tcdsl.BoundsError, ValueError):
            continue
        for ours, theirs in zip(as_tuple(kernel(*taken_by(function, arguments, names))), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4 * np.abs(theirs).max(initial=1), err_msg=str(sizes))
        if (compared := compared + 1) == 4:
            return
    pytest.fail("too few sizes fit")


@pytest.mark.parametrize("guard", ["N*i < i + j - 1", "N*i < j && j < i + 2", "N*i < j && M*j < i + 9"])
def test_guards_that_feed_a_run_time_size_back_into_a_range(guard):
    source = f"def f(int(N) X, int(M) Z) -> (Y) {{ Y +=! Z(i) * Z(j) where if {guard} }}"
    kernel = tcdsl.compile(tcdsl.define(source).f, *(tcdsl.Spec((tcdsl.Dynamic(n),), "int32") for n in (3, 500)))
    assert "N*N" not in kernel.emit("nests")
    for n, m in (0, 7), (1, 2), (80, 65):
        z, (i, j) = np.arange(1, m + 1, dtype=np.int32), np.indices((m, m))
        holds = eval(f"({guard.replace('&&', ') & (')})", {"N": n, "M": m, "i": i, "j": j})
        assert kernel(np.zeros(n, np.int32), z) == np.outer(z, z)[holds].sum()
