"""Loops and ranges from data as CUDA, against the interpreter."""

import signal

import numpy as np
import pytest

import tcdsl
from tcdsl import Dynamic, Spec
from tests.support.defs import as_tuple
from tests.support.paths import ROOT

RECURRENCES = tcdsl.load(ROOT / "benchmarks" / "recurrences.tc")
FORMULAS = tcdsl.define("""
def solve(float(N, N) L, float(N) B) -> (X) {
  X(i) = B(i)
  for i in reversed(0:N) {
    for j in i + 1:N { X(i) += L(i, j) }
    X(k) += L(k, i) * X(i) where k in 0:i
  }
}
def walk(float(N, D) X, int(T) P) -> (float(D) Y) {
  Y(d) = 0
  for t in 0:T { Y(d) = Y(d) / 2 + X(P(t), d) }
}
""")


def floats(*shape):
    return np.random.default_rng(shape).uniform(-0.5, 0.5, shape).astype(np.float32)


def check(function, arguments, results):
    expected = as_tuple(tcdsl.compile(function, *arguments, target="reference")(*arguments))
    for result, wanted in zip(as_tuple(results), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-5)


def test_one_kernel_runs_nested_loops_at_any_size(gpu):
    n = Dynamic(64)
    kernel = tcdsl.compile(FORMULAS.solve, Spec((n, n), "float32"), Spec((n,), "float32"), target="cuda")
    for size in 0, 1, 2, 9:
        arguments = floats(size, size), floats(size)
        check(FORMULAS.solve, arguments, kernel(*arguments))


def test_a_failed_check_names_its_turn(run):
    with pytest.raises(tcdsl.BoundsError, match="t=2"):
        run(FORMULAS.walk, floats(3, 5), np.int32([0, 2, 2**31 - 1, -7, 1]))


def test_ctrl_c_stops_a_long_loop(gpu):
    arguments = floats(4, 4), floats(4, 4)
    kernel = tcdsl.compile(RECURRENCES.diffuse, *arguments, Dynamic(100), target="cuda")
    kernel(*arguments, 1)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            kernel(*arguments, 10**12)
    finally:
        signal.signal(signal.SIGALRM, previous)
    check(RECURRENCES.diffuse, (*arguments, 3), kernel(*arguments, 3))
