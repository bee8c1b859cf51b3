"""Functions that are lowered by a test's own recipe, as their derivatives and Kernels are too.

f = following(function, Recipe(planner=...))
f(x); tcdsl.grad(f)(x, seed); run_simulated(f, x); tcdsl.compile(f, x, target="cuda").emit("cuda")
"""

from dataclasses import replace

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.api.kernel import prepare_call
from tcdsl.driver.routine import Routine


def following(function, recipe, target="cpu"):
    """A new Function, which shares compiled code with no other."""
    return tcdsl.Function(Routine(replace(routine_of(function).origin, recipe=recipe), target))


def compiled(function, /, *args, recipe, target="cpu", **kwargs):
    return tcdsl.compile(following(function, recipe), *args, target=target, **kwargs)


def prepared(function, /, *args, target="cpu", **kwargs):
    """The prepared call that `tcdsl.compile` would build."""
    return prepare_call(function, args, kwargs, target)
