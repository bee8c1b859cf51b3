"""Scaled dot-product attention, from library/attention.tc.

scaled_dot_product_attention(query, key, value, is_causal=True)
"""

from __future__ import annotations

import math
from typing import Any, TypeAlias

from tcdsl.api import kinds
from tcdsl.ops import broadcasting, dtypes, options, views
from tcdsl.ops.autocast import autocast
from tcdsl.ops.formulas import formula, operate
from tcdsl.ops.seeds import seed_for
from tcdsl.ops.tf32 import attention_options
from tcdsl.ops.views import Array
from tcdsl.support.errors import ShapeError

Shape: TypeAlias = tuple[int, ...]


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    seed: Any = None,
) -> Array:
    """`softmax(scale * query @ key.mT + attn_mask) @ value`, as its namesake in `torch.nn.functional`.

    `seed` decides which weights `dropout_p` drops. By default it comes from PyTorch's or NumPy's global generator.
    """
    arrays = query, key, value, attn_mask
    seed = seed_for(arrays, seed) if options.fraction(dropout_p, "dropout_p") else None
    return operate(_attend, _outline, (*arrays, seed), (dropout_p, is_causal, scale, enable_gqa))


def _outline(q: Shape, k: Shape, v: Shape, mask: Shape | None, *_: Any) -> tuple[Any, None]:
    """The lengths are left to the formula."""
    masking = mask and (mask[:-2], mask[-2] in (1, q[-2]), mask[-1] in (1, k[-2]))
    return (q[:-2], k[:-2], v[:-2], q[-1], masking), None


def _attend(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None,
    seed: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Array:
    q, k, v = views.as_array(query, "query"), views.as_array(key, "key"), views.as_array(value, "value")
    mask = None if attn_mask is None else views.as_array(attn_mask, "attn_mask")
    q, k, v, mask = autocast("lower", q, k, v, mask)
    causal = 1 if options.flag(is_causal, "is_causal") else 0
    dtype = common = dtypes.require(q, "query", dtypes.FLOATS)
    if not (q.dtype is k.dtype is v.dtype):
        dtypes.require(k, "key, like query,", (dtype,))
        dtypes.require(v, "value, like query,", (dtype,))
    shapes = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    _check_shapes(*shapes, options.flag(enable_gqa, "enable_gqa"))
    scores = leading = shapes[0][:-2]
    is_alike = q.ndim == k.ndim == v.ndim and leading == shapes[1][:-2] == shapes[2][:-2]
    if not is_alike:
        scores, leading = _leading_shapes(*shapes, enable_gqa)
    (queries, features), (length, width) = shapes[0][-2:], shapes[2][-2:]
    factor = 1 / math.sqrt(max(features, 1)) if scale is None else _given_scale(scale)
    batch, heads = leading[:-1], leading[-1] if leading else 1

    keep = bias = None
    if mask is not None:
        mask_type = dtypes.require(mask, "attn_mask", ("bool", dtype) + (() if dtype == "float32" else ("float32",)))
        if not broadcasting.fits(mask, (*scores, queries, length)):
            message = f"attn_mask must broadcast to the scores' shape {(*scores, queries, length)}"
            raise ShapeError(f"{message}, but its shape is {tuple(mask.shape)}")
        mask = broadcasting.merge_leading(mask, batch, 3)
        if mask_type == "bool":
            keep = mask
        else:
            common = mask_type if dtype in dtypes.HALVES else dtype  # a half type could not hold a float32 mask
            bias = dtypes.cast(mask, common)
    if common != dtype:
        q, k, v = dtypes.cast(q, common), dtypes.cast(k, common), dtypes.cast(v, common)
    if len(batch) != 1 or not is_alike:
        q, k, v = _as_heads(q, batch, heads), _as_heads(k, batch), _as_heads(v, batch)
    y = formula("attention", "attention" if seed is None else "attention_dropout")(
        q,
        k,
        v,
        dtypes.single(q, 4, 1, "bool") if keep is None else keep,
        dtypes.single(q, 4, 0, common) if bias is None else bias,
        factor,
        *(() if seed is None else (float(dropout_p), seed)),
        causal,
        heads // k.shape[1] if heads else 1,
        heads // v.shape[1] if heads else 1,
        options=attention_options(q),
    )
    if len(batch) != 1:
        y = views.reshape_result(y, (*leading, queries, width))
    return views.like(y if common == dtype else dtypes.cast(y, dtype), query)


def _given_scale(scale: Any) -> Any:
    """Under `jax.jit`, even `1 / jnp.sqrt(64)` is traced."""
    return scale.astype(float) if kinds.is_jax(scale) and not scale.ndim else options.real(scale, "scale")


def _check_shapes(q: Shape, k: Shape, v: Shape, enable_gqa: bool) -> None:
    least = 3 if enable_gqa else 2
    if min(len(q), len(k), len(v)) < least:
        raise _misfit(f"query, key and value must have at least {least} dimensions", q, k, v)
    if q[-1] != k[-1]:
        raise _misfit("query and key must have the same last dimension", q, k, v)
    if k[-2] != v[-2]:
        raise _misfit("key and value must have the same length", q, k, v)


def _leading_shapes(q: Shape, k: Shape, v: Shape, enable_gqa: bool) -> tuple[Shape, Shape]:
    """The axes before the last two: of the scores, and of the result."""
    shapes = [q[:-2], k[:-2], v[:-2]]
    if enable_gqa:
        heads = q[-3]
        if any(shape[-1] != heads and (shape[-1] == 0 or heads % shape[-1]) for shape in shapes):
            raise _misfit("with enable_gqa, the heads of key and value must divide those of query", q, k, v)
        shapes = [(*shape[:-1], heads) for shape in shapes]
    scores, leading = broadcasting.common_shape(*shapes[:2]), broadcasting.common_shape(*shapes)
    if scores is None or leading is None:
        hint = None if enable_gqa else "if heads of query share a key, pass enable_gqa=True"
        raise _misfit("the leading dimensions of query, key and value must broadcast together", q, k, v, hint)
    return scores, leading


def _misfit(message: str, q: Shape, k: Shape, v: Shape, hint: str | None = None) -> ShapeError:
    return ShapeError(message, note=f"their shapes are {q}, {k} and {v}", hint=hint)


def _as_heads(x: Array, batch: Shape, heads: int | None = None) -> Array:
    """As (N, heads, length, features); without `heads`, it keeps its own."""
    x = broadcasting.merge_leading(x, batch, 3)
    return broadcasting.expand(x, (math.prod(batch), x.shape[1] if heads is None else heads, *x.shape[2:]))
