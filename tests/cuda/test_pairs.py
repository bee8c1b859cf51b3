"""Blocks of pairs on a GPU: attention and its kin in one pass, with no table in the workspace."""

import random
from dataclasses import replace

import pytest

import tcdsl
from tcdsl import Dynamic, Spec
from tcdsl.driver.recipe import Recipe
from tests.support.attentions import (
    arguments,
    assert_like_reference,
    gradient_of,
    small_blocks,
    spoiled,
    variant,
    with_seed,
)
from tests.support.paths import ROOT
from tests.support.random_sizes import declared
from tests.support.recipes import following
from tests.support.sweeps import sweep

pytestmark = pytest.mark.filterwarnings("ignore::tcdsl.SourceWarning")  # `h / 2` may reach more heads than Q has

VARIANTS = tcdsl.load(ROOT / "benchmarks" / "attention_variants.tc")
BLOCKS = "pairs go in blocks"
DEPTHS = 9, 12  # a shorter sum is written out, and leaves no table


def in_small_blocks(function, rng):
    blocks = ((rng.choice([2, 3, 8, 32]), rng.choice([2, 5, 8, 32])),)
    return following(function, Recipe(replace(small_blocks(rng), gpu_pairs_blocks=blocks)))


def random_case(seed):
    rng = random.Random(seed)
    source = variant(rng)
    function = tcdsl.define(source).f
    return rng, source, function, in_small_blocks(function, rng)


def explained(function, *args, arch="sm_80"):
    return tcdsl.compile(function, *args, target=f"cuda:{arch}").explain()


@pytest.mark.parametrize("seed", sweep(range(60), quick=range(1)))
def test_a_random_variant_on_ordinary_and_spoiled_data(run, seed):
    rng, source, _, function = random_case(seed)
    args = arguments(source, rng, depths=DEPTHS)
    assert "O(b, h, j" in source or BLOCKS in explained(function, *args)
    for given in args, spoiled(args, rng), spoiled(args, rng):
        assert_like_reference(lambda *values: run(function, *values), function, given)


@pytest.mark.parametrize("seed", sweep(range(150, 200), quick=[]))
def test_the_gradient_of_a_random_variant(run, seed):
    rng, source, plain, function = random_case(seed)
    gradient, args = gradient_of(function, source, rng), with_seed(plain, arguments(source, rng, depths=DEPTHS), rng)
    assert_like_reference(lambda *values: run(gradient, *values), gradient, args)


@pytest.mark.parametrize("seed", sweep(range(270, 290), quick=[]))
def test_one_kernel_for_all_lengths(run, seed):
    rng, source, plain, function = random_case(seed)
    function = gradient_of(function, source, rng) if seed % 2 else function

    def at(rows, columns):
        args = arguments(source, random.Random(seed), rows, columns, DEPTHS)
        return with_seed(plain, args, rng) if seed % 2 else args

    sizes = {29: Dynamic(16), 31: Dynamic(16), 59: Dynamic(31)}
    specs = [Spec(tuple(sizes.get(n, n) for n in x.shape), x.dtype.name) for x in at(29, 31)]
    signature = declared(function, *specs)
    for lengths in (1, 1), (0, 3), (3, 0), (7, 19), (21, 4), (17, 17):
        assert_like_reference(lambda *values: run(function, *values, declared=signature), function, at(*lengths))


def specs_of(dtype, depth=64, length=4096, heads=8):
    return [Spec((heads, length, depth), dtype)] * 3


@pytest.mark.parametrize("name", sweep(["alibi", "capped", "windowed"], quick=["capped"]))
def test_attention_and_its_gradient_store_no_table(name):
    function, specs = VARIANTS[name], specs_of("float32") + [Spec((8,), "float32")] * (name == "alibi")
    forward = tcdsl.compile(function, *specs, target="cuda:sm_90")
    assert forward.explain().count(BLOCKS) == 1
    assert "skipping those that a guard rules out" in forward.explain()
    assert forward.workspace_bytes < 1 << 20
    backward = tcdsl.compile(tcdsl.grad(function, wrt=["Q", "K", "V"]), *specs, specs[0], target="cuda:sm_90")
    assert "blocks of 64 j by 64 i" in backward.explain()
    assert backward.workspace_bytes < 3 * 8 * 4096 * 64 * 4
