"""A GPU and its streams, through pycuda. Each use pushes the primary context, which PyTorch and CuPy use too.

memory = DeviceMemory(open_device(0), 1024)
with open_device(0).queue(stream_handle) as queue:
    queue.upload(memory.address, data)
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

from tcdsl.support.errors import DeviceError

_DEFAULT_STREAMS = (0, 1)  # null, and CU_STREAM_LEGACY
_PER_THREAD_STREAM = 2  # CU_STREAM_PER_THREAD
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_UNTIMED = 2  # CU_EVENT_DISABLE_TIMING
_CONTEXT = 1  # CU_POINTER_ATTRIBUTE_CONTEXT
_DEVICE_ORDINAL = 9  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_NEWER_DRIVER = (
    'install a driver for CUDA 13 (version 580 or later), or for one of CUDA 12, pip install "tcdsl[cuda12]"'
)
_SPAWN = 'start workers with multiprocessing.get_context("spawn"), or fork before the first use of a GPU'

_devices: dict[int, Device] = {}
_forked = False


class Device:
    """`with device:` makes its context current in this thread, and turns pycuda's errors into ours."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.pycuda = pycuda = _pycuda()
        try:
            handle = pycuda.Device(number)
            self.name: str = handle.name()
            major, minor = handle.compute_capability()
            self.shared_bytes: int = handle.get_attribute(pycuda.device_attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
            self._context = _immortal(handle.retain_primary_context())
        except pycuda.Error as error:
            raise DeviceError(f"GPU {number} cannot be opened", note=str(error)) from None
        self.context_handle: int = self._context.handle
        self.arch: int = 10 * major + minor
        self._queues: dict[int | tuple[int, int], Queue] = {}

    def __str__(self) -> str:
        return f"GPU {self.number} ({self.name}, sm_{self.arch})"

    def __enter__(self) -> None:
        _check_not_forked()
        try:
            self._context.push()
        except self.pycuda.Error as error:
            raise self.translate(error) from None

    def __exit__(self, kind: object = None, error: BaseException | None = None, traceback: object = None) -> None:
        self._context.pop()
        if error is not None and isinstance(error, self.pycuda.Error):
            raise self.translate(error) from None

    def translate(self, error: BaseException) -> Exception:
        if isinstance(error, self.pycuda.MemoryError):
            return MemoryError(f"{self} is out of memory: {error}")
        return DeviceError(f"the CUDA driver failed on {self}", note=str(error))

    def queue(self, stream: int) -> Queue:
        """`stream` is the handle of any library's stream on this device."""
        # This handle is another stream in each thread. A new thread may get the number, and queue, of one that ended.
        key = (stream, threading.get_ident()) if stream == _PER_THREAD_STREAM else stream
        return self._queues.get(key) or self._queues.setdefault(key, Queue(self, stream))

    def synchronise(self) -> None:
        """Wait for all streams."""
        with self:
            self._context.synchronize()

    def wait_for_owner(self, address: int) -> None:
        """Wait for the context that made this memory, if it is another one, whose work no stream of ours follows."""
        owner = ctypes.c_size_t()
        with self:
            # A pool's memory has no context, and an empty array may have any address. Both leave 0.
            _function("cuPointerGetAttribute", 3)(ctypes.addressof(owner), _CONTEXT, address)
            if owner.value not in (0, self.context_handle):
                _call("cuCtxPushCurrent_v2", owner.value)
                try:
                    _call("cuCtxSynchronize")
                finally:
                    _call("cuCtxPopCurrent_v2", ctypes.addressof(owner))

    def load_for_good(self, cubin: bytes, entries: Sequence[tuple[str, int]]) -> list[int]:
        """The handle of each entry, given with its bytes of dynamic shared memory. pycuda does not reveal its own."""
        module, function, handles = ctypes.c_size_t(), ctypes.c_size_t(), []
        with self:
            _call("cuModuleLoadDataEx", ctypes.addressof(module), cubin, 0, 0, 0)
            for symbol, shared_bytes in entries:
                _call("cuModuleGetFunction", ctypes.addressof(function), module.value, symbol.encode())
                if shared_bytes:
                    _call("cuFuncSetAttribute", function.value, _DYNAMIC_SHARED_BYTES, shared_bytes)
                handles.append(function.value)
        return handles

    def check_driver(self, nvrtc: tuple[int, int]) -> None:
        """A driver loads the machine code of any compiler of its own major release, or of an earlier one."""
        major, rest = divmod(self.pycuda.get_driver_version(), 1000)
        if major < nvrtc[0]:
            message = f"the driver is for CUDA {major}.{rest // 10}, too old for code from NVRTC {nvrtc[0]}.{nvrtc[1]}"
            raise DeviceError(message, hint=_NEWER_DRIVER)


class Queue:
    """What is done inside `with queue:` comes after the earlier work of a stream, and before its later work.

    pycuda can launch only on the default stream and on its own. So beside any other there runs one of its own, and
    events tie the two together on entry and on exit.
    """

    def __init__(self, device: Device, handle: int) -> None:
        self._device, self._pycuda, self._handle = device, device.pycuda, handle
        self.stream: Any = None
        if handle not in _DEFAULT_STREAMS:
            with device:
                self.stream = _immortal(self._pycuda.Stream(_NON_BLOCKING))
                self._entered, self._left = _new_event(), _new_event()

    def __enter__(self) -> Queue:
        self._device.__enter__()
        if self.stream is not None:
            try:
                _order(self._handle, self._entered, self.stream.handle)
            except BaseException:
                self._device.__exit__()
                raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self.stream is not None:
                _order(self.stream.handle, self._left, self._handle)
        finally:
            self._device.__exit__(kind, error)

    def is_capturing(self) -> bool:
        """Does the work go into a CUDA graph, to be run later? That of the default stream cannot."""
        if self.stream is None:
            return False
        status = ctypes.c_int()
        _call("cuStreamIsCapturing", self._handle, ctypes.addressof(status))
        return bool(status.value)

    def fill(self, address: int, size: int, word: int = 0) -> None:
        self._pycuda.memset_d32_async(address, word, size // 4, self.stream)

    def store(self, address: int, value: bytes) -> None:
        """A few bytes, padded to 32-bit words. They travel with the command, so unlike a copy this never waits."""
        for start in range(0, len(value), 4):
            word = int.from_bytes(value[start : start + 4], "little")
            self._pycuda.memset_d32_async(address + start, word, 1, self.stream)

    def upload(self, address: int, data: Any) -> None:
        """`data` is a contiguous buffer in pageable memory, which the driver has read when this returns."""
        if self.is_capturing():  # the graph would read the buffer long after it is gone
            hint = "put lists and NumPy's arrays on the GPU before the capture"
            raise DeviceError("a copy from the host cannot be captured in a CUDA graph", hint=hint)
        self._pycuda.memcpy_htod_async(address, data, self.stream)

    def download(self, data: Any, address: int) -> None:
        """It waits for the earlier work."""
        if self.stream is None:
            self._pycuda.memcpy_dtoh(data, address)
        else:
            self._pycuda.memcpy_dtoh_async(data, address, self.stream)
            self.stream.synchronize()


class Resource:
    """Owns pycuda objects, which are freed only if their context is current in the thread that drops them."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._owned: list[Any] = []

    def __del__(self) -> None:
        if _forked:  # they are the parent's
            _immortal(self._owned)
        elif self._owned:
            try:
                with self.device:
                    self._owned.clear()
            except DeviceError:  # the context is broken, which the call that broke it has reported
                _immortal(self._owned)


class DeviceMemory(Resource):
    """Uninitialised memory, aligned to 256 bytes, which is freed with this object."""

    def __init__(self, device: Device, size: int) -> None:
        super().__init__(device)
        try:
            with device:
                self._owned.append(device.pycuda.mem_alloc(max(size, 1)))
        except (MemoryError, OverflowError):
            raise MemoryError(f"no memory for {size:,} bytes on {device}") from None
        self.address = int(self._owned[0])


def open_device(number: int) -> Device:
    _check_not_forked()
    return _devices.get(number) or _devices.setdefault(number, Device(number))


def opened_archs() -> set[int]:
    return {device.arch for device in list(_devices.values())}


def device_of(address: int) -> int:
    """The number of the GPU that holds this memory."""
    number = ctypes.c_int()
    with open_device(0):
        _call("cuPointerGetAttribute", ctypes.addressof(number), _DEVICE_ORDINAL, address)
    return number.value


@functools.cache
def _pycuda() -> Any:
    try:
        import pycuda.driver as pycuda
    except ImportError as error:
        if (error.name or "").partition(".")[0] == "pycuda" and isinstance(error, ModuleNotFoundError):
            message = "running on a GPU needs pycuda, which is not installed"
            raise DeviceError(message, hint='pip install "tcdsl[cuda]"; emit("cuda") works without it') from None
        message = "running on a GPU needs NVIDIA's driver, and pycuda cannot load it"
        raise DeviceError(message, note=str(error), hint=_NEWER_DRIVER) from None
    try:
        pycuda.init()
        problem = None if pycuda.Device.count() else "it lists no device"
    except pycuda.Error as error:
        problem = str(error)
    if problem:
        hint = f"check nvidia-smi and CUDA_VISIBLE_DEVICES; if this process is a fork, {_SPAWN}"
        raise DeviceError("the CUDA driver finds no GPU", note=problem, hint=hint)
    os.register_at_fork(after_in_child=_note_fork)
    return pycuda


def _note_fork() -> None:
    global _forked
    _forked = True


def _check_not_forked() -> None:
    if _forked:
        raise DeviceError("CUDA cannot be used after a fork from a process that had used it", hint=_SPAWN)


def _immortal(value: Any) -> Any:
    """Left for the driver to free with the process: at exit or after a fork, pycuda's clean-up is not safe."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _new_event() -> int:
    handle = ctypes.c_size_t()
    _call("cuEventCreate", ctypes.addressof(handle), _UNTIMED)
    return handle.value


def _order(first: int, event: int, second: int) -> None:
    """The stream `second` waits for all that `first` has been given."""
    _call("cuEventRecord", event, first)
    _call("cuStreamWaitEvent", second, event, 0)


def address_of(name: str) -> int:
    """That of one of the driver's functions, for machine code to call."""
    return int(ctypes.cast(_function(name, 0), ctypes.c_void_p).value or 0)


def error_text(status: int) -> str:
    text = ctypes.c_char_p()
    _function("cuGetErrorString", 2)(status, ctypes.addressof(text))
    return f"{(text.value or b'unknown').decode()} (error {status})"


def _call(name: str, *arguments: int | bytes) -> None:
    if status := _function(name, len(arguments))(*arguments):
        raise DeviceError(f"the CUDA driver failed in {name}", note=error_text(status))


@functools.cache
def _function(name: str, count: int) -> Any:
    """One of the driver's functions on raw handles, which pycuda does not offer. Every argument fits a register."""
    function = ctypes.CDLL("libcuda.so.1")[name]
    function.argtypes = [ctypes.c_void_p] * count
    return function
