"""The convolutions of `torch.nn.functional` and their gradients from `torch.nn.grad`.

O = conv2d(I, W, B, stride=2, padding="same")
d_W = conv2d_weight(I, W.shape, d_O, stride=2, padding="same")

Beyond PyTorch, `padding` may be "same" at any stride, or a (before, after) pair for each dimension, and
`channels_last=True` means TensorFlow's axes: data (N, *spatial, C) and filters (*spatial, C / groups, M).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from tcdsl.ops.conv_calls import convolve, input_gradient, weight_gradient
from tcdsl.ops.views import Array

Ints: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[Ints]


def conv1d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """Cross-correlate `input` (N, C, X) with `weight` (M, C / groups, KX), and add `bias` (M)."""
    return convolve(input, weight, bias, (1, False, stride, padding, 0, dilation, groups, channels_last))


def conv2d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """Cross-correlate `input` (N, C, Y, X) with `weight` (M, C / groups, KY, KX), and add `bias` (M)."""
    return convolve(input, weight, bias, (2, False, stride, padding, 0, dilation, groups, channels_last))


def conv3d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """Cross-correlate `input` (N, C, Z, Y, X) with `weight` (M, C / groups, KZ, KY, KX), and add `bias` (M)."""
    return convolve(input, weight, bias, (3, False, stride, padding, 0, dilation, groups, channels_last))


def conv_transpose1d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """The transpose of `conv1d`, for `input` (N, C, X) and `weight` (C, M / groups, KX)."""
    return convolve(input, weight, bias, (1, True, stride, padding, output_padding, dilation, groups, channels_last))


def conv_transpose2d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """The transpose of `conv2d`, for `input` (N, C, Y, X) and `weight` (C, M / groups, KY, KX)."""
    return convolve(input, weight, bias, (2, True, stride, padding, output_padding, dilation, groups, channels_last))


def conv_transpose3d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """The transpose of `conv3d`, for `input` (N, C, Z, Y, X) and `weight` (C, M / groups, KZ, KY, KX)."""
    return convolve(input, weight, bias, (3, True, stride, padding, output_padding, dilation, groups, channels_last))


def conv1d_input(
    input_size: Sequence[int],
    weight: Array,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """The gradient of `conv1d` with respect to an input of the shape `input_size`."""
    return input_gradient(
        input_size, weight, grad_output, (1, False, stride, padding, 0, dilation, groups, channels_last)
    )


def conv2d_input(
    input_size: Sequence[int],
    weight: Array,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """The gradient of `conv2d` with respect to an input of the shape `input_size`."""
    return input_gradient(
        input_size, weight, grad_output, (2, False, stride, padding, 0, dilation, groups, channels_last)
    )


def conv3d_input(
    input_size: Sequence[int],
    weight: Array,
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """The gradient of `conv3d` with respect to an input of the shape `input_size`."""
    return input_gradient(
        input_size, weight, grad_output, (3, False, stride, padding, 0, dilation, groups, channels_last)
    )


def conv1d_weight(
    input: Array,
    weight_size: Sequence[int],
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """The gradient of `conv1d` with respect to a weight of the shape `weight_size`."""
    return weight_gradient(
        input, weight_size, grad_output, (1, False, stride, padding, 0, dilation, groups, channels_last)
    )


def conv2d_weight(
    input: Array,
    weight_size: Sequence[int],
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """The gradient of `conv2d` with respect to a weight of the shape `weight_size`."""
    return weight_gradient(
        input, weight_size, grad_output, (2, False, stride, padding, 0, dilation, groups, channels_last)
    )


def conv3d_weight(
    input: Array,
    weight_size: Sequence[int],
    grad_output: Array,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
) -> Array:
    """The gradient of `conv3d` with respect to a weight of the shape `weight_size`."""
    return weight_gradient(
        input, weight_size, grad_output, (3, False, stride, padding, 0, dilation, groups, channels_last)
    )
