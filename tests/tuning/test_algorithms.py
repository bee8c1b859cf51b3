"""Tuning how a convolution uses Winograd's algorithm, on the pretend clock."""

import json
import random

import numpy as np
import pytest
import torch

import tcdsl
from tcdsl.driver.live import retune
from tcdsl.driver.recipe import Recipe
from tcdsl.driver.records import encode_algorithm, write_record
from tcdsl.runtime.store import TUNING
from tcdsl.tuning.recording import recording
from tests.support.recipes import following
from tests.support.sweeps import sweep

pytestmark = pytest.mark.usefixtures("machine")

CONV = """def conv(float(N, C, H, W) X, float(M, C, 3, 3) K) -> (Y) {
  Y(n, m, h, w) +=! X(n, c, h + i, w + j) * K(m, c, i, j)
}"""
FAST = {"precision": "fast"}


def layer(*, batch=1, before=32, after=32, sides=(14, 14)):
    numbers = np.random.default_rng(0)
    return [numbers.standard_normal(shape, np.float32) for shape in [(batch, before, *sides), (after, before, 3, 3)]]


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=1e-4 * float(np.abs(np.asarray(wanted)).max()))


def test_a_tuned_algorithm_is_stored_and_followed_and_a_damaged_one_is_passed_over():
    function, arrays = tcdsl.define(CONV).conv, layer(before=64, after=64, sides=(26, 26))  # Winograd on any CPU
    default = tcdsl.compile(function, *arrays, options=FAST).emit("loops")
    tuned = tcdsl.autotune(function, *arrays, seconds=5, options=FAST)
    (key,) = [entry.name.partition(".")[0] for entry in TUNING.entries()]
    ((name, data),) = json.loads(TUNING.read(key))["plans"].items()
    assert name.startswith("algorithm of Y(") and data["outputs"]
    assert default != tuned.emit("loops") == tcdsl.compile(tcdsl.define(CONV).conv, *arrays, options=FAST).emit("loops")
    with recording() as runs:
        assert_close(function(*arrays, options=FAST), torch.conv2d(*map(torch.from_numpy, arrays)))
    assert [run.call.tuning for run in runs.values()] == [TUNING.read(key)]

    retune(key, write_record({name: {}}, {}))
    assert "Winograd" not in tuned.explain()
    for damaged in (data | {"tile": [99, 8]}, data | {"outputs": None}, [], "direct"):
        retune(key, write_record({name: damaged}, {}))
        assert tuned.emit("loops") == default


@pytest.mark.parametrize("seed", sweep(range(40), quick=[2]))
def test_any_option_gives_the_right_values(seed):
    rng, picked = random.Random(seed), []

    def pick(options):
        picked.append(encode_algorithm(plan := rng.choice(options.plans)))
        return plan

    sides = rng.randint(4, 19), rng.randint(4, 19)
    arrays = layer(batch=rng.randint(1, 3), before=rng.randint(9, 45), after=rng.randint(9, 45), sides=sides)
    function, tensors = tcdsl.define(CONV).conv, [torch.tensor(array, requires_grad=True) for array in arrays]
    wanted = torch.conv2d(*tensors)
    if seed % 3:
        d_Y = torch.randn_like(wanted)
        function, arrays = tcdsl.grad(function, wrt="XK"[seed % 3 - 1]), [*arrays, d_Y.numpy()]
        (wanted,) = torch.autograd.grad(wanted, tensors[seed % 3 - 1], d_Y)
    assert_close(following(function, Recipe(picker=pick))(*arrays, options=FAST), wanted.detach())
    assert picked
