"""Cross-entropy of logits, or of a linear layer's, from library/cross_entropy.tc.

cross_entropy(logits, labels, label_smoothing=0.1)
linear_cross_entropy(hidden, vocabulary, tokens)
"""

from __future__ import annotations

import math
import warnings
from typing import Any

from tcdsl.ops import dtypes, options, views
from tcdsl.ops.autocast import autocast, is_autocast
from tcdsl.ops.formulas import formula, operate
from tcdsl.ops.tf32 import tf32_options
from tcdsl.ops.views import Array
from tcdsl.support.errors import ArgumentError, ShapeError

_CLASS_TYPES = ("int64", "int32", "uint8")  # PyTorch lacks int32, but JAX has nothing wider by default
_REDUCTIONS = ("mean", "sum", "none")


def cross_entropy(
    input: Array,
    target: Array,
    weight: Array | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """The loss of logits (N, C, *) against class indices or probabilities, as its namesake in `torch.nn.functional`."""
    if size_average is not None or reduce is not None:
        is_reduced, is_mean = reduce is None or reduce, size_average is None or size_average
        reduction = "none" if not is_reduced else "mean" if is_mean else "sum"
        warnings.warn(f"size_average and reduce are deprecated, as in PyTorch: pass {reduction=}", stacklevel=2)
    return operate(_cross_entropy, None, (input, target, weight), (ignore_index, reduction, label_smoothing))


def _cross_entropy(
    input: Array, target: Array, weight: Array | None, ignore_index: int, reduction: str, label_smoothing: float
) -> Array:
    x, t = views.as_array(input, "input"), views.as_array(target, "target")
    x, t, w = autocast("float32", x, t, None if weight is None else views.as_array(weight, "weight"))
    dtype = dtypes.require(x, "the input of cross_entropy", dtypes.FLOATS)
    ignored = options.integer(ignore_index, "ignore_index", least=None)
    reduction = options.choice(reduction, "reduction", _REDUCTIONS)
    smoothing = options.fraction(label_smoothing, "label_smoothing")
    shape = tuple(x.shape)
    if not shape:
        raise ShapeError("cross_entropy takes an input (C) or (N, C, *), but its shape is ()")
    batch, classes, places = (shape[:1], shape[1], shape[2:]) if x.ndim > 1 else ((), shape[0], ())
    if w is not None and tuple(w.shape) != (classes,):
        message = f"weight must have the shape {(classes,)}, one for each class, but has {tuple(w.shape)}"
        raise ShapeError(message, note=f"the input's shape is {shape}")
    samples, count = (*batch, *places), (math.prod(batch), math.prod(places))

    settings: tuple[Any, ...]
    if dtypes.name(t) in dtypes.FLOATS:
        _check_probabilities(t, shape, ignored)
        dtype = dtypes.promoted(dtype, dtypes.name(t))
        if w is not None:
            dtype = dtypes.promoted(dtype, dtypes.require(w, "weight", dtypes.FLOATS))
        stem, t, settings = "soft", dtypes.cast(t, dtype).reshape(count[0], classes, count[1]), (smoothing,)
    else:
        if w is not None:
            dtypes.require(w, "weight, like the input,", (dtype,))
        t = _classes(t, samples, shape).reshape(*count)
        stem, settings = ("smoothed", (smoothing, ignored)) if smoothing else ("class", (ignored,))
    logits = dtypes.cast(x, dtype).reshape(count[0], classes, count[1])
    w = dtypes.filled(x, (classes,), 1, dtype) if w is None else dtypes.cast(w, dtype)
    # Rows would be five times slower in a kernel with run-time sizes whose lanes run along the places.
    name = f"{stem}_losses" if reduction == "none" else f"{stem}_loss"
    function = formula("cross_entropy", name, kind=0 if places else 1)
    if reduction == "none":
        return views.like(dtypes.cast(views.reshape_result(function(logits, t, w, *settings), samples), dtype), input)
    return views.like(function(logits, t, w, *settings, 1 if reduction == "mean" else 0), input)


def _check_probabilities(target: Array, shape: tuple[int, ...], ignored: int) -> None:
    if tuple(target.shape) != shape:
        message = f"a target of probabilities must have the input's shape {shape}, but has {tuple(target.shape)}"
        raise ShapeError(message, hint="if it holds class indices, convert it to int64")
    if ignored >= 0:
        raise ArgumentError(f"ignore_index needs a target of class indices, but that is {dtypes.name(target)}")


def _classes(target: Array, samples: tuple[int, ...], input_shape: tuple[int, ...]) -> Array:
    dtypes.require(target, "a target of class indices", _CLASS_TYPES)
    if tuple(target.shape) != samples and (samples or tuple(target.shape) != (1,)):
        message = f"a target of class indices must have the shape {samples}, but has {tuple(target.shape)}"
        raise ShapeError(message, note=f"the input's shape is {input_shape}")
    return dtypes.cast(target, "int64")


def linear_cross_entropy(
    input: Array, weight: Array, target: Array, ignore_index: int = -100, reduction: str = "mean"
) -> Array:
    """`cross_entropy(linear(input, weight), target)` for an input (*, D), without holding all the logits at once."""
    return operate(_linear_cross_entropy, None, (input, weight, target), (ignore_index, reduction))


def _linear_cross_entropy(input: Array, weight: Array, target: Array, ignore_index: int, reduction: str) -> Array:
    x, w = autocast("lower", views.as_array(input, "input"), views.as_array(weight, "weight"))
    dtype = dtypes.require(x, "the input of linear_cross_entropy", dtypes.FLOATS)
    dtypes.require(w, "weight, like the input,", (dtype,))
    ignored = options.integer(ignore_index, "ignore_index", least=None)
    reduction = options.choice(reduction, "reduction", _REDUCTIONS)
    shape, weights = tuple(x.shape), tuple(w.shape)
    if not shape or len(weights) != 2 or shape[-1] != weights[1]:
        message = "linear_cross_entropy takes an input (*, in_features) and a weight (classes, in_features)"
        raise ShapeError(f"{message}, but their shapes are {shape} and {weights}")
    samples, count = shape[:-1], math.prod(shape[:-1])
    arrays = x.reshape(count, shape[-1]), w, _classes(views.as_array(target, "target"), samples, shape).reshape(count)
    precision = tf32_options("matmul", x)
    if reduction == "none":
        y = views.reshape_result(
            formula("cross_entropy", "linear_losses")(*arrays, ignored, options=precision), samples
        )
    else:
        y = formula("cross_entropy", "linear_loss")(
            *arrays, ignored, 1 if reduction == "mean" else 0, options=precision
        )
    return views.like(y if is_autocast(x) else dtypes.cast(y, dtype), input)
