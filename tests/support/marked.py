"""Fast kernels that give themselves away: each of their statements has twice its value.

monkeypatch.setattr(pipeline, "lower", marking(pipeline.lower))
precision_of(f(x), np.sin(x))   ->  "strict" or "fast"

So a test can tell which kernel ran from its results, with a def that compiles in no time.
"""

from dataclasses import replace

import numpy as np

import tcdsl
from tcdsl.ir.concrete.program import expand
from tcdsl.ir.tensor.nodes import Binary
from tcdsl.support.precision import Precision

FAST, STRICT = {"precision": "fast"}, {"precision": "strict"}
SOURCE = "def f(num(N) X) -> (Y) { Y(i) = sin(X(i)) }"


def sine():
    """A new Function, whose derivatives read none of its results."""
    return tcdsl.define(SOURCE).f


def marking(lower):
    def doubled(statement):
        value = statement.value
        return [replace(statement, value=Binary("+", value, value, value.type)) if value.type.is_float else statement]

    def marked(program, *args, **kwargs):
        if program.precision is Precision.FAST:
            program = replace(program, steps=expand(program.steps, doubled))
        return lower(program, *args, **kwargs)

    return marked


def precision_of(found, right):
    found, right = (np.asarray(x.detach() if hasattr(x, "detach") else x) for x in (found, right))
    doublings = np.log2(np.abs(found).sum() / np.abs(right).sum()).round()
    np.testing.assert_allclose(found, right * 2**doublings, rtol=1e-5)
    return "fast" if doublings else "strict"
