"""The recurrences as Numba loops with handwritten adjoints, each compiled for one thread and for all.

peer(gru, gru_gradient)([X, W], [d_H])   ->  {"Numba": a call that gives d_X and d_W, "Numba parallel": another}

A loop's first argument is the number of threads. Inner loops count from zero over slices, so that LLVM drops the test
for negative indices and makes vectors.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numba import prange

from benchmarks.scans.recurrence import Calls, Peer

Array = Any
Loop = Callable[..., Any]
F32 = np.float32
ZERO, ONE, TWO, FOUR, FAR = F32(0), F32(1), F32(2), F32(4), F32(1e30)  # Python's numbers would widen to float64
THREADS = numba.config.NUMBA_NUM_THREADS
OPTIONS = {"fastmath": True, "error_model": "numpy"}

inlined: Callable[[Loop], Loop] = numba.njit(forceinline=True, **OPTIONS)


@functools.cache
def compiled(loop: Loop, is_parallel: bool) -> Any:
    # Numba's disk cache goes by the name and ignores the options.
    copy = types.FunctionType(loop.__code__, loop.__globals__, closure=loop.__closure__)
    copy.__qualname__ = f"{loop.__name__}_{'parallel' if is_parallel else 'serial'}"
    return numba.njit(copy, parallel=is_parallel, cache=True, **OPTIONS)


def peer(forward: Loop, gradient: Loop | None = None, has_threads: bool = True) -> Peer:
    def calls(arguments: Sequence[Any], seeds: Sequence[Any]) -> Calls:
        loop = gradient if seeds else forward
        ways = {"Numba": (False, 1)} | ({"Numba parallel": (True, THREADS)} if has_threads else {})
        return {
            title: functools.partial(compiled(loop, is_parallel), threads, *arguments, *seeds)
            for title, (is_parallel, threads) in ways.items()
        }

    return calls


@inlined
def share(part: int, parts: int, size: int) -> tuple[Any, Any]:
    """A part's range. The index of a `prange` is unsigned, and would make the bounds floats."""
    return np.int64(part) * size // parts, (np.int64(part) + 1) * size // parts


@inlined
def sigmoid(x: Any) -> Any:
    return ONE / (ONE + np.exp(-x))


@inlined
def tanh(x: Any) -> Any:
    """glibc's own takes several times as long."""
    return TWO * sigmoid(TWO * x) - ONE


@inlined
def dot(x: Array, y: Array) -> Any:
    total = ZERO
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@inlined
def add_scaled(y: Array, a: Any, x: Array) -> None:
    for i in range(len(y)):
        y[i] += a * x[i]


@inlined
def summed(parts: Array) -> Array:
    for part in parts[1:]:
        add_scaled(parts[0].ravel(), ONE, part.ravel())
    return parts[0]


@inlined
def advance(order: int, has_tanh: bool, x: Any, a: Any, b: Any, last: Any, before: Any) -> Any:
    y = x + last if order == 0 else x + a * last if order == 1 else (x + b * before) + a * last
    return tanh(y) if has_tanh else y


def time_last(order: int, has_tanh: bool) -> tuple[Loop, Loop]:
    def rows(threads: int, X: Array, A: Array, B: Array) -> Array:
        Y = np.empty_like(X)
        for c in prange(len(X)):
            a, b, last, before = A[c], B[c], ZERO, ZERO
            for t in range(X.shape[1]):
                last, before = advance(order, has_tanh, X[c, t], a, b, last, before), last
                Y[c, t] = last
        return Y

    def rows_gradient(threads: int, X: Array, A: Array, B: Array, d_Y: Array) -> Array:
        (C, T), d_X, d_A, d_B = X.shape, np.empty_like(X), np.empty_like(A), np.empty_like(B)
        for part in prange(threads):
            Y = np.empty(T + 2, F32)
            Y[0] = Y[1] = ZERO
            for c in range(*share(part, threads, C)):
                a, b, last, before = A[c], B[c], ZERO, ZERO
                for t in range(T if order else 0):
                    last, before = advance(order, has_tanh, X[c, t], a, b, last, before), last
                    Y[t + 2] = last
                last = before = ZERO
                for t in range(T - 1, -1, -1):
                    slope = ONE - Y[t + 2] * Y[t + 2] if has_tanh else ONE
                    last, before = slope * advance(order, False, d_Y[c, t], a, b, last, before), last
                    d_X[c, t] = last
                d_A[c] = dot(d_X[c], Y[1:]) if order > 0 else ZERO
                d_B[c] = dot(d_X[c], Y) if order > 1 else ZERO
        return d_X, d_A, d_B

    return rows, rows_gradient


@inlined
def run_columns(order: int, has_tanh: bool, X: Array, a: Array, b: Array, Y: Array, low: int, high: int) -> None:
    last = before = np.zeros(high - low, F32)
    for t in range(len(X)):
        x, y = X[t][low:high], Y[t][low:high]
        for c in range(len(y)):
            y[c] = advance(order, has_tanh, x[c], a[c], b[c], last[c], before[c])
        last, before = y, last


def time_first(order: int, has_tanh: bool) -> tuple[Loop, Loop]:
    def columns(threads: int, X: Array, A: Array, B: Array) -> Array:
        Y = np.empty_like(X)
        for part in prange(threads):
            low, high = share(part, threads, len(A))
            run_columns(order, has_tanh, X, A[low:high], B[low:high], Y, low, high)
        return Y

    def columns_gradient(threads: int, X: Array, A: Array, B: Array, d_Y: Array) -> Array:
        """d_X holds Y until the backward pass overwrites it."""
        d_X, d_A, d_B = np.empty_like(X), np.zeros_like(A), np.zeros_like(B)
        for part in prange(threads):
            low, high = share(part, threads, len(A))
            a, b, d_a, d_b = A[low:high], B[low:high], d_A[low:high], d_B[low:high]
            if order:
                run_columns(order, has_tanh, X, a, b, d_X, low, high)
            last = before = np.zeros(high - low, F32)
            for t in range(len(X) - 1, -1, -1):
                y, d_y = d_X[t][low:high], d_Y[t][low:high]
                for c in range(len(y)):
                    if order > 0:
                        d_a[c] += y[c] * last[c]
                    if order > 1:
                        d_b[c] += y[c] * before[c]
                    slope = ONE - y[c] * y[c] if has_tanh else ONE
                    y[c] = slope * advance(order, False, d_y[c], a[c], b[c], last[c], before[c])
                last, before = y, last
        return d_X, d_A, d_B

    return columns, columns_gradient


def channels(order: int, axes: str, has_tanh: bool = False) -> Peer:
    """y(t) = x(t) + a y(t - 1) + b y(t - 2), with `order` coefficients. Without any, it is a running sum."""
    loops = peer(*(time_first if axes == "TC" else time_last)(order, has_tanh), has_threads="C" in axes)

    def trimmed(gradient: Callable[[], Any]) -> Any:
        return gradient()[: order + 1] if order else gradient()[0]

    def calls(arguments: Sequence[Any], seeds: Sequence[Any]) -> Calls:
        X = np.atleast_2d(arguments[0])
        unread = np.zeros(X.shape[axes == "TC"], F32)
        A, B, *_ = *map(np.atleast_1d, arguments[1:]), unread, unread
        found = loops([X, A, B], [np.atleast_2d(seed) for seed in seeds])
        return {title: functools.partial(trimmed, call) for title, call in found.items()} if seeds else found

    return calls


def selective_scan(threads: int, X: Array, Step: Array, A: Array, In: Array, Out: Array) -> Array:
    (B, T, D), N, Y = X.shape, A.shape[1], np.empty_like(X)
    for part in prange(threads):
        low, high = share(part, threads, D)
        for b in range(B):
            H = np.zeros((D, N), F32)
            for t in range(T):
                for d in range(low, high):
                    step, total = Step[b, t, d], ZERO
                    push = step * X[b, t, d]
                    for n in range(N):
                        H[d, n] = h = np.exp(step * A[d, n]) * H[d, n] + push * In[b, t, n]
                        total += h * Out[b, t, n]
                    Y[b, t, d] = total
    return Y


def selective_scan_gradient(threads: int, X: Array, Step: Array, A: Array, In: Array, Out: Array, d_Y: Array) -> Array:
    """One channel at a time, so that its history stays in the cache."""
    (B, T, D), N = X.shape, A.shape[1]
    d_X, d_Step, d_A = np.empty_like(X), np.empty_like(X), np.zeros_like(A)
    d_In, d_Out = np.zeros((threads, B, T, N), F32), np.zeros((threads, B, T, N), F32)
    for part in prange(threads):
        H, Decay = np.zeros((T + 1, N), F32), np.empty((T, N), F32)
        for b in range(B):
            for d in range(*share(part, threads, D)):
                for t in range(T):
                    step = Step[b, t, d]
                    push = step * X[b, t, d]
                    for n in range(N):
                        Decay[t, n] = decay = np.exp(step * A[d, n])
                        H[t + 1, n] = decay * H[t, n] + push * In[b, t, n]
                d_h = np.zeros(N, F32)
                for t in range(T - 1, -1, -1):
                    step, x, d_y, d_push, d_step = Step[b, t, d], X[b, t, d], d_Y[b, t, d], ZERO, ZERO
                    for n in range(N):
                        g = d_h[n] + d_y * Out[b, t, n]
                        d_h[n] = g * Decay[t, n]
                        d_exponent = g * Decay[t, n] * H[t, n]
                        d_push += g * In[b, t, n]
                        d_step += d_exponent * A[d, n]
                        d_A[d, n] += d_exponent * step
                        d_In[part, b, t, n] += g * step * x
                        d_Out[part, b, t, n] += d_y * H[t + 1, n]
                    d_X[b, t, d], d_Step[b, t, d] = d_push * step, d_step + d_push * x
    return d_X, d_Step, d_A, summed(d_In), summed(d_Out)


@inlined
def gates(x: Array, g: Array, d: int) -> tuple[Any, Any, Any]:
    reset, keep = sigmoid(x[0, d] + g[0, d]), sigmoid(x[1, d] + g[1, d])
    return reset, keep, tanh(x[2, d] + reset * g[2, d])


def gru(threads: int, X: Array, W: Array) -> Array:
    """The products are OpenBLAS's. Its threads and those of a `prange` would fight for the cores."""
    T, B, _, D = X.shape
    H, G, transposed = np.zeros((T + 1, B, D), F32), np.empty((B, 3, D), F32), W.reshape(3 * D, D).T.copy()
    for t in range(T):
        np.dot(H[t], transposed, G.reshape(B, 3 * D))
        for b in range(B):
            x, g = X[t, b], G[b]
            for d in range(D):
                _, keep, new = gates(x, g, d)
                H[t + 1, b, d] = new + keep * (H[t, b, d] - new)
    return H[1:]


def gru_gradient(threads: int, X: Array, W: Array, d_H: Array) -> Array:
    """d_X holds the gates until the backward pass overwrites them, and G's gradient takes G's place."""
    T, B, _, D = X.shape
    d_X, G, H = np.empty_like(X), np.empty_like(X), np.zeros((T + 1, B, D), F32)
    weights, transposed, carried = W.reshape(3 * D, D), W.reshape(3 * D, D).T.copy(), np.zeros((B, D), F32)
    for t in range(T):
        np.dot(H[t], transposed, G[t].reshape(B, 3 * D))
        for b in range(B):
            x, g, kept = X[t, b], G[t, b], d_X[t, b]
            for d in range(D):
                reset, keep, new = gates(x, g, d)
                kept[0, d], kept[1, d], kept[2, d] = reset, keep, new
                H[t + 1, b, d] = new + keep * (H[t, b, d] - new)
    for t in range(T - 1, -1, -1):
        for b in range(B):
            g, kept, d_last, d_out, last = G[t, b], d_X[t, b], carried[b], d_H[t, b], H[t, b]
            for d in range(D):
                reset, keep, new, d_h = kept[0, d], kept[1, d], kept[2, d], d_last[d] + d_out[d]
                kept[2, d] = d_new = d_h * (ONE - keep) * (ONE - new * new)
                kept[1, d] = g[1, d] = d_h * (last[d] - new) * keep * (ONE - keep)
                kept[0, d] = g[0, d] = d_new * g[2, d] * reset * (ONE - reset)
                g[2, d], d_last[d] = d_new * reset, d_h * keep
        add_scaled(carried.ravel(), ONE, np.dot(G[t].reshape(B, 3 * D), weights).ravel())
    return d_X, np.dot(G.reshape(T * B, 3 * D).T, H[:T].reshape(T * B, D))


@inlined
def run_rnn(X: Array, W: Array) -> Array:
    """H, after a row of zeros."""
    H = np.zeros((len(X) + 1, len(W)), F32)
    for t in range(len(X)):
        G = np.dot(W, H[t])
        for d in range(len(W)):
            H[t + 1, d] = tanh(X[t, d] + G[d])
    return H


def rnn(threads: int, X: Array, W: Array) -> Array:
    return run_rnn(X, W)[1:]


def rnn_gradient(threads: int, X: Array, W: Array, d_H: Array) -> Array:
    H, d_X, carried, transposed = run_rnn(X, W), np.empty_like(X), np.zeros(len(W), F32), W.T.copy()
    for t in range(len(X) - 1, -1, -1):
        for d in range(len(W)):
            d_X[t, d] = (d_H[t, d] + carried[d]) * (ONE - H[t + 1, d] * H[t + 1, d])
        np.dot(transposed, d_X[t], carried)
    return d_X, np.dot(d_X.T, H[:-1])


@inlined
def run_soft_dtw(Cost: Array, Weights: Array) -> Any:
    """Keeps each cell's weights for the cells above, to the left and between, if `Weights` has room."""
    row = np.full(Cost.shape[1], FAR)
    for i in range(len(Cost)):
        left, both = FAR, FAR if i else ZERO
        for j in range(len(row)):
            up = row[j]
            least = min(up, left, both)
            p, q, r = np.exp(least - up), np.exp(least - left), np.exp(least - both)
            total = p + q + r
            row[j] = left = Cost[i, j] + least - np.log(total)
            both = up
            if len(Weights):
                Weights[i, j, 0], Weights[i, j, 1], Weights[i, j, 2] = p / total, q / total, r / total
    return row[-1]


def soft_dtw(threads: int, Cost: Array) -> Array:
    Distance = np.empty(len(Cost), F32)
    for b in prange(len(Cost)):
        Distance[b] = run_soft_dtw(Cost[b], np.empty((0, 0, 0), F32))
    return Distance


def soft_dtw_gradient(threads: int, Cost: Array, d_Distance: Array) -> Array:
    (B, N, M), d_Cost = Cost.shape, np.empty_like(Cost)
    for b in prange(B):
        Weights, below = np.zeros((N + 1, M + 1, 3), F32), np.zeros(M, F32)
        run_soft_dtw(Cost[b], Weights)
        Weights[N, M - 1, 0], below[M - 1] = ONE, d_Distance[b]
        for i in range(N - 1, -1, -1):
            right = both = ZERO
            for j in range(M - 1, -1, -1):
                rest = below[j] * Weights[i + 1, j, 0] + both * Weights[i + 1, j + 1, 2]
                right, both = rest + right * Weights[i, j + 1, 1], below[j]
                d_Cost[b, i, j] = below[j] = right
    return d_Cost


@inlined
def log_dot(x: Array, y: Array, shares: Array) -> Any:
    """The logsumexp of x + y. Each term's share of the sum goes to `shares`."""
    most, total = -FAR, ZERO
    for i in range(len(x)):
        most = max(most, x[i] + y[i])
    for i in range(len(x)):
        shares[i] = np.exp(x[i] + y[i] - most)
        total += shares[i]
    for i in range(len(x)):
        shares[i] /= total
    return most + np.log(total)


def chain_likelihood(threads: int, Emit: Array, Move: Array) -> Array:
    (B, T, S), Into, L = Emit.shape, Move.T.copy(), np.empty(len(Emit), F32)
    for b in prange(B):
        last, alpha, unread = Emit[b, 0].copy(), np.empty(S, F32), np.empty(S, F32)
        for t in range(1, T):
            for s in range(S):
                alpha[s] = log_dot(last, Into[s], unread) + Emit[b, t, s]
            last, alpha = alpha, last
        L[b] = log_dot(last, np.zeros(S, F32), unread)
    return L


def chain_likelihood_gradient(threads: int, Emit: Array, Move: Array, d_L: Array) -> Array:
    """Keeping one sequence's shares saves a second `exp` for each."""
    (B, T, S), Into = Emit.shape, Move.T.copy()
    d_Emit, d_Into = np.zeros_like(Emit), np.zeros((threads, S, S), F32)
    for part in prange(threads):
        Alpha, Shares = np.empty((T, S), F32), np.empty((T, S, S), F32)
        for b in range(*share(part, threads, B)):
            for t in range(T):
                for s in range(S):
                    Alpha[t, s] = Emit[b, t, s] + (log_dot(Alpha[t - 1], Into[s], Shares[t, s]) if t else ZERO)
            log_dot(Alpha[T - 1], np.zeros(S, F32), Shares[0, 0])
            add_scaled(d_Emit[b, T - 1], d_L[b], Shares[0, 0])
            for t in range(T - 1, 0, -1):
                for s in range(S):
                    add_scaled(d_Emit[b, t - 1], d_Emit[b, t, s], Shares[t, s])
                    add_scaled(d_Into[part, s], d_Emit[b, t, s], Shares[t, s])
    return d_Emit, summed(d_Into).T


@inlined
def laplacian(U: Array, y: int, result: Array) -> None:
    """Of one row."""
    (H, W), row = U.shape, U[y]
    above, below = U[(y + H - 1) % H], U[(y + 1) % H]
    for x in range(W - 2):
        result[x + 1] = above[x + 1] + below[x + 1] + row[x] + row[x + 2] - FOUR * row[x + 1]
    for x in (0, W - 1):
        result[x] = above[x] + below[x] + row[x - 1] + row[x + 1 - W] - FOUR * row[x]


@inlined
def diffuse_rows(U: Array, Rate: Array, Next: Array, Change: Array, low: int, high: int) -> None:
    for y in range(low, high):
        change, row, rate, result = Change[y], U[y], Rate[y], Next[y]
        laplacian(U, y, change)
        for x in range(len(row)):
            result[x] = row[x] + rate[x] * change[x]


def diffuse(threads: int, Start: Array, Rate: Array, steps: int) -> Array:
    U, Change = np.stack((Start, Start)), np.empty_like(Start)
    for t in range(steps):
        for part in prange(threads):
            low, high = share(part, threads, len(Start))
            diffuse_rows(U[t % 2], Rate, U[1 - t % 2], Change, low, high)
    return U[steps % 2]


def diffuse_gradient(threads: int, Start: Array, Rate: Array, steps: int, d_U: Array) -> Array:
    H, W = Start.shape
    U, Change = np.stack((Start, Start)), np.empty((steps, H, W), F32)
    for t in range(steps):
        for part in prange(threads):
            low, high = share(part, threads, H)
            diffuse_rows(U[t % 2], Rate, U[1 - t % 2], Change[t], low, high)
    d_Start, d_Rate, Flow = d_U.copy(), np.zeros_like(Rate), np.stack((Rate * d_U, d_U))
    for turn in range(steps):
        for part in prange(threads):
            spread = np.empty(W, F32)
            for y in range(*share(part, threads, H)):
                laplacian(Flow[turn % 2], y, spread)
                change, flow = Change[steps - 1 - turn, y], Flow[1 - turn % 2, y]
                for x in range(W):
                    d_Rate[y, x] += d_Start[y, x] * change[x]
                    d_Start[y, x] += spread[x]
                    flow[x] = Rate[y, x] * d_Start[y, x]
    return d_Start, d_Rate


def edit_distance(threads: int, A: Array, B: Array) -> Any:
    row = np.arange(1, len(B) + 1)
    for i in range(len(A)):
        both, left = i, i + 1
        for j in range(len(B)):
            up = row[j]
            row[j] = left = min(left + 1, min(up + 1, both + (A[i] != B[j])))
            both = up
    return row[-1]


def csr_matvec(threads: int, Start: Array, Column: Array, Value: Array, X: Array) -> Array:
    Y = np.empty_like(X)
    for i in prange(len(Y)):
        total = ZERO
        for e in range(np.uint32(Start[i]), np.uint32(Start[i + 1])):
            total += Value[np.uint32(e)] * X[np.uint32(Column[np.uint32(e)])]
        Y[i] = total
    return Y


def csr_matvec_gradient(threads: int, Start: Array, Column: Array, Value: Array, X: Array, d_Y: Array) -> Array:
    d_Value, d_X = np.empty_like(Value), np.zeros((threads, len(X)), F32)
    for part in prange(threads):
        for i in range(*share(part, threads, len(X))):
            for e in range(Start[i], Start[i + 1]):
                edge = np.uint32(e)
                d_Value[edge] = d_Y[i] * X[np.uint32(Column[edge])]
                d_X[part, np.uint32(Column[edge])] += d_Y[i] * Value[edge]
    return d_Value, summed(d_X)


@inlined
def weigh_rows(y: Array, columns: Array, weights: Array, X: Array) -> None:
    y[:] = ZERO
    for e in range(len(columns)):
        add_scaled(y, weights[e], X[columns[e]])


@inlined
def weigh_rows_gradient(d_y: Array, columns: Array, weights: Array, X: Array, d_weights: Array, d_X: Array) -> None:
    for e in range(len(columns)):
        d_weights[e] = dot(d_y, X[columns[e]])
        add_scaled(d_X[columns[e]], weights[e], d_y)


def csr_matmul(threads: int, Start: Array, Column: Array, Value: Array, X: Array) -> Array:
    Y = np.empty_like(X)
    for i in prange(len(Y)):
        weigh_rows(Y[i], Column[Start[i] : Start[i + 1]], Value[Start[i] : Start[i + 1]], X)
    return Y


def csr_matmul_gradient(threads: int, Start: Array, Column: Array, Value: Array, X: Array, d_Y: Array) -> Array:
    """Each thread adds into a d_X of its own."""
    d_Value, d_X = np.empty_like(Value), np.zeros((threads, len(X), X.shape[1]), F32)
    for part in prange(threads):
        for i in range(*share(part, threads, len(X))):
            low, high = Start[i], Start[i + 1]
            weigh_rows_gradient(d_Y[i], Column[low:high], Value[low:high], X, d_Value[low:high], d_X[part])
    return d_Value, summed(d_X)


def edge_attention(threads: int, Start: Array, Column: Array, Score: Array, X: Array) -> Array:
    Y, Weight, zeros = np.empty_like(X), np.empty_like(Score), np.zeros_like(Score)
    for i in prange(len(Y)):
        low, high = Start[i], Start[i + 1]
        log_dot(Score[low:high], zeros, Weight[low:high])
        weigh_rows(Y[i], Column[low:high], Weight[low:high], X)
    return Y


def edge_attention_gradient(threads: int, Start: Array, Column: Array, Score: Array, X: Array, d_Y: Array) -> Array:
    d_Score, d_X = np.empty_like(Score), np.zeros((threads, len(X), X.shape[1]), F32)
    Weight, zeros = np.empty_like(Score), np.zeros_like(Score)
    for part in prange(threads):
        for i in range(*share(part, threads, len(X))):
            low, high = Start[i], Start[i + 1]
            weights, d_scores = Weight[low:high], d_Score[low:high]
            log_dot(Score[low:high], zeros, weights)
            weigh_rows_gradient(d_Y[i], Column[low:high], weights, X, d_scores, d_X[part])
            mean = dot(weights, d_scores)
            for e in range(len(weights)):
                d_scores[e] = weights[e] * (d_scores[e] - mean)
    return d_Score, summed(d_X)
