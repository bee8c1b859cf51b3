"""What holds of every program, as checks of a back end on random ones.

check(17, run)      where run(function, arguments, out=None) gives the outputs as a tuple, or the class of an error

A seed picks a family of programs and a property from `TURNS`, and then the program.
"""

import contextlib
import os
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import finfo

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.arith.sizes import shape_of
from tcdsl.ir.dtypes import dtype_of
from tests.support import defs
from tests.support.defs import as_tuple
from tests.support.random_programs import random_case
from tests.support.random_programs.program import random_values
from tests.support.random_sizes import sizes_of
from tests.support.recipes import following

FAULTS = (tcdsl.BoundsError, tcdsl.DivisionError)
MEAN_VARIED = 4  # inputs to differentiate by, as the time to compile grows with each
TOLERANCES = {  # the other families are exact
    "smooth": {"rtol": 1e-9, "atol": 1e-9},
    "single": {"rtol": 1e-4, "atol": 1e-4},
    "extreme": {"rtol": 1e-4},
    "scatter": {"rtol": 1e-5},
    "gather": {"rtol": 1e-5},
}


def outcome(call):
    try:
        return as_tuple(call())
    except FAULTS as error:
        return type(error)


def run_on(target, function, arguments, out=None):
    return outcome(lambda: defs.run(function, *arguments, target=target, out=out))


def interpret(function, arguments, out=None):
    return run_on("reference", function, arguments, out and tuple(array.copy() for array in out))


def defined(case):
    function = tcdsl.define(case.source).f
    return following(function, case.recipe) if case.recipe else function, list(case.arguments.values())


def random_outputs(function, case, numbers):
    definition, sizes = routine_of(function).definition, sizes_of(function, case.arguments.values())
    tensors = [definition.tensors[name] for name in definition.outputs]
    return tuple(random_values(numbers, shape_of(t, sizes), dtype_of(t.type), case.family) for t in tensors)


def float_pairs(actual, expected):
    """The floating results side by side, once the errors, types, shapes and other results are found to be the same."""
    if isinstance(actual, type) or isinstance(expected, type):
        assert actual is expected, f"got {actual}, expected {expected}"
        return
    for a, e in zip(actual, expected, strict=True):
        assert (a.dtype, a.shape) == (e.dtype, e.shape)
        if a.dtype.kind in "biu":
            np.testing.assert_array_equal(a, e)
        else:
            yield a, e


def assert_same(actual, expected, family):
    for a, e in float_pairs(actual, expected):
        np.testing.assert_allclose(a.astype(float), e.astype(float), **TOLERANCES.get(family, {"rtol": 0}))


def inner(left, right):
    return sum(np.sum(a.astype(float) * b.astype(float)) for a, b in zip(left, right, strict=True))


def values_match_the_reference(case, run, numbers):
    function, arguments = defined(case)
    initial = random_outputs(function, case, numbers)
    expected = interpret(function, arguments, initial)
    assert_same(run(function, arguments, initial), expected, case.family)


def each_element_gets_the_seeds_of_its_readers(case, run, numbers):
    """For a gather, which shows what it reads when the elements are numbered from 1."""
    function, arguments = defined(case)
    table, (seeds,) = case.arguments["X0"], random_outputs(function, case, numbers)
    numbered = np.arange(1, table.size + 1, dtype=table.dtype).reshape(table.shape)
    (read,) = interpret(function, list((case.arguments | {"X0": numbered}).values()))
    totals = np.bincount(read.astype(int).ravel(), seeds.ravel(), table.size + 1)[1:]
    gradients = run(tcdsl.grad(function, case.varied), [*arguments, seeds])
    assert_same(gradients, [totals.astype(table.dtype).reshape(table.shape)], case.family)


def slope(loss):
    """The slope at 0, from the longest step that crosses no kink: there, halving the step changes nothing."""
    for step in (1e-4, 1e-5, 1e-6, 1e-7):
        coarse, fine = (np.sum(loss(h) - loss(-h)) / (2 * h) for h in (step, step / 2))
        if abs(coarse - fine) <= 3e-7 * (1 + abs(fine)):
            return fine
    pytest.skip("finite differences do not settle here")


def check_slope(case, numbers, predict):
    """`predict(function, arguments, directions, seeds)` is the slope of <f(x), seeds> along the directions."""
    varied = [name for name in case.varied if numbers.random() * len(case.varied) < MEAN_VARIED]
    function, arguments = defined(case)
    outputs = interpret(function, arguments)
    if isinstance(outputs, type) or not varied or not any(y.dtype.kind == "f" for y in outputs):
        pytest.skip("nothing to differentiate")
    # An empty max is -inf, and stays so.
    reached = {n: np.isfinite(y) for n, y in enumerate(outputs) if y.dtype.kind == "f"}
    seeds = {n: np.asarray(numbers.normal(size=where.shape)) for n, where in reached.items()}
    directions = {name: np.asarray(numbers.normal(size=case.arguments[name].shape)) for name in varied}

    def loss(step):
        moved = {name: np.asarray(case.arguments[name] + step * directions[name]) for name in varied}
        results = interpret(function, list((case.arguments | moved).values()))
        return np.concatenate([(seed * results[n])[reached[n]] for n, seed in seeds.items()])

    predicted = predict(function, arguments, directions, list(seeds.values()))
    np.testing.assert_allclose(predicted, slope(loss), rtol=1e-6, atol=1e-6)


def gradients_match_finite_differences(case, run, numbers):
    def predict(function, arguments, directions, seeds):
        return inner(run(tcdsl.grad(function, list(directions)), [*arguments, *seeds]), directions.values())

    check_slope(case, numbers, predict)


def tangents_match_finite_differences(case, run, numbers):
    def predict(function, arguments, directions, seeds):
        return inner(run(tcdsl.jvp(function, list(directions)), [*arguments, *directions.values()]), seeds)

    check_slope(case, numbers, predict)


def rounding_of(case):
    """A bound on the error of one value, which is 0 for whole numbers."""
    halves = [float(finfo(name).eps) for name in ("float16", "bfloat16") if name in case.source]
    return 0 if case.family == "linear" else case.magnitude * (1e-5 + max(halves, default=0))


def finite(y):
    """An empty max is -inf, and has no derivative."""
    return np.where(np.isinf(y.astype(float)), 0, y.astype(float))


def check_seeds_passed_on(case, outputs, seeds, gradients):
    """If f(c*x) = c*f(x), then <f(x), s> = <x, grad(s)>: no term is misplaced, and no max loses any of its seed."""
    forward = inner(map(finite, outputs), seeds)
    backward = inner(map(case.arguments.get, case.varied), map(gradients.get, case.varied))
    np.testing.assert_allclose(backward, forward, rtol=0, atol=rounding_of(case) * inner(seeds, seeds) ** 0.5)
    if case.shift:
        expected = np.where(np.isinf(outputs[-1].astype(float)), 0, seeds[-1].astype(float))
        tolerance = 1e-4 + rounding_of(case) / case.magnitude
        np.testing.assert_allclose(gradients[case.shift].astype(float), expected, rtol=tolerance)


def gradients_pass_on_the_seeds(case, run, numbers):
    function, arguments = defined(case)
    seeds = random_outputs(function, case, numbers)
    gradients = run(tcdsl.grad(function, case.varied), [*arguments, *seeds])
    check_seeds_passed_on(case, run(function, arguments), seeds, dict(zip(case.varied, gradients, strict=True)))


def pullbacks_pass_on_the_seeds(case, _, numbers):
    """Here one kernel finds the extremes and another their terms. It is for the default target only."""
    function, arguments = defined(case)
    seeds = random_outputs(function, case, numbers)
    outputs, pullback = tcdsl.vjp(function, *arguments)
    floating = [name for name, value in case.arguments.items() if np.asarray(value).dtype.kind not in "biu"]
    gradients = dict(zip(floating, as_tuple(pullback(*seeds)), strict=True))
    check_seeds_passed_on(case, as_tuple(outputs), seeds, gradients)


def tangents_along_the_inputs_are_the_values(case, run, numbers):
    """The forward form of the same identity."""
    function, arguments = defined(case)
    tangents = run(tcdsl.jvp(function, case.varied), [*arguments, *map(case.arguments.get, case.varied)])
    for tangent, y in zip(tangents, run(function, arguments), strict=True):
        np.testing.assert_allclose(tangent.astype(float), finite(y), rtol=0, atol=rounding_of(case))


TURNS = [
    *[("whole", values_match_the_reference)] * 11,
    *[("integer", values_match_the_reference)] * 5,
    *[("smooth", values_match_the_reference)] * 2,
    *[("smooth", gradients_match_finite_differences)] * 4,
    *[("smooth", tangents_match_finite_differences)] * 1,
    *[("rounded", values_match_the_reference)] * 2,
    *[("linear", gradients_pass_on_the_seeds)] * 2,
    *[("linear", tangents_along_the_inputs_are_the_values)] * 1,
    *[("peaks", gradients_pass_on_the_seeds)] * 3,
    *[("peaks", pullbacks_pass_on_the_seeds)] * 1,
    *[("peaks", tangents_along_the_inputs_are_the_values)] * 1,
    *[("extreme", values_match_the_reference)] * 2,
    *[("scatter", values_match_the_reference)] * 1,
    *[("gather", each_element_gets_the_seeds_of_its_readers)] * 1,
]


def turn_of(seed):
    return TURNS[seed % len(TURNS)]


def seeds_to_try(variable, rounds):
    """As many as the environment variable says, or else `rounds` for each turn."""
    first = int(os.environ.get("TCDSL_TEST_SEED", "0"))
    return range(first, first + int(os.environ.get(variable, rounds * len(TURNS))))


def title(seed):
    family, holds = turn_of(seed)
    return f"{seed}-{family}-{holds.__name__}"


@contextlib.contextmanager
def showing(seed, case):
    """Adds the program to any error."""
    try:
        yield
    except Exception as error:
        sizes = {
            name: np.shape(value) if isinstance(value, np.ndarray) else value for name, value in case.arguments.items()
        }
        error.add_note(f"TCDSL_TEST_SEED={seed}\n{case.source}{sizes}")
        raise


def check(seed, run, recipe=None, **options):
    family, holds = turn_of(seed)
    case = replace(random_case(seed, family, **options), recipe=recipe)
    with showing(seed, case):
        holds(case, run, np.random.default_rng(seed))
