"""A call of each operator of tcdsl.ops whose sizes follow one number, as a sentence's length or an image's side does.

case = CASES["conv2d"]
case.call(ops, *case.arguments(9))
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.testing import assert_close

import tcdsl
from tcdsl.driver.prepared import PreparedCall
from tcdsl.interop.pytorch import custom_op
from tcdsl.ops import formulas
from tcdsl.support import untraced
from tcdsl.support.lru import Lru
from tests.support.paths import ROOT

CACHE = 512


@dataclass(frozen=True)
class Case:
    arguments: Callable
    call: Callable  # takes `tcdsl.ops` or `torch.nn.functional`, then the arguments


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def image(n):
    return randn(2, 4, n, n + 3)


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def gradients_of(f):
    """The module that has `conv2d_input`."""
    return torch.nn.grad if f is torch.nn.functional else f


def attend(**options):
    return lambda f, *tensors: f.scaled_dot_product_attention(*tensors, **options)


def heads(n, shared=4):
    return [randn(2, 4, n, 8), randn(2, shared, n + 3, 8), randn(2, shared, n + 3, 8)]


def cached(n):
    return [randn(1, 4, 1, 8), *randn(2, 1, 4, CACHE, 8)[..., :n, :]]


def on_images(call):
    return Case(lambda n: [image(n)], call)


CASES = {
    "linear": Case(lambda n: [randn(2, n, 6), randn(5, 6), randn(5)], lambda f, *args: f.linear(*args)),
    "linear_rows_of_bias": Case(lambda n: [randn(n, 6), randn(5, 6), randn(n, 5)], lambda f, *args: f.linear(*args)),
    "embedding": Case(lambda n: [torch.randint(7, (2, n)), randn(7, 5)], lambda f, *args: f.embedding(*args, 3)),
    "embedding_by_frequency": Case(
        lambda n: [torch.randint(7, (n,)), randn(7, 5)], lambda f, *args: f.embedding(*args, scale_grad_by_freq=True)
    ),
    "layer_norm": Case(lambda n: [randn(2, n, 6), randn(6), randn(6)], lambda f, x, w, b: f.layer_norm(x, (6,), w, b)),
    "layer_norm_of_any_width": Case(lambda n: [randn(3, n + 2)], lambda f, x: f.layer_norm(x, x.shape[-1:])),
    "group_norm": Case(lambda n: [image(n), randn(4)], lambda f, x, w: f.group_norm(x, 2, w)),
    "group_norm_channels_last": Case(lambda n: [last(image(n))], lambda f, x: f.group_norm(x, 2)),
    "rms_norm": Case(lambda n: [randn(2, n, 6), randn(6)], lambda f, x, w: f.rms_norm(x, (6,), w)),
    "batch_norm": Case(lambda n: [image(n), randn(4)], lambda f, x, w: f.batch_norm(x, None, None, w, training=True)),
    "batch_norm_of_rows": Case(lambda n: [randn(n + 1, 5)], lambda f, x: f.batch_norm(x, None, None, training=True)),
    "cross_entropy": Case(lambda n: [randn(n, 7), torch.randint(7, (n,))], lambda f, *args: f.cross_entropy(*args)),
    "smoothed_pixels": Case(
        lambda n: [image(n), torch.randint(4, (2, n, n + 3))],
        lambda f, *args: f.cross_entropy(*args, reduction="none", label_smoothing=0.2),
    ),
    "linear_cross_entropy": Case(
        lambda n: [randn(n, 9), randn(7, 9), torch.randint(7, (n,))], lambda f, *args: f.linear_cross_entropy(*args)
    ),
    "softmax": on_images(lambda f, x: f.softmax(x, -1)),
    "log_softmax": on_images(lambda f, x: f.log_softmax(x, 2)),
    "attention": Case(heads, attend()),
    "causal_attention": Case(lambda n: list(randn(2, n, 3, 4, 8).permute(2, 0, 3, 1, 4)), attend(is_causal=True)),
    "grouped_heads": Case(lambda n: heads(n, 2), attend(enable_gqa=True)),
    "padding_mask": Case(lambda n: [*heads(n), randn(2, 1, 1, n + 3) > -1], attend()),
    "added_mask": Case(lambda n: [*heads(n), randn(n, n + 3)], attend()),
    "key_cache": Case(cached, attend()),
    "conv1d": Case(lambda n: [randn(2, 4, n), randn(3, 4, 3)], lambda f, *args: f.conv1d(*args, padding="same")),
    "conv2d": Case(lambda n: [image(n), randn(3, 4, 3, 3), randn(3)], lambda f, *args: f.conv2d(*args, padding=1)),
    "conv2d_batch": Case(lambda n: [randn(n, 4, 5, 5), randn(3, 4, 3, 3)], lambda f, *args: f.conv2d(*args)),
    "conv2d_strided": Case(
        lambda n: [last(image(n)), randn(6, 2, 3, 3)], lambda f, *args: f.conv2d(*args, stride=2, padding=1, groups=2)
    ),
    "conv3d": Case(lambda n: [randn(1, 2, 3, n, n), randn(3, 2, 2, 3, 3)], lambda f, *args: f.conv3d(*args, padding=1)),
    "conv_transpose2d": Case(
        lambda n: [image(n), randn(4, 3, 4, 4), randn(3)], lambda f, *args: f.conv_transpose2d(*args, 2, 1)
    ),
    "conv2d_input": Case(
        lambda n: [image(n), randn(4, 3, 3, 3)],
        lambda f, y, w: gradients_of(f).conv2d_input((2, 3, *y.shape[2:]), w, y, padding=1),
    ),
    "conv2d_weight": Case(
        lambda n: [image(n), image(n)], lambda f, x, y: gradients_of(f).conv2d_weight(x, (4, 4, 3, 3), y, padding=1)
    ),
    "avg_pool": on_images(lambda f, x: f.avg_pool2d(x, 3, 2, 1, count_include_pad=False)),
    "avg_pool_ceil": on_images(lambda f, x: f.avg_pool2d(x, 2, ceil_mode=True)),
    "max_pool": on_images(lambda f, x: f.max_pool2d(x, 3, 2, 1)),
    "adaptive_avg_pool": on_images(lambda f, x: f.adaptive_avg_pool2d(x, (3, 5))),
    "column_means": on_images(lambda f, x: f.adaptive_avg_pool2d(x, (1, None))),
    "row_maxima": on_images(lambda f, x: f.adaptive_max_pool2d(x, (None, 2))),
    "global_avg_pool": on_images(lambda f, x: f.adaptive_avg_pool2d(x, 1)),
    "adaptive_max_pool": on_images(lambda f, x: f.adaptive_max_pool2d(x, 3)),
}


def count_kernels(monkeypatch):
    """From now on, by the name of their def. The operators start afresh, with none."""
    counts, count = Counter(), PreparedCall.count_kernel

    def spy(call):
        before = call.origin.kernel_count
        count(call)
        counts[call.definition.name] += call.origin.kernel_count - before

    monkeypatch.setattr(PreparedCall, "count_kernel", spy)
    monkeypatch.setattr(custom_op, "_DESCRIBED", Lru(64))
    monkeypatch.setattr(untraced, "_names", {})
    monkeypatch.setattr(formulas, "library", lambda name: tcdsl.load(ROOT / "library" / f"{name}.tc"))
    return counts


def assert_same(ours, theirs, arguments):
    """Values, and the gradients for a random seed."""
    arguments = [x.detach().requires_grad_(x.is_floating_point()) for x in arguments]
    inputs = [x for x in arguments if x.requires_grad]
    found, expected = ours(*arguments), theirs(*arguments)
    assert_close(found, expected)
    seed = torch.randn_like(expected)
    assert_close(torch.autograd.grad(found, inputs, seed), torch.autograd.grad(expected, inputs, seed))
