"""Train a small CNN with a layer that JAX lacks (digits.tc), step for step with a twin in pure JAX.

python examples/digits_jax.py --epochs 8

An epoch is one `lax.scan` under `jax.jit`. Prints both losses for each. The exit status is 1 if they part.
"""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import tcdsl

BATCH, STEPS = 64, 24  # the rest of the 1,797 images are held out
RATE, MOMENTUM = 0.02, 0.9
TOLERANCE = 1e-3  # on an epoch's mean loss: rounding differences grow as the two train

Array: TypeAlias = Any
Weights: TypeAlias = dict[str, Array]


class Layers(NamedTuple):
    convolve: Callable[[Array, Array], Array]
    dilate: Callable[[Array, Array], Array]


def dilate_in_jax(X: Array, F: Array) -> Array:
    """digits.tc by hand. It keeps a copy of the image for each tap."""
    size, (height, width) = F.shape[-1], X.shape[2:]
    padded = jnp.pad(X, [(0, 0)] * 2 + [(size // 2, size // 2)] * 2, constant_values=-jnp.inf)
    taps = [padded[..., i : i + height, j : j + width] + F[:, i, j, None, None] for i, j in np.ndindex(size, size)]
    return jnp.stack(taps).max(0)


OURS = Layers(functools.partial(tcdsl.ops.conv2d, padding=1), tcdsl.load(Path(__file__).with_name("digits.tc")).dilate)
TWIN = Layers(lambda images, filters: jax.lax.conv(images, filters, (1, 1), "SAME"), dilate_in_jax)


def initial_weights() -> Weights:
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype="float32")
    return {
        "filters": normal((16, 1, 3, 3)) / 2,
        "footprint": normal((16, 3, 3)) / 2 - 1,
        "classify": normal((16 * 8 * 8, 10)) / 100,
    }


def logits(layers: Layers, weights: Weights, images: Array) -> Array:
    x = layers.dilate(jnp.tanh(layers.convolve(images, weights["filters"])), weights["footprint"])
    return x.reshape(len(x), -1) @ weights["classify"]


def loss(layers: Layers, weights: Weights, images: Array, labels: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits(layers, weights, images)), labels[:, None], 1).mean()


def train_epoch(layers: Layers, state: tuple[Weights, Weights], batches: tuple[Array, Array]) -> Any:
    """`state` is the weights and their velocities. Gives the next one, and each batch's loss."""

    def step(state: tuple[Weights, Weights], batch: tuple[Array, Array]) -> Any:
        weights, velocities = state
        value, gradients = jax.value_and_grad(loss, argnums=1)(layers, weights, *batch)
        velocities = {name: MOMENTUM * velocities[name] + gradients[name] for name in weights}
        return ({name: weights[name] - RATE * velocities[name] for name in weights}, velocities), value

    return jax.lax.scan(step, state, batches)


def train_beside_twin(epochs: int) -> bool:
    data, weights, held_out = load_digits(), initial_weights(), BATCH * STEPS
    images, labels = data.images.astype("float32")[:, None] / 8 - 1, data.target
    train, predict = jax.jit(train_epoch, static_argnums=0), jax.jit(logits, static_argnums=0)
    state = twin_state = weights, {name: np.zeros_like(x) for name, x in weights.items()}
    together = True
    for epoch in range(1, epochs + 1):
        rows = np.random.default_rng(epoch).permutation(held_out).reshape(STEPS, BATCH)
        state, losses = train(OURS, state, (images[rows], labels[rows]))
        twin_state, twin_losses = train(TWIN, twin_state, (images[rows], labels[rows]))
        ours, theirs = np.asarray(losses).mean(), np.asarray(twin_losses).mean()
        together &= abs(ours - theirs) <= TOLERANCE
        accuracy = np.mean(np.asarray(predict(OURS, state[0], images[held_out:])).argmax(1) == labels[held_out:])
        print(f"epoch {epoch:2}  loss {ours:.6f}  twin {theirs:.6f}  held-out accuracy {accuracy:.1%}", flush=True)
    print("The loss follows the twin's." if together else "The loss has parted from the twin's.")
    return together


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=8, help="passes over the training images (default 8)")
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error("--epochs must be at least 1")
    return 0 if train_beside_twin(epochs) else 1


if __name__ == "__main__":
    sys.exit(main())
