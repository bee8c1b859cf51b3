"""Complex numbers on the CPU: types, values beside NumPy's, errors, arguments and random programs."""

import functools
import itertools
import pickle
import random
from dataclasses import replace

import numpy as np
import pytest

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.ir.dtypes import STORED_TYPES, dtype_of
from tcdsl.ir.tensor.printer import print_def
from tcdsl.ir.types import Type, promote
from tests.support import running
from tests.support.checking import checked
from tests.support.complex_formulas import ELEMENTWISE, assert_near, elementwise, grid, numbers, operands
from tests.support.defs import as_tuple, define, last_def, run
from tests.support.differences import check_gradient, check_tangent, random_like
from tests.support.guard_pages import Placed, random_strides
from tests.support.properties import defined, seeds_to_try, showing
from tests.support.random_plans import random_recipe
from tests.support.random_programs.complexes import complex_case
from tests.support.sweeps import crossed, sweep

TYPES = ["complex64", "complex128"]
SEEDS = seeds_to_try("TCDSL_TEST_PROGRAMS", rounds=4)

pytestmark = pytest.mark.filterwarnings("ignore::tcdsl.support.errors.SourceWarning")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("formula, type", crossed(list(ELEMENTWISE), TYPES))
def test_values_are_numpys(formula, type, rng):
    args = operands(rng, 37, type)
    expected = ELEMENTWISE[formula](np, *args)
    for target in ("cpu", "reference"):
        assert_near(*run(elementwise(formula, type), *args, target=target), expected)


def extremes(type):
    info = np.finfo(type)
    sizes = [0.0, info.smallest_subnormal, info.tiny, info.tiny**0.5 / 4, 1e-5, 0.6, 0.8, 1.0, 2.0, 30.0]
    return [*map(float, [*sizes, np.log(info.max) + 0.3, info.max**0.5 * 4, info.max / 2, info.max])]


def assert_parts_near(actual, expected, roundings):
    """Part by part, with the signs of zeros."""
    info = np.finfo(actual.dtype)
    for ours, theirs in zip(*((y.real, y.imag) for y in (actual, expected.astype(actual.dtype))), strict=True):
        np.testing.assert_allclose(ours, theirs, roundings * info.eps, roundings * info.smallest_subnormal)
        np.testing.assert_array_equal(np.signbit(ours[theirs == 0]), np.signbit(theirs[theirs == 0]))


@pytest.mark.parametrize("name, type", crossed(["abs", "angle", "exp", "log", "sqrt", "sin", "cos", "tanh"], TYPES))
@np.errstate(all="ignore")
def test_branch_cuts_signed_zeros_and_the_ends_of_the_range(name, type):
    f, z = define(f"def f(num(N) Z) -> (Y) {{ Y(i) = {name}(Z(i)) }}"), grid(extremes(type), type)
    assert_parts_near(f(z), getattr(np, name)(z.astype(np.clongdouble)), roundings=8)


@pytest.mark.parametrize("name", ["abs", "angle", "exp", "log", "sqrt", "sin", "cos", "tanh", "isnan", "isinf"])
@np.errstate(all="ignore")
def test_infinities_and_nans(name):
    f, z = define(f"def f(num(N) Z) -> (Y) {{ Y(i) = {name}(Z(i)) }}"), grid([0.0, 1.0, np.inf, np.nan], "complex64")
    actual, expected = f(z).astype(complex), getattr(np, name)(z).astype(complex)
    for ours, theirs, other in (actual.real, expected.real, expected.imag), (actual.imag, expected.imag, expected.real):
        is_open = np.isnan(other) & np.isinf(theirs)  # C leaves this sign to the library
        np.testing.assert_allclose(np.where(is_open, abs(ours), ours), np.where(is_open, abs(theirs), theirs), 1e-6)


@pytest.mark.parametrize("type", TYPES)
@np.errstate(all="ignore")
def test_division_overflows_only_if_the_quotient_does(type):
    info = np.finfo(type)
    z = grid([0.0, float(info.tiny) * 2**30, 1e-3, 1, 1.5, float(info.max) ** 0.6, float(info.max)], type)
    a, b = (x.ravel() for x in np.meshgrid(z, z))
    actual, exact = elementwise("a / b", type)(a, b, a.real), a.astype(np.clongdouble) / b.astype(np.clongdouble)
    fits = (b != 0) & (np.maximum(abs(exact.real), abs(exact.imag)) <= info.max)
    assert (abs(actual - exact)[fits] <= 4 * info.eps * abs(exact)[fits] + info.tiny).all()
    np.testing.assert_array_equal(actual[b == 0].view(info.dtype), (a / b)[b == 0].view(info.dtype))


@pytest.mark.parametrize("type", TYPES)
@np.errstate(all="ignore")
def test_powers_of_zero_and_whole_powers(type):
    a, b = (x.ravel().astype(type) for x in np.meshgrid([0, -2, 1j, 1 - 2j], [0, 1, 2, 5, -1, 0.5, 1j, 2 - 1j]))
    actual = elementwise("pow(a, b)", type)(a, b, a.real)
    np.testing.assert_allclose(actual, a**b, 4 * np.finfo(type).eps)
    assert actual[(a == 1 - 2j) & (b == 5)] == 41 + 38j


def test_promotion_is_numpys():
    for a, b in itertools.product([Type.COMPLEX64, Type.COMPLEX128], STORED_TYPES.values()):
        assert dtype_of(promote(a, b)) == dtype_of(promote(b, a)) == np.result_type(dtype_of(a), dtype_of(b))


@pytest.mark.parametrize(
    "num, formula, expected",
    [
        ("float32", "X(i) * 2j", "complex64"),
        ("float16", "complex(X(i), 1)", "complex64"),
        ("float64", "exp(1j * X(i))", "complex128"),
        ("int32", "X(i) * 1j", "complex64"),
        ("complex64", "X(i) * exp(2j * pi * i / N)", "complex64"),
        ("complex64", "X(i) * double(2)", "complex128"),
        ("complex64", "abs(X(i)) + angle(X(i)) * 0.5", "float32"),
        ("complex128", "real(X(i))", "float64"),
        ("complex128", "i * 1j", "complex128"),
        ("complex128", "i * 0.5", "float64"),
        ("complex128", "complex64(X(i))", "complex64"),
        ("int8", "conj(X(i))", "int8"),
        ("complex64", "X(i) == 1", "bool"),
    ],
)
def test_types(num, formula, expected):
    definition = checked(f"def f(num(N) X) -> (Y) {{ Y(i) = {formula} where i in 0:N }}", Type(num))
    assert definition.tensors["Y"].type is Type(expected)


@pytest.mark.parametrize(
    "statement, message",
    [
        ("Y(i) = Z(i) < 0", "`<` needs an order"),
        ("Y max=! Z(i)", "`max=!` needs an order"),
        ("Y argmin=! Z(i)", "`argmin=!` needs an order"),
        ("Y logsumexp=! Z(i)", "`logsumexp=!` does not take complex"),
        ("Y(i) = 0 where i in 0:N  Y(i) min= abs(Z(i))  Y(i) += Z(i)", "`min=` needs an order"),
        ("Y(i) = max(Z(i), 0)", "max does not take complex"),
        ("Y(i) = relu(Z(i))", "relu does not take complex"),
        ("Y(i) = Z(i) % 2", "`%` does not take complex"),
        ("Y(i) = float(Z(i))", "would drop the imaginary part"),
        ("Y(i) = complex(Z(i), 1)", "two real parts"),
        ("double(N) T  T(i) = Z(i)  Y(i) = T(i)", "T is declared float64"),
        ("int(N) T  T(i) += Z(i)  Y(i) = T(i)", "no value yet"),
        ("Y(i) = Z(i) ? 1 : 0", "must be bool"),
    ],
)
def test_what_complex_numbers_cannot_do(statement, message):
    with pytest.raises(tcdsl.SourceError, match=message):
        define(f"def f(complex64(N) Z) -> (Y) {{ {statement} }}")


def test_num_is_judged_for_each_call():
    f = define("def f(num(N) X) -> (Y) { Y max=! X(i) }")
    with pytest.raises(tcdsl.SourceError, match="num is complex64 in this call"):
        f(np.complex64([1]))
    assert f(np.float32([1, 2])) == 2
    turned = define("def f(num(N) X) -> (num(N) Y) { Y(i) = X(i) * 1j }")
    assert turned([1j]) == [-1]
    with pytest.raises(tcdsl.SourceError, match="cannot hold an imaginary part"):
        turned([1.0])


def test_no_word_is_reserved():
    f = last_def("""
    def angle(float(N) X) -> (complex128) { complex128 +=! X(i) }
    def two(float x) -> (a, b) { a = x  b = 2 * x }
    def f(float(N) real, float(N) imag, float complex) -> (complex64, conj) {
      complex64(i) = real(i) * complex
      num_complex = angle(imag)
      complex128, y = two(num_complex)
      conj = complex128 complex64(i) += y
    }""")
    assert [y.tolist() for y in f([1, 2], [3, 4], 2)] == [[16, 18], 7]
    assert [y.tolist() for y in tcdsl.grad(f)([1, 2], [3, 4], 2, [1, 1], 1)] == [[2, 2], [5, 5], 3]


def test_a_derivative_of_a_def_that_hides_its_builtins():
    f = define("def f(num(N) conj, num(N) real) -> (Y) { Y(i) = conj(i) * real(i) }")
    assert [y.tolist() for y in tcdsl.grad(f)([1j], [2j], [1])] == [[-2j], [-1j]]


def test_a_derivative_keeps_the_names_of_sizes_and_static_scalars_that_hide_its_builtins():
    f = define("def f(num(real) Z, int conj) -> (Y) { Y(i) = Z(i + conj) * imag(Z(i)) * Z(i) }")
    z, seed = np.array([1j, 2]), np.array([1 + 0j])
    kernel = tcdsl.compile(tcdsl.grad(f), z, 1, seed)
    assert kernel(z, seed).tolist() == tcdsl.grad(f)(z, conj=1, d_Y=seed).tolist() == [2, -1j]


def test_no_hint_drops_an_imaginary_part():
    f, x = define("def f(num(N) A, num(N) B, double(N) C) -> (Y) { Y(i) = A(i) * B(i) * C(i) }"), np.ones(2)
    with pytest.raises(tcdsl.ArgumentError, match=r'the real num arguments with \.astype\("complex128"\)'):
        f(x, x * 1j, x)
    with pytest.raises(tcdsl.ArgumentError, match=r"pass C\.real"):
        f(x, x, x * 1j)


def test_scalars_lists_and_defaults():
    f = define("def f(num(N) X, num a = 1 - 2j, complex64 b = -2j) -> (Y) { Y(i) = a * X(i) + b }")
    assert f([1, 2]).dtype == np.complex128 and f([1, 2]).tolist() == [1 - 4j, 2 - 6j]
    assert f(np.complex64([1j]), 2, np.complex64(1)).tolist() == [1 + 2j]
    assert checked(print_def(routine_of(f).definition)) == routine_of(f).definition
    with pytest.raises(tcdsl.ArgumentError, match=r"a is float32, but \(1-2j\) is complex"):
        f(np.float32([1]))
    with pytest.raises(tcdsl.ArgumentError, match="too large"):
        f([1], 1, 1e39j)


def test_arrays_in_any_layout(rng):
    f, z = define("def f(complex64(N) Z) -> (Y) { Y(i) = Z(i) * 1j }"), numbers(rng, 9, dtype="complex64")
    records = np.zeros(9, [("z", "c8"), ("weight", "f4")])  # aligned, though a step is not a whole number of elements
    records["z"] = z
    for x in (z, z[::-1], z[::2], np.broadcast_to(z[0], 9), z.astype(">c8"), records["z"], records["z"][:7], z[:0]):
        np.testing.assert_array_equal(f(x), x * 1j)
    f(z, out=records["z"])
    np.testing.assert_array_equal(records["z"], z * 1j)
    assert not records["weight"].any()


def test_accumulating_onto_out(rng):
    f = define("def f(complex128(N, K) Z) -> (S, P) { S(i) += Z(i, k) * Z(i, k)  P(i) *= Z(i, k) }")
    z, start = numbers(rng, 5, 6), numbers(rng, 5)
    total, product = f(z, out=(start.copy(), start.copy()))
    assert_near(total, start + (z * z).sum(1))
    assert_near(product, start * z.prod(1))


def test_errors_speak_of_the_subscripts_as_written():
    with pytest.raises(tcdsl.BoundsError, match=r"Z\(i \+ 1\) reads past the end of Z\n"):
        define("def f(complex64(N) Z) -> (Y) { Y(i) = Z(i + 1) where i in 0:N }")([1, 2])
    pick = define("def f(complex64(N) Z) -> (Y) { Y(i) = Z(i) != 1j ? Z(int(imag(Z(i) * Z(i)))) : 0 }")
    assert pick([1j, 0.5 + 1j]).tolist() == [0, 0.5 + 1j]
    with pytest.raises(tcdsl.BoundsError, match="at i=1 the subscript is 4; the size is 2"):
        pick([1j, 2 + 1j])


def test_products_over_ranges_from_data():
    f = define("def f(int(N + 1) Start, complex128(E) Z) -> (P) { P(i) *=! Z(e) where e in Start(i):Start(i + 1) }")
    product = f([0, 2, 2, 4, 6], [1j, 1j, 0, 3, 1 + 2j, 3 - 1j])
    assert product[:3].tolist() == [-1, 1, 0]
    assert_near(product[3:], [5 + 5j])


@pytest.mark.parametrize("case", sweep([c for c in running.CASES if c[0] in "+*"], ["* masked terms", "* in a loop"]))
def test_running_reductions(case, rng):
    op, shape, statements = running.CASES[case]
    body = statements.replace("OP", op).replace("NONE", running.IDENTITIES[op]).replace("T(k, b) >", "real(T(k, b)) >")
    parameters = "complex128(B, N) X, complex128(N, B) T, complex128(M) W, int(B) Length"
    f = define(f"def f({parameters}) -> (complex128({shape}) Y) {{ {body} }}")
    arguments = numbers(rng, 3, 25), numbers(rng, 25, 3), numbers(rng, 28), np.int32([0, 7, 25])
    if case == "* in a loop":
        arguments = arguments[0][:2, :9], arguments[1][:9, :2], arguments[2], arguments[3][:2]
    assert_like_the_reference(functools.partial(run, target="cpu"), f, arguments)


@pytest.mark.parametrize("op, none", [("+", 0), ("*", 1)])
def test_a_running_reduction_of_a_choice_takes_linear_time(op, none, rng):
    f = define(f"def f(complex128(N) Z) -> (complex128(N) Y) {{ Y(i) {op}=! k <= i ? Z(k) * Z(k) : {none} }}")
    assert running.most_points(f, {"N": 10_000}) < running.LINEAR
    z = numbers(rng, 9)
    assert_near(f(z), np.cumprod(z * z) if none else np.cumsum(z * z))


@pytest.mark.parametrize("zeros", sweep([0, 1, 2, 6], [1]))
def test_derivatives_of_a_long_product(zeros, rng):
    f, z = define("def f(complex128(N) Z) -> (P) { P *=! Z(i) }"), numbers(rng, 40)
    z[:zeros], z[9] = 0, 0.01j
    others = np.array([np.delete(z, n).prod() for n in range(40)])
    assert_near(tcdsl.grad(f)(z, 2j), 2j * others.conj(), roundings=1000)
    check_gradient(f, [z], rng, order=2)


def test_a_generic_derivative_serves_real_and_complex_types(rng):
    f = define("def f(num(N) A, num(N) B) -> (Y, Size) { Y(i) = A(i) * B(i)  Size +=! abs(Y(i)) }")
    assert "conj" not in tcdsl.grad(f).source  # tuning records are kept under this text
    for dtype in (np.float64, np.complex128):
        args = [numbers(rng, 3, dtype=dtype) for _ in range(2)]
        check_gradient(f, args, rng, order=2)
        check_tangent(f, args, rng, order=2)
        (y, size), pullback = tcdsl.vjp(f, *args)
        seeds = random_like(y, rng), random_like(size, rng)
        for ours, theirs in zip(
            pullback(*seeds), pickle.loads(pickle.dumps(tcdsl.grad(f)))(*args, *seeds), strict=True
        ):
            assert_near(ours, theirs)


def test_a_generic_def_with_complex_temporaries(rng):
    f = define("def f(num(N) X) -> (Y) { Z(k) +=! X(n) * exp(-2j * pi * k * n / N) where k in 0:N  Y(k) = abs(Z(k)) }")
    for dtype in (np.float32, np.float64, np.complex128):
        x = numbers(rng, 6, dtype=dtype)
        assert_near(f(x), abs(np.fft.fft(x)))
    check_gradient(f, [x.real.copy()], rng, order=2)


CONTRACTIONS = {
    "mk,kn->mn": "Y(m, n) +=! A(m, k) * B(k, n)",
    "km,nk->mn": "Y(m, n) +=! conj(A(k, m)) * B(n, k)",
    "mk,kn->nm": "Y(n, m) +=! -conj(A(m, k) * B(k, n)) / K",
    "mk,k->m": "Y(m) +=! conj(A(m, k)) * B(k)",
    "k,kn->n": "Y(n) +=! A(k) * conj(B(k, n))",
    "k,k->": "Y +=! conj(A(k)) * B(k)",
    "mk,kn->real": "Y(m, n) +=! imag(A(m, k) * conj(B(k, n))) + real(A(m, k) * B(k, n))",
    "mk,kn->chain": "Y(m, n) +=! A(m, k) * conj(A(j, k)) * A(j, l) * B(l, n)",
    "mk,kn->computed": "Y(m, n) +=! exp(-2j * pi * m * k / K) * sin(A(m, k)) * B(k, n) * B(0, n)",
    "mk,kn->quotient": "Y(m, n) +=! conj(A(m, k) * B(k, n) / A(0, k)) / B(0, n) / (2 - 1j)",
    "mk,kn->choice": "Y(m, n) +=! k > m || real(B(0, n)) > 0 ? 0 : k != 1 ? A(m, k) * B(k, n) / (k - 1 + 0j) : 0",
    "mk,kn->loop": "Y(m, n) = B(0, n) * A(m, 0)  for t in 1:M { Y(t, n) +=! Y(t - 1, j) * B(k, j) * B(k, n) / K / N }",
}


@pytest.mark.parametrize("name, sizes", crossed(list(CONTRACTIONS), [(9, 8, 21), (8, 70, 9), (17, 10, 8)]))
def test_contractions_with_an_expanded_operand_or_totals_apart(name, sizes, rng):
    dims = [[index.upper() for index in operand] for operand in name.split("->")[0].split(",")]
    f = define(f"def f(num({', '.join(dims[0])}) A, num({', '.join(dims[1])}) B) -> (Y) {{ {CONTRACTIONS[name]} }}")
    arguments = [numbers(rng, *(sizes["MKN".index(dim)] for dim in own), dtype="complex64") for own in dims]
    assert "part'2" in tcdsl.compile(f, *arguments).emit("concrete") or name.endswith("real")
    assert_like_the_reference(functools.partial(run_placed, random.Random(name)), f, arguments)


@pytest.mark.parametrize("type, part", [("complex64", ""), ("half", "real")])
def test_a_sum_of_several_contractions_is_rounded_once(type, part, rng):
    large = f"{part}(A(i, k) * conj(A(j, k))) * 1000"
    body = f"Y(i, j) +=! {part}(A(i, k) * A(j, k)) + {large} - {large}"
    f, a = define(f"def f(complex128(N, K) A) -> ({type}(N, N) Y) {{ {body} }}"), numbers(rng, 9, 10)
    assert_near(f(a), (a @ a.T).real.astype("float16") if part else (a @ a.T).astype(type), roundings=1)


def test_a_chain_of_products_goes_index_by_index():
    f = define("def f(complex64(N, N) A) -> (Y) { Y(i, j) +=! A(i, k) * A(k, l) * conj(A(j, l)) }")
    assert running.most_points(f, {"N": 100}) <= 8 * 100**3


def test_one_kernel_for_all_sizes(rng):
    f = define("def f(num(M, K) A, num(K, N) B) -> (C, P) { C(i, j) +=! A(i, k) * B(k, j)  P(i) *=! A(i, k) }")
    kernel = tcdsl.compile(f, *[tcdsl.Spec((tcdsl.Dynamic(40), tcdsl.Dynamic(40)), "complex64")] * 2)
    for m, k, n in [(0, 2, 3), (2, 0, 3), (1, 1, 1), (9, 17, 35)]:
        a, b = numbers(rng, m, k, dtype="complex64"), numbers(rng, k, n, dtype="complex64")
        for ours, theirs in zip(kernel(a, b), (a @ b, a.prod(1)), strict=True):
            assert_near(ours, theirs)


def run_placed(rng, function, *arguments):
    """With each array in a random layout, beside an inaccessible page."""
    placed = [Placed(x, random_strides(x.shape, rng), rng.random() < 0.5) for x in arguments if np.ndim(x)]
    arrays = iter(placed if rng.random() < 0.5 else [])
    return run(
        function, *[getattr(next(arrays, None), "array", x) if np.ndim(x) else x for x in arguments], target="cpu"
    )


def assert_like_the_reference(runner, function, arguments):
    for ours, theirs in zip(runner(function, *arguments), run(function, *arguments), strict=True):
        assert_near(ours, theirs, roundings=2000)


@pytest.mark.parametrize("seed", sweep(SEEDS, SEEDS[:6]))
def test_a_random_program(seed):
    choices = random.Random(f"back end {seed}")
    case = replace(complex_case(seed, TYPES[seed % 2]), recipe=random_recipe(choices, "smooth"))
    function, arguments = defined(case)
    with showing(seed, case):
        assert_like_the_reference(functools.partial(run_placed, choices), function, arguments)
        text = print_def(routine_of(function).definition)
        assert print_def(checked(text)) == text


@pytest.mark.parametrize("seed", sweep(SEEDS, []))
def test_a_random_program_with_run_time_sizes(seed):
    """They are planned for other sizes than they meet."""
    case = complex_case(seed, TYPES[seed % 2])
    function, arguments = defined(case)
    typical = {f"N{n}": tcdsl.Dynamic(size) for n, size in enumerate(random.Random(seed).choices([9, 20, 40], k=4))}
    specs = [
        typical[p.name] if p.static else tcdsl.Spec([typical[dim.name] for dim in p.shape], x.dtype)
        for p, x in zip(routine_of(function).definition.parameters, arguments, strict=True)
    ]
    with showing(seed, case):
        kernel = tcdsl.compile(function, *specs)
        assert_like_the_reference(lambda _, *values: as_tuple(kernel(*values)), function, arguments)


@pytest.mark.parametrize("seed", sweep(SEEDS, SEEDS[:2]))
def test_derivatives_of_a_random_program(seed):
    case, rng = complex_case(seed, extents=(1, 2, 3, 4, 9)), np.random.default_rng(seed)
    function, arguments = defined(case)
    with showing(seed, case):
        check_gradient(function, arguments, rng, order=2 if seed % 4 == 3 else 1)
        check_tangent(function, arguments, rng)
        outputs, pullback = tcdsl.vjp(function, *arguments)
        seeds = [random_like(y, rng) for y in as_tuple(outputs)]
        for ours, theirs in zip(as_tuple(pullback(*seeds)), run(tcdsl.grad(function), *arguments, *seeds), strict=True):
            assert_near(ours, theirs, roundings=100_000)
