"""Functions on PyTorch tensors in eager mode, against the same formulas written in PyTorch."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tcdsl
from tcdsl.api.function import with_orders
from tcdsl.driver.cpu import CpuCall
from tests.support.torch_formulas import PROGRAM, assert_same_gradients, layer, randn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def launches(monkeypatch):
    """The addresses that each call gives to a kernel compiled from now on."""
    seen, launch = [], CpuCall.launch
    monkeypatch.setattr(CpuCall, "launch", lambda self, addresses: (seen.append(addresses), launch(self, addresses)))
    return seen


def test_tensors_are_read_in_place_and_only_needed_gradients_computed(launches):
    function = tcdsl.define(PROGRAM.product.source).product
    x, w = randn(8, 6, grad=False)[1::2, 2:].T, torch.nn.Parameter(randn(4))
    y = function(x, w)
    assert type(y) is torch.Tensor
    assert_close(y, x @ w)
    seed = torch.randn_like(y)
    (d_w,) = torch.autograd.grad(y, w, seed)
    assert_close(d_w, seed @ x)
    forward, backward = launches
    assert list(forward) == [x.data_ptr(), w.data_ptr(), y.data_ptr()]
    assert (backward[0], *backward[2:]) == (x.data_ptr(), seed.data_ptr(), d_w.data_ptr())


def test_three_orders_with_run_time_and_static_scalars():
    x, w, a = randn(3, 4), randn(4), randn()
    assert_same_gradients(PROGRAM.layer(x, w, a, s=2), layer(x, w, a, 2), (x, w, a), orders=3)
    for value in (0.5, 3, np.float64(-2)):
        assert_close(PROGRAM.layer(x, w, value, torch.tensor(2)), layer(x, w, float(value), 2))


def test_gradcheck():
    inputs = randn(3, 4), randn(4), randn()
    assert torch.autograd.gradcheck(
        PROGRAM.layer, inputs, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True
    )
    assert torch.autograd.gradgradcheck(PROGRAM.layer, inputs, check_fwd_over_rev=True)
    assert torch.autograd.gradgradcheck(PROGRAM.product, inputs[:2])


def test_a_reduction_is_saved_and_an_unread_input_is_not():
    x, w = randn(3, 4), randn(4, grad=False)
    y = PROGRAM.layer(x, w)
    assert any(t.shape == (3,) and torch.allclose(t, x @ w) for t in y.grad_fn.saved_tensors)
    hidden = x * 2
    y, watcher = PROGRAM.product(hidden, w), weakref.ref(hidden)
    hidden.zero_()
    del hidden
    gc.collect()
    assert watcher() is None
    assert_same_gradients(y.relu_(), (2 * x @ w).relu(), x)


def test_unused_and_bool_outputs_take_no_part():
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    square, root, large = PROGRAM.several(x)
    assert large.tolist() == [False, True] and not large.requires_grad
    assert torch.autograd.grad(square.sum(), x, retain_graph=True)[0].tolist() == [0, 8]  # sqrt has no slope at 0
    assert torch.autograd.grad((square + root).sum(), x)[0].tolist() == [float("inf"), 8.25]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_a_gradient_has_its_primals_layout(order):
    x = torch.empty_permuted((2, 3, 4), order).normal_().requires_grad_()
    y = PROGRAM.twice(x)
    assert y.is_contiguous()
    assert torch.autograd.grad(y, x, torch.randn_like(y))[0].stride() == x.stride()
    assert with_orders(PROGRAM.twice, {"Y": "X"})(x).stride() == x.stride()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8, torch.uint16])
def test_types(dtype):
    x = torch.arange(24).reshape(2, 3, 4)
    assert_close(PROGRAM.twice(x.to(dtype)), (2 * x).to(dtype))
    assert_close(PROGRAM.twice(x.to(dtype), out=torch.empty(2, 3, 4, dtype=dtype)), (2 * x).to(dtype))


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_empty_tensors(shape):
    x, w = randn(*shape), randn(shape[1])
    assert_same_gradients(PROGRAM.product(x, w), x @ w, (x, w))


def test_tensors_whose_memory_is_not_their_values():
    x = torch.randn(3, dtype=torch.complex64)
    assert_close(PROGRAM.reverse(x.imag), x.imag.flip(0))
    assert_close(PROGRAM.reverse(x.conj().imag), -x.imag.flip(0))
    assert_close(PROGRAM.reverse(torch.ones(3)), torch.ones(3))
    assert_close(PROGRAM.reverse(torch._efficientzerotensor(3)), torch.zeros(3))
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    with pytest.raises(tcdsl.ArgumentError, match="X is a tensor without memory"):
        PROGRAM.reverse(freed)


def test_meta_tensors_and_subclasses():
    x, w = torch.empty(3, 4, device="meta", requires_grad=True), torch.empty(4, device="meta")
    y = PROGRAM.layer(x, w, 2.0)
    assert (y.shape, y.device, torch.autograd.grad(y.sum(), x)[0].shape) == ((3,), x.device, (3, 4))
    with pytest.raises(tcdsl.DeviceError, match="X is on meta and W is on cpu"):
        PROGRAM.product(x, torch.ones(4))

    class Tagged(torch.Tensor):
        pass

    y = PROGRAM.reverse(torch.arange(3.0).as_subclass(Tagged))
    assert type(y) is Tagged and y.tolist() == [2, 1, 0]
    for x in torch.ones(2, 3, 4), torch.ones(3, 1, 2, dtype=torch.float64):  # each finds its own code
        assert PROGRAM.twice(x.as_subclass(Tagged)).tolist() == (2 * x).tolist()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch.ones(3).to_sparse(), tcdsl.ArgumentError, "X is a sparse_coo tensor"),
        (lambda: torch.ones(3).to_mkldnn(), tcdsl.ArgumentError, "X.to_dense"),
        (lambda: torch.ones(3, dtype=torch.complex64).conj(), tcdsl.ArgumentError, "must be float32"),
        (lambda: torch.ones(3).double(), tcdsl.ArgumentError, r"X.to\(torch.float32\)"),
        (lambda: torch.ones(3, 1, requires_grad=True), tcdsl.ShapeError, "X"),
    ],
)
def test_refusals(make, error, message):
    PROGRAM.reverse(torch.ones(3))
    with pytest.raises(error, match=message):
        PROGRAM.reverse(make())


def test_an_index_outside_its_tensor():
    x = randn(3)
    assert_same_gradients(PROGRAM.pick(x, [2, 0, 2]), x[[2, 0, 2]], x)
    with pytest.raises(tcdsl.BoundsError, match="<source>:9"):
        PROGRAM.pick(x, torch.tensor([1, 2, 3]))


def test_a_numpy_array_beside_tensors_is_a_constant():
    x, w = randn(3, 4), np.arange(4.0)[::-1]
    ours, theirs = PROGRAM.product(x, w), x @ torch.tensor(w.copy())
    w[:] = 0
    assert_same_gradients(ours, theirs, x)


@pytest.mark.parametrize("change", [torch.Tensor.zero_, lambda w: PROGRAM.reverse(w, out=w)])
def test_changing_a_saved_tensor_is_noticed(change):
    w = torch.randn(4)
    y = PROGRAM.product(randn(3, 4, dtype=torch.float32), w)
    change(w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_out():
    x, counts = torch.arange(4.0), torch.tensor([10, 10, 10], dtype=torch.int32)
    assert PROGRAM.reverse(x, out=x) is x and x.tolist() == [3, 2, 1, 0]
    assert PROGRAM.tally([2, 0, 2], 3, out=counts).tolist() == [11, 10, 12]
    root = torch.zeros(4, 2)[:, 0]
    assert_close(PROGRAM.several(x, out=(None, root, None)), (x * x, x.sqrt(), x > 1))
    assert_close(root, x.sqrt())
    with pytest.raises(tcdsl.ArgumentError, match="no starting values"):
        PROGRAM.tally(counts, 20)
    with pytest.raises(tcdsl.ArgumentError, match="must be a tensor"):
        PROGRAM.reverse(x, out=np.zeros(4, "float32"))
    with pytest.raises(tcdsl.ArgumentError, match="share memory"):
        PROGRAM.reverse(x, out=torch.zeros(1).expand(4))
    with pytest.raises(tcdsl.ArgumentError, match="requires grad"):
        PROGRAM.reverse(x.requires_grad_(), out=root)
    with torch.no_grad():
        assert PROGRAM.reverse(x, out=root).tolist() == [0, 1, 2, 3]
    with torch.inference_mode():
        assert PROGRAM.reverse(x, out=torch.empty(4)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("target", ["cpu", "reference"])
def test_kernels(target):
    x, w = randn(3, 4), randn(4)
    kernel = tcdsl.compile(PROGRAM.layer, x, w, 1.0, s=2, target=target)
    assert_same_gradients(kernel(x, w, 0.5), layer(x, w, 0.5, 2), (x, w))
    with pytest.raises(tcdsl.ShapeError, match="was compiled for"):
        kernel(x[:2], w, 0.5)


def test_grad_jvp_vjp_and_einsum():
    x, w, seed, tangent = randn(3, 4), randn(4), randn(3, grad=False), randn(4, grad=False)
    assert_same_gradients(tcdsl.grad(PROGRAM.product, "W")(x, w, seed), seed @ x, x)
    assert_same_gradients(tcdsl.jvp(PROGRAM.product, "W")(x, w, tangent), x @ tangent, x)
    assert_same_gradients(tcdsl.einsum("ik,k,jk->ij", x, w, x), (x * w) @ x.T, (x, w))
    a = torch.tensor(2.0, dtype=x.dtype, requires_grad=True)
    expected, changing = torch.autograd.grad(layer(x, w, a), (x, w, a), seed), x.detach().clone()
    y, pullback = tcdsl.vjp(PROGRAM.layer, changing, w.detach(), 2.0)
    assert_close(y, layer(x, w, a))
    changing.zero_()
    assert_close(pullback(seed), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    x, w, seed = randn(3, 4), randn(4), randn(3, grad=False)
    checkpoint(PROGRAM.layer, x, w, use_reentrant=reentrant).backward(seed)
    assert_close((x.grad, w.grad), torch.autograd.grad(layer(x, w), (x, w), seed))


def test_autocast():
    x, w = randn(3, 4, dtype=torch.bfloat16), randn(4, dtype=torch.float32)
    with torch.autocast("cpu"):
        y, flipped, narrow = PROGRAM.product(x, w), PROGRAM.reverse(x[0]), PROGRAM.product(x, x[0])
    assert_same_gradients(y, x.float() @ w, w)
    assert_close(flipped, x[0].float().flip(0))
    assert narrow.dtype is torch.bfloat16
    with pytest.raises(tcdsl.ArgumentError, match="must agree"):
        PROGRAM.product(x, w)


def _total(function):
    return lambda x, w: function(x, w).square().sum()


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(_total(f), (0, 1)),
        lambda f: torch.func.jacrev(f, (0, 1)),
        lambda f: lambda x, w: torch.func.vjp(f, x, w)[1](w[:3]),
        lambda f: lambda x, w: torch.autograd.functional.hessian(_total(f), (x, w), vectorize=True),
        lambda f: torch.func.hessian(_total(f), 1),
        lambda f: torch.func.jacfwd(torch.func.jacfwd(f, 1), 1),
        lambda f: torch.func.jacrev(torch.func.jacrev(f, 1), 0),
        lambda f: torch.func.jacrev(torch.func.jacfwd(f, 1), 0),
        lambda f: lambda x, w: torch.vmap(f, (None, 1))(x, x.T),
        lambda f: lambda x, w: torch.vmap(f, (None, 0))(x, x[:0]),
        lambda f: lambda x, w: torch.vmap(torch.func.grad(_total(f), 1), (0, None))(x[:, None], w),
        lambda f: torch.func.grad(_total(lambda x, w: torch.vmap(f, (0, None))(x[:, None], w)), (0, 1)),
    ],
)
def test_transforms(transform):
    x, w = randn(3, 4, grad=False), randn(4, grad=False)
    assert_close(transform(PROGRAM.layer)(x, w), transform(layer)(x, w))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_python_number_is_converted_alike_on_every_call(dtype):
    x, w = randn(3, 4, dtype=dtype), randn(4, dtype=dtype)
    for value in (0.1, 0.1, 3, -1e20, True):
        assert torch.equal(PROGRAM.layer(x, w, value), PROGRAM.layer(x, w, torch.tensor(value, dtype=dtype)))
    with pytest.raises(tcdsl.ArgumentError, match="too large"):
        PROGRAM.layer(x, w, 10**400)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x: tcdsl.ops.conv1d(x.to_dense(), x), "weight"),
        (lambda x: tcdsl.ops.max_pool1d(x, 2), "input"),
        (lambda x: tcdsl.ops.softmax(x, 0), "input"),
        (lambda x: tcdsl.ops.scaled_dot_product_attention(x, x, x), "query"),
    ],
)
def test_operators_refuse_sparse_tensors(call, name):
    with pytest.raises(tcdsl.ArgumentError, match=f"{name} is a sparse_coo tensor"):
        call(torch.ones(2, 2, 2).to_sparse())


def test_a_float_has_a_gradient_beside_an_integer_num():
    f = tcdsl.define("def f(num(N) X, float(N) A) -> (Y) { Half(i) = X(i) / 2  Y(i) = sin(A(i)) * Half(i) }").f
    x, a = torch.tensor([3, -5, 8]), torch.randn(3, requires_grad=True)
    f(x, a).sum().backward()
    assert_close(a.grad, torch.cos(a) * (x // 2))
