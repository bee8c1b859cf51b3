"""Gradients against PyTorch's autograd, above all where finite differences cannot judge: ties and zeros."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import tcdsl
from tests.support.defs import define, run
from tests.support.sweeps import long

CONV = """def f(num(N, C, H, W) X, num(M, C, KH, KW) F, int s, int p, int d)
    -> (num(N, M, (H + 2*p - d*(KH - 1) - 1)/s + 1, (W + 2*p - d*(KW - 1) - 1)/s + 1) Y) {
  Y(n, m, h, w) +=! (X(n, c, s*h + d*i - p, s*w + d*j - p) ?? 0) * F(m, c, i, j)
}"""
PRODUCT = define("def f(double(N) X) -> (Y) { Y *=! X(i) }")


def compare(function, peer, arrays, statics=(), order=1):
    rng = np.random.default_rng(0)
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    args, outputs = [*arrays, *statics], [peer(*tensors)]
    for _ in range(order):
        seeds = [torch.tensor(rng.normal(size=tuple(y.shape)), requires_grad=True) for y in outputs]
        total = sum((seed * y).sum() for seed, y in zip(seeds, outputs, strict=True))
        outputs = torch.autograd.grad(total, tensors, create_graph=True, materialize_grads=True)
        function = tcdsl.grad(function)
        args += [seed.detach().numpy() for seed in seeds]
        tensors += seeds
        for ours, theirs in zip(run(function, *args), outputs, strict=True):
            np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(("s", "p", "d"), [(1, 0, 1), (2, 1, 1), (3, 2, 2), (2, 4, 2), (5, 0, 1)])
def test_convolution(s, p, d):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(2, 2, 7, 6)), rng.normal(size=(3, 2, 3, 2))]
    compare(define(CONV), lambda x, f: functional.conv2d(x, f, None, s, p, d), arrays, (s, p, d), order=2)


def test_layer_norm():
    source = """def f(num(N, D) X, num(D) G, num(D) B) -> (Y) {
      mean(n) +=! X(n, d) / D
      var(n) +=! (X(n, d) - mean(n)) * (X(n, d) - mean(n)) / D
      Y(n, d) = (X(n, d) - mean(n)) * rsqrt(var(n) + 1e-5) * G(d) + B(d)
    }"""
    arrays = [np.random.default_rng(n).normal(size=shape) for n, shape in enumerate([(3, 5), 5, 5])]
    compare(define(source), lambda x, g, b: functional.layer_norm(x, (5,), g, b), arrays, order=2)


@pytest.mark.parametrize(
    ("zeros", "order"), [*((zeros, 2) for zeros in range(5)), *(long(zeros, 4) for zeros in range(5))]
)
def test_products_are_right_at_zeros(zeros, order):
    values = np.array([0.0] * zeros + [1.5, -2.0, 0.7, 3.0][zeros:])
    compare(PRODUCT, lambda x: x[0] * x[1] * x[2] * x[3], [values], order=order)


def test_a_product_with_an_infinite_factor():
    backward = tcdsl.grad(PRODUCT)
    assert run(backward, [2.0, np.inf, 3.0], 1.0)[0].tolist() == [np.inf, 6, np.inf]


@pytest.mark.parametrize("name", ["min", "max"])
def test_ties_share_equally_with_the_old_value_too(name):
    source = f"def f(double(N) A, double(N, K) X) -> (Y) {{ Y(i) = A(i)  Y(i) {name}= X(i, k) }}"
    rng = np.random.default_rng(0)
    arrays = [rng.integers(0, 3, shape).astype(float) for shape in (20, (20, 3))]
    reduce = getattr(torch, f"a{name}")
    compare(define(source), lambda a, x: reduce(torch.cat([a[:, None], x], 1), 1), arrays)


def test_a_nan_maximum_passes_its_gradient_to_the_nan():
    backward = tcdsl.grad(define("def f(double(N) X) -> (Y) { Y max=! X(i) }"))
    assert run(backward, [2.0, np.nan, 3.0], 5.0)[0].tolist() == [0, 5, 0]


@pytest.mark.parametrize("type", ["half", "num"])
def test_ties_are_found_before_rounding(type, target):
    backward = tcdsl.grad(define(f"def f({type}(N) A, {type}(N) B) -> (Y) {{ Y max=! A(i) + B(i) }}"))
    a, b = np.array([1024, 1024], np.float16), np.array([0.125, 0.25], np.float16)  # both sums round to 1024
    d_a, d_b = run(backward, a, b, np.array(3, np.float16), target=target)
    assert d_a.dtype == np.float16
    assert d_a.tolist() == d_b.tolist() == [0, 3]


@pytest.mark.parametrize("type", ["float", "num"])
@pytest.mark.parametrize("term", ["A(i, k) * B(k) + A(i, k) * A(i, k)", "exp(A(i, k)) * B(k) - 0.1", "A(i, k) / 3"])
def test_a_computed_maximum_is_always_found_again(type, term, target):
    source = f"def f({type}(N, K) A, {type}(K) B, {type}(N, K) C) -> (Y) {{ Y(i) max=! {term} + C(i, k) }}"
    rng = np.random.default_rng(0)
    a, b, c, seed = (rng.normal(size=shape).astype(np.float32) for shape in [(200, 37), 37, (200, 37), 200])
    (d_c,) = run(tcdsl.grad(define(source), wrt="C"), a, b, c, seed, target=target)
    np.testing.assert_allclose(d_c.sum(1), seed, rtol=1e-6)
