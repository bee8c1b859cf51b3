"""What the tests on JAX's tracers share. They import no PyTorch, so that they run beside any release of JAX."""

import contextlib

import numpy as np
import pytest

import tcdsl

jax = pytest.importorskip("jax")
jnp = jax.numpy

PROGRAM = tcdsl.define(
    """
def layer(num(N, K) X, num(K, M) W) -> (Y) {
  T(i, j) +=! X(i, k) * W(k, j)
  Y(i, j) = sin(T(i, j))
}
def pick(float(N) X, int64(M) P) -> (Y) { Y(i) = X(P(i)) * X(P(i)) }
def scale(num(N) X, num a, int s = 1) -> (Y) { Y(i) = a * X(s * i) }
def peak(num(N, M) X) -> (Top, At, Root) {
  Top(i) max=! X(i, j)
  At(i) argmax=! X(i, j)
  Root(i) = sqrt(abs(X(i, 0)))
}
""",
    "defs.tc",
)
layer, pick, scale, peak = (PROGRAM[name] for name in ("layer", "pick", "scale", "peak"))


def plain_layer(x, w):
    return jnp.sin(x @ w)


def draw(*shape, dtype="float32", seed=0):
    real, imaginary = np.random.default_rng([seed, *shape]).normal(size=(2, *shape))
    return jnp.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real, dtype)


@contextlib.contextmanager
def x64():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)


def close(found, expected, tolerance=2e-5):
    """Two trees of arrays, in their types and shapes too."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        wide = np.promote_types(a.dtype, "float64") if a.dtype.kind == "c" else "float64"
        np.testing.assert_allclose(np.asarray(a, wide), np.asarray(b, wide), rtol=tolerance, atol=tolerance)


def pulled(function):
    """It gives `function`'s result, and its gradients for a random seed."""

    def both(*args):
        y, pullback = jax.vjp(function, *args)
        return y, pullback(jax.tree.map(lambda x: draw(*x.shape, dtype=x.dtype, seed=7), y))

    return both
