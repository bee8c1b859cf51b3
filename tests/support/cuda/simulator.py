"""Running emitted CUDA on the host, with the checks of machine.py.

simulate(module, [x, y])           fills y; gives None, or (site, details) after a failed run-time check
run_simulated(function, x, 2)      like function(x, 2)
"""

import functools

import numpy as np

from tcdsl.api.function import Function
from tcdsl.codegen.abi import ERROR_WORDS
from tcdsl.codegen.cuda import print_cuda
from tcdsl.driver import pipeline
from tcdsl.driver.dispatch import Dispatcher
from tcdsl.driver.executable import Executable
from tcdsl.ir.loops.nodes import Space
from tcdsl.runtime.targets import gpu_target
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
            by_byte = (*array.shape, array.itemsize), np.uint8
            self.states = np.ndarray(*by_byte, self.memory.states, offset, (*array.strides, 1))
            self.states[...] = state
            if state != UNSET:
                self.values[...] = array


def simulate(module, arrays, *, inputs=(), outputs=(), arch=80):
    """Raises a Finding on a race, a stray access and so on.

    The arrays at the positions `inputs` may only be read. Those at `outputs` start unset, and must be written in full.
    """
    if not module.entries and not any(arrays[k].size for k in outputs):
        return None
    twin = twin_of(module.source)
    states = [
        UNSET if k in outputs else READ_ONLY if k in inputs or not array.flags.writeable else SET
        for k, array in enumerate(arrays)
    ]
    copies = [_Copy(f"argument {k}", array, states[k]) for k, array in enumerate(arrays)]
    workspace = Memory("the workspace", module.workspace_bytes, UNSET)
    error = Memory("the error record", 8 * ERROR_WORDS, SET)
    record = error.bytes.view(np.int64)
    memories = [*(copy.memory for copy in copies), workspace, error]
    for entry in module.entries:
        addresses = [
            copies[pointer.position].address
            if pointer.space is Space.ARGUMENT
            else workspace.address + pointer.position
            for pointer in entry.pointers
        ]
        addresses += [error.address] * entry.can_fail
        # A failed entry may have left its results unwritten.
        failed = bool(record[0])
        twin.launch(entry.symbol, entry.grid, entry.block, entry.shared_bytes, addresses, memories, arch, failed)
    for array, copy, state in zip(arrays, copies, states, strict=True):
        if state != READ_ONLY:
            array[...] = copy.values
    if record[0]:
        return int(record[0]) - 1, record[2 : 2 + record[1]].tolist()
    for k in outputs:
        if len(unset := np.argwhere(copies[k].states == UNSET)):
            raise Finding(f"unwritten: element {tuple(unset[0][:-1].tolist())} of argument {k}, an output")
    return None


class _Simulated:
    """A back end."""

    def __init__(self, executable, gpu, recipe):
        definition, plan = executable.definition, executable.plan
        self._gpu, self._recipe = gpu, recipe or pipeline.DEFAULT
        self._program = pipeline.fix(definition, dict(plan.sizes), dict(plan.strides))
        self._inputs = [k for k, parameter in enumerate(definition.parameters) if not parameter.static]
        named = enumerate(definition.outputs, len(self._inputs))
        self._fresh = [k for k, name in named if name not in executable.updated]
        self._modules = {}
        self.may_stop_midway = bool(self._program.sites)

    @with_deep_stack
    def _module(self, aligned):
        if aligned not in self._modules:
            loops = pipeline.lower_for_gpu(self._program, self._gpu, aligned, self._recipe)
            self._modules[aligned] = print_cuda(loops, self._gpu)
        return self._modules[aligned]

    def run(self, values, outputs):
        arrays = [*(values[k] for k in self._inputs), *outputs]
        module = self._module(all(array.ctypes.data % 16 == 0 for array in arrays))
        inputs = range(len(self._inputs))
        if failure := simulate(module, arrays, inputs=inputs, outputs=self._fresh, arch=self._gpu.arch):
            site, details = failure
            raise self._program.sites[site](details)


class _Dispatcher(Dispatcher):
    def __init__(self, origin, make_backend):
        super().__init__(origin, "reference")
        self._make_backend = make_backend

    @with_deep_stack
    def executable(self, plan):
        executable = Executable(self._origin, plan)
        executable.backend = self._make_backend(executable)
        return executable


def with_backend(origin, make_backend):
    """A Function that gives NumPy's arrays, as they lie in memory, to the back end `make_backend(executable)`."""
    function = Function(origin)
    function._dispatcher = _Dispatcher(origin, make_backend)
    return function


@functools.lru_cache(256)
def _simulating(origin, arch):
    return with_backend(origin, functools.partial(_Simulated, gpu=gpu_target(arch), recipe=origin.recipe))


def run_simulated(function, /, *args, arch="sm_80", **kwargs):
    """Like calling the Function on NumPy arrays, with the same errors."""
    return _simulating(function._origin, arch)(*args, **kwargs)
