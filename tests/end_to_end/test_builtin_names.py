"""`pi`, `relu` and `rint`, and users' names that are the same as a builtin's."""

import numpy as np
import pytest
import torch

import tcdsl
from tests.support.defs import define, last_def, run

X = np.float64([1, 2, 3])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f(double(N) X) -> (Y) { Y(i) = pi * X(i) }", np.pi * X),
        ("def f(double(N) X) -> (Y) { Y +=! pi * X(i) }", 6 * np.pi),
        ("def f(double(N) X) -> (Y) { Y(i) = X(int(2 * sin(a))) where a = pi * i / 4, i in 0:3 }", [1, 2, 3]),
        ("def f(double(N) X) -> (Y) { Y(i) = X(i + 1) ?? -pi where i in 0:3 }", [2, 3, -np.pi]),
        ("def g(double a) -> (b) { b = -a } def f(double(N) X) -> (Y) { Y = g(pi) }", -np.pi),
        ("def f(double(N) X) -> (Y) { Y +=! X(pi) * pi }", 8),
        ("def f(double(N) X) -> (Y) { Y +=! X(q) * pi where q = 2 - (pi) }", 4),
        ("def f(double(N) X) -> (Y) { Y +=! pi where exists X(pi) }", 3),
        ("def f(double(N) X) -> (Y) { Y +=! X(0) * pi where pi in 0:5 }", 10),
        ("def f(double(N) X) -> (double(N) Y) { Y(pi) = pi }", [0, 1, 2]),
        ("def f(double(N) X) -> (Y) { Y(i) = pi * X(i) where pi = 3 }", 3 * X),
        ("def f(double(pi) X) -> (Y) { Y = pi }", 3),
        ("def f(double(pi + 1) X) -> (Y) { Y = pi }", 2),
        ("def f(double(N) pi) -> (Y) { Y = pi(1) }", 2),
        ("def f(double(N) X) -> (Y) { pi +=! X(i)  Y = pi }", 6),
        ("def f(double(N) X) -> (Y) { Y = 0  for pi in 0:N { Y = Y + pi } }", 3),
        ("def f(double(N) X) -> (relu) { relu(i) = -X(i)  relu(i) += relu(i) }", -2 * X),
        ("def f(double(N) random) -> (Y) { rint(i) = random(i) / 2  Y(relu) = rint(relu) }", X / 2),
        ("def relu(double(N) X) -> (Y) { Y(i) = -X(i) } def f(double(N) X) -> (Y) { Y = relu(X) }", -X),
        ("def f(double(N) X) -> (Y) { Y(i) = X(relu(i - 1)) where i in 0:relu(N) }", [1, 1, 2]),
        ("def f(double(N) X) -> (Y) { Y = relu(-pi) + relu(0.5) + rint(2.5) + rint(N) }", 5.5),
    ],
)
def test_names(source, expected):
    np.testing.assert_allclose(run(last_def(source), X)[0], expected, rtol=1e-7)


def test_a_gradient_keeps_a_builtin_that_the_caller_hides():
    function = last_def("""
    def layer(double(N) X) -> (Y) { Y(i) = relu(X(i) - 2) * pi }
    def f(double(pi) relu) -> (Y) { Y = layer(relu) }""")
    assert run(tcdsl.grad(function), X, X)[0].tolist() == [0, 0, 3 * np.pi]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_relu_and_its_slope_are_those_of_pytorch(dtype):
    x = torch.tensor([-np.inf, -1, -0.0, 0, 1e-30, 2, np.inf, np.nan] * 3, dtype=dtype, requires_grad=True)
    seed = torch.tensor([np.nan, np.inf, 3] * 8, dtype=dtype)
    actual, expected = define("def f(num(N) X) -> (Y) { Y(i) = relu(X(i)) }")(x), torch.relu(x)
    pairs = [(y, *torch.autograd.grad(y, x, seed)) for y in (actual, expected)]
    torch.testing.assert_close(*pairs, rtol=0, atol=0, equal_nan=True)
