"""Derivatives of defs with loops are right to any order, by `grad`, `jvp`, `vjp` and autograd."""

import re

import numpy as np
import pytest

import tcdsl
from tests.support.defs import as_tuple, define, run
from tests.support.differences import check_gradient, check_tangent
from tests.support.differentiable_loops import LOOPS, loop_arguments, loop_def
from tests.support.sweeps import long, sweep


def seeds_for(f, args, rng):
    return [np.asarray(rng.normal(size=y.shape)) for y in run(f, *args)]


@pytest.mark.parametrize("name", LOOPS)
def test_first_order_matches_differences(name):
    rng, f = np.random.default_rng(0), loop_def(name)
    args = loop_arguments(rng)
    check_gradient(f, args, rng)
    check_tangent(f, args, rng)


@pytest.mark.parametrize("name", sweep(LOOPS, quick=["swap", "chain", "pointer", "lu"]))
def test_second_order_matches_differences(name):
    rng, f = np.random.default_rng(1), loop_def(name)
    args = loop_arguments(rng, turns=4)
    backward, with_seeds = tcdsl.grad(f), [*args, *seeds_for(f, args, rng)]
    check_gradient(backward, with_seeds, rng)
    check_tangent(backward, with_seeds, rng)
    check_gradient(tcdsl.jvp(f), check_tangent(f, args, rng), rng)


@pytest.mark.parametrize("name", sweep(LOOPS, quick=["gates", "chain", "history of maxima", "gauss-seidel"]))
def test_compiled_pullback_matches_the_interpreted_gradient(name):
    rng, f = np.random.default_rng(2), loop_def(name)
    args = loop_arguments(rng)
    seeds = seeds_for(f, args, rng)
    outputs, pullback = tcdsl.vjp(f, *args)
    expected = (*run(f, *args), *run(tcdsl.grad(f), *args, *seeds))
    for got, wanted in zip((*as_tuple(outputs), *pullback(*seeds)), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", sweep(LOOPS, quick=["state read at both ends"]))
def test_double_backward_matches_the_interpreted_second_gradient(name):
    torch = pytest.importorskip("torch")
    rng, f = np.random.default_rng(3), loop_def(name)
    args = loop_arguments(rng, turns=4, width=3)
    seeds = seeds_for(f, args, rng)
    weights = seeds_for(tcdsl.grad(f), [*args, *seeds], rng)
    x, w, *d_ys = leaves = [torch.tensor(value, requires_grad=True) for value in (*args[:2], *seeds)]
    unused = {"allow_unused": True, "materialize_grads": True}
    gradients = torch.autograd.grad(f(x, w, torch.tensor(args[2])), (x, w), d_ys, create_graph=True, **unused)
    total = sum((gradient * torch.tensor(weight)).sum() for gradient, weight in zip(gradients, weights, strict=True))
    expected = run(tcdsl.grad(tcdsl.grad(f)), *args, *seeds, *weights)
    for got, wanted in zip(torch.autograd.grad(total, leaves, **unused), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-8, atol=1e-10)


def test_torch_func_gives_the_hessian():
    torch = pytest.importorskip("torch")
    rng, f = np.random.default_rng(4), loop_def("matrix state")
    x, w, p = map(torch.tensor, loop_arguments(rng, turns=3, width=2))

    def written_out(w):
        y = x[0]
        for _ in x:
            y = w @ y.tanh()
        return y

    ours, theirs = (torch.func.hessian(g)(w) for g in (lambda w: f(x, w, p), written_out))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", sweep(LOOPS, quick=["chain"]))
@pytest.mark.parametrize("turns", [1, 2])
def test_loops_of_one_turn_or_none(name, turns):
    rng, f = np.random.default_rng(5), loop_def(name)
    args = loop_arguments(rng, turns)
    try:
        run(f, *args)
    except tcdsl.BoundsError:
        pytest.skip("the def reads a second row")
    check_gradient(f, args, rng)


@pytest.mark.parametrize(
    ("name", "histories"),
    [("filter", []), ("state", ["Y_kept"]), ("state read at both ends", ["H_kept"]), ("in place", [])],
)
def test_only_overwritten_values_that_are_read_are_kept(name, histories):
    source = tcdsl.grad(loop_def(name), wrt="X").source
    assert sorted(set(re.findall(r"\b(?!d_)\w+_(?:kept|old)\w*", source))) == histories


def test_a_linear_update_keeps_nothing():
    f = define("def f(num(N) X, int n) -> (Y) { Y(i) = X(i)  for t in 0:n { Y(i) = Y((i + 1) % N) - Y(i) / 2 } }")
    source = tcdsl.grad(f).source
    assert source.count("for t") == 1
    assert "+=" not in source  # the rotation is gathered


@pytest.mark.parametrize("turns", [9, long(4), long(1)])
def test_a_stencil_steps_from_slice_to_slice_of_its_history(turns):
    rng = np.random.default_rng(6)
    f = define("""def f(num(N) X, int n) -> (Z) {
      Y(i) = X(i)
      for t in 0:n { Y(i) = Y((i + 1) % N) * sin(Y(i - 1) ?? 1) }
      Z(i) = Y(i) * Y(i)
    }""")
    x, seed = rng.uniform(1, 2, (2, 300))
    kernel = tcdsl.compile(tcdsl.grad(f), x, turns, seed)
    assert "Y_kept(t + 1" in kernel.emit("nests") or turns == 1
    np.testing.assert_allclose(kernel(x, seed), run(tcdsl.grad(f), x, turns, seed)[0], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(("size", "turn"), [("N", "cos"), ("N", "max"), ("max", "t"), ("cos", "max")])
def test_names_in_the_head_of_a_loop_may_hide_builtins_that_a_derivative_calls(size, turn):
    f = define(f"def f(double({size}) X) -> (Y) {{ Y = X(0)  for {turn} in 1:{size} {{ Y = sin(Y) * X({turn}) }} }}")
    rng = np.random.default_rng(0)
    args = [rng.uniform(1, 2, 4)]
    check_gradient(f, args, rng)
    check_tangent(f, args, rng)


def test_a_weight_s_gradient_stays_accurate_over_millions_of_turns():
    f = tcdsl.define(
        "def f(float(T) X, float a) -> (float(T) Y) { S = 0.0  for t in 0:T { S = a*S + X(t)  Y(t) = S } }"
    ).f
    x = np.full(4_000_000, 0.3, np.float32)
    np.testing.assert_allclose(tcdsl.grad(f)(x, 0.5, x)[1], len(x) * 0.6 * 0.6, rtol=1e-5)
