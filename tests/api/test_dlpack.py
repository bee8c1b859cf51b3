"""Arrays of other libraries, which are read through DLPack."""

import ml_dtypes
import numpy as np
import pytest

import tcdsl

product = tcdsl.define("def product(num(N, K) X, num(K) W) -> (Y) { Y(i) +=! X(i, k) * W(k) }").product
X, W = np.arange(6, dtype="float32").reshape(2, 3), np.float32([1, -2, 3])


class Bare:
    """Nothing but the protocol."""

    def __init__(self, array, device=1):
        self.array, self.device = array, device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device, 0


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def test_a_library_that_cannot_make_arrays_gets_numpys():
    assert np.array_equal(product(Bare(X[::-1]), W), X[::-1] @ W)


def test_an_array_on_another_device():
    with pytest.raises(tcdsl.DeviceError, match="W is in neither the CPU's nor a CUDA GPU's memory"):
        product(X, Bare(W, device=10))


@pytest.mark.parametrize("dtype", ["float32", "int32", ml_dtypes.bfloat16])
def test_jax_in_and_out(jax, dtype):
    x, w = jax.numpy.asarray(X, dtype), W.astype(dtype)
    for y in product(x, w), tcdsl.compile(product, x, w)(x, w), tcdsl.einsum("ik,k", x, w):
        assert isinstance(y, jax.Array) and y.dtype == dtype
        assert np.array_equal(y, X @ W)


def test_jax_gradients(jax):
    x, seed = jax.numpy.asarray(X), np.float32([2, -1])
    y, pullback = tcdsl.vjp(product, x, W)
    for d_x, d_w in pullback(seed), pullback(jax.numpy.asarray(seed)), tcdsl.grad(product)(x, W, seed):
        assert all(isinstance(array, jax.Array) for array in (y, d_x, d_w))
        assert np.array_equal(d_x, np.outer(seed, W)) and np.array_equal(d_w, seed @ X)


def test_jax_beside_other_kinds(jax):
    torch = pytest.importorskip("torch")
    x, out = jax.numpy.asarray(X), np.zeros(2, "float32")
    assert torch.equal(product(x, torch.tensor(W)), torch.tensor(X @ W))
    assert product(x, W, out=out) is out and np.array_equal(out, X @ W)
    with pytest.raises(tcdsl.ArgumentError, match="out"):
        product(x, W, out=jax.numpy.zeros(2))


def test_a_deleted_jax_array_is_refused(jax):
    x = jax.numpy.array(X)
    x.delete()
    with pytest.raises(tcdsl.ArgumentError, match="X"):
        product(x, W)
