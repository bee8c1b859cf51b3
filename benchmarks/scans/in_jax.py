"""The recurrences as a skilled user would write them in JAX, in several ways where the best is not obvious.

peer(gru)([X, W], [d_H])   ->  {"jax.jit": a call that gives d_X and d_W}
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.common_formulas import Formula, Tensor
from benchmarks.scans.recurrence import Calls, Peer, unpacked
from benchmarks.workload import title

FAR = 1e30  # in place of infinity, which would make gradients NaN


def jitted(formula: Formula, arguments: Sequence[Any], seeds: Sequence[Any]) -> Callable[[], Any]:
    """Python's integers are static. The gradient is that of the float arrays."""
    statics = [x for x in arguments if isinstance(x, int)]
    arrays = [jnp.array(x) for x in arguments if not isinstance(x, int)]

    def forward(inputs: list[Tensor]) -> Tensor:
        return formula(*inputs, *statics)

    def gradient(inputs: list[Tensor], seed: Tensor) -> Tensor:
        (gradients,) = jax.vjp(forward, inputs)[1](seed)
        return unpacked([d for d, x in zip(gradients, inputs, strict=True) if x.dtype.kind == "f"])

    function, given = jax.jit(gradient if seeds else forward), [arrays, *map(jnp.array, seeds)]
    return lambda: jax.block_until_ready(function(*given))


def peer(*formulas: Formula) -> Peer:
    def calls(arguments: Sequence[Any], seeds: Sequence[Any]) -> Calls:
        return {title("jax.jit", formula): jitted(formula, arguments, seeds) for formula in formulas}

    return calls


def channels(order: int, axes: str, has_tanh: bool = False) -> Peer:
    """y(t) = x(t) + a y(t - 1) + b y(t - 2), with `order` coefficients. Without any, it is a running sum."""
    time = axes.index("T")

    def scan(X: Tensor, *coefficients: Tensor, unroll: int = 1) -> Tensor:
        def step(past: tuple[Tensor, ...], x: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
            y = x + sum(a * p for a, p in zip(coefficients or [1], past, strict=True))
            y = jnp.tanh(y) if has_tanh else y
            return (y, *past[:-1]), y

        X = jnp.moveaxis(X, time, 0)
        return jnp.moveaxis(lax.scan(step, (jnp.zeros_like(X[0]),) * max(order, 1), X, unroll=unroll)[1], 0, time)

    def scan_by_eights(*inputs: Tensor) -> Tensor:
        return scan(*inputs, unroll=8)

    def scan_by_halves(X: Tensor, A: Tensor) -> Tensor:
        factors = jnp.broadcast_to(jnp.expand_dims(A, time), X.shape)
        return lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (factors, X), axis=time)[1]

    def scan_by_cumsum(X: Tensor) -> Tensor:
        return jnp.cumsum(X, time)

    def calls(arguments: Sequence[Any], seeds: Sequence[Any]) -> Calls:
        formulas: list[Formula] = [scan, scan_by_eights]
        if order == 0:
            formulas.append(scan_by_cumsum)
        if order == 1 and not has_tanh and not seeds:  # its gradient is several times slower than the plain scan's
            formulas.append(scan_by_halves)
        return peer(*formulas)(arguments, seeds)

    return calls


def selective_scan(X: Tensor, Step: Tensor, A: Tensor, In: Tensor, Out: Tensor, remat: bool = False) -> Tensor:
    """The state is (B, N, D), so that the long axis takes the vectors."""

    def step(h: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        x, dt, into, out = inputs
        h = jnp.exp(dt[:, None] * rates) * h + (dt * x)[:, None] * into[:, :, None]
        return h, (h * out[:, :, None]).sum(1)

    rates, by_time = A.T, tuple(x.swapaxes(0, 1) for x in (X, Step, In, Out))
    start = jnp.zeros((len(X), *rates.shape))
    return lax.scan(jax.checkpoint(step) if remat else step, start, by_time)[1].swapaxes(0, 1)


def selective_scan_by_recomputing(X: Tensor, Step: Tensor, A: Tensor, In: Tensor, Out: Tensor) -> Tensor:
    return selective_scan(X, Step, A, In, Out, remat=True)


def gru(X: Tensor, W: Tensor) -> Tensor:
    def step(h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        G = (h @ weights).reshape(x.shape)
        reset, keep = jax.nn.sigmoid(x[:, 0] + G[:, 0]), jax.nn.sigmoid(x[:, 1] + G[:, 1])
        h = (1 - keep) * jnp.tanh(x[:, 2] + reset * G[:, 2]) + keep * h
        return h, h

    weights = W.reshape(-1, W.shape[2]).T
    return lax.scan(step, jnp.zeros_like(X[0, :, 0]), X)[1]


def rnn(X: Tensor, W: Tensor) -> Tensor:
    return lax.scan(lambda h, x: (jnp.tanh(x + W @ h),) * 2, jnp.zeros_like(X[0]), X)[1]


def soft_min(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    least = lax.stop_gradient(jnp.minimum(jnp.minimum(a, b), c))
    return least - jnp.log(jnp.exp(least - a) + jnp.exp(least - b) + jnp.exp(least - c))


def soft_dtw(Cost: Tensor) -> Tensor:
    """A row starts with the cell to the left of the table."""

    def cell(left: Tensor, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        cost, up, both = inputs
        return (cost + soft_min(up, left, both),) * 2

    def row(above: Tensor, costs: Tensor) -> tuple[Tensor, None]:
        return jnp.concatenate([edge[:1], lax.scan(cell, edge[0], (costs, above[1:], above[:-1]))[1]]), None

    edge = jnp.full((Cost.shape[2] + 1, len(Cost)), FAR)
    return lax.scan(row, edge.at[0].set(0), Cost.transpose(1, 2, 0))[0][-1]


def soft_dtw_by_diagonals(Cost: Tensor) -> Tensor:
    """Read with a pitch that is one shorter, the padded table's anti-diagonals are columns."""
    B, N, M = Cost.shape
    padded = jnp.pad(Cost.transpose(1, 2, 0), [(0, 0), (0, N), (0, 0)], constant_values=FAR).reshape(-1, B)
    diagonals = padded[: N * (N + M - 1)].reshape(N, N + M - 1, B).swapaxes(0, 1)

    def step(past: tuple[Tensor, Tensor], costs: Tensor) -> tuple[tuple[Tensor, Tensor], None]:
        last, before = past
        return (jnp.concatenate([edge[:1], costs + soft_min(last[:-1], last[1:], before[:-1])]), last), None

    edge = jnp.full((N + 1, B), FAR)
    return lax.scan(step, (edge, edge.at[0].set(0)), diagonals)[0][0][-1]


def chain_likelihood(Emit: Tensor, Move: Tensor, remat: bool = False) -> Tensor:
    def step(alpha: Tensor, emit: Tensor) -> tuple[Tensor, None]:
        return jax.nn.logsumexp(alpha[:, :, None] + Move, 1) + emit, None

    last = lax.scan(jax.checkpoint(step) if remat else step, Emit[:, 0], Emit[:, 1:].swapaxes(0, 1))[0]
    return jax.nn.logsumexp(last, 1)


def chain_likelihood_by_recomputing(Emit: Tensor, Move: Tensor) -> Tensor:
    return chain_likelihood(Emit, Move, remat=True)


def scaled_chain(Emit: Tensor, Move: Tensor) -> Tensor:
    def step(alpha: Tensor, emit: Tensor) -> tuple[Tensor, Tensor]:
        total = alpha.sum(1, keepdims=True)
        return alpha @ chance * emit / total, total[:, 0]

    chance, emits = jnp.exp(Move), jnp.exp(Emit.swapaxes(0, 1))
    last, totals = lax.scan(step, emits[0], emits[1:])
    return jnp.log(totals).sum(0) + jnp.log(last.sum(1))


def diffuse(Start: Tensor, Rate: Tensor, steps: int) -> Tensor:
    def step(U: Tensor, _: None) -> tuple[Tensor, None]:
        return U + Rate * (sum(jnp.roll(U, by, axis) for by in (1, -1) for axis in (0, 1)) - 4 * U), None

    return lax.scan(step, Start, length=steps)[0]


def edit_distance(A: Tensor, B: Tensor) -> Tensor:
    """Insertions along a row are a running minimum."""

    def row(above: Tensor, a: Tensor) -> tuple[Tensor, None]:
        best = jnp.concatenate([above[:1] + 1, jnp.minimum(above[1:] + 1, above[:-1] + (a != B))])
        return lax.cummin(best - places) + places, None

    places = jnp.arange(len(B) + 1)
    return lax.scan(row, places, A)[0][-1]


def by_rows(Start: Tensor, edges: int) -> tuple[Tensor, Callable[..., Tensor], Callable[..., Tensor]]:
    """Each edge's row, and the sum and the maximum over rows."""
    rows = jnp.repeat(jnp.arange(len(Start) - 1), jnp.diff(Start), total_repeat_length=edges)
    over = {"segment_ids": rows, "num_segments": len(Start) - 1, "indices_are_sorted": True}
    return rows, functools.partial(jax.ops.segment_sum, **over), functools.partial(jax.ops.segment_max, **over)


def csr_product(Start: Tensor, Column: Tensor, Value: Tensor, X: Tensor) -> Tensor:
    _, total, _ = by_rows(Start, len(Column))
    return total(Value.reshape(-1, *[1] * (X.ndim - 1)) * X[Column])


def edge_attention(Start: Tensor, Column: Tensor, Score: Tensor, X: Tensor) -> Tensor:
    rows, total, largest = by_rows(Start, len(Column))
    weights = jnp.exp(Score - lax.stop_gradient(largest(Score))[rows])
    return total((weights / total(weights)[rows])[:, None] * X[Column])
