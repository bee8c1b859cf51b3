"""Sampling images at the points of a grid, from library/grid_sample.tc.

grid_sample(images, grid, mode="bicubic", padding_mode="border", align_corners=False)
"""

from __future__ import annotations

import warnings

from tcdsl.ops import dtypes, options, views
from tcdsl.ops.autocast import autocast
from tcdsl.ops.formulas import formula, kind_for, operate
from tcdsl.ops.views import Array
from tcdsl.support.errors import ShapeError

_MODES = ("bilinear", "nearest", "bicubic")
_PADDINGS = ("zeros", "border", "reflection")
_FEW_CHANNELS = 7  # a kernel for any number has its lanes along them, and takes up to ten times as long


def grid_sample(
    input: Array, grid: Array, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Array:
    """Images (N, C, H, W) at the (x, y) of a grid (N, rows, columns, 2), as `torch.nn.functional.grid_sample`."""
    if align_corners is None:
        warnings.warn("grid_sample takes align_corners=False by default, as PyTorch does: pass it", stacklevel=2)
    return operate(
        _grid_sample, None, (input, grid), (mode, padding_mode, False if align_corners is None else align_corners)
    )


def _grid_sample(input: Array, grid: Array, mode: str, padding_mode: str, align_corners: bool) -> Array:
    x, points = views.as_array(input, "input"), views.as_array(grid, "grid")
    x, points = autocast("widest", *autocast("float32", x, points, only="cpu"), only="cuda")
    name = options.choice(mode, "mode", _MODES) + "_" + options.choice(padding_mode, "padding_mode", _PADDINGS)
    dtype = dtypes.require(x, "the input of grid_sample", dtypes.FLOATS)
    dtypes.require(points, "grid, like the input,", (dtype,))
    shape, places = tuple(x.shape), tuple(points.shape)
    if len(shape) != 4 or len(places) != 4 or places[0] != shape[0] or places[3] != 2:
        message = "grid_sample takes an input (N, C, H, W) and a grid (N, rows, columns, 2)"
        note = "only 2-D images are supported" if len(shape) == 5 else None
        raise ShapeError(f"{message}, but their shapes are {shape} and {places}", note=note)
    if 0 in shape[2:]:
        raise ShapeError(f"grid_sample needs images of at least one pixel, but the input's shape is {shape}")
    flat = points.reshape(shape[0], places[1] * places[2], 2)
    y = formula("grid_sample", name, kind=kind_for(shape[1], _FEW_CHANNELS))(
        x, flat, options.flag(align_corners, "align_corners")
    )
    return views.like(views.reshape_result(y, (*shape[:2], *places[1:3])), input)
