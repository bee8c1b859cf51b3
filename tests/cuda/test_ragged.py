"""How threads share ranges from data: teams and lanes for typical rows, and a block for each long one."""

from dataclasses import replace

import numpy as np
import pytest

import tcdsl
from tcdsl.driver.recipe import Recipe
from tcdsl.runtime.device.array import Place
from tcdsl.support.thresholds import Thresholds
from tests.cuda.test_values_random import SEEDS, placing_at_random
from tests.support import loop_properties
from tests.support.defs import as_tuple
from tests.support.recipes import following, prepared
from tests.support.sweeps import sweep
from tests.support.thresholds import GPU_LOOP_FORMS

FORMULAS = tcdsl.define("""
def product(int(N + 1) Start, int(E) Column, num(E) Value, num(M, D) X) -> (num(N, D) Y) {
  Y(i, d) +=! Value(e) * X(Column(e), d) where e in Start(i):Start(i + 1)
}
def softmax(int(N + 1) Start, num(E) V) -> (num(E) Y) {
  Norm(i) logsumexp=! V(e) where i in 0:N, e in Start(i):Start(i + 1)
  Y(e) +=! exp(V(e) - Norm(i)) where i in 0:N, e in Start(i):Start(i + 1)
}
def sums(int(N + 1) Start, num(E) V) -> (num(N) Y) { Y(i) +=! V(e) where e in Start(i):Start(i + 1) }
def in_place(int(N + 1) Start, num(E) V) -> (num(N) Y) {
  Y(i) = i + 1
  Y(i) max= V(e) * 9 where e in Start(i):Start(i + 1)
}
def batched(int(B, N) Start, int(B, N) Stop, num(B, E) V) -> (num(B, N) Y) {
  Y(b, i) +=! V(b, e) * V(b, e) where e in Start(b, i):Stop(b, i)
}
def total(int(N + 1) Start, num(E) V, num(N) W) -> (Y) { Y +=! V(e) * W(i) where e in Start(i):Start(i + 1) }
def bags(int(N + 1) Start, num(E, D) V, int(N) P) -> (num(5, D) Y) {
  Y(P(i), d) +=! V(e, d) where e in Start(i):Start(i + 1), if P(i) >= 0
}
""")
RNG = np.random.default_rng(0)
LENGTHS = RNG.permutation([1300, 600, 70, 0, 0, *RNG.integers(0, 5, 65)])
START = np.cumsum([3, *LENGTHS]).astype(np.int32)
ENTRIES = int(START[-1]) + 2
# So few threads keep the card busy that a block looks at many rows.
SMALL = Thresholds(
    gpu_threads=256, gpu_row_steps=2, gpu_rows_first_points=1, gpu_inner_sum_points=1, spread_min_points=1
)


def normal(*shape):
    return RNG.standard_normal(shape)


ARGUMENTS = {
    "product": (START, RNG.integers(0, 9, ENTRIES).astype(np.int32), normal(ENTRIES), normal(9, 4)),
    "softmax": (START, normal(ENTRIES)),
    "sums": (START, normal(ENTRIES)),
    "in_place": (START, normal(ENTRIES)),
    "batched": (START[:-1].reshape(2, -1) // 2, START[1:].reshape(2, -1), normal(2, ENTRIES)),
    "total": (START, normal(ENTRIES), normal(len(LENGTHS))),
    "bags": (START, normal(ENTRIES, 2), np.where(LENGTHS == 600, -1, RNG.integers(0, 5, 70)).astype(np.int32)),
}


def check(run, function, args, **options):
    expected = as_tuple(following(function, None, "reference")(*args))
    for ours, theirs in zip(as_tuple(run(following(function, Recipe(SMALL)), *args, **options)), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("name", sweep(ARGUMENTS, ["softmax", "bags"]))
def test_rows_of_very_unequal_length(run, name):
    check(run, FORMULAS[name], ARGUMENTS[name])


@pytest.mark.parametrize(
    ("name", "is_deterministic"),
    sweep([(name, asked) for name in ARGUMENTS for asked in (False, True)], [("product", False)]),
)
def test_their_gradients(run, monkeypatch, name, is_deterministic):
    monkeypatch.setattr(Place, "wants_determinism", lambda self: is_deterministic)
    args = ARGUMENTS[name]
    check(run, tcdsl.grad(FORMULAS[name]), (*args, normal(*FORMULAS[name](*args).shape)))


@pytest.mark.long
def test_run_time_sizes(run):
    rows, entries = tcdsl.Dynamic(200), tcdsl.Dynamic(2400)
    specs = tcdsl.Spec((rows,), "int32"), tcdsl.Spec((entries,), "float64")
    declared = prepared(FORMULAS.softmax, *specs, target="cuda").signature
    for start in START, np.array([0], np.int32), np.array([0, 0], np.int32), np.array([1, 2, 3001], np.int32):
        check(run, FORMULAS.softmax, (start, normal(start[-1])), declared=declared)


@pytest.mark.parametrize(("rows", "entries"), [(32, 4_000_000), (2000, 2_400_000), (200_000, 2_400_000)])
def test_each_pass_over_the_entries_fills_the_card(rows, entries):
    shapes = (rows + 1,), (entries,), (entries,), (rows, 1), (rows, 1)
    specs = map(tcdsl.Spec, shapes, ("int32", "int32", "float32", "float32", "float32"))
    call = prepared(tcdsl.grad(FORMULAS.product), *specs, target="cuda:sm_90")
    walking = [entry for entry in call.module().entries if not entry.is_reproducible]
    assert len(walking) >= 2
    assert all(entry.grid[0] * entry.block[0] >= 100_000 for entry in walking)
    assert ("is left to a block of 512 threads" in call.explain()) == (rows > 32)


@pytest.mark.parametrize("rows", [32, 2000, 1_000_000])
def test_threads_share_a_range_whose_total_is_scattered(rows):
    specs = map(tcdsl.Spec, ((rows + 1,), (4_000_000, 1), (rows,)), ("int32", "float32", "int32"))
    call = prepared(FORMULAS.bags, *specs, target="cuda:sm_90")
    assert max(entry.grid[0] * entry.block[0] for entry in call.module().entries) >= 50_000
    assert ("is left to a block of 512 threads" in call.explain()) == (rows > 32)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::tcdsl.support.errors.SourceWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(run, seed):
    eager = {"gpu_row_steps": 1, "gpu_row_excess": 0, "gpu_rows_first_points": 1, "gpu_threads": 4 + seed % 2 * 999}
    eager["gpu_inner_sum_points"] = 1
    loop_properties.check(seed, placing_at_random(seed, run), Recipe(replace(GPU_LOOP_FORMS["host"], **eager)))
