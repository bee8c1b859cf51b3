"""Each formula of docs/gallery.md, and its gradient, against its plain PyTorch form in benchmarks/gallery.py."""

import numpy as np
import pytest
import torch

import tcdsl
from benchmarks.gallery import ENTRIES, evaluation, functions
from benchmarks.harness import difference
from tests.support.sweeps import sweep

pytestmark = pytest.mark.filterwarnings("error::tcdsl.SourceWarning")


def test_each_formula_has_a_plain_form():
    assert list(functions()) == list(ENTRIES)


@pytest.mark.parametrize("name", ENTRIES)
def test_values_and_gradients(name):
    torch.manual_seed(0)
    entry = ENTRIES[name]
    arguments = entry.arguments(*entry.small)
    ours = evaluation(functions()[name], arguments, "training")()
    plain = evaluation(entry.plain[0], entry.for_plain(arguments), "training")()
    assert [(y.shape, y.dtype) for y in ours] == [(y.shape, y.dtype) for y in plain]
    assert difference(ours, plain) < 1e-5


@pytest.mark.parametrize("name", sweep(ENTRIES, ["swiglu", "int4_matmul", "beam_power"]))
def test_explained(name):
    assert "lanes" in tcdsl.compile(functions()[name], *ENTRIES[name].arguments(*ENTRIES[name].small)).explain()


def test_ties_come_in_order():
    query, point = (
        torch.randint(3, (count, 2), generator=torch.Generator().manual_seed(0)).float() for count in (5, 30)
    )
    for ours, plain in zip(
        functions()["nearest"](query, point, 4), ENTRIES["nearest"].plain[0](query, point, 4), strict=True
    ):
        assert torch.equal(ours, plain)


def test_a_row_that_a_turn_sweeps_stays_contiguous():
    """Striking out a winner does not make that axis one that the turns move along, which would be laid out first."""
    source = functions()["nearest"].source.replace("= Gap(q, Which(q, k))\n", "min=! Gap(q, n)\n")
    query, point = np.zeros((1000, 3), np.float32), np.zeros((4000, 3), np.float32)
    backward = tcdsl.grad(tcdsl.define(source).nearest)
    nests = tcdsl.compile(backward, query, point, 16, tcdsl.Spec((1000, 16), "float32"), target="cpu:haswell").emit(
        "nests"
    )
    assert "float(1000, 4000) d_Gap strides (4000, 1)" in nests
