"""An equation as XLA's custom call, with a buffer for each of the kernel's arrays and one for scratch memory.

y = tcdsl[call=f] x   ->  %y, %scratch = stablehlo.custom_call @tcdsl(%x) {key = "4f1c..."}

An array in another order than row-major is transposed to it. That undoes the transpose which made it, as XLA finds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from tcdsl.driver.cpu import CpuCall
from tcdsl.interop.jax import cpu, host, meshes
from tcdsl.interop.jax.calls import Call, Slot
from tcdsl.interop.jax.handler import CustomCall
from tcdsl.ir.dtypes import dtype_of
from tcdsl.support.errors import DeviceError

# In place of an array that is empty or never read. A kernel with run-time sizes may read one element of an empty one.
_SPARE_BYTES = 16


def on_cpu(ctx: Any, *operands: Any, call: Call) -> Sequence[Any]:
    runnable = call.runnable()
    if not isinstance(runnable.prepared, CpuCall):
        return _through_python(ctx, operands, call)
    return _custom_call(ctx, operands, call, cpu.register(call, runnable, any(map(meshes.is_shard, ctx.avals_in))))


def on_cuda(ctx: Any, *operands: Any, call: Call) -> Sequence[Any]:
    from tcdsl.interop.jax import cuda  # a slow import, which the CPU does without

    return _custom_call(ctx, operands, call, cuda.register(call, any(map(meshes.is_shard, ctx.avals_in))))


def elsewhere(ctx: Any, *operands: Any, call: Call) -> NoReturn:
    platform = next(name for name in ctx.platforms or ctx.module_context.platforms if name not in ("cpu", "cuda"))
    raise DeviceError(
        f"{call} is being traced for {platform}, but tcdsl runs only on the CPU and on CUDA",
        hint='place the arrays with jax.device_put(x, jax.devices("cpu")[0])',
    )


def _custom_call(ctx: Any, operands: Sequence[Any], call: Call, custom: CustomCall) -> Sequence[Any]:
    pairs = zip(call.arguments, call.spread(operands), strict=True)
    inputs = [_input(slot, operand) for slot, operand in pairs if isinstance(slot, Slot)]
    outputs = [_buffer(slot) if 0 not in slot.shape else _bytes(_SPARE_BYTES) for slot in call.results]
    inner = ctx.replace(avals_in=[aval for _, aval in inputs], avals_out=[*outputs, _bytes(custom.scratch_bytes)])
    *results, _ = jax.ffi.ffi_lowering(custom.target)(inner, *[buffer for buffer, _ in inputs], key=custom.key)
    return list(map(_output, call.results, results, ctx.avals_out))


def _buffer(slot: Slot) -> Any:
    """Its dimensions are in the order that they have in memory."""
    return ShapedArray(tuple([slot.shape[axis] for axis in slot.order]), dtype_of(slot.type))


def _bytes(count: int) -> Any:
    return ShapedArray((count,), np.dtype(np.uint8))


def _input(slot: Slot, operand: Any) -> tuple[Any, Any]:
    """A buffer and its type."""
    if operand is not None and 0 not in slot.shape:
        given = ir.RankedTensorType(operand.type)
        if slot.type.bytes > 1 and given.element_type == mlir.dtype_to_ir_type(np.dtype(np.uint8)):
            return operand, _bytes(given.shape[0])  # from `eager`: the bytes of an array that JAX would narrow
        return _converted(_transposed(operand, slot.order), dtype_of(slot.type)), _buffer(slot)
    data = slot.data or bytes(_SPARE_BYTES)
    return mlir.ir_constant(np.frombuffer(data, np.uint8)), _bytes(len(data))


def _output(slot: Slot, buffer: Any, aval: Any) -> Any:
    if 0 in slot.shape:
        return mlir.ir_constant(np.zeros(aval.shape, aval.dtype))
    return _transposed(_converted(buffer, aval.dtype), np.argsort(slot.order).tolist())


def _transposed(value: Any, axes: Sequence[int]) -> Any:
    return value if list(axes) == sorted(axes) else stablehlo.transpose(value, ir.DenseI64ArrayAttr.get(list(axes)))


def _converted(value: Any, dtype: np.dtype[Any]) -> Any:
    """Between 64 bits and the 32 that JAX may have for them."""
    wanted = ir.RankedTensorType.get(ir.RankedTensorType(value.type).shape, mlir.dtype_to_ir_type(dtype))
    return value if value.type == wanted else stablehlo.convert(wanted, value)


def _through_python(ctx: Any, operands: Sequence[Any], call: Call) -> Sequence[Any]:
    """For a Kernel whose target is the interpreter, or a GPU to which it copies its arrays."""
    results = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in ctx.avals_out]

    def called(*arrays: Any) -> Any:
        return jax.pure_callback(lambda *given: host.run(call, given), results, *arrays)

    lowered: Sequence[Any] = mlir.lower_fun(called, multiple_results=True)(ctx, *operands)
    return lowered
