"""From a call's values to the executable that fits them, compiled on first use.

Dispatcher(origin, "cpu").call([x, w, 2], out=None)   ->  the outputs

A repeated call costs one look-up by its arguments' shapes, strides and dtypes. Only arguments that
passed every check unchanged are remembered that way, so a hit needs no check.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tcdsl.arith.sizes import bind_sizes, shape_of
from tcdsl.driver.arguments import Argument, convert_to_run
from tcdsl.driver.executable import Executable, Plan
from tcdsl.driver.origin import Origin
from tcdsl.driver.outputs import check_out, unpack
from tcdsl.driver.spec import Spec
from tcdsl.ir.dtypes import NDArray
from tcdsl.ir.types import Type
from tcdsl.runtime.arrays import compact, dense_strides, dimension_order, element_strides, is_addressable
from tcdsl.runtime.device.array import DeviceArray, Place, common_place, layout_of
from tcdsl.runtime.forks import compiler_entry
from tcdsl.support.errors import DeviceError, ShapeError, render
from tcdsl.support.lru import Lru

# An executable has an entry under its plan, and one for each way in which it has been called.
EXECUTABLES: Lru[Executable] = Lru(1024)

MANY_VERSIONS = 200  # more than the layers of a large network ask of one def

Key = tuple[Any, ...]

_ndarray = np.ndarray


class RecompileWarning(UserWarning):
    """A def is being compiled for very many shapes."""


class Dispatcher:
    """With `fixed`, it takes only that plan's shapes and types, though in any strides."""

    def __init__(self, origin: Origin, target: str, fixed: Plan | None = None) -> None:
        self._origin = origin
        self._target = target
        self._is_cuda = target.startswith("cuda")
        self.fixed: Executable | None = None
        if fixed:
            self.fixed = self.executable(fixed)
        self.num = fixed.num if fixed else None

    def call(self, values: Sequence[Any], out: Any, key: Key | None = None) -> Any:
        if out is not None and key:
            return self._call_with_out(values, out, key)
        executable = EXECUTABLES.get(key)
        if executable is None:
            place = None if key else self.place(values, out)
            values, executable = self.prepare(values, place)
            if place:
                return self._call_into(executable, values, out, place)
        if out is None and not executable.updated:
            return executable.run(values)
        return self._call_into(executable, values, out)

    def place(self, values: Sequence[Any], out: Any = None) -> Place | None:
        """The GPU that the arrays are on, if they are on one."""
        parameters = self._origin.generic.parameters
        named = [(p.name, value) for p, value in zip(parameters, values, strict=True) if not p.static]
        place = common_place(named + [("out=", item) for item in (out if isinstance(out, tuple) else (out,))])
        if place and not self._is_cuda and (self.fixed or self._target != "cpu"):
            message = f"the arguments are on cuda:{place.device}, but this kernel was compiled for {self._target}"
            raise DeviceError(message, hint='compile it with target="cuda", or move them to the CPU')
        return place

    @compiler_entry
    def plan(self, arguments: Sequence[Argument], num: Type, on_gpu: bool = False) -> Plan:
        """The plan for converted arguments, with outputs in the def's own layouts."""
        definition = self._origin.bound(num)
        statics, shapes, strides = {}, {}, {}
        for parameter, argument in zip(definition.parameters, arguments, strict=True):
            name = parameter.name
            if isinstance(argument, int):
                statics[name] = argument
            else:
                shapes[name] = argument.shape
                strides[name] = _strides(argument)
        if self.fixed:
            _check_shapes(self.fixed, shapes)
        sizes = bind_sizes(definition, shapes, statics)
        for name in definition.outputs:
            order = self._origin.orders.get(name)
            if isinstance(order, str):
                order = dimension_order(shapes[order], strides[order])
            strides[name] = dense_strides(shape_of(definition.tensors[name], sizes), order)
        target = "cuda" if on_gpu and not self._is_cuda else self._target
        return Plan(target, num, tuple(sizes.items()), tuple(strides.items()))

    @compiler_entry
    def executable(self, plan: Plan) -> Executable:
        if self.fixed and plan == self.fixed.plan:
            return self.fixed
        key = (self._origin, plan)
        executable = EXECUTABLES.get(key)
        if executable is None:
            executable = EXECUTABLES.put(key, Executable(self._origin, plan))
            if next(self._origin.versions) == MANY_VERSIONS:
                _warn_of_recompiling(self._origin.generic.name)
        return executable

    def key(self, values: Sequence[Any]) -> Key | None:
        """None unless all are plain NumPy arrays and ints."""
        key: list[Any] = [self]
        for value in values:
            if type(value) is _ndarray:
                key += value.shape, value.strides, value.dtype
            elif type(value) is int:
                key.append(value)
            else:
                return None
        return tuple(key)

    def prepare(self, values: Sequence[Any], place: Place | None = None) -> tuple[list[Argument], Executable]:
        arguments, num = convert_to_run(self._origin.generic.parameters, values, self.num)
        key: Key | None
        if place:
            key = (self, "cuda", *[x if type(x) is int else (x.shape, x.strides, x.dtype) for x in arguments])
        else:
            if self._is_cuda:  # gaps would be copied to the GPU too
                arguments = [x if type(x) is int else compact(x) for x in arguments]
            key = self.key(arguments)
        assert key is not None
        executable = EXECUTABLES.get(key)
        return arguments, executable or EXECUTABLES.put(key, self.executable(self.plan(arguments, num, bool(place))))

    def _call_with_out(self, values: Sequence[Any], out: NDArray, key: Key) -> Any:
        """For one NumPy array. If one like it has been written straight into, only its address needs a check."""
        out_key = key, out.shape, out.strides, out.dtype, out.flags.writeable
        executable = EXECUTABLES.get(out_key)
        if executable and _is_apart(out, values):
            executable.backend.run(values, (out,))
            return out
        if executable := EXECUTABLES.get(key):
            return self._call_into(executable, values, out, out_key=out_key)
        values, executable = self.prepare(values)
        return self._call_into(executable, values, out)

    def _call_into(
        self, dense: Executable, values: Sequence[Any], out: Any, place: Place | None = None, out_key: Key | None = None
    ) -> Any:
        """Write straight into `out` where that is safe; elsewhere write to a new array and copy."""
        given = unpack(dense.definition, out)
        arrays = check_out(dense, given)
        is_copied_back = self._is_cuda and not place
        direct = {
            output.name: array
            for output, array in zip(dense.outputs, arrays, strict=True)
            if array is not None and not is_copied_back and _can_write(layout_of(array), values)
        }
        strides = tuple(
            (name, element_strides(direct[name]) if name in direct else own) for name, own in dense.plan.strides
        )
        same = strides == dense.plan.strides
        executable = dense if same else self.executable(replace(dense.plan, strides=strides))
        if executable.backend.may_stop_midway:
            executable, direct = dense, {}
        if direct and out_key:
            EXECUTABLES.put(out_key, executable)

        buffers = []
        for output, array, allocate in zip(dense.outputs, arrays, dense.allocators_on(place), strict=True):
            buffers.append(direct[output.name] if output.name in direct else allocate())
            if output.name in dense.updated and output.name not in direct:
                buffers[-1][...] = array
        executable.backend.run(values, buffers)
        for array, buffer in zip(arrays, buffers, strict=True):
            if array is not None and array is not buffer:
                array[...] = buffer
        results = tuple([buffer if item is None else item for item, buffer in zip(given, buffers, strict=True)])
        return results[0] if len(results) == 1 else results


def _warn_of_recompiling(name: str) -> None:
    message = render(
        f"{name} has been compiled {MANY_VERSIONS} times, as each new shape, layout or static scalar recompiles it",
        hint="pad or crop the arguments to a few shapes",
    )
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("tcdsl."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RecompileWarning, stacklevel=level)


def _can_write(array: NDArray, values: Sequence[Any]) -> bool:
    return is_addressable(array) and _is_apart(array, [layout_of(x) for x in values if type(x) is not int])


def _is_apart(array: NDArray, values: Sequence[Any]) -> bool:
    is_owner = array.flags.owndata  # two owners are apart, which is quicker to see
    for value in values:
        if type(value) is int or (is_owner and value is not array and value.flags.owndata):
            continue
        if np.may_share_memory(array, value):
            return False
    return True


def _strides(array: NDArray | DeviceArray | Spec) -> tuple[int, ...]:
    return dense_strides(array.shape) if isinstance(array, Spec) else element_strides(array)


def _check_shapes(fixed: Executable, shapes: dict[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        if shape != fixed.shapes[name]:
            raise ShapeError(
                f"{name} has the shape {shape}, but this kernel was compiled for {fixed.shapes[name]}",
                hint=f"call {fixed.definition.name} itself, which takes any shape, or compile it again",
            )
