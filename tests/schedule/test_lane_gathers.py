"""Padded reads around places from 32-bit data: loads in pairs without masks, and scatters with unrolled taps."""

import itertools
import random
import re

import numpy as np
import pytest

import tcdsl
from tcdsl.driver.recipe import Recipe
from tests.support.defs import define
from tests.support.guard_pages import Placed, random_strides
from tests.support.other_cpus import stand_in_for_other_cpus
from tests.support.recipes import compiled
from tests.support.sweeps import sweep
from tests.support.thresholds import low_thresholds

PROGRAM = tcdsl.define("""
def taps(num(C, H, W) X, int(P) Top, int(P) Left) -> (num(C, P) Y) {
  Y(c, p) +=! (1 + 2*i + 5*j) * (X(c, Top(p) + i, Left(p) + j) ?? 0) where i in 0:2, j in 0:2
}
def three(num(C, H, W) X, int(P) Top, int(P) Left) -> (num(C, 3, P) Y) {
  Y(c, j, p) = X(c, Top(p), j + Left(p) - 1) ?? -7
}
def written_out(num(C, H, W) X, int(P) Top, int(P) Left) -> (num(C, P) Y) {
  Y(c, p) = (X(c, i, j - 1) ?? 1) + 2 * (X(c, i, j) ?? 0) + 4 * (X(c, i - 1, j + 1) ?? 3) where i = Top(p), j = Left(p)
}
def backwards(num(C, H, W) X, int(P) Top, int(P) Left) -> (num(C, P) Y) {
  Y(c, p) +=! (1 + j) * (X(c, int(floor(Top(p) / 2.0)) + j, Left(p) - j) ?? 0) where j in 0:4
}
""")
CPUS = ["haswell", "skylake-avx512", "x86-64", "neoverse-n1"]
EXTREMES = [-(2**31), 1 - 2**31, 2**31 - 2, 2**31 - 1]


@pytest.mark.parametrize("name, seed", sweep(itertools.product(PROGRAM, range(24)), quick=[("taps", 0), ("three", 3)]))
def test_values_and_gradients(name, seed, monkeypatch):
    stand_in_for_other_cpus(monkeypatch)
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    is_dynamic, dtype = seed % 3 == 0, rng.choice(["float32", "float32", "float64", "float16"])
    target, recipe = f"cpu:{CPUS[seed % len(CPUS)]}", Recipe(low_thresholds(rng)) if seed % 5 < 2 else Recipe()
    sizes = [tcdsl.Dynamic(typical) for typical in (3, 40, 40, 500)]
    specs = [tcdsl.Spec(tuple(sizes[:3]), dtype), *[tcdsl.Spec((sizes[3],), "int32")] * 2]
    functions, kernels = (PROGRAM[name], tcdsl.grad(PROGRAM[name])), {}
    for H, W in (
        [(3, 5), (1, 2), (4, 1), (2, 0), (0, 3)] if is_dynamic else [(rng.choice([1, 6]), rng.choice([1, 2, 7]))]
    ):
        shape, P = (rng.choice([1, 3]), H, W), rng.choice([37, 150])
        strides = [H * W, W, 1] if is_dynamic else random_strides(shape, rng)
        x = Placed(numbers.integers(-9, 9, shape).astype(dtype), strides, at_end=rng.random() < 0.5).array
        arguments = [x, *(numbers.choice([*range(-4, n + 3), *EXTREMES], P).astype(np.int32) for n in (H, W))]
        for function in functions:
            expected = tcdsl.compile(function, *arguments, target="reference")(*arguments)
            if function not in kernels:
                seeds = [tcdsl.Spec((sizes[0], *y.shape[1:-1], sizes[3]), dtype) for y in arguments[3:]]
                given = [*specs, *seeds] if is_dynamic else arguments
                kernels[function] = compiled(function, *given, recipe=recipe, target=target)
            np.testing.assert_array_equal(kernels[function](*arguments), expected)
            arguments.append(numbers.integers(-1, 2, expected.shape).astype(dtype))


def test_neighbours_share_a_load_and_a_count():
    given = tcdsl.Spec((3, 300, 300), "float32"), *[tcdsl.Spec((50000,), "int32")] * 2
    loops = tcdsl.compile(PROGRAM.taps, *given, target="cpu:haswell").emit("loops")
    assert " : 2]" in loops and "X[each" not in loops
    gradient = tcdsl.compile(tcdsl.grad(PROGRAM.taps), *given, tcdsl.Spec((3, 50000), "float32"), target="cpu:haswell")
    assert "> int64(2048)" in gradient.emit("nests")  # one tap is counted for all four
    assert "for j." not in gradient.emit("loops")


def test_taps_that_crowd_one_element_are_summed_in_float64():
    x, seed = np.zeros((1, 300, 300), np.float32), np.full((1, 400_000), 0.1, np.float32)
    top, left = np.random.default_rng(0).integers(4, 6, (2, seed.size), np.int32)
    expected = np.zeros(x.shape[1:])
    for i, j in itertools.product(range(2), repeat=2):
        np.add.at(expected, (top + i, left + j), (1 + 2 * i + 5 * j) * float(seed[0, 0]))
    np.testing.assert_allclose(tcdsl.grad(PROGRAM.taps)(x, top, left, seed)[0], expected, rtol=1e-6)


def test_planes_that_share_cache_sets_are_scattered_a_few_at_a_time():
    numbers = np.random.default_rng(0)
    x, seed = np.zeros((70, 32, 32), np.float32), numbers.integers(-3, 4, (70, 50)).astype(np.float32)
    arguments = x, *numbers.integers(-2, 33, (2, 50), np.int32), seed
    backward = tcdsl.grad(PROGRAM.taps)
    kernel = tcdsl.compile(backward, *arguments)
    assert re.search(r"scattered sum\n *no lanes; tile c:[24];", kernel.explain())
    np.testing.assert_array_equal(
        kernel(*arguments), tcdsl.compile(backward, *arguments, target="reference")(*arguments)
    )


def test_a_short_range_from_data_is_no_set_of_taps():
    source = """def f(float(K) V, int(R) At, int(R) Lo, int(R) Hi) -> (float(6) Y) {
      Y(At(r) + k) +=! V(k) where k in Lo(r):Hi(r)
    }"""
    y = Placed(np.zeros(6, np.float32), [1], at_end=True).array
    define(source)(np.float32([1, 2, 4, 8]), *np.int32([[0, 4, 2], [1, 0, 2], [3, 2, 2]]), out=y)
    assert y.tolist() == [0, 2, 4, 0, 1, 2]


def test_only_so_many_taps_are_written_out():
    source = """def f(float(R) V, int(R) At) -> (float(99) Y) {
      Y(At(r) + a + b + c + d) +=! V(r) * (a * b + c * d) where a in 0:4, b in 0:4, c in 0:4, d in 0:4
    }"""
    loops = tcdsl.compile(define(source), tcdsl.Spec((50,), "float32"), tcdsl.Spec((50,), "int32")).emit("loops")
    scatter = loops.rpartition("for r.")[2]
    assert "for a." in scatter and "for d." not in scatter


def test_a_sum_for_a_place_outside_the_target_is_skipped():
    source = "def f(float(N, K) A, int(N) I) -> (float(90) Y) { Y(I(n)) +=! A(n, k) where if 0 <= I(n) < 90 }"
    loops = tcdsl.compile(define(source), tcdsl.Spec((40, 256), "float32"), tcdsl.Spec((40,), "int32")).emit("loops")
    assert re.search(r"if 0 <= I.*:\n +for k", loops)
