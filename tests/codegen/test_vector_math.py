"""The builtins' errors in ULPs and their special values, through the public API.

Right answers come from NumPy in a wider type, mpmath and SciPy. Run as a script, this file prints the errors.
"""

import functools
import math
import re
import sys

import mpmath
import numpy as np
import pytest
import scipy.special

import tcdsl
from tcdsl.ir.tensor.builtins import BUILTINS
from tcdsl.runtime.targets import cpu_target, runs_here
from tests.support.differentiable import OF_PARTS
from tests.support.sweeps import crossed

SPELLINGS = {"float32": "float", "float64": "double", "int64": "int64", "uint64": "uint64"}
FLOATS = ["float32", "float64"]
TARGETS = ["cpu", "cpu:haswell", "cpu:x86-64"]


@pytest.fixture(params=TARGETS)
def cpu(request):
    if not runs_here(cpu_target(request.param[4:] or None)):
        pytest.skip(f"this CPU cannot run code for {request.param}")
    return request.param


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def compiled(formula, arrays, target):
    parameters = ", ".join(f"{SPELLINGS[x.dtype.name]}(N) {name}" for name, x in zip("XYZW", arrays, strict=False))
    return tcdsl.compile(tcdsl.define(f"def f({parameters}) -> (R) {{ R(i) = {formula} }}").f, *arrays, target=target)


def evaluate(formula, *arrays, target="cpu"):
    return compiled(formula, arrays, target)(*arrays)


def call(name):
    return f"{name}({', '.join(f'{x}(i)' for x in 'XYZW'[: BUILTINS[name].arity])})"


def widen(x):
    if x.dtype == np.float64 and np.finfo(np.longdouble).nmant < 63:
        pytest.skip("long double is too short to judge float64")
    return x.astype(np.float64 if x.dtype == np.float32 else np.longdouble)


def by_mpmath(function, in_float64):
    """SciPy is enough to judge float32, and knows the limits."""

    def precise(x):
        with mpmath.workprec(80):
            return np.longdouble(mpmath.nstr(function(mpmath.mpf(float(x))), 24))

    def oracle(x):
        result = in_float64(x.astype(np.float64)).astype(x.dtype)
        if x.dtype != np.float64:
            inside = (x != 0) & (abs(x) < 45)
            result[inside] = [precise(value) for value in x[inside]]
        return result

    return oracle


# The most ULPs allowed, and the oracle.
INLINE = {
    "exp": (2, np.exp),
    "exp2": (2, np.exp2),
    "exp10": (1, lambda x: 10**x),
    "expm1": (2, np.expm1),
    "log": (2, np.log),
    "log2": (2, np.log2),
    "log10": (2, np.log10),
    "log1p": (2, np.log1p),
    "pow": (2, np.power),
    "rsqrt": (2, lambda x: 1 / np.sqrt(x)),
    "sigmoid": (4, lambda x: 1 / (1 + np.exp(-x))),
    "tanh": (2, np.tanh),
    "sinh": (2, np.sinh),
    "cosh": (2, np.cosh),
    "erf": (2, by_mpmath(mpmath.erf, scipy.special.erf)),
    "erfc": (4, by_mpmath(mpmath.erfc, scipy.special.erfc)),
    "normcdf": (4, by_mpmath(mpmath.ncdf, scipy.special.ndtr)),
    "sin": (2, np.sin),
    "cos": (2, np.cos),
    "tan": (4, np.tan),
    "atan": (2, np.arctan),
    "atan2": (2, np.arctan2),
    "logaddexp": (4, np.logaddexp),
}


def specials(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 1e-20, 0.5, 0.75, 1, 2, 3, 4, 2.5, info.max, np.inf]
    sizes += [2.0**info.nmant + 1, 2.0 ** (info.nmant + 1) - 1, 2.0 ** (info.nmant + 1) + 2, 2.0**info.nmant - 0.5]
    sizes += [1 + info.eps, 1 - info.eps / 2]
    return np.array([*sizes, *(-float(x) for x in sizes), np.nan], dtype)


def sweep(rng, dtype, count):
    """Any bits; every scale that matters; and the places where a function overflows, underflows or crosses zero."""
    info = np.finfo(dtype)
    ends = np.outer([info.maxexp, info.maxexp + 1, info.minexp, info.minexp - info.nmant], [1, np.log(2), np.log10(2)])
    parts = [
        np.frombuffer(rng.bytes(count * info.bits // 8), dtype),
        *(rng.uniform(-reach, reach, count) for reach in (1, 2, 6, 40, info.maxexp)),
        rng.choice([-1, 1], count) * 2 ** rng.uniform(-60, 22, count),
        rng.choice([-1, 1], count) + rng.normal(size=count) * 2 ** rng.uniform(-info.nmant, 0, count),
        rng.choice(ends.ravel(), count) + rng.uniform(-1, 1, count),
        np.rint(2 ** rng.uniform(0, 20, count)) * (np.pi / 2),
        rng.uniform(0, 1, count) * float(info.tiny),
    ]
    return np.concatenate([part.astype(dtype) for part in parts])


@functools.cache
def problem(name, dtype, count=3000):
    rng = np.random.default_rng(0)
    if dtype == "float64" and name in ("erf", "erfc", "normcdf"):
        count //= 30
    x = sweep(rng, dtype, count)
    if BUILTINS[name].arity == 1:
        arrays = [np.concatenate([specials(dtype), x])]
    else:
        y = rng.permutation(x)
        if name == "pow":  # results all over the range, and whole exponents for negative bases
            y = (rng.uniform(-1.2, 1.05, x.size) * np.finfo(dtype).maxexp / np.log2(abs(x))).astype(dtype)
            y = np.where(x < 0, np.rint(y), y)
        near = (x * rng.uniform(-3, 3, x.size)).astype(dtype)
        first, second = np.meshgrid(specials(dtype), specials(dtype))
        arrays = [np.concatenate([first.ravel(), x, x]), np.concatenate([second.ravel(), y, near])]
    if name == "logaddexp":  # near 0, the result shows the rounding of the difference, or comes of a cancellation
        first, second = np.append(arrays[0], 0 * x), np.append(arrays[1], x)
        larger = np.maximum(first, second)
        arrays = [side[~((larger > -2) & (larger < 0.25)) | (larger == 0)] for side in (first, second)]
    arrays = [np.where(np.isnan(x), np.nan, x) for x in arrays]  # no signalling NaNs
    return arrays, INLINE[name][1](*map(widen, arrays))


def ulps(actual, exact):
    """Infinite for a wrong NaN, infinity or sign."""
    info, rounded = np.finfo(actual.dtype), exact.astype(actual.dtype)
    exponent = np.where(exact == 0, info.minexp, np.maximum(np.frexp(exact)[1] - 1, info.minexp))
    error = abs(actual - exact) / np.ldexp(np.ones_like(exact), exponent - info.nmant)
    error = np.where(np.isfinite(rounded), error, np.where(actual == rounded, 0, np.inf))
    error = np.where(np.isnan(actual) | (np.signbit(actual) != np.signbit(exact)), np.inf, error)
    return np.where(np.isnan(exact), np.where(np.isnan(actual), 0, np.inf), error)


def assert_within(bound, actual, exact, arrays):
    errors = ulps(actual, exact)
    worst = errors.argmax()
    assert errors[worst] <= bound, f"at {[x[worst] for x in arrays]}: {actual[worst]}, not {exact[worst]}"


@pytest.mark.parametrize("dtype, cpu", crossed(["float32", "float64"], TARGETS), indirect=["cpu"])
@pytest.mark.parametrize("name", INLINE)
def test_error_in_ulps(name, dtype, cpu):
    arrays, exact = problem(name, dtype)
    unfused = not cpu_target(cpu[4:] or None).has_fma
    assert_within(INLINE[name][0] + unfused, evaluate(call(name), *arrays, target=cpu), exact, arrays)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", INLINE)
def test_one_element_has_the_bits_of_a_vector(name, dtype):
    arrays = [np.concatenate([x[:40], x[:: x.size // 300]]) for x in problem(name, dtype)[0]]
    one = compiled(call(name), [x[:1] for x in arrays], "cpu")
    singly = np.concatenate([one(*(x[i : i + 1] for x in arrays)) for i in range(arrays[0].size)])
    np.testing.assert_array_equal(singly, evaluate(call(name), *arrays))


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_results_are_exact(dtype, cpu):
    def check(formula, expected, *arrays):
        actual = evaluate(formula, *(np.array(x, dtype) for x in arrays), target=cpu)
        np.testing.assert_array_equal(actual, np.array(expected, dtype), err_msg=formula)

    info = np.finfo(dtype)
    twos, tens = np.arange(info.minexp - info.nmant, info.maxexp), range(11 if dtype == "float32" else 23)
    check("exp2(X(i))", np.ldexp(1.0, twos), twos)
    check("log2(X(i))", twos, np.ldexp(1.0, twos))
    check("exp10(X(i))", [float(10**n) for n in tens], tens)
    check("log10(X(i))", tens, [float(10**n) for n in tens])
    cases = [(x, y) for x in range(-200, 200) for y in range(54) if abs(x**y) <= 2 ** (info.nmant + 1)]
    check("pow(X(i), Y(i))", [x**y for x, y in cases], *zip(*cases, strict=True))
    check("exp(X(i)) * cos(X(i)) * cosh(X(i)) * erfc(X(i)) * sigmoid(X(i)) * normcdf(X(i))", [0.25] * 2, [0, -0.0])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, -2, 0.5, -0.5, 7, -33])
def test_constant_exponents(exponent, dtype):
    arrays = problem("exp", dtype)[0]
    kernel = compiled(f"pow(X(i), {exponent})", arrays, "cpu")
    wide = widen(arrays[0])
    assert_within(2, kernel(*arrays), np.power(wide, np.full_like(wide, exponent)), arrays)
    assert ("pow(" in kernel.emit("loops")) == (dtype == "float64" and abs(exponent) > 4)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("target", ["cpu:neoverse-n1", "cpu:haswell", "cpu:skylake-avx512", "cpu:x86-64"])
def test_only_huge_angles_need_the_c_library(target, dtype):
    kernel = compiled(" + ".join(map(call, INLINE)), [np.zeros(8, dtype)] * 2, target)
    called = set(re.findall(r"\b(?:bl|callq?)\s+\*?_?([a-z]\w*)(?:@\w+)?$", kernel.emit("asm"), re.MULTILINE))
    assert called == {name + "f" * (dtype == "float32") for name in ("sin", "cos", "tan")}


def norm(*xs):
    return np.sqrt(sum(x * x for x in xs))


SAME_IN_NUMPY = "abs cbrt ceil copysign fabs floor fmax fmin fmod hypot isinf isnan nextafter rint sign sqrt trunc"
OTHERS = {
    **{name: getattr(np, name) for name in SAME_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cos", "cosh", "sin", "sinh", "tanh")},
    **{name: getattr(scipy.special, name) for name in ("erfcinv", "erfcx", "erfinv", "j0", "j1", "y0", "y1")},
    **dict.fromkeys(("norm3d", "norm4d"), norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *xs: 1 / norm(*xs)),
    "cyl_bessel_i0": scipy.special.i0,
    "cyl_bessel_i1": scipy.special.i1,
    "lgamma": scipy.special.gammaln,
    "tgamma": scipy.special.gamma,
    "normcdfinv": scipy.special.ndtri,
    "sinpi": np.vectorize(lambda x: float(mpmath.sinpi(x))),
    "cospi": np.vectorize(lambda x: float(mpmath.cospi(x))),
    "min": np.minimum,
    "max": np.maximum,
    "detach": lambda x: x,
    "fdim": lambda x, y: np.maximum(x - y, 0),
    "fdivide": np.divide,
    "fma": np.vectorize(lambda x, y, z: float(mpmath.fadd(mpmath.fmul(x, y, exact=True), z))),
    "logb": lambda x: np.frexp(x)[1] - 1,
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "relu": lambda x: np.maximum(x, 0),
    "remainder": np.vectorize(math.remainder),
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", OTHERS)
def test_other_builtins(name, dtype):
    rng = np.random.default_rng(2)
    arrays = [(rng.uniform(-1, 1, 600) * np.repeat([1, 2, 8], 200)).astype(dtype) for _ in range(BUILTINS[name].arity)]
    expected = OTHERS[name](*(x.astype(np.float64) for x in arrays))
    eps = np.finfo(dtype).eps
    # Near these functions' zeros, SciPy's own error is absolute.
    slack = 4 * eps if name in ("j0", "j1", "y0", "y1", "lgamma") else 0
    # SciPy's erfcx rounds x * x, which exp magnifies.
    rtol = 40 * eps if (name, dtype) == ("erfcx", "float64") else 8 * eps
    np.testing.assert_allclose(evaluate(call(name), *arrays), expected, rtol=rtol, atol=slack)


def test_every_builtin_is_checked():
    assert {*INLINE, *OTHERS, *OF_PARTS, "random", "digamma", "polygamma"} == set(BUILTINS)


def long_integers(dtype):
    rng, info = np.random.default_rng(3), np.iinfo(dtype)
    noise = rng.integers(info.min, info.max, 4000, dtype) >> rng.integers(0, 64, 4000, dtype)
    return np.concatenate([noise, np.array([info.min, info.min + 1, 0, 1, info.max - 1, info.max], dtype)])


@pytest.mark.parametrize(
    "divisor, dtype, cpu", crossed([3, 7, 1000, 2**32 + 1, 2**63 - 1], ["uint64", "int64"], TARGETS), indirect=["cpu"]
)
def test_long_division_by_a_constant(divisor, dtype, cpu):
    x = long_integers(dtype)
    x = np.concatenate([x, x // divisor * divisor, x // divisor * divisor - 1])
    np.testing.assert_array_equal(evaluate(f"X(i) / {divisor}", x, target=cpu), x // divisor)
    np.testing.assert_array_equal(evaluate(f"X(i) % {divisor}", x, target=cpu), x % divisor)


@pytest.mark.parametrize("dtype", FLOATS)
def test_long_integers_to_floats(dtype, cpu):
    x = long_integers("int64")
    np.testing.assert_array_equal(evaluate(f"{SPELLINGS[dtype]}(X(i))", x, target=cpu), x.astype(dtype))


if __name__ == "__main__":
    np.seterr(all="ignore")
    for name in sys.argv[1:] or INLINE:
        cells = []
        for dtype in FLOATS:
            arrays, exact = problem.__wrapped__(name, dtype, 40_000)
            cells += [ulps(evaluate(call(name), *arrays, target=target), exact).max() for target in TARGETS]
        print(f"{name:8}", *(f"{cell:6.2f}" for cell in cells), flush=True)
