"""Complex numbers as CUDA, and in arrays on a GPU."""

import numpy as np
import pytest

import tcdsl
from tests.support import defs
from tests.support.complex_formulas import ELEMENTWISE, assert_near, elementwise, numbers, operands
from tests.support.cuda.device_arrays import Interface
from tests.support.defs import as_tuple, define
from tests.support.differences import random_like
from tests.support.properties import defined, seeds_to_try, showing
from tests.support.random_programs.complexes import complex_case
from tests.support.sweeps import sweep

SEEDS = seeds_to_try("TCDSL_TEST_GPU_PROGRAMS", rounds=1)
MATMUL = define("def f(num(M, K) A, num(K, N) B) -> (C) { C(i, j) +=! A(i, k) * conj(B(k, j)) }")

pytestmark = pytest.mark.filterwarnings("ignore::tcdsl.support.errors.SourceWarning")


@pytest.mark.parametrize("formula", sweep(ELEMENTWISE, ["log(a) * sqrt(b) * x"]))
def test_maps(formula, run):
    args = operands(np.random.default_rng(0), 37, "complex64")
    assert_near(run(elementwise(formula, "complex64"), *args), ELEMENTWISE[formula](np, *args))


@pytest.mark.parametrize("m, k, n", sweep([(70, 9, 66), (16, 200, 12), (1, 64, 80), (80, 64, 1)], [(70, 9, 66)]))
def test_matrix_products(m, k, n, run):
    a, b = (numbers(np.random.default_rng(0), *shape, dtype="complex64") for shape in ((m, k), (k, n)))
    assert_near(run(MATMUL, a, b), a @ b.conj())


def test_nvrtc_takes_every_builtin(nvrtc):
    f = elementwise(" + ".join(f"({formula})" for formula in ELEMENTWISE), "complex64")
    assert tcdsl.compile(f, *operands(np.random.default_rng(0), 37, "complex64"), target="cuda:sm_80").emit("ptx")


@pytest.mark.parametrize("seed", sweep(SEEDS, []))
def test_a_random_program(seed, run):
    case, rng = complex_case(seed), np.random.default_rng(seed)
    function, arguments = defined(case)
    if seed % 3 == 0:
        seeds = [random_like(y, rng) for y in defs.run(function, *arguments)]
        function, arguments = tcdsl.grad(function), [*arguments, *seeds]
    with showing(seed, case):
        for ours, theirs in zip(as_tuple(run(function, *arguments)), defs.run(function, *arguments), strict=True):
            assert_near(ours, theirs, roundings=100_000)


def test_views_of_arrays_on_a_gpu(gpu):
    scale, z = define("def f(num(N) Z, num a) -> (Y) { Y(i) = a * Z(i) }"), numbers(np.random.default_rng(0), 9)
    y = scale(Interface.of(z)[::-2], 2j)
    np.testing.assert_array_equal(np.asarray(y[1:]), 2j * z[::-2][1:])
