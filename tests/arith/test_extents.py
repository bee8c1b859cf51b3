"""Formulas in run-time sizes, against Python's integers and against the evaluation of exact sizes."""

import itertools
import operator
import random

import pytest

import tcdsl
from tcdsl.arith.extents import Size, is_at_most, is_nonnegative, least, maximum, minimum, most, symbol
from tcdsl.arith.size_formulas import extents_of, size_conditions
from tcdsl.arith.sizes import check_sizes, shape_of
from tests.support.checking import checked

SYMBOLS = [symbol("N", 0, 128), symbol("M", 1, 5), symbol("shift", 2, 0, least=-50, most=50)]
POINTS = list(itertools.product([0, 1, 2, 7, 64, 1001], [0, 1, 3, 64], [-50, -1, 0, 9]))
OPERATIONS = [(op, op) for op in (operator.add, operator.sub, operator.mul)] + [(minimum, min), (maximum, max)]


def value_at(extent, point):
    return extent.at(lambda each: point[each.number]) if isinstance(extent, Size) else extent


def random_formula(rng, depth):
    """An extent, and its value at each of POINTS."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice([*SYMBOLS, rng.randint(-4, 9)])
        return leaf, [value_at(leaf, point) for point in POINTS]
    (a, xs), (b, ys) = random_formula(rng, depth - 1), random_formula(rng, depth - 1)
    if rng.random() < 0.3:
        ours = theirs = rng.choice([operator.floordiv, operator.mod])
        b, ys = maximum(b, 1), [max(y, 1) for y in ys]
    else:
        ours, theirs = rng.choice(OPERATIONS)
    return ours(a, b), list(map(theirs, xs, ys))


def test_random_formulas_have_their_values_and_only_true_things_are_proved():
    rng, proved = random.Random(0), 0
    for _ in range(400):
        formula, values = random_formula(rng, 3)
        assert [value_at(formula, point) for point in POINTS] == values, formula
        assert least(formula) <= min(values) and max(values) <= most(formula), formula
        assert min(values) >= 0 or not is_nonnegative(formula), formula
        proved += isinstance(formula, Size) and is_nonnegative(formula)
    assert proved > 50


def test_rounding_is_seen_through():
    n = SYMBOLS[0]
    assert is_at_most(n, (n + 3) // 4 * 4) and is_at_most(n // 4 * 4, n)
    assert not is_at_most(n, n // 4 * 4)
    assert most(minimum(n % 7 + n, 8)) == 8


def test_sizes_cannot_be_ordered_by_mistake():
    with pytest.raises(TypeError):
        sorted([SYMBOLS[0], 3])


@pytest.mark.parametrize(
    "dimension",
    [
        "N - M + 1",
        "N / M",
        "M == 0 ? 0 : N % M",
        "N > 2 && M != 1 ? N - 3 : M",
        "abs(N - M) - sign(M)",
        "(N - 9) / 2 + 4",
    ],
)
def test_a_shape_and_its_conditions_are_those_of_exact_sizes(dimension):
    definition = checked(f"def f(float(N) X, float(M) W) -> (float({dimension}) Y) {{ Y(i) = X(i) ?? 0 }}")
    sizes, tensor = {"N": SYMBOLS[0], "M": SYMBOLS[1]}, definition.tensors["Y"]
    for point in POINTS:
        exact = {"N": point[0], "M": point[1]}
        if all(value_at(condition, point) >= 0 for condition in size_conditions(definition, sizes)):
            check_sizes(definition, exact)
            assert (value_at(extents_of(tensor, sizes)[0], point),) == shape_of(tensor, exact)
        else:
            with pytest.raises(tcdsl.ShapeError):
                check_sizes(definition, exact)
