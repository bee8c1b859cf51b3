"""Contractions as implicit matrix products, against the reference interpreter and PyTorch.

Small shapes would all get small tiles, so most cases also run under plans drawn at random from all that fit.
TCDSL_PLANS says how many. Each test defines its Function anew, so that no earlier plan is cached.
"""

import os
import random

import ml_dtypes
import numpy as np
import pytest
import torch

import tcdsl
from benchmarks.layers import FORMATS, LAYERS, PASSES, Layer, empty
from tcdsl.runtime.cuda.nvrtc import compile_cuda
from tests.support.defs import last_def
from tests.support.random_sizes import declared
from tests.support.sweeps import crossed, sweep

DRAWS = range(1, 1 + int(os.environ.get("TCDSL_PLANS", "1")))
MATMUL = "def f(num(M, K) A, num(K, N) B) -> (C) { C(i, j) +=! A(i, k) * B(k, j) }"


def arrays(*shapes, dtype=np.float32):
    generator = np.random.default_rng(0)
    if np.issubdtype(dtype, np.integer):
        return [generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype) for shape in shapes]
    return [generator.standard_normal(shape).astype(dtype) for shape in shapes]


def assert_close(actual, expected):
    assert actual.dtype == expected.dtype
    if np.issubdtype(actual.dtype, np.integer):
        np.testing.assert_array_equal(actual, expected)
        return
    # A 16-bit result may round either way; a wider one has the error of its sum.
    eps = float(ml_dtypes.finfo(actual.dtype).eps)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max()
    np.testing.assert_allclose(actual, expected, rtol=eps, atol=16 * min(eps, 2**-23) * scale)


def check(run, function, *arguments, **options):
    expected = tcdsl.compile(function, *arguments, target="reference")(*arguments)
    assert_close(run(function, *arguments, **options), expected)


@pytest.mark.parametrize("seed", [None, *DRAWS])
@pytest.mark.parametrize("shape", [(140, 72, 136), (133, 45, 71)], ids=["aligned", "ragged"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_matmul(run, plans, dtype, shape, seed):
    rows, depth, columns = shape
    plans.draw(seed)
    check(run, last_def(MATMUL), *arrays((rows, depth), (depth, columns), dtype=dtype))
    assert [plan.tensor_type is not None for plan in plans] == [dtype is np.float16]


@pytest.mark.parametrize("seed", DRAWS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16, np.int8, np.int64])
def test_matmul_of_transposed_views(run, plans, dtype, seed):
    a, b = arrays((48, 136), (80, 48), dtype=dtype)
    plans.draw(seed)
    check(run, last_def(MATMUL), a.T, b.T)
    assert plans


def test_the_largest_tile(run, plans):
    plans.draw(1, lambda plan: plan.tile == (128, 128) and plan.share == (8, 8))
    check(run, last_def(MATMUL), *arrays((132, 40), (40, 260)))
    assert plans[0].threads == 256


def test_unaligned_arguments_get_no_vectors(run, plans):
    a, b = arrays(40 * 32 + 1, (32, 48))
    check(run, last_def(MATMUL), a[1:].reshape(40, 32), b)
    assert {copy.width for copy in plans[-1].copies} == {1}


def test_offsets_beyond_32_bits(run, plans):
    a, b = arrays((24, 20), (20, 36), dtype=np.int8)
    spread = np.zeros((24, 100_000_000), np.int8)[:, :20]
    spread[...] = a
    assert_close(run(last_def(MATMUL), spread, b), a.astype(np.int32) @ b)
    assert plans


def test_a_long_sum_is_split_and_accurate(run, plans):
    a, b = np.full((4, 40_000), 0.1, np.float32), np.ones((40_000, 4), np.float32)
    np.testing.assert_allclose(run(last_def(MATMUL), a, b), 4000, rtol=1e-5)  # one accumulator is 4e-4 off
    assert plans[0].splits > 4


SMALL_LAYERS = {
    "padded": Layer((2, 24, 9, 7), (20, 24, 3, 3), pad=1),
    "strided": Layer((2, 12, 11, 12), (16, 12, 3, 4), stride=2, pad=1),
    "grouped": Layer((3, 16, 37), (24, 8, 5), pad=3, dilation=2, groups=2),
    "transposed": Layer((2, 16, 6, 5), (16, 9, 4, 4), stride=2, pad=1, transposed=True),
}


def check_layer(run, layer, pass_, *given):
    I, W, d_O = (torch.tensor(array.astype(np.float64), requires_grad=True) for array in given)
    function = getattr(torch.nn.functional, f"conv{'_transpose' * layer.transposed}{I.ndim - 2}d")
    O = function(I, W, None, layer.stride, layer.pad, dilation=layer.dilation, groups=layer.groups)
    results = dict(zip(PASSES, (O, *torch.autograd.grad(O, (I, W), d_O)), strict=True))
    expected = results[pass_].detach().numpy().astype(given[0].dtype)
    actual = run(last_def(layer.function(pass_).source), **layer.arguments(pass_, *given))
    assert_close(actual.reshape(expected.shape), expected)


CONVOLUTIONS = [
    *[(name, format, np.float32) for name in ("padded", "strided") for format in FORMATS],
    ("grouped", "contiguous", np.float32),
    ("transposed", "channels-last", np.float32),
    ("padded", "channels-last", np.float16),
    ("strided", "contiguous", np.float16),
]


@pytest.mark.parametrize("seed", DRAWS)
@pytest.mark.parametrize("case, pass_", crossed(CONVOLUTIONS, PASSES))
def test_convolution(run, plans, case, pass_, seed):
    name, format, dtype = case
    layer = SMALL_LAYERS[name]
    given = [array.astype(dtype) for array in layer.arrays(format)]
    plans.draw(f"{seed} {format} {pass_} {dtype.__name__}")
    check_layer(run, layer, pass_, *given)
    assert plans


LARGE_LAYERS = [
    (LAYERS["dense"]["early"], "channels-last", np.float32, 90),
    (LAYERS["dense"]["volume"], "channels-last", np.float32, 80),
    (LAYERS["dense"]["strided"], "channels-last", np.float16, 80),
    (LAYERS["ragged"]["volume"], "contiguous", np.float32, 80),
    (LAYERS["ragged"]["strided"], "contiguous", np.float16, 90),
]


@pytest.mark.parametrize("case, pass_", crossed(LARGE_LAYERS, PASSES))
def test_large_tiles_do_not_spill(nvrtc, case, pass_):
    layer, format, dtype, arch = case
    given = [np.empty_like(empty(shape, format), dtype) for shape in (layer.input, layer.weight, layer.output)]
    kernel = tcdsl.compile(layer.function(pass_), **layer.arguments(pass_, *given), target=f"cuda:sm_{arch}")
    binary = compile_cuda(kernel.emit("cuda"), arch)
    assert {used.spill_bytes for used in binary.usage.values()} == {0}
    assert ("mma.sync" in binary.ptx) == (dtype is np.float16)


FORMULAS = {
    "epilogue": "C(i, j) +=! A(i, k) * B(k, j)  C(i, j) = max(C(i, j) + B(0, j), A(i, 0))",
    "sides": "C(i, j) +=! (A(i, k) * A(i, k) + 1) * (B(k, j) > 0 ? B(k, j) : 2)",
    "band": "C(i, j) +=! A(i, k) * B(k, j) where if i - 70 <= k && k <= i - 20",
    "corner": "C(i, j) +=! A(i, k) * B(k, j) where if j + 40 <= i",
    "condition": "C(i, j) +=! A(i, k) * B(k, j) where if B(k, j) > 0 && A(0, k) < 1",
    "gather": "C(i, j) +=! A(i, k) * (B(int(9 * A(1, k)), j) ?? 1)",
    "distance": "C(i, j) +=! abs(A(i, k) - B(k, j))",
    "tropical": "C(i, j) min=! A(i, k) + B(k, j) where if k <= j + 3 && A(i, k) < 1",
    "held": "C(i, j) +=! sign(B(k, j) - B(i % 7, j)) * A(i, k)",
}


def formula(name):
    return last_def(f"def f(num(M, K) A, num(K, N) B) -> (num(M, N) C) {{ {FORMULAS.get(name, name)} }}")


@pytest.mark.parametrize("seed", DRAWS)
@pytest.mark.parametrize(
    "name, dtype",
    [
        *[(name, np.float32) for name in FORMULAS],
        ("condition", np.float16),
        ("tropical", np.int32),
        ("held", np.float64),
    ],
)
def test_formula(run, plans, name, dtype, seed):
    plans.draw(f"{seed} {name}")
    check(run, formula(name), *arrays((133, 44), (44, 76), dtype=dtype))
    assert plans


@pytest.mark.parametrize("seed", DRAWS)
@pytest.mark.parametrize("name", sweep(FORMULAS, quick=["band", "tropical"]))
def test_formula_with_run_time_sizes(run, plans, name, seed):
    plans.draw(f"{seed} {name}")
    chance, function = random.Random(plans.seed), formula(name)
    varying = chance.sample("MKN", chance.randint(1, 3))
    typical = {"M": 133, "K": 44, "N": 76}
    m, k, n = (tcdsl.Dynamic(size) if letter in varying else size for letter, size in typical.items())
    signature = declared(function, tcdsl.Spec((m, k), "float32"), tcdsl.Spec((k, n), "float32"))
    for others in ({}, {"M": 200, "K": 7, "N": 9}, {"M": 2, "K": 65, "N": 129}):
        m, k, n = (others.get(letter, size) if letter in varying else size for letter, size in typical.items())
        check(run, function, *arrays((m, k), (k, n)), declared=signature)
    assert plans


@pytest.mark.parametrize("seed", DRAWS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_failed_guard_hides_infinities_on_either_side(run, plans, dtype, seed):
    a, b = arrays((70, 45), (45, 40), dtype=dtype)
    a[3, 20], a[50, 7], b[30, 5], b[44, 39] = np.nan, np.nan, np.inf, -np.inf
    plans.draw(seed)
    check(run, formula("C(i, j) +=! k <= i ? A(i, k) * B(k, j) : 0"), a, b)
    assert plans


def test_depthwise_convolution_is_declined(run, plans):
    layer = Layer((2, 8, 9, 9), (8, 1, 3, 3), pad=1, groups=8)
    check_layer(run, layer, "forward", *layer.arrays("contiguous"))
    assert not plans
