"""Random programs under jit, with JAX's own derivatives and vmap, against the reference interpreter.

TCDSL_TEST_PROGRAMS sets how many programs, and TCDSL_TEST_SEED the first seed.
"""

import numpy as np
import pytest

import tcdsl
from tests.support import random_programs
from tests.support.against_jax import jax, x64
from tests.support.defs import as_tuple
from tests.support.loop_properties import some_inputs_and_seeds
from tests.support.properties import assert_same, defined, interpret, seeds_to_try, showing
from tests.support.random_programs import loops

SEEDS = seeds_to_try("TCDSL_TEST_PROGRAMS", rounds=1)

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::tcdsl.support.errors.SourceWarning")]
each_writer = pytest.mark.parametrize("writer", [random_programs, loops], ids=["plain", "loops"])


@each_writer
@pytest.mark.parametrize("seed", SEEDS)
def test_vjp_matches_the_interpreted_gradient(seed, writer):
    case = writer.random_program(seed, "smooth").case()
    function, arguments = defined(case)
    varied, seeds = some_inputs_and_seeds(case, function, np.random.default_rng(seed))

    def call(*inputs):
        results = as_tuple(function(*(case.arguments | dict(zip(varied, inputs, strict=True))).values()))
        return [y for y in results if y.dtype.kind == "f"]

    with showing(seed, case), x64():
        inputs = [np.asarray(case.arguments[name]) for name in varied]
        gradients = jax.jit(lambda *inputs: jax.vjp(call, *inputs)[1](list(seeds)))(*inputs)
        expected = interpret(tcdsl.grad(function, varied), [*arguments, *seeds])
        assert_same(list(map(np.asarray, gradients)), expected, case.family)


@each_writer
@pytest.mark.parametrize("family", ["smooth", "whole"])
@pytest.mark.parametrize("seed", SEEDS)
def test_vmap_matches_a_call_for_each_item(seed, family, writer):
    case, numbers = writer.random_program(seed, family).case(), np.random.default_rng(seed)
    function, arguments = defined(case)
    arrays = [name for name, value in case.arguments.items() if np.ndim(value)]
    if not arrays:
        pytest.skip("nothing to batch")
    names = [name for name in arrays if numbers.random() < 0.5] or arrays[:1]
    other = {name: np.flip(case.arguments[name]).copy() for name in names}
    axes = {name: int(numbers.integers(other[name].ndim + 1)) for name in names}
    batches = [np.stack([case.arguments[name], other[name]], axes[name]) for name in names]

    def call(*items):
        return as_tuple(function(*(case.arguments | dict(zip(names, items, strict=True))).values()))

    with showing(seed, case), x64():
        results = jax.jit(jax.vmap(call, tuple(axes.values())))(*batches)
        for item, values in enumerate([arguments, list((case.arguments | other).values())]):
            assert_same([np.asarray(y)[item, ...] for y in results], interpret(function, values), case.family)
