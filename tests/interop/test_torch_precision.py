"""Each pass has the precision of its forward call, whatever has traced, saved or runs it."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tcdsl
from tcdsl.driver import pipeline
from tcdsl.interop.pytorch import custom_op
from tcdsl.support.lru import Lru
from tests.support.marked import FAST, STRICT, marking, precision_of, sine

X = torch.linspace(0.1, 1, 12, dtype=torch.float64, requires_grad=True)
OPPOSITES = [("strict", "fast"), ("fast", "strict")]
F = sine()

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore:While compiling, we found certain side effects")


@pytest.fixture(autouse=True)
def _marked(monkeypatch):
    monkeypatch.setattr(pipeline, "lower", marking(pipeline.lower))
    torch.compiler.reset()


def precisions(ours, theirs, own, other):
    """Of the forward pass under `own`, and of the backward pass under `other`."""
    with tcdsl.options(precision=own):
        y = ours(X)
    with tcdsl.options(precision=other):
        (slope,) = torch.autograd.grad(y.sum(), X)
    return precision_of(y, theirs(X)), precision_of(slope, *torch.autograd.grad(theirs(X).sum(), X))


def pool(operators):
    return lambda x: operators.avg_pool1d(x.view(2, 6), 3)


ROUTES = {
    "call": (F, torch.sin),
    "shortcut": (pool(tcdsl.ops), pool(torch.nn.functional)),
    "einsum": (lambda x: tcdsl.einsum("Q,Q->Q", x, x), torch.square),
    "vmap": (lambda x: torch.vmap(F)(x.view(3, 4)).flatten(), torch.sin),
}


@pytest.mark.parametrize("route", ROUTES)
def test_both_passes_of_calls_in_turn(route):
    ours, theirs = ROUTES[route]
    for own, other in OPPOSITES * 3:  # an operator's first call learns a shortcut, which later ones take
        assert precisions(ours, theirs, own, other) == (own, own)
        with torch.no_grad(), tcdsl.options(precision=own):
            assert precision_of(ours(X), theirs(X)) == own


@pytest.mark.parametrize(("own", "other"), OPPOSITES)
def test_second_derivatives_on_another_thread(own, other, monkeypatch):
    def differentiate(y):
        (slope,) = torch.autograd.grad(y.sum(), X, create_graph=True)
        return slope, *torch.autograd.grad(slope.sum(), X)

    y = F(X, options={"precision": own})
    monkeypatch.setenv("TCDSL_PRECISION", other)
    with ThreadPoolExecutor(1) as executor:
        slope, curvature = executor.submit(differentiate, y).result()
    assert precision_of(slope, X.cos()) == precision_of(curvature, -X.sin()) == own


@pytest.mark.parametrize(("own", "other"), OPPOSITES)
def test_transforms_and_out(own, other):
    def f(x):
        return F(x, options={"precision": own})

    x = X.detach()
    with tcdsl.options(precision=other):
        assert precision_of(torch.func.jvp(f, (x,), (x,))[1], x.cos() * x) == own
        assert precision_of(torch.func.jacrev(f)(x), x.cos().diag()) == own
        assert precision_of(F(x, out=torch.empty_like(x), options={"precision": own}), x.sin()) == own
        assert precision_of(tcdsl.vjp(F, x, options={"precision": own})[1](x), x.cos() * x) == own


@pytest.mark.parametrize(("own", "other"), OPPOSITES)
def test_a_kernel_keeps_its_precision_in_autograd_and_in_graphs(own, other):
    kernel = tcdsl.compile(F, X, options={"precision": own})
    compiled = torch.compile(lambda x: kernel(x, options={"precision": own}), backend="aot_eager", fullgraph=True)
    assert precisions(kernel, torch.sin, other, other) == precisions(compiled, torch.sin, other, other) == (own, own)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_precision_around_compiled_code_has_a_graph_of_its_own(backend, monkeypatch):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(lambda x: F(x), backend=counter, fullgraph=True)
    for own, other in OPPOSITES * 2:
        assert precisions(compiled, torch.sin, own, other) == (own, own)
    monkeypatch.setenv("TCDSL_PRECISION", "fast")
    assert precision_of(compiled(X), X.sin()) == "fast"
    assert counter.frame_count == 2


class Mixed(torch.nn.Module):
    def forward(self, x):
        with tcdsl.options(**FAST):
            return F(x, options=STRICT), F(x), tcdsl.einsum("Q,Q->Q", x, x)


def assert_mixed(module):
    for around in "strict", "fast":
        found = [
            precisions(lambda x, n=n: module(x)[n], theirs, around, around)
            for n, theirs in enumerate([torch.sin, torch.sin, torch.square])
        ]
        assert found == [("strict", "strict"), ("fast", "fast"), ("fast", "fast")]


def test_precisions_inside_compiled_code():
    compiled = torch.compile(Mixed(), backend="aot_eager", fullgraph=True)
    assert list(map(precision_of, compiled(X), [X.sin(), X.sin(), X * X])) == ["strict", "fast", "fast"]
    assert precisions(lambda x: compiled(x)[0], torch.sin, "fast", "fast") == ("strict", "strict")


@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_program_keeps_the_precision_of_each_call(strict, monkeypatch):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Mixed(), (X,), strict=strict), file)
    monkeypatch.setattr(custom_op, "_DESCRIBED", Lru(16))  # as in another process
    assert_mixed(torch.export.load(file).module())


def test_a_trace_keeps_it_too():
    with tcdsl.options(**FAST):
        traced = torch.jit.trace(lambda x: F(x), X, check_trace=False)
    assert precisions(traced, torch.sin, "strict", "strict") == ("fast", "fast")
