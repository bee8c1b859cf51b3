"""A release's tuning records open whole, and their plans are applied."""

import json
import pickle
import shutil

import numpy as np
import pytest

import tcdsl
from tcdsl.runtime.store import TUNING
from tests.compatibility import releases
from tests.compatibility.make_fixtures import tunable_calls
from tests.compatibility.releases import FOLDER, RELEASES, assert_close, has_haswell

pytestmark = pytest.mark.usefixtures("cache_folder")

_numbers = np.random.default_rng(0)
A, B, SEED = (_numbers.standard_normal(shape, np.float32) for shape in [(12, 10), (10, 8), (12, 8)])


def check(folder, call, expected):
    """The plans of the record in `folder`, once they are seen to serve this call."""
    shutil.copytree(folder, TUNING.folder)
    for path in (TUNING.folder, *TUNING.folder.iterdir()):
        path.chmod(0o700)
    [record] = [json.loads(TUNING.read(path.stem)) for path in folder.iterdir()]
    kernel = tcdsl.compile(*call, target="cpu:haswell")
    tuned = [line for line in kernel.explain().splitlines() if line.endswith("tuned")]
    assert len(tuned) == len(record["plans"]) > 0
    if has_haswell():
        assert_close(kernel(*(argument for argument in call[1:] if not isinstance(argument, int))), expected)
    return tuned


@pytest.mark.parametrize(
    "folder",
    [folder for release in RELEASES for folder in sorted((release / "tuning").iterdir())],
    ids=lambda folder: f"{folder.parents[1].name}-{folder.name}",
)
def test_a_record_that_the_tuner_wrote(folder):
    call = tunable_calls()[folder.name]
    check(folder, call, getattr(releases, folder.name)(*call[1:]))


def test_a_record_with_every_kind_of_choice():
    matmul = tcdsl.define("def matmul(num(N, K) A, num(K, M) B) -> (Y) { Y(i, j) +=! A(i, k) * B(k, j) }").matmul
    [plan] = check(FOLDER / "7721bb8/tuning_format_1", (matmul, A, B), A @ B)
    for choice in "4 lanes along i", "tile i:4 x j:3", "A packed block by block", "(2 shares)":
        assert choice in plan


@pytest.mark.parametrize("is_pickled", [False, True])
def test_a_gradients_record_outlives_the_widening_of_its_temporaries(is_pickled):
    """In that release, the gradient declared `num(N, M) T`."""
    source = "def f(num(N, K) A, num(K, M) B) -> (Y) { T(i, j) +=! A(i, k) * B(k, j)  Y(i, j) = tanh(T(i, j)) }"
    gradient = tcdsl.grad(tcdsl.define(source).f)
    gradient = pickle.loads(pickle.dumps(gradient)) if is_pickled else gradient
    assert "num_float(N, M) T" in gradient.source
    expected = releases.layer_grad(A, B, 1, SEED)[:2]
    before = pickle.dumps(gradient)
    [plan] = check(FOLDER / "7721bb8/tuning_format_1_gradient", (gradient, A, B, SEED), expected)
    assert pickle.dumps(gradient) == before
    assert "8 lanes along k; tile i:6 x k:8" in plan
