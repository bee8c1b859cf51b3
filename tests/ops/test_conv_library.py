"""library/conv.tc and its derived gradients against PyTorch, on shapes that no tile divides."""

import itertools

import numpy as np
import pytest
import torch

import tcdsl
from tests.support.paths import ROOT
from tests.support.sweeps import crossed, sweep

# Of the largest element. PyTorch computes in float64, so the error is ours alone.
TOLERANCES = {"float32": 1e-5, "float64": 1e-13}
CONV = tcdsl.library("conv")
GUARDS = tcdsl.load(ROOT / "tests" / "cases" / "border_guards.tc")


def random_array(shape, dtype, seed):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def with_torch(I, W, stride=1, pad=0, dilation=1):
    """A random seed d_O, and the O, d_I and d_W that go with it."""
    inputs = [torch.tensor(array.copy(), dtype=torch.float64, requires_grad=True) for array in (I, W)]
    O = getattr(torch.nn.functional, f"conv{I.ndim - 2}d")(*inputs, None, stride, pad, dilation)
    d_O = random_array(O.shape, I.dtype, seed=2)
    d_I, d_W = torch.autograd.grad(O, inputs, torch.tensor(d_O, dtype=torch.float64))
    return d_O, O.detach().numpy(), d_I.numpy(), d_W.numpy()


def run(function, target, *arrays, **keywords):
    kernel = tcdsl.compile(function, *arrays, target=target, **keywords)
    return kernel(*arrays, **{name: x for name, x in keywords.items() if isinstance(x, np.ndarray)})


def assert_close(result, expected, dtype):
    assert (result.dtype, result.shape) == (dtype, expected.shape)
    np.testing.assert_allclose(result, expected, rtol=0, atol=TOLERANCES[dtype] * np.abs(expected).max())


def check(target, input, weight, stride=1, pad=0, dilation=1, dtype="float32", layout=np.asarray):
    options = {"stride": stride, "pad": pad, "dilation": dilation}
    I, W = random_array(input, dtype, seed=0), random_array(weight, dtype, seed=1)
    d_O, O, d_I, d_W = with_torch(I, W, **options)
    I, W, d_O = map(layout, (I, W, d_O))
    conv = CONV[f"conv{I.ndim - 2}d"]
    assert_close(run(conv, target, I, W, **options), O, dtype)
    for name, expected in [("I", d_I), ("W", d_W)]:
        backward = tcdsl.grad(conv, wrt=(name,))
        assert_close(run(backward, target, I, W, d_O=d_O, **options), expected, dtype)


def channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def reversed_in_memory(array):
    return np.flip(np.flip(array).copy())


def with_gaps(array):
    """The same values as a slice of a larger array, whose NaNs show up any stray read."""
    larger = np.full([2 * size + 1 for size in array.shape], np.nan, array.dtype)
    view = larger[(slice(1, None, 2),) * array.ndim]
    view[...] = array
    return view


def cropped(array):
    """As with_gaps, but rows stay dense."""
    view = np.pad(array, 1, constant_values=np.nan)
    return view[(slice(1, -1),) * array.ndim]


# input, weight, stride, padding, dilation
SMALL = {
    "1d": ((2, 3, 19), (5, 3, 4), 1, 2, 1),
    "1d stride beyond the filter": ((2, 3, 23), (2, 3, 2), 4, 0, 1),
    "1d stride and dilation coprime": ((1, 2, 37), (3, 2, 4), 3, 2, 2),
    "1d stride and dilation with a common factor": ((1, 2, 41), (3, 2, 3), 4, 3, 6),
    "1d padding beyond the filter": ((2, 2, 5), (3, 2, 2), 1, 4, 1),
    "1d filter beyond the input": ((2, 2, 3), (3, 2, 7), 1, 3, 1),
    "2d unpadded": ((2, 3, 7, 9), (4, 3, 3, 2), 1, 0, 1),
    "2d padded": ((2, 3, 7, 9), (5, 3, 3, 3), 1, 1, 1),
    "2d stride that leaves a remainder": ((2, 3, 8, 11), (5, 3, 3, 3), 2, 1, 1),
    "2d dilated": ((1, 3, 9, 7), (2, 3, 3, 3), 1, 2, 2),
    "2d strided and dilated": ((1, 2, 11, 13), (3, 2, 2, 3), 2, 3, 2),
    "2d pointwise": ((2, 5, 3, 7), (7, 5, 1, 1), 1, 0, 1),
    "2d pointwise, strided and padded": ((2, 5, 6, 7), (3, 5, 1, 1), 2, 1, 1),
    "2d one output pixel": ((3, 2, 4, 5), (3, 2, 4, 5), 1, 0, 1),
    "2d all ones": ((1, 1, 1, 1), (1, 1, 1, 1), 1, 0, 1),
    "3d padded": ((1, 2, 4, 5, 7), (3, 2, 3, 3, 3), 1, 1, 1),
    "3d strided": ((2, 2, 5, 6, 7), (3, 2, 2, 3, 3), 2, 1, 1),
    "3d dilated": ((1, 2, 5, 4, 7), (2, 2, 2, 1, 3), 1, 1, 2),
}

# Large enough for whole tiles, cache blocks and threads, and so too slow for the reference interpreter.
LARGE = {
    "1d": ((3, 40, 1961), (72, 40, 5), 1, 2, 1),
    "2d padded": ((2, 72, 37, 53), (88, 72, 3, 3), 1, 1, 1),
    "2d strided": ((2, 88, 37, 53), (72, 88, 3, 3), 2, 1, 1),
    "2d dilated": ((2, 24, 37, 53), (40, 24, 3, 3), 1, 2, 2),
    "2d pointwise": ((3, 88, 37, 53), (72, 88, 1, 1), 1, 0, 1),
    "2d deep": ((3, 300, 7, 5), (270, 300, 3, 3), 1, 1, 1),
    "2d stem": ((2, 3, 75, 61), (40, 3, 7, 7), 2, 3, 1),
    "3d": ((2, 20, 7, 11, 19), (36, 20, 3, 3, 3), 1, 1, 1),
}

COMPILED = ["cpu", "cpu:haswell"]


def on_targets(names, cases):
    """Each case is a target followed by the values of `names`."""
    return pytest.mark.parametrize(["target", *names], cases, indirect=["target"])


@on_targets(["name"], crossed(["cpu:haswell", "cpu"], SMALL))
def test_small_shapes(target, name):
    check(target, *SMALL[name])


@pytest.mark.parametrize("name", SMALL)
def test_small_shapes_on_the_reference(name):
    check("reference", *SMALL[name])


@on_targets(["name"], crossed([*COMPILED, "reference"], ["2d padded", "1d stride and dilation coprime", "3d strided"]))
def test_small_shapes_in_float64(target, name):
    check(target, *SMALL[name], dtype="float64")


@on_targets(
    ["name"],
    sweep(
        itertools.product(COMPILED, LARGE),
        quick=[("cpu:haswell", "1d"), ("cpu", "2d strided"), ("cpu", "2d pointwise"), ("cpu:haswell", "2d deep")],
    ),
)
def test_large_shapes(target, name):
    check(target, *LARGE[name])


@pytest.mark.parametrize("name", ["2d padded", "2d strided"])
@pytest.mark.parametrize(("dtype", "layout"), [("float64", np.asarray), ("float32", channels_last)])
@pytest.mark.long
def test_large_shapes_in_other_forms(name, dtype, layout):
    check("cpu", *LARGE[name], dtype=dtype, layout=layout)


@pytest.mark.parametrize("target", COMPILED, indirect=True)
@pytest.mark.parametrize(
    ("inputs", "outputs"), sweep([(1, 33), (7, 9), (8, 16), (15, 17), (17, 15), (31, 1), (33, 65)], quick=[(7, 9)])
)
def test_channel_counts_around_the_vector_width(target, inputs, outputs):
    check(target, (2, inputs, 9, 17), (outputs, inputs, 3, 3), pad=1)


@on_targets(
    ["layout"],
    crossed([*COMPILED, "reference"], [channels_last, reversed_in_memory, np.asfortranarray, with_gaps, cropped]),
)
def test_layouts(target, layout):
    check(target, (2, 5, 6, 9), (17, 5, 3, 2), stride=2, pad=1, layout=layout)


def test_broadcast_seed(target):
    """The gradient of a sum arrives as one number with zero strides."""
    I, W = random_array((2, 3, 6, 7), "float32", seed=0), random_array((5, 3, 3, 3), "float32", seed=1)
    d_O = np.broadcast_to(np.float32(0.7), (2, 5, 6, 7))
    tensors = [torch.tensor(array.copy(), dtype=torch.float64) for array in (I, W, d_O)]
    d_I, d_W = run(tcdsl.grad(CONV.conv2d), target, I, W, d_O=d_O, pad=1)
    assert_close(d_I, torch.nn.grad.conv2d_input(I.shape, *tensors[1:], padding=1).numpy(), "float32")
    assert_close(d_W, torch.nn.grad.conv2d_weight(tensors[0], W.shape, tensors[2], padding=1).numpy(), "float32")


def check_border_guards(target, input, weight):
    I, F = random_array(input, "float32", seed=0), random_array(weight, "float32", seed=1)
    d_O, O, *expected = with_torch(I, F)
    assert_close(run(GUARDS.conv, target, I, F), O, "float32")
    handwritten = run(GUARDS.conv_backward, target, I, F, d_O)
    derived = run(tcdsl.grad(GUARDS.conv), target, I, F, d_O)
    for by_hand, by_compiler, right in zip(handwritten, derived, expected, strict=True):
        assert_close(by_hand, by_compiler, "float32")
        assert_close(by_hand, right, "float32")
        assert_close(by_compiler, right, "float32")


@pytest.mark.parametrize(("input", "weight"), [((2, 3, 7, 9), (5, 3, 3, 2)), ((1, 2, 4, 5), (3, 2, 4, 5))])
def test_border_guards(target, input, weight):
    check_border_guards(target, input, weight)


@pytest.mark.long
@pytest.mark.parametrize("target", COMPILED, indirect=True)
def test_border_guards_on_a_large_shape(target):
    check_border_guards(target, (2, 40, 37, 53), (72, 40, 3, 3))
