"""Run-time sizes on tensors: under each of PyTorch's modes, and in Kernels that declare them."""

import io
import json

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.driver import choice
from tcdsl.interop.pytorch import custom_op
from tests.support.changing_sizes import assert_same, count_kernels
from tests.support.sweeps import sweep
from tests.support.torch_formulas import PROGRAM, assert_same_gradients, layer, randn

SIZES = [12, 9, 33, 1, 16, 0, 5, 20]


@pytest.fixture
def kernels(monkeypatch):
    torch.compiler.reset()
    return count_kernels(monkeypatch)


def fresh(name):
    return tcdsl.define(PROGRAM[name].source)[name]


def rows_kernel():
    return tcdsl.compile(fresh("layer"), tcdsl.Spec((tcdsl.Dynamic(16), 4), "float64"), randn(4, grad=False))


def test_second_derivatives(kernels):
    f, w = fresh("layer"), randn(4)
    for size in SIZES:
        x = randn(size, 4)
        assert_same_gradients(f(x, w, 0.5), layer(x, w, 0.5), (x, w), orders=2)
    assert max(kernels.values()) <= 4, kernels


TRANSFORMS = {
    "per_sample": lambda f, x, w: torch.vmap(torch.func.grad(lambda w, x: f(x[None], w).sum()), (None, 0))(w, x),
    "jvp": lambda f, x, w: torch.func.jvp(f, (x, w), (x.cos(), w.cos())),
    "jacrev": lambda f, x, w: torch.func.jacrev(f, 1)(x, w),
    "hessian": lambda f, x, w: torch.func.hessian(lambda w: f(x, w).sum())(w),
}


@pytest.mark.parametrize("name", sweep(TRANSFORMS, quick=["per_sample", "jvp"]))
def test_transforms(name, kernels):
    f, w = fresh("layer"), randn(4, grad=False)
    for size in filter(None, SIZES):
        x = randn(size, 4, grad=False)
        assert_close(TRANSFORMS[name](f, x, w), TRANSFORMS[name](layer, x, w))
    assert max(kernels.values()) <= 4, kernels


@pytest.mark.parametrize("checkpoints", [False, True])
def test_each_backward_pass_finds_what_its_size_saved(checkpoints):
    """S is saved for few rows and recomputed for many, and all forward passes come before the first backward one."""
    f = tcdsl.define("def f(num(N, K) X) -> (Y) { S(i, j) +=! X(i, k) * X(j, k)  Y(i) +=! sin(S(i, j)) }").f
    inputs = [randn(size, 2) for size in (5, 40, 6, 41, 5)]
    ours = sum((checkpoint(f, x, use_reentrant=False) if checkpoints else f(x)).square().sum() for x in inputs)
    theirs = sum((x @ x.T).sin().sum(1).square().sum() for x in inputs)
    assert_close(torch.autograd.grad(ours, inputs), torch.autograd.grad(theirs, inputs))


@pytest.mark.parametrize("grad", [False, True])
def test_sizes_that_do_not_fit_are_named_in_the_users_def(grad):
    f = fresh("layer")
    for size in 3, 5, 7:
        f(randn(size, 4, grad=grad), randn(4, grad=False))
    for call in f, torch.vmap(f, (None, 0)):
        with pytest.raises(tcdsl.ShapeError, match=r"(?s)<source>.*def layer\("):
            call(randn(6, 4, grad=grad), randn(*[2] * (call is not f), 5, grad=False))
    with pytest.raises(tcdsl.ArgumentError, match="s is int32, but 4294967296 is out of its range"):
        f(randn(6, 4, grad=grad), randn(4, grad=False), 1, 2**32)


def test_numbers_are_checked_at_every_call():
    f = tcdsl.define("def f(float(N) X, float a, int b) -> (Y) { Y(i) = (X(i) + b) / a }").f
    x = torch.ones(1)
    with torch.inference_mode():
        assert [f(x, a, 1).item() for a in (0.5, 0.5, 4, 0.0, -0.0)] == [4, 4, 0.5, torch.inf, -torch.inf]
    assert torch.autograd.grad(f(x.requires_grad_(), 0.5, 1), x)[0].item() == 2
    for a, b, problem in (1e39, 1, "is too large"), (0.5, 2**31, "is out of its range"), (0.5, 1.0, "is a float"):
        with pytest.raises(tcdsl.ArgumentError, match=problem):
            f(x, a, b)


def test_a_shape_that_keeps_coming_back_earns_its_kernels(kernels, monkeypatch):
    monkeypatch.setattr(choice, "_EXACT_PRICE", 0)  # so that only the number of calls decides
    f, w = fresh("layer"), randn(4)
    for size in 12, 30:
        assert_same(f, layer, [randn(size, 4), w])
    assert set(kernels.values()) == {2}
    for _ in range(20):
        assert_same(f, layer, [randn(20, 4), w])
    assert set(kernels.values()) == {3}


def test_a_kernel_takes_any_number_of_rows_in_any_layout(kernels):
    kernel, w = rows_kernel(), randn(4, grad=False)
    for size in SIZES:
        for x in randn(size, 4, grad=False), randn(size, 8, grad=False)[:, ::2]:
            assert_close(kernel(x, w), layer(x, w))
    assert kernels == {"layer": 1}


def test_a_kernel_has_gradients_and_refuses_other_shapes(kernels):
    kernel = rows_kernel()
    for size in SIZES:
        assert_same(kernel, layer, [randn(size, 4), randn(4)])
    assert max(kernels.values()) <= 4, kernels
    with pytest.raises(tcdsl.ShapeError, match="this kernel was compiled for"):
        kernel(randn(3, 5), randn(5))


def test_a_kernel_in_a_compiled_graph_and_in_a_saved_one(kernels):
    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return kernel(x, w)

    kernel, w, file = rows_kernel(), randn(4, grad=False), io.BytesIO()
    shapes = {0: torch.export.Dim("rows")}, None
    torch.export.save(torch.export.export(Layer(), (randn(6, 4, grad=False), w), dynamic_shapes=shapes), file)
    compiled = torch.compile(Layer(), backend="aot_eager", dynamic=True, fullgraph=True)
    for module in torch.export.load(file).module(), compiled:
        for x in randn(9, 4, grad=False), randn(40, 4, grad=False):
            assert_close(module(x, w), layer(x, w))
    assert kernels == {"layer": 1}

    unseen = json.dumps(json.loads(custom_op.describe(routine_of(kernel._function))), indent=1)
    for x in randn(9, 4, grad=False), randn(40, 4, grad=False):
        assert_close(torch.ops.tcdsl.run(unseen, [x, w, w.new_ones(())], [1]), [layer(x, w)])
    assert kernels == {"layer": 2}
