"""No plan that the GPU's tuner can reach, or that a record can name, gives a wrong kernel.

TCDSL_TEST_GPU_PLANS sets how many rounds there are, and TCDSL_TEST_SEED the first.
"""

import contextlib
import os
import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tcdsl
from tcdsl.driver.gpu_records import pairs_options
from tcdsl.driver.recipe import Recipe
from tcdsl.support.thresholds import Thresholds
from tests.cuda import test_ragged
from tests.cuda.test_values_random import EVEN_EXTENTS, placing_at_random
from tests.cuda.test_values_schedules import CALLS, WORKLOADS
from tests.support import defs, loop_properties, properties
from tests.support.cuda.random_plans import RandomPlanner
from tests.support.defs import as_tuple, last_def
from tests.support.recipes import following
from tests.support.sweeps import sweep
from tests.support.thresholds import GPU_LOOP_FORMS, TINY_GPU

FIRST = int(os.environ.get("TCDSL_TEST_SEED", "0"))
ROUNDS = range(FIRST, FIRST + int(os.environ.get("TCDSL_TEST_GPU_PLANS", "1")))
PER_ROUND = len(properties.TURNS)
SEEDS = range(ROUNDS.start * PER_ROUND, ROUNDS.stop * PER_ROUND)

PRODUCTS = tcdsl.define("""
def matmul(num(M, K) A, num(K, N) B) -> (C) { C(i, j) +=! A(i, k) * B(k, j) }
def batched(num(L, M, K) A, num(L, N, K) B, num(N) Z) -> (C) {
  C(b, i, j) +=! A(b, i, k) * B(b, j, k)
  C(b, i, j) = max(C(b, i, j) + Z(j), 0)
}
def triangular(num(M, K) A, num(K, N) B) -> (num(M, N) C) { C(i, j) +=! A(i, k) * B(k, j) where if k <= i }
def distances(num(M, K) A, num(N, K) B) -> (C) { C(i, j) +=! abs(A(i, k) - B(j, k)) }
def shortest(num(M, K) A, num(K, N) B) -> (C) { C(i, j) min=! A(i, k) + B(k, j) }
def conv(num(N, C, H, W) X, num(M, C, 3, 3) K) -> (num(N, M, H, W) Y) {
  Y(n, m, h, w) +=! (X(n, c, h + i - 1, w + j - 1) ?? 0) * K(m, c, i, j)
}
def attention(num(B, N, D) Q, num(B, N, D) K, num(B, N, D) V) -> (O) {
  S(b, i, j) +=! Q(b, i, d) * K(b, j, d)
  Top(b, i) max=! S(b, i, j)
  Z(b, i) +=! exp(S(b, i, j) - Top(b, i))
  O(b, i, d) +=! exp(S(b, i, j) - Top(b, i)) / Z(b, i) * V(b, j, d)
}
""")
CONTRACTIONS = {
    "aligned": (PRODUCTS.matmul, (136, 96), (96, 72)),
    "ragged": (PRODUCTS.matmul, (67, 45), (45, 133)),
    "deep": (PRODUCTS.matmul, (12, 520), (520, 20)),
    "batched": (PRODUCTS.batched, (3, 40, 48), (3, 36, 48), (36,)),
    "triangular": (PRODUCTS.triangular, (72, 72), (72, 24)),
    "distances": (PRODUCTS.distances, (40, 28), (52, 28)),
    "shortest": (PRODUCTS.shortest, (33, 19), (19, 40)),
    "conv": (PRODUCTS.conv, (2, 8, 6, 8), (24, 8, 3, 3)),
}
TYPES = [np.float32, np.float32, np.float16, ml_dtypes.bfloat16, np.float64]

pytestmark = pytest.mark.filterwarnings("ignore::tcdsl.support.errors.SourceWarning")


@contextlib.contextmanager
def planning(seed, recipe=None, kind=None):
    planner = RandomPlanner(seed, kind)
    try:
        yield replace(recipe or Recipe(), gpu_planner=planner)
    except Exception as error:
        error.add_note(repr(planner))
        raise


def in_random_layout(array, chance):
    """With its axes in any order in memory, and sometimes off the alignment of a vector."""
    order, skew = chance.sample(range(array.ndim), array.ndim), int(chance.random() < 0.1)
    shape = [array.shape[axis] for axis in order]
    moved = np.empty(array.size + skew, array.dtype)[skew:].reshape(shape).transpose(np.argsort(order))
    moved[...] = array
    return moved


def compare(run, function, arguments, recipe, tolerance):
    expected = as_tuple(defs.run(function, *arguments, target="reference"))
    for found, wanted in zip(as_tuple(run(following(function, recipe), *arguments)), expected, strict=True):
        np.testing.assert_allclose(found.astype(float), wanted.astype(float), rtol=tolerance, atol=tolerance)
    assert recipe.gpu_planner.plans


def cases(names, quick):
    return sweep([(name, round) for round in ROUNDS for name in names], [(name, FIRST) for name in quick])


@pytest.mark.parametrize(("name", "round"), cases(CONTRACTIONS, ["batched", "conv"]))
def test_contractions(name, round, run):
    """Small whole numbers make every order of summation, and every kind of multiplier, give the same bits."""
    (function, *shapes), chance = CONTRACTIONS[name], random.Random(f"{name} {round}")
    numbers, dtype = np.random.default_rng(round), chance.choice(TYPES)
    arguments = [in_random_layout(numbers.integers(-3, 4, shape).astype(dtype), chance) for shape in shapes]
    if round % 3 == 2 and name not in ("shortest", "batched", "distances"):
        seeds = numbers.integers(-3, 4, function(*arguments).shape).astype(dtype)
        function, arguments = tcdsl.grad(function), [*arguments, seeds]
    precision, kind = chance.choice(["strict", "fast"]), chance.choice(["product"] * 4 + ["threads"])
    with tcdsl.options(precision=precision), planning(round, kind=kind) as recipe:
        compare(run, function, arguments, recipe, 0)


SCHEDULES = CALLS | {"attention": (PRODUCTS.attention, *[(2, 72, 16)] * 3)}


@pytest.mark.parametrize(("name", "round"), cases(SCHEDULES, ["channels", "softmax", "depthwise"]))
def test_schedules(name, round, run):
    (function, *shapes), numbers = SCHEDULES[name], np.random.default_rng(round)
    is_wide = name in ("long rows", "few columns") or (round % 4 == 3 and not hasattr(WORKLOADS, function.name))
    dtype = np.float64 if is_wide else np.float32
    arguments = [numbers.standard_normal(x).astype(dtype) if isinstance(x, tuple) else x for x in shapes]
    with planning(round, Recipe(TINY_GPU if round % 2 == 0 else Thresholds())) as recipe:
        compare(run, function, arguments, recipe, 1e-4 if dtype is np.float32 else 1e-9)


@pytest.mark.parametrize(("name", "round"), cases(test_ragged.ARGUMENTS, []))
def test_ranges_from_data(name, round, run):
    function, arguments = getattr(test_ragged.FORMULAS, name), test_ragged.ARGUMENTS[name]
    if round % 3 == 2 and name != "in_place":
        seeds = np.random.default_rng(round).standard_normal(np.shape(function(*arguments)))
        function, arguments = tcdsl.grad(function), [*arguments, seeds]
    with planning(round, Recipe(Thresholds() if round % 2 else test_ragged.SMALL)) as recipe:
        compare(run, function, arguments, recipe, 1e-9)


PAIRS = pairs_options(Thresholds(pairs_always=True))[:-1]


@pytest.mark.parametrize(("name", "round"), cases(range(len(PAIRS)), []))
def test_each_shape_for_blocks_of_pairs(name, round, run):
    arguments = list(np.random.default_rng(round).standard_normal((4, 1, 150, 16), np.float32))
    function = tcdsl.grad(PRODUCTS.attention) if round % 2 else PRODUCTS.attention
    with planning(round, Recipe(PAIRS[name][1])) as recipe:
        compare(run, function, arguments[: 3 + round % 2], recipe, 1e-4)


@pytest.mark.parametrize(("name", "round"), cases(["rows", "columns", "product"], ["rows"]))
def test_a_long_sum_stays_accurate(name, round, run):
    terms, ones = np.full((4, 60_000), 0.1, np.float32), np.ones((60_000, 4), np.float32)
    rows = last_def("def f(float(N, D) X) -> (S) { S(n) +=! X(n, d) }")
    calls = {"rows": (rows, terms), "columns": (rows, terms.T.copy().T), "product": (PRODUCTS.matmul, terms, ones)}
    function, *arguments = calls[name]
    with planning(round) as recipe:
        # One accumulator is 5e-4 off. A product's may take 8,192 terms, as without tuning.
        tolerance = 1e-4 if name == "product" else 1e-5
        np.testing.assert_allclose(run(following(function, recipe), *arguments), 6000, rtol=tolerance)


PROGRAMS = [n for n in SEEDS if properties.pullbacks_pass_on_the_seeds not in properties.turn_of(n)]


@pytest.mark.parametrize("seed", sweep(PROGRAMS, PROGRAMS[:3]), ids=properties.title)
def test_a_random_program(seed, run):
    with planning(seed, Recipe(TINY_GPU) if seed % 3 else None) as recipe:
        properties.check(seed, placing_at_random(seed, run), recipe, **({"extents": EVEN_EXTENTS} if seed % 4 else {}))


@pytest.mark.parametrize("seed", sweep(SEEDS, SEEDS[1:2]), ids=loop_properties.title)
def test_a_random_program_with_loops(seed, run):
    form = random.Random(f"form {seed}").choice([None, *map(Recipe, GPU_LOOP_FORMS.values())])
    with planning(seed, form) as recipe:
        loop_properties.check(seed, placing_at_random(seed, run), recipe)
