"""Sweeps: tests of many similar cases, of which `make test` runs some and `make test-long` all.

sweep(range(100), quick=range(10))      the seeds from 10 on are long
crossed("abc", [1, 2])                  all six pairs, of which a1, b2 and c1 are quick
"""

import itertools

import pytest


def long(*values):
    """One case for `parametrize`, which `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.long)


def sweep(cases, quick):
    """The cases for `parametrize`, all long but for those in `quick`."""
    cases, quick = list(cases), list(quick)
    assert all(case in cases for case in quick), "a quick case is not in the sweep"
    return [case if case in quick else long(*case) if isinstance(case, tuple) else long(case) for case in cases]


def crossed(*axes):
    """Every combination of the axes' values. The quick ones go along all axes at once, so that each value has one."""
    steps = zip(*map(itertools.cycle, axes), strict=False)
    return sweep(itertools.product(*axes), quick=itertools.islice(steps, max(map(len, axes))))
