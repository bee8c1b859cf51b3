"""The text that the back end emits for fixed targets, and what the schedules promise."""

import re

import numpy as np
import pytest

import tcdsl
from tcdsl import Spec
from tests.support.sweeps import crossed

CONV = tcdsl.library("conv")


def conv_kernel(wrt, target, input, weight, **options):
    function = CONV[f"conv{len(input) - 2}d"]
    arrays = {"I": Spec(input, "float32"), "W": Spec(weight, "float32")}
    if wrt:
        stride, pad = options.get("stride", 1), options.get("pad", 0)
        sizes = [(size + 2 * pad - taps) // stride + 1 for size, taps in zip(input[2:], weight[2:], strict=True)]
        arrays["d_O"] = Spec((input[0], weight[0], *sizes), "float32")
        function = tcdsl.grad(function, wrt=(wrt,))
    return tcdsl.compile(function, **arrays, **options, target=target)


@pytest.mark.parametrize("wrt", [None, "I", "W"])
def test_loops_of_a_strided_convolution(wrt, golden):
    kernel = conv_kernel(wrt, "cpu:haswell", (4, 16, 96), (16, 16, 3), stride=2, pad=1)
    golden(f"loops/conv1d_{wrt or 'forward'}.txt", kernel.emit("loops"))


def test_llvm_of_a_matmul(golden):
    matmul = tcdsl.define("def matmul(float(N, K) A, float(K, M) B) -> (C) { C(n, m) +=! A(n, k) * B(k, m) }").matmul
    kernel = tcdsl.compile(matmul, Spec((12, 40), "float32"), Spec((40, 16), "float32"), target="cpu:haswell")
    golden("llvm/matmul_haswell.ll", kernel.emit("llvm"))


WIDEST_FMA = {
    "neoverse-n1": r"fmla\s+v\d+\.4s",
    "haswell": r"vfmadd\w+ps.*%ymm",
    "skylake-avx512": r"vfmadd\w+ps.*%zmm",
}


@pytest.mark.parametrize("cpu, wrt", crossed(WIDEST_FMA, ["I", "W", None]))
def test_convolutions_use_the_widest_vector_fma(cpu, wrt):
    kernel = conv_kernel(wrt, f"cpu:{cpu}", (2, 64, 28, 28), (64, 64, 3, 3), pad=1)
    assert len(re.findall(WIDEST_FMA[cpu], kernel.emit("asm"))) >= 8


@pytest.mark.parametrize("cpu", ["haswell", "znver4"])
def test_addresses_from_a_frozen_pointer_stay_displacements(cpu):
    kernel = conv_kernel(None, f"cpu:{cpu}", (2, 64, 28, 28), (64, 64, 3, 3), pad=1)
    assert "freeze ptr" in kernel.emit("llvm")
    step = max(re.split(r"\n\.LBB\w+:|\n\tj", kernel.emit("asm")), key=lambda block: block.count("vfmadd"))
    assert step.count("vfmadd") >= 8 and len(re.findall(r"\t(?:add|lea|inc|imul)q", step)) <= 4


@pytest.mark.parametrize(
    "wrt, shapes",
    crossed([None, "I", "W"], [((2, 32, 16, 32, 32), (32, 32, 3, 3, 3)), ((8, 512, 7, 7), (512, 512, 3, 3))]),
)
def test_scratch_memory_is_within_the_arguments_size(wrt, shapes):
    input, weight = shapes
    kernel = conv_kernel(wrt, "cpu", input, weight, pad=1)
    arguments = 4 * (2 * np.prod(input) + np.prod(weight))
    assert 0 < kernel.workspace_bytes <= arguments + 4 * 2**20 * tcdsl.get_num_threads()


def test_an_infinite_weight_does_not_leak_through_a_guard_that_packing_absorbed():
    random = np.random.default_rng(0)
    I, W, d_O = (random.standard_normal(shape, np.float32) for shape in [(2, 64, 499), (64, 64, 5), (2, 64, 499)])
    W[5, 7, 0] = np.inf
    backward = tcdsl.grad(CONV.conv1d, wrt=("I",))
    assert "spoiled" in tcdsl.compile(backward, I, W, d_O=d_O, pad=2, target="cpu:haswell").emit("loops")
    d_I = backward(I, W, d_O=d_O, pad=2)
    assert np.isfinite(d_I[:, 7, -2:]).all()
    expected = tcdsl.compile(backward, I, W, d_O=d_O, pad=2, target="reference")(I, W, d_O=d_O)
    np.testing.assert_allclose(d_I, expected, rtol=1e-4, atol=1e-4)
