"""Faults that random programs found, each with its right value."""

from dataclasses import replace

import numpy as np
import pytest

import tcdsl
from tcdsl.driver.recipe import Recipe
from tcdsl.schedule.common.operands import operands
from tcdsl.schedule.cpu.blocking import whole_plan
from tcdsl.schedule.cpu.plan import Tile
from tests.support.guard_pages import Placed
from tests.support.recipes import compiled


@pytest.mark.parametrize("size", [9, 17, 33])
@pytest.mark.parametrize(
    "wide, narrow", [("float32", "bfloat16"), ("int32", "int16"), ("int32", "int8"), ("int64", "int32")]
)
def test_a_last_lane_that_is_narrowed_is_stored_narrow(wide, narrow, size, target):
    function = tcdsl.define(f"def f({wide}(N) X) -> ({narrow}(N) Y) {{ Y(i) = X(i) * X(i) }}").f
    values = (np.arange(size) % 11).astype(wide)
    kernel = tcdsl.compile(function, values, target=target)
    out = Placed(np.zeros_like(kernel(values)), [1], at_end=False)
    kernel(values, out=out.array)
    assert out.array.tolist() == (values * values).tolist()
    assert out.surroundings_intact()


def test_lanes_of_a_run_time_mask_that_are_always_false_read_nothing(target):
    def plan(nest, _):
        lane = min(nest.extents, key=lambda index: nest.extents[index] != 3)
        return whole_plan(nest, Tile(lane, 16, {lane: 16}, ()))

    source = """def f(float(5, 5) X) -> (float(31) Y) {
      Y(3*i) += X(-i / 3 + 4, -i / 3 + 4) where i in 0:4, if i != 0
    }"""
    values = np.arange(25, dtype=np.float32).reshape(5, 5)
    out = Placed(np.ones(31, np.float32), [1], at_end=False)
    compiled(tcdsl.define(source).f, values, recipe=Recipe(planner=plan), target=target)(values, out=out.array)
    assert out.array.tolist() == [19 if n in (3, 6, 9) else 1 for n in range(31)]


def test_a_product_over_a_range_whose_divisor_has_no_known_sign_has_a_gradient(target):
    source = "def f(double(N) X, int M) -> (double(M) Y) { Y(o) *=! X(k) where k in o*N / (M + 1):(o + 1)*N / (M + 1) }"
    values, seed = np.arange(2.0, 9.0), np.array([0.5, -3.0])
    kernel = tcdsl.compile(tcdsl.grad(tcdsl.define(source).f), values, 2, seed, target=target)
    assert kernel(values, seed).tolist() == [1.5, 1, -15, -12, 0, 0, 0]


def test_a_rerun_on_threads_computes_its_own_offsets(target):
    """The quick sum is one chunk, and leaves the offset of W(0) where the workers of the rerun cannot see it."""
    source = """def f(float(N) X, float(M) W) -> (Y) {
      Y(i) +=! X(k) * W(i) * W(4611686018427387904*(k - k + 1)*4)
    }"""
    X, W = np.full(3000, 2.0**120, np.float32), np.arange(1, 101, dtype=np.float32) / 2**20
    kernel = tcdsl.compile(tcdsl.define(source).f, X, W, target=target)
    assert kernel(X, W).tolist() == [3000 * n * 2.0**80 for n in range(1, 101)]


def test_only_the_last_block_reads_the_last_tile_from_its_copy():
    """In any other block, that place lies outside the copy."""

    def plan(nest, _):
        tile = Tile(None, 1, {"j": 3}, tuple(source.expr for source in operands(nest, nest.value)))
        return replace(whole_plan(nest, tile), blocks={**nest.extents, "j": 6})

    function = tcdsl.define("def f(float(N, M) X) -> (Y) { Y(i, j) = X(i, j) + i }").f
    X = np.arange(17 * 286, dtype=np.float32).reshape(17, 286)
    kernel = compiled(function, X, recipe=Recipe(planner=plan))
    _, short_tile = kernel.emit("loops").rsplit(" if ", 1)
    assert "X'2[" in short_tile
    assert np.array_equal(kernel(X), X + np.arange(17)[:, None])


def test_an_update_may_read_its_own_truths_padded_with_an_integer(target):
    source = "def f(bool(N) X) -> (Y) { Y(i) = X(i)  Y(i) = (Y(i - 1) ?? 5) % 2 == 1 where i in 0:3 }"
    X = np.array([0, 1, 0, 0, 1, 1, 0, 1], bool)
    assert tcdsl.compile(tcdsl.define(source).f, X, target=target)(X).tolist() == [1, 0, 1, 0, 1, 1, 0, 1]


@pytest.mark.parametrize(
    "guard, counts",
    [
        ("40000*i <= k < 40000*i + 40000", [40000, 40000]),
        ("1000*i <= k < 80000 - 30000*i", [80000, 49000, 18000]),
        ("0 <= 2*k - 80001*i < 80001", [40001, 39999]),
    ],
)
def test_a_sum_is_long_even_if_only_the_first_elements_get_many_terms(guard, counts):
    source = f"def f(float(N) X) -> (float(500) Y) {{ Y(i) +=! X(k) where k in 0:N, if {guard} }}"
    X = np.full(80_000, 1025, np.float32)
    found = tcdsl.define(source).f(X)
    np.testing.assert_allclose(found, 1025 * np.pad(counts, (0, 500 - len(counts))), rtol=1e-6)


@pytest.mark.parametrize("p", [0, -1, 2])
def test_a_gradient_accepts_every_offset_that_its_def_does(p):
    """Solving for i would put p*j in the subscript of W, as if p were a stride."""
    source = "def f(double(9) X, double(5) W, int p) -> (Y) { Y +=! X(i - p) * W(i*j % 5) where i in 2:7, j in 0:3 }"
    W, expected = np.arange(1.0, 6.0), np.zeros(9)
    for i in range(2, 7):
        expected[i - p] = 0.5 * sum(W[i * j % 5] for j in range(3))
    assert tcdsl.grad(tcdsl.define(source).f, "X")(np.ones(9), W, p, 0.5).tolist() == expected.tolist()
