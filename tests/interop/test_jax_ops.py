"""Every operator on JAX's tracers, against the same call on NumPy's arrays and its finite differences."""

import functools

import numpy as np
import pytest

from tcdsl import ArgumentError, ops
from tests.support.against_jax import close, draw, jax, jnp, pulled, x64
from tests.support.sweeps import sweep

check_grads = pytest.importorskip("jax.test_util").check_grads

IDS, LENGTHS = np.array([[3, 0], [1, 3]], "int32"), np.array([2, 1], "int32")
MASK = np.tri(3, 4, 1, dtype=bool)


def convolutions(rank, last):
    """Each has the shapes of its floating arguments, a call on those, and any other arrays that it takes."""

    def data(channels, size):
        return (2, *(size,) * rank, channels) if last else (2, channels, *(size,) * rank)

    x, y, w = data(4, 5), data(6, 3), (*(3,) * rank, 2, 6) if last else (6, 2, *(3,) * rank)

    def bound(name, *args):
        return functools.partial(getattr(ops, name), *args, stride=2, padding=1, groups=2, channels_last=last)

    conv, label = f"conv{rank}d", " last" * last
    return {
        conv + label: ([x, w, (6,)], bound(conv)),
        f"conv_transpose{rank}d{label}": ([y, w, (4,)], bound(f"conv_transpose{rank}d")),
        f"{conv}_input{label}": ([w, y], bound(f"{conv}_input", x)),
        f"{conv}_weight{label}": ([x, y], lambda x, y: bound(f"{conv}_weight")(x, w, y)),
    }


def pools(rank):
    def case(name, *options):
        return {f"{name}{rank}d": ([(2, 3, *(5,) * rank)], lambda x: getattr(ops, f"{name}{rank}d")(x, *options))}

    return case("avg_pool", 3, 2, 1) | case("max_pool", 2) | case("adaptive_avg_pool", 3) | case("adaptive_max_pool", 2)


CASES = {
    **{name: case for rank in (1, 2, 3) for last in (False, True) for name, case in convolutions(rank, last).items()},
    **{name: case for rank in (1, 2, 3) for name, case in pools(rank).items()},
    "conv2d unbatched": ([(5, 5, 2), (3, 3, 2, 4)], lambda x, w: ops.conv2d(x, w, padding="same", channels_last=True)),
    "max_pool2d indices": (
        [(2, 3, 4, 4)],
        lambda x: (lambda y, at: y * at.astype(y.dtype))(*ops.max_pool2d(x, 2, return_indices=True)),
    ),
    "linear": ([(2, 3, 4), (5, 4), (3, 1)], ops.linear),
    "embedding": ([(4, 3)], lambda w, ids: ops.embedding(ids, w), IDS),
    "softmax": ([(2, 3, 4)], lambda x: ops.softmax(x, 1)),
    "log_softmax": ([(2, 3, 4)], lambda x: ops.log_softmax(x, -1)),
    "layer_norm": ([(2, 3, 4), (4,)], lambda x, w: ops.layer_norm(x, (4,), w)),
    "group_norm": ([(2, 4, 3), (4,), (4,)], lambda x, w, b: ops.group_norm(x, 2, w, b)),
    "rms_norm": ([(2, 3, 4), (4,)], lambda x, w: ops.rms_norm(x, (4,), w)),
    "batch_norm": ([(3, 4, 2), (4,), (4,)], lambda x, w, b: ops.batch_norm(x, None, None, w, b, training=True)),
    "scaled_dot_product_attention": (
        [(2, 4, 3, 5), (1, 2, 4, 5), (1, 2, 4, 3)],
        lambda q, k, v, mask: ops.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),
        MASK,
    ),
    "scaled_dot_product_attention dropout": (
        [(1, 2, 3, 5), (1, 2, 4, 5), (1, 2, 4, 3)],
        lambda q, k, v, seed: ops.scaled_dot_product_attention(q, k, v, dropout_p=0.4, seed=seed),
        np.array(2**32 - 5, "uint32"),
    ),
    "cross_entropy": ([(2, 4, 2)], lambda x, t: ops.cross_entropy(x, t, label_smoothing=0.1), IDS),
    "cross_entropy soft": ([(2, 4), (2, 4)], lambda x, t: ops.cross_entropy(x, t, reduction="none")),
    "linear_cross_entropy": ([(2, 2, 3), (4, 3)], ops.linear_cross_entropy, IDS),
    "grid_sample": ([(2, 3, 4, 5), (2, 3, 2, 2)], functools.partial(ops.grid_sample, align_corners=False)),
    "grid_sample bicubic": (
        [(1, 2, 4, 5), (1, 3, 2, 2)],
        lambda x, at: ops.grid_sample(x, at, "bicubic", "reflection", True),
    ),
    "ctc_loss": ([(5, 2, 4)], lambda x, t, n: ops.ctc_loss(x, t, [5, 4], n, blank=2), IDS, LENGTHS),
    "grid_sample border": ([(2, 2, 3, 4), (2, 1, 3, 2)], lambda x, g: ops.grid_sample(x, g, "bicubic", "border", True)),
    "selective_scan": ([(2, 4, 3), (2, 4, 3), (3, 2), (2, 4, 2), (2, 4, 2)], ops.selective_scan),
    "lfilter": ([(3,), (2,), (2, 2, 5)], lambda b, a, x: ops.lfilter(b, a * 0.1 + np.float32([1, 0]), x)),
    "lfilter numbers": ([(2, 5)], lambda x: ops.lfilter([1, 2], [1, 0.5], x)),
}


def test_no_operator_is_left_out():
    assert {name.split()[0] for name in CASES} == set(ops.__all__)


@pytest.mark.parametrize("name", sweep(CASES, ["conv2d last", "embedding"]))
def test_gradients_of_a_batch_without_x64(name):
    shapes, call, *others = CASES[name]
    batch = [draw(2, *shape, seed=n) / 2 for n, shape in enumerate(shapes)]

    def step(arrays, others):
        return pulled(lambda *arrays: call(*arrays, *others))(*arrays)

    found, gradients = jax.jit(jax.vmap(step, (0, None)))(batch, others)
    seed = np.asarray(draw(*found.shape[1:], seed=7))
    for item in range(2):
        arrays = [np.asarray(x[item], "float64") for x in batch]
        close(found[item], call(*arrays, *others).astype("float32"), 1e-4)
        for position, x in enumerate(arrays):
            nudge = np.asarray(draw(*x.shape, seed=9), "float64") * 1e-6
            above, below = (
                call(*arrays[:position], y, *arrays[position + 1 :], *others) for y in (x + nudge, x - nudge)
            )
            slope = np.sum(np.asarray(gradients[position][item]) * nudge) * 1e6
            assert slope == pytest.approx(np.sum((above - below) * seed) / 2e-6, rel=1e-3, abs=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in CASES if "1d" not in name and "3d" not in name])
def test_check_grads_to_second_order(name):
    shapes, call, *others = CASES[name]
    with x64():
        arrays = [draw(*shape, dtype="float64", seed=n) / 2 for n, shape in enumerate(shapes)]
        check_grads(jax.jit(lambda *arrays: call(*arrays, *map(jnp.asarray, others))), arrays, order=2, eps=1e-6)


def test_an_array_that_holds_values_beside_a_tracer():
    x, w = draw(2, 3), draw(4, 3)
    close(jax.grad(lambda w: ops.linear(x, w).sum())(w), jnp.tile(x.sum(0), (4, 1)))


def test_running_statistics_are_returned_and_never_written():
    x, mean, variance = draw(5, 3), jnp.zeros(3), jnp.ones(3)
    _, *found = jax.jit(functools.partial(ops.batch_norm, training=True, return_statistics=True))(x, mean, variance)
    close(found, [0.1 * x.mean(0), 0.9 + 0.1 * x.var(0, ddof=1)])
    for statistics in (mean, variance), (np.zeros(3, "float32"), np.ones(3, "float32")):
        with pytest.raises(ArgumentError, match="return_statistics=True"):
            jax.eval_shape(lambda x: ops.batch_norm(x, *statistics, training=True), x)  # noqa: B023


def test_attention_takes_a_traced_scale():
    q, k, v = jnp.asarray(np.random.default_rng(0).normal(size=(3, 1, 2, 5, 4)), jnp.float32)

    def ours(scale):
        return ops.scaled_dot_product_attention(q, k, v, scale=scale).sum()

    def plain(scale):
        return (jax.nn.softmax(scale * q @ k.mT) @ v).sum()

    found, expected = (jax.jit(jax.value_and_grad(f))(jnp.float32(0.3)) for f in (ours, plain))
    np.testing.assert_allclose(found, expected, rtol=1e-4)
