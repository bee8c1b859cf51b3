"""Every case of cases/language.toml, on each target, directly and through the printed gradient."""

import pytest

import tcdsl
from tcdsl.api.function import routine_of
from tests.support.cases import assert_agree, cases_with
from tests.support.defs import last_def


def call(function, args, target):
    kernel = tcdsl.compile(function, *args, target=target)
    parameters = routine_of(function).definition.parameters
    results = kernel(*(arg for arg, p in zip(args, parameters, strict=True) if not p.static))
    return results if isinstance(results, tuple) else (results,)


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
