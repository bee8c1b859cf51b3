"""From a call's values to the executable that fits them, compiled on first use.

Dispatcher(origin, "cpu").call([x, w, 2], out=None)   ->  the outputs

A repeated call costs one look-up by its arguments' shapes, strides and dtypes. Only arguments that
passed every check unchanged are remembered that way, so a hit needs no check.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tcdsl.api.arguments import Argument, convert
from tcdsl.api.cache import Lru
from tcdsl.api.executable import Executable, Plan
from tcdsl.api.origin import Origin
from tcdsl.api.outputs import check_out, unpack
from tcdsl.api.spec import Spec
from tcdsl.errors import ArgumentError, ShapeError
from tcdsl.ir.dtypes import NDArray
from tcdsl.ir.types import Type
from tcdsl.runtime.arrays import dense_strides, dimension_order, element_strides, is_addressable
from tcdsl.sizes import bind_sizes, shape_of
from tcdsl.stack import with_deep_stack

# An executable has an entry under its plan, and one for each way in which it has been called.
EXECUTABLES: Lru[Executable] = Lru(1024)

_ndarray = np.ndarray


class Dispatcher:
    """With `fixed`, it takes only that executable's shapes and types, though in any strides."""

    def __init__(self, origin: Origin, target: str, fixed: Executable | None = None) -> None:
        self._origin = origin
        self._target = target
        self._fixed = fixed

    def call(self, values: Sequence[Any], out: Any) -> Any:
        executable = EXECUTABLES.get(self._key(values))
        if executable is None:
            values, executable = self._prepare(values)
        if out is None and not executable.updated:
            return executable.run(values)
        return self._call_into(executable, values, out)

    @with_deep_stack
    def specialise(self, arguments: Sequence[Argument], num: Type) -> Executable:
        """The executable for converted arguments, with outputs in the def's own layouts."""
        definition = self._origin.bound(num)
        statics, shapes, strides = {}, {}, {}
        for parameter, argument in zip(definition.parameters, arguments, strict=True):
            name = parameter.name
            if isinstance(argument, int):
                statics[name] = argument
            else:
                shapes[name] = argument.shape
                strides[name] = _strides(argument)
        if self._fixed:
            _check_shapes(self._fixed, shapes)
        sizes = bind_sizes(definition, shapes, statics)
        for name in definition.outputs:
            order = self._origin.orders.get(name)
            if isinstance(order, str):
                order = dimension_order(shapes[order], strides[order])
            strides[name] = dense_strides(shape_of(definition.tensors[name], sizes), order)
        return self.executable(Plan(self._target, num, tuple(sizes.items()), tuple(strides.items())))

    def executable(self, plan: Plan) -> Executable:
        if self._fixed and plan == self._fixed.plan:
            return self._fixed
        key = (self._origin, plan)
        return EXECUTABLES.get(key) or EXECUTABLES.put(key, Executable(self._origin.bound(plan.num), plan))

    def _key(self, values: Sequence[Any]) -> tuple[Any, ...]:
        key: list[Any] = [self]
        for value in values:
            if type(value) is _ndarray:
                key += value.shape, value.strides, value.dtype, value.flags.aligned
            else:
                key.append(value if type(value) is int else None)
        return tuple(key)

    def _prepare(self, values: Sequence[Any]) -> tuple[list[Argument], Executable]:
        parameters = self._origin.generic.parameters
        arguments, num = convert(parameters, values, self._fixed.plan.num if self._fixed else None)
        for parameter, argument in zip(parameters, arguments, strict=True):
            if isinstance(argument, Spec):
                message = f"{parameter.name} is a Spec, which has no values to run on"
                raise ArgumentError(message, parameter.span, hint="pass an array; a Spec is for tcdsl.compile")
        key = self._key(arguments)
        return arguments, EXECUTABLES.get(key) or EXECUTABLES.put(key, self.specialise(arguments, num))

    def _call_into(self, dense: Executable, values: Sequence[Any], out: Any) -> Any:
        """Write straight into `out` where that is safe; elsewhere write to a new array and copy."""
        given = unpack(dense, out)
        arrays = check_out(dense, given)
        inputs = [value for value in values if type(value) is _ndarray]
        direct = {
            output.name: array
            for output, array in zip(dense.outputs, arrays, strict=True)
            if array is not None
            and is_addressable(array)
            and not any(np.may_share_memory(array, other) for other in inputs)
        }
        strides = tuple(
            (name, element_strides(direct[name]) if name in direct else own) for name, own in dense.plan.strides
        )
        same = strides == dense.plan.strides
        executable = dense if same else self.executable(replace(dense.plan, strides=strides))
        if executable.backend.may_stop_midway:
            executable, direct = dense, {}

        buffers = []
        for output, array, allocate in zip(dense.outputs, arrays, dense.allocators, strict=True):
            buffers.append(direct[output.name] if output.name in direct else allocate())
            if output.name in dense.updated and output.name not in direct:
                buffers[-1][...] = array
        executable.backend.run(values, buffers)
        for array, buffer in zip(arrays, buffers, strict=True):
            if array is not None and array is not buffer:
                array[...] = buffer
        results = tuple([buffer if item is None else item for item, buffer in zip(given, buffers, strict=True)])
        return results[0] if len(results) == 1 else results


def _strides(array: NDArray | Spec) -> tuple[int, ...]:
    return dense_strides(array.shape) if isinstance(array, Spec) else element_strides(array)


def _check_shapes(fixed: Executable, shapes: dict[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        if shape != fixed.shapes[name]:
            raise ShapeError(
                f"{name} has the shape {shape}, but this kernel was compiled for {fixed.shapes[name]}",
                hint=f"call {fixed.definition.name} itself, which takes any shape, or compile it again",
            )
