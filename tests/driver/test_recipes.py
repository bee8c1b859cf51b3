"""A Function that follows a recipe: what it reaches, and that its code is shared with no other."""

import numpy as np
import pytest

import tcdsl
from tcdsl.driver.recipe import Recipe
from tests.support.recipes import compiled, following

SOURCE = "def f(float(N) X) -> (Y) { S +=! X(i) * X(i)\n Y(i) = X(i) / S }"
X = np.array([1, 2], np.float32)


@pytest.fixture
def lowered():
    return []


@pytest.fixture
def recipe(lowered):
    return Recipe(observer=lambda name, result: lowered.append(name))


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_a_kernel_follows_it_though_the_default_code_is_at_hand(target, recipe, lowered):
    f = tcdsl.define(SOURCE).f
    tcdsl.compile(f, X, target=target)
    compiled(f, X, recipe=recipe, target=target)
    assert lowered


def test_its_code_is_neither_kept_on_the_disk_nor_read_from_it(recipe, lowered, cache_folder):
    f = tcdsl.define(SOURCE).f
    before = set(cache_folder.rglob("*"))
    np.testing.assert_allclose(following(f, recipe)(X), [0.2, 0.4])
    assert set(cache_folder.rglob("*")) == before
    f(X)
    assert set(cache_folder.rglob("*")) > before
    lowered.clear()
    following(f, recipe)(X)
    assert lowered


def test_derivatives_follow_it(recipe, lowered):
    f, pullbacks = following(tcdsl.define(SOURCE).f, recipe), []
    for call in (
        lambda: tcdsl.grad(f)(X, X),
        lambda: tcdsl.jvp(f)(X, X),
        lambda: pullbacks.append(tcdsl.vjp(f, X)[1]),
        lambda: pullbacks[0](X),
    ):
        lowered.clear()
        call()
        assert lowered
