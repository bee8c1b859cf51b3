"""Defs with loops and ranges from data under run-time sizes, the cache, pickling, the tuner and the command line."""

import pickle

import numpy as np
import pytest

import tcdsl
from tcdsl.cli import main
from tests.support.defs import define, run
from tests.support.looped import PROGRAM, SOURCE, arguments, assert_close
from tests.support.sweeps import long, sweep


def dynamic(args):
    symbols = {size: tcdsl.Dynamic(size) for x in args for size in np.shape(x) if size > 2}
    return [
        tcdsl.Spec([symbols.get(size, size) for size in x.shape], x.dtype) if np.ndim(x) else tcdsl.Dynamic(x)
        for x in args
    ]


@pytest.mark.usefixtures("cache_folder")
@pytest.mark.parametrize("name", sweep(PROGRAM, quick=["solve", "swing"]))
def test_one_kernel_serves_every_length_and_comes_back_from_the_cache(name, compiles):
    rng = np.random.default_rng(0)
    specs = dynamic(arguments(name, 20, rng))
    first, second = (tcdsl.compile(tcdsl.define(SOURCE)[name], *specs) for _ in range(2))
    for kernel in first, second, pickle.loads(pickle.dumps(first)):
        for length in 1, 7, 33:
            args = arguments(name, length, rng)
            assert_close(kernel(*args), run(PROGRAM[name], *args))
    assert len(compiles) == 1


def test_a_number_of_turns_that_changes_is_a_run_time_size():
    swing, X = tcdsl.define(SOURCE).swing, np.float32([0.1, 0.2, 0.3])
    for steps in [*range(20, 40), 0, -3]:
        assert_close(swing(X, steps), run(PROGRAM.swing, X, steps))
    assert swing.kernel_count == 2


def test_a_gradient_survives_pickling():
    X, A = arguments("twice", 5, np.random.default_rng(1))
    backward = tcdsl.grad(PROGRAM.twice)
    assert_close(run(pickle.loads(pickle.dumps(backward)), X, A, X), run(backward, X, A, X))


@pytest.mark.usefixtures("cache_folder")
@pytest.mark.parametrize("name", sweep(PROGRAM, quick=["smooth"]))
def test_a_tuned_kernel_gives_the_same_values(name):
    args = arguments(name, 100, np.random.default_rng(2))
    kernel = tcdsl.autotune(tcdsl.define(SOURCE)[name], *args, seconds=0.5)
    assert_close(kernel(*filter(np.ndim, args)), run(PROGRAM[name], *args))


def test_the_command_line_runs_a_loop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loops.tc").write_text(SOURCE)
    np.savez("in.npz", X=np.float32([[1, 2, 3]]), A=np.float32([2]))
    assert main(["run", "loops.tc", "smooth", "in.npz", "-o", "out.npy"]) == 0
    assert np.load("out.npy").tolist() == [[1, 4, 11]]


@pytest.mark.parametrize(
    ("clauses", "terms"),
    [
        ("k in 0:int(sqrt(t))", lambda t: range(int(t**0.5))),
        (
            "j in 0:int(pow(2, t)), k in j:int(sqrt(t))",
            lambda t: [k for j in range(2**t) for k in range(j, int(t**0.5))],
        ),
        long("k in t / 2:t*t % 7", lambda t: range(t // 2, t * t % 7)),
    ],
)
def test_a_range_may_be_any_formula_of_a_turn(clauses, terms):
    f = define(f"def f(float(N) X) -> (float(6) Y) {{ for t in 0:6 {{ Y(t) +=! X(k) where {clauses} }} }}")
    X = np.float32([1, 2, 4, 8, 16, 32])
    assert f(X).tolist() == [X[list(terms(t))].sum() for t in range(6)]
