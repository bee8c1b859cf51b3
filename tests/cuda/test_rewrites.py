"""Rewrites that spare a GPU work or waiting: their launches at large sizes, and their values at small ones."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tcdsl
from tcdsl.driver.recipe import Recipe
from tcdsl.runtime.device.array import Place
from tcdsl.support.thresholds import Thresholds
from tests.cuda.test_values_random import SEEDS, placing_at_random
from tests.support import loop_properties, properties
from tests.support.defs import as_tuple
from tests.support.recipes import following, prepared
from tests.support.sweeps import sweep

FORMULAS = tcdsl.define("""
def clusters(num(N, D) X, int(N) P, int K) -> (num(K, D) Y) { Y(k, d) +=! X(n, d) where if P(n) == k }
def histogram(num(N) X, int(N) P, int K) -> (num(K) H) { H(P(n) % K) +=! X(n) }
def peaks(num(N) X, int(N) P, int K) -> (num(K) H) { H(P(n) % K) max=! X(n) }
def projected(num(N, M) X, int(N) P, num(M, D) W, int K) -> (num(K, D) Y) {
  Y(P(n), d) +=! X(n, m) * W(m, d) where if 0 <= P(n) < K
}
def linear_attention(num(T, D) Q, num(T, D) K, num(T, D) V) -> (Y) {
  Y(i, e) +=! Q(i, d) * K(k, d) * V(k, e) where if k <= i
}
def embedded(int(T, B) P, num(V, E) Table, num(E, D) W) -> (num(T, B, D) H) {
  H(t, b, d) +=! Table(P(t, b), e) * W(e, d)
  for t in 1:T { H(t, b, d) += tanh(H(t - 1, b, d)) }
}
def prefix(num(N, T) X) -> (num(N, T) Y) { Y(n, i) +=! X(n, k) where k in 0:i + 1 }
""")
LFILTER, MAX_POOL = tcdsl.library("recurrent").lfilter, tcdsl.library("pool").max_pool
EAGER = Thresholds(
    winners_min_points=1,
    winners_scatter_terms=0,
    factorise_min_points=1,
    widen_min_points=50,
    gpu_place_terms=2,
    gpu_inner_sum_terms=2,
    gpu_inner_sum_points=1,
    gpu_cell_points=1,
    gpu_roomy_terms=2,
    gpu_chain_points=1,
    gpu_in_order_points=4,
)
RNG = np.random.default_rng(0)
PLACES = RNG.integers(-2, 9, 90).astype(np.int32)


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def with_specials(x):
    x.flat[[3, 17, 40]] = np.nan, np.inf, -np.inf
    return x


CALLS = {
    "clusters": (FORMULAS.clusters, with_specials(normal(90, 4)), PLACES, 7),
    "histogram": (FORMULAS.histogram, with_specials(normal(90)), PLACES, 7),
    "peaks": (FORMULAS.peaks, with_specials(normal(90)), PLACES, 13),
    "projected": (FORMULAS.projected, with_specials(normal(90, 20)), PLACES, normal(20, 8), 7),
    "linear attention": (FORMULAS.linear_attention, normal(70, 6), normal(70, 6), normal(70, 6)),
    "before a loop": (FORMULAS.embedded, PLACES.reshape(9, 10) + 2, normal(11, 6), normal(6, 8)),
    "prefix": (FORMULAS.prefix, normal(2, 601)),
    "filter": (LFILTER, normal(3, 50), normal(3), np.array([2, 0.5, -0.3], np.float32)),
    "pool": (MAX_POOL, with_specials(normal(1, 2, 1, 9, 8)), 1, 5, 4, 1, 3, 3, 1, 2, 2, 0, 1, 1, 1, 1, 1),
}
CASES = [(name, way) for name in CALLS for way in ("value", "gradient", "deterministic")]


@pytest.mark.parametrize(("name", "way"), sweep(CASES, [(name, "value") for name in ("clusters", "projected")]))
def test_values(run, monkeypatch, name, way):
    function, *args = CALLS[name]
    monkeypatch.setattr(Place, "wants_determinism", lambda self: way == "deterministic")
    if way == "gradient":
        function, args = tcdsl.grad(function), [*args, normal(*function(*args).shape)]
    expected = as_tuple(following(function, None, "reference")(*args))
    for ours, theirs in zip(as_tuple(run(following(function, Recipe(EAGER)), *args)), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def lowered(function, *args):
    """A tuple is the shape of floats, and a list that of integers."""
    kinds = {tuple: "float32", list: "int32"}
    specs = [tcdsl.Spec(tuple(x), kinds[type(x)]) if type(x) in kinds else x for x in args]
    return prepared(function, *specs, target="cuda:sm_90")


def threads(call):
    return [entry.grid[0] * entry.block[0] for entry in call.module().entries]


def test_a_sum_under_one_of_many_places_goes_there_and_stays_reproducible():
    call = lowered(FORMULAS.clusters, (100_000, 64), [100_000], 1024)
    assert "scattered sum" in call.explain()
    assert all(entry.is_reproducible for entry in call.module().entries)


def test_a_small_histogram_has_copies():
    assert "(64, 256) H'" in lowered(FORMULAS.histogram, (10**7,), [10**7], 256).emit("nests")


def test_the_product_in_a_scatter_is_tiled():
    assert "a matrix product of" in lowered(FORMULAS.projected, (4096, 512), [4096], (512, 256), 30_000).explain()


def test_linear_attention_sums_over_the_depth_first_and_stores_no_table():
    call = lowered(FORMULAS.linear_attention, *[(8192, 64)] * 3)
    assert "sums over d first" in call.explain()
    assert call.workspace_bytes < 32 << 20


def test_a_scan_of_few_rows_has_many_threads():
    assert sorted(threads(lowered(FORMULAS.prefix, (256, 2048))))[-2] > 8000


def test_only_the_recurrences_of_a_filter_are_left_to_few_threads():
    call = lowered(tcdsl.grad(LFILTER), (64, 48_000), (3,), (3,), (64, 48_000))
    assert call.explain().count("each thread takes its own channels") == 1
    assert sum(count > 50_000 for count in threads(call)) == 4  # the input's taps, and three gradients


def test_a_max_pool_searches_once():
    call = lowered(MAX_POOL, (8, 256, 1, 20, 20), 1, 20, 20, 1, 13, 13, 1, 1, 1, 0, 6, 6, 1, 1, 1)
    assert (len(threads(call)), call.workspace_bytes) == (1, 0)


def test_a_scattered_product_is_tiled_beside_a_loop():
    shapes = (100, 64), (10_000, 512), (512, 512), (100, 64, 512)
    specs = map(tcdsl.Spec, shapes, ("int32", "float32", "float32", "float32"))
    explained = prepared(tcdsl.grad(FORMULAS.embedded), *specs, target="cuda:sm_90").explain()
    assert re.search(r"d_Table'\d+: sum over d\n +a matrix product", explained)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::tcdsl.support.errors.SourceWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(run, seed):
    recipe = Recipe(replace(EAGER, gpu_running_min_terms=2, gpu_running_blocked_terms=4))
    if properties.pullbacks_pass_on_the_seeds not in properties.turn_of(seed):
        properties.check(seed, placing_at_random(seed, run), recipe)
    loop_properties.check(seed, placing_at_random(seed, run), recipe)
