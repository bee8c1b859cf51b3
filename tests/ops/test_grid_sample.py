"""grid_sample against PyTorch's."""

import itertools
import math
import random

import numpy as np
import pytest

import tcdsl
from tcdsl import ops
from tests.support.sweeps import long, sweep

torch = pytest.importorskip("torch")

from tests.support.against_torch import DTYPES, assert_both_refuse, compare, draw, seeds  # noqa: E402

F = torch.nn.functional
KINDS = list(itertools.product(["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"]))


def sixteenths(rng, shape, dtype):
    """Points that no type rounds, so that all agree on the nearest pixel. Many lie on a centre, an edge or a tie."""
    return (draw(rng, shape, torch.float64).clamp(-7, 7) * 16).round().div(16).to(dtype)


@pytest.mark.parametrize("seed", sweep(seeds(45), quick=[1]))
def test_against_pytorch(seed):
    rng, dtype = random.Random(seed), DTYPES[seed % len(DTYPES)]
    N, C, H, W = rng.choice([1, 3]), rng.choice([1, 3, 20]), rng.choice([1, 2, 5, 16]), rng.choice([1, 2, 3, 9])
    x = draw(rng, (N, C, H, W), dtype, channels_last=rng.random() < 0.3)
    grid = sixteenths(rng, (N, 2, rng.choice([1, 4, 30]), rng.choice([7, 23])), dtype).permute(0, 2, 3, 1)
    for aligned in False, True:
        compare(rng, "grid_sample", x, grid if seed % 2 else grid.contiguous(), *KINDS[seed % len(KINDS)], aligned)


@pytest.mark.parametrize("kind", [long(kind) for kind in KINDS])
def test_second_and_forward_derivatives(kind):
    rng = random.Random(0)
    x, grid = (draw(rng, shape, torch.float64).requires_grad_() for shape in [(1, 2, 3, 4), (1, 2, 3, 2)])

    def sample(x, grid):
        return ops.grid_sample(x, grid, *kind, align_corners=False)

    assert torch.autograd.gradcheck(sample, (x, grid), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(sample, (x, grid), fast_mode=True)


@pytest.mark.parametrize("mode, padding", sweep(KINDS, quick=[("bilinear", "zeros")]))
def test_points_and_pixels_that_are_not_finite(mode, padding):
    far = [math.nan, math.inf, -math.inf, 2.0**100, -(2.0**100), 2.0**33, -(2.0**31), 1000.25, -3, 1.75]
    grid = torch.tensor([[[[x, 0.125] for x in far], [[-0.25, y] for y in far]]])
    x = draw(random.Random(0), (1, 2, 6, 8))
    spoilt = x.clone()
    spoilt[0, 1, [0, 3, 3], [0, 1, 7]] = math.nan
    near = torch.linspace(-2.5, 2.5, 40).view(grid.shape)
    for image, points in (x, grid), (spoilt, near), (spoilt, near.flip(3)):
        found, expected = (f.grid_sample(image, points, mode, padding, False) for f in (ops, F))
        torch.testing.assert_close(found, expected, equal_nan=True)
    if padding == "zeros":  # with the others, PyTorch's backward pass crashes at a NaN
        x.requires_grad_()
        found, expected = (torch.autograd.grad(f.grid_sample(x, grid, mode, padding, False).sum(), x) for f in (ops, F))
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("aligned", [False, long(True)])
def test_a_cubic_keeps_all_its_weight_at_far_reflections(aligned):
    grid = torch.zeros(1, 1, 2000, 2)
    grid[..., 0] = 2 ** torch.linspace(10, 60, 2000) * torch.tensor([1, -1]).repeat(1000)
    found = ops.grid_sample(torch.ones(1, 1, 1, 7), grid, "bicubic", "reflection", aligned)
    torch.testing.assert_close(found, torch.ones_like(found))


@pytest.mark.long
def test_empty_arrays():
    for shape, places in ((0, 2, 3, 3), (0, 2, 2, 2)), ((1, 0, 3, 3), (1, 2, 2, 2)), ((1, 2, 3, 3), (1, 0, 2, 2)):
        compare(random.Random(0), "grid_sample", torch.ones(shape), torch.ones(places), align_corners=True)


X, GRID = torch.ones(2, 3, 4, 5), torch.zeros(2, 3, 3, 2)


@pytest.mark.parametrize(
    "args, error, text",
    [
        ((X[0], GRID), "ShapeError", r"an input \(N, C, H, W\)"),
        ((X, GRID[:1]), "ShapeError", r"\(2, 3, 4, 5\) and \(1, 3, 3, 2\)"),
        ((X, GRID[..., :1]), "ShapeError", r"a grid \(N, rows, columns, 2\)"),
        ((X[:, :, :0], GRID), "ShapeError", "at least one pixel"),
        ((X, GRID.double()), "ArgumentError", "grid, like the input, must be float32"),
        ((X.long(), GRID.long()), "ArgumentError", "must be float16"),
        ((X, GRID, "linear"), "ArgumentError", "mode must be 'bilinear', 'nearest' or 'bicubic'"),
        ((X, GRID, "nearest", "wrap"), "ArgumentError", "padding_mode must be 'zeros', 'border' or 'reflection'"),
    ],
)
def test_errors(args, error, text):
    assert_both_refuse("grid_sample", args, {"align_corners": True}, error, text)


def test_volumes_are_refused_and_the_default_warns():
    with pytest.warns(UserWarning, match="align_corners=False"), pytest.raises(tcdsl.ShapeError, match="only 2-D"):
        ops.grid_sample(np.ones((1, 1, 2, 2, 2)), np.ones((1, 1, 1, 1, 3)))
