"""The GPU benchmark's own code, on small CPU tensors and the host's clock."""

import dataclasses
import pickle
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode

from benchmarks import attention, complex_numbers, dynamic_kernels, gpu, pooling, process_pool
from benchmarks.formulas import WORKLOADS
from benchmarks.gpu import cases, measuring, timer
from benchmarks.gpu.entries import ENTRIES, Entry
from benchmarks.gpu.measuring import Row, WrongValues, prepare
from benchmarks.gpu.table import Table
from benchmarks.harness import Case
from benchmarks.layers import Layer
from benchmarks.matmul import Product
from benchmarks.workload import Workload
from tcdsl.driver.options import DEFAULTS, chosen
from tcdsl.ops.tf32 import attention_options, tf32_options
from tests.support.cuda.host_clock import imitate_torch_cuda
from tests.support.cuda.torch_tensors import restore_tf32_defaults
from tests.support.sweeps import sweep

LAYER = Layer((2, 3, 5, 6), (4, 3, 3, 3), pad=1)
NORM = dataclasses.replace(WORKLOADS["layer_norm"], sizes={"N": 5, "D": 7})
LOOP = {"B": 2, "C": 5, "D": 6, "E": 40, "H": 4, "L": 3, "N": 9, "T": 11, "V": 4, "W": 5, "steps": 3}


def small(entry):
    """The same entry on a small problem."""
    make, arguments = entry.make.func, list(entry.make.args)
    if make is cases.run_time_sizes:
        problem = partial(dynamic_kernels.layer_problem, LAYER, "d_W")
        arguments = [problem if entry.type == "tf32" else partial(dynamic_kernels.workload_problem, NORM, entry.result)]
        arguments.append("batch")
    elif entry.part == "complex":
        make, arguments = cases.complex_formula, [complex_numbers.product(3, 4, 5, right="conj(B(n, k))")]
    elif make is cases.under_jit:
        arguments[1] = [(5,) * len(shape) for shape in arguments[1]]
    elif make is not cases.pool:
        position, value = {
            cases.convolution: (0, LAYER),
            cases.formula: (0, NORM),
            attention.case: (0, (1, 2, 5, 4)),
            cases.attention_variant: (1, 6),
            cases.loss: (1, (9, 9, 3)),
            cases.matrix_product: (0, Product(3, 5, 7, "B")),
            cases.recurrence: (1, LOOP),
            cases.scatter: (0, 9),
            cases.embedding_gradient: (1, 9),
        }[make]
        arguments[position] = value
    return dataclasses.replace(entry, make=partial(make, *arguments))


@pytest.fixture(autouse=True)
def _on_the_host(monkeypatch):
    imitate_torch_cuda(monkeypatch.setattr)
    for module, name, value in [
        *[(timer, "SIDE", 8), (timer, "ELEMENTS", 8), (timer, "TURN", 5e-4), (measuring, "TUNING", 0.1)],
        *[(pooling, "INPUT", (1, 2, 11, 12)), (cases, "BLOCK", 4)],
        (torch, "compile", partial(torch.compile, backend="eager")),
    ]:
        monkeypatch.setattr(module, name, value)
    yield
    restore_tf32_defaults()
    torch.use_deterministic_algorithms(False)


def test_each_part_comes_early_and_each_entry_can_be_chosen_and_sent():
    assert {entry.part for entry in ENTRIES[:20]} == set(gpu.FILTERS["part"]) - {"tuned"}
    assert len({entry.name for entry in pickle.loads(pickle.dumps(ENTRIES))}) == len(ENTRIES)
    words = [word for words in gpu.FILTERS.values() for word in words]
    assert len(set(words)) == len(words) and set(WORKLOADS) < set(words)


def kind(entry):
    """Entries of one kind run the same code of the benchmark."""
    differs = entry.part in ("memory", "loops", "ragged", "jit", "variants", "scatter")
    return " ".join([entry.part, entry.problem * differs, entry.result, entry.type])


KINDS = {kind(entry): entry for entry in ENTRIES}
QUICK = ["conv  d_I bfloat16", "ragged csr_matvec forward float32", "scatter skewed forward float32"]


@pytest.mark.parametrize("name", sweep(KINDS, QUICK))
def test_an_entry_of_each_kind_is_checked_and_timed(name):
    row = prepare(small(KINDS[name]), "cpu", 3)()
    assert row.ours > 0 and row.peers and not [note for note in row.notes if "left out" in note]
    assert (row.untuned is not None) == name.startswith("tuned")


@pytest.mark.long
@pytest.mark.filterwarnings("error:.*nothing was tuned")
@pytest.mark.parametrize("name", [name for name in KINDS if not name.startswith("jit")])
def test_an_entry_of_each_kind_on_the_stand_in(name, stand_in, randn, monkeypatch):
    """JAX would stay on the CPU, and `torch.compile` cannot read tensors that only pass for CUDA's."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(Workload, "jax_peers", lambda *_: {})
    assert prepare(small(KINDS[name]), "cpu", 1)().ours > 0


@pytest.mark.parametrize("part", ["attention", "conv"])
def test_a_case_has_the_precision_that_its_operator_has_by_default(part):
    for entry in {entry.type: entry for entry in ENTRIES if entry.part == part}.values():
        with FakeTensorMode():
            x = torch.empty(1, device="cuda", dtype=getattr(torch, timer.stored_as(entry.type)))
        with measuring._settings(entry):
            measured = chosen()["precision"]
        by_default = attention_options(x) if part == "attention" else tf32_options("conv", x)
        assert measured == (by_default or DEFAULTS)["precision"]


def made_up(ours, **peers):
    return Entry("conv", "made_up", "forward", "float32", lambda *_: Case("", "", ours, peers, 1))


def test_wrong_values_fail_a_case_and_a_bad_peer_costs_only_itself():
    one, two = partial(torch.ones, 3), partial(torch.full, (3,), 1.001)
    with pytest.raises(WrongValues, match=r"those of judge by 1\.0e-03"):
        prepare(made_up(one, judge=two, broken=lambda: 1 / 0), "cpu", 1)
    row = prepare(made_up(one, broken=lambda: 1 / 0, judge=one, wrong=two), "cpu", 1)()
    assert list(row.peers) == ["judge"]
    assert [note.split(":")[1] for note in row.notes if "left out" in note] == [" ZeroDivisionError", " WrongValues"]


def test_a_run_sums_up_what_was_timed_skipped_failed_and_left_out(monkeypatch, capsys):
    def in_this_process(start, jobs, count, deadline):
        yield from [(0, jobs[0]()()), (1, jobs[1]()()), (2, process_pool.Failure("it took too long"))]

    monkeypatch.setattr(process_pool, "outcomes", in_this_process)
    one = partial(torch.ones, 3)
    absent = dataclasses.replace(ENTRIES[0], make=lambda *_: __import__("absent_package"))
    assert not gpu.measure([made_up(one, cuDNN=one), absent, *ENTRIES[1:3]], 2, "cpu", 1)
    summary = capsys.readouterr().out.partition("geometric means")[2]
    for text in "conv float32 against cuDNN", "1 skipped: No module", "left out: 1 of conv", "FAILED: 1 of formulas":
        assert text in summary


def test_the_summary_gives_the_targets_and_stays_short(capsys):
    table = Table(dict.fromkeys([*timer.TYPES, "copy"], 1e12))
    for entry in ENTRIES:
        peers = {"eager": 1.0, "torch.compile by bands": 2.0, "torch.compile": 3.0}
        table.add(entry, Row(4.0 if entry is ENTRIES[0] else 1.0, peers, 1, 1, (1.0, 1.0), (0, 2**20), None, []))
    capsys.readouterr()
    assert table.sum_up([])
    summary = capsys.readouterr().out
    lines = [" ".join(line.split()) for line in summary.splitlines() if " against " in line]
    assert lines[0] == f"conv tf32 against cuDNN 78 {0.25 ** (1 / 78):.2f} 1.00 0.25 {ENTRIES[0].name}; reaches 0.8"
    assert [(line.split(" 20 ")[1][:4], line[-11:]) for line in lines[-2:]] == [
        ("2.00", "reaches 1.5"),
        ("1.00", " MISSES 1.5"),
    ]
    assert len(summary) < 7000
