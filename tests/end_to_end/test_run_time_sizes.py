"""Random programs, compiled once with random sizes as run-time ones, and run at many sizes between guard pages.

TCDSL_TEST_PROGRAMS sets how many programs, and TCDSL_TEST_SEED the first seed.
"""

import functools
import random

import numpy as np
import pytest

import tcdsl
from tcdsl.runtime.targets import cpu_target, runs_here
from tests.support import fast_properties, loop_properties
from tests.support.defs import as_tuple, run
from tests.support.guard_pages import Placed, random_strides
from tests.support.properties import TURNS, assert_same, check, defined, outcome, seeds_to_try, showing, title, turn_of
from tests.support.random_plans import random_recipe
from tests.support.random_programs import random_case
from tests.support.random_programs.loops import random_program
from tests.support.random_sizes import (
    dynamic_kernel,
    other_sizes,
    random_names,
    resized,
    result_of,
    sizes_of,
    starting_values,
    taken_by,
)
from tests.support.recipes import following
from tests.support.sweeps import sweep

SEEDS = seeds_to_try("TCDSL_TEST_PROGRAMS", rounds=4)
TARGETS = ["cpu", "cpu:haswell"] if runs_here(cpu_target("haswell")) else ["cpu"]
CALLS = 8  # of each kernel

pytestmark = pytest.mark.filterwarnings("ignore::tcdsl.support.errors.SourceWarning")


def call_between_guard_pages(kernel, arguments, out, at_end):
    def placed(array):
        return Placed(array, [stride // array.itemsize for stride in np.empty_like(array, order="C").strides], at_end)

    inputs = {n: placed(value) for n, value in enumerate(arguments) if isinstance(value, np.ndarray)}
    outputs = [placed(array) for array in out]
    values = [inputs[n].array if n in inputs else value for n, value in enumerate(arguments)]
    try:
        return as_tuple(kernel(*values, out=tuple(y.array for y in outputs) or None))
    finally:
        assert all(x.is_untouched() for x in inputs.values())
        assert all(y.surroundings_intact() for y in outputs)


def run_with_random_sizes(rng, function, arguments, out=()):
    def call():
        names = random_names(rng, function, arguments)
        kernel = dynamic_kernel(rng, function, arguments, names, rng.choice(TARGETS))
        return call_between_guard_pages(kernel, taken_by(function, arguments, names), out, rng.random() < 0.5)

    return outcome(call)


@pytest.mark.parametrize("seed", sweep(SEEDS, SEEDS[1 : len(TURNS) : 2]), ids=title)
def test_each_property_holds_at_other_sizes_than_the_typical_ones(seed):
    rng = random.Random(f"typical {seed}")
    check(seed, functools.partial(run_with_random_sizes, rng), random_recipe(rng, turn_of(seed)[0]))


@pytest.mark.parametrize("seed", sweep(SEEDS, SEEDS[1:3]), ids=loop_properties.title)
def test_each_property_of_loops_holds_at_other_sizes_than_the_typical_ones(seed):
    rng = random.Random(f"typical {seed}")
    recipe = random_recipe(rng, loop_properties.turn_of(seed)[0])
    loop_properties.check(seed, functools.partial(run_with_random_sizes, rng), recipe)


@pytest.mark.parametrize("seed", sweep(fast_properties.SEEDS, fast_properties.SEEDS[1:6:2]), ids=fast_properties.title)
def test_fast_precision_holds_at_other_sizes_than_the_typical_ones(seed):
    rng = random.Random(f"typical {seed}")
    recipe = random_recipe(rng, fast_properties.turn_of(seed)[0])
    fast_properties.check(seed, functools.partial(run_with_random_sizes, rng), recipe)


def assert_same_as_exact(function, values, out, actual, family):
    """The interpreter's values, or the error that a kernel for the exact sizes gives."""
    expected = result_of(run, function, *values, target="reference", out=tuple(map(np.copy, out)) or None)
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        assert isinstance(expected, Exception), actual
        exact = result_of(run, function, *values, target="cpu", out=tuple(out) or None)
        assert (type(actual), str(actual)) == (type(exact), str(exact)), f"{actual}\n{exact}"
    else:
        assert_same(actual, expected, family)


@pytest.mark.parametrize("seed", sweep(SEEDS, [*SEEDS[:10], *SEEDS[11:24]]))  # the one between is slow
def test_one_kernel_serves_every_size(seed):
    rng = random.Random(f"sizes {seed}")
    case = random_case(seed, rng.choice(["whole", "whole", "integer", "smooth", "rounded"]))
    plain, arguments = defined(case)
    function = following(plain, random_recipe(rng, case.family))
    names, sizes = random_names(rng, function, arguments), sizes_of(function, arguments)
    try:
        kernel = dynamic_kernel(rng, function, arguments, names, rng.choice(TARGETS))
    except tcdsl.Error:  # for what is wrong at every size
        out = tuple(starting_values(function, sizes, case.family, seed)) or None
        assert isinstance(result_of(run, plain, *arguments, target="reference", out=out), tcdsl.Error), case.source
        return
    for number in range(CALLS):
        values, out = resized(function, arguments, sizes), starting_values(function, sizes, case.family, seed)
        try:
            actual = result_of(call_between_guard_pages, kernel, taken_by(function, values, names), out, number % 2)
            assert_same_as_exact(plain, values, out, actual, case.family)
        except Exception as error:
            error.add_note(f"TCDSL_TEST_SEED={seed}\n{case.source}{kernel} at {sizes}")
            raise
        sizes = other_sizes(rng, function, arguments, names)
    assert function.kernel_count == 1


@pytest.mark.parametrize("seed", sweep(SEEDS, SEEDS[1:3]))
def test_one_kernel_serves_every_number_of_turns(seed):
    rng = random.Random(f"turns {seed}")
    program = random_program(seed, rng.choice(["whole", "whole", "integer", "smooth"]))
    case = program.case()
    plain, arguments = defined(case)
    function = following(plain, random_recipe(rng, case.family))
    names, sizes = random_names(rng, function, arguments), sizes_of(function, arguments)
    try:
        kernel = dynamic_kernel(rng, function, arguments, names, rng.choice(TARGETS))
    except tcdsl.Error:  # for what is wrong at every size
        assert isinstance(result_of(run, plain, *arguments, target="reference"), tcdsl.Error), case.source
        return
    fixed = {name: case.arguments[name] for name in case.arguments if name in sizes and name not in names}
    for number in range(CALLS // 2):
        with showing(seed, case):
            values = list((case.arguments | fixed).values())
            actual = result_of(call_between_guard_pages, kernel, taken_by(function, values, names), (), number % 2)
            assert_same_as_exact(plain, values, (), actual, case.family)
        case = program.case(program.other_sizes(rng, [name for name in names if name in program.sizes]))
    assert function.kernel_count == 1


@pytest.mark.parametrize("seed", sweep(SEEDS, SEEDS[:8]))
def test_sizes_that_change_unasked_in_any_layout(seed):
    """Each array keeps its order of axes, its reversals and its gaps, so strides change with the sizes."""
    rng = random.Random(f"unasked {seed}")
    case = random_case(seed, rng.choice(["whole", "integer", "smooth"]))
    plain, arguments = defined(case)
    function = following(plain, random_recipe(rng, case.family))
    names, sizes = random_names(rng, function, arguments), sizes_of(function, arguments)
    for number in range(CALLS // 2):
        values, out = resized(function, arguments, sizes), starting_values(function, sizes, case.family, seed)
        layouts = random.Random(seed)
        placed = [Placed(x, random_strides(x.shape, layouts), number % 2) if np.ndim(x) else x for x in values]
        expected = result_of(run, plain, *values, target="reference", out=tuple(map(np.copy, out)) or None)
        actual = result_of(function, *(getattr(x, "array", x) for x in placed), out=tuple(out) or None)
        if isinstance(expected, Exception) or isinstance(actual, Exception):
            assert isinstance(expected, Exception) and isinstance(actual, Exception), f"{case.source}{sizes}"
        else:
            assert_same(actual, expected, case.family)
        sizes = other_sizes(rng, function, arguments, names)
