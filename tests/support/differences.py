"""Checks a gradient or a tangent against central differences of the reference interpreter, in float64."""

import numpy as np

import tcdsl
from tests.support.defs import run

STEP = 1e-6


def arguments(specs, rng):
    """A tuple stands for a random array of that shape; anything else stands for itself."""
    return [rng.uniform(0.5, 1.5, s) * rng.choice([-1, 1], s) if isinstance(s, tuple) else s for s in specs]


def is_floating(value):
    return np.asarray(value).dtype.kind in "fc"


def random_like(value, rng):
    real = rng.normal(size=np.shape(value))
    return np.asarray(real + 1j * rng.normal(size=np.shape(value)) if np.iscomplexobj(value) else real)


def inner(a, b):
    """Of complex numbers as pairs of reals."""
    return np.sum(np.real(np.conj(a) * b))


def check_gradient(function, args, rng, order=1):
    """Each input's gradient must predict the slope along random directions, for random seeds."""
    args = [np.asarray(arg) if is_floating(arg) else arg for arg in args]

    def outputs(values):
        return [y for y in run(function, *values) if is_floating(y)]

    seeds = [random_like(y, rng) for y in outputs(args)]
    backward = tcdsl.grad(function)
    floating = [position for position, arg in enumerate(args) if is_floating(arg)]
    for position, gradient in zip(floating, run(backward, *args, *seeds), strict=True):
        assert gradient.shape == args[position].shape
        for _ in range(2):
            direction = random_like(gradient, rng)
            ahead, behind = (
                outputs([*args[:position], np.asarray(args[position] + h * direction), *args[position + 1 :]])
                for h in (STEP, -STEP)
            )
            reached = [np.isfinite(y) for y in ahead]  # an empty max is -inf, and stays so
            slope = sum(
                inner(seed[where], a[where] - b[where])
                for seed, a, b, where in zip(seeds, ahead, behind, reached, strict=True)
            ) / (2 * STEP)
            np.testing.assert_allclose(inner(gradient, direction), slope, rtol=1e-6, atol=1e-6, err_msg=backward.source)
    if order > 1:
        check_gradient(backward, [*args, *seeds], rng, order - 1)


def check_tangent(function, args, rng, order=1):
    """Returns the arguments that the tangent was checked at."""
    directions = {n: random_like(x, rng) for n, x in enumerate(args) if is_floating(x)}
    ahead, behind = (
        [
            y
            for y in run(function, *(x + h * directions[n] if n in directions else x for n, x in enumerate(args)))
            if is_floating(y)
        ]
        for h in (STEP, -STEP)
    )
    tangent, args = tcdsl.jvp(function), [*args, *directions.values()]
    for ours, a, b in zip(run(tangent, *args), ahead, behind, strict=True):
        reached = np.isfinite(a)  # an empty max is -inf, and stays so
        slope = (np.where(reached, a, 0) - np.where(reached, b, 0)) / (2 * STEP)
        np.testing.assert_allclose(ours, slope, rtol=1e-6, atol=1e-6, err_msg=tangent.source)
    return check_tangent(tangent, args, rng, order - 1) if order > 1 else args
