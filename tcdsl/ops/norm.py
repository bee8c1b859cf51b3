"""Layer, group and RMS normalisation, from library/norm.tc.

layer_norm(tokens, (768,), weight, bias)
group_norm(images, 32)
"""

from __future__ import annotations

import math
from typing import Any

from tcdsl.ops import dtypes, options, views
from tcdsl.ops.autocast import autocast
from tcdsl.ops.formulas import formula, operate
from tcdsl.ops.views import Array
from tcdsl.support.errors import ShapeError

_CHANNELS_LAST = (("Y", (0, 3, 1, 2)),)
_NEUTRAL = {"weight": 1, "bias": 0}


def layer_norm(
    input: Array, normalized_shape: Any, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    """Normalise over the last dimensions, as `torch.nn.functional.layer_norm`."""
    return operate(_layer_norm, _layer_outline, (input, weight, bias), (normalized_shape, eps))


def _layer_outline(x: tuple[int, ...], weight: Any, bias: Any, normalized_shape: Any, _: float) -> tuple[Any, Any]:
    rank = len(normalized_shape)
    return (x[-rank:], weight, bias), x[:-rank]


def _layer_norm(input: Array, weight: Array | None, bias: Array | None, normalized_shape: Any, eps: float) -> Array:
    x = views.as_array(input, "input")
    shape, grouped = _rows(x, normalized_shape)
    affine = {"weight": weight, "bias": bias}
    return views.like(_normalise("layer_norm", x, grouped, affine, shape, eps, False), input)


def rms_norm(input: Array, normalized_shape: Any, weight: Array | None = None, eps: float | None = None) -> Array:
    """Divide by the root mean square of the last dimensions, as `torch.nn.functional.rms_norm`."""
    return operate(_rms_norm, _rms_outline, (input, weight), (normalized_shape, eps))


def _rms_outline(x: tuple[int, ...], weight: Any, normalized_shape: Any, eps: float) -> tuple[Any, Any]:
    return _layer_outline(x, weight, None, normalized_shape, eps)


def _rms_norm(input: Array, weight: Array | None, normalized_shape: Any, eps: float | None) -> Array:
    x = views.as_array(input, "input")
    shape, grouped = _rows(x, normalized_shape)
    if weight is not None:  # PyTorch takes any float here
        found = dtypes.require(weight := views.as_array(weight, "weight"), "weight", dtypes.FLOATS)
        dtype = dtypes.require(x, "the input of rms_norm", dtypes.FLOATS)
        weight = weight if found == "float32" and dtype in dtypes.HALVES else dtypes.cast(weight, dtype)
    if eps is None:  # that of the type in which the squares are summed
        eps = 2.0**-52 if dtypes.name(x) == "float64" else 2.0**-23
    return views.like(_normalise("rms_norm", x, grouped, {"weight": weight}, shape, eps, False), input)


def _rows(x: Array, normalized_shape: Any) -> tuple[tuple[int, ...], tuple[int, int]]:
    """The shape of a row, and that of the input as a matrix."""
    listed = options.items(normalized_shape)
    if not listed:
        raise ShapeError(f"normalized_shape must be a flat sequence of integers, but is {normalized_shape!r}")
    shape = options.sizes(listed, "normalized_shape", len(listed))
    whole = tuple(x.shape)
    if whole[-len(shape) :] != shape:
        raise ShapeError(f"the input's shape must end in normalized_shape {shape}, but is {whole}")
    return shape, (math.prod(whole[: -len(shape)]), math.prod(shape))


def group_norm(
    input: Array, num_groups: int, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    """Normalise each group of a sample's channels, as `torch.nn.functional.group_norm`."""
    return operate(_group_norm, None, (input, weight, bias), (num_groups, eps))


def _group_norm(input: Array, weight: Array | None, bias: Array | None, num_groups: int, eps: float) -> Array:
    x = views.as_array(input, "input")
    shape = tuple(x.shape)
    if x.ndim < 2:
        raise ShapeError(f"group_norm takes an input (N, C, *), but its shape is {shape}")
    groups = options.integer(num_groups, "num_groups", least=1)
    if shape[1] % groups:
        raise ShapeError(f"num_groups must divide the channels, but is {groups} and the input's shape is {shape}")
    if math.prod(shape) == groups:
        message = f"group_norm needs more than 1 value in a group, but num_groups is {groups}"
        raise ShapeError(f"{message} and the input's shape is {shape}")
    grouped = (shape[0], groups, shape[1] // groups, math.prod(shape[2:]))
    channels_last = x.ndim > 2 and views.is_channels_last(x)
    affine = {"weight": weight, "bias": bias}
    return views.like(_normalise("group_norm", x, grouped, affine, shape[1:2], eps, channels_last), input)


def _normalise(
    operator: str,
    x: Array,
    grouped: tuple[int, ...],
    given: dict[str, Array | None],
    affine_shape: tuple[int, ...],
    eps: float,
    channels_last: bool,
) -> Array:
    x, *parameters = autocast("float32", x, *given.values(), only="cuda")
    dtype = dtypes.require(x, f"the input of {operator}", dtypes.FLOATS)
    # Half inputs may have float32 parameters, which is what the CPU's autocast leaves them with.
    allowed = (dtype, "float32") if dtype in dtypes.HALVES else (dtype,)
    viewed: dict[str, Array] = {}
    for name, value in zip(given, parameters, strict=True):
        if value is not None:
            parameter = views.as_array(value, name)
            allowed = (dtypes.require(parameter, name, allowed),)
            if tuple(parameter.shape) != affine_shape:
                message = f"{name} must have the shape {affine_shape}, but has {tuple(parameter.shape)}"
                raise ShapeError(message, note=f"the input's shape is {tuple(x.shape)}")
            viewed[name] = parameter.reshape(*grouped[1:3])
    common = allowed[0]
    affine = [viewed[n] if n in viewed else dtypes.filled(x, grouped[1:3], _NEUTRAL[n], common) for n in given]
    function = formula("norm", "spread_group_norm", _CHANNELS_LAST) if channels_last else formula("norm", operator)
    widened = x if common == dtype else dtypes.cast(x, common)
    y = views.reshape_result(function(widened.reshape(*grouped), *affine, options.real(eps, "eps")), x.shape)
    return y if common == dtype else dtypes.cast(y, dtype)
