"""What the tests of panels share, on CPUs and on GPUs: thresholds that cut small tables, and the bound on memory."""

import random
from dataclasses import replace

import numpy as np

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.support.thresholds import Thresholds
from tests.support.pairwise import FORMS, FORMULAS, bytes_of, outputs_of
from tests.support.random_programs.tables import random_tables
from tests.support.recipes import following
from tests.support.sweeps import sweep
from tests.support.thresholds import low_thresholds, with_panels

# Any temporary that is larger than the arguments is cut. In the second, a whole row seldom fits.
ROWS = Thresholds(
    panel_min_units=1,
    panel_min_bytes=0,
    panel_bytes=2000,
    panel_cached_bytes=0,
    carry_max_blocks=3,
    pairs_min_points=1 << 60,
)
TILES = replace(ROWS, panel_units=0, panel_bytes=150)

SET_G = [
    ("attention", 8192, 8192, 64),
    ("cross_entropy", 8192, 50257, 768),
    ("biased_cross_entropy", 8192, 50257, 768),
    ("chamfer", 20_000, 20_000, 3),
    ("gaussian_sum", 100_000, 100_000, 64),
]
SHAPES = [(20_000, 20_001, 64), (1_000_003, 2_000_003, 3), (50, 3_000_000, 8), (3_000_000, 50, 8), (3000, 3001, 2)]
LARGE_CASES = sweep(
    [(*case, kind) for case in [*SET_G, *((name, *shape) for name in FORMULAS for shape in SHAPES)] for kind in FORMS],
    [(*case, "grad") for case in SET_G],
)


def assert_close(found, expected, tolerance=1e-4, note=""):
    for ours, theirs in zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]:
        np.testing.assert_allclose(
            ours, theirs, tolerance, tolerance * np.abs(theirs[np.isfinite(theirs)]).max(), err_msg=note
        )


def bound(function, inputs):
    """For the workspace on two threads. What is saved for a backward pass is no argument, and comes out of it."""
    routine = routine_of(function)
    names = [parameter.name for parameter in routine.definition.parameters], routine.definition.outputs
    sides = [dict(zip(*side, strict=True)) for side in zip(names, (inputs, outputs_of(function, inputs)), strict=True)]
    saved = [bytes_of(side.pop(name) for name in routine.origin.saved if name in side) for side in sides]
    return 8 * max(bytes_of(side.values()) for side in sides) + 2**25 - sum(saved)


def random_case(seed, recipe_of):
    """A random program of tables, or its gradient: its source, the Function, its Specs and its arguments."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    is_square, is_dynamic = rng.random() < 0.3, rng.random() < 0.3
    source = random_tables(rng, is_square)
    thresholds = rng.choice([ROWS, TILES, with_panels(Thresholds()), with_panels(low_thresholds(rng))])
    thresholds = replace(thresholds, panel_group_columns=rng.choice([8, 2048]))
    function = following(tcdsl.define(source).f, recipe_of(rng, thresholds))
    N, D = rng.randint(40, 50), rng.choice([2, 3, 9])
    M = N if is_square else rng.randint(33, 39)
    arguments = [numbers.standard_normal((N, D)), numbers.standard_normal((M, D)), numbers.integers(0, M, N, "i4")]
    if seed % 2:
        arguments.append(
            numbers.standard_normal(tcdsl.compile(function, *arguments, target="reference")(*arguments).shape)
        )
        function = tcdsl.grad(function)
    specs = [tcdsl.Spec((tcdsl.Dynamic(30), *x.shape[1:]), x.dtype) if is_dynamic else x for x in arguments]
    return source, function, specs, arguments
