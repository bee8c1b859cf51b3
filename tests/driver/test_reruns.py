"""The exact version of a padded sum is compiled when a total first is not finite, or at once where it must be."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tcdsl
from tcdsl.driver import pipeline

SOURCE = """
def blur(float(C, N) X, float(C, K) W) -> (Y) { Y(i) +=! (X(c, i + k - 2) ?? 0) * W(c, k) where i in 0:N }
def onto(float(C, N) X, float(C, K) W) -> (Y, Z) {
    Z(i) += X(0, i)
    Y(i) +=! (X(c, i + k - 2) ?? 0) * W(c, k) where i in 0:N
}
"""
X = np.random.default_rng(0).integers(1, 9, (32, 40)).astype(np.float32)
W = np.ones((32, 5), np.float32)
INFINITE = W.copy()
INFINITE[3, 0] = np.inf  # it meets a padding zero in the first two results, which are NaN

pytestmark = pytest.mark.usefixtures("cache_folder")


def expected(weights):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(X, ((0, 0), (2, 2))), 5, axis=1)
    with np.errstate(invalid="ignore"):
        return (windows * weights[:, None]).sum((0, 2))


def check(function, weights, **out):
    np.testing.assert_array_equal(function(X, weights, **out), expected(weights))


@pytest.mark.parametrize("out", [{}, {"out": np.empty(40, np.float32)}], ids=["new", "out"])
def test_the_first_infinity_compiles_once_more(out, compiles):
    blur = tcdsl.define(SOURCE).blur
    for weights, count in (W, 1), (W, 1), (INFINITE, 2), (W, 2), (INFINITE, 2):
        check(blur, weights, **out)
        assert len(compiles) == count
    assert blur.kernel_count == 1
    assert gc.isenabled()


def test_both_versions_are_kept_on_disk(compiles):
    for _ in range(2):
        check(tcdsl.define(SOURCE).blur, INFINITE)
        assert len(compiles) == 2


def test_an_update_in_place_is_not_repeated(compiles):
    totals = np.ones(40, np.float32)
    blurred, _ = tcdsl.define(SOURCE).onto(X, INFINITE, out=(None, totals))
    np.testing.assert_array_equal(blurred, expected(INFINITE))
    np.testing.assert_array_equal(totals, X[0] + 1)
    assert len(compiles) == 1


def test_a_kernel_for_run_time_sizes_never_compiles_again(compiles):
    kernel = tcdsl.compile(tcdsl.define(SOURCE).blur, tcdsl.Spec((32, tcdsl.Dynamic(40)), "float32"), W)
    check(kernel, INFINITE)
    assert len(compiles) == 1


def test_threads_that_meet_the_first_infinity_together():
    kernel = tcdsl.compile(tcdsl.define(SOURCE).blur, X, W)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda weights: check(kernel, weights), [INFINITE, W] * 8))
    assert gc.isenabled()


def test_a_compile_that_is_interrupted_is_made_up_by_the_next_call(monkeypatch):
    def interrupt(loops, cpu):
        raise KeyboardInterrupt

    kernel = tcdsl.compile(tcdsl.define(SOURCE).blur, X, W)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pipeline, "assemble", interrupt)
        kernel(X, INFINITE)
    assert gc.isenabled()
    check(kernel, INFINITE)


def test_a_collector_that_the_user_stopped_stays_stopped():
    gc.disable()
    try:
        check(tcdsl.define(SOURCE).blur, W)
        assert not gc.isenabled()
    finally:
        gc.enable()
