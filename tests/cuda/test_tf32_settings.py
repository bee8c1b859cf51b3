"""`ops` follows PyTorch's settings for TF32, on its float32 CUDA tensors, unless the user names a precision."""

import contextlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.backends import cuda, cudnn

import tcdsl
from tcdsl import ops
from tcdsl.driver.cuda import CudaCall
from tcdsl.interop.pytorch import custom_op, tf32
from tests.support.cuda.torch_tensors import HAS_NEW_SETTINGS, autocast, needs_real_gpu, restore_tf32_defaults

CONVOLUTIONS = {
    "conv": (lambda library, x, w: library.conv1d(x, w), (2, 64, 66), (64, 64, 3)),
    "transposed": (lambda library, x, w, b: library.conv_transpose1d(x, w, b), (2, 64, 62), (64, 64, 3), (64,)),
    "input": (lambda library, w, y: gradients(library).conv1d_input((2, 64, 66), w, y), (64, 64, 3), (2, 64, 64)),
    "weight": (lambda library, x, y: gradients(library).conv1d_weight(x, (64, 64, 3), y), (2, 64, 66), (2, 64, 64)),
}
PRODUCTS = {
    "linear": (lambda library, x, w: library.linear(x, w), (128, 128), (128, 128)),
    "bias": (lambda library, x, w, b: library.linear(x, w, b), (128, 128), (128, 128), (128,)),
    "attention": (lambda library, x: library.scaled_dot_product_attention(x, x, x), (1, 1, 8, 4)),
    "loss": (lambda library, x, w: library.linear_cross_entropy(x, w, x.new_zeros(8, dtype=int)), (8, 4), (5, 4)),
    "losses": (lambda library, x: library.linear_cross_entropy(x, x, x.new_zeros(8, dtype=int), 9, "none"), (8, 4)),
}


def gradients(library):
    return torch.nn.grad if library is F else library


@pytest.fixture(autouse=True)
def _settings():
    yield
    restore_tf32_defaults()


@pytest.fixture
def launched(monkeypatch):
    """The precisions of the kernels that are launched."""
    seen, launch = set(), CudaCall.launch

    def watched(call, *args, **keywords):
        seen.add(call.origin.precision.value)
        launch(call, *args, **keywords)

    monkeypatch.setattr(CudaCall, "launch", watched)
    return seen


def precisions_in(graph):
    calls = [node for node in graph.nodes if node.target in (custom_op.operator, custom_op.capturable)]
    return [custom_op.described(node.args[0])[0].origin.precision.value for node in calls]


def traced(function, *shapes, device="cuda", dtype=torch.float32):
    """The precisions of the calls that it makes, on tensors without memory."""
    with FakeTensorMode():
        tensors = [torch.empty(shape, device=device, dtype=dtype) for shape in shapes]
    return precisions_in(torch.fx.experimental.proxy_tensor.make_fx(function, tracing_mode="fake")(*tensors).graph)


def both(x, w):
    return ops.conv1d(x, w), ops.linear(x, w.view(4, 3))


BOTH = (1, 2, 3), (2, 2, 3)
OLD_SETTINGS = {
    "pass": ["fast", "strict"],
    "cudnn.allow_tf32 = False": ["strict", "strict"],
    "cuda.matmul.allow_tf32 = True": ["fast", "fast"],
    "torch.set_float32_matmul_precision('high')": ["fast", "fast"],
    "torch.set_float32_matmul_precision('medium'); cudnn.allow_tf32 = False": ["strict", "fast"],
    "cudnn.enabled = False": ["strict", "strict"],
    "cudnn.enabled = cudnn.allow_tf32 = False; cuda.matmul.allow_tf32 = True": ["fast", "fast"],
}
NEW_SETTINGS = {
    "cudnn.conv.fp32_precision = 'ieee'": ["strict", "strict"],
    "cudnn.rnn.fp32_precision = 'ieee'; cuda.matmul.fp32_precision = 'tf32'": ["fast", "fast"],
    "cuda.matmul.allow_tf32 = True; cuda.matmul.fp32_precision = 'ieee'": ["fast", "strict"],
    "cudnn.allow_tf32 = False; torch.backends.fp32_precision = 'tf32'": ["fast", "fast"],
}


@pytest.mark.parametrize("setting", [*OLD_SETTINGS, *NEW_SETTINGS] if HAS_NEW_SETTINGS else OLD_SETTINGS)
def test_each_setting(setting):
    exec(setting)
    assert traced(both, *BOTH) == (OLD_SETTINGS | NEW_SETTINGS)[setting]


@pytest.mark.parametrize("setting", OLD_SETTINGS)
def test_a_release_with_only_the_older_flags(setting, monkeypatch):
    monkeypatch.setattr(tf32, "_fp32_precision", None)
    exec(setting)
    assert traced(both, *BOTH) == OLD_SETTINGS[setting]


@pytest.mark.parametrize("name", CONVOLUTIONS | PRODUCTS)
def test_each_operator_follows_its_own_setting(name):
    function, *shapes = (CONVOLUTIONS | PRODUCTS)[name]
    for convolutions in True, False:
        cudnn.allow_tf32, cuda.matmul.allow_tf32 = convolutions, not convolutions
        expected = "fast" if (name in CONVOLUTIONS) == convolutions else "strict"
        assert traced(lambda *tensors: function(ops, *tensors), *shapes) == [expected]


def test_a_precision_that_the_user_names_wins(monkeypatch):
    for precision in "strict", "fast":
        with tcdsl.options(precision=precision):
            assert traced(both, *BOTH) == [precision] * 2
        monkeypatch.setenv("TCDSL_PRECISION", precision)
        assert traced(both, *BOTH) == [precision] * 2
    monkeypatch.setenv("TCDSL_PRECISION", "")
    with tcdsl.options(dynamic=False):
        assert traced(both, *BOTH) == ["fast", "strict"]


def test_half_attention_rounds_its_weights_where_pytorchs_does():
    def precisions():
        return traced(lambda x: ops.scaled_dot_product_attention(x, x, x), (1, 1, 8, 4), dtype=torch.bfloat16)

    assert precisions() == ["fast"]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert precisions() == ["strict"]
    with tcdsl.options(precision="strict"):
        assert precisions() == ["strict"]


def test_nothing_else_follows_the_settings():
    cuda.matmul.allow_tf32 = True
    assert traced(both, *BOTH, device="cpu") == traced(both, *BOTH, dtype=torch.float64) == ["strict"] * 2
    with autocast():
        assert traced(both, *BOTH) == ["strict"] * 2
    assert traced(lambda x: tcdsl.library("linear").linear(x, ops.softmax(x, 1)), (2, 3)) == ["strict"] * 2


def test_a_compiled_function_gets_a_graph_for_each_outcome():
    graphs = []

    def backend(module, tensors):
        graphs.append(traced(module, *[x.shape for x in tensors]))
        return module

    def strictly(x, w):
        with tcdsl.options(precision="strict"):
            return both(x, w)

    torch.compiler.reset()
    compiled = torch.compile(both, backend=backend, fullgraph=True)
    with FakeTensorMode():
        x, w = (torch.empty(shape, device="cuda") for shape in BOTH)
    blocks = contextlib.nullcontext, lambda: cudnn.flags(enabled=True, allow_tf32=False)
    for block in (*blocks, *blocks, lambda: tcdsl.options(precision="fast")):
        with block():
            compiled(x, w)
    torch.compile(strictly, backend=backend, fullgraph=True)(x, w)
    assert graphs == [["fast", "strict"], ["strict", "strict"], ["fast", "fast"], ["strict", "strict"]]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_the_outcome(strict):
    class Both(torch.nn.Module):
        def forward(self, x, w):
            return both(x, w)

    with FakeTensorMode():
        tensors = tuple(torch.empty(shape, device="cuda") for shape in BOTH)
    program = torch.export.export(Both(), tensors, strict=strict)
    cudnn.allow_tf32 = False
    assert traced(program.module(), *BOTH) == ["fast", "strict"]


def whole(tensor):
    """Small whole numbers, whose products are exact in TF32."""
    return tensor.detach().mul(2).round().requires_grad_()


@pytest.mark.parametrize("allows", [True, pytest.param(False, marks=pytest.mark.long)])
def test_derivatives_and_batches_have_the_precision_of_their_call(randn, launched, allows):
    x, w, seed = whole(randn(1, 2, 4)), whole(randn(2, 2, 3)), whole(randn(1, 2, 2))

    def results(library):
        cudnn.allow_tf32 = allows
        y, batch = library.conv1d(x, w), torch.vmap(library.conv1d, (0, None))(x[None].detach(), w.detach())
        cudnn.allow_tf32 = not allows
        (d_w,) = torch.autograd.grad(y, w, seed, create_graph=True)
        return [each.tolist() for each in (y, batch, d_w, *torch.autograd.grad(d_w, x, w))]

    assert results(ops) == results(F)
    assert launched == {"fast" if allows else "strict"}


@needs_real_gpu
@pytest.mark.parametrize("name", [*CONVOLUTIONS, "linear", "bias"])
def test_errors_on_a_gpu_are_those_of_the_format(randn, name):
    function, *shapes = (CONVOLUTIONS | PRODUCTS)[name]
    tensors = [randn(*shape) for shape in shapes]
    exact = function(F, *[x.double() for x in tensors])
    errors = []
    for allows in False, True, False:
        cudnn.allow_tf32 = cuda.matmul.allow_tf32 = allows
        errors.append(((function(ops, *tensors) - exact).abs().max() / exact.abs().max()).item())
    assert errors[0] == errors[2] < 5e-6
    assert errors[1] < 2**-9  # each factor keeps 11 bits
    assert errors[1] > 2e-5 or torch.cuda.get_device_capability() < (8, 0)


@needs_real_gpu
def test_a_compiled_training_step_on_a_gpu_follows_a_change(randn, launched):
    x, w = whole(randn(2, 64, 66)), whole(randn(64, 64, 3))
    step = torch.compile(lambda x, w: ops.conv1d(x, w).relu().sum(), fullgraph=True)
    for allows in True, False, True:
        cudnn.allow_tf32 = allows
        launched.clear()
        found = torch.autograd.grad(step(x, w), (x, w))
        assert launched == {"fast" if allows else "strict"}
        on_cpu = [each.detach().cpu().double().requires_grad_() for each in (x, w)]
        expected = torch.autograd.grad(F.conv1d(*on_cpu).relu().sum(), on_cpu)
        assert all(np.array_equal(a.cpu(), b) for a, b in zip(found, expected, strict=True))
