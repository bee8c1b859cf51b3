"""Pullbacks against `grad` and PyTorch, what they save, and their two halves under autograd."""

import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch

import tcdsl
from tcdsl.api.function import function_of, routine_of
from tcdsl.driver import split as splitting
from tests.support.defs import define, run
from tests.support.differences import arguments
from tests.support.differentiable import PROGRAMS
from tests.support.paths import ROOT
from tests.support.sweeps import sweep

WORKLOADS = tcdsl.load(ROOT / "benchmarks" / "workloads.tc")
DENSE = "def f(num(N, K) X, num(K) W) -> (Y) { T(i) +=! X(i, k) * W(k)  Y(i) = sin(T(i)) }"
NEAREST = """def f(float(N, D) X, float(M, D) Z) -> (Y) {
  dist(i, j) +=! (X(i, d) - Z(j, d)) * (X(i, d) - Z(j, d))
  Y(i) min=! dist(i, j)
}"""


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def split(function, shapes):
    """With Functions for its halves."""
    parts = splitting.split(routine_of(function), shapes)
    return replace(parts, forward=function_of(parts.forward), backward=function_of(parts.backward))


def shapes(args):
    return [arg if isinstance(arg, int) else tuple(arg.shape) for arg in args]


def assert_all_close(ours, expected, rtol=1e-10):
    for a, b in zip(as_tuple(ours), expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol)


@pytest.mark.parametrize("name", sweep(PROGRAMS, quick=list(PROGRAMS)[::3]))
def test_the_two_halves_give_the_gradient(name):
    source, specs = PROGRAMS[name]
    function, rng = define(source), np.random.default_rng(0)
    args = arguments(specs, rng)
    parts, outputs = split(function, shapes(args)), run(function, *args)
    results = run(parts.forward, *args)
    assert_all_close(results[: len(outputs)], outputs)
    seeds = [rng.normal(size=results[n].shape) for n in parts.seeded]
    gradients = run(parts.backward, *args, *(results[n] for n in parts.saved), *seeds)
    assert_all_close(gradients, run(tcdsl.grad(function), *args, *seeds))


@pytest.mark.parametrize("name", ["convolution", "softmax", "scatter_max", "outputs_that_feed_outputs", "product_onto"])
def test_a_pullback_outlives_changes_to_arguments_and_outputs(name):
    source, specs = PROGRAMS[name]
    function, rng = define(source), np.random.default_rng(0)
    args = arguments(specs, rng)
    mine = [arg if isinstance(arg, int) else np.array(arg) for arg in args]
    outputs, pullback = tcdsl.vjp(function, *mine)
    assert_all_close(outputs, run(function, *args))
    for array in (*as_tuple(outputs), *(arg for arg in mine if not isinstance(arg, int))):
        array[...] = 0
    for _ in range(2):
        seeds = [rng.normal(size=y.shape) for y in as_tuple(outputs) if y.dtype.kind == "f"]
        assert_all_close(pullback(*seeds), run(tcdsl.grad(function), *args, *seeds))


@pytest.mark.parametrize(
    ("name", "sizes", "saved"),
    [
        ("conv_bias_relu", [(2, 3, 8, 8), (4, 3, 3, 3), (4,)], ["Y_1"]),
        ("window_attention", [(2, 32, 8)] * 3 + [8], ["S", "top", "total"]),
        ("layer_norm", [(8, 16), (16,), (16,)], ["mean", "var"]),
        ("dilation", [(1, 2, 8, 8), (2, 3, 3)], ["Y"]),
        ("small_matmuls", [(2, 3, 4)] * 2, []),
        ("gaussian_sum", [(4096, 3), (4096, 3), (4096,)], []),
        ("gaussian_sum", [(64, 512), (64, 512), (64,)], ["dist"]),
    ],
)
def test_what_is_saved(name, sizes, saved):
    parts = split(WORKLOADS[name], sizes)
    assert list(inspect.signature(parts.backward).parameters)[len(sizes) : -1] == saved
    assert (routine_of(parts.forward) is routine_of(WORKLOADS[name])) == (saved in ([], ["Y"]))
    assert split(WORKLOADS[name], sizes) == parts


ATTENTION = """def f(float(N, D) Q, float(M, D) K, float(M, D) V) -> (Y) {
  S(i, j) +=! Q(i, d) * K(j, d) / D
  top(i) max=! detach(S(i, j))
  E(i, j) = %s
  total(i) +=! E(i, j)
  Y(i, d) +=! E(i, j) * V(j, d) / total(i)
}"""


@pytest.mark.parametrize(
    ("weight", "saved"),
    [
        ("exp(S(i, j) - top(i))", ["top", "total"]),
        ("exp(S(i, j) - (top(i) == -inf ? 0 : top(i)))", ["top", "total"]),
        ("exp(S(i, j) == top(i) ? S(i, j) : 0)", ["total"]),
        ("S(i, j) - top(i) >= 0 ? 1.0 : 0.5", ["total"]),
        ("exp(S(i, j) - top(i)) >= 1 ? 1.0 : 0.5", ["total"]),
        ("1 + floor(exp(S(i, j) - top(i)))", ["total"]),
        ("sqrt(top(i) - S(i, j) + 1)", ["total"]),
    ],
)
def test_large_scores_are_not_saved_and_their_maximum_is_if_it_is_a_mere_shift(weight, saved):
    function, rng = define(ATTENTION % weight), np.random.default_rng(0)
    *args, seed = (rng.normal(size=(rows, 3)).astype(np.float32) for rows in (15, 17, 17, 15))
    assert list(inspect.signature(split(function, shapes(args)).backward).parameters)[3:-1] == saved
    assert_all_close(tcdsl.vjp(function, *args)[1](seed), run(tcdsl.grad(function), *args, seed), rtol=1e-4)


@pytest.mark.parametrize(("length", "causal", "is_saved"), [(128, 0, True), (128, 1, False), (512, 0, False)])
def test_scores_are_saved_only_if_they_are_few_and_none_is_masked(length, causal, is_saved):
    heads, single = (2, 4, length, 64), (1, 1, 1, 1)
    parts = split(tcdsl.library("attention").attention, [heads, heads, heads, single, single, (), causal, 1, 1])
    assert ("Dot" in inspect.signature(parts.backward).parameters) == is_saved


def test_saved_tensors_have_a_limit_together():
    sums = [f"T{n}(i, j) +=! X(i, d) * W(j, d) * {n + 2}" for n in range(4)]
    source = (
        f"def f(float(N, D) X, float(N, D) W) -> (Y) {{ {'  '.join(sums)}  Y +=! T0(i, j)*T1(i, j)*T2(i, j)*T3(i, j) }}"
    )
    assert len(split(define(source), [(256, 64)] * 2).saved) == 4
    assert len(split(define(source), [(4096, 1024)] * 2).saved) == 2


@pytest.mark.parametrize(("points", "saved"), [(8, 2), (400, 0)])
def test_an_extreme_is_saved_only_with_the_sums_that_it_compares(points, saved):
    rng = np.random.default_rng(0)
    x, z, seed = (rng.normal(size=shape).astype(np.float32) for shape in [(points, 19), (points, 19), points])
    function = define(NEAREST)
    assert len(split(function, shapes([x, z])).saved) == saved
    _, theirs = torch.func.vjp(lambda a, b: ((a[:, None] - b) ** 2).sum(2).amin(1), torch.tensor(x), torch.tensor(z))
    assert_all_close(tcdsl.vjp(function, x, z)[1](seed), theirs(torch.tensor(seed)), rtol=1e-4)


@pytest.mark.parametrize("type", ["float", "num"])
@pytest.mark.parametrize("map", ["A(i, k) * B(k) + A(i, k) * A(i, k)", "exp(A(i, k)) * B(k) - 0.1", "A(i, k) / 3"])
@pytest.mark.parametrize("term", ["T(i, k) + C(i, k)", "T(i, k) * T(i, k) + tanh(T(i, k)) + C(i, k)"])
def test_a_saved_maximum_is_found_among_recomputed_maps(type, map, term):
    function = define(f"""def f({type}(N, K) A, {type}(K) B, {type}(N, K) C) -> (Y) {{
      T(i, k) = {map}
      Y(i) max=! {term}
    }}""")
    rng = np.random.default_rng(0)
    a, b, c, seed = (rng.normal(size=shape).astype(np.float32) for shape in [(200, 37), 37, (200, 37), 200])
    np.testing.assert_allclose(tcdsl.vjp(function, a, b, c)[1](seed)[2].sum(1), seed, rtol=1e-6)


@pytest.mark.parametrize("type", ["half", "num"])
def test_a_maximum_is_saved_before_rounding(type):
    function = define(f"def f({type}(N) A, {type}(N) B) -> (Y) {{ Y max=! A(i) + B(i) }}")
    y, pullback = tcdsl.vjp(function, np.float16([1024, 1024]), np.float16([0.125, 0.25]))
    assert (y.dtype, y) == (np.float16, 1024)
    assert [d.tolist() for d in pullback(3)] == [[0, 3], [0, 3]]


def test_an_integer_result_does_not_become_a_static_scalar():
    function = define("def f(double(N) X) -> (Y, C) { C +=! X(i) > 0  Y = X(C) * X(C) }")
    assert not any(p.static for p in routine_of(split(function, [(3,)]).backward).definition.parameters)
    assert tcdsl.vjp(function, [1, -2, -3])[1](1).tolist() == [0, -4, 0]


def under_autograd(function, *tensors):
    """A call that PyTorch can differentiate, through nothing but `split`."""
    parts = split(function, shapes(tensors))
    count = len(routine_of(function).definition.outputs)

    class Call(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            results = tuple(map(torch.tensor, run(parts.forward, *(x.detach().numpy() for x in inputs))))
            ctx.save_for_backward(*inputs, *results)
            return results

        @staticmethod
        def backward(ctx, *seeds):
            inputs, results = ctx.saved_tensors[: len(tensors)], ctx.saved_tensors[len(tensors) :]
            if any(seed.any() or seed.requires_grad for seed in seeds[count:]):
                backward = tcdsl.grad(parts.forward)
                rest = [seed for seed, y in zip(seeds, results, strict=True) if y.is_floating_point()]
            else:
                backward, rest = parts.backward, [*(results[n] for n in parts.saved), *(seeds[n] for n in parts.seeded)]
            gradients = iter(under_autograd(backward, *inputs, *rest))
            return tuple(next(gradients) if x.is_floating_point() else None for x in inputs)

    return Call.apply(*tensors)[:count]


@pytest.mark.parametrize(
    ("body", "peer"),
    [
        ("T(i) +=! X(i, k) * X(i, k)  Y(i) = sin(T(i))", lambda x: (x * x).sum(1).sin()),
        pytest.param(
            "T(i) max=! X(i, k) * X(i, k)  Y(i) = exp(T(i))", lambda x: (x * x).amax(1).exp(), marks=pytest.mark.long
        ),
        pytest.param("Y(i) *=! X(i, k)", lambda x: x[:, 0] * x[:, 1] * x[:, 2], marks=pytest.mark.long),
    ],
)
def test_the_halves_compose_to_third_order(body, peer):
    function = define(f"def f(double(N, K) X) -> (Y) {{ {body} }}")
    x = torch.tensor([[0.5, -0.5, 0.25], [0.0, 0.7, 1.1], [0.0, 0.0, 0.3]], dtype=torch.float64, requires_grad=True)
    ours, theirs, rng = under_autograd(function, x)[0], peer(x), np.random.default_rng(0)
    for _ in range(3):
        seed = torch.tensor(rng.normal(size=tuple(ours.shape)))
        ours, theirs = (torch.autograd.grad(y, x, seed, create_graph=True)[0] for y in (ours, theirs))
        torch.testing.assert_close(ours, theirs)


def test_layouts_keywords_and_out():
    rng = np.random.default_rng(0)
    x, w, seed = np.asfortranarray(rng.normal(size=(3, 3))), np.broadcast_to(2.0, 3), rng.normal(size=3)
    expected, row = run(tcdsl.grad(define(DENSE)), x, w, seed), x[0]
    y, pullback = tcdsl.vjp(define(DENSE), x, W=w, out=row)
    assert y is row
    assert_all_close(pullback(seed), expected)
    assert pullback(seed)[0].flags.f_contiguous


def test_an_input_that_hides_a_builtin_of_the_gradient():
    function = define("def f(double(N) cos) -> (Y) { T +=! cos(i)  Y = sin(T) }")
    for gradient in (tcdsl.grad(function)([1, 2], 1), tcdsl.vjp(function, [1, 2])[1](1)):
        np.testing.assert_allclose(gradient, [np.cos(3)] * 2)


def test_bad_calls():
    function, x, w = define(DENSE), np.ones((2, 3)), np.ones(3)
    with pytest.raises(tcdsl.ArgumentError, match="takes a Function"):
        tcdsl.vjp(np.sin, x)
    with pytest.raises(tcdsl.ArgumentError, match="int64 values have no gradient"):
        tcdsl.vjp(function, x.astype(np.int64), w.astype(np.int64))
    with pytest.raises(tcdsl.ArgumentError, match="f has 1 output, but out= has 2"):
        tcdsl.vjp(function, x, w, out=(None, None))
    with pytest.raises(tcdsl.ShapeError, match="dimension 0 of W"):
        tcdsl.vjp(function, x, w[:2])
    with pytest.raises(tcdsl.ArgumentError, match=r"pullback\(d_Y\)"):
        tcdsl.vjp(function, x, w)[1]()
    with pytest.raises(tcdsl.ShapeError, match="d_Y"):
        tcdsl.vjp(function, x, w)[1](w)
    with pytest.raises(tcdsl.BoundsError, match="# mine"):
        tcdsl.vjp(define("def f(double(N) X, int(N) P) -> (Y) { T +=! X(P(i))  Y = sin(T) } # mine"), [1], [1])
