"""Binding sizes from shapes, and the errors for those that do not fit."""

import pytest

from tcdsl.arith.sizes import bind_sizes, check_sizes, shape_of, size_names, updated_outputs
from tcdsl.support.errors import LimitError, ShapeError
from tests.support.specialised import checked

CONV = "def f(float(N) X, float(K) W, int s = 1) -> (Y) {\n  Y(i) +=! X(s*i + k) * W(k)\n}"
COPY = "def f(float(N) X, int M) -> (float({}) Y) {{\n  Y(i) = X(0)\n}}"


@pytest.mark.parametrize("n", [3, 4, 8, 9])
@pytest.mark.parametrize("stride", [1, 2, 5])
def test_inferred_shape(n, stride):
    f = checked(CONV)
    sizes = bind_sizes(f, {"X": (n,), "W": (3,)}, {"s": stride})
    assert sizes == {"N": n, "K": 3, "s": stride}
    assert shape_of(f.tensors["Y"], sizes) == (len(range(0, n - 2, stride)),)


def test_names_and_defaults():
    f = checked(CONV)
    assert size_names(f) == ("N", "K")
    assert bind_sizes(f, {"X": (4,), "W": (2,)}, {})["s"] == 1


def test_a_name_binds_where_it_first_stands_alone():
    f = checked("def f(float(2*N + 1) A, float(N) B) -> (Y) { Y(i) = A(2*i) + B(i) where i in 0:N }")
    assert bind_sizes(f, {"A": (7,), "B": (3,)}, {}) == {"N": 3}


def test_zero_is_a_size():
    f = checked(CONV)
    assert shape_of(f.tensors["Y"], bind_sizes(f, {"X": (2,), "W": (3,)}, {})) == (0,)


@pytest.mark.parametrize(
    ("formula", "size"),
    [("(N - 9) / 2 + 3", 0), ("(0 - N) % 3", 2), ("max(N, M) * 2", 14), ("N > 4 ? 1 / (N - 4) : 5", 5)],
)
def test_formulas(formula, size):
    f = checked(COPY.format(formula))
    assert shape_of(f.tensors["Y"], bind_sizes(f, {"X": (4,)}, {"M": 7})) == (size,)


def test_updated_outputs():
    f = checked("def f(float(N) X) -> (A, B, C) { A(i) += X(i)  B(i) +=! X(i)  C(i) = X(i)  C(i) += X(i) }")
    assert updated_outputs(f) == ("A",)


def test_sizes_given_by_hand_are_checked():
    f = checked(CONV)
    check_sizes(f, {"N": 4, "K": 2, "s": 1})
    with pytest.raises(ShapeError, match="K has no value"):
        check_sizes(f, {"N": 4, "s": 1})
    with pytest.raises(ShapeError, match="N is -1"):
        check_sizes(f, {"N": -1, "K": 0, "s": 1})


def test_the_largest_tensor():
    f = checked(COPY.format("M"))
    assert bind_sizes(f, {"X": (1,)}, {"M": 2**60})["M"] == 2**60
    with pytest.raises(LimitError):
        bind_sizes(f, {"X": (1,)}, {"M": 2**60 + 1})


DOT = "def f(float(K) A, float({}) B) -> (S) {{\n  S +=! A(k) * B(k) where k in 0:K\n}}"
ERRORS = {
    "mismatch": (ShapeError, DOT.format("K"), {"A": (1,), "B": (3,)}, {}),
    "formula": (ShapeError, DOT.format("2*K"), {"A": (2,), "B": (3,)}, {}),
    "constant": (ShapeError, DOT.format("4"), {"A": (2,), "B": (3,)}, {}),
    "rank": (ShapeError, DOT.format("K"), {"A": (3,), "B": (3, 1)}, {}),
    "static_mismatch": (
        ShapeError,
        "def f(float(M) X, int M) -> (Y) {\n  Y(i) = X(i)\n}",
        {"X": (3,)},
        {"M": 4},
    ),
    "negative": (ShapeError, CONV, {"X": (2,), "W": (4,)}, {}),
    "zero_stride": (ShapeError, CONV, {"X": (4,), "W": (2,)}, {"s": 0}),
    "negative_divisor": (ShapeError, COPY.format("N / M + 9"), {"X": (4,)}, {"M": -2}),
    "zero_size_divides": (ShapeError, COPY.format("M / N"), {"X": (0,)}, {"M": 2}),
    "starts_above_zero": (
        ShapeError,
        "def f(float(N) X, int p) -> (Y) {\n  Y(i) = X(i - p)\n}",
        {"X": (4,)},
        {"p": 1},
    ),
    "too_large": (LimitError, COPY.format("M * M"), {"X": (1,)}, {"M": 2**31 - 1}),
    "overflow": (LimitError, COPY.format("M * M * M"), {"X": (1,)}, {"M": 2**30}),
}


@pytest.mark.parametrize("name", ERRORS)
def test_messages(name, golden):
    error, source, shapes, statics = ERRORS[name]
    with pytest.raises(error) as raised:
        bind_sizes(checked(source), shapes, statics)
    golden(f"errors/shape_{name}.txt", f"{raised.value}\n")
