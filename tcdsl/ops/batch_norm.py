"""Batch normalisation, from library/norm.tc.

batch_norm(images, running_mean, running_var, weight, bias, training=True)
"""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from tcdsl.api import kinds
from tcdsl.ops import dtypes, options, views
from tcdsl.ops.formulas import formula, operate
from tcdsl.ops.views import Array
from tcdsl.support.errors import ArgumentError, ShapeError

_CHANNELS_LAST = (("Y", (0, 2, 1)),)
_NEUTRAL = {"running_mean": 0, "running_var": 1, "weight": 1, "bias": 0}


def batch_norm(
    input: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    return_statistics: bool = False,
) -> Any:
    """Normalise each channel over the batch and the positions, as `torch.nn.functional.batch_norm`.

    Training updates `running_mean` and `running_var` in place. With `return_statistics` they are left as they are, and
    the result is followed by their new values.
    """
    arrays = input, running_mean, running_var, weight, bias
    returns = return_statistics is not False and options.flag(return_statistics, "return_statistics")
    if returns and running_mean is None:
        raise ArgumentError("return_statistics needs a running_mean and a running_var, but running_mean is None")
    results = operate(_batch_norm, None, arrays, (training, momentum, eps))
    if not training:
        return (results, running_mean, running_var) if returns else results
    y, mean, variance = results
    if returns:
        dtype = dtypes.name(views.as_array(running_mean, "running_mean"))
        return y, views.like(dtypes.cast(mean, dtype), input), views.like(dtypes.cast(variance, dtype), input)
    if running_mean is not None:
        _update(running_mean, running_var, mean, variance)
    return y


def _batch_norm(
    input: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None,
    bias: Array | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """In training, the new statistics too."""
    x = views.as_array(input, "input")
    dtype, shape = dtypes.require(x, "the input of batch_norm", dtypes.FLOATS), tuple(x.shape)
    training, momentum, eps = (
        options.flag(training, "training"),
        options.real(momentum, "momentum"),
        options.real(eps, "eps"),
    )
    if x.ndim < 2 and shape != (0,):  # which PyTorch takes
        raise ShapeError(f"batch_norm takes an input (N, C, *), but its shape is {shape}")
    grouped = (shape[0], shape[1] if x.ndim > 1 else 0, math.prod(shape[2:]))
    if training and grouped[0] * grouped[2] == 1:
        raise ShapeError(f"training needs more than 1 value in each channel, but the input's shape is {shape}")
    if eps < 0 or (training and eps == 0):
        raise ShapeError(f"eps must be {'positive in training' if training else 'at least 0'}, but is {eps}")
    if (running_mean is None) != (running_var is None):
        raise ArgumentError("running_mean and running_var must both be arrays or both be None")
    if running_mean is None and not training:
        raise ArgumentError(
            "evaluation needs running_mean and running_var, but they are None", hint="pass training=True"
        )

    vectors = _channel_vectors(x, dtype, grouped[1], (running_mean, running_var, weight, bias))
    learns = training and grouped[0] * grouped[2] > 0
    orders = _CHANNELS_LAST if x.ndim > 2 and views.is_channels_last(x) else ()
    function = formula("norm", "batch_norm_training" if learns else "batch_norm", orders, kind=0 if x.ndim > 2 else 1)
    rows, (mean, variance, *affine) = x.reshape(*grouped), vectors
    if learns:
        y, mean, variance = function(rows, *vectors, momentum, eps)
    elif training:  # an empty batch has no statistics, and leaves the running ones as they are
        ones = dtypes.filled(x, grouped[1:2], 1, dtypes.name(mean))
        y = function(rows, ones, ones, *affine, eps)
    else:
        y = function(rows, *vectors, eps)
    y = views.like(views.reshape_result(y, shape), input)
    return (y, mean, variance) if training else y


def _channel_vectors(x: Array, dtype: str, channels: int, given: tuple[Array | None, ...]) -> list[Array]:
    """In the type of the statistics. They share one, which for a half input may be float32."""
    wide = "float32" if dtype in dtypes.HALVES else dtype
    allowed = (dtype, wide) if dtype != wide else (dtype,)
    vectors = []
    for name, value in zip(_NEUTRAL, given, strict=True):
        if value is None:
            vectors.append(dtypes.filled(x, (channels,), _NEUTRAL[name], wide))
            continue
        vector = views.as_array(value, name)
        allowed = (dtypes.require(vector, name, allowed),)
        if tuple(vector.shape) != (channels,):
            message = f"{name} must have the shape {(channels,)}, one for each channel, but has {tuple(vector.shape)}"
            raise ShapeError(message, note=f"the input's shape is {tuple(x.shape)}")
        vectors.append(dtypes.cast(vector, wide))
    return vectors


def _update(running_mean: Array, running_var: Array, mean: Array, variance: Array) -> None:
    """Both or neither."""
    if kinds.is_torch(running_mean) and kinds.is_torch(running_var):
        if (running_mean.requires_grad or running_var.requires_grad) and sys.modules["torch"].is_grad_enabled():
            message = "training updates running_mean and running_var in place, so they cannot require grad"
            raise ArgumentError(message, hint="detach them")
        running_mean.copy_(mean)
        running_var.copy_(variance)
        return
    hint = "pass return_statistics=True to get the new values"
    if kinds.is_jax(running_mean) or kinds.is_jax(running_var) or kinds.is_traced(mean):
        raise ArgumentError("training updates running_mean and running_var in place, which JAX cannot", hint=hint)
    targets = views.as_array(running_mean, "running_mean"), views.as_array(running_var, "running_var")
    if not all(x.flags.writeable if isinstance(x, np.ndarray) else getattr(x, "writeable", False) for x in targets):
        message = "training updates running_mean and running_var in place, so they must be writable and of one kind"
        raise ArgumentError(message, hint=hint)
    targets[0][...], targets[1][...] = kinds.gpu_view(mean), kinds.gpu_view(variance)
