"""`autotune` and `tcdsl tune`, on a pretend clock: the kernels are real, and the test says how long each takes."""

import itertools
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import tcdsl
from tcdsl import Spec
from tcdsl.cli import main
from tcdsl.driver import pipeline
from tcdsl.driver.cpu import MachineCode
from tcdsl.driver.recipe import Recipe
from tcdsl.driver.records import encode, planner_of
from tcdsl.runtime.store import TUNING
from tcdsl.runtime.targets import cpu_target
from tests.support.paths import ROOT
from tests.support.recipes import prepared
from tests.support.specialised import checked, concrete

MATMUL = "def matmul(num(N, K) A, num(K, M) B) -> (Y) { Y(i, j) +=! A(i, k) * B(k, j) }"
NUMBERS = np.random.default_rng(0)
A, B = NUMBERS.standard_normal((12, 10), np.float32), NUMBERS.standard_normal((10, 8), np.float32)
PLAN = {
    "lane": "i",
    "width": 4,
    "tile": {"j": 3, "i": 4},
    "packed": ["A"],
    "shared": [],
    "order": ["j", "i", "k"],
    "blocks": {"k": 5},
    "block_order": ["i", "j"],
    "splits": 2,
    "cycles": 500,
}
NEST = "Y(i:12, j:8; k:10) from A, B"

pytestmark = pytest.mark.usefixtures("machine")


def matmul():
    return tcdsl.define(MATMUL).matmul


def loops(function=None, target="cpu"):
    return tcdsl.compile(function or matmul(), A, B, target=target).emit("loops")


def records():
    return [json.loads(TUNING.read(entry.name.partition(".")[0])) for entry in TUNING.entries()]


def store(record):
    key = prepared(matmul(), A, B).tuning_key
    return TUNING.write(key, record if isinstance(record, bytes) else json.dumps(record).encode())


def test_the_winner_serves_loaded_functions_later_ones_and_later_processes(machine):
    used, other, default = matmul(), matmul(), loops()
    tensors = torch.from_numpy(A), torch.from_numpy(B)
    used(A, B), used(*tensors), other(A, B)
    machine.reset()
    kernel = tcdsl.autotune(used, A, B, seconds=6)
    assert machine.now <= 6
    tuned = kernel.emit("loops")
    assert default != tuned == loops(used) == loops(other) == loops()
    for call in (lambda: used(*tensors), lambda: other(A, B)):
        machine.reset()
        np.testing.assert_allclose(call(), A @ B, atol=1e-5)
        assert len(machine.kernels) == 1, "the call ran the code from before the tuning"
    np.testing.assert_allclose(kernel(A, B), A @ B, atol=1e-5)
    script = f"""import tcdsl
specs = tcdsl.Spec((12, 10), "float32"), tcdsl.Spec((10, 8), "float32")
print(tcdsl.compile(tcdsl.define({MATMUL!r}).matmul, *specs).emit("loops"), end="")"""
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == tuned
    assert main(["cache", "clear"]) == 0
    assert loops() == tuned
    assert main(["cache", "clear", "--tuning"]) == 0
    assert loops() == default


def test_each_precision_has_its_own_record(machine):
    def both():
        with tcdsl.options(precision="fast"):
            fast = loops()
        return loops(), fast

    default, _ = both()
    store({"format": 1, "plans": {NEST: PLAN}})
    strict, fast = both()
    assert strict != default == fast
    machine.reset()
    kernel = tcdsl.autotune(matmul(), A, B, seconds=6, options={"precision": "fast"})
    assert kernel.precision == "fast" and kernel.emit("loops") not in (default, strict)
    assert both() == (strict, kernel.emit("loops"))
    assert sorted(record.get("about", {}).get("precision", "") for record in records()) == ["", "fast"]


def test_the_command_tunes_the_precision_that_it_is_given(machine, capsys, tmp_path):
    (tmp_path / "f.tc").write_text(MATMUL)
    default = loops()
    machine.reset()
    assert main(["tune", str(tmp_path / "f.tc"), "--size=N=12,K=10,M=8", "--seconds=6", "--precision=fast"]) == 0
    assert "M=8), fast precision" in capsys.readouterr().out
    assert loops() == default
    with tcdsl.options(precision="fast"):
        assert loops() != default


@pytest.mark.parametrize("kind", ["slower", "equal", "lucky at first", "drifting"])
def test_noise_does_not_beat_the_default(kind, machine):
    rng, calls = random.Random(1), itertools.count()
    machine.speed = {
        "slower": lambda n: 0.01 * (1.1 if n else 1) * rng.uniform(1, 1.5),
        "equal": lambda n: 0.01 * rng.uniform(1, 1.3),
        "lucky at first": lambda n: 0.01 if not n else 0.005 if next(calls) < 6 else 0.012,
        "drifting": lambda n: 0.01 * 0.97 ** next(calls),
    }[kind]
    kernel = tcdsl.autotune(matmul(), A, B, seconds=7)
    assert len(machine.kernels) > 2
    assert records() == []
    assert kernel.emit("loops") == loops()


@pytest.mark.parametrize(("seconds", "each"), [(0, 0.01), (1.5, 0.01), (3, 0.01), (5, 0.01), (8, 0.2), (8, 3)])
def test_nothing_starts_that_would_overrun(seconds, each, machine):
    machine.speed = lambda n: each * 0.9**n
    kernel = tcdsl.autotune(matmul(), A, B, seconds=seconds)
    assert machine.now <= max(1, seconds)  # the default is compiled in any case
    np.testing.assert_allclose(kernel(A, B), A @ B, atol=1e-5)


@pytest.mark.parametrize("given", [A, np.zeros_like(A)], ids=["random", "zeros"])
def test_a_fast_candidate_with_other_values_is_dropped(given, machine, monkeypatch):
    wrong = prepared(tcdsl.define(MATMUL.replace("A(i, k)", "A(11 - i, k)")).matmul, A, B)
    code, of = wrong.compile(None), MachineCode.of

    def miscompile(*args):
        right = of(*args)
        return code if machine.kernels else right

    monkeypatch.setattr(MachineCode, "of", miscompile)
    machine.reset()
    tcdsl.autotune(matmul(), given, B, seconds=6)
    assert len(machine.kernels) > 2
    assert records() == []


def interrupt_at(count):
    def speed(n):
        if n == count:
            raise KeyboardInterrupt
        return 0.01 * 0.5**n

    return speed


def test_ctrl_c_keeps_the_best_so_far(machine):
    function, default = matmul(), loops()
    machine.speed = interrupt_at(2)
    with pytest.raises(KeyboardInterrupt):
        tcdsl.autotune(function, A, B)
    assert [record["about"]["speed_up"] for record in records()] == [2]
    assert loops(function) != default


@pytest.mark.parametrize(("seconds", "speed", "stays"), [(0, 2, True), (3, 2, True), (5, 0.99, True), (5, 1.1, False)])
def test_tuning_again_keeps_the_record_unless_it_is_measured_to_lose(seconds, speed, stays, machine):
    store({"format": 1, "plans": {NEST: PLAN, "Z(q:3)": PLAN}})
    machine.reset()
    machine.speed = lambda n: [0.01, 0.01 * speed, 0.05][min(n, 2)]
    tcdsl.autotune(matmul(), A, B, seconds=seconds)
    assert [record["plans"] for record in records()] == [{"Z(q:3)": PLAN} | ({NEST: PLAN} if stays else {})]


def test_a_gradient_of_tensors_and_the_callers_memory():
    gradient = tcdsl.grad(matmul(), wrt=("B",))
    a, b, seed = torch.tensor(A, requires_grad=True), torch.tensor(B).T.contiguous().T, torch.ones(12, 8)
    kernel = tcdsl.autotune(gradient, a, b, d_Y=seed, seconds=5)
    assert len(records()) == 1
    assert all(map(torch.equal, (a, b, seed), (torch.tensor(A), torch.tensor(B), torch.ones(12, 8))))
    torch.testing.assert_close(kernel(a, b, seed), a.T @ seed)


@pytest.mark.parametrize(
    ("source", "specs"),
    [
        ("(half(N, D) X, int8(M) P) -> (Y) { Y(m, d) = X(P(m), d) }", [((3, 200), "float16"), (40, "int8")]),
        ("(int(N, M) X, int(M) D) -> (Y) { Y(n) +=! X(n, m) / D(m) }", [((4, 300), "int32"), (300, "int32")]),
        ("(float(N, M) X, bool(M) P) -> (float(N) Y) { Y(n) += P(m) ? X(n, m) : 0 }", [((9, 7), "f4"), (7, "bool")]),
    ],
)
def test_data_is_made_up_for_specs(source, specs):
    tcdsl.autotune(tcdsl.define(f"def f{source}").f, *itertools.starmap(Spec, specs), seconds=5)
    assert len(records()) == 1


def test_data_that_fails_is_reported():
    f = tcdsl.define("def f(float(N) X, int(M) P) -> (Y) { Y(m) = X(P(m) - 100) }").f
    with pytest.raises(tcdsl.Error, match="made up"):
        tcdsl.autotune(f, Spec(4, "float32"), Spec(3, "int32"))
    with pytest.raises(tcdsl.BoundsError):
        tcdsl.autotune(f, np.ones(4, "f4"), np.ones(3, "i4"))


def test_a_kernel_with_nothing_to_choose_returns_at_once(machine):
    assert tcdsl.autotune(tcdsl.define("def f(num a) -> (Y) { Y = a + 1 }").f, 2.0, seconds=1000)(3.0) == 4
    assert tcdsl.autotune(matmul(), A[:0], B, seconds=1000)(A[:0], B).shape == (0, 8)
    assert machine.now < 5


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"seconds": -1}, ValueError, "seconds must be from 0"),
        ({"seconds": float("nan")}, ValueError, "seconds must be from 0"),
        ({"seconds": float("inf")}, ValueError, "seconds must be from 0"),
        ({"seconds": "3"}, tcdsl.ArgumentError, "must be a number"),
        ({"seconds": True}, tcdsl.ArgumentError, "must be a number"),
        ({"target": "reference"}, tcdsl.ArgumentError, "CPU and CUDA kernels"),
        ({"out": A}, tcdsl.ArgumentError, "autotune takes no out="),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words) as caught:
        tcdsl.autotune(matmul(), A, B, **options)
    assert isinstance(caught.value, tcdsl.Error)


@pytest.mark.parametrize(
    "record",
    [
        b"\xff{",
        b"[" * 100_000,
        [],
        {"format": 1, "plans": [PLAN]},
        {"format": 1, "plans": {NEST: 3}},
        {"format": 1, "plans": {NEST: PLAN | {"blocks": {"i": 6}}}},
        {"format": 1, "plans": {NEST.replace("12", "13"): PLAN}},
        {"format": 2, "plans": {NEST: PLAN}},
    ],
    ids=range(8),
)
def test_an_unusable_record_is_passed_over_and_left_alone(record):
    default = loops()
    path = store(record)
    content = path.read_bytes()
    assert loops() == default
    assert path.read_bytes() == content


@pytest.mark.parametrize("obstacle", ["newer tcdsl", "Not a directory"])
def test_a_result_that_cannot_be_saved_serves_this_process(obstacle, cache_folder, machine):
    function, default = matmul(), loops()
    path = store({"format": 2}) if obstacle == "newer tcdsl" else cache_folder
    if path == cache_folder:
        path.write_text("a file")
        obstacle = str(path)
    content = path.read_bytes()
    machine.reset()
    with pytest.warns(UserWarning, match="not saved") as caught:
        tcdsl.autotune(function, A, B, seconds=5)
    assert obstacle in str(caught[0].message)
    assert loops(function) != default
    assert path.read_bytes() == content


def test_a_plan_follows_temporaries_that_a_release_numbers_differently():
    source = "def f(float(N, K) A, float(K, M) B) -> (Y) { Y(i, j) +=! exp(A(i, k)) * B(k, j) }"
    program = concrete(checked(source), N=40, K=30, M=20)
    plan = PLAN | {"packed": ["Y'7"], "shared": ["Y'7"]}
    planner = planner_of({"Y(i:40, j:20; k:30) from B, Y'7": plan})
    nest, chosen = pipeline.lower(program, cpu_target("haswell"), Recipe(planner=planner)).body[-1].plans[0]
    assert encode(chosen, nest) == plan | {"packed": ["Y'2"], "shared": ["Y'2"]}


def test_the_command(machine, capsys, monkeypatch, tmp_path):
    (tmp_path / "m.tc").write_text(MATMUL)
    command, default = ["tune", str(tmp_path / "m.tc"), "--size", "N=12,K=10,M=8"], loops()
    assert main([*command, "--seconds", "soon"]) == main([*command, "--seconds", "-1"]) == 2
    assert main([*command, "--seconds", "0"]) == 0
    assert "no time" in capsys.readouterr().out
    machine.reset()
    machine.speed = interrupt_at(2)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert main(command) == 130
    shown = capsys.readouterr()
    assert "interrupted" in shown.out
    assert "5.00 ms, 2.00 times as fast" in shown.out
    assert "tuning matmul" in shown.err
    assert loops() != default
    machine.reset()
    machine.speed = lambda n: 0.01
    monkeypatch.setattr(sys.stderr, "isatty", lambda: False)
    assert main([*command, "--grad", "A", "--seconds", "5"]) == 0
    shown = capsys.readouterr()
    assert "none was measurably faster" in shown.out
    assert not shown.err
