"""CUDA C loaded onto one GPU and launched on addresses.

loaded = LoadedModule(module, open_device(0), symbol_count=1)
scratch_bytes, launches = loaded.at_sizes(1000)
with loaded.device.queue(0) as queue:
    loaded.run(queue, [x, y], scratch, launches)   ->   None, or (site, details) after a failed check
"""

from __future__ import annotations

import array
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from tcdsl.arith.extents import Extent, Turn, pieces, size_of
from tcdsl.codegen import abi
from tcdsl.codegen.cuda import CudaModule, Entry, EntryLoop
from tcdsl.ir.loops.nodes import Space
from tcdsl.runtime.cuda.driver import Device, Queue, Resource
from tcdsl.runtime.cuda.nvrtc import GpuCode, compile_cuda
from tcdsl.runtime.cuda.toolkit import nvrtc_version
from tcdsl.runtime.formulas import FunctionText, evaluator
from tcdsl.support.errors import DeviceError

_ERROR_BYTES = 8 * abi.ERROR_WORDS
SCRATCH, NUMBER = -2, -1  # after a call's addresses
LAUNCHES_PER_LOOK = 1024  # at the error record; about what a stream queues before the host has to wait anyway

# An entry's number, its grid and its parameters. A parameter is the place of an address, and what to add to that.
_Launch: TypeAlias = tuple[int, tuple[int, int, int], Sequence[tuple[int, int]]]
Formulas: TypeAlias = tuple[int, tuple[Extent, int, int], Sequence[tuple[int, Extent]]]  # the same, at any sizes
# Where the error record is in scratch memory, and the launches of one call.
Launches: TypeAlias = tuple[int, Iterator[_Launch]]

# Nothing says when a CUDA graph is gone, so the modules that one has captured stay loaded.
_captured: set[LoadedModule] = set()
_loaded_for_good: dict[Hashable, list[int]] = {}


def scratch_bytes(module: CudaModule) -> Extent:
    """Scratch memory holds the workspace, then the error record if an entry can fail."""
    can_fail = any(entry.can_fail for entry in module.entries)
    return error_record_offset(module) + _ERROR_BYTES if can_fail else module.workspace_bytes


def error_record_offset(module: CudaModule) -> Extent:
    return pieces(module.workspace_bytes, 8) * 8


def _parameters(entry: Entry, error_offset: Extent) -> list[tuple[int, Extent]]:
    pointers: list[tuple[Any, Extent]] = [
        (p.position, 0) if p.space is Space.ARGUMENT else (SCRATCH, p.position) for p in entry.pointers
    ]
    return [*pointers, *[(SCRATCH, error_offset)] * entry.can_fail, *((NUMBER, size_of(s)) for s in entry.symbols)]


def each_launch(module: CudaModule, loop: Callable[[Turn, bool], AbstractContextManager[None]]) -> Iterator[Formulas]:
    """For whoever writes the code that launches. Those in a loop come while its `loop(turn, is_reversed)` is open."""
    numbers, offset = itertools.count(), error_record_offset(module)

    def visit(steps: Iterable[Entry | EntryLoop]) -> Iterator[Formulas]:
        for step in steps:
            if isinstance(step, EntryLoop):
                with loop(step.turn, step.is_reversed):
                    yield from visit(step.steps)
            else:
                yield next(numbers), step.grid, _parameters(step, offset)

    return visit(module.steps)


def launch_order(module: CudaModule, symbol_count: int) -> Callable[..., Iterator[_Launch]]:
    """A generator function of the symbols' values, so that a million turns take no more memory than one."""
    text = FunctionText(f"s{number}" for number in range(symbol_count))
    for launch in each_launch(module, text.loop):
        text.add(f"yield {text.value(launch)}")
    text.add("yield from ()")
    return text.function()


def failure_in(record: Sequence[int]) -> tuple[int, Sequence[int]] | None:
    """The site and the details of the check that wrote these words of an error record, if one did."""
    return (record[0] - 1, list(record[2 : 2 + record[1]])) if record[0] else None


def binary_for(module: CudaModule, device: Device) -> GpuCode:
    device.check_driver(nvrtc_version())
    binary = compile_cuda(module.source, device.arch)
    for entry in module.entries:
        needed = entry.shared_bytes + binary.usage[entry.symbol].shared_bytes
        if needed > device.shared_bytes:
            message = f"the kernel needs {needed} bytes of shared memory, but {device} has {device.shared_bytes}"
            raise DeviceError(message, hint='compile with target="cuda", which fits the GPU that runs it')
    return binary


def load_for_good(module: CudaModule, device: Device) -> list[int]:
    """The driver's handle of each entry, for machine code that launches them. They are never unloaded."""
    if not module.entries:
        return []
    entries = tuple([(entry.symbol, entry.shared_bytes) for entry in module.entries])
    key = device, module.source, entries  # code with run-time sizes is asked for again at each size
    if key not in _loaded_for_good:
        _loaded_for_good[key] = device.load_for_good(binary_for(module, device).cubin, entries)
    return _loaded_for_good[key]


def _failure(queue: Queue, address: int) -> tuple[int, Sequence[int]] | None:
    """From the error record, once the GPU has caught up."""
    record = array.array("q", bytes(_ERROR_BYTES))
    queue.download(record, address)
    return failure_in(record)


class LoadedModule(Resource):
    """A module's entries, which are unloaded with this object. Several threads may run them at once."""

    def __init__(
        self, module: CudaModule, device: Device, symbol_count: int = 0, binary: GpuCode | None = None
    ) -> None:
        super().__init__(device)
        self._scratch = evaluator((scratch_bytes(module), error_record_offset(module)), symbol_count)
        self._launches = launch_order(module, symbol_count)
        self.is_reproducible = all(entry.is_reproducible for entry in module.entries)
        self._can_fail = any(entry.can_fail for entry in module.entries)
        self._entries = module.entries
        if not module.entries:
            return
        pycuda, cubin = device.pycuda, (binary or binary_for(module, device)).cubin
        with device:
            # Each function keeps the module alive. Only `_owned` may hold them, so that they go inside the context.
            self._owned += map(pycuda.module_from_buffer(cubin).get_function, [e.symbol for e in module.entries])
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
        self.enqueue(queue, addresses, scratch, launches, looks=self._can_fail)
        return _failure(queue, scratch + launches[0]) if self._can_fail else None

    def enqueue(
        self, queue: Queue, addresses: Sequence[int], scratch: int, launches: Launches, looks: bool = False
    ) -> None:
        """It never waits, unless it `looks` now and then whether a check has failed, so as to stop."""
        error_offset, shapes = launches
        if self._can_fail:
            queue.fill(scratch + error_offset, _ERROR_BYTES)
        bases, stream = (*addresses, scratch, 0), queue.stream
        for count, (number, grid, parameters) in enumerate(shapes, 1):
            if grid[0]:
                function, entry = self._owned[number], self._entries[number]
                values = [bases[base] + offset for base, offset in parameters]
                function.prepared_async_call(grid, entry.block, stream, *values, shared_size=entry.shared_bytes)
            if looks and count % LAUNCHES_PER_LOOK == 0 and _failure(queue, scratch + error_offset):
                break
