"""Random programs and their gradients as CUDA, against the reference interpreter.

TCDSL_TEST_GPU_PROGRAMS sets how many, and TCDSL_TEST_SEED the first seed.
"""

import os
import random

import numpy as np
import pytest

import tcdsl
from tcdsl.schedule.target import Gpu
from tests.guard_pages import Placed, random_strides
from tests.random_programs import random_case
from tests.test_properties import FAULTS, assert_same, random_outputs
from tests.test_properties import run as run_on

FIRST = int(os.environ.get("TCDSL_TEST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("TCDSL_TEST_GPU_PROGRAMS", "40")))

pytestmark = pytest.mark.filterwarnings("ignore::tcdsl.check.ExtentWarning")


def outcome(run, function, arguments, out=None):
    try:
        results = run(function, *arguments, out=out)
    except FAULTS as error:
        return type(error)
    return results if isinstance(results, tuple) else (results,)


def vary_schedules(seed, monkeypatch):
    """On a tiny GPU, small shapes get the tiles and groups of large ones. Even extents make room for vectors."""
    if seed % 4:
        monkeypatch.setattr(Gpu, "threads", 4)
        monkeypatch.setattr("tcdsl.passes.block_groups._LEAST_POINTS", 4)
        monkeypatch.setattr("tcdsl.passes.block_groups._LINE_BYTES", 4)
        monkeypatch.setattr("tcdsl.schedule.gpu.nests._PEELED_MULTIPLE", 2)
    if seed % 4 > 1:
        monkeypatch.setattr("tests.random_programs.EXTENTS", [1, 2, 3, 4, 4, 8, 8, 12, 16, 20, 32, 64])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_matches_the_reference(seed, run, monkeypatch):
    vary_schedules(seed, monkeypatch)
    case, rng = random_case(seed), random.Random(seed)
    function = tcdsl.define(case.source).f
    initial = random_outputs(function, case, np.random.default_rng(seed))
    expected = run_on(function, case.arguments.values(), "reference", tuple(array.copy() for array in initial))

    def placed(value):
        if not isinstance(value, np.ndarray) or seed % 3:
            return value
        kept.append(Placed(value, random_strides(value.shape, rng), at_end=False))
        return kept[-1].array

    kept = []
    actual = outcome(run, function, [placed(value) for value in case.arguments.values()], tuple(map(placed, initial)))
    assert_same(actual, expected, case)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_a_random_gradient_matches_the_reference(seed, run, monkeypatch):
    vary_schedules(seed, monkeypatch)
    case = random_case(seed, "smooth")
    function = tcdsl.define(case.source).f
    seeds = [y for y in random_outputs(function, case, np.random.default_rng(seed)) if y.dtype.kind == "f"]
    if not seeds or not any(np.asarray(x).dtype.kind == "f" for x in case.arguments.values()):
        pytest.skip("nothing to differentiate")
    backward, arguments = tcdsl.grad(function), [*case.arguments.values(), *seeds]
    assert_same(outcome(run, backward, arguments), run_on(backward, arguments, "reference"), case)
