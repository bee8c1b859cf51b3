"""What a call on JAX's tracers takes, and what it refuses."""

import numpy as np
import pytest

import tcdsl
from tests.support.against_jax import close, draw, jax, jnp, layer, peak, pick, plain_layer, pulled, scale, x64

X, W, V = draw(4, 3), draw(3, 5), draw(6)


def test_python_numbers_and_weak_types_take_the_arrays_type():
    close(jax.jit(lambda x: scale(x, 2))(V), 2 * V)
    close(jax.jit(scale)(V, 2), 2 * V)
    close(jax.jit(jax.grad(lambda a, x: scale(x, a).sum()))(0.5, V), V.sum())
    close(jax.jit(scale)(V.astype("bfloat16"), 0.5), V.astype("bfloat16") / 2)
    close(jax.jit(lambda a: scale([1, 2], a))(3), jnp.array([3.0, 6.0]))
    close(jax.jit(scale)(jnp.full(6, 3), 2), jnp.full(6, 6, "int32"))
    with x64():
        close(jax.jit(scale)(V, 0.5), V / 2)


def test_a_call_that_is_not_traced_takes_the_same_types():
    half = V.astype("bfloat16")
    close(scale(V, jnp.asarray(2)), 2 * V)
    close(scale(half, jnp.sqrt(0.25)), half / 2)
    close(scale(jnp.full(6, 3.0), half[0]), jnp.full(6, 3.0) * half[0])
    close(layer(np.asarray(X, "float64"), W), plain_layer(X, W))
    close(tcdsl.compile(scale, np.ones(6), 1.0)(V, 2), 2 * V)
    with x64():
        close(scale(V, jnp.sqrt(0.25)), V / 2)
    for arguments in (V, jnp.int32(2)), (V.astype("int32"), jnp.asarray(0.5)):
        with pytest.raises(tcdsl.ArgumentError, match="all num arguments must agree"):
            scale(*arguments)


@pytest.mark.parametrize(("f", "plain"), [(layer, plain_layer), (tcdsl.ops.linear, lambda x, w: x @ w.T)])
def test_numpy_arrays_that_custom_vjp_has_wrapped(f, plain):
    def wrapped(f):
        outer = jax.custom_vjp(lambda x, w: f(x, w))
        outer.defvjp(lambda x, w: (jnp.asarray(f(x, w)), (x, w)), lambda kept, seed: (f(seed, kept[1]), None))
        return outer

    x, w = np.asarray(X), np.asarray(draw(3, 3))
    close(pulled(wrapped(f))(x, w), pulled(wrapped(plain))(x, w))


def test_a_static_scalar_must_not_be_traced():
    close(jax.jit(scale, static_argnames="s")(V, 1.0, s=2), V[::2])
    step = jnp.int32(2)
    close(jax.jit(lambda x: scale(x, 1.0, step))(V), V[::2])
    with pytest.raises(tcdsl.ArgumentError, match=r"(?s)s is static.*JAX is tracing it.*static_argnums"):
        jax.jit(scale)(V, 1.0, 2)


def test_numpy_arrays_beside_tracers():
    w = np.asarray(W, "float64")

    def changing(x):
        y = layer(x, w)
        w[...] = 0
        return y

    close(jax.jit(changing)(X), plain_layer(X, W))


def test_64_bit_types_follow_x64():
    places = jax.jit(peak)(X)[1]
    assert places.dtype == "int32"
    close([jax.jit(pick)(V, places), pick(V, places)], [V[places] ** 2] * 2)
    with x64():
        places = jax.jit(peak)(X)[1]
        assert places.dtype == "int64"
        close(jax.jit(pick)(V, places), V[places] ** 2)
        with pytest.raises(tcdsl.ArgumentError, match="P must be int64, but is int32"):
            jax.jit(pick)(V, places.astype("int32"))


def test_64_bit_constants_keep_their_bits_without_x64():
    f = tcdsl.define("""def f(int(N) X, int64(N) K, double a) -> (Y, Z) {
      Y(i) = (K(i) + X(i)) % 1000003
      Z(i) = (a - 1) * 1e10 * X(i)
    }""").f
    keys = np.array([2**40, 2**62 + 5])
    y, z = jax.jit(lambda x: f(x, keys, 1 + 1e-10))(jnp.array([1, 2]))
    assert y.tolist() == ((keys + np.array([1, 2])) % 1000003).tolist()
    close(z, jnp.array([1.0, 2.0]))


@pytest.mark.parametrize("pull", [jax.vjp, tcdsl.vjp])
def test_a_double_is_not_saved_as_a_float(pull):
    """The gradient finds the largest term by comparing it with the maximum."""
    f = tcdsl.define("""def f(float(N) X) -> (float Y) {
      double M
      M max=! double(X(i)) * 0.1
      Y = M * M
    }""").f
    (found,) = jax.tree.leaves(jax.jit(lambda x: pull(f, x)[1](jnp.float32(1)))(V))
    close(found, jax.grad(lambda x: (x * 0.1).max() ** 2)(V))


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.long)])
def test_half_types(dtype):
    x, w = X.astype(dtype), W.astype(dtype)
    close(*jax.jit(lambda x, w: (pulled(layer)(x, w), pulled(plain_layer)(x, w)))(x, w), 0.1)


def test_bools_and_a_def_that_reads_nothing():
    f = tcdsl.define("def f(float(N) X, bool(N) B) -> (At, Not) { At(i) = float(i) where i in 0:N\n Not(i) = !B(i) }").f
    close(jax.jit(f)(V, V > 0), (jnp.arange(6.0), V <= 0))
    ramp = tcdsl.define("def f(float(N) X) -> (Y) { Y(i) = float(i) where i in 0:N }").f
    close(jax.jit(jax.vmap(ramp))(X), jnp.tile(jnp.arange(3.0), (4, 1)))


@pytest.mark.parametrize("shapes", [((0, 3), (3, 5)), ((4, 0), (0, 5))])
def test_empty_arrays(shapes):
    close(*jax.jit(lambda x, w: (pulled(layer)(x, w), pulled(plain_layer)(x, w)))(*[draw(*shape) for shape in shapes]))


def test_leading_dimensions():
    f = tcdsl.define("def f(float(..., N) X, float(N) G) -> (Y) { Y(..., i) = X(..., i) * G(i) }").f
    found, expected = (jax.jit(pulled(jax.vmap(g, (1, None))))(draw(2, 3, 4, 6), V) for g in (f, jnp.multiply))
    close(found, expected)


ACCUMULATE = tcdsl.define("def f(float(N) X) -> (float(N) Y) { Y(i) += X(i) }").f
BEYOND = tcdsl.define("def f(float(N) X, int n) -> (Y) { Y(i) = X(i) where i in 0:n }", "beyond.tc").f


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda v: scale(v, 2, out=np.zeros(6, "float32")), tcdsl.ArgumentError, "cannot take out= while JAX"),
        (lambda v: scale(np.zeros(6, "float32"), 2, out=v), tcdsl.ArgumentError, "cannot take out= while JAX"),
        (ACCUMULATE, tcdsl.ArgumentError, "accumulates onto the caller's Y"),
        (lambda v: layer(v, W), tcdsl.ShapeError, "X"),
        (lambda v: layer(v.reshape(2, 3), W.astype("float16")), tcdsl.ArgumentError, "W must be float32"),
        (lambda v: pick(v, v), tcdsl.ArgumentError, "P must be int64, but is float32"),
        (lambda v: scale(v > 0, 1), tcdsl.ArgumentError, "X must"),
        (lambda v: scale(v.astype(jnp.float8_e5m2), 1), tcdsl.ArgumentError, "not one of tcdsl's types"),
        (lambda v: scale(v, jax.random.key(0)), tcdsl.ArgumentError, "not one of tcdsl's types"),
        (lambda v: scale(v, None), tcdsl.ArgumentError, "None"),
        (lambda v: BEYOND(v, 7), tcdsl.BoundsError, "beyond.tc:1"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        jax.jit(jax.grad(lambda v: call(v).sum()))(V)


def test_symbolic_shapes_are_refused():
    export = pytest.importorskip("jax.export")
    rows = jax.ShapeDtypeStruct(export.symbolic_shape("n, 3"), "float32")
    with pytest.raises(tcdsl.ArgumentError, match="X has the symbolic shape"):
        export.export(jax.jit(layer))(rows, W)


@pytest.mark.parametrize("platform", ["tpu", "rocm"])
def test_lowering_for_other_accelerators_is_refused(platform):
    with pytest.raises(tcdsl.DeviceError, match=f"layer is being traced for {platform}"):
        jax.jit(layer).trace(X, W).lower(lowering_platforms=(platform,))
