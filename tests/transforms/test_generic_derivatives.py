"""The derivatives of a def with `num` are those of the def with the type spelled out."""

import itertools
import re

import numpy as np
import pytest

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.ir.dtypes import STORED_TYPES, dtype_of
from tcdsl.ir.types import Type, promote

LARGE_SUM = "def f(num(N) X) -> (num() Y) { S +=! float(1) * X(i)  Y = S * S / 1e6 }"
PROGRAMS = {
    "wide temporary": LARGE_SUM,
    "undeclared output": "def f(num(N) X, float(N) W) -> (Y) { Y +=! X(i) * W(i) * X(i) / 1e3 }",
    "half operand": "def f(num(N) X, half(N) W) -> (Y) { Y(i) = X(i) / W(i) }",
    "bfloat16 operand": "def f(num(N) X, bfloat16(N) W) -> (Y) { Y(i) = X(i) / W(i) }",
    "stored literal": "def f(num(N) X) -> (Y) { C = 1e-6  Y(i) = X(i) * X(i) * C }",
    "large adjoint": "def f(num(N) X) -> (Y) { T(i) = X(i) * 1e-6  Y(i) = T(i) * 1e6 }",
    "maximum": "def f(num(N) X) -> (Y) { Y max=! X(i) / 3 }",
    "callee": """def square(num() S) -> (Q) { Q = S * S }
        def f(num(N) X) -> (num() Y) { S +=! float(X(i))  Q = square(S)  Y = Q / 1e6 }""",
}


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def random_like(arrays, rng):
    return [rng.uniform(0.5, 1, x.shape).astype(x.dtype) for x in arrays]


def assert_same(found, expected):
    for x, y in zip(listed(found), listed(expected), strict=True):
        assert x.dtype == y.dtype and np.isfinite(y.astype("float64")).all()
        np.testing.assert_array_equal(x.astype("float64"), y.astype("float64"))


def run(function, *arguments):
    return tcdsl.compile(function, *arguments, target="reference")(*arguments)


def test_promoting_and_binding_commute():
    floats = [type for type in Type if type.is_float and not type.is_weak]
    reals = [type for type in STORED_TYPES.values() if not type.is_complex]  # a complex num is derived anew
    for a, b, num in itertools.product(floats, floats, reals):
        if num.is_float or not promote(a, b).is_complex:  # an integer num has no derivative
            assert promote(a, b).given(num) is promote(a.given(num), b.given(num))


@pytest.mark.parametrize("num", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_derivatives_are_those_of_the_spelled_out_def(name, num):
    rng = np.random.default_rng(0)
    generic = tcdsl.define(PROGRAMS[name]).f
    spelled = tcdsl.define(re.sub(r"\bnum(?=\(N\) X|\(\) Y)", num, PROGRAMS[name])).f
    types = [parameter.type for parameter in routine_of(spelled).definition.parameters]
    inputs = [rng.uniform(500, 1000, 100).astype(dtype_of(type)) for type in types]
    seeds, tangents = random_like(listed(run(spelled, *inputs)), rng), random_like(inputs, rng)
    for derive, extra in (tcdsl.grad, seeds), (tcdsl.jvp, tangents):
        derived, expected = derive(generic), run(derive(spelled), *inputs, *extra)
        assert_same(run(derived, *inputs, *extra), expected)
        assert_same(run(tcdsl.define(derived.source)[derived.name], *inputs, *extra), expected)
    if num == "float16":
        assert_same(tcdsl.vjp(generic, *inputs)[1](*seeds), tcdsl.vjp(spelled, *inputs)[1](*seeds))


def test_a_sum_past_the_range_of_float16_has_two_derivatives_in_pytorch():
    torch = pytest.importorskip("torch")
    f = tcdsl.define(LARGE_SUM).f
    x = torch.full((100,), 1000.0, dtype=torch.float16, requires_grad=True)
    y = f(x)
    (first,) = torch.autograd.grad(y, x, create_graph=True)
    (second,) = torch.autograd.grad(first, x, torch.full_like(x, 1000.0))
    torch.testing.assert_close(y, torch.tensor(1e4, dtype=torch.float16))
    torch.testing.assert_close(first, torch.full_like(x, 0.2))
    torch.testing.assert_close(second, torch.full_like(x, 0.2))


def test_a_generic_float_needs_a_num_input():
    with pytest.raises(tcdsl.SourceError, match="num_float has no meaning"):
        tcdsl.define("def f(num_float(N) X) -> (Y) { Y(i) = X(i) }")
