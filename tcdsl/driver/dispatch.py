"""A call on NumPy's arrays or a GPU's: find the prepared call that fits the values, and run it.

call(routine, [x, w, 2], out=None)   ->  the outputs

A repeated call costs one look-up by its arguments' shapes, strides and dtypes. Only arguments that
passed every check unchanged are remembered that way, so a hit needs no check. A call that a kernel with run-time
sizes serves is remembered apart, so that a stream of sizes does not unload the kernels for exact ones.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tcdsl.driver.arguments import convert_to_run, layouts_of
from tcdsl.driver.bound import BoundCall, Call, allocators_on
from tcdsl.driver.outputs import check_out, unpack
from tcdsl.driver.routine import PREPARED, Routine
from tcdsl.ir.dtypes import NDArray
from tcdsl.runtime.arrays import allocator, compact, dense_strides, dimension_order, element_strides, is_addressable
from tcdsl.runtime.device.array import DeviceArray, Place, common_place, layout_of
from tcdsl.support.errors import DeviceError
from tcdsl.support.lru import Lru

Key = tuple[Any, ...]

_ndarray = np.ndarray
_find = PREPARED.get
_BOUND: Lru[BoundCall] = Lru(256)


def key_of(routine: Routine, values: Sequence[Any]) -> Key | None:
    """None unless all are plain NumPy arrays and ints."""
    key: list[Any] = [routine.handle]  # the routine itself would keep its derivatives alive
    for value in values:
        if type(value) is _ndarray:
            key += value.shape, value.strides, value.dtype
        elif type(value) is int:
            key.append(value)
        else:
            return None
    return tuple(key)


def key_for(routine: Routine, key: Key) -> Key:
    """The key of the same values in a call of this routine."""
    return (routine.handle,) + key[1:]  # noqa: RUF005  # quicker than unpacking


def call(routine: Routine, values: Sequence[Any], out: Any, key: Key | None = None) -> Any:
    if out is not None and key:
        return _call_with_out(routine, values, out, key)
    found: Call | None = _find(key) or _find_bound(key)
    if found is None:
        place = None if key else place_of(routine, values, out)
        values, found = prepare(routine, values, place, key)
        if place:
            return _call_into(routine, found, values, out, place)
    if out is not None or found.updated:
        return _call_into(routine, found, values, out)
    allocators = found.allocators
    if len(allocators) == 1:
        result = allocators[0]()
        found.run(values, (result,))
        return result
    results = tuple([allocate() for allocate in allocators])
    found.run(values, results)
    return results


def _find_bound(key: Key | None) -> BoundCall | None:
    bound = _BOUND.get(key)
    if bound is None or bound.again():
        return bound
    _BOUND.drop(key)
    return None


def place_of(routine: Routine, values: Sequence[Any], out: Any = None) -> Place | None:
    """The GPU that the arrays are on, if they are on one."""
    named = [(p.name, value) for p, value in zip(routine.definition.parameters, values, strict=True) if not p.static]
    place = common_place(named + [("out=", item) for item in (out if isinstance(out, tuple) else (out,))])
    if place:
        check_runs_on_gpu(routine, f"cuda:{place.device}")
    return place


def check_runs_on_gpu(routine: Routine, where: str) -> None:
    if not routine.is_cuda and (routine.fixed or routine.target != "cpu"):
        message = f"the arguments are on {where}, but this kernel was compiled for {routine.target}"
        raise DeviceError(message, hint='compile it with target="cuda", or move them to the CPU')


def prepare(
    routine: Routine, values: Sequence[Any], place: Place | None = None, missed: Key | None = None
) -> tuple[Sequence[Any], Call]:
    """The values as the code takes them, and the call for those. `missed` is a key that has been looked up in vain."""
    if missed and (found := _bind_unconverted(routine, values)):
        remember(missed, found)
        return values, found
    arguments, num = convert_to_run(routine.definition.parameters, values, routine.num, bound=routine.origin.bound)
    key: Key | None
    if place:
        key = (routine.handle, "cuda", *[x if type(x) is int else (x.shape, x.strides, x.dtype) for x in arguments])
    else:
        if routine.is_cuda:  # gaps would be copied to the GPU too
            arguments = [x if type(x) is int else compact(x) for x in arguments]
        key = missed if missed and all(map(operator.is_, arguments, values)) else key_of(routine, arguments)
    if key is not missed and (known := recall(key)):
        return arguments, known
    found = routine.bind(layouts_of(arguments), num, bool(place))
    if found is None:
        assert routine.declared
        varying = routine.declared.varying
        return prepare(routine, [_without_gaps(x) if n in varying else x for n, x in enumerate(arguments)], place)
    if key is missed and not routine.is_cuda:
        routine.unconverted[tuple([type(x) is int or x.dtype for x in values])] = num
    remember(key, found)
    return arguments, found


def _bind_unconverted(routine: Routine, values: Sequence[Any]) -> Call | None:
    """A short cut for a new shape, where values of these types have passed every check unchanged before."""
    types = []
    for x in values:
        types.append(type(x) is int or (is_addressable(x) and x.dtype))
    num = routine.unconverted.get(tuple(types))
    for position, least, greatest in routine.static_limits if num else ():
        if not least <= values[position] <= greatest:
            return None
    return num and routine.bind(layouts_of(values), num)


def recall(key: Key | None) -> Call | None:
    """What was remembered under this key, if it may serve one more call."""
    return _find(key) or _find_bound(key)


def remember(key: Key | None, found: Call) -> None:
    if not isinstance(found, BoundCall):
        PREPARED.put(key, found)
    elif found.uses_left != 0:
        _BOUND.put(key, found)


def _without_gaps(array: Any) -> Any:
    """The array, or a copy in the same dimension order."""
    strides = element_strides(array)
    dense = dense_strides(array.shape, dimension_order(array.shape, strides))
    if dense == strides:
        return array
    if isinstance(array, DeviceArray):
        copy: Any = array.place.empty(array.shape, dense, array.dtype)
    else:
        copy = allocator(array.shape, array.dtype, dense)()
    copy[...] = array
    return copy


def _call_with_out(routine: Routine, values: Sequence[Any], out: NDArray, key: Key) -> Any:
    """For one NumPy array. If one like it has been written straight into, only its address needs a check."""
    out_key = key, out.shape, out.strides, out.dtype, out.flags.writeable
    prepared = _find(out_key)
    if prepared and _is_apart(out, values):
        prepared.run(values, (out,))
        return out
    if prepared := _find(key):
        return _call_into(routine, prepared, values, out, out_key=out_key)
    found: Call | None = _find_bound(key)
    if found is None:
        values, found = prepare(routine, values, None, key)
    if isinstance(found, BoundCall) and _is_like_new(out, found) and _is_apart(out, values):
        found.run(values, (out,))
        return out
    return _call_into(routine, found, values, out)


def _is_like_new(out: NDArray, call: BoundCall) -> bool:
    """Could it be the one array that the call would allocate, and may the call write to it?"""
    if call.prepared.may_stop_midway or not out.flags.writeable or not is_addressable(out):
        return False
    return [(*layouts_of([out])[0], out.dtype)] == call.layouts  # type: ignore[misc]


def _call_into(
    routine: Routine,
    dense: Call,
    values: Sequence[Any],
    out: Any,
    place: Place | None = None,
    out_key: Key | None = None,
) -> Any:
    """Write straight into `out` where that is safe; elsewhere write to a new array and copy."""
    outputs, given = dense.prepared.outputs, unpack(dense.prepared.definition, out)
    arrays = check_out(dense, given)
    is_copied_back = routine.is_cuda and not place
    direct = {
        output.name: array
        for output, array in zip(outputs, arrays, strict=True)
        if array is not None and not is_copied_back and _can_write(layout_of(array), values)
    }
    own = {output.name: strides for output, (_, strides, _) in zip(outputs, dense.layouts, strict=True)}
    other = {name: strides for name, array in direct.items() if (strides := element_strides(array)) != own[name]}
    chosen = dense
    if isinstance(dense, BoundCall):  # other strides would take a kernel for each size
        direct = {name: array for name, array in direct.items() if name not in other}
    elif other:
        chosen = routine.prepare(replace(dense.signature, strides=tuple((dense.strides | other).items())))
    if chosen.prepared.may_stop_midway:
        chosen, direct = dense, {}
    if direct and out_key:
        PREPARED.put(out_key, chosen.prepared)

    buffers = []
    for output, array, allocate in zip(outputs, arrays, allocators_on(dense, place), strict=True):
        buffers.append(direct[output.name] if output.name in direct else allocate())
        if output.name in dense.updated and output.name not in direct:
            buffers[-1][...] = array
    chosen.run(values, buffers)
    for array, buffer in zip(arrays, buffers, strict=True):
        if array is not None and array is not buffer:
            array[...] = buffer
    results = tuple([buffer if item is None else item for item, buffer in zip(given, buffers, strict=True)])
    return results[0] if len(results) == 1 else results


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
