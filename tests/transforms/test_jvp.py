"""Tangents against finite differences, against gradients, and against PyTorch at ties and zeros."""

import inspect

import numpy as np
import pytest
import torch

import tcdsl
from tcdsl.ir.tensor.builtins import BUILTINS, Typing
from tests.support.defs import define, run
from tests.support.differences import arguments, check_gradient, check_tangent, is_floating
from tests.support.differentiable import FLOAT_BUILTINS, LONG, ONE, POSITIVE, PROGRAMS, TWO_WAYS, elementwise
from tests.support.sweeps import sweep


@pytest.mark.parametrize("name", PROGRAMS)
def test_first_order(name):
    source, specs = PROGRAMS[name]
    rng = np.random.default_rng(1)
    check_tangent(define(source), arguments(specs, rng), rng)


@pytest.mark.parametrize("name", sweep(PROGRAMS, quick=list(PROGRAMS)[::6]))
def test_second_order_in_either_mode(name):
    source, specs = PROGRAMS[name]
    function, rng = define(source), np.random.default_rng(1)
    args = arguments(specs, rng)
    with_tangents = check_tangent(function, args, rng)
    check_tangent(tcdsl.jvp(function), with_tangents, rng)
    check_gradient(tcdsl.jvp(function), with_tangents, rng)
    seeds = [rng.normal(size=y.shape) for y in run(function, *args) if is_floating(y)]
    check_tangent(tcdsl.grad(function), [*args, *seeds], rng)


@pytest.mark.parametrize("name", ["convolution", "softmax", "guarded_product", "scatter_max", "default_from_tensor"])
def test_third_order_and_compiled_tangents(name):
    source, specs = PROGRAMS[name]
    function, rng = define(source), np.random.default_rng(2)
    args = check_tangent(function, arguments(specs, rng), rng)
    tangent = tcdsl.jvp(function)
    check_tangent(tangent, args, rng, order=2)
    printed = tcdsl.define(tangent.source).f_jvp
    np.testing.assert_allclose(printed(*args), run(tangent, *args)[0], rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", [name for name, row in FLOAT_BUILTINS.items() if name != "detach"])
def test_builtins(name):
    rng, names = np.random.default_rng(0), "XYZW"[: BUILTINS[name].arity]
    signs = 1 if name in POSITIVE or name == "acosh" else np.array([1, -1, 1, -1, 1, -1])
    args = [rng.permutation(rng.uniform(0.1, 0.9, 6) * signs) + (name == "acosh") for _ in names]
    call = f"{name}({', '.join(names.lower())})"
    check_tangent(elementwise(f"{call} ? 1 : x" if BUILTINS[name].typing is Typing.TEST else call, names), args, rng)


@pytest.mark.parametrize(
    ("body", "peer"),
    [
        ("Y(i) max=! X(i, k)", lambda x: x.amax(1)),
        ("Y(i) = X(i, 0) * X(i, 1)  Y(i) min= X(i, k)", lambda x: torch.cat([x[:, :1] * x[:, 1:2], x], 1).amin(1)),
        ("Y(i) = 1.0 where i in 0:N  Y(i) max= X(i, k)", lambda x: torch.cat([x[:, :1] * 0 + 1, x], 1).amax(1)),
        ("Y(i) *=! X(i, k)", lambda x: x[:, 0] * x[:, 1] * x[:, 2]),
        ("Y(i) = max(X(i, 0), X(i, 1)) * abs(X(i, 2))", lambda x: torch.maximum(x[:, 0], x[:, 1]) * x[:, 2].abs()),
    ],
)
def test_ties_and_zeros_agree_with_pytorch(body, peer, target):
    function, rng = define(f"def f(double(N, K) X) -> (Y) {{ {body} }}"), np.random.default_rng(0)
    x, t, u = rng.integers(0, 3, (40, 3)).astype(float), *rng.normal(size=(2, 40, 3))

    def first(x):
        return torch.func.jvp(peer, (x,), (torch.tensor(t),))[1]

    slope, curvature = torch.func.jvp(first, (torch.tensor(x),), (torch.tensor(u),))
    tangent = tcdsl.jvp(function)
    np.testing.assert_allclose(run(tangent, x, t, target=target)[0], slope, atol=1e-12)
    np.testing.assert_allclose(run(tcdsl.jvp(tangent, wrt="X"), x, t, u, target=target)[0], curvature, atol=1e-12)


@pytest.mark.parametrize(
    ("expression", "x", "y", "slope"),
    [
        ("x > 0 ? log(x) * y : 0", -1, np.inf, 0),
        ("sqrt(x > 0 ? x : 0) + y", -1, 0, 10),
        ("sqrt(max(x, 0) + max(y, 0))", -1, -1, 0),
        ("sqrt(x > 0 ? max(y, 0) : max(x, 0))", 1, -1, 0),
        ("sqrt(X(i + 1) ?? 0) + y", 4, 0, 10),
        ("(X(i + 1) ?? 1) * detach(y)", 4, np.inf, 0),
        ("max(sqrt(x), y)", 0, 1, 10),
        ("fmax(x, y)", np.nan, 1, 10),
        ("pow(x, y) + hypot(x, x)", 0, 2, 0),
        ("x * detach(x * y) + x * lgamma(floor(y))", 2, 2.5, 5),
    ],
)
def test_untaken_arms_pass_nothing(expression, x, y, slope, target):
    (ours,) = run(tcdsl.jvp(elementwise(expression)), [float(x)], [float(y)], [1.0], [10.0], target=target)
    assert ours.tolist() == [slope]


@pytest.mark.parametrize("type", ["half", "num"])
def test_ties_are_found_before_rounding(type, target):
    tangent = tcdsl.jvp(define(f"def f({type}(N) A, {type}(N) B) -> (Y) {{ Y max=! A(i) + B(i) }}"), wrt="B")
    (slope,) = run(tangent, *np.float16([[1024, 1024], [0.125, 0.25], [1, 3]]), target=target)
    assert (slope.dtype, slope) == (np.float16, 3)


def test_a_cast_widens_the_tangent_too():
    tangent = tcdsl.jvp(define("def f(float a) -> (Y) { Y = double(a) * a }"))
    assert run(tangent, 2.0**100, 2.0**100)[0] == 2.0**201


def test_only_what_is_asked_for_is_computed():
    tangent = tcdsl.jvp(define(TWO_WAYS), wrt=("B", "A"), of="Y")
    assert list(inspect.signature(tangent).parameters) == ["A", "B", "P", "t_B", "t_A"]
    assert "exp" not in tangent.source
    assert run(tangent, [3.0], [1.0], [0], [1.0], [10.0])[0].tolist() == [60]
    assert run(tcdsl.jvp(define(TWO_WAYS), wrt="B", of="Y"), [3.0], [1.0], [0], [1.0])[0].tolist() == [0]


def test_what_cannot_be_asked_for():
    function = define("def f(double a) -> (Y, Z) { T = lgamma(a)  Y = T() * a  Z = floor(T()) * a }")
    assert run(tcdsl.jvp(function, of="Z"), 5.0, 1.0)[0] == 3
    with pytest.raises(tcdsl.ArgumentError, match="no input named 'b'"):
        tcdsl.jvp(function, wrt="b")
    with pytest.raises(tcdsl.SourceError, match="out="):
        tcdsl.jvp(define("def f(float(N) X) -> (Y) { Y(i) += X(i) }"))


@pytest.mark.parametrize(
    "name", ["convolution", "softmax", "triangle", "scatter_max", "cumulative_product", "names_in_the_way"]
)
def test_printed_tangent(name, golden):
    golden(f"tangents/{name}.tc", tcdsl.jvp(define(PROGRAMS[name][0])).source)


@pytest.mark.parametrize("name", sweep(LONG, quick=["sum", "function_of_a_sum", "product", "arms"]))
def test_long_programs_have_tangents_of_linear_size(name):
    short, long = (define(ONE.format(LONG[name](n))) for n in (70, 140))
    assert len(tcdsl.jvp(long).source) < 2.4 * len(tcdsl.jvp(short).source)
    rng = np.random.default_rng(0)
    check_tangent(short, arguments([(72,)], rng), rng)
