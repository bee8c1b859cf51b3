"""Loop IR to LLVM IR text: `print_llvm(kernel, cpu)`."""

from tcdsl.codegen.llvm.printer import print_llvm

__all__ = ["print_llvm"]
