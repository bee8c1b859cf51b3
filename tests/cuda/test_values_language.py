"""The language's cases, and every operator, cast and builtin, as CUDA."""

import itertools

import numpy as np
import pytest

import tcdsl
from tcdsl.ir.dtypes import dtype_of
from tcdsl.ir.types import Type
from tests.support import bits
from tests.support.cases import assert_agree, cases_with
from tests.support.defs import as_tuple, last_def
from tests.support.differentiable import FLOAT_BUILTINS
from tests.support.sweeps import sweep
from tests.support.threefry import KNOWN_ANSWERS, uniform

TYPES = [type for type in Type if not (type.is_weak or type.is_generic or type.is_complex)]
ALIKE = [Type.INT16, Type.UINT8, Type.UINT16, Type.UINT32]  # with the code of another width or sign


@cases_with("results")
def test_results(case, run):
    assert_agree(as_tuple(run(last_def(case["source"]), *case["args"])), case["results"])


@cases_with("grads")
def test_gradients(case, run):
    backward = tcdsl.grad(last_def(case["source"]))
    assert_agree(as_tuple(run(backward, *case["args"], *case["seeds"])), case["grads"])


@cases_with("error")
def test_errors(case, run):
    with pytest.raises(getattr(tcdsl, case["error"])) as raised:
        run(last_def(case["source"]), *case["args"])
    for text in case.get("mentions", ()):
        assert text in str(raised.value)


def specials(type):
    if type.is_float:
        # Just above a tie of bfloat16 and of float16, where rounding twice goes wrong.
        sizes = [0, 1e-42, 0.1, 1, 2.5, 7, 127.5, 300, 1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40, 2.0**31, 2.0**63, 1e30]
        with np.errstate(over="ignore"):
            return np.array([*sizes, *(-float(x) for x in sizes), np.inf, -np.inf, np.nan]).astype(dtype_of(type))
    least, greatest = type.limits
    near = [least, least + 1, greatest - 1, greatest, *range(-3, 4), 7, -100, 2**30 + 2**22 + 1, 2**62 + 2**54 + 1]
    return np.array([x for x in near if least <= x <= greatest], dtype_of(type))


def elementwise(type, names, formulas):
    """A def with an output for each formula."""
    parameters = ", ".join(f"{type.value}(N) {name.upper()}" for name in names)
    lets = ", ".join(f"{name} = {name.upper()}(i)" for name in names)
    body = "\n".join(f"R{n}(i) = {formula} where {lets}" for n, formula in enumerate(formulas))
    return last_def(f"def f({parameters}) -> ({', '.join(f'R{n}' for n in range(len(formulas)))}) {{\n{body}\n}}")


def compare(run, function, arrays, formulas, rtol=0.0, atol=0.0):
    expected = as_tuple(tcdsl.compile(function, *arrays, target="reference")(*arrays))
    for formula, actual, wanted in zip(formulas, as_tuple(run(function, *arrays)), expected, strict=True):
        assert actual.dtype == wanted.dtype
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, wanted, err_msg=formula)
        else:
            np.testing.assert_allclose(actual.astype(float), wanted.astype(float), rtol, atol, err_msg=formula)


@pytest.mark.parametrize(
    "type", sweep(TYPES, quick=[type for type in TYPES if type not in ALIKE]), ids=lambda type: type.value
)
def test_operators_and_casts_at_the_edges_of_a_type(type, run):
    x, y = (
        np.array(column, dtype_of(type)) for column in zip(*itertools.product(specials(type), repeat=2), strict=True)
    )
    formulas = [f"{other.value}(x)" for other in TYPES] + ["x < y", "x == y", "x != y", "x >= y ? x : y"]
    if type is not Type.BOOL:
        formulas += ["x + y", "x - y", "x * y", "-x", "min(x, y)", "max(x, y)", "abs(x)", "sign(x)"]
        formulas += ["y != 0 ? x / y : 0", "y != 0 ? x % y : 0", "x / 4", "x % 7", "isnan(x)", "isinf(x)"]
    compare(run, elementwise(type, "xy", formulas), (x, y), formulas)


@pytest.mark.parametrize(("type", "rtol"), [(Type.FLOAT32, 1e-5), (Type.FLOAT64, 1e-11)], ids=["float32", "float64"])
def test_every_builtin(type, rtol, run):
    points = [0, 0.1, 0.45, -0.7, 0.99, 1, -1, 1.75, -2.25, 5.5, np.inf, -np.inf, np.nan]
    rng = np.random.default_rng(0)
    arrays = [np.array(points * 4, dtype_of(type)), *(rng.choice(points, 52).astype(dtype_of(type)) for _ in "yzw")]
    formulas = [f"{name}({', '.join('xyzw'[: row.arity])})" for name, row in FLOAT_BUILTINS.items()]
    compare(run, elementwise(type, "xyzw", formulas), arrays, formulas, rtol, rtol / 10)


@pytest.mark.parametrize(
    "type", ["bool", "int8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]
)
def test_scatters_of_every_reduction(type, run):
    reductions = ["min", "max"] if type == "bool" else ["+", "*", "min", "max"]
    outputs = ", ".join(f"{type}(40, D) R{n}" for n in range(len(reductions)))
    body = "\n".join(f"R{n}(P(i), d) {op}=! X(i, d)" for n, op in enumerate(reductions))
    function = last_def(f"def f(int(N) P, {type}(N, D) X) -> ({outputs}) {{\n{body}\n}}")
    rng = np.random.default_rng(0)
    arrays = rng.integers(0, 37, 150, np.int32), rng.choice([-1, 0, 1, 1, 1, 1, 2, -2], (150, 5)).astype(type)
    compare(run, function, arrays, reductions)


def test_random_gives_the_published_bits(run):
    counters, keys, words = (np.array(column, np.uint32) for column in zip(*KNOWN_ANSWERS, strict=True))
    function = last_def("def f(uint64(N) S, int64(N) C) -> (Y) { Y(i) = random(S(i), C(i)) }")
    actual = run(function, keys.view(np.uint64)[:, 0], counters.view(np.int64)[:, 0])
    assert (actual * 2**24).tolist() == (words[:, 0] >> 8).tolist()
    function = last_def(
        "def f(int seed) -> (float(300) Y, float(300) Z) { Y(i) = random(seed, i)  Z(i) = random(1, i - 9) }"
    )
    expected = [[uniform(-4, i) for i in range(300)], [uniform(1, i - 9) for i in range(300)]]
    assert [values.tolist() for values in run(function, -4)] == expected


@pytest.mark.parametrize(("left", "right"), [("int8", "uint8"), ("uint32", "int64"), ("int64", "uint32")])
def test_bit_operators(left, right, run):
    a, b = bits.operands(left, right)
    for actual, expected in zip(run(last_def(bits.source_of(left, right)), a, b), bits.expected_of(a, b), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
