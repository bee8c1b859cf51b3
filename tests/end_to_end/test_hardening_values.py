"""Values under strain: any number of threads, awkward memory, huge tensors, long sums and no memory at all."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tcdsl
from tcdsl import ops
from tcdsl.runtime import launch, threads
from tests.support.sweeps import sweep

PROGRAM = tcdsl.define("""
def total(float(N) X) -> (S) { S +=! X(i) }
def dot(float(N) X, float(N) Y) -> (S) { S +=! X(i) * Y(i) }
def columns(float(N, M) X) -> (S) { S(m) +=! X(n, m) }
def gram(float(N, M) X) -> (G) { G(a, b) +=! X(n, a) * X(n, b) }
def histogram(float(N) X, int64(N) P, int B) -> (float(B) H) { H(P(i)) +=! X(i) }
def scatter_rows(float(N, D) X, int64(N) P, int B) -> (float(B, D) H) { H(P(i), d) +=! X(i, d) }
def gaussian_sum(float(N, D) X, float(M, D) Z, float(M) V) -> (Y) {
  dist(i, j) +=! (X(i, d) - Z(j, d)) * (X(i, d) - Z(j, d))
  Y(i) +=! exp(-dist(i, j)) * V(j)
}
def product(float(N, K) A, float(K, M) B) -> (Y) { Y(i, j) +=! A(i, k) * B(k, j) }
def bump(int8(N) X) -> (int8(N) Y) { Y(i) = X(i) + 1 }
def bump_rows(int8(N, M) X) -> (int8(N, M) Y) { Y(i, j) = X(i, j) + 1 }
def row_maxima(int8(N, M) X) -> (Y) { Y(i) max=! X(i, j) }
def lookup(int8(N) X, int64(M) P) -> (Y) { Y(i) = X(P(i)) }
def outer(float(N) X) -> (Y) { Y(i, j) = X(i) * X(j) }
def shuffled(float(N) X, int64(M) P) -> (Y) {
  T(i, j) = X(i) * X(j)
  T(P(m), j) += X(j)
  Y(m) = T(P(m), P(m))
}
""")


def randn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def places(count, limit):
    return torch.randint(limit, (count,), generator=torch.Generator().manual_seed(1))


def with_gradients(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    (seed,) = randn(result.shape)
    return [result.detach(), *torch.autograd.grad(result, inputs, seed.to(result.dtype))]


def layer(name, shapes, call):
    return shapes, lambda *xs: call(getattr(ops, name), *xs), lambda *xs: call(getattr(F, name), *xs)


# The inputs' shapes, our function and PyTorch's.
THREADED = {
    "softmax": layer("softmax", [(1531, 1003)], lambda f, x: f(x, 1)),
    "layer_norm": layer("layer_norm", [(2051, 768), (768,), (768,)], lambda f, x, *rest: f(x, (768,), *rest)),
    "conv": layer("conv2d", [(4, 24, 37, 53), (40, 24, 3, 3)], lambda f, x, w: f(x, w, padding=1)),
    "strided conv": layer("conv2d", [(4, 3, 97, 101), (16, 3, 5, 5)], lambda f, x, w: f(x, w, stride=2)),
    "embedding": layer("embedding", [(500, 96)], lambda f, w: f(places(20_000, 500), w)),
    "gaussian_sum": (
        [(1201, 3), (1103, 3), (1103,)],
        PROGRAM.gaussian_sum,
        lambda x, z, v: (x[:, None] - z).square().sum(2).neg().exp() @ v,
    ),
    "dot": ([(2_000_003,)] * 2, PROGRAM.dot, torch.dot),
    "columns": ([(200_003, 7)], PROGRAM.columns, lambda x: x.sum(0)),
    "gram": ([(100_003, 12)], PROGRAM.gram, lambda x: x.T @ x),
    "histogram": (
        [(2_000_003,)],
        lambda x: PROGRAM.histogram(x, places(len(x), 100), 100),
        lambda x: x.new_zeros(100).index_add(0, places(len(x), 100), x),
    ),
    "scatter_rows": (
        [(40_001, 33)],
        lambda x: PROGRAM.scatter_rows(x, places(len(x), 3000), 3000),
        lambda x: x.new_zeros(3000, 33).index_add(0, places(len(x), 3000), x),
    ),
}


@pytest.mark.parametrize("name", sweep(THREADED, quick=THREADED.keys() - {"layer_norm", "strided conv"}))
def test_the_same_bits_on_any_number_of_threads(name, monkeypatch):
    shapes, ours, theirs = THREADED[name]
    inputs, results, shared = randn(*shapes), {}, []
    monkeypatch.setattr(launch, "get_num_threads", lambda: shared.append(1) or threads.get_num_threads())
    for count in (1, 2, 3, 8):
        monkeypatch.setattr(threads, "_count", count)
        results[count] = with_gradients(ours, inputs)
    assert shared, "no kernel had work for a second thread"
    for count in (2, 3, 8):
        for actual, first in zip(results[count], results[1], strict=True):
            assert torch.equal(actual.view(torch.int32), first.view(torch.int32)), count
    for actual, expected in zip(results[1], with_gradients(theirs, [x.double() for x in inputs]), strict=True):
        assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()


def unaligned(x):
    copy = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


AWKWARD = {
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "read-only": read_only,
    "swapped and transposed": lambda x: x.astype(x.dtype.newbyteorder()).T,
    "unaligned and reversed": lambda x: unaligned(x)[::-1],
    "a field of records": lambda x: np.rec.fromarrays([x > 0, x])["f1"],
}


@pytest.mark.parametrize("view", AWKWARD)
def test_a_product_and_its_gradient_read_awkward_arrays(view):
    A, B, d_Y = (AWKWARD[view](x.mul(4).round().numpy()) for x in randn(*[(67, 67)] * 3))  # whose sums are exact
    Y, pullback = tcdsl.vjp(PROGRAM.product, A, B)
    for actual, expected in zip((Y, *pullback(d_Y)), (A @ B, d_Y @ B.T, A.T @ d_Y), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("offsets", [(1, 0), (0, 1)])
def test_unaligned_tensors_with_gaps(offsets):
    product = tcdsl.define(PROGRAM.product.source).product
    values, B = randn((40, 60), (20, 30))
    for offset in offsets:
        A = torch.frombuffer(bytearray(values.nbytes + 4), dtype=torch.float32, offset=offset, count=values.numel())
        A.numpy()[...] = values.numpy().ravel()
        for _ in range(2):
            torch.testing.assert_close(product(A.view(40, 60)[:, ::3], B), values[:, ::3] @ B)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_out_overlaps_an_input_after_calls_in_which_it_did_not(kind):
    values, B = (x.numpy() for x in randn((131, 130), (130, 130)))
    for start in (0, 1):
        memory = kind(values.copy())
        for _ in range(2):
            PROGRAM.product(memory[:130], kind(B), out=kind(np.empty_like(B)))
        PROGRAM.product(memory[:130], kind(B), out=memory[start : start + 130])
        np.testing.assert_allclose(memory[start : start + 130], values[:130] @ B, atol=1e-4)


def test_more_than_two_to_the_31_elements():
    rows, columns = 2**15 + 3, 2**16 + 1
    size = rows * columns
    marked, values = np.array([5, 2**31 - 1, 2**31, 2**31 + columns + 9, size - 1]), np.int8([1, 2, 3, 4, 5])
    X = np.zeros(size, np.int8)  # pages that are only read take no memory
    X[marked] = values
    assert PROGRAM.lookup(X, marked).tolist() == values.tolist()
    assert PROGRAM.lookup(X[::-1], size - 1 - marked).tolist() == values.tolist()
    with pytest.raises(tcdsl.BoundsError, match=str(size)):
        PROGRAM.lookup(X, [size])
    maxima = np.zeros(rows, np.int8)
    np.maximum.at(maxima, marked // columns, values)
    np.testing.assert_array_equal(PROGRAM.row_maxima(X.reshape(rows, columns)), maxima)

    Y = PROGRAM.bump(X)
    assert Y[marked].tolist() == (values + 1).tolist() and np.count_nonzero(Y) == size

    Y[marked] = 0
    last, into = (array.reshape(rows, columns)[:, -1:] for array in (X, Y))
    PROGRAM.bump_rows(last, out=into)  # few elements, far apart
    np.testing.assert_array_equal(into, last + 1)


def test_a_hundred_million_random_terms():
    X = np.random.default_rng(0).random(10**8, np.float32)
    assert PROGRAM.total(X) == pytest.approx(X.sum(dtype=np.float64), rel=1e-5)
    squares = sum(np.square(part, dtype=np.float64).sum() for part in np.split(X, 1000))
    assert PROGRAM.dot(X, X) == pytest.approx(squares, rel=1e-5)


@pytest.mark.parametrize("kind", ["numpy", "torch", "autograd"])
@pytest.mark.parametrize("size", [2**25, 2**30])
def test_an_impossible_allocation_is_a_memory_error(kind, size):
    def ones(count):
        if kind == "numpy":
            return np.broadcast_to(np.float32(1), count)
        return torch.ones(1, requires_grad=kind == "autograd").expand(count)

    for _ in range(2):
        with pytest.raises(MemoryError, match=f"{4 * size**2:,} bytes"):
            PROGRAM.outer(ones(size))
        with pytest.raises(MemoryError, match="scratch memory"):
            PROGRAM.shuffled(ones(size), [1, 2])
    assert PROGRAM.outer(ones(2)).tolist() == [[1, 1], [1, 1]]
    assert PROGRAM.shuffled(ones(3), [1, 2]).tolist() == [2, 2]
