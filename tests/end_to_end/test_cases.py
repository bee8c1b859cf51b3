"""Every case of tests/cases/*.toml, on each target, directly and through the printed gradient."""

import pytest

import tcdsl
from tests.support.cases import assert_agree, cases_with
from tests.support.defs import last_def, run
from tests.support.sweeps import long


@cases_with("results")
def test_results(case, target):
    results = run(last_def(case["source"]), *case["args"], target=target)
    assert_agree(results, case["results"])
    if "types" in case:
        assert [result.dtype.name for result in results] == case["types"]


@cases_with("grads")
def test_gradients(case, target):
    backward = tcdsl.grad(last_def(case["source"]))
    assert_agree(run(backward, *case["args"], *case["seeds"], target=target), case["grads"])


@cases_with("grads")
@pytest.mark.parametrize("target", ["reference", long("cpu"), long("cpu:haswell")], indirect=True)
def test_printed_gradients(case, target):
    backward = last_def(tcdsl.grad(last_def(case["source"])).source)
    assert_agree(run(backward, *case["args"], *case["seeds"], target=target), case["grads"])


@cases_with("error")
def test_errors(case, target):
    with pytest.raises(getattr(tcdsl, case["error"])) as raised:
        run(last_def(case["source"]), *case["args"], target=target)
    for text in case.get("mentions", ()):
        assert text in str(raised.value)
