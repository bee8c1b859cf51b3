"""Temporaries that dwarf the arguments are computed in panels: memory stays bounded, and values the reference's."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

import tcdsl
from tcdsl.arith.extents import typical
from tcdsl.driver.recipe import Recipe
from tcdsl.support.thresholds import Thresholds
from tests.support.pairwise import FORMS, FORMULAS, bytes_of, form, outputs_of, random_arguments
from tests.support.random_plans import small_random_plan
from tests.support.recipes import following, prepared
from tests.support.sweeps import sweep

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


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]:
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4 * np.abs(theirs).max())


def scratch_bytes(function, inputs):
    """On two threads."""
    kernel = prepared(function, *(tcdsl.Spec(*each) for each in inputs)).lower()
    return typical(kernel.workspace_bytes + 2 * kernel.private_bytes)


@pytest.mark.parametrize(
    "name, kind, seed",
    sweep(
        itertools.product(FORMULAS, FORMS[:3], range(2)),
        [("biased_cross_entropy", "grad", 0), ("batched_chamfer", "grad", 1), ("smoothness", "forward", 1)],
    ),
)
def test_panels_keep_the_values(name, kind, seed):
    rng, stages = random.Random(f"{name}{seed}"), {}
    planner = (lambda nest, _: small_random_plan(rng, nest)) if seed else None
    recipe = Recipe([ROWS, TILES][seed], planner, stages.__setitem__)
    function, inputs = form(name, kind, lambda f: following(f, recipe), N=61, M=47, D=3, B=2)
    arguments = random_arguments(inputs, 47, np.random.default_rng(seed))
    assert_close(function(*arguments), tcdsl.compile(function, *arguments, target="reference")(*arguments))
    assert stages["cut_into_panels"] is not stages["whole"], "no panel was cut"


SET_G = [
    ("attention", 8192, 8192, 64),
    ("cross_entropy", 8192, 50257, 768),
    ("biased_cross_entropy", 8192, 50257, 768),
    ("chamfer", 20_000, 20_000, 3),
    ("gaussian_sum", 100_000, 100_000, 64),
]
SHAPES = [(20_000, 20_001, 64), (1_000_003, 2_000_003, 3), (50, 3_000_000, 8), (3_000_000, 50, 8), (3000, 3001, 2)]


@pytest.mark.parametrize(
    "name, N, M, D, kind",
    sweep(
        [
            (*case, kind)
            for case in [*SET_G, *((name, *shape) for name in FORMULAS for shape in SHAPES)]
            for kind in FORMS
        ],
        [(*case, "grad") for case in SET_G],
    ),
)
def test_scratch_memory_is_at_most_eight_times_the_arguments(name, N, M, D, kind):
    function, inputs = form(name, kind, N=N, M=M, D=D, B=4)
    assert scratch_bytes(function, inputs) <= 8 * max(map(bytes_of, (inputs, outputs_of(function, inputs)))) + 2**25
