"""The errors of convolutions at each precision, as shares of the largest output, against PyTorch in float64.

python tests/end_to_end/test_precision_errors.py      prints the table of docs/python.md, which the test holds to
"""

import math
import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import tcdsl

pytestmark = pytest.mark.long

# By rank: a batch, the channels in and out, and the image.
LAYERS = {
    1: [(4, 128, 128, (1000,)), (2, 512, 384, (301,))],
    2: [(4, 64, 64, (56, 56)), (2, 72, 88, (37, 53)), (8, 512, 512, (9, 9))],
    3: [(1, 32, 32, (16, 32, 32)), (1, 128, 72, (7, 13, 18))],
}


def one_spike(shape):
    x = torch.randn(shape)
    x.view(-1)[torch.randint(x.numel(), ())] = 1e6
    return x


def summing_to_zero(shape):
    w = torch.randn(shape)
    return w - w.mean(list(range(2, w.ndim)), keepdim=True)


# For each row: the image's values, and the filter's.
DATA = {
    "normal": (torch.randn, torch.randn),
    "uniform in 0 to 1": (torch.rand, torch.rand),
    "normal, with one value of 10⁶": (one_spike, torch.randn),
    "normal, spread over six powers of 10": (lambda shape: torch.randn(shape) * 1e6 ** torch.rand(shape), torch.randn),
    "normal plus 1,000, under filters that sum to 0": (lambda shape: torch.randn(shape) + 1000, summing_to_zero),
}


def passes(operators, x, w, seed):
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    y = getattr(operators, f"conv{x.ndim - 2}d")(x, w)
    return y.detach(), *torch.autograd.grad(y, [x, w], seed)


def worst_errors(data):
    """Of the result and both gradients: under strict precision in any rank, then under fast in each."""
    worst = {}
    for rank, layers in LAYERS.items():
        for batch, before, after, sizes in layers:
            torch.manual_seed(0)
            x, w = DATA[data][0]((batch, before, *sizes)), DATA[data][1]((after, before, *[3] * rank))
            seed = torch.randn(batch, after, *[size - 2 for size in sizes])
            right = passes(functional, x.double(), w.double(), seed.double())
            for precision, column in ("strict", 0), ("fast", rank):
                with tcdsl.options(precision=precision, dynamic=False):
                    pairs = zip(passes(tcdsl.ops, x, w, seed), right, strict=True)
                errors = [float((ours - theirs).abs().max() / theirs.abs().max()) for ours, theirs in pairs]
                assert all(map(math.isfinite, errors))
                worst[column] = max(worst.get(column, 0), *errors)
    return [worst[column] for column in sorted(worst)]


@pytest.mark.parametrize("data", DATA)
def test_the_manual_gives_the_errors(data):
    """Other processors and plans sum in other orders, which the manual allows a factor of 3 for."""
    manual = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")
    row = re.search(rf"^\| {re.escape(data)} \|(.*)\|$", manual, re.MULTILINE)[1].split("|")
    for found, given in zip(worst_errors(data), map(float, row), strict=True):
        assert found <= 3 * given


if __name__ == "__main__":
    for name in DATA:
        print(
            f"| {name} | {' | '.join(f'{error:.1e}'.replace('e-0', 'e-') for error in worst_errors(name))} |",
            flush=True,
        )
