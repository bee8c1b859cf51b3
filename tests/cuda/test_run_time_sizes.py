"""Each kind of GPU schedule with run-time sizes: one kernel at many sizes, against NumPy and the interpreter."""

import numpy as np
import pytest

import tcdsl
from tcdsl import Dynamic, Spec
from tcdsl.arith.extents import typical
from tcdsl.driver.recipe import Recipe
from tcdsl.runtime.cuda.nvrtc import compile_cuda
from tcdsl.support.thresholds import Thresholds
from tests.support import defs
from tests.support.defs import as_tuple
from tests.support.paths import ROOT
from tests.support.random_sizes import declared
from tests.support.recipes import following, prepared
from tests.support.sweeps import sweep

WORKLOADS = tcdsl.load(ROOT / "benchmarks" / "workloads.tc")
FORMULAS = tcdsl.define("""
def scale(num(N) X) -> (Y) { Y(i) = 2 * X(i) + 1 }
def bias(num(N, D) X, num(D) B) -> (Y) { Y(n, d) = X(n, d) + B(d) }
def shifted(num(B, N, D) X) -> (num(B, N, D) Y) { Y(b, n, d) = X(b, n, d) - (X(b, n, d + 1) ?? 3) * b }
def transposing(num(N, M) X) -> (Y) { Y(i, j) = X(j, i) }
def total(num(N) X) -> (S) { S +=! X(i) }
def rows(num(N, D) X) -> (S) { S(n) +=! X(n, d) }
def columns(num(N, D) X) -> (S) { S(d) +=! X(n, d) }
def channels(num(N, C, S) X) -> (Y) { Y(c) +=! X(n, c, s) }
def normalise(num(N, D) X) -> (Y) { S(n) +=! X(n, d)  Y(n, d) = X(n, d) / S(n) }
def three_rows(num(A, B, D) X) -> (Y) { S(a, b) +=! X(a, b, d)  Y(a, b, d) = X(a, b, d) - S(a, b) * (a + 2*b) }
def nearest(num(N, D) X, num(M, D) Y) -> (A) { S(n, m) +=! abs(X(n, d) - Y(m, d))  A(n) +=! exp(-S(n, m)) }
def matmul(num(M, K) A, num(K, N) B) -> (C) { C(i, j) +=! A(i, k) * B(k, j) }
def batched(num(G, M, K) A, num(G, N, K) B) -> (C) { C(g, i, j) +=! A(g, i, k) * B(g, j, k) }
def steps(num(N) X, num(M) Z) -> (num(N) Y) { Y(i) +=! X(k) where if M*k <= i - 1 <= M*(k + 2) }
def bins(num(N) X, int64(N) P) -> (num(4) H) { H(P(i)) +=! X(i) }
def lookup(num(V, D) T, int64(N) P) -> (Y) { Y(n, d) = T(P(n), d) }
""")
CONV, SOFTMAX = tcdsl.library("conv").conv2d, tcdsl.library("softmax").softmax

# A letter is a run-time size. Each has its typical value first, and then the values at which it runs.
MAPS_AND_SUMS = {
    "scale": (FORMULAS.scale, ["n"], {"n": [4096, 0, 1, 15, 16, 1029]}),
    "bias": (FORMULAS.bias, [("n", 24), (24,)], {"n": [64, 0, 1, 67, 300]}),
    "bias of any width": (FORMULAS.bias, ["nd", "d"], {"n": [64, 0, 5, 33, 70], "d": [64, 3, 0, 16, 37]}),
    "shifted": (FORMULAS.shifted, [(3, "n", 8)], {"n": [40, 0, 1, 7, 65]}),
    "transposing": (FORMULAS.transposing, ["nm"], {"n": [64, 0, 1, 32, 45], "m": [64, 5, 70, 33, 1]}),
    "long rows": (FORMULAS.rows, [(3, "d")], {"d": [100_000, 0, 1, 257, 9001]}),
    "rows that grow": (FORMULAS.rows, ["nd"], {"n": [4, 0, 3, 2, 3, 70], "d": [128, 9, 0, 100, 30_001, 5000]}),
    "few long rows": (FORMULAS.rows, [("n", 20_000)], {"n": [2, 0, 1, 3, 50]}),
    "columns": (FORMULAS.columns, [("n", 72)], {"n": [1024, 0, 1, 33, 1100]}),
    "channels": (FORMULAS.channels, [("n", 5, "s")], {"n": [8, 0, 3, 1, 9], "s": [196, 4, 0, 700, 31]}),
    "softmax": (SOFTMAX, [("n", 100, 1)], {"n": [256, 0, 1, 5, 6, 37]}),
    "softmax of any width": (SOFTMAX, [("n", "d", 1)], {"n": [256, 0, 3, 9, 2], "d": [128, 5, 1, 33, 1500]}),
    "layer norm": (WORKLOADS.layer_norm, [("n", 768), (768,), (768,)], {"n": [128, 0, 1, 5]}),
    "three rows": (FORMULAS.three_rows, [("a", 25, 20)], {"a": [700, 0, 1, 2, 7]}),
    "nearest": (FORMULAS.nearest, [("n", 5), ("m", 5)], {"n": [128, 0, 2, 9, 2], "m": [128, 3, 0, 70, 9000]}),
    "steps": (FORMULAS.steps, ["n", "m"], {"n": [128, 0, 9, 9, 70], "m": [4, 2, 0, 1, 11]}),
    "window attention": (WORKLOADS.window_attention, [*[(2, "t", 8)] * 3, 12], {"t": [128, 0, 1, 11, 40]}),
}
IMAGES = {"n": [8, 0, 1, 3], "h": [28, 4, 1, 9], "w": [28, 4, 6, 7]}
CONTRACTIONS = {
    "rows": (FORMULAS.matmul, [("m", 64), (64, 72)], {"m": [128, 0, 1, 63, 300]}),
    "columns": (FORMULAS.matmul, [(40, 32), (32, "n")], {"n": [128, 0, 1, 64, 131]}),
    "depth": (FORMULAS.matmul, [(24, "k"), ("k", 20)], {"k": [128, 0, 1, 17, 8200]}),
    "all": (FORMULAS.matmul, ["mk", "kn"], {"m": [64, 0, 5, 70, 33], "k": [999, 3, 0, 45, 1], "n": [64, 9, 7, 41, 1]}),
    "batch": (FORMULAS.batched, [("g", "t", 16), ("g", "t", 16)], {"g": [8, 0, 1, 3], "t": [128, 3, 70, 17]}),
    "triangle": (WORKLOADS.lower_matmul, ["nn", "nn"], {"n": [256, 0, 1, 70]}),
    "distances": (
        WORKLOADS.l1_distances,
        ["nd", "md"],
        {"n": [99, 0, 9, 40], "m": [99, 2, 70, 5], "d": [64, 2, 19, 0]},
    ),
    "images": (CONV, [("n", 16, 9, 8), (24, 16, 3, 3), 1, 1, 1], {"n": [8, 0, 1, 3]}),
    "any image": (CONV, [("n", 16, "h", "w"), (24, 16, 3, 3), 2, 1, 1], IMAGES),
}
QUICK = [(name, 16) for name in ("scale", "shifted", "transposing", "softmax of any width", "nearest", "steps")]
QUICK += [("rows that grow", None)]


def sized(arguments, sizes, make):
    return [x if isinstance(x, int) else make([sizes.get(size, size) for size in x]) for x in arguments]


def specs_of(arguments, values, dtype="float32"):
    sizes = {name: Dynamic(first) for name, (first, *_) in values.items()}
    return sized(arguments, sizes, lambda shape: Spec(shape, dtype))


def with_seeds(function, specs, dtype):
    """The arguments of the gradient."""
    call = prepared(function, *specs, target="cuda")
    shapes = [call.extents[output.name] for output in call.outputs]
    return [*specs, *(Spec([n if isinstance(n, int) else Dynamic() for n in shape], dtype) for shape in shapes)]


def assert_matches(run, function, arguments, signature):
    expected = defs.run(function, *arguments, target="reference")
    for a, e in zip(as_tuple(run(function, *arguments, declared=signature)), expected, strict=True):
        assert a.shape == e.shape
        ulp = 2**-10 if e.dtype == np.float16 else 0  # which may round either way
        np.testing.assert_allclose(a, e, rtol=ulp, atol=1e-5 * max(1, float(np.abs(e).max(initial=0))))
    return expected


def check_at_all_sizes(run, function, arguments, values, dtype="float32", with_gradient=False):
    rng, specs = np.random.default_rng(0), specs_of(arguments, values, dtype)
    signature, gradient = declared(function, *specs), tcdsl.grad(function)
    for row in list(zip(*values.values(), strict=True))[1:]:
        given = sized(arguments, dict(zip(values, row, strict=True)), lambda s: rng.standard_normal(s).astype(dtype))
        outputs = assert_matches(run, function, given, signature)
        if with_gradient:
            seeds = [rng.standard_normal(y.shape).astype(dtype) for y in outputs]
            assert_matches(run, gradient, [*given, *seeds], declared(gradient, *with_seeds(function, specs, dtype)))


@pytest.mark.parametrize("name, threads", sweep([(name, n) for name in MAPS_AND_SUMS for n in (16, None)], QUICK))
def test_maps_and_sums(name, threads, run):
    """With few threads, small shapes get the tiles that large ones do on a real GPU."""
    function, arguments, values = MAPS_AND_SUMS[name]
    function = following(function, Recipe(Thresholds(gpu_threads=threads)))
    check_at_all_sizes(run, function, arguments, values, with_gradient=(name, threads) not in QUICK)


EACH_TYPE = [(name, "float32") for name in CONTRACTIONS]
EACH_TYPE += [(name, "float16") for name in CONTRACTIONS if name not in ("triangle", "distances")]


@pytest.mark.parametrize(
    "name, dtype", sweep(EACH_TYPE, [("depth", "float32"), ("all", "float16"), ("any image", "float32")])
)
def test_contractions(name, dtype, run):
    function, arguments, values = CONTRACTIONS[name]
    account = tcdsl.compile(function, *specs_of(arguments, values, dtype), target="cuda").explain()
    assert "a matrix product" in account
    assert ("tensor cores" in account) == (dtype == "float16")
    check_at_all_sizes(run, function, arguments, values, dtype)


@pytest.mark.parametrize("name", sweep(["batch", "triangle", "distances", "images", "any image"], []))
def test_gradients_of_contractions(name, run):
    check_at_all_sizes(run, *CONTRACTIONS[name], with_gradient=True)


@pytest.mark.parametrize("name, dtype", sweep(EACH_TYPE, [("all", "float32")]))
def test_contractions_do_not_spill(nvrtc, name, dtype):
    function, arguments, values = CONTRACTIONS[name]
    large = {size: [8 * first] for size, (first, *_) in values.items()}
    kernel = tcdsl.compile(function, *specs_of(arguments, large, dtype), target="cuda:sm_80")
    assert {used.spill_bytes for used in compile_cuda(kernel.emit("cuda"), 80).usage.values()} == {0}


@pytest.mark.parametrize("name, shape", [("total", [2**20]), ("columns", [2**18, 2]), ("normalise", [1, 2**18])])
def test_a_sum_far_longer_than_typical_keeps_its_precision(name, shape, run):
    """One accumulator for each thread would be off by 1e-4 or more."""
    x, function = np.full(shape, 0.1, np.float32), FORMULAS[name]
    signature = declared(function, Spec([Dynamic(4) for _ in shape], "float32"))
    expected = 1 / max(shape) if name == "normalise" else max(shape) * float(np.float32(0.1))
    np.testing.assert_allclose(run(function, x, declared=signature), expected, rtol=1e-5)


def test_a_product_far_deeper_than_typical_keeps_its_precision(run):
    a, b = np.full((4, 40_000), 0.1, np.float32), np.ones((40_000, 8), np.float32)
    specs = Spec((4, Dynamic(128)), "float32"), Spec((Dynamic(128), 8), "float32")
    assert "a matrix product" in tcdsl.compile(FORMULAS.matmul, *specs, target="cuda").explain()
    result = run(FORMULAS.matmul, a, b, declared=declared(FORMULAS.matmul, *specs))
    np.testing.assert_allclose(result, 4000, rtol=1e-4)  # one accumulator is 4e-4 off


def test_a_scatter_is_widened_only_at_the_sizes_where_it_is_long(run):
    specs = Spec((Dynamic(128),), "float32"), Spec((Dynamic(128),), "int64")
    for size in (0, 8, 8192, 100_000):
        x, places = np.full(size, 0.1, np.float32), np.arange(size) % 4
        result = run(FORMULAS.bins, x, places, declared=declared(FORMULAS.bins, *specs))
        np.testing.assert_allclose(result, size / 40, rtol=1e-6 if size > 8192 else 1e-4)
    entries = prepared(FORMULAS.bins, *specs, target="cuda").module().entries
    assert sum(bool(typical(entry.grid[0])) for entry in entries if not entry.is_reproducible) == 1


def test_a_size_may_have_any_name(run, nvrtc):
    sizes = ["block", "threadIdx", "NAN", "size"]
    function = defs.last_def(f"def f(float({', '.join(sizes)}) X) -> (Y) {{ Y(j, l) +=! X(i, j, k, l) * NAN }}")
    x, spec = np.ones((2, 3, 4, 5), np.float32), Spec([Dynamic(8) for _ in sizes], "float32")
    assert np.array_equal(run(function, x, declared=declared(function, spec)), np.full((3, 5), 32))
    assert tcdsl.compile(function, spec, target="cuda").emit("ptx")


def test_offsets_beyond_32_bits(run):
    memory = np.zeros(2**31 + 2**20, np.int8)
    view = np.lib.stride_tricks.as_strided(memory, (3, 40), (2**30 + 16, 1))
    view[...] = np.random.default_rng(0).integers(-9, 9, view.shape)
    function = defs.last_def("def f(int8(N, D) X) -> (Y) { Y(d) +=! int(X(n, d)) * n }")
    signature = declared(function, Spec((Dynamic(4), Dynamic(64)), "int8"))
    np.testing.assert_array_equal(run(function, view, declared=signature), np.arange(3) @ view)


def test_a_failed_check_gives_the_error_of_exact_sizes(run):
    table, places = np.ones((5, 8), np.float32), np.array([4, 0, 5, 9])
    signature = declared(FORMULAS.lookup, Spec((Dynamic(), 8), "float32"), Spec((Dynamic(),), "int64"))
    with pytest.raises(tcdsl.BoundsError) as exact:
        FORMULAS.lookup(table, places, options={"dynamic": False})
    with pytest.raises(tcdsl.BoundsError) as raised:
        run(FORMULAS.lookup, table, places, declared=signature)
    assert str(raised.value) == str(exact.value)


def test_vectors_are_only_as_wide_as_every_size_allows():
    def account(shape):
        specs = Spec(shape, "float32"), Spec(shape[1:], "float32")
        return tcdsl.compile(FORMULAS.bias, *specs, target="cuda").explain()

    assert "vector accesses to B, X and Y" in account((Dynamic(4096), 768))
    assert "vector accesses" not in account((4096, Dynamic(768)))


def test_a_sum_that_outgrows_its_typical_length_gets_more_blocks():
    call = prepared(FORMULAS.total, Spec((Dynamic(128),), "float32"), target="cuda")
    first, merge = (entry.grid[0] for entry in call.module().entries)
    assert [first.typical, merge.typical] == [1, 0]
    assert [first.at(lambda _: 10**8), merge.at(lambda _: 10**8)] == [1024, 1]


def test_a_temporary_of_all_pairs_is_never_stored():
    specs = [Spec((Dynamic(20_000), 5), "float32") for _ in range(2)]
    assert tcdsl.compile(FORMULAS.nearest, *specs, target="cuda").workspace_bytes < 20_000**2 / 100
