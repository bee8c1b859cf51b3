"""On CUDA tensors too, an operator's later calls skip its checks and views. They must give what a first call would."""

import pytest
import torch
import torch.nn.functional as F
from torch.backends import cudnn

import tcdsl
from tcdsl import ops
from tcdsl.driver.cuda import CudaCall
from tests.support.cuda.torch_tensors import autocast, needs_real_gpu


@pytest.fixture
def formula_calls(monkeypatch):
    calls, call = [], tcdsl.Function.__call__
    monkeypatch.setattr(
        tcdsl.Function, "__call__", lambda f, *args, **named: calls.append(f) or call(f, *args, **named)
    )
    return calls


def close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert a.flatten().tolist() == pytest.approx(b.flatten().tolist(), rel=1e-4, abs=1e-5)


def test_three_passes_of_a_convolution_on_new_tensors(randn, formula_calls):
    for turn in range(4):
        formula_calls.clear()
        x, w, seed = randn(2, 3, 7).requires_grad_(), randn(4, 3, 3).requires_grad_(), randn(2, 4, 5)
        expected = torch.autograd.grad(y := F.conv1d(x, w), (x, w), seed)
        close([ours := ops.conv1d(x, w), *torch.autograd.grad(ours, (x, w), seed)], [y, *expected])
        close([ops.conv1d_input(x.shape, w.detach(), seed), ops.conv1d_weight(x.detach(), w.shape, seed)], expected)
        assert len(formula_calls) == (0 if turn else 3)


def test_the_same_layouts_under_other_settings(randn, monkeypatch):
    launched, launch = [], CudaCall.launch
    monkeypatch.setattr(CudaCall, "launch", lambda call, *a, **k: launched.append(call) or launch(call, *a, **k))
    x, w = randn(1, 2, 6), randn(1, 2, 2)
    for allows in False, False, True, True, False:
        cudnn.allow_tf32 = allows
        ops.conv1d(x, w)
        assert launched[-1].origin.precision.value == ("fast" if allows else "strict")
    cudnn.allow_tf32 = True
    with tcdsl.options(precision="strict"):
        ops.conv1d(x, w)
    assert launched[-1] is launched[0]
    with autocast():
        assert ops.conv1d(x, w).dtype == torch.float16


@pytest.mark.long
def test_new_sizes_misaligned_addresses_and_bad_indices(randn, formula_calls):
    w = randn(3, 8)
    for rows, skew in (4, 0), (4, 1), (5, 0), (6, 3), (7, 0), (0, 0):
        x = randn(2 * rows * 8 + skew)[skew:].view(2, rows, 8)
        close([ops.linear(x, w)], [F.linear(x, w)])
    assert len(formula_calls) == 2  # the first and the empty one
    for _ in range(3):
        close([ops.embedding(ids := w.new_tensor([2, 0]).long(), w)], [F.embedding(ids, w)])
    with pytest.raises(tcdsl.BoundsError):
        ops.embedding(ids + 1, w)


def test_a_constant_on_the_gpu_is_not_kept(randn, formula_calls):
    for _ in range(3):
        close([ops.rms_norm(x := randn(2, 5), (5,), eps=0.5)], [F.rms_norm(x, (5,), eps=0.5)])
    assert len(formula_calls) == 3


@needs_real_gpu
def test_a_replay_in_a_cuda_graph_and_a_tensor_of_the_cpu(randn):
    x, w, graph = randn(2, 3, 9), randn(4, 3, 3), torch.cuda.CUDAGraph()
    for _ in range(3):
        ops.conv1d_weight(x, w.shape, ops.conv1d(x, w))
    with torch.cuda.graph(graph):
        d_w = ops.conv1d_weight(x, w.shape, ops.conv1d(x, w))
    x += 1
    graph.replay()
    close([d_w], [torch.nn.grad.conv1d_weight(x, w.shape, F.conv1d(x, w))])
    assert not ops.conv1d(x.cpu(), w.cpu()).is_cuda
    with pytest.raises(tcdsl.DeviceError):
        ops.conv1d(x, w.cpu())
