"""The CPU suites' problems as cases on a device's tensors. Each function takes the device and the type last.

convolution(LAYERS["dense"]["early"], "d_W", "channels-last", "cuda", "float16")   ->  a Case
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tcdsl
from benchmarks import attention_variants, complex_numbers, conv, dynamic_kernels, matmul, memory, pooling, size_streams
from benchmarks.common_formulas import Tensor
from benchmarks.harness import Case
from benchmarks.layers import Layer, random_arrays
from benchmarks.workload import Workload
from tcdsl.api.function import routine_of
from tcdsl.tuning.flops import count_flops

BLOCK = 4096  # rows of a table of pairs that PyTorch holds at a time, where the whole would not fit


class Unavailable(Exception):
    """The machine lacks what a case needs."""


@dataclass(frozen=True)
class JudgedCase(Case):
    """Its peers are neither checked nor called before they are timed, which is when cuDNN chooses its algorithm."""

    judge: Callable[[], Any] = dataclasses.field(kw_only=True)


def placed(values: Sequence[Any], device: str, dtype: str | None = None) -> list[Any]:
    """Arrays as tensors with the same strides. Python's integers stay."""
    to = (device, getattr(torch, dtype)) if dtype else (device,)
    return [x if isinstance(x, int) else torch.as_tensor(x).to(*to) for x in values]


def convolution(layer: Layer, pass_: str, format: str, device: str, dtype: str) -> Case:
    tensors = placed(layer.arrays(format), device, dtype)

    def exact() -> Any:
        with torch.backends.cudnn.flags(enabled=False):
            return conv.torch_call(layer, pass_, *[x.double().contiguous() for x in tensors])()

    peers, traffic = {"cuDNN": conv.torch_call(layer, pass_, *tensors)}, sum(x.nbytes for x in tensors)
    return JudgedCase("", "", layer.call(pass_, *tensors), peers, layer.flops, traffic=traffic, judge=exact)


def formula(workload: Workload, result: str, device: str, dtype: str) -> Case:
    return workload.case(result, device)


def pool(format: str, size: str, result: str, device: str, dtype: str) -> Case:
    return pooling.case(format, size, result, device)


def attention_variant(name: str, length: int, result: str, device: str, dtype: str) -> Case:
    return attention_variants.case(name, result, device, length)


def _gaussian_sum_in_blocks(X: Tensor, Z: Tensor, V: Tensor) -> Tensor:
    return torch.cat([checkpoint(memory.gaussian_sum, rows, Z, V, use_reentrant=False) for rows in X.split(BLOCK)])


def loss(name: str, sizes: Sequence[int], result: str, device: str, dtype: str) -> Case:
    function = memory.function_of(name, result)
    tensors = placed(memory.arguments_of(function, sizes), device)
    peer: Callable[..., Any] = _gaussian_sum_in_blocks if name == "gaussian_sum" else memory.LOSSES[name].peer
    peer = peer if result == "forward" else functools.partial(memory.gradient, peer)
    peers = {"PyTorch": functools.partial(peer, *tensors)}
    flops = count_flops(routine_of(function).definition, dict(zip("NMD", sizes, strict=True)))
    return Case("", "", functools.partial(function, *tensors), peers, flops)


def matrix_product(product: matmul.Product, device: str, dtype: str) -> Case:
    A, B = placed(product.arrays(), device, dtype)
    ours, theirs = (functools.partial(each, A, B) for each in (tcdsl.define(matmul.SOURCE).matmul, torch.matmul))
    flops, traffic = 2 * A.numel() * product.columns, A.nbytes + B.nbytes + product.rows * product.columns * A.itemsize
    return JudgedCase("", "", ours, {"cuBLAS": theirs}, flops, traffic=traffic, judge=lambda: A.double() @ B.double())


def complex_formula(formula: complex_numbers.Formula, device: str, dtype: str) -> Case:
    A, B = placed(formula.arrays("complex64"), device)
    ours, theirs = functools.partial(formula.function(), A, B), functools.partial(formula.in_library, torch, A, B)
    return Case("", "", ours, {"PyTorch": theirs}, formula.flops, traffic=formula.traffic(A, B, theirs()))


def run_time_sizes(problem: Callable[..., dynamic_kernels.Problem], kind: str, device: str, dtype: str) -> Case:
    """One kernel for many sizes, away from its typical ones, against the kernel for exactly those."""
    typical, other = problem(), problem(kind)
    arguments = dict(zip(other.arguments, placed(list(other.arguments.values()), device), strict=True))
    target = "cuda" if next(iter(arguments.values())).is_cuda else "cpu"
    kernel = dynamic_kernels.dynamic_kernel(dataclasses.replace(typical, target=target), other)
    exact = dataclasses.replace(other, arguments=arguments, target=target).exact
    return Case("", "", dynamic_kernels.bound(kernel, arguments), {"exact sizes": exact}, other.flops)


def scatter(rows: int, size: int, is_skewed: bool, device: str, dtype: str) -> Case:
    """Skewed places are those of words in a text: a few take most of the rows."""
    random = np.random.default_rng(0)
    places = (random.zipf(1.2, rows) if is_skewed else random.permutation(rows)) % size_streams.NODES
    X, To = placed([*random_arrays((rows, size)), places], device)
    ours, theirs = (functools.partial(size_streams.scatter, each, X, To) for each in (tcdsl.ops, functional))
    return Case("", "", ours, {"index_add": theirs}, X.numel(), traffic=X.nbytes + To.nbytes)


def embedding_gradient(rows: int, words: int, size: int, device: str, dtype: str) -> Case:
    chosen = np.random.default_rng(0).zipf(1.2, rows) % words
    table, seed, ids = placed([*random_arrays((words, size), (rows, size)), chosen], device)
    table.requires_grad_()
    ours, theirs = (
        functools.partial(torch.autograd.grad, each.embedding(ids, table), table, seed, retain_graph=True)
        for each in (tcdsl.ops, functional)
    )
    return Case("", "", ours, {"PyTorch": theirs}, seed.numel(), traffic=table.nbytes + seed.nbytes)


def _require_jax(device: str) -> Any:
    import jax

    try:
        jax.devices(device)
    except Exception as error:  # which kind depends on the release
        raise Unavailable(f"JAX has no {device} device") from error
    return jax


def recurrence(name: str, sizes: Mapping[str, int], result: str, device: str, dtype: str) -> Case:
    """`sizes` replace those of the CPU's suite. The peers are those that run on a GPU: PyTorch's kernels and JAX."""
    from benchmarks import more_recurrences, recurrences  # they need JAX and Numba
    from benchmarks.scans import in_jax, in_libraries

    found = (recurrences.RECURRENCES | more_recurrences.RECURRENCES)[name]
    found = dataclasses.replace(found, sizes={size: sizes.get(size, usual) for size, usual in found.sizes.items()})
    arguments, seeds = found.arguments(result)
    tensors, tensor_seeds = placed(arguments, device), placed(seeds, device)
    kernels: dict[str, list[Any]] = {
        "csr_matmul": [in_libraries.csr_matmul, in_libraries.torch_csr],
        "csr_matvec": [in_libraries.torch_csr],
        "edge_attention": [in_libraries.edge_attention],
        "running_sum": [in_libraries.cumsum("T")],
        "ctc_loss": [in_libraries.ctc_loss],
    }
    peers = {title: call for peer in kernels.get(name, []) for title, call in peer(tensors, tensor_seeds).items()}
    try:
        _require_jax(device)
    except Unavailable:
        if not peers:
            raise
    else:
        for peer in (peer for peer in found.peers if peer.__module__ == in_jax.__name__):
            peers |= peer(arguments, seeds)
    ours = functools.partial(found.function(result), *tensors, *tensor_seeds)
    traffic = sum(np.asarray(x).nbytes for x in (*arguments, *seeds))
    return Case("", "", ours, peers, found.flops * (2 if seeds else 1), traffic=traffic)


def under_jit(name: str, shapes: Sequence[tuple[int, ...]], result: str, device: str, dtype: str) -> Case:
    """A def of under_jit.py inside `jax.jit`, against JAX's own operators there. Both sides wait for each call."""
    jax = _require_jax(device)
    from benchmarks.scans.in_jax import jitted
    from benchmarks.under_jit import PROGRAM

    theirs, flops = {
        "add": (jax.numpy.add, shapes[0][0]),
        "matmul": (jax.numpy.matmul, 2 * int(np.prod(shapes[0])) * shapes[1][-1]),
        "distances": (
            lambda X, C: jax.numpy.sqrt(jax.numpy.square(X[:, None] - C).sum(2)),
            3 * int(np.prod(shapes[0])) * shapes[1][0],
        ),
    }[name]
    arrays = random_arrays(*shapes)
    seeds = [] if result == "forward" else random_arrays(jax.eval_shape(theirs, *arrays).shape)
    ours, peer = (jitted(each, arrays, seeds) for each in (PROGRAM[name], theirs))
    return Case("", "", ours, {"jax.jit": peer}, flops * (2 if seeds else 1), traffic=sum(x.nbytes for x in arrays))
