"""Running emitted CUDA on the host, with the checks of machine.py.

simulate(module, [x, y])           fills y; gives None, or (site, details) after a failed run-time check
run_simulated(function, x, 2)      like function(x, 2)
run_simulated(function, x, 2, declared=signature)      like a Kernel with that signature's run-time sizes
"""

import functools
from dataclasses import replace

import numpy as np

from tcdsl.api.function import Function, routine_of
from tcdsl.codegen.abi import ERROR_WORDS
from tcdsl.codegen.cuda import EntryLoop
from tcdsl.driver.cuda import CudaCall
from tcdsl.driver.routine import Routine
from tcdsl.ir.loops.nodes import Space
from tcdsl.runtime.device.array import Place
from tcdsl.support.stack import with_deep_stack
from tests.support.cuda.machine import OUTSIDE, READ_ONLY, SET, UNSET, Finding, Memory, twin_of


class _Copy:
    """An array in simulated memory, with its strides, and aligned to 16 bytes at best."""

    def __init__(self, name, array, state):
        low, high = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        self.memory = Memory(name, high - low, OUTSIDE, 16 + low % 16, array.itemsize)
        offset = array.ctypes.data - low
        self.address = self.memory.address + offset
        self.values, self.states = array, np.empty(0)
        if array.size:
            self.values = np.ndarray(array.shape, array.dtype, self.memory.bytes, offset, array.strides)
            moving = array.squeeze() if array.ndim == 64 else array  # to leave room for an axis of bytes
            by_byte = (*moving.shape, array.itemsize), np.uint8
            self.states = np.ndarray(*by_byte, self.memory.states, offset, (*moving.strides, 1))
            self.states[...] = state
            if state != UNSET:
                self.values[...] = array


def simulate(module, arrays, *, inputs=(), outputs=(), arch=80, symbols=()):
    """Raises a Finding on a race, a stray access and so on.

    The arrays at the positions `inputs` may only be read. Those at `outputs` start unset, and must be written in full.
    `symbols` has the values of the run-time sizes.
    """
    if not module.entries and not any(arrays[k].size for k in outputs):
        return None

    turns = {}

    def of_symbol(symbol):
        return turns[symbol] if symbol in turns else symbols[symbol.number]

    def value(extent):
        return extent if isinstance(extent, int) else extent.at(of_symbol)

    def in_order(steps):
        for step in steps:
            if not isinstance(step, EntryLoop):
                yield step
                continue
            values = range(value(step.turn.range.start), value(step.turn.range.stop))
            for number in reversed(values) if step.is_reversed else values:
                turns[step.turn] = number
                yield from in_order(step.steps)

    twin = twin_of(module.source)
    states = [
        UNSET if k in outputs else READ_ONLY if k in inputs or not array.flags.writeable else SET
        for k, array in enumerate(arrays)
    ]
    copies = [_Copy(f"argument {k}", array, states[k]) for k, array in enumerate(arrays)]
    workspace = Memory("the workspace", value(module.workspace_bytes), UNSET)
    error = Memory("the error record", 8 * ERROR_WORDS, SET)
    record = error.bytes.view(np.int64)
    memories = [*(copy.memory for copy in copies), workspace, error]
    for entry in in_order(module.steps):
        grid = tuple(map(value, entry.grid))
        if not isinstance(entry.grid[0], int) and not grid[0]:
            continue
        addresses = [
            copies[pointer.position].address
            if pointer.space is Space.ARGUMENT
            else workspace.address + value(pointer.position)
            for pointer in entry.pointers
        ]
        addresses += [error.address] * entry.can_fail + [*map(of_symbol, entry.symbols)]
        # A failed entry may have left its results unwritten.
        failed = bool(record[0])
        twin.launch(entry.symbol, grid, entry.block, entry.shared_bytes, addresses, memories, arch, failed)
    for array, copy, state in zip(arrays, copies, states, strict=True):
        if state != READ_ONLY:
            array[...] = copy.values
    if record[0]:
        return int(record[0]) - 1, record[2 : 2 + record[1]].tolist()
    for k in outputs:
        if len(unset := np.argwhere(copies[k].states == UNSET)):
            raise Finding(f"unwritten: element {tuple(unset[0][:-1].tolist())} of argument {k}, an output")
    return None


class _SimulatedCall(CudaCall):
    def run(self, values, outputs, symbols=()):
        arrays = [*(values[k] for k in self.inputs), *outputs]
        call = self.deterministic if Place(0).wants_determinism() else self
        module = call.at_sizes(symbols).module(aligned=all(array.ctypes.data % 16 == 0 for array in arrays))
        assert call is self or all(entry.is_reproducible for entry in module.entries)
        fresh = [k for k, t in enumerate(self.outputs, len(self.inputs)) if t.name not in self.updated]
        inputs = range(len(self.inputs))
        if failure := simulate(module, arrays, inputs=inputs, outputs=fresh, arch=self.gpu.arch, symbols=symbols):
            raise self.error(*failure, symbols)


@functools.lru_cache(256)
def with_back_end(origin, back_end, target, declared=None):
    """A Function that gives NumPy's arrays, as they lie in memory, to the `run` of a subclass of CudaCall."""

    class OnHostArrays(Routine):
        @with_deep_stack
        def prepare(self, signature):
            return back_end(origin, replace(signature, target=target))

        def at_fast_precision(self):
            return self  # the origin has its precision already, and another routine would run on the CPU

    return Function(OnHostArrays(origin, fixed=declared, is_dynamic=False))


def run_simulated(function, /, *args, arch="sm_80", declared=None, **kwargs):
    """Like calling the Function on NumPy arrays, with the same errors."""
    return with_back_end(routine_of(function).as_chosen().origin, _SimulatedCall, f"cuda:{arch}", declared)(
        *args, **kwargs
    )
