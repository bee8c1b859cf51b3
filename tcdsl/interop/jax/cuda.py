"""A call as XLA runs it on a GPU: kernels that are loaded on each of JAX's GPUs, and launched through cuda.ll.

register(call, is_shard=False)   ->  CustomCall("tcdsl_cuda_graph", "4f1c...", scratch_bytes=256)

JAX uses one lowering for any of its devices, so the handler picks the code by the stream that it is given.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax

from tcdsl.codegen import abi
from tcdsl.codegen.cuda import CudaModule
from tcdsl.driver.cuda import CudaCall
from tcdsl.driver.dispatch import check_runs_on_gpu
from tcdsl.interop.jax import host, launches
from tcdsl.interop.jax.calls import Call, Slot, code_of
from tcdsl.interop.jax.handler import CustomCall, Entry, Handler, handler_llvm, key_of, linked
from tcdsl.ir.dtypes import NDArray, dtype_of
from tcdsl.runtime import jit
from tcdsl.runtime.arrays import allocator
from tcdsl.runtime.cuda import launch
from tcdsl.runtime.cuda.driver import Device, address_of, error_text, open_device
from tcdsl.runtime.device.array import DeviceArray, Place
from tcdsl.runtime.formulas import evaluator
from tcdsl.support.errors import DeviceError

# Whether XLA may record a call in a CUDA graph is a trait of its target. So there are two, with the same code.
TARGET, GRAPH_TARGET = "tcdsl_cuda", "tcdsl_cuda_graph"

_SCRATCH_ALIGNMENT = 256  # as `Place.allocate` gives it
# A graph has a node for each launch, and XLA records it again when an array has moved. An estimate: no GPU was timed.
_MOST_LAUNCHES_IN_A_GRAPH = 256
_DETERMINISM_FLAGS = "--xla_gpu_deterministic_ops", "--xla_gpu_exclude_nondeterministic_ops"
_DRIVER_FUNCTIONS = (
    *("cuStreamGetCtx", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuLaunchKernel"),
    *("cuMemsetD32Async", "cuMemcpyDtoHAsync_v2", "cuStreamSynchronize"),
)
# How a call ends, if neither with 0 nor with an error of the driver's.
_FAILED_CHECK, _OTHER_GPU, _UNALIGNED = -1, -2, -3


class _Details(ctypes.Structure):
    """%Details of cuda.ll, and after that the number of the GPU."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
        ("driver", ctypes.POINTER(ctypes.c_void_p)),
        ("launches", ctypes.c_void_p),
        ("entries", ctypes.POINTER(ctypes.c_void_p)),
        ("error_offset", ctypes.c_int64),
        ("device", ctypes.c_int64),
    )


class _Ending(ctypes.Structure):
    """%Call of cuda.ll, up to the addresses."""

    _fields_ = (
        ("status", ctypes.c_int64),
        ("stream", ctypes.c_void_p),
        ("details", ctypes.POINTER(_Details)),
        ("error_address", ctypes.c_int64),
        ("launch_count", ctypes.c_int64),
        ("error_record", ctypes.c_int64 * abi.ERROR_WORDS),
    )


def register(call: Call, is_shard: bool) -> CustomCall:
    """In a process without GPUs, which can only look at the lowering or export it, nothing is loaded."""
    check_runs_on_gpu(call.routine, "a GPU")
    prepared, symbols = call.code or code_of(call.runnable(on_gpu=True))
    assert isinstance(prepared, CudaCall)
    prepared = prepared.at_sizes(symbols)
    placed, modules = _modules(prepared)
    if _wants_determinism() and not all(entry.is_reproducible for each in modules.values() for entry in each.entries):
        prepared = prepared.deterministic.at_sizes(symbols)
        placed, modules = _modules(prepared)
    needed = evaluator([launch.scratch_bytes(module) for module in modules.values()], len(symbols))(*symbols)
    scratch_bytes = max(needed) + _SCRATCH_ALIGNMENT
    llvm = {source: launches.launches_llvm(module, symbols) for source, module in modules.items()}
    key = key_of(prepared, is_shard, sorted(map(list, llvm.items())), list(symbols), scratch_bytes)
    if placed and not handler().has(key):
        code = {source: linked(text, [launches.ENTRY]) for source, text in llvm.items()}
        items: list[_Details] = []
        for device, module in placed.items():
            items.append(_load(module, device, code[module.source], symbols, items[-1] if items else None))
        fail = functools.partial(_fail, call.without_constants(), prepared, symbols)
        count = len(prepared.inputs) + len(prepared.outputs)
        handler().add(key, Entry(count, scratch_bytes, items[-1], (items, code), fail, is_shard))
    fits_a_graph = all(_fits_a_graph(module, symbols) for module in modules.values())
    return CustomCall(GRAPH_TARGET if fits_a_graph else TARGET, key, scratch_bytes)


def local_gpus() -> list[int]:
    """The driver's numbers for those that JAX uses in this process."""
    try:
        return [device.local_hardware_id for device in jax.local_devices(backend="cuda")]
    except RuntimeError:
        return []


def _wants_determinism() -> bool:
    """A lowering is not told the options of the compilation that follows, so only those of the process count."""
    flags = dict(word.partition("=")[::2] for word in os.environ.get("XLA_FLAGS", "").split())
    return any(flags.get(name, "false").strip("\"'").lower() in ("", "true", "1") for name in _DETERMINISM_FLAGS)


def _modules(prepared: CudaCall) -> tuple[Mapping[Device, CudaModule], Mapping[str, CudaModule]]:
    """That of each GPU, and the distinct ones by their text. A GPU that cannot run it is left out, unless none can."""
    placed, refusals = {}, []
    for device in map(open_device, local_gpus()):
        try:
            placed[device] = prepared.module_for(device)
        except DeviceError as refusal:
            refusals.append(refusal)
    if refusals and not placed:
        raise refusals[0]
    return placed, {module.source: module for module in placed.values() or [prepared.module()]}


def _load(
    module: CudaModule, device: Device, code: jit.LinkedCode, symbols: Sequence[int], following: _Details | None
) -> _Details:
    can_fail = any(entry.can_fail for entry in module.entries)
    return _Details(
        next=ctypes.addressof(following) if following else None,
        context=device.context_handle,
        driver=_pointers([address_of(name) for name in _DRIVER_FUNCTIONS]),
        launches=code.addresses[launches.ENTRY],
        entries=_pointers(launch.load_for_good(module, device)),
        error_offset=evaluator(launch.error_record_offset(module), len(symbols))(*symbols) if can_fail else -1,
        device=device.number,
    )


def _pointers(values: Sequence[int]) -> Any:
    return (ctypes.c_void_p * len(values))(*values)


def _fits_a_graph(module: CudaModule, symbols: Sequence[int]) -> bool:
    """A check has to wait, which a recording cannot. XLA refuses a recording that holds nothing."""
    order = launch.launch_order(module, len(symbols))(*symbols)
    grids = [grid[0] for _, grid, _ in itertools.islice(order, _MOST_LAUNCHES_IN_A_GRAPH + 1)]
    return any(grids) and len(grids) <= _MOST_LAUNCHES_IN_A_GRAPH and not any(e.can_fail for e in module.entries)


def _fail(call: Call, prepared: CudaCall, symbols: Sequence[int], words: int) -> NoReturn:
    ending = _Ending.from_address(words)
    if ending.status == _UNALIGNED:
        raise DeviceError(f"XLA has given {call} an array whose address is not a multiple of 16")
    if ending.status == _OTHER_GPU:
        hint = 'it needs sm_75 or later, and no earlier one than a Kernel\'s target names; "cuda" fits any'
        raise DeviceError(f"{call} has no code for the GPU that XLA runs it on", hint=hint)
    if ending.status != _FAILED_CHECK:
        raise DeviceError(f"the CUDA driver failed in a call of {call}", note=error_text(ending.status))
    if call.parent:
        place, operands = Place(ending.details.contents.device), call.operands_at(words + ctypes.sizeof(_Ending))
        host.repeat_parent(call, [_downloaded(place, slot, address) for slot, address in operands])
    failure = launch.failure_in(ending.error_record)
    assert failure
    raise prepared.error(*failure, symbols)


def _downloaded(place: Place, slot: Slot, address: int) -> NDArray:
    shape, strides = slot.layout
    array: NDArray = allocator(shape, dtype_of(slot.type), strides)()
    DeviceArray(address, shape, array.strides, array.dtype, place, None).download_into(array)
    return array


def llvm() -> str:
    names = {
        **{name: number for number, name in enumerate(_DRIVER_FUNCTIONS)},
        **{"TARGET": TARGET, "GRAPH_TARGET": GRAPH_TARGET},
        **{"FAILED_CHECK": _FAILED_CHECK, "OTHER_GPU": _OTHER_GPU, "UNALIGNED": _UNALIGNED},
        "ERROR_WORDS": abi.ERROR_WORDS,
        "CALL_WORDS": ctypes.sizeof(_Ending) // 8 + 1,
        "LAUNCHES_PER_LOOK": launch.LAUNCHES_PER_LOOK,
    }
    return handler_llvm("cuda.ll", _SCRATCH_ALIGNMENT, names)


def handler() -> Handler:
    with jit.lock:  # so that there is only one
        return _handler()


@functools.cache
def _handler() -> Handler:
    # The plugin refuses traits that come with a registration. XLA also asks the function itself for them.
    return Handler("CUDA", [TARGET, GRAPH_TARGET], llvm())
