"""A history that is too large is recomputed from checkpoints, which changes no value."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tcdsl
from tcdsl.driver.recipe import Recipe
from tcdsl.ir.concrete.printer import print_concrete
from tcdsl.support.thresholds import Thresholds
from tests.support.defs import as_tuple, define, run
from tests.support.differentiable_loops import LOOPS, loop_arguments, loop_def
from tests.support.recipes import compiled, following
from tests.support.sweeps import long, sweep

ROOT = Path(__file__).parents[2]
ALWAYS = Recipe(Thresholds(checkpoint_min_bytes=0, checkpoint_min_inputs=0, checkpoint_max_share=math.inf))


def with_seeds(f, args, rng):
    return [*args, *(np.asarray(rng.normal(size=y.shape)) for y in run(f, *args))]


def assert_matches_the_reference(got, f, args):
    for ours, expected in zip(as_tuple(got), run(f, *args), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-7, atol=1e-9)


def is_segmented(kernel):
    return "for segment" in kernel.emit("nests")


# These have no turns, or no history besides tensors that are as large as the arguments.
WHOLE = {"first row apart", "table", "two stores", "history of logsumexp", "history of maxima", "no turns"}


@pytest.mark.parametrize("name", sweep(LOOPS, quick=["chain", "pointer"]))
def test_gradients_keep_their_values(name):
    rng, f = np.random.default_rng(0), loop_def(name)
    args = with_seeds(f, loop_arguments(rng, turns=11, width=5), rng)
    kernel = compiled(tcdsl.grad(f), *args, recipe=ALWAYS)
    assert is_segmented(kernel) or name in WHOLE
    assert_matches_the_reference(kernel(*args), tcdsl.grad(f), args)


@pytest.mark.parametrize("name", sweep(LOOPS, quick=["looked up"]))
def test_second_derivatives_keep_their_values(name):
    rng, f = np.random.default_rng(1), loop_def(name)
    args = with_seeds(tcdsl.grad(f), with_seeds(f, loop_arguments(rng, turns=7), rng), rng)
    second = tcdsl.grad(tcdsl.grad(f))
    assert_matches_the_reference(compiled(second, *args, recipe=ALWAYS)(*args), second, args)


@pytest.mark.parametrize("name", sweep(LOOPS, quick=["matrix state"]))
def test_one_kernel_serves_calls_on_both_sides_of_the_limit(name):
    rng, f = np.random.default_rng(2), loop_def(name)
    recipe = Recipe(replace(ALWAYS.thresholds, checkpoint_min_bytes=400))
    turns = tcdsl.Dynamic(20)
    shapes = [np.shape(x) for x in with_seeds(f, loop_arguments(rng, turns=7), rng)]
    specs = [
        tcdsl.Spec([turns if n in (7, 14) else n for n in shape], "int32" if at == 2 else "float64")
        for at, shape in enumerate(shapes)
    ]
    kernel = compiled(tcdsl.grad(f), *specs, recipe=recipe)
    for count in (2, 5, 14, 17):
        args = with_seeds(f, loop_arguments(rng, turns=count), rng)
        assert_matches_the_reference(kernel(*args), tcdsl.grad(f), args)


STEPPING = """def f(num(N) X, num(N, N) W, int steps) -> (Y) {
  Y(i) = X(i)
  %s
}"""
PENDULUM = "for t in 0:steps { Y(i) = Y(i) + sin(Y((i + 1) % N)) * W(0, i) / 64 }"
BODIES = {
    "a stencil": PENDULUM,
    "a weight": "for t in reversed(0:steps) { Y(i) +=! W(i, k) * tanh(Y(k)) }",
    "two loops": f"{PENDULUM}  for t in 1:steps / 2 {{ Y(i) = Y(i) + cos(Y(i)) / 64 }}",
    "a short loop around": f"for r in 0:2 {{ {PENDULUM} }}",
    "a short loop inside": "for t in 0:steps { for r in 0:2 { Y(i) = Y(i) + sin(Y(i)) * W(r, i) / 64 } }",
}


@pytest.mark.parametrize("name", sweep(BODIES, quick=["a weight", "a short loop around"]))
def test_workspace_grows_with_the_root_of_the_turns(name):
    args = [tcdsl.Spec((64,), "float32"), tcdsl.Spec((64, 64), "float32"), 4_000_000, tcdsl.Spec((64,), "float32")]
    slice_bytes, root = 64 * 4, 2000
    assert tcdsl.compile(tcdsl.grad(define(STEPPING % BODIES[name])), *args).workspace_bytes < 8 * root * slice_bytes


@pytest.mark.parametrize("name", sweep(BODIES, quick=["a weight"]))
def test_autograd_recomputes_too(name):
    torch = pytest.importorskip("torch")
    rng, f = np.random.default_rng(3), define(STEPPING % BODIES[name])
    x, w, seed = rng.normal(size=3), rng.normal(size=(3, 3)), rng.normal(size=3)
    passes = {}
    leaves = [torch.tensor(value, requires_grad=True) for value in (x, w)]
    y = following(f, replace(ALWAYS, observer=passes.__setitem__))(*leaves, 70)
    got = torch.autograd.grad(y, leaves, torch.tensor(seed))
    assert "for segment" in print_concrete(passes["keep_checkpoints"])
    assert_matches_the_reference(got, tcdsl.grad(f), [x, w, 70, seed])


def test_a_sum_over_segments_is_rounded_once():
    rng, f = np.random.default_rng(4), define(STEPPING % "for t in 0:steps { Y(i) += W(i, k) * Y(k) }")
    args = [np.ones(2, "float16"), np.zeros((2, 2), "float16"), 5000, rng.uniform(1, 2, 2).astype("float16")]
    kernel = compiled(tcdsl.grad(f), *args, recipe=ALWAYS)
    assert is_segmented(kernel)
    expected = np.outer(args[3].astype("float64"), [5000, 5000]).astype("float16")
    np.testing.assert_array_equal(kernel(*args[:2], args[3])[1], expected)


@pytest.mark.parametrize(
    ("rows", "steps"), [(256, 20_000), (256, tcdsl.Dynamic(20_000)), long(tcdsl.Dynamic(256), tcdsl.Dynamic(20_000))]
)
def test_long_diffusion_fits_in_256_mib(rows, steps):
    grid = tcdsl.Spec((rows, 256), "float32")
    gradient = tcdsl.grad(tcdsl.load(ROOT / "benchmarks" / "recurrences.tc").diffuse)
    assert tcdsl.compile(gradient, grid, grid, steps, grid).workspace_bytes < 256 << 20


def test_a_history_within_either_limit_is_kept():
    gradient = tcdsl.grad(loop_def("state"))
    for turns, width in ((1000, 8), (1 << 24, 8)):  # the second has more than 256 MiB, but so has X
        specs = [
            ((turns, width), "float32"),
            ((width, width), "float32"),
            ((turns, width), "int32"),
            ((width,), "float32"),
        ]
        assert not is_segmented(tcdsl.compile(gradient, *(tcdsl.Spec(*spec) for spec in specs)))
