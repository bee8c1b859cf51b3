"""CUDA Kernels on NumPy's arrays, through the real pycuda, and the errors for whatever is missing."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tcdsl
from tcdsl import Dynamic, Spec
from tcdsl.codegen.cuda import CudaModule, Entry, Pointer
from tcdsl.ir.loops.nodes import Space
from tcdsl.runtime.cuda.driver import DeviceMemory, open_device
from tcdsl.runtime.cuda.launch import LoadedModule
from tcdsl.runtime.cuda.nvrtc import compile_cuda
from tests.support.paths import ROOT

SOURCE = """
def scale(num(N, M) X, num a) -> (Y) { Y(i, j) = a * X(i, j) }
def centre(float(N) X) -> (Y, mean) { mean +=! X(i) / N   Y(i) = X(i) - mean }
def onto(float(N) X) -> (float(N) Y) { Y(i) += X(N - 1 - i) }
def lookup(float(N) T, int(M) P) -> (Y) { Y(i) = T(P(i)) }
def divide(int(N) A, int(N) B) -> (Y) { Y(i) = A(i) / B(i) }
"""
program = tcdsl.define(SOURCE)
X = np.random.default_rng(0).standard_normal((6, 8)).astype(np.float32)


def on_gpu(function, *args):
    return tcdsl.compile(function, *args, target="cuda")


def python(script):
    """What a new process prints, given `scale`, `x` and `attempt`."""
    prelude = f"""
import os, sys, numpy as np, tcdsl
scale, x = tcdsl.define({SOURCE!r}).scale, np.ones((2, 3), "float32")
def attempt(action):
    try:
        print(action(), flush=True)
    except tcdsl.DeviceError as error:
        print("DeviceError:", error, flush=True)
"""
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", prelude + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": paths}, timeout=90)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_emitting_needs_nothing_and_the_rest_says_what_to_install():
    printed = python("""
        sys.modules["cuda"] = sys.modules["pycuda"] = None
        kernel = tcdsl.compile(scale, x, 2, target="cuda:sm_90")
        assert "__global__" in kernel.emit("cuda") and kernel.emit("loops") and kernel.workspace_bytes == 0
        attempt(lambda: kernel.emit("ptx"))
        attempt(lambda: kernel(x, 2))
    """)
    assert all(part in printed for part in ("needs NVRTC", "tcdsl[nvrtc]", "needs pycuda", 'install "tcdsl[cuda]"'))


def test_no_driver_and_no_gpu(stand_in):
    printed = python("""
        class NoDriver:
            def find_spec(self, name, *rest):
                if name == "pycuda._driver":
                    raise ImportError("libcuda.so.1: cannot open shared object file", name="_driver")
        kernel = tcdsl.compile(scale, x, 2, target="cuda")
        sys.meta_path.insert(0, NoDriver())
        attempt(lambda: kernel(x, 2))
        del sys.meta_path[0]
        from tests.support.cuda import stand_in
        driver = stand_in.install()
        driver.archs = []
        attempt(lambda: kernel(x, 2))
        driver.archs = [70]
        attempt(lambda: kernel(x, 2))
    """)
    assert all(part in printed for part in ("needs NVIDIA's driver", "libcuda.so.1", "finds no GPU", "is too old"))


def test_a_driver_older_than_nvrtc_is_named(stand_in, monkeypatch):
    monkeypatch.setattr("tcdsl.runtime.cuda.launch.nvrtc_version", lambda: (13, 2))
    kernel = on_gpu(tcdsl.define(SOURCE).scale, X, 2)
    stand_in.version = 12080
    with pytest.raises(tcdsl.DeviceError, match=r"(?s)driver is for CUDA 12\.8.*NVRTC 13\.2.*580.*tcdsl\[cuda12\]"):
        kernel(X, 2)
    stand_in.version = 13000  # within a major release, a driver loads a newer compiler's machine code
    assert np.array_equal(kernel(X, 2), 2 * X)


def test_an_array_of_another_context_is_waited_for(stand_in):
    printed = python("""
        from tests.support.cuda import stand_in
        driver = stand_in.install()
        import pycuda.autoinit, pycuda.driver as cuda, pycuda.gpuarray as gpuarray
        gpuarray.splay = lambda size: (None, None)  # the launch shape of pycuda's own kernels, none of which runs
        theirs, out = gpuarray.to_gpu(x), gpuarray.to_gpu(0 * x)
        def waits(*args, **options):
            driver.log.clear()
            result = scale(*args, **options)
            before = driver.log[: [entry[0] for entry in driver.log].index("launch")]
            print(before.count(("synchronize context", pycuda.autoinit.context.handle)))
            assert cuda.Context.get_current() == pycuda.autoinit.context
            return result
        waits(waits(waits(theirs, 2), 2), 3, out=out)
        print(out.get().sum())
    """)
    assert printed.split() == ["1", "0", "1", "72.0"]


def test_a_fork_is_refused_and_harms_nothing(stand_in):
    printed = python("""
        from tests.support.cuda import stand_in
        stand_in.install()
        kernel = tcdsl.compile(scale, x, 2, target="cuda")
        kernel(x, 2)
        if not os.fork():
            attempt(lambda: kernel(x, 2))
            attempt(lambda: scale(x, 4).sum())
            sys.exit()
        assert os.wait()[1] == 0
        attempt(lambda: kernel(x, 3).sum())
    """)
    assert "after a fork" in printed
    assert printed.split()[-2:] == ["24.0", "18.0"]


def test_ptx_and_resources(nvrtc):
    kernel = tcdsl.compile(program.scale, X, 2, target="cuda:sm_90")
    assert ".target sm_90" in kernel.emit("ptx")
    assert "registers, 0 bytes spilled" in kernel.emit("resources")
    with pytest.raises(tcdsl.ArgumentError, match="cuda, deterministic, ptx"):
        kernel.emit("llvm")
    with pytest.raises(tcdsl.DeviceError, match="cannot compile for sm_99"):
        tcdsl.compile(program.scale, X, 2, target="cuda:sm_99").emit("ptx")


def test_spills_and_shared_memory_are_counted(nvrtc):
    source = """
    extern "C" __global__ void __launch_bounds__(1024, 2) crowded(float* x) {
        __shared__ float s[64];
        float kept[100];
        _Pragma("unroll") for (int i = 0; i < 100; i++) kept[i] = x[i * threadIdx.x];
        s[threadIdx.x] = x[0];
        __syncthreads();
        _Pragma("unroll") for (int i = 0; i < 100; i++) x[i] = kept[i] * s[3];
    }"""
    usage = compile_cuda(source, 80).usage["crowded"]
    assert (usage.registers, usage.shared_bytes) == (32, 256)
    assert usage.spill_bytes > 0


@pytest.mark.parametrize(
    "x",
    [X, X.T, X[::-1, 1::3], np.broadcast_to(X[0], (3, 8)), X.astype(">f4"), np.tile(X, (1, 999))[:, 3:5], X[:0]],
    ids=["dense", "transposed", "reversed", "broadcast", "swapped", "sparse", "empty"],
)
def test_any_strides_are_copied_there_and_back(gpu, x):
    result = on_gpu(program.scale, x, 2)(x, 2.5)
    assert type(result) is np.ndarray
    assert np.array_equal(result, x * np.float32(2.5))


@pytest.mark.parametrize(("dtype", "a"), [("int8", -3), ("bfloat16", 1.5), ("float64", 0.1), ("int64", -(2**40) - 1)])
def test_scalars_of_every_width(gpu, dtype, a):
    x = np.arange(6).reshape(2, 3).astype(tcdsl.Spec((), dtype).dtype)
    assert np.array_equal(on_gpu(program.scale, x, a)(x, a), x * np.array(a, x.dtype))


def test_gaps_and_scalars_are_not_uploaded(stand_in):
    x = np.tile(X, (1, 999))[:, 3:5]
    on_gpu(program.scale, x, 2)(x, 2)
    assert [entry[2] for entry in stand_in.log if entry[0] == "upload"] == [x.nbytes]


def test_out_may_overlap_have_gaps_and_accumulate(gpu):
    memory = np.arange(12, dtype=np.float32)
    expected = memory.copy()
    expected[::2] += memory[3:9][::-1]
    out = memory[::2]
    assert on_gpu(program.onto, memory[3:9])(memory[3:9], out=out) is out
    assert np.array_equal(memory, expected)


def test_launches_share_a_workspace(gpu):
    x = np.random.default_rng(1).standard_normal(20_000).astype(np.float32)
    y, mean = on_gpu(program.centre, x)(x)
    assert np.allclose(mean, x.mean(), atol=1e-6)
    assert np.allclose(y, x - x.mean(), atol=1e-6)


@pytest.mark.parametrize(
    ("function", "first", "error"),
    [(program.lookup, X[0], tcdsl.BoundsError), (program.divide, np.int32([4, 5, 6]), tcdsl.DivisionError)],
)
def test_checks_raise_the_errors_of_the_cpu_and_leave_out_alone(gpu, function, first, error):
    good, bad = np.int32([1, 7, 2]), np.int32([1, 0, 8])
    kernel, out = on_gpu(function, first, good), np.ones(3, first.dtype)
    with pytest.raises(error) as on_cpu:
        function(first, bad)
    with pytest.raises(error) as raised:
        kernel(first, bad, out=out)
    assert str(raised.value) == str(on_cpu.value)
    assert out.tolist() == [1, 1, 1]
    assert np.array_equal(kernel(first, good), function(first, good))


def test_threads_and_copies_of_a_kernel(gpu):
    kernel = on_gpu(program.scale, X, 1)
    kernel(X, 1)
    kernels = [kernel, pickle.loads(pickle.dumps(kernel)), copy.deepcopy(kernel)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda n: kernels[n % 3](X, n), range(12)))
    assert all(np.array_equal(result, n * X) for n, result in enumerate(results))


def test_a_named_architecture_runs_on_that_and_later_gpus(stand_in):
    assert np.array_equal(tcdsl.compile(program.scale, X, 2, target="cuda:sm_75")(X, 2), 2 * X)
    with pytest.raises(tcdsl.DeviceError, match=r"sm_80\) cannot run code for sm_90"):
        tcdsl.compile(program.scale, X, 2, target="cuda:sm_90")(X, 2)


def test_running_out_of_memory_leaks_nothing(stand_in):
    kernel = on_gpu(program.scale, X, 2)
    gc.collect()
    before, limit = set(stand_in.allocations), stand_in.memory_limit
    stand_in.memory_limit = sum(a.memory.bytes.size for a in stand_in.allocations.values()) + X.nbytes + 20
    with pytest.raises(MemoryError, match="192 bytes on GPU 0"):
        kernel(X, 2)
    stand_in.memory_limit = limit
    assert np.array_equal(kernel(X, 2), 2 * X)
    gc.collect()
    assert set(stand_in.allocations) == before


def large_module(shared_bytes):
    source = f"""extern "C" __global__ void far(int* y) {{
        extern __shared__ __align__(16) int cells[];
        cells[{shared_bytes // 4 - 1}] = 7;
        y[0] = cells[{shared_bytes // 4 - 1}];
    }}"""
    return CudaModule(
        source, (Entry("far", (1, 1, 1), (1, 1, 1), shared_bytes, (Pointer(Space.ARGUMENT, 0),), False),), 0
    )


def test_a_kernel_with_run_time_sizes(gpu):
    centre = tcdsl.define(SOURCE).centre
    kernel = on_gpu(centre, Spec((Dynamic(100_000),), "float32"))
    for size in (1, 1000, 7, 20_001):
        x = np.random.default_rng(size).standard_normal(size).astype(np.float32)
        y, mean = kernel(x)
        np.testing.assert_allclose(mean, x.mean(dtype=np.float64), atol=1e-6)
        np.testing.assert_allclose(y, x - mean, atol=1e-6)
    assert kernel(np.zeros(0, np.float32))[0].shape == (0,)
    assert centre.kernel_count == 1
    assert kernel.workspace_bytes > 0
    assert "long long N" in kernel.emit("cuda")
    assert all(kernel.emit(form) for form in ("ir", "concrete", "nests", "loops", "ptx", "resources"))


def test_a_check_fails_at_a_run_time_size(gpu):
    kernel = on_gpu(program.lookup, Spec((Dynamic(),), "float32"), Spec((Dynamic(),), "int32"))
    places = np.arange(300, dtype=np.int32) % 7
    assert np.array_equal(kernel(X[0], places), X[0][places])
    with pytest.raises(tcdsl.BoundsError, match="the subscript is 5; the size is 5"):
        kernel(X[0, :5], places)
    with pytest.raises(tcdsl.BoundsError, match="the subscript is 0; the size is 0"):
        kernel(X[0, :0], places)


def test_a_run_time_scalar_may_be_negative(gpu):
    shift = tcdsl.define("def shift(float(N) X, int s) -> (float(N) Y) { Y(i) = X(i + s) ?? 0 }").shift
    kernel = on_gpu(shift, X[0], Dynamic(1))
    assert kernel(X[0], -3).tolist() == [0, 0, 0, *X[0, :5]]


def test_more_than_48_kb_of_shared_memory(gpu):
    device = open_device(0)
    loaded, memory, y = LoadedModule(large_module(60_000), device), DeviceMemory(device, 4), np.zeros(1, np.int32)
    with device.queue(0) as queue:
        loaded.run(queue, [memory.address], 0, loaded.at_sizes()[1])
        queue.download(y, memory.address)
    assert y[0] == 7
    with pytest.raises(tcdsl.DeviceError, match="needs 400000 bytes of shared memory"):
        LoadedModule(large_module(400_000), device)


@pytest.mark.filterwarnings("error")
def test_another_thread_can_free_what_this_one_made(stand_in):
    device = open_device(0)
    gc.collect()
    before = set(stand_in.allocations), set(stand_in.modules)
    held = [LoadedModule(large_module(64), device), DeviceMemory(device, 4)]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(held.clear).result()
    assert (set(stand_in.allocations), set(stand_in.modules)) == before
