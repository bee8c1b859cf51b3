"""Attention's dropout: the mask against the generator's oracle, values and gradients against PyTorch, and the seeds."""

import math
import random

import numpy as np
import pytest

import tcdsl
from tcdsl import Spec, ops
from tcdsl.ops.formulas import formula
from tests.support.sweeps import long
from tests.support.threefry import threefry

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.support.against_torch import compare, draw  # noqa: E402

attend = ops.scaled_dot_product_attention
RNG = random.Random(0)
QKV = [draw(RNG, (2, 3, 9, 4)) for _ in range(3)]


def plain(q, k, v, attn_mask=None, *, dropout_p, seed, is_causal=False, enable_gqa=False):
    (batch, heads, queries, features), keys = q.shape, k.shape[2]
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(features) + (0 if attn_mask is None else attn_mask)
    if is_causal:
        scores = scores.masked_fill(~torch.ones(queries, keys, dtype=torch.bool).tril(), -math.inf)
    words = threefry(divmod(seed % 2**64, 2**32)[::-1], (np.arange(scores.numel()), 0))[0]
    numbers = (words >> 8).reshape(batch, heads, keys, queries) / 2**24
    return (scores.softmax(-1) * torch.from_numpy(numbers < np.float32(1 - dropout_p)).mT / (1 - dropout_p)) @ v


def dropped(*tensors):
    return attend(*tensors, dropout_p=0.4)


def step(function):
    leaves = [x.clone().requires_grad_() for x in QKV]
    y = function(*leaves)
    return y, *torch.autograd.grad(y, leaves, QKV[0])


@pytest.mark.parametrize(
    "queries, keys, dtype, order, options",
    [
        (7, 5, "float32", 1, {"enable_gqa": True}),
        long(7, 5, "float64", 2, {"enable_gqa": True}),
        long(300, 300, "float32", 1, {"is_causal": True}),
        long(67, 531, "float32", 2, {}),
        long(130, 290, "bfloat16", 1, {}),
    ],
)
def test_values_and_gradients(queries, keys, dtype, order, options):
    rng, dtype, shared = random.Random(keys), getattr(torch, dtype), 2 if "enable_gqa" in options else 4
    q, k, v = (draw(rng, (2, *shape, 16), dtype) for shape in [(4, queries), (shared, keys), (shared, keys)])
    bias = None if "is_causal" in options else draw(rng, (queries, keys), dtype)
    options = {"dropout_p": 0.3, "seed": -(2**40) - 5, **options}
    compare(rng, "scaled_dot_product_attention", q, k, v, bias, order=order, reference=plain, **options)


def test_the_share_that_is_dropped():
    zeros, identity = torch.zeros(1, 4, 64, 8), torch.eye(64).expand(1, 4, 64, 64)
    torch.manual_seed(0)
    for p in (0.1, 0.75):
        weights = attend(zeros, zeros, identity, dropout_p=p)
        torch.testing.assert_close(weights.unique(), torch.tensor([0, 1 / 64 / (1 - p)]))
        assert (weights == 0).float().mean() == pytest.approx(p, abs=0.015)
    assert not attend(zeros, zeros, identity, dropout_p=1).any()


def test_each_call_has_a_new_mask_that_follows_manual_seed_and_needs_no_kernel():
    runs, function = [], formula("attention", "attention_dropout")
    dropped(*QKV)
    count = function.kernel_count
    for _ in range(2):
        torch.manual_seed(5)
        runs.append([(dropped(*QKV), *step(dropped)) for _ in range(5)])
    torch.testing.assert_close(runs[0], runs[1], rtol=0, atol=0)
    assert len({x.sum().item() for results in runs[0] for x in results}) == 25
    assert function.kernel_count <= count + 1  # a shape that keeps coming back may get one of its own


def test_no_dropout_draws_no_number():
    state = torch.get_rng_state()
    attend(*QKV)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("way", ["checkpoint", long("reentrant"), "compile", long("compiled checkpoint")])
def test_a_backward_pass_sees_the_mask_of_its_forward_pass(way):
    def saving_nothing(*tensors):
        return checkpoint(dropped, *tensors, use_reentrant=way == "reentrant")

    function = dropped if way == "compile" else saving_nothing
    if "compile" in way:
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    leaves, results = [x.clone().requires_grad_() for x in QKV], []
    torch.manual_seed(1)
    for _ in range(3):
        (y := function(*leaves)).backward(QKV[0])
        # The result is linear in V, with the weights that were kept.
        torch.testing.assert_close((y * QKV[0]).sum(), (leaves[2].grad * QKV[2]).sum(), rtol=1e-4, atol=1e-4)
        leaves[2].grad = None
        results.append(float(y.detach().sum()))
    assert len(set(results)) == 3


@pytest.mark.long
def test_vmap_follows_its_randomness():
    twice = [torch.stack([x, x]) for x in QKV]
    assert torch.equal(*torch.vmap(dropped, randomness="same")(*twice))
    assert not torch.equal(*torch.vmap(dropped, randomness="different")(*twice))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(dropped)(*twice)


def test_seeds_of_numpy_and_jax():
    arrays, expected = [x.numpy() for x in QKV], plain(*QKV, dropout_p=0.4, seed=7)
    for seed in 7, np.uint32(7), np.array(7, np.int16):
        np.testing.assert_allclose(attend(*arrays, dropout_p=0.4, seed=seed), expected, atol=1e-5)
    np.random.seed(0)
    first, second = dropped(*arrays), dropped(*arrays)
    np.random.seed(0)
    assert np.array_equal(first, dropped(*arrays)) and not np.array_equal(first, second)

    jax = pytest.importorskip("jax")
    traced = jax.jit(lambda seed, *arrays: attend(*arrays, dropout_p=0.4, seed=seed))
    np.testing.assert_allclose(traced(7, *arrays), expected, atol=1e-5)
    for seed in jax.random.bits(jax.random.key(0)), np.uint32(2**32 - 1):
        np.testing.assert_array_equal(traced(seed, *arrays), attend(*arrays, dropout_p=0.4, seed=seed))
    constant = jax.jit(lambda *arrays: attend(*arrays, dropout_p=0.4, seed=2**40))
    np.testing.assert_allclose(constant(*arrays), plain(*QKV, dropout_p=0.4, seed=2**40), atol=1e-5)
    with pytest.raises(tcdsl.ArgumentError, match="needs a seed"):
        jax.jit(lambda v: dropped(*arrays[:2], v))(arrays[2])
    with pytest.raises(tcdsl.ArgumentError, match=r"jax\.random\.bits"):
        traced(jax.random.key(0), *arrays)


@pytest.mark.parametrize(
    "options, error, text",
    [
        ({"dropout_p": -0.1}, "ShapeError", "dropout_p must be from 0 to 1"),
        ({"dropout_p": math.nan}, "ShapeError", "dropout_p must be from 0 to 1"),
        ({"dropout_p": "0.1"}, "ArgumentError", "dropout_p must be a number"),
        ({"dropout_p": 0.1, "seed": 0.5}, "ArgumentError", "seed must be an integer"),
        ({"dropout_p": 0.1, "seed": 2**63}, "ArgumentError", "seed must fit in int64"),
        ({"dropout_p": 0.1, "seed": torch.arange(2)}, "ShapeError", "seed must be one integer"),
    ],
)
def test_bad_options(options, error, text):
    with pytest.raises(getattr(tcdsl, error), match=text):
        attend(*QKV, **options)


def test_no_mask_and_no_scores_are_stored():
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        dropped(*[torch.zeros(1, 1, 512, 16, requires_grad=True) for _ in range(3)])
    assert max(sizes) == 512 * 16

    heads, keep, bias = Spec((1, 2, 8192, 64), "float32"), Spec((1,) * 4, "bool"), Spec((1,) * 4, "float32")
    gradient = tcdsl.grad(formula("attention", "attention_dropout"), wrt=("Q", "K", "V"))
    kernel = tcdsl.compile(gradient, heads, heads, heads, keep, bias, 0.125, 0.1, 7, d_O=heads)
    assert kernel.workspace_bytes < 2 * 8192 * 8192  # even a mask of bytes would take that
