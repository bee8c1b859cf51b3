"""The formulas of docs/gallery.md as CUDA, against plain PyTorch."""

import pytest
import torch

from benchmarks.gallery import ENTRIES, evaluation, functions
from benchmarks.harness import difference
from tests.support.defs import as_tuple
from tests.support.sweeps import sweep


@pytest.mark.parametrize("name", sweep(ENTRIES, ["rope"]))
def test_values(name, run):
    torch.manual_seed(0)
    entry = ENTRIES[name]
    arguments = entry.arguments(*entry.small)
    ours = as_tuple(run(functions()[name], *[x.numpy() if isinstance(x, torch.Tensor) else x for x in arguments]))
    assert difference(ours, evaluation(entry.plain[0], entry.for_plain(arguments), "forward")()) < 1e-5
