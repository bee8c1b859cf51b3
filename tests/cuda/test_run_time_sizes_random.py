"""Random programs as CUDA, each compiled once with random sizes as run-time ones and run at many sizes.

TCDSL_TEST_GPU_PROGRAMS sets how many, and TCDSL_TEST_SEED the first seed.
"""

import random
from dataclasses import replace

import numpy as np
import pytest

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.driver.recipe import Recipe
from tcdsl.driver.routine import Routine
from tests.support import defs
from tests.support.properties import assert_same, defined, seeds_to_try, showing
from tests.support.random_programs import random_case
from tests.support.random_programs.loops import random_program
from tests.support.random_sizes import (
    declared,
    dynamic_specs,
    other_sizes,
    random_names,
    resized,
    result_of,
    sizes_of,
    starting_values,
)
from tests.support.recipes import following
from tests.support.sweeps import sweep
from tests.support.thresholds import GPU_LOOP_FORMS, TINY_GPU

SEEDS = seeds_to_try("TCDSL_TEST_GPU_PROGRAMS", rounds=2)
RECIPES = [Recipe(), Recipe(TINY_GPU), Recipe(TINY_GPU), Recipe(replace(TINY_GPU, gpu_max_blocks=3))]
CALLS = 8  # of each kernel

pytestmark = pytest.mark.filterwarnings("ignore::tcdsl.check.ExtentWarning")


def assert_right(function, signature, values, out, actual, family):
    """The interpreter's values, or the error of a CPU's kernel with the same run-time sizes."""
    expected = result_of(defs.run, function, *values, target="reference", out=tuple(map(np.copy, out)) or None)
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        assert isinstance(expected, Exception), actual
        on_cpu = tcdsl.Function(Routine(routine_of(function).origin, fixed=signature))
        error = result_of(on_cpu, *values, out=tuple(out) or None)
        assert (type(actual), str(actual)) == (type(error), str(error))
    else:
        assert_same(actual, expected, family)


@pytest.mark.parametrize("seed", sweep(SEEDS, SEEDS[:6]))
def test_one_kernel_serves_every_size(seed, run):
    rng = random.Random(f"gpu sizes {seed}")
    case = random_case(seed, rng.choice(["whole", "whole", "integer", "smooth", "rounded"]))
    plain, arguments = defined(case)
    function = following(plain, rng.choice(RECIPES))
    names, sizes = random_names(rng, function, arguments), sizes_of(function, arguments)
    try:
        signature = declared(function, *dynamic_specs(rng, function, arguments, names))
    except tcdsl.Error:  # for what is wrong at every size
        out = tuple(starting_values(function, sizes, case.family, seed)) or None
        assert isinstance(result_of(defs.run, plain, *arguments, target="reference", out=out), tcdsl.Error)
        return
    for _ in range(CALLS):
        values, out = resized(function, arguments, sizes), starting_values(function, sizes, case.family, seed)
        try:
            actual = result_of(run, function, *values, declared=signature, out=tuple(map(np.copy, out)) or None)
            assert_right(plain, signature, values, out, actual, case.family)
        except Exception as error:
            error.add_note(f"TCDSL_TEST_SEED={seed}\n{case.source}{signature.sizes} at {sizes}")
            raise
        sizes = other_sizes(rng, function, arguments, names)
    assert function.kernel_count <= 1


@pytest.mark.parametrize("seed", sweep(SEEDS, SEEDS[:2]))
def test_one_kernel_serves_every_number_of_turns(seed, run):
    rng = random.Random(f"gpu turns {seed}")
    program = random_program(seed, rng.choice(["whole", "whole", "integer", "smooth"]))
    case = program.case()
    plain, arguments = defined(case)
    function = following(plain, rng.choice([Recipe(), *map(Recipe, GPU_LOOP_FORMS.values())]))
    names, sizes = random_names(rng, function, arguments), sizes_of(function, arguments)
    try:
        signature = declared(function, *dynamic_specs(rng, function, arguments, names))
    except tcdsl.Error:  # for what is wrong at every size
        assert isinstance(result_of(defs.run, plain, *arguments, target="reference"), tcdsl.Error)
        return
    fixed = {name: case.arguments[name] for name in case.arguments if name in sizes and name not in names}
    for _ in range(CALLS // 2):
        values = list((case.arguments | fixed).values())
        with showing(seed, case):
            actual = result_of(run, function, *values, declared=signature)
            assert_right(plain, signature, values, (), actual, case.family)
        case = program.case(program.other_sizes(rng, [name for name in names if name in program.sizes]))
    assert function.kernel_count <= 1
