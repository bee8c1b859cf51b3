"""Signals that arrive during a long kernel. Those that are to be stopped would run for many minutes.

The scenes run in a process of their own, so that no signal reaches pytest and a kernel that goes on is killed.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import tcdsl
from tcdsl.driver.cpu import MachineCode
from tcdsl.driver.pipeline import DEFAULT
from tcdsl.driver.recipe import Recipe
from tcdsl.ir.loops.nodes import Address, For, Let, Load, Parallel, Store
from tcdsl.runtime import jit, launch, signals, threads
from tcdsl.runtime.targets import cpu_target
from tcdsl.support.thresholds import Thresholds
from tests.support.loop_kernels import buffers, call, index, kernel_of, op
from tests.support.paths import ROOT
from tests.support.recipes import following

SOURCE = """
def add_product(float(N, K) A, float(K, M) B) -> (float(N, M) Y) { Y(n, m) += A(n, k) * B(k, m) }
def total(float(N) X) -> (S) { S +=! sin(X(i) * X(j)) }
def product(float(N, K) A, float(K, M) B) -> (Y) { Y(n, m) +=! A(n, k) * B(k, m) }
def scatter(int(N) P, float(M) X) -> (float(100) H) { H((P(i) + j) % 100) += X(j) }
def blur(float(N) X, float(K) W) -> (Y) { Y(i) +=! X(i + k) * W(k) }
def rests(double(N) X) -> (Y) { Y(i) +=! (X(i) * 1e300) % (X(j) * 1e-300) }
def attend(float(N, D) X) -> (Y) { S(i, j) +=! X(i, d) * X(j, d)  M(i) max=! S(i, j)  Y(i) +=! exp(S(i, j) - M(i)) }
def band(float(N) X) -> (Y) { Y(i) +=! X(k) where i in 0:N, k in 0:N, if i - 8 <= k && k <= i + 8 }
def lookup(float(N) X, int(M) P) -> (Y) { Y(i) = X(P(i)) }
def orbit(float(C) X, int64 turns) -> (Y) { Y(c) = X(c)  for t in 0:turns { Y(c) = 3.9 * Y(c) * (1 - Y(c)) } }
def grid(float(C) X, int64 n) -> (Y) { Y(c) = X(c)  for s in 0:n { for t in reversed(0:s) { Y(c) = cos(Y(c)) } } }
def rotate(float(N) X, int64 turns) -> (Y) { Y(i) = X(i)  for t in 0:turns { Y(i) = Y((i + 1) % N) + X(i) } }
def settle(float(N) X, int64 turns) -> (Y) { Y(i) = X(i)  for t in 0:turns { Y(i) +=! sin(Y(j) * X(i)) } }
def rows(int64(N) Stop, float(1) X) -> (Y) { Y(i) +=! sin(X(0) + e) where e in 0:Stop(i) }
"""
PROGRAM = tcdsl.define(SOURCE)
MILLION = np.linspace(0, 1, 10**6, dtype=np.float32)


def wide(rows, columns):
    return np.broadcast_to(MILLION[:columns], (rows, columns))


def send(is_time):
    def wait_and_send():
        while not is_time():
            time.sleep(0.005)
        time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=wait_and_send, daemon=True).start()


def check_interrupt(function, *arguments, is_time=lambda: True, **options):
    """The signal follows the start of the kernel: one that came while it compiled would prove nothing."""

    def send_and_run(*arguments):
        send(is_time)
        return signals.run_watched(*arguments)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with mock.patch.object(launch, "run_watched", send_and_run), pytest.raises(KeyboardInterrupt):
        function(*arguments, **options)
    A = np.arange(300 * 300, dtype=np.float32).reshape(300, 300) % 5
    np.testing.assert_array_equal(PROGRAM.product(A, A), A @ A)


def ctrl_c_stops_kernels():
    for count in 1, 3:
        tcdsl.set_num_threads(count)
        check_interrupt(PROGRAM.total, MILLION)
        check_interrupt(PROGRAM.product, wide(2000, 10**6), wide(10**6, 2000))
        check_interrupt(PROGRAM.attend, wide(300_000, 256))
        check_interrupt(PROGRAM.rests, MILLION.astype(np.float64))
    check_interrupt(PROGRAM.scatter, np.zeros(10**6, np.int32), MILLION, out=np.zeros(100, np.float32))


def ctrl_c_stops_loops():
    """With tiny turns, many channels, few and large turns, and a range that only the data makes long."""
    for count in 1, 3:
        tcdsl.set_num_threads(count)
        for size in 1, 40, 10**6:
            check_interrupt(PROGRAM.orbit, MILLION[-size:], 10**13)
        check_interrupt(PROGRAM.grid, MILLION[:3], 10**7)
        check_interrupt(PROGRAM.rotate, MILLION[:5], 10**13)
        check_interrupt(PROGRAM.rotate, MILLION, 10**9)
        check_interrupt(PROGRAM.settle, MILLION, 2)
        check_interrupt(PROGRAM.rows, np.int64([3, 10**15]), MILLION[:1])


def ctrl_c_reaches_a_main_thread_that_has_no_chunk_left():
    """The main thread takes the first chunk, which lasts long enough for a worker to take the second."""
    ends, y = np.int64([10**8, 10**15]), np.zeros(32, np.int64)
    (Ends, Y), c, i, end = buffers(ends, y), index("c"), index("i"), index("end")
    cell = Address(Y, op("*", c, 16))
    chunk = Let(end, Load(Address(Ends, c))), For(i, index(0), end, 1, (Store(cell, op("+", Load(cell), i)),))
    loaded = MachineCode.of(kernel_of([Ends, Y], [Parallel(c, 2, (), chunk)]), cpu_target(None), DEFAULT).load()
    tcdsl.set_num_threads(2)
    check_interrupt(call, loaded, ends, y, is_time=lambda: y[0] == 10**8 * (10**8 - 1) // 2 and y[16])


class Accumulation:
    """A call that polls and uses scratch memory, and whose result would show any part left out or done twice."""

    def __init__(self):
        random = np.random.default_rng(0)
        self.A, self.B, self.start = random.integers(0, 3, (3, 700, 700)).astype(np.float32)
        self.expected = self.start + self.A @ self.B
        assert tcdsl.compile(PROGRAM.add_product, self.A, self.B).workspace_bytes > 0

    def check_until(self, is_over):
        while not is_over():
            np.testing.assert_array_equal(PROGRAM.add_product(self.A, self.B, out=self.start.copy()), self.expected)


def handlers_that_return_change_no_result():
    tcdsl.set_num_threads(2)
    work, inside, done = Accumulation(), [], threading.Event()

    def handler(number, frame):
        """Its own kernel must not take the scratch memory of the one that waits."""
        if frame.f_code is signals.run_watched.__code__ and not handler.is_busy:
            handler.is_busy = True
            inside.append(PROGRAM.add_product(work.B, work.A, out=np.zeros_like(work.A)))
            handler.is_busy = False

    def pester():
        while not done.wait(0.002):
            os.kill(os.getpid(), signal.SIGINT)

    handler.is_busy = False
    signal.signal(signal.SIGINT, handler)
    (sender := threading.Thread(target=pester, daemon=True)).start()
    deadline = time.monotonic() + 0.6
    work.check_until(lambda: inside and time.monotonic() > deadline)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    work.check_until(lambda: time.monotonic() > deadline + 0.3)
    done.set()
    sender.join()
    assert all(np.array_equal(result, inside[0]) for result in [*inside, work.B @ work.A])


def other_threads_are_not_disturbed():
    work, over = Accumulation(), threading.Event()
    with ThreadPoolExecutor(1) as executor:
        calls = executor.submit(work.check_until, over.is_set)
        check_interrupt(PROGRAM.total, MILLION)
        over.set()
        calls.result()


def any_handler_runs_and_may_raise_anything():
    calls = []

    def count(number, frame):
        calls.append(number)
        if len(calls) == 3:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise TimeoutError

    def fork(number, frame):
        if child := os.fork():
            raise ChildProcessError(f"status {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}")

    signal.signal(signal.SIGALRM, count)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.05)
    with pytest.raises(TimeoutError):
        PROGRAM.total(MILLION)

    signal.signal(signal.SIGALRM, fork)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(ChildProcessError, match="status 7"):
        try:
            PROGRAM.total(MILLION)
        except RuntimeError:  # in the child, which has no workers
            os._exit(7)


def ctrl_c_stops_the_threads_of_pytorch_and_backward_passes():
    import torch

    torch.set_num_threads(3)
    tcdsl.set_num_threads(3)
    X, W = torch.rand(4 * 10**6, requires_grad=True), torch.rand(2 * 10**6, requires_grad=True)
    check_interrupt(PROGRAM.blur, X, W)

    out = torch.zeros(2 * 10**6 + 1)
    check_interrupt(PROGRAM.blur, X.detach(), W.detach(), out=out)
    assert out._version > 0, "autograd must know that it has changed"

    with mock.patch.object(launch, "run_watched", lambda *arguments: 0):  # the forward pass is as long
        Y = PROGRAM.blur(X, W)
    check_interrupt(Y.backward, torch.ones_like(Y))


SCENES = [
    ctrl_c_stops_kernels,
    ctrl_c_stops_loops,
    ctrl_c_reaches_a_main_thread_that_has_no_chunk_left,
    handlers_that_return_change_no_result,
    other_threads_are_not_disturbed,
    any_handler_runs_and_may_raise_anything,
    ctrl_c_stops_the_threads_of_pytorch_and_backward_passes,
]


def test_signals_during_kernels():
    script = f"""if True:
        import sys; sys.path.insert(0, {str(ROOT)!r})
        from tests.runtime.test_signals import SCENES
        for scene in SCENES:
            print(scene.__name__, flush=True)
            scene()"""
    done = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", script], stderr=subprocess.PIPE, text=True, timeout=200
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr


def polls_in(function, *shapes):
    specs = [tcdsl.Spec(shape, "float32") for shape in shapes]
    return tcdsl.compile(function, *specs).emit("llvm").count("call i32 @tcdsl.poll")


def test_short_kernels_do_not_poll_and_short_chunks_only_between_them():
    assert polls_in(PROGRAM.product, (64, 64), (64, 64)) == polls_in(PROGRAM.band, (20_000,)) == 0
    assert polls_in(PROGRAM.product, (512, 512), (512, 512)) == 2  # after each chunk, and after all


@pytest.mark.parametrize("count", [1, 3])
def test_strips_and_polls_change_no_result(monkeypatch, count):
    monkeypatch.setattr(threads, "_count", count)
    recipe, random = Recipe(Thresholds(poll_work=200)), np.random.default_rng(0)
    program = SimpleNamespace(**{name: following(PROGRAM[name], recipe) for name in PROGRAM})
    A, B, x = (random.integers(0, 5, shape).astype(np.float32) for shape in [(67, 301), (301, 45), 100_003])
    P = random.integers(0, 1000, 777, np.int32)
    np.testing.assert_array_equal(program.product(A, B), A @ B)
    np.testing.assert_array_equal(program.band(x), np.convolve(x, np.ones(17), "same"))
    np.testing.assert_array_equal(program.lookup(x, P), x[P])
    cells = np.add.outer(P, np.arange(203)) % 100
    sums = program.scatter(P, x[:203], out=np.zeros(100, np.float32))
    np.testing.assert_array_equal(sums, np.bincount(cells.ravel(), np.tile(x[:203], 777)))
    with pytest.raises(tcdsl.BoundsError):
        program.lookup(x[:900], P)


def test_the_watch_compiles_for_arm():
    arm = cpu_target("neoverse-n1")
    assert "PyErr_CheckSignals" in jit.assembly(signals.signals_llvm(arm), arm)
