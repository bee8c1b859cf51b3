"""Scatters while a library asks for determinism. The simulator runs blocks and threads in a new order each time."""

import math
from dataclasses import replace

import numpy as np
import pytest

import tcdsl
from tcdsl.driver.recipe import Recipe
from tcdsl.runtime.device.array import Place
from tests.cuda.test_values_random import SEEDS, placing_at_random
from tests.support import loop_properties, properties
from tests.support.recipes import following, prepared
from tests.support.sweeps import sweep
from tests.support.thresholds import GPU_LOOP_FORMS, TINY_GPU

FORMULAS = tcdsl.define("""
def bins(num(N) X, int64(N) P) -> (num(7) H) { H(P(i)) +=! X(i) }
def products(num(N) X, int64(N) P) -> (num(7) H) { H(P(i)) *=! 1 + X(i) / 4 }
def rows(num(N, D) X, int64(N) P, num(V, D) Old) -> (num(V, D) T) {
  T(v, d) = Old(v, d)
  T(P(n), d) += X(n, d) where if P(n) != 2
}
def planes(num(B, N, C) X, int64(B, N) P) -> (num(B, C, 300) Y) {
  Y(b, c, 40*P(b, n) + k) +=! X(b, n, c) * (k + 0.3) where k in 0:2
}
def projected(num(N, M) X, int64(N) P, num(M, D) W) -> (num(7, D) T) { T(P(n), d) +=! X(n, m) * W(m, d) }
def transposed(int64(N + 1) Start, int64(E) P, num(E) Value, num(N, D) X) -> (num(7, D) Y) {
  Y(P(e), d) +=! Value(e) * X(i, d) where e in Start(i):Start(i + 1)
}
def overlapping(int64(N) Start, int64(N) Stop, num(N, D) X, num(E, D) W) -> (num(E) Y) {
  Y(e) +=! X(i, d) * W(e, d) where e in Start(i):Stop(i)
}
def spreading(num(N) X, int64(N) P) -> (num(4, 7) Y) {
  Y(t, b) = 1
  for t in 1:4 { Y(t, P(i)) += Y(t - 1, P(N - 1 - i)) * X(i) }
}
""")
RNG = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    values = RNG.standard_normal((2, *shape))
    return (values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


def places(*shape):
    return RNG.integers(0, 7, shape)


CALLS = {
    "bins": ("bins", normal(900), places(900)),
    "float64": ("bins", normal(900, dtype=np.float64), places(900)),
    "half": ("bins", normal(900, dtype=np.float16), places(900)),
    "complex": ("bins", normal(300, dtype=np.complex64), places(300)),
    "few points": ("bins", normal(20), places(20)),
    "products": ("products", normal(300), places(300)),
    "complex products": ("products", normal(300, dtype=np.complex64), places(300)),
    "rows": ("rows", normal(80, 6), places(80), normal(7, 6)),
    "rows of a large table": ("rows", normal(80, 6), 50 * places(80) + 2, normal(400, 6)),
    "planes": ("planes", normal(2, 40, 3), places(2, 40)),
    "inner sums": ("projected", normal(70, 9), places(70), normal(9, 5)),
    "ranges": ("transposed", np.array([0, 90, 90, 93, 200]), places(200), normal(200), normal(4, 3)),
    "overlapping ranges": ("overlapping", places(60), 5 * places(60), normal(60, 5), normal(30, 5)),
    "in a loop": ("spreading", normal(200), places(200)),
}


@pytest.fixture(autouse=True)
def _asking(monkeypatch):
    monkeypatch.setattr(Place, "wants_determinism", lambda self: True)


def widened(x):
    return x.astype(np.promote_types(x.dtype, np.float64)) if x.dtype.kind in "fc" else x


@pytest.mark.parametrize("name", sweep(CALLS, ["rows of a large table", "ranges", "products", "in a loop"]))
def test_every_run_gives_the_same_bits(run, name):
    function, *args = CALLS[name]
    function = following(FORMULAS[function], Recipe(GPU_LOOP_FORMS["host"]))
    first, *others = [run(function, *args) for _ in range(4)]
    assert all(other.tobytes() == first.tobytes() for other in others)
    exact = FORMULAS[CALLS[name][0]](*map(widened, args))
    np.testing.assert_allclose(first, exact, rtol=0, atol=16 * np.finfo(first.dtype).eps * np.abs(exact).max())


def test_without_it_the_bits_differ(run, monkeypatch):
    monkeypatch.undo()
    x, p = normal(4000), places(4000)
    assert len({run(FORMULAS.bins, x, p).tobytes() for _ in range(20)}) > 1


@pytest.mark.parametrize("dtype", sweep([np.float32, np.float64], [np.float32]))
def test_extreme_terms(run, dtype):
    inf, nan, info = math.inf, math.nan, np.finfo(dtype)
    tiny, huge = info.smallest_subnormal, info.max
    cases = [
        [[inf, 1, inf], [-inf, huge, -inf], [inf, 2, -inf], [nan, inf, 1], [-inf, nan, 0], [0, -0.0, 0], [1, 2, -3]],
        [[tiny] * 3, [huge, huge, 1], [-huge, -huge, 0], [huge, -huge, 0], [huge, 1, 0], [1e9, 3, -1e9], [-tiny, 0, 0]],
    ]
    sums = [[inf, -inf, nan, nan, nan, 0, 0], [3 * tiny, inf, -inf, 0, huge, 3, -tiny]]
    for terms, expected in zip(cases, sums, strict=True):
        x, p = np.pad(np.array(terms, dtype), ((0, 0), (0, 9))).ravel(), np.repeat(np.arange(7), 12)
        np.testing.assert_array_equal(run(FORMULAS.bins, x, p), np.array(expected, dtype))


@pytest.mark.parametrize("dtype", sweep([np.float32, np.float64], [np.float64]))
def test_small_terms_beside_a_large_one_are_not_lost_at_any_run_time_size(run, dtype):
    specs = [tcdsl.Spec((size,), t) for size in [tcdsl.Dynamic(20)] for t in (dtype, np.int64)]
    declared = prepared(FORMULAS.bins, *specs, target="cuda").signature
    for count in 0, 1, 20_000:
        x, p = np.full(count, 0.3 * np.finfo(dtype).eps, dtype), np.arange(count) % 2
        x[:1] = 1
        expected = np.array([math.fsum(x[p == b]) for b in range(7)], dtype)
        np.testing.assert_allclose(run(FORMULAS.bins, x, p, declared=declared), expected, rtol=np.finfo(dtype).eps)


def test_a_large_table_has_sums_only_for_the_rows_that_are_reached():
    specs = [tcdsl.Spec((4096, 256), "float32"), tcdsl.Spec((4096,), "int64"), tcdsl.Spec((30_000, 256), "float32")]
    call = prepared(FORMULAS.rows, *specs, target="cuda")
    module = call.deterministic.module()
    assert call.emit("deterministic") == module.source != call.emit("cuda")
    assert all(entry.is_reproducible for entry in module.entries)
    assert module.workspace_bytes < 4 * 4096 * 256 * 4
    assert sum(entry.grid[0] >= 4096 for entry in module.entries if entry.block[0] > 1) >= 2


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::tcdsl.support.errors.SourceWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(run, seed):
    eager = {"gpu_in_order_points": 1, "sparse_min_cells": 3 * (seed % 2), "widen_min_points": 3}
    if properties.pullbacks_pass_on_the_seeds not in properties.turn_of(seed):
        properties.check(seed, placing_at_random(seed, run), Recipe(replace(TINY_GPU, **eager)))
    loop_properties.check(seed, placing_at_random(seed, run), Recipe(replace(GPU_LOOP_FORMS["host"], **eager)))
