"""Outputs whose size is a formula of sizes that PyTorch traces as symbols."""

import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import tcdsl


@pytest.mark.parametrize(
    ("formula", "size", "stays_open"),
    [
        ("min(N, 7) + max(N - 4, 0) / 2", lambda n: min(n, 7) + max(n - 4, 0) // 2, True),
        ("-(-N / 2) + N % 3", lambda n: math.ceil(n / 2) + n % 3, True),
        ("N > 4 && N < 9 ? N : 1", lambda n: n if 4 < n < 9 else 1, True),
        ("!(N > 5) || N > 20 ? 3 : 2 * N", lambda n: 3 if n <= 5 or n > 20 else 2 * n, True),
        ("int(sqrt(double(N)))", math.isqrt, False),
    ],
)
@pytest.mark.parametrize("n", [3, 8, 25])
def test_a_predicted_size(formula, size, stays_open, n):
    f = tcdsl.define(f"def f(float(N) X) -> (Y) {{ Y(i) = X(0) where i in 0:({formula}) }}").f
    mode = FakeTensorMode(shape_env=ShapeEnv())
    x = mode.from_tensor(torch.ones(n), static_shapes=False)
    with mode:
        y = f(x)
    assert bool(x.shape[0].node.expr.free_symbols) == stays_open
    assert int(y.shape[0]) == size(n)
