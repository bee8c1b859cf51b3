"""Layers that hold a matrix, from library/linear.tc.

linear(features, weight, bias)
embedding(tokens, table, padding_idx=0)
"""

from __future__ import annotations

import math
from typing import Any

from tcdsl.ops import broadcasting, dtypes, options, views
from tcdsl.ops.autocast import autocast
from tcdsl.ops.formulas import formula, operate
from tcdsl.ops.tf32 import tf32_options
from tcdsl.ops.views import Array
from tcdsl.support.errors import ArgumentError, ShapeError


def linear(input: Array, weight: Array, bias: Array | None = None) -> Array:
    """`input @ weight.T + bias`, as `torch.nn.functional.linear`."""
    return operate(_linear, _linear_outline, (input, weight, bias))


def _linear_outline(x: tuple[int, ...], weight: tuple[int, ...], bias: tuple[int, ...] | None) -> tuple[Any, Any]:
    is_one_row = bias is None or len(bias) < len(weight)
    return (x[-1], weight, bias) if is_one_row else None, x[:-1]


def _linear(input: Array, weight: Array, bias: Array | None) -> Array:
    x, w = views.as_array(input, "input"), views.as_array(weight, "weight")
    x, w, b = autocast("lower", x, w, None if bias is None else views.as_array(bias, "bias"))
    dtype = dtypes.require(x, "the input of linear", dtypes.NUMBERS)
    if w.dtype is not x.dtype:
        dtypes.require(w, "weight, like the input,", (dtype,))
    shape, weights = tuple(x.shape), tuple(w.shape)
    if not shape or len(weights) not in (1, 2) or shape[-1] != weights[-1]:
        message = "linear takes an input (*, in_features) and a weight (out_features, in_features)"
        raise ShapeError(f"{message}, but their shapes are {shape} and {weights}")
    leading, features = shape[:-1], weights[:-1]
    rows = x if len(leading) == 1 else x.reshape(math.prod(leading), shape[-1])
    matrix = views.add_axes(w, 0, 1 - len(features))
    precision = tf32_options("matmul", x)
    if b is None:
        y = formula("linear", "linear")(rows, matrix, options=precision)
    else:
        if b.dtype is not x.dtype:
            dtypes.require(b, "bias, like the input,", (dtype,))
        y = formula("linear", "linear_bias")(rows, matrix, _bias_rows(b, leading, features), options=precision)
    return views.like(y if len(leading) == len(features) == 1 else views.reshape_result(y, leading + features), input)


def _bias_rows(bias: Array, leading: tuple[int, ...], features: tuple[int, ...]) -> Array:
    """One row for all, or one for each row of the input."""
    if bias.ndim == len(features) == 1 and bias.shape == features:
        return bias.reshape(1, *features)
    if not broadcasting.fits(bias, (*(leading or (1,)), *features)):
        message = f"bias must broadcast to the result's shape {(*leading, *features)}"
        raise ShapeError(f"{message}, but its shape is {tuple(bias.shape)}")
    rows = broadcasting.merge_leading(views.add_axes(bias, bias.ndim, 1 - len(features)), leading or (1,), 1)
    return broadcasting.expand(rows, (rows.shape[0], math.prod(features)))


def embedding(
    input: Array,
    weight: Array,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    """The rows of `weight` that `input` numbers, as `torch.nn.functional.embedding`.

    `max_norm`, which rewrites `weight`, and `sparse` are not supported.
    """
    chosen = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
    return operate(_embedding, _embedding_outline, (input, weight), chosen)


def _embedding_outline(ids: tuple[int, ...], table: tuple[int, ...], *_: Any) -> tuple[Any, Any]:
    return table, ids


def _embedding(
    input: Array,
    weight: Array,
    padding_idx: int | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
    sparse: bool,
) -> Array:
    ids, table = views.as_array(input, "input"), views.as_array(weight, "weight")
    if max_norm is not None:
        message = "embedding does not support max_norm, which would rewrite weight"
        raise ArgumentError(message, hint="rescale the rows before the call")
    if options.flag(sparse, "sparse"):
        raise ArgumentError("embedding does not support sparse=True", hint="leave it out for a dense gradient")
    options.real(norm_type, "norm_type")
    dtypes.require(ids, "the input of embedding", ("int32", "int64"))
    dtype = dtypes.require(table, "weight", dtypes.NUMBERS)
    if table.ndim != 2:
        raise ShapeError(f"weight must be (num_embeddings, embedding_dim), but its shape is {tuple(table.shape)}")
    count, padding = table.shape[0], -1
    if padding_idx is not None:
        padding = options.integer(padding_idx, "padding_idx", least=None)
        if not -count <= padding < count:
            raise ShapeError(f"padding_idx must number one of the {count} rows of weight, but is {padding}")
        padding %= count
    averages = options.flag(scale_grad_by_freq, "scale_grad_by_freq") and dtype in dtypes.FLOATS
    function = formula("linear", "embedding_by_frequency" if averages else "embedding")
    y = function(dtypes.cast(ids, "int64").reshape(math.prod(ids.shape)), table, padding)
    return views.like(views.reshape_result(y, (*ids.shape, table.shape[1])), weight)
