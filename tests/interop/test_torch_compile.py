"""Functions in PyTorch's graphs, and in new processes: import order, threads and forks."""

import json
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.variables import functions as dynamo_functions
from torch._dynamo.variables.constant import ConstantVariable
from torch._dynamo.variables.lists import BaseListVariable
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tcdsl
from tcdsl.api.function import routine_of, with_orders
from tcdsl.interop.pytorch import custom_op
from tcdsl.runtime import threads
from tests.support.sweeps import long
from tests.support.torch_formulas import PROGRAM, layer, randn

WINDOWS = tcdsl.define("def f(num(N) X, num(K) W, int s) -> (Y) { Y(i) +=! X(s * i + k) * W(k) }").f


@pytest.fixture(autouse=True)
def afresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def assert_same(ours, theirs, *arguments):
    inputs = [x for x in arguments if getattr(x, "requires_grad", False)]
    y, expected = ours(*arguments), theirs(*arguments)
    assert_close(y, expected)
    seed = torch.randn_like(y)
    assert_close(torch.autograd.grad(y, inputs, seed), torch.autograd.grad(expected, inputs, seed))


@pytest.mark.filterwarnings("error:.*autograd kernel was not registered")
@pytest.mark.parametrize(("name", "statics"), [("layer", [2]), ("product", [])])
def test_opcheck(name, statics):
    tensors = [randn(4, 3).T.detach().requires_grad_(), randn(4), randn()][: 2 + len(statics)]
    results = torch.library.opcheck(
        torch.ops.tcdsl.run, (custom_op.describe(routine_of(PROGRAM[name])), tensors, statics)
    )
    assert set(results.values()) == {"SUCCESS"}


def test_one_graph_serves_every_size():
    counter = CompileCounterWithBackend("aot_eager")
    ours = compiled(lambda x, w, s: WINDOWS(x, w, s=s).cumsum(0), counter, dynamic=True)
    for size, stride in (11, 2), (16, 2), (20, 4):
        assert_same(ours, lambda x, w, s: (x.unfold(0, 3, s) @ w).cumsum(0), randn(size), randn(3), stride)
    assert counter.frame_count == 1


def test_scalars_that_change():
    ours = compiled(lambda x, w, a: PROGRAM.layer(x, w, a))
    for a in (0.5, 1.5, 2.5, 3, 4):
        assert_same(ours, layer, randn(3, 4), randn(4), a)


def test_functions_that_change():
    ours, x, w = compiled(lambda f, x, w: f(x, w)), randn(3, 4), randn(4)
    kernel = tcdsl.compile(PROGRAM.layer, x, w, s=2)
    for function, peer in (PROGRAM.layer, layer), (PROGRAM.product, torch.mv), (kernel, lambda x, w: 2 * layer(x, w)):
        assert_close(ours(function, x, w), peer(x, w))


def test_grad_and_einsum_inside():
    def ours(x, w):
        return tcdsl.grad(PROGRAM.product, wrt=["W"])(x, w, d_Y=tcdsl.einsum("ik,k", x, w))

    assert_same(compiled(ours, dynamic=True), lambda x, w: (x @ w) @ x, randn(3, 4), randn(4))


def test_only_constants_reach_untraced_functions(monkeypatch):
    """Older releases refuse any other argument to a function that is marked `assume_constant_result`."""
    invoke, seen = dynamo_functions.invoke_and_store_as_constant, []

    def spy(tx, function, name, args, kwargs):
        seen.extend([*args, *kwargs.values()])
        return invoke(tx, function, name, args, kwargs)

    def everything(x, w):
        y = PROGRAM.product(x, w) + kernel(x, w) + tcdsl.jvp(PROGRAM.product, "W")(x, w, w)
        y = tcdsl.grad(tcdsl.grad(PROGRAM.product, "W"), "d_Y")(x, w, y, w) + tcdsl.einsum("ik,k", x, w)
        return tcdsl.ops.softmax(y, 0) + tcdsl.library("softmax").softmax(y[None, :, None]).flatten()

    monkeypatch.setattr(dynamo_functions, "invoke_and_store_as_constant", spy)
    x, w = randn(3, 4, grad=False), randn(4, grad=False)
    kernel = tcdsl.compile(PROGRAM.product, x, w)
    assert_close(compiled(everything, "eager")(x, w), 2 * (2 * x @ w).softmax(0))
    assert seen and not [each for each in seen if holds_an_object(each)]


def holds_an_object(variable):
    if isinstance(variable, BaseListVariable):
        return any(map(holds_an_object, variable.items))
    return not isinstance(variable, ConstantVariable | dynamo_functions.UserFunctionVariable)


def test_the_library_inside():
    ours = compiled(lambda x, w: tcdsl.library("conv").conv2d(x, w, pad=1))
    assert_close(ours(x := randn(1, 2, 3, 3), w := randn(2, 2, 3, 3)), torch.conv2d(x, w, padding=1))


def test_transforms_inside():
    def per_sample(f):
        return torch.vmap(torch.func.grad(lambda w, x: f(x, w).sum()), (None, 0))

    x, w = randn(2, 3, 4, grad=False), randn(4, grad=False)
    assert_close(compiled(per_sample(PROGRAM.layer))(w, x), per_sample(layer)(w, x))


def test_forward_mode_inside():
    def tangent(f):
        return lambda x, w: torch.func.jvp(lambda w: f(x, w), (w,), (x[0],))[1]

    x, w = randn(3, 4, grad=False), randn(4, grad=False)
    assert_close(compiled(tangent(PROGRAM.layer))(x, w), tangent(layer)(x, w))


def test_checkpointing_inside():
    ours = compiled(lambda x, w: checkpoint(lambda x, w: PROGRAM.layer(x, w), x, w, use_reentrant=False))
    assert_same(ours, layer, randn(3, 4), randn(4))


def test_autocast_and_out_inside():
    def ours(x, positions, counts):
        with torch.autocast("cpu"):
            return PROGRAM.reverse(x) + PROGRAM.tally(positions, 3, out=counts)

    counts = torch.ones(3, dtype=torch.int32)
    y = compiled(ours)(torch.arange(3).bfloat16(), torch.tensor([2, 2, 0], dtype=torch.int32), counts)
    assert_close(y, torch.tensor([4.0, 2.0, 3.0]))
    assert counts.tolist() == [2, 1, 3]


@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_numpy_call_runs_outside_the_graph(is_compiled):
    reverse, values = tcdsl.define(PROGRAM.reverse.source).reverse, np.float32([1, 2, 3])
    if is_compiled:
        reverse(values)
    ours = torch.compile(lambda x: x + torch.from_numpy(reverse(values)), backend="eager")
    assert ours(torch.ones(3)).tolist() == [4, 3, 2]


def test_inductor_keeps_layouts():
    last = with_orders(PROGRAM.twice, {"Y": (0, 2, 1)})
    x = torch.empty_permuted((2, 3, 4), (2, 0, 1)).normal_().requires_grad_()
    y, seed = compiled(lambda x: last(x), "inductor")(x), torch.randn(2, 3, 4)
    (gradient,) = torch.autograd.grad(y, x, seed)
    assert_close((y, gradient), (2 * x, 2 * seed))
    assert (y.stride(), gradient.stride()) == ((12, 1, 3), x.stride())


def test_a_description_is_all_that_another_process_needs():
    x = randn(2, 3, 4, grad=False)
    kernel = tcdsl.compile(with_orders(PROGRAM.twice, {"Y": (0, 2, 1)}), x)
    unseen = json.dumps(json.loads(custom_op.describe(routine_of(kernel._function))), indent=1)
    (y,) = torch.ops.tcdsl.run(unseen, [x], [])
    assert_close(y, 2 * x)
    assert y.stride() == (12, 1, 3)


def test_export():
    class Layer(torch.nn.Module):
        def forward(self, x, w):
            return PROGRAM.layer(x, w, 0.5)

    exported = torch.export.export(Layer(), (randn(3, 4), randn(4))).module()
    assert_same(exported, lambda x, w: layer(x, w, 0.5), randn(3, 4), randn(4))


def test_pytorchs_thread_count_is_followed_unless_ours_was_set(monkeypatch):
    monkeypatch.delenv("TCDSL_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "_count", None)
    before = torch.get_num_threads()
    try:
        for count in (3, 1):
            torch.set_num_threads(count)
            assert tcdsl.get_num_threads() == count
        tcdsl.set_num_threads(2)
        assert tcdsl.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


def in_new_process(script):
    """With no garbage collection, which would take a third of the time that PyTorch's import does."""
    command = [sys.executable, "-W", "ignore", "-c", f"import gc; gc.disable()\n{textwrap.dedent(script)}\ngc.freeze()"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=80, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("square", ["f(x) + convolved(x)", long("convolved(x) + f(x)")])
def test_the_first_call_can_be_a_compiled_one(square):
    """Of a Function, and of an operator. Whichever comes first also imports the support for PyTorch."""
    in_new_process(f"""
        import sys, tcdsl
        f = tcdsl.define("def f(float(N) X) -> (Y) {{ Y(i) = X(i) * X(i) }}").f
        assert f([3]) == 9 and "torch" not in sys.modules and "jax" not in sys.modules
        import torch
        x = torch.arange(3.0, requires_grad=True)
        convolved = lambda x: tcdsl.ops.conv1d(x[:, None], x[:, None, None], groups=3)[:, 0]
        torch.compile(lambda x: ({square}).sum(), fullgraph=True, backend="aot_eager")(x).backward()
        assert x.grad.tolist() == [0, 4, 8]
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pytorchs_threads_are_shared_but_not_after_a_fork():
    in_new_process("""
        import os, signal
        os.environ.pop("TCDSL_NUM_THREADS", None)
        import numpy as np, torch
        torch.set_num_threads(3)
        x = torch.rand(1 << 21)
        expected = (x * x).numpy()

        def threads_started():
            import tcdsl
            f = tcdsl.define("def f(float(N) X) -> (Y) { Y(i) = X(i) * X(i) }").f
            before = len(os.listdir("/proc/self/task"))
            assert np.array_equal(f(x).numpy(), expected)
            return len(os.listdir("/proc/self/task")) - before

        for _ in range(2):  # before tcdsl is imported, and after
            if (child := os.fork()) == 0:
                signal.alarm(30)
                os._exit(threads_started() != 2)
            assert os.waitpid(child, 0)[1] == 0
            assert threads_started() == 0
    """)
