"""The ways that a skilled user would write the defs of workloads.tc and extras.tc in JAX.

call = jitted(FORMULAS["lower_matmul"][0], [L, X], statics=[], seeds=[d_Y])   d_L, d_X = call()
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.common_formulas import Formula, Tensor, pixel_filter, small_matmuls, stencil3d, windows


def jitted(formula: Formula, arrays: Sequence[Any], statics: Sequence[int], seeds: Sequence[Any]) -> Callable[[], Any]:
    """A call that waits for the formula's result or, given a seed, for its whole gradient."""

    def forward(*inputs: Tensor) -> Tensor:
        return formula(*inputs, *statics)

    def gradient(*inputs: Tensor) -> Tensor:
        return jax.vjp(forward, *inputs[:-1])[1](inputs[-1])

    function, inputs = jax.jit(gradient if seeds else forward), [jnp.array(x) for x in (*arrays, *seeds)]
    return lambda: jax.block_until_ready(function(*inputs))


def conv_bias_relu(X: Tensor, K: Tensor, B: Tensor) -> Tensor:
    return jax.nn.relu(lax.conv(X, K, (1, 1), "SAME") + B[:, None, None])


def cost_volume_by_slices(A: Tensor, B: Tensor, R: int) -> Tensor:
    shifted = windows(jnp.pad(B, [(0, 0), (0, 0), (R, R), (R, R)]), 2 * R + 1).values()
    return jnp.stack([(A * b).sum(1) for b in shifted], 1).reshape(len(A), 2 * R + 1, 2 * R + 1, *A.shape[2:])


def cost_volume_by_bands(A: Tensor, B: Tensor, R: int) -> Tensor:
    """Whole rows against whole rows. Read with a pitch that is one longer, the band's diagonals are columns."""
    (N, _, H, W), reach = A.shape, 2 * R + 1
    padded = jnp.pad(B, [(0, 0), (0, 0), (R, R), (R, R)])

    def band(i: int) -> Tensor:
        products = jnp.einsum("nchw,nchv->nhwv", A, padded[:, :, i : i + H]).reshape(N, H, -1)
        return jnp.pad(products, [(0, 0), (0, 0), (0, W)]).reshape(N, H, W, W + reach)[..., :reach]

    return jnp.stack([band(i) for i in range(reach)], 1).transpose(0, 1, 4, 2, 3)


def locally_connected(X: Tensor, filters: Tensor) -> Tensor:
    patches = jnp.stack(list(windows(X, filters.shape[-1]).values()), 2)
    return jnp.einsum("nckhw,hwmck->nmhw", patches, filters.reshape(*filters.shape[:4], -1))


def window_attention(Q: Tensor, K: Tensor, V: Tensor, R: int) -> Tensor:
    """Each block of R queries sees its own block of keys and the one before. R divides the length."""
    B, T, D = Q.shape

    def with_previous(x: Tensor) -> Tensor:
        blocks = jnp.pad(x, [(0, 0), (R, 0), (0, 0)]).reshape(B, -1, R, D)
        return jnp.concatenate([blocks[:, :-1], blocks[:, 1:]], 2)

    query = jnp.arange(T).reshape(-1, R, 1)
    key = query[:, :1] - R + jnp.arange(2 * R)
    seen = (key >= 0) & (key <= query) & (key > query - R)
    scores = Q.reshape(B, -1, R, D) @ with_previous(K).mT * D**-0.5
    return (jax.nn.softmax(jnp.where(seen, scores, -jnp.inf)) @ with_previous(V)).reshape(B, T, D)


def lower_matmul(L: Tensor, X: Tensor) -> Tensor:
    return jnp.tril(L) @ X


def l1_distances(A: Tensor, B: Tensor) -> Tensor:
    return jnp.abs(A[:, None] - B).sum(2)


def dilation(X: Tensor, S: Tensor) -> Tensor:
    return functools.reduce(jnp.maximum, (x + S[:, i, j, None, None] for (i, j), x in windows(X, S.shape[1]).items()))


def layer_norm(X: Tensor, G: Tensor, B: Tensor) -> Tensor:
    centred = X - X.mean(1, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(1, keepdims=True) + 1e-5) * G + B


def gaussian_sum_by_products(X: Tensor, Z: Tensor, V: Tensor) -> Tensor:
    return jnp.exp(2 * X @ Z.T - (X * X).sum(1, keepdims=True) - (Z * Z).sum(1)) @ V


def gaussian_sum_by_broadcasting(X: Tensor, Z: Tensor, V: Tensor) -> Tensor:
    return (jnp.exp(-sum((x[:, None] - z) ** 2 for x, z in zip(X.T, Z.T, strict=True))) * V).sum(1)


def min_plus(A: Tensor, B: Tensor) -> Tensor:
    return (A[:, :, None] + B).min(1)


def conv4d(X: Tensor, filters: Tensor) -> Tensor:
    """One 3-D convolution: time joins the batch, and its taps join the channels."""
    (M, _, K, *taps), steps = filters.shape, X.shape[2] - filters.shape[2] + 1
    frames = jnp.stack([X[:, :, p : p + steps].swapaxes(1, 2) for p in range(K)], 3)
    Y = lax.conv(frames.reshape(len(X) * steps, -1, *X.shape[3:]), filters.reshape(M, -1, *taps), (1, 1, 1), "VALID")
    return Y.reshape(len(X), steps, *Y.shape[1:]).swapaxes(1, 2)


def distillation_loss(S: Tensor, T: Tensor) -> Tensor:
    log_p = jax.nn.log_softmax(T)
    return (jnp.exp(log_p) * (log_p - jax.nn.log_softmax(S))).sum() / len(S)


def bilateral_filter(X: Tensor, S: Tensor) -> Tensor:
    seen = windows(X, len(S))
    weights = {tap: jnp.exp(S[tap] - (x - seen[len(S) // 2, len(S) // 2]) ** 2) for tap, x in seen.items()}
    return sum(weights[tap] * x for tap, x in seen.items()) / sum(weights.values())


def additive_scores(Q: Tensor, K: Tensor, V: Tensor) -> Tensor:
    return (jnp.tanh(Q[:, :, None] + K[:, None]) * V).sum(3)


def gravity(P: Tensor, mass: Tensor) -> Tensor:
    steps = [x - x[:, None] for x in P.T]
    pull = mass * lax.rsqrt(sum(step * step for step in steps) + 0.1) ** 3
    return jnp.stack([(pull * step).sum(1) for step in steps], 1)


FORMULAS: dict[str, tuple[Formula, ...]] = {
    "conv_bias_relu": (conv_bias_relu,),
    "cost_volume": (cost_volume_by_bands, cost_volume_by_slices),
    "locally_connected": (locally_connected,),
    "window_attention": (window_attention,),
    "lower_matmul": (lower_matmul,),
    "l1_distances": (l1_distances,),
    "dilation": (dilation,),
    "small_matmuls": (small_matmuls,),
    "layer_norm": (layer_norm,),
    "gaussian_sum": (gaussian_sum_by_products, gaussian_sum_by_broadcasting),
    "min_plus": (min_plus,),
    "pixel_filter": (pixel_filter,),
    "conv4d": (conv4d,),
    "stencil3d": (stencil3d,),
    "distillation_loss": (distillation_loss,),
    "bilateral_filter": (bilateral_filter,),
    "additive_scores": (additive_scores,),
    "gravity": (gravity,),
}
