"""The data that candidates run on: the caller's inputs, which are only read, and outputs of the tuner's own.

trial = Trial(call, [x, Spec((8,), "float32"), 2]); trial.adopt(default)
trial.agrees(candidate), trial.seconds(candidate, calls=10)   ->  True, 0.0012
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from tcdsl.arith.sizes import all_tensors
from tcdsl.driver.arguments import Argument
from tcdsl.driver.prepared import PreparedCall
from tcdsl.driver.spec import Spec
from tcdsl.ir.dtypes import NDArray, dtype_of
from tcdsl.ir.tensor.nodes import Parameter
from tcdsl.ir.types import Type
from tcdsl.runtime.arrays import address, allocator, dense_strides, element_strides, strided_zeros
from tcdsl.runtime.launch import LoadedKernel
from tcdsl.support.errors import Error
from tcdsl.tuning.offsets import made_up_offsets

# How far two orders of the same sums may differ, relative to an element plus the output's mean magnitude.
_TOLERANCES = {Type.FLOAT64: 1e-9, Type.FLOAT32: 1e-4, Type.FLOAT16: 4e-3, Type.BFLOAT16: 3e-2}
_SLICE = 1 << 20  # elements compared at a time, to bound the memory

Runnable = TypeVar("Runnable")  # a back end's loaded code


class CannotRun(Exception):
    """The device refuses a candidate, or has no memory for it."""


class BaseTrial(ABC, Generic[Runnable]):
    def __init__(self, call: PreparedCall, arguments: Sequence[Argument]) -> None:
        definition = call.definition
        self._call = call
        self._given = [(p, x) for p, x in zip(definition.parameters, arguments, strict=True) if not p.static]
        self._outputs = [strided_zeros(*layout) for layout in call.layouts]  # those of an out= may have gaps
        self._updated = [y for t, y in zip(call.outputs, self._outputs, strict=True) if t.name in call.updated]
        types = [tensor.type for tensor in all_tensors(definition)]
        self._tolerance = max((_TOLERANCES.get(type.part, 0.0) for type in types), default=0.0)
        self._expected: list[NDArray] = []

    def adopt(self, default: Runnable) -> None:
        """Find inputs that pass the kernel's run-time checks, and take its results as the right ones."""
        for inputs in self._possible_inputs():
            self._use(inputs)
            if not (failure := self._run_afresh(default)):
                self._expected = [y.copy(order="K") for y in self._outputs]
                return
        assert failure is not None
        problem = self._call.error(*failure, symbols=self._call.typical)
        if any(isinstance(x, Spec) for _, x in self._given):
            message = f"{self._call.definition.name} fails on the data that was made up for tuning it"
            raise Error(message, note=str(problem), hint="call tcdsl.autotune with arrays of real values")
        raise problem

    def _possible_inputs(self) -> Iterator[list[NDArray]]:
        """Integers may be subscripts or divisors, so their range narrows from the longest dimension down."""
        lengths = {length for shape in self._call.shapes.values() for length in shape if length > 1}
        spans = [*((0, length) for length in sorted(lengths, reverse=True)), (1, 2), (0, 1)]
        is_guessed = any(isinstance(x, Spec) and p.type.is_integer for p, x in self._given)
        offsets = made_up_offsets(self._call.definition, self._call.sizes) if is_guessed else {}
        with_offsets = [(p, offsets.get(p.name, x) if isinstance(x, Spec) else x) for p, x in self._given]
        for given in [with_offsets, self._given] if offsets else [self._given]:
            for span in spans if is_guessed else spans[:1]:
                yield [_input(p, x, span, seed, vary=True) for seed, (p, x) in enumerate(given)]
        yield [_input(p, x, (1, 2), seed, vary=False) for seed, (p, x) in enumerate(self._given)]

    def _run_afresh(self, kernel: Runnable) -> tuple[int, Sequence[int]] | None:
        for y in self._outputs:
            y[...] = 77  # so that an element which is not written does not keep the last kernel's value
        self._reset_updated()
        return self._run(kernel)

    def _reset_updated(self) -> None:
        for y in self._updated:
            y[...] = 1

    def agrees(self, kernel: Runnable) -> bool:
        if self._run_afresh(kernel):
            return False
        return all(_is_close(*pair, self._tolerance) for pair in zip(self._outputs, self._expected, strict=True))

    @abstractmethod
    def _use(self, inputs: list[NDArray]) -> None:
        """Kernels run on these from now on."""

    @abstractmethod
    def _run(self, kernel: Runnable) -> tuple[int, Sequence[int]] | None:
        """From and into `_outputs`. It gives the run-time check that failed, if one did."""

    @abstractmethod
    def seconds(self, kernel: Runnable, calls: int) -> float:
        """The mean time of so many calls."""


class Trial(BaseTrial[LoadedKernel]):
    def _use(self, inputs: list[NDArray]) -> None:
        self._arrays = [*inputs, *self._outputs]

    def _run(self, kernel: LoadedKernel) -> tuple[int, Sequence[int]] | None:
        return kernel.run(*map(address, self._arrays))

    def seconds(self, kernel: LoadedKernel, calls: int) -> float:
        self._reset_updated()
        addresses, run = list(map(address, self._arrays)), kernel.run
        start = time.perf_counter()
        for _ in range(calls):
            run(*addresses)
        return (time.perf_counter() - start) / calls


def _input(parameter: Parameter, given: Argument, span: tuple[int, int], seed: int, vary: bool) -> NDArray:
    """With `vary`, a float array of one repeated value is replaced too: it would hide a wrong subscript."""
    if isinstance(given, np.ndarray):
        is_plain = (
            vary and parameter.type.is_float and given.size > 1 and bool((given == given[(0,) * given.ndim]).all())
        )
        if not is_plain or element_strides(array := np.empty_like(given)) != element_strides(given):
            return given
    else:
        assert isinstance(given, Spec)
        array = allocator(given.shape, dtype_of(parameter.type), dense_strides(given.shape))()
    random = np.random.default_rng(seed)
    if parameter.default is not None:
        array[...] = parameter.default
    elif parameter.type.is_integer:
        array[...] = random.integers(span[0], min(span[1], np.iinfo(array.dtype).max), array.shape, array.dtype)
    else:
        values = random.random(array.shape, np.float32)
        array[...] = values < 0.5 if parameter.type is Type.BOOL else values * 0.9 + 0.1
        if parameter.type.is_complex:
            array.imag = random.random(array.shape, np.float32)
    return array


def _is_close(found: NDArray, expected: NDArray, tolerance: float) -> bool:
    found, expected = found.ravel("K"), expected.ravel("K")
    if np.array_equal(found, expected):
        return True
    if expected.dtype.kind in "biu":
        return False
    wide = expected.dtype if expected.itemsize >= 8 else np.dtype(np.float32)
    with np.errstate(all="ignore"):
        for start in range(0, expected.size, _SLICE):
            a, b = (y[start : start + _SLICE].astype(wide, copy=False) for y in (found, expected))
            scale = float(np.abs(b).sum(where=np.isfinite(b), dtype=np.float64) / b.size)
            if not np.allclose(a, b, tolerance, tolerance * scale, equal_nan=True):
                return False
    return True
