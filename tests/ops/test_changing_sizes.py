"""Each operator over a stream of sizes: PyTorch's values and gradients, from a few kernels for each pass."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tcdsl import ops
from tests.support.changing_sizes import CASES, assert_same, count_kernels
from tests.support.sweeps import sweep

SIZES = [12, 9, 33, 1, 16, 2, 17, 64, 3, 8, 5, 40, 7, 31]
TRACED_SIZES = [11, 14, 21, 30, 7]  # PyTorch itself makes another graph for a size of 1


@pytest.fixture
def kernels(monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    return count_kernels(monkeypatch)


def assert_few_kernels(ours, case, sizes, kernels):
    for size in sizes:
        assert_same(ours, partial(case.call, F), case.arguments(size))
    assert len(kernels) >= 2 and max(kernels.values()) <= 4, kernels


@pytest.mark.parametrize("name", sweep(CASES, quick=["linear", "embedding", "key_cache", "conv1d", "global_avg_pool"]))
def test_eagerly(name, kernels):
    assert_few_kernels(partial(CASES[name].call, ops), CASES[name], SIZES, kernels)


@pytest.mark.parametrize("name", sweep(CASES, quick=["conv2d_batch"]))
def test_one_compiled_graph(name, kernels):
    case = CASES[name]
    ours = torch.compile(lambda *args: case.call(ops, *args), backend="aot_eager", dynamic=True, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_few_kernels(ours, case, TRACED_SIZES, kernels)


# Export refuses PyTorch's own operators in these two, for the guards of a slice and of `ceil_mode`.
EXPORTED = [name for name in CASES if name not in ("key_cache", "avg_pool_ceil")]


@pytest.mark.parametrize("name", sweep(EXPORTED, quick=["layer_norm_of_any_width", "avg_pool"]))
def test_one_exported_program(name, kernels):
    class Layer(torch.nn.Module):
        def forward(self, arguments):
            return CASES[name].call(ops, *arguments)

    first, second = CASES[name].arguments(11), CASES[name].arguments(14)
    dims = {size: Dim(f"size_{size}", min=5) for x in first for size in x.shape}
    dynamic = [
        {axis: dims[size] for axis, size in enumerate(x.shape) if size != y.shape[axis]}
        for x, y in zip(first, second, strict=True)
    ]
    module = torch.export.export(Layer(), (first,), dynamic_shapes=(dynamic,)).module()
    assert_few_kernels(lambda *args: module(list(args)), CASES[name], TRACED_SIZES, kernels)
