"""CUDA C loaded onto one GPU and launched on addresses.

loaded = LoadedModule(module, open_device(0), symbol_count=1)
scratch_bytes, launches = loaded.at_sizes(1000)
with loaded.device.queue(0) as queue:
    loaded.run(queue, [x, y], scratch, launches)   ->   None, or (site, details) after a failed check
"""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import TypeAlias

from tcdsl.arith.extents import Extent, pieces, size_of
from tcdsl.codegen import abi
from tcdsl.codegen.cuda import CudaModule, Entry
from tcdsl.ir.loops.nodes import Space
from tcdsl.runtime.cuda.driver import Device, Queue, Resource
from tcdsl.runtime.cuda.nvrtc import compile_cuda
from tcdsl.runtime.cuda.toolkit import nvrtc_version
from tcdsl.runtime.formulas import evaluator
from tcdsl.support.errors import DeviceError

_ERROR_BYTES = 8 * abi.ERROR_WORDS
_SCRATCH, _NUMBER = -2, -1  # after a call's addresses

# Where the error record is in scratch memory, and for each entry its grid and its parameters. A parameter is the place
# of an address, and what to add to that.
Launches: TypeAlias = tuple[int, Sequence[tuple[tuple[int, int, int], Sequence[tuple[int, int]]]]]

# Nothing says when a CUDA graph is gone, so the modules that one has captured stay loaded.
_captured: set[LoadedModule] = set()


def scratch_bytes(module: CudaModule) -> Extent:
    """Scratch memory holds the workspace, then the error record if an entry can fail."""
    can_fail = any(entry.can_fail for entry in module.entries)
    return _error_offset(module) + _ERROR_BYTES if can_fail else module.workspace_bytes


def _error_offset(module: CudaModule) -> Extent:
    return pieces(module.workspace_bytes, 8) * 8


def _parameters(entry: Entry, error_offset: Extent) -> list[tuple[Extent, Extent]]:
    pointers = [(p.position, 0) if p.space is Space.ARGUMENT else (_SCRATCH, p.position) for p in entry.pointers]
    return [*pointers, *[(_SCRATCH, error_offset)] * entry.can_fail, *((_NUMBER, size_of(s)) for s in entry.symbols)]


class LoadedModule(Resource):
    """A module's entries, which are unloaded with this object. Several threads may run them at once."""

    def __init__(self, module: CudaModule, device: Device, symbol_count: int = 0) -> None:
        super().__init__(device)
        error_offset = _error_offset(module)
        launches = [(entry.grid, _parameters(entry, error_offset)) for entry in module.entries]
        # From the symbols' values to the bytes of scratch memory, and the Launches.
        self.at_sizes = evaluator((scratch_bytes(module), (error_offset, launches)), symbol_count)
        self.is_reproducible = all(entry.is_reproducible for entry in module.entries)
        self._can_fail = any(entry.can_fail for entry in module.entries)
        self._entries = module.entries
        if not module.entries:
            return
        device.check_driver(nvrtc_version())
        binary = compile_cuda(module.source, device.arch)
        for entry in module.entries:
            needed = entry.shared_bytes + binary.usage[entry.symbol].shared_bytes
            if needed > device.shared_bytes:
                message = f"the kernel needs {needed} bytes of shared memory, but {device} has {device.shared_bytes}"
                raise DeviceError(message, hint='compile with target="cuda", which fits the GPU that runs it')
        pycuda = device.pycuda
        with device:
            # Each function keeps the module alive. Only `_owned` may hold them, so that they go inside the context.
            self._owned += map(pycuda.module_from_buffer(binary.cubin).get_function, [e.symbol for e in module.entries])
            for function, entry in zip(self._owned, self._entries, strict=True):
                function.prepare("P" * (len(entry.pointers) + entry.can_fail) + "q" * len(entry.symbols))
                if entry.shared_bytes:
                    function.set_attribute(pycuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, entry.shared_bytes)

    def run(
        self, queue: Queue, addresses: Sequence[int], scratch: int, launches: Launches
    ) -> tuple[int, Sequence[int]] | None:
        """It returns before the GPU is done, unless the module has run-time checks."""
        if queue.is_capturing():
            if self._can_fail:
                message = "a kernel with run-time checks waits for the GPU, so it cannot be captured in a CUDA graph"
                raise DeviceError(message, hint="call it outside the capture, or give its lookups a default with ??")
            _captured.add(self)
        error_offset, shapes = launches
        if self._can_fail:
            queue.zero(scratch + error_offset, _ERROR_BYTES)
        bases, stream = (*addresses, scratch, 0), queue.stream
        for function, entry, (grid, parameters) in zip(self._owned, self._entries, shapes, strict=True):
            if grid[0]:
                values = [bases[base] + offset for base, offset in parameters]
                function.prepared_async_call(grid, entry.block, stream, *values, shared_size=entry.shared_bytes)
        if self._can_fail:
            record = array.array("q", bytes(_ERROR_BYTES))
            queue.download(record, scratch + error_offset)
            if record[0]:
                return record[0] - 1, record[2 : 2 + record[1]].tolist()
        return None
