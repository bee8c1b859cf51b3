"""An undeclared temporary of a 16-bit type holds float32 values, and outputs keep their types."""

import ml_dtypes
import numpy as np
import pytest
import torch

import tcdsl

RMS = "S +=! X(i) * X(i)  Y(i) = X(i) * rsqrt(S / N)"
SQUARES = "def squares(T(M) A) -> (B) { B +=! A(i) * A(i) }"
SPELLINGS = {
    "plain": f"def f(T(N) X) -> (Y) {{ {RMS} }}",
    "in a callee": f"def rms(T(N) X) -> (Y) {{ {RMS} }}  def f(T(N) X) -> (Y) {{ Y = rms(X) }}",
    "a callee's result": f"{SQUARES}  def f(T(N) X) -> (Y) {{ S = squares(X)  Y(i) = X(i) * rsqrt(S / N) }}",
    "updated after a call": """
        def zero(T(M) A) -> (T() B) { B +=! 0 * A(i) }
        def f(T(N) X) -> (Y) { S = zero(X)  S += X(i) * X(i)  Y(i) = X(i) * rsqrt(S / N) }""",
    "copied and padded": """def f(T(N) X) -> (Y) {
        Q(i) = X(i) * X(i)  R(i) = Q(i - 1) ?? 0 where i in 0:N + 1  S +=! R(i)  C = S  Y(i) = X(i) * rsqrt(C / N) }""",
}
HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def define(source, type):
    return tcdsl.define(source.replace("T(", f"{type}(")).f


def rms(x):
    return x * torch.rsqrt((x * x).mean())


def as_double(array):
    return torch.from_numpy(array.astype(np.float64))


def assert_rounded_once(got, wanted, dtype):
    assert got.dtype == dtype
    wanted = wanted.detach().numpy()
    half_a_step = float(ml_dtypes.finfo(dtype).eps) / 2
    np.testing.assert_allclose(got.astype(np.float64), wanted, rtol=half_a_step, atol=2e-6 * abs(wanted).max())


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize("name, type", [("float16", "num"), ("float16", "half"), ("bfloat16", "bfloat16")])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_only_the_output_is_rounded(spelling, name, type, target):
    f, dtype = define(SPELLINGS[spelling], type), HALVES[name]
    x = np.random.default_rng(0).normal(0, 300, 64).astype(dtype)
    assert_rounded_once(tcdsl.compile(f, x, target=target)(x), rms(as_double(x)), dtype)


@pytest.mark.parametrize("name, type", [("float16", "num"), ("bfloat16", "num"), ("float16", "half")])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_derivatives_round_only_their_outputs(spelling, name, type):
    f, dtype = define(SPELLINGS[spelling], type), HALVES[name]
    x, seed = np.random.default_rng(1).normal(0, 300, (2, 64)).astype(dtype)
    wanted = torch.func.vjp(rms, as_double(x))[1](as_double(seed))[0]  # the Jacobian is symmetric
    for derivative in (tcdsl.grad(f), tcdsl.jvp(f)):
        assert_rounded_once(tcdsl.compile(derivative, x, seed, target="reference")(x, seed), wanted, dtype)


@pytest.mark.parametrize("name", HALVES)
def test_saved_values_are_not_rounded(name):
    f, dtype = define(SPELLINGS["plain"], "num"), HALVES[name]
    x, seed = np.random.default_rng(2).normal(0, 300, (2, 64)).astype(dtype)
    wanted = torch.func.vjp(rms, as_double(x))[1](as_double(seed))[0]
    y, pullback = tcdsl.vjp(f, x)
    assert_rounded_once(y, rms(as_double(x)), dtype)
    assert_rounded_once(np.reshape(pullback(seed), 64), wanted, dtype)

    tensor = as_double(x).to(getattr(torch, name)).requires_grad_()
    result = f(tensor)
    result.backward(as_double(seed).to(tensor.dtype))
    assert result.dtype == tensor.dtype
    assert_rounded_once(tensor.grad.float().numpy().astype(dtype), wanted, dtype)


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize(
    "source",
    [
        f"def f(T(N) X) -> (Y) {{ T() S  {RMS} }}",
        f"def f(T(N) X) -> (Y, S) {{ {RMS} }}",
        "def f(T(N) X) -> (Y) { R +=! X(i) * X(i)  S = T(R)  Y(i) = X(i) * rsqrt(S / N) }",
        SPELLINGS["a callee's result"].replace("-> (B)", "-> (T() B)"),
    ],
)
def test_declarations_casts_and_outputs_still_round(source, target):
    x = np.full(1024, 8, np.float16)
    results = tcdsl.compile(define(source, "num"), x, target=target)(x)
    assert not np.any(results[0] if isinstance(results, tuple) else results)  # S is infinite


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_printed_def_means_the_same(spelling):
    x = np.full(1024, 8, np.float16)
    printed = tcdsl.compile(define(SPELLINGS[spelling], "num"), x, target="reference").emit("ir")
    y = tcdsl.compile(tcdsl.define(printed).f, x, target="reference")(x)
    assert y.dtype == np.float16 and (y == 1).all()


def test_an_integer_num_is_not_widened():
    f = define("def f(T(N) X) -> (Y) { S +=! X(i)  Y(i) = S - X(i) }", "num")
    assert f(np.array([2**40, 1, 2])).tolist() == [3, 2**40 + 2, 2**40 + 1]


def test_a_maximum_of_unrounded_values_finds_its_one_term():
    f = define("def f(T(N) X, T(N) W) -> (Y) { P(i) = X(i) + W(i)  M max=! P(i)  Y = 2 * M }", "num")
    x, w = np.array([[1024, 1024], [0.125, 0.25]], np.float16)
    assert tcdsl.grad(f, wrt="X")(x, w, np.float16(1)).tolist() == [0, 2]


def test_copies_and_maxima_stay_narrow():
    f = define("def f(T(N, D) X) -> (Y) { M(n) max=! abs(X(n, d))  Y(n, d) = X(n, d) / M(n) }", "num")
    assert "num(N) M\n" in tcdsl.grad(f).source
