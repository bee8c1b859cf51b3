"""Functions that are lowered by a test's own recipe, as their derivatives and Kernels are too.

f = following(function, Recipe(planner=...))
f(x); tcdsl.grad(f)(x, seed); run_simulated(f, x); tcdsl.compile(f, x, target="cuda").emit("cuda")
"""

from dataclasses import replace

import tcdsl


def following(function, recipe, target="cpu"):
    """A new Function, which shares compiled code with no other."""
    return tcdsl.Function(replace(function._origin, recipe=recipe), target)


def compiled(function, /, *args, recipe, target="cpu", **kwargs):
    return tcdsl.compile(following(function, recipe), *args, target=target, **kwargs)
