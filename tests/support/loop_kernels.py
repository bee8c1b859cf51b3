"""Building loop kernels by hand, and running them on NumPy arrays."""

from tcdsl.codegen.abi import max_chunks
from tcdsl.codegen.llvm import print_llvm
from tcdsl.ir.loops.nodes import Buffer, Literal, LoopKernel, Name, Operation, Space
from tcdsl.ir.types import Type
from tcdsl.runtime.jit import compile_object
from tcdsl.runtime.launch import LoadedKernel
from tcdsl.runtime.targets import cpu_target


def index(value):
    return Name(value, Type.INT64) if isinstance(value, str) else Literal(value, Type.INT64)


def op(name, *operands, type=None, lanes=None):
    """An operation shaped like its last operand. A plain number is shaped like the one before it."""
    values = []
    for x in operands:
        values.append(Literal(x, values[-1].type, values[-1].lanes) if isinstance(x, int | float) else x)
    if name in ("<", "<=", ">", ">=", "==", "!=", "isnan", "isinf"):
        type = Type.BOOL
    return Operation(name, tuple(values), type or values[-1].type, lanes or values[-1].lanes)


def buffers(*arrays):
    return tuple(Buffer(f"A{k}", Type(a.dtype.name), Space.ARGUMENT, k, a.size) for k, a in enumerate(arrays))


def kernel_of(arguments, body, workspace=0, private=0, name="test"):
    return LoopKernel(name, tuple(arguments), workspace, private, tuple(body))


def load(kernel, cpu=None):
    cpu = cpu or cpu_target(None)
    code = compile_object(print_llvm(kernel, cpu), cpu)
    sizes = kernel.workspace_bytes, kernel.private_bytes
    return LoadedKernel(code, len(kernel.arguments), *sizes, max_chunks(kernel.body))


def call(loaded, *arrays):
    return loaded.run(*(array.ctypes.data for array in arrays))


def run(body, *arrays, cpu=None, workspace=0, private=0):
    return call(load(kernel_of(buffers(*arrays), body, workspace, private), cpu), *arrays)
