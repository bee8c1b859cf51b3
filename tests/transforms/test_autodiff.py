"""Gradients of whole defs, against finite differences."""

import random

import numpy as np
import pytest

import tcdsl
from tests.support.defs import define, run
from tests.support.differences import arguments, check_gradient
from tests.support.differentiable import PROGRAMS
from tests.support.sweeps import sweep


@pytest.mark.parametrize("name", PROGRAMS)
def test_first_and_second_order(name):
    source, specs = PROGRAMS[name]
    rng = np.random.default_rng(1)
    check_gradient(define(source), arguments(specs, rng), rng, order=2)


@pytest.mark.parametrize(
    "name", sweep(["convolution", "softmax", "strided_update", "roll", "scatter_max"], ["softmax", "roll"])
)
def test_third_order(name):
    source, specs = PROGRAMS[name]
    rng = np.random.default_rng(2)
    check_gradient(define(source), arguments(specs, rng), rng, order=3)


@pytest.mark.parametrize("name", ["convolution", "adaptive_max", "dilation", "guarded_product", "scatter_max"])
def test_compiled_gradients_agree_with_the_reference(name):
    source, specs = PROGRAMS[name]
    function, rng = define(source), np.random.default_rng(3)
    args = arguments(specs, rng)
    args += [rng.normal(size=y.shape) for y in run(function, *args)]
    backward = tcdsl.grad(function)
    for ours, expected in zip(run(backward, *args, target="cpu"), run(backward, *args), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-10, atol=1e-12)


def random_subscript(chance, depth=0):
    terms = [f"{chance.choice([-2, -1, 1, 1, 2, 3, 's'])}*{i}" for i in chance.sample("ijk", chance.randint(1, 2))]
    if depth < 2 and chance.random() < 0.4:
        terms[0] = f"({random_subscript(chance, depth + 1)}) {chance.choice('/%')} {chance.choice('23sN')}"
    return " + ".join([*terms, str(chance.randint(-1, 2))])


@pytest.mark.parametrize("seed", sweep(range(60), quick=range(12)))
def test_random_subscripts_and_ranges(seed):
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    first, second, third = (random_subscript(chance) for _ in range(3))
    ranges = f"j in {chance.choice(['0:3', 'i:4', '-1:2'])}, k in {chance.choice(['0:2', '0:j + 1', 'i - j:3'])}"
    guard = chance.choice(["true", "(i + k) % 2 == 0", "j != k", "i + j < N"])
    source = f"""def f(double(N, M) X, double(L) W, int s) -> (double(4) Y) {{
      Y(i) +=! (X({first}, {second}) ?? 1) * (W({third}) ?? 1) * (i + 2*j + 5*k + s) where {ranges}, if {guard}
    }}"""
    check_gradient(define(source), arguments([(5, 4), (6,), 2], rng), rng, order=1 + seed % 2)
