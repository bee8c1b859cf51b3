"""Sweeps: tests of many similar cases, of which `make test` runs some and `make test-long` all.

@pytest.mark.parametrize("seed", sweep(range(100), quick=range(10)))
"""

import pytest


def sweep(cases, quick):
    """The cases for `parametrize`, with the mark `long` on those that are not in `quick`."""
    return [
        case if case in quick else pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.long)
        for case in cases
    ]
