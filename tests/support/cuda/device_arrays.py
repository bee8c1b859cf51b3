"""Other libraries' GPU arrays, imitated without any of tcdsl's code.

x = Interface.of(np.arange(6.0))[::-2]     offers only __cuda_array_interface__; `get` reads it back
"""

import contextlib
import ctypes
import functools
import types

import numpy as np

from tests.support.cuda.machine import SET, Memory


@functools.cache
def _context(device):
    import pycuda.driver as cuda

    cuda.init()
    context = cuda.Device(device).retain_primary_context()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))  # it must outlive all that was allocated in it
    return cuda, context


@contextlib.contextmanager
def _driver(device):
    cuda, context = _context(device)
    context.push()
    try:
        yield cuda
    finally:
        context.pop()


class Pointer:
    """As `cupy.cuda.MemoryPointer`."""

    def __init__(self, size, device):
        with _driver(device) as cuda:
            self.mem = cuda.mem_alloc(max(size, 1))
        self.size, self.device, self.ptr = size, device, int(self.mem)

    def __add__(self, offset):
        moved = Pointer.__new__(Pointer)
        moved.__dict__ = {**self.__dict__, "ptr": self.ptr + offset}
        return moved


class Interface:
    read_only = False

    def __init__(self, shape, dtype, memptr, strides):
        self.shape, self.dtype, self.data, self.strides = tuple(shape), np.dtype(dtype), memptr, tuple(strides)
        self.ndim = len(shape)

    @classmethod
    def of(cls, array, device=0):
        array = np.array(array, order="C")
        pointer = Pointer(array.nbytes, device)
        with _driver(device) as cuda:
            cuda.memcpy_htod(pointer.ptr, array.tobytes())
        return cls(array.shape, array.dtype, pointer, array.strides)

    def get(self):
        whole = np.empty(self.data.size, np.uint8)
        with _driver(self.data.device) as cuda:
            cuda.memcpy_dtoh(whole, self.data.mem)
        return np.ndarray(self.shape, self.dtype, whole, self.data.ptr - int(self.data.mem), self.strides)

    def viewed(self, view):
        before = self.get()
        after = view(before)
        return type(self)(after.shape, after.dtype, self.data + (after.ctypes.data - before.ctypes.data), after.strides)

    def __getitem__(self, index):
        return self.viewed(lambda array: array[index])

    @property
    def __cuda_array_interface__(self):
        data = self.data.ptr, self.read_only
        return {"data": data, "shape": self.shape, "strides": self.strides, "typestr": self.dtype.str, "version": 3}


def imitation_cupy():
    """A module with as much of CuPy as tcdsl uses. `streams` holds each device's current stream."""
    cupy = types.ModuleType("cupy")
    cupy.streams, cupy.allocated, current = {}, [], [0]

    class ndarray(Interface):
        @property
        def device(self):
            return types.SimpleNamespace(id=self.data.device)

        def __dlpack_device__(self):
            return 2, self.data.device

        def __dlpack__(self, **options):
            raise AssertionError("that would tie the call to the default stream")

    @contextlib.contextmanager
    def Device(device):
        current.append(device)
        yield
        current.pop()

    def alloc(size):
        cupy.allocated.append(size)
        return Pointer(size, current[-1])

    def get_current_stream():
        return types.SimpleNamespace(ptr=cupy.streams.get(current[-1], 0))

    cupy.ndarray, cupy.asarray = ndarray, ndarray.of
    cupy.cuda = types.SimpleNamespace(Device=Device, alloc=alloc, get_current_stream=get_current_stream)
    return cupy


def adopt(driver, tensor):
    """Make the stand-in driver take a CPU tensor's storage for memory of GPU 0, until that entry is deleted."""
    storage = tensor.untyped_storage()
    address, size = storage.data_ptr(), storage.nbytes()
    if size and address not in driver.allocations:
        memory = Memory("a tensor", size, SET)
        memory.address = address
        memory.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
        driver.allocations[address] = types.SimpleNamespace(device=0, context=None, memory=memory, storage=storage)


def disown(driver):
    for address, allocation in list(driver.allocations.items()):
        if hasattr(allocation, "storage"):
            del driver.allocations[address]


def relabelled(capsule, device_type):
    """A capsule with another device type, and the one that it had."""
    prototype = functools.partial(ctypes.PYFUNCTYPE, ctypes.c_size_t, ctypes.py_object)
    name = ctypes.string_at(prototype()(("PyCapsule_GetName", ctypes.pythonapi))(capsule))
    start = prototype(ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    field = ctypes.c_int32.from_address(start + (40 if name == b"dltensor_versioned" else 8))
    old, field.value = field.value, device_type
    return capsule, old


class Capsules:
    """A library that offers only DLPack. PyTorch makes and reads the capsules, on the stand-in's memory."""

    def __init__(self, tensor, is_versioned=True):
        self.tensor, self.is_versioned, self.streams = tensor, is_versioned, []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None, **options):
        if options and not self.is_versioned:
            raise TypeError("unexpected keyword argument")
        self.streams.append(stream)
        return relabelled(self.tensor.__dlpack__(**options), 2)[0]

    def __array_namespace__(self):
        return Capsules

    @staticmethod
    def from_dlpack(array):
        import torch

        capsule, device_type = relabelled(array.__dlpack__(stream=1234), 1)
        assert device_type == 2
        assert array.__dlpack_device__() == (2, 0)
        return Capsules(torch.from_dlpack(capsule))
