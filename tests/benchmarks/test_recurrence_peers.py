"""The recurrences' peers compute what our side does."""

import dataclasses

import pytest

from benchmarks import more_recurrences, recurrences
from benchmarks.harness import disagreements
from benchmarks.workload import load
from tests.support.sweeps import sweep

RECURRENCES = recurrences.RECURRENCES | more_recurrences.RECURRENCES
SMALL = {"B": 3, "C": 5, "D": 6, "E": 40, "H": 4, "L": 3, "M": 7, "N": 9, "S": 4, "T": 11, "V": 4, "W": 5, "steps": 3}
CASES = [(name, result) for name, recurrence in RECURRENCES.items() for result in recurrence.results]


def disagreeing(name, result, is_numba):
    recurrence = RECURRENCES[name]
    case = dataclasses.replace(recurrence, sizes={size: SMALL[size] for size in recurrence.sizes}).case(result)
    peers = {title: call for title, call in case.peers.items() if title.startswith("Numba") == is_numba}
    assert peers
    return disagreements(dataclasses.replace(case, peers=peers))


def test_each_def_is_timed():
    assert set(RECURRENCES) == {*load(recurrences.SOURCE), *load(more_recurrences.SOURCE)}


@pytest.mark.parametrize(("name", "result"), sweep(CASES, quick=[("smooth", "gradient"), ("ctc_loss", "forward")]))
def test_scans_and_library_kernels_agree_with_the_def(name, result):
    assert disagreeing(name, result, is_numba=False) == {}


@pytest.mark.long
@pytest.mark.parametrize(("name", "result"), [case for case in CASES if case[0] not in ("ctc_loss", "scaled_chain")])
def test_numba_loops_agree_with_the_def(name, result):
    assert disagreeing(name, result, is_numba=True) == {}
