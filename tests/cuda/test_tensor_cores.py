"""TF32 at fast precision, and the layouts of the tensor cores' tiles, against NumPy and PyTorch."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import tcdsl
from tests.support.cuda.toolchain import ON_GPU
from tests.support.defs import last_def
from tests.support.sweeps import sweep

MATMUL = "def f(num(M, K) A, num(K, N) B) -> (C) { C(i, j) +=! A(i, k) * B(k, j) }"


@pytest.fixture
def fast():
    with tcdsl.options(precision="fast"):
        yield


def integers(*shapes, dtype=np.float32):
    """Every type holds these and their products' sums, so results are exact."""
    return [np.random.default_rng(k).integers(-2, 3, shape).astype(dtype) for k, shape in enumerate(shapes)]


def rounded(x):
    """To 11 bits, for normal numbers that are no ties."""
    fraction, exponent = np.frexp(x.astype(np.float64))
    return np.ldexp(np.round(fraction * 2**11) / 2**11, exponent)


LAYOUTS = list(itertools.product([np.float32, np.float16, ml_dtypes.bfloat16], ["CC", "CF", "FC", "FF"]))


@pytest.mark.parametrize("dtype, orders", sweep(LAYOUTS, quick=LAYOUTS[1:3] + LAYOUTS[5:6]))
def test_operands_in_either_order(run, plans, fast, dtype, orders):
    a, b = map(np.asarray, integers((72, 88), (88, 40), dtype=dtype), [dtype] * 2, orders)
    plans.draw(f"{dtype.__name__} {orders}")
    expected = a.astype(np.float32) @ b.astype(np.float32)
    np.testing.assert_array_equal(run(last_def(MATMUL), a, b), expected.astype(dtype))
    assert plans[0].tensor_type.bytes == a.itemsize and all(copy.is_async for copy in plans[0].copies)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_tf32_rounds_to_nearest_and_keeps_what_is_not_finite(run, fast, arch):
    a = np.random.default_rng(0).standard_normal((32, 16)).astype(np.float32)
    bits = a.view(np.uint32)
    bits |= 1
    bits[0, :3] = 0x3FFFFFFF, 0x3F800FFF, 0x3F801001  # up to the next power of 2, and either side of a tie
    expected = rounded(a)
    bits[1:6, 0] = 0x7F800000, 0xFF800000, 0x7FC00000, 0x7F800001, 0xFFFFFFFF
    expected[1:6] = np.nan
    expected[1:3, 0] = np.inf, -np.inf
    scale = np.float32(1 + 2**-11 + 2**-20)
    actual = run(last_def(MATMUL), a, np.eye(16, dtype=np.float32) * scale, arch=arch)
    np.testing.assert_array_equal(actual, expected * (1 + 2**-10))


@pytest.mark.parametrize(
    ("term", "dtype", "precision", "arch", "is_tf32"),
    [
        ("+=! A(i, k) * B(k, j)", "float32", "fast", 80, True),
        ("+=! exp(A(i, k)) * B(k, j)", "float32", "fast", 90, True),
        ("+=! A(i, k) * B(k, j)", "float32", "strict", 90, False),
        ("+=! A(i, k) * B(k, j)", "float32", "fast", 75, False),
        ("+=! A(i, k) * B(k, j)", "float64", "fast", 80, False),
        ("+=! A(i, k) * B(k, j)", "int32", "fast", 80, False),
        ("+=! abs(A(i, k) - B(k, j))", "float32", "fast", 80, False),
        ("max=! A(i, k) * B(k, j)", "float32", "fast", 80, False),
    ],
)
def test_only_fast_sums_of_float32_products_use_tf32(term, dtype, precision, arch, is_tf32):
    function = last_def(f"def f(num(M, K) A, num(K, N) B) -> (C) {{ C(i, j) {term} }}")
    with tcdsl.options(precision=precision):
        kernel = tcdsl.compile(function, *[tcdsl.Spec((64, 64), dtype)] * 2, target=f"cuda:sm_{arch}")
    assert ("mma.sync" in kernel.emit("cuda")) == ("tensor cores in TF32" in kernel.explain()) == is_tf32
    assert ("cp.async" in kernel.emit("cuda")) == ("asynchronous copies" in kernel.explain()) == (arch >= 80)


def test_half_on_the_oldest_gpus(run, plans):
    a, b = integers((40, 72), (72, 48), dtype=np.float16)
    np.testing.assert_array_equal(run(last_def(MATMUL), a, b, arch="sm_75"), a @ b)
    assert plans[0].tensor_type and (ON_GPU or not any(copy.is_async for copy in plans[0].copies))
