"""Functions on CuPy's arrays and on other libraries' GPU arrays. On the stand-in driver, CuPy is imitated."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tcdsl
from tcdsl import ops
from tcdsl.driver.routine import PREPARED
from tests.support.cuda.device_arrays import Capsules, Interface, adopt, disown, imitation_cupy
from tests.support.cuda.toolchain import ON_GPU

program = tcdsl.define("""
def scale(num(N, M) X, num a) -> (Y) { Y(i, j) = a * X(i, j) }
def flip(float(N) X) -> (Y) { Y(i) = X(N - 1 - i) where i in 0:N }
def onto(float(N) X) -> (float(N) Y) { Y(i) += X(N - 1 - i) }
def both(float(N) X, float(N) W) -> (S, P) { S(i) = X(i) + W(i)   P(i) = exp(X(i)) * W(i) }
def lookup(float(N) T, int(M) P) -> (Y) { Y(i) = T(P(i)) }
def count(int n) -> (float(n) Y) { Y(i) = i }
""")


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


X, V = random(6, 8), random(8)


@pytest.fixture
def cupy(gpu, monkeypatch):
    if ON_GPU:
        return pytest.importorskip("cupy")
    monkeypatch.setitem(sys.modules, "cupy", imitation_cupy())
    return sys.modules["cupy"]


@pytest.fixture
def capsules(stand_in):
    def make(tensor, **options):
        adopt(stand_in, tensor)
        return Capsules(tensor, **options)

    yield make
    disown(stand_in)


def commands(driver):
    return [entry[0] for entry in driver.log]


@pytest.mark.parametrize("index", [np.s_[:], np.s_[::-1, 1::3], np.s_[1:, 1:], np.s_[:0]], ids=str)
def test_results_are_cupy_arrays(cupy, index):
    y = program.scale(cupy.asarray(X)[index], 3)
    assert type(y) is cupy.ndarray
    assert np.array_equal(y.get(), 3 * X[index])


def test_an_unaligned_address_after_an_aligned_one(cupy):
    x = random(1028)
    on_device = cupy.asarray(x)
    for part in (np.s_[:1024], np.s_[1:1025], np.s_[4:]):
        assert np.allclose(program.both(on_device[part], on_device[part])[0].get(), 2 * x[part])


def test_a_call_uses_the_stream_and_pool_of_its_device_and_never_waits(stand_in, cupy):
    cupy.streams[1] = theirs = stand_in.new_stream(1)
    x = cupy.asarray(X, device=1)
    stand_in.log.clear()
    y = program.scale(x, 2)
    log = list(stand_in.log)
    assert commands(stand_in) == [
        "record",
        "wait",
        "memset",
        "record",
        "wait",
        "record",
        "wait",
        "launch",
        "record",
        "wait",
    ]
    (_, before, first), waits, (_, device, ours, _), (_, after, second), resumes = log[5:]
    assert (first, waits, second, resumes) == (theirs, ("wait", ours, before), ours, ("wait", theirs, after))
    assert (device, y.device.id, sorted(cupy.allocated)) == (1, 1, [8, X.nbytes])
    assert np.array_equal(y.get(), 2 * X)


def test_threads_share_nothing_on_their_own_default_streams(stand_in, cupy):
    """The handle 2 is another stream in each thread, so a shared event would wait for the wrong one."""
    cupy.streams[0], x, together = 2, cupy.asarray(V), threading.Barrier(3)
    program.flip(x)
    stand_in.log.clear()

    def work(_):
        together.wait(60)
        results = [program.flip(x) for _ in range(2)]
        together.wait(60)
        return results

    with ThreadPoolExecutor(3) as pool:
        results = [y for pair in pool.map(work, range(3)) for y in pair]
    assert all(np.array_equal(y.get(), V[::-1]) for y in results)
    events = {entry[1] for entry in stand_in.log if entry[0] == "record"}
    streams = {entry[2] for entry in stand_in.log if entry[0] == "launch"}
    assert (len(events), len(streams)) == (6, 3)


@pytest.mark.parametrize("is_captured", [False, True])
def test_eviction_unloads_a_module_unless_a_graph_holds_it(stand_in, cupy, monkeypatch, is_captured):
    monkeypatch.setattr(PREPARED, "capacity", 2)
    monkeypatch.setattr(PREPARED, "_entries", {})
    cupy.streams[0] = stream = stand_in.new_stream()
    x, before = cupy.asarray(V), set(stand_in.modules)
    program.flip(x)
    (module,) = set(stand_in.modules) - before
    stand_in.capturing = {stream} if is_captured else set()
    program.flip(x)
    stand_in.capturing = set()
    program.flip(V)
    gc.collect()
    assert (module in stand_in.modules) == is_captured


def test_what_a_graph_cannot_hold_is_refused_before_it_is_queued(stand_in, cupy):
    cupy.streams[0] = stream = stand_in.new_stream()
    x, places = cupy.asarray(V), cupy.asarray(np.int32([3, 1]))
    stand_in.log.clear()
    stand_in.capturing = {stream}
    with pytest.raises(tcdsl.DeviceError, match=r"run-time checks.*CUDA graph"):
        program.lookup(x, places)
    with pytest.raises(tcdsl.DeviceError, match=r"copy from the host.*CUDA graph"):
        program.both(x, V.tolist())
    assert set(commands(stand_in)) == {"record", "wait"}
    assert np.array_equal(program.scale(cupy.asarray(X), 2).get(), 2 * X)


@pytest.mark.skipif(not ON_GPU, reason="it needs a real GPU")
def test_a_busy_per_thread_stream_in_each_thread(cupy):
    def work(step):
        with cupy.cuda.Stream.ptds:
            x = cupy.zeros((2048, 2048), "float32")
            for _ in range(100):
                x += step
                x = program.scale(x, 1)
            return bool((x == 100 * step).all())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(1, 5)))


@pytest.mark.skipif(not ON_GPU, reason="it needs a real GPU")
def test_a_busy_cupy_stream(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros((4096, 4096), "float32")
        for _ in range(200):
            x += 1
            x = program.scale(x, 1)
        assert bool((x == 200).all())


def test_out(cupy):
    x, out = cupy.asarray(V), cupy.asarray(np.zeros(16, np.float32))
    assert program.flip(x, out=x) is x
    assert np.array_equal(x.get(), V[::-1])
    program.onto(x, out=x)
    assert np.array_equal(x.get(), V + V[::-1])
    program.count(8, out=out[::2])
    sums, products = program.both(out[::2], x, out=(out[1::2], None))
    assert np.array_equal(out.get()[::2], np.arange(8))
    assert np.allclose(sums.get(), np.arange(8) + x.get())
    assert np.allclose(products.get(), np.exp(np.arange(8)) * x.get())
    with pytest.raises(tcdsl.ArgumentError, match="share elements"):
        program.both(x, x, out=(out[:8], out[7:15]))
    with pytest.raises(tcdsl.ShapeError, match="out= must have the shape"):
        program.flip(x, out=out)


def test_derivatives_einsum_and_lists(cupy):
    x, w, seed = V, V[::-1].tolist(), random(1, 8)[0]
    on_device = cupy.asarray(x)
    expected = seed + seed * np.exp(x) * w, seed + seed * np.exp(x)
    d_y = cupy.asarray(seed)
    products = cupy.asarray(0 * x)
    _, pullback = tcdsl.vjp(program.both, on_device, w, out=(None, products))
    program.count(8, out=products)
    direct = tcdsl.grad(program.both)(on_device, w, d_y, d_y)
    program.count(8, out=on_device)  # the pullback has its own copies
    for gradients in (direct, pullback(d_y, d_y)):
        assert all(np.allclose(ours.get(), right, atol=1e-6) for ours, right in zip(gradients, expected, strict=True))
    assert np.allclose(tcdsl.einsum("ij,j", cupy.asarray(X), d_y).get(), X @ seed, atol=1e-5)


OPERATORS = {
    "conv": (lambda x, w, b: ops.conv1d(x, w, b, padding=1, channels_last=True), (2, 7, 3), (3, 3, 4), (4,)),
    "conv_weight": (lambda x, d_y: ops.conv1d_weight(x, (4, 3, 3), d_y), (2, 3, 7), (2, 4, 5)),
    "pool": (lambda x: ops.adaptive_avg_pool1d(x, 3), (2, 3, 7)),
    "linear": (lambda x, w, b: ops.linear(x[:, ::2], w, b), (2, 5, 3), (4, 3), (4,)),
    "grid_sample": (lambda x, g: ops.grid_sample(x, g, align_corners=True), (1, 2, 3, 4), (1, 2, 3, 2)),
    "ctc_loss": (lambda x: ops.ctc_loss(x, np.array([1, 2, 2]), (5, 4), (2, 1), reduction="none"), (5, 2, 3)),
    "lfilter": (lambda x, b: ops.lfilter(b, np.float32([2, 1]), x), (2, 3, 7), (3,)),
    "layer_norm": (lambda x: ops.layer_norm(x, (7,)), (2, 3, 7)),
    "rms_norm": (lambda x: ops.rms_norm(x, (7,)), (2, 3, 7)),
    "batch_norm": (lambda x, m, v: (ops.batch_norm(x, m, v, training=True), v)[1], (2, 3, 7), (3,), (3,)),
    "cross_entropy": (lambda x, p: ops.cross_entropy(x, p, reduction="none"), (2, 3, 7), (2, 3, 7)),
    "dropout": (lambda x: ops.scaled_dot_product_attention(x, x, x, dropout_p=0.5, seed=3), (2, 5, 4)),
    "softmax": (lambda x: ops.softmax(x, 1, dtype="float64"), (2, 3, 7)),
    "attention": (ops.scaled_dot_product_attention, (2, 3, 4), (1, 5, 4), (1, 5, 2)),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_agree_with_the_cpu(cupy, name):
    operator, *shapes = OPERATORS[name]
    arrays = [random(*shape) for shape in shapes]
    result, expected = operator(*map(cupy.asarray, arrays)), operator(*arrays)
    assert (type(result), result.shape, result.dtype) == (cupy.ndarray, expected.shape, expected.dtype)
    assert np.allclose(result.get(), expected, atol=1e-5)


def test_compile_follows_its_examples(cupy):
    x = cupy.asarray(V)
    kernel = tcdsl.compile(program.flip, x)
    assert kernel.target == "cuda"
    assert np.array_equal(kernel(x).get(), kernel(V))
    with pytest.raises(tcdsl.DeviceError, match="on cuda:0, but this kernel was compiled for cpu"):
        tcdsl.compile(program.flip, x, target="cpu")(x)


def test_mixed_devices(stand_in):
    x = Interface.of(V)
    with pytest.raises(tcdsl.DeviceError, match="X is on cuda:0 and W is on cuda:1"):
        program.both(x, Interface.of(V, device=1))
    with pytest.raises(tcdsl.DeviceError, match="X is on cuda:0 and W is on cpu"):
        program.both(x, V)
    with pytest.raises(tcdsl.DeviceError, match="X is on cuda:0 and out= is on cpu"):
        program.flip(x, out=V.copy())
    with pytest.raises(tcdsl.DeviceError, match="X is on cpu and out= is on cuda:0"):
        program.flip(V, out=x)


def test_two_libraries_are_ordered_by_waiting(stand_in, cupy):
    x, w = cupy.asarray(V), Interface.of(V)
    stand_in.log.clear()
    sums, _ = program.both(x, w)
    assert commands(stand_in)[0] == commands(stand_in)[-1] == "synchronize device"
    assert np.array_equal(sums.get(), 2 * V)


def test_the_cuda_array_interface_alone(gpu):
    x = Interface.of(X)
    y = program.scale(x.viewed(np.transpose), 2)
    interface = y.__cuda_array_interface__
    assert (interface["shape"], interface["strides"], interface["typestr"]) == ((8, 6), (24, 4), "<f4")
    assert np.array_equal(np.asarray(program.scale(y, 2)), 4 * X.T)
    with pytest.raises(tcdsl.ArgumentError, match="share memory"):
        program.scale(x, 2, out=x.viewed(lambda array: np.broadcast_to(array[0], X.shape)))
    with pytest.raises(tcdsl.ArgumentError, match="not aligned"):
        program.flip(Interface((2,), "float32", x.data + 1, (4,)))
    with pytest.raises(tcdsl.ArgumentError, match="must be float32"):
        program.flip(Interface.of(V.astype(np.complex64)))
    x.read_only = True
    with pytest.raises(tcdsl.ArgumentError, match="read-only"):
        program.scale(x, 2, out=x)


@pytest.mark.parametrize("is_versioned", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.complex128])
def test_dlpack_alone(stand_in, capsules, dtype, is_versioned):
    tensor = torch.arange(24).to(dtype).reshape(4, 6).T[1:]
    x = capsules(tensor, is_versioned=is_versioned)
    gc.collect()
    before = set(stand_in.allocations)
    y = program.scale(x, 2)
    assert x.streams == [1]
    assert "upload" not in commands(stand_in)
    assert commands(stand_in)[-1] == "synchronize device"
    assert y.tensor.dtype == dtype
    assert torch.equal(y.tensor, 2 * tensor)
    assert set(stand_in.allocations) - before == {y.tensor.data_ptr()}
    del y
    assert set(stand_in.allocations) == before


def test_only_an_array_that_says_it_is_writeable_is_written(capsules):
    x, out = torch.arange(3.0), torch.zeros(3)
    with pytest.raises(tcdsl.ArgumentError, match="read-only"):
        program.flip(capsules(x), out=capsules(out, is_versioned=False))
    program.flip(capsules(x), out=capsules(out))
    assert out.tolist() == [2, 1, 0]


def test_sizes_that_change_share_a_kernel(cupy):
    scale = tcdsl.define(program.scale.source).scale
    for rows in (*range(40, 52), 0):
        x = random(rows, 8)
        assert np.array_equal(scale(cupy.asarray(x), 3).get(), 3 * x)
    assert scale.kernel_count <= 3


def test_out_with_gaps_at_changing_sizes(gpu):
    double = tcdsl.define("def f(float(M, N) X) -> (Y) { Y(i, j) = 2 * X(i, j) }").f
    for rows, columns in (2, 3), (4, 3), (5, 2), (1, 6), (3, 1), (0, 2):
        x, whole = random(rows, columns), Interface.of(np.zeros((rows, 7), np.float32))
        double(Interface.of(x), out=whole[:, :columns])
        np.testing.assert_array_equal(whole.get(), np.pad(2 * x, [(0, 0), (0, 7 - columns)]))
