"""Every case of cases/language.toml, on each target, directly and through the printed gradient."""

import tomllib

import numpy as np
import pytest

import tcdsl
from tests.support.paths import ROOT

CASES = tomllib.loads((ROOT / "tests" / "cases" / "language.toml").read_text(encoding="utf-8"))


def cases_with(key):
    return pytest.mark.parametrize("case", [pytest.param(c, id=n) for n, c in CASES.items() if key in c])


def last_def(source):
    program = tcdsl.define(source)
    return program[list(program)[-1]]


def call(function, args, target):
    kernel = tcdsl.compile(function, *args, target=target)
    parameters = function._origin.generic.parameters
    results = kernel(*(arg for arg, p in zip(args, parameters, strict=True) if not p.static))
    return results if isinstance(results, tuple) else (results,)


def assert_agree(results, expected):
    for result, values in zip(results, expected, strict=True):
        assert result.shape == np.shape(values)
        if result.dtype.kind == "f":
            np.testing.assert_allclose(result, values, rtol=1e-5)
        else:
            assert result.tolist() == values


@cases_with("results")
def test_results(case, target):
    results = call(last_def(case["source"]), case["args"], target)
    assert_agree(results, case["results"])
    if "types" in case:
        assert [result.dtype.name for result in results] == case["types"]


@cases_with("grads")
@pytest.mark.parametrize("printed", [False, True], ids=["direct", "printed"])
def test_gradients(case, printed, target):
    backward = tcdsl.grad(last_def(case["source"]))
    if printed:
        backward = last_def(backward.source)
    assert_agree(call(backward, case["args"] + case["seeds"], target), case["grads"])


@cases_with("error")
def test_errors(case, target):
    with pytest.raises(getattr(tcdsl, case["error"])) as raised:
        call(last_def(case["source"]), case["args"], target)
    for text in case.get("mentions", ()):
        assert text in str(raised.value)
