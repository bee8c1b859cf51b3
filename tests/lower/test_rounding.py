"""An expression rounds as it is written, and so in one way, wherever it stands."""

import numpy as np
import pytest

import tcdsl

GRID = np.linspace(-1, 1, 201, dtype=np.float32)
# Each is valid for NumPy too, and at many points of the grid its last bit decides on a floor.
EXPRESSIONS = ["x*50 + 50", "50 - 50*x", "x*x*100 - x*25 + x*25 + 1", "(x*10 + 10)*5"]


def define(signature, body):
    return tcdsl.define(f"def f({signature} {{ {body} }}").f


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_has_numpys_bits_in_every_place(expression, run):
    function = define(
        "float(N) X, float(C) T) -> (Value, Looked, Padded, Guarded, Chosen, float(C) Counts, Top, Rest)",
        "".join(
            f"{statement} where x = X(i), p = {expression}, cell = int(floor(p)){guard}\n"
            for statement, guard in [
                ("Value(i) = p", ""),
                ("Looked(i) = T(cell)", ""),
                ("Padded(i) = T(cell + 1000) ?? (p)", ""),
                ("Guarded(i) +=! T(c)", ", if c <= p && p < c + 1"),
                ("Chosen(i) = p == floor(p) ? 1 : 0", ""),
                ("Counts(cell) +=! 1", ""),
                ("Top(i) max=! k < 1 ? p : -inf", ", k in 0:3"),
                ("Rest(i) = p - floor(p)", ""),
            ]
        ),
    )
    p, table = eval(expression, {"x": GRID}), np.arange(103, dtype=np.float32)
    cell = np.floor(p)
    expected = p, cell, p, cell, p == cell, np.bincount(cell.astype(int), minlength=103), p, p - cell
    for found, wanted in zip(run(function, GRID, table), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_interpolation_gives_each_cell_its_share(run):
    function = define(
        "float(N) X, float(C) T) -> (Y)",
        "Y(i) = T(lo)*(1 - w) + T(lo + 1)*w where p = X(i)*50 + 50, lo = int(floor(p)), w = p - floor(p)",
    )
    d_T = run(tcdsl.grad(function, wrt="T"), GRID, np.zeros(102, np.float32), np.ones(201, np.float32))
    np.testing.assert_allclose(d_T, [1.5, *[2] * 99, 1.5, 0], atol=1e-4)


@pytest.mark.parametrize(
    "term",
    [
        "(k < 20 ? A(i, k) * S(i) : Z(i, k)) + C(k)",
        "C(k) - (k >= 20 ? Z(i, k) : A(i, k) * S(i))",
        "(k < 20 ? pow(abs(A(i, k)), k < 20 ? 3 : 1.5) : Z(i, k)) + C(k)",
        "(A(i, k - 20) ?? (Z(i, k) * S(i))) + C(k)",
    ],
)
def test_each_maximum_passes_on_its_seed(term, run):
    function = define("float(N, K) A, float(N) S, float(N, K) Z, float(K) C) -> (Y)", f"Y(i) max=! {term}")
    random = np.random.default_rng(0)
    A, S, Z, C, seed = (random.standard_normal(shape, np.float32) for shape in [(200, 40), 200, (200, 40), 40, 200])
    tangent = run(tcdsl.jvp(function, wrt="C"), A, S, Z, C, np.ones(40, np.float32))
    np.testing.assert_array_equal(tangent, 1)
    d_A, _, d_Z, d_C = run(tcdsl.grad(function), A, S, Z, C, seed)
    assert ((d_A != 0).sum(1) + (d_Z != 0).sum(1) == 1).all()
    np.testing.assert_allclose(d_C.sum(), seed.sum(), atol=1e-4)


def test_a_product_less_its_own_maximum_is_zero(run):
    function = define("float(N) X, float s) -> (Y)", "top max=! X(i) * s   total +=! exp(X(i) * s - top)   Y = total")
    assert run(function, np.float32([1.1e6, 3.3e6, 2.2e6]), 1234567.9) == 1


@pytest.mark.parametrize("target", ["cpu:haswell", "cpu:neoverse-n1", "cuda:sm_80"])
@pytest.mark.parametrize(
    ("body", "is_fused"),
    [
        ("Y(i) max=! A(i, k) * B(k) + B(k) where if A(i, k) * 2 - 1 > 0", False),
        ("Y(int(A(i, 0) * 3 + 1) % N) +=! A(i, 1) * A(i, 2) - 1", False),
        ("Y(i) +=! A(i, k) * B(k) + 1", False),
        ("Y(i) +=! A(i, k) * B(k)", True),
        ("Y(i) +=! A(i, k) * B(k) - A(i, k) * A(i, k)", True),
    ],
)
def test_only_the_step_of_a_sum_is_fused(body, is_fused, target):
    function = define("float(N, K) A, float(K) B) -> (float(N) Y)", body)
    kernel = tcdsl.compile(function, tcdsl.Spec((50, 70), "float32"), tcdsl.Spec((70,), "float32"), target=target)
    assert ("muladd" in kernel.emit("loops")) == is_fused
