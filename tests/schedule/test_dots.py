"""Sums of narrow products on dot instructions: their values on every kind of processor, and their code."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest

import tcdsl
from tcdsl import Spec
from tests.support.defs import define, run
from tests.support.guard_pages import Placed, random_strides
from tests.support.narrow_products import random_product
from tests.support.other_cpus import run_under_qemu, stand_in_for_other_cpus
from tests.support.random_plans import random_recipe
from tests.support.recipes import following, prepared
from tests.support.sweeps import sweep
from tests.support.thresholds import low_thresholds

pytestmark = pytest.mark.filterwarnings("ignore::tcdsl.support.errors.SourceWarning")

CPUS = ["haswell", "cascadelake", "neoverse-n1", "haswell", "alderlake", "neoverse-v2", "znver4"]
CPUS += ["skylake-avx512", "x86-64", "arrowlake", "sandybridge"]
FAST = {"precision": "fast"}
FIRST_SEED = int(os.environ.get("TCDSL_TEST_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("TCDSL_TEST_PROGRAMS", "400")))


@pytest.fixture
def any_cpu(monkeypatch):
    stand_in_for_other_cpus(monkeypatch)


def eager_recipe(rng):
    """Any plans, and a dot instruction wherever one fits."""
    return replace(random_recipe(rng, "integer"), thresholds=low_thresholds(rng))


def random_case(seed, cpu):
    rng = random.Random(f"dots {seed}")
    product = random_product(rng, is_float=cpu in ("znver4", "neoverse-v2") and rng.random() < 0.4)
    print(cpu, product.source, [array.shape for array in product.arguments])
    function = define(product.source)
    return (
        rng,
        product,
        following(function, eager_recipe(rng)),
        run(function, *product.arguments, *product.extents.values())[0],
    )


@pytest.mark.parametrize("seed", sweep(SEEDS, SEEDS[:33]))
def test_a_random_product_equals_the_reference(seed, any_cpu):
    cpu = CPUS[seed % len(CPUS)]
    rng, product, function, expected = random_case(seed, cpu)
    strides = [random_strides(array.shape, rng) for array in product.arguments]
    kernel = None
    for at_end in False, True:
        placed = [Placed(array, own, at_end).array for array, own in zip(product.arguments, strides, strict=True)]
        kernel = kernel or tcdsl.compile(function, *placed, **product.extents, target=f"cpu:{cpu}", options=FAST)
        np.testing.assert_array_equal(kernel(*placed), expected)


@pytest.mark.parametrize("seed", sweep(SEEDS[::2], SEEDS[:22:2]))
def test_a_random_product_with_run_time_sizes(seed, any_cpu):
    cpu = CPUS[seed % len(CPUS)]
    rng, product, function, _ = random_case(seed, cpu)

    def sometimes_dynamic(size):
        return tcdsl.Dynamic(rng.choice([size, size + 1, 2 * size])) if rng.random() < 0.6 else size

    specs = [Spec(tuple(map(sometimes_dynamic, array.shape)), array.dtype) for array in product.arguments]
    extents = {name: sometimes_dynamic(extent) for name, extent in product.extents.items()}
    kernel = tcdsl.compile(function, *specs, **extents, target=f"cpu:{cpu}", options=FAST)
    placed = [Placed(x, [stride // x.itemsize for stride in x.strides], True).array for x in product.arguments]
    for less in 0, 1, 2, 3:
        given = {
            name: max(0, n - less) for name, n in product.extents.items() if isinstance(extents[name], tcdsl.Dynamic)
        }
        (expected,) = run(function, *product.arguments, *(product.extents | given).values())
        np.testing.assert_array_equal(kernel(*placed, **given), expected)


@pytest.mark.parametrize("seed", sweep(SEEDS[::4], SEEDS[:32:4]))
def test_a_random_product_under_qemu(seed, tmp_path):
    cpu = ("neoverse-n1", "neoverse-v2")[seed // 4 % 2]
    _, product, function, expected = random_case(seed, cpu)
    with tcdsl.options(**FAST):
        call = prepared(function, *product.arguments, **product.extents, target=f"cpu:{cpu}")
    *_, result = run_under_qemu(tmp_path, call, [*product.arguments, np.ones_like(expected)])
    np.testing.assert_array_equal(result, expected)
