"""Random programs under jit, with JAX's own derivatives and vmap, against the reference interpreter.

TCDSL_TEST_PROGRAMS sets how many programs, and TCDSL_TEST_SEED the first seed.
"""

import numpy as np
import pytest

import tcdsl
from tcdsl.api.function import routine_of
from tests.support.against_jax import jax, x64
from tests.support.defs import as_tuple
from tests.support.loop_properties import BatchOfTwo, some_inputs_and_seeds
from tests.support.properties import assert_same, defined, interpret, seeds_to_try, showing
from tests.support.random_programs import loops, random_case

SEEDS = seeds_to_try("TCDSL_TEST_PROGRAMS", rounds=0) or range(10)

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::tcdsl.support.errors.SourceWarning")]
WRITERS = {"plain": random_case, "loops": lambda seed, family: loops.random_program(seed, family).case()}
each_writer = pytest.mark.parametrize("writer", WRITERS)


def expected_of(function, arguments):
    """The interpreter's results, or the class of error of a program that is out of bounds on purpose."""
    if routine_of(function).accumulates:
        pytest.skip("it needs out=")
    return interpret(function, arguments)


@each_writer
@pytest.mark.parametrize("seed", SEEDS)
def test_vjp_matches_the_interpreted_gradient(seed, writer):
    case = WRITERS[writer](seed, "smooth")
    function, arguments = defined(case)
    if isinstance(expected_of(function, arguments), type):
        pytest.skip("the program fails a check")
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
    case, numbers = WRITERS[writer](seed, family), np.random.default_rng(seed)
    function, arguments = defined(case)
    batch = BatchOfTwo(case, function, numbers)
    mapped = jax.jit(jax.vmap(batch.call, batch.axes))
    expected = [expected_of(function, values) for values in (arguments, batch.second_arguments)]
    with showing(seed, case), x64():
        if error := next((x for x in expected if isinstance(x, type)), None):
            with pytest.raises((error, ValueError, jax.errors.JaxRuntimeError)) as raised:
                jax.block_until_ready(mapped(*batch.stacks))
            assert error.__name__ in raised.exconly()
        else:
            results = mapped(*batch.stacks)
            for item, values in enumerate(expected):
                assert_same([np.asarray(y)[item, ...] for y in results], values, case.family)
