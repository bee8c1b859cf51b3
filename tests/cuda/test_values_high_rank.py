"""Rank 64, and many short axes, as CUDA."""

import numpy as np
import pytest

import tcdsl
from tests.support.high_rank import all_pairs, marginal, some_twos, transpose
from tests.support.sweeps import long


@pytest.mark.parametrize(
    ("case", "rank", "twos"),
    [long(transpose, 64, 14), (all_pairs, 64, 3), long(marginal, 64, 14), long(transpose, 20, 18)],
)
def test_values_and_gradients(case, rank, twos, run):
    (f, value, gradient), x = case(rank), some_twos(rank, twos)
    seed = np.random.default_rng(1).uniform(0.5, 1.5, np.shape(value(x)))
    np.testing.assert_allclose(run(f, x), value(x), rtol=1e-12)
    np.testing.assert_allclose(run(tcdsl.grad(f), x, seed), gradient(x, seed), rtol=1e-12)
