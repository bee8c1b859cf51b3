"""The `tcdsl` command: what it prints and writes, and its exit status."""

import io
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tcdsl
from tcdsl import cli
from tcdsl.api.function import routine_of
from tcdsl.tuning import measure
from tests.support.paths import ROOT

BLUR = "def blur(num(N) X, num(K) W, int s = 1, num a = 1) -> (Y) {\n  Y(i) +=! a * X(s*i + k) * W(k)\n}\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("blur.tc").write_text(BLUR)
    Path("past.tc").write_text("def f(float(N) X) -> (Y) { Y(i) = X(i + 1) where i in 0:N }")
    Path("lookup.tc").write_text("def f(float(N) X, int(M) P) -> (Y) { Y(i) = X(P(i)) }")
    Path("bad.tc").write_text("def f(float(N) X) -> (Y) { Y(i) = }")
    Path("empty.tc").write_text("")
    np.save("x.npy", np.float32([1, 2, 3, 4]))
    np.save("w.npy", np.float32([1, 10]))
    np.save("p.npy", np.int32([0, 9]))
    np.save("objects.npy", np.array([{}, 1], object))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-3])
    Path("cut.npz").write_bytes(b"PK\x03\x04")


@pytest.fixture
def command(capsys):
    def run(line, status=0):
        code = cli.main(line.split())
        out, err = capsys.readouterr()
        assert code == status, err
        return err if status else out

    return run


def test_check(command, golden):
    text = command("check blur.tc") + command("check blur.tc --size N=9 --size K=3,s=2")
    golden("cli/check.txt", text)
    assert "float32(4) Y" in text and "proved in bounds" in text
    text = command("check lookup.tc --size N=2,M=2")
    assert "1 check that the kernel makes" in text and "X(P(i)) stays inside X (line 1)" in text
    assert command("check conv").count("def ") == len(tcdsl.library("conv"))


def test_complex_arrays_scalars_and_gradients(command):
    np.save("z.npy", np.complex64([1j, 2]))
    assert command("run blur.tc X=z.npy W=z.npy a=1-2j -o y.npy") == "Y: complex64 (1,)\n"
    assert np.load("y.npy") == 3 - 6j
    assert "conj" in command("grad blur.tc --dtype complex64") and "conj" not in command("grad blur.tc")


def test_check_shows_ranges_that_follow_other_indices_and_guards(command):
    Path("tail.tc").write_text("def f(float(N) X) -> (Y) { Y(i) +=! X(k) where i in 0:N, k in i:N - i, if X(k) > 0 }")
    assert "    i in 0:9\n    k in i:9 - i (reduced)\n    if X(k) > 0\n" in command("check tail.tc --size N=9")


def test_grad_from_standard_input(command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(BLUR.encode())))
    backward = tcdsl.define(command("grad - --wrt W")).blur_grad
    assert backward([1, 2, 3], [0, 0], d_Y=[1, 10]).tolist() == [21, 32]


def test_emit_kernel(command):
    blur, specs = tcdsl.define(BLUR).blur, [tcdsl.Spec(n, "float64") for n in (9, 3)]
    line = "emit-kernel blur.tc --size N=9,K=3 --dtype double"
    assert command(line).strip() == tcdsl.compile(blur, *specs).emit("llvm").strip()
    assert command(f"{line} --grad W --emit ir -o kernel.tc") == ""
    assert routine_of(tcdsl.load("kernel.tc").blur_grad).definition.outputs == ("d_W",)
    assert "fm" in command(f"{line} --grad --target cpu:haswell --emit asm")


def test_emit_kernel_with_run_time_sizes(command):
    specs = [tcdsl.Spec(tcdsl.Dynamic(typical), "float32") for typical in (99, None)]
    kernel = tcdsl.compile(tcdsl.define(BLUR).blur, *specs)
    assert command("emit-kernel blur.tc --size N=99 --dynamic K,N").strip() == kernel.emit("llvm").strip()
    text = command("emit-kernel blur.tc --size K=300 --dynamic N --grad W --d double --emit ir")
    assert text.startswith("# s=1, N=Dynamic(1024), K=300\n") and "double(N) X" in text


@pytest.mark.parametrize(
    "inputs", ["X=x.npy W=w.npy --size s=2 a=0.5", "blur all.npz s=2 a=0.5", "X=all.npz W=w.npy s=2 a=.5"]
)
def test_run(command, inputs):
    np.savez("all.npz", X=np.load("x.npy"), W=np.load("w.npy"), other=1)
    assert command(f"run blur.tc {inputs} -o out.npz") == "Y: float32 (2,)\n"
    assert np.load("out.npz")["Y"].tolist() == [10.5, 21.5]


def test_run_with_starting_values_and_an_output_named_file(command):
    Path("onto.tc").write_text("def f(float(N) X) -> (file) { file(i) += X(i) }")
    command("run onto.tc X=x.npy file=x.npy -o out.npz")
    assert np.load("out.npz")["file"].tolist() == [2, 4, 6, 8]


def piped(name):
    """A FIFO that gives the file's content once, with a first read that comes up short."""
    content, path = Path(name).read_bytes(), f"pipe-{name}"
    os.mkfifo(path)

    def feed():
        with open(path, "wb", buffering=0) as stream:
            stream.write(content[:1])
            time.sleep(0.02)
            stream.write(content[1:])

    threading.Thread(target=feed, daemon=True).start()
    return path


@pytest.mark.parametrize("inputs", ["X={x} W={w}", "{both}", "X={both} W={both}"])
def test_run_from_pipes(command, inputs):
    x = np.arange(50_000, dtype=np.float32)  # more than a pipe holds
    np.save("x.npy", x)
    np.savez_compressed("both.npz", X=x, W=np.load("w.npy"))
    pipes = {Path(name).stem: piped(name) for name in ("x.npy", "w.npy", "both.npz") if Path(name).stem in inputs}
    command(f"run {piped('blur.tc')} {inputs.format(**pipes)} -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), x[:-1] + 10 * x[1:])


@pytest.mark.parametrize("name", ["cut.npy", "cut.npz"])
def test_a_pipe_that_ends_early(command, name):
    assert "is damaged" in command(f"run blur.tc X={piped(name)} W=w.npy -o y.npy", 1)


def test_one_file_as_an_input_and_as_starting_values(command):
    Path("add.tc").write_text("def f(float(N) X) -> (Y) { Y(i) += X(N - 1 - i) }")
    command("run add.tc X=x.npy Y=x.npy -o y.npy")
    assert np.load("y.npy").tolist() == [5, 5, 5, 5]


def test_output_to_a_file_that_the_shell_opened_for_appending(command):
    Path("log").write_bytes(b"kept")
    with open("log", "ab") as log:
        assert command(f"run blur.tc X=x.npy W=w.npy -o /dev/fd/{log.fileno()}") == ""
    content = Path("log").read_bytes()
    assert content[:4] == b"kept" and np.load(io.BytesIO(content[4:]))["Y"].tolist() == [21, 32, 43]


def test_run_to_a_npy_file(command):
    assert command("run blur.tc X=x.npy W=w.npy -o y.npy") == "Y: float32 (3,)\n"
    assert np.load("y.npy").tolist() == [21, 32, 43]
    Path("two.tc").write_text("def f(float(N) X) -> (A, B) { A(i) = X(i)\n B +=! X(i) }")
    assert "can hold one array, but f gives A, B" in command("run two.tc X=x.npy -o y.npy", 1)
    assert np.load("y.npy").tolist() == [21, 32, 43]


def test_run_on_bfloat16(command):
    np.save("b.npy", np.array([1, 2], ml_dtypes.bfloat16))
    command("run blur.tc X=b.npy W=b.npy -o out.npz --target reference")
    assert np.load("out.npz")["Y"].view(ml_dtypes.bfloat16).tolist() == [5]


def test_a_failed_run_keeps_the_old_output(command):
    Path("out.npz").write_text("mine")
    before = sorted(os.listdir())
    assert "9" in command("run lookup.tc X=x.npy P=p.npy -o out.npz", 1)
    assert Path("out.npz").read_text() == "mine"
    assert sorted(os.listdir()) == before


def test_output_follows_a_link_and_keeps_permissions(command):
    Path("real.tc").touch(0o600)
    Path("link.tc").symlink_to("real.tc")
    command("emit-kernel blur.tc --size N=4,K=2 --target reference -o link.tc")
    assert Path("link.tc").is_symlink() and "def blur" in Path("real.tc").read_text()
    assert Path("real.tc").stat().st_mode & 0o777 == 0o600


def test_bench(command, monkeypatch):
    monkeypatch.setattr(measure, "best_time", lambda call: call() is None or 1e-6)
    monkeypatch.setattr(measure, "peak_flops", lambda type: 8e9)
    monkeypatch.setattr(measure, "peak_bandwidth", lambda: 16e9)
    Path("dot.tc").write_text("def dot(num(N) A, num(N) B) -> (S) { S +=! A(i) * B(i) }")
    report = " ".join(command("bench dot.tc --size N=1000").split())
    assert "2.00 GFLOP/s 25% of the peak" in report and "8.00 GB/s 50% of the peak" in report
    assert "dot_grad" in command("bench dot.tc --size N=1000 --grad")
    report = " ".join(command("bench dot.tc --size N=8000").split())
    assert "16.00 GFLOP/s above the peak" in report and "64.00 GB/s above the peak" in report and "%" not in report


def test_bench_with_run_time_sizes(command, monkeypatch):
    results = []
    monkeypatch.setattr(measure, "best_time", lambda call: results.append(call()) or 1e-6)
    monkeypatch.setattr(measure, "peak_flops", lambda type: 8e9)
    monkeypatch.setattr(measure, "peak_bandwidth", lambda: 16e9)
    Path("shift.tc").write_text("def f(int(N) X, int by = -2) -> (S) { S +=! X(i + by) ?? 0 where i in 0:N }")
    assert "with N and by given at run time" in command("bench shift.tc --size N=9,by=3 --dynamic N,by")
    assert command("bench shift.tc --dynamic by,N").startswith("f(N=256, by=-2)")
    assert np.ravel(results).tolist() == [6, 254]


@pytest.mark.parametrize(
    ("line", "mentions"),
    [
        ("emit-kernel blur.tc --size N=4 K=2", "--size N=8,C=64"),
        ("emit-kernel blur.tc --size N=4,K=2,a=0.5", "data, not a size"),
        ("grad blur.tc --wrt X W", "commas"),
        ("bench blur.tc --dynamic N K", "commas"),
        ("bench blur.tc --dynamic N=8", "typical values go in --size"),
        ("bench blur.tc --dynamic=", "expected names"),
        ("bench blur.tc --dynamic N,", "expected names"),
        ("bench blur.tc --dynamic", "expected one argument"),
        ("bench blur.tc --dynamic N,K --dynamic N", "--dynamic gives N twice"),
        ("tune blur.tc --size N=4,K=2 --dynamic N", "unrecognized arguments: --dynamic"),
        ("bench --grad blur.tc --size N=4,K=2", "put FILE and NAME before"),
        ("export --grad conv conv1d -o out", "put FILE before --grad"),
        ("tune conv --grad conv1d", "put NAME before --grad"),
        ("emit-kernel blur.tc --grad blur", "put NAME before --grad"),
    ],
)
def test_slips_in_lists(command, line, mentions):
    assert mentions in command(line, 2).splitlines()[-1]


@pytest.mark.parametrize(
    ("line", "mentions"),
    [
        ("check nope.tc", "nope.tc: no such file"),
        ("check .", "directory"),
        ("check bad.tc", "bad.tc:1:35"),
        ("check empty.tc", "no def"),
        ("check past.tc --size N=4", "i=3"),
        ("grad conv", "conv1d, conv2d"),
        ("grad conv conv2", "did you mean conv2d"),
        ("grad blur.tc --wrt Q", "Q"),
        ("emit-kernel blur.tc", "needs a value for N, K"),
        ("emit-kernel blur.tc --size n=4,Z=2", "named n, Z"),
        ("emit-kernel blur.tc --size N=-4,K=2", "-4"),
        ("emit-kernel blur.tc --size N=99999999999999999999,K=2", "64 bits"),
        ("emit-kernel blur.tc --size N=4,K=2 --target cuda:sm_60", "sm_60"),
        ("emit-kernel blur.tc --size N=4,K=2 --target reference -o no/k.ll", "no/k.ll"),
        ("emit-kernel blur.tc --dynamic n,K", "named n"),
        ("emit-kernel blur.tc --dynamic N", "needs a value for K"),
        ("emit-kernel blur.tc --dynamic N,K,s", "s cannot be a run-time size, as"),
        ("emit-kernel blur.tc --dynamic N,K --size N=-4", "-4"),
        ("emit-kernel blur.tc --dynamic N,K --size s=0", "s must be positive"),
        ("bench blur.tc --dynamic N --size N=1,K=3", "would be"),
        ("bench blur.tc --size N=100000000000000000,K=2", "out of memory"),
        ("run blur.tc X=x.npy -o o.npz", "W=FILE.npy"),
        ("run blur.tc X=x.npy w=w.npy -o o.npz", "did you mean W"),
        ("run blur.tc X=x.npy W=nope.npy -o o.npz", "nope.npy"),
        ("run blur.tc X=x.npy W=objects.npy -o o.npz", "never loaded"),
        ("run blur.tc X=x.npy W=cut.npy -o o.npz", "damaged"),
        ("run blur.tc X=x.npy W=cut.npz -o o.npz", "damaged"),
        ("run blur.tc X=x.npy W=blur.tc -o o.npz", "not a .npy"),
        ("run blur.tc X=x.npy W=p.npy -o o.npz", "must be float32"),
        ("run blur.tc X=x.npy W=w.npy --size N=5 -o o.npz", "the inputs have N=4"),
    ],
)
def test_errors_in_the_program_or_data(command, line, mentions):
    assert mentions in command(line, 1)
    assert not Path("o.npz").exists()


@pytest.mark.parametrize(
    "line",
    [
        "",
        "frobnicate",
        "check",
        "check blur.tc --size N",
        "check blur.tc --size N=1.5",
        "check blur.tc --size N=4,N=5",
        "check blur.tc --dtype bool",
        "emit-kernel blur.tc --emit exe",
        "run blur.tc X=x.npy W=w.npy",
        "run blur.tc x.npy -o o.npz",
        "run blur.tc X=x.npy X=w.npy -o o.npz",
    ],
)
def test_wrong_usage(command, line):
    assert "usage: tcdsl" in command(line, 2)


def test_help(command):
    assert "emit-kernel" in command("--help")
    assert "--size" in command("bench --help")


def test_a_warning_is_one_plain_message():
    Path("warns.tc").write_text("def f(float(N) A, float(M) B) -> (Y) { Y(i) = A(i) + B(i) }")
    code = subprocess.run(
        [sys.executable, "-m", "tcdsl", "check", "warns.tc"],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert code.returncode == 0 and code.stderr.startswith("warning: warns.tc:1:")


def test_interrupt(command, monkeypatch):
    def interrupt(arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(cli.check, "run", interrupt)
    assert command("check blur.tc", 130) == ""


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    line = [sys.executable, "-m", "tcdsl", "check", "conv"]
    finished = subprocess.run(line, cwd=ROOT, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (finished.returncode, finished.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("line", "victim"),
    [
        ("emit-kernel blur.tc --size N=8,K=3 -o ./blur.tc", "blur.tc"),
        ("run blur.tc X=x.npy W=w.npy -o w.npy", "w.npy"),
    ],
)
def test_an_output_never_replaces_an_input(line, victim, capsys):
    before = Path(victim).read_bytes()
    assert cli.main(line.split()) == 1
    assert "is an input" in capsys.readouterr().err
    assert Path(victim).read_bytes() == before


def test_dtype_is_refused_where_it_could_not_apply(capsys):
    assert cli.main(["emit-kernel", "lookup.tc", "--size", "N=2,M=2", "--dtype", "float64"]) == 1
    assert "fixed types" in capsys.readouterr().err
