"""Whether PyTorch's settings now let its own CUDA operators multiply float32 values as TF32.

is_allowed("conv"), is_allowed("matmul")   ->  True, False   by default
"""

from __future__ import annotations

import torch

from tcdsl.driver.options import is_precision_chosen

PRODUCTS = ("conv", "matmul", "half_attention")

# From PyTorch 2.9. It reflects the older flags too, whose own getters raise once both kinds have been set.
_fp32_precision = getattr(torch._C, "_get_fp32_precision_getter", None)


def is_allowed(product: str) -> bool:
    if product == "half_attention":  # whose fused kernels round the weights to the type of the values
        return bool(torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.mem_efficient_sdp_enabled())
    # Without cuDNN, PyTorch convolves by matrix products. `torch.export` switches it off only while it traces.
    if product == "conv" and not (torch.backends.cudnn.enabled or torch.compiler.is_exporting()):
        product = "matmul"
    if _fp32_precision is not None:
        return bool(_fp32_precision("cuda", product) == "tf32")
    return bool((torch.backends.cudnn if product == "conv" else torch.backends.cuda.matmul).allow_tf32)


def is_default(product: str) -> bool:
    """It is allowed, and tcdsl's own options name no precision."""
    return not is_precision_chosen() and is_allowed(product)
