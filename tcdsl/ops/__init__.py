"""The operators of `torch.nn.functional`, for any kind of array, as thin wrappers over library/*.tc.

ops.conv2d(images, filters, bias, stride=2, padding=1)

A wrapper checks its options and makes views. All arithmetic is in a formula, and every gradient is derived.
"""

from tcdsl.ops.adaptive_pool import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
)
from tcdsl.ops.attention import scaled_dot_product_attention
from tcdsl.ops.batch_norm import batch_norm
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
from tcdsl.ops.cross_entropy import cross_entropy, linear_cross_entropy
from tcdsl.ops.ctc import ctc_loss
from tcdsl.ops.grid_sample import grid_sample
from tcdsl.ops.linear import embedding, linear
from tcdsl.ops.norm import group_norm, layer_norm, rms_norm
from tcdsl.ops.pool import avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d
from tcdsl.ops.recurrent import lfilter, selective_scan
from tcdsl.ops.softmax import log_softmax, softmax

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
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
    "cross_entropy",
    "ctc_loss",
    "embedding",
    "grid_sample",
    "group_norm",
    "layer_norm",
    "lfilter",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "rms_norm",
    "scaled_dot_product_attention",
    "selective_scan",
    "softmax",
]
