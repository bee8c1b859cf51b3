"""The convolutions of tcdsl.ops: interface, refusals, memory, and PyTorch's transforms."""

import inspect
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tcdsl
from tcdsl import ops


def arrays(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape) for shape in shapes]


def tensors(*shapes, dtype=torch.float64):
    return [torch.from_numpy(x).to(dtype).requires_grad_() for x in arrays(*shapes)]


SHAPES = (2, 4, 6, 5), (6, 2, 3, 3), (6,)
OPTIONS = {"stride": 2, "padding": 1, "groups": 2}
I, W, B, D_O = arrays(*SHAPES, (2, 6, 3, 3))


@pytest.mark.parametrize("name", [f"conv{rank}d_{part}" for rank in (1, 2, 3) for part in ("input", "weight")])
def test_signatures_are_pytorchs(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (ops, torch.nn.grad))
    assert [(p.name, p.default) for p in ours] == [*((p.name, p.default) for p in theirs), ("channels_last", False)]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_options_by_position(rank):
    x, w, b = tensors((1, 3, *[6] * rank), (3, 1, *[2] * rank), (3,))
    for name, options in [(f"conv{rank}d", (4, 1, 2, 3)), (f"conv_transpose{rank}d", (4, 0, 1, 3, 2))]:
        assert_close(getattr(ops, name)(x, w, b, *options), getattr(F, name)(x, w, b, *options))


@pytest.mark.parametrize("stride", [[2], (2, 2), np.int64(2), np.array([2, 2]), torch.tensor(2), torch.Size([2, 2])])
def test_ways_to_write_an_option(stride):
    expected = F.conv2d(*map(torch.from_numpy, (I, W, B)), **OPTIONS)
    np.testing.assert_allclose(ops.conv2d(I, W, B, stride, 1, groups=2), expected)


def test_same_puts_the_odd_cell_after():
    x, w = np.arange(1, 7).reshape(1, 6, 1), np.array([100, 10, 1]).reshape(3, 1, 1)
    assert ops.conv1d(x, w, stride=2, padding="same", channels_last=True).ravel().tolist() == [123, 345, 560]
    assert ops.conv1d(x, w, stride=2, padding=[(1, 0)], channels_last=True).ravel().tolist() == [12, 234, 456]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stride": 0}, "stride must be at least 1"),
        ({"stride": 2.0}, "stride must be made of integers"),
        ({"stride": (2, 2.0)}, "stride must be made of integers"),
        ({"stride": (2, 2, 2)}, "stride must have one value"),
        ({"stride": 2**70}, "stride must be at most"),
        ({"padding": True}, "padding must be made of integers"),
        ({"padding": ((1, -1), 1)}, "padding must be at least 0"),
        ({"padding": ((1, 1, 1), 1)}, r"\(before, after\) pair"),
        ({"padding": "SAME"}, 'padding must be "same"'),
        ({"dilation": 4}, "the kernel spans 9 cells"),
        ({"groups": 4}, "multiple of groups=4"),
        ({"groups": 1}, "weight takes 2 channels, but input has 4"),
        ({"channels_last": 0}, "channels_last must be True or False"),
    ],
)
def test_bad_options_are_named_with_the_shapes(options, words):
    ops.conv2d(I, W, B, **OPTIONS)  # options that compare equal to remembered ones are still checked
    with pytest.raises(tcdsl.ShapeError, match=words) as caught:
        ops.conv2d(I, W, B, **{**OPTIONS, **options})
    assert str(I.shape) in str(caught.value) and str(W.shape) in str(caught.value)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stride": 2, "output_padding": 2}, "output_padding must be below"),
        ({"stride": 2, "output_padding": 1, "padding": "same"}, "output_padding must be 0"),
        ({"padding": 3}, "leaves nothing"),
    ],
)
def test_bad_transposed_options(options, words):
    with pytest.raises(tcdsl.ShapeError, match=words):
        ops.conv_transpose2d(D_O, W, **options)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda size: size[0],
        lambda size: None,
        lambda size: "2465",
        lambda size: np.array(size[0]),
        lambda size: np.reshape(size, (2, 2)),
        lambda size: torch.tensor(size)[:, None],
        lambda size: np.array(size, float),
        lambda size: size[1:],
        lambda size: (*size, 1),
        lambda size: (-size[0], *size[1:]),
        lambda size: (*size[:3], size[3] + 2),
    ],
)
def test_bad_size_arguments(spoil):
    with pytest.raises(tcdsl.ShapeError, match="input_size"):
        ops.conv2d_input(spoil(I.shape), W, D_O, **OPTIONS)
    with pytest.raises(tcdsl.ShapeError, match="weight_size"):
        ops.conv2d_weight(I, spoil(W.shape), D_O, **OPTIONS)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ((I, W.astype("float32")), "input is float64, but weight is float32"),
        ((I, W, B.astype("int32")), "input is float64, but bias is int32"),
        ((I, None), "weight must be an array"),
        ((I > 0, W > 0), "integer, floating or complex type"),
        ((np.ma.masked_less(I, 0), W), "masked"),
    ],
)
def test_bad_arrays(given, words):
    with pytest.raises(tcdsl.ArgumentError, match=words):
        ops.conv2d(*given, **OPTIONS)


def test_no_channels():
    found = ops.conv2d(I[:, :0], W[:, :0], B)
    np.testing.assert_array_equal(found, np.broadcast_to(B[:, None, None], (2, 6, 4, 3)))
    with pytest.raises(tcdsl.ShapeError, match="no output channels"):
        ops.conv_transpose2d(D_O, W[:, :0])


def test_any_strides():
    x = I[::-1, :, ::2, ::-1]
    w = np.broadcast_to(W[:1], W.shape)
    expected = F.conv2d(torch.from_numpy(x.copy()), torch.from_numpy(w.copy()), **OPTIONS)
    np.testing.assert_allclose(ops.conv2d(x, w, **OPTIONS), expected)


def test_other_dlpack_arrays():
    class Foreign:
        def __init__(self, array):
            self.array, self.__dlpack__, self.__dlpack_device__ = array, array.__dlpack__, array.__dlpack_device__

        def __array_namespace__(self):
            return self

        def asarray(self, array, device):
            return Foreign(array)

    found = ops.conv2d(*map(Foreign, (I, W, B)), **OPTIONS)
    np.testing.assert_allclose(found.array, F.conv2d(*map(torch.from_numpy, (I, W, B)), **OPTIONS))


def test_only_results_are_allocated():
    x, w, d_O = arrays((4, 64, 64, 8), (3, 3, 4, 2), (4, 16, 16, 2))
    options = {"stride": 4, "padding": "same", "groups": 2, "channels_last": True}
    for call in [
        lambda: ops.conv2d(x, w, **options),
        lambda: ops.conv2d_input(x.shape, w, d_O, **options),
        lambda: ops.conv2d_weight(x, w.shape, d_O, **options),
    ]:
        call()
        tracemalloc.start()
        try:
            assert call().nbytes + x.nbytes / 8 > tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last])
def test_memory_format_where_sizes_of_1_hide_it(channels, size, format):
    x, w = torch.empty(2, channels, size, size, memory_format=format).normal_(), torch.randn(3, channels, 1, 1)
    assert ops.conv2d(x, w, padding=1).stride() == F.conv2d(x, w, padding=1).stride()


def test_gradient_functions_are_differentiable():
    x, w, d_O = tensors(I.shape, W.shape, D_O.shape)

    def results(module):
        d_I = module.conv2d_input(x.shape, w, d_O, **OPTIONS)
        d_W = module.conv2d_weight(x, w.shape, d_O, **OPTIONS)
        return d_I, d_W, torch.autograd.grad(d_I.sin().sum() + d_W.sin().sum(), (x, w, d_O))

    assert_close(results(ops), results(torch.nn.grad))


def loss(module):
    def run(x, w, b):
        y = module.conv2d(x, w, b, **OPTIONS).relu_()
        return module.conv_transpose2d(y, w, output_padding=(1, 0), **OPTIONS).sin().sum()

    return run


def test_func_grad_and_vmap():
    x, w, b = tensors((3, *I.shape), W.shape, B.shape)
    ours, theirs = (torch.vmap(torch.func.grad(loss(m), (0, 1, 2)), (0, None, None))(x, w, b) for m in (ops, F))
    assert_close(ours, theirs)


def test_autocast():
    x, w, b = tensors(*SHAPES, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        found, dtype = ops.conv2d(x, w, b, **OPTIONS), F.conv2d(x, w, b, **OPTIONS).dtype
    assert_close(found, F.conv2d(*(t.to(dtype).double() for t in (x, w, b)), **OPTIONS).to(dtype))
    assert torch.autograd.grad(found.sum(), w)[0].dtype == torch.float32


def step(x, w, b, forward=ops, backward=ops):
    y = forward.conv2d(x, w, b, stride=2, padding=1, groups=2).relu_()
    z = forward.conv_transpose2d(y, w, stride=(2, 1), groups=2)
    return z.sin().sum() + backward.conv2d_input(x.shape, w, y, 2, 1, groups=2).sin().sum()


def test_torch_compile():
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for shape in [(2, 4, 6, 5), (3, 4, 8, 7)]:  # the second makes the sizes symbolic
        x, w, b = tensors(shape, *SHAPES[1:])
        inputs = x.to(memory_format=torch.channels_last), w, b
        results = compiled(*inputs), step(*inputs, F, torch.nn.grad)
        assert_close(*[(r, torch.autograd.grad(r, inputs)) for r in results])
