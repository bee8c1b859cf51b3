"""The loop IR as CUDA C."""

from tcdsl.codegen.cuda.module import CudaModule, Entry, Pointer
from tcdsl.codegen.cuda.printer import print_cuda

__all__ = ["CudaModule", "Entry", "Pointer", "print_cuda"]
