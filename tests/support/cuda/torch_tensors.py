"""PyTorch's CUDA tensors, where there may be no GPU."""

import contextlib

import pytest
import torch
from torch.backends import cuda, cudnn

from tests.support.cuda.device_arrays import adopt
from tests.support.cuda.toolchain import ON_GPU

HAS_NEW_SETTINGS = hasattr(torch.backends, "fp32_precision")
needs_real_gpu = pytest.mark.skipif(not ON_GPU, reason="it needs a real GPU")


def pass_for_cuda(driver, patch):
    """Every tensor says that it is on cuda:0, and the driver takes its memory. PyTorch's own kernels are the CPU's."""
    data_ptr, device = torch.Tensor.data_ptr, torch.device("cuda", 0)

    def on_cpu(function):
        def call(*args, **options):
            assert options.pop("device", device) == device
            return function(*[x for x in args if not isinstance(x, torch.device)], **options)

        return call

    for name, value in {"is_cuda": True, "is_cpu": False, "device": device}.items():
        patch.setattr(torch.Tensor, name, property(lambda tensor, value=value: value))
    patch.setattr(torch.Tensor, "get_device", lambda tensor: 0)
    patch.setattr(torch.Tensor, "data_ptr", lambda tensor: adopt(driver, tensor) or data_ptr(tensor))
    patch.setattr(torch.Tensor, "to", on_cpu(torch.Tensor.to))
    for name in ("empty_strided", "empty_permuted", "full", "scalar_tensor"):
        patch.setattr(torch, name, on_cpu(getattr(torch, name)))
    patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda number: 0, raising=False)


@contextlib.contextmanager
def autocast():
    """`torch.autocast("cuda")` turns itself off where there is no GPU."""
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


def restore_tf32_defaults():
    if HAS_NEW_SETTINGS:
        torch.backends.fp32_precision = cudnn.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    cudnn.enabled = cudnn.allow_tf32 = True
    if HAS_NEW_SETTINGS:
        cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
