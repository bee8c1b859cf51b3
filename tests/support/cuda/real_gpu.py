"""Running on the GPU with each array laid out as it is on the host: the same strides, gaps and misalignment.

run_on_gpu(function, x[1:], 2)      like function(x[1:], 2)

A CUDA Kernel that is given NumPy's arrays compacts and aligns them, which would keep such layouts from its code.
"""

import numpy as np

from tcdsl.api.function import routine_of
from tcdsl.driver.cuda import CudaCall
from tcdsl.runtime.device.array import DeviceArray, Place
from tests.support.cuda.simulator import with_back_end

MARGIN = 4096  # bytes on either side of an array, in which a stray write shows
FILLER = 0xFF  # as a float, a NaN


class _Copy:
    def __init__(self, array):
        low, high = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        self._array, self._offset = array, MARGIN + low % 16 + array.ctypes.data - low
        self._sent = np.full(high - low + 2 * MARGIN, FILLER, np.uint8)
        self._view(self._sent)[...] = array
        self._memory = memory = Place(0).upload(self._sent)
        address = memory.address + self._offset
        self.on_gpu = DeviceArray(address, array.shape, array.strides, array.dtype, memory.place, memory)

    def _view(self, data):
        return np.ndarray(self._array.shape, self._array.dtype, data, self._offset, self._array.strides)

    def fetch(self, is_output):
        received = np.asarray(self._memory)
        if is_output:
            self._array[...] = self._view(self._sent)[...] = self._view(received)
        assert np.array_equal(received, self._sent), "the kernel wrote outside its outputs"


class _OnGpu(CudaCall):
    def run(self, values, outputs, symbols=()):
        for y, name in zip(outputs, self.definition.outputs, strict=True):
            if name not in self.updated:  # or else an element that is never written could be right by chance
                y[...] = np.full(y.itemsize, FILLER, np.uint8).view(y.dtype)[0]
        inputs = {k: _Copy(x) for k, x in enumerate(values) if type(x) is not int}
        results = [_Copy(y) for y in outputs]
        values = [inputs[k].on_gpu if k in inputs else x for k, x in enumerate(values)]
        super().run(values, [y.on_gpu for y in results], symbols)
        for copy in (*inputs.values(), *results):
            copy.fetch(copy in results)


def run_on_gpu(function, /, *args, arch=None, declared=None, **kwargs):
    """The GPU at hand decides the architecture."""
    return with_back_end(routine_of(function).as_chosen().origin, _OnGpu, "cuda", declared)(*args, **kwargs)
