"""Each kind of GPU schedule, on ragged shapes and on aligned ones, against the reference interpreter."""

import itertools

import numpy as np
import pytest

import tcdsl
from tcdsl.driver.recipe import Recipe
from tcdsl.support.thresholds import Thresholds
from tests.support import defs
from tests.support.defs import as_tuple, last_def
from tests.support.paths import ROOT
from tests.support.recipes import following
from tests.support.sweeps import sweep

WORKLOADS = tcdsl.load(ROOT / "benchmarks" / "workloads.tc")
FORMULAS = tcdsl.define("""
def transposing(num(B, N, M) X, num(B, M, N) Z) -> (Y) { Y(b, i, j) = X(b, i, j) + 2 * (Z(b, j - 1, i) ?? 3) }
def rows(num(N, D) X) -> (S, Top) { S(n) +=! X(n, d)  Top(n) max=! X(n, d) }
def columns(num(N, D) X) -> (S) { S(d) +=! X(n, d) * X(n, d) }
def channels(num(N, C, S) X) -> (Y) { Y(c) +=! X(n, c, s) }
def total(num(N) X) -> (S) { S +=! X(i) }
def prefix(num(B, N) X) -> (num(B, N) Y) { Y(b, i) +=! X(b, j) where if j <= i }
def depthwise(num(N, C, H, W) X, num(C, 3, 3) K, int s) -> (num(N, C, H / s, W / s) Y) {
  Y(n, c, h, w) +=! (X(n, c, s*h + i - 1, s*w + j - 1) ?? 0) * K(c, i, j)
}
def squares(num(B, N) X) -> (num(B, N*N) Y) { Y(b, i*j) +=! X(b, i) * X(b, j) }
""")
POOL, ADAPTIVE = tcdsl.library("pool"), tcdsl.library("adaptive_pool")

# A tuple is the shape of an array, and a number a scalar.
CALLS = {
    "transposing": (FORMULAS.transposing, (2, 37, 45), (2, 45, 37)),
    "short rows": (FORMULAS.rows, (75, 12)),
    "long rows": (FORMULAS.rows, (3, 9001)),
    "columns": (FORMULAS.columns, (1100, 72)),
    "few columns": (FORMULAS.columns, (9000, 3)),
    "channels": (FORMULAS.channels, (9, 5, 196)),
    "prefix": (FORMULAS.prefix, (3, 140)),
    "depthwise": (FORMULAS.depthwise, (2, 3, 12, 16), (3, 3, 3), 1),
    "strided depthwise": (FORMULAS.depthwise, (2, 3, 14, 24), (3, 3, 3), 2),
    "ordered scatter": (FORMULAS.squares, (40, 9)),
    "max pool": (POOL.max_pool, (2, 3, 1, 13, 16), 1, 7, 8, 1, 3, 3, 1, 2, 2, 0, 1, 1, 1, 1, 1),
    "average pool": (POOL.avg_pool, (2, 3, 5, 9, 11), 3, 5, 4, 2, 3, 4, 2, 2, 3, 1, 1, 1, 0, 0),
    "adaptive average pool": (ADAPTIVE.adaptive_avg_pool, (2, 3, 1, 23, 17), 1, 5, 4),
    "adaptive max pool": (ADAPTIVE.adaptive_max_pool, (2, 3, 1, 23, 17), 1, 5, 4),
    "softmax": (tcdsl.library("softmax").softmax, (37, 100, 1)),
    "softmax of a middle axis": (tcdsl.library("softmax").log_softmax, (3, 21, 70)),
    "group norm": (tcdsl.library("norm").group_norm, (3, 2, 5, 132), (2, 5), (2, 5), 1e-5),
    "layer norm": (WORKLOADS.layer_norm, (5, 1100), (1100,), (1100,)),
    "gaussian sum": (WORKLOADS.gaussian_sum, (36, 3), (200, 3), (200,)),
    "dilation": (WORKLOADS.dilation, (2, 2, 12, 16), (2, 5, 5)),
    "cost volume": (WORKLOADS.cost_volume, (2, 6, 5, 12), (2, 6, 5, 12), 2),
    "window attention": (WORKLOADS.window_attention, (2, 40, 8), (2, 40, 8), (2, 40, 8), 12),
}
GPUS = ["large GPU", "tiny GPU"]
QUICK = [
    *(
        (name, "tiny GPU")
        for name in CALLS
        if name not in ("adaptive max pool", "dilation", "cost volume", "window attention")
    ),
    *((name, "large GPU") for name in ("short rows", "long rows", "columns", "softmax")),
]


def assert_matches(run, function, arguments):
    expected, actual = defs.run(function, *arguments), as_tuple(run(function, *arguments))
    for a, e in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, e, rtol=0, atol=1e-5 * np.abs(e).max())
    return expected


def on_a_gpu_with(function, **thresholds):
    return following(function, Recipe(Thresholds(**thresholds)))


@pytest.mark.parametrize("name, size", sweep(itertools.product(CALLS, GPUS), quick=QUICK))
def test_a_formula_and_its_gradient(name, size, run):
    """On a tiny GPU, small shapes get the tiles that large ones do on a real one."""
    rng = np.random.default_rng(0)
    function, *given = CALLS[name]
    function = on_a_gpu_with(function, gpu_threads=16) if size == "tiny GPU" else function
    arguments = [rng.standard_normal(x, np.float32) if isinstance(x, tuple) else x for x in given]
    seeds = [rng.standard_normal(y.shape, np.float32) for y in assert_matches(run, function, arguments)]
    assert_matches(run, tcdsl.grad(function), [*arguments, *seeds])


@pytest.mark.parametrize("name", ["depthwise", "columns", "layer norm"])
def test_arrays_that_are_not_aligned(name, run):
    rng = np.random.default_rng(0)
    function, *given = CALLS[name]
    shifted = [rng.standard_normal(np.prod(x) + 1, np.float32)[1:].reshape(x) if x != 1 else x for x in given]
    assert_matches(run, function, shifted)


def test_a_long_sum_keeps_its_precision(run):
    """As many terms for each thread that the GPU can run as 10^8 are on a real one."""
    x = np.full(2**20, 0.1, np.float32)
    assert run(on_a_gpu_with(FORMULAS.total, gpu_threads=256), x) == pytest.approx(x.sum(dtype=np.float64), rel=1e-5)


def test_offsets_beyond_32_bits(run):
    memory = np.zeros(2**31 + 2**20, np.int8)
    view = np.lib.stride_tricks.as_strided(memory, (3, 40), (2**30 + 16, 1))
    view[...] = np.random.default_rng(0).integers(-9, 9, view.shape)
    function = last_def("def f(int8(N, D) X) -> (Y) { Y(d) +=! int(X(n, d)) * n }")
    np.testing.assert_array_equal(run(function, view), np.arange(3) @ view)


@pytest.mark.parametrize("columns", [1200, 1201])
@pytest.mark.parametrize("reduction", ["+=!", "max=!"])
def test_rows_that_outgrow_shared_memory_go_in_pieces(reduction, columns, run):
    function = last_def(f"""def f(float(N, D) X, float(M, D) Y, float(M) B) -> (A) {{
      S(n, m) +=! abs(X(n, d) - Y(m, d))
      A(n) {reduction} exp(-S(n, m)) * B(m)
    }}""")
    function = on_a_gpu_with(function, group_cache_bytes=4096)
    rng = np.random.default_rng(1)
    arguments = [rng.random(shape, np.float32) for shape in [(40, 5), (columns, 5), columns]]
    assert tcdsl.compile(function, *arguments, target="cuda").workspace_bytes < 40 * columns / 10
    assert_matches(run, function, arguments)


def test_blocks_beyond_the_limit_of_a_grid_take_turns(run):
    function = on_a_gpu_with(WORKLOADS.layer_norm, gpu_max_blocks=3)
    rng = np.random.default_rng(1)
    assert_matches(run, function, [rng.standard_normal(x, np.float32) for x in [(8, 600), (600,), (600,)]])


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("Y(i, j) = 2 * X(i, j) + j", (1, 1009)),
        ("Y(i, j) = X(i, j) - (X(i, j + 1) ?? 3) + (X(i, j - 3) ?? 0)", (1, 1013)),
        ("Y(i, j) = X(i, j) * X(0, j) + i", (67, 131)),
        ("Y(i, j) +=! X(i, j - k) * k where k in 0:3, if j >= k", (1, 1031)),
    ],
)
@pytest.mark.parametrize("type", ["float32", "int16"])
def test_prime_extents_run_as_a_tiled_bulk_and_a_rest(body, shape, type, run):
    function = on_a_gpu_with(last_def(f"def f({type}(N, M) X) -> (float(N, M) Y) {{ {body} }}"), gpu_threads=16)
    x = np.random.default_rng(0).integers(-99, 99, shape).astype(type)
    assert tcdsl.compile(function, x, target="cuda").emit("cuda").count("__global__") == 2
    assert_matches(run, function, [x])


def test_a_merge_of_many_shares_is_split_in_its_turn(run):
    source = "def f(float(N) X) -> (float(40) Y) { Y(i) +=! X(k) where k in 0:N, if 1000*i <= k < N - 30000*i }"
    function, x = last_def(source), np.full(80_000, 3, np.float32)
    assert tcdsl.compile(function, x, target="cuda").emit("cuda").count("__global__") == 3
    assert run(function, x).tolist() == [240_000, 147_000, 54_000, *[0] * 37]


def test_a_group_takes_the_rows_that_its_blocks_leave_over(run):
    """Blocks of two along `a` leave the seventh, so `b` must not be cut as well."""
    source = "def f(float(A, B, D) X) -> (Y) { S(a, b) +=! X(a, b, d)  Y(a, b, d) = X(a, b, d) - S(a, b) }"
    assert_matches(run, last_def(source), [np.random.default_rng(0).standard_normal((7, 25, 20), np.float32)])


def test_a_team_reads_its_target_before_that_is_updated(run):
    body = "Y(n) +=! X(n, d)  Y(n) += max(X(n, d), Y(n)) where n in 1:N"
    function = last_def(f"def f(float(N, D) X) -> (Y) {{ {body} }}")
    assert_matches(run, function, [np.random.default_rng(0).standard_normal((5, 64), np.float32)])
