"""Parallel loops, the thread pool and scratch memory."""

import ctypes
import ctypes.util
import os
import struct
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tcdsl.codegen import abi
from tcdsl.codegen.llvm import print_llvm
from tcdsl.ir.loops.nodes import Address, Buffer, For, If, Let, Load, Parallel, Section, Space, Store
from tcdsl.ir.types import Type
from tcdsl.runtime import jit, launch, scratch, threads
from tcdsl.runtime.targets import cpu_target
from tcdsl.runtime.threads import get_num_threads, set_num_threads
from tcdsl.support.errors import Error
from tests.support.loop_kernels import buffers, call, index, kernel_of, load, op
from tests.support.paths import ROOT

ZERO = index(0)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def default_threads(monkeypatch):
    monkeypatch.setattr(threads, "_count", None)
    monkeypatch.setattr(threads, "_fallback", None)
    monkeypatch.setattr(threads, "torch_threads", lambda: 0)  # as if no other test had imported PyTorch
    monkeypatch.setattr(threads, "_rationed", {})
    monkeypatch.setattr(threads, "quota_cores", lambda: None)
    monkeypatch.delenv("TCDSL_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def summing(chunks, length=200):
    """Adds `sum(range(length)) * chunk` to each element, by way of private and then shared memory."""
    (Y,) = buffers(np.zeros(chunks, np.int64))
    total = Address(Buffer("total", Type.INT64, Space.PRIVATE, 64, 1), ZERO)
    shared = Buffer("shared", Type.INT64, Space.WORKSPACE, 64, chunks)
    c, d, k, end = index("c"), index("d"), index("k"), index("end")
    first = (
        Store(total, ZERO),
        For(k, ZERO, end, 1, (Section("nothing", ()), Store(total, op("+", Load(total), op("*", k, c))))),
        Store(Address(shared, op("-", index(chunks - 1), c)), Load(total)),
    )
    moved = Load(Address(shared, op("-", index(chunks - 1), d)))
    second = (Store(Address(Y, d), op("+", Load(Address(Y, d)), moved)),)
    body = [Parallel(c, chunks, (Let(end, index(length)),), first), Parallel(d, chunks, (), second)]
    return kernel_of([Y], body, workspace=64 + 8 * chunks, private=72)


def check(loaded, chunks, calls=20):
    y = np.zeros(chunks, np.int64)
    for _ in range(calls):
        assert call(loaded, y) is None
    np.testing.assert_array_equal(y, np.arange(chunks) * sum(range(200)) * calls)


@pytest.mark.parametrize("chunks", [0, 1, 2, 7, 1000])
def test_each_chunk_runs_once(chunks):
    loaded = load(summing(chunks))
    for count in (1, 2, 5, 16, 3):
        set_num_threads(count)
        check(loaded, chunks)
        time.sleep(0.002)  # the workers fall asleep
        check(loaded, chunks)


def meeting(workers):
    """Each chunk raises its flag and waits, though not for ever, until it has seen every other flag."""
    (F,) = buffers(np.zeros(1, np.int64))
    c, other = index("c"), index("other")
    flag = Load(Address(F, other))
    # The call keeps LLVM from reading the flag only once.
    poll = (Section("pause", (Store(Address(F, index(2 * workers)), ZERO),)),)
    for depth in range(3):
        poll = (For(index(f"turn{depth}"), ZERO, index(1500), 1, (If(op("==", flag, 0), poll),)),)
    seen = Address(F, c, workers)
    wait = For(other, ZERO, index(workers), 1, (*poll, Store(seen, op("+", Load(seen), flag))))
    return kernel_of([F], [Parallel(c, workers, (), (Store(Address(F, c), index(1)), wait))])


def check_meeting(workers):
    set_num_threads(workers)
    flags = np.zeros(2 * workers + 1, np.int64)
    call(load(meeting(workers)), flags)
    assert flags[workers:-1].tolist() == [workers] * workers


@pytest.mark.parametrize("workers", [2, 6, 3])
def test_workers_run_at_the_same_time(workers):
    check_meeting(workers)


def test_the_gil_is_released_and_a_busy_pool_delays_nobody():
    other = load(summing(9))
    set_num_threads(2)
    # Two chunks wait for a third flag, which Python raises.
    (F,) = buffers(np.zeros(1, np.int64))
    loop = meeting(3).body[0]
    waiting = load(kernel_of([F], [Parallel(loop.variable, 2, (), loop.body)]))
    flags = np.zeros(7, np.int64)
    caller = threading.Thread(target=call, args=(waiting, flags))
    caller.start()
    while caller.is_alive() and not flags[:2].all():
        time.sleep(0.001)
    check(other, 9)
    flags[2] = 1
    caller.join()
    assert flags[3:5].tolist() == [3, 3]


def run_with(parallel_for, chunks=50, count=4):
    kernel, host = summing(chunks), cpu_target(None)
    library = jit.LinkedCode(jit.compile_object(print_llvm(kernel, host), host), [abi.ENTRY])
    memory = scratch.Scratch(abi.scratch_bytes(kernel.workspace_bytes, kernel.private_bytes, count))
    y = np.zeros(chunks, np.int64)
    address = ctypes.cast(parallel_for, ctypes.c_void_p).value
    frame = struct.pack("5P", memory.address, memory.error_address, address, count, y.ctypes.data)
    assert ctypes.CFUNCTYPE(ctypes.c_int)(library.addresses[abi.ENTRY])(frame) == 0
    np.testing.assert_array_equal(y, np.arange(chunks) * sum(range(200)))


@pytest.mark.parametrize("calls", [1, 4, 9])
def test_any_number_of_workers_may_turn_up(calls):
    work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

    @ctypes.CFUNCTYPE(None, work, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    def parallel_for(function, job, count, flags):
        for _ in range(calls):
            function(job)

    run_with(parallel_for)


def test_python_threads_compile_and_run_at_once():
    set_num_threads(3)
    shared = load(summing(33))

    def work(chunks):
        check(load(summing(chunks)), chunks)
        check(shared, 33, calls=200)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(work, range(2, 14)))


def in_new_process(script):
    prelude = f"import sys; sys.path.insert(0, {str(ROOT)!r})\nfrom tests.runtime.test_threads import *\n"
    command = [sys.executable, "-W", "ignore", "-c", prelude + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=50, check=False)
    assert (done.returncode, done.stderr) == (0, "")


def thread_count():
    return len(os.listdir("/proc/self/task"))


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs GCC's OpenMP runtime")
def test_openmp_can_stand_in_for_the_pool():
    in_new_process('run_with(ctypes.CDLL(ctypes.util.find_library("gomp")).GOMP_parallel)')


@on_linux
def test_threads_start_only_when_needed():
    in_new_process("""
        before = thread_count()
        for count, chunks, started in (1, 9, 0), (4, 1, 0), (4, 2, 1), (4, 9, 3), (2, 9, 3), (6, 9, 5):
            set_num_threads(count)
            check(load(summing(chunks)), chunks)
            assert thread_count() == before + started, (count, chunks)
        time.sleep(0.05)
        start = time.process_time()
        time.sleep(0.1)
        assert time.process_time() - start < 0.05, "idle workers must sleep"
    """)


def test_fork_and_exit_while_kernels_run():
    in_new_process("""
        set_num_threads(3)
        loaded = load(summing(40))
        check(loaded, 40)

        y = np.zeros(40, np.int64)

        def keep_running():
            while True:
                call(loaded, y)

        def keep_compiling():
            while True:
                load(summing(3))
                time.sleep(0.001)

        for target in keep_running, keep_compiling:
            threading.Thread(target=target, daemon=True).start()
        for _ in range(3):
            if (child := os.fork()) == 0:
                check(loaded, 40)
                check_meeting(3)
                os._exit(0)
            check(loaded, 40)
            assert os.waitpid(child, 0)[1] == 0
    """)


@on_linux
def test_a_kernel_runs_when_no_thread_can_start():
    in_new_process("""
        import resource
        from pathlib import Path
        from tcdsl.runtime.pool import parallel_for

        set_num_threads(4)
        loaded, _, before = load(summing(40)), parallel_for(), thread_count()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (4 << 20), limits[1]))  # no room for a stack
        check(loaded, 40)
        assert thread_count() == before
        resource.setrlimit(resource.RLIMIT_AS, limits)
        check_meeting(4)
    """)


def test_scratch_bytes_follow_the_thread_count(monkeypatch):
    loaded, sizes = load(summing(3)), []
    monkeypatch.setattr(launch, "reserve", lambda size: sizes.append(size) or scratch.reserve(size))
    for count in (1, 2, 3, 8):
        set_num_threads(count)
        check(loaded, 3, calls=1)
    assert sizes == [256, 384, 512, 512]


def test_scratch_is_kept_per_thread_unless_large():
    kept = scratch.reserve(5 << 20)
    assert kept.address % 4096 == 0
    assert scratch.reserve(100) is kept
    assert scratch.reserve(scratch.MAX_KEPT_BYTES + 1) is not scratch.reserve(100) is kept
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(scratch.reserve, 100).result() is not kept


def test_scratch_that_keeps_growing_is_seldom_replaced():
    with ThreadPoolExecutor(1) as executor:
        blocks = set(executor.map(scratch.reserve, range(4096, 1 << 20, 4096)))
    assert len(blocks) <= 9


@pytest.mark.parametrize("size", [2**60, 2**70])
def test_impossible_scratch_is_a_memory_error(size):
    with pytest.raises(MemoryError, match="scratch memory"):
        scratch.reserve(size)


@pytest.mark.parametrize(
    ("ours", "openmp", "expected"),
    [("3", "5", 3), (" 7 ", "", 7), ("", "5", 5), ("", "6,2", 6), ("", "many", None), ("", "0", None)],
)
def test_default_thread_count(monkeypatch, ours, openmp, expected):
    monkeypatch.setenv("TCDSL_NUM_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(11), raising=False)
    assert get_num_threads() == (expected or 11)


@pytest.mark.parametrize("text", ["0", "-2", "two", "1.5", "99999", "9" * 5000], ids=lambda text: text[:6])
def test_a_bad_variable_is_an_error(monkeypatch, text):
    monkeypatch.setenv("TCDSL_NUM_THREADS", text)
    with pytest.raises(Error, match="TCDSL_NUM_THREADS"):
        get_num_threads()


@pytest.mark.parametrize(
    ("count", "error"),
    [
        (0, ValueError),
        (-1, ValueError),
        (10**6, ValueError),
        (2.0, TypeError),
        ("2", TypeError),
        (True, TypeError),
    ],
)
def test_a_bad_count_changes_nothing(count, error):
    set_num_threads(np.int64(3))
    with pytest.raises(error) as caught:
        set_num_threads(count)
    assert isinstance(caught.value, Error)
    assert get_num_threads() == 3
