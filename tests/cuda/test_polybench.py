"""PolyBench's kernels with loops as CUDA, against NumPy and SciPy."""

import itertools

import numpy as np
import pytest

from tcdsl.driver.recipe import Recipe
from tests.end_to_end.test_polybench import PROBLEMS, PROGRAM, assert_close
from tests.support.defs import as_tuple
from tests.support.recipes import following
from tests.support.sweeps import sweep
from tests.support.thresholds import GPU_LOOP_FORMS


@pytest.mark.parametrize(
    "name, form", sweep(itertools.product(PROBLEMS, [None, *GPU_LOOP_FORMS]), quick=[("cholesky", None)])
)
def test_values(name, form, run):
    function = following(PROGRAM[name], Recipe(GPU_LOOP_FORMS[form])) if form else PROGRAM[name]
    arguments, expected = PROBLEMS[name](np.random.default_rng(0), 9)
    assert_close(as_tuple(run(function, *arguments)), expected)
