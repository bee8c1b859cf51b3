"""The machine code of the dense convolutions: tensor cores and asynchronous copies in every main loop, no spills."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import tcdsl
from benchmarks.layers import FORMATS, LAYERS, PASSES, empty
from tcdsl.runtime.cuda.nvrtc import compile_cuda
from tests.support.cuda.disassembly import count, disassembled, main_loop
from tests.support.sweeps import sweep

TYPES = {
    "tf32": (np.float32, "HMMA.1688.F32.TF32"),
    "half": (np.float16, "HMMA.16816.F32"),
    "bfloat16": (ml_dtypes.bfloat16, "HMMA.16816.F32.BF16"),
}
CASES = itertools.product(LAYERS["dense"], FORMATS, PASSES, TYPES, [80, 90])
QUICK = [
    ("early", "contiguous", "forward", "tf32", 90),
    ("strided", "channels-last", "d_I", "bfloat16", 80),
    ("volume", "contiguous", "d_W", "half", 90),
]


def machine_code(layer, format, pass_, dtype, arch, precision):
    given = [np.empty_like(empty(shape, format), dtype) for shape in (layer.input, layer.weight, layer.output)]
    with tcdsl.options(precision=precision):
        kernel = tcdsl.compile(layer.function(pass_), **layer.arguments(pass_, *given), target=f"cuda:sm_{arch}")
    binary = compile_cuda(kernel.emit("cuda"), arch)
    assert {used.spill_bytes for used in binary.usage.values()} == {0}
    return disassembled(binary.cubin).values()


@pytest.mark.parametrize("name, format, pass_, type, arch", sweep(CASES, quick=QUICK))
def test_dense_convolution(nvrtc, plans, record_property, name, format, pass_, type, arch):
    dtype, instruction = TYPES[type]
    entries = machine_code(LAYERS["dense"][name], format, pass_, dtype, arch, "fast" if type == "tf32" else "strict")
    (loop,), (plan,) = filter(None, (main_loop(lines, "HMMA") for lines in entries)), plans
    record_property("main loop", {name: count(loop, name) for name in ("HMMA", "LDGSTS", "LDG")} | {"all": len(loop)})
    assert {opcode for opcode in loop if opcode.startswith("HMMA")} == {instruction}
    assert count(loop, "BAR") == 1 and not count(loop, "LDL") and plan.stages >= 2
    # Only a lone 16-bit element is too short for an asynchronous copy.
    is_copied = [copy.width * np.dtype(dtype).itemsize >= 4 for copy in plan.copies]
    assert bool(count(loop, "LDGSTS")) == any(is_copied) and bool(count(loop, "LDG")) != all(is_copied)
    if format == "channels-last":
        assert all(opcode.endswith(".128") for opcode in loop if opcode.startswith("LDG") and opcode != "LDGDEPBAR")


@pytest.mark.parametrize("pass_", sweep(PASSES, quick=["d_I"]))
def test_strict_float32_is_copied_asynchronously_too(nvrtc, pass_):
    entries = machine_code(LAYERS["dense"]["early"], "channels-last", pass_, np.float32, 80, "strict")
    (loop,) = filter(None, (main_loop(lines, "FFMA") for lines in entries))
    assert count(loop, "LDGSTS") and not count(loop, "LDG") and not count(loop, "HMMA")
    assert count(loop, "FFMA") > 0.7 * len(loop)
