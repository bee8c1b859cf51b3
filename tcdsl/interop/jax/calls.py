"""All that an equation says of a call besides its operands: the def, and a place in memory for each array.

call = plan(f, Type.FLOAT32, (Slot((8, 3), Type.FLOAT32, (0, 1)), 2), is_narrow=True)
call.results, call.passed   ->  (Slot((8,), Type.FLOAT32, (0,)),), (0,)
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from tcdsl.arith.sizes import shape_of
from tcdsl.driver.bound import BoundCall
from tcdsl.driver.bound import Call as Runnable
from tcdsl.driver.prepared import PreparedCall
from tcdsl.driver.routine import Routine
from tcdsl.driver.signature import Layouts
from tcdsl.ir.dtypes import dtype_of
from tcdsl.ir.types import Type
from tcdsl.runtime.arrays import dense_strides, dimension_order

Array: TypeAlias = Any

_NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


def shown(type: Type, is_narrow: bool) -> np.dtype[Any]:
    """The dtype that JAX has for this type. Without `jax_enable_x64` it is *narrow*: no number has 64 bits."""
    return np.dtype(_NARROWED[type.value]) if is_narrow and type.value in _NARROWED else dtype_of(type)


def lost_types(num: Type, is_narrow: bool) -> frozenset[Type]:
    """Those whose values would change on their way through JAX."""
    return frozenset(type for type in Type if is_narrow and type.given(num).stored.value in _NARROWED)


@dataclass(frozen=True)
class Slot:
    """An array as the kernel sees it. It is dense, with its dimensions in `order`, outermost first."""

    shape: tuple[int, ...]
    type: Type
    order: tuple[int, ...]
    data: bytes | None = field(default=None, repr=False)  # of a row-major constant that JAX would narrow

    @property
    def layout(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return self.shape, dense_strides(self.shape, self.order)


Argument: TypeAlias = Slot | int  # an int is a static scalar
Code: TypeAlias = tuple[PreparedCall, tuple[int, ...]]  # with the values of its run-time sizes


def code_of(runnable: Runnable) -> Code:
    return runnable.prepared, tuple(runnable.symbols) if isinstance(runnable, BoundCall) else ()


@dataclass(frozen=True, repr=False)
class Call:
    routine: Routine
    num: Type
    arguments: tuple[Argument, ...]
    passed: tuple[int, ...]  # the positions of the operands. Constants, and arrays that are never read, have none
    results: tuple[Slot, ...]
    is_narrow: bool
    # The call that this one stands for, with more results or for each item of a batch. Its errors are the user's.
    parent: Call | None = None
    linear: frozenset[int] = frozenset()  # the positions of tangents
    code: Code | None = None  # for a GPU, if `eager` has chosen it

    def __repr__(self) -> str:
        return self.routine.definition.name

    def slot(self, position: int) -> Slot:
        argument = self.arguments[position]
        assert isinstance(argument, Slot)
        return argument

    def names(self, positions: Sequence[int]) -> tuple[str, ...]:
        return tuple([self.routine.definition.parameters[n].name for n in positions])

    def output_names(self, positions: Sequence[int]) -> tuple[str, ...]:
        return tuple([self.routine.definition.outputs[n] for n in positions])

    def spread(self, operands: Sequence[Any]) -> list[Any]:
        """An item for each parameter, which is None where there is no operand."""
        found = dict(zip(self.passed, operands, strict=True))
        return [found.get(n) for n in range(len(self.arguments))]

    def operands_at(self, words: int) -> list[tuple[Slot, int]]:
        """Each operand's slot and address, where `words` points at the addresses of all the kernel's arrays."""
        arrays = [n for n, x in enumerate(self.arguments) if isinstance(x, Slot)]
        found = dict(zip(arrays, (ctypes.c_size_t * len(arrays)).from_address(words), strict=True))
        return [(self.slot(n), found[n]) for n in self.passed]

    def without_constants(self) -> Call:
        """The same kernel, with an operand for every array that it reads."""
        arguments = [x if isinstance(x, int) else replace(x, data=None) for x in self.arguments]
        call = plan(self.routine, self.num, arguments, self.is_narrow, self.parent and self.parent.without_constants())
        return call.passing(*self.passed)

    def passing(self, *positions: int) -> Call:
        """With operands at these positions too."""
        return replace(self, passed=tuple(sorted({*self.passed, *positions})))

    def runnable(self, on_gpu: bool = False) -> Runnable:
        """XLA compiles for each shape anyway, so only a Kernel with a Dynamic, or its derivative, leaves sizes open."""
        routine, layouts = self.routine, layouts_of(self.arguments)
        if not routine.is_dynamic:
            return routine.prepare(routine.signature_of(layouts, self.num, on_gpu))
        found = routine.bind(layouts, self.num, on_gpu)
        assert found is not None  # the arrays are dense
        return found


def plan(
    routine: Routine,
    num: Type,
    arguments: Sequence[Argument],
    is_narrow: bool,
    parent: Call | None = None,
    linear: frozenset[int] = frozenset(),
) -> Call:
    """It checks the shapes, and compiles nothing."""
    if all(parameter.type is not Type.NUM for parameter in routine.definition.parameters):
        num = Type.FLOAT64  # as in any other call of such a def
    signature, definition = routine.signature_of(layouts_of(arguments), num), routine.origin.bound(num)
    sizes: dict[str, Any] = dict(signature.sizes)
    strides: dict[str, Any] = dict(signature.strides)
    results = []
    for tensor in map(definition.tensors.__getitem__, definition.outputs):
        shape = shape_of(tensor, sizes)
        results.append(Slot(shape, tensor.type.stored, dimension_order(shape, strides[tensor.name])))
    read = routine.derived("read", lambda: {name for s in routine.definition.statements for name in s.tensors_read})
    pairs = enumerate(zip(definition.parameters, arguments, strict=True))
    passed = [n for n, (p, x) in pairs if isinstance(x, Slot) and x.data is None and p.name in read]
    return Call(routine, num, tuple(arguments), tuple(passed), tuple(results), is_narrow, parent, linear)


def layouts_of(arguments: Sequence[Argument]) -> Layouts:
    return tuple([x if isinstance(x, int) else x.layout for x in arguments])
