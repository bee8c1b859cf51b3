"""Under fast precision, windows of three taps use Winograd's algorithm. PyTorch in float64 gives the right answers."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

import tcdsl
from tcdsl.driver.recipe import Recipe
from tcdsl.lower.algorithms.winograd import choice, rewrite
from tcdsl.support.thresholds import Thresholds
from tests.support.guard_pages import Placed, random_strides
from tests.support.other_cpus import run_under_qemu, stand_in_for_other_cpus
from tests.support.recipes import compiled, following, prepared
from tests.support.sweeps import crossed, sweep

FAST = {"precision": "fast"}
ALWAYS = Recipe(Thresholds(winograd_min_gain=0))
LIBRARY = tcdsl.library("conv")
PASSES = ("forward", "I", "W")
CPUS = ("skylake-avx512", "x86-64-v2", "neoverse-n1")

PROGRAM = tcdsl.define("""
def guarded(float(N, H, X, C) I, float(3, 3, C, M) W, float(M) B) -> (float(N, H, X, M) O) {
  S(n, y, x, m) +=! I(n, y + i - 1, x + j - 1, c) * W(i, j, c, m)
      where y in 0:H, x in 0:X, if 0 <= y + i - 1 < H && 0 <= x + j - 1 < X
  O(n, y, x, m) = max(S(n, y, x, m) + B(m), 0)
}
def flipped(float(N, H, X, C) I, float(3, 3, C, M) W, float(M) B) -> (float(N, H, X, M) O) {
  O(n, y, x, m) +=! W(i, j, c, m) * (I(n, y - i + 1, x + j - 1, c) ?? 0)
}
def chosen(float(N, H, X, C) I, float(3, 3, C, M) W, float(M) B) -> (float(N, H, X, M) O) {
  O(n, y, x, m) +=! 0 <= y + i - 1 < H && 0 <= x + j - 1 < X ? I(n, y + i - 1, x + j - 1, c) * W(i, j, c, m) : 0
}
def ones_around(float(N, H, X, C) I, float(3, 3, C, M) W, float(M) B) -> (float(N, H, X, M) O) {
  O(n, y, x, m) +=! (I(n, y + i - 1, x + j - 1, c) ?? 1) * W(i, j, c, m)
}
def clamped(float(N, H, X, C) I, float(3, 3, C, M) W, float(M) B) -> (float(N, H, X, M) O) {
  O(n, y, x, m) +=! I(n, min(max(y + i - 1, 0), H - 1), min(max(x + j - 1, 0), X - 1), c) * W(i, j, c, m)
}
def wrapped(float(N, H, X, C) I, float(3, 3, C, M) W, float(M) B) -> (float(N, H, X, M) O) {
  O(n, y, x, m) +=! I(n, (y + i - 1) % H, (x + j - 1) % X, c) * W(i, j, c, m)
}
def activated(float(N, H, X, C) I, float(3, 3, C, M) W, float(M) B) -> (O) {
  O(n, y, x, m) +=! tanh(I(n, y + i, x + j, c)) * W(i, j, c, m) * B(m) / 9
}
def rectified(float(N, H, X, C) I, float(3, 3, C, M) W, float(M) B) -> (O) {
  O(n, y, x, m) +=! max(I(n, y + i, x + j, c), 0) * W(i, j, c, m)
}
def masked(float(N, H, X, C) I, float(3, 3, C, M) W, float(M) B) -> (float(N, H - 2, X - 2, M) O) {
  O(n, y, x, m) +=! I(n, y + i, x + j, c) * W(i, j, c, m) where y in 0:H - 2, x in 0:X - 2, if I(n, y + i, x + j, c) > 0
}
def two_layers(float(N, H, X, C) I, float(3, 3, C, M) W, float(M) B) -> (O) {
  O(n, y, x, m) +=! I(n, y + i, x + j, c) * W(i, j, c, m) - abs(I(n, y + i, x + j, c)) * W(j, i, c, m)
}
def modulated(float(N, H, X, C) I, float(3, 3, C, M) W, float(M) B) -> (O) {
  O(n, y, x, m) +=! I(n, y + i, x + j, c) * W(i, j, c, m) * I(n, 0, 0, c) where y in 0:H - 2, x in 0:X - 2, if i + j < 4
}
def half_strided(float(N, H, X, C) I, float(3, 3, C, M) W, float(M) B) -> (O) {
  O(n, y, x, m) +=! I(n, 2*y + i, x + j, c) * W(i, j, c, m)
}
def residual(float(N, H, X, C) I, float(3, 3, C, M) W, float(M) B) -> (float(N, H, X, M) O) {
  O(n, y, x, m) = B(m)
  O(n, y + 1, x + 1, m) += I(n, y + i, x + j, c) * W(i, j, c, m) where y in 0:H - 2, x in 0:X - 2
}
def recurrent(float(N, H, X, C) I, float(3, 3, C, M) W, float(M) B) -> (float(N, H, X, M) O) {
  float(3, N, H, X, M) S
  for t in 0:3 {
    A(n, y, x, m) +=! ((S(t - 1, n, y + i - 1, x + j - 1, c) ?? 0) + (I(n, y + i - 1, x + j - 1, c) ?? 0))
        * W(i, j, c, m) where y in 0:H, x in 0:X
    S(t, n, y, x, m) = tanh(A(n, y, x, m) / 16)
  }
  O(n, y, x, m) = S(2, n, y, x, m)
}
def scaled(float(N, C, X) I, float(M, C, 3) W, float s) -> (O) { O(n, m, x) +=! s * I(n, c, x + k) * W(m, c, k) }
def gated(float(N, C, X) I, float(M, C, 3) W, float(N, M, X - 2) S) -> (O) {
  O(n, m, x) +=! S(n, m, x) * I(n, c, x + k) * W(m, c, k) where x in 0:X - 2, if x + k < X + n*m
}
def corner(float(N, C, X) I, float(M, C, 3) W) -> (float(N, M, X - 2) O) {
  O(n, m, x) +=! I(n, c, x + k) * W(m, c, k) where x in 0:X - 2, if c + m < 100
}
def update(float(N, C, X) I, float(M, C, 3) W) -> (float(N, M, X - 2) O) { O(n, m, x) += I(n, c, x + k) * W(m, c, k) }
""")


def conv(I, W, mode=None, value=None, **options):
    """Of the layouts that PROGRAM's images have."""
    I = I.permute(0, 3, 1, 2)
    padded = functional.pad(I, (1, 1, 1, 1), mode, value) if mode else I
    return functional.conv2d(padded, W.permute(3, 2, 0, 1), **options).permute(0, 2, 3, 1)


def recurrent(I, W, B):
    state = 0
    for _ in range(3):
        state = torch.tanh(conv(state + I, W, "constant") / 16)
    return state


CORNERLESS = torch.tensor([[1, 1, 1], [1, 1, 1], [1, 1, 0]])[..., None, None]
FORMULAS = {
    "guarded": lambda I, W, B: (conv(I, W, "constant") + B).relu(),
    "flipped": lambda I, W, B: conv(I, W.flip(0), "constant"),
    "chosen": lambda I, W, B: conv(I, W, "constant"),
    "ones_around": lambda I, W, B: conv(I, W, "constant", 1),
    "clamped": lambda I, W, B: conv(I, W, "replicate"),
    "wrapped": lambda I, W, B: conv(I, W, "circular"),
    "activated": lambda I, W, B: conv(I.tanh(), W) * B / 9,
    "rectified": lambda I, W, B: conv(I.relu(), W),
    "masked": lambda I, W, B: conv(I.relu(), W),
    "two_layers": lambda I, W, B: conv(I, W) - conv(I.abs(), W.transpose(0, 1)),
    "modulated": lambda I, W, B: conv(I * I[:, :1, :1], W * CORNERLESS),
    "half_strided": lambda I, W, B: conv(I, W, stride=(2, 1)),
    "residual": lambda I, W, B: B + functional.pad(conv(I, W), (0, 0, 1, 1, 1, 1)),
    "recurrent": recurrent,
}
# The first sums over the wraps too. The two products of the others share no windows, or no factor of the total.
STAY_DIRECT = {("wrapped", "I"), ("two_layers", "I"), ("two_layers", "W")}


def normal(*shapes, seed=0, dtype=np.float32):
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape).astype(dtype) for shape in shapes]


def expected(formula, arrays, pass_, seed=0):
    """The result of a pass, and the further arguments that ours takes."""
    tensors = [torch.tensor(np.ascontiguousarray(array), dtype=torch.float64, requires_grad=True) for array in arrays]
    result = formula(*tensors)
    if pass_ == "forward":
        return result.detach().numpy(), {}
    [d_O] = normal(result.shape, seed=seed + 1, dtype=arrays[0].dtype)
    return torch.autograd.grad(result, tensors[pass_ == "W"], torch.tensor(d_O).double())[0].numpy(), {"d_O": d_O}


def of_pass(function, pass_):
    return function if pass_ == "forward" else tcdsl.grad(function, wrt=pass_)


def assert_close(ours, right, share=1e-5):
    assert ours.shape == right.shape
    assert np.abs(ours - right).max(initial=0) <= share * np.abs(right).max(initial=0)


def uses_winograd(kernel):
    return "@spoiled" in kernel.emit("nests")


@pytest.fixture
def any_plan(monkeypatch):
    """Makes the pass pick its plans at random, and gives the list of those picked."""

    def install(rng):
        picked = []

        def pick(nest, arrays, core, thresholds):
            found = [*choice.plans(nest, arrays, core, thresholds)]
            if not found:
                return None
            plan = rng.choice([plan for plan in found if len(plan.algorithms) > 1 or rng.random() < 0.5] or found)
            shares = rng.randint(1, 3) if plan.convolution.gives_taps and plan.threads_take_boxes else 1
            picked.append(replace(plan, limit=rng.choice([1, 2, 3, 5, 7, plan.limit, 256]), shares=shares))
            return picked[-1]

        monkeypatch.setattr(rewrite, "best_plan", pick)
        return picked

    return install


@pytest.mark.parametrize("seed", sweep(range(300), quick=range(9)))
def test_random_layers_under_any_plan(seed, any_plan):
    rng, pass_ = random.Random(seed), PASSES[seed % 3]
    picked, rank, groups = any_plan(rng), rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2])
    taps, steps, pads = [3] * rank, [1] * rank, [rng.randint(0, 2) for _ in range(rank)]
    if rank > 1 and rng.random() < 0.3:
        other = rng.randrange(rank)
        taps[other], steps[other] = rng.choice([(1, 1), (2, 1), (5, 1), (3, 2)])
    sizes = [rng.randint(5, (40, 14, 7)[rank - 1]) for _ in range(rank)]
    batch, depth, columns = rng.randint(1, 3), *(rng.choice([2, 5, 8, 16, 19, 35]) for _ in range(2))
    shapes = (batch, groups * depth, *sizes), (groups * columns, depth, *taps)
    I, W = normal(*shapes, seed=seed, dtype=rng.choice([np.float32, np.float32, np.float64]))
    layer = getattr(functional, f"conv{rank}d")
    right, seeds = expected(lambda I, W: layer(I, W, None, steps, pads, 1, groups), (I, W), pass_, seed)

    def grouped(array, *channels):
        view = array.reshape(*channels, *[1] * (3 - rank), *array.shape[2:])
        return Placed(view, random_strides(view.shape, rng), at_end=rng.random() < 0.5)

    given = {"I": grouped(I, batch, groups, depth), "W": grouped(W, groups, columns, depth)}
    given |= {name: grouped(array, batch, groups, columns) for name, array in seeds.items()}
    result = grouped(np.zeros_like(right, I.dtype), *(groups, columns, depth) if pass_ == "W" else (batch, groups, -1))
    outputs = (given["d_O"] if seeds else result).array.shape[3:]
    statics = dict(zip(("OZ", "OY", "OX"), outputs, strict=True))
    statics |= {
        f"{kind}{axis}": each[n] for kind, each in (("s", steps), ("p", pads)) for n, axis in enumerate("zyx"[-rank:])
    }
    function = following(
        of_pass(LIBRARY.grouped, pass_),
        Recipe(Thresholds(winograd_min_gain=0, winograd_float_boxes=rng.choice([1, 256]))),
    )
    function(**{name: placed.array for name, placed in given.items()}, **statics, out=result.array, options=FAST)
    assert picked and result.surroundings_intact()
    assert_close(result.array.reshape(right.shape), right, 2e-5 if I.dtype == np.float32 else 1e-12)


@pytest.mark.parametrize(("name", "pass_"), crossed(FORMULAS, PASSES))
def test_formulas(name, pass_):
    arrays = normal((2, 9, 10, 12), (3, 3, 12, 12), (12,))
    right, seeds = expected(FORMULAS[name], arrays, pass_)
    kernel = compiled(of_pass(PROGRAM[name], pass_), *arrays, **seeds, recipe=ALWAYS, options=FAST)
    assert "Winograd" in kernel.explain() or (name, pass_) in STAY_DIRECT
    assert_close(kernel(*arrays, **seeds), right)


@pytest.mark.parametrize(
    ("pass_", "seed"), crossed(PASSES, range(3)) + sweep([(p, s) for p in PASSES for s in range(3, 12)], [])
)
def test_one_kernel_serves_all_sizes(pass_, seed, any_plan):
    rng = random.Random(seed)
    picked, varying = any_plan(rng), rng.choice(["N", "HX", "NHX", "NHXCM"])
    typical = {"N": 3, "H": 9, "X": 14, "C": 12, "M": 20}

    def shapes(sizes):
        return [tuple(sizes.get(axis, 3) for axis in axes) for axes in ("NCHX", "MC33", "NMHX")]

    I, W, d_O = (tcdsl.Spec(s, "float32") for s in shapes(typical | {i: tcdsl.Dynamic(typical[i]) for i in varying}))
    seeds = {} if pass_ == "forward" else {"d_O": d_O}
    kernel = compiled(of_pass(LIBRARY.conv2d, pass_), I, W, pad=1, **seeds, recipe=ALWAYS, options=FAST)
    assert picked
    for sizes in [typical, *(typical | {i: rng.randint(1, 3 * typical[i]) for i in varying} for _ in range(6))]:
        arrays = normal(*shapes(sizes)[:2])
        right, seeds = expected(lambda I, W: functional.conv2d(I, W, padding=1), arrays, pass_)
        assert_close(kernel(*arrays, **seeds), right)
    for axis in varying:
        I, W, d_O = normal(*shapes(typical | {axis: 0}))
        assert not kernel(I, W, **({} if pass_ == "forward" else {"d_O": d_O})).any()


@pytest.mark.parametrize("pass_", PASSES)
def test_what_is_not_finite_spoils_only_the_sums_that_hold_it(pass_):
    I, W, d_O = normal((2, 32, 12, 12), (32, 32, 3, 3), (2, 32, 12, 12))
    arguments = {"I": I, "W": W, **({} if pass_ == "forward" else {"d_O": d_O})}
    function = of_pass(LIBRARY.conv2d, pass_)
    fast, strict = (tcdsl.compile(function, **arguments, pad=1, options=each) for each in (FAST, {}))
    assert uses_winograd(fast)
    for name, value in [(name, value) for name in arguments if name != pass_ for value in (np.nan, -np.inf, 2e38)]:
        changed = {other: array / 16 for other, array in arguments.items()}
        changed[name][1, 2, 0, 0] = changed[name][0, 1, 2, 1] = value
        ours, right = fast(**changed), strict(**changed)
        is_finite = np.isfinite(right)
        assert is_finite.any() and is_finite.all() == (value == 2e38)
        np.testing.assert_array_equal(ours[~is_finite], right[~is_finite])
        assert_close(ours[is_finite], right[is_finite])


@pytest.mark.parametrize(("scale", "size"), [(0.25, 1), (1e-30, 1e25), (1e30, 1e-25)])
def test_a_factor_that_was_moved_out_of_the_sum_stays_in_range(scale, size):
    I, W = (array * np.float32(size) for array in normal((2, 8, 21), (8, 8, 3)))
    kernel = compiled(PROGRAM.scaled, I, W, scale, recipe=ALWAYS, options=FAST)
    assert uses_winograd(kernel)
    assert_close(kernel(I, W, scale), scale * expected(functional.conv1d, (I, W), "forward")[0])


def test_a_scale_that_stays_in_the_sum_is_not_applied_to_an_underflowed_total():
    I, W, S = normal((2, 8, 21), (8, 8, 3), (2, 8, 19))
    arrays = I * np.float32(1e-25), W * np.float32(1e-25), S * np.float32(1e30)
    kernel = compiled(PROGRAM.gated, *arrays, recipe=ALWAYS, options=FAST)
    assert uses_winograd(kernel)
    assert_close(kernel(I, W, S), expected(lambda I, W, S: S * functional.conv1d(I, W), (I, W, S), "forward")[0])
    assert_close(kernel(*arrays), expected(lambda I, W, S: S * functional.conv1d(I, W), arrays, "forward")[0])


@pytest.mark.parametrize("pass_", sweep(PASSES, ["forward"]))
def test_inside_a_loop_that_one_worker_runs(pass_):
    arrays = normal((4, 9, 10, 12), (3, 3, 12, 12), (12,))
    right, seeds = expected(recurrent, arrays, pass_)
    recipe = Recipe(Thresholds(winograd_min_gain=0, loop_pool_work=1 << 40))
    kernel = compiled(of_pass(PROGRAM.recurrent, pass_), *arrays, **seeds, recipe=recipe, options=FAST)
    assert "private bool() @spoiled" in kernel.emit("nests") and "Winograd" in kernel.explain()
    assert_close(kernel(*arrays, **seeds), right)


def test_a_tangent_is_one_sum_over_twice_the_channels():
    I, W, t_I, t_W = normal(*[(2, 32, 12, 12), (32, 32, 3, 3)] * 2)
    kernel = tcdsl.compile(tcdsl.jvp(LIBRARY.conv2d), I, W, pad=1, t_I=t_I, t_W=t_W, options=FAST)
    right = sum(
        expected(lambda I, W: functional.conv2d(I, W, padding=1), x, "forward")[0] for x in ((t_I, W), (I, t_W))
    )
    assert uses_winograd(kernel)
    assert_close(kernel(I, W, t_I=t_I, t_W=t_W), right)


@pytest.mark.parametrize("pass_", sweep(PASSES, ["W"]))
def test_run_time_sizes_too_small_to_gain_take_the_direct_sum(pass_):
    """With small integers that is exact, and F(4,3) is not."""
    I, W = tcdsl.Spec((2, tcdsl.Dynamic(64), 16, 16), "float32"), tcdsl.Spec((32, tcdsl.Dynamic(64), 3, 3), "float32")
    seeds = {} if pass_ == "forward" else {"d_O": tcdsl.Spec((2, 32, 16, 16), "float32")}
    kernel = tcdsl.compile(of_pass(LIBRARY.conv2d, pass_), I, W, pad=1, **seeds, options=FAST)
    for depth, is_direct in (2, True), (48, False):
        I, W, d_O = (np.round(4 * x) for x in normal((2, depth, 16, 16), (32, depth, 3, 3), (2, 32, 16, 16)))
        seeds = {} if pass_ == "forward" else {"d_O": d_O}
        ours, exact = kernel(I, W, **seeds), of_pass(LIBRARY.conv2d, pass_)(I, W, pad=1, **seeds)
        assert np.array_equal(ours, exact) == is_direct
        assert_close(ours, exact)


def test_a_guard_that_leaves_few_terms_keeps_the_sum_direct():
    specs = tcdsl.Spec((4, 128, 512), "float32"), tcdsl.Spec((128, 128, 3), "float32")
    assert uses_winograd(tcdsl.compile(PROGRAM.update, *specs, target="cpu:haswell", options=FAST))
    assert not uses_winograd(tcdsl.compile(PROGRAM.corner, *specs, target="cpu:haswell", options=FAST))


def test_what_only_guarded_totals_would_read_spoils_nothing():
    function = tcdsl.define("""def f(float(N, Y, X, C) I, float(3, 3, C, M) W) -> (O) {
      O(n, y, x, m) +=! I(n, y + a, x + b, c) * W(a, b, c, m) where x in 0:X - 2, if x >= 2
    }""").f
    I, W = normal((1, 18, 18, 32), (3, 3, 32, 32))
    I[:, :, :2] = 1e30
    assert_close(function(I, W, options=FAST), tcdsl.compile(function, I, W, target="reference")(I, W))


def test_a_lookup_under_a_window_stays_inside_its_indices():
    source = "def f(float(V, C) E, int(X) T, float(3, C, M) W) -> (O) { O(x, m) +=! E(T(x + k), c) * W(k, c, m) }"
    E, W = normal((1000, 256), (3, 256, 256))
    T = Placed(np.random.default_rng(0).integers(0, 1000, 513).astype(np.int32), [1], at_end=True).array
    kernel = tcdsl.compile(tcdsl.define(source).f, E, T, W, options=FAST)
    assert uses_winograd(kernel)
    assert_close(kernel(E, T, W), sum(E[T[k : 511 + k]].astype(np.float64) @ W[k] for k in range(3)))


def test_an_update_in_place_is_added_once_even_if_the_sum_runs_again():
    I, W, O = normal((2, 8, 21), (8, 8, 3), (2, 8, 19))
    I[1, 3, 0] = np.nan
    right = O + expected(functional.conv1d, (I, W), "forward")[0]
    kernel = compiled(PROGRAM.update, I, W, recipe=ALWAYS, options=FAST)
    assert uses_winograd(kernel)
    np.testing.assert_allclose(kernel(I, W, out=O), right, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "pass_"), crossed([(4, 32, 64, 64), (1, 256, 8, 8), (1, 16, 12, 24, 24)], PASSES[::-1])
)
def test_errors_with_a_large_mean(shape, pass_):
    rank = len(shape) - 2
    I, W = normal(shape, (shape[1], shape[1], *[3] * rank))
    function, layer = of_pass(LIBRARY[f"conv{rank}d"], pass_), getattr(functional, f"conv{rank}d")
    for arrays in (I + 100, W), (abs(I), abs(W)):
        right, seeds = expected(lambda I, W: layer(I, W, padding=1), arrays, pass_)
        kernel = tcdsl.compile(function, *arrays, **seeds, pad=1, options=FAST)
        assert uses_winograd(kernel)
        assert_close(kernel(*arrays, **seeds), right, 2e-5)


def test_a_filters_gradient_over_millions_of_like_terms():
    I, W = np.full((2, 8, 1 << 20), 0.1, np.float32), np.zeros((8, 8, 3), np.float32)
    kernel = compiled(tcdsl.grad(LIBRARY.conv1d, wrt="W"), I, W, d_O=I[..., 2:], recipe=ALWAYS, options=FAST)
    assert uses_winograd(kernel)
    assert_close(kernel(I, W, d_O=I[..., 2:]), np.full(W.shape, 2 * (I.shape[2] - 2) * float(I[0, 0, 0]) ** 2))


@pytest.mark.parametrize("pass_", PASSES)
def test_the_bits_do_not_depend_on_the_threads(pass_):
    I, W, d_O = normal((2, 32, 12, 12), (32, 32, 3, 3), (2, 32, 12, 12))
    seeds, before, results = {} if pass_ == "forward" else {"d_O": d_O}, tcdsl.get_num_threads(), set()
    try:
        for threads in 1, 2, 5:
            tcdsl.set_num_threads(threads)
            results.add(of_pass(LIBRARY.conv2d, pass_)(I, W, pad=1, **seeds, options=FAST).tobytes())
    finally:
        tcdsl.set_num_threads(before)
    assert len(results) == 1


@pytest.mark.parametrize(("cpu", "pass_"), sweep(itertools.product(CPUS, PASSES), [("skylake-avx512", "I")]))
def test_the_plans_of_other_processors(cpu, pass_, monkeypatch):
    stand_in_for_other_cpus(monkeypatch)
    arrays = normal((2, 19, 11, 13), (38, 19, 3, 3))
    right, seeds = expected(functional.conv2d, arrays, pass_)
    kernel = compiled(
        of_pass(LIBRARY.conv2d, pass_), *arrays, **seeds, recipe=ALWAYS, target=f"cpu:{cpu}", options=FAST
    )
    assert uses_winograd(kernel)
    assert_close(kernel(*arrays, **seeds), right)


@pytest.mark.parametrize("pass_", sweep(PASSES, []))
def test_arms_own_code(pass_, tmp_path):
    arrays = normal((2, 40, 17, 21), (46, 40, 3, 3))
    right, seeds = expected(functional.conv2d, arrays, pass_)
    with tcdsl.options(**FAST):
        call = prepared(of_pass(LIBRARY.conv2d, pass_), *arrays, **seeds, target="cpu:neoverse-n1")
    assert "Winograd" in call.explain()
    assert_close(
        run_under_qemu(tmp_path, call, [*arrays, *seeds.values(), np.zeros_like(right, np.float32)])[-1], right
    )


def layer_kernel(image, columns, pass_="forward", target="cpu:haswell", options=FAST, groups=1, taps=3, **statics):
    batch, depth, side = image
    I, W = (batch, groups, depth, 1, side, side), (groups, columns, depth, 1, taps, taps)
    specs = [tcdsl.Spec(shape, "float32") for shape in (I, W, (batch, groups, columns, 1, side, side))]
    seeds = {} if pass_ == "forward" else {"d_O": specs[2]}
    statics = {"OZ": 1, "OY": side, "OX": side, "py": 1, "px": 1, **statics}
    return tcdsl.compile(
        of_pass(LIBRARY.grouped, pass_), *specs[:2], **statics, **seeds, target=target, options=options
    )


@pytest.mark.parametrize(("target", "pass_"), crossed(["cpu:haswell", "cpu:skylake-avx512", "cpu:neoverse-n1"], PASSES))
def test_dense_layers_use_it_in_little_memory(target, pass_):
    for image in (32, 32, 112), (32, 512, 14):
        kernel = layer_kernel(image, image[1], pass_, target)
        assert "by Winograd's F(4,3) along y and F(4,3) along x, with 4 times fewer products" in kernel.explain()
        assert kernel.workspace_bytes <= ((6 + 2 * tcdsl.get_num_threads()) << 20) + 4 * 9 * image[1] ** 2


@pytest.mark.parametrize(
    "layer",
    [
        {"image": (8, 64, 56), "columns": 64, "options": {}},
        {"image": (8, 3, 56), "columns": 64},
        {"image": (8, 1, 56), "columns": 1, "groups": 64},
        {"image": (8, 4, 28), "columns": 4, "groups": 32},
        {"image": (1, 16, 3), "columns": 16},
        {"image": (8, 64, 56), "columns": 64, "taps": 5},
        {"image": (8, 64, 56), "columns": 64, "sy": 2, "sx": 2},
    ],
)
def test_other_layers_stay_direct(layer):
    assert not uses_winograd(layer_kernel(**layer))
