"""From a convolution's shapes and options to the shapes and static scalars of its formula, or a ShapeError.

found = geometry((8, 6, 9), (4, 3, 3), (1, False, 2, "same", 0, 1, 2, False))
found.result, found.grouped_result   ->  (8, 4, 5), (8, 2, 2, 1, 1, 5)
"""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from tcdsl.ops.options import integer, items, per_axis, spread
from tcdsl.support.errors import ShapeError

Shape: TypeAlias = tuple[int, ...]

# The spatial rank and whether it is transposed; then, as the caller gave them,
# stride, padding, output_padding, dilation, groups and channels_last.
Options: TypeAlias = tuple[int, bool, Any, Any, Any, Any, Any, Any]


class Axes(NamedTuple):
    """The permutations between the caller's axes and PyTorch's. None stands for no change."""

    inward: Shape | None = None
    outward: Shape | None = None


class Geometry(NamedTuple):
    """Plain shapes have PyTorch's axes, and grouped ones the formula's."""

    batched: bool
    channels: int  # of the result
    data_axes: Axes
    weight_axes: Axes
    input: Shape
    weight: Shape
    result: Shape
    grouped_input: Shape
    grouped_weight: Shape
    grouped_result: Shape
    statics: tuple[int, ...]


def geometry(input: Shape, weight: Shape, options: Options) -> Geometry:
    """`input` and `weight` are shapes in the caller's axes."""
    torch = sys.modules.get("torch")
    is_traced = torch is not None and torch.compiler.is_compiling()
    if is_traced or type(options[-1]) is not bool or not _is_plain(options[2:-1]):
        return _geometry(input, weight, options)
    return _remembered(input, weight, options)


def reorder(shape: Shape, order: Shape | None) -> Shape:
    return tuple(shape) if order is None else tuple([shape[axis] for axis in order])


def _is_plain(values: tuple[Any, ...]) -> bool:
    """Can they be a key? Lists cannot, and 1.0 or True would pass for 1."""
    for value in values:
        kind = type(value)
        if not (kind is int or kind is str or (kind is tuple and _is_plain(value))):
            return False
    return True


def _geometry(input: Shape, weight: Shape, options: Options) -> Geometry:
    try:
        return _work_out(input, weight, options)
    except ShapeError as error:
        name = f"conv{'_transpose' if options[1] else ''}{options[0]}d"
        note = f"the input's shape is {tuple(input)} and the weight's is {tuple(weight)}"
        raise ShapeError(f"{name}: {error}", note=note) from None


_remembered = lru_cache(1024)(_geometry)


def _work_out(input: Shape, weight: Shape, options: Options) -> Geometry:
    rank, transposed, stride, padding, output_padding, dilation, groups, channels_last = options
    if len(input) not in (rank + 1, rank + 2):
        raise ShapeError(f"input must have {rank + 2} dimensions, or {rank + 1} without a batch, but has {len(input)}")
    if len(weight) != rank + 2:
        raise ShapeError(f"weight must have {rank + 2} dimensions, but has {len(weight)}")
    if not isinstance(channels_last, bool):
        raise ShapeError(f"channels_last must be True or False, but is {channels_last!r}")
    batched = len(input) == rank + 2
    data_axes, weight_axes = _tensorflow_axes(rank, batched) if channels_last else (Axes(), Axes())
    input, weight = reorder(input, data_axes.inward), reorder(weight, weight_axes.inward)
    batch, sizes, taps = input[: -rank - 1], input[-rank:], weight[2:]

    groups = integer(groups, "groups", 1)
    channels = _result_channels(input[-rank - 1], weight, groups, transposed)
    strides, dilations = per_axis(stride, "stride", rank, 1), per_axis(dilation, "dilation", rank, 1)
    extras, pads = per_axis(output_padding, "output_padding", rank), _paddings(padding, rank)
    if min(sizes) == 0:
        raise ShapeError("input has an empty spatial dimension; only the batch may be empty")
    if min(taps) == 0:
        raise ShapeError("weight has an empty spatial dimension; a kernel's size must be at least 1")
    extents, befores = [], []
    for axis in range(rank):
        size, step, reach = sizes[axis], strides[axis], dilations[axis] * (taps[axis] - 1) + 1
        if transposed:
            _check_output_padding(extras[axis], step, dilations[axis], pads[axis])
            extent, before = _transposed_axis(size, reach, step, pads[axis], extras[axis])
        else:
            extent, before = _plain_axis(size, reach, step, pads[axis])
        extents.append(extent)
        befores.append(before)

    count, ones, zeros = batch or (1,), (1,) * (3 - rank), (0,) * (3 - rank)
    return Geometry(
        batched,
        channels,
        data_axes,
        weight_axes,
        input,
        weight,
        (*batch, channels, *extents),
        (*count, groups, input[-rank - 1] // groups, *ones, *sizes),
        (groups, weight[0] // groups, weight[1], *ones, *taps),
        (*count, groups, channels // groups, *ones, *extents),
        (*ones, *extents, *ones, *strides, *zeros, *befores, *ones, *dilations),
    )


def _tensorflow_axes(rank: int, batched: bool) -> tuple[Axes, Axes]:
    batch, first = ((0,), 1) if batched else ((), 0)
    data = Axes(
        (*batch, first + rank, *range(first, first + rank)), (*batch, *range(first + 1, first + rank + 1), first)
    )
    return data, Axes((rank + 1, rank, *range(rank)), (*range(2, rank + 2), 1, 0))


def _result_channels(channels: int, weight: Shape, groups: int, transposed: bool) -> int:
    taken, made = (weight[0], weight[1] * groups) if transposed else (weight[1] * groups, weight[0])
    if weight[0] == 0 or weight[0] % groups:
        side = "input" if transposed else "output"
        raise ShapeError(f"weight has {weight[0]} {side} channels, which is not a positive multiple of groups={groups}")
    if made == 0:
        raise ShapeError("weight has no output channels")
    if channels != taken:
        raise ShapeError(f"with groups={groups}, weight takes {taken} channels, but input has {channels}")
    return made


def _paddings(padding: Any, rank: int) -> list[Shape | None]:
    """For each axis, the cells before and after; None for "same"."""
    if not isinstance(padding, str):
        return [_pair(item) for item in spread(padding, "padding", rank)]
    if padding not in ("same", "valid"):
        raise ShapeError(f'padding must be "same", "valid" or numbers, but is {padding!r}')
    return [None if padding == "same" else (0, 0) for _ in range(rank)]


def _pair(item: Any) -> Shape:
    pair = items(item)
    if pair is not None and len(pair) != 2:
        raise ShapeError(f"the padding of one dimension must be a number or a (before, after) pair, but is {pair}")
    return tuple([integer(cells, "padding") for cells in pair or (item, item)])


def _plain_axis(size: int, reach: int, stride: int, pad: Shape | None) -> tuple[int, int]:
    """The result's size, and the padding before."""
    if pad is None:
        extent = (size + stride - 1) // stride
        return extent, max((extent - 1) * stride + reach - size, 0) // 2
    padded = size + pad[0] + pad[1]
    if reach > padded:
        raise ShapeError(f"the kernel spans {reach} cells with its dilation, but input has {padded} with its padding")
    return (padded - reach) // stride + 1, pad[0]


def _transposed_axis(size: int, reach: int, stride: int, pad: Shape | None, extra: int) -> tuple[int, int]:
    if pad is None:
        return size * stride, _plain_axis(size * stride, reach, stride, None)[1]
    full = (size - 1) * stride + reach + extra
    if full <= pad[0] + pad[1]:
        raise ShapeError(f"padding cuts {pad[0] + pad[1]} cells from a result of {full}, which leaves nothing")
    return full - pad[0] - pad[1], pad[0]


def _check_output_padding(extra: int, stride: int, dilation: int, pad: Shape | None) -> None:
    if extra >= max(stride, dilation):
        raise ShapeError(f"output_padding must be below the stride ({stride}) or dilation ({dilation}), but is {extra}")
    if extra and pad is None:
        raise ShapeError(f'output_padding must be 0 with padding="same", which fixes the size, but is {extra}')
