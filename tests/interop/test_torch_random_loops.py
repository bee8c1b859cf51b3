"""Random programs with loops under PyTorch's autograd and vmap, which derive other defs than `tcdsl.grad` does.

TCDSL_TEST_PROGRAMS sets how many programs, and TCDSL_TEST_SEED the first seed.
"""

import numpy as np
import pytest
import torch

import tcdsl
from tests.support.defs import as_tuple
from tests.support.loop_properties import BatchOfTwo, some_inputs_and_seeds
from tests.support.properties import assert_same, defined, interpret, seeds_to_try, showing
from tests.support.random_programs.loops import random_program
from tests.support.sweeps import sweep

SEEDS = seeds_to_try("TCDSL_TEST_PROGRAMS", rounds=1)

pytestmark = pytest.mark.filterwarnings("ignore::tcdsl.support.errors.SourceWarning")


@pytest.mark.parametrize("seed", sweep(SEEDS, SEEDS[1:2]))
def test_backward_matches_the_interpreted_gradient(seed):
    case = random_program(seed, "smooth").case()
    function, arguments = defined(case)
    varied, seeds = some_inputs_and_seeds(case, function, np.random.default_rng(seed))
    given = case.arguments | {name: torch.tensor(case.arguments[name], requires_grad=True) for name in varied}
    with showing(seed, case):
        outputs = [y for y in as_tuple(function(*given.values())) if y.is_floating_point()]
        loss = sum((y * torch.from_numpy(s)).sum() for y, s in zip(outputs, seeds, strict=True))
        inputs = [given[name] for name in varied]
        gradients = torch.autograd.grad(loss + 0 * sum(x.sum() for x in inputs), inputs)
        expected = interpret(tcdsl.grad(function, varied), [*arguments, *seeds])
        assert_same([gradient.numpy() for gradient in gradients], expected, case.family)


@pytest.mark.parametrize("seed", sweep(SEEDS, SEEDS[1:2]))
def test_vmap_matches_a_call_for_each_item(seed):
    case, numbers = random_program(seed, "smooth").case(), np.random.default_rng(seed)
    function, arguments = defined(case)
    batch = BatchOfTwo(case, function, numbers)
    with showing(seed, case):
        results = torch.vmap(batch.call, batch.axes)(*map(torch.from_numpy, batch.stacks))
        for item, values in enumerate([arguments, batch.second_arguments]):
            assert_same([y[item].numpy() for y in results], interpret(function, values), case.family)
