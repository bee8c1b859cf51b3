"""tcdsl in whole processes: many threads, workers, a shared cache, being killed, and exiting."""

import os
import pickle
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import tcdsl
from tcdsl import cli
from tcdsl.driver import routine
from tcdsl.runtime.disk_cache import CODE
from tests.support.paths import ROOT
from tests.support.sweeps import long

ROUNDS = int(os.environ.get("TCDSL_TEST_ROUNDS", "1"))

SOURCE = "def f(float(N, K) A, float(K, M) B) -> (Y) { Y(i, j) +=! A(i, k) * B(k, j) }"
PRELUDE = f'''
import os, signal, sys, threading, time
import numpy as np
import tcdsl

def define():
    return tcdsl.define({SOURCE!r}).f

def arrays(n):
    """Small integers, whose sums are exact."""
    return np.random.default_rng(n).integers(-3, 4, (3, n, n)).astype(np.float32)

def check(f, n):
    A, B, _ = arrays(n)
    assert np.array_equal(f(A, B), A @ B)

def check_gradient(g, n):
    A, B, d_Y = arrays(n)
    assert np.array_equal(g(A, B, d_Y), (d_Y @ B.T, A.T @ d_Y))
'''


@pytest.fixture
def start(tmp_path):
    """`start(script, *words)` is a running process. Any that outlives the test is ended with its children."""
    started = []

    def start(script, *words):
        path = tmp_path / f"script{len(started)}.py"
        path.write_text(PRELUDE + textwrap.dedent(script))
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-W", "ignore::DeprecationWarning", path, *words]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


def finish(process, status=0):
    out, err = process.communicate(timeout=80)
    assert (process.returncode, err) == (status, "")
    return out


@pytest.mark.parametrize("round", range(ROUNDS))
def test_eight_threads_make_the_first_calls_of_a_process(start, cache_folder, round):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-4)
        tcdsl.set_num_threads(3)
        barrier, shared = threading.Barrier(8), {}

        def work(number):
            barrier.wait()
            f = shared.setdefault("f", define())
            A, B, _ = arrays(8)
            firsts = [
                lambda: check_gradient(tcdsl.grad(f), 9),
                lambda: np.testing.assert_array_equal(tcdsl.einsum("ij,kj", A, B), A @ B.T),
                lambda: np.testing.assert_array_equal(tcdsl.ops.linear(A, B), A @ B.T),
                lambda: np.testing.assert_array_equal(tcdsl.jvp(f, "A")(A, B, B), B @ B),
            ]
            firsts[number % 4]()
            for _ in range(20):
                check(f, 160)
                check(f, 10 + number)

        with ThreadPoolExecutor(8) as pool:
            print(len(list(pool.map(work, range(8)))))
    """
    assert finish(start(script)) == "8\n"


@pytest.mark.parametrize(
    "library, method", [("numpy", "fork"), ("numpy", "spawn"), ("torch", "fork"), long("torch", "spawn")]
)
def test_forked_and_spawned_workers_take_pickled_functions(start, cache_folder, library, method):
    script = """
        import multiprocessing
        library = __import__(sys.argv[1])

        def use(f, g, kernel):
            check(f, 160), check_gradient(g, 160), check(kernel, 160)
            A, B, d_Y = arrays(160)
            if library is not np:
                leaf = library.from_numpy(A).requires_grad_()
                f(leaf, library.from_numpy(B)).backward(library.from_numpy(d_Y))
                assert np.array_equal(leaf.grad, d_Y @ B.T)
            try:
                f(A, B[1:])
            except tcdsl.ShapeError as error:
                return tcdsl.grad(f, "B"), error

        if __name__ == "__main__":
            f = define()
            things = f, tcdsl.grad(f), tcdsl.compile(f, *arrays(160)[:2])
            if library is not np:
                library.set_num_threads(2)
            _, expected = use(*things)
            with multiprocessing.get_context(sys.argv[2]).Pool(1) as pool:
                g, error = pool.apply(use, things)
                pool.apply(check, (f, 161))
                pool.close(), pool.join()
            A, B, d_Y = arrays(160)
            assert np.array_equal(g(A, B, d_Y), A.T @ d_Y) and str(error) == str(expected)
            print("done")
    """
    assert finish(start(script, library, method)) == "done\n"


def test_a_function_that_arrives_with_every_task_is_compiled_once(monkeypatch):
    built, build = [], routine.CpuCall
    monkeypatch.setattr(routine, "CpuCall", lambda *args: built.append(args) or build(*args))
    program, A = tcdsl.define(SOURCE, "tasks.tc"), np.eye(2, dtype=np.float32)
    for _ in range(3):
        copy, f, g = pickle.loads(pickle.dumps((program, program.f, tcdsl.grad(program.f, "A"))))
        for result in copy.f(A, A), f(A, A), g(A, A, A), tcdsl.grad(f, "B")(A, A, A):
            assert result.tolist() == A.tolist()
    assert len(built) <= 4


@pytest.mark.parametrize("round", range(ROUNDS))
def test_a_fork_while_another_thread_makes_the_first_call(start, round):
    script = """
        import faulthandler
        first = threading.Thread(target=lambda: check_gradient(tcdsl.grad(define()), 5))
        first.start()
        children = []
        for module in ("lark", "tcdsl.driver.pipeline"):  # which are imported on first use
            while module not in sys.modules and first.is_alive():
                time.sleep(0.0005)
            if (child := os.fork()) == 0:
                faulthandler.dump_traceback_later(30, exit=True)
                check_gradient(tcdsl.grad(define()), 6)
                os._exit(0)
            children.append(child)
        print({os.waitpid(child, 0)[1] for child in children})
    """
    assert finish(start(script)) == "{0}\n"


@pytest.mark.parametrize("round", range(ROUNDS))
def test_a_clean_exit_while_threads_compile_and_run(start, round):
    script = """
        import atexit, itertools
        tcdsl.set_num_threads(3)
        f, A = define(), np.ones((700, 700), np.float32)
        f(A, A)
        atexit.register(lambda: print(check(f, 3) or "done"))

        def keep_running():
            while True:
                f(A, A)

        def keep_compiling():
            for n in itertools.count(100):
                check(f, n)

        for target in keep_running, keep_compiling, keep_compiling:
            threading.Thread(target=target, daemon=True).start()
        time.sleep(0.2)
        sys.exit(7)
    """
    assert finish(start(script), 7) == "done\n"


def test_four_processes_fill_one_cache_and_one_is_killed_while_writing(start, cache_folder):
    script = """
        from tcdsl.runtime import store

        def die_halfway(descriptor, mode):
            class Dying(type(file := open(descriptor, mode, buffering=0, closefd=False))):
                def write(self, data):
                    if b"ELF" in data or len(data) > 3000:
                        file.write(data[: len(data) // 2])
                        os.kill(os.getpid(), signal.SIGKILL)
                    return file.write(data)
            return Dying(descriptor, mode)

        if sys.argv[1] == "dies":
            store.open = die_halfway
        f = define()
        if sys.argv[1] == "dies":
            check(f, 4)  # which no other has kept
        for n in (5, 6, 7):
            check(f, n), check_gradient(tcdsl.grad(f), n)
        print("compiled" if "tcdsl.driver.pipeline" in sys.modules else "loaded")
    """
    dying, *others = [start(script, word) for word in ("dies", "lives", "lives", "lives")]
    finish(dying, -signal.SIGKILL)
    assert "compiled\n" in [finish(process) for process in others]
    assert len(list(CODE.folder.glob("*.part"))) == 1
    assert all(CODE.read(path.stem) for path in CODE.folder.glob("*.tcdsl"))
    assert finish(start(script, "lives")) == "loaded\n"
    assert cli.main(["cache", "clear"]) == 0 and not list(CODE.folder.iterdir())


@pytest.fixture
def copying(tmp_path, monkeypatch):
    """The words of a command that would replace out/y.npz."""
    monkeypatch.chdir(tmp_path)
    Path("f.tc").write_text("def f(float(N) X) -> (Y) { Y(i) = X(i) }")
    np.save("x.npy", np.ones(10_000, np.float32))
    Path("out").mkdir()
    Path("out/y.npz").write_text("mine")
    yield ["run", "f.tc", "--target", "reference", "-o", "out/y.npz"]
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == {"y.npz": b"mine"}


def test_a_full_disk_leaves_the_old_output(start, copying):
    script = """
        import resource, tcdsl.cli
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        sys.stderr = sys.stdout
        sys.exit(tcdsl.cli.main(sys.argv[1:]))
    """
    assert finish(start(script, *copying, "X=x.npy"), 1) == "tcdsl: out/y.npz: File too large\n"


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", -signal.SIGTERM)])
def test_a_command_that_is_stopped_while_writing_leaves_the_old_output(start, copying, name, status):
    script = f"""
        import tcdsl.cli
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def stop(stream, *args, **kwargs):
            stream.write(bytes(20_000))
            signal.raise_signal(signal.{name})

        np.lib.format.write_array = stop
        sys.exit(tcdsl.cli.main(sys.argv[1:]))
    """
    assert finish(start(script, *copying, "X=x.npy"), status) == ""


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("given", ["X=objects.npy", "X=objects.npz", "objects.npz", "X=pickle.npy"])
def test_no_pickle_is_loaded(copying, given, capsys):
    objects = np.array([MakesAFolder()])
    np.save("objects.npy", objects)
    np.savez("objects.npz", X=objects)
    objects.dump("pickle.npy")
    assert cli.main([*copying, given]) == 1
    assert "save numeric arrays" in capsys.readouterr().err
    assert not Path("unpickled").exists()


def test_the_dask_example(start, cache_folder):
    script = f"import runpy; runpy.run_path({str(ROOT / 'examples' / 'dask_blocks.py')!r}, run_name='__main__')"
    out, err = (process := start(script)).communicate(timeout=80)
    assert process.returncode == 0, err
    differences = [float(line.split()[-1]) for line in out.splitlines()]
    assert len(differences) == 2 and max(differences) < 1e-12
