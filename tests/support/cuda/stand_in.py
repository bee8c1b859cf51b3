"""A stand-in for NVIDIA's driver. The real pycuda gives it a real cubin, and it runs that cubin's twin on the host.

driver = install()   # from now on, libcuda.so.1 in this process means the stand-in
kernel(x); driver.log

Its library only passes calls on to this module, and no file is named libcuda, so no other process can pick it up.
All work is done at once: the order of streams is logged, not simulated. Events tell a pretend time, in which the host
takes `launch_seconds` for each launch, and the GPU what `duration` says.
"""

import atexit
import ctypes
import functools
import importlib.util
import inspect
import itertools
import os
import re
import struct
import threading
from ctypes import c_int, c_size_t, c_uint, c_void_p
from enum import IntEnum
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tcdsl.runtime.cuda import launch
from tests.support.cuda.machine import SET, SHARED_BYTES, STATIC_SHARED_BYTES, UNSET, Memory, twin_of
from tests.support.cuda.toolchain import (
    HOST,
    compiled,
    missing,
    require_compiler,
    require_nvrtc,
    require_packages,
    tool,
)


class Status(IntEnum):
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    NOT_READY = 600
    LAUNCH_FAILED = 719
    NOT_SUPPORTED = 801


_NAMES = {int(status): ctypes.create_string_buffer(status.name.lower().replace("_", " ").encode()) for status in Status}
# What a test leaves behind may be collected after it.
_ALWAYS = re.compile(r"cu(GetError|CtxPush|CtxPop|CtxDetach|\w*(Free|Unload|Destroy|Release))")


class _Refused(Exception):
    pass


def _require(condition, status):
    if not condition:
        raise _Refused(status)


def _put(address, value, kind=c_void_p):
    kind.from_address(address).value = value


def _elf_at(address):
    header = ctypes.string_at(address, 64)
    _require(header.startswith(b"\x7fELF"), Status.INVALID_IMAGE)
    programs, sections, program_size, program_count, section_size, section_count = struct.unpack("32x2Q6x4H2x", header)
    return ctypes.string_at(
        address, max(programs + program_size * program_count, sections + section_size * section_count)
    )


class _Contexts:
    """Not a `threading.local`, which forgets a thread that Python did not start, such as XLA's, after each call."""

    def __init__(self):
        self._stacks = {}

    @property
    def stack(self):
        """This thread's handles. A primary context's is its device's number plus 1."""
        return self._stacks.setdefault(threading.get_ident(), [])

    def are_popped(self):
        stacks, self._stacks = self._stacks, {}
        return not any(stacks.values())


class Driver:
    """The methods named cu... are the driver's functions. Their parameters are 64-bit words unless annotated."""

    def __init__(self):
        self.active = True
        self.archs = [80, 90]
        self.memory_limit = 1 << 30
        self.version = 13000
        self.capturing = set()  # the streams whose work goes into a graph
        self.launch_seconds, self.duration = 5e-6, lambda source, symbol, words: 1e-3
        self._host_time = self._gpu_time = 0.0
        self.other_contexts = {}
        self.allocations, self.modules, self.streams, self.events = {}, {}, {}, {}
        self.log, self.faults = [], []
        self._sources, self._functions = {}, {}
        self._contexts = _Contexts()
        self._handles = itertools.count(1 << 40, 16)
        self._started = False

    def call(self, name, words):
        name = re.sub(r"_v\d$", "", name.decode())
        try:
            _require(self.active or _ALWAYS.match(name), Status.NO_DEVICE)
            _require(self._started or name in ("cuInit", "cuGetErrorString"), Status.NOT_INITIALIZED)
            _require(hasattr(self, name), Status.NOT_SUPPORTED)
            getattr(self, name)(*[kind(words[k]).value for k, kind in enumerate(_parameter_types(name))])
        except _Refused as refusal:
            return refusal.args[0]
        except BaseException as fault:  # it cannot pass through C
            self.faults.append(fault)
            return Status.LAUNCH_FAILED
        return 0

    def finish(self):
        """End a test: stop answering, undo its settings, and raise what went wrong in its kernels."""
        fresh, faults = Driver(), self.faults
        self.active, self.archs, self.memory_limit = False, fresh.archs, fresh.memory_limit
        self.version, self.capturing = fresh.version, set()
        self.launch_seconds, self.duration = fresh.launch_seconds, fresh.duration
        self.log, self.faults = [], []
        if faults:
            raise faults[0]
        assert self._contexts.are_popped(), "a context was left pushed"

    def remember(self, cubin, source, arch):
        self._sources[_elf_at(cubin)] = source, arch

    def new_stream(self, device=0):
        return self._add(self.streams, device=device)

    def _add(self, table, **fields):
        handle = next(self._handles)
        table[handle] = SimpleNamespace(**fields)
        return handle

    @property
    def _context(self):
        _require(self._contexts.stack, Status.INVALID_CONTEXT)
        return self._contexts.stack[-1]

    @property
    def _device(self):
        other = self.other_contexts.get(self._context)
        return other.device if other else self._context - 1

    def _own(self, table, handle):
        """An object of the current context."""
        _require(handle in table and table[handle].device == self._device, Status.INVALID_HANDLE)
        return table[handle]

    def _stream(self, handle):
        if handle > 2:  # 0, 1 and 2 name default streams
            self._own(self.streams, handle)
        return handle

    def _arch(self, device):
        _require(0 <= device < len(self.archs), Status.INVALID_DEVICE)
        return self.archs[device]

    def _allocation_at(self, address):
        allocations = list(self.allocations.values())
        return next((a for a in allocations if 0 <= address - a.memory.address < a.memory.bytes.size), None)

    def _bytes(self, address, size, written=False):
        if not size:
            return np.empty(0, np.uint8)
        allocation = self._allocation_at(address)
        _require(allocation and self._device >= 0, Status.INVALID_VALUE)
        memory, start = allocation.memory, address - allocation.memory.address
        _require(start + size <= memory.bytes.size, Status.INVALID_VALUE)
        if written:
            memory.states[start : start + size] = SET
        return memory.bytes[start : start + size]

    def cuInit(self):
        _require(self.archs, Status.NO_DEVICE)
        self._started = True

    def cuGetErrorString(self, status: c_int, out):
        _put(out, ctypes.addressof(_NAMES[status]))

    def cuDriverGetVersion(self, out):
        _put(out, self.version, c_int)

    def cuDeviceGetCount(self, out):
        _put(out, len(self.archs), c_int)

    def cuDeviceGet(self, out, device: c_int):
        self._arch(device)
        _put(out, device, c_int)

    def cuDeviceGetName(self, out, size: c_int):
        _put(out, b"stand-in", ctypes.c_char * size)

    def cuDeviceComputeCapability(self, major, minor, device: c_int):
        self.cuDeviceGetAttribute(major, 75, device)
        self.cuDeviceGetAttribute(minor, 76, device)

    def cuDeviceGetAttribute(self, out, attribute: c_int, device: c_int):
        arch = self._arch(device)
        known = {
            75: arch // 10,
            76: arch % 10,
            97: SHARED_BYTES.get(arch, STATIC_SHARED_BYTES),
        }  # as numbered in cuda.h
        _require(attribute in known, Status.NOT_SUPPORTED)
        _put(out, known[attribute], c_int)

    def cuDevicePrimaryCtxRetain(self, out, device: c_int):
        self._arch(device)
        _put(out, device + 1)

    def cuDevicePrimaryCtxRelease(self):
        pass

    def cuCtxCreate(self, out, parameters, flags, device: c_int):
        self.cuCtxPushCurrent(self._add(self.other_contexts, device=device))
        _put(out, self._context)

    def cuCtxDetach(self):
        pass

    def cuCtxPushCurrent(self, context):
        _require(context, Status.INVALID_CONTEXT)
        self._contexts.stack.append(context)

    def cuCtxPopCurrent(self, out):
        _put(out, self._context)
        self._contexts.stack.pop()

    def cuCtxGetDevice(self, out):
        _put(out, self._device, c_int)

    def cuCtxSynchronize(self):
        is_primary = self._context not in self.other_contexts
        self.log.append(("synchronize device", self._device) if is_primary else ("synchronize context", self._context))

    def cuStreamCreate(self, out):
        _put(out, self.new_stream(self._device))

    def cuStreamDestroy(self, stream):
        del self.streams[self._stream(stream)]

    def cuStreamSynchronize(self, stream):
        self.log.append(("synchronize", self._stream(stream)))

    def cuStreamGetCtx(self, stream, out):
        _require(stream <= 2 or stream in self.streams, Status.INVALID_HANDLE)
        _put(out, self.streams[stream].device + 1 if stream > 2 else self._context)

    def cuStreamIsCapturing(self, stream, out):
        _put(out, self._stream(stream) in self.capturing, c_int)

    def cuStreamWaitEvent(self, stream, event):
        _require(event in self.events, Status.INVALID_HANDLE)  # it may be another device's
        self.log.append(("wait", self._stream(stream), event))

    def cuEventCreate(self, out, flags: c_uint):
        _put(out, self._add(self.events, device=self._device, is_timed=not flags & 2, time=None))

    def cuEventDestroy(self, event):
        self._own(self.events, event)
        del self.events[event]

    def cuEventRecord(self, event, stream):
        self._own(self.events, event).time = self._gpu_time = max(self._gpu_time, self._host_time)
        self.log.append(("record", event, self._stream(stream)))

    def cuEventSynchronize(self, event):
        _require(event in self.events, Status.INVALID_HANDLE)
        self._host_time = max(self._host_time, self.events[event].time or 0)

    def cuEventQuery(self, event):
        _require((self._own(self.events, event).time or 0) <= self._host_time, Status.NOT_READY)

    def cuEventElapsedTime(self, out, first, second):
        start, stop = self._own(self.events, first), self._own(self.events, second)
        _require(all(event.is_timed and event.time is not None for event in (start, stop)), Status.INVALID_HANDLE)
        _require(max(start.time, stop.time) <= self._host_time, Status.NOT_READY)
        _put(out, round((stop.time - start.time) * 2e6) / 2e3, ctypes.c_float)  # milliseconds, to half a microsecond

    def cuMemAlloc(self, out, size):
        device = self._device
        _require(size, Status.INVALID_VALUE)
        used = sum(allocation.memory.bytes.size for allocation in list(self.allocations.values()))
        _require(used + size <= self.memory_limit, Status.OUT_OF_MEMORY)
        memory = Memory(f"an allocation of {size} bytes", size, UNSET)
        self.allocations[memory.address] = SimpleNamespace(device=device, context=self._context, memory=memory)
        _put(out, memory.address)

    def cuMemFree(self, address):
        self._own(self.allocations, address)
        del self.allocations[address]

    def cuPointerGetAttribute(self, out, attribute: c_int, address):
        _require(attribute in (1, 9), Status.NOT_SUPPORTED)  # CONTEXT, DEVICE_ORDINAL
        _require(allocation := self._allocation_at(address), Status.INVALID_VALUE)
        _put(out, *((allocation.context,) if attribute == 1 else (allocation.device, c_int)))

    def cuMemcpyHtoDAsync(self, address, host, size, stream):
        self.log.append(("upload", self._stream(stream), size))
        ctypes.memmove(self._bytes(address, size, written=True).ctypes.data, host, size)

    def cuMemcpyDtoHAsync(self, host, address, size, stream):
        self.log.append(("download", self._stream(stream), size))
        ctypes.memmove(host, self._bytes(address, size).ctypes.data, size)

    def cuMemsetD32Async(self, address, word: c_uint, count, stream):
        _require(address % 4 == 0, Status.INVALID_VALUE)
        self.log.append(("memset", self._stream(stream), 4 * count))
        self._bytes(address, 4 * count, written=True).view(np.uint32)[:] = word

    def cuMemcpyHtoD(self, address, host, size):
        self.cuMemcpyHtoDAsync(address, host, size, 0)

    def cuMemcpyDtoH(self, host, address, size):
        self.cuMemcpyDtoHAsync(host, address, size, 0)

    def cuModuleLoadDataEx(self, out, image, option_count: c_uint, options, values):
        _require((cubin := _elf_at(image)) in self._sources, Status.INVALID_IMAGE)
        (source, arch), own = self._sources[cubin], self._arch(self._device)
        _require(arch // 10 == own // 10 and arch <= own, Status.NO_BINARY_FOR_GPU)
        for k, option in enumerate((c_int * option_count).from_address(options)):
            if option in (4, 6):  # the sizes of the logs, which are empty
                _put(values + 8 * k, 0)
        _put(out, self._add(self.modules, device=self._device, twin=twin_of(source), cubin=cubin, source=source))

    def cuModuleUnload(self, module):
        self._own(self.modules, module)
        del self.modules[module]

    def cuModuleGetFunction(self, out, module, name: ctypes.c_char_p):
        _require(b".text.%s\0" % name in self._own(self.modules, module).cubin, Status.NOT_FOUND)
        symbol = name.decode()
        room = STATIC_SHARED_BYTES - self.modules[module].twin.static_shared_bytes(symbol)
        _put(out, self._add(self._functions, device=self._device, module=module, symbol=symbol, dynamic_bytes=room))

    def _function(self, handle):
        function = self._own(self._functions, handle)
        return function, self._own(self.modules, function.module).twin

    def cuFuncSetAttribute(self, handle, attribute: c_int, value: c_int):
        _require(attribute == 8, Status.NOT_SUPPORTED)  # MAX_DYNAMIC_SHARED_SIZE_BYTES
        function, twin = self._function(handle)
        room = SHARED_BYTES[self._arch(self._device)] - twin.static_shared_bytes(function.symbol)
        _require(0 <= value <= room, Status.INVALID_VALUE)
        function.dynamic_bytes = value

    def cuFuncSetBlockShape(self, handle):
        self._function(handle)

    def cuLaunchKernel(
        self,
        handle,
        gx: c_uint,
        gy: c_uint,
        gz: c_uint,
        x: c_uint,
        y: c_uint,
        z: c_uint,
        shared: c_uint,
        stream,
        _,
        extra,
    ):
        (function, twin), device = self._function(handle), self._device
        shape = function.symbol, (gx, gy, gz), (x, y, z), shared
        arch = self._arch(device)
        _require(
            shared <= function.dynamic_bytes and not twin.refusal(*shape, SHARED_BYTES[arch]), Status.INVALID_VALUE
        )
        _, buffer, _, size = (c_size_t * 4).from_address(extra)  # pycuda packs the parameters into one buffer
        packed = ctypes.string_at(buffer, c_size_t.from_address(size).value)
        _require(len(packed) == 8 * twin.parameter_counts[function.symbol], Status.INVALID_VALUE)
        addresses = np.frombuffer(packed, np.uint64).tolist()
        reached = {a.memory for a in map(self._allocation_at, addresses) if a and a.device == device}
        self.log.append(("launch", device, self._stream(stream), function.symbol))
        self._host_time += self.launch_seconds
        self._gpu_time = max(self._gpu_time, self._host_time)
        self._gpu_time += self.duration(self.modules[function.module].source, function.symbol, addresses)
        # Unset memory may be read after a failed run-time check, which a driver knows nothing of.
        twin.launch(*shape, addresses, reached, arch, allow_unset=True)


@functools.cache
def _parameter_types(name):
    parameters = list(inspect.signature(getattr(Driver, name)).parameters.values())[1:]
    return [c_size_t if p.annotation is p.empty else p.annotation for p in parameters]


def library():
    """The path of a library with every function that pycuda imports. By itself, it says that there is no GPU."""
    require_compiler()
    require_packages("pycuda")
    (extension,) = Path(importlib.util.find_spec("pycuda").origin).parent.glob("_driver.*.so")
    names = set(re.findall(r"U (cu[A-Z]\w+)", tool("nm", "--dynamic", "--undefined-only", extension)))
    names |= {name for name in vars(Driver) if name.startswith("cu")}
    text = '#include "forwarding.h"\n' + "".join(f"FORWARD({name})\n" for name in sorted(names))
    return compiled("stand_in.cpp", text, ["-shared", "-fPIC", f"-I{HOST}", "-Wl,-soname,libcuda.so.1"])


@functools.cache
def install():
    require_nvrtc()
    path = library()
    try:
        ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        loaded = ctypes.CDLL(str(path))  # the loader now knows it by its soname
    else:
        missing("a real CUDA driver is loaded already: use `make test-gpu`")
    driver = Driver()
    driver.callback = ctypes.CFUNCTYPE(c_int, ctypes.c_char_p, ctypes.POINTER(c_size_t))(driver.call)
    slot = c_void_p.in_dll(loaded, "stand_in_call")
    slot.value = ctypes.cast(driver.callback, c_void_p).value

    @atexit.register
    def detach():
        """pycuda's destructors may outlive Python."""
        slot.value, c_int.in_dll(loaded, "stand_in_idle").value = None, 0

    compile_cuda = launch.compile_cuda

    def compile_and_remember(source, arch):
        binary = compile_cuda(source, arch)
        driver.remember(binary.cubin, source, arch)
        return binary

    launch.compile_cuda = compile_and_remember
    return driver
