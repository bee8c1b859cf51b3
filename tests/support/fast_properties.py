"""What holds of random programs under `precision="fast"`: each error is small beside its output's largest element.

check(17, run)      where `run` is as for `tests/support/properties.py`
"""

from dataclasses import replace

import numpy as np
from ml_dtypes import finfo

import tcdsl
from tests.support.properties import defined, float_pairs, interpret, random_outputs, seeds_to_try, showing
from tests.support.random_programs import random_case

SEEDS = seeds_to_try("TCDSL_TEST_PROGRAMS", rounds=2)
BOUNDS = {8: 1e-12, 4: 1e-4, 2: 1e-4}  # by the bytes of an element; half types also round each result


def assert_near_the_largest(actual, expected, case):
    for a, e in float_pairs(actual, expected):
        narrowest = min([e.dtype, *floating_types(case)], key=lambda dtype: dtype.itemsize)
        rounding = 2 * float(finfo(narrowest).eps) if narrowest.itemsize == 2 else 0
        a, e = a.astype(float), e.astype(float)
        # The terms are about 1, so an output of a few elements can be smaller only by chance.
        largest = np.abs(e).max(where=np.isfinite(e), initial=1)
        np.testing.assert_allclose(a, e, rtol=0, atol=(BOUNDS[narrowest.itemsize] + rounding) * largest)


def floating_types(case):
    return [x.dtype for x in case.arguments.values() if isinstance(x, np.ndarray) and x.dtype.kind not in "biu"]


def values_are_near_the_reference(case, run, numbers):
    function, arguments = defined(case)
    initial = random_outputs(function, case, numbers)
    expected = interpret(function, arguments, initial)
    assert_near_the_largest(run(function, arguments, initial), expected, case)


def gradients_are_near_the_reference(case, run, numbers):
    if case.accumulates:  # such a def has no gradient
        case = replace(case, source=case.source.replace(" += ", " +=! "))
    function, arguments = defined(case)
    arguments += random_outputs(function, case, numbers)
    gradient = tcdsl.grad(function)
    assert_near_the_largest(run(gradient, arguments), interpret(gradient, arguments), case)


def with_values_that_are_not_finite(holds):
    """They spoil the outputs that they do in the reference, and no others."""

    def spoilt(case, run, numbers):
        array = case.arguments[name := case.varied[numbers.integers(2)]].copy()
        array.flat[numbers.integers(array.size)] = numbers.choice([np.nan, np.inf, -np.inf])
        holds(replace(case, arguments=case.arguments | {name: array}), run, numbers)

    spoilt.__name__ = f"spoilt_{holds.__name__}"
    return spoilt


TURNS = [
    *[("windows", values_are_near_the_reference)] * 3,
    *[("windows", gradients_are_near_the_reference)] * 2,
    ("windows", with_values_that_are_not_finite(values_are_near_the_reference)),
    ("windows", with_values_that_are_not_finite(gradients_are_near_the_reference)),
    ("whole", values_are_near_the_reference),
    ("smooth", values_are_near_the_reference),
]


def turn_of(seed):
    return TURNS[seed % len(TURNS)]


def title(seed):
    family, holds = turn_of(seed)
    return f"{seed}-{family}-{holds.__name__}"


def check(seed, run, recipe=None):
    family, holds = turn_of(seed)
    case = replace(random_case(seed, family), recipe=recipe)
    with showing(seed, case), tcdsl.options(precision="fast"):
        holds(case, run, np.random.default_rng(seed))
