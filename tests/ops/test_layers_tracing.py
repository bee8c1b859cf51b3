"""The pools and layers of tcdsl.ops under autocast, torch.compile and torch.func, and on JAX arrays."""

import random

import numpy as np
import pytest

from tcdsl import ops

torch = pytest.importorskip("torch")

from tests.support.against_torch import draw  # noqa: E402

F = torch.nn.functional
RNG = random.Random(0)
X, W = draw(RNG, (2, 4, 4, 6), channels_last=True), draw(RNG, (4, 6))
IDS = torch.tensor([[3, 0, 3]])

CALLS = {
    "avg_pool": lambda f, x, w: f.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "max_pool": lambda f, x, w: f.max_pool3d(x[None], 2, return_indices=True)[0],
    "adaptive_avg_pool": lambda f, x, w: f.adaptive_avg_pool3d(x, (2, None, 4)),
    "adaptive_max_pool": lambda f, x, w: f.adaptive_max_pool2d(x, 3),
    "linear": lambda f, x, w: f.linear(x, w, w[0, :4]),
    "softmax": lambda f, x, w: f.softmax(x, 1),
    "layer_norm": lambda f, x, w: f.layer_norm(x, (4, 6), w),
    "group_norm": lambda f, x, w: f.group_norm(x, 2, w[0, :4], w[1, :4]),
    "attention": lambda f, x, w: f.scaled_dot_product_attention(x, x, x, w[:, :4]),
}


def everything(f, x, w):
    parts = [call(f, x, w) for call in CALLS.values()]
    parts += [f.embedding(IDS, w, padding_idx=0), f.log_softmax(w, -1, dtype=torch.float32)]
    return sum([part.sin().sum() for part in parts])


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_torch_compile():
    x, w = X.clone().requires_grad_(), W.clone().requires_grad_()
    found = torch.compile(lambda x, w: everything(ops, x, w), fullgraph=True, backend="aot_eager")(x, w)
    expected = everything(F, x.contiguous(), w)
    close((found, torch.autograd.grad(found, (x, w))), (expected, torch.autograd.grad(expected, (x, w))))


def test_vmap_of_grad():
    gradient = torch.func.grad(lambda x, w: everything(ops, x, w), argnums=(0, 1))
    found = torch.vmap(gradient, in_dims=(0, None))(torch.stack([X, -X]), W)
    for at, sample in enumerate([X, -X]):
        x, w = sample.contiguous().requires_grad_(), W.clone().requires_grad_()
        close([part[at] for part in found], torch.autograd.grad(everything(F, x, w), (x, w)))


@pytest.mark.parametrize("name", CALLS)
def test_autocast(name):
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = [CALLS[name](f, X.bfloat16(), W) for f in (ops, F)]
    torch.testing.assert_close(found, expected, rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize("name", CALLS)
def test_jax_arrays(name):
    jnp = pytest.importorskip("jax.numpy")
    found = CALLS[name](ops, jnp.asarray(X.numpy()), jnp.asarray(W.numpy()))
    assert isinstance(found, jnp.ndarray)
    np.testing.assert_allclose(found, CALLS[name](F, X, W), rtol=1e-4, atol=1e-5)
