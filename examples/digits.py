"""Train a small CNN with a layer that PyTorch lacks (digits.tc), step for step with a twin in pure PyTorch.

python examples/digits.py --epochs 8

Prints both losses for each epoch. The exit status is 1 if they part.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from rich.progress import track
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

import tcdsl
from tcdsl import ops

BATCH = 64
TRAINING = 24 * BATCH  # of the 1,797 images; the rest are held out
TOLERANCE = 1e-3  # on an epoch's mean loss: rounding differences grow as the two train

Step = Callable[[Tensor, Tensor], float]


def dilate_in_pytorch(X: Tensor, F: Tensor) -> Tensor:
    """digits.tc by hand. It keeps a copy of the image for each tap."""
    size = F.shape[-1]
    windows = functional.pad(X, [size // 2] * 4, value=-torch.inf).unfold(2, size, 1).unfold(3, size, 1)
    return (windows + F[:, None, None]).amax(dim=(-2, -1))


class Network(nn.Module):  # type: ignore[misc]
    """`operators` is `tcdsl.ops` or `torch.nn.functional`. Every Network starts from the same weights."""

    def __init__(self, operators: Any, dilate: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.operators, self.dilate = operators, dilate
        self.first = nn.init.kaiming_normal_(nn.Parameter(torch.empty(16, 1, 3, 3)))
        self.footprint = nn.Parameter(torch.randn(16, 3, 3) / 2 - 1)
        self.second = nn.init.kaiming_normal_(nn.Parameter(torch.empty(32, 16, 3, 3)))
        self.classify = nn.Linear(32 * 3 * 3, 10)

    def forward(self, images: Tensor) -> Tensor:
        x = functional.gelu(self.operators.conv2d(images, self.first, padding=1))
        x = self.dilate(x, self.footprint)
        x = functional.gelu(self.operators.conv2d(x, self.second, padding=1))
        return self.classify(self.operators.adaptive_avg_pool2d(x, 3).flatten(1))


def tcdsl_network() -> Network:
    return Network(ops, tcdsl.load(Path(__file__).with_name("digits.tc")).dilate)


def trainer(network: nn.Module) -> Step:
    """A function that learns from one batch and returns its loss."""
    optimiser = torch.optim.SGD(network.parameters(), lr=0.02, momentum=0.9)

    def step(images: Tensor, labels: Tensor) -> float:
        optimiser.zero_grad()
        loss = functional.cross_entropy(network(images), labels)
        loss.backward()
        optimiser.step()
        return float(loss.item())

    return step


def digits() -> tuple[Tensor, Tensor]:
    """Images of 1x8x8 with values from -1 to 1, and their labels."""
    data = load_digits()
    return torch.tensor(data.images, dtype=torch.float32)[:, None] / 8 - 1, torch.tensor(data.target)


def batches(epoch: int, images: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """An epoch's batches, in the same order in every process."""
    for rows in torch.randperm(TRAINING, generator=torch.Generator().manual_seed(epoch)).split(BATCH):
        yield images[rows], labels[rows]


def train_beside_twin(network: Network, step: Step, epochs: int) -> bool:
    """Train `network` by `step`, and the twin on the same batches. True if their losses stay together."""
    images, labels = digits()
    twin_step = trainer(Network(functional, dilate_in_pytorch))
    together = True
    for epoch in range(1, epochs + 1):
        work = batches(epoch, images, labels)
        progress = track(work, f"epoch {epoch}", TRAINING // BATCH, transient=True, disable=not sys.stdout.isatty())
        losses = [(step(*batch), twin_step(*batch)) for batch in progress]
        ours, theirs = map(statistics.fmean, zip(*losses, strict=True))
        together &= abs(ours - theirs) <= TOLERANCE
        with torch.no_grad():
            accuracy = (network(images[TRAINING:]).argmax(1) == labels[TRAINING:]).float().mean()
        print(f"epoch {epoch:2}  loss {ours:.6f}  twin {theirs:.6f}  held-out accuracy {accuracy:.1%}", flush=True)
    print("The loss follows the twin's." if together else "The loss has parted from the twin's.")
    return together


def epochs_argument(description: str) -> int:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=8, help="passes over the training images (default 8)")
    epochs: int = parser.parse_args().epochs
    if epochs < 1:
        parser.error("--epochs must be at least 1")
    return epochs


def main() -> int:
    epochs = epochs_argument(__doc__)
    network = tcdsl_network()
    return 0 if train_beside_twin(network, trainer(network), epochs) else 1


if __name__ == "__main__":
    sys.exit(main())
