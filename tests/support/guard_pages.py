"""Arrays in random layouts, placed so that touching memory outside them faults or shows.

placed = Placed(array, strides=[1], at_end=True); kernel(placed.array); assert placed.surroundings_intact()
"""

import ctypes
import mmap

import numpy as np

GUARD = 16 * mmap.PAGESIZE
FILLER = 0x5A
PROT_NONE = 0

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def random_strides(shape, rng):
    """In elements: often contiguous, else with the axes in any order, reversed or spread out."""
    is_plain = rng.random() < 0.5
    axes = range(len(shape))
    strides, step = [0] * len(shape), 1
    for axis in reversed(axes) if is_plain else rng.sample(axes, len(shape)):
        strides[axis] = step * (1 if is_plain else rng.choice([1, 1, 1, 1, -1, 2, -3]))
        step = abs(strides[axis]) * max(shape[axis], 1) + (not is_plain and rng.random() < 0.2)
    return strides


class Placed:
    """A copy of `values` that starts right after an inaccessible page, or ends right before one."""

    def __init__(self, values, strides, at_end):
        strides = [stride * values.itemsize for stride in strides]
        reaches = [stride * (n - 1) for stride, n in zip(strides, values.shape, strict=True)] if values.size else []
        length = sum(map(abs, reaches)) + values.itemsize * (values.size > 0)
        room = (length // mmap.PAGESIZE + 1) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, room + 2 * GUARD), np.uint8)
        for start in (0, GUARD + room):
            assert _mprotect(memory.ctypes.data + start, GUARD, PROT_NONE) == 0
        self._bytes = memory[GUARD : GUARD + room]
        self._bytes[:] = FILLER
        offset = (room - length) * at_end - sum(reach for reach in reaches if reach < 0)
        self._layout = values.shape, values.dtype, offset, strides
        self.array = self._view(self._bytes)
        self.array[...] = values
        self._before = self._bytes.copy()

    def _view(self, memory):
        shape, dtype, offset, strides = self._layout
        return np.ndarray(shape, dtype, memory, offset, strides)

    def is_untouched(self):
        return np.array_equal(self._bytes, self._before)

    def surroundings_intact(self):
        expected = self._before.copy()
        self._view(expected)[...] = self.array
        return np.array_equal(self._bytes, expected)


def rows_before_gaps(values):
    """A copy of a matrix, each of whose rows ends where an inaccessible page begins."""
    page, rows = mmap.PAGESIZE, len(values)
    memory = np.frombuffer(mmap.mmap(-1, 2 * rows * page), np.uint8)
    for row in range(rows):
        assert _mprotect(memory.ctypes.data + (2 * row + 1) * page, page, 0) == 0
    view = np.ndarray(values.shape, values.dtype, memory, page - values[0].nbytes, (2 * page, values.itemsize))
    view[...] = values
    return view
