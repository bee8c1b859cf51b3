"""ctc_loss against PyTorch's, and against a sum over all alignments."""

import itertools
import math
import random

import numpy as np
import pytest

import tcdsl
from tcdsl import ops
from tests.support.sweeps import sweep

torch = pytest.importorskip("torch")

from tests.support.against_torch import DTYPES, assert_near, draw, seeds, to_numpy  # noqa: E402

F = torch.nn.functional


def random_call(rng, dtype):
    """Few classes give repeated labels, and few frames impossible alignments."""
    T, B, V, S = rng.choice([1, 6, 30]), rng.choice([1, 3, 18]), rng.choice([2, 3, 20]), rng.choice([0, 1, 5, 19])
    blank = rng.choice([0, V - 1])
    frames = [rng.choice([T, rng.randint(0, T)]) for _ in range(B)]
    lengths = [rng.choice([S, rng.randint(0, S)]) for _ in range(B)]
    rows = [[rng.choice([v for v in range(V) if v != blank]) for _ in range(length)] for length in lengths]
    is_joined = rng.random() < 0.4
    listed = list(itertools.chain(*rows)) if is_joined else [row + [-100] * (S - len(row)) for row in rows]
    targets = torch.tensor(listed, dtype=rng.choice([torch.int32, torch.int64]))
    form = rng.choice([tuple, torch.tensor])
    logits = draw(rng, (B, T, V), dtype).transpose(0, 1) if rng.random() < 0.5 else draw(rng, (T, B, V), dtype)
    options = blank, rng.choice(["none", "mean", "sum"]), rng.random() < 0.5
    return logits.squeeze(1) if rng.random() < 0.5 else logits, targets, form(frames), form(lengths), *options


@pytest.mark.parametrize("seed", sweep(seeds(40), quick=[1]))
def test_against_pytorch(seed):
    rng, dtype = random.Random(seed), DTYPES[seed % len(DTYPES)]
    logits, *rest = random_call(rng, dtype)
    ours = logits.log_softmax(-1).requires_grad_()
    theirs = ours.detach().double().requires_grad_()
    found, expected = ops.ctc_loss(ours, *rest), F.ctc_loss(theirs, *rest)
    assert found.dtype == dtype
    assert_near(found.detach(), expected.detach(), dtype)
    plain = ops.ctc_loss(to_numpy(ours.detach()), *map(to_numpy, rest))
    assert_near(torch.from_numpy(plain.astype(float)), expected.detach(), dtype)

    # An impossible alignment has no gradient here, which is what `zero_infinity` gives PyTorch's.
    seed = draw(rng, found.shape, dtype)
    (gradient,) = torch.autograd.grad(found, ours, seed)
    (wanted,) = torch.autograd.grad(F.ctc_loss(theirs, *rest[:-1], True), theirs, seed.double())
    # PyTorch's has w * exp(log_probs) added, where ours sums to -w in each frame.
    weight = -gradient.double().sum(-1, keepdim=True)
    assert_near(gradient.double() + weight * theirs.detach().exp(), wanted, dtype)


def over_all_alignments(log_probs, target):
    paths = itertools.product(range(log_probs.shape[1]), repeat=len(log_probs))
    fitting = [path for path in paths if [v for v, _ in itertools.groupby(path) if v] == target]
    return -torch.stack([log_probs[range(len(path)), path].sum() for path in fitting]).logsumexp(0)


@pytest.mark.long
def test_the_derivatives_are_the_losss_own():
    rng, rows, frames = random.Random(0), [[1, 1, 2], [2], []], [5, 3, 2]
    scores = draw(rng, (5, 3, 3), torch.float64)
    scores[1, 0, 2] = -math.inf
    scores[3:, 1:] = math.nan  # past the last frame
    scores.requires_grad_()
    found = ops.ctc_loss(scores, torch.tensor([1, 1, 2, 2]), frames, [3, 1, 0], reduction="none")
    expected = torch.stack([over_all_alignments(scores[: frames[b], b], rows[b]) for b in range(3)])
    for _ in range(2):
        torch.testing.assert_close(found, expected)
        seed = draw(rng, found.shape, torch.float64)
        found, expected = (torch.autograd.grad(y, scores, seed, create_graph=True)[0] for y in (found, expected))
    torch.testing.assert_close(found, expected)


def test_lengths_that_cannot_be_read():
    log_probs, targets = draw(random.Random(0), (4, 2, 3)).log_softmax(2), torch.tensor([1, 2, 1, 2, 1, 2])
    frames, lengths = torch.tensor([[4, 3], [4, 4], [5, -1]]), torch.tensor([[4, 2], [5, 1], [3, 3]])
    found = torch.vmap(lambda f, n: ops.ctc_loss(log_probs, targets, f, n, reduction="none"))(frames, lengths)
    expected = [F.ctc_loss(log_probs, targets, frames[n], lengths[n], reduction="none") for n in range(2)]
    torch.testing.assert_close(found[:2], torch.stack(expected))
    assert found[2].isnan().all()


SCORES, ROWS = np.zeros((5, 2, 4)), np.array([[1, 2, 3], [1, 1, 0]])


@pytest.mark.parametrize(
    "changed, error, message",
    [
        ({"log_probs": SCORES[0, 0]}, tcdsl.ShapeError, r"log_probs must be \(T, N, C\) or \(T, C\)"),
        ({"log_probs": SCORES[:0]}, tcdsl.ShapeError, "not empty"),
        ({"log_probs": SCORES.astype(int)}, tcdsl.ArgumentError, "log_probs must be float16"),
        ({"targets": ROWS[:1]}, tcdsl.ShapeError, "a row for each of the 2 samples"),
        ({"targets": ROWS.ravel()}, tcdsl.ShapeError, "must add up to the 6 joined targets, but add up to 5"),
        ({"targets": ROWS / 1}, tcdsl.ArgumentError, "targets must be int8"),
        ({"targets": ROWS + 1}, tcdsl.BoundsError, r"Classes\(Targets\(.* reads past the end"),
        ({"input_lengths": (6, 5)}, tcdsl.ShapeError, "input_lengths must be from 0 to 5, .* but one is 6"),
        ({"input_lengths": np.array([5.0, 5])}, tcdsl.ArgumentError, "input_lengths must be int8"),
        ({"input_lengths": (5,)}, tcdsl.ShapeError, "a length for each of the 2 samples, but has 1"),
        ({"target_lengths": np.array([3, -1])}, tcdsl.ShapeError, "target_lengths must be from 0 to 3, .* is -1"),
        ({"target_lengths": (3, 2.0)}, tcdsl.ShapeError, "target_lengths must be made of integers"),
        ({"blank": 4}, tcdsl.ShapeError, "blank must number one of the 4 classes"),
        ({"reduction": "max"}, tcdsl.ArgumentError, "reduction must be 'none', 'mean' or 'sum'"),
    ],
)
def test_errors(changed, error, message):
    with pytest.raises(error, match=message):
        ops.ctc_loss(
            **{"log_probs": SCORES, "targets": ROWS, "input_lengths": (5, 5), "target_lengths": (3, 2), **changed}
        )
