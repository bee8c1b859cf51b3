"""The stand-in driver refuses what a real one does, and stays inside its tests."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tcdsl.runtime.cuda import launch
from tcdsl.runtime.cuda.driver import open_device
from tests.support.cuda.machine import Finding
from tests.support.cuda.toolchain import CACHE

SOURCE = """
extern "C" __global__ void __launch_bounds__(64) reverse(const float* X, float* Y) {
    extern __shared__ float staged[];
    staged[threadIdx.x] = X[threadIdx.x];
    __syncthreads();
    Y[threadIdx.x] = staged[blockDim.x - 1 - threadIdx.x];
}
"""


@pytest.fixture
def cuda(stand_in):
    device = open_device(0)
    with device:
        yield device.pycuda


def reverse(cuda, size=32, grid=(1, 1), threads=32, shared=256, opt_in=None, pointers=2, arch=80):
    function = cuda.module_from_buffer(launch.compile_cuda(SOURCE, arch).cubin).get_function("reverse")
    if opt_in:
        function.set_attribute(cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, opt_in)
    x, y = cuda.to_device(np.arange(size, dtype=np.float32)), cuda.mem_alloc(4 * size)
    function.prepare("P" * pointers).prepared_call(grid, (threads, 1, 1), *[x, y][:pointers], shared_size=shared)
    return cuda.from_device(y, size, np.float32)


def test_a_cubin_runs_and_is_cleaned_up(cuda, stand_in):
    before = {*stand_in.allocations, *stand_in.modules}
    np.testing.assert_array_equal(reverse(cuda, shared=100 << 10, opt_in=100 << 10), np.arange(32)[::-1])
    assert stand_in.log == [("upload", 0, 128), ("launch", 0, 0, "reverse"), ("download", 0, 128)]
    assert {*stand_in.allocations, *stand_in.modules} <= before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 96}, "cuLaunchKernel failed: invalid value"),
        ({"grid": (1, 65536)}, "cuLaunchKernel failed: invalid value"),
        ({"shared": 49 << 10}, "cuLaunchKernel failed: invalid value"),
        ({"pointers": 1}, "cuLaunchKernel failed: invalid value"),
        ({"opt_in": 164 << 10}, "cuFuncSetAttribute failed: invalid value"),
        ({"arch": 90}, "no binary for gpu"),
    ],
    ids=str,
)
def test_limits(cuda, options, message):
    with pytest.raises(cuda.Error, match=message):
        reverse(cuda, **options)


def test_a_finding_fails_the_launch_and_the_test(cuda, stand_in):
    with pytest.raises(cuda.Error, match="launch failed"):
        reverse(cuda, size=31)
    (fault,) = stand_in.faults
    stand_in.faults.clear()
    assert isinstance(fault, Finding)
    assert "out of bounds" in str(fault)


def test_memory_has_bounds_and_a_limit(cuda, stand_in):
    with pytest.raises(cuda.Error, match="invalid value"):
        cuda.memcpy_htod(cuda.mem_alloc(8), bytes(9))
    with pytest.raises(cuda.MemoryError):
        cuda.mem_alloc(stand_in.memory_limit + 1)


def test_it_does_not_answer_after_its_test(stand_in):
    import pycuda.driver as cuda

    stand_in.finish()
    with pytest.raises(cuda.Error, match="no device"):
        cuda.init()


def test_another_process_cannot_find_it(stand_in):
    # Unlike rglob, os.walk passes over a folder that another worker removes meanwhile.
    assert not [name for _, _, names in os.walk(CACHE) for name in names if name.startswith("libcuda")]
    script = """
import ctypes
try:
    print(hasattr(ctypes.CDLL("libcuda.so.1"), "stand_in_call"))
except OSError:
    print(False)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
