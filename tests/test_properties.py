"""What holds of every program, checked on random ones.

TCDSL_TEST_PROGRAMS sets how many, and TCDSL_TEST_SEED the first seed.
"""

import os
import random

import numpy as np
import pytest

import tcdsl
from tcdsl.ir.dtypes import dtype_of
from tcdsl.ir.printer import print_def
from tcdsl.runtime.targets import cpu_target, runs_here
from tcdsl.schedule.cpu import kernel as cpu_kernel
from tcdsl.sizes import shape_of
from tests.checking import checked
from tests.eager_passes import make_passes_eager
from tests.guard_pages import Placed, random_strides
from tests.random_plans import random_plan
from tests.random_programs import random_case, random_values

FIRST = int(os.environ.get("TCDSL_TEST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("TCDSL_TEST_PROGRAMS", "200")))
TARGETS = ["cpu", "cpu:haswell"] if runs_here(cpu_target("haswell")) else ["cpu"]
FAULTS = (tcdsl.BoundsError, tcdsl.DivisionError)

pytestmark = pytest.mark.filterwarnings("ignore::tcdsl.check.ExtentWarning")


def run(function, arguments, target, out=None):
    """The outputs as a tuple, or the class of the error."""
    parameters = function._origin.generic.parameters
    varying = [value for value, parameter in zip(arguments, parameters, strict=True) if not parameter.static]
    try:
        results = tcdsl.compile(function, *arguments, target=target)(*varying, out=out)
    except FAULTS as error:
        return type(error)
    return results if isinstance(results, tuple) else (results,)


def random_outputs(function, case, numbers):
    definition = function._origin.generic
    sizes = {}
    for parameter, value in zip(definition.parameters, case.arguments.values(), strict=True):
        names = [parameter.name] if parameter.static else [size.name for size in parameter.shape]
        sizes |= zip(names, [value] if parameter.static else np.shape(value), strict=True)
    tensors = [definition.tensors[name] for name in definition.outputs]
    return [random_values(numbers, shape_of(t, sizes), dtype_of(t.type), case.family) for t in tensors]


def assert_same(actual, expected, case):
    if isinstance(actual, type) or isinstance(expected, type):
        assert actual is expected, case.source
        return
    for a, e in zip(actual, expected, strict=True):
        assert (a.dtype, a.shape) == (e.dtype, e.shape), case.source
        if case.family == "smooth":
            np.testing.assert_allclose(a, e, rtol=1e-9, atol=1e-9, err_msg=case.source)
        elif a.dtype.kind in "biu":
            np.testing.assert_array_equal(a, e, err_msg=case.source)
        else:
            np.testing.assert_array_equal(a.astype(float), e.astype(float), err_msg=case.source)


def choose_back_end(seed, monkeypatch):
    """Seeds take turns at each target, at its own plans and random ones, and at the passes for large arrays."""
    if seed // 4 % 2:
        make_passes_eager(monkeypatch, random.Random(seed))
    if seed // 2 % 2:
        rng = random.Random(seed)
        monkeypatch.setattr(cpu_kernel, "best_plan", lambda nest, _: random_plan(rng, nest))
    return TARGETS[seed % len(TARGETS)]


@pytest.mark.parametrize("seed", SEEDS)
def test_compiled_code_matches_the_reference_and_stays_inside_its_arrays(seed, monkeypatch):
    case, rng = random_case(seed), random.Random(seed)
    function = tcdsl.define(case.source).f
    initial = random_outputs(function, case, np.random.default_rng(seed))
    expected = run(function, case.arguments.values(), "reference", tuple(array.copy() for array in initial))

    target = choose_back_end(seed, monkeypatch)
    arrays = {name: value for name, value in case.arguments.items() if isinstance(value, np.ndarray)}
    strides = {name: random_strides(array.shape, rng) for name, array in arrays.items()}
    out_strides = [random_strides(array.shape, rng) for array in initial]
    for at_end in (False, True):
        inputs = {name: Placed(array, strides[name], at_end) for name, array in arrays.items()}
        outputs = [Placed(array, layout, at_end) for array, layout in zip(initial, out_strides, strict=True)]
        arguments = case.arguments | {name: placed.array for name, placed in inputs.items()}
        actual = run(function, arguments.values(), target, tuple(placed.array for placed in outputs))
        assert_same(actual, expected, case)
        assert all(placed.is_untouched() for placed in inputs.values()), case.source
        assert all(placed.surroundings_intact() for placed in outputs), case.source


@pytest.mark.parametrize("seed", SEEDS)
def test_a_printed_program_parses_back(seed):
    case = random_case(seed)
    function = tcdsl.define(case.source).f
    text = print_def(function._origin.generic)
    assert print_def(checked(text)) == text
    initial = random_outputs(function, case, np.random.default_rng(seed))
    original, reparsed = (
        run(f, case.arguments.values(), "reference", tuple(array.copy() for array in initial))
        for f in (function, tcdsl.define(text).f)
    )
    assert_same(reparsed, original, case)


def slope(loss):
    """The slope at 0, from the longest step that crosses no kink: there, halving the step changes nothing."""
    for step in (1e-4, 1e-5, 1e-6, 1e-7):
        coarse, fine = (np.sum(loss(h) - loss(-h)) / (2 * h) for h in (step, step / 2))
        if abs(coarse - fine) <= 3e-7 * (1 + abs(fine)):
            return fine
    pytest.skip("finite differences do not settle here")


@pytest.mark.parametrize("seed", SEEDS[: -(-len(SEEDS) // 3)])
def test_the_gradient_matches_finite_differences(seed, monkeypatch):
    case, numbers = random_case(seed, "smooth"), np.random.default_rng(seed)
    function = tcdsl.define(case.source).f
    outputs = run(function, case.arguments.values(), "reference")
    floating = [name for name, value in case.arguments.items() if np.asarray(value).dtype.kind == "f"]
    if isinstance(outputs, type) or not floating or not any(y.dtype.kind == "f" for y in outputs):
        pytest.skip("nothing to differentiate")
    seeds = {n: np.asarray(numbers.normal(size=y.shape)) for n, y in enumerate(outputs) if y.dtype.kind == "f"}
    backward = tcdsl.grad(function)
    gradients = run(backward, [*case.arguments.values(), *seeds.values()], choose_back_end(seed, monkeypatch))
    assert isinstance(gradients, tuple), case.source + backward.source
    directions = {name: numbers.normal(size=case.arguments[name].shape) for name in floating}

    def loss(step):
        moved = {name: np.asarray(case.arguments[name] + step * directions[name]) for name in floating}
        results = run(function, (case.arguments | moved).values(), "reference")
        # An empty max is -inf, and stays so.
        return np.concatenate([(seed * results[n])[np.isfinite(outputs[n])] for n, seed in seeds.items()])

    predicted = sum(np.sum(gradient * directions[name]) for name, gradient in zip(floating, gradients, strict=True))
    np.testing.assert_allclose(predicted, slope(loss), rtol=1e-6, atol=1e-6, err_msg=case.source + backward.source)
