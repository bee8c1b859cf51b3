"""The loop IR as CUDA C."""

from tcdsl.codegen.cuda.module import CudaModule, Entry, Pointer

__all__ = ["CudaModule", "Entry", "Pointer"]
