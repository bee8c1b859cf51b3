"""The text of gradients: their signatures, their form, their size, and what cannot be asked for."""

import inspect

import numpy as np
import pytest

import tcdsl
from tcdsl.api.function import routine_of
from tests.support.defs import define, run
from tests.support.differences import arguments, check_gradient
from tests.support.differentiable import LONG, ONE, PROGRAMS, TWO_WAYS
from tests.support.sweeps import sweep


@pytest.mark.parametrize(
    "name",
    [
        "convolution",
        "transposed_convolution",
        "adaptive_max",
        "diagonal",
        "lookup",
        "names_in_the_way",
        "cumulative_product",
        "reshape",
        "softmax",
        "triangle",
        "upsample",
    ],
)
def test_printed_gradient(name, golden):
    golden(f"gradients/{name}.tc", tcdsl.grad(define(PROGRAMS[name][0])).source)


@pytest.mark.parametrize(
    "name",
    [
        "backward_stride",
        "convolution",
        "diagonal",
        "flatten",
        "nested_quotients",
        "quotient_and_remainder",
        "roll",
        "rows_of_a_size",
        "same_sum_twice",
        "shrinking_window",
        "skew",
        "three_digits",
        "transposed_by_guard",
    ],
)
def test_affine_gradients_are_gathers_to_second_order(name):
    first = tcdsl.grad(define(PROGRAMS[name][0]))
    for gradient in (first, tcdsl.grad(first)):
        for statement in routine_of(gradient).definition.statements:
            assert not any(subscript.operands for subscript in statement.subscripts), gradient.source


def test_only_what_is_asked_for_is_computed():
    backward = tcdsl.grad(define(TWO_WAYS), wrt=("B", "A"), of="Y")
    assert list(inspect.signature(backward).parameters)[:4] == ["A", "B", "P", "d_Y"]
    assert "exp" not in backward.source
    assert [d.tolist() for d in run(backward, [3.0], [1.0], [0], [10.0])] == [[0], [60]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wrt": "a"}, "no input named 'a'(.|\n)*did you mean A"),
        ({"wrt": "P"}, "P is int32"),
        ({"wrt": ("A", "A")}, "listed twice"),
        ({"wrt": ()}, "at least one input"),
        ({"of": "Costly"}, "no output named"),
        ({"of": "C"}, "C is int32"),
    ],
)
def test_bad_choices(options, message):
    with pytest.raises(tcdsl.ArgumentError, match=message):
        tcdsl.grad(define(TWO_WAYS), **options)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(float(N) X) -> (Y) { Y(i) += X(i) }", "out="),
        ("def f(int(N) X) -> (Y) { Y(i) = sqrt(X(i)) }", "no floating input"),
        ("def f(float(N) X) -> (Y) { Y(i) = X(i) > 0 }", "no floating output"),
    ],
)
def test_defs_without_a_gradient(source, message):
    with pytest.raises(tcdsl.SourceError, match=message):
        tcdsl.grad(define(source))


def test_defaults_static_scalars_and_requirements_outlive_the_statements_that_made_them():
    function = define("""def f(float(N) X, float a = -0.5, int s = 2, int n = 1) -> (Y, Z) {
      Y(i) = a * X(i) * X(i)
      Z +=! X(s*i) where i in 0:n
    }""")
    first = tcdsl.grad(function, wrt="X", of="Y")
    for backward, seeds in ((first, 1), (tcdsl.grad(first), 2)):
        parameters = routine_of(backward).definition.parameters[1:4]
        assert [(p.default, p.static) for p in parameters] == [(-0.5, False), (2, True), (1, True)]
        with pytest.raises(tcdsl.ShapeError, match="s > 0"):
            run(backward, [1.0], 1.0, 0, 1, *[[1.0]] * seeds)
    assert run(first, [3.0], 1.0, 2, 1, [1.0])[0].tolist() == [6]


def test_contributions_with_one_domain_are_one_statement():
    source = (
        "def f(float(N, K) A, float(N, K) B, float(K) X) -> (Y, Z) { Y(i) +=! A(i, k) * X(k)  Z(n) +=! B(n, j) * X(j) }"
    )
    assert len(routine_of(tcdsl.grad(define(source), wrt="X")).definition.statements) == 1


def test_a_stored_value_is_read_and_a_shared_factor_is_summed_once():
    source = """def f(float(T, R) S, float(R, D) V) -> (Y) {
      E(t, r) = exp(S(t, r))
      total(t) +=! E(t, r)
      Y(t, d) +=! E(t, r) / total(t) * V(r, d)
    }"""
    backward = tcdsl.grad(define(source))
    assert backward.source.count("exp(") == 1
    assert sum(len(statement.indices) == 3 for statement in routine_of(backward).definition.statements) == 2
    rng = np.random.default_rng(0)
    check_gradient(define(source.replace("float", "double")), arguments([(3, 4), (4, 2)], rng), rng, order=2)


@pytest.mark.parametrize("name", sweep(LONG, quick=["function_of_a_sum", "arms", "statements", "shared_lets"]))
def test_long_programs_have_gradients_of_linear_size(name):
    short, long = (define(ONE.format(LONG[name](n))) for n in (70, 140))
    assert len(tcdsl.grad(long).source) < 2.4 * len(tcdsl.grad(short).source)
    rng = np.random.default_rng(0)
    check_gradient(short, arguments([(72,)], rng), rng)
