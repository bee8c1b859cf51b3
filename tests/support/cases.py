"""The language's worked examples in tests/cases/, each a source with its results, gradients or error."""

import tomllib

import numpy as np
import pytest

from tests.support.paths import ROOT

FILES = "language.toml", "loops.toml", "additions.toml"
CASES = tomllib.loads("".join((ROOT / "tests" / "cases" / name).read_text(encoding="utf-8") for name in FILES))


def cases_with(key):
    return pytest.mark.parametrize("case", [pytest.param(c, id=n) for n, c in CASES.items() if key in c])


def assert_agree(results, expected):
    for result, values in zip(results, expected, strict=True):
        assert result.shape == np.shape(values)
        if result.dtype.kind == "f":
            np.testing.assert_allclose(result, values, rtol=1e-5)
        else:
            assert result.tolist() == values
