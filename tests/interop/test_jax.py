"""Functions and Kernels under JAX's transformations, against jax.numpy and finite differences."""

import numpy as np
import pytest

import tcdsl
from tcdsl.parser.text import MAX_RANK
from tests.support.against_jax import close, draw, jax, jnp, layer, peak, pick, plain_layer, pulled, x64
from tests.support.sweeps import long, sweep

check_grads = pytest.importorskip("jax.test_util").check_grads
set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh

X, W, SQUARE = draw(4, 3), draw(3, 5), draw(3, 3)


def total(f):
    return lambda *args: (f(*args) ** 2).sum()


def scanned(f):
    def run(x, w):
        return jax.lax.scan(lambda h, bias: (f(h + bias, w), h.sum()), x, draw(3, 3, seed=1))

    return run


def with_custom_jvp(f):
    """Under grad of vmap, its rule is batched first and transposed afterwards."""
    wrapped = jax.custom_jvp(lambda x, w: f(x, w))
    wrapped.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return wrapped


NESTINGS = {
    "call": lambda f: f(X, W),
    "vjp": lambda f: pulled(f)(X, W),
    "grad of one": lambda f: jax.grad(total(f), 1)(X, W),
    "jvp": lambda f: jax.jvp(f, (X, W), (draw(4, 3, seed=1), draw(3, 5, seed=1))),
    "hessian": lambda f: jax.hessian(total(f), 1)(X, W),
    "jacrev of jacfwd": lambda f: jax.jacrev(jax.jacfwd(total(f)), 1)(X, W),
    "jacfwd of jacfwd": lambda f: jax.jacfwd(jax.jacfwd(total(f)), 1)(X, W),
    "jacrev of jacrev": lambda f: jax.jacrev(jax.jacrev(total(f)), 1)(X, W),
    "vmap": lambda f: jax.vmap(f, (1, 2), 2)(draw(4, 2, 3), draw(3, 5, 2)),
    "vmap of vmap": lambda f: jax.vmap(jax.vmap(f, (0, None)), (None, 1))(draw(2, 4, 3), draw(3, 6, 5)),
    "vmap of none": lambda f: jax.vmap(lambda a: a * f(X, W))(draw(2)),
    "empty vmap": lambda f: pulled(jax.vmap(f, (0, None)))(draw(0, 4, 3), W),
    "vmap of grad": lambda f: jax.vmap(jax.grad(total(f), 1), (0, None))(draw(2, 4, 3), W),
    "grad of vmap": lambda f: pulled(jax.vmap(f, (2, None)))(draw(4, 3, 2), W),
    "custom_jvp": lambda f: pulled(jax.vmap(with_custom_jvp(f), (0, None)))(draw(2, 4, 3), W),
    "checkpoint": lambda f: pulled(jax.checkpoint(f))(X, W),
    "scan": lambda f: pulled(scanned(f))(X, SQUARE),
    "hessian of scan": lambda f: jax.hessian(lambda w: scanned(jax.checkpoint(f))(X, w)[0].sum())(SQUARE),
    "vmap of grad of scan": lambda f: jax.vmap(pulled(scanned(jax.jit(f))), (0, None))(draw(2, 4, 3), SQUARE),
    "cond": lambda f: pulled(lambda x, w: jax.lax.cond(x[0, 0] > 9, lambda x, w: x @ w, f, x, w))(X, W),
    "while": lambda f: jax.jacfwd(lambda w: jax.lax.fori_loop(0, jnp.int32(3) + 0, lambda _, h: f(h, w), X))(SQUARE),
    "linearize": lambda f: jax.vmap(jax.linearize(lambda x: f(x, W), X)[1])(draw(2, 4, 3)),
}
QUICK = ["vjp", "jvp", "hessian", "vmap", "custom_jvp", "checkpoint", "scan", "vmap of none", "empty vmap"]


@pytest.mark.parametrize("name", sweep(NESTINGS, QUICK))
def test_under_jit(name):
    close(*jax.jit(lambda: (NESTINGS[name](jax.jit(layer)), NESTINGS[name](plain_layer)))(), 1e-4)


@pytest.mark.parametrize("name", sweep(NESTINGS, ["vjp"]))
def test_without_jit(name):
    close(NESTINGS[name](layer), NESTINGS[name](plain_layer), 1e-4)


RECURRENT = tcdsl.define("""
def recurrent(num(T, N) X, num(N, N) W) -> (num(T, N) H) {
  for t in 0:T {
    A(i) +=! W(i, j) * (H(t - 1, j) ?? 0)
    H(t, i) = tanh(A(i) + X(t, i))
  }
}""").recurrent
ANY_ROWS = tcdsl.Spec((tcdsl.Dynamic(), 3), "float64"), tcdsl.Spec((3, 3), "float64")
SMOOTH = {
    "function": lambda: layer,
    "loop": lambda: RECURRENT,
    "fixed kernel": lambda: tcdsl.compile(layer, tcdsl.Spec((4, 3), "float64"), ANY_ROWS[1]),
    "dynamic kernel": lambda: tcdsl.compile(layer, *ANY_ROWS),
    "reference kernel": lambda: tcdsl.compile(layer, *ANY_ROWS, target="reference"),
    "tcdsl.grad": lambda: lambda x, w: tcdsl.grad(layer)(x, w, x),
    "tcdsl.jvp": lambda: lambda x, w: tcdsl.jvp(layer, "W")(x, w, w.T),
    "tcdsl.vjp": lambda: lambda x, w: tcdsl.vjp(layer, x, w)[1](x),
    "einsum": lambda: lambda x, w: tcdsl.einsum("ij,jk,lk->il", x, w, x),
}


@pytest.mark.parametrize("name", sweep(SMOOTH, ["function"]))
def test_check_grads_to_second_order(name):
    with x64():
        arguments = draw(4, 3, dtype="float64"), draw(3, 3, dtype="float64")
        check_grads(jax.jit(SMOOTH[name]()), arguments, order=2, modes=("fwd", "rev"))


MIXED = tcdsl.define("""
def mixed(num(N, K) X, double(K) G) -> (Power, Turned) {
  Power(i) +=! abs(X(i, k)) * G(k)
  Turned(i, k) = conj(X(i, k)) * exp(complex(0, G(k)))
}""").mixed
COMPLEX = {
    "holomorphic": (layer, plain_layer, "complex128"),
    "mixed": (MIXED, lambda x, g: (abs(x) @ g, x.conj() * jnp.exp(1j * g)), "float64"),
}


@pytest.mark.parametrize("name", sweep(COMPLEX, ["mixed"]))
def test_complex_gradients_follow_jaxs_convention(name):
    function, plain, second = COMPLEX[name]
    with x64():
        arguments = draw(4, 3, dtype="complex128"), draw(*[3] * (1 + (function is layer)), dtype=second)
        close(*jax.jit(lambda *args: (pulled(function)(*args), pulled(plain)(*args)))(*arguments), 1e-10)


@pytest.mark.long
@pytest.mark.parametrize("name", COMPLEX)
def test_check_grads_on_complex_numbers(name):
    function, _, second = COMPLEX[name]
    with x64():
        arguments = draw(4, 3, dtype="complex128") / 3, draw(*[3] * (1 + (function is layer)), dtype=second)
        check_grads(jax.jit(function), arguments, order=2)
        check_grads(jax.jit(jax.vmap(with_custom_jvp(function), (0, None))), (arguments[0][None], arguments[1]), 1)


def equations(jaxpr):
    return [equation for equation in jaxpr.eqns if equation.primitive.name.startswith("tcdsl")]


def test_the_backward_pass_takes_what_the_forward_one_saved():
    forward, backward = equations(jax.make_jaxpr(pulled(layer))(X, W))
    assert forward.outvars[1] in backward.invars and forward.outvars[1].aval.shape == (4, 5)
    assert "T" not in backward.params["call"].routine.definition.tensors


def test_only_the_gradients_that_are_asked_for_are_computed():
    _, backward = equations(jax.make_jaxpr(jax.grad(total(layer), 1))(X, W))
    assert [y.aval.shape for y in backward.outvars] == [W.shape]


def test_an_input_that_the_backward_pass_never_reads_is_not_kept():
    doubled = tcdsl.define("def f(float(N, M) X) -> (Y) { Y(i, j) = 2 * X(i, j) }").f
    jaxpr = jax.make_jaxpr(pulled(doubled))(X)
    assert jaxpr.jaxpr.invars[0] not in equations(jaxpr)[1].invars


def test_integer_outputs_and_outputs_without_a_seed():
    x = X.at[:, 0].set(0)  # where the slope of Root is infinite
    found = jax.jit(jax.grad(lambda x: peak(x)[0].sum()))(x)
    close(found, jax.grad(lambda x: x.max(1).sum())(x))
    (_, at, _), (_, tangent, _) = jax.jit(lambda x: jax.jvp(peak, (x,), (x,)))(X)
    close(at, X.argmax(1))
    assert tangent.dtype == jax.dtypes.float0


def test_integer_inputs():
    x, places = draw(5), jnp.array([4, 0, 4])
    found, expected = (
        jax.jit(jax.grad(total(f), (0, 1), allow_int=True))(x, places) for f in (pick, lambda x, p: x[p] ** 2)
    )
    close(found[0], expected[0])
    assert found[1].dtype == jax.dtypes.float0


def test_vmap_with_an_integer_num():
    x = jnp.arange(24).reshape(2, 4, 3)
    close(jax.jit(jax.vmap(lambda x: peak(x)[0]))(x), x.max(2))


def test_derivatives_along_a_float_beside_an_integer_num():
    f = tcdsl.define("def f(num(N) X, float(N) A) -> (Y) { Half(i) = X(i) / 2  Y(i) = sin(A(i)) * Half(i) }").f
    x, a = jnp.array([3, -5, 8]), draw(3)
    for jacobian in jax.jacfwd, jax.jacrev:
        close(jacobian(f, 1)(x, a), jnp.diag(jnp.cos(a) * (x // 2)))


def test_einsum_with_keywords():
    def ours(x, w):
        return tcdsl.einsum(x, [0, 1], w, [1, 2], w, [3, 2], [0, 3], dtype="float32", order="F", optimize="greedy")

    x = X.astype("float16")
    close(*jax.jit(lambda x, w: (pulled(ours)(x, w), pulled(lambda x, w: x @ w @ w.T)(x, w)))(x, W), 2e-3)


def test_a_linear_def_can_be_transposed_and_another_cannot():
    def product(x):
        return tcdsl.einsum("ij,jk", x, W)

    seed = draw(4, 5)
    close(jax.jit(jax.linear_transpose(product, X))(seed), (seed @ W.T,))
    with pytest.raises(tcdsl.ArgumentError, match="layer cannot be transposed, as it is not linear in X"):
        jax.linear_transpose(lambda x: layer(x, W), X)(seed)


def test_a_derivative_can_be_transposed_in_an_argument_that_it_is_linear_in():
    def transposed(f):
        return jax.linear_transpose(lambda x: jax.jvp(lambda w: f(x, w), (W,), (W * W,))[1], X)(draw(4, 5))

    close(transposed(lambda x, w: tcdsl.einsum("ij,jk", x, w)), transposed(jnp.matmul))
    with pytest.raises(tcdsl.ArgumentError, match="not linear in X"):
        transposed(layer)


@pytest.mark.long
def test_a_solver_differentiates_through_a_matrix_product():
    def solution(product):
        return lambda a, b: jax.scipy.sparse.linalg.gmres(lambda x: product("ij,j->i", a, x), b, tol=1e-7)[0]

    arguments = SQUARE + 4 * jnp.eye(3), draw(3)
    close(*[jax.jit(pulled(solution(product)))(*arguments) for product in (tcdsl.einsum, jnp.einsum)], 1e-4)


def test_a_kernel_with_run_time_sizes_never_compiles_again():
    function = tcdsl.define(layer.source).layer
    kernel = tcdsl.compile(function, tcdsl.Spec((tcdsl.Dynamic(8), 3), "float32"), W)
    for rows in 0, 1, 37:
        close(jax.jit(kernel)(draw(rows, 3), W), np.sin(np.asarray(draw(rows, 3)) @ np.asarray(W)))
    assert function.kernel_count == 1


def test_a_fixed_kernel_refuses_other_shapes():
    with pytest.raises(tcdsl.ShapeError, match=r"this kernel was compiled for \(4, 3\)"):
        jax.grad(total(tcdsl.compile(layer, X, W)))(draw(5, 3), W)


def test_compile_takes_tracers():
    close(jax.jit(lambda x, w: tcdsl.compile(layer, x, w)(x, w))(X, W), plain_layer(X, W))


def test_a_kernel_for_the_interpreter():
    close(jax.jit(tcdsl.compile(layer, X, W, target="reference"))(X, W), plain_layer(X, W))


def test_tcdsl_vjp_on_tracers_and_a_pullback_on_traced_seeds():
    seeds, expected = draw(2, 4, 5), jax.vjp(plain_layer, X, W)[1]
    close(jax.jit(lambda x, w: tcdsl.vjp(layer, x, w)[1](seeds[0]))(X, W), expected(seeds[0]))
    close(jax.vmap(tcdsl.vjp(layer, X, W)[1])(seeds), jax.vmap(expected)(seeds))


def sharded(f, axis_type, **options):
    """The rows of X go along one axis of the mesh, and the columns of W along the other."""
    mesh, P = jax.make_mesh((2, 2), ("rows", "columns"), axis_types=(axis_type,) * 2), jax.sharding.PartitionSpec
    specs = P("rows", None), P(None, "columns")
    arguments = [
        jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in zip((X, draw(3, 6)), specs, strict=True)
    ]
    return jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=P("rows", "columns"), **options), arguments


def with_constant(f):
    return lambda x, w: f(f(x, np.asarray(SQUARE)), w)


INSIDE = {
    "call": lambda f: f,
    "constant": with_constant,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda x, w: jax.vmap(f, (0, None))(x[:, None], w)[:, 0],
    "grad": lambda f: lambda x, w: jax.grad(total(f))(x, w) @ w,
    "jvp": lambda f: lambda x, w: jax.jvp(lambda w: f(x, w), (w,), (w,))[1],
    "scan": lambda f: lambda x, w: jax.lax.map(lambda row: f(row[None], w)[0], x),
}


@pytest.mark.parametrize("name", sweep(INSIDE, ["constant"]))
@pytest.mark.parametrize("check_vma", [True, long(False)])
def test_shard_map(name, check_vma):
    results = []
    for f in layer, plain_layer:
        mapped, arguments = sharded(INSIDE[name](f), jax.sharding.AxisType.Auto, check_vma=check_vma)
        results.append(jax.jit(pulled(mapped))(*arguments))
    close(*results, 1e-4)
    assert len(results[0][0].devices()) == 4


@pytest.mark.long
@pytest.mark.parametrize(
    "outside", [jax.jit, lambda f: f, lambda f: jax.jit(lambda x, w: jax.vmap(f, (0, None))(jnp.stack([x, -x]), w))]
)
def test_check_grads_through_shard_map(outside):
    mapped, arguments = sharded(layer, jax.sharding.AxisType.Auto)
    check_grads(outside(mapped), arguments, order=2, eps=1e-3)


@pytest.mark.parametrize("axis_type", [long("Auto"), "Explicit"])
def test_sharded_arrays_outside_shard_map_are_gathered(axis_type):
    _, arguments = sharded(layer, getattr(jax.sharding.AxisType, axis_type))
    expected = jax.grad(total(plain_layer), (0, 1))(X, draw(3, 6))
    close(layer(*arguments), plain_layer(X, draw(3, 6)))
    with set_mesh(arguments[0].sharding.mesh):
        close(jax.jit(jax.grad(total(layer), (0, 1)))(*arguments), expected, 1e-4)
        close(jax.grad(total(layer), (0, 1))(*arguments), expected, 1e-4)


def test_a_call_on_constants_does_not_tie_a_program_to_one_device():
    mesh, rows = jax.sharding.Mesh(jax.devices(), "i"), jax.sharding.PartitionSpec("i")
    x, pinned = jax.device_put(X, jax.NamedSharding(mesh, rows)), jax.device_put(SQUARE, jax.devices()[1])
    expected = X @ plain_layer(SQUARE, W)
    close(x @ layer(SQUARE, W), expected)
    for square in SQUARE, pinned:
        function = jax.shard_map(lambda x: x @ layer(square, W), mesh=mesh, in_specs=rows, out_specs=rows)  # noqa: B023
        close(jax.jit(function)(x), expected)
    result = layer(pinned, W)
    assert result.committed and result.devices() == pinned.devices()


if jax.__version_info__ >= (0, 10):  # CI allows no skips

    def test_a_sum_that_is_yet_to_be_taken_is_refused():
        mesh, P = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,)), jax.sharding.PartitionSpec
        terms = P(unreduced={"i"})
        with set_mesh(mesh):
            for function in (
                jax.shard_map(
                    lambda x: layer(jax.lax.pcast(x, "i", to="unreduced"), W), in_specs=P("i"), out_specs=terms
                ),
                lambda x: layer(jnp.einsum("ki,kj", x, x, out_sharding=terms), W),
                lambda x: layer(jax.reshard(x, P(reduced={"i"})), W),
            ):
                with pytest.raises(tcdsl.ArgumentError, match="X is sharded as unreduced or reduced"):
                    jax.eval_shape(function, jax.device_put(X, P("i")))


def test_vmap_over_an_explicitly_sharded_batch():
    mesh, batch = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,)), draw(8, 4, 3)
    expected = jax.vmap(jax.grad(total(plain_layer), 1), (0, None))(batch, W)
    x, w = (
        jax.device_put(x, jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes)))
        for x, axes in ((batch, "i"), (W, ""))
    )
    with set_mesh(mesh):
        found = jax.jit(jax.vmap(jax.grad(total(layer), 1), (0, None)))(x, w)
    close(found, expected, 1e-4)
    assert found.sharding.shard_shape(found.shape) == (2, 3, 5)


def test_vmap_of_a_def_at_the_limit_of_rank():
    sizes, indices = (", ".join(f"{letter}{axis}" for axis in range(MAX_RANK)) for letter in "Ni")
    f = tcdsl.define(f"def f(float({sizes}) X) -> (Y) {{ Y({indices}) = 2 * X({indices}) }}").f
    close(jax.jit(jax.vmap(lambda row: f(row.reshape(3, *[1] * (MAX_RANK - 1))).ravel()))(X), 2 * X)
