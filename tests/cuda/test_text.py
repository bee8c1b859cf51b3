"""The CUDA text: golden files, what the schedules promise, and that all of it compiles without spills."""

import itertools
import re

import numpy as np
import pytest

import tcdsl
from tcdsl import Spec
from tcdsl.api.function import routine_of
from tcdsl.arith.sizes import shape_of
from tcdsl.runtime.cuda.nvrtc import compile_cuda
from tests.support.defs import last_def
from tests.support.differentiable import FLOAT_BUILTINS
from tests.support.paths import ROOT
from tests.support.sweeps import long, sweep

WORKLOADS = tcdsl.load(ROOT / "benchmarks" / "workloads.tc")
LIBRARY = {
    name: program[name]
    for file in (ROOT / "library").glob("*.tc")
    for program in [tcdsl.library(file.stem)]
    for name in program
}

IMAGES, PLANES, FILTERS = (8, 64, 1, 56, 56), (8, 2, 32, 1, 56, 56), (2, 32, 32, 1, 3, 3)
WINDOW = (1, 28, 28, 1, 3, 3, 1, 2, 2, 0, 1, 1)
HEADS, TABLE = (4, 8, 256, 64), (Spec((4096,), "int64"), (30000, 256))
LOGITS, LABELS = (4096, 1000, 1), Spec((4096, 1), "int64")
WARP = (8, 3, 128, 128), (8, 16384, 2)
LENGTHS = Spec((32,), "int64")
ALIGNMENT = ((200, 32, 29), Spec((1280,), "int64"), LENGTHS, LENGTHS, Spec((), "int64"), 39, 0, False)
# A tuple is the shape of an array, and a number a scalar.
CALLS = {
    "conv_bias_relu": ((8, 64, 56, 56), (64, 64, 3, 3), (64,)),
    "cost_volume": ((4, 64, 48, 64), (4, 64, 48, 64), 4),
    "locally_connected": ((16, 16, 18, 18), (16, 16, 32, 16, 3, 3)),
    "window_attention": ((8, 1024, 64), (8, 1024, 64), (8, 1024, 64), 64),
    "lower_matmul": ((1024, 1024), (1024, 1024)),
    "l1_distances": ((512, 128), (512, 128)),
    "dilation": ((4, 32, 64, 64), (32, 5, 5)),
    "small_matmuls": ((500, 26, 72), (500, 26, 72)),
    "layer_norm": ((4096, 768), (768,), (768,)),
    "gaussian_sum": ((4096, 3), (4096, 3), (4096,)),
    "adaptive_avg_pool": (IMAGES, 1, 10, 10),
    "adaptive_max_pool": (IMAGES, 1, 10, 10),
    "adaptive_max_pool_with_indices": (IMAGES, 1, 7, 7),
    "adaptive_avg_pool_keeping": (IMAGES, 0, 1, 0),
    "adaptive_max_pool_keeping": (IMAGES, 0, 0, 10),
    "adaptive_max_pool_keeping_with_indices": (IMAGES, 1, 7, 0),
    "attention": (HEADS, HEADS, HEADS, Spec((1, 1, 256, 256), "bool"), (1, 1, 1, 1), 0.125, 1),
    "attention_dropout": (HEADS, HEADS, HEADS, Spec((1, 1, 1, 1), "bool"), (1, 1, 1, 1), 0.125, 0.1, 7, 1),
    "conv1d": ((8, 64, 1000), (64, 64, 5), 2, 2),
    "conv2d": ((8, 3, 224, 224), (64, 3, 7, 7), 2, 3),
    "conv3d": ((2, 32, 16, 32, 32), (32, 32, 3, 3, 3), 1, 1),
    "grouped": ((8, 128, 1, 1, 56, 56), (128, 1, 1, 1, 3, 3), 1, 56, 56, 1, 1, 1, 0, 1, 1),
    "grouped_bias": (PLANES, FILTERS, (2, 32), 1, 54, 54),
    "transposed": (PLANES, FILTERS, 1, 113, 113, 1, 2, 2),
    "transposed_bias": (PLANES, FILTERS, (2, 32), 1, 58, 58),
    "linear": ((512, 768), (3072, 768)),
    "linear_bias": ((8, 512), (1000, 512), (1, 1000)),
    "embedding": TABLE,
    "embedding_by_frequency": TABLE,
    "group_norm": ((8, 32, 4, 3136), (32, 4), (32, 4)),
    "spread_group_norm": ((8, 32, 4, 3136), (32, 4), (32, 4)),
    "rms_norm": ((4096, 768), (768,)),
    "batch_norm": ((8, 64, 3136), *[(64,)] * 4),
    "batch_norm_training": ((8, 64, 3136), *[(64,)] * 4),
    "class_losses": (LOGITS, LABELS, (1000,)),
    "class_loss": ((8, 21, 4096), Spec((8, 4096), "int64"), (21,)),
    "smoothed_losses": (LOGITS, LABELS, (1000,), 0.1),
    "smoothed_loss": (LOGITS, LABELS, (1000,), 0.1),
    "soft_losses": (LOGITS, LOGITS, (1000,)),
    "soft_loss": (LOGITS, LOGITS, (1000,)),
    "linear_losses": ((2048, 256), (8000, 256), Spec((2048,), "int64")),
    "linear_loss": ((2048, 256), (8000, 256), Spec((2048,), "int64")),
    "divisors": (1, 56, 56, *WINDOW, 0, 0),
    "avg_pool": (IMAGES, *WINDOW, 0, 0),
    "integer_avg_pool": (Spec(IMAGES, "int64"), *WINDOW, 1, 0),
    "winners": (IMAGES, *WINDOW, 1, 1, 1, 9, 3, 1),
    "best_tap": (IMAGES, *WINDOW, 1, 1, 1),
    "max_pool": (IMAGES, *WINDOW, 1, 1, 1),
    "max_pool_with_indices": (IMAGES, *WINDOW, 1, 1, 1),
    "short_max_pool_with_indices": (IMAGES, *WINDOW, 1, 1, 1),
    "softmax": ((4096, 1000, 1),),
    "log_softmax": ((8, 21, 4096),),
    "selective_scan": ((2, 1024, 384), (2, 1024, 384), (384, 16), (2, 1024, 16), (2, 1024, 16)),
    "lfilter": ((64, 48000), (5,), (5,)),
    "fir_filter": ((64, 48000), (101,), (1,)),
    **dict.fromkeys(["nearest", "bilinear", "bicubic"], (*WARP, 2, False)),
    **{name: (*WARP, False) for name in LIBRARY if name.endswith(("_zeros", "_border", "_reflection"))},
    "cubic_window": (WARP[1], 0, 128, 2, False),
    **dict.fromkeys(["pixel", "reflected", "nearby"], ((), (), True)),
    **dict.fromkeys(["tent", "cubic"], ((), 1)),
    "clipped": ((), (), ()),
    "padded": ((), (), 2, True),
    "cell": ((),),
    "ctc_losses": ALIGNMENT,
    "ctc_total": (*ALIGNMENT, True),
}
# NVRTC takes about a second for each, so `make test` has one of each kind of schedule.
QUICK = [
    *((name, 80) for name in ("locally_connected", "embedding", "adaptive_avg_pool", "softmax")),
    *((name, 90) for name in ("divisors", "best_tap", "layer_norm", "linear")),
]


def text_of(function, *given, dtype="float32", arch=80):
    arguments = [Spec(x, dtype) if isinstance(x, tuple) else x for x in given]
    return tcdsl.compile(function, *arguments, target=f"cuda:sm_{arch}").emit("cuda")


@pytest.mark.parametrize("name, arch", sweep(itertools.product([*WORKLOADS, *LIBRARY], [80, 90]), quick=QUICK))
def test_a_def_and_its_gradient_compile_without_spills(name, arch, nvrtc):
    function = LIBRARY[name] if name in LIBRARY else WORKLOADS[name]
    arguments = [Spec(x, "float32") if isinstance(x, tuple) else x for x in CALLS[name]]
    kernels = [tcdsl.compile(function, *arguments, target=f"cuda:sm_{arch}")]
    definition, sizes = routine_of(function).definition, dict(kernels[0]._prepared.signature.sizes)
    outputs = [definition.tensors[output] for output in definition.outputs]
    if seeds := {f"d_{y.name}": Spec(shape_of(y, sizes), "float32") for y in outputs if y.type.is_float}:
        kernels.append(tcdsl.compile(tcdsl.grad(function), *arguments, **seeds, target=f"cuda:sm_{arch}"))
    for text in (kernel.emit("cuda") for kernel in kernels):
        usage = compile_cuda(text, arch).usage
        assert len(usage) == text.count("__global__") > 0
        assert {symbol: used.spill_bytes for symbol, used in usage.items() if used.spill_bytes} == {}
        text = text.replace("atomicAdd(&d_Weight", "")  # many samples share the weight of a class
        assert "atomic" not in text or name.startswith(("embedding", "ctc_", "nearest", "bilinear", "bicubic"))


GOLDEN = {
    "map": (
        "def scale(half(N) X, float a) -> (half(N) Y) { Y(i) = max(a * X(i) + 1, 0) }",
        Spec((2**20,), "float16"),
        2.0,
    ),
    "transpose": ("def transpose(float(N, M) X) -> (Y) { Y(j, i) = X(i, j) }", (1000, 512)),
    "total": ("def total(float(N) X) -> (S) { S +=! X(i) }", (10**8,)),
    "run_time_sizes": (
        "def rows(float(N, D) X) -> (S) { S(n) +=! X(n, d) }",
        (tcdsl.Dynamic(4096), tcdsl.Dynamic(1000)),
    ),
    "scatter": ("def count(int(N) P) -> (int(256) H) { H(P(i)) +=! 1 }", Spec((5000,), "int32")),
    "softmax": (
        "def softmax(float(N, D) X) -> (Y) {\n  top(n) max=! X(n, d)\n  E(n, d) = exp(X(n, d) - top(n))\n"
        "  sum(n) +=! E(n, d)\n  Y(n, d) = E(n, d) / sum(n)\n}",
        (4096, 1024),
    ),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_text(name, golden):
    source, *given = GOLDEN[name]
    golden(f"cuda/{name}.cu", text_of(last_def(source), *given))


@pytest.mark.parametrize("name", ["layer_norm", "gaussian_sum", "softmax", "log_softmax", "group_norm"])
def test_a_row_wise_chain_is_one_launch_with_no_workspace(name):
    text = text_of(LIBRARY.get(name) or WORKLOADS[name], *CALLS[name])
    assert text.count("__global__") == 1
    assert "with 0 bytes of workspace" in text


@pytest.mark.parametrize(("size", "is_wide"), [(2**31 - 1024, False), (2**31 + 1024, True)])
def test_offsets_are_64_bit_only_when_needed(size, is_wide):
    text = text_of(last_def("def copy(float(N) X) -> (Y) { Y(i) = X(i) }"), (size,))
    assert ("long long" in text) == is_wide


def test_an_empty_tensor_launches_nothing():
    assert "__global__" not in text_of(last_def("def f(float(N, M) X) -> (Y) { Y(i) +=! X(i, j) }"), (0, 5))


def test_products_and_sums_fuse_only_where_the_formula_does(nvrtc):
    """The gradient of a maximum finds its ties by computing the terms again, so they must round alike everywhere."""
    for body, is_fused in (("Y(i) = fma(X(i), Z(i), 1)", True), ("Y(i) = X(i) * Z(i) + 1", False)):
        text = text_of(last_def(f"def f(float(N) X, float(N) Z) -> (Y) {{ {body} }}"), (64,), (64,))
        ptx = compile_cuda(text, 80).ptx
        assert text.count("__global__") == 1
        assert ("fma.rn.f32" in ptx) == is_fused
        assert not re.search(r"\b(mul|add)\.f32", ptx)  # without a rounding mode, the assembler could fuse these


NAMES = """main threadIdx blockIdx j0 expf add Pack error block thread total t t2 class new this errno NULL EOF M_PI NAN
    INFINITY unix __half _ __global__ shared_memory nvcuda größe 入力 cudaSuccess wchar_t d_X X_2""".split()  # noqa: SIM905


def test_any_name_works(run, nvrtc):
    names = [name for name in NAMES if accepts(name)]
    assert {"main", "threadIdx", "j0", "errno"} <= {*names}
    parameters = ", ".join(f"float(N) {name}" for name in names)
    terms = " + ".join(f"{name}(i) * {weight}" for weight, name in enumerate(names))
    function = last_def(f"def main({parameters}) -> (stdout) {{ stdout +=! expm1(0) + {terms} }}")
    arrays = np.random.default_rng(0).integers(-9, 9, (len(names), 64)).astype(np.float32)
    assert run(function, *arrays) == np.arange(len(names)) @ arrays.sum(1)
    assert compile_cuda(text_of(function, *[(64,)] * len(names)), 80).cubin


def compiles(terms, dtype):
    function = last_def(f"def f(num(N) X) -> (Y) {{ Y(i) = {' + '.join(f'double({term})' for term in terms)} }}")
    return bool(compile_cuda(text_of(function, (33,), dtype=dtype), 80).cubin)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_builtin_compiles(dtype, nvrtc):
    assert compiles([f"{name}({', '.join(['X(i)'] * row.arity)})" for name, row in FLOAT_BUILTINS.items()], dtype)


@pytest.mark.parametrize("dtype", ["float32", long("float64")])
def test_every_cast_compiles(dtype, nvrtc):
    types = "bool int8 uint16 uint32 int64 uint64 float16 bfloat16 float32 float64"
    assert compiles(
        [f"{a}({b}(X(i)) + 1) + {a}({b}(X(i))) % 3" for a in types.split()[1:] for b in types.split()], dtype
    )


@pytest.mark.parametrize("type", ["float16", "bfloat16"])
def test_a_half_type_that_only_a_cast_uses_has_its_header(type, nvrtc):
    function = last_def(f"def f(float(N) X) -> (float(N) Y) {{ Y(i) = {type}(X(i)) * X(i) }}")
    assert compile_cuda(text_of(function, (33,)), 80).cubin


def accepts(name):
    try:
        last_def(f"def f(float(N) {name}) -> (Y) {{ Y(i) = {name}(i) }}")
    except tcdsl.Error:
        return False
    return True


def test_isinf_cannot_fuse_with_the_last_product_of_its_argument(nvrtc):
    """A plain `x - x` would become the product's rounding error, which is not 0."""
    ptx = compile_cuda(text_of(last_def("def f(float(N) X) -> (Y) { Y(i) = isinf(exp(X(i))) }"), (1,)), 80).ptx
    assert not re.search(r"\bsub\.f32\s+%\w+, (%\w+), \1;", ptx)


def test_a_long_map_of_prime_length_moves_vectors():
    text = text_of(last_def("def f(num(N) X) -> (Y) { Y(i) = 2 * X(i) }"), (10**7 + 19,))
    assert re.search(r"Pack<float, 4> \*\)&X\[", text)
    assert re.search(r"Pack<float, 4> \*\)&Y\[", text)


@pytest.mark.parametrize(
    ("source", "shapes"),
    [
        ("(float(M, K) A, float(K, N) B) -> (Y) { Y(i, j) +=! A(i, k) * B(k, j) }", [(70001, 40000), (40000, 70000)]),
        ("(float(N) A, float(K) B) -> (Y) { Y(i) +=! A(i + k) * B(k) }", [(2**31,), (10**5,)]),
    ],
)
def test_long_sums_with_huge_results_need_no_huge_workspace(source, shapes):
    function = last_def(f"def f{source}")
    assert tcdsl.compile(function, *(Spec(x, "float32") for x in shapes), target="cuda").workspace_bytes <= 2**30


def test_negative_strides_are_subtracted():
    text = text_of(last_def("def f(float(N, M) X) -> (float(N, M) Y) { Y(i, j) = X(N - 1 - i, j) }"), (37, 53))
    assert re.search(r" - .* \* 53", text)
    assert "* -" not in text
