"""The benchmarks' peers compute what our side does."""

import dataclasses
import functools
import itertools

import pytest

from benchmarks import (
    cliffs,
    complex_numbers,
    contractions,
    dynamic_kernels,
    everyday,
    extras,
    formulas,
    integers,
    losses,
    matmul,
    onnx_conv,
    scaling,
    size_streams,
    under_jit,
)
from benchmarks.harness import TOLERANCES, Settings, disagreements
from benchmarks.layers import Layer, random_arrays
from benchmarks.workload import RESULTS, load
from tests.support.sweeps import sweep

WORKLOADS = formulas.WORKLOADS | extras.WORKLOADS
SMALL = {
    "conv_bias_relu": {"N": 2, "C": 3, "H": 5, "W": 6, "M": 4},
    "cost_volume": {"N": 2, "C": 3, "H": 5, "W": 6, "R": 2},
    "locally_connected": {"N": 2, "C": 3, "H": 6, "W": 7, "OH": 4, "OW": 5, "M": 7, "K": 3},
    "window_attention": {"B": 2, "T": 12, "D": 5, "R": 4},
    "lower_matmul": {"N": 5, "M": 7},
    "l1_distances": {"N": 5, "M": 7, "D": 3},
    "dilation": {"N": 2, "C": 3, "H": 6, "W": 7, "K": 3},
    "small_matmuls": {"B": 2, "N": 3, "M": 4, "K": 5},
    "layer_norm": {"N": 5, "D": 7},
    "gaussian_sum": {"N": 5, "M": 7, "D": 3},
    "min_plus": {"N": 5, "K": 6, "M": 7},
    "pixel_filter": {"N": 2, "C": 3, "HX": 6, "WX": 7, "H": 4, "W": 5, "K": 3},
    "conv4d": {"N": 2, "C": 3, "T": 4, "D": 3, "H": 5, "W": 6, "M": 4, "K": 2},
    "stencil3d": {"D": 3, "H": 4, "W": 5},
    "distillation_loss": {"N": 5, "V": 7},
    "bilateral_filter": {"C": 2, "H": 6, "W": 7, "K": 3},
    "additive_scores": {"B": 2, "N": 3, "M": 4, "D": 5},
    "gravity": {"N": 7, "D": 3},
}
CASES = itertools.product([*load(formulas.SOURCE), *load(extras.SOURCE)], RESULTS)
STREAM_CASES = [(name, result) for name, stream in size_streams.STREAMS.items() for result in stream.results]
QUICK = [("conv_bias_relu", "gradient"), ("cost_volume", "forward"), ("pixel_filter", "forward")]


@pytest.mark.parametrize(("name", "result"), sweep(CASES, QUICK))
def test_each_formulation_agrees_with_its_def(name, result):
    workload = dataclasses.replace(WORKLOADS[name], sizes=SMALL[name])
    case = workload.case(result, compiles=False)
    # A JAX gradient is made from the same formulation, and takes far longer to compile.
    jitted = workload.jax_peers(result) if result == "forward" or name == "window_attention" else {}
    assert disagreements(dataclasses.replace(case, peers={**case.peers, **jitted})) == {}


@pytest.mark.parametrize(
    "product",
    [integers.matmul(9, 21, 10), integers.linear(1, 8, 9), integers.batched(2, 3, 5), integers.conv(1, 3, 2, 7, 3, 2)],
)
def test_each_integer_product_agrees_with_its_peers(product):
    assert disagreements(integers.case("small", "all", product, *product.arrays("int8"))) == {}


def test_a_complex_product_agrees_with_its_peers():
    formula = complex_numbers.product(3, 4, 5, "conj(A(k, m))", "B(n, k)")
    assert disagreements(formula.case("small", "matmul", "complex64")) == {}


SMALL_CASES = {
    "onnx": lambda: onnx_conv.case("all", "small", Layer((2, 4, 9, 7), (6, 2, 3, 3), 2, 1, 2, groups=2)),
    "onnx transposed": lambda: onnx_conv.case("all", "small", Layer((1, 3, 5), (3, 2, 4), 2, 1, transposed=True)),
    "contraction": lambda: contractions.case("all", "abcd-aebf-dfce", (2, 3, 4, 5, 6, 7)),
    "matmul": lambda: matmul.Product(3, 5, 7, "A", "float64").case("all"),
    "linear": lambda: everyday.linear(3, 5, 7).case("small", "all", "training"),
    "embedding": lambda: everyday.embedding(9, 5, 3).case("small", "all", "training"),
    "group_norm": lambda: everyday.group_norm((2, 6, 3, 5), 2, "channels-last").case("small", "all", "training"),
    "batch_norm": lambda: losses.batch_norm((2, 6, 3, 5), "channels-last").case("small", "all", "training"),
    "linear_cross_entropy": lambda: losses.linear_cross_entropy(9, 5, 7).case("small", "all", "training"),
    "under_jit": lambda: under_jit.training("small", under_jit.PROGRAM.distances, random_arrays((5, 3), (4, 3)), 1),
    "deformable": lambda: cliffs.deformable("gradient", 1, 2, 5),
    **{name: functools.partial(cliffs.byte_map, name, 20) for name in cliffs.FILTERS["name"][1:]},
}


@pytest.mark.parametrize("name", sweep(SMALL_CASES, quick=["onnx", "contraction", "matmul", "linear", "edge_padding"]))
def test_a_small_case_of_each_suite_agrees_with_its_peer(name):
    assert disagreements(SMALL_CASES[name]()) == {}


def test_every_contraction_has_a_size_for_each_label():
    for name, sizes in itertools.chain(*(each.items() for each in contractions.CONTRACTIONS.values())):
        result, left, right = map(set, name.split("-"))
        assert result == left ^ right and len(sizes) == len(left | right)


def test_the_main_stage_is_the_one_with_the_most_arithmetic():
    (call,) = scaling.calls(Settings({"name": {"single"}, "result": {"forward"}}, 1))
    assert scaling.main_chunks(call, [("Other", 500), ("W, O", 70), ("I", 3)]) == 70
    found = scaling.stages(call.kernel)
    assert scaling.main_chunks(call, found) == max(chunks for _, chunks in found) > 1


@pytest.mark.parametrize(("name", "result"), sweep(STREAM_CASES, quick=[("scatter", "gradient")]))
def test_a_stream_times_each_size_and_checks_it(name, result):
    stream = size_streams.STREAMS[name]
    assert len(set(stream.sizes)) == 100
    measured = dataclasses.replace(stream, sizes=sorted(stream.sizes)[:3]).measure(result)
    assert len(measured.ours) == len(measured.theirs) == 3
    assert measured.error < TOLERANCES["float32"]


@pytest.mark.parametrize("name", sweep(formulas.WORKLOADS, quick=["small_matmuls"]))
def test_one_kernel_with_dynamic_sizes_serves_two_cases(name):
    workload, kinds = dataclasses.replace(WORKLOADS[name], sizes=SMALL[name]), list(dynamic_kernels.CHANGING[name])
    problem = functools.partial(dynamic_kernels.workload_problem, workload, "forward")
    cases = list(dynamic_kernels.contests(name, problem, kinds[-1:], Settings({"dynamic": set(), "size": set()}, 1)))
    assert [disagreements(case) for case in cases] == [{}, {}]
    typical, changed = (case.ours for case in cases)
    assert typical.func is changed.func and typical().shape != changed().shape
