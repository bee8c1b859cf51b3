"""Signals that arrive during a long kernel. Those that are to be stopped would run for many minutes."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tcdsl
from tcdsl.runtime import jit, launch, signals, threads
from tcdsl.runtime.targets import cpu_target
from tcdsl.schedule.cpu import polls

SOURCE = """
def add_product(float(N, K) A, float(K, M) B) -> (float(N, M) Y) { Y(n, m) += A(n, k) * B(k, m) }
def total(float(N) X) -> (S) { S +=! sin(X(i) * X(j)) }
def product(float(N, K) A, float(K, M) B) -> (Y) { Y(n, m) +=! A(n, k) * B(k, m) }
def scatter(int(N) P, float(M) X) -> (float(100) H) { H((P(i) + j) % 100) += X(j) }
def blur(float(N) X, float(K) W) -> (Y) { Y(i) +=! X(i + k) * W(k) }
def rests(double(N) X) -> (Y) { Y(i) +=! (X(i) * 1e300) % (X(j) * 1e-300) }
def attend(float(N, D) X) -> (Y) { S(i, j) +=! X(i, d) * X(j, d)  M(i) max=! S(i, j)  Y(i) +=! exp(S(i, j) - M(i)) }
def pairs(float(N) X, float(M) Z) -> (Y) { Y(i) +=! tanh(X(i) * Z(j)) }
def band(float(N) X) -> (Y) { Y(i) +=! X(k) where i in 0:N, k in 0:N, if i - 8 <= k && k <= i + 8 }
def lookup(float(N) X, int(M) P) -> (Y) { Y(i) = X(P(i)) }
"""
PROGRAM = tcdsl.define(SOURCE)
MILLION = np.linspace(0, 1, 10**6, dtype=np.float32)


def wide(rows, columns):
    return np.broadcast_to(MILLION[:columns], (rows, columns))


ENDLESS = {
    "one total": lambda: (PROGRAM.total, MILLION),
    "a product": lambda: (PROGRAM.product, wide(2000, 10**6), wide(10**6, 2000)),
    "a group": lambda: (PROGRAM.attend, wide(300_000, 256)),
    "slow library calls": lambda: (PROGRAM.rests, MILLION.astype(np.float64)),
    "a gradient": lambda: (tcdsl.grad(PROGRAM.pairs), MILLION, MILLION, MILLION),
}


def send(delay=0.05):
    threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()


def check_interrupt(call):
    """The signal follows the start of the kernel: one that came while it compiled would prove nothing."""

    def send_and_run(*arguments):
        launch.run_watched = signals.run_watched
        send()
        return signals.run_watched(*arguments)

    launch.run_watched = send_and_run
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        call()
    check_usable()


def check_usable():
    A = np.arange(300 * 300, dtype=np.float32).reshape(300, 300) % 5
    np.testing.assert_array_equal(PROGRAM.product(A, A), A @ A)


def in_new_process(script):
    """So that a signal cannot reach pytest, and a kernel that does not stop is killed."""
    tests = Path(__file__).parent
    prelude = f"import sys; sys.path[:0] = {[str(tests), str(tests.parent)]}\nfrom test_signals import *\n"
    command = [sys.executable, "-W", "ignore", "-c", prelude + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert (done.returncode, done.stderr) == (0, "")


def test_ctrl_c_stops_a_kernel():
    in_new_process("""
        for make in ENDLESS.values():
            function, *arguments = make()
            kernel = tcdsl.compile(function, *arguments)
            for count in 1, 3:
                tcdsl.set_num_threads(count)
                check_interrupt(lambda: kernel(*arguments))

        P, H = np.zeros(10**6, np.int32), np.zeros(100, np.float32)
        kernel = tcdsl.compile(PROGRAM.scatter, P, MILLION)
        check_interrupt(lambda: kernel(P, MILLION, out=H))
    """)


def test_ctrl_c_reaches_a_main_thread_that_has_no_chunk_left():
    in_new_process("""
        from loop_kernels import buffers, call, index, kernel_of, op
        from tcdsl.codegen.llvm import print_llvm
        from tcdsl.runtime.launch import LoadedKernel
        from tcdsl.schedule.loops import Address, For, Let, Load, Parallel, Store

        # The main thread, which takes the first chunk, has just enough to do for a worker to take the second.
        ends, y = np.int64([10**8, 10**15]), np.zeros(32, np.int64)
        (Ends, Y), c, i, end = buffers(ends, y), index("c"), index("i"), index("end")
        cell = Address(Y, op("*", c, 16))
        loop = For(i, index(0), end, 1, (Store(cell, op("+", Load(cell), i)),))
        kernel = polls.with_polls(kernel_of([Ends, Y], [Parallel(c, 2, (), (Let(end, Load(Address(Ends, c))), loop))]))
        host = cpu_target(None)
        loaded = LoadedKernel(jit.compile_object(print_llvm(kernel, host), host), 2, 0, 0, 2, polls=True)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tcdsl.set_num_threads(2)
        total = 10**8 * (10**8 - 1) // 2
        threading.Thread(target=lambda: (wait_until(lambda: y[0] == total and y[16]), send()), daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            call(loaded, ends, y)
    """)


def wait_until(condition):
    while not condition():
        time.sleep(0.005)


def test_ctrl_c_stops_pytorch_calls_and_their_backward_passes():
    in_new_process("""
        import torch
        from tcdsl.runtime.launch import LoadedKernel

        torch.set_num_threads(3)
        X, W = torch.rand(4 * 10**6, requires_grad=True), torch.rand(2 * 10**6, requires_grad=True)

        check_interrupt(lambda: PROGRAM.blur(X, W))

        out = torch.zeros(2 * 10**6 + 1)
        check_interrupt(lambda: PROGRAM.blur(X.detach(), W.detach(), out=out))
        assert out._version > 0, "autograd must know that it has changed"

        forward, LoadedKernel.run = LoadedKernel.run, lambda *arguments: None
        Y = PROGRAM.blur(X, W)
        LoadedKernel.run = forward
        check_interrupt(lambda: Y.backward(torch.ones_like(Y)))
    """)


def test_handlers_that_return_and_other_threads_get_whole_results():
    in_new_process("""
        from concurrent.futures import ThreadPoolExecutor

        tcdsl.set_num_threads(2)
        random = np.random.default_rng(0)
        A, B, start = (random.integers(0, 3, (900, 900)).astype(np.float32) for _ in range(3))
        expected, other = start + A @ B, B @ A
        assert tcdsl.compile(PROGRAM.add_product, A, B).workspace_bytes > 0

        def repeat(is_over):
            while not is_over():
                np.testing.assert_array_equal(PROGRAM.add_product(A, B, out=start.copy()), expected)

        # This handler calls a kernel too, which must not take the scratch memory of the one that waits.
        inside = []

        def handler(number, frame):
            if frame.f_code is signals.run_watched.__code__ and not inside:
                inside.append(None)
                inside[0] = PROGRAM.product(B, A)

        PROGRAM.product(B, A)
        signal.signal(signal.SIGINT, handler)
        done = threading.Event()

        def pester():
            while not done.wait(0.002):
                os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=pester, daemon=True).start()
        deadline = time.monotonic() + 0.6
        repeat(lambda: inside and time.monotonic() > deadline)
        np.testing.assert_array_equal(inside[0], other)

        signal.signal(signal.SIGINT, signal.SIG_IGN)
        deadline = time.monotonic() + 0.3
        repeat(lambda: time.monotonic() > deadline)
        done.set()

        over, kernel = threading.Event(), tcdsl.compile(PROGRAM.total, MILLION)
        with ThreadPoolExecutor(1) as executor:
            calls = executor.submit(repeat, over.is_set)
            check_interrupt(lambda: kernel(MILLION))
            over.set()
            calls.result()
    """)


def test_a_handler_runs_inside_a_kernel_and_may_raise_anything():
    in_new_process("""
        calls, kernel = [], tcdsl.compile(PROGRAM.total, MILLION)

        def handler(number, frame):
            calls.append(number)
            if len(calls) == 3:
                raise TimeoutError("enough")

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2, 0.05)
        with pytest.raises(TimeoutError, match="enough"):
            kernel(MILLION)
        signal.setitimer(signal.ITIMER_REAL, 0)

        def fork(number, frame):
            if child := os.fork():
                sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

        signal.signal(signal.SIGALRM, fork)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(RuntimeError, match="forked"):
            kernel(MILLION)
    """)


def polls_in(function, *shapes):
    specs = [tcdsl.Spec(shape, "float32") for shape in shapes]
    return tcdsl.compile(function, *specs).emit("llvm").count("call i32 @tcdsl.poll")


def test_short_kernels_do_not_poll_and_short_chunks_only_between_them():
    assert polls_in(PROGRAM.product, (64, 64), (64, 64)) == polls_in(PROGRAM.band, (20_000,)) == 0
    assert polls_in(PROGRAM.product, (512, 512), (512, 512)) == 2  # after each chunk, and after all


@pytest.mark.parametrize("count", [1, 3])
def test_strips_and_polls_change_no_result(monkeypatch, count):
    monkeypatch.setattr(polls, "_FUEL", 200)
    monkeypatch.setattr(polls, "_STRETCH", 50)
    monkeypatch.setattr(threads, "_count", count)
    program, random = tcdsl.define(SOURCE), np.random.default_rng(0)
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
