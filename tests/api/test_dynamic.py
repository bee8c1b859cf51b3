"""Kernels with Dynamic sizes: right at every size, compiled once, and with the errors of exact sizes."""

import pickle

import numpy as np
import pytest

import tcdsl
from tcdsl import Dynamic, Spec

SOURCE = """
def rms(float(T, D) X, float(D) G) -> (Y) {
  S(t) +=! X(t, d) * X(t, d)
  Y(t, d) = X(t, d) * rsqrt(S(t) / D + 1) * G(d)
}
def scores(float(H, S, E) K, float(H, E) Q) -> (Y) { Y(h, s) +=! K(h, s, e) * Q(h, e) }
def table(float(N) A, float(M) B) -> (Y) { Y(i, j) = A(i) - B(j) }
def flip(float(H, W) X) -> (Y) { Y(i, j) = X(H - 1 - i, j) where i in 0:H }
def window(float(N) X, float(K) W, int s = 1) -> (Y) { Y(i) +=! X(s*i + k) * W(k) }
def part(float(N) X, int start, int count) -> (float(count) Y) { Y(i) = X(start + i) }
def shifted(float(N) X, int by) -> (float(N) Y) { Y(i) = X(i + by) ?? 0 }
def tally(int(N) P, int B) -> (int(B) H) { H(P(i)) += 1 }
def pairs(float(N) X, int n) -> (float(N / n) Y) { Y(i) = X(i) }
def root(float(N) X) -> (Y) { Y(i) = X(i) where i in 0:int(sqrt(float(N))) }
"""
SIZES = (0, 1, 2, 7, 16, 17, 300)


@pytest.fixture
def program():
    return tcdsl.define(SOURCE)


def floats(*shape):
    return Spec(shape, "float32")


def random(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def rms(x, gain):
    return x / np.sqrt((x * x).mean(1, keepdims=True) + 1) * gain


def test_one_kernel_serves_every_size(program, target):
    x, gain = random(300, 24), random(24)
    kernel = tcdsl.compile(program.rms, floats(Dynamic(16), 24), gain, target=target)
    for n in SIZES * 2:
        np.testing.assert_allclose(kernel(x[:n], gain), rms(x[:n], gain), rtol=1e-5)
    assert program.rms.kernel_count == 1


def test_a_slice_along_an_inner_dimension_is_read_in_place(program, target, monkeypatch):
    cache, q = random(3, 300, 8), random(3, 8)
    kernel = tcdsl.compile(program.scores, floats(3, Dynamic(), 8), q, target=target)
    monkeypatch.setattr(tcdsl.driver.dispatch, "_without_gaps", None)
    for n in SIZES:
        for keys in cache[:, :n], cache[:, :n].copy():
            np.testing.assert_allclose(kernel(keys, q), np.einsum("hse,he->hs", keys, q), atol=1e-5)
    assert program.scores.kernel_count == 1


def test_a_dynamic_array_takes_one_kernel_for_each_order_of_its_dimensions(program, target):
    x = random(40, 40)
    kernel = tcdsl.compile(program.flip, floats(Dynamic(8), Dynamic(8)), target=target)
    for view in x, x[:5, :9], x[::-1, ::3], np.broadcast_to(x[0], (3, 40)), x[:0, ::-1], x[:1, :4], x[:4, :1]:
        np.testing.assert_array_equal(kernel(view), view[::-1])
    assert program.flip.kernel_count == 1
    for view in x.T, x[:7].T, x[:3, :9].T:
        np.testing.assert_array_equal(kernel(view), view[::-1])
    assert program.flip.kernel_count == 2


def test_other_strides_of_another_array_compile_once(program, target):
    x, gain = random(20, 4), random(8)
    kernel = tcdsl.compile(program.rms, floats(Dynamic(), 4), floats(4), target=target)
    for n in 3, 20, 9:
        np.testing.assert_allclose(kernel(x[:n], gain[::2]), rms(x[:n], gain[::2]), rtol=1e-5)
    assert program.rms.kernel_count == 2


def test_one_dynamic_does_not_tie_two_names(program, target):
    size = Dynamic(8)
    kernel = tcdsl.compile(program.table, floats(size), floats(size), target=target)
    np.testing.assert_array_equal(kernel(random(3), random(11)), random(3)[:, None] - random(11))


def test_a_dynamic_scalar_is_taken_at_each_call(program, target):
    x = np.arange(1, 10, dtype="f")
    part = tcdsl.compile(program.part, x, Dynamic(), count=Dynamic(4), target=target)
    assert [part(x, 2, 3).tolist(), part(x, count=0, start=9).tolist()] == [[3, 4, 5], []]
    shifted = tcdsl.compile(program.shifted, floats(Dynamic()), Dynamic(), target=target)
    assert [shifted(x[:3], by).tolist() for by in (-1, 0, 2, -(2**31))] == [[0, 1, 2], [1, 2, 3], [3, 0, 0], [0, 0, 0]]
    with pytest.raises(tcdsl.ArgumentError, match="by"):
        shifted(x, 2**31)


def test_out(program, target):
    kernel = tcdsl.compile(program.flip, floats(Dynamic(), 6), target=target)
    for n in SIZES:
        x = random(n, 6)
        for out in np.empty_like(x), np.empty((6, n), "f").T, np.empty((n, 9), "f")[:, :6]:
            assert kernel(x, out=out) is out
            np.testing.assert_array_equal(out, x[::-1])
        np.testing.assert_array_equal(kernel(x, out=x), random(n, 6)[::-1])
    with pytest.raises(tcdsl.ShapeError, match=r"must have the shape \(2, 6\)"):
        kernel(random(2, 6), out=random(3, 6))
    assert program.flip.kernel_count == 1


def test_a_failed_check_leaves_out_untouched(program, target):
    kernel = tcdsl.compile(program.tally, Spec(Dynamic(), "int32"), Dynamic(), target=target)
    counts = np.int32([5, 5, 5])
    assert kernel([2, 0, 2], 3, out=counts).tolist() == [6, 5, 7]
    with pytest.raises(tcdsl.BoundsError):
        kernel([0, 3], 3, out=counts)
    assert counts.tolist() == [6, 5, 7]


def test_a_gradients_seed_follows_the_sizes(program, target):
    w, gradient = random(3), tcdsl.grad(program.window, "X")
    kernel = tcdsl.compile(gradient, floats(Dynamic(32)), w, d_Y=floats(Dynamic()), target=target)
    for n in 3, 4, 50:
        np.testing.assert_allclose(kernel(random(n), w, random(n - 2)), np.convolve(random(n - 2), w), atol=1e-5)
    with pytest.raises(tcdsl.ShapeError, match="dimension 0 of d_Y is 9, but must be"):
        kernel(random(9), w, random(9))


def test_a_gradient_is_laid_out_as_its_input(program, target):
    x, gradient = random(5, 4).T, tcdsl.grad(program.flip)
    kernel = tcdsl.compile(gradient, floats(Dynamic(), Dynamic()), floats(Dynamic(), Dynamic()), target=target)
    assert kernel(x, random(4, 5)).strides == x.strides


def test_the_default_typical_size_suits_the_def(program):
    kernel = tcdsl.compile(program.window, floats(Dynamic()), floats(500), target="reference")
    assert repr(kernel) == "<tcdsl.Kernel window(s=1, N=Dynamic(1024), K=500) for reference>"


@pytest.mark.parametrize(
    ("name", "declared", "given"),
    [
        ("window", (floats(Dynamic()), floats(5)), (random(2), random(5))),
        ("scores", (floats(Dynamic(), 2, 2), floats(Dynamic(), 2)), (random(3, 2, 2), random(4, 2))),
        ("part", (floats(Dynamic()), Dynamic(), Dynamic()), (random(5), 3, 3)),
        ("part", (floats(Dynamic()), Dynamic(), Dynamic()), (random(5), -1, 3)),
        ("part", (floats(Dynamic()), Dynamic(), Dynamic()), (random(5), 0, -1)),
    ],
)
def test_sizes_that_do_not_fit_get_the_errors_of_exact_ones(program, target, name, declared, given):
    with pytest.raises(tcdsl.Error) as exact:
        tcdsl.compile(program[name], *given, target=target)(*[x for x in given if not isinstance(x, int)])
    with pytest.raises(type(exact.value)) as ours:
        tcdsl.compile(program[name], *declared, target=target)(*given)
    assert str(ours.value) == str(exact.value)


def test_other_fixed_sizes_and_those_beyond_the_limits(program, target):
    kernel = tcdsl.compile(program.rms, floats(Dynamic(), 4), floats(4), target=target)
    for shape in (2, 5), (4,), (2, 4, 1):
        with pytest.raises(tcdsl.ShapeError, match=r"but this kernel was compiled for \(T, 4\)"):
            kernel(random(*shape), random(4))
    with pytest.raises(tcdsl.LimitError, match="cannot take T=2199023255552, D=4"):
        kernel(np.broadcast_to(np.float32(1), (2**41, 4)), random(4))


@pytest.mark.parametrize(
    ("name", "arguments", "kind", "message"),
    [
        ("rms", (floats(4, Dynamic(8)), floats(8)), "ShapeError", r"D is Dynamic\(8\) in X, but 8 in G"),
        ("rms", (floats(Dynamic(), 3), floats(8)), "ShapeError", "D is 3 in dimension 1 of X, but 8"),
        ("rms", (floats(Dynamic()), floats(8)), "ShapeError", "X must have rank 2, but has rank 1"),
        ("rms", (Dynamic(), floats(8)), "ArgumentError", "X is an array"),
        ("window", (floats(9), floats(3), Dynamic()), "ArgumentError", "s cannot be Dynamic, as .* multiplies an"),
        ("window", (floats(Dynamic()), floats(3), 0), "ShapeError", "s must be positive"),
        ("pairs", (floats(9), Dynamic()), "ArgumentError", "n cannot be Dynamic, as N ?/ ?n divides by it"),
    ],
)
def test_what_cannot_be_dynamic(program, name, arguments, kind, message):
    with pytest.raises(getattr(tcdsl, kind), match=message):
        tcdsl.compile(program[name], *arguments)


def test_misused_dynamics(program):
    with pytest.raises(tcdsl.ShapeError, match=r"dimension 0 of d_Y is 7, but must be .*, which is a run-time size"):
        tcdsl.compile(tcdsl.grad(program.window), floats(Dynamic(9)), floats(3), d_Y=floats(7))
    with pytest.raises(tcdsl.ArgumentError, match="none can be Dynamic"):
        tcdsl.autotune(program.flip, floats(Dynamic(), 3))
    with pytest.raises(tcdsl.ArgumentError, match="by is a Dynamic, which has no value"):
        program.shifted(random(3), Dynamic())
    with pytest.raises(tcdsl.ArgumentError, match=r"must be an integer, not 1\.5"):
        Dynamic(1.5)
    with pytest.raises(tcdsl.ArgumentError, match="must be an integer"):
        Dynamic(np.array([1, 2]))
    with pytest.raises(tcdsl.ShapeError, match="0 or more"):
        Dynamic(-1)


def test_einsum_with_dynamic_specs(target):
    specs = floats(Dynamic(1), Dynamic(5)), floats(Dynamic(9), 3)
    kernel = tcdsl.compile(tcdsl.einsum_function("ij,jk", *specs), *specs, target=target)
    for a, b in (random(1, 4), random(4, 3)), (random(6, 1), random(1, 3)):
        np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-5)


def test_a_size_that_is_more_than_integer_arithmetic_cannot_be_dynamic(program):
    with pytest.raises(tcdsl.ArgumentError, match=r"N cannot be Dynamic, as .*sqrt"):
        tcdsl.compile(program.root, floats(Dynamic()))
    assert [len(program.root(random(n))) for n in (4, 9, 17)] == [2, 3, 4]


def test_a_scalar_that_is_not_static_may_be_dynamic_too():
    f = tcdsl.define("def f(float(N) X, int times) -> (Y) { Y(i) = times * X(i) }").f
    assert tcdsl.compile(f, floats(2), Dynamic(), target="reference")([1, 2], 3).tolist() == [3, 6]


def test_a_pickled_kernel_keeps_its_dynamic_sizes(program, target):
    kernel = tcdsl.compile(program.window, floats(Dynamic(64)), floats(3), s=2, target=target)
    copy, x, w = pickle.loads(pickle.dumps(kernel)), random(11), random(3)
    assert repr(copy) == repr(kernel) and copy.workspace_bytes == kernel.workspace_bytes
    np.testing.assert_allclose(copy(x, w), np.correlate(x, w)[::2], atol=1e-5)
