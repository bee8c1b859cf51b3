"""The reference interpreter against NumPy, SciPy, PyTorch and Python's own integers."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from scipy import special

import tcdsl
from tcdsl.ir.tensor.builtins import BUILTINS
from tcdsl.reference import statements
from tests.support.differentiable import FLOAT_BUILTINS

INF, NAN = math.inf, math.nan


def run(source, *args):
    return tcdsl.compile(tcdsl.define(source).f, *args, target="reference")(*args)


def elementwise(expression, *arrays):
    inputs = ", ".join(f"{array.dtype}(N) {name}" for name, array in zip("ABCD", arrays, strict=False))
    return run(f"def f({inputs}) -> (Y) {{ Y(i) = {expression} }}", *arrays)


def assert_same(result, expected):
    np.testing.assert_array_equal(result, expected, strict=True)


def in_torch(name):
    return lambda *arrays: getattr(torch, name)(*map(torch.from_numpy, arrays)).numpy()


def exactly(function, rounded):
    """`function` in rationals where the arguments allow it, else `rounded`."""

    def one(*numbers):
        try:
            return float(function(*map(Fraction, numbers)))
        except (ValueError, OverflowError, ZeroDivisionError):
            return rounded(*map(np.float64, numbers))

    return np.vectorize(one, otypes=[float])


def norm(*sides):
    return np.vectorize(math.hypot)(*sides)


IN_TORCH = (
    "abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor "
    "fmax fmin fmod hypot isinf isnan lgamma log log10 log1p log2 logaddexp nextafter pow relu rsqrt sigmoid sin "
    "sinh sqrt tan tanh trunc"
)
ORACLES = {
    **{name: in_torch(name) for name in IN_TORCH.split()},
    "cbrt": special.cbrt,
    "cospi": lambda x: np.where(np.isfinite(x), special.cosdg(180 * np.fmod(x, 2)), NAN),
    "cyl_bessel_i0": lambda x: np.where(np.isinf(x), INF, special.i0(x)),
    "cyl_bessel_i1": lambda x: np.where(np.isinf(x), x, special.i1(x)),
    "detach": lambda x: x,
    "digamma": special.digamma,
    "erfcinv": special.erfcinv,
    "erfcx": special.erfcx,
    "exp10": special.exp10,
    "fabs": np.abs,
    "fdim": lambda a, b: np.where(a <= b, 0, a - b),
    "fdivide": np.divide,
    "fma": exactly(lambda a, b, c: a * b + c, lambda a, b, c: a * b + c),
    "j0": lambda x: np.where(np.isinf(x), 0, special.j0(x)),
    "j1": lambda x: np.where(np.isinf(x), 0, special.j1(x)),
    "logb": lambda x: np.floor(np.log2(np.abs(x))),
    "max": in_torch("maximum"),
    "min": in_torch("minimum"),
    "norm3d": norm,
    "norm4d": norm,
    "normcdf": special.ndtr,
    "normcdfinv": special.ndtri,
    "rcbrt": lambda x: 1 / special.cbrt(x),
    "remainder": exactly(lambda a, b: a - round(a / b) * b, np.fmod),
    "rhypot": lambda *sides: 1 / norm(*sides),
    "rint": in_torch("round"),
    "rnorm3d": lambda *sides: 1 / norm(*sides),
    "rnorm4d": lambda *sides: 1 / norm(*sides),
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "sign": np.sign,
    "sinpi": lambda x: np.where(np.isfinite(x), special.sindg(180 * np.fmod(x, 2)), NAN),
    "tgamma": special.gamma,
    "y0": lambda x: np.where(x == INF, 0, special.y0(x)),
    "y1": lambda x: np.where(x == INF, 0, special.y1(x)),
}


@pytest.mark.parametrize("name", sorted(FLOAT_BUILTINS))
def test_builtin(name):
    random = np.random.default_rng(0)
    edges = [0, 1, -1, 2, 0.5, -0.5, 2.5, 1e-20, 24.9, 25.1, -20.25, 300.25, INF, -INF, NAN]
    points = np.concatenate([edges, random.uniform(-1, 1, 60), random.uniform(-9, 9, 60)])
    arrays = [random.permutation(points) for _ in range(BUILTINS[name].arity)]
    reads = ", ".join(f"{tensor}(i)" for tensor in "ABCD"[: len(arrays)])
    with np.errstate(all="ignore"):
        expected = ORACLES[name](*arrays)
    np.testing.assert_allclose(elementwise(f"{name}({reads})", *arrays), expected, rtol=1e-12)


def test_float32_builtins_step_and_round_in_float32():
    x = np.float32([1, 1e-3])
    assert_same(elementwise("nextafter(A(i), 2)", x), np.nextafter(x, np.float32(2)))
    assert_same(elementwise("exp(A(i))", x), np.exp(x.astype(float)).astype(np.float32))


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
@pytest.mark.parametrize("op", "+-*/%")
def test_integers_wrap_and_round_down(dtype, op):
    info = np.iinfo(dtype)
    edges = [n for n in (info.min, -7, -1, 1, 2, 7, info.max) if n >= info.min and n != 0]
    pairs = [(a, b) for a in edges for b in edges]
    exact = [{"+": a + b, "-": a - b, "*": a * b, "/": a // b, "%": a % b}[op] for a, b in pairs]
    wrapped = [(n - info.min) % 2**info.bits + info.min for n in exact]
    assert_same(elementwise(f"A(i) {op} B(i)", *np.array(pairs, dtype).T), np.array(wrapped, dtype))


def test_integer_comparisons_are_exact():
    signed, unsigned = np.int64([-1, 2**62, 2**62 + 1]), np.uint64([2**64 - 1, 2**62 + 1, 2**62 + 1])
    assert elementwise("A(i) < B(i)", signed, unsigned).tolist() == [True, True, False]
    assert elementwise("A(i) < 300", np.int8([127, -128])).tolist() == [True, True]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_casts_truncate_and_saturate(dtype):
    info = np.iinfo(dtype)
    values = [1.9, -1.9, -0.9, 127.5, 300.0, 2.0**31, 2.0**63, -(2.0**63), 2.0**64, 1e30, -1e30]
    expected = [min(max(int(value), info.min), info.max) for value in values] + [info.max, info.min, 0]
    assert_same(elementwise(f"{dtype}(A(i))", np.array([*values, INF, -INF, NAN])), np.array(expected, dtype))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_round_only_on_a_store_or_cast(dtype):
    a, b = np.random.default_rng(0).normal(size=(2, 200)).astype(dtype)
    wide_a, wide_b = a.astype(np.float32), b.astype(np.float32)
    assert_same(elementwise("A(i) * B(i) + A(i)", a, b), (wide_a * wide_b + wide_a).astype(dtype))
    assert_same(elementwise(f"{a.dtype}(A(i) * B(i)) + A(i)", a, b), a * b + a)
    assert float(run("def f(num(N) X) -> (S) { S +=! X(i) }", np.ones(4096, dtype))) == 4096


def test_a_literal_takes_the_type_of_the_float_that_it_meets():
    assert elementwise("A(i) == 0.1", np.float32([0.1])).tolist() == [True]
    assert_same(elementwise("A(i) + (1e-50 * 1e50)", np.float32([1])), np.float32([2]))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("A(i) != 0 ? 6 / A(i) : -1", [-1, 2]),
        ("A(i) != 0 && 6 / A(i) == 2", [False, True]),
        ("A(i) == 0 || 6 / A(i) == 3", [True, False]),
        ("6 / A(i) where if A(i) != 0", [0, 2]),
        ("A(A(i)) ?? (6 / A(i))", [0, 2]),
        ("A(i) > 1 ? 7 : x where x = A(A(i))", [0, 7]),
    ],
)
def test_untaken_arms_raise_nothing(expression, expected):
    assert elementwise(expression, np.int32([0, 3])).tolist() == expected


def test_a_fault_shared_with_an_untaken_arm_still_counts():
    with pytest.raises(tcdsl.DivisionError, match="at i=1 "):
        elementwise("(A(i) != 0 ? x : 0) + x where x = 6 / A(i)", np.int32([3, 0, 0]))


@pytest.mark.parametrize("statement", ["Y(i) +=! X(P(i))", "Y(P(i)) +=! X(i)"])
@pytest.mark.parametrize("bad", [-1, 3])
def test_a_bounds_error_gives_the_first_failing_point(statement, bad):
    source = f"def f(float(N) X, int(N) P) -> (float(N) Y) {{ {statement} }}"
    with pytest.raises(tcdsl.BoundsError, match=f"at i=1 the subscript is {bad}; the size is 3"):
        run(source, [1, 2, 3], [0, bad, 9])


def test_a_guard_on_a_statement_without_indices():
    source = "def f(int a, int b) -> (Y) { Y +=! a / b where if b != 0, if a > b }"
    assert [int(run(source, a, b)) for a, b in [(6, 2), (6, 0), (1, 2)]] == [3, 0, 0]


@pytest.mark.parametrize(("op", "oracle"), [("+", np.sum), ("*", np.prod), ("min", np.min), ("max", np.max)])
def test_reductions(op, oracle):
    x = np.random.default_rng(0).normal(size=(4, 9))
    x[1, 3], x[2, 0] = NAN, INF
    result = run(f"def f(double(N, K) X) -> (Y) {{ Y(i) {op}=! X(i, k) }}", x)
    np.testing.assert_allclose(result, oracle(x, axis=1), rtol=1e-13)


def test_empty_reductions_give_identities():
    source = "def f(num(N) X) -> (P, L, G) { P *=! X(i)  L min=! X(i)  G max=! X(i) }"
    assert [y.item() for y in run(source, np.int8([]))] == [1, 127, -128]
    assert [y.item() for y in run(source, np.float16([]))] == [1, INF, -INF]


def test_an_empty_range_ends_a_huge_one_at_once():
    source = "def f(float(N, K) X) -> (S) { S +=! X(i, k) }"
    assert run(source, np.zeros((2**50, 0), np.float32)) == 0


def test_batches_split_dependent_ranges_anywhere(monkeypatch):
    monkeypatch.setattr(statements, "_VALUES_PER_BATCH", 1)
    x = np.random.default_rng(0).normal(size=90)
    source = "def f(double(N) X) -> (Y) { Y(i) = X(i)  Y(i) += Y(k) where i in 0:N, k in 5:i }"
    np.testing.assert_allclose(run(source, x), [x[i] + x[5:i].sum() for i in range(90)], atol=1e-13)


def test_shared_and_long_expressions():
    lets = ", ".join(f"x{n + 1} = x{n} > 0 ? x{n} + 1 : x{n} - 1" for n in range(40))
    assert elementwise(f"x40 where x0 = A(i), {lets}", np.int32([1, -1])).tolist() == [41, -41]
    assert elementwise(" + ".join(["A(i)"] * 2000), np.int32([1, 2])).tolist() == [2000, 4000]


@pytest.mark.parametrize(("stride", "pad", "dilation"), [(1, 0, 1), (2, 1, 1), (3, 2, 2)])
def test_convolution(stride, pad, dilation):
    random = np.random.default_rng(0)
    image, weights = random.normal(size=(2, 3, 11, 13)), random.normal(size=(4, 3, 3, 2))
    conv = tcdsl.library("conv").conv2d
    kernel = tcdsl.compile(conv, image, weights, stride, pad, dilation, target="reference")
    expected = torch.conv2d(torch.from_numpy(image), torch.from_numpy(weights), None, stride, pad, dilation)
    np.testing.assert_allclose(kernel(image, weights), expected.numpy(), atol=1e-12)


def test_a_constant_subscript_outside_its_tensor_where_no_point_passes_the_guard():
    source = "def f(float(N, N) X) -> (Y) { Y(i) +=! X(3, i) ?? 1 where i in 0:N, if i > 5 }"
    assert run(source, np.ones((2, 2), np.float32)).tolist() == [0, 0]
