"""Complex tensors in each of PyTorch's modes, against its own operators."""

import io

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tcdsl
from tests.support.complex_formulas import ELEMENTWISE, elementwise, numbers, operands
from tests.support.defs import define
from tests.support.sweeps import sweep

LAYER = define(
    "def f(num(N, K) X, num(K) W) -> (Y, Size) { S(n) +=! X(n, k) * W(k)  Y(n) = sin(S(n))  Size +=! abs(Y(n)) }"
)


def layer(x, w):
    y = torch.sin(x @ w)
    return y, y.abs().sum()


def tensors(*shapes, dtype="complex128"):
    rng = np.random.default_rng(0)
    return [torch.from_numpy(numbers(rng, *shape, dtype=dtype) / 2).requires_grad_() for shape in shapes]


def gradients(outputs, inputs):
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(y.shape, dtype=y.dtype, generator=generator) for y in outputs]
    return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True, materialize_grads=True)


@pytest.mark.parametrize("formula", sweep(ELEMENTWISE, list(ELEMENTWISE)[3:5]))
def test_gradients_are_pytorchs_and_tangents_are_slopes(formula):
    args = [torch.from_numpy(x).requires_grad_() for x in operands(np.random.default_rng(0), 5)]
    ours, theirs = elementwise(formula), lambda *args: ELEMENTWISE[formula](torch, *args)
    assert_close(gradients([ours(*args)], args), gradients([theirs(*args)], args))
    tangents = tuple(map(torch.randn_like, args))
    # PyTorch's own tangent of a complex power with a real exponent disagrees with finite differences.
    ahead, behind = (theirs(*(x + h * t for x, t in zip(args, tangents, strict=True))) for h in (1e-6, -1e-6))
    assert_close(torch.func.jvp(ours, tuple(args), tangents)[1], (ahead - behind) / 2e-6)


def test_gradients_at_zero():
    z = torch.zeros(2, dtype=torch.complex64, requires_grad=True)
    define("def f(num(N) Z) -> (Y) { Y +=! abs(Z(i)) + angle(Z(i)) }")(z).backward()
    assert_close(z.grad, torch.zeros_like(z))


def test_gradcheck_to_second_order():
    args = tensors((3, 2), (2,))
    assert torch.autograd.gradcheck(LAYER, args, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(LAYER, args, fast_mode=True)


def test_real_and_complex_calls_of_one_def():
    for dtype in ("float32", "complex64", "float32", "complex64", "complex64", "complex64"):  # the last is a replay
        args = tensors((3, 2), (2,), dtype=dtype)
        assert_close(gradients(LAYER(*args), args), gradients(layer(*args), args))


def test_lazily_conjugated_tensors():
    x, w = tensors((3, 2), (2,), dtype="complex64")
    for change in (torch.clone, torch.conj, torch.clone, torch._neg_view, lambda z: torch._neg_view(z.conj())) * 2:
        ours, theirs = (f(change(x), change(w))[0] for f in (LAYER, layer))
        assert_close(ours, theirs)
        seed = change(torch.ones(3, dtype=torch.complex64) * (1 + 2j))
        assert_close(*(torch.autograd.grad(y, (x, w), seed) for y in (ours, theirs)))
    with torch.no_grad(), pytest.raises(tcdsl.ArgumentError, match="does not hold its values"):
        LAYER(x, w, out=(torch.zeros(3, dtype=torch.complex64).conj(), None))


def test_python_numbers_beside_tensors():
    f, (z,) = define("def f(num(N) Z, num a) -> (Y) { Y(i) = a * Z(i) }"), tensors((3,), dtype="complex64")
    for a in (2j, 2, 0.5, 1 - 1j):
        assert_close(f(z, a), a * z)


def test_vmap_of_a_gradient():
    x, w = tensors((4, 3, 2), (2,))
    ours, theirs = (torch.vmap(torch.func.grad(lambda x, f=f: f(x, w)[1]))(x) for f in (LAYER, layer))
    assert_close(ours, theirs)


def test_compiled():
    torch._dynamo.reset()
    args = x, w = tensors((3, 2), (2,))
    compiled = torch.compile(lambda x, w: LAYER(x.conj(), w), backend="aot_eager", fullgraph=True)
    assert_close(gradients(compiled(x, w), args), gradients(layer(x.conj(), w), args))


def test_an_exported_derivative_holds_its_complex_form():
    class Backward(torch.nn.Module):
        def forward(self, *args):
            return tcdsl.grad(LAYER)(*args)

    x, w, seed = tensors((3, 2), (2,), (3,))
    args, stream = (x.detach(), w.detach(), seed.detach(), torch.tensor(0.5, dtype=torch.float64)), io.BytesIO()
    program = torch.export.export(Backward(), args)
    assert "conj" in str(program.graph)
    torch.export.save(program, stream)
    assert_close(torch.export.load(stream).module()(*args), torch.autograd.grad(layer(x, w), (x, w), args[2:]))
