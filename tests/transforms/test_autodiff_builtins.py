"""Each builtin's derivative against finite differences, and at the points where formulas tend to fail."""

import numpy as np
import pytest

import tcdsl
from tcdsl.ir.tensor.builtins import BUILTINS, Typing
from tests.support.defs import run
from tests.support.differences import check_gradient
from tests.support.differentiable import FLOAT_BUILTINS, POSITIVE, elementwise


@pytest.mark.parametrize("name", FLOAT_BUILTINS)
def test_first_and_second_derivative(name):
    rng, names = np.random.default_rng(0), "XYZW"[: BUILTINS[name].arity]
    signs = 1 if name in POSITIVE else np.array([1, -1, 1, -1, 1, -1])
    args = [rng.permutation(rng.uniform(0.1, 0.9, 6) * signs) for _ in names]
    if name == "acosh":
        args = [1 + abs(args[0])]
    call = f"{name}({', '.join(names.lower())})"
    function = elementwise(f"{call} ? 1 : x" if BUILTINS[name].typing is Typing.TEST else call, names)
    if name == "detach":
        assert run(tcdsl.grad(function), *args, np.ones(6))[0].tolist() == [0] * 6
    else:
        check_gradient(function, args, rng, order=2)


@pytest.mark.parametrize("name", ["j1", "cyl_bessel_i1"])
def test_bessel_functions_near_zero(name):
    points = np.array([0, 1e-9, -0.029, 0.031])
    check_gradient(elementwise(f"{name}(x)", "X"), [points], np.random.default_rng(0), order=3)


@pytest.mark.parametrize(
    ("expression", "x", "y", "slopes"),
    [
        ("pow(x, y)", 0, 2, (0, 0)),
        ("pow(x, y)", 0, 1, (1, 0)),
        ("pow(x, y)", 0, 0, (0, 0)),
        ("pow(x, y)", 2, 0, (0, np.log(2))),
        ("pow(x, 0) + pow(0, y)", 0, 3, (0, 0)),
        ("pow(x, 2) + pow(y, 3)", -3, -2, (-6, 12)),
        ("pow(x, uint32(y))", 2, 0, (0, 0)),
        ("abs(x) + fabs(y)", 0, 0, (0, 0)),
        ("hypot(x, y) + norm3d(x, y, x) + atan2(x, y)", 0, 0, (0, 0)),
        ("atan2(x, y)", 1e200, 1e200, (5e-201, -5e-201)),
        ("j1(x) + cyl_bessel_i1(y)", 0, 0, (0.5, 0.5)),
        ("max(x, y)", 1, 1, (0.5, 0.5)),
        ("min(x, x) + fmin(y, 2)", 1, 2, (1, 0.5)),
        ("fmax(x, y)", np.nan, 1, (0, 1)),
        ("max(sqrt(x), y)", 0, 1, (0, 1)),
        ("tanh(x) + sigmoid(y)", 1000, -1000, (0, 0)),
        ("logaddexp(x, y)", -np.inf, -np.inf, (0, 0)),
        ("logaddexp(x, y)", -np.inf, 3, (0, 1)),
        ("logaddexp(x, y)", np.inf, -np.inf, (1, 0)),
        ("logaddexp(x, y)", 3, np.inf, (0, 1)),
        ("logaddexp(x, y)", 1e300, 1e300, (0.5, 0.5)),
        ("expm1(x)", -50, 0, (np.exp(-50), 0)),
        ("fmod(x, y)", 1, 0.1, (1, -9)),
        ("x > 0 ? log(x) * y : 0", -1, np.inf, (0, 0)),
        ("x * detach(x * y)", 2, 3, (6, 0)),
        ("x * lgamma(floor(y)) + detach(tgamma(x))", 2, 3.5, (np.log(2), 0)),
        ("x * int(y) + float(y)", 2, 3.5, (3, 1)),
    ],
)
def test_special_points(expression, x, y, slopes):
    results = run(tcdsl.grad(elementwise(expression)), [float(x)], [float(y)], [1.0])
    np.testing.assert_allclose(np.concatenate(results), slopes, rtol=1e-12)


def test_logaddexp_has_no_curvature_at_infinities():
    x, y, ones = [-np.inf, -np.inf, 2, np.inf, np.inf], [-np.inf, 2, np.inf, 2, -np.inf], np.ones(5)
    second = tcdsl.grad(tcdsl.grad(elementwise("logaddexp(x, y)")), wrt=["X", "Y"])
    third = tcdsl.grad(second, wrt=["X", "Y"])
    assert not np.any(run(second, x, y, ones, ones, 2 * ones))
    assert not np.any(run(third, x, y, ones, ones, 2 * ones, ones, 3 * ones))


def test_mixed_derivative_of_a_zeroth_power():
    slope = tcdsl.grad(elementwise("pow(x, y)"), wrt="X")
    assert run(tcdsl.grad(slope, wrt="Y"), [4.0], [0.0], [1.0], [1.0])[0] == pytest.approx([0.25])
