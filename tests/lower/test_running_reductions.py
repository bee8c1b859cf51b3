"""Running reductions take linear time, and give what NumPy and the reference do."""

from dataclasses import replace

import numpy as np
import pytest

import tcdsl
from tcdsl.driver.recipe import Recipe
from tcdsl.support.thresholds import Thresholds
from tests.support import running
from tests.support.defs import define, run
from tests.support.recipes import compiled, following
from tests.support.sweeps import crossed, sweep

PLAIN = Recipe(Thresholds(running_min_terms=1))
IN_BLOCKS = Recipe(replace(PLAIN.thresholds, **running.SMALL_BLOCKS, running_channels=11, running_adjacent_channels=11))
UFUNCS = {"+": np.add, "*": np.multiply, "min": np.minimum, "max": np.maximum, "logsumexp": np.logaddexp}
INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("case", running.quick(stride=8))
def test_as_the_reference_in_linear_time(case):
    f, args = running.function(case), running.arguments(np.random.default_rng(0))
    recipe = IN_BLOCKS if list(running.CASES).index(case) % 4 else PLAIN
    np.testing.assert_allclose(following(f, recipe)(*args), *run(f, *args), rtol=1e-12, atol=1e-12)
    assert running.most_points(f) < running.LINEAR


@pytest.mark.parametrize("case", sweep(running.CASES, quick=["max offsets from the end", "+ exclusive"]))
def test_run_time_sizes(case):
    f, rng = running.function(case), np.random.default_rng(0)
    kernel = compiled(f, *running.dynamic_arguments(), recipe=IN_BLOCKS)
    for sizes in (3, 11, 14), (2, 5, 4), (1, 30, 7), (0, 4, 4), (4, 18, 33):
        args = running.arguments(rng, *sizes)
        np.testing.assert_allclose(kernel(*args), *run(f, *args), rtol=1e-12, atol=1e-12)


def test_a_kernel_for_short_run_time_sizes_is_linear_at_long_ones_and_takes_empty_ones():
    f = define("def f(int64(N) X) -> (int64(N) Y) { Y(i) +=! X(k) where k in 0:i }")
    kernel = tcdsl.compile(f, tcdsl.Spec((tcdsl.Dynamic(4),), "int64"))
    for length in 0, 1, 3_000_000:
        x = np.arange(length)
        np.testing.assert_array_equal(kernel(x), x.cumsum() - x)


@pytest.mark.parametrize(("op", "shape"), crossed(UFUNCS, [(1, 5003), (37, 70), (3, 5120), (70, 8200)]))
def test_infinities_and_nans_from_either_end(op, shape):
    f = define(f"""def f(float(C, T) X, float(T, C) XT) -> (float(C, T) Y, float(T, C) Z) {{
        Y(c, t) {op}=! X(c, k) where k in 0:t + 1   Z(t, c) {op}=! XT(k, c) where k in t:T
    }}""")
    x = (np.random.default_rng(0).integers(115, 142, shape) / 128).astype(np.float32)  # their sums are exact
    x[0, [0, 1, -9, -5, -2]] = -INF, -INF, INF, 0, NAN
    with np.errstate(invalid="ignore"):
        expected = UFUNCS[op].accumulate(x.astype(np.float64), 1)
    forwards, backwards = f(x, x.T[::-1].copy())
    np.testing.assert_allclose([forwards, backwards[::-1].T], [expected] * 2, rtol=2e-7)


@pytest.mark.parametrize(("type", "output"), [("bool", "bool"), ("int8", "int8"), ("int32", "uint8"), ("half", "half")])
def test_narrow_types(type, output):
    f = define(f"""def f({type}(N) X) -> ({output}(N) S, {output}(N) L, {output}(N) G) {{
        S(i) +=! X(k) where k in 0:i   L(i) min=! X(k) where k in 0:i   G(i) max=! X(k) where k in i + 1:N
    }}""")
    x = np.random.default_rng(0).integers(0, 400, 41).astype("float16" if type == "half" else type)
    for result, expected in zip(f(x), run(f, x), strict=True):
        np.testing.assert_array_equal(result, expected)


def test_the_error_of_a_long_sum_does_not_grow_and_threads_change_no_bit():
    f = define("def f(float(N) X) -> (float(N) Y) { Y(i) +=! X(k) where k in 0:i + 1 }")
    x = np.random.default_rng(0).uniform(0, 1, 1_000_003).astype(np.float32)
    before, results = tcdsl.get_num_threads(), []
    try:
        for threads in 1, 3:
            tcdsl.set_num_threads(threads)
            results.append(f(x))
    finally:
        tcdsl.set_num_threads(before)
    np.testing.assert_array_equal(*results)
    errors = np.abs(results[0] / x.cumsum(dtype=np.float64) - 1)
    assert errors.max() < 5e-7 and errors[10_000:].max() < 1.3e-7  # a block's start is rounded, and then each result


def test_a_factor_that_is_not_finite_acts_on_each_term():
    f = define("def f(float(N) X, float(N) W) -> (Y) { Y(i) +=! W(i) * X(k) where if k < i }")
    x = np.array([1, 2, 3e38, 3e38, -1, 0, 5], np.float32)
    for w in [NAN, INF, -INF, 1e-3, 1e-3, INF, 0], [INF, 0, NAN, 1, 1, -INF, INF]:
        args = x, np.array(w, np.float32)
        np.testing.assert_allclose(following(f, PLAIN)(*args), *run(f, *args), rtol=1e-6)


def test_linear_attention_keeps_no_history():
    f = define("""def f(float(T, D) Q, float(T, D) K, float(T, E) V) -> (Y) {
        Y(i, e) +=! Q(i, d) * K(k, d) * V(k, e) where if k <= i
    }""")
    kernel = tcdsl.compile(f, *[tcdsl.Spec((100_000, 16), "float32")] * 3)
    assert kernel.workspace_bytes < 1 << 16


@pytest.mark.parametrize("start", [2, 3, 5])
def test_another_reduced_index_may_have_an_empty_range(start):
    statement = f"Y(i, j) +=! X(k, m) * W(j, m) where k in 0:i + 1, m in {start}:M"
    f = define(f"def f(int(N, M) X, int(N, M) W) -> (int(N, N) Y) {{ {statement} }}")
    x, w = np.random.default_rng(0).integers(9, size=(2, 7, 3), dtype=np.int32)
    np.testing.assert_array_equal(following(f, PLAIN)(x, w), x.cumsum(0)[:, start:] @ w[:, start:].T)


@pytest.mark.parametrize(
    "statement",
    [
        "Y(i, d) +=! V(k, d) where k in 0:min(i + 1, 8)",
        "Y(i, d) +=! V(k, d) where k in max(i - 99, 0):i + 1",
        "Y(i, d) +=! P(i, k) * V(k, d) where if k <= i",
        "Y(i, d) max=! V(i - k, d) + V(k, 0) where if k <= i",
        "Y(i, d) +=! V(i, e) * V(k, e) * V(k, d) where if k <= i",
    ],
)
def test_short_ones_windows_and_attention_stay_as_written(statement):
    f = define(f"def f(float(T, T) P, float(T, D) V) -> (float(T, D) Y) {{ {statement} }}")
    assert running.loops_of(f, {"T": 512, "D": 64}) == 0
