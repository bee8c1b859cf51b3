"""grid_sample, ctc_loss, selective_scan and lfilter in PyTorch's modes, over changing sizes, and on a simulated GPU."""

import random

import numpy as np
import pytest

import tcdsl
from tcdsl import ops
from tests.support.sweeps import long, sweep

torch = pytest.importorskip("torch")

from tests.ops.test_recurrent import plain_filter, plain_scan  # noqa: E402
from tests.support.against_torch import draw  # noqa: E402

F = torch.nn.functional
LABELS = torch.tensor([[1, 2, 2], [3, 1, 0]])


class Plain:
    grid_sample, ctc_loss, selective_scan, lfilter = map(
        staticmethod, (F.grid_sample, F.ctc_loss, plain_scan, plain_filter)
    )


def frames(x):
    return x.transpose(0, 1).log_softmax(2)


# Each takes x, which is (2, T, 4), and w, which is (4, 4).
CALLS = {
    "grid_sample": lambda f, x, w: f.grid_sample(x[None], w.view(1, 2, 4, 2), "bilinear", "reflection", False),
    "bicubic": lambda f, x, w: f.grid_sample(w[None, None], x.reshape(1, -1, 2, 2), "bicubic", "zeros", True),
    "ctc_loss": lambda f, x, w: f.ctc_loss(frames(x * w[0]), LABELS, torch.tensor([5, 4]), torch.tensor([3, 2])),
    "joined": lambda f, x, w: f.ctc_loss(frames(x * w[0]), LABELS.flatten()[:5], (5, 4), (3, 2), reduction="none"),
    "selective_scan": lambda f, x, w: f.selective_scan(x, x.sigmoid(), -w.exp(), x.cos(), x.sin()),
    "lfilter": lambda f, x, w: f.lfilter(w[0], torch.cat([w[1, :1].exp() + 2, w[2, :2].sin()]), x.transpose(1, 2)),
}


def arguments(size=6):
    rng = random.Random(size)
    return draw(rng, (2, size, 4)).requires_grad_(), draw(rng, (4, 4)).requires_grad_()


def with_gradients(call, *given):
    y = call(*given)
    return y, *torch.autograd.grad(y.sin().sum(), given)


def assert_same(name, call, *given):
    expected = with_gradients(lambda x, w: CALLS[name](Plain, x, w), *given)
    torch.testing.assert_close(with_gradients(call, *given), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", sweep(CALLS, quick=["lfilter"]))
def test_torch_compile(name):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, w: CALLS[name](ops, x, w), fullgraph=True, backend="aot_eager")
    for size in 6, 9:
        assert_same(name, compiled, *arguments(size))


@pytest.mark.parametrize("name", [long(name) for name in CALLS])
def test_vmap_of_grad(name):
    x, w = arguments()
    gradient = torch.func.grad(lambda x, w: CALLS[name](ops, x, w).sin().sum(), argnums=(0, 1))
    found = torch.vmap(gradient)(torch.stack([x, -x]), torch.stack([w, w / 2]))
    for at, sample in enumerate([(x, w), (-x, w / 2)]):
        expected = with_gradients(lambda x, w: CALLS[name](Plain, x, w), *sample)[1:]
        torch.testing.assert_close([part[at] for part in found], list(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [long(name) for name in CALLS])
def test_changing_sizes_and_repeated_calls(name):
    for size in 6, 6, 6, 9, 40, 5, 23, 23, 23:
        assert_same(name, lambda x, w: CALLS[name](ops, x, w), *arguments(size))


@pytest.mark.parametrize("name", [long(name) for name in ("grid_sample", "ctc_loss")])
def test_autocast(name):
    x, w = (each.detach().bfloat16() for each in arguments())
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = (CALLS[name](f, x, w) for f in (ops, F))
    assert found.dtype == torch.float32
    torch.testing.assert_close(found, expected)


RANDOM = np.random.default_rng(0)
IMAGES, GRID = RANDOM.standard_normal((2, 2, 5, 6)), RANDOM.standard_normal((2, 9, 2))
SEQUENCES = RANDOM.uniform(0, 1, (4, 2, 7, 3))
ALIGNMENT = RANDOM.standard_normal((6, 2, 4)), np.array([1, 2, 2, 3]), np.array([6, 4]), np.array([3, 1])
ON_A_GPU = {
    "grid_sample nearest_border": (IMAGES, GRID, True),
    "grid_sample bilinear_zeros": (IMAGES, GRID, False),
    "grid_sample bicubic_reflection": (IMAGES, GRID, False),
    "ctc ctc_losses": (*ALIGNMENT, 0, 7, 0, False),
    "recurrent selective_scan": (*SEQUENCES[:2], -RANDOM.uniform(0, 1, (3, 3)), *SEQUENCES[2:]),
    "recurrent lfilter": (GRID[0].T, GRID[1, 0], np.array([2, 0.5, -0.25])),
}


@pytest.mark.parametrize("name", [long(name) for name in ON_A_GPU])
def test_on_a_simulated_gpu(name):
    from tests.support.cuda.simulator import run_simulated

    file, own = name.split()
    function, given = tcdsl.library(file)[own], ON_A_GPU[name]
    y = function(*given)
    np.testing.assert_allclose(run_simulated(function, *given), y, atol=1e-12)
    backward, seed = tcdsl.grad(function), RANDOM.standard_normal(y.shape)
    for found, expected in zip(run_simulated(backward, *given, seed), backward(*given, seed), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)
