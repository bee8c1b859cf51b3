from dataclasses import replace

import numpy as np
import pytest

import tcdsl
from tcdsl.api.function import routine_of
from tcdsl.ir.tensor.nodes import Var
from tcdsl.ir.tensor.printer import print_def
from tcdsl.transforms.rotations import unrotated


@pytest.mark.parametrize(
    ("scatter", "is_rotation"),
    [
        ("Y((y - 1) % H, (x + 1) % W) +=! U(y, x) * U(y, (x + 1) % W) * U((y + 1) % H, x) * x", True),
        ("Y(y, (x + k - 9) % W) +=! U(y, x) * k where k in 0:3", True),
        ("Y(y, (2 - x) % W) +=! U(y, x) where if x != 1", True),
        ("Y(y, (2*x) % W) +=! U(y, x)", False),
        ("Y(y, (x + 1) % W) +=! U(y, x) where x in 1:W", False),
        ("Y(y, (x + 1) % W) +=! U(y, k) where x in 0:W, k in 0:x", False),
    ],
)
def test_a_scatter_to_a_rotation_becomes_a_gather_of_the_same_sum(scatter, is_rotation):
    function = tcdsl.define(f"def f(double(H, W) U) -> (double(H, W) Y) {{ {scatter} }}").f
    definition = routine_of(function).definition
    statement = unrotated(definition.statements[0], definition.tensors["Y"].shape, {})
    assert all(isinstance(subscript, Var) for subscript in statement.subscripts) == is_rotation
    turned = tcdsl.define(print_def(replace(definition, body=(statement,)))).f
    for shape in (1, 1), (3, 4):
        u = np.random.default_rng(0).normal(size=shape)
        np.testing.assert_allclose(*(tcdsl.compile(f, u, target="reference")(u) for f in (turned, function)))
