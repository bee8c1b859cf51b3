"""Loops and ranges from data as CUDA, against the interpreter."""

import signal

import numpy as np
import pytest

import tcdsl
from tcdsl import Dynamic, Spec
from tcdsl.runtime.cuda.launch import LoadedModule
from tests.support.recurrence_calls import RECURRENCES, SMALL, arguments_at, assert_like_interpreter, floats, with_seeds
from tests.support.sweeps import sweep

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
def chase(int(N) Next, int(B) First, int steps) -> (At) {
  At(b) = First(b)
  for t in 0:steps { At(b) = Next(At(b)) }
}
""")
CASES = [(name, is_gradient) for name in RECURRENCES for is_gradient in (False, True)]


@pytest.mark.parametrize("name, is_gradient", sweep(CASES, [("gru", True), ("edge_attention", True)]))
def test_recurrences(name, is_gradient, run):
    function = RECURRENCES[name]
    arguments = arguments_at(function, SMALL)
    if is_gradient and name != "edit_distance":
        function, arguments = tcdsl.grad(function), with_seeds(function, arguments)
    assert_like_interpreter(function, arguments, run(function, *arguments))


def test_one_kernel_runs_nested_loops_at_any_size(gpu):
    n = Dynamic(64)
    kernel = tcdsl.compile(FORMULAS.solve, Spec((n, n), "float32"), Spec((n,), "float32"), target="cuda")
    for size in 0, 1, 2, 9:
        arguments = floats(size, size), floats(size)
        assert_like_interpreter(FORMULAS.solve, arguments, kernel(*arguments))


def test_a_failed_check_names_its_turn(run):
    with pytest.raises(tcdsl.BoundsError, match="t=2"):
        run(FORMULAS.walk, floats(3, 5), np.int32([0, 2, 2**31 - 1, -7, 1]))


def test_a_failed_check_ends_a_long_loop(gpu):
    arguments = np.int32([1, 2, 2**31 - 1]), np.int32([0, 0]), 2**31 - 1
    with pytest.raises(tcdsl.BoundsError, match="t=3"):
        tcdsl.compile(FORMULAS.chase, *arguments, target="cuda")(*arguments[:2])


@pytest.mark.parametrize("offsets", [[0, 2, 6], [-1, 2, 4], [0, 2**31 - 1, 0], [-(2**31), 2**31 - 1, 0]])
def test_offsets_outside_the_edges_are_refused_quickly(offsets, run):
    with pytest.raises(tcdsl.BoundsError):
        run(RECURRENCES["csr_matmul"], np.int32(offsets), np.int32([0, 1, 1, 0, 1]), floats(5), floats(2, 3))


def test_ctrl_c_stops_a_long_loop(gpu):
    def interrupt(number, frame):
        if frame.f_code is LoadedModule.run.__code__:  # not in the stand-in driver, where no exception can pass
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    diffuse, arguments = RECURRENCES["diffuse"], (floats(4, 4), floats(4, 4))
    kernel = tcdsl.compile(diffuse, *arguments, Dynamic(100), target="cuda")
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.001)
        with pytest.raises(KeyboardInterrupt):
            kernel(*arguments, 2**31 - 1)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert_like_interpreter(diffuse, (*arguments, 3), kernel(*arguments, 3))
