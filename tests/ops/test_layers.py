"""linear, embedding, softmax, the norms and attention against PyTorch: values, gradients and refusals."""

import inspect
import math
import random

import numpy as np
import pytest

import tcdsl
from tcdsl import ops
from tcdsl.tuning.recording import recording
from tests.support.sweeps import crossed, sweep

torch = pytest.importorskip("torch")

from tests.support.against_torch import DTYPES, assert_both_refuse, compare, draw, order_for, seeds  # noqa: E402

F = torch.nn.functional
ATTENTION = "scaled_dot_product_attention"
NAMESAKES = [name for name in ops.__all__ if name != "linear_cross_entropy"]  # which has a signature of its own


def start(seed):
    rng = random.Random(seed)
    dtype = DTYPES[seed % len(DTYPES)]
    return rng, dtype, order_for(rng, dtype)


def sizes(rng, count):
    return tuple(rng.choice([1, 2, 3, 5]) for _ in range(count))


def broadcastable(rng, shape, least=0):
    return tuple(rng.choice([1, size, size]) for size in shape[rng.randint(0, len(shape) - least) :])


def maybe(rng, x):
    return x if rng.random() < 0.7 else None


def plain_attention(*args, **kwargs):
    """PyTorch's fused kernel has no second gradient."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


@pytest.mark.parametrize("seed", seeds(5))
def test_linear(seed):
    rng, dtype, order = start(seed)
    leading, inputs, outputs = sizes(rng, rng.randint(0, 3)), rng.randint(1, 40), rng.randint(1, 40)
    bias = draw(rng, rng.choice([(outputs,), broadcastable(rng, (*leading, outputs))]), dtype)
    x, w = draw(rng, (*leading, inputs), dtype), draw(rng, (inputs, outputs), dtype).T
    reference = lambda x, w, b: F.linear(x, w) + (0 if b is None else b)  # noqa: E731
    compare(rng, "linear", x, w, maybe(rng, bias), order=order, reference=reference)


@pytest.mark.parametrize("seed", seeds(5))
def test_embedding(seed):
    rng, dtype, order = start(seed)
    count, shape = rng.randint(1, 9), sizes(rng, rng.randint(0, 2))
    ids = torch.tensor(rng.choices(range(count), k=math.prod(shape)), dtype=rng.choice([torch.int32, torch.int64]))
    by_frequency = seed % 3 == 2
    compare(
        rng,
        "embedding",
        ids.reshape(shape),
        draw(rng, (count, rng.randint(1, 20)), dtype),
        order=1 if by_frequency else order,  # PyTorch's second gradient leaves that factor out
        padding_idx=maybe(rng, rng.randrange(-count, count)),
        scale_grad_by_freq=by_frequency,
    )


@pytest.mark.parametrize("name, seed", crossed(["softmax", "log_softmax"], seeds(5)))
def test_softmax(name, seed):
    rng, dtype, order = start(seed)
    shape = [rng.choice([1, 3, 4, 21]) for _ in range(rng.randint(1, 3))]
    x = draw(rng, shape, dtype, channels_last=len(shape) > 2) * 3
    compare(rng, name, x, rng.randrange(-len(shape), len(shape)), order=order)


@pytest.mark.parametrize("seed", sweep(seeds(5), quick=[0, 2, 3]))
def test_layer_norm(seed):
    rng, dtype, order = start(seed)
    shape = (*sizes(rng, rng.randint(0, 1)), rng.randint(5, 40))
    x = draw(rng, (*sizes(rng, rng.randint(0, 2)), *shape), dtype) + 3
    weight, bias = maybe(rng, draw(rng, shape, dtype)), maybe(rng, draw(rng, shape, dtype))

    def reference(x, shape, weight, bias, eps):
        # PyTorch's second gradient fails on a bias without a weight.
        return F.layer_norm(x, shape, x.new_ones(shape) if weight is None else weight, bias, eps)

    compare(
        rng, "layer_norm", x, shape, weight, bias, order=order, reference=reference, eps=rng.choice([1e-5, 1e-12, 0.3])
    )


@pytest.mark.parametrize("seed", sweep(seeds(5), quick=[0, 2, 3]))
def test_group_norm(seed):
    rng, dtype, order = start(seed)
    groups, spatial = rng.randint(1, 4), sizes(rng, rng.randint(0, 3))
    channels = groups * rng.randint(1 if math.prod(spatial) > 4 else 5, 6)
    x = draw(rng, (rng.randint(1, 3), channels, *spatial), dtype, channels_last=rng.random() < 0.5)
    weight = maybe(rng, draw(rng, (channels,), dtype))
    bias = maybe(rng, draw(rng, (channels,), dtype))

    def reference(x, groups, weight, bias, eps):
        # PyTorch's gradient fails on a bias without a weight.
        return F.group_norm(x.contiguous(), groups, x.new_ones(channels) if weight is None else weight, bias, eps)

    compare(rng, "group_norm", x, groups, weight, bias, order=order, reference=reference, eps=rng.choice([1e-5, 0.3]))


@pytest.mark.parametrize("seed", sweep(seeds(6), quick=[1, 2, 3, 5]))
def test_attention(seed):
    rng, dtype, order = start(seed)
    queries, keys, features, outputs = [rng.choice([1, 3, 6, 18]) for _ in range(4)]
    leading = sizes(rng, rng.randint(0, 3))
    kwargs = {"scale": rng.choice([None, 0.3]), "enable_gqa": rng.random() < 0.3}
    if kwargs["enable_gqa"]:
        shapes = [(*leading[1:], heads) for heads in (6, rng.choice([1, 2, 3]), rng.choice([2, 3, 6]))]
    else:
        shapes = [rng.choice([leading, broadcastable(rng, leading)]) for _ in range(3)]
    scores = shapes[0] if kwargs["enable_gqa"] else torch.broadcast_shapes(*shapes[:2])
    bias = draw(rng, broadcastable(rng, (*scores, queries, keys)), dtype)
    mask = [None, bias > -0.3, bias.masked_fill(bias < -0.3, -math.inf)][seed % 3]
    kwargs["is_causal"] = mask is None and rng.random() < 0.6
    ends = [(queries, features), (keys, features), (keys, outputs)]
    q, k, v = [draw(rng, (*shape, *end), dtype) for shape, end in zip(shapes, ends, strict=True)]
    compare(rng, ATTENTION, q, k, v, mask, order=order, reference=plain_attention, **kwargs)


def test_a_query_that_may_see_nothing_gives_zeros():
    rng = random.Random(0)
    q, k, v = [draw(rng, (1, 2, 4, 3)) for _ in range(3)]
    mask = torch.tensor([[False] * 4, [False, True] * 2, [True] * 4, [True, False] * 2])
    assert not compare(rng, ATTENTION, q, k, v, mask, is_causal=True)[:, :, 0].any()


@pytest.mark.parametrize(
    ("name", "shapes", "kwargs"),
    [
        ("linear", [(3, 4), (4,)], {}),
        ("linear", [(2, 3, 4), (4,), ()], {}),
        ("linear", [(4,), (5, 4), (1, 5)], {}),
        ("linear", [(0, 4), (5, 4), (5,)], {}),
        ("linear", [(0, 4), (5, 4), (0, 5)], {}),
        ("linear", [(3, 0), (5, 0), (5,)], {}),
        ("softmax", [()], {"dim": -1}),
        ("softmax", [(2, 0)], {"dim": 1}),
        ("layer_norm", [(3, 0)], {"normalized_shape": [0]}),
        ("group_norm", [(0, 4, 2)], {"num_groups": 2}),
        (ATTENTION, [(3, 0), (5, 0), (5, 2)], {}),
        (ATTENTION, [(3, 4), (0, 4), (0, 2), (3, 0)], {}),
        (ATTENTION, [(0, 2, 3, 4), (0, 2, 5, 4), (0, 2, 5, 4), (0, 1, 3, 5)], {}),
        (ATTENTION, [(0, 3, 4), (0, 5, 4), (0, 5, 4)], {}),
    ],
)
def test_vectors_scalars_and_empty_arrays(name, shapes, kwargs):
    rng = random.Random(0)
    reference = plain_attention if name == ATTENTION else None
    compare(rng, name, *[draw(rng, shape) for shape in shapes], reference=reference, **kwargs)


def test_integers_keep_their_type():
    rng = random.Random(0)
    x, w, b = [(draw(rng, shape) * 50).to(torch.int16) for shape in [(3, 40), (5, 40), (5,)]]
    compare(rng, "linear", x, w, b, order=0)
    compare(rng, "embedding", torch.tensor([4, 0]), w, order=0, scale_grad_by_freq=True)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_of_extreme_values(name):
    rows = [[1e4, 1e4 - 1, -1e4], [0, -math.inf, 1], [-math.inf] * 3, [math.inf, 0, 1], [math.nan, 0, 1]]
    compare(random.Random(0), name, torch.tensor(rows), 1, order=0)


def test_softmax_converts_first_and_guesses_dim():
    x = torch.arange(6).reshape(2, 3)
    expected = F.softmax(x, 1, dtype=torch.float64)
    torch.testing.assert_close(ops.softmax(x, 1, dtype=torch.float64), expected)
    with pytest.warns(UserWarning, match="pass dim=1"):
        np.testing.assert_allclose(ops.softmax(x.numpy(), dtype=np.float64), expected, rtol=1e-14)


def test_half_types_keep_their_statistics_in_float32():
    rng = random.Random(0)
    x = (draw(rng, (2, 3000)) * 300 + 2000).half()  # the sum and the squares overflow float16
    compare(rng, "layer_norm", x, [3000])
    compare(rng, "layer_norm", torch.ones(1, 4).half(), [4], order=0, eps=1e-12)
    compare(rng, "log_softmax", torch.zeros(70_000).half(), 0, order=0)
    compare(rng, ATTENTION, x[:, :8], x[:, 8:16], x[:, 16:24], order=0)


def test_half_types_take_float32_parameters():
    rng = random.Random(0)
    x = draw(rng, (2, 4, 5), torch.float16)
    compare(rng, "group_norm", x, 2, draw(rng, (4,)), draw(rng, (4,)))
    compare(rng, ATTENTION, x, x, x, draw(rng, (4, 4)) * 1e6, order=0)


def test_byte_swapped_arrays():
    x = draw(random.Random(0), (2, 5))
    swapped = x.numpy().astype(">f4")
    np.testing.assert_allclose(ops.linear(swapped, x.numpy()), F.linear(x, x), rtol=1e-5)


def in_one_channel(module, x, *affine):
    """A row as the positions of one channel that is innermost in memory."""
    y = module.group_norm(x.contiguous()[:, :, None].transpose(1, 2), 1)[:, 0]
    return y * affine[0] + affine[1] if affine else y


NORMS = {
    "layer_norm": lambda module, x, *affine: module.layer_norm(x, x.shape[1:], *affine),
    "group_norm": lambda module, x, *affine: module.group_norm(x, 1, *affine),
    "channels last": in_one_channel,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("length", [7, 768])
def test_norms_of_constant_rows_are_zero(length, dtype):
    x = torch.tensor([1234.567, 7.7e9, -0.1, 1e-30, 3e38], dtype=dtype)[:, None].repeat(1, length)
    for norm in NORMS.values():
        assert not norm(ops, x).any()


@pytest.mark.parametrize("length", [768, 20_011])
def test_norms_keep_a_small_spread_around_a_large_mean(length):
    torch.manual_seed(length)
    means = torch.tensor([0, 1e3, -1e6, 1234.567, 0, 1e4, 0])[:, None]
    x = means + torch.tensor([1, 0.01, 0.05, 0, 1, 0.1, 1])[:, None] * torch.randn(7, length)
    x[4, 0], x[5, 0], x[6, length // 2] = 1e6, 0, -1e6  # outliers
    weight, bias, seed = torch.rand(length) + 0.5, torch.zeros(length), torch.randn(7, length)

    def results(norm, module, dtype):
        inputs = [value.to(dtype, copy=True).requires_grad_() for value in (x, weight, bias)]
        y = norm(module, *inputs)
        return [y.detach(), *torch.autograd.grad(y, inputs[:2], seed.to(dtype))]

    wanted = results(NORMS["layer_norm"], F, torch.float64)
    for norm in NORMS.values():
        for ours, exact in zip(results(norm, ops, torch.float32), wanted, strict=True):
            typical = exact.abs().median(dim=-1, keepdim=True).values  # so that an outlier hides no error
            assert ((ours - exact).abs() <= 1e-5 * (exact.abs() + typical)).all()


def test_group_norm_keeps_the_memory_format():
    x = draw(random.Random(0), (2, 4, 3, 5), channels_last=True)
    assert ops.group_norm(x, 2).stride() == x.stride()


@pytest.mark.parametrize("name", [name for name in NAMESAKES if inspect.isfunction(getattr(F, name, None))])
def test_parameters_are_pytorchs(name):
    """Further ones are keywords only."""
    theirs = inspect.signature(getattr(F, f"{name}_with_indices", getattr(F, name))).parameters.values()
    ours = [p for p in inspect.signature(getattr(ops, name)).parameters.values() if p.kind is not p.KEYWORD_ONLY]
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


def z(*shape):
    return torch.zeros(shape)


IDS = torch.tensor([0, 2])
QKV = (z(2, 3, 4), z(2, 5, 4), z(2, 5, 6))


@pytest.mark.parametrize(
    ("name", "args", "kwargs", "error", "text"),
    [
        ("linear", (z(2, 3), z(4, 5)), {}, "ShapeError", r"\(2, 3\) and \(4, 5\)"),
        ("linear", (z(), z(4, 1)), {}, "ShapeError", "in_features"),
        ("linear", (z(2, 3), z(1, 4, 3)), {}, "ShapeError", "out_features"),
        ("linear", (z(2, 3), z(4, 3), z(3)), {}, "ShapeError", "bias must broadcast"),
        ("linear", (z(2, 3), z(4, 3).double()), {}, "ArgumentError", "weight.*float64"),
        ("embedding", (IDS, z(2, 3)), {}, "BoundsError", "2"),
        ("embedding", (-IDS, z(3, 3)), {}, "BoundsError", "-2"),
        ("embedding", (IDS, z(2, 3)), {"scale_grad_by_freq": True}, "BoundsError", "2"),
        ("embedding", (IDS, z(3, 3)), {"padding_idx": 3}, "ShapeError", "padding_idx"),
        ("embedding", (IDS, z(3)), {}, "ShapeError", "weight"),
        ("embedding", (z(2), z(3, 3)), {}, "ArgumentError", "int32 or int64"),
        ("softmax", (z(2, 3), 2), {}, "ShapeError", "dim must be from -2 to 1"),
        ("softmax", (IDS, 0), {}, "ArgumentError", "int64"),
        ("log_softmax", (z(2), 0), {"dtype": torch.int32}, "ArgumentError", "dtype"),
        ("layer_norm", (z(2, 3), [2]), {}, "ShapeError", "normalized_shape"),
        ("layer_norm", (z(2, 3), 3), {}, "ShapeError", "normalized_shape"),
        ("layer_norm", (z(2, 3), []), {}, "ShapeError", "normalized_shape"),
        ("layer_norm", (z(2, 3), [3], z(1, 3)), {}, "ShapeError", "weight"),
        ("layer_norm", (z(2, 3), [3], None, z(3).double()), {}, "ArgumentError", "bias"),
        ("layer_norm", (z(2, 3), [3]), {"eps": None}, "ArgumentError", "eps"),
        ("group_norm", (z(2, 6), 4), {}, "ShapeError", "num_groups must divide"),
        ("group_norm", (z(2, 6), 0), {}, "ShapeError", "num_groups"),
        ("group_norm", (z(1, 6), 6), {}, "ShapeError", "more than 1 value"),
        ("group_norm", (z(6), 2), {}, "ShapeError", r"\(N, C, \*\)"),
        (ATTENTION, (z(4), z(4), z(4)), {}, "ShapeError", "at least 2"),
        (ATTENTION, (z(3, 4), z(5, 3), z(5, 4)), {}, "ShapeError", "last dimension"),
        (ATTENTION, (z(3, 4), z(5, 4), z(6, 4)), {}, "ShapeError", "same length"),
        (ATTENTION, (z(4, 3, 4), *QKV[1:]), {}, "ShapeError", "enable_gqa=True"),
        (ATTENTION, (z(3, 3, 4), *QKV[1:]), {"enable_gqa": True}, "ShapeError", "must divide"),
        (ATTENTION, (*QKV, z(5, 3)), {}, "ShapeError", "attn_mask"),
        (ATTENTION, (*QKV, z(3, 5).long()), {}, "ArgumentError", "attn_mask"),
    ],
)
def test_refusals(name, args, kwargs, error, text):
    assert_both_refuse(name, args, kwargs, error, text)


@pytest.mark.parametrize(
    ("name", "args", "option"),
    [
        ("embedding", (IDS, z(3, 3)), {"max_norm": 1.0}),
        ("embedding", (IDS, z(3, 3)), {"sparse": True}),
    ],
)
def test_an_unsupported_option_is_an_error(name, args, option):
    with pytest.raises(tcdsl.ArgumentError, match=next(iter(option))):
        getattr(ops, name)(*args, **option)


def test_a_softmax_of_rows_does_not_share_a_kernel_with_one_of_columns():
    for shape in (3, 5, 40), (4, 6, 50):
        ops.softmax(np.ones(shape, np.float32), 1)
    x = torch.randn(7, 33)
    with recording() as runs:
        np.testing.assert_allclose(ops.softmax(x.numpy(), 1), x.softmax(1), rtol=1e-5)
    assert [dict(run.call.signature.sizes)["B"] for run in runs.values()] == [1]
