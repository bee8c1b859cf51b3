"""Exported CUDA: nvcc builds it, and its launcher, built by g++, drives its kernels on the simulator."""

import ctypes
import re
import shutil
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p

import numpy as np
import pytest

import tcdsl
from tcdsl import Dynamic, Spec
from tcdsl.cli import main
from tcdsl.driver.recipe import Recipe
from tcdsl.export import export as export_function
from tcdsl.support.thresholds import Thresholds
from tests.support.cuda.machine import READ_ONLY, SET, UNSET, Memory, twin_of
from tests.support.cuda.toolchain import compiled, require_compiler, tool
from tests.support.exporting import FORMULA_SHAPES, FORMULAS, as_words
from tests.support.pairwise import FORMULAS as PAIRWISE
from tests.support.recipes import following
from tests.support.thresholds import GPU_LOOP_FORMS

SOURCE = """
def layer(float(N, K) X, float(K, M) W, float gain) -> (Y) {
  H(n, m) +=! X(n, k) * W(k, m)
  Y(n, m) = gain * tanh(H(n, m))
}
def take(float(N) X, int(M) P, int(M) D) -> (Y) { Y(i) = X(P(i) / D(i)) }
def twice(num(N) stream) -> (workspace) { workspace(i) = 2 * stream(i) }
def padded(float(t) X, int(M) P) -> (Y) { Y(i) = X(P(i)) ?? -1 }
def solve(float(N, N) L, float(N) B, int(N) P) -> (float(N) X) {
  X(i) = 0 where i in 0:N
  for i in reversed(0:N) {
    for error in i - 2:N - 3 { X(i) += 1 }
    X(j) += X(i) * L(i, j) + B(P(i)) where j in 0:i
  }
}
def squares(float(N) X, int M) -> (Copy, Y) {
  Copy(n) = X(n)
  Y(i) = X(i*i) where i in 0:M
}
"""
OK, BOUNDS, DIVISION, MEMORY, BAD_POINTER, _, DEVICE, SIZE = range(8)

# The few calls of CUDA's runtime that a launcher makes. A kernel is its name, and the GPU's memory is the host's.
RUNTIME = """
#include <stddef.h>
#include <string.h>
enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation = 2, cudaErrorUnknown = 999 };
enum { cudaMemcpyDeviceToHost = 2, cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };
typedef struct CUstream_st *cudaStream_t;
struct dim3 { unsigned at[3]; dim3(unsigned x, unsigned y, unsigned z) : at{x, y, z} {} };
void *(*on_allocate)(size_t);
void (*on_free)(void *);
int (*on_launch)(const void *, unsigned *, unsigned *, void **, size_t, void *);
cudaError_t cudaMalloc(void **at, size_t size) {
  return (*at = on_allocate(size)) ? cudaSuccess : cudaErrorMemoryAllocation;
}
cudaError_t cudaFree(void *at) { return on_free(at), cudaSuccess; }
cudaError_t cudaMemsetAsync(void *at, int byte, size_t size, cudaStream_t) {
  return memset(at, byte, size), cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, int, cudaStream_t) {
  return memcpy(to, from, size), cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaFuncSetAttribute(const void *, int, int) { return cudaSuccess; }
cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **values, size_t shared, cudaStream_t on) {
  return (cudaError_t)on_launch(kernel, grid.at, block.at, values, shared, on);
}
"""
HOOKS = {
    "on_allocate": CFUNCTYPE(c_void_p, c_size_t),
    "on_free": CFUNCTYPE(None, c_void_p),
    "on_launch": CFUNCTYPE(c_int, c_char_p, *[POINTER(c_uint)] * 2, POINTER(POINTER(c_void_p)), c_size_t, c_void_p),
}


def export(folder, *arguments):
    (folder / "source.tc").write_text(SOURCE + FORMULAS)
    assert main(["export", str(folder / "source.tc"), "--target", "cuda", "-o", str(folder), *arguments]) == 0


class Simulated:
    """The exported functions of `name`, on simulated memory."""

    def __init__(self, folder, name):
        require_compiler()
        header = (folder / f"{name}.h").read_text()
        device, host = (folder / f"{name}.cu").read_text().split("#include <cuda_runtime.h>")
        self.twin = twin_of(device)
        kernels = "".join(f'const char {symbol}[] = "{symbol}";\n' for symbol in self.twin.parameter_counts)
        text = RUNTIME + kernels + host.replace(f'#include "{name}.h"', header)
        self.library = ctypes.CDLL(str(compiled("launcher.cpp", text, ["-shared", "-fPIC", "-Wall", "-Werror"])))
        if fixed := re.search(r"_WORKSPACE_BYTES (\d+)", header):
            self.workspace_bytes = int(fixed[1])
        self.memories, self.launches, self.findings = {}, [], []
        self.is_full = self.is_broken = False
        self.hooks = {hook: kind(getattr(self, hook)) for hook, kind in HOOKS.items()}
        for hook, callback in self.hooks.items():
            c_void_p.in_dll(self.library, hook).value = ctypes.cast(callback, c_void_p).value

    def on_allocate(self, size):
        if self.is_full:
            return None
        memory = Memory("the workspace", size, SET)  # the simulator does not see the launcher clear the error record
        memory.bytes[:] = 0xFF
        self.memories[memory.address] = memory
        return memory.address

    def on_free(self, address):
        del self.memories[address]

    def on_launch(self, symbol, grid, block, values, shared_bytes, stream):
        symbol = symbol.decode()
        self.launches.append((symbol, stream))
        if self.is_broken:
            return 999
        addresses = [values[k][0] or 0 for k in range(self.twin.parameter_counts[symbol])]
        try:
            self.twin.launch(symbol, grid[:3], block[:3], shared_bytes, addresses, list(self.memories.values()))
        except AssertionError as finding:  # it cannot pass through C
            self.findings.append(finding)
        return 0

    def array(self, values, state=READ_ONLY, skew=0):
        memory = Memory(f"array {len(self.memories)}", values.nbytes, state, skew)
        self.memories[memory.address] = memory
        array = memory.bytes.view(values.dtype).reshape(values.shape)
        if state != UNSET:
            array[...] = values
        return array

    def call(self, name, *arguments):
        status = self.library[name](*as_words(arguments))
        assert self.findings == []
        return status


def check_gradient(gpu, N, K, M, skew, sizes=()):
    rng, before = np.random.default_rng(0), len(gpu.memories)
    X, W, gain, d_Y = (rng.uniform(-1, 1, shape).astype(np.float32) for shape in [(N, K), (K, M), 1, (N, M)])
    inputs = [gpu.array(values, skew=skew) for values in (X, W, gain, d_Y)]
    outputs = [gpu.array(values, UNSET, skew) for values in (X, W, gain)]
    assert gpu.call("layer_grad", *sizes, *inputs, *outputs) == OK
    squashed = np.tanh(X.astype(float) @ W)
    d_H = d_Y * gain * (1 - squashed**2)
    for found, expected in zip(outputs, [d_H @ W.T, X.T @ d_H, (d_Y * squashed).sum()], strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max(initial=0))
    assert len(gpu.memories) == before + 7  # the workspace was freed


@pytest.mark.parametrize("skew", [0, 4])
def test_a_gradient(tmp_path, skew):
    export(tmp_path, "layer", "--size", "N=24,K=16,M=12", "--grad")
    check_gradient(Simulated(tmp_path, "layer_grad"), 24, 16, 12, skew)


def test_a_gradient_at_many_sizes(tmp_path):
    export(tmp_path, "layer", "--size", "N=24,K=16,M=12", "--dynamic", "M,N", "--grad")
    gpu = Simulated(tmp_path, "layer_grad")
    for N, M, skew in (24, 12, 0), (1, 1, 0), (0, 5, 0), (3, 0, 4), (70, 33, 4), (37, 40, 0):
        check_gradient(gpu, N, 16, M, skew, sizes=(M, N))


def test_alignment_chooses_the_kernels(tmp_path):
    export(tmp_path, "twice", "--size", "N=262144")
    gpu, X = Simulated(tmp_path, "twice"), np.random.default_rng(1).random(262144, np.float32)
    for skew, kind in (0, "tcdsl_aligned"), (8, "tcdsl_any"):
        Y = gpu.array(X, UNSET, skew)
        assert gpu.call("twice", gpu.array(X), Y) == OK
        assert gpu.launches[-1][0].startswith(kind)
        np.testing.assert_array_equal(Y, 2 * X)


def test_a_stream_and_failures(tmp_path):
    export(tmp_path, "take", "--size", "N=4,M=3")
    gpu, stream = Simulated(tmp_path, "take"), 0x1230
    X, P, D = gpu.array(np.float32([10, 11, 12, 13])), gpu.array(np.int32([6, 4, 0])), gpu.array(np.int32([2, 1, 1]))
    Y, workspace = gpu.array(np.empty(3, np.float32), UNSET), gpu.on_allocate(gpu.workspace_bytes)
    for divisors, status in ([2, 1, 1], BOUNDS), ([0, 2, 1], DIVISION), ([2, 2, 1], OK):
        D[:] = divisors
        assert gpu.call("take_async", X, P, D, Y, workspace, stream) == OK
        assert gpu.call("take_wait", workspace, stream) == status
    assert Y.tolist() == [13, 12, 10]
    assert {on for _, on in gpu.launches} == {stream}

    gpu.launches.clear()
    for bad in (None, P, D, Y), (X, P, D, X[1:]), (X.ctypes.data + 2, P, D, Y):
        assert gpu.call("take", *bad) == BAD_POINTER
    for bad in None, workspace + 16:
        assert gpu.call("take_async", X, P, D, Y, bad, stream) == BAD_POINTER
    assert gpu.launches == []
    gpu.is_broken = True
    assert (gpu.call("take", X, P, D, Y), len(gpu.launches)) == (DEVICE, 1)
    gpu.is_full = True
    assert gpu.call("take", X, P, D, Y) == MEMORY
    assert len(gpu.memories) == 5


def test_a_workspace_for_run_time_sizes_stands_in_for_empty_arrays(tmp_path):
    export(tmp_path, "padded", "--dynamic", "t,M")
    gpu, size, stream = Simulated(tmp_path, "padded"), np.zeros(1, np.int64), 0x1230
    P, Y = gpu.array(np.int32([1, 0, 5])), gpu.array(np.empty(3, np.float32), UNSET)
    assert gpu.call("padded_workspace_bytes", 0, 3, size) == OK
    workspace = gpu.on_allocate(int(size[0]))
    for length, X, expected in (0, None, [-1] * 3), (0, 1, [-1] * 3), (2, gpu.array(np.float32([7, 8])), [8, 7, -1]):
        assert gpu.call("padded_async", length, 3, X, P, Y, workspace, stream) == OK
        assert (gpu.call("padded_wait", workspace, stream), Y.tolist()) == (OK, expected)
    assert gpu.call("padded", 0, 0, None, None, None) == OK
    assert gpu.call("padded", 1, 3, None, P, Y) == gpu.call("padded_workspace_bytes", 0, 3, None) == BAD_POINTER


def test_shapes_are_exact_or_refused(tmp_path):
    export(tmp_path, "formulas", "--dynamic", "A,B,C,shift")
    gpu = Simulated(tmp_path, "formulas")
    for sizes, expected in FORMULA_SHAPES:
        shape = np.full(3, -7)
        assert gpu.call("formulas_Y_shape", *sizes, shape) == (OK if expected else SIZE), sizes
        assert tuple(shape) == (expected or (-7, -7, -7))
        if not expected:
            assert gpu.call("formulas_workspace_bytes", *sizes, shape) == SIZE
            assert gpu.call("formulas", *sizes, 256, 512) == gpu.call("formulas_async", *sizes, 256, 512, 0, 0) == SIZE
    assert gpu.launches == []


def test_sizes_that_only_the_kernel_finds_wrong(tmp_path):
    export(tmp_path, "squares", "--dynamic", "N,M")
    gpu, values = Simulated(tmp_path, "squares"), np.arange(10, dtype=np.float32)
    X, Copy, Y = gpu.array(values), gpu.array(-values, SET), gpu.array(-values, SET)
    assert gpu.call("squares", 10, 5, X, Copy, Y) == SIZE
    assert Copy.tolist() == Y.tolist() == (-values).tolist()
    assert (gpu.call("squares", 10, 4, X, Copy, Y), Y[:4].tolist()) == (OK, [0, 1, 4, 9])


@pytest.mark.parametrize("dynamic", [(), ("N",)], ids=["fixed", "run-time"])
def test_the_launcher_runs_loops(tmp_path, dynamic):
    solve, n = following(tcdsl.define(SOURCE).solve, Recipe(GPU_LOOP_FORMS["host"])), Dynamic(40) if dynamic else 40
    specs = Spec((n, n), "float32"), Spec((n,), "float32"), Spec((n,), "int32")
    for file, content in export_function(solve, specs, "cuda", "solve", dynamic).items():
        (tmp_path / file).write_bytes(content)
    assert "for (int64_t turn_i = " in (tmp_path / "solve.cu").read_text()
    gpu, rng = Simulated(tmp_path, "solve"), np.random.default_rng(0)
    for n in [0, 1, 7] if dynamic else [40]:
        L, B = (rng.uniform(-0.1, 0.1, shape).astype(np.float32) for shape in [(n, n), n])
        P, expected = rng.permutation(n).astype(np.int32), np.zeros(n)
        for i in reversed(range(n)):
            expected[i] += len(range(i - 2, n - 3))
            expected[:i] += expected[i] * L[i, :i] + B[P[i]]
        arguments = [*[n] * len(dynamic), gpu.array(L), gpu.array(B), gpu.array(P), gpu.array(B, UNSET)]
        assert gpu.call("solve", *arguments) == OK
        np.testing.assert_allclose(arguments[-1], expected, rtol=1e-4, atol=1e-3)
    arguments[-2][3] = n
    assert gpu.call("solve", *arguments) == BOUNDS


@pytest.mark.long
def test_attention_in_one_pass(tmp_path):
    recipe = Recipe(Thresholds(pairs_always=True, pairs_min_points=1, pairs_min_side=4))
    specs = [Spec((Dynamic(40), 16), "float32")] * 3
    for file, content in export_function(
        following(PAIRWISE["causal"], recipe), specs, "cuda", "causal", ("N",)
    ).items():
        (tmp_path / file).write_bytes(content)
    assert "const int mate" in (tmp_path / "causal.cu").read_text()
    gpu, rng = Simulated(tmp_path, "causal"), np.random.default_rng(0)
    for n, skew in (0, 0), (1, 0), (70, 0), (37, 4):
        Q, K, V = rng.standard_normal((3, n, 16), np.float32)
        Y = gpu.array(V, UNSET, skew)
        assert gpu.call("causal", n, *(gpu.array(x, skew=skew) for x in (Q, K, V)), Y) == OK
        weights = np.tril(np.exp(Q.astype(float) @ K.T))
        np.testing.assert_allclose(Y, weights @ V / weights.sum(1, keepdims=True), rtol=0, atol=1e-5)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_nvcc_builds_several_kernels_into_a_c_program(tmp_path):
    export(tmp_path, "take", "--size", "N=4,M=3")
    export(tmp_path, "twice", "--size", "N=262144", "--dtype", "half")
    export(tmp_path, "twice", "--size", "N=0", "--name", "empty")
    export(tmp_path, "padded", "--dynamic", "t,M")
    export(tmp_path, "solve", "--dynamic", "N")
    (tmp_path / "caller.c").write_text("""
        #include "empty.h"
        #include "padded.h"
        #include "take.h"
        #include "twice.h"
        int main(void) {
          return empty_async(0, 0, 0, 0) != TCDSL_OK || take_async(0, 0, 0, 0, 0, 0) != TCDSL_ERROR_POINTER ||
                 twice_async(0, 0, 0, 0) != TCDSL_ERROR_POINTER || padded(-1, 0, 0, 0, 0) != TCDSL_ERROR_SIZE;
        }
    """)
    files = "take.cu", "twice.cu", "empty.cu", "padded.cu", "solve.cu", "caller.c"
    tool("nvcc", "-arch=sm_80", "-Werror=all-warnings", "-Xcompiler=-Wall,-Werror", *files, directory=tmp_path)
    assert tool(tmp_path / "a.out") == ""  # none of these calls needs a GPU
