"""Every operator, cast and builtin of the loop IR against NumPy or PyTorch, on several processors."""

import itertools
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest

from tcdsl.codegen.llvm.builtins import FUNCTIONS
from tcdsl.ir.dtypes import dtype_of
from tcdsl.ir.loops.nodes import Address, For, Literal, Load, Section, Store
from tcdsl.ir.tensor import builtins
from tcdsl.ir.types import Type
from tcdsl.runtime.targets import cpu_target, runs_here
from tests.support.differentiable import OF_PARTS
from tests.support.loop_kernels import buffers, index, op, run

INTEGERS = [t for t in Type if t.is_integer and not t.is_weak]
FLOATS = [Type.FLOAT32, Type.FLOAT64]
TYPES = [Type.BOOL, *INTEGERS, Type.FLOAT16, Type.BFLOAT16, *FLOATS]
COMPARISONS = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}


@pytest.fixture(params=[(None, 1), (None, 16), ("haswell", 8), ("x86-64", 4)], ids=str)
def machine(request):
    name, lanes = request.param
    if not runs_here(cpu_target(name)):
        pytest.skip(f"this processor cannot run code for {name}")
    return cpu_target(name), lanes


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def evaluate(machine, formulas, *inputs):
    """The results of `formulas(*values)`, a dictionary of lane-wise values, over the arrays `inputs`."""
    cpu, lanes = machine
    size, i = inputs[0].size, index("i")
    inputs = [np.resize(x, -(-size // lanes) * lanes) for x in inputs]
    values = formulas(*(Load(Address(buffer, i), lanes) for buffer in buffers(*inputs)))
    outputs = [np.empty(inputs[0].size, dtype_of(value.type)) for value in values.values()]
    body = [
        Section("one", (For(i, index(0), index(size), lanes, (Store(Address(buffer, i), value),)),))
        for buffer, value in zip(buffers(*inputs, *outputs)[len(inputs) :], values.values(), strict=True)
    ]
    assert run(body, *inputs, *outputs, cpu=cpu) is None
    return {key: output[:size] for key, output in zip(values, outputs, strict=True)}


def assert_same(actual, expected, what, zero_signs=True):
    assert actual.dtype == expected.dtype, what
    if Type(actual.dtype.name).is_float:
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        if zero_signs:
            assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all(), what
    np.testing.assert_array_equal(actual, expected, err_msg=str(what))


def specials(type):
    if type.is_float:
        info = np.finfo(dtype_of(type))
        sizes = [0, info.smallest_subnormal, info.tiny, 0.1, 0.5, 1, 1.5, 2.5, 3, 7, 1e10, info.max, np.inf]
        return np.array([*sizes, *(-float(x) for x in sizes), np.nan], dtype_of(type))
    least, greatest = type.limits
    near = [least, least + 1, greatest - 1, greatest, greatest // 2 + 1, *range(-8, 9), 100, -100]
    return np.array([x for x in near if least <= x <= greatest], dtype_of(type))


def pairs(type):
    return [x.ravel() for x in np.meshgrid(specials(type), specials(type))]


@pytest.mark.parametrize("type", INTEGERS + FLOATS, ids=str)
def test_operators(machine, type):
    binary = {
        "+": np.add,
        "-": np.subtract,
        "*": np.multiply,
        "/": np.divide if type.is_float else np.floor_divide,
        "%": np.mod,
        "min": np.minimum,
        "max": np.maximum,
        "fmin": np.fmin,
        "fmax": np.fmax,
        **COMPARISONS,
    }
    unary = {"neg": np.negative, "abs": np.abs, "sign": np.sign, "isnan": np.isnan, "isinf": np.isinf}
    a, b = pairs(type)

    def formulas(x, y):
        return {name: op(name, x, y) for name in binary} | {name: op(name, x) for name in unary}

    for name, actual in evaluate(machine, formulas, a, b).items():
        expected = binary[name](a, b) if name in binary else unary[name](a)
        assert_same(actual, expected, name, zero_signs=not name.endswith(("min", "max")))


@pytest.mark.parametrize("type", [Type.INT8, Type.INT32, Type.UINT32, Type.INT64], ids=str)
def test_division_by_constants(machine, type):
    a = specials(type)
    divisors = [0, 1, 3, 8, type.limits[1]] + ([] if type.is_unsigned else [-1, -3])
    results = evaluate(machine, lambda x: {(o, d): op(o, x, d) for o in "/%" for d in divisors}, a)
    for (name, divisor), actual in results.items():
        assert_same(actual, (np.floor_divide if name == "/" else np.mod)(a, divisor), (name, divisor))


def test_extremes_with_a_constant(machine):
    a = specials(Type.FLOAT32)
    oracles = {"min": np.minimum, "max": np.maximum, "fmin": np.fmin, "fmax": np.fmax}

    def formulas(x):
        return {
            (name, number, order): op(name, *(x, Literal(number, x.type, x.lanes))[::order])
            for name, number, order in itertools.product(oracles, (0.5, math.nan), (1, -1))
        }

    for key, actual in evaluate(machine, formulas, a).items():
        assert_same(actual, oracles[key[0]](a, key[1]), key)


def test_any_byte_but_zero_is_true(machine):
    a, b = (x.ravel().view(bool) for x in np.meshgrid(*[np.array([0, 1, 2, 128, 255], np.uint8)] * 2))
    oracles = {"and": np.logical_and, "or": np.logical_or, "min": np.minimum, "max": np.maximum} | COMPARISONS
    results = evaluate(machine, lambda x, y: {o: op(o, x, y) for o in oracles} | {"not": op("not", x)}, a, b)
    a, b = a.view(np.uint8) != 0, b.view(np.uint8) != 0
    for name, actual in results.items():
        expected = ~a if name == "not" else oracles[name](a, b)
        assert_same(actual.view(np.uint8), expected.view(np.uint8), name)


def test_only_muladd_is_fused(machine):
    a, c = np.array([1 + 2.0**-12], np.float32), np.array([-1 - 2.0**-11], np.float32)

    def formulas(x, z):
        return {
            "apart": op("+", op("*", x, x), z),
            "muladd": op("muladd", x, x, z),
            "fma": op("fma", x, x, z),
        }

    results = {name: float(x[0]) for name, x in evaluate(machine, formulas, a, c).items()}
    assert results == {"apart": 0, "muladd": 2.0**-24 * machine[0].has_fma, "fma": 2.0**-24}


FORMATS = {  # bits of precision, and the exponents of the least normal number and of overflow
    Type.FLOAT16: (11, -14, 16),
    Type.BFLOAT16: (8, -126, 128),
    Type.FLOAT32: (24, -126, 128),
    Type.FLOAT64: (53, -1022, 1024),
}


def converted(x, type):
    """The cast of a Python number, in exact arithmetic."""
    if type is Type.BOOL:
        return x != 0
    if type.is_integer:
        least, greatest = type.limits
        if isinstance(x, float):
            return 0 if math.isnan(x) else int(min(max(x, least), greatest))
        return (x - least) % 2**type.bits + least
    if x == 0 or not math.isfinite(x):
        return x
    precision, least, overflow = FORMATS[type]
    exponent = math.frexp(x)[1] if isinstance(x, float) else abs(x).bit_length()
    spacing = Fraction(2) ** (max(exponent, least + 1) - precision)
    size = round(abs(Fraction(x)) / spacing) * spacing
    return math.copysign(math.inf if size >= 2**overflow else float(size), x)


def near_ties(type):
    """Numbers on and beside the ties of each narrower type, which rounding twice gets wrong."""
    exponents = (
        -150,
        -134,
        -133,
        -127,
        -25,
        -24,
        -15,
        0,
        7,
        8,
        15,
        16,
        24,
        30,
        31,
        32,
        52,
        53,
        62,
        63,
        64,
        127,
    )
    fractions = [1] + [f for p in (8, 11, 24) for f in (1 + 2.0**-p, 1 + 3 * 2.0**-p, 2 - 2.0**-p)]
    ties = [sign * f * 2.0**e for e in exponents for f in fractions for sign in (1, -1)]
    if type.is_float:
        exact = np.array([*ties, 0.0, -0.0, 1e300, -1e-300, np.inf, -np.inf, np.nan]).astype(dtype_of(type))
        bits = exact.view(f"u{type.bytes}")
        return np.concatenate([bits, bits - 1, bits + 1]).view(dtype_of(type))
    least, greatest = type.limits
    near = {int(x) + step for x in ties for step in (-1, 0, 1)}
    return np.array(sorted(x for x in near if least <= x <= greatest), dtype_of(type))


def numbers(array):
    return (array.astype(np.float64) if Type(array.dtype.name).is_float else array).tolist()


EXPECTED_CASTS = {}


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_casts(machine, source):
    a = near_ties(source)
    if source not in EXPECTED_CASTS:
        exact = numbers(a)
        EXPECTED_CASTS[source] = {t: np.array([converted(x, t) for x in exact], dtype_of(t)) for t in TYPES}
    for type, actual in evaluate(machine, lambda x: {t: op("cast", x, type=t) for t in TYPES}, a).items():
        assert_same(actual, EXPECTED_CASTS[source][type], type)


@pytest.mark.parametrize("type", [Type.FLOAT16, Type.BFLOAT16], ids=str)
def test_every_short_float_widens_and_narrows(machine, type):
    a = np.arange(2**16, dtype=np.uint16).view(dtype_of(type))
    noise = np.random.default_rng(0).integers(0, 2**32, a.size, np.uint32).view(np.float32)

    def formulas(x, y):
        return {"wide": op("cast", x, type=Type.FLOAT32), "narrow": op("cast", y, type=type)}

    results = evaluate(machine, formulas, a, noise)
    assert_same(results["wide"], a.astype(np.float32), "wide")
    assert_same(results["narrow"], noise.astype(dtype_of(type)), "narrow")


@pytest.mark.parametrize("type", TYPES, ids=str)
def test_literals_and_select(type):
    a = near_ties(Type.FLOAT64 if type.is_float else type)[::3][:1024]
    values = numbers(np.resize(a, 1024))
    chosen, output = np.arange(1024) % 7 > 0, np.empty(1024, dtype_of(type))
    condition, result = buffers(chosen, output)
    body = []
    for start in range(0, 1024, 64):
        literal = Literal(tuple(values[start : start + 64]), type, 64)
        value = op("select", Load(Address(condition, index(start)), 64), literal, 1)
        body.append(Store(Address(result, index(start)), value))
    run(body, chosen, output)
    expected = [converted(x if keep else 1, type) for x, keep in zip(values, chosen, strict=True)]
    assert_same(output, np.array(expected, dtype_of(type)), type)


def torch_special(name):
    def oracle(x):
        import torch

        return getattr(torch.special, name)(torch.from_numpy(x)).numpy()

    return oracle


def by_quarter_turns(x, quarters):
    """sin(pi * x + quarters * pi / 2), with the argument reduced exactly."""
    rest = np.fmod(x, 2)
    whole = np.rint(2 * rest)
    angle = np.pi * (rest - whole / 2)
    turns = (np.nan_to_num(whole).astype(int) + quarters) % 4
    return np.choose(turns, [np.sin(angle), np.cos(angle), -np.sin(angle), -np.cos(angle)])


def total(function):
    """Python's own function, with NaN and infinity in place of its errors."""

    def call(*operands):
        try:
            return function(*operands)
        except ValueError:
            return math.nan
        except OverflowError:
            return math.inf

    return np.vectorize(call, otypes=[float])


def bessel(order, second_kind):
    """Bessel's integrals by Gauss's quadrature, good to about 1e-13 from 0.1 to 20."""
    nodes, weights = np.polynomial.legendre.leggauss(200)
    angle, t = (nodes + 1) * np.pi / 2, (nodes + 1) * 4

    def oracle(x):
        phase = np.outer(x, np.sin(angle)) - order * angle
        if not second_kind:
            return np.cos(phase) @ weights / 2
        tail = (np.exp(order * t) + (-1) ** order * np.exp(-order * t)) * np.exp(-np.outer(x, np.sinh(t)))
        return np.sin(phase) @ weights / 2 - tail @ weights * 4 / np.pi

    return oracle


def norm(*operands):
    return np.hypot.reduce(operands)


SAME_IN_NUMPY = "cbrt ceil cos cosh exp exp2 expm1 fabs floor log log10 log1p log2 rint sin sinh sqrt tan tanh trunc"
ORACLES = {
    **{name: (1, getattr(np, name)) for name in SAME_IN_NUMPY.split()},
    **{f"a{name}": (1, getattr(np, f"arc{name}")) for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **{name: (2, getattr(np, name)) for name in ("copysign", "fmod", "hypot", "logaddexp")},
    "atan2": (2, np.arctan2),
    "pow": (2, np.power),
    "fdivide": (2, np.divide),
    "fdim": (2, lambda x, y: np.where(x <= y, 0, x - y)),
    "remainder": (2, total(math.remainder)),
    "rhypot": (2, lambda x, y: 1 / np.hypot(x, y)),
    "norm3d": (3, norm),
    "norm4d": (4, norm),
    "rnorm3d": (3, lambda *xs: 1 / norm(*xs)),
    "rnorm4d": (4, lambda *xs: 1 / norm(*xs)),
    "detach": (1, lambda x: x),
    "erf": (1, total(math.erf)),
    "erfc": (1, total(math.erfc)),
    "exp10": (1, lambda x: 10.0**x),
    "logb": (1, lambda x: np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log(abs(x)))),
    "round": (1, lambda x: np.trunc(x) + np.where(abs(np.modf(x)[0]) >= 0.5, np.sign(x), 0)),
    "rsqrt": (1, lambda x: 1 / np.sqrt(x)),
    "rcbrt": (1, lambda x: 1 / np.cbrt(x)),
    "normcdf": (1, total(lambda x: float(mpmath.ncdf(min(max(x, -50), 50))))),
    "sinpi": (1, lambda x: by_quarter_turns(x, 0)),
    "cospi": (1, lambda x: by_quarter_turns(x, 1)),
    "sigmoid": (1, lambda x: np.where(x < -700, np.exp(x), torch_special("expit")(x))),
    "erfinv": (1, torch_special("erfinv")),
    "normcdfinv": (1, torch_special("ndtri")),
}
POSITIVE_ORACLES = {
    "lgamma": total(math.lgamma),
    "tgamma": total(math.gamma),
    **{f"{'jy'[kind]}{order}": bessel(order, kind) for kind in (0, 1) for order in (0, 1)},
}


@pytest.mark.parametrize("type", FLOATS, ids=str)
def test_builtins_are_accurate_and_alike_at_any_width(type):
    rng = np.random.default_rng(1)
    noise = np.concatenate([rng.uniform(-1, 1, (4, 300)), rng.normal(0, 8, (4, 300))], axis=1)
    x, y = pairs(type)
    edges = [x, y, np.roll(x, 1), np.roll(y, 40)]
    inputs = [np.concatenate(parts).astype(dtype_of(type)) for parts in zip(edges, noise, strict=True)]

    def formulas(*xs):
        return {name: op(name, *xs[:arity]) for name, (arity, _) in ORACLES.items()}

    scalars, vectors = (evaluate((cpu_target(None), lanes), formulas, *inputs) for lanes in (1, 8))
    info = np.finfo(dtype_of(type))
    for name, (arity, oracle) in ORACLES.items():
        expected = oracle(*(x.astype(np.float64) for x in inputs[:arity])).astype(dtype_of(type))
        tolerance = {"rtol": 8 * info.eps, "atol": 2 * info.smallest_subnormal}
        if name == "logaddexp":  # near 0 it is a difference of two numbers below 1, in NumPy too
            tolerance["atol"] = info.eps
        np.testing.assert_allclose(scalars[name], expected, err_msg=name, **tolerance)
        assert_same(vectors[name], scalars[name], name)


@pytest.mark.parametrize("type", FLOATS, ids=str)
def test_gamma_and_bessel_functions(type):
    a = np.linspace(0.1, 20, 100).astype(dtype_of(type))
    results = evaluate((cpu_target(None), 4), lambda x: {name: op(name, x) for name in POSITIVE_ORACLES}, a)
    tolerance = 1e-6 if type is Type.FLOAT32 else 1e-12
    for name, actual in results.items():
        expected = POSITIVE_ORACLES[name](a.astype(np.float64))
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("type", FLOATS, ids=str)
def test_nextafter(type):
    a, b = pairs(type)
    results = evaluate((cpu_target(None), 4), lambda x, y: {"next": op("nextafter", x, y)}, a, b)
    assert_same(results["next"], np.nextafter(a, b), "nextafter")


def test_special_functions_in_their_tails():
    host = cpu_target(None), 4
    q = np.concatenate([np.logspace(-307, 0, 400), 2 - np.logspace(-15, 0, 100), [0, 2, -1, 3, np.nan]])
    actual = evaluate(host, lambda x: {"q": op("erfcinv", x)}, q)["q"]
    np.testing.assert_allclose(actual, -torch_special("ndtri")(q / 2) * math.sqrt(0.5), rtol=2e-15)

    # Squares of these are exact; the oracle for erfcx rounds its own.
    a = np.concatenate([np.arange(-30, 30, 1 / 16), np.arange(30, 700, 3), [np.nan]])
    oracles = {"erfcx": "erfcx", "cyl_bessel_i0": "i0", "cyl_bessel_i1": "i1"}
    for name, actual in evaluate(host, lambda x: {o: op(o, x) for o in oracles}, a).items():
        np.testing.assert_allclose(actual, torch_special(oracles[name])(a), rtol=3e-15, err_msg=name)
    ends = evaluate(host, lambda x: {name: op(name, x) for name in oracles}, np.array([-np.inf, np.inf]))
    assert [x.tolist() for x in ends.values()] == [[np.inf, 0], [np.inf, np.inf], [-np.inf, np.inf]]


def test_every_builtin_is_tested():
    elsewhere = {"min", "max", "fmin", "fmax", "abs", "sign", "isnan", "isinf", "fma", "nextafter"}
    elsewhere |= {"erfcinv", "erfcx", "cyl_bessel_i0", "cyl_bessel_i1"}
    assert (
        set(FUNCTIONS)
        == set(builtins.BUILTINS) - {"relu", "random", "digamma", "polygamma", *OF_PARTS}
        == {*ORACLES, *POSITIVE_ORACLES, *elsewhere}
    )
