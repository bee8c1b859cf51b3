"""The defs of benchmarks/recurrences.tc and cases/everyday.tc in PyTorch, under the same names."""

import itertools
import math

import torch
import torch.nn.functional as F


def scan(step, state, *sequences, axis=0):
    states = []
    for items in zip(*(sequence.unbind(axis) for sequence in sequences), strict=True):
        states.append(state := step(state, *items))
    return torch.stack(states, axis)


def sparse(Start, Column, Value, columns):
    rows = torch.repeat_interleave(Start.diff().long())
    entries = slice(Start[0], Start[-1])
    return Value.new_zeros(len(Start) - 1, columns).index_put((rows, Column[entries]), Value[entries], accumulate=True)


def smooth(X, A):
    return scan(lambda y, x: A * y + x, 0, X, axis=1)


def selective_scan(X, Step, A, In, Out):
    decays, inputs = torch.exp(Step[..., None] * A), torch.einsum("btd,btn->btdn", Step * X, In)
    return torch.einsum("btdn,btn->btd", scan(lambda h, a, x: a * h + x, 0, decays, inputs, axis=1), Out)


def gru(X, W):
    inputs, weights = X.flatten(2), W.flatten(0, 1)
    identity = torch.eye(len(weights), dtype=X.dtype)
    return scan(lambda h, x: torch.gru_cell(x, h, identity, weights), torch.zeros_like(X[0, :, 0]), inputs)


def soft_dtw(Cost):
    R = {}
    for i, j in itertools.product(*map(range, Cost.shape[1:])):
        before = [-R[cell] for cell in [(i - 1, j), (i, j - 1), (i - 1, j - 1)] if cell in R]
        R[i, j] = Cost[:, i, j] - (torch.stack(before).logsumexp(0) if before else 0)
    return R[i, j]


def chain_likelihood(Emit, Move):
    weights = Emit[:, 0].exp()
    for emit in Emit.unbind(1)[1:]:
        weights = weights @ Move.exp() * emit.exp()
    return weights.sum(1).log()


def diffuse(U, Rate, steps):
    for _ in range(steps):
        U = U + Rate * sum(U.roll(shift, axis) - U for shift in (1, -1) for axis in (0, 1))
    return U


def csr_matmul(Start, Column, Value, X):
    return sparse(Start, Column, Value, len(X)) @ X


def edge_attention(Start, Column, Score, X):
    return torch.stack([Score[a:b].softmax(0) @ X[Column[a:b]] for a, b in itertools.pairwise(Start)])


def running_sum(X):
    return X.cumsum(0)


def lstm(X, W, U, Bias):
    zeros = X.new_zeros(1, X.shape[1], U.shape[1])
    weights = W.flatten(0, 1), U.flatten(0, 1), Bias.flatten(), torch.zeros_like(Bias).flatten()
    H, _, cell = torch.lstm(X, (zeros, zeros), weights, True, 1, 0.0, False, False, False)
    return H, cell[0]


def kalman(Z, Move, H, q, r):
    identity = torch.eye(len(H), dtype=Z.dtype)
    x, P, means, surprise = torch.zeros_like(H), identity, [], 0
    for z in Z:
        x, P = Move @ x, Move @ P @ Move.T + q * identity
        variance, error = H @ P @ H + r, z - H @ x
        gain = P @ H / variance
        x, P = x + gain * error, (identity - gain.outer(H)) @ P
        means.append(x)
        surprise = surprise + variance.log() + error**2 / variance
    return torch.stack(means), surprise


def viterbi(Emit, Move):
    """By trying every path."""
    _, length, states = Emit.shape
    paths = torch.tensor(list(itertools.product(range(states), repeat=length)))
    best = (Emit[:, torch.arange(length), paths].sum(2) + Move[paths[:, :-1], paths[:, 1:]].sum(1)).max(1)
    return paths[best.indices], best.values


def kepler(M, e, steps):
    E = M
    for _ in range(steps):
        E = E - (E - e * E.sin() - M) / (1 - e * E.cos())
    return E


def biquads(X, B, A):
    """Each section solves its difference equation, which is a banded system."""

    def banded(taps):
        return sum(tap * torch.ones(X.shape[1] - lag, dtype=X.dtype).diag(lag) for lag, tap in enumerate(taps))

    for b, a in zip(B, A, strict=True):
        X = torch.linalg.solve(banded([1, *a]), X @ banded(b), left=False)
    return X


def sinkhorn(Cost, steps):
    plan = torch.exp(-Cost)
    for _, axis in itertools.product(range(steps), (1, 0)):
        plan = plan / plan.sum(axis, keepdim=True) / plan.shape[1 - axis]
    return plan


def wave(Speed, Source):
    laplacian = Speed.new_tensor([[[[0, 1, 0], [1, -4, 1], [0, 1, 0]]]])
    now, before, middle, trace = *torch.zeros(3, *Speed.shape, dtype=Speed.dtype), []
    middle[Speed.shape[0] // 2, Speed.shape[1] // 2] = 1
    for value in Source:
        before, now = now, 2 * now - before + Speed**2 * F.conv2d(now[None], laplacian, padding=1)[0] + value * middle
        trace.append(now[0])
    return torch.stack(trace)


def runge_kutta(X, force, h, steps):
    def slope(X):
        return (X.roll(-1, 1) - X.roll(2, 1)) * X.roll(1, 1) - X + force

    for _ in range(steps):
        slopes = [slope(X)]
        for part in 0.5, 0.5, 1:
            slopes.append(slope(X + part * h * slopes[-1]))
        X = X + h / 6 * sum(map(math.prod, zip((1, 2, 2, 1), slopes, strict=True)))
    return X


def thomas(Below, Diagonal, Above, Right):
    matrix = Below[:, 1:].diag_embed(-1) + Diagonal.diag_embed() + Above[:, :-1].diag_embed(1)
    return torch.linalg.solve(matrix, Right[..., None])[..., 0]


def last_state(X, Length, a):
    states = F.pad(scan(lambda h, x: torch.tanh(a * h + x), 0, X, axis=1), (1, 0))
    return states[torch.arange(len(X)), Length]


def page_rank(Start, Source, Weight, steps):
    count = len(Start) - 1
    links, rank = sparse(Start, Source, Weight, count), Weight.new_full([count], 1 / count)
    for _ in range(steps):
        rank = 0.85 * links @ rank + 0.15 / count
    return rank


def knapsack(Weight, Value, room):
    """By trying every subset."""
    subsets = Value.new_tensor(list(itertools.product((0, 1), repeat=len(Value))))
    fits = subsets @ Weight.double() <= torch.arange(room + 1)[:, None]
    return torch.where(fits, subsets @ Value, 0).amax(1)


def horner(Coefficient, X):
    return X[:, None] ** torch.arange(len(Coefficient)) @ Coefficient


def drawdown(Growth):
    price = Growth.cumprod(1)
    return (1 - price / price.cummax(1).values).amax(1)
