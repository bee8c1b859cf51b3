"""Derivatives of defs with loops are right to any order, by `grad`, `jvp`, `vjp` and autograd."""

import numpy as np
import pytest

import tcdsl
from tests.support.defs import as_tuple, run
from tests.support.differences import check_gradient, check_tangent
from tests.support.differentiable_loops import LOOPS, loop_arguments, loop_def
from tests.support.sweeps import sweep


def seeds_for(f, args, rng):
    return [np.asarray(rng.normal(size=y.shape)) for y in run(f, *args)]


@pytest.mark.parametrize("name", LOOPS)
def test_first_order_matches_differences(name):
    rng, f = np.random.default_rng(0), loop_def(name)
    args = loop_arguments(rng)
    check_gradient(f, args, rng)
    check_tangent(f, args, rng)


@pytest.mark.parametrize("name", sweep(LOOPS, quick=["gates", "state read at both ends", "chain", "pointer", "lu"]))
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
