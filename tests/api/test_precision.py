"""By every route, a call runs a kernel of the precision that it asked for, whatever has run before."""

import copy
import pickle
import threading

import numpy as np
import pytest

import tcdsl
from tcdsl import cli
from tcdsl.driver import pipeline
from tcdsl.tuning import measure
from tests.support import exporting
from tests.support.marked import FAST, SOURCE, STRICT, marking, precision_of, sine

X = np.linspace(0.1, 1, 40)
IN_TURN = ["strict", "fast", "strict", "fast"]


@pytest.fixture(autouse=True)
def _marked(monkeypatch):
    monkeypatch.setattr(pipeline, "lower", marking(pipeline.lower))


class Foreign:
    """An array of another library."""

    def __dlpack__(self, **kwargs):
        return X.__dlpack__(**kwargs)

    def __dlpack_device__(self):
        return X.__dlpack_device__()


def into(f, **kwargs):
    f(X, out=(out := np.empty(2 * len(X))[::2]), **kwargs)
    return out


ROUTES = {
    "call": lambda f, **kwargs: (f(X, **kwargs), np.sin(X)),
    "keyword": lambda f, **kwargs: (f(X=X, **kwargs), np.sin(X)),
    "list": lambda f, **kwargs: (f(X.tolist(), **kwargs), np.sin(X)),
    "DLPack": lambda f, **kwargs: (f(Foreign(), out=np.empty_like(X), **kwargs), np.sin(X)),
    "out": lambda f, **kwargs: (into(f, **kwargs), np.sin(X)),
    "grad": lambda f, **kwargs: (tcdsl.grad(f)(X, X, **kwargs), np.cos(X) * X),
    "jvp": lambda f, **kwargs: (tcdsl.jvp(f)(X, X, **kwargs), np.cos(X) * X),
    "vjp": lambda f, **kwargs: (tcdsl.vjp(f, X, **kwargs)[0], np.sin(X)),
    "pullback": lambda f, **kwargs: (tcdsl.vjp(f, X, **kwargs)[1](X), np.cos(X) * X),
    "compile": lambda f, **kwargs: (tcdsl.compile(f, X, **kwargs)(X), np.sin(X)),
    "autotune": lambda f, **kwargs: (tcdsl.autotune(f, X, seconds=0, **kwargs)(X), np.sin(X)),
    "einsum": lambda _, **kwargs: (tcdsl.einsum("P,P->P", X, X, **kwargs), X * X),
    "ops": lambda _, options=None: (pooled(options or {}), X.reshape(1, 8, 5).mean(-1)),
}


def pooled(options):
    with tcdsl.options(**options):
        return tcdsl.ops.avg_pool1d(X[None], 5)


@pytest.mark.parametrize("route", ROUTES)
def test_a_call_a_block_and_the_environment_reach_every_route(route, monkeypatch):
    f, found = sine(), []
    for precision in IN_TURN:
        found.append(precision_of(*ROUTES[route](f, options={"precision": precision})))
    for precision in IN_TURN:
        with tcdsl.options(precision=precision):
            found.append(precision_of(*ROUTES[route](f)))
    for precision in IN_TURN:
        monkeypatch.setenv("TCDSL_PRECISION", precision)
        found.append(precision_of(*ROUTES[route](f)))
    monkeypatch.delenv("TCDSL_PRECISION")
    assert [*found, precision_of(*ROUTES[route](f))] == [*IN_TURN * 3, "strict"]


def test_a_call_overrides_a_block_and_a_block_the_environment(monkeypatch):
    f, found = sine(), []
    monkeypatch.setenv("TCDSL_PRECISION", " fast\n")
    with tcdsl.options(**STRICT):
        thread = threading.Thread(target=lambda: found.append(f(X)))
        thread.start()
        thread.join()
        found += f(X), f(X, options=FAST), f(X, options={"dynamic": False})
    assert [precision_of(y, np.sin(X)) for y in found] == ["fast", "strict", "fast", "strict"]
    assert f.kernel_count == 2


def test_a_wrong_variable_is_refused_even_by_a_repeated_call(monkeypatch):
    f = sine()
    f(X)
    monkeypatch.setenv("TCDSL_PRECISION", "quick")
    with pytest.raises(tcdsl.ArgumentError, match="TCDSL_PRECISION is 'quick', but must be strict or fast"):
        f(X)


def test_sizes_that_change_have_a_family_for_each_precision():
    f = sine()
    for length in [20, 21, 22, 22, 22, 23, 20]:
        x = X[:length]
        assert [precision_of(f(x, options={"precision": each}), np.sin(x)) for each in IN_TURN] == IN_TURN
    assert f.kernel_count == 4


@pytest.mark.parametrize(("forward", "backward"), [("strict", "fast"), ("fast", "strict")])
def test_a_pullback_has_the_precision_of_its_call(forward, backward):
    pullback = tcdsl.vjp(sine(), X, options={"precision": forward})[1]
    with tcdsl.options(precision=backward):
        assert precision_of(pullback(X), np.cos(X) * X) == forward


@pytest.mark.parametrize(("own", "other"), [("strict", "fast"), ("fast", "strict")])
@pytest.mark.parametrize("length", [40, tcdsl.Dynamic()], ids=["exact", "dynamic"])
def test_a_kernel_and_its_copies_keep_their_precision(own, other, length):
    kernel = tcdsl.compile(sine(), tcdsl.Spec((length,), "float64"), options={"precision": own})
    with tcdsl.options(precision=other):
        for each in kernel, copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel)):
            assert each.precision == precision_of(each(X), np.sin(X)) == own
        assert precision_of(kernel(X[::-1], options={"precision": own}), np.sin(X[::-1])) == own
    with pytest.raises(tcdsl.ArgumentError, match=f"asks for {other} precision, but the kernel was compiled for {own}"):
        kernel(X, options={"precision": other})


def test_a_pickled_function_has_no_precision():
    with tcdsl.options(**FAST):
        (f := sine())(X)
        copied = pickle.loads(pickle.dumps(f))
    assert [precision_of(copied(X, options=each), np.sin(X)) for each in (None, FAST)] == ["strict", "fast"]


def test_the_disk_has_an_entry_for_each(cache_folder, monkeypatch):
    def results():
        return [precision_of(sine()(X, options={"precision": each}), np.sin(X)) for each in IN_TURN]

    assert results() == IN_TURN
    monkeypatch.setattr(pipeline, "lower", None)
    assert results() == IN_TURN


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80", "reference"])
def test_a_kernel_says_that_it_is_fast(target):
    strict, fast = (tcdsl.compile(sine(), X, target=target, options=each) for each in (None, FAST))
    assert "precision" not in strict.explain() + repr(strict)
    assert fast.explain().splitlines()[1] == "precision: fast" and "fast precision" in repr(fast)
    if target == "reference":
        np.testing.assert_allclose(fast(X), np.sin(X))
    else:
        assert "precision fast" in fast.emit("concrete") and "precision" not in strict.emit("concrete")
    if target == "cuda:sm_80":
        assert fast.emit("cuda") == strict.emit("cuda")


@pytest.mark.parametrize(
    ("flag", "variable", "precision"),
    [
        ("", "", "strict"),
        ("--precision fast", "", "fast"),
        ("", "fast", "fast"),
        ("--precision strict", "fast", "strict"),
    ],
)
def test_each_command(flag, variable, precision, tmp_path, monkeypatch, capsys):
    def command(name, line):
        assert cli.main([name, "f.tc", "--dtype=double", *line.split(), *flag.split()]) == 0
        return capsys.readouterr().out

    timed = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TCDSL_PRECISION", variable)
    monkeypatch.setattr(measure, "best_time", lambda call: timed.append(call()) or 1e-6)
    monkeypatch.setattr(measure, "peak_flops", lambda type: 8e9)
    monkeypatch.setattr(measure, "peak_bandwidth", lambda: 16e9)
    (tmp_path / "f.tc").write_text(SOURCE)
    np.save("x.npy", X)

    command("run", "X=x.npy -o y.npy")
    assert precision_of(np.load("y.npy"), np.sin(X)) == precision
    assert ("precision: fast" in command("emit-kernel", "--size N=40 --grad --emit explain")) == (precision == "fast")
    assert f"float64, {precision} precision" in command("bench", "--size N=40")
    assert (timed[0].max() > 1) == (precision == "fast")
    command("export", "--dynamic N -o .")
    assert f"Precision: {precision}." in (tmp_path / "f.h").read_text()
    assert exporting.loaded(tmp_path, "f")(len(X), X, y := np.empty_like(X)) == 0
    assert precision_of(y, np.sin(X)) == precision


def test_a_command_refuses_other_precisions(capsys, monkeypatch):
    line = ["emit-kernel", "conv", "conv1d", "--size", "N=1,C=1,IX=8,M=1,KX=3"]
    assert cli.main([*line, "--precision", "low"]) == 2
    assert "invalid choice: 'low'" in capsys.readouterr().err
    monkeypatch.setenv("TCDSL_PRECISION", "low")
    assert cli.main(line) == 1
    assert "TCDSL_PRECISION is 'low'" in capsys.readouterr().err
