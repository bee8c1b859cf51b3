"""The derivatives of running reductions take linear time, and are those of each result's own terms."""

import numpy as np
import pytest
import torch

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.transforms.derivatives import former_source
from tests.support import running
from tests.support.defs import as_tuple, define, last_def, run

# Ties are not counted along two axes, or among results that meet, and the tangent of attention is no single product.
QUADRATIC = {f"{op} {form}" for op in ("min", "max") for form in ("two axes", "scatter")} | {"linear attention"}
PREFIXES = {
    "+": lambda x: x.sum(-1),
    "*": lambda x: x.prod(-1),
    "min": lambda x: x.amin(-1),
    "max": lambda x: x.amax(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
}


@pytest.mark.parametrize("case", running.quick(stride=9))
@pytest.mark.parametrize("is_forward", [False, True])
def test_as_term_by_term(case, is_forward):
    f, rng = running.function(case), np.random.default_rng(0)
    derived = (tcdsl.jvp if is_forward else tcdsl.grad)(f)
    quadratic = last_def(former_source(routine_of(f).definition, is_forward, None, None))
    for sizes in (3, 11, 14), (2, 5, 3):
        args = running.arguments(rng, *sizes)
        seeds = [rng.normal(size=like.shape) for like in (args[:3] if is_forward else run(f, *args))]
        for result, expected in zip(run(derived, *args, *seeds), run(quadratic, *args, *seeds), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-10, atol=1e-10)
    assert case in QUADRATIC or running.most_points(derived) < running.LINEAR


@pytest.mark.parametrize("op", PREFIXES)
def test_two_orders_with_ties_and_zeros_as_pytorch(op):
    f = define(f"""def f(double(B, N) X) -> (double(B, N) Y) {{
        Y(b, i) {op}=! X(b, k) * X(b, k) - X(b, k) where k in 0:i + 1
    }}""")
    rng = np.random.default_rng(0)
    x, seed, second_seed = rng.integers(-3, 5, (3, 12)) / 2, *rng.normal(size=(2, 3, 12))
    leaves = [torch.tensor(each, requires_grad=True) for each in (x, seed)]
    terms = leaves[0] * leaves[0] - leaves[0]
    y = torch.stack([PREFIXES[op](terms[:, : i + 1]) for i in range(12)], 1)
    (first,) = torch.autograd.grad(y, leaves[0], leaves[1], create_graph=True)
    second = torch.autograd.grad(first, leaves, torch.tensor(second_seed))

    twice = tcdsl.grad(tcdsl.grad(f))
    value, pull = tcdsl.vjp(f, x)
    np.testing.assert_allclose(value, y.detach(), rtol=1e-12)
    np.testing.assert_allclose(*as_tuple(pull(seed)), first.detach(), rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(run(twice, x, seed, second_seed), second, rtol=1e-10, atol=1e-10)
    assert running.most_points(twice) < running.LINEAR


@pytest.mark.parametrize("op", ["min", "max", "logsumexp"])
def test_infinities_and_nans_as_term_by_term(op):
    f = define(f"def f(float(B, N) X) -> (float(B, N) Y) {{ Y(b, i) {op}=! X(b, k) where k in 0:i + 1 }}")
    inf, nan = np.inf, np.nan
    rows = [[-inf, -inf, 1, -inf, 1, 2], [0.0, -0.0, -3, 9, 9, -3], [inf, inf, 1, inf, 0, 0], [1, 2, nan, 5, nan, 0]]
    x = np.array(rows[:2] if op == "logsumexp" else rows, np.float32)
    seed = np.random.default_rng(0).normal(size=x.shape).astype(np.float32)
    quadratic = last_def(former_source(routine_of(f).definition, False, None, None))
    value, pull = tcdsl.vjp(f, x)
    np.testing.assert_allclose(value, *run(f, x), rtol=1e-6)
    np.testing.assert_allclose(as_tuple(pull(seed)), run(quadratic, x, seed), rtol=1e-5, atol=1e-6)


def test_a_term_that_no_result_takes_gets_no_slope():
    f = define("def f(float(N) X) -> (float(N) Y) { Y(i) +=! log(X(k)) where k in 0:i }")
    np.testing.assert_array_equal(tcdsl.grad(f)(np.float32([1, 2, 0]), np.float32([1, 2, 4])), [6, 2, 0])


def test_a_product_of_integers_wraps_before_it_scales_a_term():
    f = define("def f(float(N) X, int(N) P) -> (Y) { Y(i) +=! X(k) * (P(i) * P(k)) where if k <= i }")
    ones, p = np.ones(2, np.float32), np.int32([3, 1 << 16])
    np.testing.assert_array_equal(tcdsl.grad(f)(ones, p, ones), [9 + 3 * 65536, 0])
