"""Names that were free in the first release, and are builtins now."""

import pytest

import tcdsl


def test_a_static_scalar_may_be_called_random():
    f = tcdsl.define("def f(int(N) X, int random) -> (Y) { Y(i) = X(random() * i) }").f
    assert f([1, 2, 3], 2).tolist() == [1, 3]


@pytest.mark.parametrize("name", ["relu", "angle", "real"])
def test_an_inlined_tensor_keeps_its_name_in_the_text_that_tuning_records_are_kept_under(name):
    source = """def g(float(N) X) -> (Y) { Temp(i) = X(i) * X(i)  Y(i) = Temp(i) * Temp(i) }
    def f(float(N) X) -> (Y) { Z = g(X)  Y(i) = Z(i) * Z(i) }"""
    plain, named = (tcdsl.grad(tcdsl.define(text).f) for text in (source, source.replace("Temp", name)))
    assert named.source == plain.source.replace("Temp", name)
