"""Compiled ranges from data: their values, their errors, and that the work is the ranges' total length."""

import itertools
import random
import re
import time

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import scipy.special

import tcdsl
from tcdsl.driver.recipe import Recipe
from tcdsl.schedule.cpu.blocking import plan_for
from tcdsl.schedule.cpu.plan import Tile
from tests.support.defs import as_tuple
from tests.support.defs import run as run_on
from tests.support.differences import check_gradient, check_tangent
from tests.support.guard_pages import Placed
from tests.support.ragged import FORMULAS, PROGRAM, arguments
from tests.support.recipes import compiled, following
from tests.support.sweeps import long, sweep
from tests.support.thresholds import low_thresholds

HUGE = 4_000_000_000_000_000_000


def some_of(names, variants, quick):
    """Every pair. Each quick name is quick with one variant, the first with the first and so on."""
    return sweep(itertools.product(names, variants), quick=zip(quick, itertools.cycle(variants)))


def assert_close(found, expected, tolerance=1e-5):
    for a, b in zip(as_tuple(found), as_tuple(expected), strict=True):
        scale = np.abs(b[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * scale)


def with_seeds(function, args, rng):
    results = run_on(function, *args, target="cpu")
    return [*args, *(rng.standard_normal(y.shape).astype(y.dtype) for y in results)]


def matrix(start, column, value):
    return scipy.sparse.csr_array((value.astype(np.float64), column, start), shape=(len(start) - 1,) * 2)


def rows(start, values):
    return [values[a:b].astype(np.float64) for a, b in itertools.pairwise(start)]


def attention(start, column, score, X):
    weights = [scipy.special.softmax(row) for row in rows(start, score) if len(row)]
    return matrix(start, column, np.concatenate(weights)) @ X


def padded_sum(length, X):
    return np.array([x[: max(n, 0)].sum(0, np.float64) for n, x in zip(length, X, strict=True)])


ORACLES = {
    "matvec": lambda start, column, value, x: matrix(start, column, value) @ x,
    "matmul": lambda start, column, value, X: matrix(start, column, value) @ X,
    "guarded_matmul": lambda start, column, value, X: matrix(start, column, value) @ X,
    "counted_matmul": lambda start, column, value, X: matrix(start, column, value) @ X,
    "transposed_matmul": lambda start, column, value, X: matrix(start, column, value).T @ X,
    "attention": attention,
    "segment_max": lambda start, V: np.array([row.max(0, initial=-np.inf) for row in rows(start, V)]),
    "segment_mean": lambda start, V: np.array([row.sum(0) / max(len(row), 1) for row in rows(start, V)]),
    "segment_product": lambda start, V: np.array([row.prod() for row in rows(start, 1 + V / 8)]),
    "segment_argmax": lambda start, V: np.array(
        [first + row.argmax() if len(row) else -1 for first, row in zip(start, rows(start, V), strict=False)]
    ),
    "segment_softmax": lambda start, V: np.concatenate([scipy.special.softmax(r) for r in rows(start, V) if len(r)]),
    "padded_guard": padded_sum,
    "padded_range": padded_sum,
}
DIFFERENTIABLE = [name for name in FORMULAS if name != "segment_argmax"]
OFFSETS = [name for name in DIFFERENTIABLE if not name.startswith("padded")]
SIZES = [(37, 400, 11), (3, 30_000, 1), (900, 2000, 70)]


@pytest.mark.parametrize(
    ("name", "sizes"), some_of(FORMULAS, SIZES, quick=["matvec", "segment_mean", "attention", "padded_guard"]), ids=str
)
def test_values_against_scipy(name, sizes, run):
    args = arguments(name, *sizes, np.random.default_rng(1))
    assert_close(run(PROGRAM[name], *args), ORACLES[name](*args), 1e-4)


@pytest.mark.parametrize("name", sweep(DIFFERENTIABLE, quick=["attention", "guarded_matmul"]))
def test_derivatives_against_differences(name):
    rng = np.random.default_rng(2)
    args = arguments(name, 5, 14, 2, rng, np.float64)
    check_gradient(PROGRAM[name], args, rng, order=2)
    check_tangent(PROGRAM[name], args, rng)


@pytest.mark.parametrize(
    ("name", "kind"),
    some_of(DIFFERENTIABLE, ["rising", "part", "shuffled"], quick=["counted_matmul", "segment_max", "matvec"]),
)
def test_compiled_gradients(name, kind, run):
    """Shuffled offsets give ranges that overlap and ranges that run backwards."""
    rng = np.random.default_rng(3)
    first, *rest = arguments(name, 23, 150, 9, rng)
    first = {"rising": first, "part": np.clip(first, 5, 100), "shuffled": rng.permutation(first)}[kind]
    backward, args = tcdsl.grad(PROGRAM[name]), with_seeds(PROGRAM[name], [first, *rest], rng)
    expected, eager = run_on(backward, *args), following(backward, Recipe(low_thresholds(random.Random(0))))
    assert_close(run(eager, *args), expected, 1e-4)


@pytest.mark.parametrize("width", [1, long(8), 32, long(300)])
def test_a_large_gradient_against_scipy(width):
    rng = np.random.default_rng(4)
    start, column, value, X, seed = args = with_seeds(
        PROGRAM.matmul, arguments("matmul", 3000, 40_000, width, rng), rng
    )
    row = np.repeat(np.arange(3000), np.diff(start))
    expected = (seed[row].astype(np.float64) * X[column]).sum(1), matrix(start, column, value).T @ seed
    assert_close(tcdsl.grad(PROGRAM.matmul)(*args), expected)


@pytest.mark.parametrize(("name", "order"), some_of(OFFSETS, [1, 2, 0], quick=["segment_softmax", "guarded_matmul"]))
def test_the_work_is_the_total_length(name, order):
    """The box of rows by entries has 10^10 points, which would take many seconds."""
    rng = np.random.default_rng(5)
    function, args = PROGRAM[name], arguments(name, 100_000, 100_000, 2, rng)
    for _ in range(order):
        function, args = tcdsl.grad(function), with_seeds(function, args, rng)
    kernel = tcdsl.compile(function, *args)
    begun = time.process_time()
    kernel(*args)
    assert time.process_time() - begun < 1


ROW = "e in Start(i):Start(i + 1)"


@pytest.mark.parametrize(
    "statement",
    [
        f"Y(i) +=! V(e) * V(g) where {ROW}, g in Start(i):e",
        "Y(i) +=! V(e) where if Column(e) < i && Start(i) <= e < Start(i + 1)",
        long(f"Y(i) +=! V(e) where {ROW}, if Column(e) < i"),
        long("Y(i) +=! V(k - j) ?? 1 where k in 0:Start(i + 1) - Start(i), j in 0:k"),
        long("Y(i) +=! V(Start(i) + k) * X(k) where k in 0:Start(i + 1) - Start(i)"),
        f"for i in 0:N {{ S +=! V(e) * Y(Column(e)) / 9 where {ROW}  Y(i) = X(i) - S }}",
    ],
)
def test_ranges_that_depend_on_one_another_keep_the_work_linear(statement):
    head = "def f(int(N + 1) Start, int(E) Column, float(E) V, float(N) X) -> (float(N) Y)"
    backward, rng = tcdsl.grad(tcdsl.define(f"{head} {{ {statement} }}").f), np.random.default_rng(13)
    for size in 9, 300_000:
        _, column, V, X = arguments("matvec", size, 3 * size, 1, rng)
        args = 3 * np.arange(size + 1, dtype=np.int32), column, V, X, X
        kernel, begun = tcdsl.compile(backward, *args), time.process_time()
        found = kernel(*args)
        assert time.process_time() - begun < 2 and kernel.workspace_bytes < 1 << 26
        if size == 9:
            assert_close(found, run_on(backward, *args))


def test_lanes_along_the_rows_read_no_length_past_the_last():
    """A tile may stick out of a packed copy, but not out of the lengths."""
    f = tcdsl.define("def f(uint8(N) L, double(T, N) X) -> (Y) { Y(i) max=! X(t, i) where if t < L(i) }").f

    def packing(nest, cpu):
        tile = Tile("i", 2, {"i": 4}, (nest.value,))
        return plan_for(nest, tile, cpu)

    rows = tcdsl.Dynamic(40)
    specs = tcdsl.Spec((rows,), "uint8"), tcdsl.Spec((5, rows), "float64")
    kernel = compiled(f, *specs, recipe=Recipe(planner=packing))
    L, X = Placed(np.uint8([1, 2, 3]), [1], at_end=True), np.arange(15.0).reshape(5, 3)
    assert kernel(L.array, X).tolist() == [0, 4, 8]


@pytest.mark.parametrize("name", ["padded_guard", "padded_range"])
def test_padding_is_not_visited(name):
    length, X = np.array([3, 0, -5, 7], np.int32), np.broadcast_to(np.float32([1, 2]), (4, 20_000_000_000, 2))
    kernel, begun = tcdsl.compile(PROGRAM[name], length, X), time.process_time()
    assert kernel(length, X).tolist() == [[3, 6], [0, 0], [0, 0], [7, 14]]
    assert time.process_time() - begun < 2


SUM = "def f({0}(N) Low, {0}(N) High, float(E) V) -> (float(N) Y) {{ Y(i) +=! {1} }}"
FORMS = [
    "V(e) where e in Low(i):High(i)",
    "V(e) where e in Low(i):High(i), if e % 2 == 0",
    "V(E - 1 - e) where e in Low(i):High(i)",
    "V(2*e) where e in Low(i):High(i)",
    "V(e) * V(k) where e in Low(i):High(i), k in e:High(i)",
]


@pytest.mark.parametrize(
    ("type", "form"), some_of(["int64", "uint32", "int32", "uint64", "int8"], FORMS, quick=["int64", "uint32"])
)
def test_odd_offsets_are_empty_or_out_of_bounds(type, form, run):
    f, V, info = tcdsl.define(SUM.format(type, form)).f, np.float32([1, 2, 4, 8, 16]), np.iinfo(type)
    empty = [(3, 1), (info.max, info.min), (info.max, info.max), (info.min, info.min), (info.max, 2), (0, 2)]
    largest = min(info.max, 2**63 - 1)  # a larger bound counts as this
    wrong = [(0, info.max), (info.min, info.max), (largest - 2, largest), (2, 7)]
    wrong += [(-2, 2), (info.min, 0), (info.min + 9, info.min + 11)] if info.min else []
    for function, seeds in (f, []), (tcdsl.grad(f), [np.arange(1, 7, dtype=np.float32)]):
        low, high = np.array(empty, type).T.copy()
        assert_close(run(function, low, high, V, *seeds), run_on(function, low, high, V, *seeds))
        for low[4], high[4] in wrong:
            with pytest.raises(tcdsl.BoundsError, match="i=4"):
                run(function, low, high, V, *seeds)


def test_a_guard_never_fails_where_a_range_would(run):
    f = tcdsl.define(SUM.format("int64", "V(e) where if Low(i) <= e < High(i)")).f
    low, high, V = np.array([-HUGE, 1, HUGE, -(2**63)]), np.array([2, HUGE, -HUGE, 2**63 - 1]), np.float32([1, 2, 4])
    assert run(f, low, high, V).tolist() == [3, 6, 0, 7]
    assert run(tcdsl.grad(f), low, high, V, np.float32([1, 10, 100, 1000])).tolist() == [1001, 1011, 1010]


@pytest.mark.parametrize("entries", [long(60), 600, 60_000])
def test_only_the_entries_in_a_range_are_checked(entries, run):
    start, column, value, x = arguments("matvec", 40, entries, 1, np.random.default_rng(6))
    start = np.clip(start, 2, entries - 2)
    expected = run(PROGRAM.matvec, start, column, value, x)
    column[[1, -2]] = -1, 40
    np.testing.assert_array_equal(run(PROGRAM.matvec, start, column, value, x), expected)
    column[[30, 50]] = 40, -1
    row = np.searchsorted(start, 30, side="right") - 1
    with pytest.raises(tcdsl.BoundsError, match=f"at i={row}, e=30 the subscript is 40"):
        run(PROGRAM.matvec, start, column, value, x)


def test_long_sums_keep_their_precision():
    """Added one by one in float32, a million tenths are 1% out. That goes for rows, columns and overlaps."""
    count = 1_000_000
    tenths, zeros = np.full(count, 0.1, np.float32), np.zeros(count, np.int32)
    assert_close(PROGRAM.matvec([0, count], zeros, tenths, [1]), np.array([count / 10]))
    start = np.arange(count + 1, dtype=np.int32)
    assert_close(tcdsl.grad(PROGRAM.matvec)(start, zeros, tenths, tenths, tenths)[1][:2], np.array([count / 100, 0]))
    found = tcdsl.grad(PROGRAM.matvec)(start % 2, zeros, tenths, tenths, tenths)
    assert_close((found[0][:2], found[1][:2]), (np.array([count / 200, 0]),) * 2)


def test_disjoint_rows_are_shared_out():
    rng = np.random.default_rng(12)
    args = with_seeds(PROGRAM.matvec, arguments("matvec", 9000, 100_000, 1, rng), rng)
    text = tcdsl.compile(tcdsl.grad(PROGRAM.matvec, wrt="Value"), *args).emit("nests")
    assert "for i in 0:9000, e in 0:100000:" in text and "for i in 0:9000 in order" in text


@pytest.mark.parametrize("kind", ["rising", "shuffled"])
def test_a_softmax_gradient_shares_its_inner_sums(kind):
    rng = np.random.default_rng(14)
    start, *rest = with_seeds(PROGRAM.attention, arguments("attention", 40, 5000, 16, rng), rng)
    args, backward = [rng.permutation(start) if kind == "shuffled" else start, *rest], tcdsl.grad(PROGRAM.attention)
    kernel = tcdsl.compile(backward, *args)
    assert re.search(r"sum for e in 0:5000 if .* of d_Value'\d+\(e\)\n", kernel.emit("nests"))
    assert_close(kernel(*args), run_on(backward, *args), 1e-4)


def test_a_wide_scatter_is_cut_for_two_threads():
    specs = [tcdsl.Spec(shape, type) for shape, type in [(50_001, "int32"), (600_000, "int32"), (600_000, "float32")]]
    kernel = tcdsl.compile(PROGRAM.transposed_matmul, *specs, tcdsl.Spec((50_000, 64), "float32"), target="cpu:haswell")
    assert "tile d:32; 2 chunks" in kernel.explain()


def test_checks_with_different_paths_share_their_guard():
    f = tcdsl.define("""def f(int(N + 1) Start, int(E) P, int(E) Q, float(N) X) -> (float(N) Y) {
      Y(i) +=! X(P(e)) + (P(e) > 0 ? X(Q(e)) : 0) where if Start(i) <= e < Start(i + 1)
    }""").f
    start, X = np.arange(200_001, dtype=np.int32), np.ones(200_000, np.float32)
    P, Q = start[:-1], np.where(start[:-1] < 199_999, 0, -1).astype(np.int32)
    kernel, begun = tcdsl.compile(f, start, P, Q, X), time.process_time()
    with pytest.raises(tcdsl.BoundsError, match="i=199999, e=199999"):
        kernel(start, P, Q, X)
    assert time.process_time() - begun < 2


def test_ranges_inside_ranges(run):
    f = tcdsl.define("""def f(int(N + 1) Start, int(E) Column, float(E) Value, float(N) X) -> (float(N) Y) {
      Y(i) +=! Value(e) * Value(k) * X(Column(k))
        where e in Start(i):Start(i + 1), k in Start(Column(e)):Start(Column(e) + 1)
    }""").f
    start, column, value, x = args = arguments("matvec", 50, 200, 1, np.random.default_rng(7))
    A = matrix(start, column, value)
    assert_close(run(f, *args), A @ (A @ x))
    assert_close(run(tcdsl.grad(f, wrt="X"), *args, x), A.T @ (A.T @ x))


@pytest.mark.parametrize("size", [long(30), 200_000])
def test_a_sparse_triangular_solve(size):
    rng = np.random.default_rng(8)
    start, _, value, b = arguments("matvec", size - 1, 3 * size, 1, rng)
    start, b = np.insert(start, 0, 0), np.append(b, np.float32(1))
    row = np.repeat(np.arange(size), np.diff(start))
    column, value = rng.integers(0, row).astype(np.int32), value / np.diff(start)[row].astype(np.float32) / 4
    lower = matrix(start, column, value) + scipy.sparse.eye_array(size)
    begun = time.process_time()
    found = PROGRAM.solve(start, column, value, b)
    assert time.process_time() - begun < 5
    assert_close(found, scipy.sparse.linalg.spsolve_triangular(lower.tocsr(), b))


def test_page_rank():
    start, column, value, _ = arguments("matvec", 300, 3000, 1, np.random.default_rng(9))
    value, rank = np.abs(value) / 10, np.full(300, 1 / 300)
    for _ in range(7):
        rank = 0.85 * (matrix(start, column, value) @ rank) + 0.15 / 300
    np.testing.assert_allclose(PROGRAM.page_rank(start, column, value, 7), rank, rtol=1e-5)


def test_a_masked_recurrence():
    rng = np.random.default_rng(10)
    length, X, W = np.int32([0, 9, 4, -1, 50]), rng.normal(size=(5, 9, 6)), rng.normal(size=(6, 6))
    expected = np.zeros((5, 6))
    for state, x, count in zip(expected, X, length, strict=True):
        for step in x[: max(count, 0)]:
            state[:] = np.tanh(W @ state + step)
    assert_close(PROGRAM.masked_rnn(length, X, W), expected)


@pytest.mark.parametrize("name", sweep(DIFFERENTIABLE, quick=["matvec"]))
def test_run_time_sizes(name):
    rng, function = np.random.default_rng(11), PROGRAM[name]
    for each, extend in (function, lambda args: args), (tcdsl.grad(function), lambda a: with_seeds(function, a, rng)):
        typical = extend(arguments(name, 500, 6000, 8, rng))
        symbols = {size: tcdsl.Dynamic(size) for x in typical for size in x.shape if size != 8}
        kernel = tcdsl.compile(each, *(tcdsl.Spec([symbols.get(n, n) for n in x.shape], x.dtype) for x in typical))
        for sizes in (1, 0), (60, 500), (2, 300):
            args = extend(arguments(name, *sizes, 8, rng))
            assert_close(kernel(*args), run_on(each, *args), 1e-4)


@pytest.mark.parametrize("offsets", [[0, 4], [-1, 2]])
def test_an_error_names_the_tensor_of_offsets(offsets):
    text = "def f(int(N + 1) Start, float(E) V) -> (float(N) Y) { Y(i) +=! V(e) where e in Start(i):Start(i + 1) }"
    with pytest.raises(tcdsl.BoundsError, match="help: check the values of Start"):
        tcdsl.define(text).f(offsets, [1, 2, 3])
