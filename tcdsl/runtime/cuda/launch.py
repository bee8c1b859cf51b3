"""CUDA C loaded onto one GPU and launched on addresses.

loaded = LoadedModule(module, open_device(0), symbol_count=1)
scratch_bytes, launches = loaded.at_sizes(1000)
with loaded.device.queue(0) as queue:
    loaded.run(queue, [x, y], scratch, launches)   ->   None, or (site, details) after a failed check
"""

from __future__ import annotations

import array
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from tcdsl.arith.extents import Extent, pieces, size_of
from tcdsl.codegen import abi
from tcdsl.codegen.cuda import CudaModule, Entry, EntryLoop
from tcdsl.ir.loops.nodes import Space
from tcdsl.runtime.cuda.driver import Device, Queue, Resource
from tcdsl.runtime.cuda.nvrtc import compile_cuda
from tcdsl.runtime.cuda.toolkit import nvrtc_version
from tcdsl.runtime.formulas import FunctionText, evaluator
from tcdsl.support.errors import DeviceError

_ERROR_BYTES = 8 * abi.ERROR_WORDS
_SCRATCH, _NUMBER = -2, -1  # after a call's addresses
_LAUNCHES_PER_LOOK = 1024  # at the error record; about what a stream queues before the host has to wait anyway

# An entry's number, its grid and its parameters. A parameter is the place of an address, and what to add to that.
_Launch: TypeAlias = tuple[int, tuple[int, int, int], Sequence[tuple[int, int]]]
# Where the error record is in scratch memory, and the launches of one call.
Launches: TypeAlias = tuple[int, Iterator[_Launch]]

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


def _launch_order(module: CudaModule, symbol_count: int) -> Callable[..., Iterator[_Launch]]:
    """A generator function of the symbols' values, so that a million turns take no more memory than one."""
    text = FunctionText(f"s{number}" for number in range(symbol_count))
    numbers, error_offset = itertools.count(), _error_offset(module)

    def write(steps: Iterable[Entry | EntryLoop]) -> None:
        for step in steps:
            if isinstance(step, EntryLoop):
                with text.loop(step.turn, step.is_reversed):
                    write(step.steps)
            else:
                text.add(f"yield {text.value((next(numbers), step.grid, _parameters(step, error_offset)))}")

    write(module.steps)
    text.add("yield from ()")
    return text.function()


def _failure(queue: Queue, address: int) -> tuple[int, Sequence[int]] | None:
    """From the error record, once the GPU has caught up."""
    record = array.array("q", bytes(_ERROR_BYTES))
    queue.download(record, address)
    return (record[0] - 1, record[2 : 2 + record[1]].tolist()) if record[0] else None


class LoadedModule(Resource):
    """A module's entries, which are unloaded with this object. Several threads may run them at once."""

    def __init__(self, module: CudaModule, device: Device, symbol_count: int = 0) -> None:
        super().__init__(device)
        self._scratch = evaluator((scratch_bytes(module), _error_offset(module)), symbol_count)
        self._launches = _launch_order(module, symbol_count)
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

    def at_sizes(self, *symbols: int) -> tuple[int, Launches]:
        """The bytes of scratch memory for one call, and its launches."""
        size, error_offset = self._scratch(*symbols)
        return size, (error_offset, self._launches(*symbols))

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
        for count, (number, grid, parameters) in enumerate(shapes, 1):
            if grid[0]:
                function, entry = self._owned[number], self._entries[number]
                values = [bases[base] + offset for base, offset in parameters]
                function.prepared_async_call(grid, entry.block, stream, *values, shared_size=entry.shared_bytes)
            if self._can_fail and count % _LAUNCHES_PER_LOOK == 0 and _failure(queue, scratch + error_offset):
                break
        return _failure(queue, scratch + error_offset) if self._can_fail else None
