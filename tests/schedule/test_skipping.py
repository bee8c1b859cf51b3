"""Costly values are skipped where no lane needs them, and no result changes."""

import re

import numpy as np
import pytest

import tcdsl
from tcdsl.driver.recipe import Recipe
from tcdsl.ir.loops.nodes import Assign, If, Let, Operation
from tcdsl.ir.loops.traverse import blocks_of
from tcdsl.ir.types import Type
from tcdsl.support.thresholds import Thresholds
from tests.support.recipes import compiled

MAP = "Y(i, j) = {} where x = X(i, j), z = Z(i, j)"
COSTLY = {
    "then": MAP.format("x > 2 ? cbrt(x) : x"),
    "otherwise": MAP.format("x <= 2 ? z : cbrt(x)"),
    "both arms": MAP.format("x > 2 ? cbrt(x) : asinh(z)"),
    "a narrow piece": MAP.format("x < 2 ? x : x < 2.5 ? cbrt(x) : z"),
    "and": MAP.format("x > 2 && cbrt(x * z) > 1 ? x : z"),
    "or": MAP.format("x < 2 || cbrt(x * z) > 1 ? x : z"),
    "shared by two choices": MAP.format("(x > 2 ? cbrt(x) : 0) + (z > 2 ? cbrt(x) * z : 1)"),
    "in the test of another": MAP.format("x > 2 ? (cbrt(x) > z ? asinh(z) : cbrt(x)) : z"),
    "with tests of its own": MAP.format("x > 2 ? pow(x, z) * hypot(x, z) : z"),
    "many cheaper parts": MAP.format("x > 2 ? tanh(x) * (z > 0 ? erf(z) : exp(z)) : z"),
    "a remainder": MAP.format("x > 2 ? detach(z % x) : z"),
    "by the row": MAP.format("X(i, 0) > 2 ? cbrt(X(i, 1)) * x : z"),
    "padding": "Y(i, j) = X(i, j + 3 * i - 20) ?? (cbrt(Z(i, j))) where j in 0:M",
    "a guarded sum": "Y(i) +=! cbrt(X(i, j)) * Z(i, j) where if X(i, j) > 2",
    "a guarded column sum": "Y(j) +=! cbrt(X(i, j)) * Z(i, j) where if X(i, j) > 2",
    "a maximum": "Y(i) max=! X(i, j) > 2 ? cbrt(X(i, j)) : Z(i, j)",
    "an epilogue": "S(i) +=! X(i, j) * Z(i, j)  Y(i) = S(i) > 4 ? cbrt(S(i)) : S(i)",
    "a guarded scatter": "float(9) H  H(int(abs(Z(i, j))) % 9) +=! cbrt(X(i, j)) where if X(i, j) > 2  Y(k) = H(k)",
}
CHEAP = ["x > 0 ? x : expm1(x)", "x > 20 ? x : log1p(exp(x))", "z > 0 ? exp(x - z) : 0", "z > 0 ? sin(x) * cos(x) : 0"]
SLOW = {"cbrt", "asinh", "pow", "hypot", "rhypot", "tanh", "erf", "%"}

X, Z = np.random.default_rng(0).normal(size=(2, 13, 43)).astype(np.float32)
X[3, 0], X[5, 7:9], X[6, 16:24] = 3, (np.nan, np.inf), 2.25


def define(statements):
    return tcdsl.define(f"def f(float(N, M) X, float(N, M) Z) -> (Y) {{ {statements} }}").f


def slow_calls(block, is_skippable=False):
    """For each slow operation, whether it is in a branch that skipping made: one that only computes."""
    for instruction in block:
        value = getattr(instruction, "value", None)
        if isinstance(value, Operation) and value.op in SLOW and value.type is Type.FLOAT32:
            yield is_skippable
        for inner in blocks_of(instruction):
            only_computes = isinstance(instruction, If) and not instruction.otherwise
            yield from slow_calls(inner, only_computes and all(isinstance(step, Let | Assign) for step in inner))


def loops(kernel):
    return kernel._prepared.lower().body


@pytest.mark.parametrize("name", COSTLY)
def test_a_costly_value_is_skipped_and_the_bits_stay(name):
    kernel = tcdsl.compile(define(COSTLY[name]), X, Z)
    skipped, result = list(slow_calls(loops(kernel))), kernel(X, Z)
    assert skipped and all(skipped)
    np.testing.assert_allclose(result, tcdsl.compile(define(COSTLY[name]), X, Z, target="reference")(X, Z), 1e-5, 1e-5)

    plain = compiled(define(COSTLY[name]), X, Z, recipe=Recipe(Thresholds(skip_min_cost=10**9)))
    assert len(list(slow_calls(loops(plain)))) == len(skipped), "nothing is computed twice"
    assert plain(X, Z).tobytes() == result.tobytes()


@pytest.mark.parametrize(
    "name", ["then", "shared by two choices", "with tests of its own", "a guarded sum", "a maximum"]
)
def test_gradients_skip_too(name):
    function = define(COSTLY[name])
    x = np.nan_to_num(X, nan=1, posinf=4)
    seed = np.random.default_rng(1).normal(size=function(x, Z).shape).astype(np.float32)
    kernel, reference = (tcdsl.compile(tcdsl.grad(function), x, Z, seed, target=t) for t in ("cpu", "reference"))
    assert all(slow_calls(loops(kernel)))
    np.testing.assert_allclose(kernel(x, Z, seed), reference(x, Z, seed), 1e-5, 1e-5)


@pytest.mark.parametrize("formula", [*CHEAP, "x > 2 ? cbrt(x) : 2 * cbrt(x)", "cbrt(x) > 1 ? cbrt(x) : z"])
def test_what_is_cheap_or_always_needed_has_no_branch(formula):
    assert "any(" not in tcdsl.compile(define(MAP.format(formula)), X, Z).emit("loops")


def test_a_subscript_is_exact_in_lanes_that_are_not_needed():
    function = define(MAP.format("z > 0 ? X(0, (x > 2 ? 1 + int(abs(cbrt(z))) % 5 : 1) - 1) : z"))
    text = tcdsl.compile(function, X, Z).emit("loops")
    assert all(" and " not in line for line in text.splitlines() if "any(" in line)
    np.testing.assert_array_equal(function(X, Z), tcdsl.compile(function, X, Z, target="reference")(X, Z))


def test_a_long_chain_of_choices_has_short_tests():
    chain = " : ".join(f"x < {k / 10} ? cbrt(x + {k})" for k in range(30))
    function = define(MAP.format(f"{chain} : z"))
    tests = [line for line in tcdsl.compile(function, X, Z).emit("loops").splitlines() if "any(" in line]
    assert len(tests) >= 30 and max(line.count(" and ") for line in tests) <= 6
    np.testing.assert_allclose(function(X, Z), tcdsl.compile(function, X, Z, target="reference")(X, Z), 1e-6)


@pytest.mark.parametrize("name", ["then", "or", "a guarded sum", "a guarded scatter"])
def test_cuda_branches_too(name):
    text = tcdsl.compile(define(COSTLY[name]), X, Z, target="cuda:sm_90").emit("cuda")
    assert 0 < text.count("cbrtf(") == len(re.findall(r"if \(.*\) {\n[^{}]*cbrtf\([^{}]*}", text))
