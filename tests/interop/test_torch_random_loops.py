"""Random programs with loops under PyTorch's autograd and vmap, which derive other defs than `tcdsl.grad` does.

TCDSL_TEST_PROGRAMS sets how many programs, and TCDSL_TEST_SEED the first seed.
"""

import numpy as np
import pytest
import torch

import tcdsl
from tests.support.defs import as_tuple
from tests.support.loop_properties import some_inputs_and_seeds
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
    """Offsets and positions are batched too. The second item has each array's elements in the opposite order."""
    case, numbers = random_program(seed, "smooth").case(), np.random.default_rng(seed)
    function, arguments = defined(case)
    arrays = [name for name, value in case.arguments.items() if np.ndim(value)]
    if not arrays:
        pytest.skip("nothing to batch")
    names = [name for name in arrays if numbers.random() < 0.5] or arrays[:1]
    other = {name: np.flip(case.arguments[name]).copy() for name in names}
    axes = {name: int(numbers.integers(other[name].ndim + 1)) for name in names}
    batches = [torch.from_numpy(np.stack([case.arguments[name], other[name]], axes[name])) for name in names]

    def call(*items):
        return as_tuple(function(*(case.arguments | dict(zip(names, items, strict=True))).values()))

    with showing(seed, case):
        results = torch.vmap(call, tuple(axes.values()))(*batches)
        for item, values in enumerate([arguments, list((case.arguments | other).values())]):
            assert_same([y[item].numpy() for y in results], interpret(function, values), case.family)
