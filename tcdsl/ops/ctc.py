"""The loss of connectionist temporal classification, from library/ctc.tc.

ctc_loss(logits.log_softmax(2), targets, input_lengths, target_lengths)
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tcdsl.ops import dtypes, options, views
from tcdsl.ops.autocast import autocast
from tcdsl.ops.formulas import formula, kind_for, operate
from tcdsl.ops.host_values import beside, on_host
from tcdsl.ops.views import Array
from tcdsl.support.errors import ShapeError

_INTEGERS = tuple(name for name in dtypes.NUMBERS if name not in dtypes.FLOATS)
_STATES = 8  # a target's states are rounded up to whole vectors, so that similar batches share a kernel
_SHORT_WIDTH = 23  # up to here, a kernel for any width takes up to three times as long as one for just that


def ctc_loss(
    log_probs: Array,
    targets: Array,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Array:
    """Minus the log-probability of all alignments of each target, as `torch.nn.functional.ctc_loss`.

    The gradient is the loss's own. PyTorch's has `exp(log_probs)` added, which a `log_softmax` takes out again.
    """
    (x,) = autocast("float32", views.as_array(log_probs, "log_probs"))
    dtype = dtypes.require(x, "log_probs", dtypes.FLOATS)
    shape = tuple(x.shape)
    if len(shape) not in (2, 3) or 0 in shape:
        raise ShapeError(f"log_probs must be (T, N, C) or (T, C), and not empty, but its shape is {shape}")
    time, batch, classes = shape[0], math.prod(shape[1:-1]), shape[-1]
    if not 0 <= (blank := options.integer(blank, "blank", least=None)) < classes:
        raise ShapeError(f"blank must number one of the {classes} classes of log_probs, but is {blank}")
    chosen = (
        blank,
        options.choice(reduction, "reduction", ("none", "mean", "sum")),
        options.flag(zero_infinity, "zero_infinity"),
    )

    labels = views.as_array(targets, "targets")
    dtypes.require(labels, "targets", _INTEGERS)
    if labels.ndim != 1 and tuple(labels.shape[:-1]) != (batch,):
        message = f"targets must have a row for each of the {batch} samples, or be joined end to end"
        raise ShapeError(f"{message}, but its shape is {tuple(labels.shape)}")
    frames, _ = _lengths(x, input_lengths, "input_lengths", batch, time, "the frames of log_probs")
    lengths, known = _lengths(x, target_lengths, "target_lengths", batch, labels.shape[-1], "the length of targets")
    width = min(labels.shape[-1], time)
    if known is not None:
        width = (min(max(known), time) // _STATES + 1) * _STATES - 1
        if labels.ndim == 1 and sum(known) != labels.shape[0]:
            message = f"target_lengths must add up to the {labels.shape[0]} joined targets"
            raise ShapeError(f"{message}, but add up to {sum(known)}", hint="padded targets have a row for each sample")
    labels = beside(x, labels, "int64")
    loss = operate(
        _ctc_loss,
        None,
        (x, labels, frames, lengths),
        (width, 0 if known is None else kind_for(width, _SHORT_WIDTH), *chosen),
    )
    return views.like(dtypes.cast(loss, dtype) if dtype in dtypes.HALVES else loss, log_probs)


def _lengths(x: Array, value: Any, name: str, batch: int, limit: int, what: str) -> tuple[Array, list[int] | None]:
    """As a vector beside `x`, and as checked numbers if they can be read."""
    if isinstance(value, (tuple, list, range, int, np.integer)):
        items = options.items(value)
        found: Any = [options.integer(n, name, least=None) for n in ((value,) if items is None else items)]
        count = len(found)
    else:
        found = views.as_array(value, name)
        dtypes.require(found, name, _INTEGERS)
        count = math.prod(found.shape)
        found = found if found.ndim == 1 else found.reshape(count)
    if count != batch:
        raise ShapeError(f"{name} must have a length for each of the {batch} samples, but has {count}")
    if (known := on_host(found)) is not None and not 0 <= min(known) <= max(known) <= limit:
        wrong = min(known) if min(known) < 0 else max(known)
        raise ShapeError(f"{name} must be from 0 to {limit}, {what}, but one is {wrong}")
    return beside(x, found, "int64"), known


def _ctc_loss(
    x: Array,
    labels: Array,
    frames: Array,
    lengths: Array,
    width: int,
    kind: int,
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> Array:
    pitch, flat = labels.shape[1] if labels.ndim == 2 else 0, labels.reshape(math.prod(labels.shape))
    arguments = views.add_axes(x, 1, 3 - x.ndim), flat, frames, lengths, pitch, width, blank, zero_infinity
    if reduction == "none" and x.ndim == 3:
        return formula("ctc", "ctc_losses", kind=kind)(*arguments)
    return formula("ctc", "ctc_total", kind=kind)(*arguments, reduction == "mean")
