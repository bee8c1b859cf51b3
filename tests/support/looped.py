"""Small defs with loops, ranges from data and running reductions, and their arguments at any length."""

import numpy as np

import tcdsl
from tests.support import ragged
from tests.support.defs import as_tuple

SOURCE = """
def smooth(float(C, T) X, float(C) A) -> (float(C, T) Y) {
  for t in 0:T { Y(c, t) = A(c) * (Y(c, t - 1) ?? 0) + X(c, t) }
}
def swing(float(T) X, int steps) -> (Y) {
  Y(i) = X(i)
  for t in 0:steps { Y(i) = sin(Y(i) + Y((i + 1) % T)) }
}
def solve(float(T, T) L, float(T) B) -> (float(T) X) {
  for i in 0:T { Known +=! L(i, k) * X(k) where k in 0:i  X(i) = (B(i) - Known) / (3 + L(i, i)) }
}
def segments(int(T + 1) Start, float(E) V) -> (float(T) Y) { Y(i) +=! V(e) * V(e) where e in Start(i):Start(i + 1) }
def running(float(T) X) -> (float(T) Y) { Y(i) logsumexp=! X(k) where k in 0:i + 1 }
def twice(float(C, T) X, float(C) A) -> (Y) {
  Y(c, t) = X(c, t)
  for t in 0:2 { Z = smooth(Y, A)  Y(c, s) = Z(c, s) - t }
}
"""
PROGRAM = tcdsl.define(SOURCE)


def arguments(name, length, rng):
    """Dimensions that do not grow with `length` are 2."""
    if name == "segments":
        return ragged.arguments("segment_argmax", length, 3 * length, 1, rng)
    shapes = {"smooth": [(2, length), 2], "twice": [(2, length), 2], "solve": [(length, length), length]}
    arrays = [rng.random(shape, np.float32) for shape in shapes.get(name, [length])]
    return [*arrays, length // 2] if name == "swing" else arrays


def assert_close(found, expected):
    for a, b in zip(as_tuple(found), as_tuple(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)
