"""TF32 at fast precision, and the layouts of the tensor cores' tiles, against NumPy and PyTorch."""

import itertools
import re

import ml_dtypes
import numpy as np
import pytest
import torch

import tcdsl
from benchmarks.layers import PASSES, Layer
from tcdsl.driver.recipe import Recipe
from tcdsl.support.thresholds import Thresholds
from tests.support.cuda.toolchain import ON_GPU
from tests.support.defs import last_def
from tests.support.random_sizes import declared
from tests.support.recipes import following
from tests.support.sweeps import crossed, sweep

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


LAYERS = {
    "strided": Layer((2, 16, 9, 8), (24, 16, 3, 3), stride=2, pad=1),
    "grouped": Layer((2, 32, 21), (32, 16, 5), pad=3, dilation=2, groups=2),
    "transposed": Layer((2, 16, 5, 4), (16, 16, 4, 4), stride=2, pad=1, transposed=True),
}
ALWAYS_COPIED = Recipe(Thresholds(gpu_launch_bytes=0, gpu_narrow_load_bytes=1e9))


def by_pytorch(layer, I, W, d_O):
    I, W, d_O = (torch.tensor(array.astype(np.float64), requires_grad=True) for array in (I, W, d_O))
    function = getattr(torch.nn.functional, f"conv{'_transpose' * layer.transposed}{I.ndim - 2}d")
    O = function(I, W, None, layer.stride, layer.pad, dilation=layer.dilation, groups=layer.groups)
    return {name: x.detach().numpy() for name, x in zip(PASSES, (O, *torch.autograd.grad(O, (I, W), d_O)), strict=True)}


@pytest.mark.parametrize("pass_, name, dtype, copied", crossed(PASSES, LAYERS, [np.float16, np.float32], [True, False]))
def test_convolution_in_nchw(run, plans, fast, pass_, name, dtype, copied):
    layer = LAYERS[name]
    given = integers(layer.input, layer.weight, layer.output, dtype=dtype)
    function = last_def(layer.function(pass_).source)
    plans.draw(f"{pass_} {name} {copied}")
    actual = run(following(function, ALWAYS_COPIED) if copied else function, **layer.arguments(pass_, *given))
    expected = by_pytorch(layer, *given)[pass_]
    np.testing.assert_array_equal(actual.reshape(expected.shape), expected)
    assert [plan.tensor_type.bytes for plan in plans] == [actual.itemsize]


@pytest.mark.parametrize("batch, is_copied", [(1, False), (64, True), (tcdsl.Dynamic(64), True)])
def test_only_a_large_convolution_gets_copies_with_channels_last(plans, batch, is_copied):
    I, W = tcdsl.Spec((batch, 64, 28, 28), "float16"), tcdsl.Spec((64, 64, 3, 3), "float16")
    tcdsl.compile(last_def(tcdsl.library("conv").conv2d.source), I, W, pad=1, target="cuda:sm_90")
    assert all(copy.is_async and copy.width == 8 for copy in plans[-1].copies) == is_copied


@pytest.mark.parametrize("width, is_copied", [(384, True), (496, False)])
def test_copies_keep_to_the_budget(fast, width, is_copied):
    function = last_def("""def f(float(B, C, N) X, float(D, C, 3) U, float(C, D, 3) V) -> (Y) {
      T(b, d, x) +=! X(b, c, x + k) * U(d, c, k)
      Y(b, c, x) +=! T(b, d, x + k) * V(c, d, k)
    }""")
    specs = [tcdsl.Spec(shape, "float32") for shape in ((256, 64, 1024), (width, 64, 3), (64, width, 3))]
    kernel, unit = tcdsl.compile(function, *specs, target="cuda:sm_90"), 256 * 64 * 1024 * 4
    assert kernel.workspace_bytes <= 8 * unit + 2**25
    assert (kernel.workspace_bytes > 256 * width * 1022 * 4 + unit) == is_copied


def test_copies_with_run_time_sizes(run, plans):
    function = following(tcdsl.library("conv").conv1d, ALWAYS_COPIED)
    (W,) = integers((16, 16, 3), dtype=np.float16)
    signature = declared(function, tcdsl.Spec((tcdsl.Dynamic(2), 16, tcdsl.Dynamic(20)), "float16"), W)
    for batch, length in (3, 37), (1, 3), (0, 9):
        (I,) = integers((batch, 16, length), dtype=np.float16)
        expected = torch.nn.functional.conv1d(torch.tensor(I).float(), torch.tensor(W).float())
        np.testing.assert_array_equal(run(function, I, W, declared=signature), expected)
    assert [copy.width for copy in plans[0].copies] == [8, 8]


def test_a_copy_is_made_again_after_its_array_changes(run):
    function = last_def("""def f(half(C, N) X, half(C, C, 3) W) -> (half(C, N) Y, half(C, N) Z, half(C, N) T) {
      T(c, x) = X(c, x)
      Y(m, x) +=! (T(c, x + k - 1) ?? 0) * W(m, c, k)
      T(c, 0) = Y(c, 1) > 0 ? 1 : 0
      Z(m, x) +=! (T(c, x + k - 1) ?? 0) * W(m, c, k)
    }""")
    arguments = integers((16, 21), (16, 16, 3), dtype=np.float16)
    expected = tcdsl.compile(function, *arguments, target="reference")(*arguments)
    np.testing.assert_array_equal(run(following(function, ALWAYS_COPIED), *arguments), expected)


@pytest.mark.parametrize("dtype", sweep([torch.float16, torch.bfloat16], quick=[torch.bfloat16]))
def test_an_operator_and_its_backward_pass(randn, plans, dtype):
    I, W, B = (randn(*shape).round().to(dtype).requires_grad_() for shape in ((2, 16, 7, 6), (8, 16, 3, 3), (8,)))
    d_O, results = randn(2, 8, 4, 3).round(), []
    for conv2d, type in (tcdsl.ops.conv2d, dtype), (torch.nn.functional.conv2d, torch.float64):
        O = conv2d(I.to(type), W.to(type), B.to(type), stride=2, padding=1)
        results.append([O.to(dtype), *torch.autograd.grad(O, (I, W, B), d_O.to(type))])
    assert all(map(torch.equal, *results))
    assert len(plans) >= 3 and all(plan.tensor_type for plan in plans)


def test_a_moved_factor_is_summed_again_only_by_the_blocks_that_need_it(run, plans, fast):
    function = last_def(
        "def f(float(M, K) A, float(K, N) B, float(M) S) -> (C) { C(i, j) +=! A(i, k) * (B(k, j) * S(i)) }"
    )
    a, b, s = integers((70, 24), (24, 40), 70)
    a[69], b[:, 39], s[69] = 2.0**100, b[:, 39] * 2.0**40, 2.0**-100  # only the moved form overflows
    s[3] = np.inf
    signature = declared(
        function, tcdsl.Spec((tcdsl.Dynamic(70), 24), "float32"), b, tcdsl.Spec((tcdsl.Dynamic(70),), "float32")
    )
    with np.errstate(invalid="ignore"):
        expected = (s[:, None, None].astype(np.float64) * a[:, :, None] * b).sum(1)
    np.testing.assert_array_equal(run(function, a, b, s, declared=signature), expected)
    assert plans[0].tensor_type and "__syncthreads_or" in tcdsl.compile(function, a, b, s, target="cuda").emit("cuda")


def test_code_for_sm_80_fits_the_shared_memory_of_sm_86():
    square = tcdsl.Spec((4096, 4096), "float16")
    text = tcdsl.compile(last_def(MATMUL), square, square, target="cuda:sm_80").emit("cuda")
    assert 48 * 1024 < int(re.search(r"(\d+) bytes of dynamic shared memory", text)[1]) <= 99 * 1024
