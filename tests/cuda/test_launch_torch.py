"""Functions and `ops` on PyTorch's CUDA tensors. On the stand-in driver, CPU tensors are made to pass for them."""

import contextlib
import gc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import tcdsl
from tcdsl import ops
from tcdsl.api.function import routine_of
from tcdsl.driver.routine import PREPARED
from tcdsl.interop.pytorch import custom_op
from tests.support.cuda.torch_tensors import autocast, needs_real_gpu

program = tcdsl.define("""
def scale(num(N) X, num a) -> (Y) { Y(i) = a * X(i) }
def onto(float(N) X) -> (float(N) Y) { Y(i) += X(N - 1 - i) }
def layer(float(N, K) X, float(K) W) -> (Y) { S(n) +=! X(n, k) * W(k)   Y(n) = tanh(S(n)) }
def bins(num(N) X, int64(N) P) -> (num(4) H) { H(P(i)) +=! X(i) }
def clamped_bins(float(N) X, int64(N) P) -> (float(4) H) { H(min(max(P(i), 0), 3)) +=! X(i) }
def bins_onto(float(N) X, int64(N) P) -> (float(4) H) { H(P(i)) += X(i) }
def peaks(float(N) X, int64(N) P) -> (float(4) H) { H(P(i)) max=! X(i) }
def take(float(N) X, int64(M) P) -> (Y) { Y(i) = X(P(i)) }
""")


def layer(x, w):
    return torch.tanh(x @ w)


def close(ours, theirs):
    pairs = zip(ours, theirs, strict=True) if isinstance(ours, tuple) else [(ours, theirs)]
    for a, b in pairs:
        assert (a.device, a.dtype, a.shape) == (b.device, b.dtype, b.shape)
        assert np.allclose(a.tolist(), b.tolist(), rtol=1e-4, atol=1e-5)


def test_numbers_lists_views_and_empty_tensors(randn):
    x = randn(9)
    for view, a in ((x, 2), (x, 3.5), (x[1::2], 2), (x.long(), -3), (x.bfloat16(), 2), (x[:0], 2)):
        close(program.scale(view, a), a * view)
    close(program.layer(x.view(3, 3), [1, 2, 3]), layer(x.view(3, 3), x.new_tensor([1, 2, 3])))
    assert tcdsl.compile(program.scale, x, 2).target == "cuda"
    with pytest.raises(tcdsl.DeviceError, match="X is on cuda:0 and W is on cpu"):
        program.layer(x.view(3, 3), np.ones(3, np.float32))


def test_a_repeated_call_only_launches_on_the_current_stream(stand_in, randn, monkeypatch):
    x, stream = randn(9), stand_in.new_stream()
    program.scale(x, 2)
    stand_in.log.clear()
    program.scale(x, 3)
    assert [entry[:3] for entry in stand_in.log] == [("launch", 0, 0)]
    with monkeypatch.context() as patch:
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda number: stream)
        program.scale(x, 3)
    assert [entry[0] for entry in stand_in.log[1:]] == ["record", "wait", "launch", "record", "wait"]
    assert stand_in.log[1][2] == stand_in.log[-1][1] == stream


def test_out_may_overlap(randn):
    x = randn(9)
    expected, version = x + x.flip(0), x._version
    assert program.onto(x, out=x) is x
    close(x, expected)
    assert x._version > version


def test_autograd_to_second_order_and_vjp(randn):
    x, w, seed = randn(5, 3).requires_grad_(), randn(3).requires_grad_(), randn(5)

    def derivatives(function):
        d_x, d_w = torch.autograd.grad(function(x, w), (x, w), seed, create_graph=True)
        return d_x, d_w, *torch.autograd.grad(d_w.square().sum(), (x, w))

    close(derivatives(program.layer), derivatives(layer))
    close(tcdsl.vjp(program.layer, x.detach(), w.detach())[1](seed), derivatives(layer)[:2])


def test_the_operator_that_compiled_graphs_hold(randn):
    x, w = randn(5, 3), randn(3)
    close(custom_op.call(routine_of(program.layer), [x, w])[0], layer(x, w))
    close(custom_op.call(routine_of(program.onto), [w], [x[0]])[0], x[0] + w.flip(0))


def test_vmap_and_einsum(randn):
    xs, w = randn(4, 5, 3), randn(3)
    close(torch.vmap(program.layer, (0, None))(xs, w), layer(xs, w))
    close(tcdsl.einsum("bij,j->ib", xs, w), (xs @ w).T)


def test_operators_train_and_check_their_indices(randn):
    x, w = randn(2, 3, 6, 6).contiguous(memory_format=torch.channels_last), randn(4, 3, 3, 3).requires_grad_()

    def step(library):
        y = library.layer_norm(library.max_pool2d(library.conv2d(x, w, padding=1), 2), (3,))
        return y, *torch.autograd.grad(y, w, y.detach().cos())

    close(step(ops), step(F))
    with pytest.raises(tcdsl.BoundsError):
        ops.embedding(x.new_tensor([0, 5]).long(), randn(5, 2))


@pytest.mark.long
def test_norms_and_losses_train(randn):
    x, w = randn(40, 3).requires_grad_(), randn(30, 3).requires_grad_()
    target = x.new_tensor([n % 3 if n % 7 else -100 for n in range(40)]).long()

    def step(library):
        mean, variance = x.new_zeros(3), x.new_ones(3)
        y = library.rms_norm(library.batch_norm(x, mean, variance, training=True), (3,))
        loss = library.linear_cross_entropy(y, w, target) + library.cross_entropy(y, target, label_smoothing=0.1)
        return loss, mean, variance, *torch.autograd.grad(loss, (x, w))

    close(step(ops), step(F))


def test_autocast_follows_the_lists_for_cuda(randn):
    x, w = randn(2, 4), randn(3, 4)
    with autocast():
        y = ops.linear(x, w)
        results = y, ops.softmax(y, 1), ops.layer_norm(y, (3,)), program.layer(y, x[0, :3])
        pooled = ops.avg_pool3d(y.view(1, 1, 2, 3), 1)
    assert [result.dtype for result in results] == [torch.float16, *[torch.float32] * 3]
    assert pooled.dtype == torch.float16
    close(results[1], y.float().softmax(1))


@contextlib.contextmanager
def deterministic(warn_only=False):
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def cancelling(like):
    """Terms for element 3 whose sum is 63. Added one by one in float32, nearly any order loses the ones."""
    terms = like.new_tensor([2.0**27] * 20 + [1.0] * 63 + [-(2.0**27)] * 20)
    return terms, torch.full_like(terms, 3).long()


@pytest.mark.filterwarnings("error")
def test_float_scatters_are_added_in_integers_while_pytorch_asks_for_determinism(randn):
    x, places = cancelling(randn(1))
    assert program.bins(x, places).tolist()[:3] == [0, 0, 0]  # so the call is one that has been seen
    for warn_only in False, True:
        with deterministic(warn_only):
            assert program.bins(x, places).tolist() == [0, 0, 0, 63]
            assert custom_op.call(routine_of(program.bins), [x, places])[0].tolist() == [0, 0, 0, 63]
    with deterministic():
        assert program.bins_onto(x, places, out=x.new_ones(4)).tolist() == [1, 1, 1, 64]
        assert program.peaks(x, places).tolist()[3] == 2**27


def test_a_backward_pass_follows_the_setting_of_its_own_time(randn):
    x = randn(4).requires_grad_()
    seed, places = cancelling(x.detach())
    for _ in range(3):  # later passes are replays
        torch.autograd.grad(program.take(x, places), x, seed)
    y = program.take(x, places)
    with deterministic():
        assert torch.autograd.grad(y, x, seed)[0].tolist() == [0, 0, 0, 63]


@pytest.mark.long
@pytest.mark.parametrize("mode, padding", [("bilinear", "zeros"), ("nearest", "border"), ("bicubic", "reflection")])
def test_grid_sample_has_a_deterministic_gradient(randn, mode, padding):
    x, grid, seed = randn(2, 3, 4, 5).requires_grad_(), randn(2, 8, 9, 2).requires_grad_(), randn(2, 3, 8, 9)

    def gradients(library):
        return torch.autograd.grad(library.grid_sample(x, grid, mode, padding, False), (x, grid), seed)

    with deterministic():
        first, *others = [gradients(ops) for _ in range(3)]
    assert all(other[0].tolist() == first[0].tolist() for other in others)
    close(first, gradients(F))


def test_a_deterministic_scatter_without_checks_can_be_captured(randn, stand_in, monkeypatch):
    (x, places), stream = cancelling(randn(1)), stand_in.new_stream()
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda number: stream)
    stand_in.capturing = {stream}
    with deterministic():
        y = program.clamped_bins(x, places)
        with pytest.raises(tcdsl.DeviceError, match="cannot be captured"):
            program.bins(x, places)
    stand_in.capturing = set()
    assert y.tolist() == [0, 0, 0, 63]


@needs_real_gpu
def test_a_cuda_graph_keeps_the_deterministic_kernel(randn):
    (x, places), graph = cancelling(randn(1)), torch.cuda.CUDAGraph()
    with deterministic():
        program.clamped_bins(x, places)
        with torch.cuda.graph(graph):
            y = program.clamped_bins(x, places)
    for factor in 2, 4:
        x *= 2
        graph.replay()
        assert y.tolist() == [0, 0, 0, 63 * factor]


def test_determinism_covers_tensors_that_visit_the_gpu(gpu):
    x = torch.arange(4.0, requires_grad=True)
    terms, places = cancelling(x.detach())
    bins = tcdsl.compile(program.bins, terms, places, target="cuda")
    take = tcdsl.compile(program.take, x, places, target="cuda")
    with deterministic():
        for call in bins, torch.compile(lambda *args: bins(*args), backend="aot_eager", fullgraph=True):
            assert call(terms, places).tolist() == [0, 0, 0, 63]
        assert bins(terms, places, out=torch.empty(4)).tolist() == [0, 0, 0, 63]
        torch.compile(lambda *args: take(*args), backend="aot_eager", fullgraph=True)(x, places).backward(terms)
    assert x.grad.tolist() == [0, 0, 0, 63]


def test_tracing_keeps_the_device():
    # Where there are GPUs, even a fake tensor starts a context on its device, which must exist.
    device = f"cuda:{torch.cuda.device_count() - 1 if torch.cuda.is_available() else 1}"
    with FakeTensorMode():
        x = torch.empty(5, 3, device=device)
        y = program.layer(x, torch.empty(3, device=device))
        assert (y.device, y.shape) == (x.device, (5,))
        assert program.scale(y, 2).device == x.device
        with pytest.raises(tcdsl.DeviceError, match=f"X is on {device} and W is on cpu"):
            program.layer(x, torch.empty(3))
        with pytest.raises(tcdsl.DeviceError, match=f"X is on {device} and out= is on cpu"):
            program.scale(y, 2, out=torch.empty(5))


def test_cpu_tensors_visit_the_gpu_for_a_cuda_kernel(gpu):
    x, w = torch.linspace(-1, 1, 15).view(5, 3), torch.ones(3, requires_grad=True)
    y = tcdsl.compile(program.layer, x, w, target="cuda")(x, w)
    assert_close(y, layer(x, w))
    assert_close(torch.autograd.grad(y.sum(), w), torch.autograd.grad(layer(x, w).sum(), w))


@needs_real_gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_torch_compile(randn, mode):
    x, w = randn(5, 3), randn(3).requires_grad_()
    loss = torch.compile(lambda x, w: program.scale(program.layer(x, w), 2).sum(), fullgraph=True, mode=mode)
    for _ in range(4):
        close(torch.autograd.grad(loss(x, w), w), torch.autograd.grad(2 * layer(x, w).sum(), w))


@needs_real_gpu
def test_a_busy_stream_and_the_caching_allocator(randn):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(2**24, device="cuda")
        before = torch.cuda.memory_allocated()
        for _ in range(200):
            x = program.scale(x + 1, 1)
        assert torch.cuda.memory_allocated() == before
        assert bool((x == 200).all())


@needs_real_gpu
def test_a_cuda_graph_outlives_the_caches(randn):
    x, graph = randn(1000), torch.cuda.CUDAGraph()
    program.scale(x, 2)
    with torch.cuda.graph(graph):
        y = program.scale(x, 2)
    PREPARED._entries.clear()
    gc.collect()
    x += 1
    graph.replay()
    close(y, 2 * x)


@needs_real_gpu
def test_every_gpu_and_a_cupy_array_beside_a_tensor(randn):
    for number in range(torch.cuda.device_count()):
        x = randn(9).to(number)
        close(program.scale(x, 2), 2 * x)
        assert torch.cuda.current_device() == 0
    x, w = randn(5, 3), randn(3)
    theirs = pytest.importorskip("cupy").asarray(w)
    close(program.layer(x, theirs), layer(x, w))
    close(program.layer(x, theirs[::-1]), layer(x, w.flip(0)))


def test_sizes_that_change_share_kernels_in_both_passes(randn):
    function = tcdsl.define(program.layer.source).layer
    w = randn(24).requires_grad_()
    for rows in (*range(40, 50), 45, 45):
        x, seed = randn(rows, 24).requires_grad_(), randn(rows)
        y, expected = function(x, w), layer(x, w)
        assert_close(y, expected)
        assert_close(torch.autograd.grad(y, (x, w), seed), torch.autograd.grad(expected, (x, w), seed))
    assert function.kernel_count <= 4
