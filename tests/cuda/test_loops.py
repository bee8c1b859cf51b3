"""Loops and ranges from data as CUDA, against the interpreter."""

import itertools
import re
import signal

import numpy as np
import pytest

import tcdsl
from tcdsl import Dynamic, Spec
from tcdsl.api.function import routine_of
from tcdsl.arith.sizes import shape_of
from tcdsl.codegen.cuda import EntryLoop
from tcdsl.driver.recipe import Recipe
from tcdsl.ir.dtypes import dtype_of
from tcdsl.runtime.cuda.launch import LoadedModule
from tcdsl.runtime.cuda.nvrtc import compile_cuda
from tests.support import defs
from tests.support.random_sizes import result_of
from tests.support.recipes import following, prepared
from tests.support.recurrence_calls import RECURRENCES, SMALL, arguments_at, assert_like_interpreter, floats, with_seeds
from tests.support.sweeps import long, sweep
from tests.support.thresholds import GPU_LOOP_FORMS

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
def settle(float(C, T) X) -> (float(C, T) Y, Total) {
  for t in 0:T { Y(c, t) = (Y(c, t - 1) ?? 0) / 2 + X(c, t) }
  Total(c) +=! Y(c, t)
}
def spread(float(C, T) X, float(M) W, int steps) -> (Z, U) {
  float(C, T) Y
  for t in 0:T { Y(c, t) = (Y(c, t - 1) ?? 0) / 2 + X(c, t) }
  Z(c, t, m) = Y(c, t) * W(m)
  U(c) = X(c, 0)
  for s in 0:steps { U(c) = cos(U(c)) }
}
def chase(int(N) Next, int(B) First, int steps) -> (At) {
  At(b) = First(b)
  for t in 0:steps { At(b) = Next(At(b)) }
}
""")
BENCHMARKS = {
    "smooth": {"C": 64, "T": 48000},
    "selective_scan": {"B": 2, "T": 1024, "D": 384, "N": 16},
    "gru": {"T": 200, "B": 32, "D": 128},
    "soft_dtw": {"B": 32, "N": 200, "M": 240},
    "chain_likelihood": {"B": 32, "T": 250, "S": 48},
    "diffuse": {"H": 256, "W": 256, "steps": 200},
    "csr_matmul": {"N": 50000, "E": 600000, "D": 64},
    "edge_attention": {"N": 50000, "E": 600000, "D": 64},
}
CASES = list(itertools.product(RECURRENCES, (False, True), [None, *GPU_LOOP_FORMS]))
QUICK = [
    ("smooth", True, None),
    ("selective_scan", True, "threads"),
    ("gru", True, "blocks"),
    ("gru", False, "host"),
    ("soft_dtw", False, "threads in the workspace"),
    ("chain_likelihood", False, None),
    ("diffuse", False, "blocks in the workspace"),
    ("csr_matmul", False, None),
    ("edge_attention", True, None),
]


def in_form(function, form):
    return following(function, Recipe(GPU_LOOP_FORMS[form])) if form else function


@pytest.mark.parametrize("name, is_gradient, form", sweep(CASES, QUICK))
def test_recurrences(name, is_gradient, form, run):
    function = in_form(RECURRENCES[name], form)
    arguments = arguments_at(function, SMALL)
    if is_gradient and name != "edit_distance":
        function, arguments = tcdsl.grad(function), with_seeds(function, arguments)
    assert_like_interpreter(function, arguments, run(function, *arguments))


EDGES = [(name, size, n) for name, sizes in BENCHMARKS.items() for size in sizes for n in (0, 1)]


@pytest.mark.parametrize("name, size, value", sweep(EDGES, [("smooth", "C", 0), ("gru", "T", 0)]))
def test_a_size_of_zero_or_one(name, size, value, run):
    function = RECURRENCES[name]
    arguments = arguments_at(function, SMALL | {size: value})
    if isinstance(error := result_of(defs.run, function, *arguments), tcdsl.Error):
        assert type(result_of(run, function, *arguments)) is type(error)
        return
    for each, given in (function, arguments), (tcdsl.grad(function), with_seeds(function, arguments)):
        assert_like_interpreter(each, given, run(each, *given))


def at_sizes(name, sizes, is_gradient=False):
    """The prepared call for a GPU."""
    function, sizes = RECURRENCES[name], dict(sizes)
    parameters = routine_of(function).definition.parameters
    specs = [sizes[p.name] if p.static else Spec(shape_of(p, sizes), dtype_of(p.type)) for p in parameters]
    call = prepared(function, *specs, target="cuda")
    seeds = [Spec(call.extents[output.name], "float32") for output in call.outputs]
    return prepared(tcdsl.grad(function), *specs, *seeds, target="cuda") if is_gradient else call


def launches(module):
    """The threads of each launch, in lists for the host's loops."""
    return [launches(x) if isinstance(x, EntryLoop) else x.grid[0] * x.block[0] for x in module.steps]


@pytest.mark.parametrize(
    "name, sizes, expected",
    [
        ("smooth", {}, [64]),
        ("tanh_one_channel", {}, [32, 1]),
        ("selective_scan", {}, [2 * 384]),
        ("soft_dtw", {}, [32]),
        ("chain_likelihood", {}, [32 * 256]),
        ("diffuse", {"H": 16, "W": 16}, [256, 256]),
        ("diffuse", {"H": 16, "W": 16, "steps": 10**6}, [256, [256]]),
        ("diffuse", {}, [256**2, [256**2], 256**2]),
    ],
)
def test_what_runs_the_turns(name, sizes, expected):
    assert launches(at_sizes(name, BENCHMARKS.get(name, {"T": 10**6}) | sizes).module()) == expected


def test_neither_a_large_nest_nor_an_endless_loop_joins_a_launch_of_few_threads():
    call = prepared(FORMULAS.spread, floats(4, 1000), floats(1024), 5000, target="cuda")
    first, outer, *_, runs = launches(call.module())
    assert (first, runs) == (32, [32]) and outer > 100_000


def test_a_large_product_in_each_turn_gets_the_whole_card():
    call = at_sizes("gru", {"T": 200, "B": 256, "D": 1024})
    assert re.search(r"each launched by the host\n  G: sum over k\n    a matrix product", call.explain())


@pytest.mark.parametrize("sizes", [{}, {"B": 1, "D": 8}, {"N": 64}, {"B": 64, "D": 2048}])
def test_a_scan_stores_no_history(sizes):
    assert at_sizes("selective_scan", BENCHMARKS["selective_scan"] | sizes).workspace_bytes == 0


def test_the_text_keeps_the_names_and_does_not_grow_with_the_turns():
    few, many = (at_sizes("smooth", {"C": 64, "T": turns}).emit("cuda") for turns in (100, 10**6))
    assert many.replace("1000000", "100") == few
    assert "for (int t = 0; t < 100; t++)" in few and "X[100 * c + t]" in few
    few, many = (at_sizes("diffuse", {"H": 256, "W": 256, "steps": turns}).emit("cuda") for turns in (100, 10**6))
    assert many.replace("1000000", "100") == few
    assert "//   for t in 0:100:\n//     diffuse_1_U" in few and "long long t)" in few


@pytest.mark.parametrize(
    "name, pattern",
    [
        ("selective_scan", r"each thread takes its own channels.* 24 blocks of 32 threads; H\S* stays in the thread's"),
        ("chain_likelihood", r"(?s)each block takes.*in shared memory.*\n  loop over t: 249 turns\n    Alpha"),
        ("diffuse", r"loop over t: 200 turns, each launched by the host\n  U\S*: map"),
        ("tanh_one_channel", r"(?s)one thread runs all turns.*slow: one thread"),
    ],
)
def test_explain_says_what_runs_a_loop(name, pattern):
    assert re.search(pattern, at_sizes(name, BENCHMARKS.get(name, {"T": 10**6})).explain())


@pytest.mark.parametrize(
    "name, is_gradient", sweep(itertools.product(BENCHMARKS, (False, True)), [("selective_scan", False)])
)
def test_nvrtc_compiles_them_without_spills(name, is_gradient, nvrtc):
    module = at_sizes(name, BENCHMARKS[name], is_gradient).module()
    usage = compile_cuda(module.source, 80).usage
    assert [usage[entry.symbol].spill_bytes for entry in module.entries] == [0] * len(module.entries)


@pytest.mark.parametrize("form", sweep([None, *GPU_LOOP_FORMS], ["host", "blocks in the workspace"]))
def test_one_kernel_runs_nested_loops_at_any_size(form, gpu):
    n = Dynamic(64)
    kernel = tcdsl.compile(in_form(FORMULAS.solve, form), Spec((n, n), "float32"), Spec((n,), "float32"), target="cuda")
    for size in 0, 1, 2, 9:
        arguments = floats(size, size), floats(size)
        assert_like_interpreter(FORMULAS.solve, arguments, kernel(*arguments))


@pytest.mark.parametrize("form", ["threads", long("blocks")])
def test_a_long_sum_that_joins_a_loop_stays_accurate(form, run):
    function, X = in_form(FORMULAS.settle, form), np.full((2, 40_000), 0.1, np.float32)
    assert len(launches(prepared(function, X, target="cuda").module())) == 1
    Y, total = run(function, X)
    np.testing.assert_allclose(total, Y.sum(axis=1, dtype=float), rtol=1e-5)


def test_a_failed_check_names_its_turn(run):
    with pytest.raises(tcdsl.BoundsError, match="t=2"):
        run(FORMULAS.walk, floats(3, 5), np.int32([0, 2, 2**31 - 1, -7, 1]))


@pytest.mark.parametrize("form", ["host", "threads in the workspace", "blocks in the workspace"])
def test_a_failed_check_ends_a_long_loop(form, gpu):
    arguments = np.int32([1, 2, 2**31 - 1]), np.int32([0, 0]), 2**31 - 1
    with pytest.raises(tcdsl.BoundsError, match="t=3"):
        tcdsl.compile(in_form(FORMULAS.chase, form), *arguments, target="cuda")(*arguments[:2])


@pytest.mark.parametrize("offsets", [[0, 2, 6], [-1, 2, 4], [0, 2**31 - 1, 0], [-(2**31), 2**31 - 1, 0]])
def test_offsets_outside_the_edges_are_refused_quickly(offsets, run):
    with pytest.raises(tcdsl.BoundsError):
        run(RECURRENCES["csr_matmul"], np.int32(offsets), np.int32([0, 1, 1, 0, 1]), floats(5), floats(2, 3))


def test_ctrl_c_stops_a_long_loop(gpu):
    def interrupt(number, frame):
        if frame.f_code is LoadedModule.enqueue.__code__:  # not in the stand-in driver, where no exception can pass
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    diffuse, arguments = RECURRENCES["diffuse"], (floats(4, 4), floats(4, 4))
    kernel = tcdsl.compile(in_form(diffuse, "blocks in the workspace"), *arguments, Dynamic(100), target="cuda")
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.001)
        with pytest.raises(KeyboardInterrupt):
            kernel(*arguments, 2**31 - 1)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert_like_interpreter(diffuse, (*arguments, 3), kernel(*arguments, 3))
