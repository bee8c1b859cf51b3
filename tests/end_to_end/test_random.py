"""`random`, against Random123's known answers and a plain Threefry that gives them."""

import numpy as np
import pytest
import scipy.stats

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.api.kernel import prepare_call
from tests.support.defs import define, run
from tests.support.other_cpus import run_under_qemu
from tests.support.threefry import KNOWN_ANSWERS, threefry, uniform

TARGETS = ["reference", "cpu"]
PAIRS = "def f(num(N) S, num(N) C) -> (Y) { Y(i) = random(S(i), C(i)) }"


def test_the_oracle_gives_the_published_vectors():
    for counter, key, words in KNOWN_ANSWERS:
        assert threefry(key, counter) == words


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.uint64, np.int64])
def test_published_vectors(target, dtype):
    counters, keys, words = (np.array(column * 7, np.uint32) for column in zip(*KNOWN_ANSWERS, strict=True))
    [actual] = run(define(PAIRS), keys.view(dtype)[:, 0], counters.view(dtype)[:, 0], target=target)
    assert actual.dtype == np.float32
    assert (actual * 2**24).tolist() == (words[:, 0] >> 8).tolist()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32])
def test_narrow_integers_count_by_their_value(target, dtype):
    seeds, counters = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 37)).astype(dtype)
    [actual] = run(define(PAIRS), seeds, counters, target=target)
    assert actual.tolist() == [uniform(int(seed), int(n)) for seed, n in zip(seeds, counters, strict=True)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "counter", ["i", "i - 21", "4294967290 + 3*i", "-i", "i * 4294967297", "i * i", "i * 6364136223846793005", "5"]
)
def test_counters_from_indices_carry_into_the_high_word(target, counter):
    function = define(f"def f(int64 seed) -> (float(45) Y) {{ Y(i) = random(seed, {counter}) }}")
    expected = [uniform(-(2**40), eval(counter, {"i": i})) for i in range(45)]
    assert run(function, -(2**40), target=target)[0].tolist() == expected


def test_arms_own_code_gives_the_same_bits(tmp_path):
    function = define("""def f(int64(N) S, uint32(N) C) -> (Y, Z) {
      Y(i) = random(S(i), C(i))
      Z(i) = random(S(0), 4294967290 + i) where i in 0:N
    }""")
    rng = np.random.default_rng(0)
    seeds, counters = rng.integers(-(2**63), 2**63, 37), rng.integers(0, 2**32, 37, np.uint32)
    call = prepare_call(function, (seeds, counters), {}, "cpu:neoverse-n1")
    *_, y, z = run_under_qemu(tmp_path, call, [seeds, counters, *np.zeros((2, 37), np.float32)])
    assert y.tolist() == [uniform(int(seed), int(n)) for seed, n in zip(seeds, counters, strict=True)]
    assert z.tolist() == [uniform(int(seeds[0]), 4294967290 + i) for i in range(37)]


def test_run_time_sizes():
    function = define("def f(float(M, N) X, int seed) -> (Y) { Y(i, j) = X(i, j) * random(seed, (i - 1)*N + j - 3) }")
    kernel = tcdsl.compile(function, tcdsl.Spec((tcdsl.Dynamic(3), tcdsl.Dynamic(20)), "float32"), 0)
    for shape in (3, 21), (1, 1), (2, 40):
        actual = kernel(np.ones(shape, np.float32), 5)
        assert actual.ravel().tolist() == [uniform(5, n - shape[1] - 3) for n in range(actual.size)]


def test_it_is_computed_in_vectors():
    function = define("def f(float(N) X, int seed) -> (Y) { Y(i) = X(i) * random(seed, i) }")
    explained = tcdsl.compile(function, np.ones(999, np.float32), 0).explain()
    assert "lanes along i" in explained
    assert "slow" not in explained


def test_statistics():
    function = define("def f(int64 s, int64 ds, int64 dn) -> (float(200000) Y) { Y(i) = random(s + ds*i, dn*i) }")
    first = function(0, 0, 1)
    for values in first, function(0, 1, 0), function(0, 2**32, 0), function(0, 0, 2**32), function(1, 0, 1):
        assert 0 <= values.min() <= values.max() < 1
        assert scipy.stats.kstest(values, "uniform").pvalue > 1e-3
        bits = (values * 2**24).astype(np.int32)[:, None] >> np.arange(24) & 1
        assert abs(bits.mean(0) - 0.5).max() < 4.5 * 0.5 / np.sqrt(values.size)
        for other in values[1:], first[1:], *([] if values is first else [first[:-1]]):
            assert abs(np.corrcoef(values[:-1], other)[0, 1]) < 4.5 / np.sqrt(values.size)


@pytest.mark.parametrize(
    "statement",
    [
        "Y(i) = random(seed, i) < 0.5 ? 0 : X(i)",
        "Y(i) = X(i) where if u < 0.5, u = random(seed + 1, i)",
        "Y(i) = noise(seed, i) < 0 ? 0 : X(i)",
        "Y(i) = X(int(random(seed, i) * N))",
    ],
)
def test_the_seed_is_not_static(statement):
    helper = "def noise(int64 seed, int64 n) -> (y) { y = 2 * random(seed, n) - 1 }"
    function = define(f"{helper} def f(float(N) X, int seed) -> (float(N) Y) {{ {statement} }}")
    assert not routine_of(function).definition.parameters[1].static
    x = np.arange(1, 51, dtype=np.float32)
    for derived, args in (function, (x, 3)), (tcdsl.grad(function), (x, 3, x)):
        np.testing.assert_array_equal(derived(*args), run(derived, *args)[0])
    assert np.vdot(function(x, 3), x[::-1]) == np.vdot(x, tcdsl.grad(function)(x, 3, x[::-1]))
