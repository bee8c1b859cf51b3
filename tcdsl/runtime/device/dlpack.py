"""DLPack's capsules for memory on a GPU, which NumPy neither takes nor makes. The structures are dlpack.h's.

borrow(jax_array)                 ->  the address and layout of its memory, and the capsule that keeps it valid
to_capsule(layout, (2, 0))        ->  what `__dlpack__` returns for that memory on GPU 0
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np

from tcdsl.ir.dtypes import STORED_TYPES, NDArray, dtype_of
from tcdsl.runtime.arrays import dense_strides

_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
_KINDS = {code: kind for kind, code in _CODES.items()}
_LEGACY_STREAM = 1
_READ_ONLY, _IS_COPIED = 1, 2


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Borrowed(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: np.dtype[Any]
    owner: Any
    writeable: bool


def borrow(producer: Any) -> Borrowed:
    """The producer orders its pending work before the default stream. Raises what a refusing producer would."""
    try:
        capsule = producer.__dlpack__(stream=_LEGACY_STREAM, max_version=(1, 0))
    except TypeError:
        capsule = producer.__dlpack__(stream=_LEGACY_STREAM)
    # The capsule is kept unconsumed, so its own destructor gives the memory back.
    if _name_of(capsule) == b"dltensor_versioned":
        versioned = _Versioned.from_address(_pointer_of(capsule, b"dltensor_versioned"))
        if versioned.major != 1:
            raise BufferError(f"DLPack {versioned.major} is not supported")
        tensor, writeable = versioned.tensor, not versioned.flags & (_READ_ONLY | _IS_COPIED)
    else:  # the old form cannot say, and immutable arrays use it
        tensor, writeable = _DLTensor.from_address(_pointer_of(capsule, b"dltensor")), False
    kind = _KINDS.get(tensor.code, "")
    type = STORED_TYPES.get("bool" if (kind, tensor.bits) == ("bool", 8) else f"{kind}{tensor.bits}")
    if type is None or tensor.lanes != 1:
        raise BufferError(f"its element type (code {tensor.code}, {tensor.bits} bits) is not one of tcdsl's")
    shape = tuple(tensor.shape[: tensor.ndim])
    steps = tensor.strides[: tensor.ndim] if tensor.strides else dense_strides(shape)
    strides = tuple([step * type.bytes for step in steps])
    return Borrowed(tensor.data + tensor.byte_offset, shape, strides, dtype_of(type), capsule, writeable)


def to_capsule(layout: NDArray, device: tuple[int, int]) -> Any:
    """NumPy's capsule for the same addresses, relabelled. Its deleter is native, so it is safe in any thread."""
    capsule = (layout if layout.dtype.kind == "c" else layout.view(np.dtype(f"u{layout.itemsize}"))).__dlpack__()
    tensor = _DLTensor.from_address(_pointer_of(capsule, b"dltensor"))
    tensor.device_type, tensor.device_id = device
    tensor.code = _CODES[layout.dtype.name.rstrip("0123456789")]
    if 0 in layout.shape:
        tensor.data = 0
    return capsule
