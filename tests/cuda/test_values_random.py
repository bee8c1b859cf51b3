"""The properties of `tests/support/properties.py` as CUDA, for random programs.

TCDSL_TEST_GPU_PROGRAMS sets how many, and TCDSL_TEST_SEED the first seed.
"""

import random

import numpy as np
import pytest

from tcdsl.driver.recipe import Recipe
from tests.support import loop_properties
from tests.support.guard_pages import Placed, random_strides
from tests.support.properties import check, outcome, pullbacks_pass_on_the_seeds, seeds_to_try, title, turn_of
from tests.support.sweeps import sweep
from tests.support.thresholds import GPU_LOOP_FORMS, TINY_GPU

SEEDS = seeds_to_try("TCDSL_TEST_GPU_PROGRAMS", rounds=1)
EVEN_EXTENTS = [1, 2, 3, 4, 4, 8, 8, 12, 16, 20, 32, 64]  # they make room for vectors

pytestmark = pytest.mark.filterwarnings("ignore::tcdsl.support.errors.SourceWarning")


def placing_at_random(seed, run):
    rng, kept = random.Random(seed), []

    def placed(value):
        if not isinstance(value, np.ndarray) or seed % 3:
            return value
        kept.append(Placed(value, random_strides(value.shape, rng), at_end=False))
        return kept[-1].array

    def run_placed(function, arguments, out=()):
        return outcome(lambda: run(function, *map(placed, arguments), out=tuple(map(placed, out)) or None))

    return run_placed


@pytest.mark.parametrize("seed", [n for n in SEEDS if pullbacks_pass_on_the_seeds not in turn_of(n)], ids=title)
def test_a_random_program(seed, run):
    recipe = Recipe(TINY_GPU) if seed % 4 else None
    check(seed, placing_at_random(seed, run), recipe, **({"extents": EVEN_EXTENTS} if seed % 4 > 1 else {}))


@pytest.mark.parametrize("seed", sweep(SEEDS, SEEDS[:19:6]), ids=loop_properties.title)
def test_a_random_program_with_loops(seed, run):
    recipe = random.Random(f"form {seed}").choice([None, *map(Recipe, GPU_LOOP_FORMS.values())])
    loop_properties.check(seed, placing_at_random(seed, run), recipe)
