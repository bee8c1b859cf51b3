"""Defs with loops, ranges from data and running reductions in each of PyTorch's modes, against the reference."""

import io

import numpy as np
import pytest
import torch

import tcdsl
from tests.support.defs import run
from tests.support.looped import PROGRAM, arguments, assert_close
from tests.support.sweeps import sweep


def tensors(args):
    return [torch.from_numpy(x) if np.ndim(x) else x for x in args]


def last_array(args):
    return max(position for position, x in enumerate(args) if np.ndim(x))


@pytest.mark.parametrize("name", sweep(PROGRAM, quick=["swing"]))
def test_compiled_with_changing_sizes(name):
    torch._dynamo.reset()
    rng, function = np.random.default_rng(0), PROGRAM[name]
    compiled = torch.compile(lambda *args: function(*args), backend="aot_eager", fullgraph=True, dynamic=True)
    for length in 6, 9:
        args = arguments(name, length, rng)
        (expected,), inputs = run(function, *args), tensors(args)
        leaf, seed = inputs[last_array(args)].requires_grad_(), rng.random(expected.shape, np.float32)
        result = compiled(*inputs)
        result.backward(torch.from_numpy(seed))
        assert_close((result.detach(), leaf.grad), (expected, run(tcdsl.grad(function), *args, seed)[-1]))


@pytest.mark.parametrize("name", sweep([name for name in PROGRAM if name != "swing"], quick=["segments"]))
def test_exported_and_loaded_for_other_sizes(name):
    class Module(torch.nn.Module):
        def forward(self, *args):
            return PROGRAM[name](*args)

    rng, file = np.random.default_rng(1), io.BytesIO()
    inputs = tuple(tensors(arguments(name, 10, rng)))
    free = tuple({axis: torch.export.Dim.AUTO for axis, size in enumerate(x.shape) if size > 2} for x in inputs)
    torch.export.save(torch.export.export(Module(), inputs, dynamic_shapes={"args": free}), file)
    file.seek(0)
    args = arguments(name, 14, rng)
    assert_close(torch.export.load(file).module()(*tensors(args)), run(PROGRAM[name], *args))


@pytest.mark.parametrize("only_first", [False, True])
@pytest.mark.parametrize("name", sweep(PROGRAM, quick=["segments"]))
def test_values_and_gradients_under_vmap(name, only_first):
    """For `segments`, each item has offsets of its own."""
    rng, function = np.random.default_rng(2), PROGRAM[name]
    items = [arguments(name, 6, rng) for _ in range(3)]
    dims = tuple(0 if np.ndim(x) and not (only_first and n) else None for n, x in enumerate(items[0]))
    items = [[x if dim == 0 else shared for x, shared, dim in zip(item, items[0], dims, strict=True)] for item in items]
    inputs = tensors([np.stack(xs) if dim == 0 else xs[0] for *xs, dim in zip(*items, dims, strict=True)])
    expected = np.stack([run(function, *item)[0] for item in items])
    assert_close(torch.vmap(function, dims)(*inputs), expected)

    seed = rng.random(expected.shape[1:], np.float32)
    slope = torch.func.grad(lambda *args: (function(*args) * torch.from_numpy(seed)).sum(), last_array(items[0]))
    slopes = np.stack([run(tcdsl.grad(function), *item, seed)[-1] for item in items])
    assert_close(torch.vmap(slope, dims)(*inputs), slopes)
