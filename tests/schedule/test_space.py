"""Every plan that the tuner can reach, or that a record can smuggle past its checks, gives the right values."""

import copy
import json
import os
import random

import numpy as np
import pytest

import tcdsl
from tcdsl.api.kernel import prepare_call
from tcdsl.driver import pipeline
from tcdsl.driver.recipe import Recipe
from tcdsl.driver.records import decode, encode, nest_name, planner_of, read_record, write_record
from tcdsl.runtime.targets import cpu_target
from tcdsl.schedule.cpu.blocking import best_plan
from tcdsl.support.thresholds import Thresholds
from tests.support.access_patterns import PROGRAM, random_arguments
from tests.support.random_plans import tuned_plan
from tests.support.recipes import following

ROUNDS = int(os.environ.get("TCDSL_TEST_ROUNDS", "1"))
CPU = cpu_target(None)
JUNK = [None, True, -1, 0, 1, 2, 3, 4, 5, 16, 64, 10**30, 1.5, float("nan"), "", "a", "X", [], ["X", "X"], [[]], {}]


def nests_of(function, arguments, thresholds):
    nests = {}

    def note(nest, _):
        nests.setdefault(nest_name(nest), nest)

    call = prepare_call(function, tuple(arguments), {})
    pipeline.lower(call.program, CPU, Recipe(thresholds, note))
    return nests


def vandalised(data, nest, rng):
    data, junk = copy.deepcopy(data), [*JUNK, *nest.extents]
    field = rng.choice(list(data))
    if rng.random() < 0.05:
        del data[field]
    elif isinstance(data[field], dict) and rng.random() < 0.9:
        data[field][rng.choice([*nest.extents, "other"])] = rng.choice([rng.choice(junk), rng.randint(1, 20)])
    elif isinstance(data[field], list) and rng.random() < 0.9:
        items = [*data[field], *rng.choices(["X", "Z", "F", *nest.extents], k=rng.randint(0, 1))]
        data[field] = rng.sample(items, max(0, len(items) - (rng.random() < 0.2)))
    else:
        data[field] = rng.choice(junk)
    return json.loads(json.dumps(data))


def check_under_strange_plans(function, arguments, rng, thresholds):
    arrays = [argument for argument in arguments if isinstance(argument, np.ndarray)]
    expected = tcdsl.compile(function, *arguments, target="reference")(*arrays)
    nests = nests_of(function, arguments, thresholds)
    plans = {}
    for name, nest in nests.items():
        plans[name] = encode(tuned_plan(rng, nest, CPU), nest)
        for _ in range(rng.choice([0, 60])):
            if decode(changed := vandalised(plans[name], nest, rng), nest, CPU):
                plans[name] = changed
    tuned = following(function, Recipe(thresholds, planner_of(read_record(write_record(plans, {})))))
    np.testing.assert_allclose(tuned(*arguments), expected, rtol=1e-5, atol=1e-6, err_msg=json.dumps(plans))
    return nests


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("name", list(PROGRAM))
def test_plans_that_pass_the_checks_keep_the_values(name, seed):
    rng = random.Random(f"{name}{seed}")
    arguments = list(random_arguments(PROGRAM[name], rng, specials=seed % 3 == 2))
    check_under_strange_plans(PROGRAM[name], arguments, rng, Thresholds())


@pytest.mark.parametrize("seed", range(2 * ROUNDS))
def test_nests_in_a_group_keep_the_values(seed):
    function, numbers = PROGRAM.normalised, np.random.default_rng(seed)
    arguments = [numbers.standard_normal((300, 50), np.float32), numbers.standard_normal(50, np.float32)]
    nests = check_under_strange_plans(function, arguments, random.Random(seed), Thresholds(group_cache_bytes=8192))
    assert any(nest.is_grouped for nest in nests.values())


def only_nest(source, *shapes):
    arrays = [np.empty(shape, np.float32) for shape in shapes]
    nests = nests_of(tcdsl.define(source).f, arrays, Thresholds())
    (nest,) = nests.values()
    return nest, CPU, encode(best_plan(nest, CPU), nest)


def test_a_long_sum_must_stay_in_short_blocks():
    nest, cpu, data = only_nest("def f(float(N, M) X) -> (S) { S(m) +=! X(n, m) }", (100_000, 64))
    assert decode(data, nest, cpu)
    assert decode(data | {"blocks": {"n": 256}, "splits": 1}, nest, cpu)
    assert not decode(data | {"blocks": {"n": 50_000}, "splits": 1}, nest, cpu)


def test_scratch_memory_and_registers_are_bounded():
    nest, cpu, data = only_nest(PROGRAM.matmul.source.replace("matmul", "f"), (1024, 1024), (1024, 1024))
    assert decode(data, nest, cpu)
    data |= {"lane": "c", "width": 4, "tile": {"a": 4, "c": 8}, "packed": [], "shared": [], "splits": 1}
    data |= {"blocks": {"a": 16, "b": 16, "c": 16}}
    assert decode(data, nest, cpu)
    assert not decode(data | {"splits": 64}, nest, cpu)
    assert not decode(data | {"blocks": {}, "packed": ["X", "Z"]}, nest, cpu)
    assert not decode(data | {"tile": {"a": 16, "c": 16}}, nest, cpu)
