"""The operator in graphs that outlive their tracing: saved programs, packages, traces and CUDA graphs."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import tcdsl
from tcdsl import ops
from tcdsl.api.function import routine_of
from tcdsl.interop.pytorch import custom_op
from tests.support.torch_formulas import PROGRAM, assert_same_gradients, layer, randn

F = torch.nn.functional

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")

CHECKED = tcdsl.define("""
def byte_table(float(N) X, uint8(M) P) -> (Y) { Y(i) = X(P(i)) }
def padded(float(N) X, uint8(M) P) -> (Y) { Y(i) = X(P(i)) ?? 0 }
def divide(float(N) X, uint8(M) P) -> (Y) { Y(i) = 100 / P(i) }
def window(float(N) X, uint8(M) P) -> (Y) { Y(i) +=! X(i + k) * P(k) }
""")


def leaves_cuda_graphs(function, mode, *tensors):
    """For each call that `function` makes on fake CUDA tensors like these."""

    def on_gpu(*tensors):
        return function(*[torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in tensors])

    nodes = make_fx(on_gpu, tracing_mode=mode)(*tensors).graph.nodes
    calls = [node.target for node in nodes if str(node.target).startswith("tcdsl.")]
    return [torch.Tag.cudagraph_unsafe in target.tags for target in calls]


@pytest.mark.parametrize(
    ("name", "size", "mode", "expected"),
    [
        ("byte_table", 10, "fake", True),
        ("byte_table", 256, "fake", False),
        ("byte_table", 256, "symbolic", True),
        ("padded", 10, "symbolic", False),
        ("divide", 10, "fake", True),
        ("window", 10, "symbolic", False),
    ],
)
def test_only_calls_with_run_time_checks_leave_cuda_graphs(name, size, mode, expected):
    assert leaves_cuda_graphs(CHECKED[name], mode, torch.ones(size), torch.ones(3).byte()) == [expected]


def test_of_these_operators_only_a_lookup_leaves_cuda_graphs():
    def model(x, w, ids):
        y = ops.max_pool1d(ops.conv1d(x, w, padding=1), 2)
        return ops.embedding(ids, ops.softmax(y, 1).sum(0))

    arguments = torch.ones(2, 3, 8), torch.ones(4, 3, 3), torch.tensor([1])
    assert leaves_cuda_graphs(model, "fake", *arguments) == [False, False, False, True]


def test_a_saved_program():
    class Model(torch.nn.Module):
        def forward(self, x, w, positions):
            return PROGRAM.pick(PROGRAM.layer(x, w, s=2), positions)

    x, w, positions, file = randn(3, 4), randn(4), torch.tensor([2, 0]), io.BytesIO()
    torch.export.save(torch.export.export(Model(), (x, w, positions)), file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    assert_same_gradients(loaded(x, w, positions), layer(x, w, s=2)[positions], (x, w), orders=2)


def test_the_operator_as_the_first_release_saved_it():
    text = '["twice", "cpu", {}, false, null, "def twice(float(N) X) -> (Y) { Y(i) = 2*X(i) }\\n"]'
    x = randn(3, dtype=torch.float32)
    (y,) = torch.ops.tcdsl.run.default(text, [x], [])
    assert_same_gradients(y * y, 4 * x * x, x)


def test_a_graph_of_a_def_without_a_gradient_runs():
    onto = tcdsl.define("def onto(double(N) X) -> (S) { S += X(i) }").onto
    x, start = randn(3), randn()
    (total,) = torch.ops.tcdsl.run(custom_op.describe(routine_of(onto)), [x, start], [])
    assert_close(total, start + x.sum())
    with pytest.raises(tcdsl.SourceError, match="has no gradient"):
        total.backward()


@pytest.mark.parametrize("name", ["run", "run_capturable"])
@pytest.mark.parametrize("grad", [False, True])
def test_an_aotinductor_package_passes_none_for_no_static_scalars(name, grad):
    x = randn(3, grad=grad).abs()
    results = getattr(torch.ops.tcdsl, name)(custom_op.describe(routine_of(PROGRAM.several)), [x], None)
    assert_close(results, [x * x, x.sqrt(), x > 1])
    if grad:
        assert_same_gradients(results[1], x.sqrt(), x)


def test_jit_trace_follows_sizes_and_has_gradients():
    def model(f, scaled, einsum):
        def run(x, w):
            y = f.max_pool1d(f.conv1d(x, w, stride=2, padding=1), 2)
            return scaled(f.softmax(einsum("ncx->nx", y), 0).T, x[:, 0, 0], 0.5, 2)

        return run

    ours, theirs = model(ops, PROGRAM.layer, tcdsl.einsum), model(F, layer, torch.einsum)
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(ours, (randn(2, 3, 8), randn(4, 3, 3))), file)
    file.seek(0)
    x, w = randn(3, 3, 21), randn(4, 3, 3)
    assert_same_gradients(torch.jit.load(file)(x, w), theirs(x, w), (x, w))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_jit_trace_of_a_kernel():
    x, w = randn(3, 4), randn(4)
    kernel = tcdsl.compile(PROGRAM.layer, x, w, s=2)
    traced = torch.jit.trace(lambda x, w: kernel(x, w, 0.5), (x, w))
    assert_same_gradients(traced(2 * x, w), layer(2 * x, w, 0.5, 2), (x, w))
    with pytest.raises(RuntimeError, match="was compiled for"):
        traced(x[:2], w)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: PROGRAM.reverse(x),
        lambda x: PROGRAM.product(torch.ones(2, 2), x),
        lambda x: tcdsl.compile(PROGRAM.reverse, torch.ones(3))(x),
        lambda x: tcdsl.einsum("i,i", x, x),
        lambda x: tcdsl.vjp(PROGRAM.reverse, x),
        lambda x: ops.conv1d(x, x),
        lambda x: ops.max_pool1d(x, 2),
    ],
)
def test_symbolic_trace_is_refused(call):
    with pytest.raises(tcdsl.ArgumentError, match=r"(?s)symbolic_trace cannot trace.*torch.fx.wrap"):
        torch.fx.symbolic_trace(call)


@torch.fx.wrap
def reversed_leaf(x):
    return PROGRAM.reverse(x)


def test_symbolic_trace_keeps_a_wrapped_call():
    traced = torch.fx.symbolic_trace(lambda x: reversed_leaf(x + 1))
    assert traced(torch.arange(3.0)).tolist() == [3, 2, 1]
