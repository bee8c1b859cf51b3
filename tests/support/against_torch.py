"""Comparing an operator of tcdsl.ops with its namesake in torch.nn.functional.

TCDSL_SWEEP=10 makes each seeded sweep ten times as long.
"""

import os
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tcdsl
from tcdsl import ops

# Against float64 results, relative to the largest element: a few roundings in each type.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}
DTYPES = [torch.float64, torch.float32, torch.float32, torch.float16, torch.bfloat16]


def seeds(count):
    return range(count * int(os.environ.get("TCDSL_SWEEP", "1")))


def draw(rng, shape, dtype=torch.float32, channels_last=False):
    x = torch.randn(tuple(shape), dtype=torch.float64, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    x = x.to(dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def to_numpy(x):
    if not isinstance(x, torch.Tensor):
        return x
    return x.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if x.dtype == torch.bfloat16 else x.numpy()


def is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def assert_near(found, expected, dtype, least=1.0):
    assert found.shape == expected.shape
    if not expected.is_floating_point():
        assert found.dtype == expected.dtype
        assert torch.equal(found, expected)
        return
    scale = max([least, *expected[expected.isfinite()].abs().tolist()])
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=TOLERANCE[dtype] * scale, equal_nan=True)


def derivatives(y, inputs, directions):
    """The gradients along each direction in turn."""
    for direction in directions:
        loss = sum((part * seed.to(part.dtype)).sum() for part, seed in zip(y, direction, strict=True))
        y = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
        yield y


def compare(rng, name, *args, order=1, reference=None, **kwargs):
    """Values on tensors and on NumPy arrays, and gradients up to `order`, against PyTorch in float64."""
    ours = [x.detach().requires_grad_(order > 0) if is_float(x) else x for x in args]
    theirs = [x.detach().double().requires_grad_(order > 0) if is_float(x) else x for x in args]
    expected = (reference or getattr(F, name))(*theirs, **kwargs)
    found = getattr(ops, name)(*ours, **kwargs)
    plain = getattr(ops, name)(*map(to_numpy, args), **kwargs)
    expected, found, plain = [x if isinstance(x, tuple) else (x,) for x in (expected, found, plain)]
    dtype = next((x.dtype for x in args if is_float(x)), None)
    assert dtype in (None, found[0].dtype)
    for tensor, array, wanted in zip(found, plain, expected, strict=True):
        assert_near(tensor.detach(), wanted.detach(), dtype)
        assert isinstance(array, np.ndarray)
        assert array.dtype == to_numpy(tensor.detach()).dtype
        assert_near(torch.from_numpy(array.astype(float) if is_float(tensor) else array), wanted.detach(), dtype)
    if order:
        ours, theirs = [x for x in ours if is_float(x)], [x for x in theirs if is_float(x)]
        directions = [[draw(rng, found[0].shape, dtype)], [draw(rng, x.shape, dtype) for x in ours]][:order]
        # The square makes the seed of a linear operator depend on its input, so that it has a second gradient.
        found_all = derivatives([found[0] ** order], ours, directions)
        expected_all = derivatives([expected[0] ** order], theirs, directions)
        for gradients, wanted_gradients in zip(found_all, expected_all, strict=True):
            for gradient, wanted in zip(gradients, wanted_gradients, strict=True):
                assert_near(gradient.detach(), wanted.detach(), dtype)
    return found[0]


def order_for(rng, dtype):
    return 2 if dtype in (torch.float32, torch.float64) and rng.random() < 0.5 else 1


def torch_refuses(name, *args, **kwargs):
    try:
        with warnings.catch_warnings(action="ignore"):
            getattr(F, name)(*args, **kwargs)
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError, ZeroDivisionError):
        return True
    return False


def assert_both_refuse(name, args, kwargs, error, text):
    assert torch_refuses(name, *args, **kwargs)
    for given in (args, [to_numpy(x) for x in args]):
        with pytest.raises(getattr(tcdsl, error), match=text):
            getattr(ops, name)(*given, **kwargs)
