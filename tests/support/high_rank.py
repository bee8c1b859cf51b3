"""Defs of any rank, each with its value and gradient in NumPy."""

import random

import numpy as np

import tcdsl


def listed(letter, axes):
    return ", ".join(f"{letter}{axis}" for axis in axes)


def some_twos(rank, count, seed=0):
    """An array with `count` axes of 2, and the others of 1."""
    shape = random.Random(seed).sample([2] * count + [1] * (rank - count), rank)
    return np.random.default_rng(seed).uniform(0.5, 1.5, shape)


def shuffled(rank):
    return random.Random(rank).sample(range(rank), rank)


def defined(rank, body):
    return tcdsl.define(f"def f(double({listed('N', range(rank))}) X) -> (Y) {{ {body} }}").f


def transpose(rank):
    order = shuffled(rank)
    f = defined(rank, f"Y({listed('i', order)}) = exp(X({listed('i', range(rank))}))")
    return f, lambda x: np.exp(x).transpose(order), lambda x, seed: np.exp(x) * seed.transpose(np.argsort(order))


def marginal(rank):
    kept, x = sorted(shuffled(rank)[: rank // 2]), f"X({listed('i', range(rank))})"
    summed = tuple(axis for axis in range(rank) if axis not in kept)
    f = defined(rank, f"Y({listed('i', kept)}) +=! {x} * {x}")
    return f, lambda x: (x * x).sum(summed), lambda x, seed: 2 * x * np.expand_dims(seed, summed)


def all_pairs(rank):
    f = defined(rank, f"Y +=! sin(X({listed('i', range(rank))}) * X({listed('j', range(rank))}))")

    def gradient(x, seed):
        return 2 * seed * (np.cos(np.outer(x, x)) @ x.ravel()).reshape(x.shape)

    return f, lambda x: np.sin(np.outer(x, x)).sum(), gradient
