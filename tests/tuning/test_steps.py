"""`autotuning`, on the pretend clock, where each plan that is tried beats the one before."""

import gc
import json
import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tcdsl
from tcdsl import ops
from tcdsl.driver import cpu, pipeline
from tcdsl.driver.live import live_calls
from tcdsl.driver.recipe import Recipe
from tcdsl.driver.records import planner_of, read_record
from tcdsl.runtime.launch import LoadedKernel
from tcdsl.runtime.store import TUNING
from tcdsl.tuning import recording, step
from tcdsl.tuning.trial import Trial
from tests.support.paths import ROOT
from tests.support.sweeps import sweep

pytestmark = pytest.mark.usefixtures("machine")

MATMUL = "def matmul(num(N, K) A, num(K, M) B) -> (Y) { Y(i, j) +=! A(i, k) * B(k, j) }"
SOFTPLUS = """def f(float(N, K) A, float(K, M) B) -> (Y) {
  S(i, j) +=! A(i, k) * B(k, j)
  Y(i) +=! log(1 + exp(S(i, j)))
}"""
NUMBERS = np.random.default_rng(0)
A, B = NUMBERS.standard_normal((12, 10), np.float32), NUMBERS.standard_normal((10, 8), np.float32)
EACH = 7  # pretend seconds for a kernel, which is enough to try two plans


def _cpu_calls():
    return [call for call in live_calls() if isinstance(call, cpu.CpuCall)]


@pytest.fixture(autouse=True)
def _equal_calls(monkeypatch):
    """Every recorded call takes a second."""
    monkeypatch.setattr(recording.Run, "seconds", property(lambda run: run.calls))
    yield
    for call in _cpu_calls():  # the library's kernels outlive a test
        if call.tuning:
            call.retune(None)


def records():
    return [json.loads(TUNING.read(entry.name.partition(".")[0])) for entry in TUNING.entries()]


def runs_of(function):
    with recording.recording() as runs:
        function()
    return list(runs.values())


def leaves(*arrays):
    return [torch.tensor(array, requires_grad=True) for array in arrays]


def trained(ours, theirs, *arrays):
    """A step that checks its gradients."""

    def run():
        tensors = leaves(*arrays)
        seed = torch.randn(theirs(*tensors).shape)
        found, wanted = (torch.autograd.grad(function(*tensors), tensors, seed) for function in (ours, theirs))
        torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-4)

    return run


def softplus(A, B):
    return F.softplus(A @ B).sum(1)


def by_vjp():
    function, seed = tcdsl.define(SOFTPLUS).f, NUMBERS.standard_normal(12, np.float32)
    wanted = torch.autograd.grad(softplus(*(tensors := leaves(A, B))), tensors, torch.tensor(seed))
    return lambda: np.testing.assert_allclose(tcdsl.vjp(function, A, B)[1](seed)[1], wanted[1], atol=1e-4)


def in_a_thread():
    run = trained(tcdsl.define(MATMUL).matmul, torch.matmul, A, B)

    def joined():
        thread = threading.Thread(target=run)
        thread.start(), thread.join()

    return joined


def at_fast_precision():
    function = tcdsl.define(MATMUL).matmul
    return trained(lambda *tensors: function(*tensors, options={"precision": "fast"}), torch.matmul, A, B)


def compiled():
    function = tcdsl.define(MATMUL).matmul
    return trained(torch.compile(lambda a, b: function(a, b), backend="aot_eager", fullgraph=True), torch.matmul, A, B)


IMAGE, FILTER = NUMBERS.standard_normal((2, 4, 6, 9), np.float32), NUMBERS.standard_normal((8, 4, 3, 3), np.float32)
STEPS = {
    "saved values": lambda: trained(tcdsl.define(SOFTPLUS).f, softplus, A, B),
    "shortcut": lambda: trained(ops.linear, F.linear, A, B.T.copy()),
    "conv": lambda: trained(ops.conv2d, F.conv2d, IMAGE, FILTER),
    "einsum": lambda: trained(lambda a, b: tcdsl.einsum("ik,kj->ji", a, b), lambda a, b: (a @ b).T, A, B),
    "vjp": by_vjp,
    "thread": in_a_thread,
    "fast": at_fast_precision,
    "torch.compile": compiled,
}


@pytest.mark.parametrize("name", sweep(STEPS, quick=["shortcut", "vjp"]))
def test_the_next_step_runs_the_tuned_plans_of_both_passes(name, monkeypatch):
    run = STEPS[name]()
    for _ in range(5):  # until both passes are replayed
        run()
    with tcdsl.autotuning(seconds=2 * EACH) as report:
        run()
    assert [(kernel.calls, kernel.speed_up > 1, kernel.note) for kernel in report.kernels] == [(1, True, "")] * 2
    assert [record["format"] for record in records()] == [1, 1] and "2 of 2 kernels gained" in str(report)

    loaded, load = {}, cpu.MachineCode.load
    monkeypatch.setattr(cpu.MachineCode, "load", lambda code: loaded.setdefault(code.object_code, load(code)))
    ran, kernel_run = [], LoadedKernel.run
    monkeypatch.setattr(LoadedKernel, "run", lambda kernel, *words: ran.append(kernel) or kernel_run(kernel, *words))
    run()
    executed = [code for kernel in ran for code, own in loaded.items() if own is kernel]
    for code, each in zip(executed, runs_of(run), strict=True):
        plans = read_record(TUNING.read(each.call.tuning_key))
        assert each.call._machine_code().object_code == code and each.call.recipe.planner
        assert each.call.lower() == cpu_loops(each.call, planner_of(plans)) != cpu_loops(each.call, None)


def cpu_loops(call, planner):
    return pipeline.lower(call.program, call.cpu, Recipe(planner=planner))


@pytest.mark.long
def test_a_later_process_finds_the_records_of_both_passes():
    function = tcdsl.define(SOFTPLUS).f
    with tcdsl.autotuning(seconds=2 * EACH):
        tcdsl.vjp(function, A, B)[1](np.ones(12, np.float32))
    script = f"""import numpy as np, tcdsl
from tcdsl.tuning.recording import recording
function = tcdsl.define({SOFTPLUS!r}).f
for rows in (13, 12):
    with recording() as runs:
        tcdsl.vjp(function, np.ones((rows, 10), np.float32), np.ones((10, 8), np.float32))[1](np.ones(rows, np.float32))
    print(*[bool(run.call.tuning) for run in runs.values()])"""
    output = subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": str(ROOT)})
    assert output.split() == [b"False", b"False", b"True", b"True"]


@pytest.mark.parametrize("rows", [1, 9])
def test_a_shape_on_run_time_sizes_gets_a_tuned_kernel_of_its_own(rows):
    function, columns = tcdsl.define(MATMUL).matmul, np.asfortranarray(A)
    function(columns, B), function(columns[:11], B)
    (before,) = runs_of(lambda: function(columns[:rows], B))
    with tcdsl.autotuning(seconds=EACH) as report:
        function(columns[:rows], B)
    (after,) = runs_of(lambda: np.testing.assert_allclose(function(columns[:rows], B), A[:rows] @ B, atol=1e-5))
    assert before.call.typical and after.call.tuning and report.kernels[0].sizes == {"N": rows, "K": 10, "M": 8}


def test_a_kernel_with_declared_sizes_is_only_listed():
    kernel = tcdsl.compile(tcdsl.define(MATMUL).matmul, tcdsl.Spec((tcdsl.Dynamic(), 10), "float32"), B)
    with tcdsl.autotuning() as report:
        kernel(A, B)
    assert "Dynamic" in str(report) and records() == []


VIEWS = {
    "gaps": lambda x: x[::2, 1::3],
    "reversed": lambda x: x[::-1, ::-2],
    "broadcast": lambda x: np.broadcast_to(x[0], (5, 10)),
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x[0], 4),
    "empty": lambda x: x[:0],
}


def test_inputs_are_copied_with_their_values_and_strides():
    function = tcdsl.define("def f(float(N, M) X, int8 s, int k) -> (Y) { Y(i) +=! X(i, j + k) * s }").f
    for view in VIEWS.values():
        X = view(A)
        (run,) = runs_of(lambda X=X: function(X, 3, 0))
        copy, scalar, static = run.arguments()
        assert np.array_equal(copy, X) and not np.may_share_memory(copy, A) and (scalar, static) == (3, 0)
        assert copy.strides == X.strides or not X.size


def test_past_the_limit_floats_are_made_up_and_subscripts_stay_real(monkeypatch):
    monkeypatch.setattr(recording, "_MOST_COPIED", 0)
    function = tcdsl.define("def f(float(V, D) X, int64(N) I) -> (Y) { Y(n, d) = X(I(n) - 1000, d) }").f
    rows = np.array([1003, 1000, 1005])
    (run,) = runs_of(lambda: function(A[::-2], rows))
    X, I = run.arguments()
    assert np.array_equal(I, rows) and X.strides == A[::-2].strides and X.min() > 0 and X.std() > 0


def test_the_users_arrays_are_neither_changed_nor_kept_and_an_output_may_have_gaps():
    function, a, wide = tcdsl.define(MATMUL).matmul, A.copy(), np.zeros((12, 4000), np.float32)
    with tcdsl.autotuning(seconds=EACH) as report:
        function(a, B, out=wide[:, :8])
        written, reference = wide.copy(), weakref.ref(a)
        del a
        gc.collect()
        assert reference() is None
    assert np.array_equal(wide, written) and report.speed_up > 1
    (run,) = runs_of(lambda: function(A, B, out=wide[:, :8]))
    assert run.call.tuning and np.allclose(wide[:, :8], A @ B, atol=1e-5) and not wide[:, 8:].any()


def test_the_time_goes_by_cost_to_as_many_kernels_as_can_use_it(machine):
    assert step.first_share([(6, 1), (3, 1), (1, 1)], 20) == 12
    assert step.first_share([(6, 1), (3, 1), (1, 1)], 9) == 6
    assert step.first_share([(6, 9), (3, 9)], 5) == 5
    often, same, rare = (tcdsl.define(MATMUL.replace("matmul", name))[name] for name in ("often", "often", "rare"))
    with tcdsl.autotuning(seconds=20) as report:
        rare(A, B), often(A, B), often(A, B), same(A, B)
        machine.now = 100
    first, second = report.kernels
    assert (first.name, first.calls, second.name) == ("often", 3, "rare") and first.tried > second.tried > 0
    assert machine.now <= 120


def test_nothing_is_tuned_or_left_watching_after_an_error():
    function = tcdsl.define(MATMUL).matmul
    with pytest.raises(tcdsl.Error, match="already recording"), tcdsl.autotuning() as report:
        function(A, B)
        with tcdsl.autotuning():
            pass
    assert str(report) == "nothing was tuned" and records() == []
    function(A, B)
    assert {type(call._loaded) for call in _cpu_calls()} <= {LoadedKernel, type(None)}
    with pytest.raises(ValueError, match="seconds"):
        tcdsl.autotuning(seconds=-1)


def test_a_call_that_failed_is_not_recorded():
    function = tcdsl.define("def f(float(V) X, int64(N) I) -> (Y) { Y(n) = X(I(n)) }").f
    with pytest.warns(UserWarning, match="no kernel ran"), tcdsl.autotuning(), pytest.raises(tcdsl.BoundsError):
        function(A[0], np.array([99]))


def test_ctrl_c_keeps_the_best_so_far_and_the_report(machine, monkeypatch):
    def seconds(trial, kernel, calls):
        if records():
            raise KeyboardInterrupt
        return machine.seconds(kernel, calls)

    monkeypatch.setattr(Trial, "seconds", seconds)
    first, second = (tcdsl.define(MATMUL.replace("matmul", name))[name] for name in ("first", "second"))
    with pytest.raises(KeyboardInterrupt), tcdsl.autotuning() as report:
        first(A, B), first(A, B), second(A, B)
    assert [(kernel.speed_up > 1, kernel.note) for kernel in report.kernels] == [
        (True, "interrupted"),
        (False, "not reached"),
    ]
    assert len(records()) == 1 and runs_of(lambda: first(A, B))[0].call.tuning


def test_the_limit_counts_the_memory_that_a_copy_spans(monkeypatch):
    monkeypatch.setattr(recording, "_MOST_COPIED", A.nbytes // 2)
    function = tcdsl.define("def f(float(N, M) X) -> (Y) { Y(i) +=! X(i, j) }").f
    (broadcast,) = runs_of(lambda: function(np.broadcast_to(A[0], (99, 10))))
    (column,) = runs_of(lambda: function(A[:, :1]))
    assert list(broadcast.copies) == ["X"] and not column.copies


def test_a_first_call_is_not_charged_for_compiling_the_thread_pool():
    script = f"""import numpy as np, tcdsl
from tcdsl.runtime import jit
from tcdsl.tuning import recording
function, A = tcdsl.define({MATMUL!r}).matmul, np.ones((300, 300), np.float32)
compiles, compile_object = [], jit.compile_object
jit.compile_object = lambda *args: compiles.append(0) or compile_object(*args)
recording.clock = lambda: len(compiles)
with recording.recording() as runs:
    function(A, A)
print([run.seconds for run in runs.values()])"""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TCDSL_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment).strip() == b"[0]"
