"""The properties of `tests/support/properties.py` on the CPU, for random programs, layouts and plans.

TCDSL_TEST_PROGRAMS sets how many programs, and TCDSL_TEST_SEED the first seed.
"""

import functools
import random

import numpy as np
import pytest

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.ir.tensor.printer import print_def
from tcdsl.runtime.targets import cpu_target, runs_here
from tests.support import fast_properties, loop_properties
from tests.support.checking import checked
from tests.support.guard_pages import Placed, random_strides
from tests.support.properties import (
    TURNS,
    assert_same,
    check,
    defined,
    interpret,
    random_outputs,
    run_on,
    seeds_to_try,
    title,
    turn_of,
)
from tests.support.random_plans import random_recipe
from tests.support.random_programs import random_case
from tests.support.sweeps import sweep

SEEDS = seeds_to_try("TCDSL_TEST_PROGRAMS", rounds=8)
# Each of these reaches a branch of the compiler that no other quick test does.
RARE = {38, 40, 49, 58, 66, 68, 87, 88, 91, 104, 107, 116, 121, 127, 131, 136, 142, 143, 146, 150, 152, 162, 174}
RARE |= {175, 196, 197, 198, 199, 226, 235, 238, 255, 259, 263, 280, 284, 295}
QUICK = [seed for seed in SEEDS if seed in SEEDS[: len(TURNS)] or seed in RARE]
ONCE_FAILED = [30112]  # a worker tested a mask from outside its parallel loop
LOOP_SEEDS = seeds_to_try("TCDSL_TEST_PROGRAMS", rounds=8)
QUICK_LOOPS = [seed for seed in LOOP_SEEDS if seed in (1, 2, 3, 4, 6, 8, 9, 10, 11, 12, 14, 15, 17, 18)]
TARGETS = ["cpu", "cpu:haswell"] if runs_here(cpu_target("haswell")) else ["cpu"]

pytestmark = pytest.mark.filterwarnings("ignore::tcdsl.support.errors.SourceWarning")


def run_between_guard_pages(target, rng, function, arguments, out=()):
    """Runs twice: with each array just after an inaccessible page, and just before one."""
    arrays = {n: value for n, value in enumerate(arguments) if isinstance(value, np.ndarray)}
    strides = {n: random_strides(array.shape, rng) for n, array in arrays.items()}
    out_strides = [random_strides(array.shape, rng) for array in out]
    results = []
    for at_end in (False, True):
        inputs = {n: Placed(array, strides[n], at_end) for n, array in arrays.items()}
        outputs = [Placed(array, layout, at_end) for array, layout in zip(out, out_strides, strict=True)]
        values = [inputs[n].array if n in inputs else value for n, value in enumerate(arguments)]
        results.append(run_on(target, function, values, tuple(placed.array for placed in outputs) or None))
        assert all(placed.is_untouched() for placed in inputs.values())
        assert all(placed.surroundings_intact() for placed in outputs)
    assert_same(*results, family=None)
    return results[0]


@pytest.mark.parametrize("seed", [*sweep(SEEDS, QUICK), *ONCE_FAILED], ids=title)
def test_a_random_program(seed):
    rng = random.Random(f"back end {seed}")
    target = rng.choice(TARGETS)
    recipe = random_recipe(rng, turn_of(seed)[0])
    check(seed, functools.partial(run_between_guard_pages, target, rng), recipe)


@pytest.mark.parametrize("seed", sweep(LOOP_SEEDS, QUICK_LOOPS), ids=loop_properties.title)
def test_a_random_program_with_loops(seed):
    rng = random.Random(f"back end {seed}")
    target = rng.choice(TARGETS)
    recipe = random_recipe(rng, loop_properties.turn_of(seed)[0])
    loop_properties.check(seed, functools.partial(run_between_guard_pages, target, rng), recipe)


@pytest.mark.parametrize("seed", sweep(fast_properties.SEEDS, fast_properties.SEEDS[:14]), ids=fast_properties.title)
def test_a_random_program_at_fast_precision(seed):
    rng = random.Random(f"back end {seed}")
    target = rng.choice(TARGETS)
    recipe = random_recipe(rng, fast_properties.turn_of(seed)[0])
    fast_properties.check(seed, functools.partial(run_between_guard_pages, target, rng), recipe)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_a_printed_program_parses_back(seed):
    assert_parses_back(random_case(seed), seed)


@pytest.mark.parametrize("seed", sweep(LOOP_SEEDS, LOOP_SEEDS[1:9]))
def test_a_printed_program_with_loops_parses_back(seed):
    assert_parses_back(loop_properties.case_of(seed), seed)


def assert_parses_back(case, seed):
    function, arguments = defined(case)
    text = print_def(routine_of(function).definition)
    assert print_def(checked(text)) == text, case.source
    initial = random_outputs(function, case, np.random.default_rng(seed))
    assert_same(interpret(tcdsl.define(text).f, arguments, initial), interpret(function, arguments, initial), None)
