"""The recurrences for which PyTorch or SciPy has a handwritten kernel. Each function is a `Peer`, or makes one.

lfilter("CT")([X, A], [])   ->  {"lfilter": a call that gives Y}

PyTorch's also take tensors, on any device.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.signal
import scipy.sparse
import torch
import torch.nn.functional as F

from benchmarks.common_formulas import Formula, Tensor
from benchmarks.layers import Array
from benchmarks.scans.recurrence import Calls, Peer, unpacked


def with_autograd(title: str, formula: Formula) -> Peer:
    def calls(arguments: Sequence[Any], seeds: Sequence[Any]) -> Calls:
        tensors = [torch.as_tensor(x).detach() for x in arguments]
        if not seeds:
            return {title: lambda: formula(*tensors)}
        floats, seed = [x.requires_grad_() for x in tensors if x.is_floating_point()], torch.as_tensor(seeds[0])
        return {title: lambda: unpacked(torch.autograd.grad(formula(*tensors), floats, seed))}

    return calls


def cumsum(axes: str) -> Peer:
    def calls(arguments: Sequence[Any], seeds: Sequence[Any]) -> Calls:
        X, time = torch.as_tensor((seeds or arguments)[0]), axes.index("T")
        return {"torch.cumsum": lambda: X.flip(time).cumsum(time).flip(time) if seeds else X.cumsum(time)}

    return calls


def lfilter(axes: str) -> Peer:
    """A call for each channel, as their coefficients differ. The adjoint is the same filter, run backwards."""

    def rows(X: Array) -> Array:
        return X.T if axes == "TC" else np.atleast_2d(X)

    def calls(arguments: Sequence[Any], seeds: Sequence[Any]) -> Calls:
        X, *coefficients = arguments

        def filtered(signal: Array, step: int) -> Array:
            poles = np.stack([np.ones_like(coefficients[0]), *(-a for a in coefficients)], -1)
            result = np.empty_like(signal)
            for y, x, a in zip(rows(result), rows(signal), np.atleast_2d(poles), strict=True):
                y[::step] = scipy.signal.lfilter(a[:1], a, x[::step])
            return result

        def gradient() -> tuple[Array, ...]:
            Y, d_X = filtered(X, 1), filtered(seeds[0], -1)
            lags = range(1, len(coefficients) + 1)
            return d_X, *(np.einsum("ct,ct->c", rows(d_X)[:, lag:], rows(Y)[:, :-lag]) for lag in lags)

        return {"lfilter": gradient if seeds else lambda: filtered(X, 1)}

    return calls


def torch_csr(arguments: Sequence[Any], seeds: Sequence[Any]) -> Calls:
    Start, Column, Value, X, *d_Y = map(torch.as_tensor, [*arguments, *seeds])
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        A = torch.sparse_csr_tensor(Start, Column, Value, (len(X), len(X)), check_invariants=False)

    def gradient() -> tuple[Tensor, Tensor]:
        sampled = torch.sparse.sampled_addmm(A, d_Y[0].reshape(len(X), -1), X.reshape(len(X), -1).T, beta=0)
        return sampled.values(), A.t() @ d_Y[0]

    return {"torch CSR": gradient if seeds else lambda: A @ X}


def scipy_csr(arguments: Sequence[Any], seeds: Sequence[Any]) -> Calls:
    """For a vector."""
    Start, Column, Value, X = arguments
    A = scipy.sparse.csr_array((Value, Column, Start), (len(X), len(X)))
    if seeds:
        return {"SciPy CSR": lambda: (seeds[0].repeat(np.diff(Start)) * X.take(Column), A.T @ seeds[0])}
    return {"SciPy CSR": lambda: A @ X}


def weighted_bags(Start: Tensor, Column: Tensor, Value: Tensor, X: Tensor) -> Tensor:
    return F.embedding_bag(Column, X, Start, mode="sum", per_sample_weights=Value, include_last_offset=True)


def softmax_bags(Start: Tensor, Column: Tensor, Score: Tensor, X: Tensor) -> Tensor:
    rows = torch.repeat_interleave(Start.diff(), output_size=len(Column))
    weights = (Score - torch.segment_reduce(Score.detach(), "max", offsets=Start).index_select(0, rows)).exp()
    totals = weights.new_zeros(len(X)).index_add(0, rows, weights)
    return weighted_bags(Start, Column, weights / totals.index_select(0, rows), X)


def ctc(Logits: Tensor, Labels: Tensor) -> Tensor:
    B, L = Labels.shape
    return F.ctc_loss(Logits.log_softmax(2), Labels, [len(Logits)] * B, [L] * B, reduction="none")


csr_matmul = with_autograd("embedding_bag", weighted_bags)
edge_attention = with_autograd("embedding_bag", softmax_bags)
ctc_loss = with_autograd("F.ctc_loss", ctc)
