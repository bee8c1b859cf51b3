"""The operators of `torch.nn.functional`, for any kind of array, as thin wrappers over library/*.tc.

ops.conv2d(images, filters, bias, stride=2, padding=1)

A wrapper checks its options and makes views. All arithmetic is in a formula, and every gradient is derived.
"""

from tcdsl.ops.conv import (
    conv1d,
    conv1d_input,
    conv1d_weight,
    conv2d,
    conv2d_input,
    conv2d_weight,
    conv3d,
    conv3d_input,
    conv3d_weight,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)

__all__ = [
    "conv1d",
    "conv1d_input",
    "conv1d_weight",
    "conv2d",
    "conv2d_input",
    "conv2d_weight",
    "conv3d",
    "conv3d_input",
    "conv3d_weight",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
]
