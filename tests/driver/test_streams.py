"""Streams of sizes through the public interface, with no option set: values, errors, threads, records and the cache."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tcdsl
from tcdsl.api.autotune import start_session
from tcdsl.api.function import routine_of
from tcdsl.driver.arguments import layouts_of
from tcdsl.driver.records import write_record
from tcdsl.driver.split import split
from tcdsl.ir.types import Type
from tcdsl.runtime.store import TUNING
from tests.support.paths import ROOT
from tests.support.recipes import prepared

SIZES = (20, 21, 0, 1, 7, 300, 21)
ENERGY = "def f(num(N, K) X, num(K) W) -> (Y) { S(i) +=! X(i, k) * W(k)  Y(i) = sin(S(i)) }"


def random(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape)


def is_exact(f, *arrays):
    return not routine_of(f).bind(layouts_of(arrays), Type.FLOAT64).prepared.signature.symbols


def test_a_function_its_gradient_and_its_pullback():
    f, w = tcdsl.define(ENERGY).f, random(5)
    for n in SIZES:
        x, seed = random(5, n).T, random(n)
        slope = np.cos(x @ w) * seed
        y, pullback = tcdsl.vjp(f, x, w)
        np.testing.assert_allclose([f(x, w), y], [np.sin(x @ w)] * 2)
        for d_x, d_w in tcdsl.grad(f)(x, w, seed), pullback(seed):
            np.testing.assert_allclose(d_x, np.outer(slope, w))
            np.testing.assert_allclose(d_w, slope @ x)
            assert d_x.flags.f_contiguous
    parts = split(routine_of(f), [(9, 5), (5,)])
    counts = [f.kernel_count, tcdsl.grad(f).kernel_count]
    assert [*counts, parts.forward.origin.kernel_count, parts.backward.origin.kernel_count] == [2] * 4
    with pytest.raises(tcdsl.ShapeError, match="K is 4 in dimension 1 of X") as caught:
        tcdsl.vjp(f, random(9, 4), w)
    assert str(caught.value).startswith("<source>")


def test_einsum():
    f = tcdsl.einsum_function("uv,v", random(2, 3), random(3))
    for n in SIZES:
        np.testing.assert_allclose(tcdsl.einsum("uv,v", random(n, 3), random(3)), random(n, 3) @ random(3))
    assert f.kernel_count == 2


def test_errors_are_those_of_exact_sizes_and_leave_the_kernels_alone():
    source = "def f(num(N) X, int start, int count) -> (num(count) Y) { Y(i) = X(start + i) }"
    f, exact, x = tcdsl.define(source).f, tcdsl.define(source).f, np.arange(30.0)
    assert [f(x[:9], 0, 2).tolist(), f(x, 4, 3).tolist()] == [[0, 1], [4, 5, 6]]
    for arguments in (x, 28, 3), (x, -1, 2), (x, 0, -1), (x, 2**31, 0), (x[None], 0, 1), (x[0], 0, 1), (x > 0, 0, 1):
        with pytest.raises(tcdsl.Error) as wanted:
            exact(*arguments, options={"dynamic": False})
        with pytest.raises(type(wanted.value)) as found:
            f(*arguments)
        assert str(found.value) == str(wanted.value)
    assert f(x, 27, 3).tolist() == [27, 28, 29] and f.kernel_count == 2


def test_arrays_that_need_converting_do_not_take_the_short_cut():
    f = tcdsl.define("def f(double(N) X) -> (Y) { Y(i) = X(i) + 1 }").f
    for n in 3, 4, 5:
        records = np.zeros(n, [("pad", "u1"), ("x", "f8")])
        records["x"] = np.arange(n)
        for x in np.arange(n, dtype="f8"), np.arange(n, dtype=">f8"), records["x"], list(range(n)):
            assert f(x).tolist() == list(range(1, n + 1))


def test_threads_share_a_stream():
    f = tcdsl.define("def f(double(N) X) -> (S) { S +=! X(i) }").f
    sizes = [n % 700 for n in range(3000)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: float(f(np.ones(n))), sizes)) == sizes


@pytest.mark.parametrize("is_gradient", [False, True])
def test_a_shape_with_a_tuning_record_is_exact_at_once(cache_folder, is_gradient):
    def fresh():
        return tcdsl.grad(tcdsl.define(ENERGY).f) if is_gradient else tcdsl.define(ENERGY).f

    def arguments(n):
        return [random(n, 5), random(5), random(n)][: 2 + is_gradient]

    call, f = prepared(fresh(), *arguments(40)), fresh()
    TUNING.write(call.tuning_key, write_record({}, {"sizes": call.sizes}))
    assert [is_exact(f, *arguments(n)) for n in (10, 11, 12, 40, 41)] == [True, False, False, True, False]


def test_tuning_reaches_another_function_that_has_run_the_shape_already(cache_folder):
    f, w = tcdsl.define(ENERGY).f, random(5)
    assert [is_exact(f, random(n, 5), w) for n in (10, 40, 40, 40, 40)] == [True] + [False] * 4
    start_session(tcdsl.define(ENERGY).f, (random(40, 5), w), {}, 1)._keep({})
    assert is_exact(f, random(40, 5), w) and not is_exact(f, random(41, 5), w)


def test_a_warm_start_runs_no_pass_and_the_cache_does_not_grow_with_the_sizes(cache_folder):
    script = f"""
import json, sys, numpy as np, tcdsl
f = tcdsl.define({ENERGY!r}).f
sums = [float(tcdsl.vjp(f, np.ones((n, 5)), np.ones(5))[1](np.ones(n))[1][0]) for n in range(20, int(sys.argv[1]))]
heavy = {{"lark", "tcdsl.check", "tcdsl.transforms.autodiff", "tcdsl.driver.pipeline", "tcdsl.ir.loops.nodes"}}
print(json.dumps([sums, len(heavy & set(sys.modules))]))
"""
    runs = []
    for stop in 23, 200:
        sums, heavy = json.loads(subprocess.check_output([sys.executable, "-c", script, str(stop)], cwd=ROOT))
        np.testing.assert_allclose(sums, np.arange(20, stop) * np.cos(5))
        runs.append((heavy, len(list((cache_folder / "code").iterdir()))))
    assert runs == [(5, runs[0][1]), (0, runs[0][1])]
