"""Interval rules against every value of their operands."""

import itertools
import operator

import pytest

from tcdsl.arith.intervals import INTEGERS, narrowed, of_operation

SPANS = list(itertools.combinations_with_replacement([-7, -2, -1, 0, 1, 3, 8], 2))
EXACT = {"+": operator.add, "-": operator.sub, "*": operator.mul, "min": min, "max": max}
DIVISIONS = {"/": operator.floordiv, "%": operator.mod}


def values(span):
    return range(span[0], span[1] + 1)


@pytest.mark.parametrize("op", [*EXACT, *DIVISIONS])
def test_a_result_holds_every_value(op):
    function = (EXACT | DIVISIONS)[op]
    for a, b in itertools.product(SPANS, SPANS):
        low, high = of_operation(op, [a, b], INTEGERS)
        results = [function(x, y) for x in values(a) for y in values(b) if y or op in EXACT]
        assert low <= min(results, default=low) <= max(results, default=high) <= high, (a, b)
        assert op in DIVISIONS or (low, high) == (min(results), max(results))


def test_magnitudes_are_exact():
    for span in SPANS:
        assert of_operation("abs", [span], INTEGERS) == (min(map(abs, values(span))), max(map(abs, values(span))))


@pytest.mark.parametrize("empty", [(1, 0), (0, -1), (5, 0)])
def test_the_divisor_of_an_empty_range_is_never_divided_by(empty):
    assert of_operation("/", [(2, 9), empty], INTEGERS) == (-9, 9)


def test_narrowing_keeps_exactly_the_values_that_pass():
    for span, slope, rest in itertools.product(SPANS, [-3, -1, 1, 2], range(-5, 6)):
        assert list(values(narrowed(span, slope, rest))) == [x for x in values(span) if slope * x + rest >= 0]
