"""The loop IR as CUDA C."""

from tcdsl.codegen.cuda.module import CudaModule, Entry, EntryLoop, Pointer
from tcdsl.codegen.cuda.printer import print_cuda

__all__ = ["CudaModule", "Entry", "EntryLoop", "Pointer", "print_cuda"]
