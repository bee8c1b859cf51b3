"""Loads what releases saved through PyTorch, having imported only what the manual says, and compares with PyTorch.

python load_with_torch.py <a release's folder> ...
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F


def assert_same(found, expected, leaves):
    """Both the values, and their gradients for random seeds."""
    torch.testing.assert_close(found, expected)
    seeds = [torch.randn_like(y) for y in expected]
    torch.testing.assert_close(torch.autograd.grad(found, leaves, seeds), torch.autograd.grad(expected, leaves, seeds))


def check_module(path):
    module, x = torch.load(path, weights_only=False), torch.randn(5, 9, requires_grad=True)
    assert_same([module.layer(x, module.weight)], [2 * torch.tanh(x @ module.weight)], [x, module.weight])


def check_exported(path):
    import tcdsl.interop.pytorch.entry  # noqa: F401

    model, x = torch.export.load(path).module(), torch.randn(5, 9, requires_grad=True)  # it was traced with 6 rows
    weight, taps = model.weight, model.taps
    expected = (
        F.softmax(2 * torch.tanh(x @ weight), dim=1),
        (x * (1 - torch.tanh(x) ** 2)).unfold(1, 3, 2) @ taps,
        weight.unfold(1, 3, 1) @ taps,
    )
    assert_same(model(x), expected, [x, weight, taps])


if __name__ == "__main__":
    torch.manual_seed(0)
    for release in map(Path, sys.argv[1:]):
        check_exported(release / "exported.pt2")  # first, as any call would define the operator
        check_module(release / "module.pt")
        print(release.name)
